"""What a token costs in memory: the bytes that the model saves for its backward pass, counted on a few tokens.

Unlike a formula, a count stays right for each device's kernels and for any edit to the model.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from common import devices, hf, kernels, shortcuts
from common.chat.packing import pack
from common.console import UserError
from common.lora import lora
from common.parallel import World
from common.settings import LoraSettings
from model import ModelConfig
from model_hf import HFConfig
from model_t5 import T5, T5Config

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


def count(
    config: ModelConfig, cfg: LoraSettings, world: World, base_dtype: torch.dtype, layout: str, names: Collection[str]
) -> Activations:
    """A token's cost with the kernels in `names`, in batches whose `layout` is "windows", "padded" or "packed"."""
    target = world.device
    if devices.is_absent(target):  # the CPU stands in, with kernels that save what that device's do
        world = World(torch.device("cpu"), world.dtype)
        names = set(names) - {shortcuts.VARLEN}
        if target.type == "cuda":
            names = {*names, shortcuts.NORM}

    if isinstance(config, HFConfig):
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            return _count_foreign(config, cfg, world, base_dtype, layout, names, target)

    # What a block saves grows in proportion to its widths, and its work with their square. So a wide one is narrowed.
    factor = math.gcd(config.dim, config.hidden_dim, config.n_kv_head) if config.dim > WIDE else 1
    narrow = replace(config, **{name: getattr(config, name) // factor for name in WIDTHS})

    def cost_at(config: ModelConfig, depth: int) -> np.ndarray:
        model = _few_blocks(config, depth, cfg, world, base_dtype)
        kernels.install(model, names, target)
        linear, square = _growth_with_length(model, LENGTHS, layout, world, target)
        if isinstance(model, T5):  # each of the two sequences also has a source, which makes four
            return np.array([linear / 4, square / 8])
        return np.array([linear / 2, square / 2])

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        try:
            depth = 1
            shallow, deeper = factor * cost_at(narrow, 1), factor * cost_at(narrow, 2)
        except Exception:  # an edit may rely on the sizes
            depth = config.n_layer
            shallow, deeper = cost_at(config, depth), cost_at(config, depth + 1)
    block = deeper - shallow
    outside = shallow - depth * block
    return Activations(Cost(*block.clip(min=0).round()), Cost(*outside.clip(min=0).round()))


def _count_foreign(
    config: HFConfig,
    cfg: LoraSettings,
    world: World,
    base_dtype: torch.dtype,
    layout: str,
    names: Collection[str],
    target: torch.device,
) -> Activations:
    """For a `transformers` model: the mean cost over one block of each kind, at the real widths.

    The lengths are multiples of 64 where the context allows, since recurrent layers work in chunks of 64 tokens.
    """
    lengths = [max(1, min(64, config.seq_len // 3)) * multiple for multiple in (1, 2, 3)]

    def cost_at(depth: int) -> np.ndarray:
        model = _few_blocks(config, depth, cfg, world, base_dtype)
        kernels.install(model, names, target)
        linear, square = _growth_with_length(model, lengths, layout, world, target)
        return np.array([linear, square]).clip(min=0) / 2 / depth

    try:
        block = cost_at(config.typical_depth())
    except Exception:  # a family may rely on its depth
        block = cost_at(config.n_layer)
    return Activations(Cost(*block.round()), Cost(8 * config.dim, 0))


def _few_blocks(config: ModelConfig, depth: int, cfg: LoraSettings, world: World, base_dtype: torch.dtype) -> Any:
    """A model of `depth` blocks. Its weights stay uninitialised, since their values do not change what is saved."""
    changes: dict[str, Any] = {"n_layer": depth, "vocab_size": 8}
    if config.n_experts:
        changes["n_experts"] = config.experts_per_token
    if isinstance(config, T5Config):
        changes["n_decoder_layer"] = depth
    model = hf.blank(replace(config, **changes))
    if cfg.lora_rank:
        with suppress(UserError):  # these blocks may lack a layer that the settings name
            lora.attach(model, cfg, "", base_dtype, tokens=[])
    for module in model.modules():
        if isinstance(module, nn.Embedding):  # so that the first block has a gradient to pass on, as later ones do
            module.requires_grad_(True)
    for parameter in model.parameters():
        half = parameter.ndim == 2 and world.dtype != torch.float32  # this spares autocast its copies
        dtype = world.dtype if half else parameter.dtype
        parameter.data = torch.empty(parameter.shape, device=world.device, dtype=dtype)
    return model.to(world.device)


def _growth_with_length(
    model: Any, lengths: Sequence[int], layout: str, world: World, target: torch.device
) -> tuple[float, float]:
    """The linear and the quadratic term of the saved bytes. The constant term is the weights, and is left out."""
    with sdpa_kernel(SDPBackend.MATH) if target.type == "mps" else nullcontext():  # MPS has no fused backward
        saved = [_saved_bytes(model, length, layout, world) for length in lengths]
    square, linear, _ = np.polyfit(lengths, saved, deg=2)
    return linear, square


def _saved_bytes(model: Any, length: int, layout: str, world: World) -> int:
    row = (np.zeros(length + 1), np.ones(length + 1))
    batch = pack([row, row], world, end_to_end=layout == "packed")
    options = {"sources": batch.inputs} if isinstance(model, T5) else {}
    if layout != "windows":
        options["packing"] = batch.packing
    saved: list[Tensor] = []  # held, so that no address is used twice
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)), world.autocast():
        model(batch.inputs, **options)
    storages = [tensor.untyped_storage() for tensor in saved]
    saved.clear()  # the hook and the graph hold each other
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
