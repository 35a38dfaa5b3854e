"""Training part of a model: LoRA (Hu et al. 2021), and freezing by name.

Adapted layers keep their `weight` under its name, and add parameters named `lora_*`.
"""

import fnmatch
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import files, parts, sharding, tensors
from common.console import UserError
from common.lora import adapters, nf4
from common.lora.adapters import Adapter, Layer
from common.settings import PROJECTIONS, LoraSettings
from model import MoE
from model_t5 import T5
from model_vision import Projector


class _WideningMatmul(torch.autograd.Function):
    """x @ weight.T for a frozen weight in half precision. Autograd would keep its widened copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return x @ weight.to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.saved_tensors[0].to(grad.dtype), None


class Frozen(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.weight: Any = base.weight
        self.bias: Any = getattr(base, "bias", None)
        self.transposed = parts.is_transposed(base)
        rows, columns = self.weight.shape
        self.out_features, self.in_features = (columns, rows) if self.transposed else (rows, columns)
        self.quant_state: Any = None  # of a weight in 4 bits
        self.enabled = True  # while False, the layer computes what it did when the run began
        self.start: dict[str, Tensor] = {}  # the adapter's parameters when the run began; empty if they added nothing

    def forward(self, x: Tensor) -> Tensor:
        if self.quant_state:
            return nf4.linear(x, self)
        weight = self.weight.T if self.transposed else self.weight
        if x.dtype == weight.dtype or torch.is_autocast_enabled(x.device.type):
            return F.linear(x, weight, self.bias)
        y = _WideningMatmul.apply(x, weight)
        return y if self.bias is None else y + self.bias

    def delta(self, adapter: dict[str, Tensor]) -> Tensor | float:
        """What the adapter, given as its whole parameters, adds to the weight."""
        return 0.0


class LoraLinear(Frozen):
    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__(base)
        self.scale = alpha / rank
        bound = 1 / math.sqrt(self.in_features)
        self.lora_A = nn.Parameter(torch.empty(rank, self.in_features))
        if not self.lora_A.is_meta:
            nn.init.uniform_(self.lora_A, -bound, bound)
        self.lora_B = nn.Parameter(torch.zeros(self.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        if not self.enabled and not self.start:
            return y
        down, up = (self.lora_A, self.lora_B) if self.enabled else self.start.values()
        narrow = x.flatten(0, -2) @ down.T
        return torch.addmm(y.flatten(0, -2), narrow, up.T, alpha=self.scale).view_as(y)

    def delta(self, adapter: dict[str, Tensor]) -> Tensor:
        delta = self.scale * adapter["lora_B"] @ adapter["lora_A"]
        return delta.T if self.transposed else delta


class Table(Frozen):
    """A frozen embedding, whose weight may stay on the host. Gemma's and others scale what they look up."""

    def __init__(self, base: nn.Module) -> None:
        super().__init__(base)
        scale = getattr(base, "embed_scale", None)
        self.embed_scale = None if scale is None else nn.Buffer(torch.as_tensor(scale), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self._scaled(self._rows(x))

    def _rows(self, ids: Tensor) -> Tensor:
        return F.embedding(ids.to(self.weight.device), self.weight).to(ids.device)

    def _scaled(self, rows: Tensor) -> Tensor:
        return rows if self.embed_scale is None else rows * self.embed_scale


class TokenRows(Table):
    """An embedding or head in which only a few tokens' rows train: chat markers that the base may never have seen."""

    def __init__(self, base: nn.Module, ids: list[int], rows: nn.Parameter) -> None:
        super().__init__(base)
        self.ids, self.lora_rows = ids, rows
        self.id_tensor = nn.Buffer(torch.tensor(ids), persistent=False)  # it moves to the device once, with the model

    def forward(self, x: Tensor) -> Tensor:
        ids = self.id_tensor
        added = self.lora_rows if self.enabled else self.start.get("lora_rows", torch.zeros_like(self.lora_rows))
        if x.is_floating_point():  # as the head
            logits = Frozen.forward(self, x)
            return logits.index_add(-1, ids, F.linear(x, added.type_as(x)).type_as(logits))
        return self._scaled(self._rows(x).type_as(added) + (x[..., None] == ids).type_as(added) @ added)

    def delta(self, adapter: dict[str, Tensor]) -> Tensor:
        delta = adapter["lora_rows"].new_zeros(self.weight.shape)
        delta[self.ids] = adapter["lora_rows"]
        return delta


def is_table(layer: nn.Module) -> bool:
    """Whether it is an embedding that `Table` can stand in for."""
    is_scaled = isinstance(layer, nn.Embedding) and hasattr(layer, "embed_scale")
    return type(layer) is nn.Embedding or is_scaled or isinstance(layer, Table)


def _targets(model: Any, cfg: LoraSettings) -> list[str]:
    layers = parts.linear_layers(model)
    if cfg.lora_targets == PROJECTIONS:  # the default. A layer with a forward of its own is left as it is
        routers = [module.gate for module in model.modules() if isinstance(module, MoE)]
        plain = {path: layer for path, layer in layers.items() if parts.is_plain(layer, parts.is_foreign(model))}
        return [path for path, layer in plain.items() if layer not in routers]
    kinds = {path.rpartition(".")[2] for path in layers}
    if not cfg.lora_targets or set(cfg.lora_targets) - kinds:
        raise UserError(f"lora_targets={cfg.lora_targets} must be chosen from {', '.join(sorted(kinds))}")
    return [path for path in layers if path.rpartition(".")[2] in cfg.lora_targets]


def freeze_layers(model: Any, base_dtype: torch.dtype, adapted: dict[str, Layer]) -> None:
    """Freeze a model whose weights are still to be read, and give the `adapted` layers their adapters."""
    model.requires_grad_(False)
    for module in model.modules():
        if isinstance(module, Projector):
            module.requires_grad_(True)
    foreign = parts.is_foreign(model)
    # Layers that an edit has given a forward of their own stay as they are, in float32.
    plain = {path: layer for path, layer in parts.linear_layers(model).items() if parts.is_plain(layer, foreign)}
    if foreign:
        narrowed = parts.large_weights(model)
    else:
        narrowed = [layer.weight for layer in (*plain.values(), parts.embedding(model))]
        if type(parts.head(model)) is nn.Linear:
            narrowed.append(parts.head(model).weight)
    for weight in narrowed:
        weight.data = torch.empty_like(weight, dtype=base_dtype)
    for path in [*plain, *(path for path in adapted if path not in plain)]:
        layer = model.get_submodule(path)
        _check_plain(path, layer, foreign)
        model.set_submodule(path, LoraLinear(layer, *adapted[path]) if path in adapted else Frozen(layer))


def adapt_layers(model: Any, cfg: LoraSettings, base_dtype: torch.dtype) -> None:
    freeze_layers(model, base_dtype, dict.fromkeys(_targets(model, cfg), Layer(cfg.lora_rank, cfg.alpha)))


def _check_plain(name: str, layer: nn.Module, foreign: bool = False) -> None:
    if not parts.is_plain(layer, foreign) and not is_table(layer):
        problem = f"LoRA replaces {name}, and would drop what the class {type(layer).__name__} computes"
        raise UserError(f"{problem}. Move that code to the module that calls the layer, or train without LoRA")


def attach(
    model: Any,
    cfg: LoraSettings,
    base_name: str,
    base_dtype: torch.dtype,
    tokens: list[int],
    adapter: Adapter | None = None,
) -> None:
    """Add LoRA layers as the settings say or, if `adapter` is given, in the shape of that stored adapter."""
    embedding, head = parts.end_paths(model)
    tied = parts.embedding(model).weight is parts.head(model).weight
    if adapter:
        tokens = sorted({*tokens, *adapter.token_ids()})
        candidates = list(parts.linear_layers(model))
        if not (tied or tokens):
            candidates.append(head)
        layers = adapter.layers(candidates)
    else:
        layers = dict.fromkeys(_targets(model, cfg), Layer(cfg.lora_rank, cfg.alpha))
    if not layers:
        raise UserError(f"{base_name} has no linear layer that LoRA can adapt")
    spec = adapters.spec_of(layers, _target_names(model, layers))
    freeze_layers(model, base_dtype, layers)
    if head not in layers:
        _check_plain(head, parts.head(model))
    if tokens:
        _check_plain(embedding, parts.embedding(model))
        width = parts.embedding(model).weight.size(1)
        rows = [nn.Parameter(torch.zeros(len(tokens), width)) for _ in range(1 if tied else 2)]
        model.set_submodule(embedding, TokenRows(parts.embedding(model), tokens, rows[0]))
        model.set_submodule(head, TokenRows(parts.head(model), tokens, rows[-1]))
    elif head not in layers:
        model.set_submodule(head, Frozen(parts.head(model)))
    trained_tokens = tokens if tied else {path.rpartition(".")[2]: tokens for path in (embedding, head)}
    model.adapter_config = spec | {
        "task_type": "SEQ_2_SEQ_LM" if isinstance(model, T5) else "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "fan_in_fan_out": any(model.get_submodule(path).transposed for path in layers),
        "trainable_token_indices": trained_tokens if tokens else None,
    }
    model.whole_in_adapter = list(adapter.whole()) if adapter else []  # names of weights


def _target_names(model: Any, paths: Collection[str]) -> list[str]:
    """PEFT names layers by the last part of their paths. If that would match other layers too, it gets whole paths."""
    names = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
    matched = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in names]
    return names if len(matched) == len(paths) and not getattr(model, "left_out", None) else list(paths)


def quantize(model: Any, chosen: Collection[str] | None = None) -> None:
    """Make room for 4-bit weights in the blocks' frozen layers, or in those whose weights have the `chosen` names."""
    inside = {module for block in sharding.blocks(model) for module in block.modules()}
    routers = [module.gate for module in model.modules() if isinstance(module, MoE)]
    for path, layer in model.named_modules():
        by_default = layer in inside and layer not in routers
        wanted = by_default if chosen is None else f"{path}.weight" in chosen
        if wanted and isinstance(layer, Frozen) and not isinstance(layer, Table) and not layer.weight.requires_grad:
            packed = torch.empty((layer.weight.numel() + 1) // 2, 1, dtype=torch.uint8)
            layer.weight = nn.Parameter(packed, requires_grad=False)


def quantized(model: nn.Module) -> dict[str, Frozen]:
    """The layers in 4 bits, by the names of their weights."""
    frozen = {f"{path}.weight": layer for path, layer in model.named_modules() if isinstance(layer, Frozen)}
    return {name: layer for name, layer in frozen.items() if layer.weight.dtype == torch.uint8}


def freeze(model: nn.Module, patterns: list[str]) -> None:
    named = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = fnmatch.filter(named, f"*{pattern}*")
        if not matches:
            raise UserError(f"freeze: '{pattern}' matches no parameter. They have names like {', '.join([*named][:3])}")
        for name in matches:
            named[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in named.values()):
        raise UserError(f"freeze={patterns} leaves nothing to train")


def remember_start(model: nn.Module) -> None:
    """Copy the adapter that a run starts from, so that `switched_off` can go back to it."""
    for layer in model.modules():
        if isinstance(layer, Frozen):
            layer.start = {name: sharding.whole(one).detach().clone() for name, one in parameters(layer).items()}


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """For a while, the model is as it was when the run began."""
    adapted = [module for module in model.modules() if isinstance(module, Frozen)]
    for module in adapted:
        module.enabled = False
    try:
        yield
    finally:
        for module in adapted:
            module.enabled = True


def attached(model: nn.Module) -> bool:
    return hasattr(model, "adapter_config")


def parameters(module: nn.Module) -> dict[str, Tensor]:
    """The adapters' parameters, by their names in `module`."""
    layers = (layer for layer in module.modules() if isinstance(layer, Frozen))
    added = {one for layer in layers for one in layer.parameters() if one is not layer.weight and one is not layer.bias}
    return {name: parameter for name, parameter in module.named_parameters() if parameter in added}


@torch.no_grad()
def merged(model: nn.Module, name: str, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """One of a model's weights, with its adapter if it has one. Of a 4-bit layer, `weight` is the original."""
    path, _, kind = name.rpartition(".")
    layer = model.get_submodule(path)
    if kind != "weight" or not isinstance(layer, Frozen) or not parameters(layer):
        return weight.to(dtype) if weight.is_floating_point() else weight
    adapter = {name: sharding.whole(parameter).cpu() for name, parameter in parameters(layer).items()}
    weight = sharding.whole(weight).cpu()  # a GPU may lack room for a copy
    if not isinstance(layer, TokenRows):
        return (weight.float() + layer.delta(adapter)).to(dtype)
    table = weight.to(dtype, copy=True)
    table[layer.ids] = (weight[layer.ids].float() + adapter["lora_rows"]).to(dtype)
    return table


def save_adapter(folder: Path | None, model: Any) -> None:
    """In PEFT's format, which stores the trained token rows whole, not as changes."""
    stored = {}
    for name, parameter in parameters(model).items():
        path, _, kind = name.rpartition(".")
        layer = model.get_submodule(path)
        if isinstance(layer, TokenRows):
            rows = sharding.whole(layer.weight)[layer.ids].float().cpu()
            stored[path + adapters.ROWS] = rows + sharding.whole(parameter).cpu()
        else:
            stored[f"{path}.{kind}.weight"] = parameter
    stored |= {name: weight for name, weight in model.named_parameters() if name in model.whole_in_adapter}
    if folder:
        folder.mkdir(exist_ok=True)
        files.write_json(folder / adapters.CONFIG, model.adapter_config)
    tensors.save(folder, "adapter_model", ((adapters.PREFIX + name, tensor) for name, tensor in stored.items()))


@torch.no_grad()
def load_adapter(model: Any, adapter: Adapter) -> None:
    """Read an adapter's weights. The model must already hold the base, and have LoRA layers of the adapter's shape."""
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, Frozen)}
    stored, targets = adapter.whole(), dict(model.named_parameters())
    targets = {name: targets[name] for name in stored if name in targets}
    for path, (down, up) in adapter.matrices(layers).items():
        stored |= {f"{path}.lora_A": down, f"{path}.lora_B": up}
        targets |= {f"{path}.lora_A": layers[path].lora_A, f"{path}.lora_B": layers[path].lora_B}
    tensors.fill(targets, stored, adapter.folder, may_have=stored)
    for path, read in adapter.rows(layers).items():
        layer: Any = layers[path]
        ids, added = adapter.token_ids(path), torch.zeros(layer.lora_rows.shape)
        added[list(map(layer.ids.index, ids))] = read().float() - sharding.whole(layer.weight)[ids].cpu()
        sharding.assign(layer.lora_rows, added)
