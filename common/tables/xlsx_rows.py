"""Excel workbooks. Cells are read as text, as they would be from a CSV file."""

import datetime
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import finding
from common.console import UserError
from common.finding import split_named
from common.tables import headers
from common.tables.headers import Names

_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError, TypeError)  # openpyxl passes them on


def read(path: Path, names: Names) -> Iterator[tuple[str, Any]]:
    openpyxl = finding.library("openpyxl", path)
    with finding.open_file(path) as file, finding.open_file(path) as again:
        try:
            with warnings.catch_warnings(action="ignore"):  # of styles and drawings, which are not read
                results = openpyxl.load_workbook(file, read_only=True, data_only=True)
                formulas = openpyxl.load_workbook(again, read_only=True)
            for title, place in _choose_sheets(path, results, formulas, names).items():
                grid = itertools.islice(_grid(path, results[title], formulas[title]), place, None)
                has_header = place is not None or not names.optional
                yield from headers.named(grid, has_header, "Give each column a name")
        except _DAMAGE as error:
            raise UserError(f"{path} is not a readable Excel workbook: {error}. Save it again as .xlsx") from error


def _choose_sheets(path: Path, results: Any, formulas: Any, names: Names) -> dict[str, int | None]:
    """The sheets to read, each with its header's row: all sheets with a known column, or else the only sheet."""
    places: dict[str, int | None] = {}
    for sheet in results.worksheets:
        grid = _grid(path, sheet, formulas[sheet.title])
        top = [cells if isinstance(cells, list) else [] for _, cells in itertools.islice(grid, headers.SEARCHED)]
        if not any(map(headers.filled, top)) and not any(cells for _, cells in grid):
            continue
        if sheet.sheet_state != "visible":
            headers.notice_once(f"{path}: the sheet '{sheet.title}' is hidden, and is left out")
            continue
        places[sheet.title] = place = headers.find_header(top, names)
        if place:
            headers.notice_title(f"{path}, sheet '{sheet.title}', row {place + 1}", top[:place])
    if len(places) < 2:
        return places
    chosen: dict[str, int | None] = {title: place for title, place in places.items() if place is not None}
    if not chosen:
        raise UserError(f"{path}: none of the sheets {list(places)} has a known column. Name the columns to read")
    if len({split_named(title) for title in chosen} - {None}) > 1:
        raise UserError(f"{path}: the sheets {list(chosen)} are splits. Save each as a file, in one folder")
    others = [title for title in places if title not in chosen]
    left_out = f". {others} have no known column, and are left out" if others else ""
    headers.notice_once(f"{path}: reading the sheets {list(chosen)}{left_out}")
    return chosen


def _grid(path: Path, results: Any, formulas: Any) -> Iterator[tuple[str, list[str] | UserError]]:
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # some writers state a wrong size, which would cut the sheet short
    for number, (cells, written) in enumerate(zip(results.rows, formulas.rows, strict=True), start=1):
        where = f"{path}, sheet '{results.title}', row {number}"
        problem = next(filter(None, map(_problem, cells, written)), None)
        yield where, UserError(f"{where}: {problem}") if problem else [_text(cell) for cell in cells]


def _problem(cell: Any, written: Any) -> str | None:
    if cell.data_type == "e":
        return f"the cell {cell.coordinate} holds the error {cell.value}. Mend it"
    if written.data_type == "f" and cell.value is None and cell.data_type == "n":
        return f"the formula in {written.coordinate} has no stored result. Open the file in Excel and save it"
    return None


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        value = re.sub("_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), value)  # a control character
        return re.sub("\r\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _number(value: float, shown_as: str) -> str:
    """A number in full, whatever rounding or currency is shown. Only percent signs and leading zeros are kept."""
    if shown_as.endswith("%"):
        return f"{value * 100:.15g}%"
    text = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel's own precision
    return text.zfill(len(shown_as)) if re.fullmatch("0+", shown_as) else text
