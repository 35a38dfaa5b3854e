"""What SFT and DPO train on: conversations or pairs, split into training and validation."""

import datetime
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from common import files, finding
from common.batching import Batch, examples_at
from common.build import Plan
from common.chat.chat import Chat, adopt_system
from common.chat.examples import Examples, ExampleSettings
from common.chat.packing import PackSettings, lay_out
from common.chat.splitting import split
from common.settings import CacheSettings, FileSettings
from common.source import ROOT
from common.tables.rows import Row, RowSettings, RowSource, files_of, name_of, repeatable, validation_of
from model import ModelConfig

MIN_CACHED_BYTES = 2_000_000  # of all the files. Less data is read in seconds, and would only clutter the cache


@dataclass
class ConversationSettings(ExampleSettings, PackSettings, RowSettings, CacheSettings):
    pass


def context_of(config: ModelConfig) -> int:
    """The most tokens of a row. model.py's rotary positions go on past a short context; a table of them does not."""
    return config.seq_len if config.is_foreign else max(config.seq_len, 2048)


class Conversations:
    """Conversations or preference pairs, split into training and validation. Each epoch has a new order."""

    def __init__(
        self, cfg: ConversationSettings, chat: Chat, seed: int, kind: type[Examples] = Examples, context: int = 2048
    ) -> None:
        self.cfg, self.seed, self.tokenizer, self.name = cfg, seed, chat.tokenizer, name_of(cfg.data)
        self._chat, self._kind, self._context = chat, kind, context
        self.examples, self._val_rows = self._read(cfg.data, "train")
        self.val_examples = self.examples
        adopt_system(chat, cfg, self.examples.systems)
        if val_data := validation_of(cfg):
            self.val_examples, self._val_rows = self._read(val_data, "validation")

        # A row may give several examples, which stay together. If all rows have one prompt, their replies count.
        _, firsts, owners = np.unique(self.examples.row_numbers, return_index=True, return_inverse=True)
        column = 0 if np.ptp(self.examples.keys[:, 0]) else 1
        sides = split(self.examples.keys[firsts, column], cfg, self.val_examples.keys[:, column] if val_data else None)
        self.train, self.val = (np.flatnonzero(np.isin(owners, side)) for side in sides)
        self.trained_keys = self.examples.keys[self.train, column]
        if val_data:
            self.val = np.arange(len(self.val_examples))
        sizes = self.examples.lengths.reshape(len(self.examples), -1).sum(axis=1)
        self.longest, self.mean_tokens = int(sizes.max()), float(sizes.mean())
        parts = [self.examples.fingerprint, self.val_examples.fingerprint, self.tokenizer.fingerprint]
        self.fingerprint = files.digest([*parts, chat.template.source, chat.gallery and chat.gallery.digests])

    def __len__(self) -> int:
        return len(self.train)

    def _read(self, data: RowSource, split: finding.Split) -> tuple[Examples, Callable[[], Iterator[Row]]]:
        """The examples, from the cache if the files are large, and a function that gives their rows again."""
        cfg, chat, rows = self.cfg, self._chat, repeatable(self.cfg, data, split)
        paths = [] if callable(data) else files_of(cfg, data, split).files

        def read() -> Examples:
            return self._kind(rows(), name_of(data), chat, cfg, self._context)

        if chat.gallery or sum(path.stat().st_size for path in paths) < MIN_CACHED_BYTES:
            return read(), rows
        tokenizer = chat.tokenizer
        key = [
            {str(path): files.file_digest(path) for path in paths},
            [files.file_digest(path) for path in sorted(ROOT.glob("common/**/*.py"))],  # users edit the code
            [getattr(cfg, name) for name in ExampleSettings().values() | FileSettings().values()],
            [
                self._kind.__name__,
                self._context,
                chat.template.source,
                tokenizer.fingerprint,
                tokenizer.special,
                tokenizer.config,
            ],
            tokenizer.system,
            "strftime_now" in str(tokenizer.config) and str(datetime.date.today()),
        ]
        next(rows(), None)  # so that the readers give their notices, such as of files that are passed over
        folder = files.cached(cfg.cache_dir, f"examples-{files.digest(key)}", lambda draft: read().save(draft))
        return self._kind.load(folder, name_of(data), chat), rows

    def held_out_rows(self) -> Iterator[Any]:
        numbers = set(self.val_examples.row_numbers[self.val].tolist())
        rows = itertools.islice(self._val_rows(), max(numbers, default=-1) + 1)
        yield from (row.value for number, row in enumerate(rows) if number in numbers)

    def report(self) -> str:
        reports = dict.fromkeys(examples.report() for examples in (self.examples, self.val_examples))
        return "\n".join([*reports, f"{len(self.train):,} examples to train on, {len(self.val):,} to validate on"])

    def batches(self, places: range, plan: Plan) -> list[Batch]:
        """This process's micro-batches of the examples at these places."""
        return list(lay_out(self.examples, examples_at(places, self.train, self.seed), plan.cfg, plan.world))

    def val_batches(self, plan: Plan) -> Iterator[Batch]:
        for start in range(0, len(self.val), 256):
            yield from lay_out(self.val_examples, self.val[start : start + 256], plan.cfg, plan.world)
