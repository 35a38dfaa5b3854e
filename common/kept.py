"""The state that a checkpoint keeps beside the weights, as JSON and named tensors, neither of which can run code.

An edited script may add its own: a dict, or anything with a `state_dict()`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import sharding, tensors
from common.console import UserError, notice

Kept = Mapping[str, Any]


def check(things: Kept) -> None:
    """Fail now, and not at the first save."""
    for name, thing in things.items():
        if not (_has_state(thing) or isinstance(thing, dict)):
            raise UserError(f"run.keep: {name} must be a dict, or have state_dict() and load_state_dict()")
        split(_state_of(thing), name, {})


def save(folder: Path | None, things: Kept) -> dict[str, Any]:
    """Write the tensors, and return the rest."""
    found: dict[str, Tensor] = {}
    outlines = {name: split(_state_of(thing), name, found) for name, thing in things.items()}
    if found:  # safetensors refuses tensors that share memory, as tied weights do
        tensors.save(folder, "kept", ((name, tensor.clone()) for name, tensor in found.items()), tensors.SHARD_BYTES)
    return outlines


def load(folder: Path, outlines: dict[str, Any], things: Kept, device: torch.device) -> None:
    present: dict[str, Tensor] = {}

    def place(name: str, values: Tensor, on_cpu: bool) -> Tensor:
        if name in present and present[name].shape == values.shape:
            return sharding.like(present[name], values)
        return values.to("cpu" if on_cpu else device, copy=True)

    read = tensors.readers(folder, "kept") if tensors.exist(folder, "kept") else {}
    for name, thing in things.items():
        if name not in outlines:
            notice(f"warning: {folder} does not hold {name}, which starts anew")
            continue
        split(_state_of(thing), name, present)
        stored = join(outlines[name], read, place)
        if isinstance(thing, dict):
            thing.clear()
            thing.update(stored)
        else:
            thing.load_state_dict(stored)


def stamps(variables: Mapping[str, Any]) -> dict[str, list]:
    """For each dict, something that changes when one of its tensors does."""
    found: dict[str, list] = {}
    for name, thing in variables.items():
        if isinstance(thing, dict):
            held = [value for value in thing.values() if isinstance(value, Tensor)]
            found[name] = [(id(tensor), tensor.is_inference() or tensor._version) for tensor in held]
    return found


def warn_of_others(variables: Mapping[str, Any], saved: Iterable[Any], before: dict[str, list]) -> None:
    """Name those of a script's variables whose state a resumed run would lose. `before` is from the last step."""
    constant = {name for name, stamp in stamps(variables).items() if stamp == before[name]}
    saved = list(saved)
    saved += [thing.inner for thing in saved if hasattr(thing, "inner")]
    modules = [thing for thing in saved if isinstance(thing, nn.Module)]
    known = {id(tensor) for module in modules for tensor in module.state_dict(keep_vars=True).values()}

    def is_lost(thing: Any) -> bool:
        if any(thing is other for other in saved) or _is_frozen(thing):
            return False
        if isinstance(thing, dict):
            return any(isinstance(value, Tensor) and id(value) not in known for value in thing.values())
        if not _has_state(thing):
            return False
        with suppress(TypeError, AttributeError):  # DDP and the compiler wrap a model, and share its weights
            return any(id(tensor) not in known for tensor in thing.state_dict(keep_vars=True).values())
        return True

    for name, thing in variables.items():
        if name not in constant and is_lost(thing):
            notice(f"warning: checkpoints lack `{name}`, so a resumed run starts it anew. Add run.keep({name}={name})")


def _is_frozen(thing: Any) -> bool:
    """A teacher or a reference model is read anew from its files."""
    return bool(getattr(thing, "source", None)) and not tensors.trained(thing)


def _state_of(thing: Any) -> Any:
    return thing if isinstance(thing, dict) else thing.state_dict()


def _has_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict") and not isinstance(thing, type)


_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}


def split(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """The outline of `value`, for JSON. Its tensors go into `tensors`, each named by its keys, joined by colons."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        name = path if path not in tensors else f"{path}#{len(tensors)}"  # the keys 1 and "1" read alike
        tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        if isinstance(value, Tensor):
            return {"tensor": name, "on_cpu": value.is_cpu}
        return {"array": name, "is_scalar": isinstance(value, np.generic)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        items = [[split(key, path, tensors), split(value[key], f"{path}:{key}", tensors)] for key in value]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            members: Any = value
            return {kind: [split(item, f"{path}:{number}", tensors) for number, item in enumerate(members)]}
    problem = f"the state {path} is a {type(value).__name__}, which only a pickle could store"
    raise UserError(f"{problem}. A checkpoint holds tensors, arrays, numbers and text, in lists and dicts")


def join(outline: Any, read: tensors.Readers, place: Callable[[str, Tensor, bool], Tensor]) -> Any:
    """The value again. `place` gets each tensor's name, its values and whether it was on the CPU."""
    if not isinstance(outline, dict):
        return outline
    if "tensor" in outline:
        return place(outline["tensor"], read[outline["tensor"]](), outline["on_cpu"])
    if "array" in outline:
        array = read[outline["array"]]().numpy().copy()
        return array[()] if outline["is_scalar"] else array
    ((kind, items),) = outline.items()
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](join(item, read, place) for item in items)
    pairs = {join(key, read, place): join(item, read, place) for key, item in items}
    return Counter(pairs) if kind == "counter" else pairs
