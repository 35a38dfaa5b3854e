"""From raw text, read in small pieces, to a prepared folder: `train.bin`, `val.bin`, the tokenizer and `meta.json`."""

import os
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from common import files, finding
from common.console import UserError, excerpt, progress
from common.cpus import cores
from common.files import Json
from common.finding import BLOCK, as_list, notice_once
from common.settings import FileSettings, TextSettings
from common.tokenizer import Tokenizer
from common.upgrade import FORMER_READING

if TYPE_CHECKING:
    from common.tables.rows import Row

# A word ends here, so a cut changes no token. A space is tried first, since some tokenizers split only there.
_SPACE = re.compile(r"(?<=[^\W_]) ")
_PUNCTUATION = re.compile(r"(?<=[^\W_])[\n,.;\u3001\u3002\uff0c]")
_TURNS = re.compile(r"""\s*\[\s*\{(?=[^{}]*['"](role|from)['"]\s*:)\s*['"](role|from|content|value)['"]\s*:""")
MAX_RUN = 2 * BLOCK  # text that has no such place for this long is cut anyway, to keep memory flat
MAX_STRETCHES, MIN_STRETCH = 32, 8192  # of validation text, in a corpus of many documents


class Piece(NamedTuple):
    split: str  # train or val
    text: str
    first: bool  # whether the piece opens its document
    last: bool  # whether the piece closes its document


@dataclass
class Survey:
    documents: int = 0
    characters: int = 0
    val_characters: int = 0  # in `val_data`
    empty_rows: int = 0
    distinct_characters: int = 0  # without the second and later copies of a document
    repeated: set[int] = field(default_factory=set)  # the names of the blocks that occur more than once
    in_val_data: set[int] = field(default_factory=set)  # the names of the blocks there
    val_copies: int = 0  # training documents that `val_data` holds too


class RawText:
    """A text file is one document, and so is a row of a table."""

    def __init__(self, cfg: TextSettings, split: finding.Split = "train") -> None:
        self.cfg, self.data, self.val_data = cfg, as_list(cfg.data), as_list(cfg.val_data)
        self.text_field, self.max_tokens = cfg.text_field, cfg.data_tokens
        self.files, self.val_files, self.passed, report = finding.files_for(cfg, self.data, split, self.val_data)
        self.val_fraction = 0.0 if self.val_files else cfg.val_fraction
        several = len(self.files + self.val_files) > 1 or any(map(finding.is_table, self.files))
        holds_out = bool(self.val_fraction or self.val_files)
        self._finds_copies = several and holds_out and not self.cfg.is_former
        if report:
            notice_once(report)

    @cached_property
    def digests(self) -> dict[Path, str]:
        return {path: files.file_digest(path) for path in self.files + self.val_files}

    @cached_property
    def key(self) -> str:
        """A digest that changes with the content and with how it is read, but not with where the files are."""
        contents = [(finding.suffix(path), digest) for path, digest in self.digests.items()]
        parts = [files.FORMAT, contents, len(self.files), self.val_fraction, self.text_field]
        # What follows is added only where it matters, so that earlier runs and caches keep their keys.
        if self.cfg.encoding != "utf-8":
            parts.append(self.cfg.encoding)
        if self.max_tokens:
            parts.append(self.max_tokens)
        if self.cfg.quotes is not None:
            parts.append(f"quotes={self.cfg.quotes}")
        if not self.cfg.is_former and ".xlsx" in dict(contents):
            parts.append("as shown")  # the cache may hold the tokens of an earlier release, which read cells otherwise
        if self._finds_copies:
            parts.append("copies on one side")
        return files.digest(parts)

    @cached_property
    def survey(self) -> Survey:
        """A first, quick pass. It also finds bad input before any slow work starts."""
        survey = Survey()
        named, held_out = set(map(Path, self.data + self.val_data)), set(self.val_files)
        names, sizes = array("q"), array("q")
        for path in self.val_files + self.files:
            counts: Counter[str] = Counter()
            for name, text, _, last in self._named_blocks(path):
                counts["characters"] += len(text)
                if last:
                    counts["documents" if text else "empty"] += 1
                if not name:
                    continue
                if path in held_out:
                    survey.in_val_data.add(name)
                elif name in survey.in_val_data:
                    survey.val_copies += last
                else:
                    names.append(name)
                    sizes.append(len(text))
            if not counts["characters"] and (len(self.files) == 1 or path in named):
                raise UserError(f"{path} is empty: no row has text in the field '{self.text_field}'")
            survey.empty_rows += counts["empty"]
            if path in held_out:
                survey.val_characters += counts["characters"]
            else:
                survey.documents += counts["documents"]
                survey.characters += counts["characters"]
        if not survey.characters:
            raise UserError(f"{', '.join(self.data)} is empty: no row has text in the field '{self.text_field}'")
        if survey.val_copies == survey.documents:
            raise UserError(f"all of {', '.join(self.data)} is in the validation text too. Give other val_data")
        distinct, firsts, copies = np.unique(names, return_index=True, return_counts=True)
        survey.repeated = set(distinct[copies > 1].tolist())
        survey.distinct_characters = int(np.take(sizes, firsts).sum()) if names else survey.characters
        return survey

    def pieces(self) -> Iterator[Piece]:
        """Encoding the pieces one by one gives the same ids as encoding each document whole."""
        held, first = "", True
        for split, text, last in self._split_blocks():
            text, start = held + text, 0
            while len(text) - start > BLOCK:
                word_end = _SPACE.search(text, start + BLOCK, start + MAX_RUN)
                if not word_end and len(text) - start <= MAX_RUN:
                    break
                word_end = word_end or _PUNCTUATION.search(text, start + BLOCK, start + MAX_RUN)
                end = word_end.start() if word_end else start + MAX_RUN
                yield Piece(split, text[start:end], first, False)
                start, first = end, False
            held = text[start:]
            if last:
                yield Piece(split, held, first, True)
                held, first = "", True

    def _named_blocks(self, path: Path) -> Iterator[tuple[int, str, bool, bool]]:
        """Each block with a number that it shares with its copies, or with 0 where copies do not matter."""
        for index, (text, first, last) in enumerate(self._blocks(path)):
            name = 0
            if self._finds_copies and text:
                name = hash(text if first and last else (self.digests[path], index))
            yield name, text, first, last

    def _blocks(self, path: Path) -> Iterator[tuple[str, bool, bool]]:
        """A file's text, with whether each block is the first and the last of its document."""
        if finding.is_table(path):
            from common.tables.rows import read_rows

            for row in read_rows(path, self.cfg):
                yield self._text_of(row, path), True, True
            return
        blocks = finding.read_text(path, self.cfg.encoding)
        block, first = next(blocks, ""), True
        for following in blocks:
            yield block, first, False
            block, first = following, False
        yield block, first, True

    def _text_of(self, row: "Row", path: Path) -> str:
        try:
            text = row.value if isinstance(row.value, str) else row.get(self.text_field)
        except UserError as error:
            if isinstance(row.value, dict):
                raise UserError(f"{error}. Name the one that holds the text with --text_field") from error
            raise
        if not isinstance(text, str | None):
            raise UserError(f"{row.where}: the field '{self.text_field}' must be text, not {excerpt(text)}")
        # The other formats can hold a real list, so there a text that spells one is meant, as in a corpus of code.
        if text and finding.suffix(path) in (".csv", ".tsv", ".xlsx") and _TURNS.match(text):
            problem = f"the field '{self.text_field}' holds a list of turns"
            raise UserError(f"{row.where}: {problem}. sft.py trains on conversations")
        return finding.valid_text(text, row.where) if text and not text.isspace() else ""

    def _stretches(self) -> list[tuple[int, int]]:
        """Where the validation text lies: the last `val_fraction` of each of a few equal parts."""
        total, fraction = self.survey.distinct_characters, self.val_fraction
        count = max(1, min(MAX_STRETCHES, self.survey.documents, int(total * fraction / MIN_STRETCH)))
        ends = [total * (i + 1) // count for i in range(count)]
        return [(min(end, int(total * (i + 1 - fraction) / count)), end) for i, end in enumerate(ends)]

    def _split_blocks(self) -> Iterator[tuple[str, str, bool]]:
        """Blocks with their split, and whether they end a document. A change of split ends one too."""
        stretches = iter(self._stretches())
        low, high = next(stretches)
        position = 0
        first_copies: dict[int, list[tuple[str, slice, bool]]] = {}  # how each was split, for its copies to follow
        for path in self.files:
            for name, block, first, last in self._named_blocks(path):
                if name in self.survey.in_val_data:
                    continue
                if name in first_copies:
                    yield from ((split, block[part], ends) for split, part, ends in first_copies[name])
                    continue
                text = block
                while text:
                    keep_whole = first and last and len(text) <= high - low
                    point = position + (len(text) // 2 if keep_whole else 0)
                    while point >= high:
                        low, high = next(stretches, (0, 0))
                        if not high:
                            raise UserError(f"{path} or a file before it grew while it was read. Run this again")
                    split, border = ("train", low) if point < low else ("val", high)
                    size = len(text) if keep_whole else min(len(text), border - position)
                    position += size
                    ends_document = position == border or (last and size == len(text))
                    if name in self.survey.repeated:
                        start = len(block) - len(text)
                        first_copies.setdefault(name, []).append((split, slice(start, start + size), ends_document))
                    yield split, text[:size], ends_document
                    text, first = text[size:], False
        for path in self.val_files:
            yield from (("val", text, last) for text, _, last in self._blocks(path) if text)


SPLITS = ("train", "val")
TASK_CHARS = 2**17  # text that a thread encodes at a time


def write_tokens(text: RawText, tokenizer: Tokenizer, folder: Path) -> None:
    """Fill an empty folder. Each document is followed by the end token."""
    totals = {split: Counter(documents=0, tokens=0, bytes=0) for split in SPLITS}
    lost: Counter[str] = Counter()
    bar = progress("encoding", text.survey.characters + text.survey.val_characters, unit="char", unit_scale=True)
    with bar, (folder / "train.bin").open("wb") as train, (folder / "val.bin").open("wb") as val:
        for pieces, ids in encode_in_order(text.pieces(), tokenizer):
            split, joined = pieces[0].split, "".join(piece.text for piece in pieces)
            bar.update(len(joined))
            lost += tokenizer.lost(joined)
            documents, size = sum(piece.last for piece in pieces), len(joined.encode())
            room = len(ids)
            if text.max_tokens and split == "train":
                room = text.max_tokens - totals["train"]["tokens"]
            if room < len(ids):
                ids = ids[:room]
                documents, size = int((ids == tokenizer.eos_id).sum()), int(tokenizer.token_bytes[ids].sum())
            (train if split == "train" else val).write(ids.data)
            totals[split].update(documents=documents, tokens=len(ids), bytes=size)
    tokenizer.save(folder)
    origin = {
        "data": [os.path.abspath(name) for name in text.data],
        "val_data": [os.path.abspath(name) for name in text.val_data],
        "encoding": text.cfg.encoding,
        "use_splits": bool(text.cfg.split("train")),
        "files": {os.path.abspath(path): [*_stamp(path), digest] for path, digest in text.digests.items()},
        "passed_over": {str(path): reason for path, reason in text.passed.items()},
        "empty_rows": text.survey.empty_rows,
        "val_copies": text.survey.val_copies,
        "lost_characters": dict(lost.most_common()),
    }
    meta = {"key": tokens_key(text, tokenizer), "dtype": tokenizer.dtype.name, "vocab_size": tokenizer.size}
    files.write_versioned(folder / "meta.json", meta | totals | origin)


def tokens_key(text: RawText, tokenizer: Tokenizer) -> str:
    return files.digest([text.key, tokenizer.fingerprint, tokenizer.prefix, tokenizer.eos_id])


def encode_in_order(pieces: Iterator[Piece], tokenizer: Tokenizer) -> Iterator[tuple[list[Piece], np.ndarray]]:
    """Encode on all cores, with only a few tasks in flight, so that memory stays flat."""
    prefix, end = np.array(tokenizer.prefix, dtype=np.uint32), np.array([tokenizer.eos_id], dtype=np.uint32)

    def encode(task: list[Piece]) -> tuple[list[Piece], np.ndarray]:
        parts = []
        encoded = tokenizer.encode_pieces([(piece.text, not piece.first) for piece in task])
        for piece, ids in zip(task, encoded, strict=True):
            if piece.first:
                parts.append(prefix)
            parts.append(ids)
            if piece.last:
                parts.append(end)
        return task, np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe")

    threads = cores()
    pending: deque[Future] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for task in _tasks(pieces):
            pending.append(pool.submit(encode, task))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _tasks(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    task: list[Piece] = []
    size = 0
    for piece in pieces:
        if task and (size >= TASK_CHARS or piece.split != task[0].split):
            yield task
            task, size = [], 0
        task.append(piece)
        size += len(piece.text)
    yield task


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def raw_files(meta: Json) -> tuple[list[Path], list[Path]]:
    """The training and validation files that the `data` of a prepared folder names today."""
    cfg = FileSettings(**{name: meta.get(name, value) for name, value in FORMER_READING.items()})
    with suppress(UserError):  # a file is gone, or holds no text any more
        return finding.files_for(cfg, meta["data"], "train", meta["val_data"])[:2]
    return [], []


def changed_files(meta: Json) -> list[str]:
    """Raw files that were edited, added or removed since a folder was prepared from them."""
    before = meta["files"]
    now = {str(path) for paths in raw_files(meta) for path in paths}
    now.update(filter(os.path.isfile, before))
    if not now:
        return []  # a prepared folder may travel without its text

    def differs(name: str) -> bool:
        *stamp, digest = before[name]
        return _stamp(Path(name)) != stamp and files.file_digest(Path(name)) != digest

    return sorted(now ^ set(before)) + sorted(filter(differs, now & set(before)))


def describe(meta: Json) -> str:
    lines = []
    for split in SPLITS:
        documents, tokens, size = (meta[split][name] for name in ("documents", "tokens", "bytes"))
        if tokens:
            lines.append(f"{split}: {documents:,} documents, {tokens:,} tokens, {size / tokens:.2f} bytes per token")
    return "\n".join(lines)


def describe_left_out(meta: Json, passed: dict[Path, str]) -> str:
    lines = [finding.describe_passed(passed)]
    if meta["empty_rows"]:
        lines.append(f"rows without text: {meta['empty_rows']:,}")
    if copies := meta.get("val_copies"):
        lines.append(f"documents that are not trained on, as the validation text has them too: {copies:,}")
    if lost := meta.get("lost_characters"):
        lines.append(f"characters that the tokenizer loses: {sum(lost.values()):,}, among {excerpt(''.join(lost))}")
    return "\n".join(lines).strip()
