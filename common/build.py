"""The plan of a run, and from it the model to train: new or from a base, with adapters, on its devices."""

import fnmatch
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import nn

from common import hf, stand_in, tensors
from common.batching import Data
from common.console import UserError, notice
from common.hf_config import user_fields
from common.parallel import World
from common.sampling import use_few_row_matmuls
from common.settings import RunSettings
from common.stored import Stored
from common.tokenizer import Tokenizer

_Settings = TypeVar("_Settings", bound=RunSettings)


@dataclass(frozen=True)
class Plan:
    """A run before any weight exists. The script gives the first fields, and `make_plan` works out the rest."""

    cfg: Any  # after `make_plan`, a copy of the settings in which those that save memory suit the device
    world: World
    data: Data
    config: Any  # of the model
    base: Any = None  # the Stored model that the run starts from
    markers: Sequence[int] = ()  # chat tokens, whose rows train under LoRA too
    packs: bool = False  # examples differ in length, and share rows
    group_size: int = 0  # completions that are sampled for each example; 0: the stage samples none
    has_reference: bool = False  # the stage also runs the model that it started from
    has_critic: bool = False
    phase_ends: Sequence[float] = ()  # fractions of the run at which the model's inputs change their shape
    chats: bool = False  # the trained model answers in turns

    teacher: Stored | None = None
    chunks_logits: bool = True
    total_steps: int = 0  # 0 under max_minutes, where only the run itself can tell
    parameters: int = 0
    checkpoint_bytes: int = 0
    model_bytes: int = 0
    flops_per_token: float | None = None

    @property
    def micro_batch_size(self) -> int | None:
        return self.cfg.micro_batch_size

    @property
    def saved_dtype(self) -> torch.dtype:
        return self.base.dtype if self.cfg.lora_rank and self.cfg.merge is True else torch.float32

    def disk_bytes(self) -> int:
        """The most that the run folder holds: a new checkpoint or best model is whole before an old one goes."""
        cfg = self.cfg
        is_known = self.total_steps and not cfg.save_minutes
        saves = math.ceil(self.total_steps / (cfg.save_every or self.total_steps)) if is_known else math.inf
        checkpoints = min(saves, cfg.keep_last + 1 if cfg.keep_last else math.inf)
        count = len(cfg.keep_steps) + (2 if checkpoints == math.inf else int(checkpoints))
        return count * self.checkpoint_bytes + 2 * self.model_bytes

    @property
    def can_offload(self) -> bool:
        """Of a 4-bit base. On a Mac or a CPU it is all one memory, and DDP wants every parameter on the GPU."""
        return bool(self.cfg.quantize) and self.world.device.type == "cuda" and self.world.size == 1


def with_base(cfg: _Settings, world: World, shape: Any = None, t5: bool = False) -> tuple[_Settings, Any]:
    """The Stored model that `init_from` names, if any, and the settings with what that decides.

    It overrules the settings in the dataclass `shape`, but for a sliding window and the fields that an edit has added.
    """
    if not cfg.init_from:
        return cfg, None
    with world.one_first():  # one process downloads, and the others find it done
        base = hf.find(cfg.init_from, t5, download=not cfg.dry_run)
    settable = {"sliding_window", "full_layers", *(field.name for field in user_fields())}
    overruled = {field.name for field in fields(shape)} if shape else set()
    for name in sorted(cfg.given & (settable | overruled)):
        asked, actual = getattr(cfg, name), getattr(base.config, name)
        if asked != actual and name in settable and not base.config.is_foreign:
            notice(f"{cfg.init_from} was trained with {name}={actual}, and goes on with {asked}")
            base = base._replace(config=replace(base.config, **{name: asked}))
        elif asked != actual:
            cfg.pass_over([name], f"init_from sets the architecture, in which {name} is {actual}")
    return _suited(cfg, base), base


def _suited(cfg: _Settings, base: Stored) -> _Settings:
    """With an adapter's rank, 4-bit weights, or a limit on the context."""
    if base.adapter and (cfg.lora_rank or "lora_rank" not in cfg.given):  # with lora_rank=0 it is merged
        cfg = cfg.updated(lora_rank=base.adapter.rank)
        notice(f"going on with the adapter {cfg.init_from} on {base.adapter.base_name}, at its own rank and scale")
        if base.adapter.spec.get("lora_dropout"):
            notice(f"its lora_dropout={base.adapter.spec['lora_dropout']} is not used")
    elif cfg.lora_rank and (first := base.folder / "adapter").is_dir():
        advice = f"To go on training its own adapter, give --init_from={first}"
        notice(f"{cfg.init_from} is a merged model, so the new adapter will fit only that. {advice}")
    if base.is_quantized and cfg.lora_rank:
        cfg = cfg.updated(quantize="nf4")
    if cfg.quantize and not cfg.lora_rank:
        raise UserError("4-bit weights cannot be trained, only adapters on them: add --lora_rank=16")
    if cfg.quantize and cfg.zero_stage:
        raise UserError("a 4-bit base cannot be sharded. Set --zero_stage=0, and each process holds all of it")
    if not base.config.is_foreign:
        return cfg
    seq_len, context = cfg.values()["seq_len"], base.config.seq_len
    if seq_len and seq_len > context:  # the base may have a table of positions, which cannot be stretched
        cfg.pass_over(["seq_len"], f"{cfg.init_from} reads at most {context:,} tokens")
        cfg = cfg.updated(seq_len=context)
    return cfg.updated(compile=cfg.compile is True)  # the model check does not cover the compiler


def config_of(base: Stored, longest: int, **changes: Any) -> Any:
    """A base's config, with its context stretched to the longest sequence that it will train on."""
    return replace(base.config, seq_len=max(base.config.seq_len, longest), **changes)


def given_tokenizer(cfg: Any, base: Stored | None) -> Tokenizer | None:
    """That of the base or, for a new student, of its teacher."""
    if base:
        return base.tokenizer
    return hf.find(cfg.teacher, download=False).tokenizer if isinstance(cfg.teacher, str) else None


def blank(plan: Plan) -> Any:
    """The model with its adapters and frozen parts. Its weights are still to be read."""
    if plan.cfg.lora_rank:
        from common.lora import lora

        model = lora.blank(plan.base, replace(plan.config), plan.cfg, plan.world.dtype, plan.markers)
    else:
        model = stand_in.blank(replace(plan.config))
    return _freeze(model, plan.cfg.freeze)


def build_model(plan: Plan) -> Any:
    cfg, world, base = plan.cfg, plan.world, plan.base
    torch.manual_seed(cfg.seed)  # weights start on the CPU, so that a seed gives the same ones on every device
    if base:
        model = blank(plan)
    else:
        with world.sharding.while_building() if world.sharding else nullcontext():
            model = _freeze(replace(plan.config).build(), cfg.freeze)
    if cfg.offload and plan.can_offload:
        from common.lora import offload

        offload.place(model, world)
    else:
        world.place(model)
    if base:
        hf.fill(model, base, start_new_weights(model, base), world.dtype)
        if hf.computes_otherwise(model, base.top_folder):
            notice(f"{cfg.init_from} was trained with another model.py. This run takes its weights into today's model")
    if cfg.lora_rank and (size := plan.config.vocab_size) > base.config.vocab_size:
        notice(f"chat tokens were added: before PEFT loads the adapter, call resize_token_embeddings({size})")
    for module in model.modules():
        if hasattr(module, "recompute"):
            module.recompute = cfg.activation_checkpointing
    model.switched_off, model.chunks_logits = world.switched_off, plan.chunks_logits
    use_few_row_matmuls(model)
    return model


def start_new_weights(model: Any, base: Stored) -> list[str]:
    """Initialize the weights that an edit has added to the base, and return their names."""
    if not stand_in.is_edited(model.config):
        return []
    from common.edits import fresh

    return fresh.start(model, base)


def _freeze(model: nn.Module, patterns: list[str]) -> Any:
    named = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = fnmatch.filter(named, f"*{pattern}*")
        if not matches:
            raise UserError(f"freeze: '{pattern}' matches no parameter. They have names like {', '.join([*named][:3])}")
        for name in matches:
            named[name].requires_grad_(False)
    if not tensors.trained(model):
        raise UserError(f"freeze={patterns} leaves nothing to train")
    return model


def load_teacher(plan: Plan) -> Any:
    """The model or the function that `teacher` names, if any."""
    if not plan.teacher:
        return plan.cfg.teacher
    model = frozen_model(plan.teacher, plan.world)
    hf.check_code(model, plan.teacher.top_folder, plan.cfg.allow_changed_code)
    return model


def frozen_model(stored: Stored, world: World, is_base: bool = False) -> Any:
    """A teacher or a reference model. It is sharded like the model that trains."""
    with torch.random.fork_rng(devices=[]):
        model = stand_in.blank(stored.config).requires_grad_(False).eval()
    for weight in hf.large_weights(model):
        weight.data = torch.empty_like(weight, dtype=world.dtype)
    world.place(model)
    hf.fill(model, stored, start_new_weights(model, stored) if is_base else ())
    model.switched_off = world.switched_off
    return model
