"""What pretraining trains on: windows over memory-mapped token files."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from common import files
from common.batching import Batch, Shifted, micro_batches, mixed, shuffled, stack
from common.console import UserError
from common.parallel import World
from common.sources import Source, Span, are_ids, check_ids, open_sources
from common.tokenizer import Tokenizer


class Windows:
    """Token files cut into windows of `seq_len` inputs, in which no token is a target twice.

    With `tails`, the short window at the end of each file counts too, so that every token is scored.
    """

    def __init__(self, spans: list[Span], seq_len: int, tokenizer: Tokenizer, tails: bool = False) -> None:
        self.spans, self.seq_len, self.tokenizer = spans, seq_len, tokenizer
        self.tokens = sum(span.tokens for span in spans)
        whole = math.ceil if tails else math.floor
        counts = (whole(max(0, span.tokens - 1) / seq_len) for span in spans)
        self.firsts = list(itertools.accumulate(counts, initial=0))  # each file's first window

    def __len__(self) -> int:
        return self.firsts[-1]

    def read(self, indices: Sequence[int], epochs: Sequence[int] = ()) -> list[np.ndarray]:
        """Each window's inputs, and one token more for the last target.

        Later epochs shift the windows, by the golden ratio: a text that is cut anew is harder to learn by heart.
        """
        numbers = [bisect.bisect_right(self.firsts, index) - 1 for index in indices]
        maps = {number: self.spans[number].map() for number in set(numbers)}
        rows = []
        for index, number, epoch in itertools.zip_longest(indices, numbers, epochs, fillvalue=0):
            start = (index - self.firsts[number]) * self.seq_len
            if epoch:
                start = min(start + int(epoch * 0.618 % 1 * self.seq_len), len(maps[number]) - self.seq_len - 1)
            rows.append(maps[number][start : start + self.seq_len + 1].astype(np.int64))
            check_ids(rows[-1], self.spans[number].path, self.tokenizer)
        return rows

    def shifted(self, indices: Sequence[int]) -> list[Shifted]:
        return [shift(window, self.tokenizer) for window in self.read(indices)]


def shift(window: np.ndarray, tokenizer: Tokenizer) -> Shifted:
    """A model that has a start token, such as Gemma, is lost without it. It replaces the first input of a window."""
    return np.append(tokenizer.prefix or window[0], window[1:-1]), window[1:]


def spread(rows: Windows, world: World, micro_batch_size: int, max_tokens: int) -> Iterator[Batch]:
    """This process's share of all rows or, past `max_tokens`, of an evenly spread sample."""
    indices = range(0, len(rows), math.ceil(rows.tokens / (max_tokens or rows.tokens)))
    for share in micro_batches(indices, world.rank, world.size, micro_batch_size):
        yield stack(rows.shifted(share), world.device)


@dataclass
class Mixture:
    """An endless stream of training windows. Each source goes through its own epochs, at its own weight."""

    sources: list[Source]
    tokenizer: Tokenizer
    seq_len: int
    seed: int | None  # None: in order

    def __post_init__(self) -> None:
        self.train = [Windows(source.train, self.seq_len, self.tokenizer) for source in self.sources]
        self.val = {s.name: Windows(s.val, self.seq_len, self.tokenizer, tails=True) for s in self.sources if s.val}
        self.longest, self.mean_tokens = self.seq_len, float(self.seq_len)
        self.weights = {source.name: source.weight for source in self.sources}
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
            own = [place for source, place in chosen if source == number]
            if self.seed is None:
                rows += windows.read([place % len(windows) for place in own])
            else:
                indices = [shuffled(place, len(windows), (self.seed, number)) for place in own]
                rows += windows.read(indices, [place // len(windows) for place in own])
        return rows

    def sample(self, tokens: int) -> list[np.ndarray]:
        """Up to about this many training tokens, in evenly spread stretches, from each source by its weight."""
        total, stretches = sum(self.weights.values()), []
        for source in self.sources:
            windows = Windows(source.train, 4096, self.tokenizer, tails=True)
            stride = math.ceil(windows.tokens * total / (tokens * source.weight))
            stretches += windows.read(range(0, len(windows), stride))
        return stretches

    def batches(self, places: range, micro_batch_size: int | None, world: World, cuts: int = 1) -> list[Batch]:
        """This process's micro-batches of the windows at these places. Each window is cut into `cuts` rows."""
        shares = micro_batches(places, world.rank, world.size, micro_batch_size)
        size = self.seq_len // cuts
        pieces = [slice(start, start + size + 1) for start in range(0, self.seq_len, size)]
        cut = ([row[piece] for row in self.read(share) for piece in pieces] for share in shares)
        return [stack([shift(row, self.tokenizer) for row in rows], world.device) for rows in cut]


def open_corpus(cfg: Any, tokenizer: Tokenizer | None) -> Mixture:
    """Open the pretraining data. If the model exists already, pass its `tokenizer`, which the data must match."""
    if are_ids(cfg):
        from common.tables.id_rows import IdRows

        return cast(Mixture, IdRows(cfg, tokenizer))  # it has all of a Mixture but `sample`
    sources, tokenizer = open_sources(cfg, tokenizer)
    return Mixture(sources, tokenizer, cfg.seq_len, cfg.seed if cfg.shuffle else None)
