"""What a token costs in memory: the bytes that the model saves for its backward pass, counted on a few tokens.

Unlike a formula, a count stays right for each device's kernels and for any edit to the model.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from common import devices, stand_in
from common.build import Plan
from common.console import UserError
from common.parallel import World
from model import Packing

LENGTHS = (2, 4, 6)  # of the two sequences that are counted. Three lengths fix a quadratic
WIDTHS = ("dim", "hidden_dim", "n_head", "n_kv_head")
WIDE = 1024


class Cost(NamedTuple):
    """Bytes for one token."""

    fixed: float
    per_key: float  # for each token of its sequence, where attention keeps its probabilities or a mask

    def at(self, context: float) -> float:
        return self.fixed + self.per_key * context


class Activations(NamedTuple):
    block: Cost  # one block; in a T5, one encoder block plus one decoder block
    outside: Cost  # everything outside the blocks, apart from the logits


def count(plan: Plan, layout: str) -> Activations:
    """A token's cost in batches whose `layout` is "windows", "padded" or "packed"."""
    config, world = plan.config, plan.world

    def cost_at(config: Any, depth: int, lengths: Sequence[int] = LENGTHS) -> np.ndarray:
        with sdpa_kernel(SDPBackend.MATH) if world.device.type == "mps" else nullcontext():  # it has no fused backward
            if not devices.is_absent(world.device):
                return _cost(_few_blocks(plan, config, depth, world), lengths, layout, world)
            # The CPU stands in. Only in float32 does it choose the attention kernels that the device would.
            half, exact = (World(torch.device("cpu"), dtype) for dtype in (world.dtype, torch.float32))
            costs = [_cost(_few_blocks(plan, config, depth, one), lengths, layout, one) for one in (half, exact)]
            return np.array([costs[0][0], costs[1][1]])

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        if config.is_foreign:
            # The mean over one block of each kind. Recurrent layers work in chunks of 64 tokens.
            lengths = [max(1, min(64, config.seq_len // 3)) * multiple for multiple in (1, 2, 3)]
            try:
                block = cost_at(config, depth := config.typical_depth(), lengths) / depth
            except Exception:  # a family may rely on its depth
                block = cost_at(config, config.n_layer, lengths) / config.n_layer
            return Activations(Cost(*block.clip(min=0).round()), Cost(8 * config.dim, 0))

        # What a block saves grows in proportion to its widths, and its work with their square. So it is narrowed.
        factor = math.gcd(config.dim, config.hidden_dim, config.n_kv_head) if config.dim > WIDE else 1
        narrow = replace(config, **{name: getattr(config, name) // factor for name in WIDTHS})
        try:
            depth = 1
            shallow, deeper = factor * cost_at(narrow, 1), factor * cost_at(narrow, 2)
        except Exception:  # an edit may rely on the sizes
            depth = config.n_layer
            shallow, deeper = cost_at(config, depth), cost_at(config, depth + 1)
    block = deeper - shallow
    outside = shallow - depth * block
    return Activations(Cost(*block.clip(min=0).round()), Cost(*outside.clip(min=0).round()))


def _few_blocks(plan: Plan, config: Any, depth: int, world: World) -> Any:
    """A model of `depth` blocks. Its weights stay uninitialised, since their values do not change what is saved."""
    changes: dict[str, Any] = {"n_layer": depth, "vocab_size": 8}
    if config.n_experts:
        changes["n_experts"] = config.experts_per_token
    if config.has_encoder:
        changes["n_decoder_layer"] = depth
    model = stand_in.blank(replace(config, **changes))
    if plan.cfg.lora_rank:
        from common.lora import lora

        with suppress(UserError):  # these blocks may lack a layer that the settings name
            lora.attach(model, plan.cfg, "", lora.frozen_dtype(plan.base, world.dtype), tokens=[])
    for module in model.modules():
        if isinstance(module, nn.Embedding):  # so that the first block has a gradient to pass on, as later ones do
            module.requires_grad_(True)
    for parameter in model.parameters():
        half = parameter.ndim == 2 and world.dtype != torch.float32  # this spares autocast its copies
        dtype = world.dtype if half else parameter.dtype
        parameter.data = torch.empty(parameter.shape, device=world.device, dtype=dtype)
    return model.to(world.device)


def _cost(model: Any, lengths: Sequence[int], layout: str, world: World) -> np.ndarray:
    """The linear and the quadratic term of a sequence's saved bytes. The constant one is the weights."""
    saved = [_saved_bytes(model, length, layout, world) for length in lengths]
    square, linear, _ = np.polyfit(lengths, saved, deg=2)
    if model.config.has_encoder:  # each of the two sequences also has a source, which makes four
        return np.array([linear / 4, square / 8])
    return np.array([linear / 2, square / 2])


def _saved_bytes(model: Any, length: int, layout: str, world: World) -> int:
    positions = torch.arange(length, device=world.device).repeat(2).view(1 if layout == "packed" else 2, -1)
    inputs = torch.zeros_like(positions)
    options: dict[str, Any] = {"sources": inputs} if model.config.has_encoder else {}
    if layout != "windows":
        options["packing"] = Packing(positions, inputs[0], [(length, 0)] * 2 if layout == "packed" else None)
    saved: list[Tensor] = []  # held, so that no address is used twice
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)), world.autocast():
        model(inputs, **options)
    storages = [tensor.untyped_storage() for tensor in saved]
    saved.clear()  # the hook and the graph hold each other
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
