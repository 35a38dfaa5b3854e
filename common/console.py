"""What the user sees: results on stdout, progress and errors on stderr, and a copy in the run's log."""

import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, line or setting, and what to do."""


class _Log:
    """Holds what is printed until there is a run folder, so that bad input leaves nothing behind."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.pending: list[str] = []

    def attach(self, path: Path | None) -> None:
        self.path = path
        if path is None:
            self.pending.clear()

    def write(self, text: str) -> None:
        self.pending.append(text + "\n")
        if self.path is not None:
            with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self.pending)
            self.pending.clear()


log = _Log()


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def say(text: str) -> None:
    """Print a result, from the main process only."""
    if rank() == 0:
        with tqdm.external_write_mode():
            print(text, flush=True)
        log.write(text)


def notice(text: str) -> None:
    """Print a remark or warning, from the main process only."""
    if rank() == 0:
        tqdm.write(text, file=sys.stderr)
        log.write(text)


def progress(label: str, total: float | None, **options: Any) -> tqdm:
    """A bar with the time left. Where stderr is a file, it is redrawn seldom."""
    interval = 0.2 if sys.stderr.isatty() else 30
    options.update(mininterval=interval, maxinterval=interval, delay=min(interval, 2), dynamic_ncols=True)
    return tqdm(desc=label, total=total, disable=rank() != 0, leave=False, **options)


def excerpt(value: object, limit: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."
