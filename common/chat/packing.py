"""Laying sequences of different lengths out in micro-batches, without padding and without seeing each other."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from common.batching import Batch
from common.model_check import PACKING, SHARED_PREFIXES
from common.parallel import World, evaluating
from common.settings import BaseSettings
from model import IGNORE, Measure, Packing

MIN_SHARED = 16  # tokens; a shorter prefix costs more to share than to compute
Tokens = tuple[np.ndarray, np.ndarray]  # a sequence's ids, and the weight of each as a target


@dataclass
class PackSettings(BaseSettings):
    micro_batch_size: int | None = None  # examples in one forward pass of one process; None: as many as fit
    micro_batch_tokens: int | None = None  # token limit of a micro-batch; None: as many as fit
    packing: bool = True  # pack a micro-batch's sequences end to end; False: pad them instead
    share_starts: bool = True  # on a CPU, compute a prefix only once if several packed sequences begin with it


def packed_micro_batches(
    lengths: Sequence[int], rank: int, world_size: int, limit: int | None, max_tokens: int
) -> list[list[int]]:
    """As `micro_batches`, for examples of these lengths: indices, dealt so that all pieces hold about as many tokens.

    A piece holds at most `limit` examples and `max_tokens` tokens, unless one example alone is longer.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    for_tokens = sum(min(length, max_tokens) for length in lengths) / max_tokens
    for_examples = len(lengths) / (limit or math.inf)
    count = world_size * math.ceil(max(for_tokens, for_examples) / world_size)
    while True:
        pieces: list[list[int]] = [[] for _ in range(count)]
        loads = [0] * count
        for index in longest_first:
            lightest = min((i for i in range(count) if len(pieces[i]) != limit), key=loads.__getitem__)
            pieces[lightest].append(index)
            loads[lightest] += lengths[index]
        if all(load <= max_tokens or len(piece) == 1 for load, piece in zip(loads, pieces, strict=True)):
            return [sorted(piece) for piece in pieces[rank::world_size]]  # those with one prompt stay side by side
        count += world_size


def shared_start(before: Tokens, row: Tokens) -> int:
    """The length of the prefix that `row` shares with `before`. It ends before the first input that has a target."""
    ids_before, _ = before
    ids, weights = row
    first_scored = int(np.argmax(weights[1:] > 0))
    limit = min(len(ids_before) - 1, first_scored)
    same = ids_before[:limit] == ids[:limit]
    count = int(np.argmin(np.append(same, False)))
    return count if count >= MIN_SHARED else 0


def pack(rows: Sequence[Tokens], world: World, end_to_end: bool = True, share: bool = False) -> Batch:
    """Lay sequences out as one batch, in which each gets the same result as it would alone."""
    tokens = sum(len(ids) - 1 for ids, _ in rows)
    counts = [int(np.count_nonzero(weights[1:])) for _, weights in rows]
    rows = rows or [(np.zeros(2), np.zeros(2))]  # without targets, to keep a process in step
    share = share and end_to_end and world.device.type == "cpu"
    starts = [0, *(shared_start(*pair) if share else 0 for pair in itertools.pairwise(rows))]
    rows = [(ids[start:], weights[start:]) for (ids, weights), start in zip(rows, starts, strict=True)]
    spans = [(len(ids) - 1, start) for (ids, _), start in zip(rows, starts, strict=True)]
    columns = [
        [torch.tensor(ids[:-1].astype(np.int64)) for ids, _ in rows],
        [torch.tensor(np.where(weights[1:] > 0, ids[1:].astype(np.int64), IGNORE)) for ids, weights in rows],
        [torch.arange(start, start + length) for length, start in spans],
        [torch.tensor(weights[1:].astype(np.float32)) for _, weights in rows],
    ]
    inputs, targets, positions, weights = (
        torch.cat(column)[None] if end_to_end else pad_sequence(column, batch_first=True, padding_value=padding)
        for column, padding in zip(columns, (0, IGNORE, -1, 0), strict=True)
    )
    total, move = weights.sum(dtype=torch.float64).item(), world.to_device
    places = (targets.flatten() != IGNORE).nonzero()[:, 0]
    packing = Packing(move(positions), move(places), spans if end_to_end else None)
    return Batch(move(inputs), move(targets), total, tokens, packing, move(weights), counts=counts)


def lay_out(every: Any, chosen: Any, cfg: PackSettings, world: World) -> Iterator[Batch]:
    """This process's micro-batches of the chosen examples. An example's sequences, such as a pair's, stay together."""
    examples: list[list[Tokens]] = [every[index] for index in chosen]
    lengths = [sum(len(ids) - 1 for ids, _ in example) for example in examples]
    packs = cfg.packing and PACKING not in world.switched_off
    shares = cfg.share_starts and SHARED_PREFIXES not in world.switched_off
    if not packs:  # each may be padded to the longest
        rows_each = len(examples[0])
        longest = max(len(ids) - 1 for example in examples for ids, _ in example)
        lengths = [rows_each * longest] * len(examples)
    limits = cfg.micro_batch_size, cfg.micro_batch_tokens or sum(lengths)
    for piece in packed_micro_batches(lengths, world.rank, world.size, *limits):
        rows = [row for index in piece for row in examples[index]]
        yield pack(rows, world, packs, shares)._replace(examples=[chosen[place] for place in piece])


def measure_all(
    model: nn.Module, examples: Sequence[Sequence[Tokens]], measure: Measure, cfg: PackSettings, world: World
) -> list[Tensor]:
    """For each sequence, the measure of each of its targets. Processes share the work, and all get the result."""
    if not examples:
        return []
    owners: list[int] = []
    counts: list[int] = []
    parts = []
    with evaluating(model), world.autocast():
        for batch in lay_out(examples, range(len(examples)), cfg, world):
            values, _ = model(batch.inputs, batch.targets, batch.packing, measure=measure)
            parts.append(batch.scored(values))
            owners += [index for index in batch.examples for _ in examples[index]]
            counts += batch.counts
    joined = torch.cat(parts).float().cpu().numpy()  # the one wait for the device
    return list(map(torch.from_numpy, world.in_order(owners, np.split(joined, np.cumsum(counts)))))
