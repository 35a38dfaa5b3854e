"""How a run went: its validations so far, whether they have stopped improving, and the lines that end it."""

import math
import os
import shlex
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.source import IS_INSTALLED, ROOT

_SHOWN = ("val_reward", "val_bleu", "val_accuracy", "val_loss", "val_bpb")


def badness(metrics: dict[str, float]) -> tuple[float, float]:
    """The best model has the highest BLEU or reward or, failing that, the lowest loss."""
    return -metrics.get("val_bleu", metrics.get("val_reward", -math.inf)), metrics.get("val_loss", math.inf)


@dataclass
class Validations:
    """Checkpoints hold this, so that a resumed run stops and reports as an unbroken one does."""

    first: dict[str, float] = field(default_factory=dict)  # before training, if the model was trained before
    best: dict[str, float] = field(default_factory=dict)
    last: dict[str, float] = field(default_factory=dict)
    since_best: int = 0

    def add(self, step: int, metrics: dict[str, float]) -> None:
        scores = {name: metrics[name] for name in _SHOWN if name in metrics}
        if not scores:
            return
        self.last = scores | {"step": step}
        self.first = self.first or self.last
        if step and badness(scores) < badness(self.best):
            self.best, self.since_best = self.last, 0
        elif step:
            self.since_best += 1

    def summary(self, best_folder: Path, best: dict[str, float]) -> list[str]:
        """`best` is the score of the model in `best_folder`."""
        names = [name for name in _SHOWN if name in self.last and name in self.first]
        start = f"at step {self.first['step']:,}" if self.first.get("step") else "before training"
        lines = []
        for name in names:
            before = f"{self.first[name]:.4f} {start}, " if self.first != self.last else ""
            lines.append(f"{name}: {before}{self.last[name]:.4f} at the end")
        if names and badness(best) < badness(self.last):
            scores = ", ".join(f"{name} {best[name]:.4f}" for name in names if name in best)
            lines.append(f"{best_folder} is better than the final model: it had {scores} at step {best['step']:,}")
        if names and not self.first["step"] and badness(self.first) <= badness(best):
            is_rewarded = "val_reward" in names
            advice = "Look at the rewards with --preview=2" if is_rewarded else "Try another lr, or more data"
            lines.append(f"warning: no validation was better than before training. {advice}")
        return lines


def next_commands(model: Path, is_chat: bool, can_compare: bool, configs: list[Path]) -> list[str]:
    """`configs` define the tools that the model calls, if it has any."""
    asking = "--chat" if is_chat else "--prompt=TEXT"
    held_out = [*configs, "--data=None"] if configs else []  # a recipe's own data is what was trained on
    commands = [command("eval", *held_out, f"--init_from={model}", "--compare")] if can_compare else []
    commands.append(command("generate", *configs, f"--init_from={model}", asking))
    return [f"next: {one}" for one in commands]


def command(script: str, *arguments: Any) -> str:
    """The command that runs a script, as the user would type it in the current folder."""
    if IS_INSTALLED:
        return shell_line("flatlm", script, *arguments)
    path = ROOT / f"{script}.py"
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return shell_line("python", path, *arguments)


def shell_line(*words: Any) -> str:
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([str(word) for word in words])
