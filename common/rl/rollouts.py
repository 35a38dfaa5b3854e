"""What GRPO and PPO learn from: prompts, the completions that the model samples, and their rewards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common import build, files, tensors
from common.batching import Batch, examples_at, micro_batches, stable_hash
from common.build import Plan
from common.chat import chat, conversations, splitting
from common.chat.examples import Tally
from common.chat.packing import PackSettings, Tokens, lay_out, measure_all
from common.chat.template import TemplateSettings
from common.chat.tuning import TuneSettings
from common.chat.turns import Message
from common.console import UserError, say
from common.finding import Split
from common.inference.tools import Episode, ToolSettings, ToolUse
from common.lora import lora
from common.parallel import World, evaluating
from common.rl import rewards
from common.rl.rewards import Rewards
from common.run import IN_ROLLOUTS
from common.sampling import Completion, complete
from common.settings import SamplingSettings
from common.tables.rows import Row, RowSettings, RowSource, name_of, rows_for, validation_of
from common.tokenizer import Tokenizer
from model import Transformer


@dataclass
class RolloutSettings(TuneSettings, PackSettings, ToolSettings, TemplateSettings, RowSettings):
    reward: Rewards = None  # in a config: reward(prompts, completions, **columns), or a list
    reward_weights: list[float] | None = None  # one for each reward function; None: they are added up
    preview: int = 0  # print the rollouts of this many prompts, with their rewards and trained tokens, and exit
    prompt_field: str | None = None  # the field with the text or the turns; None: prompt, question and the like
    seq_len: int = 2048  # token limit of a prompt plus its completion; longer prompts are dropped and counted
    rollout_batch_size: int = 64  # completions that one process samples at once; lowered if memory is short
    clip_low: float = 0.2  # the ratio of new to old probability is clipped below at 1 - clip_low
    clip_high: float = 0.2  # the ratio of new to old probability is clipped above at 1 + clip_high
    temperature: float = 1.0  # sampling temperature of the rollouts, also used for their log-probabilities
    top_k: int | None = None
    weight_decay: float | None = 0.0

    LR_SHARE = 0.1
    LIMITS = {"max_new_tokens": (1, math.inf), "temperature": (0.01, 100)}
    FREE = TuneSettings.FREE - SamplingSettings().values().keys() | {"rollout_batch_size"}

    def __post_init__(self) -> None:
        super().__post_init__()
        rewards.weights_of(self.reward, self.reward_weights)
        if not (self.reward or getattr(self, "teacher", None)):
            raise UserError(
                "no reward: define reward(prompts, completions, **columns) in a config, as config/grpo.py does"
            )

    @property
    def is_rewarded(self) -> bool:
        """False if only a teacher is learnt from. Reward functions with the weight 0 are then merely logged."""
        return bool(self.reward) and any(self.reward_weights or [1])

    def policy(self, logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
        """Each token's log-probability and entropy (N, 2), at the temperature at which it was sampled."""
        log_probs = (logits / self.temperature).log_softmax(dim=-1)
        entropy = -(log_probs.detach().exp() * log_probs.detach()).sum(dim=-1)
        return torch.stack([log_probs.gather(1, targets[:, None])[:, 0], entropy], dim=1)


def clipped_loss(log_ratio: Tensor, advantages: Tensor, cfg: RolloutSettings) -> tuple[Tensor, Tensor]:
    """Schulman et al. 2017: -min(ratio * A, clip(ratio) * A), and where the clip took effect."""
    ratio = log_ratio.exp()
    free, clipped = ratio * advantages, ratio.clamp(1 - cfg.clip_low, 1 + cfg.clip_high) * advantages
    return -torch.minimum(free, clipped), clipped < free


class Prompt(NamedTuple):
    given: Any  # as the row has it: text, or turns
    ids: list[int]
    columns: dict[str, Any]
    row: Any = None  # all of its fields
    turns: Sequence[Message] = ()


@dataclass
class Rollout:
    """A step's completions, those of one prompt side by side. Every process has all of them."""

    prompts: list[Prompt]
    completions: Sequence[Completion]
    rewards: Tensor  # (S)
    cfg: RolloutSettings  # the plan's
    world: World
    episodes: Sequence[Episode]  # for each completion: with tools, also the turns between its replies
    parts: dict[str, Tensor]  # of several reward functions, each one's scores

    def __post_init__(self) -> None:
        self.lengths = torch.tensor([len(completion.ids) for completion in self.completions])
        self.examples: list[list[Tokens]] = []
        for prompt, episode in zip(self.prompts, self.episodes, strict=True):
            trained = [False] * len(prompt.ids) + episode.sampled
            self.examples.append([(np.array(prompt.ids + episode.ids), np.array(trained))])

    def batches(self, chosen: Sequence[int]) -> list[Batch]:
        """This process's micro-batches of these completions."""
        return list(lay_out(self.examples, chosen, self.cfg, self.world))

    def measure(self, model: nn.Module) -> list[Tensor]:
        """For each completion, its tokens' log-probabilities under a policy, or their values under a critic."""
        measured = measure_all(model, self.examples, self.cfg.policy, self.cfg, self.world)
        return [values[:, 0] for values in measured]

    def figures(self) -> dict[str, float]:
        stopped = sum(completion.stopped for completion in self.completions) / len(self.completions)
        metrics = {"reward": self.rewards.mean().item()} if self.cfg.is_rewarded else {}
        metrics |= {f"reward/{name}": scores.mean().item() for name, scores in self.parts.items()}
        metrics |= {"length": self.lengths.float().mean().item(), "stopped": stopped}
        if self.cfg.tools:
            counts = np.mean([(one.replies, one.calls, one.errors) for one in self.episodes], axis=0)
            metrics |= dict(zip(["turns", "tool_calls", "tool_errors"], counts.tolist(), strict=True))
        return metrics


class Prompts:
    def __init__(self, cfg: RolloutSettings, tokenizer: Tokenizer, world: World) -> None:
        self.cfg, self.tokenizer, self.world, self.name = cfg, tokenizer, world, name_of(cfg.data)
        self.chat = chat.format_of(tokenizer, cfg)
        self.tool_use = ToolUse(self.chat, cfg) if cfg.tools else None
        self.tally = Tally()
        self._systems: set[str | None] = set()
        self.rows = self._read(cfg.data, "train")
        chat.adopt_system(self.chat, cfg, self._systems)
        val_data = validation_of(cfg)
        given = self._read(val_data, "validation") if val_data else []
        keys, val_keys = ([splitting.key_of(prompt.turns) for prompt in rows] for rows in (self.rows, given))
        self.train, self.val = splitting.split(keys, cfg, val_keys or None)
        self.trained_keys = np.take(keys, self.train)
        if given:
            self.val = np.arange(len(self.rows), len(self.rows) + len(given))
            self.rows += given
        self.columns = list(dict.fromkeys(name for row in self.rows for name in row.columns))
        sizes = [len(row.ids) + cfg.max_new_tokens for row in self.rows]
        self.longest, self.mean_tokens = max(sizes), sum(sizes) / len(sizes)
        content: list[Any] = [tokenizer.fingerprint, [repr((row.given, row.columns)) for row in self.rows]]
        if self.tool_use:
            self.longest = cfg.seq_len  # a tool's result may have any length
            content.append(self.tool_use.schemas)
        self.fingerprint = files.digest(content)

    def __len__(self) -> int:
        return len(self.train)

    def report(self) -> str:
        return self.tally.report(self.name, f"; {len(self):,} prompts to train on, {len(self.val):,} to validate on")

    def _read(self, data: RowSource, split: Split) -> list[Prompt]:
        cfg, prompts = self.cfg, []
        limits = f"max_new_tokens={cfg.max_new_tokens} within seq_len={cfg.seq_len}"
        for row in rows_for(cfg, data, split):
            self.tally.rows_read += 1
            if len((prompt := self._parse(row)).ids) + cfg.max_new_tokens <= cfg.seq_len:
                prompts.append(prompt)
            else:
                self.tally.note(f"dropped, no room for {limits}", row.where)
        if not prompts:
            raise UserError(f"no prompt of {name_of(data)} leaves room for {limits}")
        return prompts

    def _parse(self, row: Row) -> Prompt:
        cfg = conversations.FieldSettings(prompt_field=self.cfg.prompt_field)
        asked = conversations.split_transcripts(row, cfg) if self.chat.has_roles else row

        def note(what: str) -> None:
            if not what.startswith("the field"):  # the reward function gets the other fields
                self.tally.note(what, row.where)

        conversation = conversations.parse_prompt(asked, cfg, note)
        self._systems.add(conversation.system)
        given, columns = conversations.split_prompt(row, cfg)
        if self.tool_use:
            conversation = self.tool_use.offered(conversation)
        with row.named_in_errors():
            return Prompt(given, self.chat.prompt(conversation), columns, row.value, conversation.messages)

    def held_out_rows(self) -> list[Any]:
        return [self.rows[index].row for index in self.val]

    def roll_out(self, model: Transformer, places: range, step: int, plan: Plan) -> Rollout:
        """A group of completions for each of the prompts at these places."""
        return self._roll_out(model, examples_at(places, self.train, self.cfg.seed), plan.group_size, step, plan.cfg)

    def validate(self, model: Transformer, plan: Plan, teacher: nn.Module | None = None) -> dict[str, float]:
        """Sample each held-out prompt once, as in training, and show a few completions."""
        rollout = self._roll_out(model, self.val if len(self.val) else self.train[:2], 1, "validation", plan.cfg)
        for prompt, completion, reward in zip(rollout.prompts[:2], rollout.completions, rollout.rewards, strict=False):
            say(f"--- reward {reward:.3g} ---\n> {prompt.given}\n{completion.text}")
        metrics = rollout.figures()
        if teacher:  # the reverse KL divergence of a token, by which best/ is chosen among equal rewards
            metrics["loss"] = (torch.cat(rollout.measure(model)) - torch.cat(rollout.measure(teacher))).mean().item()
        return {f"val_{name}": value for name, value in metrics.items() if len(self.val)}

    def preview(self, model: Transformer, plan: Plan) -> str:
        """Rollouts of the first prompts, with their rewards, and with the trained tokens in double brackets."""
        copies, blocks = plan.group_size, []
        rollout = self._roll_out(model, self.train[: self.cfg.preview], copies, "preview", plan.cfg)
        for index, ((ids, trained),) in enumerate(rollout.examples):
            first = len(rollout.prompts[index].ids) if index % copies else 0  # a group's prompt is shown once
            parts = "".join(f", {name} {scores[index]:.3g}" for name, scores in rollout.parts.items())
            ending = "" if rollout.completions[index].stopped else ", cut off"
            blocks.append(f"--- prompt {index // copies + 1}: reward {rollout.rewards[index]:.3g}{parts}{ending} ---")
            blocks.append(self.chat.marked(ids[first:], trained[first:]))
        return "\n".join(blocks)

    def _roll_out(
        self, model: Transformer, indices: np.ndarray, copies: int, occasion: object, cfg: RolloutSettings
    ) -> Rollout:
        world, asked = self.world, [self.rows[index] for index in indices]
        generator = torch.Generator(world.device).manual_seed(stable_hash(cfg.seed, occasion, world.rank))
        by_length = sorted(range(len(asked)), key=lambda place: len(asked[place].ids))
        places: list[int] = []  # of this process's completions' prompts
        written: list[tuple[Completion, Episode]] = []
        try:
            with evaluating(model), world.autocast():
                for share in micro_batches(by_length, world.rank, world.size, max(1, cfg.rollout_batch_size // copies)):
                    written += self._write(model, [asked[place].ids for place in share], cfg, generator, copies)
                    places += [place for place in share for _ in range(copies)]
        except Exception as error:
            error.add_note(IN_ROLLOUTS)  # if memory ran out, fewer are sampled at once
            raise

        mine = [asked[place] for place in places]
        columns = {name: [prompt.columns.get(name) for prompt in mine] for name in self.columns}
        if self.tool_use:
            columns["conversation"] = [
                [*one.turns, *episode.turns] for one, (_, episode) in zip(mine, written, strict=True)
            ]
        texts = [completion.text for completion, _ in written]
        scores = rewards.score(cfg.reward, "reward", [prompt.given for prompt in mine], texts, columns, world)
        parts = {name: torch.tensor(world.in_order(places, values)) for name, values in scores.items()}
        completions, episodes = zip(*world.in_order(places, written), strict=True)
        total = torch.zeros(len(completions))
        for weight, values in zip(rewards.weights_of(cfg.reward, cfg.reward_weights), parts.values(), strict=True):
            total += weight * values
        shown = parts if len(parts) > 1 or cfg.reward_weights else {}
        prompts = [prompt for prompt in asked for _ in range(copies)]
        return Rollout(prompts, completions, total, cfg, world, episodes, shown)

    def _write(
        self, model: Transformer, prompts: list[list[int]], cfg: RolloutSettings, generator: Any, copies: int
    ) -> list[tuple[Completion, Episode]]:
        if self.tool_use and prompts:
            return self.tool_use.complete(model, prompts, cfg, generator, copies, cfg.seq_len)
        # A process without prompts still makes the calls, for the sake of a sharded model.
        completions = complete(model, self.tokenizer, prompts or [self.rows[0].ids], cfg, generator, copies)
        return [(one, Episode(one.ids, [True] * len(one.ids))) for one in completions if prompts]


def reference_model(model: Transformer, plan: Plan) -> Transformer:
    """The model that a run started from. Under LoRA that is the model itself, within `lora.switched_off`."""
    if not model.adapter or tensors.trained(model).keys() & model.adapter.whole:
        return build.frozen_model(plan.base, plan.world, is_base=True)
    if plan.base.adapter:
        lora.remember_start(model)
    return model
