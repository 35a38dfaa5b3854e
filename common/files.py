"""Writing files and folders so that a kill or a full disk leaves the old state or the new, never half."""

import errno
import hashlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from common.console import UserError

FORMAT = 1  # of prepared folders, model folders, checkpoints and run folders
ADAPTER_FORMAT = 2  # of a model folder or checkpoint that holds an adapter without its base
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 1.6)  # seconds between tries, under five in all
_STAMP = "flatlm-draft"  # marks a folder of unfinished work, which may be deleted
_T = TypeVar("_T")


def retry(action: Callable[..., _T], *arguments: Any, **options: Any) -> _T:
    """Rename, delete or open a file. Windows refuses while a virus scanner or a sync client is reading it."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return action(*arguments, **options)
        time.sleep(pause)
    return action(*arguments, **options)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict) or "flatlm_format" not in content:
        raise UserError(f"{path} was written by another tool. Choose another folder")
    if content["flatlm_format"] > ADAPTER_FORMAT:
        known = f"this flatlm reads up to {ADAPTER_FORMAT}"
        raise UserError(f"{path} has format {content['flatlm_format']}, and {known}. Upgrade it")
    return content


def read_if_ours(path: Path) -> dict[str, Any]:
    """The content of a versioned file. It is empty if the file is missing, damaged or another tool's."""
    with suppress(UserError, OSError):
        return read_versioned(path)
    return {}


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def json_line(row: Any) -> str:
    """What JSON lacks, such as a spreadsheet's dates, becomes text."""
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(map(json_line, rows)))


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    write_json(path, {"flatlm_format": FORMAT} | content)


def write_text(path: Path, text: str) -> None:
    with drafting(path) as draft:
        file = draft / path.name
        file.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
        sync(file)
        retry(file.replace, path)


def listing(names: Sequence[Path | str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(Path(name).as_posix() for name in names[:5]) + more


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if path.is_dir() and os.name == "nt":
        return  # Windows cannot open a folder
    descriptor = retry(os.open, path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_draft(path: Path) -> Path:
    """An empty, hidden folder beside `path`. It lies in a wrapper folder, which a stamp file marks as ours."""
    for number in itertools.count():
        wrapper = path.with_name(f".{path.name}.flatlm{number or ''}.new")
        _clear(wrapper)
        if not os.path.lexists(wrapper):
            break
    wrapper.mkdir()
    (wrapper / _STAMP).touch()
    (wrapper / "new").mkdir()
    return wrapper / "new"


def drop_draft(draft: Path) -> None:
    _clear(draft.parent)


def _clear(wrapper: Path) -> None:
    """Delete a folder if it is a draft's wrapper. The stamp is deleted last, so that a kill here is harmless."""
    if wrapper.is_symlink() or not wrapper.is_dir():
        return
    if (wrapper / _STAMP).is_file():
        target = wrapper.with_name(wrapper.name[1:].rpartition(".flatlm")[0])
        if (wrapper / "old").exists() and not os.path.lexists(target):  # `new_folder` was between its two renames
            retry((wrapper / "old").rename, target)
        for part in (wrapper / "new", wrapper / "old"):
            if part.is_dir() and not part.is_symlink():
                retry(shutil.rmtree, part)
            else:
                retry(part.unlink, missing_ok=True)
        retry((wrapper / _STAMP).unlink)
    with suppress(OSError):  # a folder that is not empty stays
        retry(wrapper.rmdir)


def recover(parent: Path) -> None:
    """Tidy up after writes in `parent` that were cut short."""
    for wrapper in list(parent.glob(".?*.flatlm*.new")):
        _clear(wrapper)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in the error of a failed write. The system's own message for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.filename:
            raise
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(path)) from error


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """An empty, hidden folder in which to make what is to become `path`. It is deleted afterwards."""
    made = [parent for parent in path.parents if not parent.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = make_draft(path)
    try:
        with writing(path):
            yield draft
    finally:
        drop_draft(draft)
        for parent in made:  # after a failure they are empty
            with suppress(OSError):
                retry(parent.rmdir)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """An empty folder to fill, which then replaces `path` as a whole."""
    with drafting(path) as draft:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            sync(written)
        if path.exists():
            retry(path.rename, draft.with_name("old"))
        retry(draft.rename, path)
        sync(path.parent)
