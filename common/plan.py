"""Working out what a run will take before it starts: the start-up summary and --dry_run."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from common import devices, files, hf, manifest, model_check
from common.batching import Data
from common.build import Plan
from common.console import UserError, counted, notice, say
from common.files import Json
from common.memory import GB, USABLE, Footprint
from common.optim import describe_groups
from common.parallel import World
from common.schedule import lr_factor, warmup_steps
from common.stored import Stored
from model import ModelConfig


def make_plan(cfg: Any, world: World, data: Data, config: ModelConfig, base: Stored | None, **stage: Any) -> Plan:
    """Check the model, fit the run to the device, and print the summary. `stage` holds further fields of the Plan."""
    if len(set(world.gather([data.fingerprint]))) > 1:
        raise UserError("the processes read different data. Give all the same files, or seed the data function")
    world.suit(config, cfg.dtype)
    plan = Plan(cfg, world, data, config, base, total_steps=cfg.total_steps(len(data)), **stage)
    if plan.packs and (config.n_experts or cfg.compile):  # both need each sequence whole
        plan = replace(plan, cfg=cfg.updated(share_starts=False))
    if isinstance(name := getattr(cfg, "teacher", None), str):
        teacher = hf.find(name, t5=False, download=not cfg.dry_run)
        if teacher.tokenizer.fingerprint != data.tokenizer.fingerprint:
            raise UserError(f"the teacher's vocabulary, {teacher.tokenizer}, is not the student's, {data.tokenizer}")
        plan = replace(plan, teacher=teacher)

    need = Footprint(plan)
    is_hopeless = need.memory(0).device > FAR_OVER[world.device.type] * need.available  # even without activations
    if not devices.is_absent(world.device) and not is_hopeless:
        generates = bool(cfg.sample_prompts or plan.group_size or config.has_encoder)
        model_check.check(config, world, plan.packs, generates, trains_on=data.longest)
        if plan.teacher:
            model_check.check(plan.teacher.config, world, plan.packs, generates=False)
    need = fit(need)

    whole = plan.saved_dtype.itemsize * need.parameters
    checkpoint_bytes = (4 * need.trained if cfg.lora_rank else whole) + need.state_bytes
    model_bytes = 4 * need.trained if cfg.lora_rank and not cfg.merge else whole
    if plan.has_critic:
        checkpoint_bytes += 4 * need.trained + need.state_bytes
        model_bytes *= 2
    plan = replace(plan, cfg=need.cfg, chunks_logits=need.chunks_logits, parameters=need.parameters)
    plan = replace(plan, checkpoint_bytes=checkpoint_bytes, model_bytes=model_bytes)
    if not (config.has_encoder or config.is_foreign):
        plan = replace(plan, flops_per_token=flops_per_token(config, data.mean_tokens, need.trained / need.parameters))
    _describe(plan, need)
    return plan


def _describe(plan: Plan, need: Footprint) -> None:
    cfg, config = plan.cfg, plan.config
    trained = f" ({need.trained:,} trained)" if need.trained < need.parameters else ""
    shape = f"{counted(len(need.model.blocks()), 'layer')} of width {config.dim}, context {config.seq_len:,}"
    shape += f", {config.experts_per_token} of {config.n_experts} experts" if config.n_experts else ""
    shape += f", {config.spec.model_type} through transformers" if config.is_foreign else ""
    shape += ", base in 4 bits" if cfg.quantize else ""
    length = counted(cfg.max_minutes, "minute") if cfg.max_minutes else counted(plan.total_steps, "step")
    if not cfg.max_minutes:
        length += f" ({plan.total_steps * cfg.batch_size / len(plan.data):,.1f} epochs)"
    batch = f"batch {cfg.batch_size}, micro-batches of up to {need.micro_batch_tokens():,} tokens"
    say(f"tokenizer: {plan.data.tokenizer}")
    say(f"model:     {need.parameters:,} parameters{trained}, {shape}")
    say(f"device:    {plan.world}")
    say(f"training:  {length}, {batch}, {cfg.schedule} schedule")
    if cfg.dry_run:
        say(describe_groups(need.optimizer, need.model))  # a real run says this of the optimizer that it makes
        _describe_course(plan, need.optimizer.peak_lr)
        say(f"disk:      {plan.checkpoint_bytes / GB:.2f} GB a checkpoint, {plan.disk_bytes() / GB:.2f} GB in all")
    device, host = (size / GB for size in need.peak())
    besides = f", and another {host:.2f} GB of RAM for each process" if round(host, 2) else ""
    say(f"memory:    {device:.2f} GB on each device{besides}")
    if cfg.dry_run and need.available == math.inf:
        say("           the device is absent, so give its GB as --device_memory to learn whether the run fits")
    elif cfg.dry_run and device <= need.available / GB:
        say(f"           that fits the device's {need.available / GB:.1f} GB")


def _describe_course(plan: Plan, peak_lr: float) -> None:
    cfg, total = plan.cfg, plan.total_steps
    per_step = cfg.batch_size * plan.data.mean_tokens
    if cfg.rates_file and not total:
        raise UserError("under max_minutes the schedule follows the pace. Give --max_steps to see its shape")
    if not total:
        say(f"tokens:    {per_step:,.0f} a step; the number of steps depends on the pace")
        return
    say(f"tokens:    {per_step:,.0f} a step, {total * per_step:,.0f} in all")
    marks = {1, max(1, warmup_steps(total, cfg)), *(math.ceil(total * quarter / 4) for quarter in (1, 2, 3, 4))}
    if cfg.schedule == "wsd":
        marks.add(max(1, total - int(cfg.decay_fraction * total)))
    drawn = sorted({*marks, *range(1, total + 1, max(1, total // 2000))})
    rates = {step: peak_lr * lr_factor(step, total, cfg) for step in drawn}
    say("lr:        " + ", ".join(f"{rates[step]:.3g} at {step:,}" for step in sorted(marks)))
    if cfg.rates_file:
        rows = [{"step": n, "tokens": n * per_step, "lr": rates[n]} for n in drawn]
        with manifest.new_file(Path(cfg.rates_file).expanduser()) as draft:
            files.write_rows(draft, rows)


def flops_per_token(config: ModelConfig, context: float, trained_share: float = 1.0) -> float:
    """Of the matmuls, forward and backward. As in PaLM and nanoGPT, attention counts in full, masked half included."""
    experts = config.experts_per_token + config.n_shared_experts if config.n_experts else 1
    widths = 2 * (config.n_head + config.n_kv_head) * config.head_dim + 3 * experts * config.hidden_dim
    weights = config.dim * (config.n_layer * (widths + config.n_experts) + config.vocab_size)
    return (4 + 2 * trained_share) * weights + 12 * config.n_layer * config.n_head * config.head_dim * context


FULL = 0.95  # of the memory: a setting that the user gave stays as long as the plan is below this
# Up to this many times the memory a run may still work, slowly: by swapping, or in the RAM that a driver lends.
FAR_OVER = {"cpu": 1.5, "cuda": 1.5, "mps": 1.7}
SHORTEST = 128  # tokens: a shorter seq_len is never suggested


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


def _as_flags(need: Footprint, changes: Json) -> str:
    flags = " ".join(f"--{name}={value}" for name, value in changes.items())
    if changes.get("offload"):
        return f"{flags} (on Linux, with {need.variant(**changes).memory(0).host / GB:.0f} GB of RAM)"
    return flags


def _needed(need: Footprint) -> float:
    device, host = need.peak()
    return device + host if need.world.device.type == "cpu" else device


def _remedies(need: Footprint) -> list[Json]:
    """The changes that each make the run fit or, if there is none, several that do so together."""
    cfg, world = need.cfg, need.world
    changes: list[Json] = []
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

    def first_that_fits(options: list[Json]) -> list[Json]:
        fitting = ([one] for one in options if _needed(_fitted(need.variant(**one))) <= FULL * need.available)
        return next(fitting, [])

    alone = [change for change in changes if first_that_fits([change])] + first_that_fits(shorter)
    groups = (need.copies >> halvings for halvings in range(1, need.copies.bit_length() - 1))
    alone += first_that_fits([{"group_size": size} for size in groups])
    if need.plan.base and not cfg.quantize and not cfg.zero_stage:
        in_4_bits = ({} if cfg.lora_rank else {"lora_rank": 16}) | {"quantize": "nf4"}
        if {"lora_rank": 16} not in alone:
            alone = first_that_fits([in_4_bits]) + alone
    together = {name: value for change in changes for name, value in change.items()}
    return alone or first_that_fits([together, *(together | length for length in shorter)])
