"""Putting the same prompts to an exported file in llama.cpp, and to the model that it was made from."""

import functools
import json
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from common.chat.conversations import Conversation
from common.chat.template import in_form
from common.console import UserError, excerpt, progress, say
from common.evals import report
from common.evals.report import Report
from common.evals.tasks import Evaluation
from common.export import llama_cpp
from common.inference.answers import Answer, Answerer, open_model
from common.parallel import World
from common.sampling import stream_text

Post = Callable[..., Any]  # from a route and the fields of a request to the reply
_MAX_CONTEXT = 16384  # llama.cpp allocates all of its cache at once
_SHOWN = 5  # of the answers that differ


@contextmanager
def server(path: Path, *options: str) -> Iterator[Post]:
    """llama-server, on a free port that only this machine can reach."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route: str, **fields: Any) -> Any:
        try:
            return json.load(opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(fields).encode()))
        except urllib.error.HTTPError as error:
            raise UserError(f"llama-server says: {excerpt(error.read().decode(errors='replace'), 300)}") from None

    command = ["llama-server", "-m", str(path.absolute()), "--host", "127.0.0.1", "--port", str(port), *options]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while process.poll() is None:
                with suppress(OSError, UserError):  # it is still loading
                    post("tokenize", content="")
                    break
                time.sleep(0.05)
            else:
                log.seek(0)
                raise UserError(f"llama-server cannot load {path}:\n{log.read().decode(errors='replace')[-1000:]}")
            yield post
        finally:
            process.kill()


class Served(Answerer):
    """The model as llama.cpp runs it, with the file's own template, tokenizer and stop tokens."""

    def __init__(self, post: Post, faults: dict[str, str], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.post, self.faults = post, faults

    def encode(self, conversation: Conversation) -> list[int]:
        ours, text = super().encode(conversation), "".join(turn["content"] for turn in conversation.messages)
        if self.chat:
            turns = [in_form(turn, False, True) if "tool_calls" in turn else turn for turn in conversation.messages]
            text = self.post("apply-template", messages=turns, tools=conversation.tools or [])["prompt"]
        theirs = self.post("tokenize", content=text, add_special=True)["tokens"]
        if theirs != ours:
            name = f"the prompt {excerpt(conversation.messages[-1]['content'])}"
            self.faults.setdefault("ids", llama_cpp.difference(self.tokenizer, name, ours, theirs))
        return theirs

    def answer(self, prompts: Sequence[list[int]]) -> list[Answer]:
        for id in sorted(self.tokenizer.stop_ids):
            if self._complete([id], n_predict=1, logit_bias=[[id, 1000]])["stop_type"] != "eos":
                self.faults["stops"] = f"llama.cpp does not stop at {self.tokenizer.decode([id])}"
        return [self._answer(ids) for ids in progress("asking llama.cpp", len(prompts), iterable=prompts)]

    def _complete(self, ids: list[int], **options: Any) -> Any:
        return self.post("completion", prompt=ids, temperature=0, repeat_penalty=1, return_tokens=True, **options)

    def _answer(self, ids: list[int]) -> Answer:
        try:
            reply = self._complete(ids, n_predict=self.cfg.max_new_tokens)
        except UserError as error:  # the prompt is past its context, or the reply ends in half a character
            return Answer(str(error), False, False, [])
        has_stopped = reply["stop_type"] == "eos"
        if has_stopped and reply["tokens"][-1] not in self.tokenizer.stop_ids:  # it knows some tokens by their names
            self.faults["stops"] = f"llama.cpp also stops at {self.tokenizer.decode(reply['tokens'][-1:])}"
        return Answer("".join(stream_text(self.tokenizer, ids, reply["tokens"])), has_stopped, False, [])


def check(path: Path, cfg: Any, kind: str, world: World, options: list[str]) -> None:
    """`cfg` are eval.py's settings, `kind` says what its data are, and `options` go to llama-server."""
    model, tokenizer = open_model(cfg.init_from, cfg, world)
    faults: dict[str, str] = {}

    def answers(answerer: Callable[..., Answerer]) -> Report:
        found = Report({"task": "replies", "data": kind})
        with world.autocast():
            Evaluation(cfg, world, model, tokenizer, found, answerer=answerer).replies()
        return found

    ours = answers(Answerer)
    with server(path, "-c", str(min(model.config.seq_len, _MAX_CONTEXT)), "-np", "1", *options) as post:
        theirs = answers(functools.partial(Served, post, faults))
    differing = [(one, other) for one, other in ours.pairs(theirs) if one["completion"] != other["completion"]]
    for one, other in differing[:_SHOWN]:
        both = {"flatlm": one["completion"], "llama.cpp": other["completion"]}
        say(report.shown(one["prompt"], one["expected"], both))
    say(report.table({"flatlm": ours, "llama.cpp": theirs}))
    same = len(ours.rows) - len(differing)
    say(f"\n{same:,} of {len(ours.rows):,} answers are the same in llama.cpp")
    result = {
        "rows": len(ours.rows),
        "same": same,
        "same_ids": "ids" not in faults,
        "same_stops": "stops" not in faults,
    }
    say(json.dumps(result | {"flatlm": ours.scores, "llama.cpp": theirs.scores}))
    if faults:
        raise UserError(f"{path} is not served as it was trained: {'; '.join(faults.values())}")
