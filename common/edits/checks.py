"""The part of the model check that looks for slips in an edited model, which no comparison of two paths would find."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import model as model_file
from common import stand_in
from common.console import UserError, notice
from common.objective import by_name
from common.parallel import World
from model import ModelConfig

SHORT, LONG = 24, 1024  # tokens. Outside training, the search for a leak goes up to the second
SHALLOW = 4  # blocks


def check(config: ModelConfig, world: World, trains_on: int) -> None:
    """The check runs on the CPU in float32, where the same input always gives the same output."""
    length = min(config.seq_len, trains_on or LONG)

    def findings(narrow: ModelConfig) -> tuple[str | None, list[str], list[str]]:
        torch.manual_seed(0)
        model = stand_in.at_random(replace(narrow, n_experts=config.n_experts))
        torch.manual_seed(1)
        loaded = dict(_outside_state_dict(stand_in.at_random(model.config)))
        # Rounding can change a router's choice, and so look like a leak, but hardly with two different texts.
        trials = [(model, length)]
        if narrow.n_layer > SHALLOW:  # a long text through all blocks would take minutes
            trials = [(model, min(length, SHORT)), (stand_in.at_random(replace(model.config, n_layer=SHALLOW)), length)]
        leak = next(filter(None, (_leak(*trial, seed=0) and _leak(*trial, seed=1) for trial in trials)), None)
        return leak, _idle(model.train()), _unsaved(model, loaded)

    leak, idle, unsaved = stand_in.on_narrowed(findings, config)
    if leak or _rule_leaks(config):
        raise UserError(
            f"in this model a position sees {leak or 'a later token'}, so it may read its target, and its loss means "
            "nothing. Look at `sees`, and at all that mixes positions or rows. --check_model=False goes on"
        )
    if trains_on and unsaved:
        advice = "Make it an nn.Parameter, or an nn.Buffer without persistent=False. Keep modules in an nn.ModuleList"
        raise UserError(f"saving and loading would lose {describe(unsaved)}. {advice}")
    if stand_in.on_narrowed(_is_random, config):
        raise UserError(
            "this model draws random numbers outside training too, so its scores would be noise. Does a call of "
            "F.dropout lack training=self.training? If it is meant, --check_model=False goes on"
        )
    if trains_on and idle:
        world.has_idle_parameters = True
        notice(f"no gradient reaches {describe(idle)}")


def describe(names: Iterable[str]) -> str:
    """Parameters' names, with those that differ only in a block's number as one."""
    return ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names))


def _ids(config: ModelConfig, length: int = SHORT, seed: int = 0) -> Tensor:
    return torch.randint(config.vocab_size, (2, min(length, config.seq_len)), generator=torch.manual_seed(seed))


@torch.no_grad()
def _is_random(config: ModelConfig) -> bool:
    model, ids = stand_in.at_random(config), _ids(config)
    return not torch.equal(stand_in.run(model, ids), stand_in.run(model, ids))


@torch.no_grad()
def _leak(model: Any, length: int, seed: int) -> str | None:
    """Change some tokens, and see whether that changes an output that must not depend on them."""
    ids = _ids(model.config, length, seed)  # (2, T)
    rows, columns = torch.meshgrid(torch.arange(2), torch.arange(length), indexing="ij")
    # A leak from j to i shows at any cut between the two. Odd cuts fall inside the blocks that some models form.
    cuts = {1, length // 3 | 1, length // 2 | 1, length - 1} & set(range(1, length))
    changes = [("a later token", columns >= cut) for cut in sorted(cuts)]
    changes += [("other rows of its batch", rows == row) for row in range(2)]

    def outputs(inputs: Tensor, targets: Tensor | None) -> Tensor:
        torch.manual_seed(0)
        buffers = [buffer.clone() for buffer in model.buffers()]  # a pass in training may update them
        result = stand_in.run(model, inputs, targets, measure=lambda logits, *_: logits)
        for buffer, value in zip(model.buffers(), buffers, strict=False):
            buffer.data = value
        return result if targets is None else result[0]

    def differ(before: Tensor, after: Tensor) -> bool:
        return bool((after - before).abs().max() > 2e-5 * before.abs().max())

    for training in (False, True):
        model.train(training)
        targets = ids if training else None  # sampling and the loss take different ways through `forward`
        before = outputs(ids, targets)
        for what, is_changed in changes:
            after = outputs((ids + is_changed) % model.config.vocab_size, targets)
            if differ(before[~is_changed], after[~is_changed]):
                return what
        if training and before.ndim == 3 and differ(before, outputs(ids, (ids + 1) % model.config.vocab_size)):
            return "a later token, through `targets`"
    return None


def _unsaved(model: nn.Module, loaded: dict[str, Tensor]) -> list[str]:
    """A tensor needs no saving if a second model is built with the same values, or only makes it when it first runs."""
    outside = ((name, tensor) for name, tensor in _outside_state_dict(model) if name in loaded)
    return [name for name, one in outside if isinstance(one, nn.Parameter) or not torch.equal(one, loaded[name])]


def _rule_leaks(config: ModelConfig) -> bool:
    """Whether `sees` lets a position see a later one. Unlike a forward pass, this spans the whole context."""
    if config.has_encoder:
        return False
    queries = torch.linspace(0, config.seq_len - 1, 16).long()[:, None]
    keys = torch.arange(config.seq_len)[None]
    return any((model_file.sees(queries, keys, i, config) & (keys > queries)).any() for i in range(config.n_layer))


def _idle(model: Any) -> list[str]:
    ids = _ids(model.config)
    idle = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}

    def heard(parameter: Any) -> None:
        idle.pop(parameter, None)
        parameter.grad = None  # so that depth costs no memory

    for parameter in idle:
        parameter.register_post_accumulate_grad_hook(heard)
    with torch.enable_grad():
        losses, aux_losses = stand_in.run(model, ids, ids)
        torch.stack([loss.sum() for loss in (losses, *by_name(aux_losses).values())]).sum().backward()
    return list(idle.values())


def _outside_state_dict(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Tensors that the modules hold as plain attributes, in lists or dicts, or as buffers that are not persistent."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}

    def walk(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor) and id(value) not in saved:
            yield name, value
        elif isinstance(value, nn.Module):
            yield from walk(name, value.state_dict(keep_vars=True))
        elif isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk(f"{name}.{key}", item)

    for path, module in model.named_modules():
        own = {name: value for name, value in vars(module).items() if name not in ("_modules", "_buffers")}
        for name, value in (own | dict(module.named_buffers(recurse=False))).items():
            yield from walk(f"{path}.{name}".lstrip("."), value)
