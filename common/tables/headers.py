"""From a grid of cells, as a CSV file or a sheet holds it, to rows with named fields."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

from common.console import UserError, excerpt, notice

SEARCHED = 30  # rows in which a header is looked for
_USUAL = {
    *("text", "messages", "conversations", "conversation", "chosen", "rejected", "source", "target"),
    *("instruction", "prompt", "question", "query", "input", "output", "response", "answer", "completion"),
    *("choices", "context", "continuation", "goal"),
}

notice_once = functools.cache(notice)  # a file is read in several passes


class Names(NamedTuple):
    """What a header may hold."""

    known: Set[str]
    optional: bool  # if True, a table without any known name has no header

    @classmethod
    def of(cls, header_names: Set[str] | None, fields: Set[str]) -> "Names":
        if header_names is not None:
            return cls(header_names, optional=True)
        return cls(_USUAL | {name.lower() for name in fields}, optional=False)

    def among(self, cells: list[str]) -> int:
        return len(self.known & {cell.strip().lower() for cell in cells})


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(rows: list[list[str]], names: Names) -> int | None:
    """The header's index in `rows`, counting blank rows too. None if no row stands out by its names."""
    counts = [names.among(cells) for cells in rows]
    if not any(counts):
        return None
    place = counts.index(max(counts))
    widths = [width for width in map(filled, rows[:place]) if width]
    if not widths:
        return place
    after_gap = not filled(rows[place - 1])
    if any(counts[:place]):  # either the header came earlier, or a note such as `Source,survey`
        first = next(number for number, count in enumerate(counts) if count)
        return place if after_gap else find_header(rows[: first + 1], names)
    # One name alone may be data, as in a dictionary, so then the rows above must look like a title.
    like_title = max(widths) < filled(rows[place]) or (after_gap and not names.optional)
    return place if counts[place] > 1 or like_title else None


def notice_title(where: str, above: list[list[str]]) -> None:
    if texts := [cell.strip() for cells in above for cell in cells if cell.strip()]:
        notice_once(f"{where} is the header. What stands above it is left out: {excerpt(texts)}")


def named(grid: Iterable[tuple[str, Any]], has_header: bool, advice: str) -> Iterator[tuple[str, Any]]:
    """Without a header, columns are called 1, 2 and so on. A UserError may stand in place of a row's cells."""
    header: list[str] = []
    for where, cells in grid:
        if isinstance(cells, UserError):
            yield where, cells
        elif not "".join(cells).strip():
            continue
        elif not header and has_header:
            header = [cell.strip() for cell in cells]
            if any(name and header.count(name) > 1 for name in header):
                raise UserError(f"{where}: the header names a column twice: {excerpt(header)}")
        elif not header:
            header = [str(number + 1) for number in range(len(cells))]
            yield where, dict(zip(header, cells, strict=True))
        elif has_header and cells == header and len(header) > 1:  # files that were joined keep a header each
            notice_once(f"{where} repeats the header, and is left out")
        elif any(cell.strip() for cell in cells[len(header) :]):
            title = ". If the first row is a title, remove it" if filled(header) == 1 else ""
            yield where, UserError(f"{where}: {len(cells)} cells under the header {excerpt(header)}. {advice}{title}")
        else:
            yield where, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
