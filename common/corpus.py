"""Raw text as a stream of small pieces, each marked as training or validation text."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from common import files, splits
from common.console import UserError, excerpt
from common.streams import BLOCK, UTF8
from common.tables import csv_rows, records
from common.tables.headers import Names, notice_once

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


class RawText:
    """A text file is one document, and so is a row of a table."""

    def __init__(
        self,
        data: list[str],
        val_data: list[str],
        val_fraction: float,
        text_field: str,
        encoding: str = UTF8,
        split: splits.Split | None = "train",
        max_tokens: int | None = None,
    ) -> None:
        self.data, self.val_data, self.text_field = data, val_data, text_field
        self.encoding, self.split, self.max_tokens = encoding, split, max_tokens
        found = splits.select(data, encoding, split)
        given = splits.select(val_data, encoding, "validation" if split else None)
        for report in filter(None, [found.report, given.report]):
            notice_once(report)
        self.val_files = given.files or found.validation
        self.val_fraction = 0.0 if self.val_files else val_fraction
        held_out = {path.resolve() for path in self.val_files}
        self.files = [path for path in found.files if path.resolve() not in held_out]
        passed = given.passed | found.passed | dict.fromkeys(found.validation, "val_data takes its place")
        read = set(self.files + self.val_files)
        self.passed = {path: reason for path, reason in passed.items() if path not in read}
        if not self.files:
            raise UserError(f"all of {', '.join(data)} is also val_data, which leaves nothing to train on")

    @cached_property
    def digests(self) -> dict[Path, str]:
        return {path: files.file_digest(path) for path in self.files + self.val_files}

    @cached_property
    def key(self) -> str:
        """A digest that changes with the content and with how it is read, but not with where the files are."""
        contents = [(records.suffix(path), digest) for path, digest in self.digests.items()]
        parts = [files.FORMAT, contents, len(self.files), self.val_fraction, self.text_field]
        # What follows is added only where it matters, so that earlier runs and caches keep their keys.
        if self.encoding != UTF8:
            parts.append(self.encoding)
        if self.max_tokens:
            parts.append(self.max_tokens)
        names = Names.of(None, {self.text_field})
        delimited = [path for path in self.digests if records.suffix(path) in (".csv", ".tsv")]
        if any(csv_rows.quoting_has_changed(path, self.encoding, names) for path in delimited):
            parts.append("quoting")
        return files.digest(parts)

    @cached_property
    def survey(self) -> Survey:
        """A first, quick pass. It also finds bad input before any slow work starts."""
        survey = Survey()
        named, held_out = set(map(Path, self.data + self.val_data)), set(self.val_files)
        for path in self.files + self.val_files:
            counts: Counter[str] = Counter()
            for text, _, last in self._blocks(path):
                counts["characters"] += len(text)
                if last:
                    counts["documents" if text else "empty"] += 1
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

    def _blocks(self, path: Path) -> Iterator[tuple[str, bool, bool]]:
        """A file's text, with whether each block is the first and the last of its document."""
        if records.suffix(path) in records.TABLES:
            warned = False
            for row in records.read_rows(path, encoding=self.encoding, fields={self.text_field}):
                text = self._text_of(row)
                if not warned and _TURNS.match(text):
                    self._object_to_turns(row, path)
                    warned = True
                yield text, True, True
            return
        blocks = records.read_text(path, self.encoding)
        block, first = next(blocks, ""), True
        for following in blocks:
            yield block, first, False
            block, first = following, False
        yield block, first, True

    def _object_to_turns(self, row: records.Row, path: Path) -> None:
        problem = f"{row.where}: the field '{self.text_field}' holds a list of turns. sft.py trains on conversations"
        if records.suffix(path) in (".csv", ".tsv", ".xlsx"):
            raise UserError(problem)
        # The other formats can hold a real list, so a text that spells one may be meant, as in a corpus of code.
        notice_once(f"warning: {problem}; here it is taken as text")

    def _text_of(self, row: records.Row) -> str:
        try:
            text = row.value if isinstance(row.value, str) else row.get(self.text_field)
        except UserError as error:
            if isinstance(row.value, dict):
                raise UserError(f"{error}. Name the one that holds the text with --text_field") from error
            raise
        if not isinstance(text, str | None):
            raise UserError(f"{row.where}: the field '{self.text_field}' must be text, not {excerpt(text)}")
        return records.valid_text(text, row.where) if text and not text.isspace() else ""

    def _stretches(self) -> list[tuple[int, int]]:
        """Where the validation text lies: the last `val_fraction` of each of a few equal parts."""
        total, fraction = self.survey.characters, self.val_fraction
        count = max(1, min(MAX_STRETCHES, self.survey.documents, int(total * fraction / MIN_STRETCH)))
        ends = [total * (i + 1) // count for i in range(count)]
        return [(min(end, int(total * (i + 1 - fraction) / count)), end) for i, end in enumerate(ends)]

    def _split_blocks(self) -> Iterator[tuple[str, str, bool]]:
        """Blocks with their split, and whether they end a document. A change of split ends one too."""
        stretches = iter(self._stretches())
        low, high = next(stretches)
        position = 0
        for path in self.files:
            for text, first, last in self._blocks(path):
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
                    yield split, text[:size], ends_document
                    text, first = text[size:], False
        for path in self.val_files:
            yield from (("val", text, last) for text, _, last in self._blocks(path) if text)
