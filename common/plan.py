"""Working out what a run will take before it starts: the start-up summary and --dry_run."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import devices, files, fitting, hf, manifest, model_check
from common.batching import Data
from common.build import Plan
from common.console import UserError, counted, say
from common.memory import GB, Footprint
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
        teacher = hf.find(name, download=not cfg.dry_run)
        if teacher.tokenizer.fingerprint != data.tokenizer.fingerprint:
            raise UserError(f"the teacher's vocabulary, {teacher.tokenizer}, is not the student's, {data.tokenizer}")
        plan = replace(plan, teacher=teacher)

    need = Footprint(plan)
    if not devices.is_absent(world.device) and not fitting.is_hopeless(need):
        generates = bool(cfg.sample_prompts or plan.group_size or config.has_encoder)
        model_check.check(config, world, plan.packs, generates, trains_on=data.longest)
        if plan.teacher:
            model_check.check(plan.teacher.config, world, plan.packs, generates=False)
    need = fitting.fit(need)

    whole = plan.saved_dtype.itemsize * need.parameters
    checkpoint_bytes = (4 * need.trained if cfg.lora_rank else whole) + need.state_bytes
    model_bytes = 4 * need.trained if cfg.lora_rank and not cfg.merge else whole
    if plan.has_critic:
        checkpoint_bytes += 4 * need.trained + need.state_bytes
        model_bytes *= 2
    plan = replace(plan, cfg=need.cfg, chunks_logits=need.chunks_logits)
    plan = replace(plan, parameters=need.parameters, checkpoint_bytes=checkpoint_bytes, model_bytes=model_bytes)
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
    epochs = total * cfg.batch_size / len(plan.data)
    say(f"tokens:    {per_step:,.0f} a step, {total * per_step:,.0f} in all, {epochs:.2f} epochs")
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
