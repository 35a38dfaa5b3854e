"""Rows as people have them (OpenAI, ShareGPT, Alpaca, prompt and response) as one form of conversation."""

import copy
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from common.console import excerpt
from common.records import Row, valid_text
from common.settings import BaseSettings

Message = dict[str, Any]  # role and content; perhaps tool_calls, images, weight, name, reasoning_content...
IMAGE = "\ufdd1"  # where a picture stands in a content. Unicode keeps this code point out of texts

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "query", "input")
RESPONSES = ("output", "response", "answer", "completion")
_JSON_TURNS = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"', re.IGNORECASE)  # as a CSV cell holds them
_NO_PROMPT = "no prompt (--prompt_field names its field)"


@dataclass(kw_only=True)
class FieldSettings(BaseSettings):
    messages_field: str | None = None  # the field with the list of turns; None: messages or conversations
    prompt_field: str | None = None  # the user's text; None: instruction, prompt, question, query or input
    response_field: str | None = None  # the reply; None: output, response, answer or completion
    system_field: str | None = None  # the system prompt; None: system or system_prompt, where a row has one
    image_field: str | None = None  # the path of a row's picture, or a list; None: image or images; "": none
    image_dir: str | None = None  # where the paths of pictures start; None: at the data file's folder
    skip_bad_rows: bool = False  # count malformed rows and go on, instead of stopping at the first


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict] | None = None


class _Malformed(Exception):
    """What is wrong with a row. `parse` adds where it stands."""


def parse(row: Row, cfg: FieldSettings, note: Callable[[str], None] = lambda what: None) -> Conversation:
    """`note` hears of what may not be as the user meant it."""
    try:
        fields = {"messages": row.value} if isinstance(row.value, list) else lowered(row.fields())
        messages = _turns(fields, cfg)
        system = _choose(fields, cfg.system_field, ("system", "system_prompt"))
        if system and fields[system] and [message["role"] for message in messages[:1]] != ["system"]:
            messages = opening(_text(fields.pop(system), "system prompt")) + messages
        tools = [_tool(tool) for tool in _list(fields.pop("tools", None) or fields.pop("functions", None), "tools")]
        _place_images(messages, fields, cfg, Path(cfg.image_dir or row.folder).expanduser())
    except _Malformed as problem:
        raise row.error(problem) from None
    valid_text(json.dumps([messages, tools], ensure_ascii=False, default=str), row.where)
    for name in (name for name, value in fields.items() if value):  # what was used has been taken out
        note(f"the field '{name}' is not used")
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        note("a user's turn is empty")
    return Conversation(messages, tools or None)


def opening(system: str | None) -> list[Message]:
    return [{"role": "system", "content": system}] if system else []


def user_turn(text: str, images: Sequence[str] = ()) -> Message:
    return {"role": "user", "content": IMAGE * len(images) + text} | ({"images": list(images)} if images else {})


def _place_images(messages: list[Message], fields: dict[str, Any], cfg: FieldSettings, folder: Path) -> None:
    """Give each turn the paths of its pictures. The row's own fill its <image> marks, or open the first question."""
    if cfg.image_field == "":
        for message in (message for message in messages if message.pop("images", None)):
            message["content"] = message["content"].replace(IMAGE, "")
        return
    name = _choose(fields, cfg.image_field, ("image", "images"))
    value = fields.pop(name) if name else None
    listed = _list(value, "images") if isinstance(value, list) or str(value).startswith('["') else [value]
    paths = [path for path in (_text(item, "picture's path").strip() for item in listed) if path]
    asking = [message for message in messages if message["role"] != "assistant"]
    if paths and not any("images" in message for message in messages):
        if not any("<image>" in message["content"] for message in asking):
            for first in [message for message in asking if message["role"] == "user"][:1]:
                first["content"] = "<image>" * len(paths) + first["content"]
        for message in (message for message in asking if "<image>" in message["content"]):
            message["images"] = [None] * message["content"].count("<image>")
            message["content"] = message["content"].replace("<image>\n", IMAGE).replace("<image>", IMAGE)
    showing = [message for message in messages if "images" in message]
    if (places := sum(message["images"].count(None) for message in showing)) != len(paths):
        raise _Malformed(f"it names {len(paths)} pictures, but has {places} places for them")
    for message in showing:
        names = [(path or paths.pop(0)).removeprefix("file://") for path in message["images"]]
        if remote := [name for name in names if re.match(r"https?://|data:", name)]:
            raise _Malformed(f"a picture must be a local file, not {excerpt(remote[0])}")
        message["images"] = [str(folder / Path(name).expanduser()) for name in names]


def parse_prompt(row: Row, cfg: FieldSettings, note: Callable[[str], None] = lambda what: None) -> Conversation:
    """The turns that a reply is to follow. Replies that the row has for them are left aside."""
    fields = lowered(row.fields())
    prompt = (cfg.prompt_field or "").lower() or next((name for name in PROMPTS if fields.get(name)), None)
    if prompt and not cfg.messages_field:
        cfg, fields = replace(cfg, response_field="no reply"), fields | {"no reply": []}
    elif not any(fields.get(name) for name in ((cfg.messages_field or "").lower(), *TURNS)):
        raise row.error(_NO_PROMPT)
    conversation = parse(row._replace(value=fields), cfg, note)
    while conversation.messages and conversation.messages[-1]["role"] == "assistant":
        note("the reply at the end of a prompt is left out")
        conversation.messages.pop()
    if not any(message["content"].strip() for message in conversation.messages):
        raise row.error("the prompt is empty")
    return conversation


def parse_pair(row: Row, cfg: FieldSettings, note: Callable[[str], None]) -> list[Conversation]:
    """The chosen and the rejected conversation. Only the turns in which they differ are scored."""
    sides = [row.get("chosen"), row.get("rejected")]
    fields = {name: value for name, value in lowered(row.fields()).items() if name not in ("chosen", "rejected")}
    has_prompt = cfg.prompt_field or cfg.messages_field or any(map(fields.get, (*PROMPTS, *TURNS)))
    if not has_prompt and all(isinstance(side, str) and not _JSON_TURNS.match(side) for side in sides):
        start = os.path.commonprefix(sides)  # both texts begin with the prompt, up to a word's end if there is one
        has_prompt = fields["prompt"] = start[: max(start.rfind(" "), start.rfind("\n"), 0)] or start
        sides = [side[len(has_prompt) :] for side in sides]
    context, tools = parse_prompt(row._replace(value=fields), cfg, note) if has_prompt else ([], None)

    pair = []
    for side in sides:
        rest = {} if has_prompt else fields  # its system prompt and tools
        turns, own_tools = parse(row._replace(value=rest | {"prompt": [], "response": side}), FieldSettings(), note)
        repeats_prompt = any(turn["role"] != "assistant" and turn in context[-1:] for turn in turns)
        system = [turn for turn in context if turn["role"] == "system" and turn not in turns]
        pair.append(Conversation(copy.deepcopy(system if repeats_prompt else context) + turns, tools or own_tools))
    if all(turn["role"] == "assistant" for turn in pair[0].messages):
        raise row.error(_NO_PROMPT)
    for first, second in zip(pair[0].messages, pair[1].messages, strict=False):
        if first != second:
            break
        first["weight"] = second["weight"] = 0.0
    return pair


def lowered(fields: dict) -> dict[str, Any]:
    return {str(name).strip().lower(): value for name, value in fields.items()}


def _choose(fields: dict[str, Any], given: str | None, usual: tuple[str, ...]) -> str | None:
    """Of the names that the row has, the first that is filled. A table gives each row the columns of all."""
    if given and given.lower() not in fields:
        raise _Malformed(f"no field '{given}' among {list(fields)}")
    present = [given.lower()] if given else [name for name in usual if name in fields]
    return next((name for name in present if fields[name] not in (None, "", [])), present[0] if present else None)


def _turns(fields: dict[str, Any], cfg: FieldSettings) -> list[Message]:
    turns = _choose(fields, cfg.messages_field, TURNS)
    prompt, response = _choose(fields, cfg.prompt_field, PROMPTS), _choose(fields, cfg.response_field, RESPONSES)
    if turns and not (prompt and response and (cfg.prompt_field or cfg.response_field or not fields[turns])):
        return [_message(turn) for turn in _list(fields.pop(turns), turns)]
    if not (prompt and response):
        hint = "Name them with --messages_field, or --prompt_field and --response_field"
        raise _Malformed(f"no conversation in the fields {list(fields)}. {hint}")

    messages = []
    for pair in _list(fields.pop("history", None), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise _Malformed("history must be a list of [prompt, response] pairs")
        messages += _as_turns(pair[0], "user") + _as_turns(pair[1], "assistant")
    question = fields.pop(prompt)
    for name in () if cfg.prompt_field else ("question", "input", "context"):  # as Alpaca and Dolly have them
        if name != response and isinstance(fields.get(name), str | int | float) and isinstance(question, str | None):
            question = "\n\n".join(filter(str.strip, [question or "", _text(fields.pop(name), name)]))
    # Replies that stand within the prompt are context, and are not trained.
    asked = [turn | {"weight": 0.0} if turn["role"] == "assistant" else turn for turn in _as_turns(question, "user")]
    return messages + asked + _as_turns(fields.pop(response, None), "assistant")


def _as_turns(value: Any, role: str) -> list[Message]:
    """A prompt or a response may itself be a turn, or a list of turns."""
    if isinstance(value, str) and _JSON_TURNS.match(value):
        with suppress(json.JSONDecodeError):
            turns = json.loads(value)  # a reply that merely is JSON has no roles, and stays text
            value = turns if all(isinstance(t, dict) and lowered(t).keys() & {"role", "from"} for t in turns) else value
    if isinstance(value, dict) and lowered(value).keys() & {"role", "from"}:
        value = [value]
    if isinstance(value, list) and all(isinstance(turn, dict) and "type" not in turn for turn in value):
        return [_message(turn) for turn in value]
    return [{"role": role} | _content(value, role, f"{role}'s text")]


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise _Malformed(f"a turn must be an object with a role and content, not {excerpt(turn)}")
    turn = lowered(turn)
    speaker = str(turn.get("role") or turn.get("from")).strip().lower()
    if speaker not in ROLES:
        raise _Malformed(f"the role '{speaker}' is none of {', '.join(ROLES)}")
    name = _choose(turn, None, ("content", "value", "text"))
    content, calls = turn.get(name or ""), turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    elif not name and not calls:
        raise _Malformed(f"the {speaker} turn has no content")
    if ROLES[speaker] == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)

    message: Message = {"role": ROLES[speaker]} | _content(content, ROLES[speaker], "content")
    message |= {key: _text(turn[key], key) for key in ("name", "tool_call_id", "reasoning_content") if turn.get(key)}
    if calls := _list(calls, "tool_calls"):
        message["tool_calls"] = [_call(call) for call in calls]
    if (weight := turn.get("weight")) is not None:
        if not isinstance(weight, int | float) or not 0 <= weight <= 1000:
            raise _Malformed(f"weight must be a number from 0 to 1000, not {weight!r}")
        message["weight"] = float(weight)
    return message


def _are_parts(value: Any) -> bool:
    """OpenAI's other form of content."""
    return isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)


def _content(value: Any, role: str, what: str) -> Message:
    """The text and, of parts that are pictures, the paths: None for one that the row lists elsewhere."""
    if not _are_parts(value) or role == "assistant":
        return {"content": _text(value, what)}
    texts, paths = [], []
    for part in value:
        if shows := part["type"] in ("image", "image_url", "input_image"):
            path = next(filter(None, map(part.get, ("image", "image_url", "path", "url"))), None)
            paths.append(_text(path.get("url") if isinstance(path, dict) else path, "picture's path") or None)
        texts.append(IMAGE if shows else _text([part], what))
    return {"content": "".join(texts)} | ({"images": paths} if paths else {})


def _text(value: Any, what: str) -> str:
    if _are_parts(value):
        if others := {str(part.get("type")) for part in value} - {"text", "input_text", "output_text"}:
            raise _Malformed(f"content of the type {', '.join(others)} is not supported")
        return "".join(_text(part.get("text"), what) for part in value)
    if isinstance(value, dict | list | bytes):
        raise _Malformed(f"the {what} must be text, not {excerpt(value)}")
    missing = value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for a gap
    return "" if missing else str(value)


def _decoded(value: Any, what: str) -> Any:
    """Nested data often comes as a JSON string: in a CSV cell, in ShareGPT, in OpenAI's arguments."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise _Malformed(f"{what} is not valid JSON ({error.msg})") from None


def _list(value: Any, what: str) -> list:
    value = _decoded(value, what)
    if not isinstance(value, list | dict | None):
        raise _Malformed(f"{what} must be a list")
    return [value] if isinstance(value, dict) else value or []


def _function(item: Any, what: str) -> dict:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _Malformed(f"{what} needs a name")
    return function


def _tool(tool: Any) -> dict:
    return {"type": "function", "function": _function(tool, "a tool")}


def _call(call: Any) -> dict:
    function = _function(call, "a tool call")
    arguments = _decoded(function.get("arguments"), "a tool call's arguments") or {}
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
