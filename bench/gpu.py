"""Check and time flatlm on this machine's GPU, in under ten minutes and without a network, and write a report.

    python bench/gpu.py
    python bench/gpu.py PATH/TO/nanoGPT novels/     also race nanoGPT, on 20 MB of text or more; that takes longer
    python bench/gpu.py --device cpu                try this script out, with tiny models

The report names no user and no folder. The exit status is 0 only if jobs ran, and none failed or was skipped.
"""

# This file schedules and reports. It imports no torch, so that nothing a driver does can take the report with it.

import argparse
import getpass
import json
import os
import platform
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
SECONDS = 570  # for all but the race. The rest of ten minutes is for tidying up
PARTS = {  # what users meet first comes first, so that a slow machine leaves out what matters least
    "commands": "What users run",
    "compiled": "Compiled training",
    "eager": "Speed and memory, without compiling",
    "stages": "Every stage against float32 on the CPU",
    "sharding": "NCCL and FSDP2 on one process",
}
TRAINING = ["pretraining", "MoE", "SFT", "LoRA", "distillation", "DPO", "GRPO", "PPO", "T5"]


class Job(NamedTuple):
    title: str
    call: list[Any]  # the name of a function in gpu_jobs.py, and its arguments
    seconds: float
    alone: bool = False  # it needs a new process, as a measure of memory does


def plan_jobs(dtypes: list[str]) -> dict[str, list[Job]]:
    """The jobs of each part."""
    commands = [
        Job("torchrun --nproc_per_node 2 pretrain.py config/small.py", ["small"], 150),
        Job("config/auto.py", ["auto"], 120),
        Job("a kill and a resume", ["resume"], 150),
        Job("LoRA on SmolLM2-135M's shape, then generate.py", ["lora"], 120),
        *(Job(f"decoding on SmolLM2-135M's shape, batch {batch}", ["decoding", batch], 45) for batch in (1, 16)),
    ]
    compiled = [
        Job("config/gpt2_124m.py", ["recipe", "config/gpt2_124m.py", True], 240, alone=True),
        Job("pretraining against the CPU", ["compiled", False], 120),
        Job("the same with CUDA graphs", ["compiled", True], 120),
    ]
    recipes = ["config/gpt2_124m.py", "config/laptop.py"]
    eager = [Job(recipe, ["recipe", recipe, False], 75, alone=True) for recipe in recipes]
    eager += [Job(f"{name} on SmolLM2-135M's shape", ["tuning", name], 60, alone=True) for name in ("SFT", "GRPO")]
    stages = []
    for dtype in dtypes:
        stages += [Job(f"{name}, {dtype}", ["stage", name, dtype], 45) for name in TRAINING]
        stages += [Job(f"{name}, {dtype}", [name, dtype], 45) for name in ("generation", "evaluation")]
    sharding = [Job("NCCL", ["nccl"], 40, alone=True)]
    sharding += [Job(f"FSDP2, {name}", ["sharded", name, False], 30) for name in ("pretraining", "LoRA", "GRPO")]
    sharding.append(Job("FSDP2, SFT, offloaded and checkpointed", ["sharded", "SFT", True], 30))
    return {"commands": commands, "compiled": compiled, "eager": eager, "stages": stages, "sharding": sharding}


class Worker:
    """A process that runs one job after another, since starting it costs more than most jobs do."""

    def __init__(self, device: str, scratch: Path) -> None:
        self.device, self.scratch = device, scratch
        self.process: subprocess.Popen | None = None

    def _start(self) -> subprocess.Popen:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}
        environment["FLATLM_CACHE"] = str(self.scratch / "cache")
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(self.scratch / "inductor")  # so compiling is timed cold
        self.log_position = 0
        with (self.scratch / "log.txt").open("wb") as log:
            return subprocess.Popen(
                [*WORKER, self.device, str(self.scratch)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=ROOT,
                env=environment,
                start_new_session=True,  # so that its commands and compilers can be stopped with it
            )

    def run(self, call: list[Any], seconds: float) -> tuple[dict[str, Any] | None, str]:
        """The job's result, or None if the time ran out, and what it printed."""
        self.process = process = self.process or self._start()
        replies: list[dict[str, Any]] = []

        def ask() -> None:  # Windows cannot wait on a pipe with a time limit, so a thread does
            assert process.stdin and process.stdout
            with suppress(OSError):  # a process that has died is reported below
                process.stdin.write(json.dumps(call).encode() + b"\n")
                process.stdin.flush()
            death = {"status": "FAILED", "spent": True}
            reply = process.stdout.readline()
            replies.append(json.loads(reply) if reply else death | {"text": f"it died, with status {process.wait()}"})

        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(seconds)
        result = replies[0] if replies else None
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


def run_part(title: str, jobs: list[Job], deadline: float, worker: Worker, report: Report) -> dict[str, Any]:
    """Returns the result of its last job."""
    report.section(title)
    for job in jobs:
        report.save(f"Unfinished, in '{title}', at '{job.title}'")
        if job.alone:
            worker.stop()
        start = time.monotonic()
        seconds = min(job.seconds, deadline - start)
        result, printed = worker.run(job.call, seconds) if seconds > 0 else (None, "")
        if result is None and seconds < job.seconds:
            result = {"status": "skipped", "text": "the time ran out. --parts runs a part by itself"}
        result = result or {"status": "FAILED", "text": f"no result after {job.seconds:.0f} seconds"}
        report.add(job.title, result, printed, time.monotonic() - start)
    return result or {}


def run_all(args: argparse.Namespace, worker: Worker, report: Report) -> None:
    deadline = time.monotonic() + SECONDS
    jobs = [Job("versions and device", ["hardware"], 120)]  # a first import can be slow
    machine = run_part("Machine", jobs, deadline, worker, report)
    if machine["status"] != "ok":
        return
    report.statuses.clear()  # finding a GPU checks nothing yet
    for name, jobs in plan_jobs(machine["dtypes"]).items():
        if name in args.parts:
            run_part(PARTS[name], jobs, deadline, worker, report)
    if args.nanogpt:
        flags = {name: str(value) if isinstance(value, Path) else value for name, value in vars(args).items()}
        hour = 3600
        jobs = [Job(f"nanoGPT, {args.steps} steps", ["race_nanogpt", flags], hour, alone=True)]
        jobs += [Job(f"flatlm, {n} steps", ["race_ours", flags, n], hour) for n in (args.steps // 4, args.steps)]
        run_part("The race with nanoGPT", jobs, float("inf"), worker, report)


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
    start, state = time.monotonic(), "Passed"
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
        if state == "Passed" and set(report.statuses) != {"ok"}:
            state = "FAILED" if "FAILED" in report.statuses else "Incomplete, so no success,"
        summary = report.save(f"{state} after {time.monotonic() - start:.0f} seconds")
    print(f"\n{summary} The report is {args.out}")
    sys.exit(int(state != "Passed"))


if __name__ == "__main__":
    main()
