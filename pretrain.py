"""Pretrain a language model on raw text or token files, or go on pretraining one.

    python pretrain.py config/small.py
    torchrun --nproc_per_node 2 pretrain.py config/small.py --data=books/ --out_dir=out/books

The same command continues a run that was stopped; a greater length extends a finished one.
"""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

import torch

from common import hf, parallel
from common.console import notice, say
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.run import Run, RunSettings
from common.sampling import complete, encode_prompt
from common.schedule import lr_factor
from common.scoring import score
from common.settings import launch
from common.sources import SourceSettings, open_sources
from dataset import Mixture
from model import Architecture, Transformer


@dataclass(kw_only=True)
class Settings(RunSettings, Architecture, SourceSettings):
    seq_len: int = 256  # tokens in a training window
    dropout: float = 0.0  # on the embedding and on what each layer adds
    shuffle: bool = True  # False: read the windows in order
    aux_loss_coef: float = 0.01  # weight of the experts' load-balancing loss
    val_tokens: int = 1_000_000  # most tokens that one validation scores of each source; 0: all

    LIMITS: ClassVar[dict] = {"dropout": (0, 0.99)}
    LIMITS.update(dict.fromkeys(["dim", "n_layer", "n_head", "seq_len"], (1, math.inf)))


def train(cfg: Settings, world: World, model: Transformer, corpus: Mixture) -> None:
    trained = parallel.wrap(model, cfg.compile, world)  # compiled, then under DDP
    optimizer = make_optimizer(model, cfg)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)

    with Run("pretrain", cfg, world, corpus, model, optimizer, scaler) as run:
        if cfg.init_from and run.step == 0 and not run.finished and corpus.val:
            figures = validate(cfg, world, model, corpus)
            say("before training: " + "  ".join(f"{name} {value:.4f}" for name, value in figures.items()))

        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))
            batches = corpus.batches(step, cfg.batch_size, cfg.micro_batch_size, world)

            # `scale` makes the micro-batches of all processes add up to one mean over the step's tokens.
            for batch, scale in parallel.accumulate(trained, batches, world):
                with world.autocast():
                    nll, balance = trained(batch.inputs, batch.targets)  # (B, T), ()
                loss, aux_loss = nll.sum() * scale, balance * scale
                scaler.scale(loss + cfg.aux_loss_coef * aux_loss).backward()
                run.count(batch.tokens)
                run.add(loss=loss)
                if model.config.n_experts:
                    run.add(aux_loss=aux_loss)
            run.record(lr=optimizer.lr, grad_norm=clip_and_step(optimizer, scaler, cfg.grad_clip))

            if run.due(cfg.eval_every):
                run.record(**validate(cfg, world, model, corpus))
                show_samples(cfg, world, model, corpus)


def validate(cfg: Settings, world: World, model: Transformer, corpus: Mixture) -> dict[str, float]:
    """Loss and bits per byte, averaged over the sources by their weights and, if there are several, of each."""
    model.eval()
    rows = cfg.micro_batch_size or math.ceil(cfg.batch_size / world.size)
    weights = {source.name: source.weight for source in corpus.sources if source.val}
    figures: dict[str, float] = {}
    for name, windows in corpus.val.items():
        scores = score(model, windows.spread(world, rows, cfg.val_tokens), corpus.tokenizer, world)
        for key in ("loss", "bpb"):
            figures[f"val_{key}"] = figures.get(f"val_{key}", 0) + scores[key] * weights[name] / sum(weights.values())
            if len(corpus.sources) > 1:
                figures[f"val_{key}/{name}"] = scores[key]
    model.train()
    return figures


def show_samples(cfg: Settings, world: World, model: Transformer, corpus: Mixture) -> None:
    model.eval()
    for prompt in cfg.sample_prompts if world.is_main else []:
        with world.autocast():
            say(f"--- sample ---\n{complete(model, corpus.tokenizer, prompt, cfg, cfg.seed)}\n---")
    model.train()


def load_model_and_data(cfg: Settings, world: World) -> tuple[Transformer, Mixture]:
    if cfg.init_from:
        model, tokenizer = hf.load(cfg.init_from, world.device, dropout=cfg.dropout)
        model.config.seq_len = max(model.config.seq_len, cfg.seq_len)
        for field in fields(Architecture):
            asked, actual = getattr(cfg, field.name), getattr(model.config, field.name)
            if asked not in (field.default, actual):
                notice(f"init_from sets the architecture: {field.name} is {actual}, not {asked}")
        sources, _ = open_sources(cfg, tokenizer)
    else:
        hf.new_config(cfg, vocab_size=cfg.vocab_size, seq_len=cfg.seq_len)  # fails before the slow part
        sources, tokenizer = open_sources(cfg)
        torch.manual_seed(cfg.seed)  # on the CPU, so that a seed gives the same weights on every device
        model = Transformer(hf.new_config(cfg, vocab_size=tokenizer.size, seq_len=cfg.seq_len, dropout=cfg.dropout))
    for prompt in cfg.sample_prompts:
        encode_prompt(tokenizer, prompt)  # an unknown character should not wait for the first validation
    return model.to(world.device), Mixture(sources, tokenizer, cfg.seq_len, cfg.seed if cfg.shuffle else None)


def summarize(cfg: Settings, world: World, model: Transformer, corpus: Mixture) -> None:
    config = model.config
    experts = f", {config.experts_per_token} of {config.n_experts} experts" if config.n_experts else ""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    say(f"device:    {world}")
    say(f"model:     {parameters:,} parameters, {config.n_layer} layers of width {config.dim}{experts}")
    say(f"tokenizer: {corpus.tokenizer}")
    for source, windows in zip(corpus.sources, corpus.train, strict=True):
        held_out = corpus.val[source.name].tokens if source.val else 0
        say(f"data:      {source.name}: {windows.tokens:,} training and {held_out:,} validation tokens")
    say(f"step:      {cfg.batch_size} x {cfg.seq_len} tokens, {cfg.optimizer}, {cfg.schedule} schedule")


def main(cfg: Settings) -> None:
    with parallel.start(cfg) as world:
        with world.one_first():
            model, corpus = load_model_and_data(cfg, world)
        summarize(cfg, world, model, corpus)
        train(cfg, world, model, corpus)


if __name__ == "__main__":
    launch(main, Settings)
