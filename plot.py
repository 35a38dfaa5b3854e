"""Draw the curves of one run or several, and print a table of their final scores and the settings that differ.

Runs that differ only in their seed are shown as one experiment, with a mean and a spread.

python plot.py --runs=out/small
python plot.py --runs out/small out/moe --x=seconds --out=race.png
python plot.py --schedule="sft.py config/sft.py --epochs=5"
"""

import glob
import math
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from common import manifest
from common.cli import launch
from common.console import UserError, notice, say
from common.evals import comparison
from common.evals.comparison import COSTS, Curves, as_text, new_figure, read_run, table
from common.finding import as_list
from common.settings import BaseSettings
from common.source import ROOT
from common.tables.rows import read_rows

FIRST = ("loss", "val_loss", "val_bpb", "lr", "tokens_per_second")  # the panels' order


@dataclass
class Settings(BaseSettings):
    runs: str | list[str] | None = None  # run folders, finished or not
    x: Literal["step", "tokens", "seconds"] = "step"  # the horizontal axis
    figures: list[str] = field(default_factory=list)  # the metrics to draw, by name; empty: all
    schedule: str | None = None  # draw the learning rate of this command, without training
    out: str = "plot.png"  # the picture to write: .png, .svg or .pdf


def plan_run(command: str) -> Curves:
    """The script's own dry run knows its defaults and the size of its data."""
    try:
        words = shlex.split(command.replace("\\", "/"))  # as Windows writes paths
    except ValueError as error:
        raise UserError(f"schedule={command}: {error}. Quote words in it as in a shell") from error
    script = words.pop(0) if words and words[0] in (path.name for path in ROOT.glob("*.py")) else "pretrain.py"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = Path(scratch, "rates.jsonl")
        dry_run = [sys.executable, str(ROOT / script), *words, "--dry_run=True", f"--rates_file={path}"]
        if subprocess.run(dry_run).returncode or not path.exists():
            raise UserError(f"the dry run of '{command}' gave no schedule")
        return Curves(command, [row.value for row in read_rows(path)], {})


def label(name: str, number: int) -> str:
    """A run's name in the legend, or its number if Matplotlib's font, which is European only, cannot show it."""
    return as_text(name) if max(name) < "\u0530" else f"run {number}"


def _draw_experiment(panel: Any, group: list[Curves], x: str, figure: str, colour: str) -> Any:
    """One run's line or, of several seeds, their mean in a band of one standard deviation."""
    if not (band := comparison.band(group, x, figure)):
        return None
    positions, mean, deviation = band
    if len(group) > 1 and len(positions) == 1:  # a band around one point would have no width
        panel.vlines(positions, mean - deviation, mean + deviation, color=colour, alpha=0.25, linewidth=8)
    elif len(group) > 1:
        panel.fill_between(positions, mean - deviation, mean + deviation, color=colour, alpha=0.25, linewidth=0)
    (line,) = panel.plot(positions, mean, ".-" if len(mean) < 20 else "-", color=colour, linewidth=1.2)
    return line


def draw(runs: list[Curves], figures: list[str], x: str, path: Path) -> None:
    columns = min(3, len(figures))
    rows = math.ceil(len(figures) / columns)
    picture = new_figure(figsize=(max(6, 4.2 * columns), 3 * rows + 0.6))
    lines = {}
    for number, figure in enumerate(figures, start=1):
        panel = picture.add_subplot(rows, columns, number, title=as_text(figure), xlabel=x)
        panel.grid(alpha=0.3)
        panel.locator_params(axis="x", integer=True)
        for colour, group in enumerate(comparison.by_experiment(runs)):
            if line := _draw_experiment(panel, group, x, figure, f"C{colour}"):
                lines[label(comparison.name_of(group), colour + 1)] = line
        if figure in ("lr", "tokens_per_second"):
            panel.set_ylim(bottom=0)
    picture.legend(lines.values(), lines, loc="outside upper center", ncols=columns, frameon=False)
    with manifest.new_file(path) as draft:
        picture.savefig(draft, dpi=110)


def main(cfg: Settings) -> None:
    names = []
    for name in as_list(cfg.runs):
        matches = [] if Path(name).exists() else sorted(glob.glob(name))
        names += matches or [name]
    out = Path(cfg.out).expanduser()
    finished = list(map(read_run, names))
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"out={out} must end in .png, .svg or .pdf")
    if cfg.schedule and cfg.x == "seconds":
        raise UserError("a run to come has no seconds yet: use --x=step or --x=tokens")
    planned = [plan_run(cfg.schedule)] if cfg.schedule else []
    runs = finished + planned
    if not runs:
        raise UserError("nothing to draw: give --runs=FOLDER, or --schedule=config/small.py")
    found = {name: None for run in runs for row in run.rows for name in row if name not in COSTS}
    known = [name for name in FIRST if name in found] + [name for name in found if name not in FIRST]
    figures = ",".join(cfg.figures).replace(",", " ").split() or known
    if unknown := [name for name in figures if name not in known]:
        raise UserError(f"figures: no run has '{unknown[0]}'. They have {', '.join(known)}")
    draw(runs, figures, cfg.x, out)
    if finished:
        say(table(finished, [name for name in figures if name not in ("lr", "grad_norm")]))
    notice(f"wrote {out}")


if __name__ == "__main__":
    launch(main, Settings)
