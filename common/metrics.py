"""Where a run's metrics go: `metrics.jsonl`, the console and, if asked, TensorBoard."""

import json
import math
from pathlib import Path

from common.console import say

_PLAIN = ("step", "tokens", "seconds", "tokens_per_second")


class Metrics:
    def __init__(self, path: Path, tensorboard: bool, next_step: int) -> None:
        self.path = path
        self.board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(path.parent / "tensorboard"), purge_step=next_step)

    def write(self, row: dict[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}  # JSON has no NaN
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
        metrics = "  ".join(f"{name} {value:.4g}" for name, value in row.items() if name not in _PLAIN)
        say(f"step {row['step']:>5}  {metrics}  {row['tokens_per_second']:,.0f} tokens/s")
        if self.board:
            for name, value in row.items():
                if name != "step":
                    self.board.add_scalar(name, value, row["step"])

    def close(self) -> None:
        if self.board:
            self.board.close()
