"""Chat files as training examples in flat arrays, with an account of every row."""

import hashlib
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from common import conversations, records
from common.chat import Chat, Encoded, Rendered
from common.console import UserError, excerpt, notice, progress
from common.records import Row

RowSource = str | list[str] | Callable[[], Iterable[dict]] | None


@dataclass(kw_only=True)
class ExampleSettings(conversations.FieldSettings):
    seq_len: int = 2048  # longest conversation, in tokens; longer ones are cut, at the end of a reply if possible
    mask_prompt: bool = True  # train on replies only; False: on every token
    skip_bad_rows: bool = False  # count malformed rows and go on, instead of stopping at the first

    LIMITS: ClassVar[dict] = {"seq_len": (2, math.inf)}


def rows_of(data: RowSource) -> Iterator[Row]:
    """The rows of files, or those that a function in a config file makes."""
    if callable(data):
        yield from (Row(f"{name_of(data)}, row {number}", row) for number, row in enumerate(data(), start=1))
        return
    names = records.as_list(data)
    paths, passed = records.find_files(names)
    passed |= {p: "not a table" for p in paths if records.suffix(p) not in records.TABLES and len(paths) > len(names)}
    if passed:
        notice(records.describe_passed(passed))
    for path in paths:
        if path not in passed:
            yield from records.read_rows(path)


def name_of(data: RowSource) -> str:
    return f"{data.__name__}()" if callable(data) else ", ".join(records.as_list(data))


class Examples:
    """Memory is that of the tokens: an id and a two-byte weight each."""

    def __init__(self, rows: Iterator[Row], name: str, chat: Chat, cfg: ExampleSettings) -> None:
        self.name, self.chat, self.cfg = name, chat, cfg
        self.rows_read = 0
        self.notes: Counter[str] = Counter()  # what happened to rows that were not taken as they are
        self._first_place: dict[str, str] = {}
        self._digest = hashlib.sha256()
        self._first: Encoded | None = None
        ids, weights, ends = array("B"), array("B"), array("q", [0])
        rendered = self._render(progress("reading", None, iterable=rows, unit=" rows"))
        while group := list(itertools.islice(rendered, 64)):
            for (row, _), example in zip(group, chat.encode([one for _, one in group]), strict=True):
                self._first = self._first or example
                if length := self._fit(row, example):
                    ids.frombytes(example.ids[:length].astype(chat.tokenizer.dtype).tobytes())
                    weights.frombytes(example.weights[:length].tobytes())
                    ends.append(ends[-1] + length)
        self.ids, self.weights = np.frombuffer(ids, chat.tokenizer.dtype), np.frombuffer(weights, np.float16)
        self.ends = np.frombuffer(ends, np.int64)
        self.lengths = np.diff(self.ends)
        self.fingerprint = self._digest.hexdigest()[:16]  # of the conversations: a template may print today's date
        if not len(self):
            first = f"\nThe first one renders as:\n{self.marked(*self._first[:2], limit=400)}" if self._first else ""
            raise UserError(f"no row can be trained on.\n{self.report()}{first}")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(self.ends[index], self.ends[index + 1])
        return self.ids[span], self.weights[span]

    def _note(self, what: str, where: str) -> None:
        self.notes[what] += 1
        self._first_place.setdefault(what, where)

    def _render(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Rendered]]:
        for row in rows:
            self.rows_read += 1
            try:
                if rendered := self._render_row(row):
                    yield row, rendered
            except UserError as error:
                if not self.cfg.skip_bad_rows:
                    raise UserError(f"{error}\nMend the row, or set --skip_bad_rows") from error
                self._note("dropped, malformed", str(error))

    def _render_row(self, row: Row) -> Rendered | None:
        conversation = conversations.parse(row, self.cfg, lambda what: self._note(what, row.where))
        messages, count = conversation.messages, len(conversation.messages)
        self._digest.update(repr(conversation).encode())
        for message in messages:
            if message["role"] == "assistant" and not (message["content"].strip() or "tool_calls" in message):
                message["weight"] = 0.0  # it would teach the model to say nothing
        if any(message["role"] == "assistant" for message in messages):
            while messages[-1]["role"] != "assistant":
                messages.pop()
        try:
            rendered = self.chat.render(conversation) if messages else None
        except UserError as error:
            raise UserError(f"{row.where}: {error}: {excerpt(row.value, 160)}") from error
        if not messages:
            self._note("dropped, no turns", row.where)
        elif len(messages) < count:
            self._note("turns after the last reply ignored", row.where)
        if rendered and not rendered.shows(conversation):
            self._note("the chat template leaves out some of the text, such as earlier reasoning", row.where)
        return rendered

    def _fit(self, row: Row, example: Encoded) -> int:
        """How many of an example's tokens to keep."""
        limit, wanted = self.cfg.seq_len, example.turn_ends[-1] if example.turn_ends else 0
        if not self.cfg.mask_prompt:
            example.weights[:], wanted = 1, len(example.ids)
        example.weights[:1] = 0  # nothing predicts the first token
        if not example.weights.any():
            self._note("dropped, no reply, or only empty ones or ones of weight 0", row.where)
            return 0
        if wanted <= limit:
            return wanted
        if fitting := [end for end in example.turn_ends if end <= limit]:
            self._note(f"truncated to seq_len={limit}, at the end of a reply", row.where)
            return fitting[-1]
        if example.weights[:limit].any():
            self._note(f"truncated to seq_len={limit}, within a reply", row.where)
            return limit
        self._note(f"dropped, the prompt alone fills seq_len={limit}", f"{row.where}, which needs {wanted}")
        return 0

    def report(self) -> str:
        cut, dropped = (sum(n for what, n in self.notes.items() if what.startswith(x)) for x in ("trunc", "drop"))
        share = np.count_nonzero(self.weights) / max(1, len(self.ids))
        summary = f"{self.name}: {self.rows_read:,} rows read, {cut:,} truncated, {dropped:,} dropped; "
        summary += f"{len(self.ids):,} tokens, {share:.1%} of them supervised"
        details = [f"  {count:,} x {what} (first: {self._first_place[what]})" for what, count in self.notes.items()]
        return "\n".join([summary, *details])

    def preview(self, count: int) -> str:
        return "\n".join(f"--- example {i + 1} ---\n{self.marked(*self[i])}" for i in range(min(count, len(self))))

    def marked(self, ids: np.ndarray, weights: np.ndarray, limit: int | None = None) -> str:
        """An example's text, with the trained tokens in double brackets."""
        runs = itertools.groupby(zip(ids[:limit].tolist(), weights > 0, strict=False), key=lambda pair: pair[1])
        texts = ((trained, self.chat.tokenizer.decode(id for id, _ in run)) for trained, run in runs)
        return "".join(f"[[{text}]]" if trained else text for trained, text in texts)
