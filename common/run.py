"""A training run's bookkeeping: it counts steps, logs, saves, resumes and stops. It never computes a loss."""

import copy
import gc
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from common import checkpoint, cli, console, devices, files, hf, kept, metrics, outcome, parallel
from common.batching import stable_hash
from common.build import Plan
from common.checkpoint import Learner
from common.console import SharedError, UserError, counted, notice, say
from common.files import Json
from common.optim import Optimizer, describe_groups
from common.outcome import badness
from common.parallel import World
from common.run_folder import RunFolder
from common.settings import RunSettings
from common.stored import is_adapter

MAX_BAD_STEPS = 5  # steps in a row without a finite loss or gradient, after which a run stops
_MAX_UNREAD_STEPS = 100  # steps whose metrics may stay on the device before they are read
IN_ROLLOUTS = "while sampling rollouts"  # a note on an error
S = TypeVar("S", bound=RunSettings)


class _TooLarge(Exception):
    """The device ran out of memory. The argument holds the settings with which the run can go on."""


def launch(main: Callable[[S, World], None], settings: type[S]) -> None:
    """Run a training script."""
    cli.launch(lambda cfg: start(main, cfg), settings)


def start(main: Callable[[S, World], None], cfg: S) -> None:
    """Join the other processes and call `main`. If memory runs out, call it again with half the micro-batch."""
    with parallel.start(cfg, cfg) as world:
        while True:
            try:
                return main(cfg, world)
            except _TooLarge as error:
                (smaller,) = error.args
            gc.collect()  # only here, outside `except`, has the traceback let go of the failed pass's tensors
            flags = " and ".join(f"{name}={value}" for name, value in smaller.items())
            notice(f"{world.device} ran out of memory, so the run goes on with {flags}")
            cfg = cfg.updated(**smaller, overwrite=False, given=cfg.given | smaller.keys())


class Run:
    """`with Run(...) as run: for step in run.steps(): ...`. Every process makes the same calls.

    Until `steps` begins, the model is as it was built, even in a run that resumes.
    """

    def __init__(
        self,
        stage: str,
        plan: Plan,
        model: Any,
        optimizer: Optimizer,
        scaler: torch.amp.GradScaler,
        critic: Learner | None = None,
    ) -> None:
        self.stage, self.plan, self.cfg, self.world, self.data = stage, plan, plan.cfg, plan.world, plan.data
        self.model, self.optimizer, self.scaler, self.critic = model, optimizer, scaler, critic
        self._learners = {"": Learner(model, optimizer)} | ({"critic-": critic} if critic else {})
        self.folder = RunFolder(self.cfg.out_dir, self.cfg.final_folder)
        self.step, self.tokens, self.seconds = 0, 0, 0.0
        self._taken = self._examples = 0  # examples so far, with and without those of the step under way
        self.total_steps = plan.total_steps
        self._sums: dict[str, list[Tensor]] = {}
        self._figures: Json = {}
        self._unread: list[tuple[int, dict[str, list[Tensor]], Json]] = []  # (step, sums, metrics)
        self._saving: Future | None = None
        self._new_tokens = self._bad_steps = self._signal = self._saved_step = 0
        self._saved_seconds = 0.0
        self._warm: tuple[int, float] | None = None  # the step and the clock from which the pace is taken
        self._parent = os.getppid()
        self._kept: dict[str, Any] = {}
        self._in_step = False
        self._validations = outcome.Validations()
        self._validates = bool(len(self.data.val))

    def __enter__(self) -> "Run":
        self._check_patience()
        with ExitStack() as stack:
            opened = self._open_folder(stack) if self.world.is_main else None
            self._resume, self.finished, self._best = self.world.broadcast(opened)
            self._cleanup = stack.pop_all()
        if not self.finished:
            say(describe_groups(self.optimizer, self.model))
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: Any) -> None:
        with self._cleanup:
            self._await_save()
            if self._in_step and not error:  # the script has left the loop with `break`
                self.total_steps = self.step
                self._save_within_step()
                self._finish()
            if isinstance(error, SharedError) and self.step:
                self._save_within_step()
                notice(f"the run is saved at step {self._saved_step}, and the same command goes on from there")
            if error and devices.out_of_memory(error) and (smaller := self._smaller(error)):
                # If a weight has moved in this step already, the run goes back to its last checkpoint instead.
                if self._in_step and not any(name.endswith("grad_norm") for name in self._figures):
                    self._save_within_step()
                raise _TooLarge(smaller) from None
            if isinstance(error, UserError) and self.world.is_main:
                console.log.write(f"error: {error}")

    def _check_patience(self) -> None:
        patience, every = self.cfg.patience, self.cfg.eval_every
        if patience and not self._validates:
            raise UserError("patience needs validation data: raise val_fraction, or give val_data")
        if patience and (not every or 0 < self.total_steps <= every * (patience + 1)):
            self.cfg.pass_over(["patience"], f"with eval_every={every} this run validates too rarely")

    def _heed_patience(self) -> None:
        count = self._validations.since_best
        if count >= (self.cfg.patience or math.inf) and self.step < self.total_steps:
            self.total_steps = self.step
            say(f"stopping early: {count} validations in a row brought no new best")

    def _save_within_step(self) -> None:
        if "grad_norm" in self._figures:  # the weights have moved, so the step counts
            self._end_step()
        else:
            self.step -= 1
        if self.step > self._saved_step:
            self._save()

    def _smaller(self, error: BaseException) -> dict[str, int]:
        """Several processes cannot go on after an error, since the others wait inside a collective call."""
        if self.world.size > 1 or self.world.sharding:
            return {}
        cfg, rows = self.cfg, self.cfg.batch_size * (self.plan.group_size or 1)
        sizes = {"micro_batch_size": (min(rows, cfg.micro_batch_size or rows), 1)}
        if self.plan.packs:
            sizes = {"micro_batch_tokens": (min(rows * self.data.longest, cfg.micro_batch_tokens), 16)}
        if IN_ROLLOUTS in getattr(error, "__notes__", ()):
            sizes = {"rollout_batch_size": (min(rows, cfg.rollout_batch_size), self.plan.group_size)}
        return {name: max(least, size // 2) for name, (size, least) in sizes.items() if size > least}

    def _open_folder(self, stack: ExitStack) -> tuple[Path | None, bool, tuple]:
        if self.cfg.tensorboard:
            console.library("tensorboard", "tensorboard", "tensorboard=True")
        vision_tower = self.plan.config.vision_tower if len(getattr(self.model, "features", ())) else None
        resume, finished = stack.enter_context(self.folder.open(self.stage, self.plan, vision_tower))
        return resume, finished, badness(self.folder.best_score())

    def _on_signal(self, number: int, frame: object) -> None:
        if not self._signal and self.world.is_main:
            with suppress(OSError):  # Ctrl-C also ends the reader of a pipe
                os.write(2, b"\nstopping: the step ends first, and the run is saved\n")  # `print` is not re-entrant
        self._signal = number

    def take(self, count: int) -> range:
        """The places of the next `count` examples in the endless row of epochs. No place is ever taken twice."""
        self._taken += count
        return range(self._taken - count, self._taken)

    def add(self, tokens: int = 0, **figures: Tensor) -> None:
        """Count a micro-batch's tokens, and log metrics that add up as gradients do."""
        self._new_tokens += tokens
        for name, value in figures.items():
            # The copy is done when the gradient's norm is, so reading it never waits for the optimizer.
            self._sums.setdefault(name, []).append(value.detach().to("cpu", non_blocking=value.is_cuda))

    def keep(self, **things: Any) -> None:
        """Save these in checkpoints, and restore them when the steps begin. Each is a dict or has a `state_dict()`."""
        if self._in_step:
            raise UserError("run.keep must come before the loop over run.steps(), which restores what it keeps")
        kept.check(things)
        self._kept |= things

    def record(self, **figures: float) -> None:
        """Log metrics of the whole step, which are the same in every process."""
        for name, value in figures.items():
            has_failed = name.endswith("grad_norm") and not math.isfinite(self._figures.get(name, 0))
            if not has_failed:  # of a step's several updates, a later one must not hide one that was skipped
                self._figures[name] = value

    def baseline(self, validate: Callable[[], dict[str, float]]) -> None:
        """Say where a model that was trained before stands on the validation data."""
        if self.cfg.init_from and not self._resume and not self.finished and (figures := validate()):
            say("before training: " + "  ".join(f"{name} {value:.4f}" for name, value in figures.items()))
            self._validations.add(0, figures)

    def _seed_dropout(self) -> None:
        # torch.manual_seed also serves every kind of GPU, which takes 2% of a small model's step on a CPU.
        set_seed = torch.default_generator.manual_seed if self.world.device.type == "cpu" else torch.manual_seed
        set_seed(stable_hash(self.cfg.seed, self.step, self.world.rank))

    def due(self, every: int) -> bool:
        return self.step == self.total_steps or (every > 0 and self.step % every == 0)

    def steps(self) -> Iterator[int]:
        """The steps that remain. After each it logs and saves as due; after the last it writes the model."""
        if self.finished:
            return
        saved = [self.model, self.optimizer, *(self.critic or ()), self.scaler, *self._kept.values()]
        variables = dict(sys._getframe(1).f_locals)
        self._begin()
        stamps = kept.stamps(variables)
        phases = None
        if self.cfg.compile == "auto" and self.world.compiles("auto"):
            from common.compiling import Phases

            phases = Phases(self.plan.phase_ends, self.world.device, self._cleanup)
        with console.progress("training", self.total_steps, initial=self.step, unit="step") as bar:
            while self.step < self.total_steps:
                self.step += 1
                self._seed_dropout()
                if phases and phases.compiles_now(self.step, self.total_steps, self.seconds):
                    self._warm = None
                self._in_step = True
                yield self.step
                self._in_step = False
                if variables:  # only now has a dict that started empty been filled
                    kept.warn_of_others(variables, saved, stamps)
                    variables = {}
                self._end_step()
                if self.cfg.max_minutes and self.step < self.total_steps:
                    if self._warm or self.seconds > 60 * self.cfg.max_minutes:
                        bar.total = self.total_steps = self.step + max(1, self._steps_left())
                    self._warm = self._warm or (self.step, self.seconds)
                bar.update()
        self._finish()

    def _finish(self) -> None:
        merges = bool(self.cfg.merge) or not self.model.adapter
        with self._new_model(self.folder.final, merges) as draft:
            if self.critic and merges:
                self.critic.model.save(draft and draft / "critic", self.plan.saved_dtype)
        if merges and self.world.broadcast(is_adapter(self.folder.best)):
            self._merge_best()
        if self.world.is_main:
            self.folder.mark_finished()
            self._say_outcome()

    def _say_outcome(self) -> None:
        best = self.folder.best_score()
        say(f"finished {counted(self.step, 'step')} in {self.seconds:.1f} s: {self.folder.final}")
        model = self.folder.best if badness(best) < badness(self._validations.last) else self.folder.final
        can_compare = bool(self.cfg.init_from) and self._validates
        lines = self._validations.summary(self.folder.best, best)
        configs = self.cfg.config_files if getattr(self.cfg, "tools", None) else []
        say("\n".join(lines + outcome.next_commands(model, self.plan.chats, can_compare, configs)))

    @contextmanager
    def _new_model(self, folder: Path, whole: bool) -> Iterator[Path | None]:
        self._await_save()
        with self._on_main(self.folder.new_model(folder, whole)) as draft:
            if whole:
                hf.save(draft, self.model, self.data.tokenizer, self.plan.saved_dtype)
            else:
                hf.save_adapter(draft, self.model, self.data.tokenizer)
            yield draft

    def _merge_best(self) -> None:
        """While a LoRA run goes on, its best model is only an adapter."""
        last = {weight: weight.detach().clone() for weight in self.model.parameters() if weight.requires_grad}
        self.model.adapter.load(self.folder.best)
        hf.load_projector(self.model, self.folder.best)
        score = files.read_json(self.folder.best / "score.json")
        self.world.barrier()
        self._write_best(score, whole=True)
        for weight, values in last.items():
            weight.detach().copy_(values)

    def _begin(self) -> None:
        ended = False
        if self._resume:
            state = checkpoint.load(self._resume, self._learners, self._kept)
            self.step, self.tokens, self.seconds = state["step"], state["tokens"], state["seconds"]
            self._saved_step, self._saved_seconds = self.step, self.seconds
            self._taken = self._examples = state.get("examples", self.step * self.cfg.batch_size)
            vars(self.model.config).update(state.get("config", {}))
            is_branch = self._resume != self.folder.checkpoint(self.step)  # a new run, which may compute otherwise
            hf.check_code(self.model, self._resume, self.cfg.allow_changed_code or is_branch)
            ended = state["ended_minutes"] == self.cfg.max_minutes
            self._validations = outcome.Validations(**state.get("validations", {}))
            if state["scaler"]:
                self.scaler.load_state_dict(state["scaler"])
            say(f"resuming from {self._resume}")
        if self.cfg.max_minutes:
            self.total_steps = self.step + (0 if ended else self._steps_left())
        self._heed_patience()
        if "TORCHELASTIC_RUN_ID" in os.environ and self.plan.checkpoint_bytes > 5e9:
            advice = "Give it --shutdown-timeout=1800 or, under PyTorch 2.11, signal a training process instead"
            notice(f"saving a model this large takes longer than torchrun waits after a signal. {advice}")
        if self.world.is_main:
            self.folder.rewind(self.step)
            with self.folder.new_tensorboard_log():
                self._metrics = metrics.Metrics(self.folder.metrics, self.cfg.tensorboard, self.step + 1)
            self._cleanup.callback(self._metrics.close)
        hangups = [signal.SIGHUP] if os.name != "nt" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
        for number in (signal.SIGINT, signal.SIGTERM, *hangups):  # under nohup, a closed terminal stops nothing
            self._cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))
        self._started, self._logged = time.perf_counter() - self.seconds, (self.tokens, self.seconds)

    def _steps_left(self) -> int:
        """Under max_minutes, the length follows from the pace. A first step, or one that compiles, does not count."""
        left = 60 * (self.cfg.max_minutes or 0) - self.seconds
        most = (self.cfg.max_steps or 10**9) - self.step  # config/auto.py may set both limits
        if left <= 0:
            return 0
        if not self.step:  # there is no pace yet
            return min(most, 10**6)
        step, seconds = self._warm or (0, 0.0)  # a resumed run starts from its old pace
        return min(most, math.ceil(left * (self.step - step) / (self.seconds - seconds)))

    def _end_step(self) -> None:
        # A process that outlives a killed torchrun stops too, or it would hold the folder unseen.
        orphaned = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != self._parent
        stop = bool(self._signal) or orphaned
        clock = time.perf_counter() - self._started if self.world.is_main else 0.0
        stopping, self.seconds, tokens = self.world.sum([stop, clock, self._new_tokens])
        self.tokens += int(tokens)
        self._examples = self._taken
        overdue = 0 < 60 * self.cfg.save_minutes <= self.seconds - self._saved_seconds
        wanted = stopping or overdue or self.due(self.cfg.save_every) or self.step in self.cfg.keep_steps
        can_wait = isinstance(self._figures.get("grad_norm"), Tensor) and len(self._unread) < _MAX_UNREAD_STEPS
        is_needed = wanted or self.cfg.report or self._is_logged(self._figures)
        self._unread.append((self.step, self._sums, self._figures))
        self._sums, self._figures, self._new_tokens = {}, {}, 0
        if self._saving and self._saving.done():
            self._await_save()
        if can_wait and not is_needed:  # reading a metric would make the host wait for the device
            return

        *earlier, row = [self._read(*step) for step in self._unread]
        self._unread = []
        for one in earlier:
            self._check_finite(one)
        if self.world.is_main:
            self._log(row | {"tokens": self.tokens, "seconds": self.seconds})
        self._check_finite(row)
        if badness(row) < self._best:
            scores = {name: value for name, value in row.items() if name.startswith("val_")}
            self._write_best({"step": self.step} | scores, whole=not self.model.adapter)
            self._best = badness(row)
        self._validations.add(self.step, row)
        self._heed_patience()
        # While steps fail, the weights are suspect, and must not push out the last good checkpoint.
        if self.step == self.total_steps or (wanted and not self._bad_steps):
            goes_on = self.step < self.total_steps and not stopping
            self._save(in_background=goes_on and self.world.device.type != "cpu")  # on a CPU no core is spare
        if stopping and self.step < self.total_steps:
            self._await_save()
            notice(f"stopped after step {self.step}. The same command goes on from step {self._saved_step}")
            raise SystemExit(128 + (self._signal or signal.SIGTERM))

    def _read(self, step: int, sums: dict[str, list[Tensor]], figures: Json) -> dict[str, float]:
        """A step's metrics as numbers. Reading the gradient's norm first waits for the copies of the sums too."""
        figures = {name: value.item() if isinstance(value, Tensor) else value for name, value in figures.items()}
        means = self.world.sum([sum(map(float, values)) / self.world.size for values in sums.values()])
        row = {"step": step, **dict(zip(sums, means, strict=True)), **figures}
        if row.get("aux_loss") == 0 and not self.model.config.n_experts:  # a dense model has none to log
            del row["aux_loss"]
        return row

    def _is_logged(self, row: Json) -> bool:
        return self.due(self.cfg.log_every) or any(name.startswith("val_") for name in row)

    def _log(self, row: dict[str, float]) -> None:
        if self._is_logged(row):
            speed = (self.tokens - self._logged[0]) / (self.seconds - self._logged[1])
            self._logged = (self.tokens, self.seconds)
            peak = self.cfg.peak_tflops or devices.peak_tflops(self.world.device)
            if peak and self.plan.flops_per_token:  # the fraction of the GPUs' half-precision peak
                row = row | {"mfu": self.plan.flops_per_token * speed / (1e12 * peak * self.world.size)}
            self._metrics.write(row | {"tokens_per_second": speed})
        if self.cfg.report:
            epochs = self.cfg.batch_size / len(self.data)
            course = {"total_steps": self.total_steps, "epoch": self._examples / len(self.data)}
            asked = self.cfg.epochs if self.total_steps > self.cfg.min_steps else None
            self.cfg.report(row | course | {"total_epochs": asked or self.total_steps * epochs})

    def _check_finite(self, row: dict[str, float]) -> None:
        step, loss = row["step"], sum(row.get(name, 0) for name in ("loss", "sampled_loss", "value_loss"))
        norm = math.hypot(row["grad_norm"], row.get("critic_grad_norm", 0))
        # Under fp16 an overflow is normal, as long as the scale can still fall.
        if math.isfinite(loss) and (math.isfinite(norm) or (self.scaler.is_enabled() and self.scaler.get_scale() >= 1)):
            self._bad_steps = 0
        else:
            self._bad_steps += 1
            notice(f"warning: step {step} is skipped: loss {loss:.4g}, gradient norm {norm:.4g}")
        limit = 2 if step == self.total_steps else MAX_BAD_STEPS  # at the end, no later step can clear the doubt
        if self._bad_steps >= limit or not math.isfinite(row.get("val_loss", 0)):
            kept = f"{self.folder.checkpoint(self._saved_step)} is intact" if self._saved_step else "nothing is saved"
            raise UserError(f"the loss or gradient is no longer finite at step {step}, and {kept}. Lower lr")

    def _on_main(self, writing: AbstractContextManager[Path]) -> AbstractContextManager[Path | None]:
        """The main process writes. The others get None, and only help to gather the tensors."""
        return writing if self.world.is_main else nullcontext()

    def _write_best(self, score: Json, whole: bool) -> None:
        with self._new_model(self.folder.best, whole) as draft:
            if draft:
                files.write_json(draft / "score.json", score)
        self.world.barrier()

    def _save(self, in_background: bool = False) -> None:
        """Write a checkpoint. The tensors are written at once; checksums, syncing and pruning may run in a thread."""
        self._await_save()
        state: Json = {"step": self.step, "tokens": self.tokens, "seconds": self.seconds}
        state["examples"] = self._examples
        if not self.model.config.is_foreign:  # what the loop changed, which only model.py would honour
            now, planned = vars(self.model.config), vars(self.plan.config)
            state["config"] = {name: now[name] for name in now if now[name] != planned.get(name)}
        state["scaler"] = self.scaler.state_dict()
        state["ended_minutes"] = self.cfg.max_minutes if self.step == self.total_steps else 0
        state["run"] = self.folder.record
        state["validations"] = asdict(self._validations)
        with ExitStack() as stack:
            writing = self.folder.new_checkpoint(self.step, self.cfg.keep_last)
            draft = stack.enter_context(self._on_main(writing))
            state = checkpoint.write(draft, self._learners, self.data.tokenizer, state, self._kept)
            if draft and in_background:
                self._saving = ThreadPoolExecutor(1).submit(_seal, draft, copy.deepcopy(state), stack.pop_all())
            elif draft:
                checkpoint.seal(draft, state)
        self.world.barrier()
        self._saved_step, self._saved_seconds = self.step, self.seconds

    def _await_save(self) -> None:
        """Only one thread at a time changes the run folder. If the save has failed, this raises its error."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()


def _seal(draft: Path, state: Json, moving_in: ExitStack) -> None:
    with moving_in:
        checkpoint.seal(draft, state)
