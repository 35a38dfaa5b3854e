"""New processes that have imported the libraries already, which otherwise takes most of a small run's time.

They have loaded nothing of flatlm, so they can run an edited copy. Several meet as they do under torchrun.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch

_CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
if sys.platform == "linux":
    _CONTEXT.set_forkserver_preload(
        ["torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils", "pytest"]
    )


def _main(arguments, folder, environment, logs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for stream, name in ((sys.stdout, "out"), (sys.stderr, "err")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_APPEND), stream.fileno())
    tests = Path(__file__).parent
    libraries = [path for path in sys.path if Path(path).resolve() not in (tests, tests.parent)]
    added = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv, sys.path = arguments, [str(Path(arguments[0]).resolve().parent), *added, *libraries]
    sys.dont_write_bytecode = False
    torch.set_num_threads(1)
    runpy.run_path(arguments[0], run_name="__main__")


def run(arguments, folder=".", processes=1):
    """As `subprocess.run` of a Python script. The first process that fails ends the others."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(processes))
    arguments, status, running = list(map(str, arguments)), 0, {}
    with tempfile.TemporaryDirectory() as scratch:
        logs = [Path(scratch, name) for name in ("out", "err")]
        for log in logs:
            log.touch()
        try:
            for rank in range(processes):
                own = shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) if processes > 1 else {}
                job = arguments, Path(folder).absolute(), os.environ | own, Path(scratch)
                process = _CONTEXT.Process(target=_main, args=job)
                process.start()
                running[process.sentinel] = process
            while running and not status:
                ended = wait(running, timeout=240)
                assert ended, f"{arguments} hangs"
                process = running.pop(ended[0])
                process.join()
                status = process.exitcode
        finally:
            for process in running.values():
                process.kill()
                process.join()
        return subprocess.CompletedProcess(arguments, status, *(log.read_text(encoding="utf-8") for log in logs))
