"""Sample text from a model, or chat with it.

    python generate.py --init_from=out/small --prompt="def main(" --num_samples=3
    python generate.py --init_from=out/sft --chat

On a chat model, a prompt is the user's turn, and only the reply is printed.
"""

import math
import sys
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from common import chat, hf, parallel
from common.console import UserError, notice
from common.conversations import Conversation
from common.records import Row
from common.sampling import PromptCache, SamplingSettings, complete, encode_prompt, generate, stream_text
from common.settings import launch
from common.tokenizer import Tokenizer
from model import Transformer


@dataclass(kw_only=True)
class Settings(parallel.DeviceSettings, SamplingSettings):
    init_from: str = "out/small"  # a model folder, run folder or hub id
    prompt: str = ""  # the text to continue, or the user's turn; empty: a new document
    prompts: list[str] = field(default_factory=list)  # several prompts, completed in batches
    num_samples: int = 1  # samples of each prompt
    batch_size: int = 16  # of prompts, completed at once
    seed: int | None = None  # the same seed gives the same samples; None: new ones each time
    chat: bool = False  # talk in the terminal; /reset forgets the conversation, /exit or Ctrl-D leaves
    system: str | None = None  # the system prompt for a chat model
    raw: bool = False  # continue the prompt as it is, even on a chat model

    LIMITS: ClassVar[dict] = {"batch_size": (1, math.inf), "seed": (0, 2**63 - 1)}


@dataclass
class Writer:
    cfg: Settings
    model: Transformer
    tokenizer: Tokenizer
    talk: chat.Chat | None
    generator: torch.Generator

    def encode(self, text: str) -> list[int]:
        ids = encode_prompt(self.tokenizer, text, self.talk, self.cfg.system)
        if len(ids) > self.model.config.seq_len:
            notice(f"warning: the model sees only the last {self.model.config.seq_len} of a prompt's {len(ids)} tokens")
        if text.endswith(" ") and not self.talk and self.tokenizer.kind != "char":
            notice("warning: the prompt ends in a space. Words bring their own, so the model will hardly write one")
        return ids

    def stream(self, prompt: list[int], cache: PromptCache) -> str:
        """Print a completion as it comes. In a chat, Ctrl-C ends just the reply."""
        steps = generate(self.model, self.tokenizer, [prompt], self.cfg, self.generator, cache)
        written = ""
        try:
            for text in stream_text(self.tokenizer, prompt, (token for (token,) in steps)):
                print(text, end="", flush=True)
                written += text
        except KeyboardInterrupt:
            cache.tokens = None  # it may hold half a step
            if not self.cfg.chat:
                raise
        print()
        return written

    def sample_one_prompt(self) -> None:
        prompt = self.encode(self.cfg.prompt)
        cache = PromptCache(min(self.model.config.seq_len, len(prompt) + self.cfg.max_new_tokens))
        for number in range(self.cfg.num_samples):
            print("---\n" * (number > 0) + ("" if self.talk else self.cfg.prompt), end="", flush=True)
            self.stream(prompt, cache)

    def sample_in_batches(self) -> None:
        given = [self.cfg.prompt] * bool(self.cfg.prompt) + self.cfg.prompts
        texts = [text for text in given for _ in range(self.cfg.num_samples)]
        for start in range(0, len(texts), self.cfg.batch_size):
            batch = texts[start : start + self.cfg.batch_size]
            completions = complete(self.model, self.tokenizer, list(map(self.encode, batch)), self.cfg, self.generator)
            for number, (text, completion) in enumerate(zip(batch, completions, strict=True), start):
                print("---\n" * (number > 0) + ("" if self.talk else text) + completion.text, flush=True)

    def converse(self, talk: chat.Chat) -> None:
        opening = [{"role": "system", "content": self.cfg.system}] if self.cfg.system else []
        context = self.model.config.seq_len
        room = context - min(self.cfg.max_new_tokens, context // 2)
        turns: list[dict] = []
        cache = PromptCache(min(context, 1024))
        notice("/reset forgets the conversation; /exit or Ctrl-D leaves")
        line = self.cfg.prompt
        while (line := line or read_line()) != "/exit":
            if line == "/reset":
                turns = []
            elif line:
                try:
                    asked = [*turns, {"role": "user", "content": Row("your turn", None).valid_text(line)}]
                    while len(prompt := talk.prompt(Conversation(opening + asked))) > room and len(asked) > 1:
                        notice("(the context is full: forgetting the oldest exchange)")
                        asked = asked[2:]
                    turns = [*asked, {"role": "assistant", "content": self.stream(prompt, cache)}]
                except UserError as error:
                    notice(f"error: {error}")
            line = ""


def read_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def main(cfg: Settings) -> None:
    with parallel.start(cfg) as world, world.autocast():
        model, tokenizer = hf.load(cfg.init_from, world.device, world.dtype)
        talk = None if cfg.raw else chat.of_model(tokenizer)
        if (cfg.chat or cfg.system) and not talk:
            reason = "raw=True turns the template off" if cfg.raw else "it was not trained to chat. Run sft.py on it"
            raise UserError(f"{cfg.init_from} takes no {'--chat' if cfg.chat else '--system'}: {reason}")
        generator = torch.Generator(world.device)
        generator.manual_seed(generator.seed() if cfg.seed is None else cfg.seed)
        writer = Writer(cfg, model, tokenizer, talk, generator)
        if cfg.chat and talk:
            writer.converse(talk)
        elif cfg.prompts:
            writer.sample_in_batches()
        else:
            writer.sample_one_prompt()


if __name__ == "__main__":
    launch(main, Settings)
