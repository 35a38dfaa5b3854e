"""Making a run fit its device, by the settings that change memory and not the experiment."""

import math
from typing import Any

import torch.distributed as dist

from common import devices
from common.console import UserError, notice
from common.memory import GB, USABLE, Footprint

FULL = 0.95  # of the memory: a setting that the user gave stays as long as the plan is below this
# Up to this many times the memory a run may still work, slowly: by swapping, or in the RAM that a driver lends.
FAR_OVER = {"cpu": 1.5, "cuda": 1.5, "mps": 1.7}
SHORTEST = 128  # tokens: a shorter seq_len is never suggested


def is_hopeless(need: Footprint) -> bool:
    """Whether the weights and their optimizer alone are far too large."""
    return need.memory(0).device > FAR_OVER[need.world.device.type] * need.available


def _fitted(need: Footprint) -> Footprint:
    """With the micro-batch filled in and, if memory is short, the ways to save it that the user has not refused."""
    cfg, room = need.cfg, FULL * need.available
    if need.memory(need.longest).device > room and "activation_checkpointing" not in cfg.given:
        need = need.variant(activation_checkpointing=True)
    if need.memory(need.longest).device > room and need.plan.can_offload and "offload" not in cfg.given:
        need = need.variant(offload=True)
    if need.world.device.type != "cpu" and not need.plan.packs and room < math.inf:
        # Chunks of logits cost a GPU more time than small micro-batches do, down to about this many tokens.
        need = need.variant()
        need.chunks_logits = False
        tokens = need.micro_batch_tokens() if cfg.micro_batch_size else max(need.longest, 4096)
        need.chunks_logits = need.memory(tokens).device > USABLE * need.available
    name = "micro_batch_tokens" if need.plan.packs else "micro_batch_size"
    if not getattr(cfg, name) or need.memory(need.micro_batch_tokens()).device > room:
        size = need.fitting_tokens() // (1 if need.plan.packs else need.longest)
        size = min(size, getattr(cfg, name) or size)
        if not need.plan.packs and need.world.compiles(cfg.compile):  # pieces of two sizes would compile twice
            examples = math.ceil(cfg.batch_size / need.world.size)
            size = next((even for even in range(size, size // 4, -1) if examples % even == 0), size)
        need = need.variant(**{name: size})
    if need.plan.group_size and need.rollout_memory(need.rollout_rows()) > room:
        need = need.variant(rollout_batch_size=min(need.fitting_rollout_rows(), cfg.rollout_batch_size))
    return need


def fit(need: Footprint) -> Footprint:
    """Change what must be changed, and say so. Then warn or refuse if the run is still too large."""
    fitted, before = _fitted(need), need.cfg.values()
    changed = {name: value for name, value in fitted.cfg.values().items() if before[name] not in (None, value)}
    if changes := [f"{name}={value}, not {before[name]}" for name, value in changed.items()]:
        notice(f"to fit {need.available / GB:.1f} GB of memory, this run uses {'; '.join(changes)}")
    _judge(fitted)
    return fitted


def _judge(need: Footprint) -> None:
    kind = need.world.device.type
    host, ram = need.peak().host / GB, devices.host_memory() / GB
    if need.cfg.offload and kind != "cpu" and host > ram and not devices.is_absent(need.world.device):
        notice(f"warning: offload needs about {host:.1f} GB of RAM for each process, which has {ram:.1f} GB")
    needed = _needed(need)
    if needed <= need.available:
        return
    problem = f"this run needs about {needed / GB:.1f} GB on each {kind}, which has {need.available / GB:.1f} GB"
    remedies = [_as_flags(need, changes) for changes in _remedies(need)]
    advice = f"It would fit with {', or with '.join(remedies)}" if remedies else "Only a smaller model would fit"
    far_over = needed > FAR_OVER[kind] * need.available
    if far_over and not need.cfg.dry_run:
        raise UserError(f"{problem}. {advice}. To try anyway, give --device_memory={math.ceil(needed / GB)}")
    notice(f"warning: {problem}. {advice}" + (". As it is, a real run would be refused" if far_over else ""))


def _as_flags(need: Footprint, changes: dict[str, Any]) -> str:
    flags = " ".join(f"--{name}={value}" for name, value in changes.items())
    if changes.get("offload"):
        return f"{flags} (on Linux, with {need.variant(**changes).memory(0).host / GB:.0f} GB of RAM)"
    return flags


def _needed(need: Footprint) -> float:
    device, host = need.peak()
    return device + host if need.world.device.type == "cpu" else device


def _fits(need: Footprint, changes: dict[str, Any]) -> bool:
    return _needed(_fitted(need.variant(**changes))) <= FULL * need.available


def _remedies(need: Footprint) -> list[dict[str, Any]]:
    """The changes that each make the run fit or, if there is none, several that do so together."""
    cfg, world = need.cfg, need.world
    changes: list[dict[str, Any]] = []
    if not cfg.activation_checkpointing:
        changes.append({"activation_checkpointing": True})
    if need.plan.base and not cfg.lora_rank:
        changes.append({"lora_rank": 16})
    elif cfg.optimizer != "adafactor" and not cfg.lora_rank:
        changes.append({"optimizer": "adafactor"})
    has_nccl = world.device.type == "cuda" and (devices.is_absent(world.device) or dist.is_nccl_available())
    if has_nccl and not cfg.offload and not cfg.quantize:
        changes.append({"zero_stage": 3, "offload": True})
    elif world.device.type == "cpu" and world.size > 1 and cfg.zero_stage < 3 and not cfg.quantize:
        changes.append({"zero_stage": 3})

    shortest = max(SHORTEST, 2 * cfg.max_new_tokens) if need.plan.group_size else SHORTEST
    powers = (2**power for power in range(need.longest.bit_length(), 0, -1))
    shorter = [{"seq_len": length} for length in powers if shortest <= length < need.longest]

    def first_that_fits(options: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return next(([option] for option in options if _fits(need, option)), [])

    alone = [change for change in changes if _fits(need, change)] + first_that_fits(shorter)
    groups = (need.copies >> halvings for halvings in range(1, need.copies.bit_length() - 1))
    alone += first_that_fits([{"group_size": size} for size in groups])
    if need.plan.base and not cfg.quantize and not cfg.zero_stage:
        in_4_bits = ({} if cfg.lora_rank else {"lora_rank": 16}) | {"quantize": "nf4"}
        if {"lora_rank": 16} not in alone:
            alone = first_that_fits([in_4_bits]) + alone
    together = {name: value for change in changes for name, value in change.items()}
    return alone or first_that_fits([together, *(together | length for length in shorter)])
