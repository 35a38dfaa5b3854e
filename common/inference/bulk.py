"""Answering a file of prompts: in order, to JSONL, and going on where an earlier command stopped."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from common import files, finding, manifest
from common.batching import stable_hash
from common.chat import conversations
from common.chat.conversations import PROMPTS, TURNS, Conversation, FieldSettings
from common.chat.examples import Tally
from common.console import UserError, notice, printable, progress
from common.files import Json
from common.inference.answers import Answer, Answerer, ModelSettings
from common.inference.translation import BeamSettings
from common.settings import FileSettings
from common.tables.rows import Row, RowSource, name_of, rows_for


@dataclass
class RowsSettings(ModelSettings, FieldSettings, FileSettings):
    """What generate.py and eval.py share."""

    data: RowSource = None
    out: str | None = None

    TAKES_RECIPES = True  # for their tools and rewards

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out and Path(self.out).suffix.lower() not in ("", ".jsonl", ".ndjson"):
            raise UserError(f"out={self.out} would hold JSON Lines, which its name does not say. End it in .jsonl")


def check_out(cfg: RowsSettings) -> None:
    if cfg.out:
        out = Path(cfg.out).expanduser()
        if out.is_dir():
            raise UserError(f"out={out} is a folder. Name a file")
        manifest.refuse_inputs([out], {"data": cfg.data})


def _rows(cfg: Any) -> Iterator[Row]:
    for number, text in enumerate(cfg.typed, start=1):
        yield Row(f"prompt {number}", {"prompt": text} | ({"images": cfg.image} if cfg.image else {}))
    yield from prompt_rows(cfg)


def prompt_rows(cfg: Any) -> Iterator[Row]:
    """The rows of tables or, where there are none, the lines of text files."""
    names = [] if callable(cfg.data) else finding.as_list(cfg.data)
    paths = finding.files_for(cfg, names, "test").files
    if callable(cfg.data) or any(map(finding.is_table, paths)):
        for row in rows_for(cfg, cfg.data, "test"):
            if isinstance(row.value, str | list):
                row = row._replace(value={"prompt" if isinstance(row.value, str) else "messages": row.value})
            yield row
        return
    for path in paths:
        for number, line in enumerate(finding.read_lines(path, cfg.encoding), start=1):
            if line.strip():
                yield Row(f"{path}, line {number}", {"prompt": line.removesuffix("\n")})


def conversation_of(row: Row, cfg: FieldSettings, lm: Answerer) -> Conversation:
    """The row's conversation without its answer. If the row has no prompt field, `source` or `text` is the prompt."""
    if lm.chat:
        row = conversations.split_transcripts(row, cfg)
    fields = row.lowered()
    if not (cfg.prompt_field or cfg.messages_field or fields.keys() & {*PROMPTS, *TURNS}):
        cfg = cfg.updated(prompt_field="source" if "source" in fields else "text" if "text" in fields else None)
    return conversations.parse_prompt(row, cfg)


def answer_rows(cfg: Any, lm: Answerer) -> None:
    """Write each row with its answer, in order, to `out` or else to stdout."""
    # All rows are read up front, so that a bad one is found at once. A skipped row has no ids.
    rows, prompts, tally = [], [], Tally()
    for row in _rows(cfg):
        ids = None
        with tally.reading(cfg.skip_bad_rows):
            ids = lm.encode_row(row, conversation_of(row, cfg, lm), tally)
        rows += [row] * cfg.num_samples
        prompts += [ids] * cfg.num_samples
    if not tally.rows_read:
        raise UserError(f"{name_of(cfg.data)} has no prompts")
    notice(tally.report(name_of(cfg.data) or "prompts"))
    lm.see_pictures()

    seed, answers = lm.generator.initial_seed(), []
    output: Any = _appending(cfg, lm, rows) if cfg.out else nullcontext((sys.stdout, 0))
    with output as (file, done), progress("answering", len(rows), initial=done, unit=" rows") as bar:
        for start in range(done, len(rows), cfg.batch_size):
            batch = slice(start, start + cfg.batch_size)
            lm.generator.manual_seed(stable_hash(seed, start))  # so that resuming does not change the samples
            written = lm.answer([ids for ids in prompts[batch] if ids])
            answers += written
            for row, ids in zip(rows[batch], prompts[batch], strict=True):
                line = _line(row, written.pop(0) if ids else None)
                file.write(printable(line) if file.isatty() else line)
                bar.update()
            file.flush()
    lm.report_cuts(answers)
    if cfg.out:
        notice(f"{cfg.out} holds all {len(rows):,} completions")


def _line(row: Row, answer: Answer | None) -> str:
    """The row's own fields come first. Those that have one of our names are kept under another."""
    fields = dict(row.value) if isinstance(row.value, dict) else {"error": str(row.value)}
    for ours in ("completion", "stopped", "truncated"):
        name = ours
        while name in fields:
            name = f"original_{name}"
        if name != ours:
            fields[name] = fields.pop(ours)
    fields |= {"completion": answer and answer.text, "stopped": answer and answer.stopped}
    if answer and answer.truncated:
        fields["truncated"] = True
    return files.json_line(fields)


@contextmanager
def _appending(cfg: Any, lm: Answerer, rows: Sequence[Row]) -> Iterator[tuple[IO[str], int]]:
    """The open file, and the number of rows that it holds already. A hidden file beside it says how they were made."""
    names = [*BeamSettings().values(), "seed", "num_samples", "raw", "quantize", "chat_template", "template_args"]
    names += ["prompt_field", "messages_field", "system_field", "image_field", "max_turns"]
    made_with = {name: getattr(cfg, name) for name in names}
    made_with |= {"the model's fingerprint": lm.model.source.fingerprint, "system": lm.tokenizer.system}
    made_with["tools"] = lm.tool_use and lm.tool_use.schemas

    out = Path(cfg.out).expanduser()
    record = out.with_name(f".{out.name}.flatlm.json")
    with files.lock(record.with_suffix(".lock"), f"another command is writing {out}"):
        outputs = manifest.Manifest(out.parent, "answers")
        if not outputs.owns(out):
            outputs.reserve([out])
        before = files.read_if_ours(record).get("made_with", {})
        done = _count_done(out, rows, before, made_with) if out.exists() and out.stat().st_size else 0
        files.write_versioned(record, {"made_with": made_with})
        with out.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            yield file, done


def _count_done(out: Path, rows: Sequence[Row], before: Json, now: Json) -> int:
    """Each line must belong to its row. Half a line, which a kill may leave, is cut off."""
    advice = f"Delete {out.name}, or choose another out"
    for name, value in now.items():
        if before.get(name, value) != value:
            raise UserError(f"{out} was written with {name}={before[name]!r}, not {value!r}. {advice}")
    done = size = 0
    with out.open("rb") as file:
        for line, row in zip(file, itertools.chain(rows, [None]), strict=False):
            opening = row and _line(row, None).rpartition('null, "stopped"')[0].encode(errors="backslashreplace")
            if not (opening and opening.startswith(line[: len(opening)])):
                problem = f"{out}, line {done + 1} does not answer {row.where if row else 'any row'}"
                raise UserError(f"{problem}: one of the files has changed. {advice}")
            if line.endswith(b"\n"):
                done += 1
                size += len(line)
    os.truncate(out, size)
    notice(f"{out} holds {done:,} of {len(rows):,} completions already")
    return done
