"""Model folders, in Hugging Face's format: transformers opens ours, and we open Llama's and Qwen's."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import files, hub, tensors
from common.console import UserError, notice
from common.tokenizer import Tokenizer
from model import Architecture, ModelConfig, Transformer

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
FIXED = {  # settings of theirs for which model.py has only this value
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "quantization_config": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def _own_fields() -> list[dataclasses.Field]:
    """Config fields that no stock model has a name for. Those that a user adds to model.py land here."""
    known = {*NAMES, *MOE_NAMES, "rope_scaling", "dropout"}
    return [field for field in dataclasses.fields(ModelConfig) if field.name not in known]


def model_type(config: ModelConfig) -> str:
    """The stock model that computes the same, or `flatlm`, which other tools refuse."""
    extras = [field for field in _own_fields() if field.name not in ("qk_norm", "qkv_bias")]
    if any(getattr(config, field.name) != field.default for field in extras):
        return "flatlm"
    stock = {(False, False, False): "llama", (False, True, False): "qwen2"}
    stock |= {(True, False, False): "qwen3", (True, False, True): "qwen3_moe"}
    return stock.get((config.qk_norm, config.qkv_bias, config.n_experts > 0), "flatlm")


def to_hf(config: ModelConfig) -> dict[str, Any]:
    kind = model_type(config)
    spec = {"architectures": [f"{CLASSES[kind]}ForCausalLM"], "model_type": kind, "hidden_act": "silu"}
    spec |= {theirs: getattr(config, ours) for ours, theirs in NAMES.items()}
    if config.rope_scaling:
        spec["rope_scaling"] = {"rope_type": "llama3", **config.rope_scaling}  # type: ignore[assignment]
    if config.n_experts:
        spec |= {theirs: getattr(config, ours) for ours, theirs in MOE_NAMES.items()}
        spec |= {"moe_intermediate_size": config.hidden_dim, "norm_topk_prob": config.experts_per_token > 1}  # type: ignore[dict-item]
    if kind == "flatlm":
        spec |= {field.name: getattr(config, field.name) for field in _own_fields()}
    return spec


def from_hf(spec: dict[str, Any], origin: Path) -> ModelConfig:
    def refuse(name: str, value: object) -> UserError:
        return UserError(f"{origin}: {name}={value!r} is not supported")

    kind = spec.get("model_type")
    if kind not in CLASSES:
        raise UserError(f"{refuse('model_type', kind)}; it must be one of {', '.join(CLASSES)}")
    # transformers 4 has rope_theta and rope_scaling; transformers 5 has both in rope_parameters.
    rope = (spec.get("rope_parameters") or {}) | (spec.get("rope_scaling") or {})
    spec = spec | {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    for name, value in FIXED.items():
        if spec.get(name) not in (value, None):
            raise refuse(name, spec[name])
    if set(spec.get("layer_types") or []) - {"full_attention"}:
        raise refuse("layer_types", spec["layer_types"])

    values = {"qk_norm": kind.startswith("qwen3"), "qkv_bias": kind == "qwen2", "head_dim": 128 * (kind == "qwen3")}
    values |= {ours: spec[theirs] for ours, theirs in NAMES.items() if spec.get(theirs) is not None}
    if kind == "flatlm":
        values |= {field.name: spec[field.name] for field in _own_fields() if field.name in spec}
    try:
        if (rope_type := rope.get("rope_type", rope.get("type", "default"))) == "llama3":
            values["rope_scaling"] = {name: rope[name] for name in LLAMA3_ROPE}
        elif rope_type != "default":
            raise refuse("rope_type", rope_type)
        if experts := spec.get("num_experts", spec.get("num_local_experts")):
            top_k = spec["num_experts_per_tok"]
            values |= {"n_experts": experts, "experts_per_token": top_k, "hidden_dim": spec["moe_intermediate_size"]}
            if spec.get("norm_topk_prob", False) != (top_k > 1):
                raise refuse(f"num_experts_per_tok={top_k} with norm_topk_prob", top_k == 1)
        return ModelConfig(**values)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{origin} is incomplete or inconsistent: {error}") from error


def weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """What a model stores. A tied weight stands once, under its first name."""
    seen: set[int] = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def save(folder: Path, model: Transformer, tokenizer: Tokenizer) -> None:
    tensors.save(folder, "model", weights(model))
    tokenizer.save(folder)
    ids = {"bos_token_id": next(iter(tokenizer.prefix), None), "eos_token_id": tokenizer.eos_id}
    files.write_json(folder / "config.json", to_hf(model.config) | ids | {"torch_dtype": "float32"})
    files.write_json(folder / "generation_config.json", ids | {"pad_token_id": tokenizer.eos_id})
    files.write_versioned(folder / "flatlm.json", {"probe_logits": _probe(model).tolist()})


@torch.no_grad()
def load_weights(model: nn.Module, folder: Path) -> None:
    stored, wanted = tensors.index(folder, "model"), dict(weights(model))
    known = model.state_dict().keys()
    missing = [name for name in wanted if name not in stored]
    spare = [name for name in stored if name not in known and not name.endswith("rotary_emb.inv_freq")]
    if missing or spare:
        raise UserError(f"{folder} does not fit model.py. It lacks {missing[:3]} and has {spare[:3]} to spare")
    for name, target in wanted.items():
        tensor = tensors.read(stored[name], name)
        if tensor.shape != target.shape:
            raise UserError(f"{folder}: {name} is {list(tensor.shape)}, but model.py makes {list(target.shape)}")
        target.copy_(tensor)


def find_model(name: str) -> Path:
    """A model folder. Of an unfinished run, its newest checkpoint."""
    folder = hub.locate(name, weights=True)
    if (folder / "config.json").exists():
        return folder
    if not (checkpoints := sorted(folder.glob("checkpoints/step-*"), key=lambda path: (len(path.name), path.name))):
        raise UserError(f"{name} holds no model: it has no config.json and no checkpoint")
    notice(f"{name} is not finished: using {checkpoints[-1]}")
    return checkpoints[-1]


def load(name: str, device: torch.device, **overrides: Any) -> tuple[Transformer, Tokenizer]:
    folder = find_model(name)
    stamp = files.read_versioned(folder / "flatlm.json") if (folder / "flatlm.json").exists() else None
    config = from_hf(files.read_json(folder / "config.json"), folder / "config.json")
    tokenizer = Tokenizer.load(str(folder))
    tokenizer.name = name
    if tokenizer.size > config.vocab_size:
        raise UserError(f"the tokenizer of {tokenizer} does not fit its model's vocab_size of {config.vocab_size:,}")
    with device:
        model = Transformer(dataclasses.replace(config, **overrides))
    load_weights(model, folder)
    if stamp:
        expected = torch.tensor(stamp["probe_logits"])
        if (_probe(model) - expected).abs().max() > 2e-3 * expected.abs().max():
            notice(f"warning: {name} gives other logits than when it was saved. Has model.py changed since?")
    return model, tokenizer


def new_config(cfg: Architecture, vocab_size: int, **more: Any) -> ModelConfig:
    shape = {field.name: getattr(cfg, field.name) for field in dataclasses.fields(Architecture)}
    # GPUs are much faster on a large vocabulary when it is padded, as GPT-2's 50,257 to 50,304.
    padding = -vocab_size % 64 if vocab_size > 2**15 else 0
    try:
        return ModelConfig(vocab_size=vocab_size + padding, **shape, **more)
    except ValueError as error:
        raise UserError(str(error)) from error


@torch.no_grad()
def _probe(model: Transformer) -> Tensor:
    """A few logits for a fixed input, which tell whether the code still computes the same."""
    training = model.training
    inputs = torch.arange(8, device=model.lm_head.weight.device)[None] * 37 % model.config.vocab_size
    logits = model.eval()(inputs)[0, -2:, :16].float().cpu()
    model.train(training)
    return logits
