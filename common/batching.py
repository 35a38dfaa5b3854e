"""Which examples a step takes, and which process computes them.

The batch of step N depends only on the seed and N. So resuming needs no loader state, and the
hardware does not change the experiment.
"""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")


class Batch(NamedTuple):
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T), the next tokens
    weight: float  # what its summed loss counts for: the number of its targets, or the sum of their weights
    tokens: int  # what it costs: the number of its inputs
    positions: Tensor | None = None  # (B, T), of packed sequences: each starts at 0, and padding is -1
    weights: Tensor | None = None  # (B, T), of the targets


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
    """This process's share, in pieces of at most `limit`. All processes get equally many, if need be empty."""
    per_process = math.ceil(len(examples) / world_size)
    count = world_size * math.ceil(per_process / (limit or per_process))
    borders = [math.ceil(len(examples) * i / count) for i in range(count + 1)]
    return [examples[borders[i] : borders[i + 1]] for i in range(rank, count, world_size)]


def packed_micro_batches(
    lengths: Sequence[int], rank: int, world_size: int, limit: int | None, max_tokens: int
) -> list[list[int]]:
    """As `micro_batches`, for examples of these lengths: indices, dealt so that all pieces hold about as many tokens.

    A piece holds at most `limit` examples and `max_tokens` tokens, unless one example alone is longer.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    needed = max(sum(min(length, max_tokens) for length in lengths) / max_tokens, len(lengths) / (limit or math.inf))
    count = world_size * math.ceil(needed / world_size)
    while True:
        pieces: list[list[int]] = [[] for _ in range(count)]
        loads = [0] * count
        for index in longest_first:
            lightest = min((i for i in range(count) if len(pieces[i]) != limit), key=loads.__getitem__)
            pieces[lightest].append(index)
            loads[lightest] += lengths[index]
        if all(load <= max_tokens or len(piece) == 1 for load, piece in zip(loads, pieces, strict=True)):
            return pieces[rank::world_size]
        count += world_size
