"""Writing ordinary conversations without running the chat template again for each, which is most of the reading time.

For one sequence of roles, a template writes fixed texts around the turns, unless it looks at what a turn says. So a
skeleton serves only turns that hold nothing that the template's code looks for.
"""

import itertools
import re
from typing import NamedTuple

from common.chat import replies
from common.chat.chat import Chat, Rendered
from common.chat.conversations import IMAGE, Conversation
from common.chat.template import Template
from common.console import UserError

_ODD = """ "Aa' {b} <c> & \\ é1\n\n\t  d. """  # what a filter would change
_MOST = 64  # sequences of roles that get a skeleton


class _Skeleton(NamedTuple):
    texts: list[str]  # before, between and after the turns
    borders: list[tuple[int, int]]  # each reply's start and end: the turns before it, and the fixed characters

    def filled(self, contents: list[str]) -> Rendered:
        text = "".join(itertools.chain(*zip(self.texts, [*contents, ""], strict=True)))
        before = [0, *itertools.accumulate(map(len, contents))]
        places = [before[turns] + fixed for turns, fixed in self.borders]
        return Rendered(text, [(start, end, 1.0) for start, end in zip(places[::2], places[1::2], strict=True)], [])


class Skeletons:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._template: Template | None = None

    def render(self, conversation: Conversation) -> Rendered | None:
        """What `replies.as_asked` would give, or None if the template itself must be run."""
        if self._template is not self.chat.template:  # it may be extended while the rows are read
            self._start(self.chat.template)
        contents = [message["content"] for message in conversation.messages]
        if conversation.tools is not None or any(len(message) > 2 for message in conversation.messages):
            return None
        if any(not text or text != text.strip() or self._sought.search(text) for text in contents):
            return None
        roles = tuple(message["role"] for message in conversation.messages)
        if roles not in self._known and len(self._known) < _MOST:
            self._known[roles] = self._make(roles)
        return skeleton.filled(contents) if (skeleton := self._known.get(roles)) else None

    def _start(self, template: Template) -> None:
        self._template = template
        self._known: dict[tuple[str, ...], _Skeleton | None] = {}
        words = [*template.sought_texts, *self.chat.tokenizer.special, "think>", IMAGE]
        whole = (rf"\A{re.escape(text)}\Z" for text in template.compared_texts)
        self._sought = re.compile("|".join([*map(re.escape, filter(None, words)), *whole]), re.IGNORECASE)

    def _make(self, roles: tuple[str, ...]) -> _Skeleton | None:
        probes = [f"Turn{number}{_ODD}end" for number in range(len(roles))]
        if "tool" in roles or not self.chat.template.is_transparent or not (rendered := self._asked(roles, probes)):
            return None
        texts = re.split("|".join(map(re.escape, probes)), rendered.text)
        if len(texts) != len(roles) + 1:
            return None
        ends = [rendered.text.find(probe) + len(probe) for probe in probes]
        borders = []
        for place in (place for start, end, _ in rendered.replies for place in (start, end)):
            turns = sum(end <= place for end in ends)
            borders.append((turns, place - sum(map(len, probes[:turns]))))
        skeleton = _Skeleton(texts, borders)
        trials = [probes, ["a"] * len(roles), [probe * 300 for probe in probes]]
        agrees = all((one := self._asked(roles, trial)) and skeleton.filled(trial)[:2] == one[:2] for trial in trials)
        return skeleton if agrees else None

    def _asked(self, roles: tuple[str, ...], contents: list[str]) -> Rendered | None:
        """Run the template on these turns. The result is None if there is anything to mend or to report."""
        notes: list[str] = []
        messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]
        try:
            sequences, mended = replies.as_asked(self.chat, Conversation(messages), 2**20, notes.append)
        except UserError:
            return None
        return None if mended or notes else sequences[0]
