"""Train an encoder-decoder (T5) to turn sources into targets, from scratch or from a checkpoint.

    python seq2seq.py config/translate.py --data=pairs.tsv
    python seq2seq.py --init_from=google/flan-t5-small --data=pairs.jsonl --freeze=shared,encoder

Validation writes a target for every held-out source, and its BLEU picks the best model.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from common import hf, parallel
from common.batching import ByLength, micro_batches
from common.build import Blueprint, build_model, find_base, settings_for_base
from common.cli import launch
from common.console import UserError, say
from common.inference import translation
from common.inference.text_pairs import PairSettings, TextPairs
from common.inference.translation import BleuSettings, pair_batch
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.plan import Plan
from common.run import Run
from common.schedule import lr_factor
from common.settings import RunSettings, ScheduleName
from common.tables.rows import validation_of
from model_t5 import T5, T5Config


@dataclass(kw_only=True)
class Shape:
    dim: int = 256  # width of the residual stream
    n_layer: int = 3  # blocks of the encoder
    n_decoder_layer: int = 0  # blocks of the decoder; 0: as many as n_layer
    n_head: int = 4  # attention heads
    head_dim: int = 0  # width of a head; 0: dim / n_head
    hidden_dim: int = 0  # width of the feed-forward layer; 0: 8/3 dim, rounded up to 64
    gated: bool = True  # a feed-forward layer with gated GELU, as in Flan-T5; False: ReLU, as in the first T5
    tie_embeddings: bool = False  # use the embedding as the output head


@dataclass(kw_only=True)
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

    MAIN: ClassVar = ["data", "init_from", "out_dir", "epochs", "batch_size", "lr"]
    MAIN += ["seq_len", "dim", "n_layer", "prompt_field", "response_field", "dry_run"]
    LIMITS: ClassVar[dict] = dict.fromkeys(["dim", "n_layer", "n_head"], (1, math.inf)) | {"label_smoothing": (0, 1)}
    FREE: ClassVar[set[str]] = RunSettings.FREE | BleuSettings().values().keys()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.derive(compile=self.compile is True)  # batches change their shape at every step
        if self.init_from and self.tokenizer:
            raise UserError(f"tokenizer={self.tokenizer}, but {self.init_from} brings its own. Set --tokenizer=None")


def train(cfg: Settings, world: World, plan: Plan, model: T5, data: TextPairs) -> None:
    trained = parallel.wrap(model, cfg.compile, world)
    optimizer = make_optimizer(model, cfg, fine_tuning=bool(cfg.init_from))
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    order = ByLength(data.lengths, cfg.batch_size, cfg.seed)
    samples = translation.encode_sources(cfg.sample_prompts, data.tokenizer, model.config.seq_len)

    def smoothed(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
        """Szegedy et al. 2016: (1 - e) * cross-entropy + e * the mean of it over the whole vocabulary."""
        return F.cross_entropy(logits, targets, label_smoothing=cfg.label_smoothing, reduction="none")

    def add_gradients(step: int) -> None:
        shares = micro_batches(order.of_step(step), world.rank, world.size, cfg.micro_batch_size)
        batches = [pair_batch([data[index] for index in share], model.config.start_id, world) for share in shares]
        # `scale` makes the micro-batches of all processes add up to one mean over the step's target tokens.
        for batch, scale in parallel.accumulate(trained, batches, world):
            with world.autocast():
                loss = trained(batch.inputs, batch.targets, batch.sources, measure=smoothed).sum() * scale
            scaler.scale(loss).backward()
            run.count(batch.tokens)
            run.add(loss=loss)

    with Run("seq2seq", plan, model, optimizer, scaler) as run:
        run.baseline(lambda: validate(cfg, world, model, data))
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))
            run.retry(add_gradients, step)  # in smaller micro-batches, if the device runs out of memory
            run.record(lr=optimizer.lr, grad_norm=clip_and_step(optimizer, scaler, cfg.grad_clip))

            if run.due(cfg.eval_every):
                run.record(**validate(cfg, world, model, data))
                show_samples(cfg, world, model, data, samples)


def validate(cfg: Settings, world: World, model: T5, data: TextPairs) -> dict[str, float]:
    if not data.references:
        return {}
    rows = min(cfg.micro_batch_size or 1, 64)
    scores, _ = translation.evaluate(model, data.tokenizer, data.references, cfg, rows, world)
    return {"val_bleu": scores["bleu"], "val_loss": scores["loss"]}


def show_samples(cfg: Settings, world: World, model: T5, data: TextPairs, sources: list[list[int]]) -> None:
    if sources:
        with parallel.evaluating(model), world.autocast():
            texts = translation.translate(model, data.tokenizer, sources, cfg, torch.Generator(world.device))
        say("\n".join(f"> {source}\n{text}" for source, text in zip(cfg.sample_prompts, texts, strict=True)))


def new_config(cfg: Settings, vocab_size: int, start_id: int = 0) -> T5Config:
    shape = {name: getattr(cfg, name) for name in [*vars(Shape()), "seq_len", "dropout"]}
    shape["n_decoder_layer"] = cfg.n_decoder_layer or cfg.n_layer
    try:
        return T5Config(**shape, vocab_size=vocab_size, start_id=start_id, scale_output=cfg.tie_embeddings)
    except ValueError as error:
        raise UserError(str(error)) from error


def open_inputs(cfg: Settings, base: hf.Stored | None = None) -> tuple[Blueprint, TextPairs]:
    if cfg.init_from:
        base = base or find_base(cfg, t5=True)
        blueprint = Blueprint.of(base, cfg.seq_len, dropout=cfg.dropout)
        blueprint.notice_overruled(cfg, Shape)
        return blueprint, TextPairs(cfg, base.tokenizer)
    new_config(cfg, cfg.vocab_size)  # a bad shape fails before the slow part
    data = TextPairs(cfg, None)
    return Blueprint(new_config(cfg, data.tokenizer.size, data.tokenizer.special["<pad>"])), data


def main(cfg: Settings) -> None:
    if cfg.val_fraction != 0 or validation_of(cfg):
        translation.load_bleu()  # if it is missing, say so before any training
    with parallel.start(cfg) as world:
        with world.one_first():
            base = find_base(cfg, t5=True) if cfg.init_from else None
            if base:
                cfg = settings_for_base(cfg, base)
            blueprint, data = open_inputs(cfg, base)
        say(data.report())
        plan = Plan(blueprint, cfg, world, data)
        plan.settle()  # the micro-batch size, and what else the memory calls for
        if not cfg.dry_run:
            train(cfg, world, plan, build_model(blueprint, cfg, world), data)


if __name__ == "__main__":
    launch(main, Settings)
