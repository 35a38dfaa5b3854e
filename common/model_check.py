"""The model check. It asks only what an edit, a foreign model or an untried device can break.

Does a packed sequence get the losses that it gets alone? Does the KV cache give the logits of the whole text? What
fails is switched off: the run is then slower, and right. common/edits/checks.py asks an edited model more.

The trials run on a stand-in: the model's own code, depth and head size, but narrower and with random weights.
A new model's zeros would hide faults, and this way the check costs little even for a large or sharded model.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import stand_in
from common.console import UserError, first_line, notice
from common.parallel import World
from model import KVCache, ModelConfig

PACKING, SHARED_PREFIXES = "packing", "prefix sharing"
CACHE, PADDED_PROMPTS = "KV cache", "prompt padding"
CHUNKED_LOSS = "chunked loss"  # only a foreign model can lose it
# Limits on the error's norm, relative to the expected values' spread. Rounding alone stays under a third of these.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.008, torch.bfloat16: 0.05}
GRADIENT_SLACK = {torch.float32: 10, torch.float16: 10, torch.bfloat16: 3}  # rounding can move a ReLU to its other side
LENGTH, EDITED_LENGTH = 24, 300  # an edit may act only on longer texts, as a window does


def speed_up(model: Any, world: World, packs: bool = False) -> None:
    """Prepare a model from `hf.load` for sampling and, with `packs`, for scoring packed rows."""
    from common.sampling import use_few_row_matmuls

    check(model.config, world, packs, generates=True)
    model.switched_off = world.switched_off
    use_few_row_matmuls(model)


def check(config: ModelConfig, world: World, packs: bool, generates: bool, trains_on: int = 0) -> None:
    """Add what fails in any process to `world.switched_off` in all. `trains_on` is the longest training sequence."""
    is_edited = stand_in.is_edited(config)
    if config.is_foreign:  # packing leaks in some families, so it is never taken on trust
        world.switched_off.update([SHARED_PREFIXES] if world.check_model else [SHARED_PREFIXES, PACKING])
        world.has_idle_parameters |= bool(trains_on)
    if not world.check_model or (world.device.type == "cpu" and not is_edited and not config.is_foreign):
        return
    wanted = [CHUNKED_LOSS] if config.is_foreign else []
    wanted += [PACKING, SHARED_PREFIXES] if packs else []
    wanted += [CACHE, PADDED_PROMPTS] if generates else []

    precision = torch.get_float32_matmul_precision()
    without_autocast = torch.autocast(world.device.type, enabled=False)  # a caller's would spoil the float32 trials
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), without_autocast:
        if is_edited:
            from common.edits import checks

            checks.check(config, world, trains_on)
        # For a foreign model, rounding would hide a small leak, or change a router's choice.
        exact = replace(world, dtype=torch.float32) if config.is_foreign else world
        torch.set_float32_matmul_precision("highest")
        try:
            faults = _faults(config, exact, wanted, bool(trains_on)) if wanted else {}
        finally:
            torch.set_float32_matmul_precision(precision)
    for name, reason in world.gather(list(faults.items())):
        if name not in world.switched_off:
            world.switched_off.add(name)
            notice(f"{name} is switched off, because it {reason}. The run stays correct, but is slower")


def _faults(config: ModelConfig, world: World, wanted: list[str], trains: bool) -> dict[str, str]:
    trials = stand_in.on_narrowed(lambda narrow: _Trials(narrow, world, trains), config)
    if PACKING in wanted:
        trials.check_padded_rows()
    ways = {
        CHUNKED_LOSS: trials.chunked,
        PACKING: partial(trials.packed, share=False),
        SHARED_PREFIXES: partial(trials.packed, share=True),
        CACHE: trials.cached,
        PADDED_PROMPTS: trials.padded_prompts,
    }
    needs = {SHARED_PREFIXES: PACKING, PADDED_PROMPTS: CACHE}
    faults: dict[str, str] = {}
    for name in wanted:
        is_tried = name not in world.switched_off and needs.get(name) not in faults
        if is_tried and (reason := trials.fault(ways[name])):
            faults[name] = reason
            trials.model.switched_off = set(faults)
    return faults


class _Trials:
    """Two sequences that share a prefix. Each trial yields values, and those that they must equal."""

    def __init__(self, config: ModelConfig, world: World, trains: bool) -> None:
        self.world, self.trains = world, trains
        self.model = stand_in.at_random(config, world.device, world.dtype).requires_grad_(False)
        self.model.embedding.requires_grad_(True)  # its gradient passes through all else
        is_long = stand_in.is_edited(config) and not config.has_encoder
        length = min(EDITED_LENGTH if is_long else LENGTH, config.seq_len)
        prefix = 0 if config.is_foreign else min(16, length - 1)  # a leak shows most at the start
        ids = np.random.RandomState(0).randint(min(stand_in.VOCAB_SIZE, config.vocab_size), size=(2, length + 1))
        ids[1, :prefix] = ids[0, :prefix]
        weights = np.arange(length + 1) > prefix
        shorter = max(prefix + 2, length - 2)
        self.rows = [(ids[0], weights), (ids[1, :shorter], weights[:shorter])]
        self.ids = world.to_device(torch.tensor(ids, dtype=torch.long))  # (2, length + 1)
        self.whole = self._logits(self.ids[:, :-1])  # (2, length, V)

    def fault(self, trial: Callable[[], Iterator[tuple]]) -> str | None:
        try:
            for actual, expected, *slack in trial():
                spread = (expected - expected.mean()).norm().clamp(min=0.2 * expected.norm() + 1e-12)
                error = ((actual.view_as(expected) - expected).norm() / spread).item()
                if not error <= TOLERANCES[self.world.dtype] * max(slack, default=1):  # so written, NaN fails too
                    return f"gives values that differ from the plain model's by {error:.1%}"
        except Exception as failure:
            return f"raised {type(failure).__name__} ({first_line(failure)})"
        return None

    def _logits(self, inputs: Tensor, cache: KVCache | None = None) -> Tensor:
        with torch.no_grad(), self.world.autocast():
            model = self.model.eval()
            return (model(inputs, cache=cache) if cache else stand_in.run(model, inputs)).float()

    def _scores(self, batches: list, packed: bool, training: bool) -> list[Tensor]:
        """Each target's loss, the sum of the model's other losses and, in training, the embedding's gradient."""
        from common.objective import by_name

        losses, aux_loss = [], torch.zeros((), device=self.world.device)
        with torch.set_grad_enabled(self.trains), self.world.autocast():
            for batch in batches:
                values, aux = self.model.train(training)(batch.inputs, batch.targets, batch.packing if packed else None)
                losses.append(batch.scored(values))
                aux_loss = aux_loss + sum(loss.sum() for loss in by_name(aux).values())
        if not self.trains:
            return [torch.cat(losses)]
        total = torch.cat(losses).sum() + aux_loss
        return [torch.cat(losses).detach(), aux_loss.detach(), *torch.autograd.grad(total, self.model.embedding.weight)]

    def check_padded_rows(self) -> None:
        """Padded rows are what is left without packing, so they must work."""
        from common.chat.packing import pack

        batches = [pack(self.rows, self.world, end_to_end=False)]
        try:
            self._scores(batches, packed=True, training=False)
        except Exception as failure:
            self._scores(batches, packed=False, training=False)  # if this fails too, the traceback shows why
            raise UserError(
                f"this model fails when it is given `packing` ({failure}). That describes the tokens of `inputs`, so "
                "an edit that adds or removes positions must change it too. Or begin Transformer.forward with "
                "`packing = None`: conversations then go in padded rows, which is slower"
            ) from failure

    def packed(self, share: bool) -> Iterator[tuple]:
        from common.chat.packing import pack

        alone = [pack([row], self.world) for row in self.rows]
        # An edit may add a loss in training only. But one that draws random numbers there cannot be compared.
        expected = self._scores(alone, packed=False, training=self.trains)
        training = self.trains and torch.equal(expected[0], self._scores(alone, packed=False, training=True)[0])
        if training != self.trains:
            expected = self._scores(alone, packed=False, training=False)
        actual = self._scores([pack(self.rows, self.world, share=share)], packed=True, training=training)
        yield from zip(actual, expected, [1, 1, GRADIENT_SLACK[self.world.dtype]], strict=False)

    def chunked(self) -> Iterator[tuple]:
        with torch.no_grad():
            logits, _ = self.model.eval()(self.ids[:, :-1], self.ids[:, 1:], measure=lambda logits, *_: logits)
        yield logits, self.whole

    def cached(self) -> Iterator[tuple]:
        """A prompt in two pieces, and then one token, in a cache that has to grow and whose rows are chosen anew."""
        row, cache = self.ids[:1, :-1], KVCache(capacity=4)
        if self.model.config.has_encoder:
            from model_t5 import SourceCache

            cache = SourceCache(stand_in.sources(self.model.config, row))
        for piece in row.tensor_split([row.size(1) // 3, -1], dim=1):
            if piece.numel():
                yield self._logits(piece, cache)[0, -1], self.whole[0, cache.length - 1]
                cache.select(torch.zeros_like(row[0, :1]))

    def padded_prompts(self) -> Iterator[tuple]:
        """Prompts of two lengths, the shorter one padded on the left, and then one token for each."""
        if self.model.config.has_encoder:  # its prompts go to the encoder
            return
        gap = self.whole.size(1) // 2
        inputs = torch.stack([self.ids[0, :-1], self.ids[1, :-1].roll(gap)])
        cache = KVCache(inputs.size(1))
        cache.padding = self.world.to_device(torch.tensor([[0], [gap]]))
        if gap:
            self._logits(inputs[:, :-1], cache)
        logits = self._logits(inputs[:, -1:], cache)[:, -1]
        yield logits[0], self.whole[0, -1]
        yield logits[1], self.whole[1, -1 - gap]
