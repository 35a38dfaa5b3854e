"""Making the model to train: new or from a base, with adapters, frozen in part, on its devices."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

import torch

from common import files, hf, kernels, parts, sharding, stand_in
from common.console import UserError, notice
from common.edits import fresh
from common.hf import frozen_dtype
from common.hf_config import default_of, user_fields
from common.lora import adapters, lora, offload
from common.parallel import World
from common.settings import RunSettings
from model import ModelConfig, Transformer
from model_hf import HFConfig

_Settings = TypeVar("_Settings", bound=RunSettings)


class Blueprint(NamedTuple):
    config: ModelConfig
    base: hf.Stored | None = None
    markers: Sequence[int] = ()  # chat tokens, whose rows train under LoRA too

    @classmethod
    def of(cls, base: hf.Stored, longest: int, markers: Sequence[int] = (), **changes: Any) -> "Blueprint":
        """A base, with its context stretched to the longest sequence that it will train on."""
        return cls(replace(base.config, seq_len=max(base.config.seq_len, longest), **changes), base, markers)

    def notice_overruled(self, cfg: RunSettings, shape: Any) -> None:
        """Say which of the settings in the dataclass `shape` the base overrules."""
        for field in fields(shape):
            asked, actual = getattr(cfg, field.name), getattr(self.config, field.name)
            if asked not in (default_of(field), actual):
                notice(f"init_from sets the architecture: {field.name} is {actual}, not {asked}")


def find_base(cfg: RunSettings, t5: bool = False) -> hf.Stored:
    """The model that `init_from` names, with the sliding window and any added fields that the user has set."""
    base = hf.find(str(cfg.init_from), t5, download=not cfg.dry_run)
    if isinstance(base.config, HFConfig):
        return base
    settable = {"sliding_window", "full_layers", *(field.name for field in user_fields())}
    changes = {name: getattr(cfg, name) for name in sorted(settable & cfg.given)}
    for name, value in changes.items():
        if value != getattr(base.config, name):
            notice(f"{cfg.init_from} was trained with {name}={getattr(base.config, name)}, and goes on with {value}")
    return base._replace(config=replace(base.config, **changes))


def settings_for_base(cfg: _Settings, base: hf.Stored) -> _Settings:
    """The settings, with what the base model decides: an adapter's rank, 4-bit weights, or a limit on the context."""
    cfg = cfg.updated(**_lora_settings(cfg, base))
    if cfg.quantize and not cfg.lora_rank:
        raise UserError("4-bit weights cannot be trained, only adapters on them: add --lora_rank=16")
    if cfg.quantize and cfg.zero_stage:
        raise UserError("a 4-bit base cannot be sharded. Set --zero_stage=0, and each process holds all of it")
    if isinstance(base.config, HFConfig):
        return cfg.updated(**_foreign_settings(cfg, base))
    return cfg


def _lora_settings(cfg: RunSettings, base: hf.Stored) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if base.adapter and (cfg.lora_rank or "lora_rank" not in cfg.given):  # with lora_rank=0 it is merged
        changes["lora_rank"] = base.adapter.rank
        notice(f"going on with the adapter {cfg.init_from} on {base.adapter.base_name}, at its own rank and scale")
        if base.adapter.spec.get("lora_dropout"):
            notice(f"its lora_dropout={base.adapter.spec['lora_dropout']} is not used")
    elif cfg.lora_rank and adapters.is_in(first := base.folder / "adapter"):
        original = files.read_json(first / adapters.CONFIG).get("base_model_name_or_path")
        notice(
            f"warning: {cfg.init_from} is a merged model. The new adapter will fit only that, and not {original}. "
            f"To go on training the first adapter, give --init_from={first}"
        )
    if base.is_quantized and changes.get("lora_rank", cfg.lora_rank):
        changes["quantize"] = "nf4"
    return changes


def _foreign_settings(cfg: Any, base: hf.Stored) -> dict[str, Any]:
    changes: dict[str, Any] = {"compile": cfg.compile is True}  # the model check does not cover the compiler
    if (cfg.seq_len or 0) > base.config.seq_len:  # the base may have a table of positions, which cannot be stretched
        notice(f"{cfg.init_from} reads at most {base.config.seq_len:,} tokens, so seq_len is that, not {cfg.seq_len:,}")
        changes["seq_len"] = base.config.seq_len
    return changes


def skeleton(blueprint: Blueprint, cfg: RunSettings, world: World) -> Transformer:
    """The model's shapes and dtypes, without any memory."""
    with torch.device("meta"):
        return _adapt(hf.blank(blueprint.config), blueprint, cfg, world)


def build_model(blueprint: Blueprint, cfg: RunSettings, world: World) -> Any:
    torch.manual_seed(cfg.seed)  # weights start on the CPU, so that a seed gives the same ones on every device
    if blueprint.base:
        with stand_in.without_matrices() if cfg.quantize else nullcontext():
            model = hf.blank(blueprint.config)
    else:
        with world.sharding.while_building() if world.sharding else nullcontext():
            model = hf.new(blueprint.config)
    stand_in.allocate(_adapt(model, blueprint, cfg, world))
    kernels.speed_up(model, world)
    if cfg.offload and offload.is_possible(cfg, world):
        offload.place(model, world)
    else:
        world.place(model)
    if blueprint.base:
        fresh.fill(model, blueprint.base, world.dtype)
    size = blueprint.config.vocab_size
    if cfg.lora_rank and blueprint.base and size > blueprint.base.config.vocab_size:
        notice(f"chat tokens were added: before PEFT loads the adapter, call resize_token_embeddings({size})")
    for module in model.modules():
        if hasattr(module, "recompute"):
            module.recompute = cfg.activation_checkpointing
    return model


def _adapt(model: Any, blueprint: Blueprint, cfg: RunSettings, world: World) -> Any:
    if cfg.lora_rank and (base := blueprint.base):
        lora.attach(model, cfg, base.base_name, frozen_dtype(base, world), list(blueprint.markers), base.adapter)
        model.whole_in_adapter = list(dict.fromkeys([*model.whole_in_adapter, *fresh.names(model, base)]))
        ends = [layer.weight for layer in (parts.embedding(model), parts.head(model))]
        for name, weight in model.named_parameters():
            if name in model.whole_in_adapter and not any(weight is end for end in ends):
                weight.data = torch.empty_like(weight, dtype=torch.float32)
                weight.requires_grad_(True)  # an edit's new parameter would otherwise stay as random as it starts
        if cfg.quantize:
            hf.quantize(model, base)
    lora.freeze(model, cfg.freeze)
    return model


def frozen_model(stored: hf.Stored, world: World, fill: Callable = hf.fill) -> Transformer:
    """A teacher or a reference model. It is sharded like the model that trains."""
    model = hf.blank(stored.config).requires_grad_(False).eval()
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    for weight in parts.large_weights(model) if parts.is_foreign(model) else matrices:
        weight.data = torch.empty_like(weight, dtype=world.dtype)
    kernels.speed_up(model, world)
    world.place(model)
    fill(model, stored)
    vars(model)["is_frozen"] = True  # so a checkpoint need not hold it
    return model


def reference_model(model: Transformer, base: hf.Stored, world: World) -> Transformer:
    """The model that a run started from. Under LoRA that is the model itself, within `lora.switched_off`."""
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    if not lora.attached(model) or trained.intersection(vars(model)["whole_in_adapter"]):
        return frozen_model(base, world, fresh.fill)
    if base.adapter:
        lora.remember_start(model)
    return model


@torch.no_grad()
def copy_token(model: Transformer, source: int, target: int) -> None:
    """Start one token's rows from another's. What the user froze stays as it is."""
    for layer in (parts.embedding(model), parts.head(model)):
        if any(parameter.requires_grad for parameter in layer.parameters()):
            weight = sharding.whole(layer.weight)
            weight[target] = weight[source]
            sharding.assign(layer.weight, weight)
        elif layer is parts.head(model):
            notice("warning: the head is frozen, and this base has never ended a turn: it may not learn to stop")
