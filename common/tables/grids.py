"""CSV and TSV files, and what they share with a workbook's sheets: from a grid of cells to rows with named fields."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any, NamedTuple

from common import finding
from common.console import UserError, excerpt
from common.settings import FileSettings

SEARCHED = 30  # rows in which a header is looked for
_NO_SEPARATOR = "\x1f"  # for a table of one column. It is ASCII's own separator, which no text holds
_ESCAPED = re.compile(r'"[^"]*(""[^"]*)+"')  # a quoted cell with a doubled quote
_NEEDS_QUOTES = ('"\t\n', '"\t\n,', '"\t\n;')  # in a TSV file's cell, for Python and for Excel in its two locales

Grid = Iterator[tuple[str, list[str] | UserError]]  # each row's place, and its cells or what is wrong with them
Rows = Iterator[tuple[str, dict[str, str] | UserError]]


class Reading(NamedTuple):
    known: Set[str]  # the names that tell a header
    optional: bool  # a table without any of them has no header
    former: bool  # as the earlier releases read


def find_header(rows: list[list[str]], reading: Reading) -> int | None:
    """The header's index in `rows`, counting blank rows too. None if no row stands out by its known names."""
    counts = [len(reading.known & {cell.strip().lower() for cell in cells}) for cells in rows]
    if not any(counts):
        return None
    place = counts.index(max(counts))
    widths = [width for width in map(_filled, rows[:place]) if width]
    if not widths:
        return place
    after_gap = not _filled(rows[place - 1])
    if any(counts[:place]):  # either the header came earlier, or a note such as `Source,survey`
        first = next(number for number, count in enumerate(counts) if count)
        return place if after_gap else find_header(rows[: first + 1], reading)
    # One name alone may be data, as in a dictionary, so then the rows above must look like a title.
    like_title = max(widths) < _filled(rows[place]) or (after_gap and not reading.optional)
    return place if counts[place] > 1 or like_title else None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def notice_title(where: str, above: list[list[str]]) -> None:
    if texts := [cell.strip() for cells in above for cell in cells if cell.strip()]:
        finding.notice_once(f"{where} is the header. What stands above it is left out: {excerpt(texts)}")


def named(grid: Grid, reading: Reading, has_header: bool, advice: str) -> Rows:
    """Without a header, columns are called 1, 2 and so on."""
    header: list[str] = []
    unnamed: list[int] = []
    known = frozenset() if reading.former else reading.known
    for where, cells in grid:
        if isinstance(cells, UserError):
            yield where, cells
        elif not "".join(cells).strip():
            continue
        elif not header and has_header:
            header = [cell.strip() for cell in cells]
            counts = Counter(name.lower() if name.lower() in known else name for name in header if name)
            if max(counts.values()) > 1:
                raise UserError(f"{where}: the header names a column twice: {excerpt(header)}")
            first = header.index(next(filter(None, header)))  # before it stands pandas' index, which has no name
            unnamed = [column for column in range(first, len(header)) if not (header[column] or reading.former)]
        elif not header:
            header = [str(number + 1) for number in range(len(cells))]
            yield where, dict(zip(header, cells, strict=True))
        elif has_header and cells == header and len(header) > 1:  # files that were joined keep a header each
            finding.notice_once(f"{where} repeats the header, and is left out")
        else:
            cells += [""] * (len(header) - len(cells))
            if stray := "".join([*(cells[column] for column in unnamed), *cells[len(header) :]]).strip():
                title = ". If the first row is a title, remove it" if _filled(header) == 1 else ""
                problem = f"{excerpt(stray)} stands under no name of the header {excerpt(header)}"
                yield where, UserError(f"{where}: {problem}. {advice}{title}")
            else:
                yield where, dict(zip(header, cells, strict=False))


def read_csv(path: Path, cfg: FileSettings, reading: Reading) -> Rows:
    csv.field_size_limit(finding.MAX_ROW)
    lines = list(itertools.islice(finding.read_lines(path, cfg.encoding), 200))
    if lines and re.fullmatch(r"```\w*\s*", lines[0]):
        raise UserError(f"{path}, line 1: ``` is Markdown's code fence. Remove it, and the one at the end")
    skipped = 1 if lines and lines[0].lower().startswith("sep=") else 0  # Excel's hint
    top = []
    for line in lines[skipped : skipped + SEARCHED]:  # a title need not have the table's separator
        top.append([cell.strip(' "\n') for cell in line.split(_separator(path, [line]))])
        if line.count('"') % 2:  # the lines that follow may lie within a cell
            break
    place = find_header(top, reading)
    if place:
        skipped += place
        notice_title(f"{path}, line {skipped + 1}", top[:place])

    has_header = place is not None or not reading.optional
    lines = [line for line in lines[skipped:] if line.strip()][:100] or [","]
    separator = _separator(path, lines[:1] if has_header else lines, has_header)
    if place is not None and separator not in lines[0] and separator != "\t":
        separator = _NO_SEPARATOR  # where `;` separates, a spreadsheet saves commas without quotes
    padded = f"{separator} " in _without_quoted(lines[0])  # as under the header `id, text`

    def body() -> Iterator[str]:
        return itertools.islice(finding.read_lines(path, cfg.encoding), skipped, None)

    if (quotes := cfg.quotes) is None:
        quotes = separator != "\t" or _is_quoted(path, body, skipped)
    quotechar = '"' if quotes else None
    reader = csv.reader(body(), delimiter=separator, quotechar=quotechar, skipinitialspace=padded, strict=True)
    advice = f"Name its column, or put quotes around text with {separator!r}"
    yield from named(_grid(path, reader, skipped), reading, has_header, advice)


def _grid(path: Path, reader: Any, skipped: int) -> Grid:
    where = f"{path}, line {skipped + 1}"
    try:
        for cells in reader:
            yield where, cells
            where = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise finding.too_long(where) from error
        advice = 'Quote the cell, and write " as "" in it. If the file quotes nothing, give --quotes=False'
        raise UserError(f"{where}: broken quoting ({error}). {advice}") from error


def _without_quoted(text: str) -> str:
    return re.sub('"[^"]*"', '""', text)


def _separator(path: Path, lines: list[str], is_header: bool = True) -> str:
    """A header alone shows the separator, as column names hold none. Of several rows, each has it equally often."""
    is_tsv = finding.suffix(path) == ".tsv"
    if is_tsv and "\t" in lines[0]:
        return "\t"
    marks = "\t,;|" if is_tsv else ",;\t|"
    rows = [row for row in _without_quoted("".join(lines)).split("\n") if row.strip()] or [""]
    whole_rows = rows[:-1] or rows  # the last may be cut within a cell
    steady = [mark for mark in marks if mark in rows[0] and len({row.count(mark) for row in whole_rows}) == 1]
    if is_header or not steady:
        return max(marks, key=rows[0].count)
    if len(steady) > 1:
        options = " or ".join(map(repr, steady))
        raise UserError(f"{path} has no header, and its separator may be {options}. Add a header")
    return steady[0]


def _is_quoted(path: Path, lines: Callable[[], Iterator[str]], skipped: int) -> bool:
    """Some TSV files quote cells as CSV does, and others quote nothing. If both readings fit, or neither, stop."""
    if not any(line.startswith('"') or '\t"' in line for line in lines()):
        return True  # the two readings are the same
    width, misfit, unclosed, escaped, other = 0, 0, 0, 0, 0
    for number, line in enumerate(lines(), start=skipped + 1):
        cells = line.removesuffix("\n").split("\t")
        if line.strip():
            width = width or len(cells)
        if '"' in line and not line.rstrip("\t\n").count("\t") < width <= len(cells):
            misfit = misfit or number
        for cell in cells:
            if _ESCAPED.fullmatch(cell):
                escaped += 1
            elif '"' in cell:
                other += 1
            if cell.startswith('"') and cell.count('"') % 2:
                unclosed = unclosed or number
    fits_bare = not misfit and (not escaped or escaped < other)  # in a large file, a few texts look escaped by chance
    fits_quoted = _is_written_by_csv(lines(), lines())
    if fits_quoted and not (fits_bare and unclosed and width > 1):  # only an unclosed cell makes the rows differ
        return True
    if fits_bare and not fits_quoted:
        return False
    first = next(number for number, line in enumerate(lines(), start=skipped + 1) if '"' in line)
    raise UserError(
        f'{path}, line {unclosed or misfit or first}: a " may quote a cell here, or be part of the text. '
        "Give --quotes=True if cells are quoted as in CSV, or else --quotes=False"
    )


def _is_written_by_csv(lines: Iterator[str], again: Iterator[str]) -> bool:
    """Whether the lines are what a usual writer makes of their cells. It quotes all text, or what needs it."""
    reader = csv.reader(lines, delimiter="\t", strict=True)
    width, taken, quotes_all, writers = 0, 0, False, list(_NEEDS_QUOTES)
    try:
        for cells in reader:
            text = "".join(itertools.islice(again, reader.line_num - taken)).removesuffix("\n")
            taken = reader.line_num
            if not "".join(cells).strip() and "\n" not in text:
                continue
            if not width:
                width = len(cells)
                quotes_all = all(f'"{cell}"' in text for cell in cells if re.search(r"[^\d.]", cell))  # but numbers
            if not quotes_all:
                writers = [marks for marks in writers if _written(cells, marks) == text]
            if not writers or (len(cells) != width and '"' in text):
                return False
    except csv.Error:
        return False
    return True


def _written(cells: list[str], marks: str) -> str:
    """The line of a writer that quotes each cell with one of `marks`."""
    quoted = ('"' + cell.replace('"', '""') + '"' if set(marks) & set(cell) else cell for cell in cells)
    return "\t".join(quoted)
