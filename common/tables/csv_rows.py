"""CSV and TSV files: where the header is, and which separator and quoting they use."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common import finding
from common.console import UserError
from common.tables import headers, tsv_quotes
from common.tables.headers import Names


class _Layout(NamedTuple):
    skipped: int  # lines above the table
    has_header: bool
    separator: str
    padded: bool  # a space after the separator is not part of the cell, as under the header `id, text`
    quoted: bool


def read(path: Path, encoding: str, names: Names) -> Iterator[tuple[str, Any]]:
    layout = _layout(path, encoding, names)
    advice = f"Put quotes around text with {layout.separator!r}"
    yield from headers.named(_grid(path, encoding, layout), layout.has_header, advice)


def quoting_has_changed(path: Path, encoding: str, names: Names) -> bool:
    """Whether flatlm 0.1 read this file's quotes the other way, so that tokens which it cached are wrong."""
    layout = _layout(path, encoding, names)
    if layout.separator != "\t":
        return False
    return layout.quoted != tsv_quotes.looked_quoted(finding.read_lines(path, encoding))


def _grid(path: Path, encoding: str, layout: _Layout) -> Iterator[tuple[str, list[str]]]:
    lines = itertools.islice(finding.read_lines(path, encoding), layout.skipped, None)
    quoting: Any = csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=layout.separator, quoting=quoting, skipinitialspace=layout.padded, strict=True)
    where = f"{path}, line {layout.skipped + 1}"
    try:
        for cells in reader:
            yield where, cells
            where = f"{path}, line {layout.skipped + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise finding.too_long(where) from error
        raise UserError(f'{where}: broken quoting ({error}). Quote the cell, and write " as "" in it') from error


def _layout(path: Path, encoding: str, names: Names) -> _Layout:
    csv.field_size_limit(finding.MAX_ROW)
    lines = list(itertools.islice(finding.read_lines(path, encoding), 200))
    if lines and re.fullmatch(r"```\w*\s*", lines[0]):
        raise UserError(f"{path}, line 1: ``` is Markdown's code fence. Remove it, and the one at the end")
    skipped = 1 if lines and lines[0].lower().startswith("sep=") else 0  # Excel's hint
    top = _top_rows(path, lines[skipped:])
    place = headers.find_header(top, names)
    if place is not None:
        skipped += place
        headers.notice_title(f"{path}, line {skipped + 1}", top[:place])
    has_header = place is not None or not names.optional
    lines = [line for line in lines[skipped:] if line.strip()][:100] or [","]
    separator = _separator(path, lines, has_header)
    padded = f"{separator} " in _without_quoted(lines[0])
    quoted = separator != "\t" or tsv_quotes.is_quoted(path, encoding, skipped)
    return _Layout(skipped, has_header, separator, padded, quoted)


def _top_rows(path: Path, lines: list[str]) -> list[list[str]]:
    """The first lines as cells. Each is split at its own separator, since a title need not have the table's."""
    rows = []
    for line in lines[: headers.SEARCHED]:
        cells = line.split(_separator(path, [line], has_header=True)) if line.strip() else []
        rows.append([cell.strip(' "\n') for cell in cells])
        if line.count('"') % 2:  # the lines that follow may lie within a cell
            break
    return rows


def _without_quoted(text: str) -> str:
    return re.sub('"[^"]*"', '""', text)


def _separator(path: Path, lines: list[str], has_header: bool) -> str:
    """The file's separator. A header shows it, as column names hold none. Without a header, the rows are compared."""
    is_tsv = finding.suffix(path) == ".tsv"
    if is_tsv and "\t" in lines[0]:
        return "\t"
    marks = "\t,;|" if is_tsv else ",;\t|"
    rows = [row for row in _without_quoted("".join(lines)).split("\n") if row.strip()]
    whole_rows = rows[:-1] or rows  # the last may be cut within a cell
    steady = [mark for mark in marks if mark in rows[0] and len({row.count(mark) for row in whole_rows}) == 1]
    if has_header or not steady:
        return max(marks, key=rows[0].count)
    if len(steady) > 1:
        options = " or ".join(map(repr, steady))
        raise UserError(f"{path} has no header, and its separator may be {options}. Add a header")
    return steady[0]
