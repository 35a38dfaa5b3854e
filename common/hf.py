"""Loading and saving models, in Hugging Face's format, so that flatlm and transformers open each other's."""

import itertools
import shutil
from collections.abc import Container, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import model_hf
from common import files, hf_config, parts, sharding, stand_in, stock, tensors
from common.console import notice
from common.edits import reference
from common.lora import lora, nf4
from common.parallel import World, evaluating
from common.settings import LoraSettings
from common.stand_in import blank, new  # noqa: F401  (released under this path)
from common.stored import VISION_NAMES, Stored, find, weight_readers
from common.tensors import Readers
from common.tokenizer import Tokenizer
from model import ModelConfig
from model_hf import HFConfig, HFModel
from model_t5 import T5, T5Config
from model_vision import VisionLanguageModel

# Files that are copied from a base that transformers runs, because other tools need them.
CARRIED = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "tokenizer.model")


def weights(model: nn.Module) -> dict[str, Tensor]:
    """What model.safetensors holds. A tied weight stands once, under its first name."""
    apart = list(lora.parameters(model).values())  # adapters and a projector have files of their own
    if isinstance(model, VisionLanguageModel):
        apart += model.projector.parameters()
    seen, found = set(map(id, apart)), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            found[name] = tensor
    return found


def load_weights(model: Any, folder: Path, skip: Container[str] = ()) -> None:
    read_into(model, weight_readers(folder, model.config), folder, skip)
    load_projector(model, folder)


def read_into(
    model: Any, readers: Readers, origin: Path, skip: Container[str] = (), dtype: torch.dtype = torch.float32
) -> None:
    """Read the weights one at a time. Those that are held in 4 bits will compute in `dtype`."""
    packed = lora.quantized(model)
    targets = {name: weight for name, weight in weights(model).items() if name not in skip and name not in packed}
    may_have = readers if isinstance(model, HFModel) else model.state_dict()
    tensors.fill(targets, readers, origin, may_have, model.config.vocab_size)
    for name, layer in packed.items():
        nf4.fill(layer, readers[name], dtype)


def load_projector(model: nn.Module, folder: Path) -> None:
    if isinstance(model, VisionLanguageModel) and (folder / "vision.json").exists():
        tensors.load(folder, "projector", model.projector.state_dict(keep_vars=True))


def fill(model: Any, stored: Stored, skip: Container[str] = (), dtype: torch.dtype = torch.float32) -> None:
    """Read the weights, and warn if the code no longer computes from them what it did.

    An adapter is merged, unless the model has layers for it.
    """
    read_into(model, stored.readers(merged=not lora.attached(model)), stored.folder, skip, dtype)
    for folder in (stored.folder, stored.top_folder):
        load_projector(model, folder)
    if stored.adapter and lora.attached(model):
        lora.load_adapter(model, stored.adapter)
    vars(model)["source"] = stored
    vars(model)["sampling_defaults"] = stored.sampling_defaults  # so that every stage saves them with the weights

    folder = stored.top_folder
    stamp = files.read_if_ours(folder / "flatlm.json")
    if "probe_logits" in stamp and not lora.quantized(model):
        expected, tolerance = torch.tensor(stamp["probe_logits"]), max(stamp["probe_tolerance"], _tolerance(model))
        if (_probe(model) - expected).abs().max() > tolerance * expected.abs().max():
            changed = "its base or model.py" if stored.adapter else "model.py"
            notice(f"warning: {folder} gives other logits than when it was saved. Has {changed} changed since?")
            return
    if stamp.get("edited_code") != _edited_code(model.config):  # the probe is too short to show a window
        notice(f"warning: {folder} was trained with another model.py than this one, and may now compute otherwise")


def _edited_code(config: ModelConfig) -> str | None:
    """The digest of model.py, unless that computes the stock model."""
    if isinstance(config, T5Config | HFConfig) or reference.is_computed(config):
        return None
    return stock.digest("model")


def frozen_dtype(base: Stored, world: World) -> torch.dtype:
    """A frozen base is held in the precision of the matmuls. Under fp32 it keeps its file's, which loses nothing.

    A model that transformers runs cannot mix two precisions, so it always takes that of the matmuls.
    """
    return base.dtype if world.dtype == torch.float32 and not isinstance(base.config, HFConfig) else world.dtype


def quantize(model: nn.Module, stored: Stored) -> None:
    """Make room for 4-bit weights in a frozen model. Files that hold some already say which layers those are."""
    chosen = None
    if stored.is_quantized and tensors.exist(stored.folder, "model"):
        chosen = [name for name, read in stored.readers(merged=False).items() if isinstance(read, nf4.Packed)]
    lora.quantize(model, chosen)


def load(
    name: str, device: torch.device, dtype: torch.dtype = torch.float32, quantize_as: str | None = None
) -> tuple[Any, Tokenizer]:
    """A model of any kind, in plain PyTorch; `model_check.speed_up` makes it fast. In half precision, use autocast."""
    stored = find(name, t5=None)
    in_4_bits = quantize_as or stored.is_quantized
    with stand_in.without_matrices() if in_4_bits else nullcontext():
        model = blank(stored.config)
    if in_4_bits:
        if stored.adapter:
            lora.attach(model, LoraSettings(), stored.base_name, dtype, [], stored.adapter)
        else:
            lora.freeze_layers(model, dtype, {})
        quantize(model, stored)
        stand_in.allocate(model)
    else:
        large = set(parts.large_weights(model) if isinstance(model, HFModel) else model.parameters())
        for parameter in model.parameters():
            parameter.data = torch.empty_like(parameter, device=device, dtype=dtype if parameter in large else None)
    fill(model.to(device), stored, dtype=dtype)
    return model.eval(), stored.tokenizer


def merged_weights(model: Any, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight with its adapter merged in. 4-bit layers and a left-out tower are read again from the base."""
    packed, left_out = lora.quantized(model), getattr(model, "left_out", [])
    original = model.source.readers(merged=False) if packed or left_out else {}
    for name, weight in weights(model).items():
        weight = nf4.original(original[name], packed[name]) if name in packed else weight
        yield name, lora.merged(model, name, weight, dtype)
    for name in left_out:
        weight = original[name]()
        yield name, weight.to(dtype) if weight.is_floating_point() else weight


def save_weights(folder: Path | None, model: Any, dtype: torch.dtype = torch.float32) -> None:
    named = merged_weights(model, dtype)
    if isinstance(model, HFModel):
        named = model_hf.as_stored(model.config, ((name, sharding.whole(weight).cpu()) for name, weight in named))
    if isinstance(model, HFModel) and model.left_out:
        stored = tensors.readers(model.source.folder, "model")
        unread = ((name, read()) for name, read in stored.items() if model_hf.is_unread(model, name))
        named = itertools.chain(named, unread)
    tensors.save(folder, "model", named, tensors.shard_bytes(model))


def save(folder: Path | None, model: Any, tokenizer: Tokenizer, dtype: torch.dtype = torch.float32) -> None:
    """Under LoRA: the merged model, with the adapter beside it. A projector stands beside its language model too.

    Every process must call it; all but the one that writes pass None.
    """
    if not folder and not sharding.of(model):
        return
    save_weights(folder, model, dtype)
    if lora.attached(model):
        save_adapter(folder and folder / "adapter", model, tokenizer)
    _save_the_rest(folder, model, tokenizer, _stamp(model, rounded=dtype != torch.float32))
    if not folder:
        return
    if isinstance(model, HFModel):
        spec = model.config.as_json(dtype) | {"eos_token_id": tokenizer.eos_id}
        for name in CARRIED:
            if (model.source.folder / name).exists():
                shutil.copyfile(model.source.folder / name, folder / name)
    else:
        spec = hf_config.to_hf(model.config) | _token_ids(model.config, tokenizer)
        spec["torch_dtype"] = str(dtype).removeprefix("torch.")
    files.write_json(folder / "config.json", spec)


def save_adapter(folder: Path | None, model: Any, tokenizer: Tokenizer) -> None:
    """Save the adapter without its base. Every process must call this; all but the one that writes pass None."""
    if not folder and not sharding.of(model):
        return
    lora.save_adapter(folder, model)
    names = ["seq_len", "sliding_window", "full_layers", *(field.name for field in hf_config.user_fields())]
    stamp = {"flatlm_format": files.ADAPTER_FORMAT, "config": {name: getattr(model.config, name) for name in names}}
    _save_the_rest(folder, model, tokenizer, stamp | _stamp(model))


def _save_the_rest(folder: Path | None, model: Any, tokenizer: Tokenizer, stamp: dict[str, Any]) -> None:
    if isinstance(model, VisionLanguageModel):
        tensors.save(folder, "projector", model.projector.state_dict(keep_vars=True).items())
        if folder:
            files.write_versioned(folder / "vision.json", {name: getattr(model.config, name) for name in VISION_NAMES})
    if not folder:
        return
    tokenizer.save(folder)
    ids = _token_ids(model.config, tokenizer)
    padding = ids.get("pad_token_id", ids["eos_token_id"])
    ids |= {"eos_token_id": sorted(tokenizer.stop_ids) or None, "pad_token_id": padding}
    files.write_json(folder / "generation_config.json", getattr(model, "sampling_defaults", {}) | ids)
    files.write_versioned(folder / "flatlm.json", stamp)


def _token_ids(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    end = tokenizer.eos_id if tokenizer.stop_ids else None  # bare ids have none
    ids = {"bos_token_id": next(iter(tokenizer.prefix), None), "eos_token_id": end}
    if isinstance(config, T5Config):
        ids |= dict.fromkeys(["decoder_start_token_id", "pad_token_id"], config.start_id)
    return ids


def _stamp(model: Any, rounded: bool = False) -> dict[str, Any]:
    """What tells a later load whether it computes the same. A 4-bit model's logits are not those of its files."""
    stamp: dict[str, Any] = {"edited_code": _edited_code(model.config)}
    if lora.quantized(model):
        return stamp
    return stamp | {"probe_logits": _probe(model).tolist(), "probe_tolerance": 0.1 if rounded else _tolerance(model)}


def _compute_dtype(model: Any) -> torch.dtype:
    """Half precision if the weights are held in half precision and no adapted layer widens them."""
    if plan := sharding.of(model):
        return plan.dtype
    if lora.attached(model) and not isinstance(model, HFModel):
        return torch.float32
    return parts.head(model).weight.dtype


def _tolerance(model: Any) -> float:
    return 0.005 if _compute_dtype(model) == parts.head(model).weight.dtype == torch.float32 else 0.1


def probe_ids(config: ModelConfig) -> Tensor:
    return torch.arange(8) * 37 % config.vocab_size


def _probe(model: Any) -> Tensor:
    """A few logits for a fixed input, which tell whether the code still computes the same."""
    plan, dtype = sharding.of(model), _compute_dtype(model)
    world = World(plan.device if plan else parts.head(model).weight.device, dtype)
    inputs = probe_ids(model.config)[None].to(world.device)
    options = {"sources": inputs} if isinstance(model, T5) else {}
    with evaluating(model), world.autocast():
        logits = model(inputs, **options)
        return logits[0, -2:, :16].float().cpu()
