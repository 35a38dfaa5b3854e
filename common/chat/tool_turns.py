"""Mending what other programs do to tools, their calls and their results."""

import itertools
from typing import Any

from common.chat.turns import Message, Note


def in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Most templates drop the ids, so that only the order says which result answers which call."""
    ordered: list[Message] = []
    for is_result, group in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
        turns = list(group)
        ids = [call.get("id") for call in ordered[-1].get("tool_calls", [])] if ordered else []
        if is_result and all(turn.get("tool_call_id", "") in ids for turn in turns):
            turns.sort(key=lambda turn: ids.index(turn["tool_call_id"]))
        ordered += turns
    return ordered


def without_padding(tools: list[dict], messages: list[Message], note: Note) -> list[dict]:
    """`datasets` gives each object the keys of all, as nulls, and keeps them when it writes JSON or CSV.

    A real schema has no null property, so a null shows that the row was padded. Its calls are then mended in place.
    """
    schemas = (tool["function"].get("parameters") for tool in tools)
    properties = [schema.get("properties") for schema in schemas if isinstance(schema, dict)]
    is_padded = any(isinstance(one, dict) and None in one.values() for one in properties)
    for function in (call["function"] for message in messages for call in message.get("tool_calls", [])):
        if is_padded:
            function["arguments"] = _without_nulls(function["arguments"])
        elif function["arguments"] != _without_nulls(function["arguments"]):
            note("a tool call has an argument that is null. If `datasets` added it, save the data as Parquet")
    return _without_nulls(tools) if is_padded else tools


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
