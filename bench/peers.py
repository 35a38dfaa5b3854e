"""What the races share: one scorer for both sides, a run's result, and nanoGPT's trained model."""

import json
import math
import re
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from paired import Lines, followed

from common import devices, hf

Logits = Callable[[torch.Tensor], torch.Tensor]
CONTEXT = 128  # of the windows in which bits per byte are scored


class Result(NamedTuple):
    seconds: float  # of the whole process
    score: float  # on the held-out text
    curve: list[tuple[float, float]]  # the training losses that it printed, by the second, in the score's unit

    def report(self, side: str, record: Path | None = None) -> "Result":
        """Print it and, for picture.py, append it to a JSONL file."""
        print(f"{side}: {self.seconds:.1f} s, {self.score:.4f}", flush=True)
        if record:
            with record.open("a", encoding="utf-8") as file:
                print(json.dumps({"side": side, **self._asdict()}), file=file)
        return self


def times_as_fast(ours: list[Result], theirs: Result) -> float:
    """By the quickest of our runs that reached their score. It is 0 if none did."""
    return max((theirs.seconds / one.seconds for one in ours if one.score <= theirs.score), default=0)


def curve_of(lines: Lines, scale: float = 1.0) -> list[tuple[float, float]]:
    found = ((second, re.match(r"(?:step|iter) .*?\b(?:sampled_)?loss:? ([\d.]+)", line)) for second, line in lines)
    return [(second, scale * float(match[1])) for second, match in found if match]


def after(delay: float, seconds: float, lines: Lines) -> tuple[float, Lines]:
    """The times of a process, counted from the start of the one that prepared its data."""
    return delay + seconds, [(delay + second, line) for second, line in lines]


def in_bits_per_byte(logits_of: Logits, ids: list[int], text: str, seconds: float, lines: Lines) -> Result:
    bits = 1 / math.log(2) / len(text.encode())  # for one nat in the whole text
    return Result(seconds, bits * total_loss(logits_of, torch.tensor(ids), CONTEXT), curve_of(lines, bits * len(ids)))


def run_auto(data: list[Path], held_out: str, minutes: float) -> Result:
    """config/auto.py, from the raw text and a cold cache."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--data={list(map(str, data))}", f"--max_minutes={minutes}", "--val_fraction=0", "--device=cpu"]
        flags += [f"--out_dir={scratch}/run", f"--cache_dir={scratch}"]
        seconds, lines = followed("pretrain.py", "config/auto.py", *flags)
        model, tokenizer = hf.load(f"{scratch}/run", torch.device("cpu"))
    return in_bits_per_byte(model, tokenizer.encode(held_out), held_out, seconds, lines)


def split_novels(folder: Path, tune: bool) -> tuple[list[Path], str]:
    """The training files, and the held-out text. Tuning never reads Middlemarch."""
    test = folder / ("vanity-fair.txt" if tune else "middlemarch.txt")
    novels = [
        path for path in sorted(folder.resolve().glob("*.txt")) if path.name not in (test.name, "middlemarch.txt")
    ]
    return novels, test.read_text(encoding="utf-8")[: 200_000 if tune else None]


@torch.no_grad()
def total_loss(logits_of: Logits, ids: torch.Tensor, context: int, rows: int = 2) -> float:
    """The nats of every token but the first, in windows of this context."""
    devices.tune_cpu(threads=None, local_size=1, frugal=False)
    windows = ids.unfold(0, context + 1, context)
    batches = [batch for batch in (*windows.split(rows), ids[None, len(windows) * context :]) if batch.size(1) > 1]
    pairs = ((logits_of(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()) for batch in batches)
    return sum(F.cross_entropy(*pair, reduction="sum").item() for pair in pairs)


def load_nanogpt(checkout: Path, out_dir: str, device: str = "cpu") -> Logits:
    saved, code = torch.load(checkout / out_dir / "ckpt.pt", device), runpy.run_path(str(checkout / "model.py"))
    model = code["GPT"](code["GPTConfig"](**saved["model_args"])).to(device).eval()
    model.load_state_dict({name.removeprefix("_orig_mod."): weight for name, weight in saved["model"].items()})
    return lambda x: model(x, x.contiguous())[0]  # without targets it keeps only the last position
