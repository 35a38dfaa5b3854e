"""Models without trained weights: blank ones, and small stand-ins with random weights for the checks."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Container
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import model as model_file
from model import ModelConfig

VOCAB_SIZE = 96
STOCK_DIGEST = "cf3c4af1"  # of model.py as it ships. While it is stale, the checks for edits run, which costs seconds
_CPU = torch.device("cpu")


def code_digest(path: Path) -> str:
    """Of a source file. Comments and blank lines do not count."""
    lines = re.sub(r"(^|\s)# .*", "", path.read_text(encoding="utf-8")).splitlines()
    return hashlib.sha256("\n".join(line.rstrip() for line in lines if line.strip()).encode()).hexdigest()[:8]


# model.py as it was imported. The file may change while the process runs, and a config may replace a function of it.
DIGEST = code_digest(Path(model_file.__file__))
_CLASSES = [one for one in vars(model_file).values() if inspect.isclass(one) and one.__module__ == model_file.__name__]
_MEMBERS = [(owner, *item) for owner in (model_file, *_CLASSES) for item in vars(owner).items() if callable(item[1])]


def code_in_use() -> tuple:
    return tuple(vars(owner).get(name) for owner, name, _ in _MEMBERS)


def is_edited(config: ModelConfig) -> bool:
    """Whether the code of this model may differ from what flatlm ships. A T5 is always taken for edited."""
    is_patched = code_in_use() != tuple(member for _, _, member in _MEMBERS)
    return not config.is_foreign and (DIGEST != STOCK_DIGEST or is_patched or config.has_encoder)


class SkipInit(torch.overrides.TorchFunctionMode):
    """Leaves out the calls that fill a parameter, but for those whose numbers are in `wanted`."""

    def __init__(self, wanted: Container[int] = ()) -> None:
        super().__init__()
        self.wanted = wanted
        self.targets: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        fills = getattr(func, "__name__", "") in ("kaiming_uniform_", "uniform_", "normal_", "zero_")
        if fills and isinstance(target, nn.Parameter):
            self.targets.append(target)
            if len(self.targets) - 1 not in self.wanted:
                return target
        return func(*args, **kwargs or {})


def blank(config: ModelConfig) -> Any:
    """A model whose weights are still to be read. Memory that was never written to costs nothing."""
    with SkipInit():
        return config.build()


def narrowed(config: Any) -> ModelConfig:
    """The same depth and head size. Every token visits every expert, since rounding could change a router's choice."""
    changes: dict[str, Any] = {"vocab_size": VOCAB_SIZE, "hidden_dim": 64, "dropout": 0.0, "tie_embeddings": False}
    if config.is_foreign:  # its other widths depend on each other in unknown ways, so it loses depth
        return replace(config, **changes, n_layer=config.typical_depth())
    if config.n_experts:
        changes["n_experts"] = config.experts_per_token
    if config.n_kv_head > 2 and 2 * config.dim % config.n_kv_head == 0:
        changes |= {name: 2 * getattr(config, name) // config.n_kv_head for name in ("dim", "n_head", "n_kv_head")}
    return replace(config, **changes)


def on_narrowed(work: Callable[[ModelConfig], Any], config: ModelConfig) -> Any:
    """Do `work` on the narrow config. If that fails, use the real sizes, on which an edited model may rely."""
    try:
        return work(narrowed(config))
    except Exception:
        return work(replace(config, dropout=0.0))


def at_random(
    config: ModelConfig, device: torch.device = _CPU, dtype: torch.dtype = torch.float32, gain: float = 1.0
) -> Any:
    """A model in which every weight is random, since the zeros of a new model would hide faults.

    Matrices of one shape are overlapping views of one random tensor, so that depth costs no memory.
    """
    model = blank(config).eval()
    parameters = [parameter for _, parameter in sorted(model.named_parameters())]
    random = np.random.RandomState(0)  # NumPy never changes this stream, and saved models record what it leads to
    if config.has_encoder:  # it does not scale its attention scores
        gain *= config.head_dim**-0.25
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}

    @functools.cache
    def noise(shape: torch.Size, is_matrix: bool) -> Tensor:
        values = torch.from_numpy(random.randn(shape.numel() + 64 * len(parameters))).float()
        if len(shape) < 2:
            return (1 + 0.3 * values).to(device)
        return (gain * values / shape[-1] ** 0.5).to(device, dtype if is_matrix else None)

    for number, parameter in enumerate(parameters):
        values = noise(parameter.shape, parameter in matrices)[64 * number :][: parameter.numel()]
        if parameter in tables:  # about as large as what all blocks add, or a deep model would amplify rounding
            values = values * 0.7 * (config.n_layer * parameter.size(-1)) ** 0.5
        parameter.data = values.view(parameter.shape)
    for buffer in model.buffers():  # one that the loop raises from zero would hide faults too
        if buffer.is_floating_point() and not buffer.any() and not config.is_foreign:
            buffer.fill_(0.5)
    return model.to(device)


def sources(config: ModelConfig, ids: Tensor) -> Tensor:
    """A fixed text for an encoder to read, for each row of `ids`."""
    return torch.arange(8, device=ids.device).expand(len(ids), -1) * 37 % config.vocab_size


def run(model: Any, ids: Tensor, *arguments: Any, **options: Any) -> Any:
    """Call a model of any kind. An encoder gets a fixed text."""
    if model.config.has_encoder:
        options["sources"] = sources(model.config, ids)
    return model(ids, *arguments, **options)
