"""The rows of a table in any format. Every error names the file and line."""

import itertools
import json
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from common import finding
from common.console import UserError, excerpt
from common.finding import TABLES, UTF8, suffix
from common.tables import grids, json_rows, workbooks

_USUAL_FIELDS = {
    *("text", "messages", "conversations", "conversation", "chosen", "rejected", "source", "target"),
    *("instruction", "prompt", "question", "query", "input", "output", "response", "answer", "completion"),
    *("choices", "context", "continuation", "goal"),
}
_BATCH = 256  # rows of Parquet or Arrow that are held at a time
# Arrow gives all objects of a column the same keys, and fills in null where an object lacked one. The fields below
# hold tools, calls and results, which the model sees as JSON. Their nulls are dropped, or the model would learn them.
_SHOWN_AS_JSON = {"tools", "functions", "tool_calls", "function_call", "arguments", "content", "value"}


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


def read_rows(
    path: Path,
    header_names: Set[str] | None = None,
    encoding: str = UTF8,
    fields: Set[str] = frozenset(),
    quotes: bool | None = None,
    former: bool = False,
) -> Iterator[Row]:
    """The rows of a table, without the blank ones.

    A CSV or a sheet has no header if it has none of `header_names`. `fields` are the field names that the user set.
    These and the usual field names tell a header from a title, and a row from an object that wraps rows.
    `former` reads as the earlier releases did, for a run that one of them began.
    """
    kind = suffix(path)
    if kind not in TABLES:
        raise UserError(f"{path}: expected a table, named {', '.join(sorted(TABLES))}. If it is one, rename it")
    known = _USUAL_FIELDS | {name.lower() for name in fields} if header_names is None else header_names
    reading = grids.Reading(known, header_names is not None, former)
    if kind in (".csv", ".tsv"):
        rows = grids.read_csv(path, encoding, reading, quotes)
    elif kind == ".xlsx":
        rows = workbooks.read(path, reading)
    elif kind == ".json":
        rows = json_rows.read(path, encoding, known)
    elif kind in (".jsonl", ".ndjson"):
        rows = json_rows.read_lines(path, encoding)
    else:
        rows = _read_arrow(path)
    return (Row(where, value, path.parent) for where, value in rows)


def _read_arrow(path: Path) -> Iterator[tuple[str, Any]]:
    pyarrow = finding.library("pyarrow", path)
    kind = "Parquet" if suffix(path) == ".parquet" else "Arrow"
    numbers = itertools.count(1)
    with finding.open_file(path) as file, finding.open_file(path) as start:
        try:
            if kind == "Parquet":
                table = finding.library("pyarrow.parquet", path).ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = table.iter_batches(batch_size=_BATCH, use_threads=False)
            elif start.read(6) == b"ARROW1":  # pandas writes the file format, and `datasets` the stream format
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                types = {column.name: column.type for column in batch.schema}
                for first in range(0, len(batch), _BATCH):
                    for row in batch.slice(first, _BATCH).to_pylist():
                        fields = {name: _as_written(row[name], types[name], name) for name in row}
                        yield f"{path}, row {next(numbers)}", fields
        except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
            raise UserError(f"{path} is not a readable {kind} file: {error}") from error


def _as_written(value: Any, kind: Any, name: str = "", drop_nulls: bool = False) -> Any:
    """A value of the Arrow type `kind`, as it was before it was stored in the field `name`."""
    drop_nulls = drop_nulls or name.lower() in _SHOWN_AS_JSON
    if isinstance(value, str):  # `datasets` stores objects whose keys vary as JSON
        return json.loads(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    if isinstance(value, dict) and hasattr(kind, "field"):
        kept = {key: item for key, item in value.items() if item is not None or not drop_nulls}
        return {key: _as_written(item, kind.field(key).type, key, drop_nulls) for key, item in kept.items()}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map, which comes as pairs
        return {key: _as_written(item, kind.item_type, drop_nulls=drop_nulls) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type, drop_nulls=drop_nulls) for item in value]
    return value
