"""Conversations in which the model calls tools. The tokens that it sampled are kept, and never encoded again."""

from dataclasses import dataclass, field
from typing import Any

import torch

from common.chat.chat import Chat
from common.chat.conversations import Conversation
from common.chat.turns import Message
from common.console import UserError
from common.inference import tool_calls
from common.inference.tool_calls import Call, CallFormat
from common.inference.tools import Toolbox, ToolSettings
from common.sampling import Completion, complete, stream_text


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
    def __init__(self, chat: Chat | None, cfg: ToolSettings) -> None:
        if not (chat and chat.has_roles):
            raise UserError("tools need a chat model. Run sft.py first, on conversations that call them")
        self.chat, self.max_turns, self.toolbox = chat, cfg.max_turns, Toolbox(cfg.tools)
        self.format = CallFormat(chat, self.toolbox.schemas)

    def offered(self, conversation: Conversation) -> Conversation:
        return conversation._replace(tools=self.toolbox.schemas)

    def answer(self, reply: str) -> tuple[list[Message], int]:
        """Run a reply's calls. Returns the reply and their results as turns, and the number of errors."""
        content, calls = self.format.read(reply)
        if not calls:
            return [{"role": "assistant", "content": reply}], 0
        turns, errors = [tool_calls.calling(calls, content)], 0
        for call, listed in zip(calls, turns[0]["tool_calls"], strict=True):
            if call.problem:
                text, has_failed = call.problem, True
            else:
                text, has_failed = self.toolbox.run(call.name, call.arguments)
            text = text.encode(errors="replace").decode()  # a file's name may hold half a character
            turns.append({"role": "tool", "name": call.name, "tool_call_id": listed["id"], "content": text})
            errors += has_failed
        return turns, errors

    def _ids_after_reply(self, results: list[Message]) -> list[int]:
        """What the template writes from the end of a reply, through its calls' results, to the start of the next."""
        reply = tool_calls.calling([Call("a", {})] * len(results))
        conversation = self.offered(Conversation([tool_calls.ASKING, reply, *results]))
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
