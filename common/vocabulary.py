"""Making a tokenizer: train a BPE, collect characters, or convert one of tiktoken's encodings."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import tiktoken
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from common import files
from common.console import UserError, notice
from common.corpus import RawText
from common.settings import TokenizerSettings
from common.tokenizer import SPELL_BYTE, WORD_PATTERN, Tokenizer, byte_level

TRAINED = ("bpe", "char")
RESERVED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # the end of a document, and ChatML's turn markers
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def existing(name: str) -> Tokenizer:
    """A tiktoken encoding, or the tokenizer of a folder or hub id."""
    if name in ("gpt2", "r50k_base"):  # one vocabulary; the hub has it as tokenizer.json already
        return _ours(Tokenizer.load("openai-community/gpt2").backend, "gpt2", GPT2_PATTERN)
    if name not in tiktoken.list_encoding_names():
        try:
            return Tokenizer.load(name)
        except UserError as error:
            kinds = ", ".join([*TRAINED, *tiktoken.list_encoding_names()])
            raise UserError(f"tokenizer: {error}. It takes {kinds}, a folder or a hub id") from error
    try:
        return from_tiktoken(tiktoken.get_encoding(name))
    except OSError as error:
        raise UserError(f"tokenizer={name} needs one download, which failed: {error}") from error


def kind_for_text(cfg: TokenizerSettings) -> str:
    if cfg.tokenizer == "none":
        raise UserError("tokenizer=none takes token files or rows of input_ids. For text, give --tokenizer=bpe")
    return cfg.tokenizer or "bpe"


def of_ids(vocab_size: int) -> Tokenizer:
    """Each id is spelt as its number, so that prompts and samples can be written."""
    if vocab_size < 2:
        raise UserError(f"vocab_size={vocab_size} must be the number of ids, at least 2")
    backend = tokenizers.Tokenizer(models.WordLevel({str(id): id for id in range(vocab_size)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend, {"flatlm_kind": "none"}, "none")


def make(cfg: TokenizerSettings, texts: Iterable[str], spare: int = 0) -> Tokenizer:
    """The tokenizer that the settings name. A BPE leaves `spare` ids of vocab_size free."""
    if cfg.tokenizer == "char":
        return from_characters(texts)
    if (kind := kind_for_text(cfg)) != "bpe":
        return existing(kind)
    notice(f"training a BPE of up to {cfg.vocab_size:,} tokens")
    return train_bpe(texts, cfg.vocab_size - spare)


def make_once(
    cfg: TokenizerSettings, texts: Iterable[str], key: Any, cache_dir: str | None, spare: int = 0
) -> Tokenizer:
    """As `make`, but one that is trained is kept in the cache. `key` must change when the texts do."""
    if (kind := kind_for_text(cfg)) not in TRAINED:
        return existing(kind)
    name = f"tokenizer-{files.digest([kind, key, cfg.vocab_size, cfg.tokenizer_chars])}"
    tokenizer = Tokenizer.load(str(files.cached(cache_dir, name, lambda draft: make(cfg, texts, spare).save(draft))))
    tokenizer.name = kind
    return tokenizer


def sample(texts: list[RawText], cfg: TokenizerSettings) -> Iterator[str]:
    """Training text, evenly spread. The trainer holds every distinct word, so a budget keeps memory flat."""
    for text in texts:
        share, credit = cfg.tokenizer_chars / len(texts) / text.survey.characters, 0.0
        for piece in text.pieces():
            if cfg.tokenizer == "char":  # it needs all text, since one with an unknown character cannot be scored
                yield piece.text
            elif piece.split == "train":
                if credit >= 0:
                    credit -= len(piece.text)
                    yield piece.text
                credit += share * len(piece.text)


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    if vocab_size < 256 + len(RESERVED):
        raise UserError(f"vocab_size={vocab_size} is too small: a BPE needs 256 bytes and 3 special tokens, so 259")
    # The trainer's time grows with the square of a word's length, so it sees a run such as DNA in short parts.
    backend = byte_level(models.BPE(), WORD_PATTERN.replace("+", "{1,128}").replace("*", "{0,128}"))
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(RESERVED),
        min_frequency=2,
        max_token_length=64,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stdout.isatty() and sys.stderr.isatty(),
    )
    backend.train_from_iterator(texts, trainer)
    backend = byte_level(backend.model, WORD_PATTERN)
    backend.add_special_tokens(RESERVED)
    return _ours(backend, "bpe", WORD_PATTERN)


def from_characters(texts: Iterable[str]) -> Tokenizer:
    """Characters in code point order, as nanoGPT numbers them, then the special tokens."""
    alphabet: set[str] = set()
    for text in texts:
        alphabet.update(text)
    backend = tokenizers.Tokenizer(models.BPE({char: id for id, char in enumerate(sorted(alphabet))}, merges=[]))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(RESERVED)
    return _ours(backend, "char")


def from_tiktoken(encoding: tiktoken.Encoding) -> Tokenizer:
    vocab = {token.decode("latin-1").translate(SPELL_BYTE): id for token, id in encoding._mergeable_ranks.items()}
    # tiktoken merges any two tokens that spell a third, lowest id first.
    splits = ((token[:i], token[i:]) for token in sorted(vocab, key=vocab.__getitem__) for i in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    model = models.BPE(vocab | encoding._special_tokens, merges, ignore_merges=True)
    # The regex engine of tokenizers reads `{1,3}+` as a repeat, and `$` as the end of any line.
    backend = byte_level(model, encoding._pat_str.replace("{1,3}+", "{1,3}").replace("$", r"\z"))
    backend.add_special_tokens(list(encoding._special_tokens))
    return _ours(backend, encoding.name, encoding._pat_str)


def _ours(backend: tokenizers.Tokenizer, kind: str, pattern: str | None = None) -> Tokenizer:
    config = {
        "flatlm_kind": kind,
        "flatlm_pattern": pattern,
        "eos_token": RESERVED[0],
        "pad_token": RESERVED[0],
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return Tokenizer(backend, config, kind)
