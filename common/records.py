"""Finding the user's files, and streaming their text or rows. Every error names the file and line."""

import csv
import glob
import gzip
import itertools
import json
import mimetypes
import os
import re
import zlib
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from common.console import UserError, excerpt

BLOCK = 2**16  # characters read at a time
MAX_ROW = 2**28  # characters in one row of a table, which is held whole
TABLES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"}
_MEDIA = ("image/", "audio/", "video/", "application/pdf", "application/postscript")
_TYPES = mimetypes.MimeTypes()  # Python's own table: a system's may call TypeScript a video


class Row(NamedTuple):
    where: str  # the file and line
    value: Any  # usually a dict of fields; a UserError where the row cannot be parsed
    folder: Path = Path()  # of its file

    def fields(self) -> dict[str, Any]:
        if isinstance(self.value, UserError):
            raise self.value
        if not isinstance(self.value, dict):
            raise UserError(f"{self.where}: expected an object with named fields, found {excerpt(self.value)}")
        return self.value

    def get(self, name: str) -> Any:
        """A field, whatever the letter case of its name."""
        fields = self.fields()
        if name in fields:
            return fields[name]
        for key, value in fields.items():
            if key.strip().lower() == name.lower():
                return value
        raise UserError(f"{self.where}: no field '{name}'; it has {excerpt(list(fields), 200)}")

    def error(self, problem: object) -> UserError:
        return UserError(f"{self.where}: {problem}: {excerpt(self.value, 160)}")

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise self.error(error) from error


def valid_text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON and a terminal can spell half of a surrogate pair
        raise UserError(f"{where}: {text[error.start]!r} is half a character. Mend or remove it") from error
    return text


def as_list(data: str | list[str] | None) -> list[str]:
    """Names of files, folders or globs. `a.txt,b.txt` is two, unless a file has that name."""
    if isinstance(data, str):
        data = [data] if glob.glob(data) or os.path.exists(data) else [name.strip() for name in data.split(",")]
    return [os.path.expanduser(name) for name in data or [] if name]


def find_files(names: list[str]) -> tuple[list[Path], dict[Path, str]]:
    """The files to read, and those that were passed over in folders and globs, with the reason."""
    files: dict[Path, Path] = {}
    passed: dict[Path, str] = {}
    for name in names:
        if os.path.isfile(name):
            if reason := _unreadable(Path(name)):
                raise UserError(f"{name} is {reason}. Give text, JSON, JSONL, CSV or Parquet files")
            found = [Path(name)]
        else:
            matches = [name] if os.path.isdir(name) else sorted(glob.glob(name, recursive=True))
            if not matches:
                raise UserError(f"{name}: no such file or folder")
            seen: set[Path] = set()
            # `**` also matches what lies inside a folder that was just passed over.
            outside = (path for path in map(Path, matches) if passed.keys().isdisjoint(path.parents))
            found = [file for path in outside for file in _walk(path, passed, seen)]
            if not found:
                raise UserError(f"{name} holds no text file. {describe_passed(passed)}".strip())
        for file in found:
            files.setdefault(file.resolve(), file)  # a file that is named twice is read once
    return list(files.values()), passed


def describe_passed(passed: dict[Path, str], limit: int = 20) -> str:
    lines = [f"  {path} ({reason})" for path, reason in itertools.islice(passed.items(), limit)]
    if len(passed) > limit:
        lines.append(f"  and {len(passed) - limit} more")
    return "\n".join([f"passed over {len(passed)}:", *lines]) if passed else ""


def _walk(path: Path, passed: dict[Path, str], seen: set[Path]) -> Iterator[Path]:
    if path.resolve() in seen:
        return  # links may form a loop
    seen.add(path.resolve())
    if not path.is_dir():
        reason = _unreadable(path) if path.is_file() else "not a regular file"
        if reason:
            passed[path] = reason
        else:
            yield path
    elif (path / "training-meta.json").exists() or (path / "train.bin").exists():
        passed[path] = "a run folder or prepared data"
    else:
        for child in sorted(path.iterdir(), key=lambda child: child.name):
            if child.name.startswith("."):
                passed[child] = "hidden"
            else:
                yield from _walk(child, passed, seen)


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _unreadable(path: Path) -> str | None:
    kind = _TYPES.types_map[True].get(suffix(path), "")
    if kind.startswith(_MEDIA):
        return f"not text but {kind}"
    with _open(path, "rb") as file:
        head = file.read(8192)
    if len(head) < 8192 and not head.decode("utf-8-sig", errors="replace").strip():
        return "empty"
    if b"\0" in head and suffix(path) != ".parquet":
        return "binary, or text that is not UTF-8"
    return None


@contextmanager
def _open(path: Path, mode: str = "rt") -> Iterator[IO[Any]]:
    """Text comes without a BOM, and with every line ending as a newline."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, mode, encoding="utf-8-sig" if mode == "rt" else None) as file:
            yield file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end + 10]
        raise UserError(f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}") from error


def read_text(path: Path) -> Iterator[str]:
    with _open(path) as file:
        while block := file.read(BLOCK):
            yield block


def read_rows(path: Path, header_names: Set[str] | None = None) -> Iterator[Row]:
    """The rows of a table, without the blank ones. A CSV's first row is data if it has none of `header_names`."""
    if suffix(path) not in TABLES:
        raise UserError(f"{path}: expected a table, named {', '.join(sorted(TABLES))}. If it is one, rename it")
    if suffix(path) in (".csv", ".tsv"):
        return _csv_rows(path, header_names)
    return {".json": _json_rows, ".parquet": _parquet_rows}.get(suffix(path), _jsonl_rows)(path)


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(MAX_ROW):  # unlike str.splitlines, this does not split at U+2028
        if len(line) == MAX_ROW:
            raise UserError(f"{path} has a line of over {MAX_ROW:,} characters. Split it, or save it as plain text")
        yield line.removeprefix("\ufeff")  # files that were joined keep a BOM each


def _jsonl_rows(path: Path) -> Iterator[Row]:
    with _open(path) as file:
        for number, line in enumerate(_lines(file, path), start=1):
            if line.strip():
                where = f"{path}, line {number}"
                try:
                    value = json.loads(line)
                except json.JSONDecodeError as error:
                    value = UserError(f"{where}: broken JSON ({error.msg}, column {error.colno}): {excerpt(line)}")
                yield Row(where, value)


def _json_rows(path: Path) -> Iterator[Row]:
    """The items of one array, or values in a row as in JSONL, parsed without holding the whole file."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\ufeff]*")
    with _open(path) as file:
        text, position, line, in_array = "", 0, 1, False
        while True:
            start = gap.match(text, position).end()  # type: ignore[union-attr]
            if text[start : start + 1] == ("]" if in_array else "["):
                in_array, end = not in_array, start + 1
            else:
                try:
                    value, end = decoder.raw_decode(text, start)
                except json.JSONDecodeError as error:
                    # A value that the buffer cuts off fails near the buffer's end, or at an open quote.
                    cut_off = error.pos > len(text) - 10 or error.msg.startswith("Unterminated")
                    if cut_off and len(text) - start < MAX_ROW and (more := file.read(max(BLOCK, len(text) - start))):
                        text, position = text[position:] + more, 0
                        continue
                    if start == len(text) and not in_array:
                        return
                    line += text.count("\n", position, error.pos)
                    near = excerpt(text[max(start, error.pos - 40) : error.pos + 40])
                    raise UserError(f"{path}, line {line}: broken JSON ({error.msg}): {near}") from error
                if type(value) in (int, float) and end > len(text) - 3 and (more := file.read(BLOCK)):
                    text, position = text[position:] + more, 0  # a number that is cut off still parses
                    continue
                first_line = line + text.count("\n", position, start)
                yield Row(f"{path}, line {first_line}", value)
            line, position = line + text.count("\n", position, end), end


def _quotes_are_text(path: Path) -> bool:
    """Many TSV files quote nothing, which shows in quotes that enclose no cell."""
    widths, stray = set(), False
    with _open(path) as file:
        for line in filter(str.strip, _lines(file, path)):
            cells = line.rstrip("\t\n").split("\t")
            widths.add(len(cells))
            for cell in (cell for cell in cells if cell[:1] == '"' and not re.fullmatch('("[^"]*")+', cell)):
                stray = True
                if not re.fullmatch('("[^"]*")*"[^"]*', cell):  # not even the start of a cell of several lines
                    return True
    # The lines of one quoted cell would not all look like whole rows.
    return stray and len(widths) == 1 and 1 not in widths


def _separator(path: Path, lines: list[str], headerless: bool) -> str:
    """A header's words hold no separator, so it shows the file's. Without one, only the rows together can."""
    if "\t" in lines[0] and suffix(path) == ".tsv":
        return "\t"
    marks = "\t,;|" if suffix(path) == ".tsv" else ",;\t|"
    rows = [row for row in re.sub('"[^"]*"', '""', "".join(lines)).splitlines() if row.strip()]
    steady = [mark for mark in marks if mark in rows[0] and len({row.count(mark) for row in rows[:-1] or rows}) == 1]
    if headerless and len(steady) > 1:
        raise UserError(
            f"{path} has no header, and its separator may be {' or '.join(map(repr, steady))}. Add a header"
        )
    return steady[0] if headerless and steady else max(marks, key=rows[0].count)


def _csv_rows(path: Path, header_names: Set[str] | None) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW)
    with _open(path) as file:
        lines = list(itertools.islice(filter(str.strip, _lines(file, path)), 100)) or [","]
    first = lines[lines[0].lower().startswith("sep=") and len(lines) > 1]  # Excel's hint may come before it
    names = {name.strip(' "\n') for name in re.split("[\t,;|]", first.lower())}
    headerless = header_names is not None and header_names.isdisjoint(names)
    separator = _separator(path, lines, headerless)
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and _quotes_are_text(path) else csv.QUOTE_MINIMAL
    padded = f"{separator} " in re.sub('"[^"]*"', '""', first)  # under `id, text`, such a space is layout
    with _open(path) as file:
        reader = csv.reader(
            _lines(file, path), delimiter=separator, quoting=quoting, skipinitialspace=padded, strict=True
        )
        header: list[str] = []
        where = f"{path}, line 1"
        try:
            for cells in reader:
                if not "".join(cells).strip() or (not header and cells[0].lower() == "sep="):  # Excel's hint
                    pass
                elif not header and headerless:
                    header = [str(number + 1) for number in range(len(cells))]
                    yield Row(where, dict(zip(header, cells, strict=True)))
                elif not header:
                    header = [cell.strip() for cell in cells]
                    if any(name and header.count(name) > 1 for name in header):
                        raise UserError(f"{where}: the header names a column twice: {excerpt(header)}")
                elif any(cells[len(header) :]):
                    problem = f"{len(cells)} cells under the header {excerpt(header)}"
                    yield Row(where, UserError(f"{where}: {problem}. Put quotes around text with {separator!r}"))
                else:
                    yield Row(where, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")))
                where = f"{path}, line {reader.line_num + 1}"
        except csv.Error as error:
            raise UserError(f'{where}: broken quoting ({error}). Quote the cell, and write " as "" in it') from error


def _parquet_rows(path: Path) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"{path}: reading Parquet needs `pip install pyarrow`") from error
    with _open(path, "rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(batch_size=256, use_threads=False)
            for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield Row(f"{path}, row {number}", fields)
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{path} is not a readable Parquet file: {error}") from error
