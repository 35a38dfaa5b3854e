"""Run a training script over a grid of settings and seeds, or judge an edit against the code before it.

    python sweep.py pretrain.py config/small.py --vary lr=0.02,0.04,0.08 --seeds=3 --out_dir=out/lr
    python sweep.py pretrain.py config/small.py --against=HEAD --out_dir=out/idea

Config files and other flags go to every run. The same command continues the sweep, and the last line is JSON.
"""

import argparse
import itertools
import json
import os
import queue
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import cli, manifest
from common.console import UserError, notice, progress, say
from common.edits.trees import Tree
from common.evals import comparison, sweeps
from common.evals.sweeps import Grid, Point
from common.source import ROOT


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The sweep's own flags, and what is left for the runs."""
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout, allow_abbrev=False)
    parser.add_argument("script", help="a training script, such as pretrain.py")
    parser.add_argument("--vary", action="append", default=[], metavar="NAME=A,B", help="a setting and its values")
    parser.add_argument("--seeds", type=int, default=3, help="runs for each point of the grid (default: 3)")
    parser.add_argument("--against", metavar="REF", help="compare this code with a git revision's, or with a folder's")
    parser.add_argument("--metric", help="a name in metrics.jsonl (default: the stage's main validation score)")
    parser.add_argument("--jobs", type=int, help="runs at a time (default: one for each GPU, or else one)")
    parser.add_argument("--out_dir", type=Path, default=Path("out/sweep"), help="for the runs, the CSV and the plot")
    args, rest = parser.parse_known_args(["--help" if word == "--help=all" else word for word in words])
    if args.seeds < (2 if args.against else 1) or (args.jobs is not None and args.jobs < 1):
        raise UserError("seeds and jobs must be at least 1, and a verdict needs at least 2 seeds")
    varied, fixed = set(map(cli.name_of, args.vary)), {cli.name_of(word) for word in rest if word.startswith("--")}
    if taken := (varied | fixed) & {"seed", "out_dir", "overwrite", "dry_run", "preview"}:
        raise UserError(f"{min(taken)} is not for the runs of a sweep, which sets --seeds and --out_dir for them")
    if both := varied & fixed:
        raise UserError(f"{min(both)} is both varied and fixed. Leave out --{min(both)}")
    return args, rest


def grid_of(varied: list[str]) -> Grid:
    """A list stays one value, as in betas=[0.9,0.95],[0.8,0.95]."""
    grid: Grid = {}
    for name, _, text in (word.partition("=") for word in varied):
        if not (values := re.findall(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*", text)):
            raise UserError(f"--vary {name} needs values, as in --vary {name}=1,2")
        name = cli.name_of(name)
        grid[name] = list(dict.fromkeys([*grid.get(name, []), *map(str.strip, values)]))
    return grid


def points_of(tree: Tree, grid: Grid) -> list[Point]:
    """A setting that only the edit has is not varied on the other side."""
    known = {name: values for name, values in grid.items() if name in tree.settings}
    return [Point(tree, dict(zip(known, values, strict=True))) for values in itertools.product(*known.values())]


def slots(jobs: int | None) -> list[dict[str, str]]:
    """The environment of each run that may be under way at once."""
    import torch

    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    own = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in visible[:count]] or [{}]
    return list(itertools.islice(itertools.cycle(own), jobs or len(own)))


def run_all(points: list[Point], seeds: range, jobs: int | None) -> None:
    """Seed after seed, with the sides in turn, so that a change in the machine's speed meets both.

    A run that failed earlier is tried again, since the cause may have passed.
    """
    in_turn = sorted(points, key=lambda point: list(point.settings.values()))
    waiting = [(point, seed) for seed in seeds for point in in_turn if point.status(seed) == sweeps.FAILED]
    free: queue.Queue[dict[str, str]] = queue.Queue()
    for slot in slots(jobs) if waiting else [{}]:
        free.put(slot)
    processes: list[subprocess.Popen] = []

    def run(point: Point, seed: int) -> str:
        slot = free.get()
        point.log(seed).parent.mkdir(parents=True, exist_ok=True)
        with point.log(seed).open("wb") as log:
            process = subprocess.Popen(point.command(seed), env=os.environ | slot, stdout=log, stderr=log)
            processes.append(process)
            process.wait()
        free.put(slot)
        return f"{point.name}, seed {seed}: {point.status(seed)}"

    pool = ThreadPoolExecutor(free.qsize())
    try:
        futures = [pool.submit(run, *job) for job in waiting]
        for future in progress("sweep", len(futures), iterable=futures, unit="run"):
            notice(future.result())
    except KeyboardInterrupt:
        notice("stopping: the runs under way are saved, and the same command goes on")
        raise
    finally:  # each run saves when it is told to stop
        pool.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            process.terminate()
        pool.shutdown()


def check_inputs(points: list[Point]) -> None:
    """A finished run's own command refuses other data or another base, so one of them shows if those have changed."""
    for point in [point for point in points if point.status(0) == sweeps.FINISHED][:1]:
        result = subprocess.run(point.command(0), capture_output=True, encoding="utf-8", errors="replace")
        if result.returncode:
            problem = result.stderr.strip().splitlines()[-1].removeprefix("error: ").partition(". --overwrite")[0]
            raise UserError(f"the earlier runs no longer fit: {problem}. Give the sweep another --out_dir")


def main(words: list[str]) -> None:
    args, rest = parse(words)
    grid, out_dir = grid_of(args.vary), args.out_dir.expanduser()
    comparison.new_figure()  # a missing package should not show only at the end
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with manifest.claim(out_dir, "sweep") as own:
        own.add({})  # readers of text now pass over the folder
        trees = [Tree("edit" if args.against else "", str(ROOT), out_dir, args.script, rest)]
        trees[0].ask_help(*(f"--{name}={value}" for name, values in grid.items() for value in values))
        if args.against:
            trees.insert(0, Tree("base", args.against, out_dir, args.script, rest))
            if trees[0].folder == trees[1].folder:
                raise UserError(f"your code is the same as {args.against}. Name a revision from before your edit")
        sides = [points_of(tree, grid) for tree in trees]
        for points in sides:
            check_inputs(points)
        every, seeds = [point for points in sides for point in points], range(args.seeds)
        run_all(every, seeds, args.jobs)

        metric = sweeps.metric_of(every, seeds, args.metric)
        best = [sweeps.best_of(points, seeds, metric) for points in sides]
        result = sweeps.report(sides, best, seeds, metric, grid, out_dir)
        if args.against:
            if (fresh := sweeps.fresh(seeds, sides)) != seeds:
                notice("new seeds now compare each side's best point")
                seeds = fresh
                run_all(best, seeds, args.jobs)
            result |= sweeps.verdict(best[1], best[0], seeds, metric)
        sweeps.write_csv(out_dir / "sweep.csv", every, range(seeds.stop), metric, args.seeds)
    say(f"wrote {out_dir / 'sweep.csv'} and {out_dir / 'sweep.png'}")
    say(json.dumps(result))
    if args.against and (failures := sweeps.failures(best, seeds)):
        raise UserError(f"there is no verdict, since {failures[0]}")


if __name__ == "__main__":
    with cli.as_command():
        main(sys.argv[1:])
