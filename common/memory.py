"""The memory that a run will take on each device, before any of it is allocated."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from common import activations, build, hf, parts, sharding, shortcuts
from common.attention import MATMUL_CONTEXT
from common.batching import Data
from common.chat.packing import PackSettings
from common.experts import BLOCKS_PER_EXPERT
from common.fast_loss import MAX_LOGITS
from common.lora import lora, nf4, offload
from common.optim import make_optimizer
from common.parallel import World
from common.rl.rollouts import RolloutSettings
from common.settings import RunSettings
from model import ModelConfig
from model_hf import HFConfig
from model_t5 import T5Config

GB = 1e9
STATE_BYTES = {"adamw": 8, "muon": 4, "lion": 4, "adafactor": 0}  # of optimizer state for each weight
RUNTIME = {"cpu": 0.45 * GB, "mps": 0.5 * GB, "cuda": 1.0 * GB}  # Python, PyTorch, and the driver's context
HEAP_SLACK = 1.6  # on activations, measured: on a CPU, `tune_cpu` trades a fragmented heap for speed
USABLE = 0.8  # of the memory, for a micro-batch that is chosen here: the rest covers error and fragmentation
ENOUGH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}  # a larger micro-batch is no faster


class Memory(NamedTuple):
    device: float
    host: float  # of each process, beside its device's


class Footprint:
    def __init__(self, blueprint: build.Blueprint, cfg: RunSettings, world: World, data: Data) -> None:
        self.cfg, self.world, self.data, self.config, self.base = cfg, world, data, blueprint.config, blueprint.base
        self.model: Any = build.skeleton(blueprint, cfg, world)
        self.optimizer = make_optimizer(self.model, cfg, fine_tuning=bool(blueprint.base))
        packed = sum(layer.weight.numel() for layer in lora.quantized(self.model).values())  # bytes of two weights
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters()) + packed
        self.weight_bytes = sum(one.nbytes for one in self.model.parameters()) + int((2 * nf4.BYTES - 1) * packed)
        self.trained = self.state_bytes = 0
        for group in self.optimizer.param_groups:
            count = sum(parameter.numel() for parameter in group["params"])
            momentum = 4 if group["rule"] == "adafactor" and group["betas"][0] > 0 else 0
            self.trained += count
            self.state_bytes += count * (STATE_BYTES.get(group["rule"], 8) + momentum)
        self.saved_dtype = self.base.dtype if self.base and cfg.lora_rank and cfg.merge is True else torch.float32
        self.model_bytes = self.saved_dtype.itemsize * self.parameters
        self.checkpoint_bytes = (4 * self.trained if cfg.lora_rank else self.model_bytes) + self.state_bytes
        if cfg.lora_rank and not cfg.merge:
            self.model_bytes = 4 * self.trained
        self.extra_bytes = self.extra_token_bytes = 0.0  # of a stage's other models: in all, and for each token
        self.longest = data.longest
        self.available = math.inf  # bytes on the device
        self.copies = 1  # times that each example is laid out
        self._blueprint = blueprint
        self.frozen: list[ModelConfig] = []
        self._has_critic = False
        self._blocks = [sum(p.numel() for p in block.parameters()) for block in sharding.blocks(self.model)]
        self._float32_parameters = sum(p.numel() for p in self.model.parameters() if p.dtype == torch.float32)

    def variant(self, changes: dict[str, Any]) -> "Footprint":
        """The footprint of the same run with other settings, worked out without the other processes."""
        cfg = self.cfg.updated(**changes)
        other = Footprint(self._blueprint, cfg, replace(self.world, control=None), self.data)
        other.longest = changes.get("seq_len", self.longest)
        other.available, other.copies = self.available, changes.get("group_size", self.copies)
        other.extra_token_bytes = self.extra_token_bytes
        if "lora_rank" not in changes:  # nothing else changes what a block saves, and counting takes a moment
            other._activations = self._activations
        if self._has_critic:
            other.add_critic()
        for config in self.frozen:
            if not (cfg.lora_rank and self._is_reference(config)):  # under LoRA the base is the reference
                other.add_frozen_model(config)
        return other

    def _is_reference(self, config: ModelConfig) -> bool:
        return isinstance(self.cfg, RolloutSettings) and self.base is not None and config is self.base.config

    def peak(self) -> Memory:
        """The most memory that the run takes, with the settings as they stand."""
        device, host = self.memory(self.micro_batch_tokens())
        if isinstance(self.cfg, RolloutSettings):
            device = max(device, self.rollout_memory(self.rollout_rows()))
        return Memory(device, host)

    def memory(self, tokens: int) -> Memory:
        """Peak bytes of each process in training, for a micro-batch of this many tokens."""
        cfg, config, size, width = self.cfg, self.config, self.world.size, self.world.dtype.itemsize
        kept: float = self.weight_bytes + 4 * self.trained + self.state_bytes
        learning = self.trained / self.parameters
        if cfg.zero_stage == 0:  # autocast keeps a copy of what it casts; a gradient is made before it is added
            working: float = self._cast_bytes()
            if not cfg.lora_rank:
                head = config.vocab_size * config.dim
                gradients = 2 if config.tie_embeddings else 1
                working += 4 * head * learning * gradients
            if size > 1:  # DDP holds its buckets twice while it regroups them
                working += 4 * self.trained
            working += self._widened_bytes()
        else:
            # A group is gathered into a buffer and copied out of it. Its gradient goes the other way, in fp32.
            block, outer = max(self._blocks), self.parameters - sum(self._blocks)
            in_flight = 2 * block * width + max(block, outer) * (width + 2 * 4 * learning)
            gathered = outer + block if cfg.zero_stage == 3 else self.parameters
            working = gathered * width + in_flight
            if cfg.zero_stage == 1:  # gradients are not sharded
                working += 4 * self.trained * (1 - 1 / size)
            kept /= size
        kept += self.extra_bytes / (size if cfg.zero_stage else 1)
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

    def _widened_bytes(self) -> int:
        """A frozen weight in less than the matmuls' precision is copied into that precision for each matmul."""
        width = self.world.dtype.itemsize
        layers = (layer for layer in self.model.modules() if isinstance(layer, lora.Frozen))
        narrow = (layer for layer in layers if layer.weight.dtype.itemsize < width)
        return width * max((layer.in_features * layer.out_features for layer in narrow), default=0)

    def _offloaded_bytes(self, tokens: int) -> int:
        if not (self.cfg.offload and offload.is_possible(self.cfg, self.world)):
            return 0
        inputs = tokens * (self.config.n_layer - 1) * 4 * self.config.dim if self.cfg.activation_checkpointing else 0
        return inputs + sum(table.weight.nbytes for table in offload.tables(self.model).values())

    def _cast_bytes(self) -> int:
        """The bytes of autocast's copies of the weights."""
        width = self.world.dtype.itemsize
        return 0 if width == 4 else width * self._float32_parameters

    def _logit_bytes(self, tokens: int) -> float:
        logits = tokens * self.config.vocab_size
        if not shortcuts.is_on(shortcuts.CHUNKED_LOSS, self.world):
            return 12 * logits
        # A chunk in half precision is widened to fp32. A small one is not cut, and the loss may copy it twice.
        chunk_bytes = 4 if self.world.dtype == torch.float32 else 6
        eager = min(12 * logits, chunk_bytes * MAX_LOGITS)
        if self.world.compiles(self.cfg.compile):  # compiled, the logits are not cut into chunks
            return max(eager, 3 * self.world.dtype.itemsize * logits)
        return eager

    def layouts(self) -> list[str]:
        """The shortcuts in laying out a batch that this run has a use for."""
        cfg, wanted = self.cfg, []
        if isinstance(cfg, PackSettings):
            wanted.append(shortcuts.PADDED_ROWS)
        if isinstance(cfg, PackSettings) and cfg.packing:
            wanted.append(shortcuts.PACKING)
        if isinstance(cfg, PackSettings) and cfg.share_starts:
            wanted.append(shortcuts.SHARED_PREFIXES)
        if cfg.sample_prompts or isinstance(cfg, RolloutSettings) or isinstance(self.config, T5Config):
            wanted += [shortcuts.CACHE, shortcuts.PADDED_PROMPTS]
        if getattr(cfg, "sampled_softmax", 0):
            wanted.append(shortcuts.SAMPLED_HEAD)
        if self.config.n_experts and not isinstance(self.config, HFConfig):
            wanted.append(shortcuts.BATCHED_EXPERTS)
        return wanted

    @cached_property
    def _activations(self) -> activations.Activations:
        names = shortcuts.in_use(self.layouts(), self.world)
        layout = "windows"
        if isinstance(self.cfg, PackSettings):  # compiled, a packed row attends through a mask, as padded ones do
            layout = "packed" if shortcuts.PACKING in names and not self.cfg.compile else "padded"
        base_dtype = build.frozen_dtype(self.base, self.world) if self.base else torch.float32
        counted = set(names) - {shortcuts.BATCHED_EXPERTS}  # on a few tokens, their blocks would be mostly padding
        own = activations.count(self.config, self.cfg, self.world, base_dtype, layout, counted)
        if shortcuts.BATCHED_EXPERTS in names:
            with_padding = own.block.fixed * (1 + 1 / BLOCKS_PER_EXPERT)
            own = own._replace(block=own.block._replace(fixed=with_padding))
        return max(self.world.gather([own]))  # devices may differ, and all processes must choose alike

    def _activation_bytes(self, tokens: int) -> tuple[float, float]:
        """What a micro-batch saves for the backward pass, and what differentiating one block adds to that."""
        packed = shortcuts.PACKING in shortcuts.in_use(self.layouts(), self.world)
        context = self.longest
        if packed and (self.cfg.compile or (parts.is_foreign(self.model) and not self.model.uses_sdpa)):
            context = tokens
        elif self.world.device.type == "cpu" and self._needs_no_mask():
            context = min(context, MATMUL_CONTEXT)  # longer sequences keep no probabilities
        block, outside = self._activations
        # Gradients take about a third of what a block saves, and twice its probabilities. Packed sequences take turns.
        attending = min(tokens, context) if packed else tokens
        working = tokens * block.fixed / 3 + 2 * attending * block.per_key * context

        depth = max(self.config.n_layer, getattr(self.config, "n_decoder_layer", 0))
        saved = tokens * (outside.at(context) + self.extra_token_bytes)
        if self.cfg.activation_checkpointing:  # only each block's input is saved, and the block is computed again
            return saved + tokens * depth * 4 * self.config.dim, working + tokens * block.at(context)
        return saved + tokens * depth * block.at(context), working

    def _needs_no_mask(self) -> bool:
        names = shortcuts.in_use(self.layouts(), self.world)
        wanted = shortcuts.PACKING if isinstance(self.cfg, PackSettings) else shortcuts.FUSED_ATTENTION
        return wanted in names and not isinstance(self.config, T5Config | HFConfig)

    def rollout_memory(self, rows: int) -> float:
        """Peak bytes on the device while this many completions are written at once. No gradient is held then."""
        cfg, config = self.cfg, self.config
        resident = self.memory(0).device
        if not cfg.zero_stage and self.world.size == 1:
            resident = RUNTIME[self.world.device.type] + self.weight_bytes + self.state_bytes + self.extra_bytes
            resident += self._cast_bytes() + self._widened_bytes() - self._offloaded_bytes(0)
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
        if not isinstance(cfg, PackSettings):  # a step is cut into equal pieces
            pieces = math.ceil(examples / rows)
            return self.longest * math.ceil(examples / pieces)
        limit = cfg.micro_batch_tokens or math.inf
        return int(min(rows * self.longest, max(limit, self.longest)))

    def rollout_rows(self) -> int:
        """The most completions that are written at once, with the settings as they stand."""
        assert isinstance(self.cfg, RolloutSettings)
        groups = min(self.cfg.rollout_batch_size // self.copies, math.ceil(self.cfg.batch_size / self.world.size))
        return self.copies * max(1, groups)

    def fitting_tokens(self) -> int:
        """The largest micro-batch worth having."""
        tokens = ENOUGH_TOKENS[self.world.device.type]
        if isinstance(self.config, HFConfig):  # transformers makes a mask over the square of a packed row
            tokens = min(tokens, 8192)
        while tokens > self.longest and self.memory(tokens).device > USABLE * self.available:
            tokens = int(tokens * 0.9)
        return max(tokens, self.longest)

    def fitting_rollout_rows(self) -> int:
        rows = self.rollout_rows()
        while rows > self.copies and self.rollout_memory(rows) > USABLE * self.available:
            rows -= self.copies
        return rows

    def add_frozen_model(self, config: ModelConfig) -> None:
        """Count a teacher or a reference model too."""
        self.frozen.append(config)
        with torch.device("meta"):
            self.extra_bytes += self.world.dtype.itemsize * sum(p.numel() for p in hf.blank(config).parameters())

    def add_critic(self) -> None:
        """Count a second model of the same size that trains too."""
        self._has_critic = True
        self.extra_bytes += self.weight_bytes + self.state_bytes
        self.checkpoint_bytes += 4 * self.trained + self.state_bytes
        self.model_bytes *= 2
