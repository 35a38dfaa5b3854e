"""A model's default system prompt. On disk it is the first line of the chat template, so every program uses it."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from common.chat.template import named_templates
from common.tokenizer import template_entry

KEY = "default_system"  # the prompt's key in a tokenizer's config, in memory only
_START = "{#- default system prompt #}{%- if messages[0]['role'] != 'system' %}"
_START += "{%- set messages = [{'role': 'system', 'content': "
_END = "}] + messages %}{%- endif %}\n"
_LINE = re.compile(f"{re.escape(_START)}(.*){re.escape(_END)}")


def written(source: str, system: str | None) -> str:
    """The template with the prompt as its first line. A JSON string is a Jinja string too, so the prompt stays text."""
    return _START + json.dumps(system, ensure_ascii=False) + _END + source if system else source


def into_templates(config: dict[str, Any]) -> dict[str, Any]:
    """A tokenizer's config as it is saved."""
    config = dict(config)
    system = config.pop(KEY, None)
    return _with_changed_templates(config, lambda source: written(source, system))


def out_of_templates(config: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `into_templates`.

    flatlm then adds the prompt as a real message, in which no text can become a special token.
    """
    found = {}

    def bare(source: str) -> str:
        if line := _LINE.match(source):
            with suppress(ValueError):  # a line that was edited into other Jinja stays in the template
                found[KEY] = json.loads(line[1])
                return source[line.end() :]
        return source

    return _with_changed_templates(config, bare) | found


def _with_changed_templates(config: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    named = {name: change(source) for name, source in named_templates(config).items()}
    return config | {"chat_template": template_entry(named)} if named else config
