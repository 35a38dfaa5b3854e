"""Kill a sharded two-process run a hundred times, and compare its weights with those of an unbroken one. For Linux.

    python bench/drill.py shakespeare.txt

Kills come in start-up, in steps, in saves and in pruning, and hit one rank, both, or torchrun with them.
`torchrun --max-restarts` carries on by itself. At the end a checkpoint is truncated, and a write fails.
"""

import argparse
import contextlib
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from paired import ROOT

from common.run_folder import RunFolder

RUN = (
    "config/shakespeare_char.py --zero_stage=3 --dropout=0.1 --batch_size=4 --device=cpu "
    "--log_every=1 --save_every=3 --keep_last=2 --eval_every=7 --val_tokens=300"
)


class Job:
    def __init__(self, text: Path, folder: Path, steps: int) -> None:
        self.folder, self.log = RunFolder(str(folder)), folder.with_suffix(".log")
        self.script = ["pretrain.py", *RUN.split(), f"--data={text}", f"--out_dir={folder}", f"--max_steps={steps}"]

    def start(self, restarts: int = 0, **options: Any) -> psutil.Popen:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", f"--max-restarts={restarts}"]
        with self.log.open("a") as log:
            command = [sys.executable, *torchrun, *self.script]
            return psutil.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT, **options)

    def wait(self, torchrun: psutil.Popen, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            if torchrun.poll() is not None or time.monotonic() > deadline:
                kill([*torchrun.children(), torchrun] if torchrun.poll() is None else [])
                sys.exit(f"the run ended or hung:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.001)

    def new_step(self) -> Callable[[], bool]:
        """Becomes true when a step has been logged since now."""
        start = self.log.stat().st_size
        return lambda: b"tokens/s" in self.log.read_bytes()[start:]


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def kill_once(job: Job, torchrun: psutil.Popen, dead: set[int], rng: random.Random) -> tuple[str, str]:
    moment = rng.choice(["start-up", "step", "save", "pruning"])
    job.wait(torchrun, lambda: len({child.pid for child in torchrun.children()} - dead) == 2)
    workers = torchrun.children()
    dead.update(worker.pid for worker in workers)
    if moment != "start-up":
        job.wait(torchrun, job.new_step())
    if moment == "save":
        job.wait(torchrun, lambda: any(job.folder.path.rglob(".*.new")))
    if moment == "pruning":  # it follows as soon as a new checkpoint is in place
        before = job.folder.checkpoint_steps()[-1:]
        job.wait(torchrun, lambda: job.folder.checkpoint_steps()[-1:] != before)
    time.sleep(rng.uniform(0, {"start-up": 4, "step": 0.4, "save": 0.08, "pruning": 0.002}[moment]))
    victims = {"one rank": [rng.choice(workers)], "both ranks": workers, "torchrun too": [*workers, torchrun]}
    (who,) = rng.choices(list(victims), weights=[5, 4, 1])
    kill(victims[who])
    return moment, who


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--kills", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        names = ("broken", "unbroken")
        job, unbroken = (Job(args.text.resolve(), Path(scratch, name), max(60, 3 * args.kills)) for name in names)
        rng, torchrun, dead = random.Random(0), job.start(restarts=args.kills), set[int]()
        tally: Counter[str] = Counter()
        for _ in range(args.kills):
            moment, who = kill_once(job, torchrun, dead, rng)
            tally.update([moment, who])
            if who == "torchrun too":
                torchrun.wait()
                torchrun = job.start(restarts=args.kills)
        kill([torchrun, *torchrun.children()])
        saved = job.folder.checkpoint_steps()
        print(f"{args.kills} kills, up to step {saved[-1]}: {dict(tally)}", flush=True)

        job.log.write_text("")
        (job.folder.path / "log.txt").write_text("")  # so that it is a checkpoint's file that meets the limit
        status = job.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000))).wait()
        print(f"with writes failing: status {status}, checkpoints kept: {job.folder.checkpoint_steps() == saved}")
        (job.folder.checkpoint(saved[-1]) / "optimizer.safetensors").write_bytes(b"cut")
        job.log.write_text("")
        statuses = [one.start().wait() for one in (job, unbroken)]
        print(f"a truncated checkpoint is reported: {'is damaged' in job.log.read_text()}")
        weights = [(one.folder.path / "model.safetensors").read_bytes() for one in (job, unbroken)]
        steps = [line.split(",")[:2] for line in job.folder.metrics.read_text().splitlines()]
        same_log = steps == [line.split(",")[:2] for line in unbroken.folder.metrics.read_text().splitlines()]
        print(f"bit-identical to the unbroken run: weights {weights[0] == weights[1]}, logged losses {same_log}")
        sys.exit(any(statuses) or not status or weights[0] != weights[1] or not same_log)


if __name__ == "__main__":
    main()
