"""The layers that take the place of torch's own under LoRA (Hu et al. 2021).

Each keeps its `weight` under that name, and adapted ones add parameters named `lora_*`.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.lora import nf4
from common.lora.adapters import is_transposed


class _WideningMatmul(torch.autograd.Function):
    """x @ weight.T for a frozen weight in half precision. Autograd would keep its widened copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return x @ weight.to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.saved_tensors[0].to(grad.dtype), None


class Frozen(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.weight: Any = base.weight
        self.bias: Any = getattr(base, "bias", None)
        self.transposed = is_transposed(base)
        rows, columns = self.weight.shape
        self.out_features, self.in_features = (columns, rows) if self.transposed else (rows, columns)
        self.quant_state: Any = None  # of a weight in 4 bits
        self.enabled = True  # while False, the layer computes what it did when the run began
        self.start: dict[str, Tensor] = {}  # the adapter's parameters when the run began; empty if they added nothing

    def forward(self, x: Tensor) -> Tensor:
        if self.quant_state:
            return nf4.linear(x, self)
        weight = self.weight.T if self.transposed else self.weight
        if x.dtype == weight.dtype or torch.is_autocast_enabled(x.device.type):
            return F.linear(x, weight, self.bias)
        y = _WideningMatmul.apply(x, weight)
        return y if self.bias is None else y + self.bias

    def fill(self, read: Callable[[], Tensor], dtype: torch.dtype) -> None:
        nf4.fill(self, read, dtype)


class LoraLinear(Frozen):
    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__(base)
        self.scale = alpha / rank
        bound = 1 / math.sqrt(self.in_features)
        self.lora_A = nn.Parameter(torch.empty(rank, self.in_features))
        if not self.lora_A.is_meta:
            nn.init.uniform_(self.lora_A, -bound, bound)
        self.lora_B = nn.Parameter(torch.zeros(self.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        if not self.enabled and not self.start:
            return y
        down, up = (self.lora_A, self.lora_B) if self.enabled else self.start.values()
        narrow = x.flatten(0, -2) @ down.T
        return torch.addmm(y.flatten(0, -2), narrow, up.T, alpha=self.scale).view_as(y)

    def delta(self, adapter: dict[str, Tensor]) -> Tensor:
        delta = self.scale * adapter["lora_B"] @ adapter["lora_A"]
        return delta.T if self.transposed else delta


class Table(Frozen):
    """A frozen embedding, whose weight may stay on the host. Gemma's and others scale what they look up."""

    def __init__(self, base: nn.Module) -> None:
        super().__init__(base)
        scale = getattr(base, "embed_scale", None)
        self.embed_scale = None if scale is None else nn.Buffer(torch.as_tensor(scale), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self._scaled(self._rows(x))

    def _rows(self, ids: Tensor) -> Tensor:
        return F.embedding(ids.to(self.weight.device), self.weight).to(ids.device)

    def _scaled(self, rows: Tensor) -> Tensor:
        return rows if self.embed_scale is None else rows * self.embed_scale


class TokenRows(Table):
    """An embedding or head in which only a few tokens' rows train: chat markers that the base may never have seen."""

    def __init__(self, base: nn.Module, ids: list[int], rows: nn.Parameter) -> None:
        super().__init__(base)
        self.ids, self.lora_rows = ids, rows
        self.id_tensor = nn.Buffer(torch.tensor(ids), persistent=False)  # it moves to the device once, with the model

    def forward(self, x: Tensor) -> Tensor:
        ids = self.id_tensor
        added = self.lora_rows if self.enabled else self.start.get("lora_rows", torch.zeros_like(self.lora_rows))
        # Summed first, the rows round alike whichever part of them the base holds. A stored adapter does not say.
        rows = self._rows(ids) + added
        if x.is_floating_point():  # as the head
            logits = Frozen.forward(self, x)
            bias = None if self.bias is None else self.bias[ids]
            return logits.index_copy(-1, ids, F.linear(x, rows.type_as(x), bias).type_as(logits))
        matches = x[..., None] == ids
        own = F.embedding(matches.int().argmax(dim=-1), rows)
        return self._scaled(own.where(matches.any(dim=-1, keepdim=True), self._rows(x)))


def is_table(layer: nn.Module) -> bool:
    """Whether it is an embedding that `Table` can stand in for."""
    is_scaled = isinstance(layer, nn.Embedding) and hasattr(layer, "embed_scale")
    return type(layer) is nn.Embedding or is_scaled or isinstance(layer, Table)


def is_plain(layer: nn.Module, foreign: bool = False) -> bool:
    """Whether a linear layer does nothing else, so that one of ours may take its place."""
    if type(layer) is nn.Linear or is_transposed(layer):
        return True
    if foreign and isinstance(layer, nn.Linear):  # some families have a subclass for the sake of rounding
        weight = torch.linspace(-50, 40, 9, device="cpu").view(3, 3)
        with suppress(Exception):
            y = torch.func.functional_call(layer, {"weight": weight, "bias": weight[0]}, weight)
            return torch.allclose(y, F.linear(weight, weight, weight[0]))
    return False


def linear_layers(model: Any) -> dict[str, Any]:
    """The linear layers in the blocks, by their paths."""
    inside = {module for block in model.blocks() for module in block.modules()}
    layers = ((path, layer) for path, layer in model.named_modules() if layer in inside)
    return {path: layer for path, layer in layers if isinstance(layer, nn.Linear) or is_transposed(layer)}
