"""Letting a config's function choose settings from the device's speed, the time and the text."""

import itertools
import statistics
from pathlib import Path
from typing import Any

import torch

from common import devices
from common.console import UserError, say
from common.corpus import RawText
from common.finding import as_list
from common.parallel import World
from common.run_folder import RunFolder
from common.settings import SourceSettings
from common.sources import are_ids, shards, sort_names


def with_choices(cfg: Any, world: World) -> Any:
    """The settings, with those filled in that the user left open. A resumed run keeps its first choices."""
    if not cfg.choose:
        return cfg
    if not cfg.max_minutes or cfg.init_from:
        raise UserError(
            "this config sizes a new model for a time: it needs --max_minutes, and no init_from. "
            "To count steps, paste the choices that it prints into a config of your own"
        )
    chosen = _chosen(cfg, world) if world.is_main else {}
    cfg = cfg.updated(**(world.broadcast(chosen) if world.control else chosen))
    cfg.__post_init__()
    return cfg


def _chosen(cfg: Any, world: World) -> dict[str, Any]:
    # On a CPU, half precision speeds up only the matmuls, which are half of a small model's step.
    dtypes = {world.dtype, torch.float32 if world.device.type == "cpu" else world.dtype}
    speed = world.size * statistics.harmonic_mean([devices.matmul_peak(world.device, dtype) for dtype in dtypes])
    size, bytes_per_character = _measure_text(cfg)
    given = {name: getattr(cfg, name) for name in cfg.given - {"max_steps"}}  # max_minutes cleared max_steps
    rule = cfg.choose(speed * 60 * cfg.max_minutes, size, bytes_per_character, given)
    if unknown := rule.keys() - cfg.values().keys():
        raise UserError(f"choose returned {', '.join(unknown)}, which is no setting")
    stored = RunFolder(cfg.out_dir, cfg.final_folder).earlier(cfg.overwrite).get("settings", {})
    chosen = {name: stored.get(name, value) for name, value in rule.items() if name not in given}
    chosen["max_minutes"] = None if chosen.get("max_steps") else cfg.max_minutes  # the text may run out first
    say(f"# chosen for max_minutes={cfg.max_minutes:g} at {speed / 1e9:,.0f} GFLOP/s, on {size / 1e6:,.1f} MB of text")
    if not chosen["max_minutes"]:
        say("# the run should end before the time is up: more steps would only learn so short a text by heart")
    say("\n".join(f"{name} = {value!r}" for name, value in chosen.items() if value is not None))
    return chosen


def _measure_text(cfg: SourceSettings) -> tuple[float, float]:
    """The size of the text in bytes, and the bytes per character. For token files both are guesses."""
    raw, prepared = sort_names(as_list(cfg.data))
    bins: list[Path] = []
    for path in prepared:
        bins += shards(path, "train") if path.is_dir() else [path]
    size = 2.0 * sum(file.stat().st_size for file in bins)
    if not raw:
        return size, 1.0
    if are_ids(cfg):
        raise UserError("this config sizes a model for text. For rows of ids, take one with fixed sizes")
    text = RawText(raw, [], 0.0, cfg.text_field, cfg)
    sample = "".join(piece.text for piece in itertools.islice(text.pieces(), 64))
    width = len(sample.encode()) / len(sample)
    return size + width * text.survey.characters, width
