"""What the user sees: results on stdout, progress and errors on stderr, and a copy in the run's log."""

import importlib
import os
import re
import sys
import sysconfig
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from common.source import IS_INSTALLED, ROOT

_CONTROL = re.compile(r"(?!\t|\r?\n)[\x00-\x1f\x7f-\x9f]")


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, line or setting, and what to do."""


class SharedError(UserError):
    """An error that all processes raise together and between updates, so that the run can still be saved."""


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


def printable(text: str) -> str:
    """The text with control characters escaped, so that a sample or a row of data cannot command the terminal."""

    def spell(match: re.Match) -> str:
        code = ord(match[0])
        # JSON does not escape codes from 0x7f up. They get its \u form here, so that a line of JSON keeps its value.
        return f"\\x{code:02x}" if code < 0x20 else f"\\u{code:04x}"

    return _CONTROL.sub(spell, text)


def say(text: str) -> None:
    """Print a result, from the main process only."""
    if rank() == 0:
        _print(text, sys.stdout)


def notice(text: str) -> None:
    """Print a remark or warning, from the main process only."""
    if rank() == 0:
        _print(text, sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    text = printable(text)
    # The terminal may be closed, or a pipe's reader gone, as `tee` is after Ctrl-C. The run must still get to save.
    with suppress(OSError), tqdm.external_write_mode() if sys.stderr.isatty() else nullcontext():
        print(text, file=stream, flush=True)
    log.write(text)


def log_error(out_dir: str | None, rank: int, error: Exception) -> None:
    """Add a failure to the log of the run in `out_dir`, if there is one. A `UserError` is not logged."""
    path = Path(out_dir or "").expanduser() / "log.txt"
    if out_dir and path.with_name("training-meta.json").exists() and not isinstance(error, UserError):
        # With the disk full, the error itself must still come out.
        with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(printable(f"error in rank {rank}: {''.join(traceback.format_exception(error))}"))


def progress(label: str, total: float | None, **options: Any) -> tqdm:
    """A bar with the time left. Where stderr is a file, it is a line every half minute."""
    if not sys.stderr.isatty():
        options.update(leave=True, mininterval=30, maxinterval=30, delay=30, bar_format="{l_bar} {remaining} left\n")
    disable = options.pop("disable", False) or rank() != 0
    options = {"leave": False, "dynamic_ncols": True} | options
    return tqdm(desc=printable(label), total=total, disable=disable, **options)


def counted(number: float, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,.15g} {noun}s"


def excerpt(value: object, limit: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def library(module: str, extra: str, purpose: str) -> Any:
    """Import what only some commands need. A checkout is named by its path, so that pip looks nowhere else."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # Installing a copy from `flatlm init` would remove the flatlm that it was copied from.
        is_installed = IS_INSTALLED or Path(sysconfig.get_path("purelib"), "flatlm").is_dir()
        target = f'"flatlm[{extra}]"' if is_installed else f'-e "{ROOT}[{extra}]"'
        raise UserError(f"{purpose} needs the extra `{extra}`. Install it with: pip install {target}") from error
