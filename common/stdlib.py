"""Text that every user has: the source of their own Python's standard library."""

import sysconfig
from pathlib import Path

# Tests hold broken files on purpose, and generated tables are not how people write Python.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data"}


def source_files() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    tops = [path for path in root.iterdir() if path.name not in _LEFT_OUT]
    paths = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top])]
    wanted = (path for path in paths if path.suffix == ".py" and not _LEFT_OUT & set(path.relative_to(root).parts))
    return sorted(str(path) for path in wanted if path.stat().st_size > 200 and "_sysconfigdata" not in path.name)
