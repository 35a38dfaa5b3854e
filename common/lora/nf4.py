"""A frozen base in 4 bits (Dettmers et al. 2023), through bitsandbytes.

A layer's weight is then bytes that hold two values each, and its `quant_state` holds their scales.
"""

from typing import Any

import torch
from torch import Tensor

from common.console import UserError, library
from common.tensors import Readers

_STATE = ".quant_state.bitsandbytes__"


def _library() -> Any:
    return library("bitsandbytes", "nf4", "a model in 4 bits")


class Packed:
    """The reader of a weight that is stored in 4 bits. Called, it gives the weight's values."""

    def __init__(self, name: str, readers: Readers) -> None:
        self.name, self.readers = name, readers

    def parts(self, device: torch.device) -> tuple[Tensor, Any]:
        state = {name: read().clone() for name, read in self.readers.items() if name != self.name}
        packed = self.readers[self.name]().view(torch.uint8).reshape(-1, 1)
        return packed.to(device), _library().functional.QuantState.from_dict(state, device)

    def __call__(self) -> Tensor:
        return _library().functional.dequantize_4bit(*self.parts(torch.device("cpu")))


def gathered(readers: Readers) -> Readers:
    """Replace the readers of each 4-bit weight's bytes and scales with one reader for the whole weight."""
    readers = dict(readers)
    for name in [name.partition(_STATE)[0] for name in readers if _STATE in name]:
        own = [other for other in readers if other == name or other.startswith(f"{name}.")]
        readers[name] = Packed(name, {other: readers.pop(other) for other in own})
    return readers


def original(read: Any, layer: Any) -> Tensor:
    """A layer's weight as the files have it, in the layer's own orientation."""
    return read().T if layer.transposed and isinstance(read, Packed) else read()


def linear(x: Tensor, layer: Any) -> Tensor:
    dtype = layer.quant_state.dtype
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return _library().matmul_4bit(x.to(dtype), layer.weight, layer.quant_state, bias=bias)


def fill(layer: Any, read: Any, dtype: torch.dtype) -> None:
    """Read one weight, and keep it in 4 bits. `dtype` is that of the matmuls."""
    device = layer.weight.device
    if isinstance(read, Packed):
        packed, state = read.parts(device)
    else:
        weight = read().to(device)
        weight = weight.T.contiguous() if layer.transposed else weight
        packed, state = _library().functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    if tuple(state.shape) != (layer.out_features, layer.in_features):
        raise UserError(f"a stored weight is {list(state.shape)}, not {[layer.out_features, layer.in_features]}")
    state.dtype = dtype
    layer.weight.copy_(packed)
    layer.quant_state = state
