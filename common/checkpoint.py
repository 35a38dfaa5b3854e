"""A checkpoint is a model folder, or under LoRA an adapter, plus the training state.

It holds safetensors and JSON, never a pickle.
Tensors are stored whole, so any number of processes and any stage can go on from it. Data order and
random numbers follow from the seed and the step, so they need no state.
"""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from common import files, hf, kept, sharding, tensors, upgrade
from common.console import UserError, notice
from common.files import Json
from common.optim import UNSHARDED, Optimizer
from common.stored import is_adapter
from common.tokenizer import Tokenizer


class Learner(NamedTuple):
    model: Any
    optimizer: Optimizer


Learners = dict[str, Learner]  # by the prefix of their files, which is empty for the policy


def write(folder: Path | None, learners: Learners, tokenizer: Tokenizer, state: dict, others: kept.Kept) -> dict:
    """Fill an empty folder, and return the state that `seal` adds. All processes but the one that writes pass None."""
    policy = learners[""].model
    (hf.save_adapter if policy.adapter else hf.save)(folder, policy, tokenizer)
    state = state | {"kept": kept.save(folder, others)}
    for prefix, learner in learners.items():
        model = learner.model
        state[f"{prefix}optimizer"] = _save_optimizer(folder, f"{prefix}optimizer", learner)
        state[f"{prefix}optimizer_steps"] = int(getattr(learner.optimizer, "steps", 0))
        trained: dict[str, Tensor] = {}
        if prefix:  # the critic
            trained = tensors.trained(model)
        elif model.adapter:
            trained = model.adapter.beside_matrices()
        if trained:
            tensors.save(folder, f"{prefix}trained", trained.items(), tensors.shard_bytes(model))
    return state


def seal(folder: Path, state: dict) -> None:
    """Add the state, with every file's checksum. Training may go on meanwhile."""
    written = (path for path in sorted(folder.rglob("*")) if path.is_file())
    state = state | {"files": {path.relative_to(folder).as_posix(): files.file_digest(path) for path in written}}
    version = {"flatlm_format": files.ADAPTER_FORMAT} if is_adapter(folder) else {}
    files.write_versioned(folder / "state.json", version | state | {"digest": files.digest(state)})


def load(folder: Path, learners: Learners, others: kept.Kept) -> Json:
    state = files.read_versioned(folder / "state.json")
    for prefix, learner in learners.items():
        if not prefix and is_adapter(folder):
            learner.model.adapter.load(folder)
            if trained := learner.model.adapter.beside_matrices():
                tensors.load(folder, "trained", trained)
        elif prefix or learner.model.adapter:  # format 1 held a merged model, and beside it all that trains
            tensors.load(folder, f"{prefix}trained", tensors.trained(learner.model))
        else:
            hf.load_weights(learner.model, folder)
        _load_optimizer(folder, f"{prefix}optimizer", state.get(f"{prefix}optimizer"), learner)
        learner.optimizer.steps = state[f"{prefix}optimizer_steps"]
    kept.load(folder, state.get("kept", {}), others, next(learners[""].model.parameters()).device)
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


def _save_optimizer(folder: Path | None, stem: str, learner: Learner) -> Json:
    """Write the tensors, and return the rest. State goes by its parameter's name, so that it can be sharded anew."""
    memory, foreign = learner.optimizer.state, _foreign(learner.optimizer)
    found: dict[str, Tensor] = {}
    by_name = {}
    for name, param in _parameters(learner).items():
        if param in memory:
            by_name[name] = kept.split(memory[param], name, found)
    outline = {"kind": type(foreign).__name__ if foreign else None, "parameters": by_name}
    if foreign:  # it may also keep state in its groups, or under keys that are no parameters
        groups = [{key: group[key] for key in group if key != "params"} for group in foreign.param_groups]
        groups = [{key: value for key, value in group.items() if not callable(value)} for group in groups]
        shared = {key: value for key, value in memory.items() if not isinstance(key, Tensor)}
        outline["rest"] = kept.split([groups, shared], "#", found)
    named = ((name, tensor.clone() if foreign else tensor) for name, tensor in found.items())  # two may share memory
    tensors.save(folder, stem, named, tensors.shard_bytes(learner.model))
    return outline


def _load_optimizer(folder: Path, stem: str, outline: Json | None, learner: Learner) -> None:
    read = tensors.readers(folder, stem)
    outline = outline or upgrade.flat_outline(read)
    params, foreign = _parameters(learner), _foreign(learner.optimizer)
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
        learner.optimizer.state[params[name]] = kept.join(part, read, partial(place, params[name]))
    if foreign:
        groups, shared = kept.join(outline["rest"], read, partial(place, next(iter(params.values()))))
        foreign.state.update(shared)
        for group, stored in zip(foreign.param_groups, groups, strict=True):
            group.update(stored)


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
