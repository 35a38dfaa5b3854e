"""A file of prompts, and the JSONL file of their completions, which a later command can resume."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from common import files, finding
from common.chat import conversations
from common.chat.conversations import PROMPTS, TURNS, Conversation, FieldSettings, lowered
from common.console import UserError, notice
from common.tables.records import Row
from common.tables.rows import RowSource, rows_for


def read(cfg: Any, data: RowSource) -> Iterator[Row]:
    """The rows of tables or, where there are none, the lines of text files."""
    names = [] if callable(data) else finding.as_list(data)
    paths = finding.select(names, cfg.encoding, cfg.split("test")).files if names else []
    tables = [path for path in paths if finding.suffix(path) in finding.TABLES]
    if tables and (texts := [path for path in paths if path not in tables and str(path) in names]):
        raise UserError(f"{texts[0]} is plain text, and {tables[0]} is a table. Give one kind in a command")
    rows = rows_for(cfg, data, "test") if tables or callable(data) else _lines(paths, cfg.encoding)
    for row in rows:
        if isinstance(row.value, str | list):
            row = row._replace(value={"prompt" if isinstance(row.value, str) else "messages": row.value})
        yield row


def _lines(paths: list[Path], encoding: str) -> Iterator[Row]:
    for path in paths:
        for number, line in enumerate(finding.read_lines(path, encoding), start=1):
            if line.strip():
                yield Row(f"{path}, line {number}", line.removesuffix("\n"), path.parent)


def conversation_of(row: Row, cfg: FieldSettings, has_roles: bool) -> Conversation:
    """The row's conversation without its answer. If the row has no prompt field, `source` or `text` is the prompt."""
    fields = lowered(row.fields())
    cfg = FieldSettings(**{name: getattr(cfg, name) for name in FieldSettings().values()})
    if has_roles:
        row = conversations.split_transcripts(row, cfg)
    if not (cfg.prompt_field or cfg.messages_field or lowered(row.fields()).keys() & {*PROMPTS, *TURNS}):
        cfg = replace(cfg, prompt_field=next((name for name in ("source", "text") if name in fields), None))
    return conversations.parse_prompt(row, cfg)


def with_completion(fields: dict[str, Any], completion: str | None) -> dict[str, Any]:
    """The row's own `completion` is kept under another name."""
    fields, name = dict(fields), "completion"
    if name in fields:
        while name in fields:
            name = f"original_{name}"
        fields[name] = fields.pop("completion")
    return fields | {"completion": completion}


@contextmanager
def appending(out: Path, rows: Sequence[Row], made_with: dict[str, Any]) -> Iterator[tuple[IO[str], int]]:
    """The open file, and the number of rows that it holds already. A hidden file beside it says how they were made."""
    if out.is_dir() or out.is_symlink():
        raise UserError(f"out={out} must name a file, and is a folder or a link")
    record = out.with_name(f".{out.name}.flatlm.json")
    if out.exists() and out.stat().st_size:
        _check_same(out, files.read_if_ours(record), made_with)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out.with_name(f".{out.name}.flatlm.lock")).acquire(timeout=2)
    except Timeout:
        raise UserError(f"another command is writing {out}") from None
    with lock:
        done = _count_done(out, rows) if out.exists() else 0
        files.write_versioned(record, {"made_with": made_with})
        with out.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            yield file, done


def _check_same(out: Path, record: dict[str, Any], made_with: dict[str, Any]) -> None:
    if "made_with" not in record:
        raise UserError(f"out={out} exists, and is no earlier output of generate.py. Choose another name")
    for name, value in made_with.items():
        if (before := record["made_with"].get(name, value)) != value:
            problem = f"{out} was written with {name}={before!r}, not {value!r}"
            raise UserError(f"{problem}. Delete it, or choose another out")


def _count_done(out: Path, rows: Sequence[Row]) -> int:
    """Each line must belong to its row. Half a line, which a kill may leave, is cut off."""
    done = size = 0
    with out.open("rb") as file:
        for line, row in zip(file, itertools.chain(rows, [None]), strict=False):
            if row and not line.endswith(b"\n") and _is_start_of(line, row):
                break
            if not (row and _belongs(line, row)):
                problem = f"{out}, line {done + 1} does not answer {row.where if row else 'any row'}"
                raise UserError(f"{problem}: one of the files has changed. Delete {out.name}, or choose another out")
            done, size = done + 1, size + len(line)
    os.truncate(out, size)
    if done:
        notice(f"{out} holds {done:,} of {len(rows):,} completions already")
    return done


def _opening(row: Row) -> bytes:
    """A row's line, up to the value of its completion."""
    line = files.json_line(with_completion(fields_of(row), None))
    return line.removesuffix("null}\n").encode(errors="backslashreplace")


def _is_start_of(line: bytes, row: Row) -> bool:
    return all(a == b for a, b in zip(line, _opening(row), strict=False))


def _belongs(line: bytes, row: Row) -> bool:
    return line.startswith(_opening(row)) and line.endswith(b"}\n")


def fields_of(row: Row) -> dict[str, Any]:
    """The row's fields. A row that cannot be read gets one field, `error`, which says what is wrong with it."""
    return row.value if isinstance(row.value, dict) else {"error": str(row.value)}
