"""One turn, with the roles and keys of OpenAI, LLaMA-Factory, ms-swift, axolotl and MiniMind, as a message.

An error says what is wrong with the row. Whoever reads the row adds where it stands.
"""

import ast
import itertools
import json
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

from common.console import UserError, excerpt
from common.files import Json
from common.tables.rows import lowered

# role and content; perhaps tool_calls, images, weight, name, reasoning_content, and parts: stretches of the content
# that have a weight of their own, as (start, end, weight).
Message = Json
Part = tuple[int, int, float]
Note = Callable[[str], None]  # hears of what may not be as the user meant it
IMAGE = "\ufdd1"  # where a picture stands in a content. Unicode keeps this code point out of texts

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response", "function_response"], "tool"),
}
_CONTENTS = ("content", "value", "text", "refusal")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_PICTURE_TYPES = ("image", "image_url", "input_image")
_REASONINGS = ("reasoning_content", "reasoning", "thinking")
_REPLY_WEIGHTS = ("weight", "loss", "loss_scale")  # OpenAI's and ms-swift's, which count only on a reply
_TURN_WEIGHTS = ("train", "training", "loss_weight")  # axolotl's and LLaMA-Factory's, which count on any turn
_DETAILS = ("train_detail", "training_detail")
as_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def filled(value: Any) -> bool:
    """A table gives each row the keys of all, and pandas writes NaN for a gap."""
    return value not in (None, "", [], {}) and not (isinstance(value, float) and math.isnan(value))


def is_turn(item: Any) -> bool:
    """Whether an object is a turn, and no data that merely has a key such as `role` or `from`."""
    keys = lowered(item) if isinstance(item, dict) else {}
    if str(keys.get("role") or keys.get("from")).strip().lower() in ROLES:
        return bool(keys.keys() & {*_CONTENTS, "tool_calls", "function_call"})
    return set(keys) in ({"role", "content"}, {"from", "value"}, {"human", "assistant"})


def turns_in(value: Any) -> list[dict] | None:
    """The turns that a field holds or spells out. Anything else, such as other JSON, gives None."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*)?\{\s*['"]""", value):
        try:
            value = decode(value, "the list of turns")
        except UserError:
            if re.match(r"\s*\[\s*\{\s*'(role|from|content|value)'", value, re.IGNORECASE):  # cut off, as by Excel
                raise
    items = value if isinstance(value, list) else [value]
    return items if any(map(is_turn, items)) else None


def messages_of(turns: list, note: Note) -> list[Message]:
    messages: list[Message] = []
    for turn in turns:
        if not isinstance(turn, dict):
            raise UserError(f"a turn must be an object with a role and content, not {excerpt(turn)}")
        keys = lowered(turn)
        speaker = str(_take(keys, ("role", "from"))).strip().lower()
        if speaker not in ROLES and {"human", "assistant"} <= keys.keys():  # ms-swift's exchange in one object
            messages.append(_message("user", {"content": keys.pop("human")}, note))
            speaker, keys["content"] = "assistant", keys.pop("assistant")
        message = _message(speaker, keys, note)
        if not (speaker == "tool_call" and messages and _joins(messages[-1], message)):
            messages.append(message)
    return messages


def _joins(reply: Message, calling: Message) -> bool:
    """In ms-swift, one reply is its text and all the `tool_call` turns after it. Adds the calls, if they belong."""
    before, weight = reply.get("weight", 1.0), calling.get("weight", 1.0)
    if reply["role"] != "assistant" or calling["content"] or "reasoning_content" in calling:
        return False
    if before != weight:
        if "tool_calls" in reply or not weight:
            return False
        reply.setdefault("parts", [(0, len(reply["content"]), before)])
        reply["weight"] = weight
    reply.setdefault("tool_calls", []).extend(calling.get("tool_calls", []))
    return True


def _take(keys: Json, names: tuple[str, ...]) -> Any:
    """Remove the first of these keys that is filled, and return its value."""
    return next((keys.pop(name) for name in names if name in keys and filled(keys[name])), None)


def report_unused(keys: Json, kind: str, note: Note, used: tuple[str, ...] = ()) -> None:
    for name, value in keys.items():
        if filled(value) and name not in used:
            note(f"{kind} '{name}' is not used")


def _message(speaker: str, keys: Json, note: Note) -> Message:
    if speaker not in ROLES:
        raise UserError(f"the role '{speaker}' is none of {', '.join(ROLES)}")
    role, calls = ROLES[speaker], listed(_take(keys, ("tool_calls", "function_call")), "tool_calls")
    if not (calls or keys.keys() & set(_CONTENTS)):
        raise UserError(f"the {speaker} turn has no content")
    value = _take(keys, _CONTENTS)
    if value is None and {} in map(keys.get, _CONTENTS):  # an empty object is a result too
        value = {}
    if speaker in ("function_call", "tool_call") and not _are_parts(value, "tool_call"):
        value, written = _written_calls(value)
        calls = written or calls
    reasoning = text_of(_take(keys, _REASONINGS), "reasoning") if role == "assistant" else ""

    content, images, parts = "", [], []
    if not _are_parts(value):
        is_data = role in ("assistant", "tool") and isinstance(value, dict | list)
        content = as_json(value) if is_data else text_of(value, f"{role}'s text")
    for part in map(dict, value) if _are_parts(value) else ():
        if part["type"] in _PICTURE_TYPES and role != "assistant":
            path = _take(part, ("image", "image_url", "path", "url", "value"))
            images.append(text_of(path.get("url") if isinstance(path, dict) else path, "picture's path") or None)
            content += IMAGE
        elif part["type"] in _REASONINGS and role == "assistant":
            reasoning += text_of(_take(part, _CONTENTS + _REASONINGS), "reasoning")
        elif part["type"] == "tool_call" and role == "assistant":
            calls = calls + listed(_take(part, _CONTENTS) or part, "a call")
        else:
            start, content = len(content), content + text_of([part], "content")
            if weights := _take_weights(part):
                parts.append((start, len(content), math.prod(weights.values())))
            report_unused(part, "a content part's key", note, used=("type", *_CONTENTS))

    # A run's data_fingerprint depends on the order of these keys.
    others = {
        "images": images,  # a path is None if the row lists that picture elsewhere
        **{key: text_of(keys.pop(key, None) or "", key) for key in ("name", "tool_call_id")},
        "reasoning_content": reasoning,
        "tool_calls": [_call(call, note) for call in calls],
        "tools": listed(_take(keys, ("tools", "functions")), "tools"),  # MiniMind's place for the conversation's
    }
    parts = _detailed_parts(listed(_take(keys, _DETAILS), "train_detail"), len(content)) or parts
    others = {key: value for key, value in others.items() if value} | _weights(role, keys, parts, len(content), note)
    report_unused(keys, "a turn's key", note)
    return {"role": role, "content": content} | others


def _written_calls(value: Any) -> tuple[str, list]:
    """The text and the calls of a turn that is a call. LLaMA-Factory allows reasoning and tags around the JSON."""
    text = ""
    if isinstance(value, str) and (thought := re.match(r"\s*<think>.*?</think>\s*", value, re.DOTALL)):
        text, value = thought[0], value[thought.end() :]
    if isinstance(value, str) and value.lstrip().startswith("<tool_call>"):
        return text, [call for body in re.split("</?tool_call>", value) for call in listed(body, "tool_calls")]
    return text, listed(value, "tool_calls")


def _weights(role: str, keys: Json, parts: list[Part], length: int, note: Note) -> Message:
    """The message's `weight` and `parts`, where they are not the usual ones."""
    given = _take_weights(keys)
    weight = float(math.prod(given.values()))
    if role == "assistant":
        parts = [(start, end, share * weight) for start, end, share in parts if weight]
        return ({"parts": parts} if parts else {}) | ({"weight": weight} if weight != 1 or "weight" in given else {})
    for name in filter(given.get, _REPLY_WEIGHTS):
        note(f"the key '{name}' is not used on a turn that is no reply")
    if weight and given.keys() & set(_TURN_WEIGHTS):
        parts = parts or [(0, length, weight)]
    return ({"weight": given["weight"]} if "weight" in given else {}) | ({"parts": parts} if parts else {})


def _take_weights(keys: Json) -> dict[str, float]:
    weights = {}
    for name in (*_REPLY_WEIGHTS, *_TURN_WEIGHTS):
        if filled(value := keys.pop(name, None)):
            if isinstance(value, str):
                value = {"true": True, "false": False}.get(value.strip().lower(), value)
            if not isinstance(value, int | float) or not 0 <= value <= 1000:
                raise UserError(f"{name} must be true, false or a number from 0 to 1000, not {excerpt(value)}")
            weights[name] = float(value)
    if math.prod(weights.values()) > 1000:
        raise UserError(f"the product of {' and '.join(weights)} must be at most 1000")
    return weights


def _detailed_parts(details: list, length: int) -> list[Part]:
    """axolotl's offsets include their end, and what they do not cover is not trained."""
    parts = [(0, length, 0.0)] if details else []
    for detail in details:
        keys = lowered(detail) if isinstance(detail, dict) else {}
        start, end = keys.get("begin_offset"), keys.get("end_offset")
        if not (isinstance(start, int) and isinstance(end, int) and 0 <= start <= end):
            raise UserError(f"train_detail needs a begin_offset and an end_offset, not {excerpt(detail)}")
        parts.append((min(start, length), min(end + 1, length), math.prod(_take_weights(keys).values())))
    return parts


def _are_parts(value: Any, kind: str | None = None) -> bool:
    """Whether a content is a list of typed parts, as OpenAI allows. With `kind`, one part must have that type."""
    parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    return parts and (kind is None or any(part["type"] == kind for part in value))


def text_of(value: Any, what: str) -> str:
    if _are_parts(value):
        if others := [part["type"] for part in value if part["type"] not in _TEXT_TYPES]:
            raise UserError(f"content of the type {others[0]} is not supported. To train on JSON, save it as a string")
        return "".join(text_of(_take(dict(part), _CONTENTS), what) for part in value)
    if isinstance(value, dict | list | bytes):
        raise UserError(f"the {what} must be text, not {excerpt(value)}")
    return str(value) if filled(value) else ""


def listed(value: Any, what: str) -> list:
    value = decode(value, what)
    if not isinstance(value, list | dict | None):
        raise UserError(f"{what} must be a list")
    return [value] if isinstance(value, dict) else value or []


def _function(item: Any, what: str) -> dict:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{what} needs a name")
    return function


def tool_of(tool: Any) -> dict:
    return {"type": "function", "function": _function(decode(tool, "a tool"), "a tool")}


def _call(call: Any, note: Note) -> dict:
    call = decode(call, "a tool call")
    keys = dict(_function(call, "a tool call"))
    name = keys.pop("name")
    arguments = decode(_take(keys, ("arguments", "parameters", "args")), "a tool call's arguments") or {}
    others = call | keys if "function" in call else keys
    report_unused(others, "a call's key", note, used=("id", "type", "function", "index"))
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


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


_STRING = "|".join(rf"{quote}[^{quote}\\]*(?:\\.[^{quote}\\]*)*{quote}" for quote in "\"'")
_TOKEN = re.compile(rf"{_STRING}|array\(|,\s*dtype=[^)]*\)|[\w.+-]+|\S")
_OPENING, _CLOSING, _BETWEEN = ("[", "{", "("), ("]", "}", ")"), (",", ":")


def decode(value: Any, what: str) -> Any:
    """Nested data often comes as a string: JSON, or Python's notation, as pandas writes it. Nothing is executed."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except (ValueError, RecursionError) as error:
        problem = f"{what} is not valid JSON ({error}), nor a whole value in Python's notation"
    try:
        with warnings.catch_warnings(action="error"):  # an unknown escape was not written by Python
            value = ast.literal_eval(_plain_python(value))
        return json.loads(json.dumps(value))  # this refuses sets, and the `...` with which numpy shortens an array
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UserError(problem) from None


def _plain_python(text: str) -> str:
    """numpy leaves out the commas between an array's items, and wraps an inner one in `array(..., dtype=object)`."""
    tokens = ["("]
    for token in _TOKEN.findall(text):
        if token.startswith(",") and token.endswith(")"):
            token = ")"
        token = {"array(": "(", "nan": "None"}.get(token, token)
        after_value = tokens[-1] not in _OPENING + _BETWEEN
        if after_value and token not in _CLOSING + _BETWEEN:
            if tokens[1] not in _OPENING:
                raise ValueError("several values without brackets")
            tokens.append(",")
        tokens.append(token)
    source = "".join(tokens[1:])
    if source[:1] == "[" and source[-1:] != "]":
        raise ValueError("text after the list")
    return source
