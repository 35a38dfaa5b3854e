"""Letting a config's function choose settings from the device's speed, the time and the text."""

import itertools
import math
import time
from pathlib import Path
from typing import Any

import torch

from common.console import UserError, say
from common.corpus import RawText
from common.finding import as_list
from common.hf_config import new_config
from common.memory import ENOUGH_TOKENS
from common.parallel import World
from common.plan import flops_per_token
from common.run_folder import RunFolder
from common.settings import SourceSettings
from common.sources import are_ids, shards, sort_names


def with_choices(cfg: Any, world: World) -> Any:
    """The settings, with those filled in that the user left open. A resumed run keeps its first choices."""
    if not cfg.max_minutes or cfg.init_from:
        raise UserError(
            "this config sizes a new model for a time: it needs --max_minutes, and no init_from. "
            "To count steps, paste the choices that it prints into a config of your own"
        )
    chosen = _chosen(cfg, world) if world.is_main else {}
    cfg = cfg.updated(**world.broadcast(chosen))
    cfg.__post_init__()
    return cfg


def _chosen(cfg: Any, world: World) -> dict[str, Any]:
    size, bytes_per_character = _measure_text(cfg)
    given = {name: getattr(cfg, name) for name in cfg.given - {"max_steps"}}  # max_minutes cleared max_steps
    # A larger model uses a device better. So guess a speed, time the model that it buys, and choose again.
    speed = 1e11 if world.device.type == "cpu" else 1e13
    for _ in range(1 if world.device.type == "cpu" else 2):
        rule = cfg.choose(speed * 60 * cfg.max_minutes, size, bytes_per_character, given)
        speed = world.size * step_speed(cfg.updated(**rule | given), world)
    rule = cfg.choose(speed * 60 * cfg.max_minutes, size, bytes_per_character, given)
    if unknown := rule.keys() - cfg.values().keys():
        raise UserError(f"choose returned {', '.join(unknown)}, which is no setting")
    stored = RunFolder(cfg.out_dir, cfg.final_folder).earlier(cfg.overwrite).get("settings", {})
    chosen = {name: stored.get(name, value) for name, value in rule.items() if name not in given}
    say(f"# chosen for max_minutes={cfg.max_minutes:g} at {speed / 1e9:,.0f} GFLOP/s, on {size / 1e6:,.1f} MB of text")
    if chosen.get("max_steps"):  # the clock stays as a second limit
        say("# the run should end before the time is up: more steps would only learn so short a text by heart")
    else:
        say(f"max_minutes = {cfg.max_minutes!r}")
    say("\n".join(f"{name} = {value!r}" for name, value in chosen.items() if value is not None))
    return chosen | ({"max_minutes": None} if stored and not stored["max_minutes"] else {})


def step_speed(cfg: Any, world: World) -> float:
    """FLOP/s of real forward and backward passes, at 6 FLOPs for each token and weight."""
    logits = min(cfg.vocab_size, 16 * cfg.dim) if cfg.sampled_softmax else cfg.vocab_size  # about as many as in a step
    config = new_config(cfg.updated(n_layer=min(2, cfg.n_layer), full_layers=[]), logits)
    model = config.build().to(world.device)
    rows = min(cfg.batch_size, math.ceil(min(8192, ENOUGH_TOKENS[world.device.type]) / cfg.seq_len))
    tokens = torch.randint(config.vocab_size, (rows, cfg.seq_len), device=world.device)
    seconds = []
    for _ in range(2):  # the first pass also allocates
        start = time.perf_counter()
        with world.autocast():
            losses, _ = model(tokens, tokens)
        losses.mean().backward()
        model.head.weight.grad[0, 0].item()  # wait for the device
        seconds.append(time.perf_counter() - start)
    return flops_per_token(config, context=0) * tokens.numel() / min(seconds)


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
    text = RawText(cfg.updated(data=raw, val_data=None, val_fraction=0.0))
    sample = "".join(piece.text for piece in itertools.islice(text.pieces(), 64))
    width = len(sample.encode()) / len(sample)
    return size + width * text.survey.characters, width
