"""What Llama and Qwen compute, written apart from model.py. It tells whether an edited model is still one of them."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

import model
from common import stand_in, stock
from model import ModelConfig

LONGEST = 1024  # tokens of the comparison. Past them only the rule in `sees` is compared
_verdicts: dict[tuple[str, str], bool] = {}


def weight_names(config: ModelConfig) -> set[str]:
    """The names of the weights that the stock model saves."""
    feed_forwards = [f"mlp.experts.{number}" for number in range(config.n_experts)] or ["mlp"]
    layers = ["input_layernorm", "post_attention_layernorm", *(f"self_attn.{x}_proj" for x in "qkvo")]
    if config.n_experts:
        layers.append("mlp.gate")
    if config.n_shared_experts:
        feed_forwards.append("mlp.shared_expert")
    if config.qk_norm:
        layers += ["self_attn.q_norm", "self_attn.k_norm"]
    layers += [f"{mlp}.{part}_proj" for mlp in feed_forwards for part in ("gate", "up", "down")]
    in_block = [f"{layer}.weight" for layer in layers]
    if config.qkv_bias:
        in_block += [f"self_attn.{x}_proj.bias" for x in "qkv"]
    names = {f"model.layers.{index}.{name}" for index in range(config.n_layer) for name in in_block}
    return names | {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"}


def _sees(query: Tensor, key: Tensor, index: int, config: ModelConfig) -> Tensor:
    windowed = config.sliding_window and index not in config.full_layers
    return (query >= key) & (query - key < (config.sliding_window if windowed else math.inf))


def _rotation(length: int, config: ModelConfig) -> Tensor:
    """A complex factor for each position and pair of channels, (T, head_dim / 2)."""
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = (turns - scaling["low_freq_factor"]) / (scaling["high_freq_factor"] - scaling["low_freq_factor"])
        frequencies = torch.lerp(frequencies / scaling["factor"], frequencies, kept.clamp(0, 1))
    angles = torch.outer(torch.arange(length), frequencies)
    return torch.polar(torch.ones_like(angles), angles)


@torch.no_grad()
def logits(read: Callable[[str], Tensor], config: ModelConfig, ids: Tensor) -> Tensor:
    """For one sequence, (T) to (T, V), on the CPU. `read` gives a weight by its name, so none has to be held."""
    positions = torch.arange(len(ids))
    rotation = _rotation(len(ids), config)

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ read(f"{name}.weight").float().T

    def norm(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], read(f"{name}.weight").float(), config.norm_eps)

    def heads(x: Tensor, name: str, part: str) -> Tensor:
        x = linear(x, f"{name}.{part}_proj")
        if config.qkv_bias:
            x = x + read(f"{name}.{part}_proj.bias")
        x = x.unflatten(1, (-1, config.head_dim)).transpose(0, 1)  # (H, T, head_dim)
        if part == "v":
            return x
        if config.qk_norm:
            x = norm(x, f"{name}.{part}_norm")
        turned = torch.complex(*x.chunk(2, dim=-1)) * rotation
        return torch.cat([turned.real, turned.imag], dim=-1)

    def swiglu(x: Tensor, name: str) -> Tensor:
        return linear(F.silu(linear(x, f"{name}.gate_proj")) * linear(x, f"{name}.up_proj"), f"{name}.down_proj")

    def experts(x: Tensor, name: str) -> Tensor:
        weights, choices = linear(x, f"{name}.gate").softmax(dim=-1).topk(config.experts_per_token)
        if config.experts_per_token > 1:
            weights = F.normalize(weights, p=1)
        y = torch.zeros_like(x)
        for expert in choices.unique().tolist():
            y += (weights * (choices == expert)).sum(dim=1, keepdim=True) * swiglu(x, f"{name}.experts.{expert}")
        return y

    x = read("model.embed_tokens.weight")[ids].float()  # (T, D)
    for index in range(config.n_layer):
        block = f"model.layers.{index}"
        normed = norm(x, f"{block}.input_layernorm")
        q, k, v = (heads(normed, f"{block}.self_attn", part)[None] for part in "qkv")
        mask = _sees(positions[:, None], positions, index, config)
        y = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0]
        x = x + linear(y.transpose(0, 1).flatten(1), f"{block}.self_attn.o_proj")
        normed = norm(x, f"{block}.post_attention_layernorm")
        x = x + (experts if config.n_experts else swiglu)(normed, f"{block}.mlp")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if config.tie_embeddings else "lm_head")


def is_computed(config: ModelConfig) -> bool:
    """Whether model.py, as it is now, has the stock model's weights for this config and gives its logits."""
    if not stock.is_edited("model"):
        return True
    key = (repr(config), stock.digest("model"))
    if key not in _verdicts:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            _verdicts[key] = _has_stock_weights(config) and _has_stock_rule(config) and _has_stock_logits(config)
    return _verdicts[key]


def _has_stock_weights(config: ModelConfig) -> bool:
    with torch.device("meta"):
        names = model.Transformer(config).state_dict().keys()
    return names == weight_names(config)


def _has_stock_rule(config: ModelConfig) -> bool:
    queries, keys = torch.tensor([[0], [config.seq_len - 1]]), torch.arange(config.seq_len)[None]
    rules = ((model.sees(queries, keys, i, config), _sees(queries, keys, i, config)) for i in range(config.n_layer))
    return all((ours == theirs).all() for ours, theirs in rules)


def _has_stock_logits(config: ModelConfig) -> bool:
    """A long text through all blocks finds windows. A short one with large weights finds caps and other routers."""

    def agree(narrow: ModelConfig) -> bool:
        shallow = replace(narrow, n_layer=min(2, narrow.n_layer), n_experts=config.n_experts)
        return _agrees(narrow, LONGEST, gain=1.0) and _agrees(shallow, 16, gain=4.0)

    try:
        return stand_in.on_narrowed(agree, config)
    except Exception:  # the stock model runs at any depth, and with these shapes
        return False


def _agrees(config: ModelConfig, length: int, gain: float) -> bool:
    ours = stand_in.at_random(config, gain=gain)
    weights = ours.state_dict()
    if gain > 1:  # under QK-norm, only the norms' weights make the attention scores large
        for name, weight in weights.items():
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                weight.set_(2 * weight)
        ours.load_state_dict(weights, assign=True)
    ids = torch.arange(min(length, config.seq_len)) ** 2 % min(89, config.vocab_size)
    theirs = logits(weights.__getitem__, config, ids)
    return bool((ours(ids[None])[0] - theirs).abs().max() <= 1e-4 * theirs.abs().max())
