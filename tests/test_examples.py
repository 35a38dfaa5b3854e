"""From rows to what is trained and what is held out: templates that read the turns, the cache, and the split."""

import json
import shutil

import numpy as np
import pytest
import transformers
from helpers import TINY_SFT, call, crash_at, flags, from_hub, qwen_files, rows_of, weights_bytes, write_rows
from hypothesis import given
from hypothesis import strategies as st

import seq2seq
import sft
from common import cli
from common.batching import hold_out
from common.chat import chat, dataset
from common.chat.conversations import Conversation
from common.chat.dataset import Conversations, ConversationSettings
from common.chat.examples import Examples, ExampleSettings, Pairs
from common.chat.splitting import split
from common.chat.template import CHATML, TemplateSettings
from common.console import UserError
from common.inference.text_pairs import TextPairs
from common.tables.rows import RowSettings
from common.tokenizer import Tokenizer

WORDS = ["a", "B", " ", "\n", "<think>", "</think>", "<|im_end|>", "<tool_response>", "/shout", "stop", "é", '"']
OWN = {
    "chatml": CHATML,
    "searches": "{% if '/shout' in messages[0].content %}LOUD{% endif %}" + CHATML,
    "compares": "{% if messages[0].content | lower == 'stop' %}STOP{% endif %}" + CHATML,
    "indexes": "{% if messages[0].content[0] == 'B' %}BEE{% endif %}" + CHATML,
    "filters": CHATML.replace("message['content']", "(message['content'] | upper)"),
}


def read(chat_format, rows, kind=Examples, **settings):
    return kind(rows_of(lambda: rows), "data", chat_format, ExampleSettings(**settings))


def questions(numbers):
    return [{"question": f"the cat {number}", "answer": "a bird."} for number in numbers]


@pytest.mark.parametrize("name", ["qwen2.5-7b", "qwen3", "chatml", "searches", "compares", "indexes"])
def test_a_template_that_reads_the_turns_is_followed_in_every_row(bpe, name, tmp_path):
    tokenizer = bpe if name in OWN else Tokenizer.load(str(qwen_files(name, tmp_path)))
    chat_format = chat.for_training(tokenizer, TemplateSettings(chat_template=OWN.get(name)))
    render = transformers.utils.chat_template_utils.render_jinja_template
    questions = ["Hello", "/shout", "Stop", "Bee", *("a".join(pair) for pair in zip(WORDS, WORDS[::-1], strict=True))]
    rows = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in questions]
    examples = read(chat_format, rows)
    texts, _ = render(rows, chat_template=chat_format.template.source)
    assert [chat_format.decode(ids.tolist()) + "\n" for ((ids, _),) in map(examples.__getitem__, range(16))] == texts


def test_a_template_that_changes_the_replies_is_refused(bpe):
    chat_format = chat.for_training(bpe, TemplateSettings(chat_template=OWN["filters"]))
    with pytest.raises(UserError, match="--chat_template gives it another"):
        read(chat_format, [{"prompt": "Hello", "response": "Yes."}])


def turn(role, content, **keys):
    return {"role": role, "content": content} | keys


THINKING = [turn("user", "q"), turn("assistant", "<think>\nx\n</think>\n\none")]
THINKING += [turn("user", "w"), turn("assistant", "two", reasoning="hm")]
CALLING = [
    turn("user", "q"),
    turn("function_call", '<think>a</think> <tool_call>{"name": "tide", "arguments": {"port": "Rye"}}</tool_call>'),
]
DETAIL = [{"begin_offset": 3, "end_offset": 7, "train": True}]
WEIGHTED = [
    turn("user", "q", train=True),
    turn("assistant", "the cat likes", weight=2, train_detail=DETAIL),
    turn("user", "z"),
]


@pytest.mark.parametrize(
    ("kind", "row", "fingerprint"),
    [
        (Examples, {"prompt": "q", "response": "a"}, "0c78f83935f532d3"),
        (Examples, {"system": "S", "prompt": "q ", "response": " a\n"}, "b5798f179b288211"),
        (Examples, THINKING, "47101977d18e4da9"),
        (Examples, CALLING, "0fa483d36cea08a7"),
        (Examples, WEIGHTED, "d8f124e3a0b06e8c"),
        (Examples, {"instruction": "i", "input": "x", "history": [["a", "b"]], "output": 3}, "68526b4eff175f57"),
        (Pairs, {"prompt": "q", "chosen": "a", "rejected": "b"}, "b2f269e3652b9c5c"),
    ],
)
def test_fingerprints_are_those_of_the_last_release_so_that_its_runs_resume(bpe, kind, row, fingerprint):
    assert read(chat.for_training(bpe), [row], kind).fingerprint == fingerprint


@given(st.lists(st.integers(0, 30), min_size=1, max_size=80), st.sampled_from([None, 0, 0.1, 0.9]))
def test_each_row_is_on_one_side_with_all_its_copies(keys, fraction):
    cfg, keys = RowSettings(data="rows", val_fraction=fraction), np.array(keys)
    train, val = split(keys, cfg)
    assert len(train) and sorted([*train, *val]) == list(range(len(keys))) and not set(keys[train]) & set(keys[val])
    assert set(keys[::-1][split(keys[::-1], cfg)[1]]) == set(keys[val])
    if fraction and round(fraction * len(keys)) and len(set(keys)) > 1:
        assert len(val)


@pytest.mark.parametrize(("rows", "held_out"), [(10, 0), (100, 20), (1000, 50), (10_000, 200)])
def test_by_default_enough_rows_are_held_out_to_judge_by(rows, held_out):
    assert len(split(range(rows), RowSettings(data="rows"))[1]) == held_out


def test_a_greeting_that_opens_half_of_the_rows_is_trained_on():
    assert list(split([0] * 50 + list(range(1, 51)), RowSettings(data="rows"))[1]) == list(range(50, 70))


def test_no_held_out_prompt_is_trained_on(base_run, tmp_path):
    rows = questions(range(40)) * 2 + [row | {"answer": "us."} for row in questions(range(40))]
    call(
        "sft", init_from=base_run, data=write_rows(tmp_path / "rows.jsonl", rows), max_steps=1, out_dir=tmp_path / "run"
    )
    held_out = list(map(json.loads, (tmp_path / "run/held-out.jsonl").read_text().splitlines()))
    prompts = {row["question"] for row in held_out}
    assert len(held_out) == 24 and held_out == [row for row in rows if row["question"] in prompts]


def test_rows_with_one_prompt_are_told_apart_by_their_replies(bpe):
    rows = [{"prompt": "a joke", "response": str(number)} for number in range(50)] * 2
    data = Conversations(ConversationSettings(data=lambda: rows), chat.for_training(bpe), seed=0)
    assert len(data.val) == 20 and len({row["response"] for row in data.held_out_rows()}) == 10


def test_the_prompts_of_val_data_are_not_trained_on(bpe, tmp_path):
    data, val_data = (write_rows(tmp_path / f"{start}.jsonl", questions(range(start, start + 10))) for start in (0, 7))
    given = flags(init_from="base", data=data, val_data=val_data)
    conversations = Conversations(cli.read(sft.Settings, given), chat.for_training(bpe), seed=0)
    assert list(conversations.train) == list(range(7)) and len(conversations.val) == 10
    assert len(TextPairs(cli.read(seq2seq.Settings, given), bpe)) == 7
    with pytest.raises(UserError, match="every prompt of data is in val_data"):
        Conversations(
            cli.read(sft.Settings, [*given, f"--val_data={shutil.copy(data, tmp_path / 'copy.jsonl')}"]),
            chat.for_training(bpe),
            seed=0,
        )


def test_a_run_of_the_last_release_goes_on_with_its_split_and_its_cut(base_run, tmp_path):
    rows = questions(range(50)) * 2 + [{"question": "us", "response": "x" * 3000, "answer": "x"}]
    options = {name: value for name, value in TINY_SFT.items() if name != "val_fraction"}
    options |= {"init_from": base_run, "data": write_rows(tmp_path / "rows.jsonl", rows)}
    former = {"split_by_prompt": False, "val_fraction": 0.02, "seq_len": 64, "response_field": None}
    call("sft", **options, **former, out_dir=tmp_path / "whole")
    with crash_at(sft, 6):
        call("sft", **options, **former, out_dir=tmp_path / "run")
    meta = json.loads((tmp_path / "run/training-meta.json").read_text())
    del meta["settings"]["split_by_prompt"]
    (tmp_path / "run/training-meta.json").write_text(json.dumps(meta))
    call("sft", **options, branch_from=tmp_path / "run", out_dir=tmp_path / "branch")
    call("sft", **options, out_dir=tmp_path / "run")
    for name in ("run", "branch"):
        assert weights_bytes(tmp_path / name) == weights_bytes(tmp_path / "whole")
        held_out = list(map(json.loads, (tmp_path / name / "held-out.jsonl").read_text().splitlines()))
        assert held_out == [rows[index] for index in hold_out(101, 0.02)[1]]


def test_without_seq_len_rows_are_whole_or_the_run_stops(base_run, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "us", "answer": "x" * 3000}])
    with pytest.raises(UserError, match="rows.jsonl, line 1 has .* Give --seq_len=2048"):
        call("sft", init_from=base_run, data=data, preview=1, skip_bad_rows=True)
    with pytest.raises(UserError, match="rows.jsonl, line 1 has .* give --seq_len=256"):
        call("seq2seq", data=data, tokenizer="char", val_fraction=0, dry_run=True)
    base = shutil.copytree(base_run, tmp_path / "base")
    config = json.loads((base / "config.json").read_text()) | {"max_position_embeddings": 4096}
    (base / "config.json").write_text(json.dumps(config))
    call("sft", init_from=base, data=data, preview=1)
    assert f"[[{'x' * 3000}<|im_end|>]]" in capsys.readouterr().out


def test_the_characters_that_t5_loses_are_counted(tmp_path):
    data = write_rows(
        tmp_path / "rows.jsonl", [{"source": "café", "target": "a\nb\n{c"}, {"source": "a b", "target": "c"}]
    )
    tokenizer = Tokenizer.load(str(from_hub("google/flan-t5-small")))
    report = TextPairs(cli.read(seq2seq.Settings, [f"--data={data}"]), tokenizer).report()
    assert "1 x has characters" in report and "3 characters are lost" in report and "2 x '\\n', 1 x '{'" in report


def test_of_a_huge_prompt_only_the_end_is_tokenized(bpe):
    chat_format, asked = chat.for_training(bpe), Conversation([turn("user", "the cat sees us. " * 10_000)])
    end, whole = chat_format.prompt(asked, limit=64), chat_format.prompt(asked)
    assert 64 < len(end) < len(whole) / 10 and end[-64:] == whole[-64:]


def test_a_second_run_takes_the_examples_from_the_cache(base_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dataset, "MIN_CACHED_BYTES", 0)
    turns = [{"role": "user", "content": "a"}, {"role": "function_call", "content": '{"name": "f"}'}]
    rows = [{"system": "Same.", "messages": [turn("user", str(n)), *turns], "note": 1} for n in range(10)]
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
