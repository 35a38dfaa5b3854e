"""What a run will take, from shapes alone: the start-up summary, --dry_run, and the micro-batch that fits."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import torch

from common import build, devices, files, hf, sharding
from common.console import UserError, say
from common.optim import make_optimizer
from common.packing import PackSettings
from common.parallel import World
from common.run_settings import Data, RunSettings
from common.schedule import lr_factor, warmup_steps
from model import MAX_LOGITS, ModelConfig
from model_t5 import T5Config

GB = 1e9
STATE_BYTES = {"adamw": 8, "muon": 4, "lion": 4, "adafactor": 0}  # of optimizer state for each weight
RUNTIME = {"cpu": 0.45 * GB, "mps": 0.5 * GB, "cuda": 1.0 * GB}  # Python, PyTorch, and the driver's context
HEAP_SLACK = 1.6  # on activations, measured: an unsharded run on a CPU trades a fragmented heap for speed
USABLE = 0.8  # of the memory, for a micro-batch that is chosen here: the rest covers error and fragmentation
ENOUGH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}  # a larger micro-batch is no faster


class Memory(NamedTuple):
    device: float
    host: float  # of each process, beside its device's


class Plan:
    def __init__(self, blueprint: build.Blueprint, cfg: RunSettings, world: World, data: Data) -> None:
        self.cfg, self.world, self.data, self.config, self.base = cfg, world, data, blueprint.config, blueprint.base
        self.model = build.skeleton(blueprint, cfg, world)
        self.optimizer = make_optimizer(self.model, cfg, fine_tuning=bool(blueprint.base))
        self.total_steps = cfg.total_steps(len(data))
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self.weight_bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        self.trained = self.state_bytes = 0
        for group in self.optimizer.param_groups:
            count = sum(parameter.numel() for parameter in group["params"])
            momentum = 4 * (group["rule"] == "adafactor" and group["betas"][0] > 0)
            self.trained += count
            self.state_bytes += count * (STATE_BYTES.get(group["rule"], 8) + momentum)
        self.model_bytes = 4 * self.parameters
        self.checkpoint_bytes = self.model_bytes + self.state_bytes
        self.extra_bytes = self.extra_token_bytes = 0.0  # of a stage's other models: in all, and for each token

    def memory(self, tokens: int) -> Memory:
        """Peak bytes of each process, for a micro-batch of this many tokens."""
        cfg, config, size, width = self.cfg, self.config, self.world.size, self.world.dtype.itemsize
        kept: float = self.weight_bytes + 4 * self.trained + self.state_bytes
        blocks = [sum(parameter.numel() for parameter in one.parameters()) for one in sharding.blocks(self.model)]
        block, outer, head = max(blocks), self.parameters - sum(blocks), config.vocab_size * config.dim
        learning = self.trained / self.parameters
        if cfg.zero_stage == 0:  # autocast keeps a copy of what it casts; a gradient is made before it is added
            working = self.trained * width * (width < 4) + 4 * head * learning * (1 + config.tie_embeddings)
            working += 4 * self.trained * (size > 1)  # DDP holds its buckets twice while it regroups them
        else:
            # A group is gathered into a buffer and copied out of it. Its gradient goes the other way, in fp32.
            in_flight = 2 * block * width + max(block, outer) * (width + 2 * 4 * learning)
            gathered = outer + block if cfg.zero_stage == 3 else self.parameters
            working = gathered * width + in_flight + 4 * self.trained * (1 - 1 / size) * (cfg.zero_stage == 1)
            kept /= size
        kept += self.extra_bytes / (size if cfg.zero_stage else 1)
        copies = 3 * tokens * config.vocab_size  # of the logits; compiled, they are not cut into chunks
        logits = width * copies if self.world.compiles(cfg.compile) else 4 * min(copies, MAX_LOGITS)
        slack = HEAP_SLACK if self.world.device.type == "cpu" and not cfg.zero_stage else 1
        device = RUNTIME[self.world.device.type] + working + slack * tokens * self._token_bytes() + logits
        if isinstance(cfg, PackSettings) and (cfg.compile is True or not cfg.packing):  # these attend through a mask
            mask = tokens**2 if cfg.packing else tokens * self.data.longest
            device += mask * width * (2 if cfg.activation_checkpointing else config.n_layer)
        if cfg.offload and self.world.device.type == "cuda":
            kept += 0.5 * 8 * self.parameters / size  # pinned weights and gradients are rounded up to powers of two
        host = 0.0 if self.world.device.type == "cpu" else 2 * GB
        return Memory(device, host + kept) if cfg.offload else Memory(device + kept, host)

    def _token_bytes(self) -> float:
        """What the backward pass needs of one token."""
        config, width = self.config, self.world.dtype.itemsize
        queries, keys = config.n_head * config.head_dim, config.n_kv_head * config.head_dim
        normed = 2 * config.dim + (queries + keys) * config.qk_norm  # in fp32
        feed_forward = _experts(config) * (4 * config.hidden_dim + 2 * config.dim * bool(config.n_experts))
        layer = 4 * normed + width * (2 * config.dim + 2 * (queries + keys) + feed_forward)
        if self.world.device.type == "cpu" and self.world.dtype == torch.bfloat16:  # attention keeps its probabilities
            layer += width * config.n_head * min(self.data.longest, 512)
        if self.cfg.activation_checkpointing:
            return config.n_layer * 4 * config.dim + 2 * layer + self.extra_token_bytes
        return (config.n_layer + 1) * layer + self.extra_token_bytes

    def fitting_tokens(self) -> int:
        """The largest micro-batch worth having. It follows from the total memory, not the free, so it repeats."""
        tokens, available = ENOUGH_TOKENS[self.world.device.type], total_memory(self.world)
        while tokens > self.data.longest and self.memory(tokens).device > USABLE * available:
            tokens = int(tokens * 0.9)
        return min(self.world.gather([max(tokens, self.data.longest)]))  # all must cut a step alike

    def disk_bytes(self) -> int:
        """The most that the run folder holds: a new checkpoint or best model is whole before an old one goes."""
        cfg = self.cfg
        counted = self.total_steps and not cfg.save_minutes
        saves = math.ceil(self.total_steps / (cfg.save_every or self.total_steps)) if counted else math.inf
        checkpoints = min(saves, cfg.keep_last + 1 if cfg.keep_last else math.inf)
        return (2 if checkpoints == math.inf else int(checkpoints)) * self.checkpoint_bytes + 2 * self.model_bytes

    def utilisation(self, tokens_per_second: float) -> dict[str, float]:
        """MFU: the share of the GPUs' half-precision peak that training a decoder's tokens takes."""
        peak = self.cfg.peak_tflops or devices.peak_tflops(self.world.device)
        if not peak or isinstance(self.config, T5Config):
            return {}
        flops = flops_per_token(self.config, self.data.mean_tokens, self.trained / self.parameters)
        return {"mfu": flops * tokens_per_second / (1e12 * peak * self.world.size)}

    def add_frozen_model(self, config: ModelConfig) -> None:
        """Count a teacher or a reference model too."""
        with torch.device("meta"):
            self.extra_bytes += self.world.dtype.itemsize * sum(p.numel() for p in hf.blank(config).parameters())

    def add_critic(self) -> None:
        """Count a second model of the same size that trains too."""
        self.extra_bytes += self.weight_bytes + self.state_bytes
        self.checkpoint_bytes += 4 * self.trained + self.state_bytes
        self.model_bytes *= 2

    def settle(self, copies: int = 1) -> None:
        """Fill in the micro-batch that fits, and print the summary. Each example is laid out `copies` times."""
        cfg, config, limit = self.cfg, self.config, math.inf
        if len(set(self.world.gather([self.data.fingerprint]))) > 1:
            raise UserError("the processes read different data. Give all the same files, or seed the data function")
        if isinstance(cfg, PackSettings):
            cfg.share_starts &= not (config.n_experts or cfg.compile)  # both need each sequence whole
            limit = cfg.micro_batch_tokens = cfg.micro_batch_tokens or self.fitting_tokens()
        else:
            cfg.micro_batch_size = cfg.micro_batch_size or self.fitting_tokens() // self.data.longest
        rows = min(cfg.micro_batch_size or math.inf, math.ceil(copies * cfg.batch_size / self.world.size))
        tokens = int(min(rows * self.data.longest, max(limit, self.data.longest)))
        trained = f" ({self.trained:,} trained)" if self.trained < self.parameters else ""
        shape = f"{len(sharding.blocks(self.model))} layers of width {config.dim}, context {config.seq_len:,}"
        shape += f", {config.experts_per_token} of {config.n_experts} experts" if config.n_experts else ""
        length = f"{cfg.max_minutes:g} minutes" if cfg.max_minutes else f"{self.total_steps:,} steps"
        length += f" ({self.total_steps * cfg.batch_size / len(self.data):,.1f} epochs)" * (not cfg.max_minutes)
        rate = f"{cfg.optimizer} at {self.optimizer.peak_lr:.3g}, {cfg.schedule} schedule"
        say(f"tokenizer: {self.data.tokenizer}")
        say(f"model:     {self.parameters:,} parameters{trained}, {shape}")
        say(f"device:    {self.world}")
        say(f"training:  {length}, batch {cfg.batch_size}, micro-batches of up to {tokens:,} tokens, {rate}")
        if cfg.dry_run:
            self._describe_course()
            device, host = (size / GB for size in self.memory(tokens))
            same = "; on a CPU both are RAM" if self.world.device.type == "cpu" else ""
            say(f"disk:      {self.checkpoint_bytes / GB:.2f} GB a checkpoint, {self.disk_bytes() / GB:.2f} GB in all")
            say(f"memory:    {device:.2f} GB on each device, {host:.2f} GB on the host for each process{same}")

    def _describe_course(self) -> None:
        cfg, total = self.cfg, self.total_steps
        per_step = cfg.batch_size * self.data.mean_tokens
        if cfg.rates_file and not total:
            raise UserError("under max_minutes the schedule follows the pace. Give --max_steps to see its shape")
        if not total:
            say(f"tokens:    {per_step:,.0f} a step; the number of steps depends on the pace")
            return
        epochs = total * cfg.batch_size / len(self.data)
        say(f"tokens:    {per_step:,.0f} a step, {total * per_step:,.0f} in all, {epochs:.2f} epochs")
        marks = {1, max(1, warmup_steps(total, cfg)), *(math.ceil(total * quarter / 4) for quarter in (1, 2, 3, 4))}
        if cfg.schedule == "wsd":
            marks.add(max(1, total - int(cfg.decay_fraction * total)))
        drawn = sorted({*marks, *range(1, total + 1, max(1, total // 2000))})
        rates = {step: self.optimizer.peak_lr * lr_factor(step, total, cfg) for step in drawn}
        say("lr:        " + ", ".join(f"{rates[step]:.3g} at {step:,}" for step in sorted(marks)))
        if cfg.rates_file:
            files.write_rows(Path(cfg.rates_file), ({"step": n, "tokens": n * per_step, "lr": rates[n]} for n in drawn))


def _experts(config: ModelConfig) -> int:
    """The feed-forward layers that a token visits in a block."""
    return config.experts_per_token + config.n_shared_experts if config.n_experts else 1


def flops_per_token(config: ModelConfig, context: float, trained_share: float = 1.0) -> float:
    """Of the matmuls, forward and backward. As in PaLM and nanoGPT, attention counts in full, masked half included."""
    widths = 2 * (config.n_head + config.n_kv_head) * config.head_dim + 3 * _experts(config) * config.hidden_dim
    weights = config.dim * (config.n_layer * (widths + config.n_experts) + config.vocab_size)
    return (4 + 2 * trained_share) * weights + 12 * config.n_layer * config.n_head * config.head_dim * context


def total_memory(world: World) -> float:
    """Of one process's device. Unknown counts as unlimited."""
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory if torch.cuda.is_available() else math.inf
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
