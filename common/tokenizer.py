"""One tokenizer type for every vocabulary. On disk it is Hugging Face's `tokenizer.json`.

Text is always text: `<|im_end|>` in a document is encoded as its characters, never as the special token.
"""

import itertools
import json
import re
import uuid
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

import numpy as np
import tiktoken
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from common import files, hub
from common.console import UserError, excerpt
from common.files import Json

# How text is split into words before BPE. This is Qwen2's rule, which llama.cpp knows by name.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# tokenizer.json spells each byte as a visible character: itself, or else the next free one from U+0100.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
SPELL_BYTE = {byte: 256 + i for i, byte in enumerate(_HIDDEN)}
_READ_BYTE = {letter: byte for byte, letter in SPELL_BYTE.items()}
_MAX_SPACES = 2**18  # tiktoken's regex engine overflows its stack on a run of about a million


def byte_level(model: models.BPE, pattern: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    words = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, spell])
    backend.decoder = decoders.ByteLevel()
    return backend


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, config: Json, name: str) -> None:
        self.backend = backend
        self.config = config  # tokenizer_config.json
        self.name = name
        self.kind: str | None = config.get("flatlm_kind")  # bpe, char, none or a tiktoken encoding; None if imported
        backend.encode_special_tokens = True
        backend.no_truncation()
        backend.no_padding()
        self.vocab: dict[str, int] = backend.get_vocab()
        self.size = max(self.vocab.values()) + 1
        self.dtype = np.dtype("<u2" if self.size <= 2**16 else "<u4")
        self.special = {token.content: id for id, token in backend.get_added_tokens_decoder().items() if token.special}
        end = self.named_token("eos_token") or "<|endoftext|>"
        self.system: str | None = None  # the prompt of a conversation that has none. On disk, the template holds it
        self.prefix: list[int] = []  # opens a text, as in Llama
        self.unknown_id: int | None = None
        self.stop_ids: set[int] = set()
        self.eos_id = 0
        self._keeps: dict[str, bool] = {}  # by character
        if self.kind == "none":  # bare ids have no special tokens
            return
        if end not in self.vocab:
            raise UserError(f"{name} has no end token. Set eos_token in its tokenizer_config.json")
        self.eos_id = self.vocab[end]
        unknown = self.named_token("unk_token") or end
        self.unknown_id = None if unknown == end else self.vocab.get(unknown)
        self.stop_ids = {self.eos_id}  # a model's generation_config.json may add more
        start = self.vocab.get(self.named_token("bos_token") or "")
        self.prefix = [id for id in backend.encode("a").ids[:1] if id == start]

    @classmethod
    def load(cls, name: str) -> "Tokenizer":
        folder = hub.locate(name)
        config_path = folder / "tokenizer_config.json"
        config = files.read_json(config_path) if config_path.exists() else {}
        config |= _template_files(folder)
        try:
            if (folder / "tokenizer.json").exists():
                backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            else:
                backend = _from_vocab_and_merges(folder, config)
            _add_listed_tokens(backend, config)
        except Exception as error:  # tokenizers raises nothing more specific
            raise UserError(f"{name} has no readable tokenizer: {error}") from error
        tokenizer = cls(backend, config, name)
        if "{#- default system prompt #}" in str(config.get("chat_template")):
            from common.chat import template

            template.take_default_system(tokenizer)
        return tokenizer

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        config = dict(self.config)
        if self.system and config.get("chat_template"):
            from common.chat import template

            config["chat_template"] = template_entry(template.with_default_system(self))
        # Under any other class name, transformers swaps in its own idea of the pre-tokenizer.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        files.write_json(folder / "tokenizer_config.json", config)

    def named_token(self, role: str) -> str | None:
        token = self.config.get(role)
        return token["content"] if isinstance(token, dict) else token

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids."""
        spec = json.loads(self.backend.to_str())
        return files.digest([self.vocab, spec["model"].get("merges"), spec["normalizer"], spec["pre_tokenizer"]])

    def __str__(self) -> str:
        return f"{self.name} ({len(self.vocab):,} tokens, fingerprint {self.fingerprint[:8]})"

    def encode(self, text: str) -> list[int]:
        return self.encode_pieces([(text, False)])[0].tolist()

    def encode_pieces(self, pieces: list[tuple[str, bool]]) -> list[np.ndarray]:
        """Encode texts, each marked with whether it continues an earlier one. Threads may share the work."""
        if self.kind == "char":
            return [self._encode_characters(text) for text, _ in pieces]
        if self.kind == "none":
            return [self._read_ids(text) for text, _ in pieces]
        if self.kind is not None:
            return [self._encode_bytes(text) for text, _ in pieces]
        starts = [text for text, continues in pieces if not continues]
        encodings = iter(self._plain.encode_batch_fast(starts, add_special_tokens=False))
        encoded = (self._encode_rest(text) if continues else next(encodings).ids for text, continues in pieces)
        return [np.array(ids, dtype=np.uint32) for ids in encoded]

    def _read_ids(self, text: str) -> np.ndarray:
        words = text.replace(",", " ").split()
        if others := [word for word in words if word not in self.vocab]:
            raise UserError(f"this model reads ids from 0 to {self.size - 1}, as in '3 1 4', not {excerpt(others[0])}")
        return np.array(list(map(int, words)), dtype=np.uint32)

    def _encode_rest(self, text: str) -> list[int]:
        """Some tokenizers put a space before every text. A character put in front takes it, and is then dropped."""
        for lead in "a0\n\u00a7":  # one of these will hardly merge with what follows
            alone, joined = self._plain.encode_batch_fast([lead, lead + text], add_special_tokens=False)
            if joined.ids[: len(alone)] == alone.ids:
                return joined.ids[len(alone) :]
        return self._plain.encode(text, add_special_tokens=False).ids

    def _encode_bytes(self, text: str) -> np.ndarray:
        runs = re.finditer(rf"(?<!\s)\s{{{_MAX_SPACES},}}", text) if len(text) > _MAX_SPACES else []
        cuts = [cut for run in runs for cut in range(run.start() + _MAX_SPACES, run.end(), _MAX_SPACES)]
        parts = (text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)]))
        return np.concatenate([self._tiktoken.encode_to_numpy(part, disallowed_special=()) for part in parts])

    def lost(self, text: str) -> Counter[str]:
        """The characters that do not come back from the text's tokens, as braces and line breaks do not from T5's."""
        if self.kind is not None:  # flatlm's own kinds keep every character, or refuse it
            return Counter()
        characters = set(text)
        for char in characters - self._keeps.keys():
            probe = f"a{char}a"  # between letters, since some tokenizers strip a text
            self._keeps[char] = normalize("NFC", probe) in normalize("NFC", self.decode(self.encode(probe)))
        return Counter({char: text.count(char) for char in sorted(characters) if not self._keeps[char]})

    def decode(self, ids: Iterable[int]) -> str:
        return self.writer.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def writer(self) -> tokenizers.Tokenizer:
        """For decoding. A byte-level decoder would take the accented letters of an added token for spelt bytes."""
        added = (token.content for token in self.backend.get_added_tokens_decoder().values())
        words = [word for word in added if not word.isascii() and self.backend.model.token_to_id(word) is None]
        if not (words and isinstance(self.backend.decoder, decoders.ByteLevel)):
            return self.backend
        writer = tokenizers.Tokenizer.from_str(self.backend.to_str())
        spelt = {word: word.encode().decode("latin-1").translate(SPELL_BYTE) for word in words}
        steps = [decoders.Replace(Regex(rf"\A{re.escape(word)}\z"), letters) for word, letters in spelt.items()]
        writer.decoder = decoders.Sequence([*steps, decoders.ByteLevel()])
        return writer

    def unassigned(self, vocab_size: int) -> list[int]:
        """Ids of a model with `vocab_size` rows that stand for no token: gaps, and padding at the end."""
        gaps = set(range(self.size)).difference(self.vocab.values()) if len(self.vocab) < self.size else ()
        return [*gaps, *range(self.size, vocab_size)]

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """The bytes of text that each id stands for; 0 for special tokens."""
        sizes = np.zeros(self.size, dtype=np.int64)
        if self.kind == "none":
            return sizes
        one_letter_per_byte = isinstance(self.backend.decoder, decoders.ByteLevel)
        for token, id in self.vocab.items():
            if one_letter_per_byte:
                sizes[id] = len(token)
            elif self.kind == "char":
                sizes[id] = len(token.encode())
            else:  # SentencePiece writes a space as U+2581 and a lone byte as <0x0A>
                sizes[id] = 1 if token.startswith("<0x") else len(token.replace("\u2581", " ").encode())
        for id, added in self.backend.get_added_tokens_decoder().items():
            sizes[id] = 0 if added.special else len(added.content.encode())
        return sizes

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """A Unigram model, such as T5's, would find `</s>` in a text by itself. In this copy no text spells it."""
        if not isinstance(self.backend.model, models.Unigram):
            return self.backend
        spec, secret = json.loads(self.backend.to_str()), uuid.uuid4().hex
        for entry in spec["model"]["vocab"]:  # [token, score]
            if entry[0] in self.special:
                entry[0] += secret
        for added in spec["added_tokens"]:
            if added["content"] in self.special:
                added["content"] += secret
        return tokenizers.Tokenizer.from_str(json.dumps(spec))

    @cached_property
    def _tiktoken(self) -> tiktoken.Encoding:
        """The same BPE, several times as fast."""
        ordinary = {token: id for token, id in self.vocab.items() if token not in self.special}
        ranks = {token.translate(_READ_BYTE).encode("latin-1"): id for token, id in ordinary.items()}
        pattern = self.config["flatlm_pattern"]
        return tiktoken.Encoding(self.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=self.special)

    def _encode_characters(self, text: str) -> np.ndarray:
        try:
            return np.fromiter(map(self.vocab.__getitem__, text), np.uint32, len(text))
        except KeyError as unknown:
            raise UserError(f"{unknown} is not among the characters that the tokenizer was made from") from None


def _template_files(folder: Path) -> Json:
    """Templates that are files win over those in tokenizer_config.json, as in transformers."""
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    named = {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items() if path.exists()}
    return {"chat_template": template_entry(named)} if named else {}


def template_entry(named: dict[str, str]) -> str | list[dict[str, str]]:
    """Chat templates as tokenizer_config.json holds them."""
    if named.keys() == {"default"}:
        return named["default"]
    return [{"name": name, "template": source} for name, source in named.items()]


def _from_vocab_and_merges(folder: Path, config: Json) -> tokenizers.Tokenizer:
    """Qwen's and GPT-2's older layout, in which the class name stands for the rules."""
    family = config.get("tokenizer_class", "").removesuffix("Fast")
    if family not in ("Qwen2Tokenizer", "GPT2Tokenizer"):
        raise ValueError("it lacks tokenizer.json")
    model = models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    backend = byte_level(model, WORD_PATTERN)
    if family == "Qwen2Tokenizer":
        backend.normalizer = normalizers.NFC()
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return backend


def _add_listed_tokens(backend: tokenizers.Tokenizer, config: Json) -> None:
    """As in transformers, the added tokens that only tokenizer_config.json lists are tokens too."""
    known = backend.get_added_tokens_decoder()
    for id, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if int(id) not in known:
            backend.add_tokens([AddedToken(**token)])
