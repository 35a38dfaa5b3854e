"""T5 (Raffel et al. 2020): an encoder reads the source, and a decoder that attends to it writes the target.

Parameters have the names that transformers gives them, so it opens what this saves, and the reverse.

Shapes: B rows, S source positions, T target positions, D `dim`, H heads, V `vocab_size`.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from model import IGNORE, KVCache, Linear, Measure, Model, ModelConfig, RMSNorm, nll, recomputed, sdpa

NAMES = {  # ours, and those in config.json
    "vocab_size": "vocab_size",
    "seq_len": "n_positions",
    "dim": "d_model",
    "n_layer": "num_layers",
    "n_decoder_layer": "num_decoder_layers",
    "n_head": "num_heads",
    "head_dim": "d_kv",
    "hidden_dim": "d_ff",
    "tie_embeddings": "tie_word_embeddings",
    "scale_output": "scale_decoder_outputs",
    "norm_eps": "layer_norm_epsilon",
    "n_buckets": "relative_attention_num_buckets",
    "max_distance": "relative_attention_max_distance",
    "start_id": "decoder_start_token_id",
}


@dataclass(kw_only=True)
class T5Config(ModelConfig):
    """Of the decoder's settings, T5 has the sizes, tie_embeddings, norm_eps and dropout."""

    n_decoder_layer: int
    gated: bool = True  # a feed-forward layer with gated GELU, as in T5 v1.1 and Flan-T5; False: ReLU
    scale_output: bool = False  # divide by sqrt(dim) before the head, as the first T5 does for its tied one
    n_buckets: int = 32  # of relative positions
    max_distance: int = 128  # all greater distances share a bucket
    start_id: int = 0  # the token that the decoder starts from
    qk_norm: bool = False

    has_encoder: ClassVar[bool] = True

    def build(self) -> "T5":
        return T5(self)

    @classmethod
    def from_json(cls, spec: dict[str, Any]) -> "T5Config":
        if (feed_forward := spec.get("feed_forward_proj", "relu")) not in ("relu", "gated-gelu"):
            raise ValueError(f"feed_forward_proj={feed_forward!r} is not supported")
        values: dict[str, Any] = {"seq_len": 512, "n_decoder_layer": spec.get("num_layers")}
        values |= {"gated": feed_forward != "relu", "scale_output": spec.get("tie_word_embeddings", True)}
        values |= {ours: spec[theirs] for ours, theirs in NAMES.items() if spec.get(theirs) is not None}
        return cls(**values | {"tie_embeddings": values["scale_output"]})

    def as_json(self) -> dict[str, Any]:
        spec: dict[str, Any] = {"architectures": ["T5ForConditionalGeneration"], "model_type": "t5"}
        spec |= {"feed_forward_proj": "gated-gelu" if self.gated else "relu", "is_encoder_decoder": True}
        return spec | {theirs: getattr(self, ours) for ours, theirs in NAMES.items()}


class SourceCache(KVCache):
    """Also the sources, with their keys and values. Beams that stand side by side share those of one source."""

    def __init__(self, sources: Tensor) -> None:
        super().__init__(capacity=16)
        self.sources = sources
        self.crossed: dict[nn.Module, Tensor] = {}

    def select(self, rows: Tensor, sources: Tensor | None = None) -> None:
        super().select(rows)
        if sources is None or len(sources) < len(self.sources):
            sources = rows if sources is None else sources
            self.sources = self.sources[sources]
            self.crossed = {layer: pair[:, sources] for layer, pair in self.crossed.items()}


def bucket(offsets: Tensor, causal: bool, config: T5Config) -> Tensor:
    """For each key's position minus its query's: near ones get a bucket each, far ones share ever wider ones."""
    count = config.n_buckets if causal else config.n_buckets // 2  # for each direction
    distance, exact = offsets.abs(), count // 2
    far = exact + (torch.log(distance / exact) / math.log(config.max_distance / exact) * (count - exact)).long()
    return torch.where(distance < exact, distance, far.clamp(max=count - 1)) + (0 if causal else count) * (offsets > 0)


class Attention(nn.Module):
    def __init__(self, config: T5Config, has_bias: bool = False) -> None:
        super().__init__()
        self.heads = (config.n_head, config.head_dim)
        self.q, self.k, self.v = (Linear(config.dim, math.prod(self.heads), bias=False) for _ in range(3))
        self.o = Linear(math.prod(self.heads), config.dim, bias=False)
        nn.init.normal_(self.q.weight, std=(config.dim * config.head_dim) ** -0.5)
        if has_bias:
            self.relative_attention_bias = nn.Embedding(config.n_buckets, config.n_head)

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(2, self.heads).transpose(1, 2)  # (B, H, T, head_dim)

    def attend(self, x: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        q = self.split(self.q(x).view(len(k), -1, self.q.out_features))
        # `bias` is added to the scores or, if it is boolean, says which keys are seen. The scale is in q's weights.
        is_probed = torch.is_grad_enabled() and not self.training  # as in model.py
        with sdpa_kernel(SDPBackend.MATH) if is_probed else nullcontext():
            y = sdpa(q, k, v, bias, scale=1.0)
        return self.o(y.transpose(1, 2).reshape(*x.shape[:2], -1))


class SelfAttention(Attention):
    def forward(self, x: Tensor, bias: Tensor, cache: KVCache | None) -> Tensor:
        k, v = self.split(self.k(x)), self.split(self.v(x))
        return self.attend(x, *cache.extend(self, k, v) if cache else (k, v), bias)


class EncDecAttention(Attention):
    def forward(self, x: Tensor, memory: Tensor | None, mask: Tensor, cache: SourceCache | None) -> Tensor:
        if cache and memory is None:
            return self.attend(x, *cache.crossed[self].unbind(), mask)  # type: ignore[call-arg]
        k, v = self.split(self.k(memory)), self.split(self.v(memory))
        if cache:
            cache.crossed[self] = torch.stack([k, v])
        return self.attend(x, k, v, mask)


class DenseReluDense(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.gated = config.gated
        if config.gated:
            self.wi_0, self.wi_1 = (Linear(config.dim, config.hidden_dim, bias=False) for _ in range(2))
        else:
            self.wi = Linear(config.dim, config.hidden_dim, bias=False)
        self.wo = Linear(config.hidden_dim, config.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.wo(F.gelu(self.wi_0(x), approximate="tanh") * self.wi_1(x) if self.gated else F.relu(self.wi(x)))


class Residual(nn.Module):
    """x + layer(norm(x)). The layer's parameters are stored under the name of its class."""

    def __init__(self, layer: nn.Module, config: T5Config) -> None:
        super().__init__()
        self.name = type(layer).__name__
        self.add_module(self.name, layer)
        self.layer_norm = RMSNorm(config.dim, config.norm_eps)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        return x + self.dropout(getattr(self, self.name)(self.layer_norm(x), *context))


class Block(nn.Module):
    is_block = True

    def __init__(self, config: T5Config, causal: bool, first: bool) -> None:
        super().__init__()
        self.config, self.causal = config, causal
        layers = [SelfAttention(config, first), *([EncDecAttention(config)] if causal else []), DenseReluDense(config)]
        self.layer: Any = nn.ModuleList(Residual(layer, config) for layer in layers)

    def position_bias(self, x: Tensor, mask: Tensor, start: int) -> Tensor:
        """What is added to the attention scores, (B or 1, H, T, keys). It also hides the future, or the padding."""
        keys = torch.arange(start + x.size(1), device=x.device)
        offsets = keys - keys[start:, None]
        bias = self.layer[0].SelfAttention.relative_attention_bias(bucket(offsets, self.causal, self.config))
        seen = offsets <= 0 if self.causal else mask
        bias = bias.float().permute(2, 0, 1)[None].where(seen, -torch.inf)
        return bias.clone(memory_format=torch.contiguous_format)  # fused kernels need a last stride of 1, even at S = 1

    def forward(
        self, x: Tensor, bias: Tensor | None, memory: Tensor | None, mask: Tensor, cache: SourceCache | None
    ) -> tuple[Tensor, Tensor | None]:
        """The first block gets no bias. It makes one, and returns it for the others."""
        made = self.position_bias(x, mask, cache.length if cache else 0) if bias is None else None
        x = self.layer[0](x, made if bias is None else bias, cache)
        if self.causal:
            x = self.layer[1](x, memory, mask, cache)
        return self.layer[-1](x), made


class Stack(nn.Module):
    def __init__(self, config: T5Config, n_layer: int, causal: bool) -> None:
        super().__init__()
        self.block = nn.ModuleList(Block(config, causal, first=number == 0) for number in range(n_layer))
        self.final_layer_norm = RMSNorm(config.dim, config.norm_eps)
        self.dropout = nn.Dropout(config.dropout)
        self.recompute = False  # activation checkpointing: keep only each block's input for the backward pass

    def forward(self, x: Tensor, memory: Tensor | None, mask: Tensor, cache: SourceCache | None) -> Tensor:
        x, bias = self.dropout(x.float()), None
        for block in self.block:
            if self.recompute and self.training:
                x, made = recomputed(block, x, bias, memory, mask, cache)
            else:
                x, made = block(x, bias, memory, mask, cache)
            bias = made if bias is None else bias
        return self.final_layer_norm(x)


class T5(Model):
    embedding_path = "shared"

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.shared = nn.Embedding(config.vocab_size, config.dim)
        self.encoder = Stack(config, config.n_layer, causal=False)
        self.decoder = Stack(config, config.n_decoder_layer, causal=True)
        self.lm_head = Linear(config.dim, config.vocab_size, bias=False)
        # As in model.py, blocks start as the identity and an untied head as the uniform guess.
        nn.init.zeros_(self.lm_head.weight)
        for module in self.modules():
            if isinstance(module, Attention):
                nn.init.zeros_(module.o.weight)
            if isinstance(module, DenseReluDense):
                nn.init.zeros_(module.wo.weight)
        if config.tie_embeddings:
            self.lm_head.weight = self.shared.weight

    def logits(self, x: Tensor) -> Tensor:
        return self.lm_head(x)

    def parameter_roles(self) -> dict[Tensor, str]:
        roles: dict[Tensor, str] = {self.shared.weight: "table"}
        for module in self.modules():
            if isinstance(module, Attention):
                roles[module.q.weight] = "query"
            if isinstance(module, Attention) and hasattr(module, "relative_attention_bias"):
                roles[module.relative_attention_bias.weight] = "position bias"
        return roles

    def forward(
        self,
        inputs: Tensor,
        targets: Tensor | None = None,
        sources: Tensor | None = None,
        cache: SourceCache | None = None,
        measure: Measure = nll,
    ) -> Any:
        """As `Transformer.forward`, without a balance loss.

        `inputs` (B, T) are the decoder's. `sources` (B, S) are padded with IGNORE, or else they come with the cache.
        """
        sources = cache.sources if cache else sources
        assert sources is not None
        mask, memory = (sources != IGNORE)[:, None, None], None  # (B, 1, 1, S)
        if not cache or not cache.crossed:
            memory = self.encoder(self.shared(sources.clamp(min=0)), None, mask, None)  # (B, S, D)
        x = self.decoder(self.shared(inputs), memory, mask, cache)  # (B, T, D)
        if self.config.scale_output:
            x = x * self.config.dim**-0.5
        if cache:
            cache.length += inputs.size(1)
        if targets is None:
            return self.logits(x)
        (places,) = (targets.flatten() != IGNORE).nonzero(as_tuple=True)
        values = self.in_chunks(
            self.logits, measure, x.flatten(0, 1), targets.flatten(), places, self.config.vocab_size
        )
        return values.unflatten(0, targets.shape), {}
