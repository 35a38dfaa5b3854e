"""`flatlm.load(name)` opens a model in a script or a notebook.

flatlm's files import each other by flat names, such as `model` and `common`, which the user's own files may have too.
So here they are loaded as `flatlm.model` and `flatlm.common`, and their imports are pointed there. The code in a
run's `source/` is loaded in the same way, under a name of its own.
"""

import builtins
import importlib
import itertools
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_LOADERS = ("common/inference/loaded.py", "common/loaded.py")  # today's, and that of flatlm 0.2
_numbers = itertools.count(1)


def load(
    name: str | Path,
    device: str = "auto",
    dtype: str | None = None,
    quantize: str | None = None,
    *,
    source: bool = False,
    allow_changed_code: bool = False,
) -> Any:
    """Open a model folder, a run folder, an adapter or a hub id.

    The result has `.model`, `.tokenizer` and `.generate(prompts, **sampling)`. `dtype` is float32, bfloat16 or
    float16; by default, float32 on a CPU and half precision on a GPU. `quantize="nf4"` holds the weights in 4 bits.

    `source=True` opens a run with the code in its own `source/`. That executes the code, so trust the run first.
    `allow_changed_code=True` opens a model even if the code computes something else from its weights.
    """
    code = _source_of(Path(name).expanduser()) if source else _installed
    options = {"allow_changed_code": True} if allow_changed_code else {}  # an older run's loader lacks it
    return code.loader().Loaded(str(name), device, dtype, quantize, **options)


class _Code:
    """A folder of flatlm's code. It finds its modules for Python, as those of `package`."""

    def __init__(self, package: str, folder: Path) -> None:
        self.package, self.folder = package, folder
        self.flat_names = {"common", *(path.stem for path in folder.glob("[!_]*.py"))}
        sys.meta_path.insert(0, self)

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.package}.{name}")

    def loader(self) -> ModuleType:
        path = next(path for path in _LOADERS if (self.folder / path).is_file())
        return self.module(path.removesuffix(".py").replace("/", "."))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != self.package or rest.partition(".")[0] not in self.flat_names:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin, self)
        return spec

    def do_import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """What an `import` statement does in these modules."""
        first = name.partition(".")[0]
        if level or first not in self.flat_names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else self.module(first)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, code: _Code) -> None:
        super().__init__(name, path)
        self.code = code

    def get_code(self, fullname: str | None) -> CodeType | None:
        if self.code is _installed:
            return super().get_code(self.name)
        return self.source_to_code(self.get_data(self.path), self.path)  # no __pycache__ in a run folder

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.code.do_import}
        super().exec_module(module)


def _source_of(model: Path) -> _Code:
    """The code of the run that is `model`, or holds it as its best model or a checkpoint."""
    error = _installed.module("common.console").UserError
    places = [model, *model.resolve().parents[:2]] if model.is_dir() else []
    run = next((place for place in places if (place / "training-meta.json").exists()), None)
    if not (folder := run and _installed.module("common.source").latest_copy(run.resolve())):
        raise error(f"source=True needs a run folder with its source/, and {model} is none")
    if not any((folder / path).is_file() for path in _LOADERS):
        raise error(f"the code in {folder} is older than flatlm.load. Run its generate.py or eval.py instead")
    spec = ModuleSpec(f"{__name__}_source_{next(_numbers)}", None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules[spec.name] = module_from_spec(spec)
    return _Code(spec.name, folder)


_installed = _Code(__name__, Path(__file__).resolve().parent)
