"""Cross-entropy for training, with the values and gradients of `model.nll`."""

from typing import Any

import torch
from torch import Tensor

from model import IGNORE, nll


class _InPlaceNLL(torch.autograd.Function):
    """It turns the logits into their own gradient: a third of the memory, and half the calls of exp."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        columns, scored = targets.clamp(min=0)[:, None], (targets != IGNORE)[:, None]
        gap = logits.amax(dim=1, keepdim=True) - logits.gather(1, columns)  # the target's probability may underflow
        ctx.save_for_backward(torch.softmax(logits, dim=1, out=logits.data), columns, scored)
        return ((gap - logits.amax(dim=1, keepdim=True).log()) * scored)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        probabilities, columns, scored = ctx.saved_tensors
        grad = grad[:, None] * scored
        return probabilities.mul_(grad).scatter_add_(1, columns, -grad), None


def fast_nll(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
    """A `measure` that overwrites its logits. The compiler fuses the plain loss by itself."""
    return nll(logits, targets, places) if torch.compiler.is_compiling() else _InPlaceNLL.apply(logits, targets)


fast_nll.copies = 1  # type: ignore[attr-defined]  # of the logits: `measure_in_chunks` can take larger chunks
