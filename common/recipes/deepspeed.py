"""Reading the part of a DeepSpeed JSON file that has a meaning here."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import files
from common.console import UserError, notice


def read(name: str, stage: int, offload: bool, dtype: str, grad_clip: float) -> tuple[int, bool, str, float]:
    """The file's stage, offload, precision and clipping. Where it says "auto", the given value holds.

    As in DeepSpeed, a file without a stage or offload asks for none.
    """
    if not Path(name).is_file():
        raise UserError(f"{name}: no such DeepSpeed file")
    keys = dict(_flatten(files.read_json(Path(name)), ""))

    def take(key: str, auto: Any, absent: Any, allowed: tuple | None = None) -> Any:
        value = keys.pop(key, absent)
        value = auto if value == "auto" else value
        if allowed and value not in allowed:
            raise UserError(f"{name}: {key}={value!r} is not supported; it may be {', '.join(map(repr, allowed))}")
        return value

    stage = take("zero_optimization.stage", stage, 0, (0, 1, 2, 3))
    given_place = "cpu" if offload else "none"
    places = [
        take(f"zero_optimization.offload_{part}.device", given_place, "none", ("cpu", "none"))
        for part in ("optimizer", "param")
    ]
    offload = take("zero_optimization.cpu_offload", offload, False, (True, False)) or "cpu" in places
    bf16 = take("bf16.enabled", dtype == "bfloat16", dtype == "bfloat16", (True, False))
    by_default = dtype == "float16" and not bf16
    fp16 = take("fp16.enabled", by_default, by_default, (True, False))
    if fp16 and bf16:
        raise UserError(f"{name} enables both fp16 and bf16. Choose one")
    grad_clip = take("gradient_clipping", grad_clip, grad_clip)
    if keys:
        notice(f"{name}: these keys are ignored: {', '.join(keys)}")
    if bf16:
        dtype = "bfloat16"
    elif fp16:
        dtype = "float16"
    else:
        dtype = "float32"
    return stage, offload and stage > 0, dtype, grad_clip


def _flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, value
