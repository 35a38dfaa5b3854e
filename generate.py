"""Sample text from a model, or chat with it.

    python generate.py --init_from=out/small --prompt="def main(" --num_samples=3
    python generate.py --init_from=out/sft --chat
    python generate.py --init_from=out/sft --data=questions.csv --out=answers.jsonl
    python generate.py --init_from=out/vision --image=photo.jpg --prompt="What is this?"
    python generate.py --init_from=out/translate --prompt="Good morning." --num_beams=5

On a chat model a prompt is the user's turn, and on a T5 the source. Of those, only the reply is printed.
"""

import itertools
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field

from common import parallel
from common.chat.conversations import Conversation
from common.cli import launch
from common.console import UserError, notice, printable
from common.evals import held_out
from common.inference import bulk
from common.inference.answers import Answer, Answerer, PromptSettings, asking, open_model
from common.sampling import generate, stream_text
from common.tables.rows import RowSource
from model import KVCache

CHAT_HELP = "/reset forgets the conversation; Ctrl-C drops a line or ends a reply; /exit or Ctrl-D leaves"


@dataclass
class Settings(PromptSettings, bulk.RowsSettings):
    prompt: str = ""  # the text to continue, or the user's turn; empty: a new document
    prompts: list[str] = field(default_factory=list)  # several prompts, completed in batches
    data: RowSource = None  # a table of prompts, or a text file with a prompt on each line
    out: str | None = None  # write the rows of data with their completions to this JSONL file; it can be resumed
    num_samples: int = 1  # samples of each prompt
    chat: bool = False  # talk in the terminal; /reset forgets the conversation, /exit or Ctrl-D leaves
    image: list[str] = field(default_factory=list)  # pictures to show before the prompt, for a vision model

    MAIN = ["init_from", "prompt", "chat", "system", "data", "out"]
    MAIN += ["max_new_tokens", "temperature", "num_samples", "seed", "quantize"]
    RESETS = dict.fromkeys(["chat", "prompt", "prompts"], "data")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data and (self.typed or self.chat or self.image):
            raise UserError("data holds the prompts, so it takes no prompt, prompts, chat or image")
        if self.chat and (self.prompts or self.out or self.num_samples != 1):
            raise UserError("chat is one conversation in the terminal, so it takes no prompts, out or num_samples")
        if self.out and not (self.data or self.typed):
            raise UserError("out needs prompts to answer: give --data=FILE")

    @property
    def typed(self) -> list[str]:
        return [self.prompt, *self.prompts] if self.prompt else self.prompts


def show(text: str) -> None:
    """A terminal would obey the escape codes in a sample. A file or a pipe gets the text as it is."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def stream(cfg: Settings, lm: Answerer, prompt: list[int], cache: KVCache) -> str:
    """Print a completion as it comes. In a chat, Ctrl-C ends just the reply."""
    steps = generate(lm.model, lm.tokenizer, [prompt], cfg, lm.generator, cache)
    tokens, again = itertools.tee(token for (token,) in steps)
    written = ""
    try:
        for text in stream_text(lm.tokenizer, prompt, tokens):
            show(text)
            written += text
        stopped = not lm.tokenizer.stop_ids.isdisjoint(again)
    except KeyboardInterrupt:
        cache.tokens = None  # it may hold half a step
        stopped = True
        if not cfg.chat:
            raise
    print()
    lm.report_cuts([Answer(written, stopped, len(prompt) > lm.model.config.seq_len, [])])
    return written


def reply(cfg: Settings, lm: Answerer, turns: list[dict], cache: KVCache) -> list[dict]:
    """The turns after the model has answered them. It replies again as long as it calls tools."""
    context = lm.model.config.seq_len
    room = context - min(cfg.max_new_tokens, context // 2)
    for replies in range(1, cfg.max_turns + 1):
        while len(prompt := lm.encode(Conversation(turns))) > room:
            questions = [place for place, turn in enumerate(turns) if turn["role"] == "user"]
            if len(questions) == 1:
                break
            notice("(the context is full: forgetting the oldest exchange)")
            turns = turns[questions[1] :]
        text = stream(cfg, lm, prompt, cache)
        if not lm.tool_use or replies == cfg.max_turns:
            break
        (turn, *results), _ = lm.tool_use.answer(text)
        if not results:
            break
        show("".join(f"({result['name']}: {result['content']})\n" for result in results))
        turns = [*turns, turn, *results]
    return [*turns, {"role": "assistant", "content": text}]


def converse(cfg: Settings, lm: Answerer, cache: KVCache) -> None:
    turns: list[dict] = []
    notice(CHAT_HELP)
    line = cfg.prompt
    while (line := line or read_line()) != "/exit":
        if line == "/reset":
            turns = []
            notice("(a new conversation)")
        elif line == "/help":
            notice(CHAT_HELP)
        elif line:
            try:
                asked = asking(line, "your turn", () if turns else cfg.image)
                turns = reply(cfg, lm, turns + asked.messages, cache)
            except UserError as error:
                notice(f"error: {error}")
        line = ""


def read_line() -> str:
    if sys.stdin.isatty():
        with suppress(ImportError):  # Windows has none, and its console edits lines by itself
            import readline  # noqa: F401  (it gives `input` the arrow keys and a history)
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt) as interruption:
        notice("")
        return "/exit" if isinstance(interruption, EOFError) else ""


def one_prompt(cfg: Settings, lm: Answerer, shown: str) -> None:
    asked = asking(cfg.prompt, images=cfg.image)
    cache = KVCache(min(lm.model.config.seq_len, len(lm.encode(asked)) + cfg.max_new_tokens))
    lm.see_pictures()
    for number in range(cfg.num_samples):
        if cfg.chat:
            converse(cfg, lm, cache)
        else:
            show(f"---\n{shown}" if number else shown)
            reply(cfg, lm, asked.messages, cache)


def main(cfg: Settings) -> None:
    if cfg.typed and all(map(os.path.isfile, cfg.typed)):
        raise UserError(f"a prompt is a text, and {cfg.typed[0]} is a file. --data={cfg.typed[0]} answers those in it")
    cfg = held_out.with_run_fields(cfg)
    bulk.check_out(cfg)
    with parallel.start(cfg) as world, world.autocast():
        lm = Answerer(*open_model(cfg.init_from, cfg, world), world, cfg, cfg.batch_size, cfg.seed, cfg.raw)
        is_t5 = lm.model.config.has_encoder
        continues = not (lm.chat or is_t5)  # then a sample is shown after its prompt
        if is_t5 and not (cfg.typed or cfg.data):
            raise UserError(f"{cfg.init_from} is a T5: it needs --prompt or --data")
        if continues and lm.tokenizer.kind != "char" and any(text.endswith(" ") for text in cfg.typed):
            notice("the prompt ends in a space. Words bring their own, so the model will hardly write one")

        if cfg.data or cfg.out or (cfg.tools and cfg.prompts):
            if world.is_main:
                bulk.answer_rows(cfg, lm)
        elif cfg.prompts or is_t5:
            prompts = [text for text in cfg.typed for _ in range(cfg.num_samples)]
            texts = lm.texts(asking(prompt, images=cfg.image) for prompt in prompts)
            if continues:
                texts = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
            show("---\n".join(f"{text}\n" for text in texts))
        else:
            one_prompt(cfg, lm, shown=cfg.prompt if continues else "")


if __name__ == "__main__":
    launch(main, Settings)
