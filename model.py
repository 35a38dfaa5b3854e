"""The decoder: RMSNorm, RoPE, grouped-query attention, SwiGLU, optional experts, a KV cache.

Parameters have the names of Llama and Qwen, and the default is exactly Qwen3, so other tools open
what it saves. Edit freely: new parameters and config fields are saved and loaded as they are.

Shapes: B rows, T positions, D `dim`, H heads, V `vocab_size`, E experts, K experts per token.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

IGNORE = -100  # a target that adds nothing to the loss
MAX_LOGITS = 3 * 2**25  # alive at once in the loss, with copies, so that the vocabulary does not set the memory
WIDE_CPU = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
BLAS_ROWS = 2 if "Intel" in torch.cpu.get_capabilities().get("cpu_name", "") else 0  # there MKL is fast on so few
# Figures of N tokens, (N) or (N, k), from their logits (N, V), their targets, and their places in the flat batch.
Measure = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(kw_only=True)
class Architecture:
    dim: int = 128  # width of the residual stream
    n_layer: int = 4  # transformer blocks
    n_head: int = 4  # query heads
    n_kv_head: int = 0  # key and value heads; 0: as many as n_head
    head_dim: int = 0  # width of a head; 0: dim / n_head
    hidden_dim: int = 0  # width of the feed-forward layer or of one expert; 0: 8/3 dim, rounded up to 64
    qk_norm: bool = True  # normalise queries and keys, as Qwen3 does
    qkv_bias: bool = False  # add a bias to queries, keys and values, as Qwen2 does
    tie_embeddings: bool = False  # use the embedding as the output head
    rope_theta: float = 10000.0  # base of the rotary frequencies
    norm_eps: float = 1e-6  # epsilon of RMSNorm
    n_experts: int = 0  # routed experts in each block; 0: a dense model
    experts_per_token: int = 2  # routed experts that each token visits
    n_shared_experts: int = 0  # experts that every token visits


@dataclass(kw_only=True)
class ModelConfig(Architecture):
    vocab_size: int
    seq_len: int
    dropout: float = 0.0
    rope_scaling: dict[str, float] | None = None  # Llama 3's, under its names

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


class KVCache:
    """Keys and values of the tokens so far, in buffers that are allocated ahead and double when full."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.padding: Tensor | None = None  # (B, 1): slots that each row leaves empty on the left
        self.tokens: Tensor | None = None  # (B, length): what it holds, so that a later prompt can reuse a part
        self.buffers: dict[nn.Module, Tensor] = {}

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        B, H, T, head_dim = k.shape
        old, end = self.buffers.get(layer), self.length + T
        if old is None or old.size(3) < end:
            self.buffers[layer] = v.new_empty(2, B, H, self.capacity if end <= self.capacity else 2 * end, head_dim)
            if old is not None:
                self.buffers[layer][:, :, :, : self.length] = old[:, :, :, : self.length]
        keys, values = self.buffers[layer][:, :, :, :end]
        keys[:, :, -T:], values[:, :, -T:] = k, v
        return keys, values

    def select(self, rows: Tensor) -> None:
        self.buffers = {layer: buffer.index_select(1, rows) for layer, buffer in self.buffers.items()}
        self.padding = None if self.padding is None else self.padding[rows]


class Packing(NamedTuple):
    """How sequences share the rows of a batch. The host knows it, so no step has to wait for a GPU to tell."""

    positions: Tensor  # (B, T): within each sequence; padding is -1
    places: Tensor  # (N): where the flat batch has a target
    spans: list[tuple[int, int]] | None  # in one row: each one's own length, and the start it shares with the last


class Layout(NamedTuple):
    """Where the tokens stand and what they may see. It is the same in every layer."""

    cos: Tensor  # (B, T, 1, head_dim), or without B
    sin: Tensor
    mask: Tensor | None  # (B, 1, T, keys); None: causal
    spans: list[tuple[int, int]] | None  # of sequences that attend apart, in place of a mask
    cache: KVCache | None


def make_layout(x: Tensor, packing: Packing | None, cache: KVCache | None, config: ModelConfig) -> Layout:
    start = cache.length if cache else 0
    keys = torch.arange(start + x.size(1), device=x.device)
    queries, positions, mask = keys[start:, None], packing.positions if packing else keys[start:], None
    spans = packing.spans if packing and not torch.compiler.is_compiling() else None  # each list would recompile
    if cache and cache.padding is not None:
        positions = positions - cache.padding
    if positions.ndim == 2 and not spans:  # a token at position p sees itself and the p tokens before it
        mask = (keys <= queries) & (keys >= queries - positions.clamp(min=0)[:, None, :, None])
    elif start and x.size(1) > 1:
        mask = keys <= queries
    angles = positions[..., None, None] * rope_frequencies(config, x.device)
    cos, sin = angles.cos(), angles.sin()
    return Layout(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1), mask, spans, cache)


def rope_frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    """RoPE (Su et al. 2021). Always in fp32: half precision merges distant positions."""
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, config.head_dim, 2, device=device) / config.head_dim)
    if scaling := config.rope_scaling:
        # Llama 3 slows the frequencies that turned only a few times within its original context.
        turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling["factor"], frequencies, kept)
    return frequencies


def rotate(x: Tensor, layout: Layout) -> Tensor:
    swapped = x.roll(x.size(-1) // 2, dims=-1)  # channel i pairs with channel i + head_dim / 2
    return torch.addcmul(x * layout.cos, swapped, layout.sin)


def cast_once(x: Tensor) -> Tensor:
    """Under autocast, each layer that reads `x` would make and keep its own copy in half precision."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight, width, height = self.weight, self.in_features, self.out_features
        few_rows = x.is_cpu and not torch.is_grad_enabled() and BLAS_ROWS * width < x.numel() <= 64 * width
        if not few_rows or height % 32 or weight.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return F.linear(x, weight, self.bias)
        # BLAS is slow on the few rows of decoding, where it spends its time on repacking the weight.
        rows = x.reshape(-1, width).contiguous()
        if len(rows) > 1 and WIDE_CPU:  # with the operands swapped, oneDNN repacks the rows instead
            y = torch.ops.mkldnn._linear_pointwise(weight, rows, None, "none", [], "").T.contiguous()
        else:  # a batch of small slabs stays in the cache
            y = torch.bmm(rows.expand(height // 32, -1, -1), weight.view(-1, 32, width).mT).transpose(0, 1)
        y = y.reshape(*x.shape[:-1], height)
        return y if self.bias is None else y.add_(self.bias)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.requires_grad and not torch.compiler.is_compiling():
            return FastRMSNorm.apply(x, self.weight.float(), self.eps)
        return F.rms_norm(x, self.normalized_shape, self.weight.float(), self.eps)  # the fused kernel needs one dtype


class FastRMSNorm(torch.autograd.Function):
    """PyTorch has no fused RMSNorm for CPUs. LayerNorm's backward is fused, and differs by one term."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.size(-1) + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight, scale), grad = ctx.saved_tensors, grad.contiguous()
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return grad_x.add_(scale * (grad @ weight)[..., None] / x.size(-1)), grad_weight, None  # undo the centring


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = head_dim = config.head_dim
        self.q_proj = Linear(config.dim, config.n_head * head_dim, bias=config.qkv_bias)
        self.k_proj = Linear(config.dim, config.n_kv_head * head_dim, bias=config.qkv_bias)
        self.v_proj = Linear(config.dim, config.n_kv_head * head_dim, bias=config.qkv_bias)
        self.o_proj = Linear(config.n_head * head_dim, config.dim, bias=False)
        self.q_norm = RMSNorm(head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(head_dim, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        B, T, _ = x.shape
        x, heads = cast_once(x), (B, T, -1, self.head_dim)
        v = self.v_proj(x).view(heads).transpose(1, 2)  # (B, H, T, head_dim)
        q = rotate(self.q_norm(self.q_proj(x).view(heads).float()), layout).type_as(v).transpose(1, 2)
        k = rotate(self.k_norm(self.k_proj(x).view(heads).float()), layout).type_as(v).transpose(1, 2)
        if layout.cache is not None:
            k, v = layout.cache.extend(self, k, v)
        y = attend_apart(q, k, v, layout.spans) if layout.spans else attend(q, k, v, layout.mask)
        return self.o_proj(y.reshape(B, T, -1))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attention from (B, H, T, head_dim) to (B, T, H, head_dim)."""
    B, H, T, head_dim = q.shape
    if T == 1:  # the newest token sees every key, and heads that share their keys can go as one sequence
        return F.scaled_dot_product_attention(q.reshape(B, k.size(1), -1, head_dim), k, v, mask).reshape(B, 1, H, -1)
    if q.is_cuda and (mask is not None or q.dtype != torch.bfloat16):
        # Where flash attention may not apply, the memory-efficient kernel does, but not on grouped heads.
        k, v = (t.repeat_interleave(H // t.size(1), dim=1) for t in (k, v))
    if q.is_cpu and q.requires_grad and torch.is_autocast_enabled("cpu"):
        # A CPU's fused kernel has a slow backward in half precision. Plain matmuls beat it while the scores are few.
        if mask is None and T <= 512 and q.dtype == torch.bfloat16:  # float16 could overflow
            hide = q.new_full((T, T), -torch.inf).triu(1).repeat(H // k.size(1), 1)  # heads that share keys go as one
            scores = torch.baddbmm(hide, q.reshape(-1, len(hide), head_dim), k.flatten(0, 1).mT, alpha=head_dim**-0.5)
            return (scores.softmax(dim=-1) @ v.flatten(0, 1)).view(q.shape).transpose(1, 2)
        with torch.autocast("cpu", enabled=False):
            return attend(q.float(), k.float(), v.float(), mask)
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=k.size(1) != H)
    return y.transpose(1, 2)


def attend_apart(q: Tensor, k: Tensor, v: Tensor, spans: list[tuple[int, int]]) -> Tensor:
    """The same for sequences in one row. A mask would spend most work on pairs from different ones."""
    lengths, starts = zip(*spans, strict=True)
    if q.is_cuda and q.dtype == torch.bfloat16 and q.size(-1) % 8 == 0 and not any(starts):
        from torch.nn.attention.varlen import varlen_attn  # flash attention

        borders = torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32).to(q.device, non_blocking=True)
        q, k, v = (t[0].transpose(0, 1).repeat_interleave(q.size(1) // t.size(1), dim=1) for t in (q, k, v))
        return cast(Tensor, varlen_attn(q, k, v, borders, borders, max(lengths), max(lengths), window_size=(-1, 0)))
    outputs, pairs = [], torch.stack([k, v])
    for start, queries, own in zip(starts, q.split(lengths, dim=2), pairs.split(lengths, dim=3), strict=True):
        pairs = torch.cat([pairs[:, :, :, :start], own], dim=3) if start else own
        mask = q.new_ones(own.size(3), pairs.size(3), dtype=torch.bool).tril(start) if start else None
        keys, values = pairs.unbind()
        outputs.append(attend(queries, keys, values, mask))
    return torch.cat(outputs, dim=1)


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

        # Sort the visits by expert. An expert without tokens runs too: DDP waits for its zero gradient.
        chosen = torch.zeros_like(probabilities).scatter(-1, choices, 1 / self.top_k)
        order = choices.flatten().argsort(stable=True)  # (B * T * K)
        visitors, counts = order // self.top_k, chosen.count_nonzero(dim=(0, 1)).tolist()
        inputs = cast_once(x).flatten(0, 1).index_select(0, visitors).split(counts)
        outputs = torch.cat([expert(tokens) for expert, tokens in zip(self.experts, inputs, strict=True)])
        y = (self.shared_expert(x).type_as(x) if self.shared_expert else torch.zeros_like(x)).flatten(0, 1)
        y = y.index_add(0, visitors, outputs * weights.flatten()[order, None])
        return y.view_as(x), torch.stack([chosen, probabilities])


def balance_loss(routing: Tensor, targets: Tensor, packing: Packing | None = None) -> Tensor:
    """Switch Transformer's loss (Fedus et al. 2021), E * sum_e share_e * probability_e: 1 when even.

    It is taken per sequence and counted once for each target, so it adds up over micro-batches
    as the main loss does. `routing` is (layers, 2, B, T, E).
    """
    columns = torch.arange(targets.size(1), device=targets.device)
    positions = packing.positions if packing else columns.where(targets != IGNORE, -1)
    sequence = (positions.flatten() == 0).cumsum(dim=0)
    real, scored = positions.flatten() >= 0, targets.flatten() != IGNORE

    def per_sequence(values: Tensor) -> Tensor:
        return values.new_zeros(len(values) + 1, *values.shape[1:]).index_add(0, sequence, values)

    sums = per_sequence(routing.flatten(2, 3).movedim(2, 0) * real[:, None, None, None])  # (sequences, layers, 2, E)
    weights = per_sequence(scored.float()) / per_sequence(real.float()).clamp(min=1) ** 2
    return routing.size(-1) * ((sums[:, :, 0] * sums[:, :, 1]).sum(dim=2).mean(dim=1) * weights).sum()


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = MoE(config) if config.n_experts else MLP(config.dim, config.hidden_dim)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor | None]:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), layout))
        y = self.mlp(self.post_attention_layernorm(x))
        y, routing = y if isinstance(self.mlp, MoE) else (y, None)
        return x + self.dropout(y), routing


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.recompute = False  # activation checkpointing: keep only each block's input for the backward pass

    def forward(self, x: Tensor, packing: Packing | None, cache: KVCache | None) -> tuple[Tensor, list[Tensor]]:
        layout = make_layout(x, packing, cache, self.config)
        x, routings = self.dropout(x), []  # (B, T, D)
        for layer in self.layers:
            if self.recompute and self.training:
                x, routing = checkpoint(layer, x, layout, use_reentrant=False)
            else:
                x, routing = layer(x, layout)
            if routing is not None:
                routings.append(routing)
        if cache:
            cache.length += x.size(1)
        return self.norm(x), routings


def nll(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")


def measure_in_chunks(lm_head: Any, measure: Measure, x: Tensor, targets: Tensor, places: Tensor) -> Tensor:
    in_place = hasattr(measure, "in_place")

    def head(x: Tensor, targets: Tensor, places: Tensor) -> Tensor:
        return measure(lm_head(x) if in_place else lm_head(x).float(), targets, places)

    if torch.compiler.is_compiling():  # the compiler fuses the loss by itself
        return head(x, targets, places)
    size = max(1, MAX_LOGITS // (1 if in_place else 3) // len(lm_head.weight))
    *chunks, last = zip(x.split(size), targets.split(size), places.split(size), strict=True)
    return torch.cat([*(checkpoint(head, *chunk, use_reentrant=False) for chunk in chunks), head(*last)])


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
        self.lm_head = Linear(config.dim, config.vocab_size, bias=False)
        # Blocks start as the identity and an untied head as the uniform guess, so that high rates
        # are safe from the first step.
        for name, parameter in self.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight", ".bias")):
                nn.init.zeros_(parameter)
        if config.tie_embeddings:
            self.lm_head.weight = nn.init.normal_(self.model.embed_tokens.weight, std=0.02)

    def embed(self, inputs: Tensor) -> Tensor:
        return self.model.embed_tokens(inputs).float()  # the residual stream stays in fp32

    def forward(
        self,
        inputs: Tensor,
        targets: Tensor | None = None,
        packing: Packing | None = None,
        cache: KVCache | None = None,
        measure: Measure = nll,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With targets: the `measure` of each (B, T), by default its loss, and the summed balance loss.

        Without: the logits (B, T, V). With a cache only the last position gets them, (B, 1, V).
        """
        x, routings = self.model(self.embed(inputs), packing, cache)
        if targets is None:
            return self.lm_head(x[:, -1:] if cache else x)
        balance = balance_loss(torch.stack(routings), targets, packing) if routings else x.new_zeros(())
        x, flat = x.flatten(0, 1), targets.flatten()
        if packing:  # in conversations many positions have no target, and need no logits
            scored = measure_in_chunks(self.lm_head, measure, x[packing.places], flat[packing.places], packing.places)
            values = scored.new_zeros(len(flat), *scored.shape[1:]).index_copy_(0, packing.places, scored)
        else:
            values = measure_in_chunks(self.lm_head, measure, x, flat, torch.arange(len(flat), device=x.device))
        return values.unflatten(0, targets.shape), balance
