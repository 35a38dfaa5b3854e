"""Parquet and Arrow files, a batch of rows at a time."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from common import finding
from common.console import UserError
from common.tables import json_rows

_BATCH = 256
# Arrow gives all objects of a column the same keys, and fills in null where an object lacked one. The fields below
# hold tools, calls and results, which the model sees as JSON. Their nulls are dropped, or the model would learn them.
_SHOWN_AS_JSON = {"tools", "functions", "tool_calls", "function_call", "arguments", "content", "value"}


def read(path: Path) -> Iterator[tuple[str, Any]]:
    pyarrow = finding.library("pyarrow", path)
    kind = "Parquet" if finding.suffix(path) == ".parquet" else "Arrow"
    numbers = itertools.count(1)
    with finding.open_file(path) as file:
        try:
            for batch in _batches(path, file):
                columns = [(column.name, column.type) for column in batch.schema]
                for start in range(0, len(batch), _BATCH):
                    for fields in batch.slice(start, _BATCH).to_pylist():
                        where = f"{path}, row {next(numbers)}"
                        yield where, _row(where, fields, columns)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise UserError(f"{path} is not a readable {kind} file: {error}") from error


def _batches(path: Path, file: IO[bytes]) -> Iterator[Any]:
    if finding.suffix(path) == ".parquet":
        table = finding.library("pyarrow.parquet", path).ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return table.iter_batches(batch_size=_BATCH, use_threads=False)
    ipc = finding.library("pyarrow.ipc", path)
    with finding.open_file(path) as start:
        if start.read(6) != b"ARROW1":  # `datasets` writes the stream format, and pandas the file format
            return iter(ipc.open_stream(file))
    reader = ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _row(where: str, fields: dict[str, Any], columns: list[tuple[str, Any]]) -> dict[str, Any] | UserError:
    if sum(len(value) for value in fields.values() if isinstance(value, str)) > finding.MAX_ROW:
        return finding.too_long(where)
    try:
        return {name: _as_written(fields[name], kind, name.lower() in _SHOWN_AS_JSON) for name, kind in columns}
    except ValueError as error:
        return UserError(f"{where}: {error}")


def _as_written(value: Any, kind: Any, drop_nulls: bool) -> Any:
    """A value of the Arrow type `kind`, as it was before it was stored."""
    if isinstance(value, str):  # `datasets` stores objects whose keys vary as JSON
        return json_rows.loads(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    if isinstance(value, dict) and hasattr(kind, "field"):
        kept = {key: item for key, item in value.items() if item is not None or not drop_nulls}
        return {
            key: _as_written(item, kind.field(key).type, drop_nulls or key.lower() in _SHOWN_AS_JSON)
            for key, item in kept.items()
        }
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map, which comes as pairs
        return {key: _as_written(item, kind.item_type, drop_nulls) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type, drop_nulls) for item in value]
    return value
