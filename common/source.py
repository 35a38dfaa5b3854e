"""The code and configs as they were when the program started. A run keeps them in its folder `source/`.

They are read at once, because users edit the next experiment while this one is still preparing its data.
"""

import os
import sys
from pathlib import Path

Code = dict[Path, bytes]  # each file's content, by its place in the folder
ROOT = Path(__file__).resolve().parent.parent
IS_INSTALLED = ROOT.parent.name in ("site-packages", "dist-packages")
_ARGUMENTS = [folder / name for name in sys.argv[1:] if name.endswith(".py") for folder in (Path(), ROOT)]


def read(folder: Path, *patterns: str) -> Code:
    """The code in a folder, and the files that match `patterns`."""
    paths = sorted(path for pattern in ("*.py", "common/**/*.py", *patterns) for path in folder.glob(pattern))
    # An editor's lock file, such as .#model.py, is a link that leads nowhere.
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.is_file()}


CODE = read(ROOT)
_CONFIGS = {path: path.read_bytes() for path in _ARGUMENTS if os.path.isfile(path)}


def with_configs(config_files: list[Path]) -> Code:
    """Each file's content, by its name in `source/`."""
    return CODE | {Path("config", path.name): _CONFIGS.get(path) or path.read_bytes() for path in config_files}


def latest_copy(run: Path) -> Path | None:
    """The folder with the code that last trained a run."""
    copies = [run / "source", *sorted(run.glob("source/resumed-*"))]
    return next((copy for copy in reversed(copies) if (copy / "model.py").is_file()), None)


def write(folder: Path, code: Code) -> None:
    for name, content in code.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
