"""Reading what earlier releases stored."""

from pathlib import Path
from typing import Any

from common import files

# How runs and prepared folders read their data before these settings existed.
FORMER_READING = {"encoding": "utf-8", "use_splits": False}


def as_begun(cfg: Any) -> Any:
    """The settings with `use_splits` decided. A resumed run must see the data that it began with."""
    values = cfg.values()
    if values.get("use_splits", False) is not None:
        return cfg
    resumes = "out_dir" in values and not values.get("overwrite")
    meta = files.read_if_ours(Path(cfg.out_dir).expanduser() / "training-meta.json") if resumes else {}
    return cfg.updated(use_splits=(FORMER_READING | meta["settings"])["use_splits"] if "settings" in meta else True)
