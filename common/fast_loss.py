"""Cross-entropy for training, with the values and gradients of `model.nll`."""

from typing import Any

import torch
from torch import Tensor

from model import IGNORE, nll

CPU_BLOCK = 2**19  # logits that stay in the cache through all passes


class _InPlaceNLL(torch.autograd.Function):
    """It turns the logits into their own gradient: a third of the memory, and half the calls of exp."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        rows, losses = max(2, CPU_BLOCK // logits.size(1) if logits.is_cpu else len(logits)), []
        for block, columns in zip(logits.data.split(rows), targets.clamp(min=0)[:, None].split(rows), strict=True):
            exact = block.float()
            gap = exact.amax(dim=1, keepdim=True) - exact.gather(1, columns)  # the target's probability may underflow
            torch.softmax(exact, dim=1, out=exact)
            losses.append(gap - exact.amax(dim=1, keepdim=True).log())
            block.copy_(exact.scatter_add_(1, columns, torch.full_like(gap, -1)))
        ctx.save_for_backward(logits, scored := targets != IGNORE)
        return torch.cat(losses)[:, 0] * scored

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        slopes, scored = ctx.saved_tensors
        return slopes.mul_((grad * scored).type_as(slopes)[:, None]), None


def fast_nll(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
    """A `measure` that overwrites its logits. The compiler fuses the plain loss by itself."""
    if torch.compiler.is_compiling():
        return nll(logits.float(), targets, places)
    # In float16, small probabilities would vanish before the scaler lifts them.
    return _InPlaceNLL.apply(logits.float() if logits.dtype == torch.float16 else logits, targets)


fast_nll.in_place = True  # type: ignore[attr-defined]  # so `measure_in_chunks` gives it larger chunks, as they come
