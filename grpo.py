"""Group relative policy optimization: sample a group of completions for each prompt, and favour its better ones.

    python pretrain.py config/arithmetic.py && python grpo.py config/grpo.py
    python grpo.py config/grpo_gsm8k.py --data=gsm8k-train.jsonl

The reward is a function in the config file. A step is one rollout of `batch_size` prompts, and its updates.
With `tools`, a completion may call them over several turns. With a `teacher`, this is on-policy distillation.
"""

from dataclasses import dataclass
from typing import Literal

import common  # noqa: F401  # isort: skip  (it reads the code at once, before the slow import of torch)

import torch
from torch import Tensor

from common import build, objective, parallel
from common.batching import Batch
from common.chat import tuning
from common.console import UserError, say
from common.lora import lora
from common.optim import clip_and_step, make_optimizer
from common.plan import make_plan
from common.rl.rollouts import Prompts, Rollout, RolloutSettings, clipped_loss, reference_model
from common.rl.stalls import Stall
from common.run import Run, launch
from common.sampling import show_samples
from common.schedule import lr_factor


@dataclass
class Settings(RolloutSettings):
    out_dir: str = "out/grpo"
    group_size: int = 8  # completions to sample for each prompt
    scale_rewards: bool = True  # divide advantages by their group's standard deviation; Dr. GRPO does not
    kl_coef: float = 0.0  # weight of the KL penalty against the starting model; 0 needs no reference model
    updates_per_rollout: int = 1  # optimizer steps on each rollout
    # one probability ratio for each token, or for each completion as in GSPO
    ratio: Literal["token", "sequence"] = "token"
    # average the loss per completion (grpo), per token (bnpo), or over a fixed length (dr_grpo)
    reduction: Literal["grpo", "bnpo", "dr_grpo"] = "bnpo"
    teacher: str | None = None  # a model folder or hub id to distill from, on the student's own samples
    teacher_coef: float = 1.0  # weight of the teacher's log-ratio in the advantage

    MAIN = ["init_from", "data", "reward", "out_dir", "max_steps", "batch_size"]
    MAIN += ["group_size", "max_new_tokens", "lr", "kl_coef", "lora_rank", "preview"]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size == 1 and (self.is_rewarded or not self.teacher):
            raise UserError("group_size must be at least 2, since a reward counts only against others of its group")


def group_advantages(rewards: Tensor, cfg: Settings) -> Tensor:
    """Shao et al. 2024: (reward - mean) / std within each group. A group of equal rewards gets zeros."""
    groups = rewards.double().view(-1, cfg.group_size)
    centred = groups - groups.mean(dim=1, keepdim=True)
    centred[(groups == groups[:, :1]).all(dim=1)] = 0  # exactly, whatever the rounding of the mean
    if cfg.scale_rewards and cfg.group_size > 1:
        centred /= groups.std(dim=1, keepdim=True) + 1e-4
    return centred.flatten().float()


def worth_training(advantages: Tensor, rollout: Rollout, cfg: Settings) -> list[int]:
    """A completion without an advantage has no gradient, and needs no pass. One stays, so that a step is made."""
    if cfg.kl_coef or cfg.teacher:
        return list(range(len(advantages)))
    return advantages.nonzero()[:, 0].tolist() or [int(rollout.lengths.argmin())]


def token_weights(lengths: Tensor, cfg: Settings) -> Tensor:
    """For each completion, what one of its tokens counts for in a mean over all of the step's tokens."""
    divisors = {"grpo": lengths, "bnpo": lengths.float().mean(), "dr_grpo": torch.tensor(cfg.max_new_tokens)}
    return (lengths.float().mean() / divisors[cfg.reduction]).expand(len(lengths))


def grpo_loss(
    log_probs: Tensor, old: Tensor, reference: Tensor, advantages: Tensor, batch: Batch, cfg: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, its KL estimate and whether it was clipped, from its log-probabilities (N)."""
    log_ratio = log_probs - old
    if cfg.ratio == "sequence":  # GSPO (Zheng et al. 2025): the geometric mean over the completion
        log_ratio = batch.spread(batch.sums(log_ratio) / batch.sums(torch.ones_like(old)))
    losses, clipped = clipped_loss(log_ratio, advantages, cfg)
    # Schulman's estimator k3. Weighted by the ratio, its gradient is unbiased too.
    gap = reference - log_probs
    kl = (gap.exp() - gap - 1) * (log_probs - old).exp()
    return losses + cfg.kl_coef * kl if cfg.kl_coef else losses, kl, clipped


def main(cfg: Settings, world: parallel.World) -> None:
    # The starting model's description, the prompts in its chat format, and a plan. No weights yet.
    cfg, base = build.with_base(cfg, world)
    prompts = Prompts(cfg, base.tokenizer, world)
    say(prompts.report())
    config = build.config_of(base, prompts.longest)
    stage = {"group_size": cfg.group_size, "has_reference": cfg.kl_coef > 0, "chats": prompts.chat.has_roles}
    plan = make_plan(cfg, world, prompts, config, base, packs=True, **stage)
    samples = tuning.sample_prompts(cfg, prompts.chat)
    if cfg.updates_per_rollout == 1:
        cfg.pass_over(cfg.given & {"clip_low", "clip_high"}, "with updates_per_rollout=1 every ratio is 1")
    if cfg.dry_run:
        return

    # The models and their optimizer.
    model = build.build_model(plan)
    if cfg.preview:
        say(prompts.preview(model, plan))
        return
    reference = reference_model(model, plan) if cfg.kl_coef else None
    teacher = build.load_teacher(plan)
    trained = parallel.wrap(model, cfg.compile, world)  # compiled, then under DDP
    optimizer = make_optimizer(model, cfg, fine_tuning=True)
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    stall = Stall(cfg.group_size)

    with Run("grpo", plan, model, optimizer, scaler) as run:
        run.baseline(lambda: prompts.validate(model, plan, teacher))
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))

            # Sample a group of completions for each prompt, reward them, and compare them within their group.
            rollout = prompts.roll_out(model, run.take(cfg.batch_size), step, plan)
            with lora.switched_off(model):
                reference_log_probs = rollout.measure(reference) if reference else None
            teacher_log_probs = rollout.measure(teacher) if teacher else None
            advantages = group_advantages(rollout.rewards, cfg)  # (S)
            chosen = worth_training(advantages, rollout, cfg)
            # `scale` makes a mean over the chosen tokens, but the others count in the step's mean too.
            weights = token_weights(rollout.lengths, cfg) * (rollout.lengths[chosen].sum() / rollout.lengths.sum())
            sampled: dict[int, Tensor] = {}  # each completion's log-probabilities when it was written

            for _ in range(cfg.updates_per_rollout):
                for batch, scale in parallel.accumulate(trained, rollout.batches(chosen), world):
                    with world.autocast():
                        out, aux_losses = trained(batch.inputs, batch.targets, batch.packing, measure=cfg.policy)
                    log_probs, entropy = batch.scored(out).unbind(dim=1)  # (N)
                    for index, values in zip(batch.examples, log_probs.detach().split(batch.counts), strict=True):
                        sampled.setdefault(index, values)  # the first update's policy is the one that sampled
                    old = batch.select(sampled)
                    anchor = batch.select(reference_log_probs) if reference_log_probs else old
                    advantage, weight = (batch.spread(values[batch.examples]) for values in (advantages, weights))
                    share = scale / cfg.updates_per_rollout  # of the step's metrics
                    if teacher_log_probs:  # Agarwal et al. 2024: in expectation, this descends KL(student || teacher)
                        log_ratio = batch.select(teacher_log_probs) - old
                        advantage = advantage + cfg.teacher_coef * log_ratio
                        run.add(teacher_kl=-log_ratio.sum() * share)
                    losses, kl, clipped = grpo_loss(log_probs, old, anchor, advantage, batch, cfg)
                    aux_loss, aux_metrics = objective.add_up(aux_losses, 1, cfg.aux_loss_coef)
                    scaler.scale(((losses * weight).sum() + aux_loss) * scale).backward()

                    metrics = {"loss": losses * weight, **aux_metrics, "entropy": entropy, "clipped": clipped}
                    if cfg.kl_coef:
                        metrics["kl"] = kl
                    run.add(batch.tokens, **{name: value.sum() * share for name, value in metrics.items()})
                grad_norm = clip_and_step(optimizer, scaler, cfg.grad_clip)
                run.record(lr=optimizer.lr, grad_norm=grad_norm)

            run.record(**rollout.figures())
            if not teacher:
                run.record(equal_groups=stall.watch(rollout, is_last=step == run.total_steps))
            if run.due(cfg.eval_every):
                run.record(**prompts.validate(model, plan, teacher))
                show_samples(plan, model, samples)


if __name__ == "__main__":
    launch(main, Settings)
