"""Draw the curves of one run or several, and print a table of their final scores and the settings that differ.

Runs that differ only in their seed are shown as one experiment, with a mean and a spread.

python plot.py --runs=out/small
python plot.py --runs out/small out/moe --x=seconds --out=race.png
python plot.py --schedule="sft.py config/sft.py --epochs=5"
"""

import glob
import math
import os
import shlex
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from common import files
from common.cli import launch
from common.console import UserError, notice, printable, say
from common.evals import comparison
from common.evals.comparison import AXES, MAIN, Curves, table  # noqa: F401  (MAIN is released under this path)
from common.finding import as_list
from common.settings import ROOT, BaseSettings
from common.tables.records import read_rows

FIRST = ("loss", "val_loss", "val_bpb", "lr", "tokens_per_second")  # the panels' order
_MAKER = "flatlm plot.py"  # written into a picture's metadata, so that a later command may replace the picture


@dataclass(kw_only=True)
class Settings(BaseSettings):
    runs: str | list[str] | None = None  # run folders, finished or not
    x: Literal["step", "tokens", "seconds"] = "step"  # the horizontal axis
    figures: list[str] = field(default_factory=list)  # the metrics to draw, by name; empty: all
    schedule: str | None = None  # draw the learning rate of this command, without training
    out: str = "plot.png"  # the picture to write: .png, .svg or .pdf


def read_run(name: str) -> Curves:
    path = Path(name, "metrics.jsonl")
    rows = [row.value for row in read_rows(path)] if path.exists() else []
    if rows and isinstance(rows[-1], UserError):  # the run is writing it, or was killed
        rows.pop()
    if broken := [row for row in rows if isinstance(row, UserError)]:
        raise broken[0]
    if not rows:
        raise UserError(f"{name} is no run folder with a logged step: it has no line in metrics.jsonl")
    meta = files.read_versioned(path.with_name("training-meta.json"))
    settings = meta["settings"] | {"stage": meta["stage"], "data": meta["data_name"]}
    settings = {name: value for name, value in settings.items() if name not in ("out_dir", "overwrite")}
    return Curves(name, rows, settings, comparison.code_of(path.parent))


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


def _as_text(name: str) -> str:
    """Matplotlib reads $ as the start of a formula."""
    return printable(name).replace("$", r"\$")


def label(name: str, number: int) -> str:
    """A run's name in the legend, or its number if Matplotlib's font, which is European only, cannot show it."""
    return _as_text(name) if max(name) < "\u0530" else f"run {number}"


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    content = path.read_bytes()
    if _MAKER.encode() in content:
        return True
    # The first release left no mark. Its PNG files are known by Matplotlib's mark, 110 dpi and the sizes of `draw`.
    if b"Software\0Matplotlib" not in content[:100] or struct.pack(">4s2I", b"pHYs", 4331, 4331) not in content[:200]:
        return False
    width, height = struct.unpack(">2I", content[16:24])
    return width in (660, 924, 1386) and height % 330 in (65, 66)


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
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UserError("plot.py needs `pip install matplotlib`") from error
    columns = min(3, len(figures))
    rows = math.ceil(len(figures) / columns)
    picture = Figure(figsize=(max(6, 4.2 * columns), 3 * rows + 0.6), layout="constrained")
    lines = {}
    for number, figure in enumerate(figures, start=1):
        panel = picture.add_subplot(rows, columns, number, title=_as_text(figure), xlabel=x)
        panel.grid(alpha=0.3)
        panel.locator_params(axis="x", integer=True)
        for colour, group in enumerate(comparison.by_experiment(runs)):
            if line := _draw_experiment(panel, group, x, figure, f"C{colour}"):
                lines[label(comparison.name_of(group), colour + 1)] = line
        if figure in ("lr", "tokens_per_second"):
            panel.set_ylim(bottom=0)
    picture.legend(lines.values(), lines, loc="outside upper center", ncols=columns, frameon=False)
    mark = {"Software" if path.suffix.lower() == ".png" else "Creator": _MAKER}
    try:
        with files.new_files(path.parent, marker=path.name) as draft:
            picture.savefig(draft / path.name, dpi=110, metadata=mark)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def main(cfg: Settings) -> None:
    names = []
    for name in as_list(cfg.runs):
        matches = [] if Path(name).exists() else sorted(glob.glob(name))
        names += matches or [name]
    out = Path(cfg.out).expanduser()
    finished = list(map(read_run, names))
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"out={out} must end in .png, .svg or .pdf")
    if os.path.lexists(out) and not _is_ours(out):
        raise UserError(f"{out} exists, and plot.py did not draw it. Choose another --out, or remove it")
    if cfg.schedule and cfg.x == "seconds":
        raise UserError("a run to come has no seconds yet: use --x=step or --x=tokens")
    planned = [plan_run(cfg.schedule)] if cfg.schedule else []
    runs = finished + planned
    if not runs:
        raise UserError("nothing to draw: give --runs=FOLDER, or --schedule=config/small.py")
    found = {name: None for run in runs for row in run.rows for name in row if name not in AXES}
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
