"""The model check: before a run uses a shortcut, it is tried against the plain pass, on this device and precision.

A shortcut that raises or disagrees is switched off. The run is then slower, and right.

The trials run on a stand-in: the model's own code, depth and head size, but narrower and with random weights.
A new model's zeros would hide faults, and this way the check costs little even for a large or sharded model.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common import kernels, stand_in, stock
from common.batching import Batch
from common.chat.packing import MIN_SHARED, pack
from common.console import UserError, notice
from common.edits import edit_check
from common.fixed_shapes import FixedStep
from common.losses import by_name
from common.parallel import World
from common.sampled_softmax import SampledLoss
from common.shortcuts import (
    CACHE,
    CHUNKED_LOSS,
    FIXED_SHAPES,
    FOREIGN_REPLACES,
    NEEDS,
    NOT_FOREIGN,
    PACKING,
    PADDED_PROMPTS,
    PADDED_ROWS,
    REPLACES,
    SAMPLED_HEAD,
    SHARED_PREFIXES,
    T5_REPLACES,
    in_use,
)
from common.stand_in import VOCAB_SIZE
from model import KVCache, ModelConfig, Packing
from model_hf import HFConfig
from model_t5 import T5, SourceCache, T5Config

# Limits on the error's norm, relative to the plain result's spread. Rounding alone stays under a third of these.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.008, torch.bfloat16: 0.05}
# Gradients need more, since rounding can move a ReLU to its other side.
GRADIENT_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.08, torch.bfloat16: 0.15}
LENGTH = MIN_SHARED + 8
_EDITED_LENGTH = 300  # an edit may act only on longer texts, as a window does
_Error = tuple[float, float]  # a relative error, and its tolerance


def speed_up(model: Any, world: World, packs: bool = False) -> None:
    """Give a model from `hf.load` the kernels that pass the check, for sampling and scoring."""
    wanted = [CACHE, PADDED_PROMPTS]
    if packs:
        wanted += [PADDED_ROWS, PACKING, SHARED_PREFIXES]
    check(model.config, world, wanted, trains=False)
    kernels.speed_up(model, world)
    notice(f"kernels:   {summary(model.config, world, wanted, trains=False)}")


def summary(config: ModelConfig, world: World, wanted: Collection[str], trains: bool) -> str:
    return ", ".join(_shortcuts(config, world, wanted, trains)) or "none"


def _shortcuts(config: ModelConfig, world: World, wanted: Collection[str], trains: bool) -> list[str]:
    names = in_use(wanted, world, trains, t5=isinstance(config, T5Config))
    return [name for name in names if not (isinstance(config, HFConfig) and name in NOT_FOREIGN)]


def check(config: ModelConfig, world: World, wanted: Collection[str], trains: bool) -> None:
    """Try the device's kernels, and the `wanted` ways to lay out a batch. Every process must call it.

    A shortcut that fails in any process is added to `world.switched_off` in all of them.
    """
    _switch_off(_overruled(config, _shortcuts(config, world, wanted, trains)), world)
    if foreign := isinstance(config, HFConfig):  # packing leaks in some families, so it is never taken on trust
        world.switched_off.update([SHARED_PREFIXES] if world.check_model else [SHARED_PREFIXES, PACKING])
        world.has_idle_parameters |= trains
    if not world.check_model:
        return
    without_autocast = torch.autocast(world.device.type, enabled=False)  # a caller's would spoil the float32 trials
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), without_autocast:
        if not foreign and edit_check.is_edited(config):
            edit_check.check(config, world, trains)
            if stand_in.on_narrowed(edit_check.is_random, config):
                notice(
                    "warning: this model draws random numbers outside training too, so no shortcut can be checked, "
                    "and all are switched off. Does a call of F.dropout lack training=self.training?"
                )
                world.switched_off.update(_shortcuts(config, world, wanted, trains))
                return
        find_faults = _find_foreign_faults if foreign else _find_faults
        faults = find_faults(config, world, wanted, trains)
    _switch_off(faults, world)


def _find_foreign_faults(config: ModelConfig, world: World, wanted: Collection[str], trains: bool) -> dict[str, str]:
    """The trials run in exact float32, because rounding would hide a small leak, or change a router's choice."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        return _find_faults(config, replace(world, dtype=torch.float32), wanted, trains)
    finally:
        torch.set_float32_matmul_precision(precision)


def _overruled(config: ModelConfig, names: list[str]) -> dict[str, str]:
    """The kernels that would run in place of a function that the user has edited."""
    replaces = {T5Config: T5_REPLACES, HFConfig: FOREIGN_REPLACES}.get(type(config), REPLACES)
    pairs = ((name, function) for name in names for function in replaces.get(name, []))
    return {name: f"would pass over your edit of {function}" for name, function in pairs if stock.is_edited(function)}


def _switch_off(faults: dict[str, str], world: World) -> None:
    for name, reason in world.gather(list(faults.items())):
        if name not in world.switched_off:
            world.switched_off.add(name)
            notice(f"warning: {name} is switched off, because it {reason}. The run stays correct, but is slower")


def _find_faults(config: ModelConfig, world: World, wanted: Collection[str], trains: bool) -> dict[str, str]:
    names, padded = _shortcuts(config, world, wanted, trains), PADDED_ROWS in wanted
    trials = stand_in.on_narrowed(lambda narrow: _Trials(narrow, world, trains, padded), config)
    if not trials.fault(names):
        return {}
    passed: list[str] = []
    faults = {}
    for name in names:
        if NEEDS.get(name) in faults:
            continue
        if reason := trials.fault([*passed, name]):
            faults[name] = reason
        else:
            passed.append(name)
    return faults


def _stand_in(config: ModelConfig, world: World) -> Any:
    """Linear weights are frozen: the other parameters' gradients pass through every kernel too, and cost little."""
    model = stand_in.at_random(config, world.device, world.dtype)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.requires_grad_(False)
    return model


class _Scores(NamedTuple):
    losses: Tensor  # of each target
    further: list[Tensor]  # the model's other losses
    gradients: list[Tensor]


class _Trials:
    """Two sequences that share a prefix, and what the plain model makes of them."""

    def __init__(self, config: ModelConfig, world: World, trains: bool, padded: bool) -> None:
        self.config, self.world, self.trains = config, world, trains
        is_edited = not isinstance(config, HFConfig) and edit_check.is_edited(config)
        length = min(_EDITED_LENGTH if is_edited else LENGTH, config.seq_len)
        prefix = 0 if isinstance(config, HFConfig) else min(MIN_SHARED, length - 1)  # a leak shows most at the start
        ids = np.random.RandomState(0).randint(min(VOCAB_SIZE, config.vocab_size), size=(2, length + 1))
        ids[1, :prefix] = ids[0, :prefix]
        weights = np.arange(length + 1) > prefix
        shorter = max(prefix + 2, length - 2)
        self.rows = [(ids[0], weights), (ids[1, :shorter], weights[:shorter])]
        self.batch = pack(self.rows, world, end_to_end=False)
        self.packing = self.batch.packing if padded else None  # pretraining gives the model none
        self.options = {}
        if isinstance(config, T5Config):  # the targets serve as sources too, since they are padded
            self.options["sources"] = self.batch.targets[:, prefix:]
        self.unused = _stand_in(config, world)
        # An edit may add a loss in training only. But one that draws random numbers there cannot be compared.
        self.training = trains and stock.is_edited("model") and self._repeats_in_training()
        self.plain_logits = self._logits(self.unused, self.batch.inputs, **self.options)
        self.plain = self._plain_scores()

    def _plain_scores(self) -> _Scores:
        try:
            return self._scores(self.unused, self.batch, self.packing, self.trains)
        except Exception as failure:
            self._scores(self.unused, self.batch, None, self.trains)  # if this fails too, the traceback shows why
            raise UserError(
                f"this model fails when it is given `packing` ({failure}). That describes the tokens of `inputs`, so "
                "an edit that adds or removes positions must change it too. Or begin Transformer.forward with "
                "`packing = None`: conversations then go in padded rows, which is slower"
            ) from failure

    def fault(self, names: list[str]) -> str | None:
        """What goes wrong with these shortcuts together, if anything."""
        model, self.unused = self.unused or _stand_in(self.config, self.world), None
        trials: dict[str, Callable[[Any], Iterator[_Error]]] = {
            PACKING: functools.partial(self._packed, share=False),
            SHARED_PREFIXES: functools.partial(self._packed, share=True),
            CACHE: self._cached,
            PADDED_PROMPTS: self._padded,
            CHUNKED_LOSS: self._chunked,
            SAMPLED_HEAD: self._sampled,
            FIXED_SHAPES: self._fixed,
        }
        try:
            kernels.install(model, names, self.world.device)
            for trial in [self._in_rows, *(trials[name] for name in trials if name in names)]:
                for error, tolerance in trial(model):
                    if not error <= tolerance:  # so written, NaN fails too
                        return f"gives values that differ from the plain model's by {error:.1%}"
        except Exception as failure:
            first_line = str(failure).strip().partition("\n")[0]
            return f"raised {type(failure).__name__} ({first_line})"
        return None

    def _repeats_in_training(self) -> bool:
        model = _stand_in(self.config, self.world).train()
        with torch.no_grad(), self.world.autocast():
            first, second = (model(self.batch.inputs, **self.options) for _ in range(2))
        return torch.equal(first, second)

    def _scores(self, model: Any, batch: Batch, packing: Packing | None, trains: bool) -> "_Scores":
        """The gradients are those of a sum in which each target has another weight."""
        with torch.set_grad_enabled(trains):
            with self.world.autocast():
                model.train(self.training)
                if isinstance(model, T5):
                    losses, further = model(batch.inputs, batch.targets, **self.options), []
                else:
                    losses, named = model(batch.inputs, batch.targets, packing)
                    losses = batch.scored(losses)
                    further = [loss.sum() for loss in by_name(named).values() if self.trains]
            if not trains:
                return _Scores(losses, further, [])
            total = (losses * torch.linspace(1, 3, len(losses), device=losses.device)).sum() + sum(further)
            learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
            gradients = [one for one in torch.autograd.grad(total, learning, allow_unused=True) if one is not None]
        of_vectors = [gradient.flatten() for gradient in gradients if gradient.ndim < 2]
        of_tables = [gradient.flatten() for gradient in gradients if gradient.ndim >= 2]
        joined = [torch.cat(group) for group in (of_vectors, of_tables) if group]
        return _Scores(losses.detach(), [loss.detach() for loss in further], joined)

    def _logits(self, model: Any, inputs: Tensor, **options: Any) -> Tensor:
        with torch.no_grad(), self.world.autocast():
            return model.eval()(inputs, **options).float()

    def _compare(self, actual: Tensor, expected: Tensor, tolerances: dict = TOLERANCES) -> _Error:
        if actual.shape != expected.shape:
            raise ValueError(f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
        spread = (expected - expected.mean()).norm()
        scale = spread.clamp(min=0.2 * expected.norm() + 1e-12)  # a few losses may happen to lie close together
        return ((actual - expected).norm() / scale).item(), tolerances[self.world.dtype]

    def _compare_scores(self, model: Any, batch: Batch, packing: Packing | None, trains: bool) -> Iterator[_Error]:
        scores = self._scores(model, batch, packing, trains)
        yield self._compare(scores.losses, self.plain.losses)
        for actual, expected in zip(scores.further, self.plain.further, strict=True):
            yield self._compare(actual, expected)
        for actual, expected in zip(scores.gradients, self.plain.gradients if trains else [], strict=True):
            yield self._compare(actual, expected, GRADIENT_TOLERANCES)

    def _in_rows(self, model: Any) -> Iterator[_Error]:
        yield self._compare(self._logits(model, self.batch.inputs, **self.options), self.plain_logits)
        if self.trains:
            yield from self._compare_scores(model, self.batch, self.packing, trains=True)

    def _packed(self, model: Any, share: bool) -> Iterator[_Error]:
        batch = pack(self.rows, self.world, share=share)
        return self._compare_scores(model, batch, batch.packing, self.trains)

    def _chunked(self, model: Any) -> Iterator[_Error]:
        """Compute the loss in chunks of a few tokens."""
        model.score.rows = 9
        # Recomputing a chunk for its gradients imports the compiler, which would add seconds to the smallest runs.
        is_well_tried = self.world.device.type == "cpu" and not edit_check.is_edited(self.config)
        return self._compare_scores(model, self.batch, self.packing, self.trains and not is_well_tried)

    def _sampled(self, model: Any) -> Iterator[_Error]:
        """Compare the sampled head with the same loss from all logits, which the loss gets once it is wrapped."""
        size, batch = self.config.vocab_size, self.batch
        targets = np.concatenate([ids for ids, _ in self.rows])
        sampled = SampledLoss(targets, torch.full((size,), 1 / size), 0, self.world.device)
        with torch.no_grad(), self.world.autocast():
            actual, _ = model(batch.inputs, batch.targets, measure=sampled)
            expected, _ = model(batch.inputs, batch.targets, measure=functools.partial(sampled))
        yield self._compare(batch.scored(actual), batch.scored(expected))

    def _cached(self, model: Any) -> Iterator[_Error]:
        """A prompt in two pieces, and then one token, in a cache that has to grow and whose rows are chosen anew."""
        cache = SourceCache(self.options["sources"][-1:]) if isinstance(model, T5) else KVCache(capacity=4)
        row = self.batch.inputs[-1:]
        for piece in row.tensor_split([row.size(1) // 3, -1], dim=1):
            if piece.numel():
                logits = self._logits(model, piece, cache=cache)
                yield self._compare(logits[0, -1], self.plain_logits[-1, cache.length - 1])
                cache.select(torch.zeros_like(row[0, :1]))

    def _fixed(self, model: Any) -> Iterator[_Error]:
        """The last two tokens, of which a GPU replays the second from the graph that it captured for the first."""
        row = self.batch.inputs[:1]
        if row.size(1) < 3 or not getattr(model, "has_fixed_shapes", False):
            return
        cache = KVCache(row.size(1) + 2)
        self._logits(model, row[:, :-2], cache=cache)
        with torch.no_grad(), self.world.autocast():
            step = FixedStep(model, cache, row[:, :1])
            logits = torch.cat([step(token) for token in row[:, -2:].split(1, dim=1)])
        yield self._compare(logits, self.plain_logits[0, -2:])

    def _padded(self, model: Any) -> Iterator[_Error]:
        """Prompts of two lengths, the shorter one padded on the left, and then one token for each."""
        inputs = self.batch.inputs
        gap = inputs.size(1) // 2
        inputs = torch.stack([inputs[0], inputs[1].roll(gap)])
        cache = KVCache(inputs.size(1))
        cache.padding = self.world.to_device(torch.tensor([[0], [gap]]))
        if gap:
            self._logits(model, inputs[:, :-1], cache=cache)
        logits = self._logits(model, inputs[:, -1:], cache=cache)[:, -1]
        yield self._compare(logits[0], self.plain_logits[0, -1])
        yield self._compare(logits[1], self.plain_logits[1, -1 - gap])
