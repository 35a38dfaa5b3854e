"""Translating between our `ModelConfig` and the `config.json` of Llama and Qwen."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from common import stand_in
from common.console import UserError, excerpt, first_line, library
from common.files import Json
from common.settings import ALL_EXPERTS, LARGEST, check_size, default_of
from model import Architecture, ModelConfig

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
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Unsupported(UserError):
    """model.py does not compute this model. transformers may."""


def user_fields() -> list[dataclasses.Field]:
    """The config fields that an edit has added to model.py."""
    known = {*NAMES, *MOE_NAMES, *_OWN_NAMES, "rope_scaling", "dropout"}
    return [field for field in dataclasses.fields(ModelConfig) if field.name not in known]


def windowed_layers(config: ModelConfig) -> list[bool]:
    return [bool(config.sliding_window) and index not in config.full_layers for index in range(config.n_layer)]


def model_type(config: ModelConfig) -> str:
    """The stock model that computes the same as model.py does now, or `flatlm`, which other tools refuse."""
    stock = {(False, False, False): "llama", (False, True, False): "qwen2"}
    stock |= {(True, False, False): "qwen3", (True, False, True): "qwen3_moe"}
    kind = stock.get((config.qk_norm, config.qkv_bias, config.n_experts > 0), "flatlm")
    windowed = windowed_layers(config)
    if any(windowed) and (kind == "llama" or (kind == "qwen3_moe" and not all(windowed))):
        return "flatlm"
    if config.n_shared_experts or any(getattr(config, field.name) != default_of(field) for field in user_fields()):
        return "flatlm"
    if kind == "flatlm" or not stand_in.is_edited(config):
        return kind
    from common.edits import reference

    return kind if reference.is_computed(config) else "flatlm"


def to_hf(config: Any) -> Json:
    if hasattr(config, "as_json"):  # another architecture
        return config.as_json()
    kind = model_type(config)
    spec: Json = {"architectures": [f"{CLASSES[kind]}ForCausalLM"], "model_type": kind, "hidden_act": "silu"}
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


def from_hf(spec: Json, origin: Path) -> ModelConfig:
    """The model that a config.json describes. A decoder that model.py does not compute is left to transformers."""
    kind = spec.get("model_type")
    try:
        if kind == "t5":
            import model_t5

            _check_sizes(spec, origin, model_t5.NAMES.items())
            return model_t5.T5Config.from_json(spec)
        names = [*NAMES.items(), *MOE_NAMES.items(), ("n_shared_experts", "n_shared_experts")]
        _check_sizes(
            spec, origin, [*names, ("n_experts", "num_local_experts"), ("hidden_dim", "moe_intermediate_size")]
        )
        if kind not in CLASSES:
            raise _unsupported(origin, "model_type", kind)
        config = _decoder_from_hf(spec, origin)
        _check_experts(config)
        return config
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{origin} is incomplete or inconsistent: {error}") from error
    except Unsupported as refusal:
        if kind in ("flatlm", None):
            raise
        library("transformers", "hf", f"{refusal} by model.py. Running it through transformers")
    return _foreign(spec, origin)


def _foreign(spec: Json, origin: Path) -> ModelConfig:
    from model_hf import HFConfig

    try:
        return HFConfig.read(origin.parent)
    except Exception as error:  # transformers and its config classes raise many kinds
        kind = f"model_type={spec['model_type']!r}"
        if "auto_map" in spec:
            raise UserError(f"{origin}: {kind} needs code from the model's folder, which flatlm never runs") from error
        raise UserError(f"{origin}: transformers cannot run {kind}: {first_line(error)}") from error


def _check_sizes(spec: Json, origin: Path, names: Iterable[tuple[str, str]]) -> None:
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


def _unsupported(origin: Path, name: str, value: object) -> UserError:
    return Unsupported(f"{origin}: {name}={value!r} is not supported")


def _decoder_from_hf(spec: Json, origin: Path) -> ModelConfig:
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

    values: Json = {"qk_norm": kind.startswith("qwen3"), "qkv_bias": kind == "qwen2"}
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


def _window_from_hf(spec: Json, origin: Path) -> Json:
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


def new_config(cfg: Any, vocab_size: int) -> ModelConfig:
    """Of a new model, from settings that hold an Architecture."""
    shape = {field.name: getattr(cfg, field.name) for field in dataclasses.fields(Architecture)}
    # GPUs are much faster on a large vocabulary when it is padded, as GPT-2's 50,257 to 50,304.
    padding = -vocab_size % 64 if vocab_size > 2**15 else 0
    try:
        config = ModelConfig(vocab_size=vocab_size + padding, seq_len=cfg.seq_len, dropout=cfg.dropout, **shape)
        _check_experts(config)
        if config.full_layers and not (config.sliding_window and max(config.full_layers) < config.n_layer):
            raise ValueError(f"full_layers needs a sliding_window, and blocks from 0 to {config.n_layer - 1}")
    except ValueError as error:
        raise UserError(str(error)) from error
    check_size("head_dim", config.head_dim, "dim / n_head")
    return config
