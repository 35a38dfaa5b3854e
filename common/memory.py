"""The memory that a run will take on each device, before any of it is allocated."""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from common import build, devices, hf, stand_in
from common.console import UserError
from common.model_check import CHUNKED_LOSS, PACKING
from common.optim import make_optimizer
from common.parallel import World
from model import CHUNK_LOGITS, KEPT_LOGITS, MATMUL_CONTEXT, Packing

GB = 1e9
NF4_BYTES = 0.5 + 1 / 64 + 4 / 64 / 256  # for each weight, with a scale for every 64, and one for every 256 of those
STATE_BYTES = {"adamw": 8, "muon": 4, "lion": 4, "adafactor": 0}  # of optimizer state for each weight
RUNTIME = {"cpu": 0.45 * GB, "mps": 0.5 * GB, "cuda": 1.0 * GB}  # Python, PyTorch, and the driver's context
HEAP_SLACK = 1.6  # on activations, measured: on a CPU, `tune_cpu` trades a fragmented heap for speed
USABLE = 0.8  # of the memory, for a micro-batch that is chosen here: the rest covers error and fragmentation
ENOUGH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}  # a larger micro-batch is no faster


class Memory(NamedTuple):
    device: float
    host: float  # of each process, beside its device's


class Footprint:
    def __init__(self, plan: build.Plan) -> None:
        self.plan, self.cfg, self.world, self.config = plan, plan.cfg, plan.world, plan.config
        cfg = plan.cfg
        with torch.device("meta"):
            self.model = build.blank(plan)
            others = [plan.teacher.config] if plan.teacher else []
            others += [plan.base.config] if plan.has_reference and not cfg.lora_rank else []  # or else it is the base
            frozen = sum(weight.numel() for config in others for weight in stand_in.blank(config).parameters())
        self.optimizer = make_optimizer(self.model, cfg, fine_tuning=bool(plan.base))
        packed = sum(layer.weight.numel() for layer in hf.in_4_bits(self.model).values())  # bytes of two weights
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters()) + packed
        self.weight_bytes = sum(one.nbytes for one in self.model.parameters()) + int((2 * NF4_BYTES - 1) * packed)
        self.trained = self.state_bytes = 0
        for group in self.optimizer.param_groups:
            count = sum(parameter.numel() for parameter in group["params"])
            momentum = 4 if group["rule"] == "adafactor" and group["betas"][0] > 0 else 0
            self.trained += count
            self.state_bytes += count * (STATE_BYTES.get(group["rule"], 8) + momentum)
        self.other_models_bytes = self.world.dtype.itemsize * frozen
        if plan.has_critic:  # a second model of the same size, which trains too
            self.other_models_bytes += self.weight_bytes + self.state_bytes

        width = self.world.dtype.itemsize
        self._blocks = [sum(weight.numel() for weight in block.parameters()) for block in self.model.blocks()]
        # Autocast keeps a copy of each weight. One in less than the matmuls' precision is widened for each matmul.
        in_float32 = sum(weight.numel() for weight in self.model.parameters() if weight.dtype == torch.float32)
        layers = (layer for layer in self.model.modules() if hasattr(layer, "quant_state"))
        narrow = [layer.in_features * layer.out_features for layer in layers if layer.weight.dtype.itemsize < width]
        self._cast_bytes = (0 if width == 4 else width * in_float32) + width * max(narrow, default=0)
        self.longest, self.copies = plan.data.longest, plan.group_size or 1
        # The total memory counts, not the free, so that a plan repeats. All processes must cut a step alike.
        own = GB * cfg.device_memory if cfg.device_memory else devices.total_memory(self.world.device)
        self.available = min(self.world.gather([own]))
        self.chunks_logits = True
        self._counted: list[Activations] = []  # copies share it

    def variant(self, **changes: Any) -> "Footprint":
        """The footprint of the same run with other settings, worked out without the other processes."""
        cfg = self.cfg.updated(**changes)
        if changes.keys() & {"lora_rank", "quantize", "optimizer"}:
            other = Footprint(replace(self.plan, cfg=cfg, world=replace(self.world, control=None)))
        else:
            other = copy.copy(self)
        other.cfg, other.available = cfg, self.available
        other.longest, other.copies = changes.get("seq_len", self.longest), changes.get("group_size", self.copies)
        return other

    def peak(self) -> Memory:
        """The most memory that the run takes, with the settings as they stand."""
        device, host = self.memory(self.micro_batch_tokens())
        if self.plan.group_size:
            device = max(device, self.rollout_memory(self.rollout_rows()))
        return Memory(device, host)

    def memory(self, tokens: int) -> Memory:
        """Peak bytes of each process in training, for a micro-batch of this many tokens."""
        cfg, config, size, width = self.cfg, self.config, self.world.size, self.world.dtype.itemsize
        kept: float = self.weight_bytes + 4 * self.trained + self.state_bytes
        learning = self.trained / self.parameters
        if cfg.zero_stage == 0:  # autocast keeps a copy of what it casts; a gradient is made before it is added
            working: float = self._cast_bytes
            if not cfg.lora_rank:
                head = config.vocab_size * config.dim
                gradients = 2 if config.tie_embeddings else 1
                working += 4 * head * learning * gradients
            if size > 1:  # DDP holds its buckets twice while it regroups them
                working += 4 * self.trained
        else:
            # A group is gathered into a buffer and copied out of it. Its gradient goes the other way, in fp32.
            block, outer = max(self._blocks), self.parameters - sum(self._blocks)
            in_flight = 2 * block * width + max(block, outer) * (width + 2 * 4 * learning)
            gathered = outer + block if cfg.zero_stage == 3 else self.parameters
            working = gathered * width + in_flight
            if cfg.zero_stage == 1:  # gradients are not sharded
                working += 4 * self.trained * (1 - 1 / size)
            kept /= size
        kept += self.other_models_bytes / (size if cfg.zero_stage else 1)
        device = RUNTIME[self.world.device.type] + working
        if tokens:
            keeps_heap = self.world.device.type == "cpu" and not (cfg.zero_stage or cfg.quantize)
            slack = HEAP_SLACK if keeps_heap else 1
            saved, in_block = self._activation_bytes(tokens)
            # The logits are gone when the backward pass reaches the blocks, each of which then needs room to work.
            device += slack * saved + max(self._logit_bytes(tokens), slack * in_block)
        host = 0.0 if self.world.device.type == "cpu" else 2 * GB
        if not cfg.zero_stage:
            moved = self._offloaded_bytes(tokens)
            return Memory(device + kept - moved, host + moved)
        if cfg.offload and self.world.device.type == "cuda":
            kept += 0.5 * 8 * self.parameters / size  # pinned weights and gradients are rounded up to powers of two
        return Memory(device, host + kept) if cfg.offload else Memory(device + kept, host)

    def _offloaded_bytes(self, tokens: int) -> int:
        if not (self.cfg.offload and self.plan.can_offload):
            return 0
        from common.lora import offload

        inputs = tokens * (self.config.n_layer - 1) * 4 * self.config.dim if self.cfg.activation_checkpointing else 0
        return inputs + sum(table.weight.nbytes for table in offload.tables(self.model).values())

    def _logit_bytes(self, tokens: int) -> float:
        """The loss keeps its logits in fp32, and its backward pass makes two more copies."""
        logits = tokens * self.config.vocab_size
        if not self.chunks_logits or CHUNKED_LOSS in self.world.switched_off:
            return 12 * logits
        eager = min(12 * logits, 4 * (KEPT_LOGITS + 2 * CHUNK_LOGITS))
        if self.world.compiles(self.cfg.compile):  # compiled, the logits are not cut into chunks
            return max(eager, 3 * self.world.dtype.itemsize * logits)
        return eager

    @property
    def _is_packed(self) -> bool:
        return self.plan.packs and self.cfg.packing and PACKING not in self.world.switched_off

    @property
    def _activations(self) -> "Activations":
        if not self._counted:
            layout = "windows"
            if self.plan.packs:  # compiled, a packed row attends through a mask, as padded ones do
                layout = "packed" if self._is_packed and not self.cfg.compile else "padded"
            own = count_activations(self.plan, layout)
            self._counted.append(max(self.world.gather([own])))  # devices may differ, and all must choose alike
        return self._counted[0]

    def _activation_bytes(self, tokens: int) -> tuple[float, float]:
        """What a micro-batch saves for the backward pass, and what differentiating one block adds to that."""
        config, packed, context = self.config, self._is_packed, self.longest
        needs_no_mask = (packed or not self.plan.packs) and not (config.has_encoder or config.is_foreign)
        if packed and (self.cfg.compile or (config.is_foreign and not self.model.uses_sdpa)):
            context = tokens
        elif self.world.device.type == "cpu" and needs_no_mask:
            context = min(context, MATMUL_CONTEXT)  # longer sequences keep no probabilities
        block, outside = self._activations
        # Gradients take about a third of what a block saves, and twice its probabilities. Packed sequences take turns.
        attending = min(tokens, context) if packed else tokens
        working = tokens * block.fixed / 3 + 2 * attending * block.per_key * context

        depth = max(self.config.n_layer, getattr(self.config, "n_decoder_layer", 0))
        teacher = 8 * config.vocab_size if getattr(self.cfg, "teacher", None) and not self.plan.group_size else 0
        saved = tokens * (outside.at(context) + teacher)
        if self.cfg.activation_checkpointing:  # only each block's input is saved, and the block is computed again
            return saved + tokens * depth * 4 * self.config.dim, working + tokens * block.at(context)
        return saved + tokens * depth * block.at(context), working

    def rollout_memory(self, rows: int) -> float:
        """Peak bytes on the device while this many completions are written at once. No gradient is held then."""
        cfg, config = self.cfg, self.config
        resident = self.memory(0).device
        if not cfg.zero_stage and self.world.size == 1:
            resident = RUNTIME[self.world.device.type] + self.weight_bytes + self.state_bytes + self.other_models_bytes
            resident += self._cast_bytes - self._offloaded_bytes(0)
        layer = 2 * config.n_kv_head * config.head_dim * self.world.dtype.itemsize
        cache = rows * self.longest * layer * (config.n_layer + 1)  # a layer is copied when rows leave the batch
        # Each prompt is read once, a block at a time, before its group fans out.
        prompt = max(1, self.longest - cfg.max_new_tokens)
        reading = math.ceil(rows / self.copies) * prompt * self._activations.block.at(prompt)
        sampling = 16 * rows * config.vocab_size
        return resident + max(cache / self.copies + reading, cache + sampling)

    def micro_batch_tokens(self) -> int:
        """The most that one micro-batch holds, with the settings as they stand."""
        cfg = self.cfg
        examples = math.ceil(self.copies * cfg.batch_size / self.world.size)
        rows = min(cfg.micro_batch_size or examples, examples)
        if not self.plan.packs:  # a step is cut into equal pieces
            pieces = math.ceil(examples / rows)
            return self.longest * math.ceil(examples / pieces)
        limit = cfg.micro_batch_tokens or math.inf
        return int(min(rows * self.longest, max(limit, self.longest)))

    def rollout_rows(self) -> int:
        """The most completions that are written at once, with the settings as they stand."""
        groups = min(self.cfg.rollout_batch_size // self.copies, math.ceil(self.cfg.batch_size / self.world.size))
        return self.copies * max(1, groups)

    def fitting_tokens(self) -> int:
        """The largest micro-batch worth having."""
        tokens = ENOUGH_TOKENS[self.world.device.type]
        if self.config.is_foreign:  # transformers makes a mask over the square of a packed row
            tokens = min(tokens, 8192)
        while tokens > self.longest and self.memory(tokens).device > USABLE * self.available:
            tokens = int(tokens * 0.9)
        return max(tokens, self.longest)

    def fitting_rollout_rows(self) -> int:
        rows = self.rollout_rows()
        while rows > self.copies and self.rollout_memory(rows) > USABLE * self.available:
            rows -= self.copies
        return rows


LENGTHS = (2, 4, 6)  # of the two sequences that are counted. Three lengths fix a quadratic
WIDTHS = ("dim", "hidden_dim", "n_head", "n_kv_head")
WIDE = 1024


# What a token costs is counted on a few tokens. Unlike a formula, that stays right for any kernel and any edit.


class Cost(NamedTuple):
    """Bytes for one token."""

    fixed: float
    per_key: float  # for each token of its sequence, where attention keeps its probabilities or a mask

    def at(self, context: float) -> float:
        return self.fixed + self.per_key * context


class Activations(NamedTuple):
    block: Cost  # one block; in a T5, one encoder block plus one decoder block
    outside: Cost  # everything outside the blocks, apart from the logits


def count_activations(plan: build.Plan, layout: str) -> Activations:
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


def _few_blocks(plan: build.Plan, config: Any, depth: int, world: World) -> Any:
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
        if isinstance(module, nn.RMSNorm) and plan.world.device.type == "cuda" and world is not plan.world:
            # CUDA's kernel is fused, and saves what a CPU's LayerNorm does.
            vars(module)["forward"] = lambda x: torch.layer_norm(x, x.shape[-1:])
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
