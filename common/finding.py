"""The files that `data` names: opening them, saying why others are passed over, and keeping splits apart."""

import bz2
import codecs
import functools
import glob
import gzip
import io
import itertools
import lzma
import mimetypes
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from common.console import UserError, counted, library, notice
from common.settings import FileSettings

BLOCK = 2**16  # characters read at a time
MAX_ROW = 2**28  # characters in one row of a table, which is held whole
_ONE_ENCODING = "which holds for all files. If their encodings differ, save them all as UTF-8"
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}

notice_once = functools.cache(notice)  # a file is read in several passes


def suffix(path: Path) -> str:
    """The suffix that names the format, such as `.jsonl` for `a.JSONL.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSIONS else name.suffix


@contextmanager
def open_file(path: Path, encoding: str | None = None) -> Iterator[IO[Any]]:
    """Text, with every line ending as a newline. Without an encoding, bytes."""
    compression = _COMPRESSIONS.get(path.suffix.lower(), "")
    damage = (OSError, EOFError, zlib.error, lzma.LZMAError) if compression else ()
    try:
        with _open_bytes(path, compression) as file:
            yield io.TextIOWrapper(file, encoding) if encoding else file
    except UnicodeError as error:
        where = getattr(error, "start", 0)  # UTF-16 without a BOM fails at no particular place
        near = getattr(error, "object", b"")[max(0, where - 40) : where + 20]
        raise UserError(
            f"{path} is not {str(encoding).upper()} text, near {near!r}. "
            f"Name its encoding, as in --encoding=cp1252, gbk or utf-16, {_ONE_ENCODING}"
        ) from error
    except damage as error:
        raise UserError(f"{path} is not a whole {compression} file: {error}") from error


def _open_bytes(path: Path, compression: str) -> Any:
    if compression == "zstd":  # the zstandard package would take a file that is cut short for a whole one
        return library("pyarrow", "parquet", f"reading {path}").input_stream(path, compression="zstd")
    opener: Any = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}.get(compression, open)
    return opener(path, "rb")


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """A file's text in blocks, without a BOM."""
    with open_file(path, encoding) as file:
        block = file.read(1).removeprefix("\ufeff")
        block += file.read(BLOCK - len(block))
        while block:
            yield block
            block = file.read(BLOCK)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with open_file(path, encoding) as file:
        number = 1
        while line := file.readline(MAX_ROW):  # unlike str.splitlines, this does not split at U+2028
            if len(line) == MAX_ROW:
                raise too_long(f"{path}, line {number}")
            yield line.removeprefix("\ufeff")  # files that were joined keep a BOM each
            number += 1


def valid_text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON and a terminal can spell half of a surrogate pair
        raise UserError(f"{where}: {text[error.start]!r} is half a character. Mend or remove it") from error
    return text


def too_long(where: str) -> UserError:
    return UserError(f"{where}: a row may have up to {MAX_ROW:,} characters. Split it, or save it as plain text")


_BINARY_TABLES = {".parquet", ".arrow", ".feather", ".xlsx"}
TABLES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv"} | _BINARY_TABLES
_PROSE = {".txt", ".text", ".md"}
TOKENS = {".bin", ".npy"}
_MEDIA = ("image/", "audio/", "video/", "application/pdf", "application/postscript")
_TYPES = mimetypes.MimeTypes()  # Python's own table: a system's may call TypeScript a video
_HEAD = 8192  # bytes by which a file is judged
_BOMS = {  # UTF-32's begins as UTF-16's does, so it comes first
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_OTHER_FORMATS = {
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4"], "an archive: unpack it"),
    **dict.fromkeys([".xls", ".xlsb", ".xlsm", ".ods", ".numbers"], "a workbook of another kind: save it as .xlsx"),
    **dict.fromkeys([".doc", ".docx", ".odt"], "a word processor's file: save it as .txt"),
}
_DATASETS_NOTES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_ABOUT = re.compile(r"(readme|licen[cs]e|copying|notice|citation|changelog)([-_.].*)?", re.IGNORECASE)
_HIDDEN, _OURS, _EMPTY = "hidden", "a run folder or prepared data", "empty"
_POINTER = "a Git-LFS pointer, not the data: fetch that with `git lfs pull`"


def is_table(path: Path) -> bool:
    return suffix(path) in TABLES


def as_list(data: str | list[str] | None) -> list[str]:
    """Names of files, folders or globs. `a.txt,b.txt` is two, unless a file has that name."""
    if isinstance(data, str):
        is_one_name = glob.glob(data) or os.path.exists(data)
        data = [data] if is_one_name else [name.strip() for name in data.split(",")]
    return [os.path.expanduser(name) for name in data or [] if name]


def describe_passed(passed: dict[Path, str], limit: int = 20) -> str:
    lines = [f"  {path} ({reason})" for path, reason in itertools.islice(passed.items(), limit)]
    if len(passed) > limit:
        lines.append(f"  and {len(passed) - limit} more")
    return "\n".join([f"not reading {counted(len(passed), 'path')}:", *lines]) if passed else ""


def is_about_data(path: Path) -> bool:
    """A README, a licence, or the script that loads a hub's data set, which has the name of its folder."""
    if is_table(path):
        return False
    return bool(_ABOUT.fullmatch(path.name)) or path.name == f"{path.absolute().parent.name}.py"


def _search(name: str, encoding: str) -> tuple[list[Path], dict[Path, str]]:
    """The files to read in a folder or glob, and those that were passed over, with the reason."""
    matches = [name] if os.path.isdir(name) else sorted(glob.glob(name, recursive=True))
    if not matches:
        raise UserError(f"{name}: no such file or folder")
    passed: dict[Path, str] = {}
    seen: set[Path] = set()
    # `**` also matches what lies inside a folder that was just passed over.
    outside = (path for path in map(Path, matches) if passed.keys().isdisjoint(path.parents))
    found = [file for path in outside for file in _walk(path, encoding, passed, seen)]
    unread = {path: reason for path, reason in passed.items() if reason not in (_HIDDEN, _OURS)}
    for path, reason in unread.items():
        is_data = suffix(path) in TABLES | _PROSE or reason.startswith("UTF-")
        if is_data and reason != _EMPTY and not _is_note_of_datasets(path) and not is_about_data(path):
            raise UserError(f"{path} is {reason}")
    if not found:
        raise UserError(f"{name} holds no text file. {describe_passed(passed)}".strip())
    if unread and all(map(is_about_data, found)):
        raise UserError(f"{name} holds no data that can be read, only {found[0].name}. {describe_passed(unread)}")
    return found, passed


def _walk(path: Path, encoding: str, passed: dict[Path, str], seen: set[Path]) -> Iterator[Path]:
    if path.resolve() in seen:
        return  # links may form a loop
    seen.add(path.resolve())
    if _is_note_of_datasets(path):
        passed[path] = "a note or cache of `datasets`"
    elif not path.is_dir():
        reason = _unreadable(path, encoding) if path.is_file() else "not a regular file, or a link to none"
        if reason:
            passed[path] = reason
        else:
            yield path
    elif (path / "training-meta.json").exists() or (path / "train.bin").exists():
        passed[path] = _OURS
    else:
        for child in sorted(path.iterdir(), key=lambda child: child.name):
            if child.name.startswith((".", "~$", "desktop.ini")):  # Excel's lock on an open file, and Explorer's notes
                passed[child] = _HIDDEN
            else:
                yield from _walk(child, encoding, passed, seen)


def _is_note_of_datasets(path: Path) -> bool:
    """What `save_to_disk` writes beside the rows, and the copies of them that `map` leaves there."""
    if path.name == "state.json" or (path.name.startswith("cache-") and path.suffix == ".arrow"):
        return path.with_name("dataset_info.json").exists()
    return path.name in _DATASETS_NOTES


def _unreadable(path: Path, encoding: str) -> str | None:
    kind = _TYPES.types_map[True].get(suffix(path), "")
    if kind.startswith(_MEDIA):
        return f"not text but {kind}"
    with path.open("rb") as raw:  # a pointer has the name of its file, but is never compressed
        start = raw.read(64)
    if start.startswith(b"version https://git-lfs.github.com/spec/"):
        return _POINTER
    if not start:
        return _EMPTY
    if suffix(path) in _BINARY_TABLES:
        return None
    if suffix(path) in _OTHER_FORMATS:
        return _OTHER_FORMATS[suffix(path)]
    with open_file(path) as file:
        head = file.read(_HEAD)
    marked = next((name for name, boms in _BOMS.items() if head.startswith(boms)), None)
    if marked and not encoding.startswith(marked):
        return f"{marked.upper()} text, not {encoding.upper()}: give --encoding={marked}, {_ONE_ENCODING}"
    text = codecs.decode(head, encoding, errors="replace").removeprefix("\ufeff")
    if len(head) < _HEAD and not text.strip():
        return _EMPTY
    allowed = len(text) // 20 if is_table(path) else 0  # some exports pad a cell with NUL
    if text.count("\0") > allowed:
        return f"binary, or text that is not {encoding.upper()}: it has NUL bytes. --encoding names another encoding"
    return None


Split = Literal["train", "validation", "test"]
_WORDS: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_STAND_INS: dict[Split, Split] = {"validation": "test", "test": "validation"}
_TEXTS = _PROSE | {".raw", ".tokens"}  # a program's train.py and test.py are no splits


class Selection(NamedTuple):
    files: list[Path]  # to read
    validation: list[Path]  # that come with training files
    passed: dict[Path, str]  # with the reason
    report: str  # empty if there are no splits


def refuse_val_fraction(cfg: FileSettings) -> None:
    """Beside val_data, a typed val_fraction does nothing. A run that a release began with both still resumes."""
    if not cfg.is_former:
        cfg.pass_over(cfg.flags & {"val_fraction"}, "val_data takes its place")


def files_for(cfg: FileSettings, data: list[str], split: Split, val_data: Sequence[str] = ()) -> Selection:
    """The files of one split, without those of `val_data`."""
    found = _select(cfg, data, cfg.split(split))
    if not val_data:
        return found
    given = files_for(cfg, list(val_data), "validation")
    files = _other_than(given.files, found.files)
    if not files:
        raise UserError(f"all of {', '.join(data)} is also val_data, which leaves nothing to train on")
    passed = given.passed | found.passed | dict.fromkeys(found.validation, "val_data takes its place")
    passed = {path: passed[path] for path in _other_than(files + given.files, passed)}
    return Selection(files, given.files, passed, f"{found.report}\n{given.report}".strip())


def _other_than(known: list[Path], paths: Iterable[Path]) -> list[Path]:
    """A file counts once, however many names it has."""
    seen = {path.resolve() for path in known}
    found: dict[Path, Path] = {}
    for path in paths:
        found.setdefault(path.resolve(), path)
    return [path for real, path in found.items() if real not in seen]


def _select(cfg: FileSettings, names: list[str], split: Split | None) -> Selection:
    """The files of one split, or of all if it is None."""
    former = cfg.is_former  # flatlm 0.2 saw splits only where one folder or glob named two of them
    files: list[Path] = []
    validation: list[Path] = []
    passed: dict[Path, str] = {}
    report = []

    def choose(name: str, found: list[Path], parts: dict[Split, list[Path]]) -> list[Path]:
        if not split or not parts:
            return found
        chosen = split if split in parts else _STAND_INS.get(split)
        if chosen is None:
            advice = "Name a single file, or give --use_splits=False"
            raise UserError(f"{name} has only validation or test files, and none to train on. {advice}")
        passed.update({path: "about the data" for path in found if is_about_data(path)})
        report.append(f"{name} has splits:")
        for part, paths in parts.items():
            if part == chosen:
                use = {"train": "trained on", "validation": "validated on", "test": "scored"}[split]
            elif part == "validation" and split == "train":
                validation.extend(paths)
                use = "held out"
            else:
                passed.update(dict.fromkeys(paths, f"the {part} split"))
                use = "left out"
            more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            report.append(f"  {part}, {use}: {paths[0]}{more}")
        return parts[chosen]

    for name in names:
        if not os.path.isfile(name):
            found, left = _search(name, cfg.encoding)
            passed |= left
            files += choose(name, found, splits_of(found, former=former))
        elif reason := _unreadable(Path(name), cfg.encoding):
            raise UserError(f"{name} is {reason}")
        else:
            files.append(Path(name))
    files = _other_than([], files)
    if split == "train" and len(names) > 1 and len(files) > 1 and not former:  # as when the shell has expanded a glob
        files = choose("data", files, splits_of(files, listed=True))
    # Another name may have asked for what a folder leaves out.
    passed = {path: passed[path] for path in _other_than(files, passed)}
    return Selection(files, _other_than(files, validation), passed, "\n".join(report))


def split_named(name: str) -> Split | None:
    """The last split that a name mentions: `train-00000-of-00002.parquet`, `wiki.valid.raw`, `test_sft`."""
    words = re.split(r"[-_. \d]+", name.lower())
    return next((_WORDS[word] for word in reversed(words) if word in _WORDS), None)


def splits_of(found: list[Path], listed: bool = False, former: bool = False) -> dict[Split, list[Path]]:
    """The files by split, or nothing if all are for training, as a file of no split is.

    Files that are `listed` may lie anywhere, as below ~/dev, so their folders count only if they lie side by side.
    """
    data = [path for path in found if not is_about_data(path)]
    if not data:
        return {}
    root = os.path.commonpath([path.absolute().parent for path in data])
    below = {path: path.absolute().relative_to(root).parts for path in data}
    side_by_side = len(set(map(len, below.values()))) == 1
    named: dict[Path, Split | None] = {}
    for path, (*folders, name) in below.items():
        # A folder that is called just `train` decides for all in it. Otherwise the nearest name does.
        exact = [folder for folder in folders if folder.lower() in _WORDS and (side_by_side or not listed)]
        candidates = [*reversed(exact), name, *([] if listed else reversed(folders))]
        named[path] = next(filter(None, map(split_named, candidates)), None)

    texts = [path for path in data if suffix(path) in _TEXTS]
    are_titles = 2 * sum(named[path] is not None for path in texts) <= len(texts)  # as is `the test.txt` among books
    for path in data:
        is_plain = not former and any(part.lower().partition(".")[0] in _WORDS for part in below[path])
        is_plain |= not former and split_named(" ".join(path.suffixes)) is not None  # wiki.valid.txt
        if suffix(path) not in TABLES | TOKENS | _TEXTS or (suffix(path) in _TEXTS and are_titles and not is_plain):
            named[path] = None
    mentioned = set(named.values()) - {None}
    if mentioned <= {"train"} or (former and len(mentioned) < 2):
        return {}
    parts: dict[Split, list[Path]] = {"train": [], "validation": [], "test": []}
    for path in data:
        parts[named[path] or "train"].append(path)
    return {split: paths for split, paths in parts.items() if paths}
