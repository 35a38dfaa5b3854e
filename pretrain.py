"""Pretrain a language model on raw text or token files, or go on pretraining one.

    python pretrain.py config/small.py
    torchrun --nproc_per_node 2 pretrain.py config/small.py --data=books/ --out_dir=out/books

The same command continues a run that was stopped; a greater length extends a finished one.
"""

import math
from dataclasses import dataclass

import common  # noqa: F401  # isort: skip  (it reads the code at once, before the slow import of torch)

from collections.abc import Callable

import torch

from common import bigrams, build, objective, parallel
from common.build import Plan
from common.console import UserError, say
from common.hf_config import new_config
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.plan import make_plan
from common.run import Run, launch
from common.sampling import encode_prompt, show_samples
from common.schedule import lr_factor
from common.settings import ObjectiveSettings, RunSettings, SourceSettings
from dataset import Mixture, open_corpus, spread
from model import Architecture, Measure, Transformer, nll


@dataclass
class Settings(RunSettings, ObjectiveSettings, Architecture, SourceSettings):
    seq_len: int = 256  # context length: tokens in a training window
    short_fraction: float = 0.0  # train this first fraction of the run on windows of seq_len / 4, which is faster
    sampled_softmax: float = 0.0  # train this first fraction of the run with a sampled softmax, which is faster
    batch_ramp: float = 0.0  # over this first fraction of the run, the batch grows to batch_size in quarters
    bigram_init: bool = False  # start a new model's embedding and head from the text's bigram statistics
    dropout: float = 0.0  # dropout on the embedding and on each layer's output
    shuffle: bool = True  # False: read the windows in order
    val_tokens: int = 1_000_000  # validate on at most this many tokens of each source; 0: all
    choose: Callable[..., dict] | None = None  # in a config: picks the settings, as in config/auto.py

    MAIN = ["data", "out_dir", "init_from", "max_minutes", "max_steps", "batch_size"]
    MAIN += ["lr", "seq_len", "dim", "n_layer", "vocab_size", "dry_run"]
    LIMITS = {"seq_len": (1, math.inf)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.short_fraction and self.seq_len % 4:
            raise UserError(f"short_fraction cuts windows in four, so 4 must divide seq_len={self.seq_len}")

    def total_steps(self, examples: int) -> int:
        """The ramp's steps take half of batch_size on average, so an epoch needs more of them."""
        return super().total_steps(math.ceil(examples / (1 - self.batch_ramp / 2)))


def batch_size_at(step: int, total_steps: int, cfg: Settings) -> int:
    """A quarter of batch_size, then a half, then three quarters, each for a third of the ramp."""
    quarters = min(4, math.ceil(3 * step / (cfg.batch_ramp * total_steps))) if cfg.batch_ramp else 4
    return math.ceil(cfg.batch_size * quarters / 4)


def main(cfg: Settings, world: World) -> None:
    # The data, and a plan: the model's shape, the number of steps and a micro-batch that fits. No weights yet.
    if cfg.choose:  # as config/auto.py does
        from common.recipes.auto import with_choices

        cfg = with_choices(cfg, world)
    cfg, base = build.with_base(cfg, world, Architecture)  # None without init_from
    new_config(cfg, cfg.vocab_size)  # a bad shape fails before the slow part
    with world.one_first():  # one process tokenizes, and the others find it done
        corpus = open_corpus(cfg, build.given_tokenizer(cfg, base))
    say(corpus.report())
    config = build.config_of(base, cfg.seq_len, dropout=cfg.dropout) if base else new_config(cfg, corpus.tokenizer.size)
    phase_ends = [cfg.short_fraction, cfg.sampled_softmax, *(cfg.batch_ramp * third / 3 for third in (1, 2, 3))]
    plan = make_plan(cfg, world, corpus, config, base, phase_ends=phase_ends)
    token_weights = objective.token_weights(cfg, corpus.tokenizer)
    prompts = {text: encode_prompt(corpus.tokenizer, text) for text in cfg.sample_prompts}
    if cfg.dry_run:
        return

    # The model and its optimizer, which by default is Muon for the blocks' matrices and AdamW for the rest.
    model = build.build_model(plan)
    unigram = bigrams.start_from_counts(model, corpus, cfg, world)  # does bigram_init, and counts the tokens
    teacher = build.load_teacher(plan)
    trained = parallel.wrap(model, cfg.compile, world)  # compiled, then under DDP
    optimizer = make_optimizer(model, cfg, fine_tuning=bool(cfg.init_from))
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)

    # Run resumes from the last checkpoint, and logs and saves between the steps, which count from 1.
    with Run("pretrain", plan, model, optimizer, scaler) as run:
        run.baseline(lambda: validate(plan, model, corpus))  # only with init_from
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))

            # The step takes the next windows in an order that the seed sets, so any number of processes trains alike.
            # A batch has `inputs`, the next tokens as `targets`, and their `weights` in the loss, which are usually 1.
            places = run.take(batch_size_at(step, run.total_steps, cfg))
            cuts = 4 if step <= cfg.short_fraction * run.total_steps else 1  # rows that each window is cut into
            batches = objective.weigh(corpus.batches(places, plan.micro_batch_size, world, cuts), token_weights)

            measure: Measure = nll  # from logits and targets to each token's loss
            vocabulary, name = None, "loss"
            if unigram is not None and step <= cfg.sampled_softmax * run.total_steps:
                sampled = objective.SampledSoftmax(batches, unigram, (cfg.seed, step), world)
                measure, vocabulary, name = sampled, sampled.candidates, "sampled_loss"

            # `scale` makes the micro-batches of all processes add up to one weighted mean over the step's tokens.
            for batch, scale in parallel.accumulate(trained, batches, world):
                with world.autocast():
                    if teacher:
                        measure = objective.distillation(teacher, batch, cfg, corpus.tokenizer.size)
                    losses, aux_losses = trained(batch.inputs, batch.targets, measure=measure, vocabulary=vocabulary)
                loss = (losses * batch.weights).sum() * scale
                aux_loss, aux_metrics = objective.add_up(aux_losses, scale, cfg.aux_loss_coef)  # the experts' balance
                scaler.scale(loss + aux_loss).backward()
                run.add(batch.tokens, **{name: loss}, **aux_metrics)

            # This also clears the gradients. Without `wait`, Python goes on while a GPU is still at work.
            grad_norm = clip_and_step(optimizer, scaler, cfg.grad_clip, wait=False)
            run.record(lr=optimizer.lr, grad_norm=grad_norm)

            if run.due(cfg.eval_every):
                run.record(**validate(plan, model, corpus))
                show_samples(plan, model, prompts)


def validate(plan: Plan, model: Transformer, corpus: Mixture) -> dict[str, float]:
    """Loss and bits per byte, averaged over the sources by their weights and, if there are several, of each."""
    cfg, world = plan.cfg, plan.world
    rows = min(cfg.micro_batch_size or 1, math.ceil(cfg.batch_size / world.size))
    total = sum(corpus.weights[name] for name in corpus.val)
    metrics: dict[str, float] = {}
    for name, windows in corpus.val.items():
        scores = objective.score(model, spread(windows, world, rows, cfg.val_tokens), corpus.tokenizer, world)
        weight = corpus.weights[name] / total
        for key in ("loss", "bpb"):
            if key not in scores:  # ids without text have no bytes
                continue
            metrics[f"val_{key}"] = metrics.get(f"val_{key}", 0) + weight * scores[key]
            if len(corpus.weights) > 1:
                metrics[f"val_{key}/{name}"] = scores[key]
    return metrics


if __name__ == "__main__":
    launch(main, Settings)
