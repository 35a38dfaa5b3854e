"""Reading a LoRA adapter in PEFT's format, whoever wrote it."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common import files, tensors
from common.console import UserError
from common.files import Json
from common.stored import ADAPTER_CONFIG
from common.tensors import Readers

PREFIX = "base_model.model."
ROWS = ".token_adapter.trainable_tokens_delta"  # despite the name, PEFT stores the rows whole
_MAX_ROUNDING = 0.2  # of an adapter's change, by their norms. The merged model then keeps about 1 - 0.2^2 of its gain
# Options that flatlm implements, that the stored tensors already show, or that are only descriptive.
# Any other option must be off, or have a value that `_ALLOWED` lists.
_KNOWN = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "trainable_token_indices"}
_KNOWN |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
_KNOWN |= {"base_model_name_or_path", "task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout"}
_KNOWN |= {"megatron_core", "qalora_group_size", "runtime_config", "eva_config", "ensure_weight_tying"}
_ALLOWED: dict[str, list] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "revision": ["main"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],  # the other ways change the base too
}


def is_transposed(layer: torch.nn.Module) -> bool:
    """GPT-2's linear layers hold their weight as (in, out)."""
    return type(layer).__name__ == "Conv1D"


class Layer(NamedTuple):
    rank: int
    alpha: float  # the layer adds alpha / rank * B @ A


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.spec = folder, files.read_json(folder / ADAPTER_CONFIG)
        if not isinstance(self.spec, dict) or not self.spec.get("base_model_name_or_path"):
            raise UserError(f"{folder / ADAPTER_CONFIG} does not name its base. Set base_model_name_or_path in it")
        for name, value in self.spec.items():
            if value and name not in _KNOWN and value not in _ALLOWED.get(name, []):
                raise UserError(
                    f"{folder / ADAPTER_CONFIG}: {name}={value!r} is not supported. Merge the adapter with PEFT"
                )
        self.base_name: str = self.spec["base_model_name_or_path"]
        self.rank: int = self.spec.get("r", 8)
        stored = tensors.readers(folder, "adapter_model")
        self._stored = {name.removeprefix(PREFIX): read for name, read in stored.items()}

    def _of(self, ending: str, paths: Iterable[str]) -> Readers:
        """The readers of the tensors whose names have this ending, by the path of their layer in the model."""
        own = {_bare(path): path for path in paths}
        found = {name.removesuffix(ending): read for name, read in self._stored.items() if name.endswith(ending)}
        return {own.get(_bare(path), path): read for path, read in found.items()}

    def matrices(self, paths: Iterable[str]) -> dict[str, tuple[Callable[[], Tensor], Callable[[], Tensor]]]:
        """The readers of A and B. A layer that never trained, as in a vision tower, may be absent from the model."""
        paths = set(paths)
        downs, ups = self._of(".lora_A.weight", paths), self._of(".lora_B.weight", paths)
        for path in downs.keys() | ups.keys():
            if path not in downs or path not in ups or (path not in paths and ups[path]().any()):
                raise UserError(f"{self.folder} adapts {path}, which is no linear layer that flatlm can adapt here")
        return {path: (downs[path], ups[path]) for path in downs if path in paths}

    def adapts(self, ending: str) -> bool:
        return any(name.endswith(f"{ending}.lora_B.weight") for name in self._stored)

    def layers(self, paths: Iterable[str]) -> dict[str, Layer]:
        return {path: self._layer(path, len(down())) for path, (down, _) in self.matrices(paths).items()}

    def _layer(self, path: str, rank: int) -> Layer:
        patterns = self.spec.get("alpha_pattern") or {}
        matches = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
        alpha = next(matches, self.spec.get("lora_alpha", 8))
        return Layer(rank, alpha * math.sqrt(rank) if self.spec.get("use_rslora") else alpha)

    def token_ids(self, path: str | None = None) -> list[int]:
        """The tokens whose rows the adapter trains, in the table at `path` or, without a path, in any table."""
        ids = self.spec.get("trainable_token_indices") or []
        if not isinstance(ids, dict):
            return ids
        if path is None:
            return sorted({id for own in ids.values() for id in own})
        return next((own for name, own in ids.items() if path.endswith(name)), next(iter(ids.values())))

    def rows(self, paths: Iterable[str]) -> Readers:
        return self._of(ROWS, paths)

    def whole(self) -> Readers:
        """The weights that the adapter stores in full, such as a resized embedding or an edit's new parameters."""
        added = (".lora_A.weight", ".lora_B.weight", ROWS)
        if other := next((name for name in self._stored if ".lora_embedding_" in name), None):
            raise UserError(f"{self.folder} adapts an embedding ({other}), which is not supported")
        names = (name for name in self._stored if not name.endswith(added))
        return {re.sub(r"\.(token_adapter\.)?base_layer\.", ".", name): self._stored[name] for name in names}

    def merged_into(self, readers: Readers, config: Any) -> Readers:
        """The readers of a base's weights, with the adapter added."""
        with torch.device("meta"):
            transposed = [path for path, layer in config.build().named_modules() if is_transposed(layer)]
        paths = [name.removesuffix(".weight") for name in readers]
        merged, layers = dict(readers), self.layers(paths)

        def with_product(path: str, down: Callable, up: Callable) -> Tensor:
            delta = layers[path].alpha / layers[path].rank * up().float() @ down().float()
            if path in transposed:
                delta = delta.T
            weight = readers[f"{path}.weight"]()
            if weight.shape != delta.shape:
                raise UserError(f"{self.folder} does not fit {self.base_name}: {path} has another shape there")
            return weight + delta

        def with_rows(path: str, rows: Callable) -> Tensor:
            table = tensors.grown(readers[f"{path}.weight"](), config.vocab_size).to(rows().dtype, copy=True)
            table[self.token_ids(path)] = rows()
            return table

        for path, pair in self.matrices(paths).items():
            merged[f"{path}.weight"] = functools.partial(with_product, path, *pair)
        for path, rows in self.rows(paths).items():
            if path in paths:  # a tied head has no weight of its own there
                merged[f"{path}.weight"] = functools.partial(with_rows, path, rows)
        return merged


def _bare(path: str) -> tuple[str, ...]:
    """A path without its wrappers. In a vision model they vary with the class and the version of transformers."""
    return tuple(part for part in path.split(".") if part not in ("model", "language_model"))


def spec_of(layers: dict[str, Layer], targets: list[str]) -> Json:
    """What adapter_config.json says of these layers."""
    kinds = list(layers.values())
    usual = max(kinds, key=kinds.count)
    spec: Json = {"peft_type": "LORA", "r": usual.rank, "lora_alpha": usual.alpha, "target_modules": targets}
    if others := {path: layer for path, layer in layers.items() if layer != usual}:
        spec["rank_pattern"] = {path: layer.rank for path, layer in others.items()}
        spec["alpha_pattern"] = {path: layer.alpha for path, layer in others.items()}
    return spec


def least_dtype(pairs: Iterable[tuple[Tensor, Tensor]], choices: list[torch.dtype]) -> torch.dtype:
    """The first of these precisions in which merging keeps the adapter, from weights before and after the merge.

    bfloat16 holds 8 bits of a weight and float16 holds 11, and a small change rounds away in either.
    """
    change, errors = 0.0, dict.fromkeys(choices, 0.0)
    for before, after in pairs:
        change += (after - before).square().sum().item()
        for dtype in errors:
            errors[dtype] += (after - after.to(dtype)).square().sum().item()
    return next((dtype for dtype in choices if errors[dtype] <= _MAX_ROUNDING**2 * change), torch.float32)


def some(names: list[str]) -> list[str]:
    """Enough weights to tell. Their stride is prime, so that all kinds of layer are among them."""
    return names[:: 11 if len(names) > 100 else 1]
