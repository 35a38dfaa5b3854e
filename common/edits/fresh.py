"""Weights that an edited model has and its base lacks. They start as they would in a new model."""

from typing import Any

import torch

from common import hf, sharding, stand_in, stock, tensors
from common.console import notice
from common.edits import reference
from common.edits.edit_check import describe
from model_hf import HFConfig
from model_t5 import T5Config


def names(model: Any, base: hf.Stored) -> list[str]:
    """The weights of an edit that the base lacks, or that have grown with the vocabulary or the context."""
    config = model.config
    if isinstance(config, HFConfig) or not stock.is_edited("model_t5" if isinstance(config, T5Config) else "model"):
        return []
    if not tensors.exist(base.folder, "model"):  # a dry run does not download them
        return []
    stored, usual = base.readers(merged=False), reference.weight_names(base.config)
    growths = {(getattr(base.config, size), getattr(config, size)) for size in ("vocab_size", "seq_len")}

    def has_grown(name: str, shape: tuple[int, ...]) -> bool:
        before = stored[name]().shape
        changes = {(old, new) for old, new in zip(before, shape, strict=False) if old != new}
        return len(before) == len(shape) and bool(changes) and changes <= growths

    with torch.device("meta"):
        added = stand_in.blank(config).state_dict().keys() - usual  # a critic's own head is not among them
    own = {name: weight for name, weight in hf.weights(model).items() if name in added}
    return [name for name, weight in own.items() if name not in stored or has_grown(name, weight.shape)]


def start(model: Any, base: hf.Stored) -> list[str]:
    """Initialize the weights that `names` finds, and return their names."""
    if not (new := names(model, base)):
        return []
    stored, targets = base.readers(merged=False), hf.weights(model)
    for name, value in stand_in.initial_values(model.config, new).items():
        if name in stored:
            learnt = stored[name]()
            value[tuple(map(slice, learnt.shape))] = learnt
        sharding.assign(targets[name], value)
    return new


def fill(model: Any, base: hf.Stored, dtype: torch.dtype = torch.float32) -> None:
    """As `hf.fill`, for a model that is about to be trained."""
    new = start(model, base)
    stored = base.readers(merged=False) if new else {}
    if added := [name for name in new if name not in stored]:
        notice(f"new parameters start fresh, since {base.tokenizer.name} lacks them: {describe(added)}")
    if grown := [name for name in new if name in stored]:
        notice(f"the vocabulary or the context has grown, so new rows start fresh in {describe(grown)}")
    hf.fill(model, base, skip=new, dtype=dtype)
