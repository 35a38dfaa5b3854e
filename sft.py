"""Fine-tune a base model on conversations, so that it answers and stops.

    python sft.py config/sft.py
    python sft.py config/sft_smollm2.py --data=chats.jsonl --lora_rank=16

The base is a run folder, or a Llama, Qwen2 or Qwen3 folder or hub id. --preview=3 shows what is trained.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch

from common import chat, hf, lora, parallel
from common.chat import Chat
from common.console import UserError, say
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.run import Run, RunSettings
from common.sampling import Samples
from common.schedule import lr_factor
from common.scoring import score
from common.settings import launch
from dataset import Conversations, ConversationSettings
from model import Transformer


@dataclass(kw_only=True)
class Settings(RunSettings, lora.LoraSettings, ConversationSettings):
    out_dir: str = "out/sft"
    optimizer: Literal["adamw", "muon", "lion", "adafactor"] = "adamw"
    batch_size: int = 16
    max_steps: int | None = None
    epochs: float | None = 2.0
    warmup_steps: int | None = None
    warmup_ratio: float | None = 0.03
    dropout: float = 0.0  # on the embedding and on what each layer adds
    aux_loss_coef: float = 0.01  # weight of the experts' load-balancing loss
    preview: int = 0  # print this many examples, with the trained tokens in [[ ]], and exit

    LIMITS: ClassVar[dict] = {"dropout": (0, 0.99)}


def train(cfg: Settings, world: World, model: Transformer, data: Conversations, samples: Samples) -> None:
    # Packed batches change their shape at every step, so `auto` does not compile.
    trained = parallel.wrap(model, cfg.compile is True, world)
    optimizer = make_optimizer(model, cfg, fine_tuning=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)

    with Run("sft", cfg, world, data, model, optimizer, scaler) as run:
        run.baseline(lambda: validate(cfg, world, model, data))
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))
            batches = data.batches(step, cfg.batch_size, cfg.micro_batch_size, world)

            # The loss is sum(weight * nll) / sum(weight) over the whole step; outside replies the weight is 0.
            for batch, scale in parallel.accumulate(trained, batches, world):
                with world.autocast():
                    nll, balance = trained(batch.inputs, batch.targets, batch.positions)  # (B, T), ()
                loss, aux_loss = (nll * batch.weights).sum() * scale, balance * scale
                scaler.scale(loss + cfg.aux_loss_coef * aux_loss).backward()
                run.count(batch.tokens)
                run.add(loss=loss)
                if model.config.n_experts:
                    run.add(aux_loss=aux_loss)
            run.record(lr=optimizer.lr, grad_norm=clip_and_step(optimizer, scaler, cfg.grad_clip))

            if run.due(cfg.eval_every):
                run.record(**validate(cfg, world, model, data))
                samples.show(model, cfg, world)


def validate(cfg: Settings, world: World, model: Transformer, data: Conversations) -> dict[str, float]:
    if not len(data.val):
        return {}
    scores = score(model, data.val_batches(cfg.micro_batch_size, world), data.tokenizer, world)
    return {"val_loss": scores["loss"], "val_bpb": scores["bpb"]}


def build_model(cfg: Settings, world: World, base: hf.Stored, talk: Chat, longest: int) -> Transformer:
    vocab_size, seq_len = max(base.config.vocab_size, talk.tokenizer.size), max(base.config.seq_len, longest)
    model = hf.blank(replace(base.config, vocab_size=vocab_size, seq_len=seq_len, dropout=cfg.dropout))
    torch.manual_seed(cfg.seed)
    if cfg.lora_rank:
        # The frozen base takes the precision of the matmuls or, under fp32, that of its file: nothing is lost.
        dtype = base.dtype if world.dtype == torch.float32 else world.dtype
        lora.attach(model, cfg, base.tokenizer.name, dtype, talk.marker_ids)
    lora.freeze(model, cfg.freeze)
    hf.fill(model.to(world.device), base)
    if talk.end_id not in base.tokenizer.stop_ids:
        start_from_end_of_text(model, talk.end_id, base.tokenizer.eos_id)
    model.model.recompute = cfg.activation_checkpointing
    return model


@torch.no_grad()
def start_from_end_of_text(model: Transformer, end_of_turn: int, end_of_text: int) -> None:
    """A base model has learnt never to write the end of a turn, but it knows how a text ends."""
    for layer in (model.model.embed_tokens, model.lm_head):
        if any(parameter.requires_grad for parameter in layer.parameters()):  # frozen means unchanged
            layer.weight[end_of_turn] = layer.weight[end_of_text]


def main(cfg: Settings) -> None:
    if not cfg.init_from:
        raise UserError("no base model: give --init_from=FOLDER or a hub id, or a recipe such as config/sft.py")
    with parallel.start(cfg) as world:
        with world.one_first():
            base = hf.find(cfg.init_from)
        talk = chat.for_training(base.tokenizer)
        data = Conversations(cfg, talk, cfg.seed)
        data.fingerprint += f"-{base.fingerprint}" * bool(cfg.lora_rank)  # adapters resume on the base as it is now
        say(data.report())
        if cfg.preview:
            for index in range(min(cfg.preview, len(data.examples))):
                say(f"--- example {index + 1} ---\n{data.examples.marked(*data.examples[index])}")
            return
        samples = Samples(cfg.sample_prompts, talk.tokenizer, talk)
        train(cfg, world, build_model(cfg, world, base, talk, int(data.examples.lengths.max())), data, samples)


if __name__ == "__main__":
    launch(main, Settings)
