"""Each reply is trained whole, and after the prompt that it gets at inference, whatever the template does to it.

Templates drop the reasoning of earlier replies or of all, open a <think> block only when they ask, or move the
system prompt to the last question. Such a reply becomes an example of its own: its prompt, and then its text.
"""

import re

from common.chat.chat import Chat, Rendered, joined
from common.chat.conversations import Conversation, untrained
from common.chat.turns import Message, Note
from common.console import UserError, excerpt

_OPEN, _CLOSE = "<think>", "</think>"
_NO_SPACES = dict.fromkeys(map(ord, " \t\r\n"))
_WAY_OUT = "--chat_template gives it another template, such as chatml"


def within(conversation: Conversation, limit: int, longest_token: int) -> Conversation:
    """Drop the turns that surely lie past `limit` tokens, but for one exchange, so that no earlier reply is last."""
    messages, tokens, past = conversation.messages, 0, False
    if any("images" in message for message in messages):  # they are numbered and fingerprinted as they are rendered
        return conversation
    for number, message in enumerate(messages):
        if past and message["role"] == "assistant":
            last = message | {"weight": 1.0} if any(map(is_trained, messages[number:])) else message
            return conversation._replace(messages=[*messages[:number], last])  # its weight gets the cut reported
        past = past or (tokens > limit and message["role"] == "user")
        tokens += 1 + len(message["content"].rpartition(_CLOSE)[2].strip()) // longest_token
    return conversation


def as_asked(chat: Chat, conversation: Conversation, limit: int, note: Note) -> tuple[list[Rendered], bool]:
    """The sequences to train on, and whether they differ from what the template writes of the whole."""
    messages = conversation.messages
    if whole := _checked(chat, conversation):
        _note_omissions(whole, conversation, note)
        return [whole], False

    sequences: list[Rendered] = []
    context: list[Message] = []
    for number, message in enumerate(messages):
        if not is_trained(message):
            continue
        turns = context + messages[len(context) : number + 1]
        sequences.append(_last_reply(chat, conversation._replace(messages=turns)))
        context = list(map(untrained, turns))
        if _fills(chat, sequences[-1], limit):
            break  # the later prompts are longer still
    if len(sequences) > 1:
        note("one example for each reply, since the chat template rewrites earlier turns")
    else:
        note("the reply follows the prompt of inference, since the chat template would write it differently")
    everything = Rendered("".join(sequence.text for sequence in sequences), [], [])
    _note_omissions(everything, conversation._replace(messages=context), note)
    return sequences, True


def _fills(chat: Chat, sequence: Rendered, limit: int) -> bool:
    """Whether the prompt of the last reply leaves no room for it."""
    prompt = sequence.text[: sequence.replies[-1][0]]
    return len(chat.encode([Rendered(prompt, [], sequence.images)], limit)[0].ids) >= limit


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1.0) > 0


def _note_omissions(rendered: Rendered, conversation: Conversation, note: Note) -> None:
    if not rendered.shows(conversation):
        note("the chat template leaves out some untrained text, such as a system prompt or earlier reasoning")
    if any(tool["function"]["name"] not in rendered.text for tool in conversation.tools or []):
        note("the chat template does not list the tools")


def _checked(chat: Chat, conversation: Conversation) -> Rendered | None:
    """The conversation as the template writes it, if that is right for every trained reply."""
    messages, whole = conversation.messages, chat.render(conversation)
    numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    trained = [number for number in numbers if is_trained(messages[number])]
    spans = []
    for number, (start, end, weight) in zip(numbers, whole.replies, strict=True):
        is_asked = weight > 0 and number > 0 and messages[number - 1]["role"] != "assistant"
        # Rendering the prompt of every reply would take time quadratic in the number of turns.
        if is_asked and (number in (trained[0], trained[-1]) or not whole.text.endswith(chat.header, 0, start)):
            prompt = joined(chat.pieces(conversation._replace(messages=messages[:number]), True))
            if not whole.text.startswith(prompt, 0, end - 1):
                return None
            start = len(prompt)
        if weight > 0 and _missing(messages[number], whole.text[start:end]):
            return None
        spans.append((start, end, weight))
    return whole._replace(replies=spans)


def _missing(reply: Message, written: str) -> str | None:
    """The first piece of a reply that is not in `written`. A template may change whitespace and <think> tags."""
    written, position = written.translate(_NO_SPACES), 0
    for text in (reply.get("reasoning_content", ""), *re.split("</?think>", reply["content"])):
        wanted = text.strip().translate(_NO_SPACES)
        if (position := written.find(wanted, position)) < 0:
            return f"the text {excerpt(text.strip(), 40)}"
        position += len(wanted)
    position = 0
    for function in (call["function"] for call in reply.get("tool_calls", [])):
        keys = function["arguments"] if isinstance(function["arguments"], dict) else {}
        words = [word for word in (function["name"], *keys) if re.fullmatch(r"[\w.-]+", word, re.ASCII)]  # not escaped
        position = written.find(function["name"], position) + 1
        if any(word not in written for word in words) or (function["name"] in words and not position):
            return f"the call of {function['name']}, or its arguments"
    return None


def _last_reply(chat: Chat, conversation: Conversation) -> Rendered:
    """The prompt as inference writes it, and then the last reply."""
    *context, reply = conversation.messages
    pieces = chat.pieces(conversation._replace(messages=context), True)
    prompt, whole = joined(pieces), chat.render(conversation)
    text = whole.text[len(prompt) : whole.replies[-1][1]]
    if not (text and whole.text.startswith(prompt)) or _missing(reply, text):
        reasoning, answer = _apart(reply)
        text = chat.aliased(_thought(chat.escaped(reasoning), prompt)) + _answer(chat, conversation, answer)
    if missing := _missing(reply, text):
        raise UserError(f"the chat template drops {missing} from a reply that is to be trained ({_WAY_OUT})")
    return chat.assemble(conversation, [*pieces, (len(context), text)], header="")


def _apart(reply: Message) -> tuple[str, Message]:
    """A reply's reasoning, and the reply without it."""
    answer = dict(reply)
    if reasoning := answer.pop("reasoning_content", ""):
        return reasoning.strip(), answer
    head, found, tail = reply["content"].rpartition(_CLOSE)
    reasoning = head.strip().removeprefix(_OPEN).strip()
    if not found or _OPEN in reasoning:  # the reply does not begin with it
        return "", answer
    return reasoning, answer | {"content": tail.lstrip()}


def _thought(reasoning: str, prompt: str) -> str:
    """What stands between the prompt and the answer."""
    if prompt.rstrip().endswith(_OPEN):
        return f"{reasoning}\n{_CLOSE}\n\n"
    if reasoning and prompt.rstrip().endswith(_CLOSE):
        raise UserError(
            "the reply has reasoning, but the chat template's prompt closes the <think> block "
            """(--template_args='{"enable_thinking": true}' may open it)"""
        )
    return f"{_OPEN}\n{reasoning}\n{_CLOSE}\n\n" if reasoning else ""


def _answer(chat: Chat, conversation: Conversation, answer: Message) -> str:
    """What the template writes of this last reply, from its content to its end token."""

    def written(reply: Message) -> str:
        turns = list(map(untrained, [*conversation.messages[:-1], reply]))
        asked = conversation._replace(messages=turns)
        rendered = chat.assemble(asked, chat.pieces(asked, False), header="")
        return rendered.text[slice(*rendered.replies[-1][:2])]

    mark = chat.letter * 24  # no header holds it
    opening, found, _ = written({"role": "assistant", "content": mark}).partition(mark)
    text = written(answer)
    for start in (opening, chat.header) if found else ():
        if text.startswith(start):
            return text[len(start) :]
    raise UserError(f"the chat template does not begin this reply as its prompt ends ({_WAY_OUT})")
