"""A checkpoint is a model folder plus the training state. It holds safetensors and JSON, never a pickle.

Tensors are stored whole, so any number of processes and any stage can go on from it. Data order and
random numbers follow from the seed and the step, so they need no state.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from common import files, hf, lora, sharding, tensors
from common.console import UserError, notice
from common.optim import UNSHARDED, Optimizer
from common.tokenizer import Tokenizer


class Learner(NamedTuple):
    model: Any
    optimizer: Optimizer


def save(folder: Path | None, policy: Learner, critic: Learner | None, tokenizer: Tokenizer, state: dict) -> None:
    """Fill an empty folder. Every process must call it; all but the one that writes pass None."""
    hf.save(folder, policy.model, tokenizer)
    for prefix, (model, optimizer) in _by_prefix(policy, critic):
        buffers = (
            (f"{name}:{key}", tensor)
            for name, param in model.named_parameters()
            for key, tensor in sorted(optimizer.state.get(param, {}).items())
        )
        tensors.save(folder, f"{prefix}optimizer", buffers, tensors.shard_bytes(model))
        state = state | {f"{prefix}optimizer_steps": optimizer.steps}
        if prefix or lora.attached(model):  # the folder's own weights are merged, and cannot be taken apart again
            tensors.save(folder, f"{prefix}trained", _trained(model).items(), tensors.shard_bytes(model))
    if folder:
        written = (path for path in sorted(folder.rglob("*")) if path.is_file())
        state = state | {"files": {path.relative_to(folder).as_posix(): files.file_digest(path) for path in written}}
        files.write_versioned(folder / "state.json", state | {"digest": files.digest(state)})


def load(folder: Path, policy: Learner, critic: Learner | None) -> dict[str, Any]:
    state = files.read_versioned(folder / "state.json")
    for prefix, (model, optimizer) in _by_prefix(policy, critic):
        if prefix or lora.attached(model):
            tensors.load(folder, f"{prefix}trained", _trained(model))
        else:
            hf.load_weights(model, folder)
        params = dict(model.named_parameters())
        for key, path in tensors.index(folder, f"{prefix}optimizer").items():
            name, kind = key.split(":")
            param, stored = params[name], tensors.read(path, key)
            buffer = torch.empty_like(stored, device=param.device) if kind in UNSHARDED else torch.empty_like(param)
            sharding.assign(buffer, stored)
            optimizer.state[param][kind] = buffer
        optimizer.steps = state[f"{prefix}optimizer_steps"]
    return state


def _by_prefix(policy: Learner, critic: Learner | None) -> list[tuple[str, Learner]]:
    return [("", policy), ("critic-", critic)] if critic else [("", policy)]


def _trained(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def newest_whole(checkpoints: list[Path]) -> Path | None:
    """The last checkpoint that is as it was written."""
    for folder in reversed(checkpoints):
        if not (damage := _damage(folder)):
            return folder
        notice(f"warning: {folder} is damaged, so it is not used: {damage}")
    if checkpoints:
        raise UserError(f"every checkpoint in {checkpoints[0].parent} is damaged. --overwrite starts afresh")
    return None


def _damage(folder: Path) -> str | None:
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
