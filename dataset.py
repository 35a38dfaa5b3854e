"""What a step trains on: windows over memory-mapped token files, or packed conversations."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from common import files
from common.batching import Batch, micro_batches, mixed, packed_micro_batches, shuffled
from common.chat import Chat
from common.console import UserError
from common.examples import Examples, ExampleSettings, RowSource, name_of, rows_of
from common.parallel import World
from common.sources import Source, Span, check_ids
from common.tokenizer import Tokenizer
from model import IGNORE


class Windows:
    """Token files cut into windows of `seq_len` inputs, in which no token is a target twice.

    With `tails`, the short window at the end of each file counts too, so that every token is scored.
    """

    def __init__(self, spans: list[Span], seq_len: int, tokenizer: Tokenizer, tails: bool = False) -> None:
        self.spans, self.seq_len, self.tokenizer = spans, seq_len, tokenizer
        self.tokens = sum(span.stop - span.start for span in spans)
        whole = math.ceil if tails else math.floor
        counts = (whole(max(0, span.stop - span.start - 1) / seq_len) for span in spans)
        self.firsts = list(itertools.accumulate(counts, initial=0))  # each file's first window

    def __len__(self) -> int:
        return self.firsts[-1]

    def read(self, indices: Sequence[int]) -> list[np.ndarray]:
        """Each window's inputs, and one token more for the last target."""
        numbers = [bisect.bisect_right(self.firsts, index) - 1 for index in indices]
        maps = {number: self.spans[number].map() for number in set(numbers)}
        rows = []
        for index, number in zip(indices, numbers, strict=True):
            start = (index - self.firsts[number]) * self.seq_len
            rows.append(maps[number][start : start + self.seq_len + 1].astype(np.int64))
            check_ids(rows[-1], self.spans[number].path, self.tokenizer)
        return rows

    def spread(self, world: World, micro_batch_size: int, max_tokens: int | None = None) -> Iterator[Batch]:
        """This process's share of all windows or, past `max_tokens`, of an evenly spread sample."""
        indices = range(0, len(self), math.ceil(self.tokens / (max_tokens or self.tokens)))
        for share in micro_batches(indices, world.rank, world.size, micro_batch_size):
            yield stack(self.read(share), world)


def stack(rows: list[np.ndarray], world: World) -> Batch:
    """Rows of tokens as a batch. No rows make a batch without targets, which keeps a process in step."""
    tokens = np.full((max(1, len(rows)), max(map(len, rows), default=2)), IGNORE)
    for padded, row in zip(tokens, rows, strict=False):
        padded[: len(row)] = row
    batch = world.to_device(torch.from_numpy(tokens))
    count = sum(len(row) - 1 for row in rows)
    return Batch(batch[:, :-1].clamp(min=0), batch[:, 1:].contiguous(), count, count)


@dataclass
class Mixture:
    """An endless row of training windows. Each source goes through its own epochs, at its own weight."""

    sources: list[Source]
    tokenizer: Tokenizer
    seq_len: int
    seed: int | None  # None: in order

    def __post_init__(self) -> None:
        self.train = [Windows(source.train, self.seq_len, self.tokenizer) for source in self.sources]
        self.val = {s.name: Windows(s.val, self.seq_len, self.tokenizer, tails=True) for s in self.sources if s.val}
        self.longest, self.mean_tokens = self.seq_len, float(self.seq_len)
        self.name = ", ".join(source.name for source in self.sources)
        self.fingerprint = files.digest([self.tokenizer.fingerprint, [source.keys for source in self.sources]])
        for source, windows in zip(self.sources, self.train, strict=True):
            if not windows:
                raise UserError(
                    f"{source.name} is too short: it has {windows.tokens} training tokens, and one window of "
                    f"seq_len={self.seq_len} needs {self.seq_len + 1} in one file. Add text, or lower seq_len"
                )
        for name, windows in self.val.items():
            if not windows:
                raise UserError(f"{name} has under two validation tokens. Raise val_fraction, or set it to 0")

    def __len__(self) -> int:
        return sum(map(len, self.train))

    def report(self) -> str:
        lines = []
        for source, windows in zip(self.sources, self.train, strict=True):
            held_out = self.val[source.name].tokens if source.val else 0
            lines.append(f"data:      {source.name}: {windows.tokens:,} training and {held_out:,} validation tokens")
        return "\n".join(lines)

    def read(self, positions: Sequence[int]) -> list[np.ndarray]:
        weights = [source.weight for source in self.sources]
        chosen = [mixed(position, weights) for position in positions]
        rows = []
        for number, windows in enumerate(self.train):
            places = [place for source, place in chosen if source == number]
            if self.seed is None:
                rows += windows.read([place % len(windows) for place in places])
            else:
                rows += windows.read([shuffled(place, len(windows), (self.seed, number)) for place in places])
        return rows

    def batches(self, step: int, batch_size: int, micro_batch_size: int | None, world: World) -> list[Batch]:
        """This process's micro-batches for a step, which counts from 1."""
        positions = range((step - 1) * batch_size, step * batch_size)
        shares = micro_batches(positions, world.rank, world.size, micro_batch_size)
        return [stack(self.read(share), world) for share in shares]


@dataclass(kw_only=True)
class ConversationSettings(ExampleSettings):
    data: RowSource = None  # files, folders or globs of conversations; in a config, also a function that returns rows
    val_data: RowSource = None  # validation conversations, in place of val_fraction
    val_fraction: float = 0.02  # share of the conversations held out for validation
    packing: bool = True  # lay a micro-batch's conversations end to end; False: in padded rows
    micro_batch_tokens: int | None = None  # most tokens in a micro-batch of several examples; None: what fits

    LIMITS: ClassVar[dict] = {"val_fraction": (0, 0.9), "micro_batch_tokens": (1, math.inf)}


def pack(rows: Sequence[tuple[np.ndarray, np.ndarray]], world: World, end_to_end: bool = True) -> Batch:
    """Sequences, each its ids and their weights as targets, as a batch in which none sees another."""
    tokens = sum(len(ids) - 1 for ids, _ in rows)
    rows = rows or [(np.zeros(2), np.zeros(2))]  # without targets, to keep a process in step
    columns = [
        [torch.tensor(ids[:-1].astype(np.int64)) for ids, _ in rows],
        [torch.tensor(np.where(weights[1:] > 0, ids[1:].astype(np.int64), IGNORE)) for ids, weights in rows],
        [torch.arange(len(ids) - 1) for ids, _ in rows],
        [torch.tensor(weights[1:].astype(np.float32)) for _, weights in rows],
    ]
    inputs, targets, positions, weights = (
        torch.cat(column)[None] if end_to_end else pad_sequence(column, batch_first=True, padding_value=padding)
        for column, padding in zip(columns, (0, IGNORE, -1, 0), strict=True)
    )
    total, move = weights.sum(dtype=torch.float64).item(), world.to_device
    return Batch(move(inputs), move(targets), total, tokens, move(positions), move(weights))


class Conversations:
    """Examples, split into training and validation. Each epoch has a new order."""

    def __init__(self, cfg: ConversationSettings, chat: Chat, seed: int) -> None:
        if not cfg.data:
            raise UserError("no data: give --data=FILE, a folder or a glob, or a recipe such as config/sft.py")
        self.cfg, self.seed, self.tokenizer, self.name = cfg, seed, chat.tokenizer, name_of(cfg.data)
        self.examples = self.val_examples = Examples(rows_of(cfg.data), self.name, chat, cfg)
        count = len(self.examples)
        if cfg.val_data:
            self.val_examples = Examples(rows_of(cfg.val_data), name_of(cfg.val_data), chat, cfg)
            self.train, self.val = np.arange(count), np.arange(len(self.val_examples))
        else:  # the same rows whatever the seed, so that runs can be compared
            held_out = min(count - 1, round(count * cfg.val_fraction))
            self.val = np.array(sorted(shuffled(i, count, "validation") for i in range(held_out)), dtype=np.int64)
            self.train = np.delete(np.arange(count), self.val)
        self.longest, self.mean_tokens = int(self.examples.lengths.max()), float(self.examples.lengths.mean())
        parts = [self.examples.fingerprint, self.val_examples.fingerprint, self.tokenizer.fingerprint]
        self.fingerprint = files.digest([*parts, chat.template.source])

    def __len__(self) -> int:
        return len(self.train)

    def report(self) -> str:
        reports = dict.fromkeys(examples.report() for examples in (self.examples, self.val_examples))
        return "\n".join([*reports, f"{len(self.train):,} conversations to train on, {len(self.val):,} to validate on"])

    def batches(self, step: int, batch_size: int, micro_batch_size: int | None, world: World) -> list[Batch]:
        """This process's micro-batches for a step, which counts from 1."""
        places = [shuffled(place, len(self), self.seed) for place in range((step - 1) * batch_size, step * batch_size)]
        return list(self._lay_out(self.examples, self.train[places], micro_batch_size, world))

    def val_batches(self, micro_batch_size: int | None, world: World) -> Iterator[Batch]:
        for start in range(0, len(self.val), 256):
            yield from self._lay_out(self.val_examples, self.val[start : start + 256], micro_batch_size, world)

    def _lay_out(self, examples: Examples, indices: np.ndarray, limit: int | None, world: World) -> Iterator[Batch]:
        lengths = (examples.lengths[indices] - 1).tolist()
        if not self.cfg.packing:  # each may be padded to the longest
            lengths = [max(lengths)] * len(lengths)
        for piece in packed_micro_batches(lengths, world.rank, world.size, limit, self.cfg.micro_batch_tokens or 2**62):
            yield pack([examples[index] for index in indices[piece]], world, self.cfg.packing)
