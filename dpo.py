"""Direct preference optimization: make chosen replies likelier than rejected ones, relative to the starting model.

python dpo.py config/dpo.py
python dpo.py config/dpo.py --init_from=out/chat --data=pairs.json --out_dir=out/dpo
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import parallel, tensors
from common.batching import of_step
from common.build import Blueprint, build_model, find_base, settings_for_base
from common.chat import chat
from common.chat.dataset import Conversations, ConversationSettings, context_of
from common.chat.examples import Examples, Pairs
from common.chat.packing import measure_all
from common.chat.template import TemplateSettings
from common.chat.tuning import TuneSettings
from common.cli import launch
from common.console import UserError, progress, say
from common.losses import add_up
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.plan import Plan
from common.run import Run
from common.sampling import Samples
from common.schedule import lr_factor
from model import Transformer, nll


@dataclass(kw_only=True)
class Settings(TuneSettings, TemplateSettings, ConversationSettings):
    out_dir: str = "out/dpo"
    beta: float = 0.1  # strength of the KL penalty that keeps the model near the reference model
    loss_type: Literal["dpo", "ipo"] = "dpo"  # IPO aims at a fixed margin, and so overfits less
    label_smoothing: float = 0.0  # for the dpo loss: the fraction of pairs assumed to be labelled wrongly
    nll_coef: float = 0.0  # weight of the plain SFT loss on the chosen replies
    preview: int = 0  # print this many pairs, with the scored tokens in [[ ]], and exit

    MAIN: ClassVar = ["init_from", "data", "out_dir", "beta", "epochs", "batch_size"]
    MAIN += ["lr", "lora_rank", "quantize", "seq_len", "preview", "dry_run"]
    LR_SHARE: ClassVar[float] = 0.1
    LIMITS: ClassVar[dict] = {"beta": (1e-6, math.inf), "label_smoothing": (0, 0.5)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_smoothing and self.loss_type == "ipo":
            raise UserError("label_smoothing belongs to loss_type=dpo, not ipo")


def preference_loss(log_ratios: Tensor, lengths: Tensor, cfg: Settings) -> Tensor:
    """Each pair's loss, from log(policy / reference) of its chosen and its rejected reply, (P, 2).

    DPO (Rafailov et al. 2023):      -log sigmoid(beta * h), with h = chosen - rejected
    smoothed (Mitchell 2023):        -(1 - e) * log sigmoid(beta * h) - e * log sigmoid(-beta * h)
    IPO (Azar et al. 2023):          (h - 1 / (2 * beta))^2, with h from the means per token
    """
    chosen, rejected = (log_ratios / lengths if cfg.loss_type == "ipo" else log_ratios).unbind(dim=1)
    h, e = chosen - rejected, cfg.label_smoothing
    if cfg.loss_type == "ipo":
        return (h - 1 / (2 * cfg.beta)) ** 2
    return -(1 - e) * F.logsigmoid(cfg.beta * h) - e * F.logsigmoid(-cfg.beta * h)


def train(cfg: Settings, world: World, plan: Plan, model: Transformer, data: Conversations) -> None:
    trained = parallel.wrap(model, cfg.compile, world)
    optimizer = make_optimizer(model, cfg, fine_tuning=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    samples = Samples(cfg.sample_prompts, data.tokenizer, data.examples.chat)

    def add_gradients(step: int) -> None:
        pairs = of_step(data.train, step, cfg.batch_size, cfg.seed)
        batches = [one._replace(weight=len(one.examples)) for one in data.batches(step, cfg.batch_size, world)]
        # The preference loss is a mean over the step's pairs; the others are means over its tokens.
        counts = [count for batch in batches for count in batch.counts]  # chosen and rejected, in turn
        chosen_tokens, all_tokens = world.sum([sum(counts[::2]), sum(counts)])

        for batch, scale in parallel.accumulate(trained, batches, world):
            with world.autocast():
                losses, further = trained(batch.inputs, batch.targets, batch.packing)
            log_probs = -batch.sums(batch.scored(losses)).view(-1, 2)  # (P, 2): chosen, rejected
            log_ratios = log_probs - world.to_device(reference["train"][pairs[batch.examples]])
            lengths = world.to_device(torch.tensor(batch.counts)).view(-1, 2)
            loss = preference_loss(log_ratios, lengths, cfg).sum() * scale
            loss = loss - cfg.nll_coef * log_probs[:, 0].sum() * world.size / chosen_tokens
            extra, by_name = add_up(further, world.size / all_tokens, cfg.aux_loss_coef)
            scaler.scale(loss + extra).backward()

            margins = cfg.beta * (log_ratios[:, 0] - log_ratios[:, 1])
            run.count(batch.tokens)
            run.add(loss=loss, **by_name)
            run.add(margin=margins.sum() * scale, accuracy=wins(margins).sum() * scale)

    with Run("dpo", plan, model, optimizer, scaler) as run:
        reference = {} if run.finished else reference_log_probs(cfg, run, data)
        run.baseline(lambda: validate(cfg, world, model, data, reference["val"]))
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))
            run.retry(add_gradients, step)  # in smaller micro-batches, if the device runs out of memory
            run.record(lr=optimizer.lr, grad_norm=clip_and_step(optimizer, scaler, cfg.grad_clip))

            if run.due(cfg.eval_every):
                run.record(**validate(cfg, world, model, data, reference["val"]))
                samples.show(model, cfg, world)


def wins(margins: Tensor) -> Tensor:
    return (margins > 1e-4).float()  # before any training, a margin is rounding noise


def summed_log_probs(cfg: Settings, world: World, model: Transformer, pairs: Examples, indices: np.ndarray) -> Tensor:
    """The log-probabilities of each pair's chosen and rejected reply, (P, 2)."""
    sums = []
    for start in progress("scoring pairs", None, iterable=range(0, len(indices), cfg.batch_size)):
        examples = [pairs[index] for index in indices[start : start + cfg.batch_size]]
        sums += [-losses.sum().item() for losses in measure_all(model, examples, nll, cfg, world)]
    return torch.tensor(sums).view(-1, 2)


def reference_log_probs(cfg: Settings, run: Run, data: Conversations) -> dict[str, Tensor]:
    """Score the run's pairs with the starting model now, so that no second model has to stay in memory.

    The scores are kept in the run folder. An extended run scores its new pairs before its checkpoint is loaded.
    """
    world, path = run.world, run.folder.reference
    count = min(len(data), run.total_steps * cfg.batch_size or len(data))
    used = {"train": (data.examples, of_step(data.train, 1, count, cfg.seed)), "val": (data.val_examples, data.val)}
    tables = {}
    for split, (pairs, indices) in used.items():
        table = tensors.read(path, split).clone() if path.exists() else torch.full((len(pairs), 2), math.nan)
        missing = indices[table[indices, 0].isnan().numpy()]
        table[missing] = summed_log_probs(cfg, world, run.model, pairs, missing)
        tables[split] = table
    world.barrier()
    if world.is_main:
        with run.folder.new_file(path) as draft:
            tensors.save(draft, path.stem, tables.items())
    return tables


def validate(cfg: Settings, world: World, model: Transformer, data: Conversations, reference: Tensor) -> dict:
    if not len(data.val):
        return {}
    log_ratios = summed_log_probs(cfg, world, model, data.val_examples, data.val) - reference[data.val]
    pairs = [data.val_examples[index] for index in data.val.tolist()]
    lengths = torch.tensor([[np.count_nonzero(weights) for _, weights in pair] for pair in pairs])
    margins = cfg.beta * (log_ratios[:, 0] - log_ratios[:, 1])
    metrics = {"loss": preference_loss(log_ratios, lengths, cfg), "margin": margins, "accuracy": wins(margins)}
    return {f"val_{name}": values.mean().item() for name, values in metrics.items()}


def main(cfg: Settings) -> None:
    with parallel.start(cfg) as world:
        with world.one_first():
            base = find_base(cfg)
        cfg = settings_for_base(cfg, base)
        data = Conversations(cfg, chat.format_of(base.tokenizer, cfg), cfg.seed, Pairs, context_of(base.config))
        say(data.report())
        if cfg.preview:
            say(data.examples.preview(cfg.preview))
            return
        blueprint = Blueprint.of(base, int(data.examples.lengths.max()))
        plan = Plan(blueprint, cfg, world, data)
        plan.settle()  # the micro-batch size, and what else the memory calls for
        if not cfg.dry_run:
            train(cfg, world, plan, build_model(blueprint, cfg, world), data)


if __name__ == "__main__":
    launch(main, Settings)
