"""Draw a picture of what the two races recorded with --record.

python bench/picture.py shakespeare.jsonl novels.jsonl race.png
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PANELS = {"Shakespeare": "nats per character", "Eleven novels": "bits per byte"}
SAMPLED = {"Shakespeare": "flatlm, long", "Eleven novels": "flatlm"}  # the side that trains with a sampled softmax
POINTS = 40  # of a curve. A trainer that prints more losses has them averaged
CAPTION = """Circles are the finished models' scores on held-out text, and lines are training losses.
Dotted lines use a sampled softmax, and so read lower than the true loss."""


def draw(axes: Axes, runs: list[dict], sampled: str) -> None:
    sides = sorted({run["side"] for run in runs})
    for run in runs:
        colour = f"C{sides.index(run['side'])}"
        curve = np.array(run["curve"])
        means = np.array([part.mean(axis=0) for part in np.array_split(curve, min(POINTS, len(curve)))])
        axes.plot(*means.T, color=colour, alpha=0.5, linewidth=1, linestyle=":" if run["side"] == sampled else "-")
        axes.plot(run["seconds"], run["score"], "o", color=colour, markeredgecolor="white", label=run["side"], zorder=3)
    by_label = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    axes.legend(by_label.values(), by_label.keys())
    scores = [run["score"] for run in runs]
    axes.set(xlim=0, ylim=(0.7 * min(scores), 1.35 * max(scores)))
    axes.grid(alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, nargs=2)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, record, (title, unit) in zip(figure.subplots(1, 2), args.records, PANELS.items(), strict=True):
        runs = [json.loads(line) for line in record.read_text(encoding="utf-8").splitlines()]
        draw(axes, runs, SAMPLED[title])
        axes.set(title=title, xlabel="seconds of the whole process, on two CPU cores", ylabel=unit)
    figure.suptitle(CAPTION, fontsize=10)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
