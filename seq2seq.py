"""Train an encoder-decoder (T5) to turn sources into targets, from scratch or from a checkpoint.

    python seq2seq.py config/translate.py --data=pairs.tsv
    python seq2seq.py --init_from=google/flan-t5-small --data=pairs.jsonl --freeze=shared,encoder

Validation writes a target for every held-out source, and its BLEU picks the best model.
"""

from dataclasses import dataclass
from functools import partial

import common  # noqa: F401  # isort: skip  (it reads the code at once, before the slow import of torch)

import torch
from torch import Tensor

from common import build, parallel
from common.batching import ByLength, micro_batches
from common.build import Plan
from common.console import UserError, say
from common.inference import translation
from common.inference.text_pairs import PairSettings, TextPairs
from common.inference.translation import BleuSettings, pair_batch
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.plan import make_plan
from common.run import Run, launch
from common.schedule import lr_factor
from common.settings import RunSettings, ScheduleName
from common.tables.rows import validation_of
from model import nll
from model_t5 import T5, T5Config


@dataclass
class Shape:
    dim: int = 256  # width of the residual stream
    n_layer: int = 3  # blocks of the encoder
    n_decoder_layer: int = 0  # blocks of the decoder; 0: as many as n_layer
    n_head: int = 4  # attention heads
    head_dim: int = 0  # width of a head; 0: dim / n_head
    hidden_dim: int = 0  # width of the feed-forward layer; 0: 8/3 dim, rounded up to 64
    gated: bool = True  # a feed-forward layer with gated GELU, as in Flan-T5; False: ReLU, as in the first T5
    tie_embeddings: bool = False  # use the embedding as the output head


@dataclass
class Settings(BleuSettings, RunSettings, Shape, PairSettings):
    out_dir: str = "out/seq2seq"
    optimizer: str = "adafactor"
    schedule: ScheduleName = "one_cycle"
    warmup_steps: int | None = None
    warmup_ratio: float | None = 0.1
    max_steps: int | None = None
    epochs: float | None = 3.0
    dropout: float = 0.1  # dropout on the embedding and on each layer's output
    label_smoothing: float = 0.0  # the fraction of each target's probability to spread over the vocabulary

    MAIN = ["data", "init_from", "out_dir", "epochs", "batch_size", "lr"]
    MAIN += ["seq_len", "dim", "n_layer", "prompt_field", "response_field", "dry_run"]
    FREE = RunSettings.FREE | BleuSettings().values().keys()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.derive(compile=self.compile is True)  # batches change their shape at every step
        if self.init_from and self.tokenizer:
            raise UserError(f"tokenizer={self.tokenizer}, but {self.init_from} brings its own. Set --tokenizer=None")


def smoothed(logits: Tensor, targets: Tensor, places: Tensor, smoothing: float) -> Tensor:
    """Szegedy et al. 2016: (1 - e) * cross-entropy + e * the mean of it over the whole vocabulary."""
    return (1 - smoothing) * nll(logits, targets, places) - smoothing * logits.log_softmax(dim=-1).mean(dim=-1)


def main(cfg: Settings, world: World) -> None:
    # The pairs, and a plan: the model's shape, the number of steps and a micro-batch that fits. No weights yet.
    if cfg.val_fraction != 0 or validation_of(cfg):
        translation.load_bleu()  # if it is missing, say so before any training
    cfg, base = build.with_base(cfg, world, Shape, t5=True)  # None without init_from
    new_config(cfg, cfg.vocab_size)  # a bad shape fails before the slow part
    with world.one_first():
        data = TextPairs(cfg, base.tokenizer if base else None)
    say(data.report())
    if base:
        config = build.config_of(base, cfg.seq_len, dropout=cfg.dropout)
    else:
        config = new_config(cfg, data.tokenizer.size, data.tokenizer.special["<pad>"])
    plan = make_plan(cfg, world, data, config, base)
    order = ByLength(data.lengths, cfg.batch_size, cfg.seed)
    samples = translation.encode_sources(cfg.sample_prompts, data.tokenizer, config.seq_len)
    if cfg.dry_run:
        return

    # The model and its optimizer.
    model = build.build_model(plan)
    trained = parallel.wrap(model, cfg.compile, world)  # compiled, then under DDP
    optimizer = make_optimizer(model, cfg, fine_tuning=bool(cfg.init_from))
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    measure = partial(smoothed, smoothing=cfg.label_smoothing) if cfg.label_smoothing else nll

    with Run("seq2seq", plan, model, optimizer, scaler) as run:
        run.baseline(lambda: validate(plan, model, data))
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))
            indices = order.examples_at(run.take(cfg.batch_size))
            shares = micro_batches(indices, world.rank, world.size, plan.micro_batch_size)
            batches = [pair_batch([data[index] for index in share], config.start_id, world) for share in shares]

            # `scale` makes the micro-batches of all processes add up to one mean over the step's target tokens.
            for batch, scale in parallel.accumulate(trained, batches, world):
                with world.autocast():
                    losses, _ = trained(batch.inputs, batch.targets, batch.sources, measure=measure)  # (B, T)
                loss = losses.sum() * scale
                scaler.scale(loss).backward()
                run.add(batch.tokens, loss=loss)

            grad_norm = clip_and_step(optimizer, scaler, cfg.grad_clip)
            run.record(lr=optimizer.lr, grad_norm=grad_norm)

            if run.due(cfg.eval_every):
                run.record(**validate(plan, model, data))
                show_samples(cfg, world, model, data, samples)


def validate(plan: Plan, model: T5, data: TextPairs) -> dict[str, float]:
    if not data.val:
        return {}
    rows = min(plan.micro_batch_size or 1, 64)
    scores, _ = translation.evaluate(model, data.tokenizer, data.val, plan.cfg, rows, plan.world)
    return {"val_bleu": scores["bleu"], "val_loss": scores["loss"]}


def show_samples(cfg: Settings, world: World, model: T5, data: TextPairs, sources: list[list[int]]) -> None:
    if sources:
        with parallel.evaluating(model), world.autocast():
            written = translation.complete_sources(model, data.tokenizer, sources, cfg, torch.Generator(world.device))
        say("\n".join(f"> {source}\n{one.text}" for source, one in zip(cfg.sample_prompts, written, strict=True)))


def new_config(cfg: Settings, vocab_size: int, start_id: int = 0) -> T5Config:
    shape = {name: getattr(cfg, name) for name in [*vars(Shape()), "seq_len", "dropout"]}
    shape["n_decoder_layer"] = cfg.n_decoder_layer or cfg.n_layer
    try:
        return T5Config(**shape, vocab_size=vocab_size, start_id=start_id, scale_output=cfg.tie_embeddings)
    except ValueError as error:
        raise UserError(str(error)) from error


if __name__ == "__main__":
    launch(main, Settings)
