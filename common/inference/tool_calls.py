"""Reading the tool calls in a reply. Their format is learnt from how the model's own chat template writes one."""

import json
import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

from common.chat.chat import Chat
from common.chat.conversations import Conversation
from common.chat.turns import Message
from common.console import UserError, excerpt

_NAME, _ARGUMENTS = "probe_name", {"first_key": "first_value", "second_key": "second_value"}
_JSON = json.JSONDecoder()
ASKING: Message = {"role": "user", "content": "a"}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    problem: str | None = None  # why it could not be read


def calling(calls: list[Call], content: str = "") -> Message:
    """A reply with these calls. Mistral's templates want ids of nine characters."""
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    listed = [{"id": f"call{i:05}", "type": "function", "function": one} for i, one in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": listed}


class CallFormat:
    """A call is a JSON object, as for Qwen and Llama; a name before JSON arguments; or a name and arguments in tags."""

    def __init__(self, chat: Chat, schemas: list[dict]) -> None:
        def written(reply: Message) -> str:
            (encoded,) = chat.encode([chat.render(Conversation([ASKING, reply], schemas))])
            return chat.decode(encoded.ids[encoded.weights > 0][:-1].tolist())

        self.schemas = {one["function"]["name"]: one["function"]["parameters"]["properties"] for one in schemas}
        text = written(calling([Call(_NAME, _ARGUMENTS)]))
        text = text[len(os.path.commonprefix([text, written({"role": "assistant", "content": "a"})])) :]
        before, _, after = text.partition(_NAME)
        between = re.split("|".join([*_ARGUMENTS, *_ARGUMENTS.values()]), after)
        self.opening, self.after_name = before.strip(), between[0]
        if start := re.search(r'\[?\s*\{\s*"name":\s*"$', before):
            self.opening, self._read = before[: start.start()].strip(), self._read_object
        elif json.dumps(_ARGUMENTS) in after:
            self.after_name, self._read = after.partition("{")[0], self._read_name_and_json
        elif len(between) == 5 and between[1] == between[3] and between[2].lstrip().startswith("</"):
            self.before_value, self.after_value = between[1], os.path.commonprefix([between[2], between[4]]).rstrip("<")
            self.before_key, self._read = between[2].removeprefix(self.after_value), self._read_tags
            self.closing = between[4].removeprefix(self.after_value).strip()
        if not hasattr(self, "_read") or self.read(text)[1] != [Call(_NAME, _ARGUMENTS)]:
            raise UserError(
                f"flatlm cannot read tool calls as this chat template writes them: {excerpt(text, 200)}. "
                "Tune the model with sft.py and --chat_template=chatml first"
            )

    def read(self, reply: str) -> tuple[str, list[Call]]:
        """The text before the first call, and the calls. What stands in a <think> block is no call."""
        thoughts, end, text = reply.rpartition("</think>")
        if "<think>" in text or (not self.opening and not text.lstrip().startswith(("{", "["))):
            return reply, []
        calls: list[Call] = []
        content, found, rest = text.partition(self.opening) if self.opening else ("", "bare", text)
        while found:
            try:
                read, rest = self._read(rest.lstrip())
                calls += read
            except (ValueError, RecursionError) as error:
                calls.append(Call("unreadable", {}, f"Error: the tool call is malformed ({error})."))
            _, found, rest = rest.partition(self.opening) if self.opening else ("", "", "")
        if not calls:
            return reply, []
        return (thoughts + end + content).rstrip(), calls

    def _read_object(self, text: str) -> tuple[list[Call], str]:
        value, end = _JSON.raw_decode(text)
        items = value if value and isinstance(value, list) else [value]
        if not all(isinstance(item, dict) for item in items):
            raise ValueError("expected a JSON object")
        calls = [_call(item.get("name"), item.get("arguments", item.get("parameters", {}))) for item in items]
        return calls, text[end:]

    def _read_name_and_json(self, text: str) -> tuple[list[Call], str]:
        name, brace, rest = text.partition("{")
        arguments, end = _JSON.raw_decode(brace + rest)
        return [_call(re.split(r"[^\w.-]", name)[0], arguments)], rest[end - 1 :]

    def _read_tags(self, text: str) -> tuple[list[Call], str]:
        body, closing, rest = text.partition(self.closing)
        if not closing:
            raise ValueError(f"expected {self.closing} at its end")
        name = re.split(r"[^\w.-]", body)[0]
        key, value, end = map(re.escape, (self.before_key.strip(), self.before_value, self.after_value.rstrip()))
        arguments: dict[str, Any] = dict(re.findall(rf"{key}(\w+){value}(.*?){end}", body, flags=re.DOTALL))
        for key, value in arguments.items():
            if self.schemas.get(name, {}).get(key, {}).get("type", "string") != "string":
                with suppress(ValueError):  # Jinja writes Python's True and False
                    arguments[key] = json.loads(value.lower() if value in ("True", "False") else value)
        return [_call(name, arguments)], rest


def _call(name: Any, arguments: Any) -> Call:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("expected a name, and arguments by name")
    return Call(name, arguments)
