"""A model's default system prompt. On disk it is the first line of the chat template, so every program uses it."""

import json
import re
from contextlib import suppress
from typing import Any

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
    system, entry = config.pop(KEY, None), config.get("chat_template")
    if system and isinstance(entry, str):
        config["chat_template"] = written(entry, system)
    elif system and isinstance(entry, list):
        config["chat_template"] = [one | {"template": written(one["template"], system)} for one in entry]
    elif system and entry:
        config["chat_template"] = {name: written(source, system) for name, source in entry.items()}
    return config


def out_of_templates(config: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `into_templates`.

    flatlm then adds the prompt as a real message, in which no text can become a special token.
    """
    config = dict(config)

    def bare(entry: Any) -> Any:
        if isinstance(entry, list):
            return [bare(one) for one in entry]
        if isinstance(entry, dict):
            return {name: bare(value) for name, value in entry.items()}
        if isinstance(entry, str) and (line := _LINE.match(entry)):
            with suppress(ValueError):  # a line that was edited into other Jinja stays in the template
                config[KEY] = json.loads(line[1])
                return entry[line.end() :]
        return entry

    if "chat_template" in config:
        config["chat_template"] = bare(config["chat_template"])
    return config
