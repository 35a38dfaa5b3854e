"""Making a run fit its device, by the settings that change memory and not the experiment."""

import math
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from common import devices
from common.chat.packing import PackSettings
from common.console import UserError, notice
from common.lora import offload
from common.memory import GB, Footprint
from common.rl.rollouts import RolloutSettings

FULL = 0.95  # of the memory: a setting that the user gave stays as long as the plan is below this
# Up to this many times the memory a run may still work, slowly: by swapping, or in the RAM that a driver lends.
FAR_OVER = {"cpu": 1.5, "cuda": 1.5, "mps": 1.7}
SHORTEST = 128  # tokens: a shorter seq_len is never suggested


def is_hopeless(plan: Footprint) -> bool:
    """Whether the weights and their optimizer alone are far too large."""
    return plan.memory(0).device > FAR_OVER[plan.world.device.type] * plan.available


def choose(plan: Footprint) -> Iterator[tuple[str, Any]]:
    """Each setting that must be filled in or changed. The caller sets it before the next is chosen."""
    cfg, room = plan.cfg, FULL * plan.available
    refused = "activation_checkpointing" in cfg.given
    if plan.memory(plan.longest).device > room and not (cfg.activation_checkpointing or refused):
        yield "activation_checkpointing", True
    if plan.memory(plan.longest).device > room and offload.is_possible(cfg, plan.world) and "offload" not in cfg.given:
        yield "offload", True
    name = "micro_batch_tokens" if isinstance(cfg, PackSettings) else "micro_batch_size"
    if not getattr(cfg, name) or plan.memory(plan.micro_batch_tokens()).device > room:
        tokens = plan.fitting_tokens()
        size = tokens if isinstance(cfg, PackSettings) else tokens // plan.longest
        yield name, min(size, getattr(cfg, name) or size)
    if isinstance(cfg, RolloutSettings) and plan.rollout_memory(plan.rollout_rows()) > room:
        yield "rollout_batch_size", min(plan.fitting_rollout_rows(), cfg.rollout_batch_size)


def fit(plan: Footprint) -> None:
    """Change what must be changed, and say so. Then warn or refuse if the run is still too large."""
    changes = []
    for name, value in choose(plan):
        before = getattr(plan.cfg, name)
        plan.cfg.derive(**{name: value})
        if before not in (None, value):
            changes.append(f"{name}={value}, not {before}")
    if changes:
        notice(f"to fit {plan.available / GB:.1f} GB of memory, this run uses {'; '.join(changes)}")
    _judge(plan)


def _judge(plan: Footprint) -> None:
    kind = plan.world.device.type
    host, ram = plan.peak().host / GB, devices.host_memory() / GB
    if plan.cfg.offload and kind != "cpu" and host > ram and not devices.is_absent(plan.world.device):
        notice(f"warning: offload needs about {host:.1f} GB of RAM for each process, which has {ram:.1f} GB")
    needed = _needed(plan)
    if needed <= plan.available:
        return
    problem = f"this run needs about {needed / GB:.1f} GB on each {kind}, which has {plan.available / GB:.1f} GB"
    remedies = [_as_flags(plan, changes) for changes in _remedies(plan)]
    advice = f"It would fit with {', or with '.join(remedies)}" if remedies else "Only a smaller model would fit"
    far_over = needed > FAR_OVER[kind] * plan.available
    if far_over and not plan.cfg.dry_run:
        raise UserError(f"{problem}. {advice}. To try anyway, give --device_memory={math.ceil(needed / GB)}")
    notice(f"warning: {problem}. {advice}" + (". As it is, a real run would be refused" if far_over else ""))


def _as_flags(plan: Footprint, changes: dict[str, Any]) -> str:
    flags = " ".join(f"--{name}={value}" for name, value in changes.items())
    if changes.get("offload"):
        return f"{flags} (on Linux, with {plan.variant(changes).memory(0).host / GB:.0f} GB of RAM)"
    return flags


def _needed(plan: Footprint) -> float:
    device, host = plan.peak()
    return device + host if plan.world.device.type == "cpu" else device


def _fits(plan: Footprint, changes: dict[str, Any]) -> bool:
    variant = plan.variant(changes)
    for name, value in choose(variant):
        variant.cfg.derive(**{name: value})
    return _needed(variant) <= FULL * plan.available


def _remedies(plan: Footprint) -> list[dict[str, Any]]:
    """The changes that each make the run fit or, if there is none, several that do so together."""
    cfg, world = plan.cfg, plan.world
    changes: list[dict[str, Any]] = []
    if not cfg.activation_checkpointing:
        changes.append({"activation_checkpointing": True})
    if plan.base and not cfg.lora_rank:
        changes.append({"lora_rank": 16})
    elif cfg.optimizer != "adafactor" and not cfg.lora_rank:
        changes.append({"optimizer": "adafactor"})
    has_nccl = world.device.type == "cuda" and (devices.is_absent(world.device) or dist.is_nccl_available())
    if has_nccl and not cfg.offload and not cfg.quantize:
        changes.append({"zero_stage": 3, "offload": True})
    elif world.device.type == "cpu" and world.size > 1 and cfg.zero_stage < 3 and not cfg.quantize:
        changes.append({"zero_stage": 3})

    shortest = max(SHORTEST, 2 * cfg.max_new_tokens) if isinstance(cfg, RolloutSettings) else SHORTEST
    powers = (2**power for power in range(plan.longest.bit_length(), 0, -1))
    shorter = [{"seq_len": length} for length in powers if shortest <= length < plan.longest]

    def first_that_fits(options: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return next(([option] for option in options if _fits(plan, option)), [])

    alone = [change for change in changes if _fits(plan, change)] + first_that_fits(shorter)
    groups = (plan.copies >> halvings for halvings in range(1, plan.copies.bit_length() - 1))
    alone += first_that_fits([{"group_size": size} for size in groups])
    if plan.base and not cfg.quantize and not cfg.zero_stage:
        in_4_bits = ({} if cfg.lora_rank else {"lora_rank": 16}) | {"quantize": "nf4"}
        if {"lora_rank": 16} not in alone:
            alone = first_that_fits([in_4_bits]) + alone
    together = {name: value for change in changes for name, value in change.items()}
    return alone or first_that_fits([together, *(together | length for length in shorter)])
