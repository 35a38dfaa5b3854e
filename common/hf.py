"""Loading and saving models, in Hugging Face's format, so that flatlm and transformers open each other's."""

import itertools
import shutil
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import files, hf_config, sharding, stand_in, tensors
from common.console import UserError, notice
from common.files import Json
from common.parallel import World, evaluating
from common.settings import LoraSettings
from common.stored import VISION_NAMES, Stored, find, is_adapter, weight_readers
from common.tokenizer import Tokenizer
from model import ModelConfig

# Files that are copied from a base that transformers runs, because other tools need them.
CARRIED = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "tokenizer.model")


def weights(model: Any) -> dict[str, Tensor]:
    """What model.safetensors holds. A tied weight stands once, under its first name."""
    apart = list(_projector(model).values())  # a projector and adapters have files of their own
    if model.adapter:
        apart += model.adapter.parameters().values()
    seen, found = set(map(id, apart)), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            found[name] = tensor
    return found


def _projector(model: Any) -> dict[str, Tensor]:
    has_one = hasattr(model.config, "vision_tower") and hasattr(model, "projector")
    return model.projector.state_dict(keep_vars=True) if has_one else {}


def in_4_bits(model: nn.Module) -> Json:
    """The layers that hold two values in each byte, by the names of their weights."""
    layers = {f"{path}.weight": layer for path, layer in model.named_modules() if hasattr(layer, "quant_state")}
    return {name: layer for name, layer in layers.items() if layer.weight.dtype == torch.uint8}


def large_weights(model: Any) -> list[nn.Parameter]:
    """The weights that may be held in half precision: matrices, tables and a foreign model's stacked experts."""
    if not model.config.is_foreign:
        return [weight for weight in model.parameters() if weight.ndim == 2]
    found = []
    for module in model.modules():
        is_matrix = isinstance(module, nn.Linear | nn.Embedding) or type(module).__name__ == "Conv1D"
        wanted = 2 if is_matrix else None if isinstance(module, nn.Conv1d) else 3
        found += [weight for weight in module.parameters(recurse=False) if weight.ndim == wanted]
    return found


def load(
    name: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    quantize_as: str | None = None,
    allow_changed_code: bool = False,
) -> tuple[Any, Tokenizer]:
    """A model of any kind. In half precision, call it under autocast."""
    stored = find(name)
    is_packed = bool(quantize_as or stored.is_quantized)
    if is_packed or (stored.adapter and dtype != torch.float32):  # merged, an adapter would be rounded
        from common.lora import lora

        model = lora.blank(stored, stored.config, LoraSettings(quantize="nf4" if is_packed else None), dtype)
    else:
        model = stand_in.blank(stored.config)
        large = set(large_weights(model) if stored.config.is_foreign else model.parameters())
        for parameter in model.parameters():
            parameter.data = torch.empty_like(parameter, device=device, dtype=dtype if parameter in large else None)
    fill(model.to(device), stored, dtype=dtype)
    check_code(model, stored.top_folder, allow_changed_code)
    return model.eval(), stored.tokenizer


def fill(model: Any, stored: Stored, skip: Container[str] = (), dtype: torch.dtype = torch.float32) -> None:
    """Read the weights. An adapter is merged, unless the model has layers for it."""
    _read(model, stored.readers(merged=not model.adapter), stored.folder, skip, dtype)
    for folder in (stored.folder, stored.top_folder):
        load_projector(model, folder)
    if stored.adapter and model.adapter:
        model.adapter.load(stored.top_folder)
    model.source = stored


def load_weights(model: Any, folder: Path) -> None:
    _read(model, weight_readers(folder, model.config), folder)
    load_projector(model, folder)


def _read(
    model: Any, readers: tensors.Readers, origin: Path, skip: Container[str] = (), dtype: torch.dtype = torch.float32
) -> None:
    """Read the weights one at a time. Those that are held in 4 bits will compute in `dtype`."""
    packed = in_4_bits(model)
    targets = {name: weight for name, weight in weights(model).items() if name not in skip and name not in packed}
    may_have = readers if model.config.is_foreign else model.state_dict()
    tensors.fill(targets, readers, origin, may_have, model.config.vocab_size)
    for name, layer in packed.items():
        layer.fill(readers[name], dtype)


def load_projector(model: Any, folder: Path) -> None:
    if _projector(model) and (folder / "vision.json").exists():
        tensors.load(folder, "projector", _projector(model))


def save(folder: Path | None, model: Any, tokenizer: Tokenizer, dtype: torch.dtype = torch.float32) -> None:
    """Under LoRA: the merged model, with the adapter beside it. A projector stands beside its language model too.

    Every process must call it; all but the one that writes pass None.
    """
    if not folder and not sharding.of(model):
        return
    stamp = {}
    if model.adapter and dtype != (least := model.adapter.least_dtype(dtype)):
        dtype, stamp = least, {"least_dtype": str(least).removeprefix("torch.")}
        notice(f"the merged model is saved in {stamp['least_dtype']}: its base's precision would round the change away")
    merged = model.adapter.merged_weights(dtype) if model.adapter else weights(model).items()
    left_out = getattr(model, "left_out", [])  # a foreign model's towers, which are copied from its base
    original = model.source.readers(merged=False) if left_out else {}
    every = itertools.chain(merged, ((name, original[name]()) for name in left_out))
    named: Iterable = ((name, weight.to(dtype) if weight.is_floating_point() else weight) for name, weight in every)
    if model.config.is_foreign:
        import model_hf

        whole = ((name, sharding.whole(weight).cpu()) for name, weight in named)
        named = model_hf.as_stored(model, whole, tensors.readers(model.source.folder, "model"))
    tensors.save(folder, "model", named, tensors.shard_bytes(model))
    if model.adapter:
        save_adapter(folder and folder / "adapter", model, tokenizer)
    _save_the_rest(folder, model, tokenizer, stamp | _stamp(model, rounded=dtype != torch.float32))
    if not folder:
        return
    if model.config.is_foreign:
        spec = model.config.as_json(dtype) | {"eos_token_id": tokenizer.eos_id}
        for name in CARRIED:
            if (model.source.folder / name).exists():
                shutil.copyfile(model.source.folder / name, folder / name)
    else:
        spec = hf_config.to_hf(model.config) | _token_ids(model.config, tokenizer)
        spec["torch_dtype"] = str(dtype).removeprefix("torch.")
    files.write_json(folder / "config.json", spec | _given_ids(model, tokenizer, "config.json"))


def save_adapter(folder: Path | None, model: Any, tokenizer: Tokenizer) -> None:
    """Save the adapter without its base. Every process must call this; all but the one that writes pass None."""
    if not folder and not sharding.of(model):
        return
    model.adapter.save(folder)
    names = ["seq_len", "sliding_window", "full_layers", *(field.name for field in hf_config.user_fields())]
    stamp = {"flatlm_format": files.ADAPTER_FORMAT, "config": {name: getattr(model.config, name) for name in names}}
    if folder and model.source:
        stamp["base_fingerprint"] = model.source.bare().fingerprint
    _save_the_rest(folder, model, tokenizer, stamp | _stamp(model))


def _save_the_rest(folder: Path | None, model: Any, tokenizer: Tokenizer, stamp: Json) -> None:
    if _projector(model):
        tensors.save(folder, "projector", _projector(model).items())
        if folder:
            files.write_versioned(folder / "vision.json", {name: getattr(model.config, name) for name in VISION_NAMES})
    if not folder:
        return
    tokenizer.save(folder)
    ids = _token_ids(model.config, tokenizer)
    padding = ids.get("pad_token_id", ids["eos_token_id"])
    ids |= {"eos_token_id": sorted(tokenizer.stop_ids) or None, "pad_token_id": padding}
    sampling = model.source.sampling_defaults if model.source else {}
    ids |= _given_ids(model, tokenizer, "generation_config.json")
    files.write_json(folder / "generation_config.json", sampling | ids)
    files.write_versioned(folder / "flatlm.json", stamp)


def _token_ids(config: Any, tokenizer: Tokenizer) -> Json:
    end = tokenizer.eos_id if tokenizer.stop_ids else None  # bare ids have none
    ids = {"bos_token_id": next(iter(tokenizer.prefix), None), "eos_token_id": end}
    if config.has_encoder:
        ids |= dict.fromkeys(["decoder_start_token_id", "pad_token_id"], config.start_id)
    return ids


def _given_ids(model: Any, tokenizer: Tokenizer, name: str) -> Json:
    """The special ids in the base's file of this name. They stay as they are, unless the run has changed the stops."""
    given = model.source.settings_in(name) if model.source else {}
    roles = ["bos_token_id", "pad_token_id"]
    if model.source and model.source.tokenizer.stop_ids == tokenizer.stop_ids:
        roles.append("eos_token_id")
    return {role: given[role] for role in roles if given.get(role) is not None}


def _stamp(model: Any, rounded: bool = False) -> Json:
    """What tells a later load whether it computes the same. A 4-bit model's logits are not those of its files."""
    stamp: Json = {"edited_code": None}
    if stand_in.is_edited(model.config):
        from common.edits import reference

        stamp = reference.stamp(model.config)
    if in_4_bits(model):
        return stamp
    logits, tolerance = _probe(model)
    return stamp | {"probe_logits": logits.tolist(), "probe_tolerance": 0.1 if rounded else tolerance}


def computes_otherwise(model: Any, folder: Path) -> bool:
    """Whether the model, which holds the weights in `folder`, gives other outputs than when they were saved."""
    stamp = files.read_if_ours(folder / "flatlm.json")
    if "probe_logits" in stamp and not in_4_bits(model):  # this also notices what a script has done to the model
        (logits, tolerance), expected = _probe(model), torch.tensor(stamp["probe_logits"])
        if (logits - expected).abs().max() > max(stamp["probe_tolerance"], tolerance) * expected.abs().max():
            return True
    if not stamp.get("edited_code") and not stand_in.is_edited(model.config):
        return False
    from common.edits import reference

    return reference.has_changed(stamp, model.config)


def check_code(model: Any, folder: Path, allow_changed_code: bool) -> None:
    if not allow_changed_code and computes_otherwise(model, folder):
        cause = "model.py, or the adapter's base," if is_adapter(folder) else "model.py"
        raise UserError(
            f"{cause} has changed, and now computes something else from the weights in {folder}. Use the scripts in "
            "that run's folder source/, or flatlm.load(run, source=True). If the change is meant, give "
            "--allow_changed_code. A new run in another out_dir may start from these weights"
        )


def probe_ids(config: ModelConfig) -> Tensor:
    return torch.arange(8) * 37 % config.vocab_size


def _probe(model: Any) -> tuple[Tensor, float]:
    """A few logits for a fixed input, and by what share of the largest they may differ through rounding."""
    plan, head = sharding.of(model), model.head.weight
    dtype = plan.dtype if plan else head.dtype
    if model.adapter and not plan and not model.config.is_foreign:  # adapted layers widen their weights
        dtype = torch.float32
    world = World(plan.device if plan else head.device, dtype)
    with evaluating(model), world.autocast():
        logits = stand_in.run(model, probe_ids(model.config)[None].to(world.device))
    return logits[0, -2:, :16].float().cpu(), 0.005 if dtype == head.dtype == torch.float32 else 0.1
