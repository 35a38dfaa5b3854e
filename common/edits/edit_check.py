"""The part of the model check that looks for slips in an edited model, which no comparison of two paths would find."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import model as model_file
from common import stand_in, stock
from common.console import UserError, notice
from common.losses import by_name
from common.parallel import World
from model import ModelConfig
from model_t5 import T5, T5Config

LENGTH = 24


def is_edited(config: ModelConfig) -> bool:
    return stock.is_edited("model_t5" if isinstance(config, T5Config) else "model")


@torch.no_grad()
def is_random(config: ModelConfig) -> bool:
    """Whether one input gives several outputs, outside training."""
    model, ids = stand_in.at_random(config), _ids(config)
    options = {"sources": ids} if isinstance(model, T5) else {}
    return not torch.equal(model(ids, **options), model(ids, **options))


def _ids(config: ModelConfig) -> Tensor:
    return torch.arange(min(LENGTH, config.seq_len))[None] * 37 % config.vocab_size


def check(config: ModelConfig, world: World, trains: bool) -> None:
    """The check runs on the CPU in float32, where the same input always gives the same output."""
    leak, idle, unsaved = stand_in.on_narrowed(_findings, config)
    if leak or _rule_leaks(config):
        problem = "in this model a position sees a later token, so it can read its target, and its loss means nothing"
        if trains:
            raise UserError(f"{problem}. Look at `sees`, and at all that mixes positions. --check_model=False goes on")
        notice(f"warning: {problem}")
    if trains and idle:
        world.has_idle_parameters = True
        notice(f"warning: no gradient reaches {describe(idle)}")
    if trains and unsaved:
        advice = "Make it an nn.Parameter, or an nn.Buffer without persistent=False. Keep modules in an nn.ModuleList"
        notice(f"warning: saving and loading loses {describe(unsaved)}. {advice}")


def describe(names: Iterable[str]) -> str:
    """Parameters' names, with those that differ only in a block's number as one."""
    return ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names))


def _findings(config: ModelConfig) -> tuple[bool, list[str], list[str]]:
    ids = _ids(config)
    torch.manual_seed(0)
    model = stand_in.at_random(config)
    torch.manual_seed(1)
    loaded = dict(_outside_state_dict(stand_in.at_random(config)))
    options = {"sources": ids} if isinstance(model, T5) else {}

    leak = _leaks(model, ids, options)
    idle = _idle(model.train(), ids, options)
    # A tensor needs no saving if a second model is built with the same values, or only makes it when it first runs.
    unsaved = [
        name
        for name, tensor in _outside_state_dict(model)
        if name in loaded and (isinstance(tensor, nn.Parameter) or not torch.equal(tensor, loaded[name]))
    ]
    return leak, idle, unsaved


@torch.no_grad()
def _leaks(model: Any, ids: Tensor, options: dict[str, Tensor]) -> bool:
    """Whether changing the tokens from some position on changes an output before it, in evaluation or in training."""

    def outputs(inputs: Tensor, training: bool) -> Tensor:
        torch.manual_seed(0)
        return model.train(training)(inputs, **options)[0]

    length = ids.size(1)
    for training in (False, True):
        for first in {1, length // 2, length - 1} - {0}:
            changed = torch.cat([ids[:, :first], (ids[:, first:] + 1) % model.config.vocab_size], dim=1)
            buffers = [buffer.clone() for buffer in model.buffers()]  # a pass in training may update them
            before = outputs(ids, training)[:first]
            for buffer, value in zip(model.buffers(), buffers, strict=False):
                buffer.data = value
            after = outputs(changed, training)[:first]
            if (after - before).abs().max() > 1e-4 * before.abs().max():
                return True
    return False


def _rule_leaks(config: ModelConfig) -> bool:
    """Whether `sees` lets a position see a later one. Unlike a forward pass, this spans the whole context."""
    if isinstance(config, T5Config):
        return False
    queries = torch.linspace(0, config.seq_len - 1, 16).long()[:, None]
    keys = torch.arange(config.seq_len)[None]
    return any((model_file.sees(queries, keys, i, config) & (keys > queries)).any() for i in range(config.n_layer))


def _idle(model: Any, ids: Tensor, options: dict[str, Tensor]) -> list[str]:
    idle = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:  # each gradient is dropped at once, so that depth costs no memory

            def heard(parameter: Tensor, name: str = name) -> None:
                idle.discard(name)
                parameter.grad = None

            parameter.register_post_accumulate_grad_hook(heard)
    with torch.enable_grad():
        output = model(ids, ids, **options)
        losses = [output] if isinstance(model, T5) else [output[0], *by_name(output[1]).values()]
        torch.stack([loss.sum() for loss in losses]).sum().backward()
    return [name for name, _ in model.named_parameters() if name in idle]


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
