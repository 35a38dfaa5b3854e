"""One turn, with the roles and keys of OpenAI, LLaMA-Factory, ms-swift, axolotl and MiniMind, as a message."""

import ast
import itertools
import json
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

from common.console import excerpt

# role and content; perhaps tool_calls, images, weight, name, reasoning_content, and parts: stretches of the content
# that have a weight of their own, as (start, end, weight).
Message = dict[str, Any]
Note = Callable[[str], None]  # hears of what may not be as the user meant it
IMAGE = "\ufdd1"  # where a picture stands in a content. Unicode keeps this code point out of texts

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response", "function_response"], "tool"),
}
_SPEAKERS = "|".join(ROLES)
_CONTENTS = ("content", "value", "text")
_REASONINGS = ("reasoning_content", "reasoning", "thinking")
_REPLY_WEIGHTS = ("weight", "loss", "loss_scale")  # OpenAI's and ms-swift's, which count only on a reply
_TURN_WEIGHTS = ("train", "training", "loss_weight")  # axolotl's and LLaMA-Factory's, which count on any turn
_DETAILS = ("train_detail", "training_detail")


class Malformed(Exception):
    """What is wrong with a row. Whoever catches it adds where it stands."""


def lowered(fields: dict) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in fields.items()}


def filled(value: Any) -> bool:
    """A table gives each row the keys of all, and pandas writes NaN for a gap."""
    return value not in (None, "", [], {}) and not (isinstance(value, float) and math.isnan(value))


def messages_of(turns: list, note: Note) -> list[Message]:
    messages: list[Message] = []
    for turn in turns:
        if not isinstance(turn, dict):
            raise Malformed(f"a turn must be an object with a role and content, not {excerpt(turn)}")
        if message := _ordinary(turn):
            messages.append(message)
            continue
        for keys in _speeches(lowered(turn)):
            speaker = str(_take(keys, ("role", "from"))).strip().lower()
            message = _message(speaker, keys, note)
            _report(keys, "a turn's", note)
            if not (speaker == "tool_call" and messages and _joins(messages[-1], message)):
                messages.append(message)
    return messages


def _ordinary(turn: dict) -> Message | None:
    """Most turns are a speaker and a text. Looking for all the other keys would take a third of the reading time."""
    speaker, text = (turn.get("role"), turn.get("content")) if "role" in turn else (turn.get("from"), turn.get("value"))
    if len(turn) == 2 and speaker in ("system", "user", "human", "assistant", "gpt") and isinstance(text, str):
        return {"role": ROLES[speaker], "content": text}
    return None


def _speeches(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """ms-swift's ShareGPT holds a whole exchange in one object."""
    if "role" in turn or "from" in turn or not {"human", "assistant"} <= turn.keys():
        return [turn]
    question, answer = turn.pop("human"), turn.pop("assistant")
    return [{"role": "user", "content": question}, turn | {"role": "assistant", "content": answer}]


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


def _take(keys: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Remove the first of these keys that is filled, and return its value."""
    return next((keys.pop(name) for name in names if filled(keys.get(name))), None)


def _report(keys: dict[str, Any], whose: str, note: Note) -> None:
    for name, value in keys.items():
        if filled(value):
            note(f"{whose} key '{name}' is not used")


def _message(speaker: str, keys: dict[str, Any], note: Note) -> Message:
    """Build a turn's message, and remove the keys that it uses from `keys`."""
    if speaker not in ROLES:
        raise Malformed(f"the role '{speaker}' is none of {', '.join(ROLES)}")
    role, has_content = ROLES[speaker], bool(keys.keys() & {*_CONTENTS, "refusal"})
    value = _take(keys, (*_CONTENTS, "refusal")) if role != "tool" else _take_result(keys)
    calls = listed(_take(keys, ("tool_calls", "function_call")), "tool_calls")
    reasoning = text_of(_take(keys, _REASONINGS), "reasoning") if role == "assistant" else ""
    if not has_content and not calls:
        raise Malformed(f"the {speaker} turn has no content")
    if speaker in ("function_call", "tool_call") and not _are_parts(value, "tool_call"):
        value, written = _written_calls(value)
        calls = written or calls
    elif role == "assistant" and _are_parts(value):
        thoughts = [part for part in value if part["type"] in _REASONINGS]
        reasoning += "".join(text_of(_take(dict(part), _CONTENTS + _REASONINGS), "reasoning") for part in thoughts)
        calling = [part for part in value if part["type"] == "tool_call"]
        calls = calls + [call for part in calling for call in listed(_take(dict(part), _CONTENTS) or part, "a call")]
        value = [part for part in value if part["type"] not in (*_REASONINGS, "tool_call")]

    message: Message = {"role": role} | content_of(value, role, "content")
    message |= {key: text_of(keys.pop(key), key) for key in ("name", "tool_call_id") if keys.get(key)}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_call(call, note) for call in calls]
    if tools := listed(_take(keys, ("tools", "functions")), "tools"):
        message["tools"] = tools  # MiniMind's place for them. `parse` moves them to the conversation
    return message | _weights(message, keys, value, note)


def _take_result(keys: dict[str, Any]) -> Any:
    """A tool may return data, which is then written as JSON. An empty object is a result too."""
    value = next((keys.pop(name) for name in _CONTENTS if keys.get(name) not in (None, "", [])), None)
    is_data = isinstance(value, dict | list) and not _are_parts(value)
    return json.dumps(value, ensure_ascii=False) if is_data else value


def _written_calls(value: Any) -> tuple[str, list]:
    """The text and the calls of a turn that is a call. LLaMA-Factory allows reasoning and tags around the JSON."""
    text = ""
    if isinstance(value, str) and (thought := re.match(r"\s*<think>.*?</think>\s*", value, re.DOTALL)):
        text, value = thought[0], value[thought.end() :]
    if isinstance(value, str) and value.lstrip().startswith("<tool_call>"):
        return text, [call for body in re.split("</?tool_call>", value) for call in listed(body, "tool_calls")]
    return text, listed(value, "tool_calls")


def _weights(message: Message, keys: dict[str, Any], value: Any, note: Note) -> Message:
    """The message's `weight` and `parts`, where they are not the usual ones."""
    has_weight, whole = filled(keys.get("weight")), len(message["content"])
    given = _take_weights(keys)
    parts = _detailed_parts(listed(_take(keys, _DETAILS), "train_detail"), whole) or _flagged_parts(value, note)
    weight = math.prod(given.values())
    found: Message = {"parts": parts} if parts else {}
    if message["role"] == "assistant":
        if weight and parts:
            found["parts"] = [(start, end, share * weight) for start, end, share in parts]
        if weight != 1 or has_weight:
            found["weight"] = float(weight)
        return found if weight else {"weight": 0.0}
    for name in _REPLY_WEIGHTS:
        if given.get(name):
            note(f"the key '{name}' is not used on a turn that is no reply")
    if weight and given.keys() & set(_TURN_WEIGHTS) and not parts:
        found["parts"] = [(0, whole, weight)]
    return ({"weight": given["weight"]} if has_weight else {}) | found


def _take_weights(keys: dict[str, Any]) -> dict[str, float]:
    weights = {}
    for name in (*_REPLY_WEIGHTS, *_TURN_WEIGHTS):
        if filled(value := keys.pop(name, None)):
            if isinstance(value, str):
                value = {"true": True, "false": False}.get(value.strip().lower(), value)
            if not isinstance(value, int | float) or not 0 <= value <= 1000:
                raise Malformed(f"{name} must be true, false or a number from 0 to 1000, not {excerpt(value)}")
            weights[name] = float(value)
    if math.prod(weights.values()) > 1000:
        raise Malformed(f"the product of {' and '.join(weights)} must be at most 1000")
    return weights


def _detailed_parts(details: list, length: int) -> list[tuple[int, int, float]]:
    """axolotl's offsets include their end, and what they do not cover is not trained."""
    parts = [(0, length, 0.0)] if details else []
    for detail in details:
        keys = lowered(detail) if isinstance(detail, dict) else {}
        start, end = keys.get("begin_offset"), keys.get("end_offset")
        if not (isinstance(start, int) and isinstance(end, int) and 0 <= start <= end):
            raise Malformed(f"train_detail needs a begin_offset and an end_offset, not {excerpt(detail)}")
        parts.append((min(start, length), min(end + 1, length), math.prod(_take_weights(keys).values())))
    return parts


def _flagged_parts(value: Any, note: Note) -> list[tuple[int, int, float]]:
    """The parts of a content that carry a flag or a weight."""
    parts, start = [], 0
    for part in value if _are_parts(value) else []:
        if _is_picture(part):
            start += len(IMAGE)
            continue
        keys, end = dict(part), start + len(text_of([part], "content"))
        if weights := _take_weights(keys):
            parts.append((start, end, math.prod(weights.values())))
        _take(keys, ("type",))
        _take(keys, ("text", "value", "content", "refusal"))
        _report(keys, "a content part's", note)
        start = end
    return parts


def _are_parts(value: Any, kind: str | None = None) -> bool:
    """Whether a content is a list of typed parts, as OpenAI allows. With `kind`, one part must have that type."""
    parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    return parts and (kind is None or any(part["type"] == kind for part in value))


def _is_picture(part: dict) -> bool:
    return part["type"] in ("image", "image_url", "input_image")


def content_of(value: Any, role: str, what: str) -> Message:
    """A content's text, and the paths of its pictures. A path is None if the row lists that picture elsewhere."""
    if not _are_parts(value) or role == "assistant":
        return {"content": text_of(value, what)}
    texts, paths = [], []
    for part in value:
        if _is_picture(part):
            path = _take(dict(part), ("image", "image_url", "path", "url", "value"))
            paths.append(text_of(path.get("url") if isinstance(path, dict) else path, "picture's path") or None)
        texts.append(IMAGE if _is_picture(part) else text_of([part], what))
    return {"content": "".join(texts)} | ({"images": paths} if paths else {})


def text_of(value: Any, what: str) -> str:
    if _are_parts(value):
        if others := {str(part.get("type")) for part in value} - {"text", "input_text", "output_text", "refusal"}:
            raise Malformed(f"content of the type {', '.join(others)} is not supported")
        return "".join(text_of(_take(dict(part), ("text", "value", "content", "refusal")), what) for part in value)
    if isinstance(value, dict | list | bytes):
        raise Malformed(f"the {what} must be text, not {excerpt(value)}")
    return str(value) if filled(value) else ""


def _decoded(value: Any, what: str) -> Any:
    """Nested data often comes as a string: in a CSV cell, in ShareGPT, in OpenAI's arguments."""
    try:
        return decode(value) if isinstance(value, str) else value
    except ValueError as error:
        raise Malformed(f"{what} is not valid JSON ({error}), nor a whole value in Python's notation") from None


def listed(value: Any, what: str) -> list:
    value = _decoded(value, what)
    if not isinstance(value, list | dict | None):
        raise Malformed(f"{what} must be a list")
    return [value] if isinstance(value, dict) else value or []


def _function(item: Any, what: str) -> dict:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed(f"{what} needs a name")
    return function


def tool_of(tool: Any) -> dict:
    return {"type": "function", "function": _function(_decoded(tool, "a tool"), "a tool")}


def _call(call: Any, note: Note) -> dict:
    call = _decoded(call, "a tool call")
    keys = dict(_function(call, "a tool call"))
    name = keys.pop("name")
    arguments = _decoded(_take(keys, ("arguments", "parameters", "args")), "a tool call's arguments") or {}
    others = call | keys if "function" in call else keys
    _report({key: others[key] for key in others if key not in ("id", "type", "function", "index")}, "a call's", note)
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def turns_in(text: str, role: str) -> list[dict] | None:
    """The turns that a cell spells out. A prompt or reply that merely is JSON or Python stays text."""
    if not re.match(r"""\s*(\[\s*)?\{\s*['"]""", text):
        return None
    if not re.search(rf"""['"](role|from)['"]\s*:\s*['"]({_SPEAKERS})['"]""", text, re.IGNORECASE):
        unknown_roles = re.match(r"""\s*\[\s*\{\s*['"](role|from|content|value)['"]""", text, re.IGNORECASE)
        if not (unknown_roles and re.search(r"""['"](content|value)['"]\s*:""", text, re.IGNORECASE)):
            return None
    try:
        value = _decoded(text, "the list of turns")
    except Malformed:
        if re.match(r"\s*\[\s*\{\s*'(role|from|content|value)'", text, re.IGNORECASE):
            raise
        return None
    turns = value if isinstance(value, list) else [value]
    keys = [lowered(turn) if isinstance(turn, dict) else {} for turn in turns]
    if not all(turn.keys() & {"role", "from"} and turn.keys() & {*_CONTENTS, "tool_calls"} for turn in keys):
        return None
    speaker = str(_take(keys[0], ("role", "from"))).lower()
    return turns if isinstance(value, list) or ROLES.get(speaker) == role else None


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


def decode(text: str) -> Any:
    """Raises ValueError, with the reason. Nothing is executed."""
    try:
        return json.loads(text.strip() or "null")
    except json.JSONDecodeError as error:
        problem = error.msg
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # an unknown escape was not written by Python
            value = ast.literal_eval(_plain_python(text))
        return json.loads(json.dumps(value))  # this refuses sets, and the `...` with which numpy shortens an array
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(problem) from None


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
