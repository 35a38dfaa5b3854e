"""Conversations as tokens, with the replies marked. Only the template can write a special token."""

import bisect
import itertools
import os
import re
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import AddedToken

from common.chat.conversations import IMAGE, Conversation, opening
from common.chat.images import Gallery
from common.chat.template import PLAIN, Pieces, Template, Templates, TemplateSettings, chosen_templates, named_templates
from common.chat.turns import Message
from common.console import UserError, excerpt, notice
from common.finding import valid_text
from common.tokenizer import Tokenizer, template_entry
from model_vision import FIRST_IMAGE_ID

_NONCE = f"\ufdd0{uuid.uuid4().hex}"  # no text holds it
_PICTURE = f"{IMAGE}{uuid.uuid4().hex[:12]}"  # one token of a picture
_DEFAULTS = TemplateSettings()
_MARGIN = 256  # tokens beside the cut of a text's part, which may differ from those of the whole text


class Rendered(NamedTuple):
    text: str  # with special tokens under their aliases
    replies: list[tuple[int, int, float]]  # where each starts, where its end token ends, and its weight
    images: list[range]  # the ids of its pictures, in order
    parts: Sequence[tuple[int, int, float]] = ()  # stretches that have a weight of their own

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


def joined(pieces: Pieces) -> str:
    return "".join(text for _, text in pieces)


def of_model(tokenizer: Tokenizer, cfg: TemplateSettings | None = None) -> "Chat | None":
    """The chat format of a model that was trained to chat. Qwen's base models have a template, but never end a turn.

    `cfg` is given where prompts are to be answered. The tokenizer keeps what it sets, so that it is saved.
    """
    _set_system(tokenizer, cfg)
    is_set = cfg and (cfg.chat_template or cfg.template_args)
    if cfg and is_set:
        tokenizer.config["chat_template"] = template_entry(chosen_templates(tokenizer, cfg))
    if "default" not in named_templates(tokenizer.config):
        return None
    try:
        chat = Chat(tokenizer)
    except UserError as error:
        if cfg:
            advice = "Give another --chat_template, or run sft.py with one first. generate.py --raw needs none"
            raise UserError(f"{tokenizer.name}: {error}. {advice}") from error
        notice(f"{tokenizer.name} is taken as a base model: {error}")
        return None
    if is_set and chat.end_id not in tokenizer.stop_ids:
        end = tokenizer.decode([chat.end_id])
        raise UserError(f"the template ends a reply with {end}, at which {tokenizer.name} does not stop. Run sft.py")
    return chat if chat.end_id in tokenizer.stop_ids else None


def _set_system(tokenizer: Tokenizer, cfg: TemplateSettings | None) -> None:
    if cfg and cfg.system is not None:
        tokenizer.system = valid_text(cfg.system, "system") or None


def adopt_system(chat: "Chat", cfg: Any, found: set[str | None]) -> None:
    """A system prompt that every training row has becomes the model's default, unless `system` is set."""
    if len(found) == 1 and getattr(cfg, "system", None) is None and chat.has_roles:
        (shared,) = found
        if shared and shared != chat.tokenizer.system:
            notice(f"every row has the system prompt {excerpt(shared)}, so it becomes the model's default")
            chat.tokenizer.system = shared


def format_of(tokenizer: Tokenizer, cfg: TemplateSettings | None = None) -> "Chat":
    """A chat model's own format. A base model gets no template: just the texts, and the end token after a reply."""
    if chat := of_model(tokenizer, cfg):
        return chat
    if cfg and cfg.system:
        raise UserError(f"{tokenizer.name} takes no system prompt: it was not trained to chat. Run sft.py on it")
    return Chat(tokenizer, "{{- bos_token }}" + PLAIN if tokenizer.prefix else PLAIN)


def for_training(base: Tokenizer, cfg: TemplateSettings = _DEFAULTS) -> "Chat":
    """The user's chat format, the base's, or ChatML, on a new tokenizer that ends at the end of a turn."""
    backend, config = tokenizers.Tokenizer.from_str(base.backend.to_str()), dict(base.config)
    named, markers = chosen_templates(base, cfg), []
    if cfg.chat_template or not named_templates(base.config):
        markers = list(dict.fromkeys(re.findall(r"<\|\w+\|>|<(?:start|end)_of_\w+>", named["default"])))
        backend.add_special_tokens([marker for marker in markers if marker not in base.special])
    config["chat_template"] = template_entry(named)
    tokenizer = Tokenizer(backend, config, base.name)
    tokenizer.system = base.system
    try:
        chat = Chat(tokenizer)
    except UserError as error:
        advice = "--chat_template gives it another one, such as chatml. Markers such as <|end|> become special tokens"
        raise UserError(f"{base.name}: {error}. {advice}") from error
    chat.marker_ids = sorted({*chat.marker_ids, *(tokenizer.vocab[marker] for marker in markers)})
    config["eos_token"] = backend.id_to_token(chat.end_id)
    stops = {id for id in base.stop_ids if not base.decode([id]).strip().isalnum()}  # a word would cut every reply
    tokenizer.eos_id, tokenizer.stop_ids = chat.end_id, stops | {chat.end_id}
    if any("eos_token" in source for source in named.values()):  # it must go on meaning what it meant
        config["eos_token"] = base.named_token("eos_token")
    _set_system(tokenizer, cfg)
    return chat


class Chat:
    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        if tokenizer.kind == "none":
            raise UserError("a model of bare ids cannot chat. pretrain.py tunes it on rows of input_ids and labels")
        self.tokenizer = tokenizer
        self.gallery: Gallery | None = None  # of a model that reads pictures
        self.templates = Templates(tokenizer, source)

        # The tokenizer reads a special token's name as plain text. This copy knows each under a secret alias too.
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
        self.letter: str = letter  # for probing the template: even a vocabulary of characters has it
        turns = [{"role": "user", "content": letter}, {"role": "assistant", "content": letter}]
        self.header = self._find_header(turns)  # what opens a reply, and is not trained
        (sample,) = self.encode([self.render(Conversation(turns))])
        self.end_id = int(sample.ids[sample.turn_ends[0] - 1])
        if self.end_id not in tokenizer.special.values():
            raise UserError("the chat template does not end a reply with a special token")
        self.marker_ids = sorted(set(sample.ids.tolist()) & set(tokenizer.special.values()))

    @property
    def template(self) -> Template:
        return self.templates.named["default"]

    @property
    def has_roles(self) -> bool:
        """False for a base model, which reads just the texts."""
        return not self.template.source.endswith(PLAIN)

    def _find_header(self, turns: list[Message]) -> str:
        asking = joined(self.pieces(Conversation(turns[:1]), True))
        before = joined(list(itertools.takewhile(lambda piece: piece[0] != 1, self.pieces(Conversation(turns), False))))
        return asking[len(os.path.commonprefix([asking, before])) :]

    def escaped(self, value: Any) -> Any:
        """Break up each special token's name in the user's text, until the template's own have their aliases."""
        if isinstance(value, str):
            return self._control.sub(lambda match: match[0][0] + _NONCE + match[0][1:], value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return [self.escaped(item) for item in value] if isinstance(value, list) else value

    def aliased(self, text: str) -> str:
        """A template's output, with its special tokens under their aliases and the user's text whole again."""
        plain = [part.replace(_NONCE, "") for part in self._control.split(text)]
        if self.tokenizer.kind == "char":
            self.tokenizer.encode("".join(plain).replace(_PICTURE, ""))  # the copy would drop an unknown character
        controls = [_NONCE + name for name in self._control.findall(text)]
        return "".join(a + b for a, b in zip(plain, [*controls, ""], strict=True))

    def with_system(self, conversation: Conversation) -> Conversation:
        """With the model's default system prompt, unless it has one."""
        if conversation.system is not None or not self.has_roles:
            return conversation
        return conversation._replace(messages=opening(self.tokenizer.system) + conversation.messages)

    def pieces(self, conversation: Conversation, add_generation_prompt: bool) -> Pieces:
        escaped = Conversation(*map(self.escaped, self.with_system(conversation)))
        added = len(escaped.messages) - len(conversation.messages)
        for message in escaped.messages:
            if message.pop("images", None):
                message["content"] = self._with_pictures(message["content"])
        pieces: Pieces = []
        for number, text in self.templates.render(escaped, add_generation_prompt):
            own_number = None if number is None or number < added else number - added
            pieces.append((own_number, self.aliased(text)))
        return pieces

    def _with_pictures(self, text: str) -> str:
        return text.replace(IMAGE, _PICTURE * self.gallery.config.image_tokens) if self.gallery else text

    def render(self, conversation: Conversation) -> Rendered:
        """As the template writes it. `replies.as_asked` also checks that this is right to train on."""
        return self.assemble(conversation, self.pieces(conversation, add_generation_prompt=False), self.header)

    def assemble(self, conversation: Conversation, pieces: Pieces, header: str) -> Rendered:
        """Join the pieces, and find what is trained in them."""
        messages, text, length, spans = conversation.messages, joined(pieces), 0, {}
        for number, piece in pieces:
            if number is not None and messages[number]["role"] != "assistant":
                spans[number] = (length, length + len(piece))
            elif number is not None and (controls := list(self._alias.finditer(piece))):
                spans[number] = (length + len(os.path.commonprefix([piece, header])), length + controls[-1].end())
            length += len(piece)
        replies, parts = [], []
        for number, message in enumerate(messages):
            start, end = spans.get(number, (0, 0))
            if message["role"] == "assistant":
                if start >= end:
                    raise UserError("the chat template does not write this reply followed by an end token")
                replies.append((start, end, message.get("weight", 1.0)))
            if "parts" in message:
                parts += [(start + a, start + b, weight) for a, b, weight in self._parts(message, text[start:end])]
        return Rendered(text, replies, self._images(conversation, text), parts)

    def _parts(self, message: Message, written: str) -> list[tuple[int, int, float]]:
        """A message's parts, counted in what the template wrote of it."""
        content = self._with_pictures(message["content"])
        written = self._alias.sub(lambda match: IMAGE * len(match[0]), written)  # an alias may spell a short content
        find = written.find if message["role"] == "assistant" else written.rfind  # past the role's name
        shown = content if content in written else content.strip()
        if (start := find(shown)) < 0:
            raise UserError("the chat template rewrites a turn of which a part is to be trained. Set --chat_template")

        def place(offset: int) -> int:
            offset = len(self._with_pictures(message["content"][:offset])) - content.find(shown)
            return start + min(max(offset, 0), len(shown))

        return [(place(first), place(last), weight) for first, last, weight in message["parts"]]

    def _images(self, conversation: Conversation, text: str) -> list[range]:
        paths = [path for message in conversation.messages for path in message.get("images", [])]
        if paths and not self.gallery:
            advice = "sft.py teaches it with --vision_tower=facebook/dinov2-small; --image_field= leaves them out"
            raise UserError(f"this model reads no pictures ({advice})")
        images = [self.gallery.ids(path) for path in paths] if self.gallery else []
        if text.count(_PICTURE) != sum(map(len, images)):
            raise UserError("the chat template does not write each picture once")
        return images

    def encode(self, conversations: list[Rendered], limit: int | None = None) -> list[Encoded]:
        """Several at once, on all cores. With `limit`, a long one may end early, though after more tokens than that."""
        texts = [self._enough(one.text, limit) for one in conversations]
        return list(map(self._weighted, conversations, self._backend.encode_batch(texts, add_special_tokens=False)))

    def _enough(self, text: str, limit: int | None, from_end: bool = False) -> str:
        """The text, or a part of it with more than `limit` tokens. Tokenizing takes 300 bytes for each character."""
        size = 16 * (limit + _MARGIN) if limit else len(text)
        while limit and size < len(text):
            part = text[-size:] if from_end else text[:size]
            if len(self._backend.encode(part, add_special_tokens=False)) > limit + _MARGIN:
                return part
            size *= 2
        return text

    def _weighted(self, rendered: Rendered, encoding: tokenizers.Encoding) -> Encoded:
        aliased_ids = encoding.ids
        ids = self._real_ids[np.array(aliased_ids, dtype=np.int64)]

        def end_of(place: int) -> int:
            """A token counts where its last character stands. A special token may swallow the whitespace around it."""
            start, end = encoding.token_to_chars(place) or (0, 0)  # None is only for a token with no text
            return end if ids.item(place) == aliased_ids[place] else start + len(rendered.text[start:end].rstrip())

        weights, turn_ends = np.zeros(len(ids), dtype=np.float16), []
        for number, (start, end, weight) in enumerate([*rendered.replies, *rendered.parts]):
            first, last = (bisect.bisect_right(range(len(ids)), border, key=end_of) for border in (start, end))
            weights[first:last] = weight
            if weight > 0 and number < len(rendered.replies):
                turn_ends.append(last)
        if rendered.images:
            shown = ids == FIRST_IMAGE_ID
            ids[shown] = [id for image in rendered.images for id in image][: shown.sum()]
            weights[shown] = 0
        return Encoded(ids, weights, turn_ends)

    def prompt(self, conversation: Conversation, limit: int | None = None) -> list[int]:
        """The ids after which the model writes its reply. With `limit`, only the last so many are sure to be there."""
        text = joined(self.pieces(conversation, add_generation_prompt=True))
        images = self._images(conversation, text)
        text = text if images else self._enough(text, limit, from_end=True)
        return self.encode([Rendered(text, [], images)])[0].ids.tolist()

    def decode(self, ids: list[int]) -> str:
        runs = itertools.groupby(ids, key=lambda id: id >= FIRST_IMAGE_ID)
        return "".join(f"<{len([*run])} image tokens>" if shown else self.tokenizer.decode(run) for shown, run in runs)

    def marked(self, ids: np.ndarray, weights: np.ndarray) -> str:
        """The text, with the trained tokens in double brackets."""
        runs = itertools.groupby(zip(ids.tolist(), weights > 0, strict=True), key=lambda pair: pair[1])
        texts = ((trained, self.decode([id for id, _ in run])) for trained, run in runs)
        return "".join(f"[[{text}]]" if trained else text for trained, text in texts)
