"""Weights that an edited model has and its base lacks. They start as they would in a new model."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from common import hf, sharding, stand_in, tensors
from common.console import notice
from common.edits import reference
from common.edits.checks import describe
from model import ModelConfig


def _initial_values(config: ModelConfig, names: Collection[str]) -> dict[str, Tensor]:
    """Some weights of a new model, without the memory of the others. They follow from the seed alone."""
    with torch.random.fork_rng(devices=[]):
        with stand_in.SkipInit() as first:
            weights = config.build().state_dict(keep_vars=True)
        chosen = {weights[name] for name in names}
        torch.default_generator.manual_seed(torch.initial_seed())
        with stand_in.SkipInit({number for number, target in enumerate(first.targets) if target in chosen}):
            weights = config.build().state_dict()
    return {name: weights[name] for name in names}


def names(model: Any, base: hf.Stored) -> list[str]:
    """The weights of an edit that the base lacks, or that have grown with the vocabulary or the context."""
    config = model.config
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
    for name, value in _initial_values(model.config, new).items():
        if name in stored:
            learnt = stored[name]()
            value[tuple(map(slice, learnt.shape))] = learnt
        sharding.assign(targets[name], value)
    if added := [name for name in new if name not in stored]:
        notice(f"new parameters start fresh, since {base.tokenizer.name} lacks them: {describe(added)}")
    if grown := [name for name in new if name in stored]:
        notice(f"the vocabulary or the context has grown, so new rows start fresh in {describe(grown)}")
    return new
