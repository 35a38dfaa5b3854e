"""What training adds to plain cross-entropy, and how a model's predictions of a text are scored."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import model as model_file
from common.batching import Batch, stable_hash
from common.console import UserError
from common.parallel import World, evaluating
from common.settings import ObjectiveSettings
from common.tokenizer import Tokenizer
from model import IGNORE, Measure

_RANDOM_FRACTION = 0.06  # of the vocabulary, which a sampled softmax draws beside the step's own targets
_MAX_RANDOM = 256  # tokens. More cost time and gain nothing
_MULTIPLE = 64  # of its number of candidates, so that matmuls meet few shapes
AuxLosses = Tensor | dict[str, Tensor]  # the balance loss alone, or losses by name. Each is a sum over the targets


def by_name(aux_losses: AuxLosses) -> dict[str, Tensor]:
    return aux_losses if isinstance(aux_losses, dict) else {"aux_loss": aux_losses}


def add_up(aux_losses: AuxLosses, scale: float, aux_loss_coef: float) -> tuple[Tensor | float, dict[str, Tensor]]:
    """The sum to add to the main loss, and each loss by name for the log. Only `aux_loss` has a coefficient."""
    scaled = {name: loss.sum() * scale for name, loss in by_name(aux_losses).items()}
    if "loss" in scaled:
        raise UserError("the model returns a further loss named 'loss', which is the main one's name. Rename it")
    total = sum(aux_loss_coef * loss if name == "aux_loss" else loss for name, loss in scaled.items())
    return total, scaled


class SampledSoftmax:
    """A cheaper loss, whose softmax runs over a part of the vocabulary (Bengio and Senécal 2008).

    The candidates are the targets of the step's batches in all processes, and a random part of all tokens. Each one's
    logit is lowered by the log of its chance to be a candidate, so that the model still learns the whole distribution.
    """

    def __init__(self, batches: list[Batch], unigram: Tensor, seed: object, world: World) -> None:
        targets = np.concatenate(world.gather([batch.target_ids for batch in batches]))
        random = np.random.RandomState(stable_hash(seed) % 2**32)
        ranks = random.random_sample(len(unigram))
        ranks[targets] = 0
        fraction = min(_RANDOM_FRACTION, _MAX_RANDOM / len(unigram))
        count = _MULTIPLE * math.ceil(np.count_nonzero(ranks < fraction) / _MULTIPLE)
        # The fraction that is drawn, after rounding up.
        drawn = np.partition(ranks, count - 1)[count - 1] if count < len(ranks) else 1.0
        candidates = torch.from_numpy(np.flatnonzero(ranks <= drawn))  # (C)
        chances = 1 - (1 - drawn) * (1 - unigram[candidates]) ** len(targets)
        columns = torch.full((len(unigram),), -1)  # (V): each candidate's place among them. The loss refuses -1
        columns[candidates] = torch.arange(len(candidates))
        self.candidates, self.columns, self.offsets = map(world.to_device, (candidates, columns, -chances.log()))
        if "torch._dynamo" in sys.modules:  # their number varies, and must not make the compiler start again
            for varying in (self.candidates, self.offsets):
                torch._dynamo.maybe_mark_dynamic(varying, 0)

    def __call__(self, logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
        """From the candidates' logits (N, C)."""
        columns = self.columns[targets.clamp(min=0)].where(targets != IGNORE, IGNORE)
        return model_file.nll(logits + self.offsets, columns, places)


def soft_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Hinton et al. 2015: T^2 * KL(softmax(teacher / T) || softmax(student / T)), for each row of logits."""
    wanted, log_student = (teacher / temperature).softmax(dim=-1), (student / temperature).log_softmax(dim=-1)
    return temperature**2 * F.kl_div(log_student, wanted, reduction="none").sum(dim=-1)


def distillation(teacher: Any, batch: Batch, cfg: ObjectiveSettings, size: int) -> Measure:
    """Each token's loss: (1 - kd_coef) * cross-entropy + kd_coef * soft loss, over the tokenizer's `size` tokens."""
    if callable(cfg.teacher):
        with torch.no_grad():
            logits = teacher(batch.inputs)
        shape = list(getattr(logits, "shape", []))
        if shape[:-1] != list(batch.inputs.shape) or not size <= shape[-1] < size + 512:  # models pad their vocabulary
            wanted = [*batch.inputs.shape, size]
            raise UserError(f"teacher returned logits of shape {shape}, but the student's vocabulary needs {wanted}")
    else:
        with evaluating(teacher):
            logits, _ = teacher(batch.inputs, batch.targets, batch.packing, measure=lambda logits, *_: logits)
    wanted_logits = batch.to_device(logits).flatten(0, 1)[:, :size]

    def distilled(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
        soft = soft_loss(logits[:, :size], wanted_logits[places].float(), cfg.kd_temperature)
        return (1 - cfg.kd_coef) * model_file.nll(logits, targets, places) + cfg.kd_coef * soft

    return distilled


def token_weights(cfg: ObjectiveSettings, tokenizer: Tokenizer) -> Tensor | None:
    """Each token's weight in the loss (V), if any is set."""
    weights = torch.ones(tokenizer.size)
    for token, weight in cfg.token_weights.items():
        ids = [tokenizer.special[token]] if token in tokenizer.special else tokenizer.encode(token)
        if len(ids) != 1:
            raise UserError(f"token_weights: {token!r} is {len(ids)} tokens of {tokenizer}, not one")
        weights[ids[0]] = weight
    return weights if cfg.token_weights else None


def weigh(batches: list[Batch], token_weights: Tensor | None) -> list[Batch]:
    """The batches with these weights applied, so that the loss is sum(w * nll) / sum(w)."""
    if token_weights is None:
        return batches
    table = batches[0].to_device(token_weights)
    weights = [batch.weights * table[batch.targets.clamp(min=0)] for batch in batches]
    totals = torch.stack([w.sum() for w in weights]).tolist()  # one wait for the device, not one for each batch
    return [b._replace(weights=w, weight=total) for b, w, total in zip(batches, weights, totals, strict=True)]


def score(model: nn.Module, batches: Iterable[Batch], tokenizer: Tokenizer, world: World) -> dict[str, float]:
    """The loss in nats per token, and bits per byte, which compares models across tokenizers.

    Control tokens stand for no text, so bits per byte leaves them out. Every process must call this.
    """
    token_bytes = torch.from_numpy(tokenizer.token_bytes).to(world.device)
    totals = torch.zeros(4, dtype=torch.float64)
    with evaluating(model), world.autocast():
        for batch in batches:
            nll, _ = model(batch.inputs, batch.targets, batch.packing)  # (B, T)
            real = batch.targets != IGNORE
            sizes = token_bytes[batch.targets.clamp(min=0)] * real
            totals += torch.stack([nll.sum(), real.sum(), (nll * (sizes > 0)).sum(), sizes.sum()]).cpu()
    nats, tokens, text_nats, size = world.sum(totals.tolist())
    if tokenizer.kind == "none":  # bare ids have no bytes
        return {"loss": nats / tokens, "tokens": int(tokens)}
    bpb = text_nats / math.log(2) / max(1, size)
    return {"loss": nats / tokens, "bpb": bpb, "tokens": int(tokens), "bytes": int(size)}
