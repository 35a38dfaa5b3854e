"""Check and time flatlm on this machine's GPU, in under eight minutes and without a network, and write a report.

    python bench/gpu.py
    python bench/gpu.py PATH/TO/nanoGPT novels/     also race nanoGPT, on 20 MB of text or more; that takes longer
    python bench/gpu.py --device cpu                try this script out, with tiny models

The report names no user and no folder. The exit status is 1 if anything failed.
"""

# This file schedules and reports. It imports no torch, so that nothing a driver does can take the report with it.

import argparse
import getpass
import json
import os
import platform
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
WORKER = [sys.executable, str(ROOT / "bench/gpu_jobs.py")]
SECONDS = 460  # for all but the race. The rest of eight minutes is for tidying up
PARTS = ["stages", "sharding", "decoding", "eager", "compiled"]
TRAINING = ["pretraining", "MoE", "SFT", "LoRA", "distillation", "DPO", "GRPO", "PPO", "T5"]
RECIPES = ["config/laptop.py", "config/gpt2_124m.py"]


class Job(NamedTuple):
    title: str
    call: list[Any]  # the name of a function in gpu_jobs.py, and its arguments
    seconds: float
    alone: bool = False  # it needs a new process, as a measure of memory does


class Part(NamedTuple):
    title: str
    seconds: float
    jobs: list[Job]


def plan_parts(dtypes: list[str]) -> dict[str, Part]:
    """The slow parts come last, so that it is they that a slow machine leaves out."""
    stages = [Job(f"{name}, {dtype}", ["stage", name, dtype], 45) for dtype in dtypes for name in TRAINING]
    for name in ("generation", "evaluation", "translation"):
        stages += [Job(f"{name}, {dtype}", [name, dtype], 45) for dtype in dtypes]
    sharding = [Job("NCCL", ["nccl"], 40, alone=True)]
    sharding += [Job(f"FSDP2, {name}", ["sharded", name, False], 30) for name in ("pretraining", "LoRA", "GRPO")]
    sharding.append(Job("FSDP2, SFT, offloaded and checkpointed", ["sharded", "SFT", True], 30))
    decoding = [Job(f"batch {batch}", ["decoding", batch], 45) for batch in (1, 16)]
    eager = [Job(recipe, ["recipe", recipe, False], 75, alone=True) for recipe in RECIPES]
    eager += [Job(f"{name} on SmolLM2-135M's shape", ["tuning", name], 60, alone=True) for name in ("SFT", "GRPO")]
    compiled = [Job(recipe, ["recipe", recipe, True], 240, alone=True) for recipe in reversed(RECIPES)]
    return {
        "stages": Part("Every stage against float32 on the CPU", 150, stages),
        "sharding": Part("NCCL and FSDP2 on one process", 70, sharding),
        "decoding": Part("Greedy decoding on SmolLM2-135M's shape", 60, decoding),
        "eager": Part("Speed and memory, without compiling", 160, eager),
        "compiled": Part("Speed and memory, compiled", SECONDS, compiled),
    }


class Worker:
    """A process that runs one job after another, since starting it costs more than most jobs do."""

    def __init__(self, device: str, scratch: Path) -> None:
        self.device, self.scratch = device, scratch
        self.process: subprocess.Popen | None = None

    def _start(self) -> subprocess.Popen:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}
        environment["FLATLM_CACHE"] = str(self.scratch / "cache")
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(self.scratch / "inductor")  # so compiling is timed cold
        with (self.scratch / "log.txt").open("wb") as log:
            process = subprocess.Popen(
                [*WORKER, self.device, str(self.scratch)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=ROOT,
                env=environment,
                start_new_session=True,  # so that its compilers can be stopped with it
            )
        self.log_position = 0
        self.replies: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=_forward, args=(process, self.replies), daemon=True).start()
        return process

    def run(self, call: list[Any], seconds: float) -> tuple[dict[str, Any] | None, str]:
        """The job's result, or None if the time ran out, and what it printed."""
        self.process = process = self.process or self._start()
        assert process.stdin
        with suppress(OSError):  # a process that has died is reported below
            process.stdin.write(json.dumps(call).encode() + b"\n")
            process.stdin.flush()
        result = None
        with suppress(queue.Empty):
            if reply := self.replies.get(timeout=seconds):
                result = json.loads(reply)
            else:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)
                result = {"status": "FAILED", "text": f"the process died, with status {process.poll()}", "spent": True}
        if result is None or result.get("spent"):
            self.stop()
        printed = (self.scratch / "log.txt").read_bytes()[self.log_position :]
        self.log_position += len(printed)
        return result, printed.decode(errors="replace")

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is None:
            return
        with suppress(OSError, subprocess.TimeoutExpired):  # a process that is stuck in a driver may not die
            if sys.platform != "win32":
                os.killpg(process.pid, signal.SIGKILL)
            elif process.poll() is None:
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, timeout=5)
            process.wait(5)


def _forward(process: subprocess.Popen, replies: queue.Queue[bytes]) -> None:
    """Windows cannot wait on a pipe with a time limit, so a thread reads it. An empty reply marks its end."""
    for line in process.stdout or ():
        replies.put(line)
    replies.put(b"")


def anonymous(text: str, folders: list[Path]) -> str:
    """Without the names of folders, the user and the machine, which tracebacks and errors hold."""
    known = [*folders, ROOT, Path(sys.prefix), Path(sys.base_prefix), Path(tempfile.gettempdir()), Path.home()]
    spellings = {form for path in known if path.name for form in (str(path), path.as_posix(), repr(str(path))[1:-1])}
    for spelling in sorted(spellings, key=len, reverse=True):  # these may hold spaces, which would end a match below
        text = re.sub(re.escape(spelling), "/...", text, flags=re.IGNORECASE)
    text = re.sub(r"""(?<![\w.])(?:[A-Za-z]:)?[\\/]+(?:[^\s\\/'"]+[\\/]+)+""", ".../", text)
    names = [platform.node(), Path.home().name]
    with suppress(KeyError, OSError, ImportError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "...", text, flags=re.IGNORECASE)
    return text


class Report:
    """A Markdown file that is whole after every job, and says which job is under way."""

    def __init__(self, path: Path, private: list[Path]) -> None:
        self.path, self.private = path, private
        self.lines: list[str] = []
        self.details: list[str] = []
        self.statuses: list[str] = []
        path.parent.mkdir(parents=True, exist_ok=True)

    def section(self, title: str) -> None:
        print(f"\n{title}", flush=True)
        self.lines += ["", f"## {title}", "", "| job | outcome | seconds | result |", "|---|---|---|---|"]

    def add(self, title: str, result: dict[str, Any], printed: str = "", seconds: float = 0) -> None:
        status, text = result["status"], result["text"]
        if notices := [line for line in printed.splitlines() if "is switched off" in line]:
            status, text = "FAILED", "; ".join([*dict.fromkeys(notices), text])
        if status != "ok":
            text = anonymous(text, self.private)
        if status == "FAILED" and printed.strip():
            tail = anonymous(printed, self.private).splitlines()[-25:]
            self.details += ["", f"## Last output of: {title}", "", *(f"    {line[:300]}" for line in tail)]
        text = " ".join(text.split())[:600]
        print(f"  {status:7} {title}: {text}", flush=True)
        cell = text.replace("|", "\\|")
        self.lines.append(f"| {title} | {status} | {seconds:.0f} | {cell} |")
        self.statuses.append(status)

    def save(self, state: str) -> str:
        counts = ", ".join(f"{self.statuses.count(status)} {status.lower()}" for status in ("ok", "FAILED", "skipped"))
        summary = f"{state}: {counts}."
        lines = ["# flatlm on a GPU", "", summary, *self.lines]
        with self.path.open("w", encoding="utf-8") as file:
            file.write("\n".join([*lines, *self.details, ""]))
            file.flush()
            os.fsync(file.fileno())  # the next job may freeze the machine
        return summary


def run_part(part: Part, deadline: float, worker: Worker, report: Report) -> dict[str, Any]:
    """Returns the result of its last job."""
    deadline = min(deadline, time.monotonic() + part.seconds)
    report.section(part.title)
    for job in part.jobs:
        report.save(f"Unfinished, in '{part.title}', at '{job.title}'")
        if job.alone:
            worker.stop()
        start = time.monotonic()
        seconds = min(job.seconds, deadline - start)
        result, printed = worker.run(job.call, seconds) if seconds > 0 else (None, "")
        if result is None and seconds < job.seconds:
            result = {"status": "skipped", "text": "the time for it ran out"}
        result = result or {"status": "FAILED", "text": f"no result after {job.seconds:.0f} seconds"}
        report.add(job.title, result, printed, time.monotonic() - start)
    return result or {}


def run_all(args: argparse.Namespace, worker: Worker, report: Report) -> None:
    deadline = time.monotonic() + SECONDS
    jobs = [Job("versions", ["versions"], 90), Job("device", ["hardware"], 60)]  # a first import can be slow
    machine = run_part(Part("Machine", SECONDS, jobs), deadline, worker, report)
    if machine["status"] != "ok":
        return
    for name, part in plan_parts(machine["dtypes"]).items():
        if name in args.parts:
            run_part(part, deadline, worker, report)
    if args.nanogpt:
        flags = {name: str(value) if isinstance(value, Path) else value for name, value in vars(args).items()}
        hour = 3600
        jobs = [Job(f"nanoGPT, {args.steps} steps", ["race_nanogpt", flags], hour, alone=True)]
        jobs += [Job(f"flatlm, {n} steps", ["race_ours", flags, n], hour) for n in (args.steps // 4, args.steps)]
        run_part(Part("The race with nanoGPT", float("inf"), jobs), float("inf"), worker, report)


def parse_arguments() -> argparse.Namespace:
    def existing(text: str) -> Path:
        if not Path(text).exists():
            raise argparse.ArgumentTypeError(f"{text} does not exist")
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nanogpt", type=existing, nargs="?", help="a checkout of nanoGPT")
    parser.add_argument("text", type=existing, nargs="?", help="for the race; by default Python's standard library")
    parser.add_argument("--device", default="auto", help="cuda, cuda:N, mps, or cpu to try this script out")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-report.md"), help="where the report goes")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="run only these")
    race = parser.add_argument_group("the race")
    race.add_argument("--peer_lr", type=float, default=6e-4, help="nanoGPT's published rate; try others too")
    for name, default in (("steps", 600), ("batch_size", 16), ("seq_len", 1024), ("n_layer", 12)):
        race.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # an error may hold any character
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the worker would go on without us
    start, state = time.monotonic(), "Finished"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        report = Report(args.out, [path for path in (scratch, args.nanogpt, args.text) if path])
        worker = Worker(args.device, scratch)
        try:
            run_all(args, worker, report)
        except KeyboardInterrupt:
            state = "Interrupted"
        finally:
            worker.stop()
        summary = report.save(f"{state} after {time.monotonic() - start:.0f} seconds")
    print(f"\n{summary} The report is {args.out}")
    sys.exit(int("FAILED" in report.statuses or state != "Finished"))


if __name__ == "__main__":
    main()
