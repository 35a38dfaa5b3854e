"""The rows of a table in any format. Every error names the file and line."""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from common.console import UserError, excerpt
from common.finding import TABLES, UTF8, suffix
from common.tables import arrow_rows, csv_rows, json_rows, xlsx_rows
from common.tables.headers import Names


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
    path: Path, header_names: Set[str] | None = None, encoding: str = UTF8, fields: Set[str] = frozenset()
) -> Iterator[Row]:
    """The rows of a table, without the blank ones.

    A CSV or a sheet has no header if it has none of `header_names`. `fields` are the field names that the user set.
    These and the usual field names tell a header from a title, and a row from an object that wraps rows.
    """
    kind = suffix(path)
    if kind not in TABLES:
        raise UserError(f"{path}: expected a table, named {', '.join(sorted(TABLES))}. If it is one, rename it")
    names = Names.of(header_names, fields)
    if kind in (".csv", ".tsv"):
        rows = csv_rows.read(path, encoding, names)
    elif kind == ".xlsx":
        rows = xlsx_rows.read(path, names)
    elif kind == ".json":
        rows = json_rows.read(path, encoding, names.known)
    elif kind in (".jsonl", ".ndjson"):
        rows = json_rows.read_lines(path, encoding)
    else:
        rows = arrow_rows.read(path)
    return (Row(where, value) for where, value in rows)
