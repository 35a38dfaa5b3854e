"""What pretraining and SFT can add to plain cross-entropy: a teacher, and extra weight on chosen tokens."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import build, hf
from common.batching import Batch
from common.console import UserError
from common.parallel import evaluating
from common.plan import Plan
from common.settings import ObjectiveSettings
from common.tokenizer import Tokenizer
from model import Measure, nll


def soft_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Hinton et al. 2015: T^2 * KL(softmax(teacher / T) || softmax(student / T)), for each row of logits."""
    wanted, log_student = (teacher / temperature).softmax(dim=-1), (student / temperature).log_softmax(dim=-1)
    return temperature**2 * F.kl_div(log_student, wanted, reduction="none").sum(dim=-1)


def find_teacher(name: str, plan: Plan, tokenizer: Tokenizer) -> hf.Stored:
    """Find the teacher and add it to the plan, which counts its memory and runs the model check on it."""
    stored = hf.find(name, download=not plan.cfg.dry_run)
    if stored.tokenizer.fingerprint != tokenizer.fingerprint:
        raise UserError(f"the teacher's vocabulary, {stored.tokenizer}, is not the student's, {tokenizer}")
    plan.add_frozen_model(stored.config)
    return stored


class Objective:
    def __init__(self, cfg: ObjectiveSettings, plan: Plan, tokenizer: Tokenizer) -> None:
        self.cfg, self.world, self.tokenizer, self.vocab_size = cfg, plan.world, tokenizer, plan.config.vocab_size
        self.weights = torch.ones(self.vocab_size)
        for token, weight in cfg.token_weights.items():
            ids = [tokenizer.special[token]] if token in tokenizer.special else tokenizer.encode(token)
            if len(ids) != 1:
                raise UserError(f"token_weights: {token!r} is {len(ids)} tokens of {tokenizer}, not one")
            self.weights[ids[0]] = weight
        self.stored = find_teacher(cfg.teacher, plan, tokenizer) if isinstance(cfg.teacher, str) else None
        if cfg.teacher:
            plan.extra_token_bytes += 8 * self.vocab_size

    def weigh(self, batches: list[Batch]) -> list[Batch]:
        """The batches with `token_weights` applied, so that the loss is sum(w * nll) / sum(w)."""
        if not self.cfg.token_weights:
            return batches
        self.weights = self.world.to_device(self.weights)
        weights = [batch.weights * self.weights[batch.targets.clamp(min=0)] for batch in batches]
        totals = torch.stack([w.sum() for w in weights]).tolist()  # one wait for the device, not one for each batch
        return [b._replace(weights=w, weight=total) for b, w, total in zip(batches, weights, totals, strict=True)]

    def measure(self, batch: Batch) -> Measure:
        """Each token's loss: (1 - kd_coef) * cross-entropy + kd_coef * soft loss."""
        if not self.cfg.teacher:
            return nll
        size, coef = self.tokenizer.size, self.cfg.kd_coef  # models may pad one vocabulary differently
        teacher = self._teacher_logits(batch).flatten(0, 1)[:, :size]

        def distilled(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
            soft = soft_loss(logits[:, :size], teacher[places].float(), self.cfg.kd_temperature)
            return (1 - coef) * nll(logits, targets, places) + coef * soft

        return distilled

    @cached_property
    def _teacher(self) -> Any:
        with torch.random.fork_rng(devices=[]):  # it is loaded in whichever step comes first
            return build.frozen_model(self.stored, self.world) if self.stored else self.cfg.teacher

    def _teacher_logits(self, batch: Batch) -> Tensor:
        if self.stored:
            with evaluating(self._teacher):
                return self._teacher(batch.inputs, batch.targets, batch.packing, measure=lambda x, *_: x)[0]
        with torch.no_grad():
            logits = self._teacher(batch.inputs)
        shape = list(getattr(logits, "shape", []))
        if shape[:-1] != list(batch.inputs.shape) or shape[-1] not in (self.tokenizer.size, self.vocab_size):
            wanted = [*batch.inputs.shape, self.vocab_size]
            raise UserError(f"teacher returned logits of shape {shape}, but the student's vocabulary needs {wanted}")
        return self.world.to_device(logits)
