"""Which examples a step takes, and which process computes them.

All examples stand in one endless row of epochs, whose order follows from the seed, and each step takes the next places
in it. So resuming needs only a count, and the hardware does not change the experiment.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from common.devices import to_device
from common.tokenizer import Tokenizer
from model import IGNORE

T = TypeVar("T")
Shifted = tuple[Any, Any]  # a sequence's inputs, and its targets with IGNORE where nothing is scored


class Data(Protocol):
    """What the shared code needs to know of a stage's data."""

    name: str
    fingerprint: str
    tokenizer: Tokenizer
    val: Any  # what is held out
    longest: int  # the most tokens that one example lays out
    mean_tokens: float

    def __len__(self) -> int: ...


class Batch(NamedTuple):
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T), the next tokens
    weight: float  # what its summed loss counts for: the number of its targets, or the sum of their weights
    tokens: int  # what it costs: the number of its inputs
    packing: Any = None  # of conversations: a Packing
    weights: Any = None  # (B, T), of the targets
    examples: Sequence[int] = ()  # the numbers of the examples that it holds
    counts: Sequence[int] = ()  # of targets, in each of its sequences
    sources: Tensor | None = None  # (B, S), for an encoder
    target_ids: Any = None  # of padded rows: the targets as a flat array on the host

    def scored(self, values: Tensor) -> Tensor:
        """Of (B, T, ...), the entries that have a target: (N, ...), sequence after sequence."""
        return values.flatten(0, 1)[self.packing.places]

    def sums(self, values: Tensor) -> Tensor:
        """From a value for each target (N) to their sum in each sequence (S)."""
        owners = self.spread(torch.arange(len(self.counts)))
        return values.new_zeros(len(self.counts)).index_add(0, owners, values)

    def spread(self, values: Tensor) -> Tensor:
        """From a value for each sequence (S) to one for each target (N)."""
        owners = torch.repeat_interleave(torch.tensor(self.counts, dtype=torch.long))
        return self.to_device(values)[self.to_device(owners)]

    def select(self, per_example: Sequence[Tensor] | Mapping[int, Tensor]) -> Tensor:
        """The values (N) of this batch's targets. `per_example` has the values of every example in the step."""
        chosen = [per_example[index] for index in self.examples]
        return self.to_device(torch.cat(chosen) if chosen else torch.zeros(0))

    def to_device(self, values: Tensor) -> Tensor:
        return to_device(values, self.inputs.device)


def padded(rows: Sequence[Any]) -> Tensor:
    # NumPy 1 on Windows would choose int32, which losses refuse.
    table = np.full((len(rows), max(map(len, rows))), IGNORE, dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table)


def stack(rows: Sequence[Shifted], device: torch.device) -> Batch:
    """Padded on the right, where no token sees it. No rows give no targets, which keeps a process in step."""
    inputs, targets = map(padded, zip(*rows or [([0], [IGNORE])], strict=True))
    scored = targets != IGNORE
    target_ids, tokens = targets[scored].numpy(), sum(len(ids) for ids, _ in rows)
    inputs, targets, weights = (to_device(one, device) for one in (inputs.clamp(min=0), targets, scored.float()))
    return Batch(inputs, targets, len(target_ids), tokens, weights=weights, target_ids=target_ids)


def stable_hash(*parts: object) -> int:
    """63 bits that stay the same across processes, machines and library versions."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def shuffled(position: int, count: int, seed: object) -> int:
    """The example at `position` in an endless row of epochs, each a new permutation of `count` examples.

    A Feistel network computes one entry of a permutation without storing the others.
    """
    epoch, index = divmod(position, count)
    side = math.isqrt(count - 1) + 1  # it permutes side * side numbers; those past the end go round again
    while True:
        left, right = divmod(index, side)
        for round_number in range(4):
            left, right = right, (left + stable_hash(seed, epoch, round_number, right)) % side
        index = left * side + right
        if index < count:
            return index


def examples_at(places: Iterable[int], examples: np.ndarray, seed: int) -> np.ndarray:
    """The examples that stand at these places in the endless row of epochs."""
    return examples[[shuffled(place, len(examples), seed) for place in places]]


class ByLength:
    """As `examples_at`, but a step's examples are of about one length, so that little is padded."""

    POOL = 50  # steps whose examples are sorted together

    def __init__(self, lengths: np.ndarray, batch_size: int, seed: int) -> None:
        self.lengths, self.batch_size, self.seed = lengths, batch_size, seed  # lengths: (examples, sequences)
        self.epoch = functools.lru_cache(maxsize=1)(self._epoch)

    def examples_at(self, places: Iterable[int]) -> list[int]:
        count = len(self.lengths)
        return [self.epoch(place // count)[place % count] for place in places]

    def _epoch(self, epoch: int) -> np.ndarray:
        random = np.random.RandomState(stable_hash(self.seed, epoch) % 2**32)  # NumPy never changes this stream
        order, size = random.permutation(len(self.lengths)), self.batch_size
        first = -epoch * len(order) % size  # the examples before it fill up the step in which the last epoch ended
        whole_steps = max(0, len(order) - first) // size
        steps = order[first : first + whole_steps * size]  # a view, so the changes below reach `order`
        for pool in np.split(steps, range(self.POOL * size, len(steps), self.POOL * size)):
            pool[:] = pool[np.lexsort(self.lengths[pool].T)]
        random.shuffle(steps.reshape(-1, size))
        return order


def hold_out(count: int, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation indices: the same whatever the seed, so that runs can be compared."""
    size = min(count - 1, round(count * fraction))
    chosen = (shuffled(place, count, "validation") for place in range(size))
    validation = np.array(sorted(chosen), dtype=np.int64)
    return np.delete(np.arange(count), validation), validation


def mixed(position: int, weights: Sequence[float]) -> tuple[int, int]:
    """The source of the example at `position`, and how many that source gave before it."""
    for source in range(len(weights) - 1):
        share = Fraction(weights[source]) / sum(map(Fraction, weights[source:]))
        taken = int(position * share)
        if int((position + 1) * share) > taken:
            return source, taken
        position -= taken
    return len(weights) - 1, position


def micro_batches(examples: Sequence[T], rank: int, world_size: int, limit: int | None) -> list[Sequence[T]]:
    """This process's examples, in pieces of at most `limit`. All processes get equally many; some may be empty."""
    per_process = math.ceil(len(examples) / world_size)
    count = world_size * math.ceil(per_process / (limit or per_process))
    borders = [math.ceil(len(examples) * i / count) for i in range(count + 1)]
    return [examples[borders[i] : borders[i + 1]] for i in range(rank, count, world_size)]
