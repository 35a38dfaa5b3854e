"""Whole rows of token ids, for data that has no text: synthetic tasks, music, DNA. Rows are never cut or joined."""

import copy
import hashlib
import itertools
import json
from array import array
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from common import finding, vocabulary
from common.batching import Batch, Shifted, hold_out, micro_batches, shuffled, stable_hash, stack
from common.console import UserError, excerpt
from common.parallel import World
from common.tables.rows import Row, name_of, read_rows, rows_for, validation_of
from common.tokenizer import Tokenizer
from model import IGNORE


def begin_with_ids(cfg: Any, path: Path) -> bool:
    """Whether a table's first row has input_ids. If that row has text too, tokenizer must be `none`."""
    row = next(read_rows(path, cfg), None)
    fields = row.lowered() if row and isinstance(row.value, dict) else {}
    return "input_ids" in fields and (cfg.tokenizer == "none" or cfg.text_field.lower() not in fields)


def _numbers(row: Row, name: str, value: Any) -> list[int]:
    """`value` is a list or, in a CSV cell, a text of numbers separated by commas or spaces."""
    with suppress(ValueError):
        if isinstance(value, str):
            value = [json.loads(word) for word in value.strip(" []").replace(",", " ").split()]
        if isinstance(value, list) and all(type(number) is int for number in value):
            return value
    raise UserError(f"{row.where}: {name} must be a list of whole numbers, not {excerpt(value)}")


def _parse(row: Row, vocab_size: int, seq_len: int) -> tuple[list[int], list[int]]:
    """The inputs and their targets. Labels are unshifted, as transformers takes them, so the first is never used."""
    ids = _numbers(row, "input_ids", row.get("input_ids"))

    def column(name: str, default: list[int]) -> list[int]:
        value = row.lowered().get(name)
        numbers = default if value in (None, "") else _numbers(row, name, value)
        if len(numbers) != len(ids):
            raise UserError(
                f"{row.where}: {len(ids)} input_ids, but {len(numbers)} {name}. Give one for each, unshifted"
            )
        return numbers

    mask = column("attention_mask", [1] * len(ids))
    labels = list(itertools.compress(column("labels", ids), mask))
    ids = list(itertools.compress(ids, mask))
    if len(ids) > seq_len + 1:
        raise UserError(f"{row.where} has {len(ids):,} ids, and rows are never cut. Raise seq_len={seq_len}")
    for number in (*ids, *(label for label in labels if label != IGNORE)):
        if not 0 <= number < vocab_size:
            raise UserError(f"{row.where} holds the id {number}, outside 0 to {vocab_size - 1}. Set --vocab_size")
    return ids[:-1], labels[1:]


class Table:
    """Rows in two flat arrays."""

    def __init__(self, cfg: Any, data: Any, split: finding.Split, vocab_size: int, seq_len: int) -> None:
        inputs, targets, ends = array("i"), array("i"), array("q", [0])
        self.name, dropped = name_of(data), 0
        for row in itertools.islice(rows_for(cfg, data, split), getattr(cfg, "limit", None)):
            row_inputs, row_targets = _parse(row, vocab_size, seq_len)
            if all(target == IGNORE for target in row_targets):
                dropped += 1
                continue
            inputs.extend(row_inputs)
            targets.extend(row_targets)
            ends.append(len(inputs))
        if not inputs:
            raise UserError(f"{self.name} has no row with a label after its first id")
        self.inputs, self.targets = np.asarray(inputs), np.asarray(targets)
        self.spans = np.column_stack([ends[:-1], ends[1:]])  # (rows, 2): where each starts and stops
        self.fingerprint = hashlib.sha256(b"".join(map(bytes, (inputs, targets, ends)))).hexdigest()[:16]
        labels = np.count_nonzero(self.targets != IGNORE)
        self.report = f"data:      {self.name}: {len(self):,} rows of ids with {labels:,} labels"
        self.report += f", {dropped:,} dropped for having no label" if dropped else ""

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def tokens(self) -> int:
        return int(np.diff(self.spans).sum())

    def part(self, rows: Any) -> "Table":
        table = copy.copy(self)
        table.spans = self.spans[rows]
        return table

    def shifted(self, indices: Sequence[int]) -> list[Shifted]:
        return [(self.inputs[start:stop], self.targets[start:stop]) for start, stop in self.spans[list(indices)]]

    def groups(self) -> np.ndarray:
        """For each row a number from 0, which its copies share. A synthetic task often draws a row twice."""
        numbers: dict[int, int] = {}
        keys = (stable_hash(self.inputs[start:stop].tobytes()) for start, stop in self.spans)
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


class IdRows:
    """What pretraining reads in place of a Mixture of windows."""

    def __init__(self, cfg: Any, tokenizer: Tokenizer | None) -> None:
        """`tokenizer` is given if training starts from an existing model."""
        self.cfg, self.name = cfg, name_of(cfg.data)
        if cfg.data_weights or cfg.short_fraction:
            raise UserError("rows of ids are neither mixed nor cut: set --data_weights=None and --short_fraction=0")
        if not tokenizer and cfg.tokenizer in (None, *vocabulary.TRAINED):
            raise UserError(f"{self.name} holds ids, not text. Give --tokenizer=none --vocab_size=N")
        if not tokenizer and cfg.tokenizer == "none":
            tokenizer = vocabulary.of_ids(cfg.vocab_size)
        self.tokenizer = tokenizer or vocabulary.existing(cfg.tokenizer)

        splits: dict[finding.Split, Any] = {"train": cfg.data, "validation": validation_of(cfg)}
        self._tables = [
            Table(cfg, data, split, self.tokenizer.size, cfg.seq_len) for split, data in splits.items() if data
        ]
        table, *given = self._tables
        groups = np.arange(len(table)) if cfg.is_former else table.groups()
        is_held_out = np.isin(groups, hold_out(int(groups.max()) + 1, 0 if given else cfg.val_fraction)[1])
        self.train = table.part(~is_held_out)
        self._held_out = given[0] if given else table.part(is_held_out)
        self.val = {self.name: self._held_out} if self._held_out else {}
        self.weights = {self.name: 1.0}
        self.longest = max(int(np.diff(one.spans).max()) for one in self._tables)
        self.mean_tokens = table.tokens / len(table)
        self.fingerprint = "-".join(one.fingerprint for one in self._tables)

    def __len__(self) -> int:
        return len(self.train)

    def report(self) -> str:
        counts = f"{len(self):,} rows to train on, {len(self._held_out):,} to validate on"
        return "\n".join([*(table.report for table in self._tables), counts])

    def batches(self, places: range, micro_batch_size: int | None, world: World, cuts: int = 1) -> list[Batch]:
        """This process's micro-batches of the rows at these places. Rows are never cut."""
        count, cfg = len(self), self.cfg
        order = [shuffled(place, count, cfg.seed) if cfg.shuffle else place % count for place in places]
        shares = micro_batches(order, world.rank, world.size, micro_batch_size)
        return [stack(self.train.shifted(share), world.device) for share in shares]
