"""What a run on a 4-bit base can leave in the host's memory: frozen embeddings, and each block's saved input."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from common.lora.layers import Table, is_table
from common.parallel import World


def tables(model: Any) -> dict[str, Any]:
    """The embeddings that are not the head too. A step reads only a few of their rows."""
    head = model.head
    found = {path: layer for path, layer in model.named_modules() if is_table(layer) and layer is not head}
    frozen = {path: layer for path, layer in found.items() if not layer.weight.requires_grad}
    large = {path: layer for path, layer in frozen.items() if len(layer.weight) >= model.config.vocab_size}
    return {path: layer for path, layer in large.items() if layer.weight is not head.weight}


def place(model: Any, world: World) -> None:
    held = {}
    for path, layer in tables(model).items():
        table = layer if isinstance(layer, Table) else Table(layer)
        model.set_submodule(path, table)
        held[table], table.weight = table.weight, None
    world.place(model)
    for table, weight in held.items():
        table.weight = weight
    if model.config.is_foreign:
        _save_on_host(model.body, model)
        return
    for module in model.modules():
        if hasattr(module, "recompute"):
            _save_on_host(module, module)


def _save_on_host(stack: nn.Module, switch: Any) -> None:
    """Under activation checkpointing, the blocks' inputs are nearly all that a stack saves."""
    contexts = ExitStack()

    def enter(*_: Any) -> None:
        if switch.recompute and switch.training:
            contexts.enter_context(torch.autograd.graph.save_on_cpu())  # not pinned, which WSL refuses past 1 GB

    stack.register_forward_pre_hook(enter)
    stack.register_forward_hook(lambda *_: contexts.close(), always_call=True)
