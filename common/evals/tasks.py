"""Benchmark rows, in their common layouts, as questions. Prompts and scores follow lm-evaluation-harness."""

import math
import re
import statistics
import unicodedata
from decimal import Decimal
from typing import Any, NamedTuple

from common.chat.conversations import PROMPTS, RESPONSES, TURNS, Conversation, FieldSettings, lowered, parse
from common.console import UserError
from common.finding import valid_text
from common.tables.records import Row
from common.tokenizer import Tokenizer

_NUMBER = re.compile(r"(?:(?<![\d)])-)?(?:\d[\d,]*(?:\.\d+)?|(?<![\w.])\.\d+)")


class Question(NamedTuple):
    prompt: str
    options: list[str]  # for a last word, only the right one
    gold: int = 0


def detect(row: Row, text_field: str) -> str:
    """The task that a row's fields suggest."""
    fields = lowered(row.fields()) if not isinstance(row.value, str | list) else {}
    if isinstance(row.value, str) or text_field.lower() in fields:
        return "text"
    if fields.keys() & {"choices", "sol1", "endings"}:
        return "choice"
    if "continuation" in fields:
        return "last_word"
    if fields.keys() >= {"chosen", "rejected"} and not fields.keys() & RESPONSES:
        return "preference"
    if "####" in str(fields.get("answer")):
        return "exact"
    is_pair = fields.keys() & PROMPTS and fields.keys() & RESPONSES
    return "chat" if isinstance(row.value, list) or fields.keys() & TURNS or is_pair else "text"


def _text(row: Row, *names: str) -> str:
    fields = lowered(row.fields())
    value = next((fields[name] for name in names if name in fields), None)
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise row.error(f"expected text in {' or '.join(names)}")
    return valid_text(str(value), row.where)


def choice(row: Row) -> Question:
    """A question from the fields query, choices and gold, or from ARC's, PIQA's or HellaSwag's own fields."""
    fields = lowered(row.fields())
    if "endings" in fields:
        return _hellaswag(row, fields)
    options: Any = [fields.get("sol1"), fields.get("sol2")] if "sol1" in fields else fields.get("choices")
    gold = _text(row, "gold", "answerkey", "label", "answer").strip()
    labels: list[str] = []
    if isinstance(options, dict):
        options, labels = options.get("text"), [str(label) for label in options.get("label", [])]
    if not isinstance(options, list) or len(options) < 2 or not all(isinstance(o, str) and o for o in options):
        raise row.error("choices must be a list of two or more texts")
    if not labels and fields.get("answer") in options:  # the answer is spelt out
        if gold.isdecimal() and int(gold) < len(options) and options[int(gold)] != gold:
            raise UserError(f"{row.where}: is '{gold}' an option or its number? Give the number, from 0, as gold")
        labels = [option.strip() for option in options] if len(gold) > 1 or gold.isdecimal() else []
    labels = labels or [str(i) if gold.isdecimal() else chr(ord("A") + i) for i in range(len(options))]
    if gold not in labels:
        raise UserError(f"{row.where}: the right answer '{gold}' is none of {', '.join(labels)}")
    question = _text(row, "query", "question", "goal").removeprefix("Question: ").removesuffix("\nAnswer:")
    return Question(f"Question: {question.removesuffix(chr(10))}\nAnswer:", options, labels.index(gold))


def _hellaswag(row: Row, fields: dict[str, Any]) -> Question:
    """The activity and a context, which an ending continues. WikiHow's markup in brackets is left out."""

    def cleaned(text: str) -> str:
        text = text.strip().replace(" [title]", ". ")
        return re.sub(r"\[.*?\]", "", text).replace("  ", " ")

    endings = fields["endings"]
    if not isinstance(endings, list) or len(endings) < 2 or not all(isinstance(e, str) and e for e in endings):
        raise row.error("endings must be a list of two or more texts")
    label = str(fields.get("label")).strip()
    if label not in map(str, range(len(endings))):
        raise row.error("label must be the right ending's number. HellaSwag's test split has none: use validation")
    context = f"{_text(row, 'ctx_a')} {str(fields.get('ctx_b') or '').capitalize()}"
    return Question(cleaned(f"{_text(row, 'activity_label')}: {context}"), list(map(cleaned, endings)), int(label))


def last_word(row: Row) -> Question:
    """A question from the fields context and continuation, or from a text whose last word is asked for."""
    if "continuation" in lowered(row.fields()):
        return Question(_text(row, "context"), [_text(row, "continuation").lstrip(" ")])
    context, _, word = _text(row, "text").rpartition(" ")
    return Question(context, [word])


def exact(row: Row, cfg: FieldSettings) -> tuple[Conversation, str]:
    """What is asked, and the answer. Of a worked answer, as in GSM8K, only what follows #### counts."""
    conversation = parse(row, cfg)
    reply = conversation.messages.pop() if len(conversation.messages) > 1 else {"role": None, "content": ""}
    answer = final_answer(str(reply["content"]))
    if reply["role"] != "assistant" or not answer or not conversation.messages[-1]["content"].strip():
        raise row.error("expected a question and its answer")
    return conversation, answer


def final_answer(text: str) -> str:
    """The text after any <think> block, and after a #### on its last line. On other lines, #### is a heading."""
    text = _after_thinking(text).strip()
    _, marked, after = text.rpartition("####")
    return after.strip() if marked and "\n" not in after.strip() else text


def _after_thinking(text: str) -> str:
    """The text after the last <think> block. A block that was cut off holds no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def continuation_ids(tokenizer: Tokenizer, context: str, option: str) -> tuple[list[int], int]:
    """The ids of a context with an option after it, and how many belong to the context."""
    prefix = tokenizer.prefix if context.strip() else tokenizer.prefix or [tokenizer.eos_id]
    ids = prefix + tokenizer.encode(f"{context} {option}")
    return ids, min(len(ids) - 1, len(prefix) + len(tokenizer.encode(context.rstrip())))


def is_right(completion: str, answer: str) -> bool:
    """A number is right if it is the first after ####, or else the last one written.

    Other text must be the completion's first lines, apart from letter case, spacing and a final full stop.
    """
    completion, answer = _after_thinking(completion), _after_thinking(answer).strip()
    if "\nQuestion:" not in answer:
        completion = completion.partition("\nQuestion:")[0]  # a base model goes on to ask itself the next
    before, marked, after = completion.partition("####")
    if not _NUMBER.fullmatch(answer):
        wanted = _lines(answer)
        written = after if marked and "####" not in answer else completion
        return _lines(written)[: len(wanted) or None] == wanted
    numbers = _NUMBER.findall(after)[:1] or _NUMBER.findall(before)[-1:]
    return any(Decimal(number.replace(",", "")) == Decimal(answer.replace(",", "")) for number in numbers)


def _lines(text: str) -> list[str]:
    lines = unicodedata.normalize("NFC", text).casefold().splitlines()
    return [" ".join(line.split()).rstrip(". ") for line in lines if line.strip()]


def mean_and_error(name: str, values: list[float]) -> dict[str, float | None]:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {name: statistics.fmean(values), f"{name}_stderr": error}
