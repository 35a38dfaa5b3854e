"""Sharing a CPU with other programs.

PyTorch's threads spin while they wait for each other. That is fastest on an idle machine, but once another program
holds a core, they spin for a thread that is not running, and a run crawls. GNU OpenMP all but stops spinning while
it has more threads than cores. So while the machine is busy, we keep a second team of threads, which does nothing.
The threads that compute stay the same, and so do their sums.
"""

import functools
import resource
import threading
import time
from contextlib import suppress

import torch

_SECONDS = 0.2  # between two looks at the machine
_BUSY = 20  # times that the system takes a core from our threads meanwhile. On an idle machine it is under half of that


@functools.cache
def yield_when_busy() -> None:
    threading.Thread(target=_watch, daemon=True).start()


def _watch() -> None:
    with suppress(RuntimeError):  # no thread can start while Python exits
        while True:
            if _is_busy():
                leader = threading.Thread(target=_keep_idle_team, daemon=True)
                leader.start()
                leader.join()


def _keep_idle_team() -> None:
    torch.ones(2**16)  # large enough to be filled by a team, which lives as long as this thread
    while _is_busy():
        pass


def _is_busy() -> bool:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
    time.sleep(_SECONDS)
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw - before > _BUSY
