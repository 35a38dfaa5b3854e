"""Benchmark rows, in their common layouts, as questions. Prompts and scores follow lm-evaluation-harness."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from common.chat.conversations import PROMPTS, RESPONSES, TURNS
from common.chat.turns import listed
from common.console import UserError
from common.finding import valid_text
from common.tables.rows import Row

# Other ways to write a number, each with its plain form. They are applied in this order.
_SPELLINGS = {
    r"[\u2010-\u2013\u2212\ufe63\uff0d]": "-",
    r"-(\\?\$|[€£¥₹])": "-",
    r"(?<=\d)(,(\\!)?|\{,\}|\\[,;: ]|[\u2009\u202f])(?=(\d\d,)*\d{3}(?!\d))": "",  # between groups of digits
    r"(?<=\d)(?=\\[dt]?frac)": " ",  # two and a half
    r"\\[dt]?frac\s*(?:\{(-?[\d.]+)\}|(\d))\s*(?:\{([\d.]+)\}|(\d))": r"\1\2/\3\4",
}
_DECIMAL = r"\d+(?:\.\d+)?(?:e[-+]?\d{1,3}(?!\d))?|(?<![\w.])\.\d+"
# A sign, the whole part of a mixed number, a numerator and a denominator.
_NUMBER = re.compile(rf"((?<![\d)])-)?(?:(\d+) +(?=\d+/\d))?({_DECIMAL})(?:/(?=[0.]*[1-9])({_DECIMAL}))?")


class Question(NamedTuple):
    prompt: str
    options: list[str]  # for a last word, only the right one
    gold: int = 0


def detect(row: Row, text_field: str) -> str:
    """The task that a row's fields suggest."""
    fields = row.lowered()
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
    fields = row.lowered()
    value = next((fields[name] for name in names if name in fields), None)
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise row.error(f"expected text in {' or '.join(names)}")
    return valid_text(str(value), row.where)


def _nested(row: Row, value: Any) -> Any:
    """A table's cell spells a list or a mapping as text."""
    try:
        items = listed(value, "the list of options")
    except UserError as problem:
        raise row.error(problem) from None
    return items[0] if len(items) == 1 else items


def _options(row: Row, options: Any, name: str) -> list[str]:
    if not isinstance(options, list) or len(options) < 2 or not all(isinstance(o, str) and o for o in options):
        raise row.error(f"{name} must be a list of two or more texts")
    return options


def choice(row: Row) -> Question:
    """A question from the fields query, choices and gold, or from ARC's, PIQA's or HellaSwag's own fields."""
    fields = row.lowered()
    if "endings" in fields:
        return _hellaswag(row, fields)
    options: Any = [fields.get("sol1"), fields.get("sol2")] if "sol1" in fields else fields.get("choices")
    gold = _text(row, "gold", "answerkey", "label", "answer").strip()
    labels: list[str] = []
    options = _nested(row, options)
    if isinstance(options, dict):
        options, labels = options.get("text"), [str(label) for label in options.get("label", [])]
    options = _options(row, options, "choices")
    if gold not in options:
        gold = gold.removesuffix(".0")  # pandas stores a column of whole numbers as floats once it has a gap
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

    endings = _options(row, _nested(row, fields["endings"]), "endings")
    label = str(fields.get("label")).strip().removesuffix(".0")
    if label not in map(str, range(len(endings))):
        raise row.error("label must be the right ending's number. HellaSwag's test split has none: use validation")
    context = f"{_text(row, 'ctx_a')} {str(fields.get('ctx_b') or '').capitalize()}"
    return Question(cleaned(f"{_text(row, 'activity_label')}: {context}"), list(map(cleaned, endings)), int(label))


def last_word(row: Row) -> Question:
    """A question from the fields context and continuation, or from a text whose last word is asked for."""
    if "continuation" in row.lowered():
        return Question(_text(row, "context"), [_text(row, "continuation").lstrip(" ")])
    context, _, word = _text(row, "text").rpartition(" ")
    return Question(context, [word])


def final_answer(text: str) -> str:
    """The text after any <think> block, and after a #### on its last line. On other lines, #### is a heading."""
    text = after_thinking(text).strip()
    _, marked, after = text.rpartition("####")
    return after.strip() if marked and "\n" not in after.strip() else text


def after_thinking(text: str) -> str:
    """The text after the last <think> block. A block that was cut off holds no answer."""
    _, has_thought, reply = text.rpartition("</think>")
    return (reply.lstrip() if has_thought else reply).partition("<think>")[0]


def is_right(completion: str, answer: str) -> bool:
    """A number is right if it is the first after ####, or else the last one written.

    Other text must be the completion's first lines, apart from letter case, spacing and a final full stop.
    """
    completion, answer = after_thinking(completion), after_thinking(answer).strip()
    if "\nQuestion:" not in answer:
        completion = completion.partition("\nQuestion:")[0]  # a base model goes on to ask itself the next
    before, marked, after = completion.partition("####")
    if wanted := _NUMBER.fullmatch(_plain(answer)):
        numbers = _NUMBER.findall(_plain(after))[:1] or _NUMBER.findall(_plain(before))[-1:]
        return any(_value(*number) == _value(*wanted.groups("")) for number in numbers)
    wanted_lines = lines(answer)
    written = after if marked and "####" not in answer else completion
    return lines(written)[: len(wanted_lines) or None] == wanted_lines


def _plain(text: str) -> str:
    text = re.sub("[¼-¾⅐-⅞]", lambda match: " " + unicodedata.normalize("NFKC", match[0]).replace("\u2044", "/"), text)
    for spelling, plain in _SPELLINGS.items():
        text = re.sub(spelling, plain, text)
    return text.strip()


def _value(sign: str, *parts: str) -> Fraction:
    whole, numerator, denominator = (Fraction(Decimal(part or 0)) for part in parts)
    return (whole + numerator / (denominator or 1)) * (-1 if sign else 1)


def lines(text: str) -> list[str]:
    folded = unicodedata.normalize("NFC", text).casefold().splitlines()
    return [" ".join(line.split()).rstrip(". ") for line in folded if line.strip()]
