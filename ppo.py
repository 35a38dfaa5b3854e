"""Proximal policy optimization: a critic judges each token, and the policy moves toward those that did better.

    python pretrain.py config/arithmetic.py && python ppo.py config/ppo.py
    python ppo.py config/ppo_gsm8k.py --data=gsm8k-train.jsonl

The reward is a function in the config file. A step is one rollout of `batch_size` prompts, and its updates.
The finished folder is the plain policy; the critic is in its folder `critic`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import common  # noqa: F401  # isort: skip  (it reads the code at once, before the slow import of torch)

import torch
from torch import Tensor

from common import build, objective, parallel
from common.batching import shuffled
from common.chat import tuning
from common.checkpoint import Learner
from common.console import UserError, say
from common.lora import lora
from common.optim import clip_and_step, make_optimizer
from common.plan import make_plan
from common.rl.critic import Critic
from common.rl.rollouts import Prompts, RolloutSettings, clipped_loss, reference_model
from common.rl.stalls import Stall
from common.run import Run, launch
from common.sampling import show_samples
from common.schedule import lr_factor


@dataclass
class Settings(RolloutSettings):
    out_dir: str = "out/ppo"
    batch_size: int = 64
    kl_coef: float = 0.05  # each token's reward falls by this times log(policy / starting model)
    gamma: float = 1.0  # discount per token
    gae_lambda: float = 0.95  # GAE's lambda: 1 uses the whole return, and 0 only the critic's next value
    whiten: bool = True  # normalise each rollout's advantages to mean 0 and variance 1
    value_clip: float = 0.2  # how far the critic's values may move within one rollout; 0: no clipping
    critic_lr_ratio: float = 3.0  # the critic's learning rate, as a multiple of lr
    ppo_epochs: int = 2  # passes over each rollout
    minibatches: int = 2  # optimizer steps in each pass

    MAIN = ["init_from", "data", "reward", "out_dir", "max_steps", "batch_size"]
    MAIN += ["max_new_tokens", "lr", "kl_coef", "lora_rank", "preview", "dry_run"]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.minibatches > self.batch_size:
            raise UserError(f"minibatches={self.minibatches} is more than batch_size={self.batch_size}")


def gae(rewards: Tensor, values: Tensor, cfg: Settings) -> Tensor:
    """Schulman et al. 2016, for one completion: A_t = delta_t + gamma * lambda * A_t+1.

    Here delta_t = r_t + gamma * V_t+1 - V_t, and the value after the last token is 0.
    """
    deltas = rewards + cfg.gamma * torch.cat([values[1:], torch.zeros(1)]) - values
    advantages = [0.0]
    for delta in reversed(deltas.tolist()):
        advantages.append(delta + cfg.gamma * cfg.gae_lambda * advantages[-1])
    return torch.tensor(advantages[:0:-1])


def advantages_and_returns(
    scores: Tensor, kls: list[Tensor], values: list[Tensor], cfg: Settings
) -> tuple[list[Tensor], list[Tensor]]:
    """Each token pays for its KL, and the last one earns the score (Ziegler et al. 2019). Nothing here is padded."""
    advantages = []
    for score, kl, value in zip(scores, kls, values, strict=True):
        rewards = -cfg.kl_coef * kl
        rewards[-1] += score
        advantages.append(gae(rewards, value, cfg))
    returns = [advantage + value for advantage, value in zip(advantages, values, strict=True)]
    if cfg.whiten:
        variance, mean = torch.var_mean(torch.cat(advantages), correction=0)
        advantages = [(advantage - mean) * (variance + 1e-8).rsqrt() for advantage in advantages]
    return advantages, returns


def value_loss(values: Tensor, old: Tensor, returns: Tensor, cfg: Settings) -> Tensor:
    """Half the larger of two squared errors: the value's, and that of the value clipped to old +/- value_clip."""
    held = values.clamp(old - cfg.value_clip, old + cfg.value_clip) if cfg.value_clip else values
    return 0.5 * torch.maximum((values - returns) ** 2, (held - returns) ** 2)


def minibatches(count: int, step: int, cfg: Settings) -> Iterator[list[int]]:
    for epoch in range(cfg.ppo_epochs):
        order = [shuffled(place, count, (cfg.seed, step, epoch)) for place in range(count)]
        yield from (order[first :: cfg.minibatches] for first in range(cfg.minibatches))


def main(cfg: Settings, world: parallel.World) -> None:
    # The starting model's description, the prompts in its chat format, and a plan. No weights yet.
    cfg, base = build.with_base(cfg, world)
    prompts = Prompts(cfg, base.tokenizer, world)
    say(prompts.report())
    config = build.config_of(base, prompts.longest)
    stage = {"group_size": 1, "has_reference": True, "has_critic": True, "chats": prompts.chat.has_roles}
    plan = make_plan(cfg, world, prompts, config, base, packs=True, **stage)
    samples = tuning.sample_prompts(cfg, prompts.chat)
    if cfg.dry_run:
        return

    # The models and their optimizers.
    model = build.build_model(plan)
    if cfg.preview:
        say(prompts.preview(model, plan))
        return
    reference, critic = reference_model(model, plan), Critic(plan)
    trained, trained_critic = (parallel.wrap(one, cfg.compile, world) for one in (model, critic))
    optimizer, critic_optimizer = (make_optimizer(one, cfg, fine_tuning=True) for one in (model, critic))
    scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
    stall = Stall(group_size=None)
    updates = cfg.ppo_epochs * cfg.minibatches

    with Run("ppo", plan, model, optimizer, scaler, Learner(critic, critic_optimizer)) as run:
        run.baseline(lambda: prompts.validate(model, plan))
        for step in run.steps():
            optimizer.set_lr(lr_factor(step, run.total_steps, cfg))
            critic_optimizer.set_lr(lr_factor(step, run.total_steps, cfg) * cfg.critic_lr_ratio)

            # Sample a completion for each prompt, reward it, and let the critic share that out among its tokens.
            rollout = prompts.roll_out(model, run.take(cfg.batch_size), step, plan)
            old_log_probs, old_values = rollout.measure(model), rollout.measure(critic)  # for each completion, (length)
            with lora.switched_off(model):
                kls = [old - anchor for old, anchor in zip(old_log_probs, rollout.measure(reference), strict=True)]
            advantages, returns = advantages_and_returns(rollout.rewards, kls, old_values, cfg)

            for chosen in minibatches(len(returns), step, cfg):
                batches = rollout.batches(chosen)
                for batch, scale in parallel.accumulate(trained_critic, batches, world):
                    with world.autocast():
                        out, balance = trained_critic(batch.inputs, batch.targets, batch.packing)
                    losses = value_loss(batch.scored(out)[:, 0], batch.select(old_values), batch.select(returns), cfg)
                    scaler.scale((losses.sum() + cfg.aux_loss_coef * balance) * scale).backward()
                    run.add(value_loss=losses.sum() * scale / updates)
                run.record(critic_grad_norm=clip_and_step(critic_optimizer, scaler, cfg.grad_clip))

                for batch, scale in parallel.accumulate(trained, batches, world):
                    with world.autocast():
                        out, aux_losses = trained(batch.inputs, batch.targets, batch.packing, measure=cfg.policy)
                    log_probs, entropy = batch.scored(out).unbind(dim=1)  # (N)
                    log_ratio = log_probs - batch.select(old_log_probs)
                    losses, clipped = clipped_loss(log_ratio, batch.select(advantages), cfg)
                    aux_loss, aux_metrics = objective.add_up(aux_losses, 1, cfg.aux_loss_coef)
                    scaler.scale((losses.sum() + aux_loss) * scale).backward()
                    metrics = {"loss": losses, **aux_metrics, "entropy": entropy, "clipped": clipped}
                    run.add(batch.tokens, **{name: value.sum() * scale / updates for name, value in metrics.items()})
                run.record(lr=optimizer.lr, grad_norm=clip_and_step(optimizer, scaler, cfg.grad_clip))

            run.record(kl=torch.cat(kls).mean().item(), **rollout.figures())
            stall.watch(rollout, is_last=step == run.total_steps)
            if run.due(cfg.eval_every):
                run.record(**prompts.validate(model, plan))
                show_samples(plan, model, samples)


if __name__ == "__main__":
    launch(main, Settings)
