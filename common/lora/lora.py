"""Putting LoRA layers into a model, and saving, loading and merging what they learn."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import files, hf, sharding, stand_in, tensors
from common.console import UserError
from common.lora import adapters, nf4
from common.lora.adapters import Adapter, Layer
from common.lora.layers import Frozen, LoraLinear, Table, TokenRows, is_plain, is_table, linear_layers
from common.parallel import overflows_float16
from common.run_folder import begun_adapter
from common.settings import PROJECTIONS, LoraSettings
from common.stored import ADAPTER_CONFIG, Stored
from model import MoE


def blank(base: Stored, config: Any, cfg: LoraSettings, dtype: torch.dtype, tokens: Sequence[int] = ()) -> Any:
    """A frozen model, whose weights are still to be read. With lora_rank it is for training.

    `dtype` is that of the matmuls.
    """
    with _without_matrices() if cfg.quantize else nullcontext():
        model = stand_in.blank(config)
    if cfg.lora_rank or base.adapter:
        attach(model, cfg, base.base_name, frozen_dtype(base, dtype), list(tokens), base.adapter)
    else:
        freeze_layers(model, frozen_dtype(base, dtype), {})
    if cfg.lora_rank and stand_in.is_edited(config):
        from common.edits import fresh

        model.adapter.whole += [name for name in fresh.names(model, base) if name not in model.adapter.whole]
    ends = {model.embedding.weight, model.head.weight}
    for name, weight in model.named_parameters():
        if cfg.lora_rank and name in model.adapter.whole and weight not in ends:
            weight.data = torch.empty_like(weight, dtype=torch.float32)
            weight.requires_grad_(True)  # an edit's new parameter would otherwise stay as random as it starts
    if cfg.quantize:
        _quantize(model, base)
    return model


def frozen_dtype(base: Stored, dtype: torch.dtype) -> torch.dtype:
    """A frozen base is held in the precision of the matmuls. Under fp32 it keeps its file's, which loses nothing.

    A model that transformers runs cannot mix two precisions, so it always takes that of the matmuls.
    """
    return base.dtype if dtype == torch.float32 and not base.config.is_foreign else dtype


@contextmanager
def _without_matrices() -> Iterator[None]:
    """Linear layers that are made within get their weights on the meta device.

    Windows counts even untouched memory, and has none for a large model in float32 that is to be held in 4 bits.
    """

    def on_registration(module: nn.Module, name: str, parameter: Any) -> Any:
        is_new_weight = isinstance(module, nn.Linear) and name == "weight" and not hasattr(module, name)
        return nn.Parameter(parameter.to("meta")) if is_new_weight else None

    with nn.modules.module.register_module_parameter_registration_hook(on_registration):
        yield


def _quantize(model: Any, stored: Stored) -> None:
    """Make room for 4-bit weights in the blocks' frozen layers. Files that hold some say which layers those are."""
    chosen = None
    if stored.is_quantized and tensors.exist(stored.folder, "model"):
        chosen = [name for name, read in stored.readers(merged=False).items() if isinstance(read, nf4.Packed)]
    inside = {module for block in model.blocks() for module in block.modules()}
    spared = _spared(model)
    for path, layer in model.named_modules():
        wanted = layer in inside and layer not in spared if chosen is None else f"{path}.weight" in chosen
        if wanted and isinstance(layer, Frozen) and not isinstance(layer, Table) and not layer.weight.requires_grad:
            packed = torch.empty((layer.weight.numel() + 1) // 2, 1, dtype=torch.uint8)
            layer.weight = nn.Parameter(packed, requires_grad=False)
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.is_meta:  # it stays whole, and now gets its memory
                setattr(layer, name, nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad))


def _read_directly(model: Any) -> list[nn.Module]:
    """A Mamba mixer calls only its in_proj. It hands the other layers' weights to its kernels, past any adapter."""
    mixers = (module for module in model.modules() if hasattr(module, "A_log") and hasattr(module, "D"))
    return [layer for mixer in mixers for name, layer in mixer.named_children() if name != "in_proj"]


def _spared(model: Any) -> list[nn.Module]:
    """The layers in the blocks that by default get no adapter, and stay out of 4 bits."""
    return [module.gate for module in model.modules() if isinstance(module, MoE)] + _read_directly(model)


def _targets(model: Any, cfg: LoraSettings) -> list[str]:
    layers, begun = linear_layers(model), begun_adapter(cfg).get("target_modules", [])
    kinds = {path: path.rpartition(".")[2] for path in layers}
    if cfg.lora_targets == PROJECTIONS:  # the default. A layer with a forward of its own is left as it is
        spared = _spared(model)
        plain = [path for path, layer in layers.items() if is_plain(layer, model.config.is_foreign)]
        return [path for path in plain if layers[path] not in spared or path in begun or kinds[path] in begun]
    bypassed = _read_directly(model)
    kinds = {path: kind for path, kind in kinds.items() if layers[path] not in bypassed or kind in begun}
    if not cfg.lora_targets or set(cfg.lora_targets) - set(kinds.values()):
        known = ", ".join(sorted(set(kinds.values())))
        raise UserError(f"lora_targets={cfg.lora_targets} must be chosen from {known}")
    return [path for path, kind in kinds.items() if kind in cfg.lora_targets]


def freeze_layers(model: Any, base_dtype: torch.dtype, adapted: dict[str, Layer]) -> None:
    """Freeze a model whose weights are still to be read, and give the `adapted` layers their adapters."""
    model.requires_grad_(False)
    for weight, role in model.parameter_roles().items():
        weight.requires_grad_(role == "projector")
    foreign = model.config.is_foreign
    # Layers that an edit has given a forward of their own stay as they are, in float32.
    plain = {path: layer for path, layer in linear_layers(model).items() if is_plain(layer, foreign)}
    if foreign:
        narrowed: list[Any] = hf.large_weights(model)
    else:
        narrowed = [layer.weight for layer in (*plain.values(), model.embedding)]
        if type(model.head) is nn.Linear:
            narrowed.append(model.head.weight)
    for weight in narrowed:
        weight.data = torch.empty_like(weight, dtype=base_dtype)
    for path in [*plain, *(path for path in adapted if path not in plain)]:
        layer = model.get_submodule(path)
        _check_plain(path, layer, foreign)
        model.set_submodule(path, LoraLinear(layer, *adapted[path]) if path in adapted else Frozen(layer))


def _check_plain(name: str, layer: nn.Module, foreign: bool = False) -> None:
    if not is_plain(layer, foreign) and not is_table(layer):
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
    embedding, head = model.embedding_path, model.head_path
    tied = model.embedding.weight is model.head.weight
    if adapter:
        tokens = sorted({*tokens, *adapter.token_ids()})
        candidates = list(linear_layers(model))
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
        _check_plain(head, model.head)
    if tokens:
        _check_plain(embedding, model.embedding)
        width = model.embedding.weight.size(1)
        rows = [nn.Parameter(torch.zeros(len(tokens), width)) for _ in range(1 if tied else 2)]
        model.set_submodule(embedding, TokenRows(model.embedding, tokens, rows[0]))
        model.set_submodule(head, TokenRows(model.head, tokens, rows[-1]))
    elif head not in layers:
        model.set_submodule(head, Frozen(model.head))
    trained_tokens = tokens if tied else {path.rpartition(".")[2]: tokens for path in (embedding, head)}
    spec |= {
        "task_type": "SEQ_2_SEQ_LM" if model.config.has_encoder else "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "fan_in_fan_out": any(model.get_submodule(path).transposed for path in layers),
        "trainable_token_indices": trained_tokens if tokens else None,
    }
    model.adapter = Attached(model, spec, list(adapter.whole()) if adapter else [])


def _target_names(model: Any, paths: Collection[str]) -> list[str]:
    """PEFT names layers by the last part of their paths. If that would match other layers too, it gets whole paths."""
    names = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
    matched = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in names]
    return names if len(matched) == len(paths) and not getattr(model, "left_out", None) else list(paths)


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


def parameters(module: nn.Module) -> dict[str, Tensor]:
    """The adapters' parameters, by their names in `module`."""
    layers = (layer for layer in module.modules() if isinstance(layer, Frozen))
    added = {one for layer in layers for one in layer.parameters() if one is not layer.weight and one is not layer.bias}
    return {name: parameter for name, parameter in module.named_parameters() if parameter in added}


@dataclass
class Attached:
    """A model's `adapter`."""

    model: Any
    spec: dict[str, Any]  # adapter_config.json
    whole: list[str]  # the weights that are saved in full

    def parameters(self) -> dict[str, Tensor]:
        return parameters(self.model)

    def beside_matrices(self) -> dict[str, Tensor]:
        """What trains, apart from LoRA's matrices. PEFT's format rounds token rows, by adding them to the base's."""
        layers = (layer for layer in self.model.modules() if isinstance(layer, LoraLinear))
        matrices = {matrix for layer in layers for matrix in (layer.lora_A, layer.lora_B)}
        return {name: one for name, one in tensors.trained(self.model).items() if one not in matrices}

    def _base_weights(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """One that is held in 4 bits is read again from the base."""
        packed, weights = hf.in_4_bits(self.model), hf.weights(self.model)
        original = self.model.source.readers(merged=False) if packed else {}
        for name in names:
            yield name, nf4.original(original[name], packed[name]) if name in packed else weights[name]

    def merged_weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self._base_weights(hf.weights(self.model)):
            yield name, merged(self.model, name, weight, dtype)

    def least_dtype(self, wanted: torch.dtype) -> torch.dtype:
        """`wanted`, or a wider precision if merging would round the adapter away. Every process must call this."""
        if wanted == torch.float32:
            return wanted
        adapted = [f"{path}.weight" for path, layer in self.model.named_modules() if isinstance(layer, LoraLinear)]
        weights = self._base_weights(adapters.some(adapted))
        pairs = ((sharding.whole(weight).cpu(), merged(self.model, name, weight)) for name, weight in weights)
        return adapters.least_dtype(pairs, [wanted, wanted if overflows_float16(self.model.config) else torch.float16])

    def save(self, folder: Path | None) -> None:
        """In PEFT's format, which stores the trained token rows whole, not as changes."""
        model, stored = self.model, {}
        for name, parameter in parameters(model).items():
            path, _, kind = name.rpartition(".")
            layer = model.get_submodule(path)
            if isinstance(layer, TokenRows):
                rows = sharding.whole(layer.weight)[layer.ids].float().cpu()
                stored[path + adapters.ROWS] = rows + sharding.whole(parameter).cpu()
            else:
                stored[f"{path}.{kind}.weight"] = parameter
        stored |= {name: weight for name, weight in model.named_parameters() if name in self.whole}
        if folder:
            folder.mkdir(exist_ok=True)
            files.write_json(folder / ADAPTER_CONFIG, self.spec)
        tensors.save(folder, "adapter_model", ((adapters.PREFIX + name, tensor) for name, tensor in stored.items()))

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        """The model must already hold the base, and have LoRA layers of the stored adapter's shape."""
        model, adapter = self.model, Adapter(folder)
        layers: dict[str, Any] = {path: layer for path, layer in model.named_modules() if isinstance(layer, Frozen)}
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


@torch.no_grad()
def merged(model: nn.Module, name: str, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """One of a model's weights, with its adapter if it has one. Of a 4-bit layer, `weight` is the original."""
    path, _, kind = name.rpartition(".")
    layer = model.get_submodule(path)
    if kind != "weight" or not isinstance(layer, LoraLinear | TokenRows):
        return weight.to(dtype) if weight.is_floating_point() else weight
    adapter = {name: sharding.whole(parameter).cpu() for name, parameter in parameters(layer).items()}
    weight = sharding.whole(weight).cpu()  # a GPU may lack room for a copy
    if isinstance(layer, LoraLinear):
        return (weight.float() + layer.delta(adapter)).to(dtype)
    table = weight.to(dtype, copy=True)
    table[layer.ids] = (weight[layer.ids].float() + adapter["lora_rows"]).to(dtype)
    return table
