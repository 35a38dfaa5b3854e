"""Comparing runs in a table. Those that differ only in their seed count as repeats of one experiment."""

import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import files, source
from common.console import UserError, library, printable
from common.files import Json
from common.source import Code
from common.tables.rows import read_rows

AXES = ("step", "tokens", "seconds")
COSTS = (*AXES, "parameters", "flops")
MAIN = ("data", "init_from", "vocab_size", "dim", "n_layer", "seq_len", "batch_size", "optimizer", "schedule")
SIGNIFICANT = 0.04  # under 5%, to leave room for scores that are not normally distributed
_SPEEDS = ("tokens_per_second", "mfu")  # the last few steps of a run say little about these


class Curves(NamedTuple):
    name: str
    rows: list[Json]
    settings: Json
    code: Code | None = None  # that ran

    def points(self, x: str, figure: str) -> list[tuple[float, float]]:
        return [(row[x], row[figure]) for row in self.rows if row.get(figure) is not None]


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
    rows[-1] |= {"parameters": meta.get("parameters"), "flops": None}
    if meta.get("flops_per_token"):
        rows[-1]["flops"] = meta["flops_per_token"] * rows[-1]["tokens"]
    settings = meta["settings"] | {"stage": meta["stage"], "data": meta["data_name"]}
    settings = {name: value for name, value in settings.items() if name not in ("out_dir", "overwrite")}
    copy = source.latest_copy(path.parent)
    return Curves(name, rows, settings, source.read(copy) if copy else None)


def by_experiment(runs: list[Curves]) -> list[list[Curves]]:
    """Group runs that differ only in their seed. A run that repeats a seed is no new sample, and is kept apart."""
    groups: list[list[Curves]] = []
    for run in runs:
        group = next((group for group in groups if all(_is_repeat(run, other) for other in group)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    return groups


def _is_repeat(run: Curves, other: Curves) -> bool:
    differing = {name for name in run.settings | other.settings if run.settings.get(name) != other.settings.get(name)}
    ends_alike = run.settings.get("max_minutes") or run.rows[-1]["step"] == other.rows[-1]["step"]
    return differing == {"seed"} and run.code == other.code and bool(ends_alike)


def name_of(group: list[Curves]) -> str:
    if len(group) == 1:
        return group[0].name
    return f"{os.path.commonprefix([run.name for run in group])}* ({len(group)} seeds)"


def band(group: list[Curves], x: str, figure: str) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Positions, and the mean and standard deviation at each, over the stretch that all the runs cover."""
    curves = [np.array(points).T for run in group if (points := run.points(x, figure))]
    if not curves:
        return None
    end = min(curve[0, -1] for curve in curves)
    positions = np.unique(curves[0][0].clip(max=end))
    values = np.array([np.interp(positions, *curve) for curve in curves])
    return positions, values.mean(axis=0), values.std(axis=0, ddof=min(1, len(curves) - 1))


class Difference(NamedTuple):
    mean: float
    interval: list[float]  # of 96%
    p: float  # how often seeds alone would set two means this far apart
    seeds_needed: int  # on each side, to show a difference of this size four times in five

    @property
    def is_significant(self) -> bool:
        return self.p < SIGNIFICANT


def t_test(first: Sequence[float], second: Sequence[float], is_paired: bool) -> Difference:
    """Of the first mean less the second, two-sided. It is Welch's, unless the two have the same seeds in turn.

    A seed moves both sides alike, through the first weights and the order of the data, and pairing takes that out.
    """
    stats = library("scipy.stats", "plot", "a test of significance")
    gap = statistics.fmean(first) - statistics.fmean(second)
    spread = np.ptp(first) + np.ptp(second)
    if not spread or list(first) == list(second):
        return Difference(gap, [gap, gap], float(gap == 0), 0)
    if is_paired and np.ptp(np.subtract(first, second)) > 1e-9 * spread:  # coarse scores may tie
        test = stats.ttest_rel(first, second)
    else:
        test = stats.ttest_ind(first, second, equal_var=False)
    needed = math.ceil(len(first) * (2.9 / test.statistic) ** 2) + 2 if test.statistic else 0  # 2.9 is 2.05 + 0.84
    return Difference(gap, list(test.confidence_interval(1 - SIGNIFICANT)), float(test.pvalue), needed)


def finals(group: list[Curves], figure: str) -> list[float]:
    """Each run's last value or, of a speed, its median."""
    curves = filter(None, ([value for _, value in run.points("step", figure)] for run in group))
    return [statistics.median(values) if figure in _SPEEDS else values[-1] for values in curves]


def _cell(value: Any) -> str:
    if type(value) in (int, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e11 else f"{value:.4g}"
    text = " ".join(str(value).split()).replace("|", r"\|")
    return text if len(text) <= 100 else f"{text[:45]} ... {text[-50:]}"


def _mean_and_spread(values: list[float]) -> Any:
    if len(set(values)) < 2:
        return values[0] if values else ""
    deviation = float(f"{statistics.stdev(values):.2g}")
    return f"{_cell(statistics.fmean(values))} ± {_cell(deviation)}"


def compared(group: list[Curves], baseline: list[Curves], figure: str) -> Difference:
    sides = [sorted(side, key=lambda run: run.settings["seed"]) for side in (group, baseline)]
    ours, theirs = ([run.settings["seed"] for run in side if finals([run], figure)] for side in sides)
    return t_test(finals(sides[0], figure), finals(sides[1], figure), is_paired=ours == theirs)


def verdict(group: list[Curves], first: list[Curves], figure: str) -> str:
    values, baseline = finals(group, figure), finals(first, figure)
    if not values or not baseline:
        return ""
    difference = f"{statistics.fmean(values) - statistics.fmean(baseline):+.3g}"
    if min(len(values), len(baseline)) < 2:
        return f"{difference}, too few seeds to judge"
    found = compared(group, first, figure)
    return f"{difference}, {'exceeds' if found.is_significant else 'within'} the noise (p = {found.p:.2g})"


def _setting(group: list[Curves], name: str) -> Any:
    if name == "seed":
        return ", ".join(str(run.settings[name]) for run in group)
    return group[0].settings.get(name, "-")


def _code_change(code: Code | None, baseline: Code | None) -> str:
    if code is None or baseline is None:
        return "unknown"
    changed = sorted(name.as_posix() for name in code | baseline if code.get(name) != baseline.get(name))
    return f"other {', '.join(changed)}" if changed else "the same"


def table(runs: list[Curves], figures: list[str]) -> str:
    """A Markdown table. It shows the main settings of a single experiment, or the settings in which several differ."""
    groups = by_experiment(runs)
    first, others = groups[0], groups[1:]
    names = dict.fromkeys(name for run in runs for name in run.settings)
    rows = [[name, *(_setting(group, name) for group in groups)] for name in names]
    if others:
        rows = [row for row in rows if any(value != row[1] for value in row[2:])]
    else:
        rows = [row for row in rows if row[0] in MAIN]
    if any(group[0].code != first[0].code for group in others):
        rows.append(["code", "", *(_code_change(group[0].code, first[0].code) for group in others)])
    rows += figure_rows(groups, COSTS)
    for figure in figures:
        rows += figure_rows(groups, [figure])
        if figure.startswith("val_") and others and len(groups) < len(runs):
            verdicts = (verdict(group, first, figure) for group in others)
            rows.append([f"{figure} against the first", "", *verdicts])
    return markdown([["", *map(name_of, groups)], *rows])


def figure_rows(groups: list[list[Curves]], figures: Sequence[str]) -> list[list[Any]]:
    """For each figure that some run has: its name, and each experiment's mean and standard deviation."""
    rows = []
    for figure in figures:
        kind = "median" if figure in _SPEEDS else "final"
        rows.append([f"{kind} {figure}", *(_mean_and_spread(finals(group, figure)) for group in groups)])
    return [row for row in rows if set(row[1:]) != {""}]


def markdown(rows: Sequence[Sequence[Any]]) -> str:
    header, *others = rows
    return "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in [header, ["---"] * len(header), *others])


def new_figure(**options: Any) -> Any:
    return library("matplotlib.figure", "plot", "a plot").Figure(layout="constrained", **options)


def as_text(name: str) -> str:
    """Matplotlib reads $ as the start of a formula."""
    return printable(name).replace("$", r"\$")
