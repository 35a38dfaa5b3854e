"""Chat files as training examples in flat arrays, with an account of every row."""

import functools
import hashlib
import itertools
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from common import files
from common.chat import conversations, replies
from common.chat.chat import Chat, Encoded, Rendered
from common.chat.conversations import Conversation
from common.chat.splitting import key_of
from common.chat.template import Templates
from common.chat.turns import Message, Note
from common.console import UserError, progress
from common.tables.rows import Row
from model_vision import FIRST_IMAGE_ID

_GROUP = 128  # rows that are encoded at once
_ARRAYS = ("row_numbers", "ids", "weights", "ends", "lengths", "keys")


@dataclass
class ExampleSettings(conversations.FieldSettings):
    seq_len: int | None = None  # cut conversations to this many tokens, after a reply if possible; None: cut none
    mask_prompt: bool = True  # train on replies only; False: on every token


@dataclass
class Tally:
    """What happened to the rows that were not taken as they are."""

    rows_read: int = 0
    notes: dict[str, tuple[int, str, str]] = field(default_factory=dict)  # how often, where first, and where last

    def note(self, what: str, where: str) -> None:
        count, first, last = self.notes.get(what, (0, where, None))
        self.notes[what] = (count + (where != last), first, where)  # both sides of a pair count once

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

    def count(self, kind: str) -> int:
        """The number of rows with a note that begins with this word."""
        return sum(count for what, (count, _, _) in self.notes.items() if what.startswith(kind))

    def report(self, name: str, more: str = "") -> str:
        cut, dropped = self.count("truncated"), self.count("dropped")
        summary = f"{name}: {self.rows_read:,} rows read, {cut:,} truncated, {dropped:,} dropped{more}"
        details = (f"  {count:,} x {what} (first: {first})" for what, (count, first, _) in self.notes.items())
        return "\n".join([summary, *details])


class Examples:
    """Memory is that of the tokens: an id and a two-byte weight each."""

    SEQUENCES = 1  # in an example

    def __init__(self, rows: Iterator[Row], name: str, chat: Chat, cfg: ExampleSettings, context: int = 2048) -> None:
        """Unless seq_len is given, a row with more tokens than `context` is refused."""
        self.name, self.chat, self.cfg, self.tally = name, chat, cfg, Tally()
        self.systems: set[str | None] = set()  # the rows' system prompts, until two differ
        self._limit, self._digest = cfg.seq_len or context, hashlib.sha256()
        self._longest_token = max(map(len, chat.tokenizer.vocab))
        ids, weights, ends, origins = array("B"), array("B"), array("q", [0]), array("q")
        dtype, first = np.uint32 if chat.gallery else chat.tokenizer.dtype, ""
        rendered = self._render(progress("reading", None, iterable=rows, unit=" rows"))
        while group := list(itertools.islice(rendered, _GROUP)):
            encoded = iter(chat.encode([one for *_, sequences in group for one in sequences], self._limit))
            for origin, row, sequences in group:
                examples = list(itertools.islice(encoded, len(sequences)))
                if examples and not first:
                    first = (
                        f"\nThe first one renders as:\n{chat.marked(examples[0].ids[:400], examples[0].weights[:400])}"
                    )
                for example, length in self._fit(row, examples):
                    ids.frombytes(example.ids[:length].astype(dtype).tobytes())
                    weights.frombytes(example.weights[:length].tobytes())
                    ends.append(ends[-1] + length)
                    origins.extend(origin)
        columns = np.frombuffer(origins, np.int64).reshape(-1, 3)[:: self.SEQUENCES]
        self.row_numbers = columns[:, 0]  # of each example, from 0
        self.keys = columns[:, 1:]  # (examples, 2): of the row's prompt, and of the whole row
        self.ids, self.weights = np.frombuffer(ids, dtype), np.frombuffer(weights, np.float16)
        self.ends = np.frombuffer(ends, np.int64)
        self.lengths = np.diff(self.ends)
        self.fingerprint = self._digest.hexdigest()[:16]  # of the conversations: a template may print today's date
        if not len(self):
            raise UserError(f"no row can be trained on.\n{self.report()}{first}")

    def __len__(self) -> int:
        return len(self.lengths) // self.SEQUENCES

    def __getitem__(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        borders = self.ends[index * self.SEQUENCES :][: self.SEQUENCES + 1]
        return [(self.ids[start:end], self.weights[start:end]) for start, end in itertools.pairwise(borders)]

    def save(self, folder: Path) -> None:
        np.savez(folder / "arrays.npz", **{name: getattr(self, name) for name in _ARRAYS})
        template = self.chat.tokenizer.config.get("chat_template")
        state = {"fingerprint": self.fingerprint, "systems": list(self.systems), "tally": vars(self.tally)}
        files.write_json(folder / "state.json", state | {"template": template})

    @classmethod
    def load(cls, folder: Path, name: str, chat: Chat) -> Self:
        """As they were saved. `chat` gets the extensions that reading them gave its template."""
        examples, state = cls.__new__(cls), files.read_json(folder / "state.json")
        vars(examples).update(np.load(folder / "arrays.npz"), name=name, chat=chat, fingerprint=state["fingerprint"])
        examples.systems, examples.tally = set(state["systems"]), Tally(**state["tally"])
        if state["template"] != chat.tokenizer.config.get("chat_template"):
            chat.tokenizer.config["chat_template"] = state["template"]
            chat.templates = Templates(chat.tokenizer)
        return examples

    def _render(self, rows: Iterable[Row]) -> Iterator[tuple[list[int], Row, list[Rendered]]]:
        """Each row's number and keys, the row, and its sequences."""
        for number, row in enumerate(rows):
            with self.tally.reading(self.cfg.skip_bad_rows):
                note = functools.partial(self.tally.note, where=row.where)
                turns = conversations.split_transcripts(row, self.cfg) if self.chat.has_roles else row
                if parsed := self._parse(turns, note):
                    with row.named_in_errors():
                        sequences = [one for conversation in parsed for one in self._render_one(conversation, note)]
                    yield [number, *self._keys(parsed[0].messages)], row, sequences

    def _parse(self, row: Row, note: Note) -> list[Conversation]:
        row, wanted = conversations.without_label(row, self.cfg)
        conversation = conversations.parse(row, self.cfg, note)
        if wanted and conversation.messages:
            return [conversation]
        note("dropped, no turns" if wanted else "dropped, labelled false: a reply not to imitate")
        return []

    def _keys(self, messages: list[Message]) -> list[int]:
        prompt = list(itertools.takewhile(lambda turn: not replies.is_trained(turn), messages))
        gallery, paths = self.chat.gallery, [path for turn in prompt for path in turn.get("images", [])]
        pictures = [gallery.digests[gallery.numbers[path]] for path in paths] if gallery else []
        return [key_of(prompt, pictures), key_of(messages)]

    def _render_one(self, conversation: Conversation, note: Note) -> list[Rendered]:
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
            note("turns after the last reply ignored")
            messages.pop()
        self._digest.update(self.chat.templates.variant(conversation).encode())
        kept = replies.within(conversation, self._limit, self._longest_token)
        sequences, mended = replies.as_asked(self.chat, kept, self._limit, note)
        if len(sequences) > 1 and self.SEQUENCES > 1:
            raise UserError(
                "the sides differ in several replies, and the chat template rewrites a reply once another follows. "
                "End both sides at the first reply in which they differ"
            )
        self._digest.update(repr(sequences[-1].images).encode() + (b"mended" if mended else b""))
        return sequences

    def _fit(self, row: Row, examples: list[Encoded]) -> list[tuple[Encoded, int]]:
        """A row's sequences, each with the number of tokens to keep; none if one side of a pair cannot be used."""
        limit, is_pair = self._limit, self.SEQUENCES > 1
        fits = [self._fit_one(row, example) for example in examples]
        if is_pair and np.array_equal(examples[0].ids[:limit], examples[1].ids[:limit]):
            fits = [(0, f"dropped, chosen and rejected are the same within seq_len={limit}")]
        if not is_pair and fits[0][0] and not fits[-1][0]:  # one example for each reply
            fits[-1] = (0, f"truncated to seq_len={limit}, at the end of a reply")
        length, what = min(fits, key=lambda fit: (fit[0] > 0, not fit[1]))  # the worst outcome
        if what:
            longest = max(len(example.ids) for example in examples)  # a very long row is not encoded to its end
            self.tally.note(what, f"{row.where}, of {longest:,} tokens or more" if longest > limit else row.where)
        if is_pair and not length:
            return []
        return [(example, fit[0]) for example, fit in zip(examples, fits, strict=True) if fit[0]]

    def _fit_one(self, row: Row, example: Encoded) -> tuple[int, str]:
        limit, wanted = self._limit, max(example.turn_ends, default=0)
        if not self.cfg.mask_prompt:
            example.weights[:], wanted = example.ids < FIRST_IMAGE_ID, len(example.ids)
        example.weights[:1] = 0  # nothing predicts the first token
        if not example.weights.any() and wanted <= limit:
            return 0, "dropped, no reply, or only empty ones or ones of weight 0"
        if not wanted:
            wanted = int(np.flatnonzero(example.weights)[-1]) + 1  # only turns that are no replies are trained
        if wanted <= limit:
            return wanted, ""
        if not self.cfg.seq_len:
            raise UserError(
                f"{row.where} has {wanted:,} tokens or more, which is past the model's context. Give --seq_len={limit} "
                "to cut such rows there, or shorten them, or start from a model with a longer context"
            )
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
        return "\n".join(f"--- example {number} ---\n{self.chat.marked(*tokens)}" for number, tokens in numbered)


class Pairs(Examples):
    """Each example is a chosen sequence, then a rejected one."""

    SEQUENCES = 2

    def _parse(self, row: Row, note: Note) -> list[Conversation]:
        chosen, rejected = conversations.parse_pair(row, self.cfg, note)
        if chosen != rejected:
            return [chosen, rejected]
        note("dropped, chosen and rejected are the same")
        return []
