"""The user's functions as tools: their schemas, and running the calls that a model makes. Nothing else is ever run."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from common.console import UserError
from common.settings import BaseSettings

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


@dataclass(kw_only=True)
class ToolSettings(BaseSettings):
    tools: list[Callable[..., Any]] = field(default_factory=list)  # in a config: functions that the model may call
    max_turns: int = 4  # with tools: the most replies that the model writes to one prompt

    LIMITS: ClassVar[dict] = {"max_turns": (1, 1000)}


class Toolbox:
    def __init__(self, functions: list[Callable[..., Any]]) -> None:
        self.schemas = list(map(schema, functions))
        self.functions = {function.__name__: function for function in functions}
        if len(self.functions) < len(functions):
            raise UserError("two of the tools have the same name, so the model cannot tell them apart")

    def run(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The text that the model gets, and whether that reports an error."""
        if name not in self.functions:
            return f"Error: there is no tool named {name!r}. The tools are {', '.join(self.functions)}.", True
        try:
            result = self.functions[name](**arguments)
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str), False
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {error}", True


def schema(function: Callable[..., Any]) -> dict[str, Any]:
    """In OpenAI's layout, from the signature and from a docstring with an optional `Args:` section."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier() or inspect.iscoroutinefunction(function):
        raise UserError(f"tools: {name or function} must be a plain function, defined with `def`")
    description, *sections = re.split(r"^(Args|Returns|Raises):$", inspect.getdoc(function) or "", flags=re.MULTILINE)
    listed = inspect.cleandoc(dict(zip(sections[::2], sections[1::2], strict=True)).get("Args", ""))
    meanings = dict(re.findall(r"^(\w+)(?: \(.*?\))?:(.*(?:\n\s.*)*)", listed, flags=re.MULTILINE))
    hints, properties, required = typing.get_type_hints(function), {}, []
    for key, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(f"tools: a model passes arguments by name, so {name} cannot take {parameter}")
        properties[key] = _json_type(hints.get(key, str), f"{name}({key})")
        if key in meanings:
            properties[key]["description"] = " ".join(meanings[key].split())
        if parameter.default is parameter.empty:
            required.append(key)
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": description.strip(), "parameters": parameters},
    }


def _json_type(hint: Any, where: str) -> dict[str, Any]:
    origin, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        options = [_json_type(member, where) for member in members if member is not types.NoneType]
        return options[0] if len(options) == 1 else {"type": [option["type"] for option in options]}
    if origin is Literal:
        return _json_type(type(members[0]), where) | {"enum": list(members)}
    if origin not in _JSON_TYPES:
        raise UserError(f"tools: {where} has the type {hint}. A model can pass str, int, float, bool, list or dict")
    items = {"items": _json_type(members[0], where)} if origin is list and members else {}
    return {"type": _JSON_TYPES[origin]} | items
