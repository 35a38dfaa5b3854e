"""Dialogues that are written as one text, with `Human:` and `Assistant:` before the turns."""

import re
from typing import Any

from common.chat.conversations import PROMPTS, RESPONSES, TURNS, FieldSettings
from common.chat.turns import Message, filled, lowered
from common.tables.records import Row


def as_turns(row: Row, cfg: FieldSettings) -> Row:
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
