"""Answering many prompts with any kind of model, in batches. generate.py, eval.py and flatlm.load share this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from common import retry
from common.chat.chat import Chat
from common.chat.conversations import Conversation
from common.console import UserError, progress
from common.inference.tools import Episode, ToolUse
from common.inference.translation import BeamSettings, encode_sources, translate
from common.parallel import World
from common.sampling import Completion, complete, encode_prompt
from common.tokenizer import Tokenizer
from model_t5 import T5

MAX_BATCH_TOKENS = 2**15  # of prompts and completions, padding included: long prompts go in smaller batches


@dataclass
class Answerer:
    model: Any
    tokenizer: Tokenizer
    chat: Chat | None  # None: the model continues the text as it is
    world: World
    batch_size: int
    tool_use: ToolUse | None = None
    episodes: list[Episode] = field(default_factory=list)  # with tools: those of the last call of `all`

    def encode(self, conversation: Conversation) -> list[int]:
        if self.chat:
            return self.chat.prompt(self.tool_use.offered(conversation) if self.tool_use else conversation)
        if any("images" in turn for turn in conversation.messages):
            raise UserError("this model reads no pictures")
        texts = [turn["content"] for turn in conversation.messages]
        if isinstance(self.model, T5):
            return encode_sources(["\n".join(texts)], self.tokenizer, self.model.config.seq_len)[0]
        return encode_prompt(self.tokenizer, "".join(texts))

    def batches(
        self, prompts: Sequence[list[int]], cfg: BeamSettings, generator: torch.Generator
    ) -> Iterator[list[Completion]]:
        """The completions in order, a batch at a time. A batch that runs out of memory is halved."""
        done = 0

        def next_batch() -> list[Completion]:
            batch = list(prompts[done : done + self.batch_size])
            new_tokens = min(cfg.max_new_tokens, self.model.config.seq_len)
            tokens_each = cfg.num_beams * (max(map(len, batch)) + new_tokens)
            return self._complete(batch[: max(1, MAX_BATCH_TOKENS // tokens_each)], cfg, generator)

        while done < len(prompts):
            completions = retry.halving(next_batch, self, "batch_size", self.world, len(prompts) - done)
            done += len(completions)
            yield completions

    def all(
        self, prompts: Sequence[list[int]], cfg: BeamSettings, generator: torch.Generator, quiet: bool = False
    ) -> list[Completion]:
        """The completions in order. Prompts of similar length share a batch, so that little is padded."""
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        written: list[Completion] = []
        self.episodes = []
        with progress("answering", len(prompts), unit=" prompts", disable=quiet) as bar:
            for completions in self.batches([prompts[index] for index in order], cfg, generator):
                written += completions
                bar.update(len(completions))
        places = sorted(range(len(order)), key=order.__getitem__)
        if self.tool_use:
            self.episodes = [self.episodes[place] for place in places]
        return [written[place] for place in places]

    def _complete(self, prompts: list[list[int]], cfg: BeamSettings, generator: torch.Generator) -> list[Completion]:
        with self.world.autocast():
            if self.tool_use:
                results = self.tool_use.complete(self.model, prompts, cfg, generator, 1, self.model.config.seq_len)
                self.episodes += [episode for _, episode in results]
                return [completion for completion, _ in results]
            if not isinstance(self.model, T5):
                return complete(self.model, self.tokenizer, prompts, cfg, generator)
            texts = translate(self.model, self.tokenizer, prompts, cfg, generator)
        return [Completion([], text, stopped=True) for text in texts]
