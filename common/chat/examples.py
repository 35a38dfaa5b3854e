"""Chat files as training examples in flat arrays, with an account of every row."""

import functools
import hashlib
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from common import files
from common.chat import conversations, replies
from common.chat.chat import Chat, Encoded, Rendered
from common.chat.conversations import Conversation
from common.chat.skeletons import Skeletons
from common.chat.template import Templates
from common.console import UserError, progress
from common.tables.records import Row
from model_vision import FIRST_IMAGE_ID

_GROUP = 128  # rows that are encoded at once
_ARRAYS = ("row_numbers", "ids", "weights", "ends", "lengths")


@dataclass(kw_only=True)
class ExampleSettings(conversations.FieldSettings):
    seq_len: int = 2048  # conversations are truncated to this many tokens, after a whole reply if possible
    mask_prompt: bool = True  # train on replies only; False: on every token

    LIMITS: ClassVar[dict] = {"seq_len": (2, math.inf)}


class Tally:
    """What happened to the rows that were not taken as they are."""

    def __init__(self) -> None:
        self.rows_read = 0
        self.notes: Counter[str] = Counter()
        self._first_place: dict[str, str] = {}
        self._last_place: dict[str, str] = {}

    def note(self, what: str, where: str) -> None:
        if self._last_place.get(what) != where:  # both sides of a pair count once
            self.notes[what] += 1
        self._first_place.setdefault(what, where)
        self._last_place[what] = where

    @contextmanager
    def reading(self, skip_bad_rows: bool) -> Iterator[None]:
        """One row."""
        self.rows_read += 1
        try:
            yield
        except UserError as error:
            if not skip_bad_rows:
                raise UserError(f"{error}\nIf only some rows are like this, fix them or set --skip_bad_rows") from error
            self.note("dropped, malformed", str(error))

    def report(self, name: str, more: str = "") -> str:
        cut, dropped = (sum(n for what, n in self.notes.items() if what.startswith(x)) for x in ("trunc", "drop"))
        summary = f"{name}: {self.rows_read:,} rows read, {cut:,} truncated, {dropped:,} dropped{more}"
        return "\n".join([summary, *self.details()])

    def details(self) -> list[str]:
        return [f"  {count:,} x {what} (first: {self._first_place[what]})" for what, count in self.notes.items()]


class Examples:
    """Memory is that of the tokens: an id and a two-byte weight each."""

    SEQUENCES = 1  # in an example

    def __init__(self, rows: Iterator[Row], name: str, chat: Chat, cfg: ExampleSettings) -> None:
        self.name, self.chat, self.cfg = name, chat, cfg
        self.tally = Tally()
        self._digest = hashlib.sha256()
        self._first: Encoded | None = None
        self._longest_token = max(map(len, chat.tokenizer.vocab))
        self._skeletons = Skeletons(chat)
        self.systems: set[str | None] = set()  # the rows' system prompts, until two differ
        ids, weights, ends, origins = array("B"), array("B"), array("q", [0]), array("q")
        dtype = np.uint32 if chat.gallery else chat.tokenizer.dtype
        rendered = self._render(progress("reading", None, iterable=rows, unit=" rows"))
        for number, row, encoded in self._encode(rendered):
            for example, length in self._fit_row(row, encoded):
                ids.frombytes(example.ids[:length].astype(dtype).tobytes())
                weights.frombytes(example.weights[:length].tobytes())
                ends.append(ends[-1] + length)
                origins.append(number)
        self.row_numbers = np.frombuffer(origins, np.int64)[:: self.SEQUENCES]  # of each example, from 0
        self.ids, self.weights = np.frombuffer(ids, dtype), np.frombuffer(weights, np.float16)
        self.ends = np.frombuffer(ends, np.int64)
        self.lengths = np.diff(self.ends)
        self.fingerprint = self._digest.hexdigest()[:16]  # of the conversations: a template may print today's date
        if not len(self):
            first = f"\nThe first one renders as:\n{self.marked(*self._first[:2], limit=400)}" if self._first else ""
            raise UserError(f"no row can be trained on.\n{self.report()}{first}")

    def __len__(self) -> int:
        return len(self.lengths) // self.SEQUENCES

    def __getitem__(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        borders = self.ends[index * self.SEQUENCES :][: self.SEQUENCES + 1]
        return [(self.ids[start:end], self.weights[start:end]) for start, end in itertools.pairwise(borders)]

    def save(self, folder: Path) -> None:
        for name in _ARRAYS:
            np.save(folder / f"{name}.npy", getattr(self, name))
        state = {"fingerprint": self.fingerprint, "systems": list(self.systems), "tally": vars(self.tally)}
        files.write_json(folder / "state.json", state | {"templates": self.chat.tokenizer.config.get("chat_template")})

    @classmethod
    def load(cls, folder: Path, name: str, chat: Chat, cfg: ExampleSettings) -> Self:
        """As they were saved. `chat` gets the extensions that reading them gave its template."""
        examples, state = cls.__new__(cls), files.read_json(folder / "state.json")
        examples.name, examples.chat, examples.cfg = name, chat, cfg
        vars(examples).update({name: np.load(folder / f"{name}.npy") for name in _ARRAYS})
        examples.fingerprint, examples.systems, examples.tally = state["fingerprint"], set(state["systems"]), Tally()
        vars(examples.tally).update(state["tally"])
        if state["templates"] != chat.tokenizer.config.get("chat_template"):
            chat.tokenizer.config["chat_template"] = state["templates"]
            chat.templates = Templates(chat.tokenizer)
        return examples

    def _encode(self, rows: Iterator[tuple[int, Row, list[Rendered]]]) -> Iterator[tuple[int, Row, list[Encoded]]]:
        """The tokenizer works on one group of rows while Python renders the next."""
        group = list(itertools.islice(rows, _GROUP))
        with ThreadPoolExecutor(1) as pool:
            while group:
                texts = [one for _, _, sequences in group for one in sequences]
                encoding = pool.submit(self.chat.encode, texts, self.cfg.seq_len)
                following = list(itertools.islice(rows, _GROUP))
                encoded = iter(encoding.result())
                yield from ((number, row, [next(encoded) for _ in sequences]) for number, row, sequences in group)
                group = following

    def _render(self, rows: Iterable[Row]) -> Iterator[tuple[int, Row, list[Rendered]]]:
        for number, row in enumerate(rows):
            with self.tally.reading(self.cfg.skip_bad_rows):
                sequences = [one for conversation in self._parse(row) for one in self._render_one(row, conversation)]
                yield number, row, sequences

    def _with_turns(self, row: Row) -> Row:
        return conversations.split_transcripts(row, self.cfg) if self.chat.has_roles else row

    def _parse(self, row: Row) -> list[Conversation]:
        row, wanted = conversations.verdict(self._with_turns(row), self.cfg)
        conversation = conversations.parse(row, self.cfg, lambda what: self.tally.note(what, row.where))
        if not wanted:
            self.tally.note("dropped, labelled false: a reply not to imitate", row.where)
            return []
        if not conversation.messages:
            self.tally.note("dropped, no turns", row.where)
        return [conversation] if conversation.messages else []

    def _render_one(self, row: Row, conversation: Conversation) -> list[Rendered]:
        messages = conversation.messages
        if len(self.systems) < 2:
            self.systems.add(conversation.system)
        unnamed = [message | {"images": None} for message in messages]  # pictures count by their content
        self._digest.update(repr((unnamed, conversation.tools)).encode())
        answers = [message for message in messages if message["role"] == "assistant"]
        for reply in answers:
            if not (reply["content"].strip() or "tool_calls" in reply or "reasoning_content" in reply):
                reply["weight"] = 0.0  # it would teach the model to say nothing
        while answers and messages[-1] is not answers[-1]:
            self.tally.note("turns after the last reply ignored", row.where)
            messages.pop()
        with row.named_in_errors():
            self._digest.update(self.chat.templates.variant(conversation).encode())
            kept = replies.within(conversation, self.cfg.seq_len, self._longest_token)
            if plain := self._skeletons.render(kept):
                sequences, mended = [plain], False
            else:
                note = functools.partial(self.tally.note, where=row.where)
                sequences, mended = replies.as_asked(self.chat, kept, self.cfg.seq_len, note)
            if len(sequences) > 1 and self.SEQUENCES > 1:
                raise UserError(
                    "the sides differ in several replies, and the chat template rewrites a reply once another follows. "
                    "End both sides at the first reply in which they differ"
                )
        self._digest.update(repr(sequences[-1].images).encode() + (b"mended" if mended else b""))
        return sequences

    def _fit_row(self, row: Row, examples: list[Encoded]) -> list[tuple[Encoded, int]]:
        """A row's sequences, each with the number of tokens to keep; none if one side of a pair cannot be used."""
        self._first = self._first or next(iter(examples), None)
        fits = [self._fit(example) for example in examples]
        if self.SEQUENCES == 1 and len(fits) > 1 and fits[0][0] and not fits[-1][0]:  # one example for each reply
            fits[-1] = (0, f"truncated to seq_len={self.cfg.seq_len}, at the end of a reply")
        length, what = min(fits, key=lambda fit: (fit[0] > 0, not fit[1]), default=(0, ""))  # the worst outcome
        if what:
            longest = max(len(example.ids) for example in examples)  # a very long row is not encoded to its end
            self.tally.note(
                what, f"{row.where}, of {longest:,} tokens or more" if longest > self.cfg.seq_len else row.where
            )
        if self.SEQUENCES > 1 and not length:
            return []
        return [(example, fit[0]) for example, fit in zip(examples, fits, strict=True) if fit[0]]

    def _fit(self, example: Encoded) -> tuple[int, str]:
        limit, wanted = self.cfg.seq_len, example.turn_ends[-1] if example.turn_ends else 0
        if not self.cfg.mask_prompt:
            example.weights[:], wanted = example.ids < FIRST_IMAGE_ID, len(example.ids)
        example.weights[:1] = 0  # nothing predicts the first token
        if not example.weights.any() and wanted <= limit:
            return 0, "dropped, no reply, or only empty ones or ones of weight 0"
        if not wanted:
            wanted = int(np.flatnonzero(example.weights)[-1]) + 1  # only turns that are no replies are trained
        if wanted <= limit:
            return wanted, ""
        if fitting := [end for end in example.turn_ends if end <= limit]:
            return fitting[-1], f"truncated to seq_len={limit}, at the end of a reply"
        if example.weights[:limit].any():
            return limit, f"truncated to seq_len={limit}, within a reply"
        return 0, f"dropped, the prompt alone fills seq_len={limit}"

    def report(self) -> str:
        share = np.count_nonzero(self.weights) / max(1, len(self.ids))
        return self.tally.report(self.name, f"; {len(self.ids):,} tokens, {share:.1%} of them supervised")

    def preview(self, count: int) -> str:
        numbered = ((index + 1, tokens) for index in range(min(count, len(self))) for tokens in self[index])
        return "\n".join(f"--- example {number} ---\n{self.marked(*tokens)}" for number, tokens in numbered)

    def marked(self, ids: np.ndarray, weights: np.ndarray, limit: int | None = None) -> str:
        return self.chat.marked(ids[:limit], weights[:limit])


class Pairs(Examples):
    """Each example is a chosen sequence, then a rejected one."""

    SEQUENCES = 2

    def _parse(self, row: Row) -> list[Conversation]:
        row = self._with_turns(row)
        chosen, rejected = conversations.parse_pair(row, self.cfg, lambda what: self.tally.note(what, row.where))
        if chosen == rejected:
            self.tally.note("dropped, chosen and rejected are the same", row.where)
        return [] if chosen == rejected else [chosen, rejected]

    def _fit_row(self, row: Row, examples: list[Encoded]) -> list[tuple[Encoded, int]]:
        if examples and np.array_equal(examples[0].ids[: self.cfg.seq_len], examples[1].ids[: self.cfg.seq_len]):
            self.tally.note(f"dropped, chosen and rejected are the same within seq_len={self.cfg.seq_len}", row.where)
            return []
        return super()._fit_row(row, examples)
