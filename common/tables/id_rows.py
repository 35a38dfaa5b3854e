"""Whole rows of token ids, for data that has no text: synthetic tasks, music, DNA. Rows are never cut or joined."""

import hashlib
import itertools
import json
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import finding, vocabulary
from common.batching import Batch, hold_out, micro_batches, shuffled, stable_hash
from common.console import UserError, excerpt
from common.parallel import World
from common.settings import FileSettings
from common.tables import records
from common.tables.records import Row
from common.tables.rows import name_of, rows_for, validation_of
from common.tokenizer import Tokenizer
from model import IGNORE

FIELDS = {"input_ids", "labels"}


def _lowered(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in fields.items()}


def begin_with_ids(cfg: Any, path: Path) -> bool:
    """Whether a table's first row has input_ids. If that row has text too, tokenizer must be `none`."""
    row = next(records.read_rows(path, None, cfg.encoding, {*FIELDS, cfg.text_field}, cfg.quotes), None)
    fields = _lowered(row.value) if row and isinstance(row.value, dict) else {}
    return "input_ids" in fields and (cfg.tokenizer == "none" or cfg.text_field.lower() not in fields)


def read(
    cfg: FileSettings, data: Any, split: finding.Split, vocab_size: int, seq_len: int, limit: int | None = None
) -> "Table":
    rows = rows_for(cfg, data, split, fields=FIELDS)
    return Table(itertools.islice(rows, limit), name_of(data), vocab_size, seq_len)


def for_training(cfg: Any, tokenizer: Tokenizer | None) -> "IdRows":
    """`tokenizer` is given if training starts from an existing model."""
    if cfg.data_weights or cfg.short_fraction:
        raise UserError("rows of ids are neither mixed nor cut: set --data_weights=None and --short_fraction=0")
    if not tokenizer and cfg.tokenizer in (None, *vocabulary.TRAINED):
        raise UserError(f"{name_of(cfg.data)} holds ids, not text. Give --tokenizer=none --vocab_size=N")
    if not tokenizer:
        tokenizer = vocabulary.of_ids(cfg.vocab_size) if cfg.tokenizer == "none" else vocabulary.existing(cfg.tokenizer)
    return split(cfg, tokenizer, cfg.seq_len, cfg.seed if cfg.shuffle else None)


def split(cfg: Any, tokenizer: Tokenizer, seq_len: int, seed: int | None = None) -> "IdRows":
    """The rows to train on, and those to validate on."""
    table = read(cfg, cfg.data, "train", tokenizer.size, seq_len)
    val_data = validation_of(cfg)
    val = read(cfg, val_data, "validation", tokenizer.size, seq_len) if val_data else None
    return IdRows(table, val, cfg.val_fraction, tokenizer, seed, by_content=cfg.use_splits not in finding.RELEASES)


def _numbers(row: Row, name: str, value: Any) -> list[int]:
    """`value` is a list or, in a CSV cell, a text of numbers separated by commas or spaces."""
    try:
        if isinstance(value, str):
            value = [json.loads(word) for word in value.strip(" []").replace(",", " ").split()]
        if isinstance(value, list) and all(type(number) is int for number in value):
            return value
    except ValueError:
        pass
    raise UserError(f"{row.where}: {name} must be a list of whole numbers, not {excerpt(value)}")


def _parse(row: Row, vocab_size: int, seq_len: int) -> tuple[list[int], list[int]]:
    """The inputs and their targets. Labels are unshifted, as transformers takes them, so the first is never used."""
    ids = labels = _numbers(row, "input_ids", row.get("input_ids"))
    fields = _lowered(row.fields())
    if fields.get("labels") not in (None, ""):
        labels = _numbers(row, "labels", fields["labels"])
    if len(labels) != len(ids):
        raise UserError(f"{row.where}: {len(ids)} input_ids, but {len(labels)} labels. Give one for each, unshifted")
    if fields.get("attention_mask") not in (None, ""):
        mask = _numbers(row, "attention_mask", fields["attention_mask"])
        if len(mask) != len(ids):
            raise UserError(f"{row.where}: {len(ids)} input_ids, but an attention_mask of {len(mask)}")
        ids = list(itertools.compress(ids, mask))
        labels = list(itertools.compress(labels, mask))
    if len(ids) > seq_len + 1:
        raise UserError(f"{row.where} has {len(ids):,} ids, and rows are never cut. Raise seq_len={seq_len}")
    for number in (*ids, *(label for label in labels if label != IGNORE)):
        if not 0 <= number < vocab_size:
            raise UserError(f"{row.where} holds the id {number}, outside 0 to {vocab_size - 1}. Set --vocab_size")
    return ids[:-1], labels[1:]


class Table:
    """Rows in two flat arrays."""

    def __init__(self, rows: Iterable[Row], name: str, vocab_size: int, seq_len: int) -> None:
        inputs, targets, ends = array("i"), array("i"), array("q", [0])
        self.name, self.dropped = name, 0
        for row in rows:
            row_inputs, row_targets = _parse(row, vocab_size, seq_len)
            if all(target == IGNORE for target in row_targets):
                self.dropped += 1
                continue
            inputs.extend(row_inputs)
            targets.extend(row_targets)
            ends.append(len(inputs))
        if not inputs:
            raise UserError(f"{name} has no row with a label after its first id")
        self.inputs, self.targets, self.ends = np.asarray(inputs), np.asarray(targets), np.asarray(ends)
        self.longest = int(np.diff(self.ends).max())
        self.fingerprint = hashlib.sha256(b"".join(map(bytes, (inputs, targets, ends)))).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.ends) - 1

    def groups(self) -> np.ndarray:
        """For each row a number from 0, which its copies share. A synthetic task often draws a row twice."""
        numbers: dict[int, int] = {}
        keys = (stable_hash(self.inputs[start:stop].tobytes()) for start, stop in itertools.pairwise(self.ends))
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys])

    def report(self) -> str:
        dropped = f", {self.dropped:,} dropped for having no label" if self.dropped else ""
        labels = np.count_nonzero(self.targets != IGNORE)
        return f"data:      {self.name}: {len(self):,} rows of ids with {labels:,} labels{dropped}"

    def batch(self, indices: Sequence[int], world: World) -> Batch:
        """Padded on the right. No rows make a batch without targets, which keeps a process in step."""
        rows = [slice(self.ends[index], self.ends[index + 1]) for index in indices]
        lengths = [row.stop - row.start for row in rows]
        shape = (max(1, len(rows)), max(lengths, default=1))
        inputs, targets = np.zeros(shape, dtype=np.int64), np.full(shape, IGNORE, dtype=np.int64)
        for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            inputs[number, :length] = self.inputs[row]
            targets[number, :length] = self.targets[row]
        scored = (targets != IGNORE).astype(np.float32)
        on_device = [world.to_device(torch.from_numpy(column)) for column in (inputs, targets, scored)]
        return Batch(on_device[0], on_device[1], float(scored.sum()), int(sum(lengths)), weights=on_device[2])


class Selection:
    """Some rows of a table, to be scored."""

    def __init__(self, table: Table, indices: np.ndarray) -> None:
        self.table, self.indices = table, indices.tolist()
        self.tokens = int(np.diff(table.ends)[indices].sum())

    def spread(self, world: World, micro_batch_size: int, max_tokens: int | None = None) -> Iterator[Batch]:
        """This process's share of all rows or, past `max_tokens`, of an evenly spread sample."""
        stride = math.ceil(self.tokens / (max_tokens or self.tokens))
        indices = self.indices[::stride]
        for share in micro_batches(indices, world.rank, world.size, micro_batch_size):
            yield self.table.batch(share, world)


class IdRows:
    """What pretraining reads in place of a Mixture of windows. With `seed` None, the rows stay in order."""

    def __init__(
        self,
        table: Table,
        val: Table | None,
        fraction: float,
        tokenizer: Tokenizer,
        seed: int | None,
        by_content: bool = True,
    ) -> None:
        self.table, self.tokenizer, self.seed, self.name = table, tokenizer, seed, table.name
        groups = table.groups() if by_content else np.arange(len(table))
        is_held_out = np.isin(groups, hold_out(int(groups.max()) + 1, 0 if val else fraction)[1])
        self.train, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        selection = Selection(val, np.arange(len(val))) if val else Selection(table, held_out)
        self.val = {self.name: selection} if selection.tokens else {}
        self.weights = {self.name: 1.0}
        self._tables = [table, val] if val else [table]
        self.longest = max(one.longest for one in self._tables)
        self.mean_tokens = len(table.inputs) / len(table)
        self.fingerprint = "-".join(one.fingerprint for one in self._tables)

    def __len__(self) -> int:
        return len(self.train)

    def report(self) -> str:
        held_out = sum(len(selection.indices) for selection in self.val.values())
        counts = f"{len(self):,} rows to train on, {held_out:,} to validate on"
        return "\n".join([*(table.report() for table in self._tables), counts])

    def batches(self, places: range, micro_batch_size: int | None, world: World, cuts: int = 1) -> list[Batch]:
        """This process's micro-batches of the rows at these places. Rows are never cut."""
        count, seed = len(self), self.seed
        order = [place % count if seed is None else shuffled(place, count, seed) for place in places]
        shares = micro_batches(self.train[order].tolist(), world.rank, world.size, micro_batch_size)
        return [self.table.batch(share, world) for share in shares]
