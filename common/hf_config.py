"""Translating between our `ModelConfig` and the `config.json` of Llama, Qwen and T5."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any

import torch

from common import tensors
from common.console import UserError, excerpt
from common.edits import reference
from common.settings import ALL_EXPERTS, LARGEST, check_size
from model import Architecture, ModelConfig
from model_hf import HFConfig
from model_t5 import T5Config

CLASSES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "flatlm": "Flatlm"}
NAMES = {  # ours, and theirs
    "vocab_size": "vocab_size",
    "seq_len": "max_position_embeddings",
    "dim": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_kv_head": "num_key_value_heads",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
MOE_NAMES = {"n_experts": "num_experts", "experts_per_token": "num_experts_per_tok"}
_OWN_NAMES = ("qk_norm", "qkv_bias", "n_shared_experts", "sliding_window", "full_layers")  # in a `flatlm` config
FIXED = {  # settings of theirs for which model.py has only this value
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "quantization_config": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
T5_NAMES = {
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


class Unsupported(UserError):
    """model.py does not compute this model. transformers may."""


def user_fields() -> list[dataclasses.Field]:
    """The config fields that an edit has added to model.py."""
    known = {*NAMES, *MOE_NAMES, *_OWN_NAMES, "rope_scaling", "dropout"}
    return [field for field in dataclasses.fields(ModelConfig) if field.name not in known]


def default_of(field: dataclasses.Field) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def windowed_layers(config: ModelConfig) -> list[bool]:
    return [bool(config.sliding_window) and index not in config.full_layers for index in range(config.n_layer)]


def model_type(config: ModelConfig) -> str:
    """The stock model that computes the same as model.py does now, or `flatlm`, which other tools refuse."""
    if isinstance(config, T5Config):
        return "t5"
    if isinstance(config, HFConfig):
        return config.spec.model_type
    stock = {(False, False, False): "llama", (False, True, False): "qwen2"}
    stock |= {(True, False, False): "qwen3", (True, False, True): "qwen3_moe"}
    kind = stock.get((config.qk_norm, config.qkv_bias, config.n_experts > 0), "flatlm")
    windowed = windowed_layers(config)
    if any(windowed) and (kind == "llama" or (kind == "qwen3_moe" and not all(windowed))):
        return "flatlm"
    if config.n_shared_experts or any(getattr(config, field.name) != default_of(field) for field in user_fields()):
        return "flatlm"
    return kind if kind != "flatlm" and reference.is_computed(config) else "flatlm"


def to_hf(config: ModelConfig) -> dict[str, Any]:
    if isinstance(config, HFConfig):
        return config.as_json(torch.float32)
    kind = model_type(config)
    if isinstance(config, T5Config):
        spec: dict[str, Any] = {"architectures": ["T5ForConditionalGeneration"], "model_type": kind}
        spec |= {"feed_forward_proj": "gated-gelu" if config.gated else "relu", "is_encoder_decoder": True}
        return spec | {theirs: getattr(config, ours) for ours, theirs in T5_NAMES.items()}
    spec = {"architectures": [f"{CLASSES[kind]}ForCausalLM"], "model_type": kind, "hidden_act": "silu"}
    spec |= {theirs: getattr(config, ours) for ours, theirs in NAMES.items()}
    if config.rope_scaling:
        spec["rope_scaling"] = {"rope_type": "llama3", **config.rope_scaling}
    if config.n_experts:
        spec |= {theirs: getattr(config, ours) for ours, theirs in MOE_NAMES.items()}
        spec |= {"moe_intermediate_size": config.hidden_dim, "norm_topk_prob": config.experts_per_token > 1}
    if kind == "flatlm":
        spec |= {name: getattr(config, name) for name in _OWN_NAMES}
    elif any(windowed := windowed_layers(config)):
        spec |= {"use_sliding_window": True, "sliding_window": config.sliding_window}
        spec["layer_types"] = ["sliding_attention" if one else "full_attention" for one in windowed]
        spec["max_window_layers"] = windowed.index(True)  # for tools that do not read layer_types
    if added := {field.name: getattr(config, field.name) for field in user_fields()}:
        spec |= added | {"flatlm_fields": list(added)}
    return spec


def from_hf(spec: dict[str, Any], origin: Path) -> ModelConfig:
    """The model that a config.json describes. If the weights lie beside it, they say whether the head is tied."""
    kind = spec.get("model_type")
    if kind not in (*CLASSES, "t5"):
        raise Unsupported(f"{_unsupported(origin, 'model_type', kind)}; it must be one of {', '.join(CLASSES)}, t5")
    _check_sizes(spec, origin)
    try:
        config = _t5_from_hf(spec, origin) if kind == "t5" else _decoder_from_hf(spec, origin)
        _check_experts(config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{origin} is incomplete or inconsistent: {error}") from error
    if tensors.exist(origin.parent, "model"):
        config.tie_embeddings = is_tied(config, tensors.index(origin.parent, "model"))
    return config


def read(spec: dict[str, Any], origin: Path) -> ModelConfig:
    """As `from_hf`, but a decoder that model.py does not compute is left to transformers."""
    try:
        return from_hf(spec | {"quantization_config": None}, origin)
    except Unsupported as refusal:
        if spec.get("model_type") in ("t5", "flatlm", None):
            raise
        if not importlib.util.find_spec("transformers"):
            raise UserError(
                f"{refusal} by model.py. To run it through transformers, `pip install transformers`"
            ) from None
    _check_sizes(spec, origin)
    try:
        return HFConfig.read(origin.parent)
    except Exception as error:  # transformers and its config classes raise many kinds
        kind = f"model_type={spec['model_type']!r}"
        if "auto_map" in spec:
            raise UserError(f"{origin}: {kind} needs code from the model's folder, which flatlm never runs") from error
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{origin}: transformers cannot run {kind}: {reason}") from error


def _check_sizes(spec: dict[str, Any], origin: Path) -> None:
    names = [*NAMES.items(), *MOE_NAMES.items(), *T5_NAMES.items(), ("n_shared_experts", "n_shared_experts")]
    names += [("n_experts", "num_local_experts"), ("hidden_dim", "moe_intermediate_size")]
    for ours, theirs in names:
        if ours not in LARGEST or (size := spec.get(theirs)) is None:
            continue
        least = 0 if ours.endswith("experts") else 1
        if type(size) is not int or size < least:
            raise UserError(f"{origin}: {theirs} must be a whole number of at least {least}, not {excerpt(size)}")
        check_size(ours, size, f"{origin}: {theirs}")


def _check_experts(config: ModelConfig) -> None:
    if config.n_layer * config.n_experts > ALL_EXPERTS:
        shape = f"n_layer={config.n_layer} times n_experts={config.n_experts}"
        raise ValueError(f"{shape} must be at most {ALL_EXPERTS:,}")


def is_tied(config: ModelConfig, stored: dict[str, Path]) -> bool:
    """As in transformers, a stored head that differs from the embedding wins over tie_word_embeddings."""
    is_t5 = isinstance(config, T5Config)
    if tensors.HEAD not in stored:
        return config.tie_embeddings or is_t5  # transformers 5 calls every T5 tied, so only the weights tell
    embedding = "shared.weight" if is_t5 else tensors.EMBEDDING
    if not config.tie_embeddings or embedding not in stored:
        return config.tie_embeddings
    return torch.equal(tensors.read(stored[tensors.HEAD], tensors.HEAD), tensors.read(stored[embedding], embedding))


def _unsupported(origin: Path, name: str, value: object) -> UserError:
    return Unsupported(f"{origin}: {name}={value!r} is not supported")


def _decoder_from_hf(spec: dict[str, Any], origin: Path) -> ModelConfig:
    kind = spec["model_type"]
    # transformers 4 has rope_theta and rope_scaling; transformers 5 has both in rope_parameters.
    rope = (spec.get("rope_parameters") or {}) | (spec.get("rope_scaling") or {})
    spec = spec | {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    added = {field.name: field for field in user_fields()}
    saved = spec.get("flatlm_fields", [])
    if kind == "flatlm" and (unknown := [name for name in saved if name not in added]):
        advice = "The code that trained it is in its run's folder `source`"
        raise UserError(f"{origin} has the field '{unknown[0]}', which this model.py lacks. {advice}")
    for name, value in FIXED.items():
        if name not in saved and spec.get(name) not in (value, None):
            raise _unsupported(origin, name, spec[name])

    values: dict[str, Any] = {"qk_norm": kind.startswith("qwen3"), "qkv_bias": kind == "qwen2"}
    values["head_dim"] = 128 if kind == "qwen3" else 0
    values |= {ours: spec[theirs] for ours, theirs in NAMES.items() if spec.get(theirs) is not None}
    if kind == "flatlm":
        values |= {name: spec[name] for name in _OWN_NAMES if name in spec}
    else:
        values |= _window_from_hf(spec, origin)
    for name, field in added.items():
        if name in spec and (kind == "flatlm" or name in saved):
            values[name] = tuple(spec[name]) if isinstance(field.default, tuple) else spec[name]  # JSON has no tuples
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "llama3":
        values["rope_scaling"] = {name: rope[name] for name in LLAMA3_ROPE}
    elif rope_type != "default":
        raise _unsupported(origin, "rope_type", rope_type)
    if experts := spec.get("num_experts", spec.get("num_local_experts")):
        top_k = spec["num_experts_per_tok"]
        values |= {"n_experts": experts, "experts_per_token": top_k, "hidden_dim": spec["moe_intermediate_size"]}
        if spec.get("norm_topk_prob", False) != (top_k > 1):
            raise _unsupported(origin, f"num_experts_per_tok={top_k} with norm_topk_prob", top_k == 1)
    return ModelConfig(**values)


def _window_from_hf(spec: dict[str, Any], origin: Path) -> dict[str, Any]:
    kind, kinds = spec["model_type"], spec.get("layer_types") or []
    window = spec.get("sliding_window", 4096) if spec.get("use_sliding_window") else None
    if set(kinds) - {"full_attention", "sliding_attention" if window else None}:
        raise _unsupported(origin, "layer_types", kinds)
    if not window:
        return {}
    if kind == "llama":
        raise _unsupported(origin, "use_sliding_window", True)
    full = [index for index, one in enumerate(kinds) if one == "full_attention"]
    if kind == "qwen3_moe":  # all its layers have the window
        full = []
    elif not kinds:
        full = list(range(min(spec.get("max_window_layers", 28), spec["num_hidden_layers"])))
    return {"sliding_window": window, "full_layers": full}


def _t5_from_hf(spec: dict[str, Any], origin: Path) -> T5Config:
    if (feed_forward := spec.get("feed_forward_proj", "relu")) not in ("relu", "gated-gelu"):
        raise _unsupported(origin, "feed_forward_proj", feed_forward)
    values: dict[str, Any] = {"seq_len": 512, "n_decoder_layer": spec.get("num_layers")}
    values |= {"gated": feed_forward != "relu", "scale_output": spec.get("tie_word_embeddings", True)}
    values |= {ours: spec[theirs] for ours, theirs in T5_NAMES.items() if spec.get(theirs) is not None}
    values["tie_embeddings"] = values["scale_output"]
    return T5Config(**values)


def new_config(cfg: Architecture, vocab_size: int, **more: Any) -> ModelConfig:
    shape = {field.name: getattr(cfg, field.name) for field in dataclasses.fields(Architecture)}
    # GPUs are much faster on a large vocabulary when it is padded, as GPT-2's 50,257 to 50,304.
    padding = -vocab_size % 64 if vocab_size > 2**15 else 0
    try:
        config = ModelConfig(vocab_size=vocab_size + padding, **shape, **more)
        _check_experts(config)
        if config.full_layers and not (config.sliding_window and max(config.full_layers) < config.n_layer):
            raise ValueError(f"full_layers needs a sliding_window, and blocks from 0 to {config.n_layer - 1}")
    except ValueError as error:
        raise UserError(str(error)) from error
    check_size("head_dim", config.head_dim, "dim / n_head")
    return config
