"""Excel workbooks. A cell is read as the text that its owner sees."""

import datetime
import itertools
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from common import finding, upgrade
from common.console import UserError, library
from common.tables import grids

_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError, TypeError)  # openpyxl passes them on
# The parts of a number format: quoted or escaped text, a gap, a colour or currency, an exponent, and any other sign.
_PART = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|(?i:general)|E\+0+|.')
_DIGITS = ("0", "#", "?")


def read(path: Path, reading: grids.Reading) -> grids.Rows:
    """All visible sheets with a known column, or else the only sheet."""
    openpyxl = library("openpyxl", "xlsx", f"reading {path}")
    with finding.open_file(path) as file, finding.open_file(path) as again:
        try:
            with warnings.catch_warnings(action="ignore"):  # of styles and drawings, which are not read
                results = openpyxl.load_workbook(file, read_only=True, data_only=True)
                formulas = openpyxl.load_workbook(again, read_only=True)
            sheets: dict[str, tuple[int | None, grids.Grid]] = {}  # the header's row, and the grid from there on
            for sheet in results.worksheets:
                grid = _grid(path, sheet, formulas[sheet.title], reading.former)
                start = list(itertools.islice(grid, grids.SEARCHED))
                top = [cells if isinstance(cells, list) else [] for _, cells in start]
                if len(start) < grids.SEARCHED and not any(map(any, top)):
                    continue
                if sheet.sheet_state != "visible":
                    finding.notice_once(f"{path}: the sheet '{sheet.title}' is hidden, and is left out")
                    continue
                place = grids.find_header(top, reading)
                if place:
                    grids.notice_title(start[place][0], top[:place])
                sheets[sheet.title] = place, itertools.chain(start[place:], grid)
            has_header = {title: place is not None for title, (place, _) in sheets.items()}
            for title in _chosen(path, has_header, reading.former):
                _, grid = sheets[title]
                yield from grids.named(
                    grid, reading, has_header[title] or not reading.optional, "Give each column a name"
                )
        except _DAMAGE as error:
            raise UserError(f"{path} is not a readable Excel workbook: {error}. Save it again as .xlsx") from error


def _chosen(path: Path, has_header: dict[str, bool], former: bool) -> list[str]:
    if len(has_header) < 2:
        return list(has_header)
    chosen = [title for title in has_header if has_header[title]]
    if not chosen:
        raise UserError(f"{path}: none of the sheets {list(has_header)} has a known column. Name the columns to read")
    if len({finding.split_named(title) or "train" for title in chosen}) > 1 and not former:
        raise UserError(f"{path}: the sheets {chosen} are splits. Save each as a file, in one folder")
    others = [title for title in has_header if title not in chosen]
    left_out = f". {others} have no known column, and are left out" if others else ""
    finding.notice_once(f"{path}: reading the sheets {chosen}{left_out}")
    return chosen


def _grid(path: Path, results: Any, formulas: Any, former: bool) -> grids.Grid:
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # some writers state a wrong size, which would cut the sheet short
    merges = {} if former else _merges(results)
    merged: dict[int, tuple[int, str]] = {}  # by column: the last row that a merged cell covers, and its text
    for number, (cells, written) in enumerate(zip(results.rows, formulas.rows, strict=True), start=1):
        where = f"{path}, sheet '{results.title}', row {number}"
        try:
            texts = list(map(_text, cells, written, itertools.repeat(former)))
        except UserError as error:
            yield where, UserError(f"{where}: {error}")
            continue
        for column, (last, text) in merged.items():
            if number <= last and any(texts):  # merging may also just make one row taller
                texts += [""] * (column + 1 - len(texts))
                texts[column] = text
        merged |= {column: (last, texts[column]) for column, last in merges.get(number, []) if column < len(texts)}
        yield where, texts


def _merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By their first row, the column and the last row of merged cells. openpyxl omits them when it streams a sheet."""
    from openpyxl.utils import range_boundaries  # type: ignore[import-untyped]

    merges = defaultdict(list)
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first, _, last = range_boundaries(element.get("ref"))
                merges[first].append((column - 1, last))
            element.clear()
    return merges


def _text(cell: Any, written: Any, former: bool) -> str:
    value = cell.value
    if cell.data_type == "e":
        raise UserError(f"the cell {cell.coordinate} holds the error {value}. Mend it")
    if written.data_type == "f" and value is None and cell.data_type == "n":
        raise UserError(f"the formula in {written.coordinate} has no stored result. Open the file in Excel and save it")
    if value is None:
        return ""
    if isinstance(value, str):
        value = re.sub("_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), value)  # a control character
        return re.sub("\r\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if former:
            return upgrade.former_number(value, cell.number_format)
        if (text := shown(value, cell.number_format)) is None:
            problem = f"the cell {cell.coordinate} has the number format {cell.number_format}, which flatlm cannot show"
            raise UserError(f"{problem}. Save the sheet as CSV, which holds what you see")
        return text
    # How Excel shows a date depends on the computer's region, so dates are in ISO form.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, datetime.datetime | datetime.time) and "s" not in cell.number_format.lower() and not former:
        return str(value).removesuffix(":00")
    return str(value)


def shown(value: float, number_format: str) -> str | None:
    """A number as Excel shows it in English (ECMA-376, 18.8.31). None for fractions and conditions."""
    sections: list[list[str]] = [[]]  # for positive numbers, negative ones and zero
    for part in _PART.findall(number_format):
        if part == ";":
            sections.append([])
        else:
            sections[-1].append(part)
    index = 1 if value < 0 else 2 if value == 0 else 0
    parts = sections[index] if index < len(sections) else sections[0]
    sign = "-" if value < 0 and len(sections) == 1 else ""
    if any(re.match(r"[/Ee]$|\[(<|>|=|DBNum)", part) for section in sections for part in section):
        return None
    general = str(abs(value)) if isinstance(value, int) else f"{abs(value):.15g}"  # Excel's own precision
    texts = [general if part.lower() in ("general", "@") else _literal(part) for part in parts]
    slots = [i for i, part in enumerate(parts) if part in _DIGITS]
    if not slots:
        return sign + "".join(texts).strip()

    point = parts.index(".") if "." in parts else len(parts)
    whole_slots, decimal_slots = [i for i in slots if i < point], [i for i in slots if i > point]
    number = Decimal(general) * 100 ** parts.count("%")
    if exponent := next((i for i, part in enumerate(parts) if part.startswith("E+")), None):
        if len(whole_slots) != 1:
            return None
        power = Decimal(f"{number:.{len(decimal_slots)}e}").adjusted() if number else 0
        number, texts[exponent] = number.scaleb(-power), f"E{power:+0{len(parts[exponent]) - 1}}"
    commas = [i for i, part in enumerate(parts) if part == "," and i > slots[0]]
    number /= 1000 ** sum(i > slots[-1] for i in commas)  # a comma after the digits counts in thousands
    number = number.scaleb(len(decimal_slots)).to_integral_value(ROUND_HALF_UP).scaleb(-len(decimal_slots))
    whole, _, decimals = f"{number:.{len(decimal_slots)}f}".partition(".")
    whole = whole.lstrip("0").zfill(sum(parts[i] == "0" for i in whole_slots))
    decimals = decimals.rstrip("0").ljust(sum(parts[i] == "0" for i in decimal_slots), "0")
    if whole and any(i < slots[-1] for i in commas):
        whole = re.sub(r"\B(?=(\d{3})+$)", ",", whole)

    for i in slots + commas:
        texts[i] = ""
    for i in reversed(whole_slots[1:]):  # text may stand between the digits, as in 00000-0000
        whole, texts[i] = whole[:-1], whole[-1:]
    first = whole_slots[0] if whole_slots else point
    texts[first] = whole + texts[first]
    for i, digit in zip(decimal_slots, decimals, strict=False):
        texts[i] = digit
    return (sign if number else "") + "".join(texts).strip()


def _literal(part: str) -> str:
    if part.startswith("[$"):  # a currency and its locale, as in [$€-407]
        return part[2:-1].partition("-")[0]
    if part[0] in "[_*":
        return ""
    return part[1:-1] if part[0] == '"' else part.removeprefix("\\")
