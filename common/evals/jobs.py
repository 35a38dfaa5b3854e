"""What a row asks and expects, and the scores of the three jobs that people tune for: labels, JSON and tool calls."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from common.chat import conversations
from common.chat.chat import Chat
from common.chat.conversations import Conversation
from common.console import UserError, notice
from common.evals import questions
from common.evals.report import Report
from common.inference.tools import CallFormat
from common.tables.rows import Row

_MAX_LABELS, _MAX_NUMBERS, _MAX_LABEL_WORDS = 100, 11, 5
_CONFUSIONS = 5  # that are listed
Calls = list[tuple[str, Any]]  # the name and the arguments of each


class Asked(NamedTuple):
    row: Row
    conversation: Conversation
    expected: str | None = None
    calls: Calls = []


def asked(row: Row, cfg: Any, needs_answer: bool) -> Asked:
    """The model writes the last reply or, unless it runs the tools itself, the last that calls one.

    Of a worked answer, as in GSM8K, only what follows #### is expected.
    """
    whole = conversations.parse(conversations.split_transcripts(row, cfg), cfg)
    replies = [number for number, turn in enumerate(whole.messages) if turn["role"] == "assistant"]
    calling = [number for number in replies if "tool_calls" in whole.messages[number] and not cfg.tools]
    last = max(calling or replies, default=0)
    conversation = whole._replace(messages=whole.messages[: last or None])
    if calling and last:
        functions = [call["function"] for call in whole.messages[last]["tool_calls"]]
        calls = [(function["name"], function["arguments"]) for function in functions]
        return Asked(row, conversation, json.dumps(functions, ensure_ascii=False), calls)
    expected = last and questions.final_answer(whole.messages[last]["content"])
    if needs_answer and not (expected and whole.messages[last - 1]["content"].strip()):
        raise row.error("expected a question and its answer")
    return Asked(row, conversation, expected or None)


def job_of(rows: list[Asked], cfg: Any) -> str | None:
    """What the expected answers are, if they are of one kind."""
    expected = [row.expected for row in rows if row.expected]
    if not expected or cfg.tools:
        return None
    if any(row.calls or row.conversation.tools for row in rows):
        return "tool calls"
    if all(_parsed(text) is not None for text in expected):
        return "JSON"
    labels = _labels(expected)
    limit = _MAX_NUMBERS if all(label.isdecimal() for label in labels) else _MAX_LABELS
    are_short = all(len(label.split()) <= _MAX_LABEL_WORDS for label in labels)
    return "labels" if are_short and len(labels) <= min(limit, len(expected) / 2) else None


def score(job: str | None, rows: list[Asked], report: Report, chat: Chat | None) -> None:
    """Give a score to each of the report's rows that expects an answer, and add the job's scores to the report."""
    judged = [(row, shown) for row, shown in zip(rows, report.rows, strict=True) if row.expected]
    expected, replies = ([shown[name] for _, shown in judged] for name in ("expected", "completion"))
    more = Report({"job": job} if job else {})
    if job == "tool calls":
        right = _score_calls([row for row, _ in judged], replies, more, chat)
    elif job == "JSON":
        right = _score_json(expected, replies, more)
    elif job == "labels":
        right = _score_labels(expected, replies, more)
    else:
        right = list(map(questions.is_right, replies, expected))
    for (_, shown), is_right in zip(judged, right, strict=False):
        shown["score"] = float(is_right)
    if right:
        report.mean("accuracy", right)
    report.scores |= more.scores
    report.terms |= more.terms


def _labels(expected: list[str]) -> list[str]:
    """Each once, in its first spelling."""
    return sorted({tuple(questions.lines(text)): text for text in reversed(expected)}.values())


def _score_labels(expected: list[str], replies: list[str], report: Report) -> list[bool]:
    """As in scikit-learn, a label that is never given has a precision of 0."""
    labels = _labels(expected)

    def label_of(text: str) -> str | None:
        return next((label for label in labels if questions.is_right(text, label)), None)

    truths, guesses = list(map(label_of, expected)), list(map(label_of, replies))
    hits = Counter(truth for truth, guess in zip(truths, guesses, strict=True) if truth == guess)
    due, given = Counter(truths), Counter(guesses)
    f1 = [2 * hits[label] / (due[label] + given[label] or 1) for label in labels]
    report.scores["macro_f1"] = sum(f1) / len(f1)
    report.mean("no_label", [guess is None for guess in guesses])
    for label in labels:
        report.scores[f"precision/{label}"] = hits[label] / (given[label] or 1)
        report.scores[f"recall/{label}"] = hits[label] / (due[label] or 1)
    together = zip(truths, guesses, replies, strict=True)
    wrong = Counter((truth, guess or reply) for truth, guess, reply in together if truth != guess)
    report.scores["confusions"] = [[*pair, count] for pair, count in wrong.most_common(_CONFUSIONS)]
    return [truth == guess for truth, guess in zip(truths, guesses, strict=True)]


def _parsed(text: str) -> Any:
    """The object or list that the whole text spells, if any. A program could not read one with words around it."""
    with suppress(ValueError, RecursionError):
        value = json.loads(questions.after_thinking(text))
        return value if isinstance(value, dict | list) else None
    return None


def _canonical(value: Any) -> str:
    """Equal whatever the order of the keys. 2.0 is 2, but true is not 1, and "2" is not 2."""
    return json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)


def _number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Those of nested objects are named as in `address.city`. A list is one value."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _fields(inner, f"{path}.{key}" if path else key)
    elif path:
        yield path, _canonical(value)


def _score_json(expected: list[str], replies: list[str], report: Report) -> list[bool]:
    truths, guesses = list(map(_parsed, expected)), list(map(_parsed, replies))
    report.mean("parses", [guess is not None for guess in guesses])
    by_field = defaultdict(list)
    for truth, guess in zip(truths, guesses, strict=True):
        written = dict(_fields(guess))
        for name, value in _fields(truth):
            by_field[name].append(written.get(name) == value)
    for name, right in by_field.items():
        report.mean(f"accuracy/{name}", right)
    return [_canonical(truth) == _canonical(guess) for truth, guess in zip(truths, guesses, strict=True)]


def _score_calls(rows: list[Asked], replies: list[str], report: Report, chat: Chat | None) -> list[bool]:
    """The order of a reply's calls does not count. Where no call is expected, any reply without one is right."""
    made: list[Calls] = [[] for _ in rows]  # a base model makes none
    if chat:
        schemas = {_canonical(one): one for row in rows for one in row.conversation.tools or []}
        try:
            call_format = CallFormat(chat, list(schemas.values()))
        except UserError as error:
            notice(f"the calls are not scored: {error}")
            return []
        made = [[(call.name, call.arguments) for call in call_format.read(reply)[1]] for reply in replies]
    shares = defaultdict(list)
    right = []
    for row, calls in zip(rows, made, strict=True):
        right.append(sorted(map(_canonical, calls)) == sorted(map(_canonical, row.calls)))
        if row.calls:
            ours, theirs = (sorted(name for name, _ in side) for side in (calls, row.calls))
            shares["function_accuracy"].append(ours == theirs)
            shares["argument_accuracy"].append(right[-1])
            shares["missed_calls"].append(not calls)
        else:
            shares["unwanted_calls"].append(bool(calls))
    for name, values in shares.items():
        report.mean(name, values)
    return right
