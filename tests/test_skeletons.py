"""The two ways to read many conversations sooner, which must change no token."""

import numpy as np
import pytest
from helpers import TINY_SFT, call, qwen_files, weights_bytes, write_rows
from hypothesis import given
from hypothesis import strategies as st

from common.chat import chat, example_cache, replies
from common.chat.conversations import Conversation
from common.chat.examples import Examples
from common.chat.skeletons import Skeletons
from common.chat.template import CHATML, TemplateSettings
from common.tokenizer import Tokenizer

WORDS = ["a", "B", " ", "\n", "<think>", "</think>", "<|im_end|>", "<tool_response>", "/shout", "stop", "é", '"']
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map("".join)
OWN = {
    "chatml": CHATML,
    "searches": "{% if '/shout' in messages[0].content %}LOUD{% endif %}" + CHATML,
    "compares": "{% if messages[0].content | lower == 'stop' %}STOP{% endif %}" + CHATML,
    "indexes": "{% if messages[0].content[0] == 'B' %}BEE{% endif %}" + CHATML,
    "filters": CHATML.replace("message['content']", "(message['content'] | upper)"),
}


@pytest.mark.parametrize("name", ["qwen2.5-7b", "qwen3", *OWN])
def test_a_skeleton_writes_what_the_template_does(bpe, name, tmp_path):
    tokenizer = bpe if name in OWN else Tokenizer.load(str(qwen_files(name, tmp_path)))
    chat_format = chat.for_training(tokenizer, TemplateSettings(chat_template=OWN.get(name), system="Be kind."))
    skeletons = Skeletons(chat_format)

    def render(texts):
        roles = ["system"] * (len(texts) % 2) + ["user", "assistant"] * (len(texts) // 2)
        conversation = Conversation([{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)])
        if rendered := skeletons.render(conversation):
            (expected,), mended = replies.as_asked(chat_format, conversation, 2048, pytest.fail)
            assert rendered[:3] == expected[:3] and not mended
        return rendered

    @given(st.lists(TEXTS, min_size=2, max_size=5))
    def check(texts):
        render(texts)

    check()
    for text in ("/shout", "Stop", "Bee"):
        render([text, "Yes."])
    assert bool(render(["Hello", "Yes."])) == (name not in ("indexes", "filters"))


def test_a_second_run_takes_the_examples_from_the_cache(base_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(example_cache, "MIN_BYTES", 0)
    turns = [{"role": "user", "content": "a"}, {"role": "function_call", "content": '{"name": "f"}'}]
    rows = [{"system": "Same.", "messages": turns, "note": 1}] * 10
    options = TINY_SFT | {"init_from": base_run, "data": write_rows(tmp_path / "a.jsonl", rows), "max_steps": 2}
    call("sft", **options, out_dir=tmp_path / "first")
    report = capsys.readouterr().out.partition("tokenizer:")[0]
    with monkeypatch.context() as patch:
        patch.delattr(Examples, "_render")
        call("sft", **options, out_dir=tmp_path / "second")
    assert capsys.readouterr().out.startswith(report) and "'note' is not used" in report
    assert weights_bytes(tmp_path / "first") == weights_bytes(tmp_path / "second")
    for name in ("tokenizer_config.json", "held-out.jsonl"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()

    write_rows(tmp_path / "a.jsonl", rows[:9])
    shown = []
    for changes in ({}, {"system_field": "note"}, {"mask_prompt": False}):
        call("sft", **options, **changes, preview=1)
        shown.append(capsys.readouterr().out)
    assert " 9 rows read" in shown[0] and len(np.unique(shown)) == 3
