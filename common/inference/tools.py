"""The user's functions as tools: their schemas, the calls in a reply, and conversations in which they are run.

Nothing but those functions is ever run. How a call is written is learnt from the model's own chat template.
"""

import inspect
import json
import os
import re
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from common.chat.chat import Chat
from common.chat.conversations import Conversation
from common.chat.turns import Message
from common.console import UserError, excerpt
from common.files import Json
from common.sampling import Completion, complete, stream_text
from common.settings import BaseSettings

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


@dataclass
class ToolSettings(BaseSettings):
    tools: list[Callable[..., Any]] = field(default_factory=list)  # in a config: functions that the model may call
    max_turns: int = 4  # with tools: the most replies that the model writes to one prompt


def schema(function: Callable[..., Any]) -> Json:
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


def _json_type(hint: Any, where: str) -> Json:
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


_NAME, _ARGUMENTS = "probe_name", {"first_key": "first_value", "second_key": "second_value"}
_JSON = json.JSONDecoder()
ASKING: Message = {"role": "user", "content": "a"}


class Call(NamedTuple):
    name: str
    arguments: Json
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

        functions = (one.get("function", one) for one in schemas)
        self.schemas = {one.get("name"): (one.get("parameters") or {}).get("properties") or {} for one in functions}
        text = written(calling([Call(_NAME, _ARGUMENTS)]))
        text = text[len(os.path.commonprefix([text, written({"role": "assistant", "content": "a"})])) :]
        before, _, after = text.partition(_NAME)
        between = re.split("|".join([*_ARGUMENTS, *_ARGUMENTS.values()]), after)
        self.opening = before.strip()
        if start := re.search(r'\[?\s*\{\s*"name":\s*"$', before):
            self.opening, self._read = before[: start.start()].strip(), self._read_object
        elif json.dumps(_ARGUMENTS) in after:
            self._read = self._read_name_and_json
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
        arguments: Json = dict(re.findall(rf"{key}(\w+){value}(.*?){end}", body, flags=re.DOTALL))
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


@dataclass
class Episode:
    """What follows one prompt."""

    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)  # for each id: False in a tool's turn
    turns: list[Message] = field(default_factory=list)
    replies: int = 0
    calls: int = 0
    errors: int = 0  # of those calls

    def add(self, ids: list[int], sampled: bool) -> None:
        self.ids += ids
        self.sampled += [sampled] * len(ids)


class ToolUse:
    """Lets the model call tools. The tokens that it sampled are kept, and never encoded again."""

    def __init__(self, chat: Chat | None, cfg: ToolSettings) -> None:
        if not (chat and chat.has_roles):
            raise UserError("tools need a chat model. Run sft.py first, on conversations that call them")
        self.chat, self.max_turns, self.schemas = chat, cfg.max_turns, list(map(schema, cfg.tools))
        self.functions = {function.__name__: function for function in cfg.tools}
        if len(self.functions) < len(cfg.tools):
            raise UserError("two of the tools have the same name, so the model cannot tell them apart")
        self.format = CallFormat(chat, self.schemas)

    def offered(self, conversation: Conversation) -> Conversation:
        return conversation._replace(tools=self.schemas)

    def run(self, call: Call) -> tuple[str, bool]:
        """The text that the model gets, and whether that reports an error."""
        name, arguments, problem = call
        if problem:
            return problem, True
        if name not in self.functions:
            return f"Error: there is no tool named {name!r}. The tools are {', '.join(self.functions)}.", True
        try:
            result = self.functions[name](**arguments)
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str), False
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {error}", True

    def answer(self, reply: str) -> tuple[list[Message], int]:
        """Run a reply's calls. Returns the reply and their results as turns, and the number of errors."""
        content, calls = self.format.read(reply)
        if not calls:
            return [{"role": "assistant", "content": reply}], 0
        turns, errors = [calling(calls, content)], 0
        for call, listed in zip(calls, turns[0]["tool_calls"], strict=True):
            text, has_failed = self.run(call)
            text = text.encode(errors="replace").decode()  # a file's name may hold half a character
            turns.append({"role": "tool", "name": call.name, "tool_call_id": listed["id"], "content": text})
            errors += has_failed
        return turns, errors

    def _ids_after_reply(self, results: list[Message]) -> list[int]:
        """What the template writes from the end of a reply, through its calls' results, to the start of the next."""
        reply = calling([Call("a", {})] * len(results))
        conversation = self.offered(Conversation([ASKING, reply, *results]))
        rendered = self.chat.assemble(conversation, self.chat.pieces(conversation, True), self.chat.header)
        (encoded,) = self.chat.encode([rendered])
        return encoded.ids[encoded.turn_ends[-1] :].tolist()

    def complete(
        self, model: Any, prompts: list[list[int]], cfg: Any, generator: torch.Generator, copies: int, limit: int
    ) -> list[tuple[Completion, Episode]]:
        """Each completion has all sampled ids, and the text of the last reply.

        An episode ends early, and counts as cut off, if another reply might not fit into `limit` tokens.
        """
        tokenizer = self.chat.tokenizer
        episodes = [Episode() for _ in range(len(prompts) * copies)]
        room = limit - max(map(len, prompts)) - cfg.max_new_tokens  # rows are padded to the longest prompt

        def text_of(sample: int, reply: list[int]) -> str:
            return "".join(stream_text(tokenizer, prompts[sample // copies] + episodes[sample].ids, reply))

        def respond(sample: int, reply: list[int]) -> list[int]:
            episode = episodes[sample]
            if episode.replies + 1 == self.max_turns:
                return []
            (turn, *results), errors = self.answer(text_of(sample, reply))
            episode.calls += len(results)
            episode.errors += errors
            response = self._ids_after_reply(results) if results else []
            if not response or len(episode.ids) + len(reply) + len(response) > room:
                return []
            episode.add(reply, sampled=True)
            episode.add(response, sampled=False)
            episode.turns += [turn, *results]
            episode.replies += 1
            return response

        finished = []
        for sample, whole in enumerate(complete(model, tokenizer, prompts, cfg, generator, copies, respond=respond)):
            episode = episodes[sample]
            reply = whole.ids[sum(episode.sampled) :]
            text = text_of(sample, reply)
            episode.add(reply, sampled=True)
            episode.turns.append({"role": "assistant", "content": text})
            episode.replies += 1
            has_stopped = bool(reply) and reply[-1] in tokenizer.stop_ids and not self.format.read(text)[1]
            finished.append((Completion(whole.ids, text, has_stopped), episode))
        return finished
