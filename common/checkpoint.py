"""A checkpoint is a model folder, or under LoRA an adapter, plus the training state.

It holds safetensors and JSON, never a pickle.
Tensors are stored whole, so any number of processes and any stage can go on from it. Data order and
random numbers follow from the seed and the step, so they need no state.
"""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common import files, hf, kept, sharding, tensors
from common.console import UserError, notice
from common.kept import Kept
from common.lora import adapters, lora
from common.lora.adapters import Adapter
from common.optim import UNSHARDED, Optimizer
from common.state import join, split
from common.tokenizer import Tokenizer


class Learner(NamedTuple):
    model: Any
    optimizer: Optimizer


def save(
    folder: Path | None,
    policy: Learner,
    critic: Learner | None,
    tokenizer: Tokenizer,
    state: dict,
    others: Kept | None = None,
) -> None:
    """Fill an empty folder. Every process must call it; all but the one that writes pass None."""
    state = write(folder, policy, critic, tokenizer, state, others)
    if folder:
        seal(folder, state)


def write(
    folder: Path | None, policy: Learner, critic: Learner | None, tokenizer: Tokenizer, state: dict, others: Kept | None
) -> dict:
    """The part of `save` that reads the model. Returns the state that is still to be written."""
    is_adapter = lora.attached(policy.model)
    (hf.save_adapter if is_adapter else hf.save)(folder, policy.model, tokenizer)
    state = state | {"kept": kept.save(folder, others or {})}
    for prefix, learner in _by_prefix(policy, critic):
        model = learner.model
        state[f"{prefix}optimizer"] = _save_optimizer(folder, f"{prefix}optimizer", learner)
        state[f"{prefix}optimizer_steps"] = int(getattr(learner.optimizer, "steps", 0))
        trained: dict[str, Tensor] = {}
        if prefix:  # the critic
            trained = _trained(model)
        elif is_adapter:
            trained = _beside_adapter(model)
        if trained:
            tensors.save(folder, f"{prefix}trained", trained.items(), tensors.shard_bytes(model))
    return state


def seal(folder: Path, state: dict) -> None:
    """Add the state, with every file's checksum. Training may go on meanwhile."""
    written = (path for path in sorted(folder.rglob("*")) if path.is_file())
    state = state | {"files": {path.relative_to(folder).as_posix(): files.file_digest(path) for path in written}}
    version = {"flatlm_format": files.ADAPTER_FORMAT} if adapters.is_in(folder) else {}
    files.write_versioned(folder / "state.json", version | state | {"digest": files.digest(state)})


def load(folder: Path, policy: Learner, critic: Learner | None, others: Kept | None = None) -> dict[str, Any]:
    state = files.read_versioned(folder / "state.json")
    for prefix, learner in _by_prefix(policy, critic):
        if not prefix and adapters.is_in(folder):
            lora.load_adapter(learner.model, Adapter(folder))
            if trained := _beside_adapter(learner.model):
                tensors.load(folder, "trained", trained)
        elif prefix or lora.attached(learner.model):  # format 1 held a merged model, and beside it all that trains
            tensors.load(folder, f"{prefix}trained", _trained(learner.model))
        else:
            hf.load_weights(learner.model, folder)
        _load_optimizer(folder, f"{prefix}optimizer", state.get(f"{prefix}optimizer"), learner)
        learner.optimizer.steps = state[f"{prefix}optimizer_steps"]
    kept.load(folder, state.get("kept", {}), others or {}, next(policy.model.parameters()).device)
    return state


def _parameters(learner: Learner) -> dict[str, Tensor]:
    """The optimizer's parameters by name. A parameter that is not in the model is named by its index."""
    names = {param: name for name, param in learner.model.named_parameters()}
    params = [param for group in learner.optimizer.param_groups for param in group["params"]]
    return {names.get(param, f"#{place}"): param for place, param in enumerate(params)}


def _foreign(optimizer: Any) -> Any:
    """The torch.optim-style optimizer that `optimizer` is or wraps. None if it is flatlm's own."""
    inner = getattr(optimizer, "inner", optimizer)
    return None if isinstance(inner, Optimizer) else inner


def _save_optimizer(folder: Path | None, stem: str, learner: Learner) -> dict[str, Any]:
    """Write the tensors, and return the rest. State goes by its parameter's name, so that it can be sharded anew."""
    memory, foreign = learner.optimizer.state, _foreign(learner.optimizer)
    found: dict[str, Tensor] = {}
    by_name = {}
    for name, param in _parameters(learner).items():
        if param in memory:
            by_name[name] = split(memory[param], name, found)
    outline = {"kind": type(foreign).__name__ if foreign else None, "parameters": by_name}
    if foreign:  # it may also keep state in its groups, or under keys that are no parameters
        groups = [{key: group[key] for key in group if key != "params"} for group in foreign.param_groups]
        groups = [{key: value for key, value in group.items() if not callable(value)} for group in groups]
        shared = {key: value for key, value in memory.items() if not isinstance(key, Tensor)}
        outline["rest"] = split([groups, shared], "#", found)
    named = ((name, tensor.clone() if foreign else tensor) for name, tensor in found.items())  # two may share memory
    tensors.save(folder, stem, named, tensors.shard_bytes(learner.model))
    return outline


def _load_optimizer(folder: Path, stem: str, outline: dict[str, Any] | None, learner: Learner) -> None:
    outline = outline or _flat_outline(folder, stem)
    params, foreign = _parameters(learner), _foreign(learner.optimizer)
    read = tensors.reader(folder, stem)
    kind = type(foreign).__name__ if foreign else None
    if kind != outline["kind"] or outline["parameters"].keys() - params.keys():
        was, now = (name or "flatlm's own" for name in (outline["kind"], kind))
        problem = f"{was}, not {now}" if was != now else "one with other parameters"
        raise UserError(f"the optimizer in {folder} is {problem}. Undo that edit, or choose another out_dir")

    def place(param: Tensor, name: str, values: Tensor, on_cpu: bool) -> Tensor:
        if on_cpu and not values.ndim and (param.ndim or name.endswith(":step")):  # PyTorch counts steps on the host
            return values.clone()
        if values.shape == param.shape and (foreign or name.rpartition(":")[2] not in UNSHARDED):
            return sharding.like(param, values)
        return values.to(param.device, copy=True)

    for name, part in outline["parameters"].items():
        learner.optimizer.state[params[name]] = join(part, read, partial(place, params[name]))
    if foreign:
        groups, shared = join(outline["rest"], read, partial(place, next(iter(params.values()))))
        foreign.state.update(shared)
        for group, stored in zip(foreign.param_groups, groups, strict=True):
            group.update(stored)


def _flat_outline(folder: Path, stem: str) -> dict[str, Any]:
    """flatlm 0.1 stored only tensors, each named by its parameter and its key."""
    parameters: dict[str, Any] = {}
    for name in tensors.index(folder, stem):
        parameter, key = name.split(":")
        parameters.setdefault(parameter, {"dict": []})["dict"].append([key, {"tensor": name, "on_cpu": False}])
    return {"kind": None, "parameters": parameters}


def _by_prefix(policy: Learner, critic: Learner | None) -> list[tuple[str, Learner]]:
    return [("", policy), ("critic-", critic)] if critic else [("", policy)]


def _trained(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _beside_adapter(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What trains, apart from LoRA's matrices. PEFT's format rounds token rows, by adding them to the base's."""
    layers = (layer for layer in model.modules() if isinstance(layer, lora.LoraLinear))
    matrices = {matrix for layer in layers for matrix in (layer.lora_A, layer.lora_B)}
    return {name: parameter for name, parameter in _trained(model).items() if parameter not in matrices}


def trains_token_rows(folder: Path) -> bool:
    """Whether a checkpoint's adapter trains token rows. In format 1 every adapter did, even on a chat model."""
    paths = [path for path in (folder / adapters.CONFIG, folder / "adapter" / adapters.CONFIG) if path.exists()]
    return any(files.read_json(path).get("trainable_token_indices") for path in paths)


def newest_whole(checkpoints: list[Path]) -> Path | None:
    """The newest checkpoint that is not damaged."""
    for folder in reversed(checkpoints):
        if not (problem := damage(folder)):
            return folder
        notice(f"warning: {folder} is damaged, so it is not used: {problem}")
    if checkpoints:
        raise UserError(f"every checkpoint in {checkpoints[0].parent} is damaged. --overwrite starts afresh")
    return None


def damage(folder: Path) -> str | None:
    try:
        state = files.read_json(folder / "state.json")
        content = {name: value for name, value in state.items() if name not in ("flatlm_format", "digest")}
        if files.digest(content) != state.get("digest"):
            return "state.json has changed"
        for name, digest in state["files"].items():
            if files.file_digest(folder / name) != digest:
                return f"{name} has changed"
    except (UserError, FileNotFoundError) as error:
        return str(error)
    return None
