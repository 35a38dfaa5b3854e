"""What Llama and Qwen compute, written apart from model.py. It tells whether an edited model is still one of them."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

import model
from common import stand_in
from common.files import Json
from model import ModelConfig

LONGEST = 1024  # tokens of the comparison. Past them only the rule in `sees` is compared
_results: dict[tuple, list[tuple[Tensor, Tensor]]] = {}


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
        return y + swiglu(x, f"{name}.shared_expert") if config.n_shared_experts else y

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
    if not _has_stock_weights(config) or not _has_stock_rule(config):
        return False
    return all((ours - theirs).abs().max() <= 1e-4 * theirs.abs().max() for ours, theirs in _trials(config))


def stamp(config: ModelConfig) -> Json:
    """What a saved model records of edited code: a few outputs, by which later code is known to compute the same."""
    outputs = [ours[:: max(1, len(ours) // 8), :4].flatten() for ours, _ in _trials(config)]
    if not config.has_encoder:  # a window may be longer than the trials
        query, keys = torch.tensor([[config.seq_len - 1]]), torch.arange(config.seq_len)[None]
        outputs += [model.sees(query, keys, index, config).sum()[None] for index in range(config.n_layer)]
    is_stock = config.has_encoder or is_computed(config)
    return {"edited_code": None if is_stock else stand_in.DIGEST, "code_outputs": torch.cat(outputs).tolist()}


def has_changed(saved: Json, config: ModelConfig) -> bool:
    """Whether the code computes something else now than when it wrote the stamp `saved`."""
    now = stamp(config)
    if "code_outputs" not in saved:  # the code was as shipped, or an earlier release noted only that it was not
        return bool(saved.get("edited_code")) != bool(now["edited_code"])
    before, after = (torch.tensor(one["code_outputs"]) for one in (saved, now))
    return before.shape != after.shape or not torch.allclose(before, after, rtol=1e-5, atol=2e-3)


def _has_stock_weights(config: ModelConfig) -> bool:
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        names = model.Transformer(config).state_dict().keys()
    return names == weight_names(config)


def _has_stock_rule(config: ModelConfig) -> bool:
    queries, keys = torch.tensor([[0], [config.seq_len - 1]]), torch.arange(config.seq_len)[None]
    rules = ((model.sees(queries, keys, i, config), _sees(queries, keys, i, config)) for i in range(config.n_layer))
    return all((ours == theirs).all() for ours, theirs in rules)


def _trials(config: ModelConfig) -> list[tuple[Tensor, Tensor]]:
    """A long text through all blocks finds windows. A short one with large weights finds caps and other routers."""

    def both(narrow: ModelConfig) -> list[tuple[Tensor, Tensor]]:
        shallow = replace(narrow, n_layer=min(2, narrow.n_layer), n_experts=config.n_experts)
        return [_trial(narrow, LONGEST, gain=1.0), _trial(shallow, 16, gain=4.0)]

    key = (repr(config), stand_in.code_in_use())
    if key not in _results:  # every checkpoint asks
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
            _results[key] = stand_in.on_narrowed(both, config)
    return _results[key]


def _trial(config: ModelConfig, length: int, gain: float) -> tuple[Tensor, Tensor]:
    """The logits of a stand-in, and those of the stock model with its weights: NaN if it has others."""
    torch.manual_seed(0)
    ours = stand_in.at_random(config, gain=gain)
    for name, weight in ours.named_parameters():
        if gain > 1 and name.endswith(("q_norm.weight", "k_norm.weight")):  # only these make attention scores large
            weight.data = 2 * weight
    ids = torch.arange(min(length, config.seq_len)) ** 2 % min(89, config.vocab_size)
    actual = stand_in.run(ours, ids[None])[0]
    try:
        return actual, logits(ours.state_dict().__getitem__, config, ids)
    except (KeyError, RuntimeError):
        return actual, torch.tensor(math.nan)
