"""Whether a TSV file quotes its cells as CSV does, or quotes nothing. Both are common, and only the cells can tell."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from common import finding
from common.console import UserError

# What stays bare where a writer quotes all text: numbers, dates, truth values and gaps.
_NO_TEXT = re.compile(r"[-+\d.,:/ etz]*|na|nan|null|none|true|false|-?inf", re.IGNORECASE)


@dataclass
class _Signs:
    """The first line that shows each sign, and how often it is shown."""

    lines: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, sign: str, line: int) -> None:
        self.lines.setdefault(sign, line)
        self.counts[sign] = self.count(sign) + 1

    def count(self, sign: str) -> int:
        return self.counts.get(sign, 0)


def is_quoted(path: Path, encoding: str, skipped: int) -> bool:
    """Quoted if a CSV writer would have written it so. Where both readings fit, or neither, it is an error."""

    def lines() -> Iterator[tuple[int, str]]:
        return itertools.islice(enumerate(finding.read_lines(path, encoding), start=1), skipped, None)

    def unclear(line: int, problem: str) -> UserError:
        advice = 'Save it as CSV or JSONL, or quote each cell that has a " and write " as "" in it'
        return UserError(f"{path}, line {line}: {problem}. {advice}")

    if not any(line.startswith('"') or '\t"' in line for _, line in lines()):
        return True  # both readings are the same
    try:
        signs = _signs_as_quoted(lines())
    except csv.Error:
        signs = _signs_as_lines(lines())
        if signs.count("open cell"):
            raise unclear(signs.lines["open cell"], "a quoted cell of several lines, amid broken quoting") from None

    strays, doubled = signs.count("stray quote"), signs.count("doubled quote")
    if signs.count("cell of lines") and not signs.count("rows joined"):
        if not (strays and (signs.count("cell with tab") or signs.count("one column"))):
            return True
        raise unclear(
            signs.lines["cell of lines"], f'a quoted cell, but line {signs.lines["stray quote"]} has a bare "'
        )
    if signs.count("cell of lines"):
        raise unclear(signs.lines["rows joined"], f'a bare ", but line {signs.lines["cell of lines"]} quotes a cell')
    if strays > doubled or signs.count("rows joined"):  # in a large file, a few texts look quoted by chance
        return False
    if strays:
        raise unclear(signs.lines["stray quote"], f'a bare ", but line {signs.lines["doubled quote"]} quotes a cell')
    if doubled:
        return True
    if _has_needless_quotes(signs):
        return False
    if signs.count("cell or rows"):
        if signs.count("row") == 1:  # a table has more rows than one
            return False
        raise unclear(signs.lines["cell or rows"], 'the " may open a cell of several lines, or be part of the text')
    return True


def _has_needless_quotes(signs: _Signs) -> bool:
    """A writer quotes all text, or only what needs it. Excel also quotes each cell that has a comma."""
    if not signs.count("bare text"):
        return False
    return any(signs.count(f"quoted {mark}") and signs.count(f"bare {mark}") for mark in ("text", ",", ";"))


def _signs_as_quoted(lines: Iterator[tuple[int, str]]) -> _Signs:
    signs, width = _Signs(), 0
    taken: list[tuple[int, str]] = []  # the lines of the present row

    def remembered() -> Iterator[str]:
        for number, line in lines:
            taken.append((number, line))
            yield line

    for cells in csv.reader(remembered(), delimiter="\t", strict=True):
        number, written = taken[0][0], [line for _, line in taken if line.strip()]
        if written:
            width = width or len(cells)
            signs.add("row", number)
            _judge_cells(signs, number, cells, "".join(line for _, line in taken))
            if any("\t" in cell or "\n" in cell for cell in cells):
                _judge_shape(signs, number, cells, written, width)
        taken.clear()
    return signs


def _judge_cells(signs: _Signs, number: int, cells: list[str], written: str) -> None:
    position = 0
    for cell in cells:
        if "," in cell:
            mark = ","
        elif ";" in cell:
            mark = ";"
        else:
            mark = "text"
        if written.startswith('"', position):
            position += cell.count('"') + 2
            if '"' in cell:
                signs.add("doubled quote", number)
            elif cell and cell == cell.strip() and "\t" not in cell and "\n" not in cell:
                signs.add(f"quoted {mark}", number)
        elif '"' in cell:
            signs.add("stray quote", number)
        elif not _NO_TEXT.fullmatch(cell):
            for sign in {"bare text", f"bare {mark}"}:
                signs.add(sign, number)
        position += len(cell) + 1


def _judge_shape(signs: _Signs, number: int, cells: list[str], written: list[str], width: int) -> None:
    """For a row whose quotes enclose a tab or a line end, note which reading gives whole rows."""
    has_tab = any("\t" in cell for cell in cells)
    if width == 1:
        signs.add("one column", number)
    lines_fit = width > 1 and all(_fits(line, width) for line in written)
    if lines_fit and len(cells) != width:
        signs.add("rows joined", number)
    elif lines_fit or (has_tab and len(cells) != width):
        signs.add("cell or rows", number)
    else:
        signs.add("cell of lines", number)
        if has_tab:
            signs.add("cell with tab", number)


def _fits(line: str, width: int) -> bool:
    return line.rstrip("\t\n").count("\t") < width <= line.count("\t") + 1


def _signs_as_lines(lines: Iterable[tuple[int, str]]) -> _Signs:
    """The signs in a file that cannot be read as quoted. It may still be a quoted file that is damaged."""
    signs, width, opened = _Signs(), 0, 0
    for number, line in lines:
        if not line.strip():
            continue
        cells = line.removesuffix("\n").split("\t")
        width = width or len(cells)
        opens = _opens(cells[-1])
        if len(cells) < width and (opened or opens):
            signs.add("open cell", opened or number)
        opened = number if opens else 0
        for cell in cells:
            if '"' in cell and not _is_enclosed(cell):
                signs.add("stray quote", number)
            elif '"' in cell[1:-1]:
                signs.add("doubled quote", number)
    return signs


def _opens(cell: str) -> bool:
    return cell.startswith('"') and '"' not in cell[1:].replace('""', "")


def _is_enclosed(cell: str) -> bool:
    return cell.endswith('"') and _opens(cell[:-1])


def looked_quoted(lines: Iterable[str]) -> bool:
    """The rule of flatlm 0.1, which misread some files. It only serves to tell which cached tokens still hold."""
    widths, stray = set(), False
    for line in filter(str.strip, lines):
        cells = line.rstrip("\t\n").split("\t")
        widths.add(len(cells))
        for cell in cells:
            if cell.startswith('"') and not _is_enclosed(cell):
                stray = True
                if not _opens(cell):
                    return False
    return not (stray and len(widths) == 1 and 1 not in widths)
