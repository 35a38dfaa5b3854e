"""Rows of a source and its target, for an encoder-decoder: read, split by source, and held as flat arrays."""

import hashlib
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers.processors import TemplateProcessing

from common import files, upgrade, vocabulary
from common.batching import stable_hash
from common.chat import conversations
from common.chat.conversations import PROMPTS, RESPONSES, TURNS, FieldSettings
from common.chat.examples import Tally
from common.chat.splitting import split
from common.console import UserError, excerpt, progress
from common.finding import Split
from common.settings import CacheSettings, TokenizerSettings
from common.tables.rows import Row, RowSettings, RowSource, name_of, rows_for, validation_of
from common.tokenizer import Tokenizer

Pairs = Iterator[tuple[str, str, str]]  # where each row stands, its source and its target


@dataclass
class PairSettings(CacheSettings, TokenizerSettings, FieldSettings, RowSettings):
    seq_len: int = 256  # the most tokens of a source, and of a target; only if you give it are longer ones cut
    vocab_size: int = 8192


def read_pairs(data: RowSource, cfg: Any, tally: Tally, split: Split) -> Pairs:
    """Without a header, columns are called 1, 2 and so on."""
    given = [name.lower() for name in (cfg.prompt_field, cfg.response_field, cfg.messages_field) if name]
    names = set() if any(map(str.isdecimal, given)) else {*PROMPTS, *RESPONSES, *TURNS, "source", "target", *given}
    for row in rows_for(cfg, data, split, names):
        with tally.reading(cfg.skip_bad_rows):
            source, target = _parse(row, cfg, tally)
            if source and target:
                yield row.where, source, target
            else:
                tally.note("dropped, the source or the target is empty", row.where)


def _parse(row: Row, cfg: FieldSettings, tally: Tally) -> tuple[str, str]:
    fields = row.lowered()
    prompt, response = (name and name.lower() for name in (cfg.prompt_field, cfg.response_field))
    if not prompt and "source" in fields and (other := [name for name in PROMPTS if fields.get(name)]):
        if "target" in fields:
            raise UserError(f"{row.where}: is the source in 'source' or in '{other[0]}'? Name it with --prompt_field")
    elif "1" in fields and not (prompt or response) and len(fields) > 2 and str(fields["1"]).strip().isdecimal():
        advice = "Name the columns by their header or their number, as in --prompt_field=2 --response_field=4"
        raise UserError(f"{row.where}: the first column looks like an id: {excerpt(row.value, 160)}. {advice}")
    for source, target in (("source", "target"), ("1", "2")):
        if target in fields and not response and prompt != target and not any(map(fields.get, RESPONSES)):
            response = target
        if source in fields and target in fields:
            prompt = prompt or (target if response == source else source)
            response = response or (source if prompt == target else None)
    cfg = cfg.updated(prompt_field=prompt, response_field=response)
    if "1" in fields:
        tally.note(f"no header: column {prompt} is the source, {response} the target", row.where)
    turns = conversations.parse(row, cfg, lambda what: tally.note(what, row.where)).messages
    if not turns or turns[-1]["role"] != "assistant" or any(turn.keys() & {"images", "tool_calls"} for turn in turns):
        raise row.error("expected a text and its reply, without pictures or tools")
    return "\n".join(turn["content"].strip() for turn in turns[:-1]).strip(), turns[-1]["content"].strip()


def _new_tokenizer(cfg: PairSettings, texts: Iterator[str], key: str) -> Tokenizer:
    """A tokenizer that, like T5's, has a padding token of its own and ends every text with the end token."""
    base = vocabulary.make_once(cfg, texts, key, cfg.cache_dir, spare=1)
    end = base.backend.id_to_token(base.eos_id)
    base.backend.add_special_tokens(["<pad>"])
    base.backend.post_processor = TemplateProcessing(single=["$A", end], special_tokens=[(end, base.eos_id)])
    config = base.config | {"pad_token": "<pad>", "chat_template": None}
    return Tokenizer(base.backend, config, vocabulary.kind_for_text(cfg))


class TextPairs:
    """Training pairs as tokens. A held-out source keeps all its targets, and none of them is trained on."""

    def __init__(self, cfg: PairSettings, tokenizer: Tokenizer | None) -> None:
        self.cfg, self.name, self.tally = cfg, name_of(cfg.data), Tally()
        digest, keys, characters = hashlib.sha256(), array("q"), 0
        for _, source, target in self._read(cfg.data, self.tally):
            digest.update(repr((source, target)).encode())
            keys.append(stable_hash(source))
            characters += len(source) + len(target)
        if not keys:
            raise UserError(f"no row can be trained on.\n{self.tally.report(self.name)}")

        self.val_data, self.val_tally = validation_of(cfg), Tally()
        val_rows = list(self._read(self.val_data, self.val_tally, "validation")) if self.val_data else []
        if self.val_data and not val_rows:
            raise UserError(f"no row can be validated on.\n{self.val_tally.report(name_of(self.val_data))}")
        train, _ = split(keys, cfg, [stable_hash(source) for _, source, _ in val_rows] or None)
        self._untrained = set(np.delete(keys, train).tolist())  # the sources' keys
        if cfg.split_by_prompt is False:
            self._untrained = upgrade.former_held_out_sources(keys, 0 if val_rows else cfg.val_fraction)
        self.val: dict[str, list[str]] = {}  # each held-out source's targets
        for _, source, target in val_rows or self._rows(trained=False):
            self.val.setdefault(source, []).append(target)
        key = files.digest([digest.hexdigest(), self.val])

        # A BPE sees a sample of the training rows. An alphabet needs every row, or some could not be scored.
        every = 1 if cfg.tokenizer == "char" else math.ceil(characters / cfg.tokenizer_chars)
        texts = (text for _, *pair in itertools.islice(self._rows(trained=True), 0, None, every) for text in pair)
        held_out = (source + "".join(targets) for source, targets in self.val.items() if cfg.tokenizer == "char")
        self.tokenizer = tokenizer or _new_tokenizer(cfg, itertools.chain(texts, held_out), key)
        self.fingerprint = files.digest([key, self.tokenizer.fingerprint])
        self._encode()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        """The source's ids and the target's."""
        return [self.ids[start:end] for start, end in itertools.pairwise(self.ends[2 * index : 2 * index + 3])]

    def held_out_rows(self) -> Iterator[dict[str, str]]:
        return ({"source": source, "target": one} for source, targets in self.val.items() for one in targets)

    def _read(self, data: RowSource, tally: Tally, split: Split = "train") -> Pairs:
        pairs = read_pairs(data, self.cfg, tally, split)
        yield from progress("reading", None, iterable=pairs, unit=" rows")

    def _rows(self, trained: bool) -> Pairs:
        rows = self._read(self.cfg.data, Tally())
        return (row for row in rows if (stable_hash(row[1]) not in self._untrained) == trained)

    def _encode(self) -> None:
        ids, ends, limit = array("I"), array("q", [0]), self.cfg.seq_len
        size = 256 * limit  # in characters. The rest of a huge row is never tokenized
        self.lost: Counter[str] = Counter()
        for where, *texts in self._rows(trained=True):
            with Row(where, texts).named_in_errors():
                source, target = (self.tokenizer.encode(text[:size]) + [self.tokenizer.eos_id] for text in texts)
            if lost := self.tokenizer.lost(texts[0][:size] + texts[1][:size]):
                self.tally.note("has characters that the tokenizer lacks or changes", where)
                self.lost.update(lost)
            if max(len(source), len(target)) > limit or max(map(len, texts)) > size:
                if "seq_len" not in self.cfg.given:
                    advice = f"Raise --seq_len to take it whole, or give --seq_len={limit} to cut such rows"
                    raise UserError(f"{where} has {max(len(source), len(target)):,} tokens or more. {advice}")
                self.tally.note(f"truncated to seq_len={limit}", where)
            for kept in (source[:-1][: limit - 1] + source[-1:], target[:limit]):  # a cut target must not teach to stop
                ids.extend(kept)
                ends.append(len(ids))
        self.ids, self.ends = np.frombuffer(ids, np.uint32), np.frombuffer(ends, np.int64)
        self.lengths = np.diff(self.ends).reshape(-1, 2)
        self.longest = int(self.lengths.max(axis=0).sum())
        self.mean_tokens = float(self.lengths.sum(axis=1).mean())

    def report(self) -> str:
        lines = [self.tally.report(self.name, f"; {len(self.ids):,} training tokens")]
        if self.lost:
            commonest = ", ".join(f"{count:,} x {character!r}" for character, count in self.lost.most_common(8))
            lines.append(f"  {self.lost.total():,} characters are lost, and the model cannot write them: {commonest}")
        lines += [f"  the first pair: {excerpt([self.tokenizer.decode(ids.tolist()) for ids in self[0]], 160)}"]
        if self.val_data:
            lines.append(self.val_tally.report(name_of(self.val_data)))
        return "\n".join([*lines, f"{len(self):,} pairs to train on, {len(self.val):,} sources to validate on"])
