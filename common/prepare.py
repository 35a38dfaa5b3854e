"""Turning raw text into a prepared folder: `train.bin`, `val.bin`, the tokenizer and `meta.json`."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from common import files, splits
from common.console import UserError, progress
from common.corpus import Piece, RawText
from common.cpus import cores
from common.settings import FileSettings
from common.tables import records
from common.tokenizer import Tokenizer
from common.upgrade import FORMER_READING

SPLITS = ("train", "val")
TASK_CHARS = 2**17  # text that a thread encodes at a time


def write_tokens(text: RawText, tokenizer: Tokenizer, folder: Path) -> None:
    """Fill an empty folder. Each document is followed by the end token."""
    totals = {split: Counter(documents=0, tokens=0, bytes=0) for split in SPLITS}
    bar = progress("encoding", text.survey.characters + text.survey.val_characters, unit="char", unit_scale=True)
    with bar, (folder / "train.bin").open("wb") as train, (folder / "val.bin").open("wb") as val:
        for pieces, ids in encode_in_order(text.pieces(), tokenizer):
            split, joined = pieces[0].split, "".join(piece.text for piece in pieces)
            bar.update(len(joined))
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
        "encoding": text.encoding,
        "use_splits": text.split is not None,
        "files": {os.path.abspath(path): [*_stamp(path), digest] for path, digest in text.digests.items()},
        "passed_over": {str(path): reason for path, reason in text.passed.items()},
        "empty_rows": text.survey.empty_rows,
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


def changed_files(meta: dict[str, Any]) -> list[str]:
    """Raw files that were edited, added or removed since a folder was prepared from them."""
    before = meta["files"]
    now: set[str] = set()
    reading = FileSettings(**{name: meta.get(name, value) for name, value in FORMER_READING.items()})
    with suppress(UserError):  # a file is gone, or holds no text any more
        found = splits.select(meta["data"], reading.encoding, reading.split("train"))
        given = splits.select(meta["val_data"], reading.encoding, reading.split("validation"))
        now.update(map(str, found.files + (given.files or found.validation)))
    now.update(filter(os.path.isfile, before))
    if not now:
        return []  # a prepared folder may travel without its text

    def differs(name: str) -> bool:
        *stamp, digest = before[name]
        return _stamp(Path(name)) != stamp and files.file_digest(Path(name)) != digest

    return sorted(now ^ set(before)) + sorted(filter(differs, now & set(before)))


def describe(meta: dict[str, Any]) -> str:
    lines = []
    for split in SPLITS:
        documents, tokens, size = (meta[split][name] for name in ("documents", "tokens", "bytes"))
        if tokens:
            lines.append(f"{split}: {documents:,} documents, {tokens:,} tokens, {size / tokens:.2f} bytes per token")
    if meta["empty_rows"]:
        lines.append(f"rows without text: {meta['empty_rows']:,}")
    return "\n".join([*lines, records.describe_passed(meta["passed_over"])]).strip()
