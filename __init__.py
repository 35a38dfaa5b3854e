"""`flatlm.load(name)` opens a model in a script or a notebook.

flatlm's files import each other by flat names, such as `model` and `common`, which the user's own files may have too.
So here they are loaded as `flatlm.model` and `flatlm.common`, and their imports are pointed there.
"""

import builtins
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_FLAT_NAMES = {"common", "dataset", "model", "model_hf", "model_t5", "model_vision"}


def load(name: Any, device: str = "auto", dtype: str | None = None, quantize: str | None = None) -> Any:
    """Open a model folder, a run folder, an adapter or a hub id.

    The result has `.model`, `.tokenizer` and `.generate(prompts, **sampling)`. `dtype` is float32, bfloat16 or
    float16; by default, float32 on a CPU and half precision on a GPU. `quantize="nf4"` holds the weights in 4 bits.
    """
    return importlib.import_module(f"{__name__}.common.inference.loaded").Loaded(str(name), device, dtype, quantize)


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    first = name.partition(".")[0]
    if level or first not in _FLAT_NAMES:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{__name__}.{name}", globals, locals, fromlist)
    return module if fromlist else sys.modules[f"{__name__}.{first}"]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != __name__ or rest.partition(".")[0] not in _FLAT_NAMES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
