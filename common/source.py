"""The code and configs as they were when the program started. A run keeps them in its folder `source/`.

They are read at once, because users edit the next experiment while this one is still preparing its data.
"""

import os
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_PATHS = sorted([*_ROOT.glob("*.py"), *_ROOT.glob("common/**/*.py")])
_ARGUMENTS = [folder / name for name in sys.argv[1:] if name.endswith(".py") for folder in (Path(), _ROOT)]

# An editor's lock file, such as .#model.py, is a link that leads nowhere.
CODE = {path.relative_to(_ROOT): path.read_bytes() for path in _PATHS if path.is_file()}
_CONFIGS = {path: path.read_bytes() for path in _ARGUMENTS if os.path.isfile(path)}


def with_configs(config_files: list[Path]) -> dict[Path, bytes]:
    """Each file's content, by its name in `source/`."""
    return CODE | {Path("config", path.name): _CONFIGS.get(path) or path.read_bytes() for path in config_files}


def latest_copy(run: Path) -> Path | None:
    """The folder with the code that last trained a run."""
    copies = [run / "source", *sorted(run.glob("source/resumed-*"))]
    return next((copy for copy in reversed(copies) if (copy / "model.py").is_file()), None)
