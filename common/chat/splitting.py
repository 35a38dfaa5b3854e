"""Which rows are held out. The rows of one prompt fall on one side, so that no score is helped by a copy."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from common.batching import hold_out, stable_hash
from common.chat.turns import Message
from common.console import UserError, counted, notice
from common.tables.rows import RowSettings


def key_of(messages: Sequence[Message], pictures: Sequence[str] = ()) -> int:
    """A number that is the same for the same turns, in every stage, whatever their letter case and spacing.

    `pictures` are the digests of their pictures.
    """
    # The end of a huge turn stays in one piece, since a list of all its words would take twenty times its memory.
    turns = [(turn["role"], turn["content"].strip().casefold().split(maxsplit=2000)) for turn in messages]
    return stable_hash(turns, *pictures)


def split(keys: ArrayLike, cfg: RowSettings, val_keys: ArrayLike | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the rows to train on, and of those to hold out. Rows with the same key stay together.

    `val_keys` are those of val_data. With them, no row is held out, and their copies are not trained on.
    The lowest keys are held out, whatever the seed and the rows' order, so runs and stages can be compared.
    """
    keys = np.asarray(keys)
    wanted = _held_out_count(len(keys), cfg.val_fraction) if val_keys is None else 0
    if cfg.split_by_prompt is False:
        return hold_out(len(keys), wanted / len(keys))
    if val_keys is not None:
        is_copy = np.isin(keys, val_keys)
        if is_copy.all():
            raise UserError("every prompt of data is in val_data too. Leave out val_data, or give it other rows")
        if is_copy.any():
            notice(f"not training on {counted(is_copy.sum(), 'row')} of data, since val_data has the same prompt")
        return np.flatnonzero(~is_copy), np.arange(0)

    distinct, sizes = np.unique(keys, return_counts=True)
    # A prompt with more rows than are wanted, such as a greeting, is held out only if val_fraction leaves no choice.
    fits = sizes <= max(wanted, sizes.min() if wanted and cfg.val_fraction else 0)
    count = max(1, round(wanted / sizes[fits].mean())) if fits.any() else 0
    is_held_out = np.isin(keys, distinct[fits][: min(count, len(distinct) - 1)])
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def _held_out_count(rows: int, fraction: float | None) -> int:
    if fraction is not None:
        return round(rows * fraction)
    if rows < 25:  # a fifth of these would be missed in training, and too few to judge by
        return 0
    return max(min(rows // 5, 50), rows // 50)
