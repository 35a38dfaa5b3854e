"""A training run's bookkeeping: it counts steps, logs, saves, resumes and stops. It never computes a loss."""

import math
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

from common import checkpoint, console, files, hf, metrics
from common.batching import stable_hash
from common.console import UserError, notice, say
from common.optim import Optimizer, OptimizerSettings
from common.parallel import DeviceSettings, World
from common.run_folder import OVERWRITE, RunFolder
from common.sampling import SamplingSettings
from common.schedule import ScheduleSettings
from common.tokenizer import Tokenizer
from model import Transformer

MAX_BAD_STEPS = 5  # steps in a row without a finite loss or gradient, after which a run stops


@dataclass(kw_only=True)
class RunSettings(SamplingSettings, DeviceSettings, ScheduleSettings, OptimizerSettings):
    out_dir: str = "out/run"  # the run folder; the same command continues what it holds
    overwrite: bool = False  # discard the run in out_dir and start afresh
    init_from: str | None = None  # start from this model folder or hub id, with its architecture and tokenizer
    seed: int = 0  # of the initial weights, the data order and dropout
    batch_size: int = 32  # examples in one optimizer step, over all processes
    micro_batch_size: int | None = None  # examples that a process computes at once; None: its whole share
    compile: bool | Literal["auto"] = "auto"  # use torch.compile; auto: on a CUDA GPU, where it works
    activation_checkpointing: bool = False  # recompute each block in the backward pass: less memory, a third slower
    log_every: int = 10  # steps between lines of metrics; 0: only the last step
    eval_every: int = 250  # steps between validations and samples; 0: only the last step
    save_every: int = 250  # steps between checkpoints; 0: only the last step
    keep_last: int = 2  # checkpoints to keep; 0: all
    tensorboard: bool = False  # also log to out_dir/tensorboard
    sample_prompts: list[str] = field(default_factory=list)  # completed at every validation

    LIMITS: ClassVar[dict] = {"batch_size": (1, math.inf), "micro_batch_size": (1, math.inf), "seed": (0, 2**63 - 1)}


# What may differ when a run continues. The data is compared by content, not by name.
FREE = {
    *("device", "dtype", "threads", "compile", "micro_batch_size", "cache_dir", "out_dir", "overwrite"),
    *("activation_checkpointing", "packing", "micro_batch_tokens", "preview"),
    *("log_every", "eval_every", "save_every", "keep_last", "tensorboard", "sample_prompts"),
    *SamplingSettings().values(),
    *("max_steps", "epochs", "max_minutes", "data", "val_data", "tokenizer"),
}


class Data(Protocol):
    name: str
    fingerprint: str
    tokenizer: Tokenizer

    def __len__(self) -> int: ...


class Run:
    """`with Run(...) as run: for step in run.steps(): ...`. Every process makes the same calls."""

    def __init__(
        self,
        stage: str,
        cfg: RunSettings,
        world: World,
        data: Data,
        model: Transformer,
        optimizer: Optimizer,
        scaler: torch.amp.GradScaler,
    ) -> None:
        self.stage, self.cfg, self.world, self.data = stage, cfg, world, data
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        self.folder = RunFolder(cfg.out_dir)
        self.step, self.tokens, self.seconds = 0, 0, 0.0
        self.total_steps = cfg.max_steps or math.ceil((cfg.epochs or 0) * len(data) / cfg.batch_size)
        self.finished = False
        self._sums: dict[str, Any] = {}
        self._figures: dict[str, float] = {}
        self._new_tokens = self._bad_steps = self._signal = self._saved_step = 0
        self._best = math.inf
        self._parent = os.getppid()

    def _summarize(self) -> None:
        cfg, config, parameters = self.cfg, self.model.config, list(self.model.parameters())
        total, trained = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
        shape = f"{config.n_layer} layers of width {config.dim}, context {config.seq_len:,}"
        shape += f", {config.experts_per_token} of {config.n_experts} experts" * bool(config.n_experts)
        length = f"{cfg.max_minutes:g} minutes" if cfg.max_minutes else f"{self.total_steps:,} steps"
        say(f"tokenizer: {self.data.tokenizer}")
        say(f"model:     {total:,} parameters{f' ({trained:,} trained)' * (trained < total)}, {shape}")
        say(f"device:    {self.world}")
        rate = f"{cfg.optimizer} at {self.optimizer.peak_lr:.3g}"
        say(f"training:  {length}, batch {cfg.batch_size}, {rate}, {cfg.schedule} schedule")

    def __enter__(self) -> "Run":
        self._summarize()
        with ExitStack() as stack:
            resume, self.finished = self.world.broadcast(self._open_folder(stack) if self.world.is_main else None)
            if resume:
                state = checkpoint.load(resume, self.model, self.optimizer)
                self.step, self.tokens, self.seconds = state["step"], state["tokens"], state["seconds"]
                self._saved_step = self.step
                if state["scaler"]:
                    self.scaler.load_state_dict(state["scaler"])
                say(f"resuming from {resume}")
            if self.world.is_main and not self.finished:
                self.folder.rewind(self.step)
                self._metrics = metrics.Metrics(self.folder.metrics, self.cfg.tensorboard, self.step + 1)
                stack.callback(self._metrics.close)
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: Any) -> None:
        with self._cleanup:
            if isinstance(error, Exception):
                text = f"{error}\n" if isinstance(error, UserError) else "".join(traceback.format_exception(error))
                with (self.folder.path / "log.txt").open("a", encoding="utf-8") as log:
                    log.write(f"error in rank {self.world.rank}: {text}")

    def _open_folder(self, stack: ExitStack) -> tuple[Any, bool]:
        cfg = self.cfg
        if cfg.tensorboard:
            metrics.check_tensorboard()
        stack.enter_context(self.folder.claim())
        meta = {
            "stage": self.stage,
            "settings": {name: value for name, value in cfg.values().items() if not callable(value)},
            "length": [cfg.max_minutes, "minutes"] if cfg.max_minutes else [self.total_steps, "steps"],
            "data_name": self.data.name,
            "data_fingerprint": self.data.fingerprint,
        }
        resume, finished = self.folder.open(meta, FREE, cfg.overwrite)
        if finished:
            say(f"{self.folder.path} is finished. A greater length extends it; {OVERWRITE}")
            return None, True
        console.log.attach(self.folder.path / "log.txt")
        stack.callback(console.log.attach, None)
        self.folder.keep_source(cfg.config_files)
        if (self.folder.best / "score.json").exists():  # it may be later than the checkpoint
            self._best = files.read_json(self.folder.best / "score.json")["val_loss"]
        return resume, False

    def _on_signal(self, number: int, frame: object) -> None:
        self._signal = number

    def add(self, **figures: Tensor) -> None:
        """Figures that, like gradients, are summed over micro-batches and averaged over processes."""
        for name, value in figures.items():
            self._sums[name] = self._sums.get(name, 0) + value.detach()

    def count(self, tokens: int) -> None:
        self._new_tokens += tokens

    def record(self, **figures: float) -> None:
        """Figures of the whole step, which are the same in every process."""
        self._figures |= figures

    def baseline(self, validate: Callable[[], dict[str, float]]) -> None:
        """Say where a model that was trained before stands on the validation data."""
        if self.cfg.init_from and self.step == 0 and not self.finished and (figures := validate()):
            say("before training: " + "  ".join(f"{name} {value:.4f}" for name, value in figures.items()))

    def due(self, every: int) -> bool:
        return self.step == self.total_steps or (every > 0 and self.step % every == 0)

    def steps(self) -> Iterator[int]:
        """The steps that remain. After each it logs and saves as due; after the last it writes the model."""
        if self.finished:
            return
        self._started = time.perf_counter() - self.seconds
        self._logged = (self.tokens, self.seconds)
        self._estimate_length()
        with console.progress("training", self.total_steps, initial=self.step, unit="step") as bar:
            while self.step < self.total_steps:
                self.step += 1
                torch.manual_seed(stable_hash(self.cfg.seed, self.step, self.world.rank))  # for dropout
                yield self.step
                self._end_step()
                self._estimate_length()
                bar.total = self.total_steps
                bar.update()
        if self.world.is_main:
            with files.new_files(self.folder.path, "config.json", replaces=self.folder.model_files()) as draft:
                hf.save(draft, self.model, self.data.tokenizer)
            self.folder.mark_finished()
        say(f"finished {self.step:,} steps in {self.seconds:.1f} s: {self.folder.path}")

    def _estimate_length(self) -> None:
        """Under max_minutes, the length in steps follows from the pace so far."""
        if self.cfg.max_minutes and (self.step == 0 or self.step != self.total_steps):
            left = 60 * self.cfg.max_minutes - self.seconds
            steps_left = int(left * self.step / self.seconds) if self.step else 10**6
            over = left <= 0 and self.step == self._saved_step and self.total_steps == 0  # resumed at its end
            self.total_steps = self.step + (0 if over else max(1, steps_left))

    def _end_step(self) -> None:
        # A process that outlives a killed torchrun stops too, or it would hold the folder unseen.
        orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent
        stop = self._signal or orphaned * signal.SIGTERM
        clock = time.perf_counter() - self._started if self.world.is_main else 0.0
        sums = [float(value) / self.world.size for value in self._sums.values()]
        stopping, self.seconds, tokens, *sums = self.world.sum([stop, clock, self._new_tokens, *sums])
        self.tokens += int(tokens)
        row = {"step": self.step, **dict(zip(self._sums, sums, strict=True)), **self._figures}
        self._sums, self._figures, self._new_tokens = {}, {}, 0

        if self.due(self.cfg.log_every) or "val_loss" in row:
            self._log(row)
        self._check_finite(row)
        if self.world.is_main and row.get("val_loss", math.inf) < self._best:
            with files.new_folder(self.folder.best) as draft:
                hf.save(draft, self.model, self.data.tokenizer)
                files.write_json(draft / "score.json", {"step": self.step, "val_loss": row["val_loss"]})
            self._best = row["val_loss"]
        # While steps fail, the weights are suspect, and must not push out the last good checkpoint.
        if self.step == self.total_steps or ((stopping or self.due(self.cfg.save_every)) and not self._bad_steps):
            self._save()
        if stopping and self.step < self.total_steps:
            notice(f"stopped after step {self.step}. The same command goes on from step {self._saved_step}")
            raise SystemExit(128 + (self._signal or signal.SIGTERM))

    def _log(self, row: dict[str, float]) -> None:
        speed = (self.tokens - self._logged[0]) / (self.seconds - self._logged[1])
        self._logged = (self.tokens, self.seconds)
        if self.world.is_main:
            self._metrics.write(row | {"tokens": self.tokens, "seconds": self.seconds, "tokens_per_second": speed})

    def _check_finite(self, row: dict[str, float]) -> None:
        normal_overflow = self.scaler.is_enabled() and self.scaler.get_scale() >= 1
        if math.isfinite(row["loss"]) and (math.isfinite(row["grad_norm"]) or normal_overflow):
            self._bad_steps = 0
        else:
            self._bad_steps += 1
            notice(
                f"warning: step {self.step} is skipped: loss {row['loss']:.4g}, gradient norm {row['grad_norm']:.4g}"
            )
        if self._bad_steps >= MAX_BAD_STEPS or not math.isfinite(row.get("val_loss", 0)):
            kept = f"{self.folder.checkpoint(self._saved_step)} is intact" if self._saved_step else "nothing is saved"
            raise UserError(f"the loss or gradient is no longer finite at step {self.step}, and {kept}. Lower lr")

    def _save(self) -> None:
        if self.world.is_main:
            files.sync(self.folder.metrics)
            state = {"step": self.step, "tokens": self.tokens, "seconds": self.seconds}
            state["scaler"] = self.scaler.state_dict()  # type: ignore[assignment]
            checkpoint.save(self.folder.checkpoint(self.step), self.model, self.data.tokenizer, self.optimizer, state)
            for step in self.folder.checkpoint_steps()[: -self.cfg.keep_last]:
                files.remove(self.folder.checkpoint(step))
        self.world.barrier()
        self._saved_step = self.step
