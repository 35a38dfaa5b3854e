"""Which chat template a conversation gets: the user's or the model's, by name, and extended where it falls short.

Arguments and extensions are written into the template's source, so every program that runs the saved one has them.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.chat import notation
from common.chat.conversations import Conversation
from common.chat.template import CHATML, JOINED_TURNS, SYSTEM_AS_USER, TOOLS_AS_TEXT, Template
from common.console import UserError, excerpt, notice
from common.settings import BaseSettings
from common.tokenizer import Tokenizer, template_entry

_ARGUMENT = "{#- template_args #}{%- set "
# What to put before a template that refuses turns of these roles.
_EXTENSIONS = {("system", "user"): SYSTEM_AS_USER, ("user", "user"): JOINED_TURNS}


@dataclass(kw_only=True)
class TemplateSettings(BaseSettings):
    system: str | None = None  # the default system prompt, which training saves with the model; None: keep the model's
    chat_template: str | None = None  # a Jinja file or text, chatml, or a template's name; None: the model's own
    template_args: dict | str | None = None  # the template's variables, as in '{"enable_thinking": false}'


def named_templates(tokenizer: Tokenizer) -> dict[str, str]:
    entry = tokenizer.config.get("chat_template")
    if isinstance(entry, list):
        return {one["name"]: one["template"] for one in entry}
    if isinstance(entry, dict):
        return dict(entry)
    return {"default": entry} if entry else {}


def chosen_templates(tokenizer: Tokenizer, cfg: TemplateSettings) -> dict[str, str]:
    """The templates that the settings ask for, by name. A model without any gets ChatML."""
    named, choice = named_templates(tokenizer), cfg.chat_template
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


def _arguments(given: Any) -> dict[str, Any]:
    with suppress(ValueError):
        given = notation.decode(given if isinstance(given, str) else repr(given)) or {}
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
        self._sources = {"default": source} if source else {"default": CHATML} | named_templates(tokenizer)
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

    def render(self, conversation: Conversation, add_generation_prompt: bool) -> list[tuple[int | None, str]]:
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
