"""What SFT and DPO train on: conversations or pairs, split into training and validation."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from common import files
from common.batching import Batch, hold_out, of_step
from common.chat import example_cache
from common.chat.chat import Chat, adopt_system
from common.chat.examples import Examples, ExampleSettings
from common.chat.packing import PackSettings, lay_out
from common.parallel import World
from common.settings import CacheSettings
from common.tables.rows import RowSettings, name_of, repeatable, validation_of


@dataclass(kw_only=True)
class ConversationSettings(ExampleSettings, PackSettings, RowSettings, CacheSettings):
    pass


class Conversations:
    """Conversations or preference pairs, split into training and validation. Each epoch has a new order."""

    def __init__(self, cfg: ConversationSettings, chat: Chat, seed: int, kind: type[Examples] = Examples) -> None:
        self.cfg, self.seed, self.tokenizer, self.name = cfg, seed, chat.tokenizer, name_of(cfg.data)
        self._val_rows = repeatable(cfg, cfg.data, "train")
        self.examples = self.val_examples = example_cache.read(kind, self._val_rows, cfg.data, "train", chat, cfg)
        adopt_system(chat, cfg, self.examples.systems)
        val_data = validation_of(cfg)
        # A row may give several examples, which must not be split between training and validation.
        rows = np.unique(self.examples.row_numbers)
        _, held_out = hold_out(len(rows), 0 if val_data else cfg.val_fraction)
        is_held_out = np.isin(self.examples.row_numbers, rows[held_out])
        self.train, self.val = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        if val_data:
            self._val_rows = repeatable(cfg, val_data, "validation")
            self.val_examples = example_cache.read(kind, self._val_rows, val_data, "validation", chat, cfg)
            self.val = np.arange(len(self.val_examples))
        sizes = self.examples.lengths.reshape(len(self.examples), -1).sum(axis=1)
        self.longest, self.mean_tokens = int(sizes.max()), float(sizes.mean())
        parts = [self.examples.fingerprint, self.val_examples.fingerprint, self.tokenizer.fingerprint]
        self.fingerprint = files.digest([*parts, chat.template.source, chat.gallery and chat.gallery.digests])

    def __len__(self) -> int:
        return len(self.train)

    def held_out_rows(self) -> Iterator[Any]:
        numbers = set(self.val_examples.row_numbers[self.val].tolist())
        rows = itertools.islice(self._val_rows(), max(numbers, default=-1) + 1)
        yield from (row.value for number, row in enumerate(rows) if number in numbers)

    def report(self) -> str:
        reports = dict.fromkeys(examples.report() for examples in (self.examples, self.val_examples))
        return "\n".join([*reports, f"{len(self.train):,} examples to train on, {len(self.val):,} to validate on"])

    def batches(self, step: int, batch_size: int, world: World) -> list[Batch]:
        """This process's micro-batches for a step, which counts from 1."""
        indices = of_step(self.train, step, batch_size, self.seed)
        return list(lay_out([self.examples[index] for index in indices], self.cfg, world))

    def val_batches(self, world: World) -> Iterator[Batch]:
        for start in range(0, len(self.val), 256):
            yield from lay_out([self.val_examples[index] for index in self.val[start : start + 256]], self.cfg, world)
