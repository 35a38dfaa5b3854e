"""The rows that `data` names: of tables in any format, or from a function. Every error names the file and line."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from common import finding
from common.console import UserError, excerpt, library
from common.files import Json
from common.finding import TABLES, notice_once, suffix
from common.settings import FileSettings
from common.tables import grids, json_rows, workbooks

_USUAL_FIELDS = {
    *("text", "messages", "conversations", "conversation", "chosen", "rejected", "source", "target"),
    *("instruction", "prompt", "question", "query", "input", "output", "response", "answer", "completion"),
    *("choices", "context", "continuation", "goal", "input_ids"),
}
_DEFAULTS = FileSettings()
_BATCH = 256  # rows of Parquet or Arrow that are held at a time
# Arrow gives all objects of a column the same keys, and fills in null where an object lacked one. The fields below
# hold tools, calls and results, which the model sees as JSON. Their nulls are dropped, or the model would learn them.
_SHOWN_AS_JSON = {"tools", "functions", "tool_calls", "function_call", "arguments", "content", "value"}


def lowered(fields: dict) -> Json:
    return {str(name).strip().lower(): value for name, value in fields.items()}


class Row(NamedTuple):
    where: str  # the file and line
    value: Any  # usually a dict of fields; a UserError where the row cannot be parsed
    folder: Path = Path()  # of its file

    def fields(self) -> Json:
        if isinstance(self.value, UserError):
            raise self.value
        if not isinstance(self.value, dict):
            raise UserError(f"{self.where}: expected an object with named fields, found {excerpt(self.value)}")
        return self.value

    def lowered(self) -> Json:
        """The fields by their lower-case names. A row that is a text or a list has none."""
        return {} if isinstance(self.value, str | list) else lowered(self.fields())

    def get(self, name: str) -> Any:
        """A field, whatever the letter case of its name."""
        fields = self.fields()
        if name in fields:
            return fields[name]
        if name.lower() in (others := lowered(fields)):
            return others[name.lower()]
        raise UserError(f"{self.where}: no field '{name}'; it has {excerpt(list(fields), 200)}")

    def error(self, problem: object) -> UserError:
        return UserError(f"{self.where}: {problem}: {excerpt(self.value, 160)}")

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise self.error(error) from error


def read_rows(path: Path, cfg: FileSettings = _DEFAULTS, header_names: Set[str] | None = None) -> Iterator[Row]:
    """The rows of a table, without the blank ones.

    A CSV or a sheet has no header if it has none of `header_names`. The usual field names, and those that the user has
    set, tell a header from a title, and a row from an object that wraps rows.
    """
    kind = suffix(path)
    if kind not in TABLES:
        raise UserError(f"{path}: expected a table, named {', '.join(sorted(TABLES))}. If it is one, rename it")
    given = {value.lower() for name, value in vars(cfg).items() if name.endswith("_field") and value}
    known = _USUAL_FIELDS | given if header_names is None else header_names
    reading = grids.Reading(known, header_names is not None, cfg.is_former)
    if kind in (".csv", ".tsv"):
        rows = grids.read_csv(path, cfg, reading)
    elif kind == ".xlsx":
        rows = workbooks.read(path, reading)
    elif kind == ".json":
        rows = json_rows.read(path, cfg.encoding, known)
    elif kind in (".jsonl", ".ndjson"):
        rows = json_rows.read_lines(path, cfg.encoding)
    else:
        rows = _read_arrow(path)
    return (Row(where, value, path.parent) for where, value in rows)


def _read_arrow(path: Path) -> Iterator[tuple[str, Any]]:
    pyarrow = library("pyarrow", "parquet", f"reading {path}")
    kind = "Parquet" if suffix(path) == ".parquet" else "Arrow"
    numbers = itertools.count(1)
    with finding.open_file(path) as file, finding.open_file(path) as start:
        try:
            if kind == "Parquet":
                from pyarrow.parquet import ParquetFile

                table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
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


RowSource = str | list[str] | Callable[[], Iterable[dict]] | None


@dataclass
class RowSettings(FileSettings):
    data: RowSource = None  # files, folders or globs of rows; in a config, also a function that returns rows
    val_data: RowSource = None  # validation rows, in place of val_fraction
    # the fraction of the rows to hold out; None: a fifth, up to 50 rows, and 2% of a large data set
    val_fraction: float | None = None
    # never train on a prompt that is validated on; None: on, but a resumed run keeps its choice
    split_by_prompt: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise UserError("no data: give --data=FILE, a folder or a glob, or a recipe from config/")


def rows_for(
    cfg: FileSettings, data: RowSource, split: finding.Split = "train", header_names: Set[str] | None = None
) -> Iterator[Row]:
    """The rows of files, or of a function in a config file. Where the files have splits, only `split` is read."""
    if callable(data):
        yield from (Row(f"{name_of(data)}, row {number}", row) for number, row in enumerate(data(), start=1))
        return
    paths, _, passed, report = files_of(cfg, data, split)
    if any(map(finding.is_table, paths)):
        named = set(map(Path, finding.as_list(data)))
        passed |= {path: "not a table" for path in paths if not finding.is_table(path) and path not in named}
    for text in filter(None, [report, finding.describe_passed(passed)]):
        notice_once(text)
    for path in paths:
        if path not in passed:
            yield from read_rows(path, cfg, header_names)


def files_of(cfg: FileSettings, data: str | list[str] | None, split: finding.Split) -> finding.Selection:
    """The files that `rows_for` reads. Those of `val_data` are not trained on, unless a resumed run began so."""
    val_data = cfg.values().get("val_data")
    if split != "train" or callable(val_data) or cfg.is_former:
        val_data = None
    return finding.files_for(cfg, finding.as_list(data), split, finding.as_list(val_data))


def repeatable(cfg: FileSettings, data: RowSource, split: finding.Split) -> Callable[[], Iterator[Row]]:
    """`rows_for`, to be read several times. A function is called only once, since it may shuffle."""
    if not callable(data):
        return lambda: rows_for(cfg, data, split)
    rows = list(rows_for(cfg, data, split))
    return lambda: iter(rows)


def validation_of(cfg: RowSettings) -> RowSource:
    """`val_data`, or else the validation rows that come with `data`. None leaves it to val_fraction."""
    if cfg.val_data:
        finding.refuse_val_fraction(cfg)
        return cfg.val_data
    if callable(cfg.data):  # a function may name another, as in common/recipes/arithmetic.py
        if not hasattr(cfg.data, "validation") or cfg.val_fraction == 0 or cfg.is_former or not cfg.split("train"):
            return None
        cfg.pass_over(cfg.given & {"val_fraction"}, f"{name_of(cfg.data)} comes with validation rows")
        return vars(cfg.data)["validation"]
    paths = files_of(cfg, cfg.data, "train").validation
    return [str(path) for path in paths if finding.is_table(path)] or None


def name_of(data: RowSource) -> str:
    return f"{data.__name__}()" if callable(data) else ", ".join(finding.as_list(data))
