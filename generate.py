"""Sample text from a model, or chat with it.

    python generate.py --init_from=out/small --prompt="def main(" --num_samples=3
    python generate.py --init_from=out/sft --chat
    python generate.py --init_from=out/sft --data=questions.csv --out=answers.jsonl
    python generate.py --init_from=out/vision --image=photo.jpg --prompt="What is this?"
    python generate.py --init_from=out/translate --prompt="Good morning." --num_beams=5

On a chat model a prompt is the user's turn, and on a T5 the source. Of those, only the reply is printed.
"""

import math
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from common import hf, model_check, parallel
from common.chat import chat
from common.chat.conversations import Conversation, FieldSettings, opening, user_turn
from common.chat.images import Gallery, VisionSettings, with_vision
from common.chat.template import TemplateSettings
from common.cli import launch
from common.console import UserError, notice, printable
from common.evals import held_out
from common.finding import valid_text
from common.inference import bulk
from common.inference.answers import Answerer
from common.inference.tools import ToolSettings, ToolUse
from common.inference.translation import BeamSettings, encode_sources, translate
from common.sampling import complete, encode_prompt, generate, stream_text
from common.settings import DeviceSettings, FileSettings, QuantizeSettings
from common.tables.rows import RowSource
from common.tokenizer import Tokenizer
from model import KVCache
from model_t5 import T5

CHAT_HELP = "/reset forgets the conversation; Ctrl-C drops a line or ends a reply; /exit or Ctrl-D leaves"


@dataclass(kw_only=True)
class Settings(
    DeviceSettings,
    BeamSettings,
    VisionSettings,
    ToolSettings,
    TemplateSettings,
    FieldSettings,
    FileSettings,
    QuantizeSettings,
):
    init_from: str = "out/small"  # a model folder, run folder, adapter or hub id
    prompt: str = ""  # the text to continue, or the user's turn; empty: a new document
    prompts: list[str] = field(default_factory=list)  # several prompts, completed in batches
    data: RowSource = None  # a table of prompts, or a text file with a prompt on each line
    out: str | None = None  # write the rows of data with their completions to this JSONL file; it can be resumed
    num_samples: int = 1  # samples of each prompt
    batch_size: int = 64  # how many prompts to complete at once, at most
    seed: int | None = None  # the same seed gives the same samples; None: new ones each time
    chat: bool = False  # talk in the terminal; /reset forgets the conversation, /exit or Ctrl-D leaves
    image: list[str] = field(default_factory=list)  # pictures to show before the prompt, for a vision model
    raw: bool = False  # do not apply the chat template to the prompt

    MAIN: ClassVar = ["init_from", "prompt", "chat", "system", "data", "out"]
    MAIN += ["max_new_tokens", "temperature", "num_samples", "seed", "quantize"]
    LIMITS: ClassVar[dict] = {"batch_size": (1, math.inf), "seed": (0, 2**63 - 1)}
    TAKES_RECIPES: ClassVar = True  # for their tools
    RESETS: ClassVar = dict.fromkeys(["chat", "prompt", "prompts"], "data")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompts and not self.data and all(map(os.path.isfile, self.prompts)):
            notice(f"reading the prompts in {', '.join(self.prompts)}")
            self.derive(data=self.prompts, prompts=[])
        if os.path.isfile(self.prompt):
            notice(f"warning: the prompt is the name of a file. --data={self.prompt} answers the prompts in it")
        if self.data and (self.prompt or self.prompts or self.chat or self.image):
            raise UserError("data holds the prompts, so it takes no prompt, prompts, chat or image")
        if self.out and (self.chat or not (self.data or self.prompt or self.prompts)):
            raise UserError("out needs prompts to answer: give --data=FILE, and no --chat")


@dataclass
class Writer:
    cfg: Settings
    model: Any
    tokenizer: Tokenizer
    talk: chat.Chat | None
    generator: torch.Generator
    tool_use: ToolUse | None = None

    def encode(self, text: str) -> list[int]:
        ids = encode_prompt(self.tokenizer, text, self.talk, self.cfg.system, self.cfg.image)
        if len(ids) > self.model.config.seq_len:
            notice(f"warning: the model sees only the last {self.model.config.seq_len} of a prompt's {len(ids)} tokens")
        if text.endswith(" ") and not self.talk and self.tokenizer.kind != "char":
            notice("warning: the prompt ends in a space. Words bring their own, so the model will hardly write one")
        return ids

    def stream(self, prompt: list[int], cache: KVCache) -> str:
        """Print a completion as it comes. In a chat, Ctrl-C ends just the reply."""
        steps = generate(self.model, self.tokenizer, [prompt], self.cfg, self.generator, cache)
        written = ""
        try:
            for text in stream_text(self.tokenizer, prompt, (token for (token,) in steps)):
                _show(text)
                written += text
        except KeyboardInterrupt:
            cache.tokens = None  # it may hold half a step
            if not self.cfg.chat:
                raise
        print()
        return written

    def sample_one_prompt(self) -> None:
        prompt = self.encode(self.cfg.prompt)
        cache = KVCache(min(self.model.config.seq_len, len(prompt) + self.cfg.max_new_tokens))
        for number in range(self.cfg.num_samples):
            separator = "---\n" if number > 0 else ""
            _show(separator + ("" if self.talk else self.cfg.prompt))
            self.stream(prompt, cache)

    def sample_in_batches(self) -> None:
        texts = [text for text in bulk.typed_prompts(self.cfg) for _ in range(self.cfg.num_samples)]
        for start in range(0, len(texts), self.cfg.batch_size):
            for number, text in enumerate(self.write(texts[start : start + self.cfg.batch_size]), start):
                separator = "---\n" if number > 0 else ""
                _show(separator + text + "\n")

    def write(self, texts: list[str]) -> list[str]:
        if isinstance(self.model, T5):
            sources = encode_sources(texts, self.tokenizer, self.model.config.seq_len)
            return translate(self.model, self.tokenizer, sources, self.cfg, self.generator)
        completions = complete(self.model, self.tokenizer, list(map(self.encode, texts)), self.cfg, self.generator)
        return [("" if self.talk else text) + one.text for text, one in zip(texts, completions, strict=True)]

    def converse(self, talk: chat.Chat) -> None:
        turns: list[dict] = []
        cache = KVCache(min(self.model.config.seq_len, 1024))
        notice(CHAT_HELP)
        line = self.cfg.prompt
        while (line := line or read_line()) != "/exit":
            if line == "/reset":
                turns = []
                notice("(a new conversation)")
            elif line == "/help":
                notice(CHAT_HELP)
            elif line:
                try:
                    asked = user_turn(valid_text(line, "your turn"), () if turns else self.cfg.image)
                    turns = self.reply(talk, [*turns, asked], cache)
                except UserError as error:
                    notice(f"error: {error}")
            line = ""

    def reply(self, talk: chat.Chat, turns: list[dict], cache: KVCache) -> list[dict]:
        """The turns after the model has answered them. It replies again as long as it calls tools."""
        for replies in range(1, self.cfg.max_turns + 1):
            turns, prompt = self._fitted(talk, turns)
            reply = self.stream(prompt, cache)
            if not self.tool_use or replies == self.cfg.max_turns:
                break
            (turn, *results), _ = self.tool_use.answer(reply)
            if not results:
                break
            _show("".join(f"({result['name']}: {result['content']})\n" for result in results))
            turns = [*turns, turn, *results]
        return [*turns, {"role": "assistant", "content": reply}]

    def _fitted(self, talk: chat.Chat, turns: list[dict]) -> tuple[list[dict], list[int]]:
        """The latest turns that leave room for a reply, and their prompt."""
        context = self.model.config.seq_len
        room = context - min(self.cfg.max_new_tokens, context // 2)
        tools = self.tool_use.toolbox.schemas if self.tool_use else None
        while len(prompt := talk.prompt(Conversation(opening(self.cfg.system) + turns, tools))) > room:
            questions = [place for place, turn in enumerate(turns) if turn["role"] == "user"]
            if len(questions) == 1:
                break
            notice("(the context is full: forgetting the oldest exchange)")
            turns = turns[questions[1] :]
        if len(prompt) > context:
            notice(f"warning: the model sees only the last {context} of this turn's {len(prompt)} tokens")
        elif len(prompt) > room:
            notice(f"warning: after {context - len(prompt)} tokens of reply, the context cuts this turn")
        return turns, prompt


def _show(text: str) -> None:
    """A terminal would obey the escape codes in a sample. A file or a pipe gets the text as it is."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def read_line() -> str:
    if sys.stdin.isatty():
        with suppress(ImportError):  # Windows has none, and its console edits lines by itself
            import readline  # noqa: F401  (it gives `input` the arrow keys and a history)
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt) as interruption:
        notice("")
        return "/exit" if isinstance(interruption, EOFError) else ""


def check(cfg: Settings, model: Any, talk: chat.Chat | None) -> None:
    """Refuse what this kind of model cannot do."""
    if isinstance(model, T5) and (cfg.chat or cfg.system or cfg.image or not (bulk.typed_prompts(cfg) or cfg.data)):
        raise UserError(f"{cfg.init_from} is a T5: it needs --prompt or --data, and takes no chat, system or image")
    if cfg.raw and (cfg.chat_template or cfg.template_args):
        raise UserError("raw=True turns the template off, so it takes no chat_template or template_args")
    if cfg.num_beams > 1 and not isinstance(model, T5):
        raise UserError(f"num_beams is for a T5, and {cfg.init_from} is a decoder")
    if (cfg.image or cfg.vision_tower) and not Gallery.of(model.config):
        raise UserError(f"{cfg.init_from} reads no pictures. sft.py teaches it with --vision_tower")
    chat_flags = [f"--{name}" for name in ("chat", "system", "image") if getattr(cfg, name)]
    if chat_flags and not talk:
        reason = "raw=True turns the template off" if cfg.raw else "it was not trained to chat. Run sft.py on it"
        raise UserError(f"{cfg.init_from} takes no {chat_flags[0]}: {reason}")


def main(cfg: Settings) -> None:
    with parallel.start(cfg) as world, world.autocast():
        model, tokenizer = hf.load(cfg.init_from, world.device, world.dtype, cfg.quantize)
        talk = None if cfg.raw else chat.of_model(tokenizer, cfg)
        check(cfg, model, talk)
        model_check.speed_up(model, world)
        if talk and (cfg.image or cfg.data) and (gallery := Gallery.of(with_vision(model.config, cfg))):
            talk.gallery = gallery
            encode_prompt(tokenizer, cfg.prompt, talk, images=cfg.image)  # this puts the pictures in the gallery
            model.features = gallery.features(world.device, cfg.cache_dir)
        generator = torch.Generator(world.device)
        generator.manual_seed(generator.seed() if cfg.seed is None else cfg.seed)
        tool_use = ToolUse(talk, cfg) if cfg.tools else None
        writer = Writer(cfg, model, tokenizer, talk, generator, tool_use)
        if cfg.data or cfg.out or (tool_use and cfg.prompts):
            cfg = held_out.with_run_fields(cfg)
            if world.is_main:
                bulk.answer_rows(cfg, Answerer(model, tokenizer, talk, world, cfg.batch_size, tool_use), generator)
        elif cfg.chat and talk:
            writer.converse(talk)
        elif tool_use and talk:
            for _ in range(cfg.num_samples):
                writer.reply(talk, [user_turn(valid_text(cfg.prompt, "the prompt"), cfg.image)], KVCache(1024))
        elif cfg.prompts or isinstance(model, T5):
            writer.sample_in_batches()
        else:
            writer.sample_one_prompt()


if __name__ == "__main__":
    launch(main, Settings)
