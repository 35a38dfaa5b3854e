"""How llama.cpp must read a prompt to get the ids that were trained. `export.py --check` shows whether it does."""

import os
import re

from common.chat import chat, template
from common.chat.conversations import Conversation, user_turn
from common.tokenizer import Tokenizer

_ASKING = Conversation([user_turn("Hello")])


def additions(tokenizer: Tokenizer, chat_format: chat.Chat | None) -> tuple[bool, bool]:
    """Whether a prompt gets the start token, and whether SentencePiece puts a space before a text that has none.

    llama.cpp has one answer for the start of a text and for what follows a special token, so a chat's prompt decides.
    """
    ids, text = tokenizer.prefix + tokenizer.encode("Hello"), "Hello"
    if chat_format:
        ids = chat_format.prompt(_ASKING)
        text = chat.joined(chat_format.template.render(chat_format.with_system(_ASKING), True))
    spaces = str([tokenizer.backend.id_to_token(id) for id in ids]).count("\u2581")
    return bool(tokenizer.prefix) and ids[:1] == tokenizer.prefix, spaces > text.count(" ") + text.count("\u2581")


def difference(tokenizer: Tokenizer, name: str, trained: list[int], ids: list[int]) -> str:
    first = len(os.path.commonprefix([trained, ids]))
    shown = slice(max(0, first - 1), first + 3)
    theirs, ours = ([tokenizer.backend.id_to_token(id) for id in one[shown]] for one in (ids, trained))
    return f"llama.cpp reads {name} as other ids than were trained: {theirs} in place of {ours}"


def options(tokenizer: Tokenizer) -> list[str]:
    """What its programs need to write the prompt that was trained. They turn enable_thinking on unasked."""
    chat_format = chat.of_model(tokenizer)
    if not chat_format or "enable_thinking" not in chat_format.template.source:
        return []
    thinking = chat.Chat(tokenizer, "{%- set enable_thinking = true %}" + chat_format.template.source)
    is_same = thinking.prompt(_ASKING) == chat_format.prompt(_ASKING)
    return [] if is_same else ["--reasoning", "off"]


def templates(tokenizer: Tokenizer) -> list[dict[str, str]]:
    """Every named template. Each sets the tokens that llama.cpp would leave out, or fill with another."""
    roles = ["pad_token", "unk_token"]
    if not tokenizer.named_token("bos_token"):
        roles.append("bos_token")

    def completed(source: str) -> str:
        used = (role for role in roles if role in source)
        tokens = "".join(f"{{%- set {role} = {tokenizer.named_token(role) or ''!r} %}}\n" for role in used)
        return tokens + source

    return [
        {"name": name, "template": completed(source)}
        for name, source in template.with_default_system(tokenizer).items()
    ]


def model_name(stem: str) -> str:
    """Under Phi-3's name, llama.cpp drops the whitespace after special tokens, or fails to load the file."""
    return re.sub(r"(?i)(phi)-?3", r"\1_3", stem)
