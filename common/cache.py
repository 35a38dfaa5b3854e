"""Work that is done once and shared between runs: tokenizers, token files and pictures' features."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from common import files


def cached(cache_dir: str | None, name: str, fill: Callable[[Path], object]) -> Path:
    """A folder in the cache. Of several processes that want it, one fills it and the others wait."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(cache_dir or os.environ.get("FLATLM_CACHE") or home / "flatlm").expanduser()
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".{name}.lock"):
        if not (cache / name).exists():
            with files.new_folder(cache / name) as draft:
                fill(draft)
    return cache / name
