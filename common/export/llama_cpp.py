"""How llama.cpp reads a prompt: which of its options give the ids that were trained, and where none do."""

import json
import os
import re
from contextlib import suppress
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

from common.chat import chat, default_system
from common.chat.conversations import Conversation
from common.console import UserError
from common.tokenizer import Tokenizer

_TEXTS = {"plain text": "Hello, it's 12345.\nA  b", "text that is not in Unicode's NFC": "cafe\u0301"}
_TURNS = [("user", "Hello, it's 12345."), ("assistant", "Yes."), ("user", "And now?")]


class Reading(NamedTuple):
    adds_start: bool  # the start token goes before every prompt
    adds_space: bool  # SentencePiece only: a space goes before the text, and after every added token
    differences: list[str]  # from the ids that the model was trained on


class _Probe(NamedTuple):
    name: str
    text: str
    ids: list[int]  # as in training


def best_reading(tokenizer: Tokenizer, chat_format: chat.Chat | None, whole_words: bool) -> Reading:
    """The options that best reproduce the trained ids. One choice serves all prompts, so chat prompts take priority.

    `whole_words` says that llama.cpp takes a word which is in the vocabulary without merging up to it.
    """
    probes = _chat_probes(chat_format) if chat_format else []
    probes += [_Probe(name, text, tokenizer.prefix + tokenizer.encode(text)) for name, text in _TEXTS.items()]
    adds_start = bool(tokenizer.prefix) and probes[0].ids[:1] == tokenizer.prefix
    start = tokenizer.prefix if adds_start else []

    def read(adds_space: bool) -> list[list[int]]:
        theirs = _imitation(tokenizer, adds_space, whole_words)
        texts = (probe.text.removeprefix(tokenizer.decode(start)) for probe in probes)  # llama-server never doubles it
        return [start + theirs.encode(text, add_special_tokens=False).ids for text in texts]

    is_sentencepiece = getattr(tokenizer.backend.model, "byte_fallback", False)
    choices = [True, False] if is_sentencepiece else [False]
    results = {space: read(space) for space in choices}

    def mismatches(space: bool) -> list[bool]:
        return [probe.ids != ids for probe, ids in zip(probes, results[space], strict=True)]

    adds_space = min(results, key=mismatches)

    found: dict[str, str] = {}
    for probe, ids in zip(probes, results[adds_space], strict=True):
        if ids != probe.ids:
            found.setdefault(probe.name, difference(tokenizer, probe.name, probe.ids, ids))
    return Reading(adds_start, adds_space, list(found.values()))


def _conversation(turns: list[tuple[str, str]]) -> Conversation:
    return Conversation([{"role": role, "content": content} for role, content in turns])


def _chat_probes(chat_format: chat.Chat) -> list[_Probe]:
    probes = []
    for turns in (_TURNS[:1], _TURNS, [("system", "Be brief."), *_TURNS]):
        with suppress(UserError):  # a template may refuse a system turn
            pieces = chat_format.template.render(chat_format.with_system(_conversation(turns)), True)
            text = "".join(piece for _, piece in pieces)
            probes.append(_Probe("a chat prompt", text, chat_format.prompt(_conversation(turns))))
    return probes


def _imitation(tokenizer: Tokenizer, adds_space: bool, whole_words: bool) -> tokenizers.Tokenizer:
    """The tokenizer without the rules that a GGUF file cannot hold."""
    spec = json.loads(tokenizer.backend.to_str())
    spec["normalizer"] = None
    spec["model"]["ignore_merges"] = whole_words
    for added in spec["added_tokens"]:
        added |= dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized"], False)
    steps = json.dumps(spec["pre_tokenizer"]).replace('"add_prefix_space": true', '"add_prefix_space": false')
    spec["pre_tokenizer"] = None if spec["model"]["byte_fallback"] else json.loads(steps)
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if spec["model"]["byte_fallback"]:
        space = normalizers.Prepend("\u2581" if adds_space else "")
        backend.normalizer = normalizers.Sequence([space, normalizers.Replace(" ", "\u2581")])
    return backend


def difference(tokenizer: Tokenizer, name: str, trained: list[int], ids: list[int]) -> str:
    first = len(os.path.commonprefix([trained, ids]))  # type: ignore[type-var]
    shown = slice(max(0, first - 1), first + 3)
    theirs, ours = ([tokenizer.backend.id_to_token(id) for id in one[shown]] for one in (ids, trained))
    return f"llama.cpp reads {name} as other ids than were trained: {theirs} in place of {ours}"


def options(tokenizer: Tokenizer) -> list[str]:
    """What its programs need to write the prompt that was trained. They turn enable_thinking on unasked."""
    chat_format = chat.of_model(tokenizer)
    if not chat_format or "enable_thinking" not in chat_format.template.source:
        return []
    thinking = chat.Chat(tokenizer, "{%- set enable_thinking = true %}" + chat_format.template.source)
    is_same = thinking.prompt(_conversation(_TURNS)) == chat_format.prompt(_conversation(_TURNS))
    return [] if is_same else ["--reasoning", "off"]


def templates(tokenizer: Tokenizer, default: str) -> list[dict[str, str]]:
    """Every named template. Each sets the tokens that llama.cpp would leave out, or fill with another."""
    entry = tokenizer.config.get("chat_template")
    named = {one["name"]: one["template"] for one in entry} if isinstance(entry, list) else {}
    roles = ["pad_token", "unk_token"]
    if not tokenizer.named_token("bos_token"):
        roles.append("bos_token")

    def completed(source: str) -> str:
        used = (role for role in roles if role in source)
        tokens = "".join(f"{{%- set {role} = {tokenizer.named_token(role) or ''!r} %}}\n" for role in used)
        return tokens + default_system.written(source, tokenizer.system)

    return [{"name": name, "template": completed(source)} for name, source in (named | {"default": default}).items()]


def model_name(stem: str) -> str:
    """Under Phi-3's name, llama.cpp drops the whitespace after special tokens, or fails to load the file."""
    return re.sub(r"(?i)(phi)-?3", r"\1_3", stem)
