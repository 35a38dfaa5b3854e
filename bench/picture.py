"""Draw the README's picture from what the two races printed.

python bench/picture.py shakespeare.log novels.log docs/race.png
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

RESULT = re.compile(r"^(.+?)(?:, seed \d+)?: ([\d.]+) s, .*?(\d\.\d{4})", re.MULTILINE)
PANELS = {"Shakespeare, by characters": "validation loss", "Eleven novels": "bits per byte on Middlemarch"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs=2)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, log, (title, score) in zip(figure.subplots(1, 2), args.logs, PANELS.items(), strict=True):
        runs = defaultdict(list)
        for side, seconds, value in RESULT.findall(log.read_text(encoding="utf-8")):
            runs[side].append((float(seconds), float(value)))
        for side, points in runs.items():
            marker, colour, lift = ("o", "tab:blue", -12) if side.startswith("flatlm") else ("s", "tab:orange", 12)
            axes.plot(*zip(*points, strict=True), marker, color=colour, alpha=0.7)
            axes.annotate(side, min(points), xytext=(-4, lift), textcoords="offset points", va="center")
        axes.set(title=title, xlabel="seconds of the whole process, on two CPU cores", ylabel=score)
        axes.set_xlim(0, 1.3 * axes.get_xlim()[1])
        axes.margins(y=0.3)
        axes.grid(alpha=0.3)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
