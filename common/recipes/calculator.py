"""A task in which a tool pays: sums that are too long for a tiny model, and a calculator that it may call."""

import random
import re
from collections.abc import Iterator

from common import files
from common.chat.conversations import Conversation
from common.chat.template import CHATML, TOOLS_AS_TEXT, Template
from common.inference.tools import Call, calling, schema

CALLING_FRACTION = 0.3  # of the worked examples


def calculator(expression: str) -> int:
    """Add whole numbers."""
    return sum(int(term) for term in expression.split("+"))


def _problems(start: int, stop: int) -> Iterator[dict[str, str]]:
    """A slice of one list of distinct sums. Each stage takes its own slice, so no two stages share a problem."""
    for number in random.Random(0).sample(range(900**2), 20_000)[start:stop]:
        first, second = (100 + term for term in divmod(number, 900))
        yield {"prompt": f"{first}+{second}", "answer": str(first + second)}


def held_out_problems() -> Iterator[dict[str, str]]:
    return _problems(0, 300)


def training_problems() -> Iterator[dict[str, str]]:
    return _problems(300, 10_000)


def worked_examples() -> Iterator[dict]:
    """Conversations with right answers, of which only some use the calculator."""
    chance = random.Random(0)
    for row in _problems(10_000, 20_000):
        turns = [{"role": "user", "content": row["prompt"]}]
        if chance.random() < CALLING_FRACTION:
            turns.append(calling([Call("calculator", {"expression": row["prompt"]})]))
            turns.append({"role": "tool", "content": row["answer"]})
        turns.append({"role": "assistant", "content": row["answer"]})
        yield {"messages": turns, "tools": [schema(calculator)]}


def base_text() -> str:
    """A file with the words of those conversations, from which the base model gets its vocabulary."""
    template, texts = Template(TOOLS_AS_TEXT + CHATML, {}), []
    for row, _ in zip(worked_examples(), range(200), strict=False):
        texts += [piece for _, piece in template.render(Conversation(row["messages"], row["tools"]), False)]
    text = "".join(texts).replace("<|im_start|>", "").replace("<|im_end|>", "")
    text = re.sub(r"\d+", "0", text)  # so that digits stay single tokens, which are easier to copy
    folder = files.cached(
        None, f"calls-{files.digest(text)}", lambda draft: files.write_text(draft / "calls.txt", text)
    )
    return str(folder / "calls.txt")
