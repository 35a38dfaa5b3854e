"""Fine-tune a base model on conversations, so that it answers and stops.

    python sft.py config/sft.py
    python sft.py config/sft_smollm2.py --data=chats.jsonl --lora_rank=16
    python sft.py config/vision.py --data=pictures.jsonl

The base is a run folder, an adapter, or any causal model's folder or hub id. --preview=3 shows what is trained.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch

from common import parallel
from common.build import Blueprint, build_model, copy_token, find_base, settings_for_base
from common.chat import chat
from common.chat.dataset import Conversations, ConversationSettings, context_of
from common.chat.images import Gallery, VisionSettings, with_vision
from common.chat.markers import untrained_markers
from common.chat.template import TemplateSettings
from common.chat.tuning import TuneSettings
from common.cli import launch
from common.console import UserError, notice, say
from common.losses import add_up
from common.objective import Objective
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.plan import Plan
from common.run import Run
from common.sampling import Samples
from common.schedule import lr_factor
from common.scoring import score
from common.settings import ObjectiveSettings
from model import Transformer


@dataclass(kw_only=True)
class Settings(TuneSettings, ObjectiveSettings, VisionSettings, TemplateSettings, ConversationSettings):
    out_dir: str = "out/sft"
    epochs: float | None = 2.0
    dropout: float = 0.0  # dropout on the embedding and on each layer's output
    preview: int = 0  # print this many examples, with the trained tokens in [[ ]], and exit
    projector_only: bool = False  # with a vision_tower: freeze the language model

    MAIN: ClassVar = ["init_from", "data", "out_dir", "system", "preview", "epochs"]
    MAIN += ["batch_size", "lr", "lora_rank", "quantize", "val_fraction", "dry_run"]

    def __post_init__(self) -> None:
        super().__post_init__()
        if callable(self.teacher):  # a function is given plain rows, one conversation each
            self.derive(packing=False)
        if self.projector_only:
            self.derive(freeze=[*self.freeze, "model.", "lm_head"])


def train(
    cfg: Settings, world: World, plan: Plan, model: Transformer, data: Conversations, objective: Objective
) -> None:
    trained = parallel.wrap(model, cfg.compile, world)
    optimizer = make_optimizer(model, cfg, fine_tuning=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    samples = Samples(cfg.sample_prompts, data.tokenizer, data.examples.chat)

    def add_gradients(step: int) -> None:
        batches = objective.weigh(data.batches(step, cfg.batch_size, world))
        # The loss is sum(weight * nll) / sum(weight) over the whole step; outside replies the weight is 0.
        for batch, scale in parallel.accumulate(trained, batches, world):
            with world.autocast():
                measure = objective.measure(batch)  # cross-entropy or, with a teacher, its mix with the soft loss
                losses, further = trained(batch.inputs, batch.targets, batch.packing, measure=measure)  # (B, T)
            loss = (losses * batch.weights).sum() * scale
            extra, by_name = add_up(further, scale, cfg.aux_loss_coef)  # the experts' balance, or losses of your own
            scaler.scale(loss + extra).backward()
            run.count(batch.tokens)
            run.add(loss=loss, **by_name)

    with Run("sft", plan, model, optimizer, scaler) as run:
        run.baseline(lambda: validate(world, model, data))
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))
            run.retry(add_gradients, step)  # in smaller micro-batches, if the device runs out of memory
            run.record(lr=optimizer.lr, grad_norm=clip_and_step(optimizer, scaler, cfg.grad_clip))

            if run.due(cfg.eval_every):
                run.record(**validate(world, model, data))
                samples.show(model, cfg, world)


def validate(world: World, model: Transformer, data: Conversations) -> dict[str, float]:
    if not len(data.val):
        return {}
    scores = score(model, data.val_batches(world), data.tokenizer, world)
    return {"val_loss": scores["loss"], "val_bpb": scores["bpb"]}


def main(cfg: Settings) -> None:
    with parallel.start(cfg) as world:
        with world.one_first():
            base = find_base(cfg)
            base = base._replace(config=with_vision(base.config, cfg))
        cfg = settings_for_base(cfg, base)
        talk = chat.for_training(base.tokenizer, cfg)
        talk.gallery = Gallery.of(base.config)
        if cfg.projector_only and not talk.gallery:
            raise UserError("projector_only needs a projector: add --vision_tower=facebook/dinov2-small")
        if cfg.teacher and talk.gallery:
            raise UserError("a teacher cannot read pictures: set --teacher=None")
        data = Conversations(cfg, talk, cfg.seed, context=context_of(base.config))
        say(data.report())
        if talk.gallery:
            say(f"pictures:  {len(talk.gallery.numbers):,}, of {talk.gallery.config.image_tokens} tokens each")
            if not talk.gallery.numbers and (cfg.vision_tower or cfg.projector_only):
                raise UserError(f"no row of {data.name} shows a picture. Name the column with --image_field")
        if cfg.preview:
            say(data.examples.preview(cfg.preview))
            return

        vocab_size = max(base.config.vocab_size, 1 + max(talk.marker_ids))
        markers = untrained_markers(cfg, base, talk)
        blueprint = Blueprint.of(base, data.longest, markers, vocab_size=vocab_size, dropout=cfg.dropout)
        plan = Plan(blueprint, cfg, world, data)
        objective = Objective(cfg, plan, talk.tokenizer)
        plan.settle()  # the micro-batch size, and what else the memory calls for
        new_to_chat = talk.end_id not in base.tokenizer.stop_ids
        if new_to_chat and 0 < plan.total_steps < 25:
            notice(f"warning: a base model hardly learns to chat in {plan.total_steps} steps. Raise --epochs")
        if cfg.dry_run:
            return

        model = build_model(blueprint, cfg, world)
        if talk.gallery:
            model.features = talk.gallery.features(world.device, cfg.cache_dir)
        if new_to_chat:
            # A base model has learnt never to write the end of a turn, but it knows how a text ends.
            copy_token(model, base.tokenizer.eos_id, talk.end_id)
        train(cfg, world, plan, model, data, objective)


if __name__ == "__main__":
    launch(main, Settings)
