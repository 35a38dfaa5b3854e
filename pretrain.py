"""Pretrain a language model on raw text or token files, or go on pretraining one.

    python pretrain.py config/small.py
    torchrun --nproc_per_node 2 pretrain.py config/small.py --data=books/ --out_dir=out/books

The same command continues a run that was stopped; a greater length extends a finished one.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, cast

import torch

from common import bigrams, hf, parallel
from common.build import Blueprint, build_model, find_base, settings_for_base
from common.cli import launch
from common.console import UserError, notice, say
from common.hf_config import new_config
from common.losses import add_up
from common.objective import Objective
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.plan import Plan
from common.recipes.auto import with_choices
from common.run import Run
from common.sampled_softmax import SampledLoss
from common.sampling import Samples
from common.schedule import lr_factor
from common.scoring import score
from common.settings import ChoiceSettings, ObjectiveSettings, RunSettings
from dataset import Corpus, Mixture, open_corpus
from model import Architecture, Transformer


@dataclass(kw_only=True)
class Settings(RunSettings, ObjectiveSettings, Architecture, ChoiceSettings):
    seq_len: int = 256  # context length: tokens in a training window
    short_fraction: float = 0.0  # train this first fraction of the run on windows of seq_len / 4, which is faster
    sampled_softmax: float = 0.0  # train this first fraction of the run with a sampled softmax, which is faster
    bigram_init: bool = False  # start a new model's embedding and head from the text's bigram statistics
    dropout: float = 0.0  # dropout on the embedding and on each layer's output
    shuffle: bool = True  # False: read the windows in order
    val_tokens: int = 1_000_000  # validate on at most this many tokens of each source; 0: all

    MAIN: ClassVar = ["data", "out_dir", "init_from", "max_minutes", "max_steps", "batch_size"]
    MAIN += ["lr", "seq_len", "dim", "n_layer", "vocab_size", "dry_run"]
    LIMITS: ClassVar[dict] = dict.fromkeys(["dim", "n_layer", "n_head", "seq_len"], (1, math.inf))
    LIMITS.update(short_fraction=(0, 0.95), sampled_softmax=(0, 1))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.short_fraction and self.seq_len % 4:
            raise UserError(f"short_fraction cuts windows in four, so 4 must divide seq_len={self.seq_len}")


def train(cfg: Settings, world: World, plan: Plan, model: Transformer, corpus: Corpus, objective: Objective) -> None:
    unigram = start_from_counts(cfg, world, model, corpus)
    trained = parallel.wrap(model, cfg.compile, world)  # compiled, then under DDP
    optimizer = make_optimizer(model, cfg, fine_tuning=bool(cfg.init_from))
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    samples = Samples(cfg.sample_prompts, corpus.tokenizer)

    def add_gradients(step: int) -> None:
        cuts = 4 if step <= cfg.short_fraction * run.total_steps else 1
        batches = objective.weigh(corpus.batches(step, cfg.batch_size, cfg.micro_batch_size, world, cuts))
        sampled = None
        if unigram is not None and step <= cfg.sampled_softmax * run.total_steps:
            targets = cast(Mixture, corpus).targets(step, cfg.batch_size)
            sampled = SampledLoss(targets, unigram, (cfg.seed, step), world.device)
        # `scale` makes the micro-batches of all processes add up to one mean over the step's tokens.
        for batch, scale in parallel.accumulate(trained, batches, world):
            with world.autocast():
                # Each token's cross-entropy or, with a teacher, its mix with the soft loss.
                losses, further = trained(batch.inputs, batch.targets, measure=sampled or objective.measure(batch))
            loss = (losses * batch.weights).sum() * scale
            extra, by_name = add_up(further, scale, cfg.aux_loss_coef)  # the experts' balance, or losses of your own
            scaler.scale(loss + extra).backward()
            run.count(batch.tokens)
            run.add(loss=loss, **by_name)

    with Run("pretrain", plan, model, optimizer, scaler) as run:
        run.baseline(lambda: validate(cfg, world, model, corpus))
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))
            run.retry(add_gradients, step)  # in smaller micro-batches, if the device runs out of memory
            run.record(lr=optimizer.lr, grad_norm=clip_and_step(optimizer, scaler, cfg.grad_clip, wait=False))

            if run.due(cfg.eval_every):
                run.record(**validate(cfg, world, model, corpus))
                samples.show(model, cfg, world)


def start_from_counts(cfg: Settings, world: World, model: Transformer, corpus: Corpus) -> torch.Tensor | None:
    """Give a new model its bigram start, and return the token frequencies that a sampled softmax needs."""
    if not (cfg.bigram_init or cfg.sampled_softmax):
        return None
    if not isinstance(corpus, Mixture):
        notice("bigram_init and sampled_softmax are for running text, and are not used on rows of ids")
        return None
    sample = corpus.sample(bigrams.SAMPLE_TOKENS)
    if cfg.bigram_init and not cfg.init_from:
        bigrams.initialise(model, sample, world)
    if cfg.teacher and cfg.sampled_softmax:
        notice("sampled_softmax is not used, because the teacher's loss needs all logits")
    return None if cfg.teacher else bigrams.frequencies(sample, model.config.vocab_size)


def validate(cfg: Settings, world: World, model: Transformer, corpus: Corpus) -> dict[str, float]:
    """Loss and bits per byte, averaged over the sources by their weights and, if there are several, of each."""
    rows = min(cfg.micro_batch_size or 1, math.ceil(cfg.batch_size / world.size))
    total = sum(corpus.weights[name] for name in corpus.val)
    metrics: dict[str, float] = {}
    for name, windows in corpus.val.items():
        scores = score(model, windows.spread(world, rows, cfg.val_tokens), corpus.tokenizer, world)
        weight = corpus.weights[name] / total
        for key in ("loss", "bpb"):
            if key not in scores:  # ids without text have no bytes
                continue
            metrics[f"val_{key}"] = metrics.get(f"val_{key}", 0) + weight * scores[key]
            if len(corpus.weights) > 1:
                metrics[f"val_{key}/{name}"] = scores[key]
    return metrics


def open_inputs(cfg: Settings, base: hf.Stored | None = None) -> tuple[Blueprint, Corpus]:
    if cfg.init_from:
        base = base or find_base(cfg)
        blueprint = Blueprint.of(base, cfg.seq_len, dropout=cfg.dropout)
        blueprint.notice_overruled(cfg, Architecture)
        return blueprint, open_corpus(cfg, base.tokenizer)
    new_config(cfg, vocab_size=cfg.vocab_size, seq_len=cfg.seq_len)  # a bad shape fails before the slow part
    # A new student takes its teacher's tokenizer.
    teacher = hf.find(cfg.teacher, download=False) if isinstance(cfg.teacher, str) else None
    corpus = open_corpus(cfg, teacher.tokenizer if teacher else None)
    config = new_config(cfg, vocab_size=corpus.tokenizer.size, seq_len=cfg.seq_len, dropout=cfg.dropout)
    return Blueprint(config), corpus


def main(cfg: Settings) -> None:
    with parallel.start(cfg) as world:
        cfg = with_choices(cfg, world)
        with world.one_first():
            base = find_base(cfg) if cfg.init_from else None
            if base:
                cfg = settings_for_base(cfg, base)
            blueprint, corpus = open_inputs(cfg, base)
        say(corpus.report())
        plan = Plan(blueprint, cfg, world, corpus)
        objective = Objective(cfg, plan, corpus.tokenizer)
        plan.settle()  # the micro-batch size, and what else the memory calls for
        if not cfg.dry_run:
            train(cfg, world, plan, build_model(blueprint, cfg, world), corpus, objective)


if __name__ == "__main__":
    launch(main, Settings)
