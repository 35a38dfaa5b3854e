"""Writing files and folders so that a kill or a full disk leaves the old state or the new, never half."""

import errno
import hashlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from common.console import UserError

FORMAT = 1  # of prepared folders, model folders, checkpoints and run folders
ADAPTER_FORMAT = 2  # of a model folder or checkpoint that holds an adapter without its base
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 1.6)  # seconds between tries, under five in all
_STAMP = "flatlm-draft"  # marks a folder of unfinished work, which may be deleted
_T = TypeVar("_T")
Json = dict[str, Any]  # an object with named fields: a row, a config, a record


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


def read_versioned(path: Path) -> Json:
    content = read_json(path)
    if not isinstance(content, dict) or "flatlm_format" not in content:
        raise UserError(f"{path} was written by another tool. Choose another folder")
    if content["flatlm_format"] > ADAPTER_FORMAT:
        known = f"this flatlm reads up to {ADAPTER_FORMAT}"
        raise UserError(f"{path} has format {content['flatlm_format']}, and {known}. Upgrade it")
    return content


def read_if_ours(path: Path) -> Json:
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


def write_versioned(path: Path, content: Json) -> None:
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


def sync_all(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        sync(path)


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
        if (wrapper / "new").exists():
            retry(shutil.rmtree, wrapper / "new")
        retry((wrapper / _STAMP).unlink)
    with suppress(OSError):  # a folder that is not empty stays
        retry(wrapper.rmdir)


def recover(parent: Path) -> None:
    """Tidy up after writes in `parent` that were cut short."""
    for wrapper in [] if parent.is_symlink() else list(parent.glob(".?*.flatlm*.new")):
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
    """An empty folder to fill, which then appears as `path`, whole."""
    with drafting(path) as draft:
        yield draft
        sync_all(draft)
        retry(draft.rename, path)
        sync(path.parent)


def cached(cache_dir: str | None, name: str, fill: Callable[[Path], object]) -> Path:
    """A folder in the cache. Of several processes that want it, one fills it and the others wait."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(cache_dir or os.environ.get("FLATLM_CACHE") or home / "flatlm").expanduser()
    with FileLock(cache / f".{name}.lock"):
        if not (cache / name).exists():
            with new_folder(cache / name) as draft:
                fill(draft)
    return cache / name


def lock(path: Path, refusal: str) -> AbstractContextManager:
    """The system releases it when the process dies, which a killed one may take a moment to do."""
    try:
        return FileLock(path).acquire(timeout=2)  # it makes the folder too
    except Timeout:
        raise UserError(refusal) from None
