"""The decoder as it runs: RMSNorm, RoPE, grouped-query attention, SwiGLU and optional experts.

Parameters have the names of Llama and Qwen, and the default is exactly Qwen3, so other tools open what it saves.
The file runs alone, and no line of it is replaced from outside: an edit holds in training, scoring and sampling.

Shapes: B rows, T new tokens, S keys (T and those in the cache), D `dim`, H heads, V `vocab_size`,
E experts, K experts per token.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Container
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import Linear
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

IGNORE = -100  # a target that adds nothing to the loss
CHUNK_LOGITS = 3 * 2**23  # the loss takes this many logits at a time, so that the vocabulary does not set the memory
KEPT_LOGITS = 2 * CHUNK_LOGITS  # the backward pass computes all others again
MATMUL_CONTEXT = 512  # up to here, a CPU attends by plain matmuls when it trains in bfloat16
# A loss function: from N tokens' logits (N, V), targets and places in the flat batch, to values (N) or (N, k).
Measure = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(kw_only=True)
class Architecture:
    dim: int = 128  # width of the residual stream
    n_layer: int = 4  # transformer blocks
    n_head: int = 4  # query heads
    n_kv_head: int = 0  # key and value heads; 0: as many as n_head
    head_dim: int = 0  # width of a head; 0: dim / n_head
    hidden_dim: int = 0  # width of the feed-forward layer or of one expert; 0: 8/3 dim, rounded up to 64
    qk_norm: bool = True  # apply RMSNorm to queries and keys, as Qwen3 does
    qkv_bias: bool = False  # add a bias to queries, keys and values, as Qwen2 does
    tie_embeddings: bool = False  # use the embedding as the output head
    rope_theta: float = 10000.0  # base of the rotary frequencies
    norm_eps: float = 1e-6  # epsilon of RMSNorm
    sliding_window: int = 0  # how many tokens each token attends to, itself included; 0: all earlier ones
    full_layers: list[int] = field(default_factory=list)  # blocks (from 0) that ignore sliding_window
    n_experts: int = 0  # routed experts in each block; 0: a dense model
    experts_per_token: int = 2  # routed experts that each token visits
    n_shared_experts: int = 0  # experts that every token visits


@dataclass(kw_only=True)
class ModelConfig(Architecture):
    vocab_size: int
    seq_len: int
    dropout: float = 0.0
    rope_scaling: dict[str, float] | None = None  # Llama 3's, under its names

    has_encoder: ClassVar[bool] = False  # the model is also given `sources`
    is_foreign: ClassVar[bool] = False  # transformers computes it

    def __post_init__(self) -> None:
        if not self.head_dim and self.dim % self.n_head:
            raise ValueError(f"n_head={self.n_head} does not divide dim={self.dim}")
        self.n_kv_head = self.n_kv_head or self.n_head
        self.head_dim = self.head_dim or self.dim // self.n_head
        self.hidden_dim = self.hidden_dim or 64 * math.ceil(8 * self.dim / 3 / 64)
        if self.n_head % self.n_kv_head:
            raise ValueError(f"n_kv_head={self.n_kv_head} does not divide n_head={self.n_head}")
        if self.head_dim % 2:
            raise ValueError(f"RoPE needs an even head_dim (dim / n_head), not {self.head_dim}")
        if self.n_experts and not 1 <= self.experts_per_token <= self.n_experts:
            raise ValueError(f"experts_per_token={self.experts_per_token} must be 1 to n_experts={self.n_experts}")
        if self.n_shared_experts and not self.n_experts:
            raise ValueError("n_shared_experts needs routed experts beside them: set n_experts")

    def build(self) -> "Model":
        return Transformer(self)


def sees(query: Tensor, key: Tensor, index: int, config: ModelConfig) -> Tensor:
    """Whether, in block `index`, the token at position `query` attends to the one at position `key`.

    Training, packed batches and the KV cache all follow this rule.
    """
    if config.sliding_window and index not in config.full_layers:
        return (key <= query) & (query - key < config.sliding_window)
    return key <= query


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.head_dim = head_dim = config.head_dim
        self.q_proj = Linear(config.dim, config.n_head * head_dim, bias=config.qkv_bias)
        self.k_proj = Linear(config.dim, config.n_kv_head * head_dim, bias=config.qkv_bias)
        self.v_proj = Linear(config.dim, config.n_kv_head * head_dim, bias=config.qkv_bias)
        self.o_proj = Linear(config.n_head * head_dim, config.dim, bias=False)
        self.q_norm = RMSNorm(head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(head_dim, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, layout: "Layout") -> Tensor:
        B, T, _ = x.shape
        heads = (B, T, -1, self.head_dim)
        x = cast_once(x)
        v = self.v_proj(x).view(heads)
        q = self.q_proj(x).view(heads)
        k = self.k_proj(x).view(heads)
        q = rotate(self.q_norm(q), layout).type_as(v)
        k = rotate(self.k_norm(k), layout).type_as(v)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # (B, H, T, head_dim)
        if layout.cache is not None:
            k, v = layout.cache.extend(self, k, v)  # (B, H, S, head_dim)
        y = self.attend(q, k, v, layout)  # (B, T, H, head_dim)
        return self.o_proj(y.reshape(B, T, -1))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: "Layout") -> Tensor:
        """softmax(q k^T / sqrt(head_dim)) v, over the keys that `layout.mask` allows."""
        if layout.spans and layout.rule is torch.ge and has_flash(q):  # a GPU takes a whole packed row in one call
            return attend_varlen(q, k, v, layout.spans)
        # Fused kernels have no second derivatives. Whoever takes gradients outside training may want those.
        is_probed = torch.is_grad_enabled() and not self.training
        with sdpa_kernel(SDPBackend.MATH) if is_probed else nullcontext():
            outputs = [sdpa(*sequence).transpose(1, 2) for sequence in layout.sequences(q, k, v)]
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


class MLP(nn.Module):
    """SwiGLU (Shazeer 2020)."""

    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.gate_proj = Linear(dim, hidden_dim, bias=False)
        self.up_proj = Linear(dim, hidden_dim, bias=False)
        self.down_proj = Linear(hidden_dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = cast_once(x)
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.type_as(x), self.eps)


class Block(nn.Module):
    is_block = True  # sharding and Muon look for this

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config, index)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = MoE(config) if config.n_experts else MLP(config.dim, config.hidden_dim)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, layout: "Layout") -> tuple[Tensor, Tensor | None]:
        y = self.self_attn(self.input_layernorm(x), layout)
        x = x + self.dropout(y)
        y = self.mlp(self.post_attention_layernorm(x))
        routing = None
        if isinstance(self.mlp, MoE):
            y, routing = y
        return x + self.dropout(y), routing


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(Block(config, index) for index in range(config.n_layer))
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.recompute = False  # activation checkpointing: keep only each block's input for the backward pass

    def forward(self, x: Tensor, packing: "Packing | None", cache: "KVCache | None") -> tuple[Tensor, list[Tensor]]:
        layouts = make_layouts(x, packing, cache, self.config)
        x = self.dropout(x)  # (B, T, D)
        routings = []
        for block, layout in zip(self.layers, layouts, strict=True):
            if self.recompute and self.training:
                x, routing = recomputed(block, x, layout)
            else:
                x, routing = block(x, layout)
            if routing is not None:
                routings.append(routing)
        if cache:
            cache.length += x.size(1)
        return self.norm(x), routings


def nll(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
    """The loss of each token: -log softmax(logits)[target], or 0 where the target is IGNORE."""
    return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")


class Model(nn.Module):
    """What the scripts ask of a model of any kind."""

    config: Any
    embedding_path, head_path = "model.embed_tokens", "lm_head"
    chunks_logits = True  # False where a GPU has room for all of them, and is faster so
    source: Any = None  # the stored model that it was read from
    adapter: Any = None  # under LoRA, what saves and merges the adapter
    switched_off: Container[str] = ()  # what the model check found to be inexact for it, such as the KV cache

    @property
    def embedding(self) -> Any:
        return self.get_submodule(self.embedding_path)

    @property
    def head(self) -> Any:
        return self.get_submodule(self.head_path)

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if hasattr(module, "is_block")]

    def parameter_roles(self) -> dict[Tensor, str]:
        """For the optimizer: the parameters that it must not treat as their kind of layer would suggest."""
        routers = (module.gate for module in self.modules() if isinstance(module, MoE))
        return {parameter: "router" for router in routers for parameter in router.parameters()}

    def in_chunks(
        self, head: Callable, measure: Measure, x: Tensor, targets: Tensor, places: Tensor, width: int
    ) -> Tensor:
        """The measure of the tokens at `places` in x (B * T, D), and 0 at the others. `head` gives `width` logits."""

        def measured(x: Tensor, places: Tensor) -> Tensor:
            return measure(head(x).float(), targets[places], places)

        is_chunked = self.chunks_logits and not torch.compiler.is_compiling()  # the compiler fuses the loss
        rows = max(1, CHUNK_LOGITS // width if is_chunked else len(x))
        if is_chunked and x.is_cpu:  # small chunks stay in the cache, but each adds up a gradient of the whole head
            rows = min(rows, max(2**22 // width, 4 * x.size(1)))
        chosen = x if len(places) == len(x) else x.index_select(0, places)
        chunks = list(zip(chosen.split(rows), places.split(rows), strict=True))
        parts = []
        for number, chunk in enumerate(chunks):
            if is_chunked and self.training and (len(chunks) - number) * rows * width > KEPT_LOGITS:
                parts.append(recomputed(measured, *chunk))
            else:
                parts.append(measured(*chunk))
        values = torch.cat(parts)
        return values.new_zeros(len(x), *values.shape[1:]).index_copy(0, places, values)


class Transformer(Model):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
        self.lm_head = Linear(config.dim, config.vocab_size, bias=False)
        # Blocks start as the identity and an untied head as the uniform guess, so that high rates
        # are safe from the first step.
        nn.init.zeros_(self.lm_head.weight)
        for module in self.modules():
            if isinstance(module, Attention):
                nn.init.zeros_(module.o_proj.weight)
            if isinstance(module, Attention) and config.qkv_bias:
                for projection in (module.q_proj, module.k_proj, module.v_proj):
                    nn.init.zeros_(projection.bias)
            if isinstance(module, MLP):
                nn.init.zeros_(module.down_proj.weight)
        if config.tie_embeddings:
            nn.init.normal_(self.model.embed_tokens.weight, std=0.02)
            self.lm_head.weight = self.model.embed_tokens.weight

    def embed(self, inputs: Tensor) -> Tensor:
        return self.model.embed_tokens(inputs).float()  # the residual stream stays in fp32

    def logits(self, x: Tensor, vocabulary: Tensor | None = None) -> Tensor:
        """With a `vocabulary`, as a sampled softmax has one, the head runs with only those tokens' rows."""
        rows = {} if vocabulary is None else token_rows(self.lm_head, vocabulary, self.config.vocab_size)
        return torch.func.functional_call(self.lm_head, rows, x)

    def forward(
        self,
        inputs: Tensor,
        targets: Tensor | None = None,
        packing: "Packing | None" = None,
        cache: "KVCache | None" = None,
        measure: Measure = nll,
        vocabulary: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Any]:
        """With targets: the `measure` of each (B, T), by default its loss, and the summed balance loss.

        In place of that one loss, a dict of summed losses may be returned. The scripts train and log each.
        Without targets: the logits (B, T, V). With a cache only the last position gets them, (B, 1, V).
        """
        x, routings = self.model(self.embed(inputs), packing, cache)  # (B, T, D)
        if targets is None:
            return self.logits(x[:, -1:] if cache else x)

        balance = x.new_zeros(())
        if routings:
            balance = balance_loss(torch.stack(routings), targets, packing)
        x = x.flatten(0, 1)  # (B * T, D)
        flat = targets.flatten()
        # In conversations many positions have no target, and need no logits.
        places = packing.places if packing else torch.arange(len(x), device=x.device)
        width = self.config.vocab_size if vocabulary is None else len(vocabulary)
        values = self.in_chunks(partial(self.logits, vocabulary=vocabulary), measure, x, flat, places, width)
        return values.unflatten(0, targets.shape), balance


def token_rows(head: nn.Module, tokens: Tensor, vocab_size: int) -> dict[str, Tensor]:
    """Of each of the head's tensors that has a row for every token, the rows of these tokens."""
    tensors = [*head.named_parameters(), *head.named_buffers()]
    return {name: tensor.index_select(0, tokens) for name, tensor in tensors if tensor.shape[:1] == (vocab_size,)}


class MoE(nn.Module):
    """Each token visits the K experts that its router rates highest, and all shared experts."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.top_k = config.experts_per_token
        self.gate = Linear(config.dim, config.n_experts, bias=False)
        self.experts = nn.ModuleList(MLP(config.dim, config.hidden_dim) for _ in range(config.n_experts))
        shared_dim = config.n_shared_experts * config.hidden_dim
        self.shared_expert = MLP(config.dim, shared_dim) if shared_dim else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and each token's choices and router probabilities, stacked as (2, B, T, E)."""
        probabilities = self.gate(x).softmax(dim=-1, dtype=torch.float32)  # (B, T, E)
        weights, choices = probabilities.topk(self.top_k)  # (B, T, K)
        if self.top_k > 1:  # a lone weight would become the constant 1, and the router would not learn
            weights = weights / weights.sum(dim=-1, keepdim=True)
        chosen = torch.zeros_like(probabilities).scatter(-1, choices, 1 / self.top_k)  # (B, T, E)

        # Sort the visits by expert. An expert without tokens runs too: DDP waits for its zero gradient.
        order = choices.flatten().argsort(stable=True)  # (B * T * K)
        visitors = order // self.top_k
        counts = chosen.count_nonzero(dim=(0, 1))  # (E)
        groups = x.flatten(0, 1).index_select(0, visitors).split(counts.tolist())
        outputs = [expert(tokens) for expert, tokens in zip(self.experts, groups, strict=True)]
        weighted = torch.cat(outputs) * weights.flatten()[order, None]

        y = self.shared_expert(x).type_as(x) if self.shared_expert else torch.zeros_like(x)
        y = y.flatten(0, 1).index_add(0, visitors, weighted)
        return y.view_as(x), torch.stack([chosen, probabilities])


def balance_loss(routing: Tensor, targets: Tensor, packing: "Packing | None" = None) -> Tensor:
    """Switch Transformer's loss (Fedus et al. 2021), E * sum_e fraction_e * probability_e: 1 when even.

    It is taken per sequence and counted once for each target, so it adds up over micro-batches
    as the main loss does. `routing` is (layers, 2, B, T, E).
    """
    scored = targets != IGNORE
    columns = torch.arange(targets.size(1), device=targets.device)
    target_follows = scored.flip(1).cumsum(dim=1).flip(1) > 0  # after a row's last target comes only padding
    positions = packing.positions if packing else columns.where(target_follows, -1)
    real = positions.flatten() >= 0
    sequence = (positions.flatten() == 0).cumsum(dim=0)

    def per_sequence(values: Tensor) -> Tensor:
        sums = values.new_zeros(len(values) + 1, *values.shape[1:])
        return sums.index_add(0, sequence, values)

    routing = routing.flatten(2, 3).movedim(2, 0)  # (B * T, layers, 2, E)
    sums = per_sequence(routing * real[:, None, None, None])
    visits, probabilities = sums.unbind(dim=2)  # (sequences, layers, E)
    products = (visits * probabilities).sum(dim=2).mean(dim=1)
    lengths = per_sequence(real.float()).clamp(min=1)
    weights = per_sequence(scored.flatten().float()) / lengths**2
    return routing.size(-1) * (products * weights).sum()


class Packing(NamedTuple):
    """How sequences share the rows of a batch. The host knows it, so no step has to wait for a GPU to tell."""

    positions: Tensor  # (B, T): within each sequence; padding is -1
    places: Tensor  # (N): where the flat batch has a target
    spans: list[tuple[int, int]] | None  # in one row: each one's own length, and the prefix it shares with the last


@dataclass
class Layout:
    """Where the tokens stand, and what they see in one block."""

    positions: Tensor  # (B, T), or without B: of each token in its own sequence
    keys: Tensor  # (B, S), or without B: the same of each key. The last T keys are the tokens
    cos: Tensor  # (B, T, 1, head_dim), or without B
    sin: Tensor
    spans: list[tuple[int, int]] | None  # as in Packing
    cache: "KVCache | None"
    rule: Callable[[Tensor, Tensor], Tensor] = torch.ge  # which queries see which keys
    _mask: Tensor | None = None

    @property
    def mask(self) -> Tensor:
        """The rule of `sees`, within each sequence: (B, 1, T, S), or without B. It is made when first asked for."""
        if self._mask is None:
            sequence = (self.keys == 0).cumsum(dim=-1)
            mask = sequence[..., -self.positions.size(-1) :, None] == sequence[..., None, :]  # (B, T, S)
            first = 0
            for length, shared in self.spans or []:
                if shared:  # from here on, only the shared prefix is left of the sequences before
                    mask[:, first:, :first] &= self.keys[:, None, :first] < shared
                    mask[:, :first, first:] = False
                first += length
            self._mask = (mask & self.rule(self.positions[..., None], self.keys[..., None, :])).unsqueeze(-3)
        return self._mask

    def sequences(self, q: Tensor, k: Tensor, v: Tensor) -> list[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
        """Queries, keys, values and mask for each call of attention. A mask of None is the causal one.

        A packed row is cut into its sequences, or most of the work would go to pairs of tokens from different ones.
        """
        is_causal = self.rule is torch.ge
        if not self.spans:
            needs_no_mask = is_causal and self.keys.ndim == 1 and q.size(2) in (1, k.size(2))
            return [(q, k, v, None if needs_no_mask else self.mask)]
        lengths, prefixes = zip(*self.spans, strict=True)
        found: list = []
        for shared, queries, keys, values in zip(prefixes, *(t.split(lengths, dim=2) for t in (q, k, v)), strict=True):
            if shared:
                _, keys_before, values_before, _ = found[-1]
                keys = torch.cat([keys_before[:, :, :shared], keys], dim=2)
                values = torch.cat([values_before[:, :, :shared], values], dim=2)
            mask = None
            if shared or not is_causal:
                positions = torch.arange(keys.size(2), device=q.device)
                mask = self.rule(positions[shared:, None], positions[None])
            found.append((queries, keys, values, mask))
        return found


def make_layouts(x: Tensor, packing: Packing | None, cache: "KVCache | None", config: ModelConfig) -> list[Layout]:
    """One for each block. The blocks that are plainly causal share theirs, and with it their mask."""
    T = x.size(1)
    keys = torch.arange((cache.length if cache else 0) + T, device=x.device)
    if packing:  # a token of padding gets position 0, and so is a sequence of its own
        keys = packing.positions.clamp(min=0)
    elif cache and cache.padding is not None:
        keys = (keys - cache.padding).clamp(min=0)
    spans = packing.spans if packing and not torch.compiler.is_compiling() else None  # new ones would compile again
    causal = Layout(keys[..., -T:], keys, *rope_angles(keys[..., -T:], config), spans, cache)
    rules = [partial(sees, index=index, config=config) for index in range(config.n_layer)]
    return [causal if is_causal(rule) else replace(causal, rule=rule) for rule in rules]


class _Position:
    """A symbol that stands for any position. Its only operation is comparison by <= or >=."""

    def __le__(self, other: Any) -> Any:
        return [self, other]

    def __sub__(self, other: Any) -> Any:
        raise TypeError  # as without this method, which PyTorch 2.11's compiler cannot trace


def is_causal(rule: Callable) -> bool:
    """Whether the rule says just `key <= query`, and so needs no mask. Trying numbers would miss a long window."""
    query, key = _Position(), _Position()
    try:
        smaller, larger = rule(query, key)
    except Exception:  # it does more with the positions than compare them
        return False
    return smaller is key and larger is query


def rope_frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    """RoPE (Su et al. 2021). Always in fp32: half precision merges distant positions."""
    channels = torch.arange(0, config.head_dim, 2, device=device)
    frequencies = 1.0 / config.rope_theta ** (channels / config.head_dim)
    if scaling := config.rope_scaling:
        # Llama 3 slows the frequencies that turned only a few times within its original context.
        turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling["factor"], frequencies, kept)
    return frequencies


def rope_angles(positions: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    angles = positions[..., None, None] * rope_frequencies(config, positions.device)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, layout: Layout) -> Tensor:
    swapped = x.roll(x.size(-1) // 2, dims=-1)  # channel i pairs with channel i + head_dim / 2
    return torch.addcmul(x * layout.cos.type_as(x), swapped, layout.sin.type_as(x))


class KVCache:
    """Keys and values of the tokens so far, in buffers that are allocated ahead and double when full."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.padding: Tensor | None = None  # (B, 1): slots that each row leaves empty on the left
        self.tokens: Tensor | None = None  # (B, length): what it holds, so that a later prompt can reuse a part
        self.buffers: dict[Any, Tensor] = {}  # (2, B, H, slots, head_dim)

    @property
    def length(self) -> int:
        return self._length

    @length.setter
    def length(self, tokens: int) -> None:
        self._length = tokens
        self._visits: Counter[nn.Module] = Counter()  # of each layer, in the pass that comes next

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        B, H, T, head_dim = k.shape
        end = self.length + T
        visit = self._visits[layer]  # a layer that runs twice in a pass has other keys each time
        self._visits[layer] += 1
        name = (layer, visit) if visit else layer
        old = self.buffers.get(name)
        if old is None or old.size(3) < end:
            slots = self.capacity if end <= self.capacity else 2 * end
            self.buffers[name] = v.new_empty(2, B, H, slots, head_dim)
            if old is not None:
                self.buffers[name][..., : self.length, :] = old[..., : self.length, :]
        keys = self.buffers[name][0, :, :, :end]
        values = self.buffers[name][1, :, :, :end]
        keys[:, :, -T:] = k
        values[:, :, -T:] = v
        return keys, values

    def select(self, rows: Tensor) -> None:
        for layer in self.buffers:  # one at a time, so that the cache is never held twice
            self.buffers[layer] = self.buffers[layer].index_select(1, rows)
        if self.padding is not None:
            self.padding = self.padding[rows]


# What follows computes nothing new. It chooses the kernels that are fast on each kind of device.


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None = None) -> Tensor:
    """PyTorch's attention, from and to (B, H, T, head_dim). Without a mask it is causal."""
    B, H, T, head_dim = q.shape
    group = H // k.size(1)  # query heads that share their keys and values
    is_causal = False if T == 1 else mask is None  # so written, it stays a plain bool under the compiler
    if T == 1 and (mask is None or mask.shape[-3:-2] != (H,)):  # a group's heads can go as one sequence
        q = q.reshape(B, -1, group, head_dim)
    elif q.is_cuda and group > 1 and not (mask is None and has_flash(q)):
        # The memory-efficient kernel refuses grouped heads, and the math kernel would keep every probability.
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    elif q.is_cpu and q.requires_grad and torch.is_autocast_enabled("cpu"):
        # A CPU's fused kernel has a slow backward in half precision. Plain matmuls beat it while the scores are few.
        if is_causal and T <= MATMUL_CONTEXT and q.dtype == torch.bfloat16:  # float16 could overflow
            future = q.new_full((T, T), -torch.inf).triu(1).repeat(group, 1)
            grouped = q.reshape(-1, group * T, head_dim)
            scores = torch.baddbmm(future, grouped, k.flatten(0, 1).mT, alpha=scale or head_dim**-0.5)
            return (scores.softmax(dim=-1) @ v.flatten(0, 1)).view(q.shape)
        with torch.autocast("cpu", enabled=False):
            return sdpa(q.float(), k.float(), v.float(), mask, scale)
    if mask is not None and q.is_mps:  # before PyTorch 2.13, it misreads a mask that it must broadcast
        mask = mask.expand(*q.shape[:3], -1).contiguous()
    y = F.scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=q.size(1) > k.size(1))
    return y.reshape(B, H, T, -1)


def has_flash(q: Tensor) -> bool:
    """Flash attention needs half precision and Ampere or later, and Windows builds lack it."""
    if not q.is_cuda or q.dtype == torch.float32 or q.size(-1) % 8 or q.size(-1) > 256:
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(q.device)[0] >= 8


def attend_varlen(q: Tensor, k: Tensor, v: Tensor, spans: list[tuple[int, int]]) -> Tensor:
    """Causal flash attention over the sequences of one packed row, which share no prefix on a GPU."""
    from torch.nn.attention.varlen import varlen_attn

    lengths = [length for length, _ in spans]
    borders = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    borders = borders.pin_memory().to(q.device, non_blocking=True)
    k, v = (t.repeat_interleave(q.size(1) // k.size(1), dim=1) for t in (k, v))  # PyTorch 2.11 has no enable_gqa here
    q, k, v = (t[0].transpose(0, 1) for t in (q, k, v))  # (T, H, head_dim)
    y: Any = varlen_attn(q, k, v, borders, borders, max(lengths), max(lengths), window_size=(-1, 0))
    return y[None]


def recomputed(function: Callable, *arguments: Any, **options: Any) -> Any:
    """Call it without keeping its activations. The backward pass calls it again, with the same random numbers."""
    if not any(getattr(argument, "is_mps", False) for argument in arguments):
        return checkpoint(function, *arguments, use_reentrant=False, **options)
    state = torch.mps.get_rng_state()  # `checkpoint` restores the random state of every device but a Mac's

    def replayed(*arguments: Any) -> Any:
        later = torch.mps.get_rng_state()
        torch.mps.set_rng_state(state)
        try:
            return function(*arguments, **options)
        finally:
            if not torch.equal(later, state):  # this is the second call, and the stream goes on where it was
                torch.mps.set_rng_state(later)

    return checkpoint(replayed, *arguments, use_reentrant=False)


def cast_once(x: Tensor) -> Tensor:
    """Under autocast, each layer that reads `x` would make and keep its own copy in half precision."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))
