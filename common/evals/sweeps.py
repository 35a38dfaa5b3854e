"""The runs of a sweep, and what they show: a table, a plot, the best point of the grid, and a verdict on an edit."""

import csv
import math
import re
import statistics
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from common import files, manifest
from common.console import UserError, say
from common.edits.trees import Tree
from common.evals import comparison
from common.evals.comparison import COSTS, Curves, as_text, finals, new_figure
from common.files import Json

Grid = dict[str, list[str]]  # the values of each varied setting, as they were typed
FINISHED, DIVERGED, FAILED = "finished", "diverged", "failed"
_METRICS = ("val_bleu", "val_reward", "val_accuracy", "val_loss")  # a stage is judged by the first that it logs


class Point(NamedTuple):
    """One point of the grid on one side. It has a run for each seed."""

    tree: Tree
    settings: dict[str, str]

    @property
    def name(self) -> str:
        settings = (f"{name}={value}" for name, value in self.settings.items())
        return " ".join([self.tree.name, *settings]).strip() or "run"

    def folder(self, seed: int) -> Path:
        name = ",".join(f"{name}={value}" for name, value in sorted(self.settings.items()))
        if not re.fullmatch(r"[a-z0-9_=,.+-]{0,80}", name):  # not every file system takes it, or tells it from others
            name = re.sub(r"[^\w=,.+-]", "_", name)[:70] + "-" + files.digest(name)[:8]
        return self.tree.folder / name / f"seed-{seed}"

    def log(self, seed: int) -> Path:
        return self.folder(seed).with_suffix(".log")

    def command(self, seed: int) -> list[str]:
        own = self.settings | {"seed": seed, "out_dir": self.folder(seed)}
        return [*self.tree.command, *(f"--{name}={value}" for name, value in own.items())]

    def status(self, seed: int) -> str:
        """A run has also diverged if it ends worse than a guess among all tokens."""
        folder = self.folder(seed)
        if files.read_if_ours(folder / "training-meta.json").get("finished"):
            size = files.read_json(folder / "config.json").get("vocab_size") if (folder / "config.json").exists() else 0
            losses = finals([comparison.read_run(str(folder))], "val_loss")
            return DIVERGED if size and losses and losses[0] > 1.05 * math.log(size) else FINISHED
        return DIVERGED if "is no longer finite" in self.last_words(seed) else FAILED

    def last_words(self, seed: int) -> str:
        said = self.log(seed).read_text(encoding="utf-8", errors="replace") if self.log(seed).exists() else ""
        return said.strip().rpartition("\n")[2]

    def runs(self, seeds: range) -> list[Curves]:
        return [comparison.read_run(str(self.folder(seed))) for seed in seeds if self.status(seed) == FINISHED]


def metric_of(points: list[Point], seeds: range, given: str | None) -> str:
    runs = [run for point in points for run in point.runs(seeds)]
    if not runs:
        raise UserError(f"no run finished well. {points[0].log(0)} ends with: {points[0].last_words(0)}")
    logged = [name for name in runs[0].rows[-1] if all(run.rows[-1].get(name) is not None for run in runs)]
    if not (metric := next((name for name in ([given] if given else _METRICS) if name in logged), None)):
        raise UserError(f"the runs end without {given or 'a validation'}. Give --metric, from {', '.join(logged)}")
    tokenizers = {files.file_digest(path) for run in runs for path in Path(run.name).glob("tokenizer.json")}
    return "val_bpb" if not given and metric == "val_loss" and len(tokenizers) > 1 and "val_bpb" in logged else metric


def failures(points: list[Point], seeds: range) -> list[str]:
    failed = {point.name: (point, seed) for point in points for seed in seeds if point.status(seed) == FAILED}
    return [f"{point.name} failed with {point.last_words(seed)} ({point.log(seed)})" for point, seed in failed.values()]


def _sign(metric: str) -> int:
    """1 where higher is better."""
    return -1 if re.search("loss|bpb|kl|seconds", metric) else 1


def best_of(points: list[Point], seeds: range, metric: str) -> Point:
    """A point at which more seeds finished wins over one with a better mean."""

    def rank(point: Point) -> tuple[int, float]:
        scores = finals(point.runs(seeds), metric)
        return len(scores), _sign(metric) * statistics.fmean(scores or [0])

    return max(points, key=rank)


def fresh(seeds: range, sides: list[list[Point]]) -> range:
    """The seeds for a verdict. Those that chose a side's best point would flatter it."""
    return range(len(seeds), 2 * len(seeds)) if max(map(len, sides)) > 1 else seeds


def _numbers(values: list[str]) -> list[float]:
    """None at all, unless each is one."""
    with suppress(ValueError):
        return list(map(float, values))
    return []


def _edges(best: Point, grid: Grid) -> list[str]:
    """The settings of which a better value may lie outside the grid. None is below 0."""
    numbers = {name: _numbers(grid[name]) for name in best.settings}
    ends = {name: {min(values), max(values)} - {0} for name, values in numbers.items() if len(values) > 1}
    return [name for name in ends if float(best.settings[name]) in ends[name]]


def report(sides: list[list[Point]], best: list[Point], seeds: range, metric: str, grid: Grid, out_dir: Path) -> Json:
    points = [point for side in sides for point in side]
    groups = [point.runs(seeds) for point in points]
    counts = [Counter(map(point.status, seeds)) for point in points]
    columns = [["", *(point.name for point in points)]]
    columns.append(["runs", *(", ".join(f"{n} {status}" for status, n in count.items()) for count in counts)])
    columns += comparison.figure_rows(groups, [metric, *COSTS[1:]])
    say(comparison.markdown(list(zip(*columns, strict=True))))
    for failure in failures(points, seeds):
        say(failure)
    for point in (point for point in best if point.settings):
        edges = ", ".join(_edges(point, grid))
        say(f"best: {point.name}" + (f". That is at the edge of the grid in {edges}: widen it" if edges else ""))
    _draw(points, groups, metric, grid, out_dir / "sweep.png")

    rows = []
    for point, group, count in zip(points, groups, counts, strict=True):
        means = {name: _mean(group, name) for name in (metric, *COSTS)}
        rows.append({"side": point.tree.name, "settings": point.settings, "runs": dict(count), **means})
    return {"metric": metric, "rows": rows, "best": best[-1].settings, "at_edge": _edges(best[-1], grid)}


def _mean(runs: list[Curves], figure: str) -> float | None:
    values = finals(runs, figure)
    return statistics.fmean(values) if values else None


def _draw(points: list[Point], groups: list[list[Curves]], metric: str, grid: Grid, path: Path) -> None:
    """The first varied setting is the horizontal axis. Each side, and each value of another setting, has a line."""
    axis = next(iter(grid), "")
    lines: dict[str, list] = defaultdict(list)
    for point, group in zip(points, groups, strict=True):
        line = Point(point.tree, {name: value for name, value in point.settings.items() if name != axis})
        places = [point.settings[axis]] if axis in point.settings else grid.get(axis, [line.name])
        lines[line.name] += [(place, finals(group, metric)) for place in places if group]
    numbers = _numbers(grid.get(axis, []))
    picture = new_figure(figsize=(6, 4))
    panel = picture.add_subplot(xlabel=as_text(axis), ylabel=as_text(metric), title="the mean, and each seed")
    for number, (name, scores) in enumerate(lines.items()):
        shown = sorted((float(x), values) for x, values in scores) if numbers else [(as_text(x), y) for x, y in scores]
        means = [statistics.fmean(values) for _, values in shown]
        panel.plot([x for x, _ in shown], means, "o-", color=f"C{number}", label=as_text(name))
        for x, values in shown:
            panel.plot([x] * len(values), values, "_", color=f"C{number}", markersize=12)
    if numbers:
        panel.set_xscale("log" if 0 < 3 * min(numbers) < max(numbers) else "linear")
        panel.set_xticks(numbers, grid[axis])
        panel.set_xticks([], minor=True)
    if len(lines) > 1:
        panel.legend()
    panel.margins(x=0.15)
    panel.grid(alpha=0.3)
    with manifest.new_file(path) as draft:
        picture.savefig(draft, dpi=110)


def write_csv(path: Path, points: list[Point], seeds: range, metric: str, grid_seeds: int) -> None:
    """A line for each run. The seeds after the grid's are the verdict's, and only the best points have them."""
    rows = []
    for point, seed in ((point, seed) for point in points for seed in seeds if point.log(seed).exists()):
        figures = {name: _mean(point.runs(range(seed, seed + 1)), name) for name in (metric, *COSTS)}
        texts = {"side": point.tree.name, **point.settings, "folder": str(point.folder(seed))}
        # A spreadsheet would take these for formulas.
        texts = {name: re.sub(r"^(?=[=@]|[+-]\D)", "'", text) for name, text in texts.items()}
        rows.append(texts | {"seed": seed, "in_grid": seed < grid_seeds, "status": point.status(seed)} | figures)
    with manifest.new_file(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[-1]))
        writer.writeheader()
        writer.writerows(rows)


def verdict(edit: Point, base: Point, seeds: range, metric: str) -> Json:
    ours, theirs = edit.runs(seeds), base.runs(seeds)
    result: Json = {"verdict": "unclear", "base_best": base.settings, "seeds": list(seeds)}
    say(f"\n{edit.name} against {base.name}, on seeds {seeds[0]} to {seeds[-1]}:")
    if min(len(ours), len(theirs)) < len(seeds):  # leaving out the bad runs would flatter their side
        if len(theirs) == len(seeds) and DIVERGED in map(edit.status, seeds):
            result["verdict"] = "worse"
        say(f"verdict: {result['verdict']}. {len(ours)} runs of the edit finished well, and {len(theirs)} of the base")
        return result
    if len({run.settings["data"] for run in ours + theirs}) > 1:
        raise UserError("the two sides trained on different data, so their scores cannot be compared. Give --data")

    found = comparison.compared(ours, theirs, metric)
    result |= {"difference": found.mean, "interval": found.interval, "p": found.p, "seeds_needed": None}
    say(f"{metric}: {found.mean:+.4f}, with a 96% interval of {found.interval[0]:+.4f} to {found.interval[1]:+.4f}")
    for name in ("seconds", "tokens", "parameters"):
        mine, other = _mean(ours, name), _mean(theirs, name)
        result[f"{name}_ratio"] = mine / other if mine and other else None
        if mine and other and mine != other:
            doubt = "" if comparison.compared(ours, theirs, name).is_significant else ", within the noise"
            say(f"{name}: {mine / other - 1:+.2%}{doubt}")
    advice = ""
    if found.is_significant:
        result["verdict"] = "better" if _sign(metric) * found.mean > 0 else "worse"
    elif found.mean:
        result["seeds_needed"] = max(len(seeds) + 1, found.seeds_needed)
        advice = f". If the difference is real, about {result['seeds_needed']:,} seeds would show it"
    else:
        advice = ". Both sides give the same scores, so the edit has no effect with these settings"
    say(f"verdict: {result['verdict']}{advice}")
    return result
