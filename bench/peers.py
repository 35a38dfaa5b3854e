"""What the races share: one scorer for both sides, and nanoGPT's trained model."""

import runpy
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

Logits = Callable[[torch.Tensor], torch.Tensor]


@torch.no_grad()
def total_loss(logits_of: Logits, ids: torch.Tensor, context: int, rows: int = 16) -> float:
    """The nats of every token but the first, in windows of this context."""
    windows = ids.unfold(0, context + 1, context)
    batches = [batch for batch in (*windows.split(rows), ids[None, len(windows) * context :]) if batch.size(1) > 1]
    pairs = ((logits_of(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()) for batch in batches)
    return sum(F.cross_entropy(*pair, reduction="sum").item() for pair in pairs)


def load_nanogpt(checkout: Path, out_dir: str, device: str = "cpu") -> Logits:
    saved, code = torch.load(checkout / out_dir / "ckpt.pt", device), runpy.run_path(str(checkout / "model.py"))
    model = code["GPT"](code["GPTConfig"](**saved["model_args"])).to(device).eval()
    model.load_state_dict({name.removeprefix("_orig_mod."): weight for name, weight in saved["model"].items()})
    return lambda x: model(x, x.contiguous())[0]  # without targets it keeps only the last position
