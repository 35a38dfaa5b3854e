"""What a run will take, before it starts: the start-up summary and --dry_run."""

import copy
import math
import re
from pathlib import Path
from typing import Any

import torch

from common import build, devices, files, fitting, model_check, sharding
from common.batching import Data
from common.chat.packing import PackSettings
from common.console import UserError, counted, say
from common.fast_loss import MAX_LOGITS  # noqa: F401
from common.memory import ENOUGH_TOKENS, GB, HEAP_SLACK, RUNTIME, STATE_BYTES, USABLE, Footprint, Memory  # noqa: F401
from common.optim import describe_groups
from common.parallel import World
from common.schedule import lr_factor, warmup_steps
from common.settings import RunSettings
from model import ModelConfig
from model_hf import HFConfig
from model_t5 import T5Config


class Plan(Footprint):
    def __init__(self, blueprint: build.Blueprint, cfg: RunSettings, world: World, data: Data) -> None:
        super().__init__(blueprint, cfg, world, data)
        self.total_steps = cfg.total_steps(len(data))
        # The total memory counts, not the free, so that a plan repeats. All processes must cut a step alike.
        own = GB * cfg.device_memory if cfg.device_memory else total_memory(world)
        self.available = min(world.gather([own]))

    def disk_bytes(self) -> int:
        """The most that the run folder holds: a new checkpoint or best model is whole before an old one goes."""
        cfg = self.cfg
        is_known = self.total_steps and not cfg.save_minutes
        saves = math.ceil(self.total_steps / (cfg.save_every or self.total_steps)) if is_known else math.inf
        checkpoints = min(saves, cfg.keep_last + 1 if cfg.keep_last else math.inf)
        count = len(cfg.keep_steps) + (2 if checkpoints == math.inf else int(checkpoints))
        return count * self.checkpoint_bytes + 2 * self.model_bytes

    def utilisation(self, tokens_per_second: float) -> dict[str, float]:
        """MFU: the fraction of the GPUs' half-precision peak that training a decoder's tokens takes."""
        peak = self.cfg.peak_tflops or devices.peak_tflops(self.world.device)
        if not peak or isinstance(self.config, T5Config | HFConfig):
            return {}
        flops = flops_per_token(self.config, self.data.mean_tokens, self.trained / self.parameters)
        return {"mfu": flops * tokens_per_second / (1e12 * peak * self.world.size)}

    def fit(self, copies: int = 1) -> dict[str, Any]:
        """Check the model, print the summary, and return the settings that this device calls for.

        These are the micro-batch size and, if memory is short, ways to save it. Examples are laid out `copies` times.
        """
        self.copies = copies
        if len(set(self.world.gather([self.data.fingerprint]))) > 1:
            raise UserError("the processes read different data. Give all the same files, or seed the data function")
        trial = copy.copy(self)
        trial.cfg = self.cfg.updated()
        if isinstance(trial.cfg, PackSettings) and (self.config.n_experts or self.cfg.compile):
            trial.cfg.derive(share_starts=False)  # both need each sequence whole
        trial._check_models()
        fitting.fit(trial)
        trial._describe()
        return {name: value for name, value in trial.cfg.values().items() if value is not getattr(self.cfg, name)}

    def settle(self, copies: int = 1) -> None:
        """`fit`, for scripts that expect their settings to change in place."""
        self.cfg.derive(**self.fit(copies))

    def _check_models(self) -> None:
        if devices.is_absent(self.world.device) or fitting.is_hopeless(self):
            return
        teachers = [one for one in self.frozen if not self._is_reference(one)]
        for one in (self.config, *teachers):
            model_check.check(one, self.world, self.layouts(), trains=one is self.config)

    def _describe(self) -> None:
        cfg, config = self.cfg, self.config
        tokens = self.micro_batch_tokens()
        trained = f" ({self.trained:,} trained)" if self.trained < self.parameters else ""
        shape = counted(len(sharding.blocks(self.model)), "layer")
        shape += f" of width {config.dim}, context {config.seq_len:,}"
        shape += f", {config.experts_per_token} of {config.n_experts} experts" if config.n_experts else ""
        shape += f", {config.spec.model_type} through transformers" if isinstance(config, HFConfig) else ""
        shape += ", base in 4 bits" if cfg.quantize else ""
        length = counted(cfg.max_minutes, "minute") if cfg.max_minutes else counted(self.total_steps, "step")
        if not cfg.max_minutes:
            length += f" ({self.total_steps * cfg.batch_size / len(self.data):,.1f} epochs)"
        rate = f"{cfg.schedule} schedule"
        say(f"tokenizer: {self.data.tokenizer}")
        say(f"model:     {self.parameters:,} parameters{trained}, {shape}")
        say(f"device:    {self.world}")
        unchecked = "; not checked, as the device is absent" if devices.is_absent(self.world.device) else ""
        say(f"kernels:   {model_check.summary(config, self.world, self.layouts(), trains=True)}{unchecked}")
        say(f"training:  {length}, batch {cfg.batch_size}, micro-batches of up to {tokens:,} tokens, {rate}")
        if cfg.dry_run:
            say(describe_groups(self.optimizer, self.model))  # a real run says this of the optimizer that it makes
            self._describe_course()
            say(f"disk:      {self.checkpoint_bytes / GB:.2f} GB a checkpoint, {self.disk_bytes() / GB:.2f} GB in all")
        device, host = (size / GB for size in self.peak())
        besides = f", and another {host:.2f} GB of RAM for each process" if round(host, 2) else ""
        say(f"memory:    {device:.2f} GB on each device{besides}")
        if cfg.dry_run and self.available == math.inf:
            say("           the device is absent, so give its GB as --device_memory to learn whether the run fits")
        elif cfg.dry_run and device <= self.available / GB:
            say(f"           that fits the device's {self.available / GB:.1f} GB")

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
            rows = [{"step": n, "tokens": n * per_step, "lr": rates[n]} for n in drawn]
            _write_rates(Path(cfg.rates_file).expanduser(), rows)


def _write_rates(path: Path, rows: list[dict]) -> None:
    """Only an empty file or earlier rates are replaced."""
    if path.is_symlink() or (path.exists() and not _holds_rates(path)):
        raise UserError(f"rates_file={path} exists, and is not a file of rates. Choose another name")
    files.write_rows(path, rows)


def _holds_rates(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return all(re.fullmatch(rb'{"step": \d+, "tokens": [\d.e+]+, "lr": [\d.e+-]+}\n', line) for line in file)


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
    if devices.is_absent(world.device):
        return math.inf
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    if world.device.type == "mps":  # the system keeps the rest of the RAM
        return torch.mps.recommended_max_memory()
    return devices.host_memory()
