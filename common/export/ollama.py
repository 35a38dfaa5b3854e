"""A Modelfile for Ollama, whose templates are in Go's language and not in Jinja.

A prompt is a row of parts, such as a user's text or a call's arguments, with a fixed text between each two. Those texts
are read off what the chat template writes for a few probes, and the Go template puts them together again.
"""

import itertools
import json
import os
import re
from contextlib import suppress

from common.chat import chat
from common.chat.conversations import Conversation
from common.chat.turns import Message
from common.console import UserError, excerpt, notice
from common.inference.tools import Call, calling
from common.tokenizer import Tokenizer

Between = dict[tuple[str, str], str]  # the text between two kinds of part
_PARAMETERS = {"repetition_penalty": "repeat_penalty"}  # the others have transformers' names

# Probes, as the kinds of their parts. A template must take the first of each list, and may refuse the others.
_CHATS = ["user assistant user assistant user", "system user assistant user", "assistant user", "system assistant user"]
_CALLS = [
    "schema schema user name arguments tool assistant user name arguments tool name arguments tool",
    "system schema user name arguments tool user",
    "schema user name arguments name arguments tool tool",
    "schema user assistant name arguments tool",
    "schema user name arguments user",
    "schema user thinking name arguments tool thinking name arguments tool",
    "schema user thinking assistant name arguments tool",
    "schema assistant user",
]
_SCHEMA = {"name": "a", "description": "b", "parameters": {"type": "object", "properties": {}, "required": []}}
_VALUES: dict = {kind: f"\ue000{kind}\ue001" for kind in ("system", "user", "assistant", "thinking", "tool", "name")}
_VALUES |= {"schema": {"type": "function", "function": _SCHEMA}, "arguments": {"\ue000": 0}}

# Go writes JSON without spaces, and Jinja with one after each comma and colon (44, 58) outside a string (34, 92).
_SPACED_JSON = (
    "{{ $json := json . }}{{ $from := 0 }}{{ $gap := false }}{{ $quoted := false }}{{ $escaped := false }}"
    "{{ range $at := len $json }}{{ $byte := index $json $at }}"
    "{{ if $gap }}{{ slice $json $from $at }} {{ $from = $at }}{{ end }}"
    "{{ $gap = and (not $quoted) (eq $byte 44 58) }}"
    "{{ if and (eq $byte 34) (not $escaped) }}{{ $quoted = not $quoted }}{{ end }}"
    "{{ $escaped = and (eq $byte 92) (not $escaped) }}"
    "{{ end }}{{ slice $json $from }}"
)
# A word between two @ stands for the text before that kind of part.
_TOOLS = (
    '{{ if .Tools }}{{ $was = "start with tools" }}{{ end }}{{ if .System }}@system@{{ .System }}{{ end }}'
    '{{ range .Tools }}@schema@{"type": "function", "function": {"name": {{ json .Function.Name }}, '
    '"description": {{ json .Function.Description }}, "parameters": {"type": "object", "properties": '
    "{{ with .Function.Parameters.Properties }}@json@{{ else }}{}{{ end }}"
    '{{ with .Function.Parameters.Required }}, "required": @json@{{ end }}}}}{{ end }}'
    '{{ $asked := 0 }}{{ range $turn, $_ := .Messages }}{{ if eq .Role "user" }}{{ $asked = $turn }}{{ end }}{{ end }}'
    '{{ range $turn, $_ := .Messages }}{{ if eq .Role "user" }}@user@{{ .Content }}'
    '{{ else if eq .Role "tool" }}@tool@{{ .Content }}{{ else if eq .Role "assistant" }}@thoughts@'
    "{{ if or .Content (not (len .ToolCalls)) }}@assistant@{{ .Content }}{{ end }}"
    "{{ range .ToolCalls }}@name@{{ .Function.Name }}@arguments@"
    "{{ with .Function.Arguments }}@json@{{ else }}{}{{ end }}{{ end }}{{ end }}{{ end }}"
)
_THOUGHTS = "{{ if and .Thinking (gt $turn $asked) }}@thinking@{{ .Thinking }}{{ end }}"  # only since the last question
_PLAIN = (
    "{{ if .System }}@system@{{ .System }}{{ end }}{{ range .Messages }}"
    '{{ if eq .Role "user" }}@user@{{ .Content }}{{ else if eq .Role "assistant" }}@assistant@{{ .Content }}{{ end }}'
    "{{ end }}"
)


def modelfile(source: str, tokenizer: Tokenizer, context: int, sampling: dict[str, float]) -> str:
    """`source` is a GGUF file, or a model's folder."""
    lines = [_line("FROM", source), f"PARAMETER num_ctx {min(context, 4096)}\n"]
    lines += [_line("PARAMETER stop", tokenizer.decode([id])) for id in sorted(tokenizer.stop_ids)]
    chat_format = chat.of_model(tokenizer)
    try:
        template = _template(chat_format) if chat_format else "{{ .Prompt }}"
        lines.append(f'TEMPLATE """{template}"""\n')
    except UserError as error:
        notice(f"warning: the Modelfile has no TEMPLATE, so Ollama will guess one: {error}")
    if tokenizer.system and _can_quote(tokenizer.system):  # the template has it too, for prompts without any
        lines.append(f'SYSTEM """{tokenizer.system}"""\n')
    sampling = {"repetition_penalty": 1.0} | sampling  # Ollama's own penalty would change even a greedy answer
    lines += [f"PARAMETER {_PARAMETERS.get(name, name)} {value}\n" for name, value in sampling.items()]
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


def _conversation(kinds: list[str]) -> Conversation:
    turns: list[Message] = []
    for kind in kinds:
        if kind in ("thinking", "assistant", "name") and (not turns or turns[-1]["role"] != "assistant"):
            turns.append({"role": "assistant", "content": ""})
        if kind in ("system", "user", "tool"):
            turns.append({"role": kind, "content": _VALUES[kind]})
        elif kind in ("thinking", "assistant"):
            turns[-1]["content" if kind == "assistant" else "reasoning_content"] = _VALUES[kind]
        elif kind == "name":
            count = 1 + len(turns[-1].get("tool_calls", []))
            turns[-1] |= calling([Call(_VALUES["name"], _VALUES["arguments"])] * count, turns[-1]["content"])
    return Conversation(turns, [_VALUES["schema"]] * kinds.count("schema") or None)


def _pattern(value: object) -> str:
    """JSON may be written with any spacing."""
    words = [value] if isinstance(value, str) else re.findall(r'"[^"]*"|\S', json.dumps(value, ensure_ascii=False))
    return r"\s*".join(map(re.escape, words))


def _read(chat_format: chat.Chat, probe: str, known: Between) -> Between:
    """The known texts, and those of one more probe."""
    kinds, named = probe.split(), chat_format.templates.named
    conversation = chat_format.with_system(_conversation(kinds))
    template = named.get("tool_use" if conversation.tools else "default", chat_format.template)
    text = chat.joined(template.render(conversation, True))
    text = text.removeprefix(chat_format.tokenizer.decode(chat_format.tokenizer.prefix))  # Ollama adds the start token
    texts = re.fullmatch("([^\ue000]*?)".join(["", *(_pattern(_VALUES[kind]) for kind in kinds), ""]), text)
    if not texts:
        raise UserError("the chat template does not write each turn once, as it is and in its place")
    pairs = itertools.pairwise(["start with tools" if conversation.tools else "start", *kinds, "end"])
    found = dict(known)
    if any(found.setdefault(pair, text) != text for pair, text in zip(pairs, texts.groups(), strict=True)):
        raise UserError("the chat template does not write every exchange alike")
    return found


def _read_all(chat_format: chat.Chat, probes: list[str], known: Between) -> Between:
    known = _read(chat_format, probes[0], known)
    for probe in probes[1:]:
        with suppress(UserError):
            known = _read(chat_format, probe, known)
    return known


def _without_thinking(chat_format: chat.Chat) -> Between:
    """How a prompt ends so that the model answers at once: by the template's own switch, or with an empty thought."""
    switched = chat.Chat(chat_format.tokenizer, "{%- set enable_thinking = false %}" + chat_format.template.source)
    texts = _read(switched, "user", {})
    with suppress(UserError):
        texts = _read(switched, "schema user name arguments tool", texts)
    ends = {(was, "end at once"): text for (was, kind), text in texts.items() if kind == "end"}
    empty = "<think>\n\n</think>\n\n"
    return {pair: text if "</think>" in text else text.partition("<think>")[0] + empty for pair, text in ends.items()}


def _template(chat_format: chat.Chat) -> str:
    source = " ".join(template.source for template in chat_format.templates.named.values())
    between = _read_all(chat_format, _CHATS, {})
    if ("system", "user") not in between:  # unless the template refuses it too, Ollama would lose a system prompt
        _read(chat_format, _CHATS[1], between)
    body, ending = _PLAIN, "@end@"
    tags = ""  # it never runs. Ollama looks there for the tags around calls and thoughts
    if "tool_calls" in source:
        try:
            between = _read_all(chat_format, _CALLS, between)
            body = _TOOLS.replace("@thoughts@", _THOUGHTS if ("user", "thinking") in between else "")
            call, reply = between["user", "name"], between["user", "assistant"]
            opening = call[len(os.path.commonprefix([call, reply])) :].partition("{")[0]
            tags += "{{ if .ToolCalls }}" + _literal(opening) + "{{ end }}"
        except UserError as error:
            notice(f"Ollama will refuse tools for this model, since with tools {error}. llama-server takes them")
    if "<think>" in source:
        between |= _without_thinking(chat_format)
        ending = "{{ if and .IsThinkSet (not .Think) }}@end at once@{{ else }}@end@{{ end }}"
        tags += "{{ range .Messages }}<think>{{ .Thinking }}</think>{{ end }}"

    def before(match: re.Match) -> str:
        if match[1] == "json":
            return _SPACED_JSON
        texts = {was: text for (was, kind), text in between.items() if kind == match[1]}
        cases = ('{{ if eq $was "' + was + '" }}' + _literal(text) + "{{ end }}" for was, text in texts.items())
        return "".join(cases) + '{{ $was = "' + match[1] + '" }}'

    return '{{ $was := "start" }}{{ if false }}' + tags + "{{ end }}" + re.sub("@([a-z ]+)@", before, body + ending)
