"""A Modelfile for Ollama. Its template is in Go's language, so it is rebuilt from what the chat template writes."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from common.chat import chat
from common.chat.conversations import Conversation
from common.console import UserError, excerpt, notice
from common.tokenizer import Tokenizer

SYSTEM, PROMPT, RESPONSE = "{{ .System }}", "{{ .Prompt }}", "{{ .Response }}"
_SLOT = "\ue000Text"  # stands for what a turn says. No template holds it
_PARAMETERS = {"repetition_penalty": "repeat_penalty"}  # the others have transformers' names


class _Format(NamedTuple):
    """The fixed texts of a chat format."""

    system_start: str
    system_end: str
    no_system: str  # opens a conversation that has no system prompt
    user_start: str
    reply_start: str  # from the end of a user's text to an earlier reply
    reply_end: str
    asking: str  # from the end of the last user's text to where the model writes


def modelfile(gguf_name: str, tokenizer: Tokenizer, context: int, sampling: Mapping[str, float] | None = None) -> str:
    lines = [_line("FROM", f"./{gguf_name}"), f"PARAMETER num_ctx {min(context, 4096)}\n"]
    lines += [_line("PARAMETER stop", tokenizer.decode([id])) for id in sorted(tokenizer.stop_ids)]
    chat_format = chat.of_model(tokenizer)
    try:
        template, system = _template(_format(chat_format)) if chat_format else (PROMPT, "")
    except UserError as error:
        notice(f"warning: the Modelfile has no TEMPLATE, so Ollama will guess one: {error}")
        template = system = ""
    if tokenizer.system and not _can_quote(tokenizer.system):
        notice("warning: a Modelfile cannot hold this system prompt. In Ollama, give it with `/set system`")
    elif tokenizer.system:
        system = tokenizer.system
    lines += [f'{name} """{text}"""\n' for name, text in (("TEMPLATE", template), ("SYSTEM", system)) if text]
    lines += [f"PARAMETER {_PARAMETERS.get(name, name)} {value}\n" for name, value in (sampling or {}).items()]
    return "".join(lines)


def _line(command: str, text: str) -> str:
    if not _can_quote(text):
        notice(f"warning: the Modelfile lacks {command} {excerpt(text)}, which Ollama would read as something else")
        return ""
    quotes = '"""' if '"' in text else '"'
    return f"{command} {quotes}{text}{quotes}\n"


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes: three quotes may end a text, and its reader drops what is not printable."""
    return '"""' not in text and re.sub("[\n\t]", "", text).isprintable()


def _literal(text: str) -> str:
    """Escape text for a Go template. What would start an action, or cannot be quoted, is spelt as a Go string."""

    def spell(match: re.Match) -> str:
        if match[0] not in '{"' and _can_quote(match[0]):
            return match[0]
        return f'{{{{ "\\U{ord(match[0]):08x}" }}}}'

    return re.sub(r'\{(?=\{|\Z)|"(?="")|[^ -~]', spell, text)


def _format(chat_format: chat.Chat) -> _Format:
    def around(*roles: str) -> list[str]:
        """What the template writes before, between and after the texts of these turns."""
        messages = [{"role": role, "content": _SLOT} for role in roles]
        text = "".join(piece for _, piece in chat_format.template.render(Conversation(messages), True))
        start = chat_format.tokenizer.decode(chat_format.tokenizer.prefix)  # Ollama adds the start token itself
        parts = text.removeprefix(start).split(_SLOT)
        if len(parts) != len(roles) + 1:
            raise UserError("the chat template does not write the text of each turn once, as it is")
        return parts

    system_start, after_system, reply_start, after_reply, asking = around("system", "user", "assistant", "user")
    opening, _ = around("user")
    user_start = after_reply.rpartition(chat_format.tokenizer.decode([chat_format.end_id]))[2].lstrip("\n")
    if not (after_system.endswith(user_start) and opening.endswith(user_start)):
        raise UserError("the chat template does not write the system prompt as a turn of its own")

    later = ("user", "assistant") * 2 + ("user",)
    rest = [reply_start, after_reply] * 2 + [asking]
    if around(*later) != [opening, *rest] or around("system", *later) != [system_start, after_system, *rest]:
        raise UserError("the chat template does not write every exchange alike")
    system_end, no_system, reply_end = (text.removesuffix(user_start) for text in (after_system, opening, after_reply))
    return _Format(system_start, system_end, no_system, user_start, reply_start, reply_end, asking)


def _template(texts: _Format) -> tuple[str, str]:
    """The template, and the system prompt that the model gets by default."""
    default = texts.no_system.removeprefix(texts.system_start).removesuffix(texts.system_end)
    is_a_turn = default and texts.no_system == texts.system_start + default + texts.system_end
    if not (is_a_turn and _can_quote(default)):
        default = ""
    go = _Format(*map(_literal, texts))
    system = "{{ if .System }}" + go.system_start + SYSTEM + go.system_end
    no_system = "" if default else go.no_system

    if not no_system and go.reply_start == go.asking:  # one exchange, which Ollama repeats
        return system + "{{ end }}" + go.user_start + PROMPT + go.asking + RESPONSE + go.reply_end, default
    opening = system + "{{ else }}" + no_system + "{{ end }}"
    user = '{{ if eq .Role "user" }}' + go.user_start + "{{ .Content }}"
    reply = '{{ else if eq .Role "assistant" }}' + go.reply_start + "{{ .Content }}" + go.reply_end
    return opening + "{{ range .Messages }}" + user + reply + "{{ end }}{{ end }}" + go.asking, default
