"""Rows as people have them (OpenAI, ShareGPT, Alpaca, prompt and response) as one form of conversation."""

import copy
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from common.chat import turns
from common.chat.turns import IMAGE, Message, Note, filled, listed, messages_of, text_of, turns_in
from common.console import UserError, excerpt
from common.files import Json
from common.finding import valid_text
from common.settings import BaseSettings
from common.tables.rows import Row, lowered

TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "query", "input")
RESPONSES = ("output", "response", "answer", "completion")
_OTHERS = ("system", "chosen", "rejected")
_NO_PROMPT = "no prompt (--prompt_field names its field)"


@dataclass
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


def parse(row: Row, cfg: FieldSettings, note: Note = lambda what: None) -> Conversation:
    """A row as a conversation. `note` is called with a remark on anything that the user may not have meant."""
    fields = _fields(row, cfg)
    with row.named_in_errors():
        return _completed(_turns(fields, cfg, note), fields, cfg, row, note)


def parse_prompt(row: Row, cfg: FieldSettings, note: Note = lambda what: None) -> Conversation:
    """The turns that a reply is to follow. Replies that the row has for them are left aside."""
    fields = _fields(row, cfg)
    with row.named_in_errors():
        return _prompt(fields, cfg, row, note)


def parse_pair(row: Row, cfg: FieldSettings, note: Note) -> list[Conversation]:
    """The chosen and the rejected conversation. Only the turns in which they differ are scored."""
    fields = _fields(row, cfg)
    with row.named_in_errors():
        sides: list[Any] = [turns_in(side) or side for side in _take_sides(fields, cfg)]
        has_prompt = cfg.prompt_field or cfg.messages_field or any(map(fields.get, (*PROMPTS, *TURNS)))
        if not has_prompt and all(isinstance(side, str) for side in sides):
            start = os.path.commonprefix(sides)  # both texts begin with the prompt, up to a word's end if there is one
            has_prompt = fields["prompt"] = start[: max(start.rfind(" "), start.rfind("\n"), 0)] or start
            sides = [side[len(has_prompt) :] for side in sides]
        context, tools = _prompt(fields, cfg, row, note) if has_prompt else ([], None)
        pair = []
        for side in sides:
            rest = {} if has_prompt else dict(fields)  # the row's system prompt and tools, unless `context` has them
            own = _history(rest, note) + _said(side, "assistant", note)
            own, own_tools = _completed(own, rest, FieldSettings(), row, note)
            repeats_prompt = any(turn["role"] != "assistant" and turn in context[-1:] for turn in own)
            system = [turn for turn in context if turn["role"] == "system" and turn not in own]
            pair.append(Conversation(copy.deepcopy(system if repeats_prompt else context) + own, tools or own_tools))
        if all(turn["role"] == "assistant" for turn in pair[0].messages):
            raise UserError(_NO_PROMPT)
    for first, second in zip(pair[0].messages, pair[1].messages, strict=False):
        if first != second:
            break
        for shared in (first, second):
            shared["weight"] = 0.0
            shared.pop("parts", None)
    return pair


def split_prompt(row: Row, cfg: FieldSettings) -> tuple[Any, Json]:
    """What a reward function gets of a row that `parse_prompt` accepts: the prompt as it is, and the other fields."""
    name = _choose(_fields(row, cfg), cfg.prompt_field or cfg.messages_field, PROMPTS + TURNS)
    columns = {key: value for key, value in row.fields().items() if key.strip().lower() != name}
    return row.get(str(name)), columns


def without_label(row: Row, cfg: FieldSettings) -> tuple[Row, bool]:
    """The row without its `label` or `kto_tag`, and whether its reply is one to imitate."""
    fields, wanted = _fields(row, cfg), True
    for name in {"label", "kto_tag"} - _named(cfg):
        word = str(fields.get(name)).strip().lower()
        if name == "kto_tag" or "completion" in fields:  # outside TRL's layout, 0 or 1 may be a class
            word = {"0": "false", "1": "true"}.get(word, word)
        if word in ("true", "false"):
            wanted &= word == "true"
            del fields[name]
    return row._replace(value=fields), wanted


def _named(cfg: FieldSettings) -> set[str]:
    return {name.lower() for name in (cfg.messages_field, cfg.prompt_field, cfg.response_field) if name}


def _fields(row: Row, cfg: FieldSettings) -> Json:
    """The row's fields by their lower-case names. The readers below take out those that they use."""
    if isinstance(row.value, list):
        return {"messages": row.value}
    fields = lowered(row.fields())
    for key, value in row.value.items():
        name = str(key).strip().lower()
        if filled(value) and fields[name] != value and name in {*TURNS, *PROMPTS, *RESPONSES, *_OTHERS, *_named(cfg)}:
            raise row.error(f"two fields are called '{name}', whatever their letter case. Rename one")
    return fields


def _choose(fields: Json, given: str | None, usual: tuple[str, ...]) -> str | None:
    """The field to read: `given`, or else one of the `usual` names.

    A filled field is preferred, because a table gives every row all columns, even those that the row does not use.
    """
    if given and given.lower() not in fields:
        raise UserError(f"no field '{given}' among {list(fields)}")
    present = [given.lower()] if given else [name for name in usual if name in fields]
    return min(present, key=lambda name: fields[name] in (None, "", []), default=None)


def _turns(fields: Json, cfg: FieldSettings, note: Note) -> list[Message]:
    name = _choose(fields, cfg.messages_field, TURNS)
    prompt = _choose(fields, cfg.prompt_field, PROMPTS)
    response = _choose(fields, cfg.response_field, RESPONSES)
    if name and not (prompt and response and (cfg.prompt_field or cfg.response_field or not fields[name])):
        return messages_of(listed(fields.pop(name), name), note)
    if not (prompt and response):
        hint = "Name them with --messages_field, or --prompt_field and --response_field"
        raise UserError(f"no conversation in the fields {list(fields)}. {hint}")
    reply = fields.pop(response)
    for other in () if cfg.response_field or "response_field" in cfg.given else RESPONSES:
        if filled(fields.get(other)) and fields[other] != reply:
            raise UserError(f"is the reply in '{response}' or in '{other}'? Name it with --response_field")
    if isinstance(reply, str) and not turns_in(fields.get(prompt)):  # a plain prompt may ask for a chat as JSON
        if re.match(r'\s*\{\s*"', reply):
            return _asked(fields, prompt, cfg, note) + [{"role": "assistant", "content": reply}]
        if any(turn["role"] == "user" for turn in messages_of(turns_in(reply) or [], note)):
            raise UserError(f"is '{response}' a dialogue, or a text that spells one? Either is clear under `messages`")
    return _asked(fields, prompt, cfg, note) + _said(reply, "assistant", note)


def _asked(fields: Json, prompt: str, cfg: FieldSettings, note: Note) -> list[Message]:
    """The row's history, and the turns of its prompt."""
    messages = _history(fields, note)
    question = fields.pop(prompt, None)
    if isinstance(question, str | None) and not (cfg.prompt_field or turns_in(question)):
        for name in ("question", "input", "context"):  # as Alpaca and Dolly have them
            if isinstance(fields.get(name), str | int | float):
                question = "\n\n".join(filter(str.strip, [question or "", text_of(fields.pop(name), name)]))
    # Replies that stand within the prompt are context, and are not trained.
    asked = _said(question, "user", note)
    return messages + [untrained(turn) if turn["role"] == "assistant" else turn for turn in asked]


def _history(fields: Json, note: Note) -> list[Message]:
    messages = []
    for pair in listed(fields.pop("history", None), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError("history must be a list of [prompt, response] pairs")
        messages += _said(pair[0], "user", note) + _said(pair[1], "assistant", note)
    return messages


def _said(value: Any, role: str, note: Note) -> list[Message]:
    """A prompt or a response: a content, a turn, or a list of turns."""
    if value == [] and role == "assistant":  # JSON that lists nothing, and no content without parts
        value = "[]"
    found = turns_in(value)
    if found and isinstance(value, str) and value.lstrip()[0] == "{" and messages_of(found, note)[0]["role"] != role:
        found = None  # a text that quotes another speaker's turn
    return messages_of(found or [{"role": role, "content": value}], note)


def _prompt(fields: Json, cfg: FieldSettings, row: Row, note: Note) -> Conversation:
    prompt = _choose(fields, cfg.prompt_field, PROMPTS)
    name = _choose(fields, cfg.messages_field, TURNS)
    if prompt and (cfg.prompt_field or (fields[prompt] and not cfg.messages_field)):
        messages = _asked(fields, prompt, cfg, note)
    elif name and fields[name]:
        messages = messages_of(listed(fields.pop(name), name), note)
    else:
        raise UserError(_NO_PROMPT)
    messages, tools = _completed(messages, fields, cfg, row, note)
    while messages and messages[-1]["role"] == "assistant":
        note("the reply at the end of a prompt is left out")
        messages.pop()
    if not any(message["content"].strip() for message in messages):
        raise UserError("the prompt is empty")
    return Conversation(messages, tools)


def _take_field(fields: Json, name: str) -> Any:
    return fields.pop(_choose(fields, name, ()) or name)


def _take_sides(fields: Json, cfg: FieldSettings) -> list[Any]:
    """The chosen and the rejected. In ms-swift's layout the row itself is the chosen conversation."""
    rejected = _choose(fields, None, ("rejected_response", "rejected_messages"))
    if not (rejected and fields[rejected]) or filled(fields.get("chosen")):
        return [_take_field(fields, "chosen"), _take_field(fields, "rejected")]
    name = _choose(fields, cfg.messages_field, TURNS)
    if not (name and fields[name]):
        chosen = _take_field(fields, _choose(fields, cfg.response_field, RESPONSES) or "chosen")
    elif rejected == "rejected_response":
        chosen = listed(fields[name], name)[-1:]
    else:
        chosen = listed(fields.pop(name), name)
    return [chosen, fields.pop(rejected)]


def _completed(messages: list[Message], fields: Json, cfg: FieldSettings, row: Row, note: Note) -> Conversation:
    """These turns with the row's system prompt, tools and pictures."""
    messages = turns.in_order_of_calls(messages)
    system = _choose(fields, cfg.system_field, ("system", "system_prompt"))
    if system and fields[system] and Conversation(messages).system is None:
        messages = opening(text_of(fields.pop(system), "system prompt")) + messages
    tools = list(map(turns.tool_of, listed(fields.pop("tools", None) or fields.pop("functions", None), "tools")))
    for message in messages:
        tools += [tool for tool in map(turns.tool_of, message.pop("tools", [])) if tool not in tools]
    tools = turns.without_padding(tools, messages, note)
    _place_images(messages, fields, cfg, cfg.image_dir or row.folder)
    valid_text(turns.as_json([messages, tools]), "its text")
    turns.report_unused(fields, "the field", note)
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        note("a user's turn is empty")
    return Conversation(messages, tools or None)


def opening(system: str | None) -> list[Message]:
    return [{"role": "system", "content": system}] if system else []


def untrained(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "parts"} | {"weight": 0.0}


def user_turn(text: str, images: Sequence[str] = ()) -> Message:
    return {"role": "user", "content": IMAGE * len(images) + text} | ({"images": list(images)} if images else {})


def _place_images(messages: list[Message], fields: Json, cfg: FieldSettings, folder: str | Path) -> None:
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
        raise UserError(f"it names {len(paths)} pictures, but has {places} places for them")
    for message in showing:
        names = [(path or paths.pop(0)).removeprefix("file://") for path in message["images"]]
        if remote := [name for name in names if re.match(r"https?://|data:", name)]:
            raise UserError(f"a picture must be a local file, not {excerpt(remote[0])}")
        message["images"] = [str(Path(folder).expanduser() / Path(name).expanduser()) for name in names]


def split_transcripts(row: Row, cfg: FieldSettings) -> Row:
    """The row with turns in place of texts that have `Human:` and `Assistant:`. Only a chat model wants that."""
    if not isinstance(row.value, dict) or "Human:" not in str(row.value):
        return row
    fields = _fields(row, cfg)
    found: Json = {}
    prompts = [cfg.prompt_field.lower()] if cfg.prompt_field else PROMPTS
    for name in prompts:
        if (said := _split(fields.get(name)))[-1:] == [{"role": "assistant", "content": ""}]:  # it asks for the reply
            found[name] = said[:-1]
    for name in (*RESPONSES, *_named(cfg), "chosen", "rejected") if found else ():
        if isinstance(fields.get(name), str):
            fields[name] = fields[name].lstrip(" ")  # the space after the colon belongs to the transcript
    for name in ("chosen", "rejected", (cfg.messages_field or "").lower(), *TURNS):
        if said := _split(fields.get(name)):
            found[name] = said
    has_other = cfg.messages_field or any(filled(fields.get(name)) for name in (*prompts, *TURNS, "chosen"))
    if not has_other and (said := _split(fields.get("text"))):
        found |= {"messages": said, "text": None}
    return row._replace(value=fields | found)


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
