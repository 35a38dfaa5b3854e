"""The speed of a device's matrix products, with which a step's speed is compared."""

import math
import time

import torch


def matmul_peak(device: torch.device, dtype: torch.dtype, seconds: float = 0.3) -> float:
    """The best rate, in FLOP/s, of large matrix products."""
    size = 1024 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    best = deadline = math.inf
    while (start := time.perf_counter()) < deadline:
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
        deadline = min(deadline, time.perf_counter() + seconds)  # the time counts from the end of the first product
    return 2 * size**3 / best
