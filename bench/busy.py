"""config/small.py's steps on an idle CPU, and while another program holds one core.

    python bench/busy.py

The sides are processes that take turns of a few steps, so that a change in the machine's speed meets all of them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from paired import ROOT, machine, spread

# A config that prints the seconds of ten steps, and then waits for its next turn. A turn's first five steps do not
# count, because a process that has waited must first notice how busy the machine is.
TAKE_TURNS = """
import time
_turn = {"start": 0.0}
def report(row):
    if row["step"] % 15 == 5:
        _turn["start"] = time.perf_counter()
    if row["step"] % 15 == 0:
        print("turn", time.perf_counter() - _turn["start"], row["sampled_loss"], flush=True)
        input()
"""
SIDES = {  # the flags and the environment of each
    "flatlm": ([], {}),
    "PyTorch's own spinning": ([], {"GOMP_SPINCOUNT": "300000"}),
    "one thread": (["--threads=1"], {}),
}


def start(folder: Path, flags: list[str], environment: dict[str, str]) -> subprocess.Popen:
    folder.mkdir()
    (folder / "turns.py").write_text(TAKE_TURNS, encoding="utf-8")
    command = [sys.executable, "pretrain.py", "config/small.py", str(folder / "turns.py"), f"--out_dir={folder}/run"]
    pipes: dict = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([*command, "--device=cpu", *flags], cwd=ROOT, env=os.environ | environment, **pipes)
    await_turn(process)
    return process


def await_turn(process: subprocess.Popen) -> list[float]:
    """The seconds of the turn, and its last loss."""
    line = next(line for line in process.stdout or [] if line.startswith("turn"))
    return [json.loads(word) for word in line.split()[1:]]


def take_turn(process: subprocess.Popen) -> list[float]:
    print(file=process.stdin, flush=True)
    return await_turn(process)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(machine())
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = {}
        for number, (name, side) in enumerate(SIDES.items()):
            processes[name] = start(scratch / str(number), *side)
            stack.callback(processes[name].kill)
        for state in ("idle", "busy"):
            if state == "busy":
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            turns = [{name: take_turn(process) for name, process in processes.items()} for _ in range(args.rounds)]
            for name in list(SIDES)[1:]:
                ratios = [turn["flatlm"][0] / turn[name][0] for turn in turns]
                losses = "the same" if all(turn["flatlm"][1] == turn[name][1] for turn in turns) else "other"
                print(f"{state}: flatlm takes {spread(ratios)} times as long as with {name}, with {losses} losses")


if __name__ == "__main__":
    main()
