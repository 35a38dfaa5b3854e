"""Fine-tune a base model on conversations, so that it answers and stops.

    python sft.py config/sft.py
    python sft.py config/sft_smollm2.py --data=chats.jsonl --lora_rank=16
    python sft.py config/vision.py --data=pictures.jsonl

The base is a run folder, an adapter, or any causal model's folder or hub id. --preview=3 shows what is trained.
"""

from dataclasses import dataclass

import common  # noqa: F401  # isort: skip  (it reads the code at once, before the slow import of torch)

import torch

from common import build, objective, parallel
from common.build import Plan
from common.chat import chat, tuning
from common.chat.dataset import Conversations, ConversationSettings, context_of
from common.chat.images import Gallery, VisionSettings, with_vision
from common.chat.retention import Retention
from common.chat.template import TemplateSettings
from common.console import UserError, notice, say
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.plan import make_plan
from common.run import Run, launch
from common.sampling import show_samples
from common.schedule import lr_factor
from common.settings import ObjectiveSettings
from model import Measure, Transformer, nll


@dataclass
class Settings(tuning.TuneSettings, ObjectiveSettings, VisionSettings, TemplateSettings, ConversationSettings):
    out_dir: str = "out/sft"
    epochs: float | None = None  # passes over the data; None: 2, unless max_steps or max_minutes is set
    # lengthen a run in epochs to this many steps; None: 60 in sft.py, unless you give the length
    min_steps: int | None = None  # type: ignore[assignment]
    dropout: float = 0.0  # dropout on the embedding and on each layer's output
    retain: float = 0.0  # how strongly to hold a chat model to its base on general prompts, such as 0.1; 0: not at all
    preview: int = 0  # print this many examples, with the trained tokens in [[ ]], and exit
    projector_only: bool = False  # with a vision_tower: freeze the language model

    MAIN = ["init_from", "data", "out_dir", "system", "preview", "epochs", "max_steps"]
    MAIN += ["batch_size", "lr", "retain", "lora_rank", "quantize", "val_fraction", "dry_run"]

    def __post_init__(self) -> None:
        has_length = (self.max_steps, self.epochs, self.max_minutes) != (None, None, None)
        if not has_length:
            self.derive(epochs=2.0)
        if self.min_steps is None:  # two epochs of a hundred rows are 10 steps, too few to learn a task
            self.derive(min_steps=0 if has_length else 60)
        super().__post_init__()
        if callable(self.teacher):  # a function is given plain rows, one conversation each
            self.derive(packing=False)
        if self.projector_only:
            self.derive(freeze=[*self.freeze, "model.", "lm_head"])


def main(cfg: Settings, world: World) -> None:
    # The base model's description, the conversations in its chat format, and a plan. No weights yet.
    cfg, base = build.with_base(cfg, world)
    with world.one_first():
        base = base._replace(config=with_vision(base.config, cfg))
    chat_format = chat.for_training(base.tokenizer, cfg)  # it adds chat tokens to a base that has none
    gallery = chat_format.gallery = Gallery.of(base.config)
    data = Conversations(cfg, chat_format, cfg.seed, context=context_of(base.config))
    say(data.report())
    check_pictures(cfg, gallery, data)
    if cfg.preview:
        say(data.examples.preview(cfg.preview))
        return
    vocab_size = max(base.config.vocab_size, 1 + max(chat_format.marker_ids))
    config = build.config_of(base, data.longest, vocab_size=vocab_size, dropout=cfg.dropout)
    markers = tuning.untrained_markers(cfg, base, chat_format)
    plan = make_plan(cfg, world, data, config, base, markers=markers, packs=True, chats=True)
    token_weights = objective.token_weights(cfg, data.tokenizer)
    prompts = tuning.sample_prompts(cfg, chat_format)
    is_new_to_chat = chat_format.end_id not in base.tokenizer.stop_ids
    if is_new_to_chat and 0 < plan.total_steps < 25:
        notice(f"warning: a base model hardly learns to chat in {plan.total_steps} steps. Raise --epochs")
    if is_new_to_chat:
        cfg.pass_over(["retain"], f"{cfg.init_from} does not chat in this format yet, and so has no replies to keep")
    if cfg.dry_run:
        return

    # The model and its optimizer.
    model = build.build_model(plan)
    if gallery:
        model.features = gallery.features(world.device, cfg.cache_dir)
    if is_new_to_chat:  # a base model has learnt never to write the end of a turn, but it knows how a text ends
        tuning.copy_token(model, base.tokenizer.eos_id, chat_format.end_id)
    retains = bool(cfg.retain) and not is_new_to_chat
    if retains and vocab_size == base.config.vocab_size:  # Adam would lower every token that the rows do not have
        model.embedding.weight.requires_grad_(False)
        model.head.weight.requires_grad_(False)
    teacher = build.load_teacher(plan)
    trained = parallel.wrap(model, cfg.compile, world)  # compiled, then under DDP
    optimizer = make_optimizer(model, cfg, fine_tuning=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)

    with Run("sft", plan, model, optimizer, scaler) as run:
        run.baseline(lambda: validate(plan, model, data))
        general = Retention(model, chat_format, plan) if retains and not run.finished else None
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))
            batches = objective.weigh(data.batches(run.take(cfg.batch_size), plan), token_weights)

            # The loss is sum(weight * nll) / sum(weight) over the whole step; outside replies the weight is 0.
            for batch, scale in parallel.accumulate(trained, batches, world):
                with world.autocast():
                    measure: Measure = nll
                    if teacher:
                        measure = objective.distillation(teacher, batch, cfg, data.tokenizer.size)
                    losses, aux_losses = trained(batch.inputs, batch.targets, batch.packing, measure=measure)  # (B, T)
                loss = (losses * batch.weights).sum() * scale
                aux_loss, aux_metrics = objective.add_up(aux_losses, scale, cfg.aux_loss_coef)  # the experts' balance
                scaler.scale(loss + aux_loss).backward()
                run.add(batch.tokens, loss=loss, **aux_metrics)

            # With `retain`, the loss has a second term: the KL from the base, over its replies to general prompts.
            if general:
                for batch, scale in parallel.accumulate(trained, general.at(step), world):
                    with world.autocast():
                        kl, _ = trained(batch.inputs, batch.targets, batch.packing, measure=general.kl(batch))  # (B, T)
                    scaler.scale(cfg.retain * kl.sum() * scale).backward()
                    run.add(batch.tokens, retain_kl=kl.sum() * scale)

            grad_norm = clip_and_step(optimizer, scaler, cfg.grad_clip)
            run.record(lr=optimizer.lr, grad_norm=grad_norm)

            if run.due(cfg.eval_every):
                run.record(**validate(plan, model, data))
                show_samples(plan, model, prompts)


def validate(plan: Plan, model: Transformer, data: Conversations) -> dict[str, float]:
    if not len(data.val):
        return {}
    scores = objective.score(model, data.val_batches(plan), data.tokenizer, plan.world)
    return {"val_loss": scores["loss"], "val_bpb": scores["bpb"]}


def check_pictures(cfg: Settings, gallery: Gallery | None, data: Conversations) -> None:
    if not gallery:
        if cfg.projector_only:
            raise UserError("projector_only needs a projector: add --vision_tower=facebook/dinov2-small")
        return
    if cfg.teacher:
        raise UserError("a teacher cannot read pictures: set --teacher=None")
    if not gallery.numbers and (cfg.vision_tower or cfg.projector_only):
        raise UserError(f"no row of {data.name} shows a picture. Name the column with --image_field")
    say(f"pictures:  {len(gallery.numbers):,}, of {gallery.config.image_tokens} tokens each")


if __name__ == "__main__":
    launch(main, Settings)
