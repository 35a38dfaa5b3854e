"""Conversations as tokens, with the replies marked. Only the template can write a control token."""

import itertools
import os
import re
import uuid
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import AddedToken

from common.console import UserError, notice
from common.conversations import IMAGE, Conversation
from common.images import Gallery
from common.template import CHATML, PLAIN, TOOLS_AS_TEXT, Template
from common.tokenizer import Tokenizer
from model_vision import FIRST_IMAGE_ID

_NONCE = f"\ufdd0{uuid.uuid4().hex}"  # no text holds it
_PICTURE = f"{IMAGE}{uuid.uuid4().hex[:12]}"  # one token of a picture


class Rendered(NamedTuple):
    text: str  # with control tokens under their aliases
    replies: list[tuple[int, int, float]]  # where each starts, where its end token ends, and its weight
    images: list[range]  # the ids of its pictures, in order

    def shows(self, conversation: Conversation) -> bool:
        turns = (message for message in conversation.messages if message["role"] != "tool")  # those may be escaped
        texts = (
            turn.get(key, "").removeprefix("<think>") for turn in turns for key in ("content", "reasoning_content")
        )
        return all(re.split(f"[\n{IMAGE}]", text.strip())[0][:40] in self.text for text in texts)


class Encoded(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray  # of each token as a target: a reply's weight, else 0
    turn_ends: list[int]  # the number of tokens up to the end of each trained reply


def template_of(tokenizer: Tokenizer) -> str | None:
    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):  # several, by name
        return {entry["name"]: entry["template"] for entry in source}.get("default")
    return source


def of_model(tokenizer: Tokenizer) -> "Chat | None":
    """The chat format of a model that was trained to chat. Qwen's base models have a template, but never end a turn."""
    try:
        chat = Chat(tokenizer) if template_of(tokenizer) else None
    except UserError as error:
        notice(f"warning: {tokenizer.name} is used without its chat template: {error}")
        return None
    return chat if chat and chat.end_id in tokenizer.stop_ids else None


def as_it_is(tokenizer: Tokenizer) -> "Chat":
    """A chat model's own format. A base model gets no template: just the texts, and the end token after a reply."""
    return of_model(tokenizer) or Chat(tokenizer, "{{- bos_token }}" * bool(tokenizer.prefix) + PLAIN)


def for_training(base: Tokenizer) -> "Chat":
    """The base's chat format, or ChatML, on a new tokenizer that ends at the end of a turn."""
    backend, config = tokenizers.Tokenizer.from_str(base.backend.to_str()), dict(base.config)
    if not template_of(base):
        backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        config["chat_template"] = "{{- bos_token }}" * bool(base.prefix) + CHATML
    try:
        chat = Chat(Tokenizer(backend, config, base.name))
    except UserError as error:
        advice = ". Without its chat_template, it would get ChatML" if template_of(base) else ""
        raise UserError(f"{base.name}: {error}{advice}") from error
    config["eos_token"] = backend.id_to_token(chat.end_id)
    chat.tokenizer.eos_id, chat.tokenizer.stop_ids = chat.end_id, base.stop_ids | {chat.end_id}
    if "eos_token" in chat.template.source:  # it must go on meaning what it meant
        config["eos_token"] = base.named_token("eos_token")
    return chat


class Chat:
    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.gallery: Gallery | None = None  # of a model that reads pictures
        roles = ("bos_token", "eos_token", "pad_token", "unk_token")
        self._variables = {role: tokenizer.named_token(role) or "" for role in roles}
        self.template = Template(source or template_of(tokenizer) or CHATML, self._variables)

        # The tokenizer reads a control token's name as plain text. This copy knows each under a secret alias too.
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self._backend.encode_special_tokens = True
        self._backend.post_processor = None
        added = tokenizer.backend.get_added_tokens_decoder()
        secret = [
            AddedToken(_NONCE + name, lstrip=added[id].lstrip, rstrip=added[id].rstrip, normalized=False)
            for name, id in tokenizer.special.items()
        ]
        self._backend.add_tokens([*secret, AddedToken(_PICTURE, normalized=False)])
        known = self._backend.get_vocab()
        aliases = {known[_NONCE + name]: id for name, id in tokenizer.special.items()}
        aliases[known[_PICTURE]] = FIRST_IMAGE_ID
        self._real_ids = np.arange(max(tokenizer.size, max(aliases) + 1), dtype=np.uint32)
        self._real_ids[list(aliases)] = list(aliases.values())
        names = "|".join(map(re.escape, sorted(tokenizer.special, key=len, reverse=True))) or "(?!)"
        self._control, self._alias = re.compile(names), re.compile(f"{_NONCE}(?:{names})")

        letter = "a" if "a" in tokenizer.vocab else max(tokenizer.vocab.keys() - tokenizer.special.keys())
        turns = [{"role": "user", "content": letter}, {"role": "assistant", "content": letter}]
        asking, asked = ("".join(text for _, text in self._pieces(Conversation(turns[:1]), x)) for x in (True, False))
        self._header = asking[len(os.path.commonprefix([asking, asked])) :]  # what opens a reply, and is not trained
        (sample,) = self.encode([self.render(Conversation(turns))])
        self.end_id = int(sample.ids[sample.turn_ends[0] - 1])
        self.marker_ids = sorted(set(sample.ids.tolist()) & set(tokenizer.special.values()))

    def _escaped(self, value: Any) -> Any:
        """Break up each control token's name in the user's text, until the template's own have their aliases."""
        if isinstance(value, str):
            return self._control.sub(lambda match: match[0][0] + _NONCE + match[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _pieces(self, conversation: Conversation, add_generation_prompt: bool) -> list[tuple[int | None, str]]:
        uses_tools = conversation.tools or any("tool_calls" in m or m["role"] == "tool" for m in conversation.messages)
        if uses_tools and "tool_calls" not in self.template.source:
            notice("the chat template knows no tools: it now writes them as text, and is saved that way")
            self.template = Template(TOOLS_AS_TEXT + self.template.source, self._variables)
            self.tokenizer.config["chat_template"] = self.template.source
        pieces, escaped = [], Conversation(*map(self._escaped, conversation))
        for message in escaped.messages:
            if message.pop("images", None) and self.gallery:
                message["content"] = message["content"].replace(IMAGE, _PICTURE * self.gallery.config.image_tokens)
        for number, text in self.template.render(escaped, add_generation_prompt):
            plain = [part.replace(_NONCE, "") for part in self._control.split(text)]
            if self.tokenizer.kind == "char":
                self.tokenizer.encode("".join(plain).replace(_PICTURE, ""))  # the copy would drop an unknown character
            controls = [_NONCE + name for name in self._control.findall(text)]
            pieces.append((number, "".join(a + b for a, b in zip(plain, [*controls, ""], strict=True))))
        return pieces

    def render(self, conversation: Conversation) -> Rendered:
        text, spans = "", {}
        for number, piece in self._pieces(conversation, add_generation_prompt=False):
            if number is not None and (controls := list(self._alias.finditer(piece))):
                start = len(os.path.commonprefix([piece, self._header]))
                spans[number] = (len(text) + start, len(text) + controls[-1].end())
            text += piece
        replies = []
        for number, message in enumerate(conversation.messages):
            if message["role"] == "assistant":
                start, end = spans.get(number, (0, 0))
                if start >= end:
                    raise UserError("the chat template does not write this reply followed by an end token")
                replies.append((start, end, message.get("weight", 1.0)))
        return Rendered(text, replies, self._images(conversation, text))

    def _images(self, conversation: Conversation, text: str) -> list[range]:
        paths = [path for message in conversation.messages for path in message.get("images", [])]
        if paths and not self.gallery:
            advice = "sft.py teaches it with --vision_tower=facebook/dinov2-small; --image_field= leaves them out"
            raise UserError(f"this model reads no pictures ({advice})")
        images = [self.gallery.ids(path) for path in paths] if self.gallery else []
        if text.count(_PICTURE) != sum(map(len, images)):
            raise UserError("the chat template does not write each picture once")
        return images

    def encode(self, conversations: list[Rendered]) -> list[Encoded]:
        """Several at once, on all cores."""
        encodings = self._backend.encode_batch([one.text for one in conversations], add_special_tokens=False)
        results = []
        for rendered, encoding in zip(conversations, encodings, strict=True):
            ends = np.array([end for _, end in encoding.offsets])
            weights, turn_ends = np.zeros(len(ends), dtype=np.float16), []
            for start, end, weight in rendered.replies:
                first, last = np.searchsorted(ends, [start, end], side="right")
                weights[first:last] = weight
                turn_ends += [int(last)] * (weight > 0)
            ids = self._real_ids[encoding.ids]
            ids[ids == FIRST_IMAGE_ID] = [id for image in rendered.images for id in image]
            results.append(Encoded(ids, weights, turn_ends))
        return results

    def prompt(self, conversation: Conversation) -> list[int]:
        """The ids after which the model writes its reply."""
        text = "".join(piece for _, piece in self._pieces(conversation, add_generation_prompt=True))
        return self.encode([Rendered(text, [], self._images(conversation, text))])[0].ids.tolist()

    def decode(self, ids: list[int]) -> str:
        runs = itertools.groupby(ids, key=lambda id: id >= FIRST_IMAGE_ID)
        return "".join(f"<{len([*run])} image tokens>" if shown else self.tokenizer.decode(run) for shown, run in runs)
