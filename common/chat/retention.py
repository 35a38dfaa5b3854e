"""Holding a model to its base, and measuring how far it has moved: the KL divergence over the base's own replies.

The base answers general prompts once. At each place of a reply its likeliest tokens are kept, so the base itself is
never needed again. All other tokens count as one, which makes the KL a close lower bound.

Shapes: N tokens of replies, V `vocab_size`, K likeliest tokens.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.batching import Batch, shuffled
from common.build import Plan
from common.chat import general
from common.chat.chat import Chat
from common.chat.conversations import Conversation, user_turn
from common.chat.packing import PackSettings, Tokens, lay_out, measure_all
from common.console import UserError
from common.parallel import World, evaluating
from common.sampling import complete
from common.settings import SamplingSettings
from model import Measure

_AT_ONCE = 32  # prompts that are answered together
_REPLY_TOKENS, _TOP = 16, 64  # for `retain`
_SHARE = 0.55  # of a step's tokens, that are added in general rows


class Reply(NamedTuple):
    prompt: str
    text: str
    ids: list[int]
    top: Tensor  # (N, 2 K): the log-probabilities of the likeliest tokens, and then their ids


def sequence(prompt: list[int], reply: list[int]) -> list[Tokens]:
    return [(np.array(prompt + reply), np.repeat([0.0, 1.0], [len(prompt), len(reply)]))]


def replies_of(
    model: Any, chat: Chat, prompts: Sequence[str], length: int, top: int, cfg: PackSettings, world: World
) -> list[Reply]:
    """Greedy replies of up to `length` tokens. Every process must call this, and all get the same."""
    context, size = model.config.seq_len, min(chat.tokenizer.size, model.config.vocab_size)
    asked = {}
    for prompt in prompts:
        with suppress(UserError):  # a vocabulary of characters, or a short context, does not take every prompt
            if len(encoded := chat.prompt(Conversation([user_turn(prompt)]))) < context:
                asked[prompt] = encoded
    ids, greedy = list(asked.values()), SamplingSettings(temperature=0, max_new_tokens=length)
    written = []
    with evaluating(model), world.autocast():
        for start in range(0, len(ids), _AT_ONCE):
            written += complete(
                model, chat.tokenizer, ids[start : start + _AT_ONCE], greedy, torch.Generator(world.device)
            )
    written = world.broadcast(written)
    replies = [one.ids[: context - len(prompt)] for prompt, one in zip(ids, written, strict=True)]

    def likeliest(logits: Tensor, *_: Tensor) -> Tensor:
        log_probs, tokens = logits.log_softmax(dim=-1)[:, :size].topk(min(top, size))
        return torch.cat([log_probs, tokens], dim=1)

    tops = measure_all(model, list(map(sequence, ids, replies)), likeliest, cfg, world)
    return list(map(Reply, asked, (one.text for one in written), replies, tops))


def kl(logits: Tensor, top: Tensor) -> Tensor:
    """KL(base || model) at each place (N), from the model's logits (N, V) and the base's `top`."""
    base, tokens = top.chunk(2, dim=1)
    ours = logits.log_softmax(dim=-1).gather(1, tokens.long())
    base_rest, our_rest = ((1 - side.exp().sum(dim=1)).clamp(min=1e-6) for side in (base, ours))
    return (base.exp() * (base - ours)).sum(dim=1) + base_rest * (base_rest / our_rest).log()


class Rows:
    """The base's replies, laid out for a model that is to be compared with them."""

    def __init__(self, replies: list[Reply], chat: Chat, cfg: PackSettings, world: World) -> None:
        self.replies, self.cfg, self.world = replies, cfg, world
        prompts = (chat.prompt(Conversation([user_turn(one.prompt)])) for one in replies)
        self.examples = [sequence(prompt, one.ids) for prompt, one in zip(prompts, replies, strict=True)]

    def batches(self, numbers: Sequence[int]) -> list[Batch]:
        return list(lay_out(self.examples, numbers, self.cfg, self.world))

    def kl(self, batch: Batch) -> Measure:
        tops = [self.replies[number].top for number in batch.examples]
        top = batch.to_device(torch.cat([self.replies[0].top[:0], *tops]))  # a process may have no row

        def measure(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
            return kl(logits, top[torch.searchsorted(batch.packing.places, places)])

        return measure


class Retention(Rows):
    """The general rows that sft.py adds to each step. Make it while the model is still the base."""

    def __init__(self, model: Any, chat: Chat, plan: Plan) -> None:
        cfg, world = plan.cfg, plan.world
        replies = replies_of(model, chat, general.RETAINED, _REPLY_TOKENS, _TOP, cfg, world)
        if not replies:
            raise UserError(f"none of the general prompts fits {cfg.init_from}'s context and tokens. Give --retain=0")
        super().__init__(replies, chat, cfg, world)
        mean_tokens = np.mean([len(ids) for ((ids, _),) in self.examples])
        count = round(_SHARE * cfg.batch_size * plan.data.mean_tokens / mean_tokens)
        self.count, self.seed = min(max(1, count), len(replies)), cfg.seed

    def at(self, step: int) -> list[Batch]:
        places = range((step - 1) * self.count, step * self.count)
        return self.batches([shuffled(place, len(self.replies), self.seed) for place in places])
