"""JSON and JSONL files, and the limits on what a row of JSON may hold."""

import itertools
import json
import re
import sys
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

from common import finding
from common.console import UserError, excerpt
from common.files import Json

MAX_DEPTH = 100  # of lists and objects in a row. Code that copies or renders a row recurses into it
_GAP = re.compile(r"[\s,\ufeff]*")


def _past_limit(where: str, error: Exception | None = None) -> UserError:
    if isinstance(error, ValueError):
        digits = sys.get_int_max_str_digits()
        return UserError(f"{where}: an integer may have up to {digits:,} digits. Put a longer one in quotes")
    return UserError(f"{where}: JSON may be nested up to {MAX_DEPTH} levels deep")


def _checked(where: str, value: Any, text: str) -> Any:
    """The value of the JSON `text`, or an error if it is nested too deep."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return value
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (item for item in level if isinstance(item, dict | list))
        contents = (item.values() if isinstance(item, dict) else item for item in containers)
        level = list(itertools.chain.from_iterable(contents))
    return _past_limit(where) if any(isinstance(item, dict | list) for item in level) else value


def read_lines(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(finding.read_lines(path, encoding), start=1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                value = _checked(where, json.loads(line), line)
            except json.JSONDecodeError as error:
                value = UserError(f"{where}: broken JSON ({error.msg}, column {error.colno}): {excerpt(line)}")
                if line.strip() in ("[", "{"):
                    value = UserError(f"{value}. If the file is not one row a line, rename it to .json")
            except (RecursionError, ValueError) as error:
                value = _past_limit(where, error)
            yield where, value


def read(path: Path, encoding: str, known: Set[str]) -> Iterator[tuple[str, Any]]:
    """The items of an array, consecutive values as in JSONL, or the table that a single object holds."""
    values = _values(path, encoding)
    first = list(itertools.islice(values, 2))
    if len(first) == 1:
        _, value, in_array = first[0]
        if isinstance(value, dict) and not in_array and (table := _table_in(path, value, known)) is not None:
            yield from ((f"{path}, item {number}", row) for number, row in enumerate(table, start=1))
            return
    yield from ((where, value) for where, value, _ in itertools.chain(first, values))


def _values(path: Path, encoding: str) -> Iterator[tuple[str, Any, bool]]:
    """Yield each value's place, the value, and whether it is an array's item. The file is read a block at a time."""
    decoder = json.JSONDecoder()
    with finding.open_file(path, encoding) as file:
        text, position, line, in_array = "", 0, 1, False
        while True:
            start = _GAP.match(text, position).end()  # type: ignore[union-attr]
            line, position = line + text.count("\n", position, start), start
            where = f"{path}, line {line}"
            if text[start : start + 1] == ("]" if in_array else "["):
                in_array, position = not in_array, start + 1
                continue
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                # A value that the buffer cuts off fails near the buffer's end, or at an open quote.
                if error.pos > len(text) - 10 or error.msg.startswith("Unterminated"):
                    held = len(text) - start
                    if held >= finding.MAX_ROW:
                        raise UserError(f"{finding.too_long(where)}. Save many rows as an array or as JSONL") from None
                    if more := file.read(min(max(finding.BLOCK, held), finding.MAX_ROW - held)):
                        text, position = text[start:] + more, 0
                        continue
                if start == len(text) and not in_array:
                    return
                line += text.count("\n", start, error.pos)
                near = excerpt(text[max(start, error.pos - 40) : error.pos + 40])
                raise UserError(f"{path}, line {line}: broken JSON ({error.msg}): {near}") from error
            except (RecursionError, ValueError) as error:
                raise _past_limit(where, error) from None
            if type(value) in (int, float) and end > len(text) - 3 and (more := file.read(finding.BLOCK)):
                text, position = text[start:] + more, 0  # a number that is cut off still parses
                continue
            yield where, _checked(where, value, text[start:end]), in_array
            line, position = line + text.count("\n", start, end), end


def _table_in(path: Path, whole: Json, known: Set[str]) -> list | None:
    """The rows of `{"data": [...]}`, or of one of pandas' layouts. None if the object is itself a row."""
    parts = list(whole.values())
    if _has_known_field(whole, known - {"source"}):  # a wrapper may well name its source
        if all(isinstance(part, dict) and part and all(map(str.isdecimal, part)) for part in parts):
            labels = dict.fromkeys(label for part in parts for label in part)
            return [{name: column.get(label) for name, column in whole.items()} for label in labels]
        are_columns = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
        if not are_columns or any(map(_are_turns, parts)):
            return None
        if len(parts) == 1 and all(isinstance(item, dict) for item in parts[0]):
            return parts[0]  # as in {"conversations": [{"messages": ...}, ...]}
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*parts, strict=True)]
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        names = list(map(str, whole["columns"]))
        if all(isinstance(cells, list) and len(cells) == len(names) for cells in whole["data"]):
            return [dict(zip(names, cells, strict=True)) for cells in whole["data"]]
    if parts and all(isinstance(part, dict) and _has_known_field(part, known) for part in parts):
        return parts  # keyed by an id
    lists = [name for name, part in whole.items() if isinstance(part, list) and part and not _are_turns(part)]
    tables = [name for name in lists if isinstance(whole[name][0], dict | list)] or lists
    if len(tables) > 1:
        raise UserError(f"{path}: the rows may be in any of {excerpt(tables)}. Save each list as a file of its own")
    if not tables:
        return None
    if others := [name for name in whole if name != tables[0]]:
        finding.notice_once(f"{path}: the rows are those in '{tables[0]}'. Left out: {excerpt(others)}")
    return whole[tables[0]]


def _has_known_field(fields: Json, known: Set[str]) -> bool:
    return any(name.strip().lower() in known for name in fields)


def _are_turns(items: list) -> bool:
    return any(isinstance(item, dict) and _has_known_field(item, {"role", "from"}) for item in items[:1])
