"""Choosing a chat template, extending it where it falls short, and running it in Jinja's sandbox, as transformers does.

Arguments and extensions are written into the template's source, so every program that runs the saved one has them.
"""

import copy
import itertools
import json
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from common.chat.conversations import Conversation
from common.chat.turns import Message, decode
from common.console import UserError, excerpt, notice
from common.files import Json
from common.settings import BaseSettings
from common.tokenizer import Tokenizer, template_entry

CHATML = (
    r"{%- for message in messages %}"
    r"{{- '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    r"{%- endfor %}"
    r"{%- if add_generation_prompt %}{{- '<|im_start|>assistant\n' }}{%- endif %}"
)

PLAIN = (
    "{%- for message in messages %}"
    "{{- message['content'] + (eos_token if message['role'] == 'assistant' else '') }}"
    "{%- endfor %}"
)

# Put before a template that knows no tools, this writes them into plain turns. It is part of the template,
# so other programs render what was trained. A conversation without tools comes out as before.
TOOLS_AS_TEXT = r"""{%- set plain = namespace(turns=[], text='', listing='') %}
{%- if tools %}
    {%- set plain.listing = 'Call one of these tools by writing its name and arguments as JSON in <tool_call> tags:' %}
    {%- for tool in tools %}{% set plain.listing = plain.listing + '\n' + (tool | tojson) %}{% endfor %}
    {%- if messages[0]['role'] != 'system' %}
        {%- set plain.turns = [{'role': 'system', 'content': plain.listing}] %}
    {%- endif %}
{%- endif %}
{%- for turn in messages %}
    {%- set plain.text = turn['content'] or '' %}
    {%- if loop.first and turn['role'] == 'system' and tools %}
        {%- set plain.text = plain.text + '\n\n' + plain.listing %}
    {%- elif turn['role'] == 'tool' %}
        {%- set plain.text = '<tool_response>\n' + plain.text + '\n</tool_response>' %}
    {%- endif %}
    {%- for call in turn['tool_calls'] or [] %}
        {%- set body = {'name': call['function']['name'], 'arguments': call['function']['arguments']} | tojson %}
        {%- set plain.text = (plain.text + '\n' if plain.text else '') + '<tool_call>\n' + body + '\n</tool_call>' %}
    {%- endfor %}
    {%- set role = 'user' if turn['role'] == 'tool' else turn['role'] %}
    {%- set plain.turns = plain.turns + [{'role': role, 'content': plain.text, 'number': turn['number']}] %}
{%- endfor %}
{%- set messages = plain.turns %}
"""

# These two stand before a template that refuses two turns of one speaker in a row, or a system turn.
JOINED_TURNS = r"""{%- set joined = namespace(turns=[]) %}
{%- for turn in messages %}
    {%- if turn['role'] == 'user' and joined.turns and joined.turns[-1]['role'] == 'user' %}
        {%- set both = joined.turns[-1]['content'] + '\n\n' + turn['content'] %}
        {%- set joined.turns = joined.turns[:-1] + [{'role': 'user', 'content': both, 'number': turn['number']}] %}
    {%- else %}
        {%- set joined.turns = joined.turns + [turn] %}
    {%- endif %}
{%- endfor %}
{%- set messages = joined.turns %}
"""

SYSTEM_AS_USER = r"""{%- if messages[0]['role'] == 'system' and messages[1:] and messages[1]['role'] == 'user' %}
    {%- set both = messages[0]['content'] + '\n\n' + messages[1]['content'] %}
    {%- set messages = [{'role': 'user', 'content': both, 'number': messages[1]['number']}] + messages[2:] %}
{%- endif %}
"""

Pieces = list[tuple[int | None, str]]  # a text, each piece with the number of the message that it came from, if any

_MARK = uuid.uuid4().hex  # no text holds it
_SOME_REPLY = "reply"  # labels a reply that lost its number because the template rebuilt it, as Mistral's do


def _mark(item: Any, opens: bool) -> str:
    if not isinstance(item, dict):
        return ""
    label = item.get("number", _SOME_REPLY if item.get("role") == "assistant" else None)
    if not (isinstance(label, int) or label == _SOME_REPLY):
        return ""
    return f"{_MARK}{label};" if opens else f"{_MARK};"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, default=str, **options)  # Jinja's own escapes HTML


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


def in_form(calling: Message, null_content: bool, json_arguments: bool) -> Message:
    calling = copy.deepcopy(calling)
    if null_content:
        calling["content"] = calling["content"] or None
    for call in calling["tool_calls"] if json_arguments else ():
        call["function"]["arguments"] = _to_json(call["function"]["arguments"])
    return calling


class Template:
    """Each loop over messages is made to mark where a pass begins and ends.

    So the mask needs no search for role tokens, and holds for templates that rewrite earlier turns.
    """

    def __init__(self, source: str, variables: dict[str, str]) -> None:
        self.source = source
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters |= {"tojson": _to_json, "flatlm_mark": _mark}
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": datetime.now().strftime, **variables}
        # transformers' own tag for marking replies, which changes no text.
        source = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", source)
        source = re.sub(r"({%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", source)
        try:
            tree = sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                if isinstance(loop.target, nodes.Name):
                    item = nodes.Name(loop.target.name, "load")
                    marks = [nodes.Filter(item, "flatlm_mark", [nodes.Const(x)], [], None, None) for x in (True, False)]
                    loop.body = [nodes.Output(marks[:1]), *loop.body, nodes.Output(marks[1:])]
            tree.set_lineno(1).set_environment(sandbox)
            self._compiled = sandbox.from_string(tree)
            self._compiled.globals = sandbox.globals  # Jinja's own ChainMap is slow to copy, for every conversation
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template is not valid Jinja: {error}") from error

    @cached_property
    def call_form(self) -> tuple[bool, bool]:
        """Whether the template writes a call only if the content is None, and only if the arguments are a string."""
        call = {"type": "function", "function": {"name": "a_probe", "arguments": {"x": 1}}}
        turns: list[Message] = [{"role": "user", "content": "a"}]
        turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
        for form in itertools.product((False, True), repeat=2):
            with suppress(UserError):
                if any("a_probe" in text for _, text in self.render(Conversation(turns), False, form)):
                    return form[0], form[1]
        return False, False

    def render(self, conversation: Conversation, add_generation_prompt: bool, form: tuple | None = None) -> Pieces:
        messages = []
        for number, message in enumerate(conversation.messages):
            if reasoning := message.get("reasoning_content"):  # templates differ in the name that they read
                message = message | {"reasoning": reasoning, "thinking": reasoning}
            if "tool_calls" in message:
                message = in_form(message, *(form or self.call_form))
            messages.append(message | {"number": number})
        try:
            text = self._compiled.render(
                messages=messages, tools=conversation.tools, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise UserError(f"the chat template refuses this conversation ({error})") from error
        parts = ["", *re.split(rf"{_MARK}(\w*);", text)]
        pieces = [(label, piece) for label, piece in zip(parts[::2], parts[1::2], strict=True) if piece]
        replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        rebuilt = [place for place, (label, piece) in enumerate(pieces) if label == _SOME_REPLY and piece.strip()]
        numbers = dict(zip(rebuilt, replies, strict=True)) if len(rebuilt) == len(replies) else {}
        numbers |= {place: int(label) for place, (label, _) in enumerate(pieces) if label.isdecimal()}
        return [(numbers.get(place), piece) for place, (_, piece) in enumerate(pieces)]


_ARGUMENT = "{#- template_args #}{%- set "
# What to put before a template that refuses turns of these roles.
_EXTENSIONS = {("system", "user"): SYSTEM_AS_USER, ("user", "user"): JOINED_TURNS}


@dataclass
class TemplateSettings(BaseSettings):
    system: str | None = None  # the default system prompt, which training saves with the model; None: keep the model's
    chat_template: str | None = None  # a Jinja file or text, chatml, or a template's name; None: the model's own
    template_args: dict | str | None = None  # the template's variables, as in '{"enable_thinking": false}'


def named_templates(config: Json) -> dict[str, str]:
    entry = config.get("chat_template")
    if isinstance(entry, list):
        return {one["name"]: one["template"] for one in entry}
    if isinstance(entry, dict):
        return dict(entry)
    return {"default": entry} if entry else {}


def chosen_templates(tokenizer: Tokenizer, cfg: TemplateSettings) -> dict[str, str]:
    """The templates that the settings ask for, by name. A model without any gets ChatML."""
    named, choice = named_templates(tokenizer.config), cfg.chat_template
    if choice in named:
        named["default"] = named[choice]
        if "tool_use" in named:  # in transformers too, the name holds for conversations with tools
            named["tool_use"] = named[choice]
    elif choice == "chatml" or not (choice or named):
        named = {"default": "{{- bos_token }}" + CHATML if tokenizer.prefix else CHATML}
    elif choice:
        named = {"default": _read(choice, ["chatml", *named])}
    elif "default" not in named:
        raise UserError(f"{tokenizer.name} has no default chat template. Set --chat_template to one of {list(named)}")
    for name, value in _arguments(cfg.template_args).items():
        if not any(re.search(rf"\b{name}\b", source) for source in named.values()):
            raise UserError(f"template_args: the chat template never reads '{name}'. Mend the name, or leave it out")
        named = {key: _with_argument(source, name, value) for key, source in named.items()}
    return named


def _read(choice: str, names: list[str]) -> str:
    if "{%" in choice:
        return choice
    try:
        return Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"chat_template={excerpt(choice)} is no UTF-8 file, no Jinja, and none of {names}") from error


def _arguments(given: Any) -> Json:
    given = decode(given, "template_args") or {}
    if not isinstance(given, dict) or not all(name.isidentifier() for name in given):
        raise UserError(f"""template_args must be like '{{"enable_thinking": false}}', not {excerpt(given)}""")
    if taken := given.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise UserError(f"template_args cannot set '{min(taken)}', which comes from the conversation")
    return given


def _with_argument(source: str, name: str, value: Any) -> str:
    """Set a variable in the source, where it overrules the caller: llama.cpp always passes `enable_thinking`."""
    start = f"{_ARGUMENT}{name} = "
    return f"{start}{value!r} %}}\n" + re.sub(f"{re.escape(start)}.*\n", "", source)


class Templates:
    """A tokenizer's templates. An extension is stored in the tokenizer, and so is saved with the model."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        roles = ("bos_token", "eos_token", "pad_token", "unk_token")
        self._variables = {role: tokenizer.named_token(role) or "" for role in roles}
        self._sources = {"default": source} if source else {"default": CHATML} | named_templates(tokenizer.config)
        used = self._sources.keys() & {"default", "tool_use"}
        self.named = {name: Template(self._sources[name], self._variables) for name in used}

    def _choose(self, conversation: Conversation) -> str:
        """The name of the template to use, by transformers' rule. The template is extended for tools if needed."""
        name = "tool_use" if conversation.tools is not None and "tool_use" in self.named else "default"
        source = self.named[name].source
        has_calls = any("tool_calls" in turn or turn["role"] == "tool" for turn in conversation.messages)
        if (has_calls or (conversation.tools and name == "default")) and "tool_calls" not in source:
            notice("the chat template knows no tools: it now writes them as text, and is saved that way")
            self._replace(name, Template(TOOLS_AS_TEXT + source, self._variables))
        return name

    def _replace(self, name: str, template: Template) -> None:
        self.named[name], self._sources[name] = template, template.source
        self._tokenizer.config["chat_template"] = template_entry(self._sources)

    def variant(self, conversation: Conversation) -> str:
        """What, beside the default template's source, decides how this conversation is written. Mostly nothing."""
        name = self._choose(conversation)
        template = self.named[name]
        variant = "" if name == "default" else template.source
        if any("tool_calls" in turn for turn in conversation.messages) and any(template.call_form):
            variant += repr(template.call_form)
        return variant

    def render(self, conversation: Conversation, add_generation_prompt: bool) -> Pieces:
        name = self._choose(conversation)
        try:
            return self.named[name].render(conversation, add_generation_prompt)
        except UserError:
            if not (extended := self._extended(self.named[name])):
                raise
        pieces = extended.render(conversation, add_generation_prompt)
        notice("the chat template wants speakers to alternate: it now joins what comes before a reply into one turn")
        self._replace(name, extended)
        return pieces

    def _extended(self, template: Template) -> Template | None:
        """Only what the template refuses is changed, so all that it has written stays as it was."""
        extensions = ""
        for roles, extension in _EXTENSIONS.items():
            try:
                template.render(Conversation([{"role": role, "content": "a"} for role in roles]), True)
            except UserError:
                if extension not in template.source:
                    extensions += extension
        if not extensions:
            return None
        before, tools, rest = template.source.rpartition(TOOLS_AS_TEXT)  # TOOLS_AS_TEXT must run first
        return Template(before + tools + extensions + rest, self._variables)


# On disk, a model's default system prompt is the first line of its template, so that every program uses it.
_START = "{#- default system prompt #}{%- if messages[0]['role'] != 'system' %}"
_START += "{%- set messages = [{'role': 'system', 'content': "
_END = "}] + messages %}{%- endif %}\n"
_LINE = re.compile(f"{re.escape(_START)}(.*){re.escape(_END)}")


def with_default_system(tokenizer: Tokenizer) -> dict[str, str]:
    """Each with the prompt as its first line. A JSON string is a Jinja string too, so the prompt stays text."""
    line = _START + json.dumps(tokenizer.system, ensure_ascii=False) + _END if tokenizer.system else ""
    return {name: line + source for name, source in named_templates(tokenizer.config).items()}


def take_default_system(tokenizer: Tokenizer) -> None:
    """The reverse. flatlm then adds the prompt as a real message, in which no text can become a special token."""
    named = named_templates(tokenizer.config)
    for name, source in named.items():
        if line := _LINE.match(source):
            with suppress(ValueError):  # a line that was edited into other Jinja stays in the template
                tokenizer.system, named[name] = json.loads(line[1]), source[line.end() :]
    tokenizer.config["chat_template"] = template_entry(named)
