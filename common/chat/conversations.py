"""Rows as people have them (OpenAI, ShareGPT, Alpaca, prompt and response) as one form of conversation."""

import copy
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from common.chat.turns import (
    IMAGE,
    Malformed,
    Message,
    Note,
    content_of,
    filled,
    in_order_of_calls,
    listed,
    lowered,
    messages_of,
    text_of,
    tool_of,
    turns_in,
    without_padding,
)
from common.console import excerpt
from common.finding import valid_text
from common.settings import BaseSettings
from common.tables.records import Row

TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "query", "input")
RESPONSES = ("output", "response", "answer", "completion")
_NO_PROMPT = "no prompt (--prompt_field names its field)"
_as_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


@dataclass(kw_only=True)
class FieldSettings(BaseSettings):
    messages_field: str | None = None  # the field with the list of turns; None: messages or conversations
    prompt_field: str | None = None  # the user's field; None: instruction, prompt, question, query or input
    response_field: str | None = None  # the reply's field; None: output, response, answer or completion
    system_field: str | None = None  # the system prompt's field; None: system or system_prompt
    image_field: str | None = None  # the field with picture paths; None: image or images; "": ignore pictures
    image_dir: str | None = None  # the folder that picture paths are relative to; None: the data file's folder
    skip_bad_rows: bool = False  # count malformed rows and go on, instead of stopping at the first


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict] | None = None

    @property
    def system(self) -> str | None:
        return self.messages[0]["content"] if self.messages and self.messages[0]["role"] == "system" else None


def parse(row: Row, cfg: FieldSettings, note: Callable[[str], None] = lambda what: None) -> Conversation:
    """A row as a conversation. `note` is called with a remark on anything that the user may not have meant."""
    try:
        fields = {"messages": row.value} if isinstance(row.value, list) else lowered(row.fields())
        messages = in_order_of_calls(_turns(fields, cfg, note))
        system = _choose(fields, cfg.system_field, ("system", "system_prompt"))
        if system and fields[system] and [message["role"] for message in messages[:1]] != ["system"]:
            messages = opening(text_of(fields.pop(system), "system prompt")) + messages
        tools = _tools(fields, messages)
        tools = without_padding(tools, messages, note)
        _place_images(messages, fields, cfg, cfg.image_dir or row.folder)
    except Malformed as problem:
        raise row.error(problem) from None
    valid_text(_as_json([messages, tools]), row.where)
    for name, value in fields.items():  # the fields that were used have been taken out
        if filled(value):
            note(f"the field '{name}' is not used")
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        note("a user's turn is empty")
    return Conversation(messages, tools or None)


def _tools(fields: dict[str, Any], messages: list[Message]) -> list[dict]:
    """The row's tools, followed by those that only its turns offer."""
    offered = fields.pop("tools", None) or fields.pop("functions", None)
    tools = [tool_of(tool) for tool in listed(offered, "tools")]
    for message in messages:
        tools += [tool for tool in map(tool_of, message.pop("tools", [])) if tool not in tools]
    return tools


def opening(system: str | None) -> list[Message]:
    return [{"role": "system", "content": system}] if system else []


def untrained(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "parts"} | {"weight": 0.0}


def user_turn(text: str, images: Sequence[str] = ()) -> Message:
    return {"role": "user", "content": IMAGE * len(images) + text} | ({"images": list(images)} if images else {})


def _place_images(messages: list[Message], fields: dict[str, Any], cfg: FieldSettings, folder: str | Path) -> None:
    """Give each turn the paths of its pictures.

    Pictures from the row's image field fill the <image> marks or, if there are none, open the first user turn.
    """
    if cfg.image_field == "":
        for message in messages:
            if message.pop("images", None):
                message["content"] = message["content"].replace(IMAGE, "")
        return
    name = _choose(fields, cfg.image_field, ("image", "images"))
    if not name and not any("images" in message for message in messages):
        return
    value = fields.pop(name) if name else None
    is_list = isinstance(value, list) or str(value).startswith(('["', "['"))
    items = listed(value, "images") if is_list else [value]
    paths = [path for path in (text_of(item, "picture's path").strip() for item in items) if path]
    asking = [message for message in messages if message["role"] != "assistant"]
    if paths and not any("images" in message for message in messages):
        if not any("<image>" in message["content"] for message in asking):
            questions = [message for message in asking if message["role"] == "user"]
            if questions:
                questions[0]["content"] = "<image>" * len(paths) + questions[0]["content"]
        for message in asking:
            if "<image>" in message["content"]:
                message["images"] = [None] * message["content"].count("<image>")
                message["content"] = message["content"].replace("<image>\n", IMAGE).replace("<image>", IMAGE)
    showing = [message for message in messages if "images" in message]
    if (places := sum(message["images"].count(None) for message in showing)) != len(paths):
        raise Malformed(f"it names {len(paths)} pictures, but has {places} places for them")
    for message in showing:
        names = [(path or paths.pop(0)).removeprefix("file://") for path in message["images"]]
        if remote := [name for name in names if re.match(r"https?://|data:", name)]:
            raise Malformed(f"a picture must be a local file, not {excerpt(remote[0])}")
        message["images"] = [str(Path(folder).expanduser() / Path(name).expanduser()) for name in names]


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


def split_prompt(row: Row, cfg: FieldSettings) -> tuple[Any, dict[str, Any]]:
    """What a reward function gets: the prompt as the row has it, and the other fields."""
    columns = {"messages": row.value} if isinstance(row.value, list) else dict(row.fields())
    names = {key.strip().lower(): key for key in reversed(columns)}
    named = cfg.prompt_field or cfg.messages_field
    candidates = [named.lower()] if named else [*PROMPTS, *TURNS]
    present = [names[name] for name in candidates if name in names]
    name = next((name for name in present if columns[name] not in (None, "", [])), None)
    if name is None:
        raise row.error("the prompt is empty")
    return columns.pop(name), columns


def parse_pair(row: Row, cfg: FieldSettings, note: Callable[[str], None]) -> list[Conversation]:
    """The chosen and the rejected conversation. Only the turns in which they differ are scored."""
    row = _with_sides(row, cfg)
    try:
        sides = [row.get("chosen"), row.get("rejected")]
        sides = [turns_in(side, "assistant") or side if isinstance(side, str) else side for side in sides]
    except Malformed as problem:
        raise row.error(problem) from None
    fields = {name: value for name, value in lowered(row.fields()).items() if name not in ("chosen", "rejected")}
    has_prompt = cfg.prompt_field or cfg.messages_field or any(map(fields.get, (*PROMPTS, *TURNS)))
    if not has_prompt and all(isinstance(side, str) for side in sides):
        start = os.path.commonprefix(sides)  # both texts begin with the prompt, up to a word's end if there is one
        word_end = max(start.rfind(" "), start.rfind("\n"), 0)
        prompt = start[:word_end] or start
        fields["prompt"] = prompt
        sides = [side[len(prompt) :] for side in sides]
        has_prompt = bool(prompt)
    context, tools = parse_prompt(row._replace(value=fields), cfg, note) if has_prompt else ([], None)

    pair = []
    for side in sides:
        rest = {} if has_prompt else fields  # the row's system prompt and tools, unless `context` has them
        turns, own_tools = parse(row._replace(value=rest | {"prompt": [], "response": side}), FieldSettings(), note)
        repeats_prompt = any(turn["role"] != "assistant" and turn in context[-1:] for turn in turns)
        system = [turn for turn in context if turn["role"] == "system" and turn not in turns]
        pair.append(Conversation(copy.deepcopy(system if repeats_prompt else context) + turns, tools or own_tools))
    if all(turn["role"] == "assistant" for turn in pair[0].messages):
        raise row.error(_NO_PROMPT)
    for first, second in zip(pair[0].messages, pair[1].messages, strict=False):
        if first != second:
            break
        for shared in (first, second):
            shared["weight"] = 0.0
            shared.pop("parts", None)
    return pair


def _with_sides(row: Row, cfg: FieldSettings) -> Row:
    """In ms-swift's layout the row itself is the chosen conversation, and a field holds what is rejected."""
    fields = lowered(row.fields())
    name = next((name for name in ("rejected_response", "rejected_messages") if filled(fields.get(name))), None)
    if not name or filled(fields.get("chosen")):
        return row
    sides = {"rejected": fields.pop(name)}
    turns = (cfg.messages_field or "").lower() or next((name for name in TURNS if fields.get(name)), None)
    try:
        if turns in fields:
            sides["chosen"] = listed(fields[turns], turns)
            if name == "rejected_response":
                sides["chosen"] = sides["chosen"][-1:]
            else:
                del fields[turns]
        elif response := _choose(fields, cfg.response_field, RESPONSES):
            sides["chosen"] = fields.pop(response)
    except Malformed as problem:
        raise row.error(problem) from None
    return row._replace(value=fields | sides)


def verdict(row: Row, cfg: FieldSettings) -> tuple[Row, bool]:
    """The row without its `label` or `kto_tag`, and whether its reply is one to imitate."""
    if not isinstance(row.value, dict):
        return row, True
    fields, wanted = dict(row.value), True
    named = [name.lower() for name in (cfg.prompt_field, cfg.response_field) if name]
    for key, value in row.value.items():
        name = str(key).strip().lower()
        word = str(value).strip().lower() if isinstance(value, str | int) else ""
        if name == "kto_tag" or "completion" in lowered(row.value):  # outside TRL's layout, 0 or 1 may be a class
            word = {"0": "false", "1": "true"}.get(word, word)
        if name in ("label", "kto_tag") and name not in named and word in ("true", "false"):
            wanted = wanted and word == "true"
            del fields[key]
    return row._replace(value=fields), wanted


def _choose(fields: dict[str, Any], given: str | None, usual: tuple[str, ...]) -> str | None:
    """The field to read: `given`, or else one of the `usual` names.

    A filled field is preferred, because a table gives every row all columns, even those that the row does not use.
    """
    if given and given.lower() not in fields:
        raise Malformed(f"no field '{given}' among {list(fields)}")
    present = [given.lower()] if given else [name for name in usual if name in fields]
    for name in present:
        if fields[name] not in (None, "", []):
            return name
    return present[0] if present else None


def _turns(fields: dict[str, Any], cfg: FieldSettings, note: Note) -> list[Message]:
    turns = _choose(fields, cfg.messages_field, TURNS)
    prompt = _choose(fields, cfg.prompt_field, PROMPTS)
    response = _choose(fields, cfg.response_field, RESPONSES)
    if turns and not (prompt and response and (cfg.prompt_field or cfg.response_field or not fields[turns])):
        return messages_of(listed(fields.pop(turns), turns), note)
    if not (prompt and response):
        hint = "Name them with --messages_field, or --prompt_field and --response_field"
        raise Malformed(f"no conversation in the fields {list(fields)}. {hint}")

    messages = []
    for pair in listed(fields.pop("history", None), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise Malformed("history must be a list of [prompt, response] pairs")
        messages += _as_turns(pair[0], "user", note) + _as_turns(pair[1], "assistant", note)
    question = fields.pop(prompt)
    if isinstance(question, str):
        question = turns_in(question, "user") or question
    further_fields = () if cfg.prompt_field else ("question", "input", "context")  # as Alpaca and Dolly have them
    for name in further_fields:
        if name != response and isinstance(fields.get(name), str | int | float) and isinstance(question, str | None):
            question = "\n\n".join(filter(str.strip, [question or "", text_of(fields.pop(name), name)]))
    # Replies that stand within the prompt are context, and are not trained.
    asked = [untrained(turn) if turn["role"] == "assistant" else turn for turn in _as_turns(question, "user", note)]
    return messages + asked + _as_turns(fields.pop(response, None), "assistant", note)


def _as_turns(value: Any, role: str, note: Note) -> list[Message]:
    """A prompt or a response may itself be a turn, or a list of turns."""
    if isinstance(value, str) and (turns := turns_in(value, role)):
        if role == "assistant" and len(turns) > 1:
            note("a reply spells a list of turns, and is read as those turns. Under `messages` it would stay text")
        value = turns
    if isinstance(value, dict) and lowered(value).keys() & {"role", "from"}:
        value = [value]
    if isinstance(value, list) and all(isinstance(turn, dict) and _is_turn(turn) for turn in value):
        return messages_of(value, note)
    if isinstance(value, list):  # the parts of one content
        return messages_of([{"role": role, "content": value}], note)
    return [{"role": role} | content_of(value, role, f"{role}'s text")]


def _is_turn(item: dict) -> bool:
    return "type" not in item or bool(item.get("role"))


def split_transcripts(row: Row, cfg: FieldSettings) -> Row:
    """The row with lists of turns in place of its transcripts. Only a chat model wants that."""
    if not isinstance(row.value, dict):
        return row
    if not any(isinstance(value, str) and "Human:" in value for value in row.value.values()):
        return row
    fields = lowered(row.value)
    found: dict[str, Any] = {}
    prompts = [cfg.prompt_field.lower()] if cfg.prompt_field else PROMPTS
    responses = [cfg.response_field.lower()] if cfg.response_field else RESPONSES
    for name in prompts:
        turns = _split(fields.get(name))
        if turns and turns[-1] == {"role": "assistant", "content": ""}:  # it asks for the reply
            found[name] = turns[:-1]
    if found:  # the space after the colon belongs to the transcript
        for name in (*responses, "chosen", "rejected"):
            if isinstance(fields.get(name), str):
                found[name] = fields[name].lstrip(" ")
    for name in ("chosen", "rejected", (cfg.messages_field or "").lower(), *TURNS):
        if turns := _split(fields.get(name)):
            found[name] = turns
    has_other = cfg.messages_field or any(filled(fields.get(name)) for name in (*prompts, *TURNS, "chosen"))
    if not has_other and (turns := _split(fields.get("text"))):
        found |= {"messages": turns, "text": None}
    return row._replace(value=fields | found) if found else row


def _split(text: Any) -> list[Message]:
    """The turns of a transcript. Anything else gives an empty list."""
    if not isinstance(text, str) or not re.match(r"\s*(### )?Human:", text):
        return []
    # Where blank lines part the turns, a name at the start of any other line is text.
    lead = next((lead for lead in ("### ", "\n\n", "\n") if f"{lead}Assistant:" in text), None)
    if not lead:
        return []
    _, *cuts = re.split(f"{lead}(Human|Assistant):", lead + text.lstrip().removeprefix("### "))
    roles = ["user" if name == "Human" else "assistant" for name in cuts[::2]]
    return [{"role": role, "content": said.strip()} for role, said in zip(roles, cuts[1::2], strict=True)]
