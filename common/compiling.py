"""compile=auto: each phase of a run starts eagerly, and is compiled only if what is left of it earns that back."""

import bisect
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from common import devices
from common.console import notice

WORTH_SECONDS = 300  # of eager steps. Compiling takes one or two minutes, and saves about a third
TIMED_STEPS = 3  # at the start of a phase. The first also allocates memory, and does not count


class Phases:
    def __init__(self, ends: Sequence[float], device: torch.device, cleanup: ExitStack) -> None:
        """The model's inputs change their shape at the fractions `ends` of the run."""
        self.ends, self.device = sorted({*ends, 1.0}), device
        self.phase, self.clocks = -1, list[float]()
        # If the compiler fails on the real model, PyTorch says so and runs it eagerly.
        cleanup.enter_context(torch._dynamo.config.patch(suppress_errors=True))
        cleanup.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
        cleanup.callback(torch.compiler.set_stance, "default")

    def compiles_now(self, step: int, total_steps: int, seconds: float) -> bool:
        """Call it before each step, with the run's clock. Returns whether the step will compile."""
        if (phase := bisect.bisect_left(self.ends, step / total_steps)) > self.phase:
            self.phase, self.clocks = phase, []
            torch.compiler.set_stance("force_eager")
        if len(self.clocks) > TIMED_STEPS:
            return False
        self.clocks.append(seconds)
        if len(self.clocks) <= TIMED_STEPS:
            return False
        pace = (seconds - self.clocks[1]) / (TIMED_STEPS - 1)
        if pace * (self.ends[self.phase] * total_steps - step) < WORTH_SECONDS:
            return False
        with torch.compiler.set_stance("default"):
            problem = devices.compiler_problem(self.device)
        if problem:
            notice(f"running eagerly, because torch.compile fails here: {problem}")
            return False
        notice("compiling: this step takes a minute or two")
        torch.compiler.set_stance("default")
        return True
