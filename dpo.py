"""Direct preference optimization: make chosen replies likelier than rejected ones, relative to the starting model.

python dpo.py config/dpo.py
python dpo.py config/dpo.py --init_from=out/chat --data=pairs.json --out_dir=out/dpo
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

import common  # noqa: F401  # isort: skip  (it reads the code at once, before the slow import of torch)

import torch
import torch.nn.functional as F
from torch import Tensor

from common import build, objective, parallel, tensors
from common.batching import examples_at
from common.build import Plan
from common.chat import chat, tuning
from common.chat.dataset import Conversations, ConversationSettings, context_of
from common.chat.examples import Examples, Pairs
from common.chat.packing import measure_all
from common.chat.template import TemplateSettings
from common.console import UserError, progress, say
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.plan import make_plan
from common.run import Run, launch
from common.sampling import show_samples
from common.schedule import lr_factor
from model import Transformer, nll


@dataclass
class Settings(tuning.TuneSettings, TemplateSettings, ConversationSettings):
    out_dir: str = "out/dpo"
    beta: float = 0.1  # strength of the KL penalty that keeps the model near the reference model
    loss_type: Literal["dpo", "ipo"] = "dpo"  # IPO aims at a fixed margin, and so overfits less
    label_smoothing: float = 0.0  # for the dpo loss: the fraction of pairs assumed to be labelled wrongly
    nll_coef: float = 0.0  # weight of the plain SFT loss on the chosen replies
    preview: int = 0  # print this many pairs, with the scored tokens in [[ ]], and exit

    MAIN = ["init_from", "data", "out_dir", "beta", "epochs", "batch_size"]
    MAIN += ["lr", "lora_rank", "quantize", "seq_len", "preview", "dry_run"]
    LR_SHARE = 0.1
    LIMITS = {"beta": (1e-6, math.inf), "label_smoothing": (0, 0.5)}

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


def main(cfg: Settings, world: World) -> None:
    # The starting model's description, the pairs in its chat format, and a plan. No weights yet.
    cfg, base = build.with_base(cfg, world)
    chat_format = chat.format_of(base.tokenizer, cfg)
    data = Conversations(cfg, chat_format, cfg.seed, Pairs, context_of(base.config))
    say(data.report())
    if cfg.preview:
        say(data.examples.preview(cfg.preview))
        return
    config = build.config_of(base, int(data.examples.lengths.max()))
    plan = make_plan(cfg, world, data, config, base, packs=True, chats=chat_format.has_roles)
    prompts = tuning.sample_prompts(cfg, chat_format)
    if cfg.dry_run:
        return

    # The model and its optimizer.
    model = build.build_model(plan)
    trained = parallel.wrap(model, cfg.compile, world)  # compiled, then under DDP
    optimizer = make_optimizer(model, cfg, fine_tuning=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)

    with Run("dpo", plan, model, optimizer, scaler) as run:
        reference = {} if run.finished else reference_log_probs(run, data)
        run.baseline(lambda: validate(plan, model, data, reference["val"]))
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))
            batches = data.batches(run.take(cfg.batch_size), plan)

            # The preference loss is a mean over the step's pairs; the others are means over its tokens.
            batches = [batch._replace(weight=len(batch.examples)) for batch in batches]
            counts = [count for batch in batches for count in batch.counts]  # chosen and rejected, in turn
            chosen_tokens, all_tokens = world.sum([sum(counts[::2]), sum(counts)])

            for batch, scale in parallel.accumulate(trained, batches, world):
                with world.autocast():
                    losses, aux_losses = trained(batch.inputs, batch.targets, batch.packing)
                log_probs = -batch.sums(batch.scored(losses)).view(-1, 2)  # (P, 2): chosen, rejected
                log_ratios = log_probs - world.to_device(reference["train"][batch.examples])
                lengths = world.to_device(torch.tensor(batch.counts)).view(-1, 2)
                loss = preference_loss(log_ratios, lengths, cfg).sum() * scale
                loss = loss - cfg.nll_coef * log_probs[:, 0].sum() * world.size / chosen_tokens
                aux_loss, aux_metrics = objective.add_up(aux_losses, world.size / all_tokens, cfg.aux_loss_coef)
                scaler.scale(loss + aux_loss).backward()

                margins = cfg.beta * (log_ratios[:, 0] - log_ratios[:, 1])
                run.add(batch.tokens, loss=loss, **aux_metrics)
                run.add(margin=margins.sum() * scale, accuracy=wins(margins).sum() * scale)

            grad_norm = clip_and_step(optimizer, scaler, cfg.grad_clip)
            run.record(lr=optimizer.lr, grad_norm=grad_norm)

            if run.due(cfg.eval_every):
                run.record(**validate(plan, model, data, reference["val"]))
                show_samples(plan, model, prompts)


def wins(margins: Tensor) -> Tensor:
    """A tie counts half. Before any training all pairs tie, and their margins are rounding noise."""
    return margins.sign().where(margins.abs() > 1e-4, 0) / 2 + 0.5


def summed_log_probs(plan: Plan, model: Transformer, pairs: Examples, indices: np.ndarray) -> Tensor:
    """The log-probabilities of each pair's chosen and rejected reply, (P, 2)."""
    sums, size = [], plan.cfg.batch_size
    for start in progress("scoring pairs", None, iterable=range(0, len(indices), size)):
        examples = [pairs[index] for index in indices[start : start + size]]
        sums += [-losses.sum().item() for losses in measure_all(model, examples, nll, plan.cfg, plan.world)]
    return torch.tensor(sums).view(-1, 2)


def reference_log_probs(run: Run, data: Conversations) -> dict[str, Tensor]:
    """Score the run's pairs with the starting model now, so that no second model has to stay in memory.

    The scores are kept in the run folder. An extended run scores its new pairs before its checkpoint is loaded.
    """
    cfg, world, path = run.cfg, run.world, run.folder.reference
    count = min(len(data), run.total_steps * cfg.batch_size or len(data))
    taken = examples_at(range(count), data.train, cfg.seed)
    used = {"train": (data.examples, taken), "val": (data.val_examples, data.val)}
    tables = {}
    for split, (pairs, indices) in used.items():
        table = tensors.read(path, split).clone() if path.exists() else torch.full((len(pairs), 2), math.nan)
        missing = indices[table[indices, 0].isnan().numpy()]
        table[missing] = summed_log_probs(run.plan, run.model, pairs, missing)
        tables[split] = table
    world.barrier()
    if world.is_main:
        with run.folder.new_file(path) as draft:
            tensors.save(draft, path.stem, tables.items())
    return tables


def validate(plan: Plan, model: Transformer, data: Conversations, reference: Tensor) -> dict:
    if not len(data.val):
        return {}
    log_ratios = summed_log_probs(plan, model, data.val_examples, data.val) - reference[data.val]
    pairs = [data.val_examples[index] for index in data.val.tolist()]
    lengths = torch.tensor([[np.count_nonzero(weights) for _, weights in pair] for pair in pairs])
    margins = plan.cfg.beta * (log_ratios[:, 0] - log_ratios[:, 1])
    metrics = {"loss": preference_loss(log_ratios, lengths, plan.cfg), "margin": margins, "accuracy": wins(margins)}
    return {f"val_{name}": values.mean().item() for name, values in metrics.items()}


if __name__ == "__main__":
    launch(main, Settings)
