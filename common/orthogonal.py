"""Muon's updates: matrices whose singular values are moved to about 1, many of them at a time."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from common import devices
from common.sharding import whole
from model import MoE

_MAX_ENTRIES = 2**23  # that are orthogonalised at once, which bounds the temporary memory
_STEPS = 5
_A, _B, _C = 3.4445, -4.775, 2.0315  # a step maps each singular value s to A s + B s^3 + C s^5
Experts = dict[Tensor, tuple[Hashable, bool]]  # for a weight: those it joins, and whether it is joined transposed


def experts_of(model: Any) -> Experts:
    """A layer's experts are orthogonalised side by side, as the one wide matrix that a dense layer would have."""
    found: Experts = {}
    for moe in (module for module in model.modules() if isinstance(module, MoE)):
        for number, expert in enumerate(moe.experts):
            for name, layer in expert.named_children():
                if isinstance(layer, nn.Linear):
                    part = number // max(1, _MAX_ENTRIES // layer.weight.numel())
                    found[layer.weight] = (moe, name, part), name != "down_proj"
    return found


def updates(
    params: list[Tensor], grads: list[Tensor], experts: Experts, exact: bool
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Each parameter with its whole update, and the longer side of the matrix of which that was a part."""
    joined = defaultdict(list)
    for param, grad in zip(params, grads, strict=True):
        key, transposed = experts.get(param, (param, param.size(0) > param.size(1)))
        joined[key].append((param, grad, transposed))
    by_shape = defaultdict(list)  # stacked, small matrices take under half the time
    for members in joined.values():
        param, _, transposed = members[0]
        rows, columns = reversed(param.shape) if transposed else param.shape
        by_shape[rows, columns * len(members)].append(members)

    for (rows, columns), matrices in by_shape.items():
        size = max(1, _MAX_ENTRIES // (rows * columns))
        for start in range(0, len(matrices), size):
            chunk = matrices[start : start + size]
            wide = torch.stack([_side_by_side(members) for members in chunk])
            if not exact and devices.has_bfloat16(wide.device):
                wide = wide.bfloat16()  # enough for a direction, and over twice as fast
            for members, matrix in zip(chunk, orthogonalize(wide), strict=True):
                for (param, _, transposed), update in zip(members, matrix.chunk(len(members), dim=1), strict=True):
                    yield param, update.T if transposed else update, max(rows, columns)


def _side_by_side(members: list[tuple[Tensor, Tensor, bool]]) -> Tensor:
    matrices = [whole(grad).T if transposed else whole(grad) for _, grad, transposed in members]
    return torch.cat(matrices, dim=1) if len(matrices) > 1 else matrices[0]


def orthogonalize(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps on a stack of wide matrices, (N, rows, columns)."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x
