"""From files to examples: layouts, the account of rows, and packing."""

import csv
import json

import numpy as np
import pytest
import torch
from helpers import from_hub, peak_bytes, random_model, rows_of, shared, write_rows
from hypothesis import given
from hypothesis import strategies as st

from common.build import Plan
from common.chat import chat
from common.chat.conversations import FieldSettings, parse
from common.chat.dataset import Conversations, ConversationSettings
from common.chat.examples import Examples, ExampleSettings
from common.chat.packing import pack, packed_micro_batches
from common.console import UserError
from common.parallel import World
from common.tables.rows import Row
from common.tokenizer import Tokenizer
from model import IGNORE, Packing

CPU = World(torch.device("cpu"))


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


QA = turns(("user", "q"), ("assistant", "a"))


@pytest.fixture
def read(bpe):
    def examples(data, **settings):
        source = (lambda: data) if isinstance(data, list) else str(data)
        return Examples(rows_of(source), "data", chat.for_training(bpe), ExampleSettings(**settings))

    return examples


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": QA}, QA),
        (QA, QA),
        ({"Messages": json.dumps([{"Role": "USER", "Content": "q"}, {"ROLE": "Assistant", "content": "a"}])}, QA),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "GPT", "value": "a"}], "tools": "[]"}, QA),
        ({"messages": turns(("user", [{"type": "text", "text": "q"}]), ("assistant", "a"))}, QA),
        ({"instruction": "q", "input": "", "output": "a"}, QA),
        ({"input": "q", "output": "a"}, QA),
        ({" Question": "q", "Answer": "a", "messages": None}, QA),
        ({"prompt": QA[:1], "completion": QA[1:]}, QA),
        ({"system_prompt": "s", "question": "q", "response": "a"}, turns(("system", "s")) + QA),
        ({"instruction": "i", "question": "q", "answer": "a"}, turns(("user", "i\n\nq"), ("assistant", "a"))),
        ({"prompt": QA + QA[:1], "completion": "a"}, [QA[0], QA[1] | {"weight": 0}, *QA]),
        ({"messages": turns(("tool", [{"x": 1}]))}, turns(("tool", '[{"x": 1}]'))),
        ({"question": "q", "answer": 0}, turns(("user", "q"), ("assistant", "0"))),
        ({"instruction": "q", "input": "i", "output": "a"}, turns(("user", "q\n\ni"), ("assistant", "a"))),
        ({"system": "s", "history": [["q", "a"]], "prompt": "q", "response": "a"}, turns(("system", "s")) + QA + QA),
    ],
)
def test_layouts_give_the_same_messages(row, messages):
    assert parse(Row("here", row), FieldSettings()) == (messages, None)


@pytest.mark.parametrize(
    "reply", [{"qty": 1, "ok": True}, {"from": "Köln"}, {"role": "cook"}, [{"a": 1}], ["a"], [], {}]
)
def test_a_reply_that_is_data_is_trained_as_json(reply):
    expected = turns(("user", "q"), ("assistant", json.dumps(reply, ensure_ascii=False)))
    for written in (reply, expected[1]["content"]):
        assert parse(Row("here", {"prompt": "q", "response": written}), FieldSettings()).messages == expected


def test_a_reply_that_is_the_json_of_a_turn_stays_text():
    row = Row("here", {"question": "Write a chat message as JSON.", "answer": json.dumps(QA[1])})
    assert parse(row, FieldSettings()).messages[1]["content"] == json.dumps(QA[1])


def test_column_names_can_be_set():
    row = Row("here", {"Frage": "q", "antwort": "a", "prompt": "not this"})
    assert parse(row, FieldSettings(prompt_field="frage", response_field="Antwort")).messages == QA


def test_openai_and_sharegpt_tool_use_agree():
    tool, call = {"name": "f", "parameters": {}}, {"name": "f", "arguments": {"x": 1}}
    calling = {"role": "assistant", "content": None, "tool_calls": [{"function": call | {"arguments": '{"x": 1}'}}]}
    openai = {
        "messages": [calling, {"role": "tool", "content": "2"}],
        "tools": [{"type": "function", "function": tool}],
    }
    said = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "2"}]
    first, second = (
        parse(Row("", row), FieldSettings()) for row in (openai, {"conversations": said, "tools": json.dumps([tool])})
    )
    assert first == second and first.messages[0]["tool_calls"] == [{"type": "function", "function": call}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "q", "response": ', "broken JSON"),
        ('{"title": "q", "body": "a"}', "no conversation in the fields.*--prompt_field"),
        ('{"messages": [{"role": "robot", "content": "x"}]}', "the role 'robot'"),
        ('{"messages": [{"role": "user", "body": "x"}]}', "has no content"),
        ('{"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}', "input_audio is not supported"),
        ('{"messages": [{"role": "assistant", "content": "x", "weight": -1}]}', "weight must be"),
        ('{"prompt": {"a": 1}, "response": "a"}', "must be text"),
        ('{"prompt": "q", "Answer": "a", "answer": "b"}', "two fields are called 'answer'"),
        ('{"prompt": "q", "response": "a", "answer": "b"}', "'response' or in 'answer'.*--response_field"),
        (json.dumps({"prompt": "q", "response": json.dumps(QA)}), "a dialogue, or a text"),
        ('{"prompt": "\\ud83d", "response": "a"}', "half a character"),
    ],
)
def test_a_bad_row_stops_with_its_place_or_is_counted(read, tmp_path, line, message):
    path = tmp_path / "chats.jsonl"
    path.write_text(f"{json.dumps({'messages': QA})}\n\n{line}\n")
    with pytest.raises(UserError, match=f"chats.jsonl, line 3: .*{message}"):
        read(path)
    assert "2 rows read, 0 truncated, 1 dropped" in read(path, skip_bad_rows=True).report()


def test_files_as_people_save_them_give_the_same_examples(read, tmp_path):
    import pyarrow.parquet

    rows = [{"prompt": 'say "hi"; twice,\nplease', "response": "hi, 小明"}, {"prompt": "q", "response": "a"}]
    clean = read(write_rows(tmp_path / "clean.jsonl", rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=2), encoding="utf-8-sig", newline="\r\n")
    for name, separator in (("rows.csv", ";"), ("rows.tsv", "\t")):
        with (tmp_path / name).open("w", encoding="utf-8-sig", newline="\r\n") as file:
            table = [["Prompt", "RESPONSE"], rows[0].values(), [], ["", ""], rows[1].values()]
            csv.writer(file, delimiter=separator, lineterminator="\n").writerows(table)
    for path in tmp_path.glob("rows.*"):
        assert np.array_equal(read(path).ids, clean.ids) and read(path).fingerprint == clean.fingerprint
    (tmp_path / "README.md").write_text("not data")
    assert len(read(tmp_path)) == 5 * 2


def test_every_row_is_accounted_for(read):
    long = "x" * 99
    rows = [QA + QA[:1], QA + turns(("user", long), ("assistant", "a")), turns(("user", "q"), ("assistant", long))]
    rows += [turns(("user", long), ("assistant", "a")), QA[:1], turns(("user", "q"), ("assistant", " ")), []]
    examples = read(rows, seq_len=40)
    report = examples.report()
    assert "7 rows read, 2 truncated, 4 dropped" in report and "1 x turns after the last reply ignored" in report
    whole = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n[[a<|im_end|>]]"
    assert examples.chat.marked(*examples[0][0]) == examples.chat.marked(*examples[1][0]) == whole
    assert examples.lengths[2] == 40 and examples.chat.marked(*examples[2][0]).endswith("xx]]")


def test_text_that_is_not_trained_on_is_reported(read):
    thinking = [QA[0], QA[1] | {"reasoning_content": "because"}]
    report = read([{"prompt": "", "response": "a", "hint": "h"}, thinking]).report()
    assert (
        "the field 'hint' is not used" in report
        and "turn is empty" in report
        and "would write it differently" in report
    )
    assert "\n" not in read([{"prompt": "q<|im_end|>", "response": "a", "input": ""}]).report()


def test_no_trainable_row_is_an_error_that_shows_the_first(read):
    with pytest.raises(UserError, match=r"(?s)no row can be trained on.*<\|im_start\|>user\nq"):
        read([QA[:1]])


def test_without_mask_prompt_every_token_is_a_target(read):
    assert read([QA], mask_prompt=False)[0][0][1][1:].all()


def test_memory_is_that_of_the_tokens(read):
    def peak(count):
        rows = [{"prompt": "the cat sees " * 80, "response": "a bird. " * 80}] * count
        return np.array([peak_bytes(lambda: read(rows)), len(read(rows).ids)])

    size, tokens = peak(900) - peak(300)
    assert size / tokens < 6  # two bytes of id and two of weight; a Python list takes eight for each


@pytest.mark.parametrize("tokenizer", ["HuggingFaceTB/SmolLM2-135M-Instruct", "hf/qwen2.5-7b"])
def test_every_shared_chat_file_is_read_as_it_is(tokenizer):
    chat_format = chat.for_training(
        Tokenizer.load(str(shared(tokenizer) if tokenizer.startswith("hf/") else from_hub(tokenizer)))
    )
    for path in shared("chat").iterdir():
        rows = list(rows_of(str(path)))
        examples = Examples(iter(rows[:: len(rows) // 100 + 1]), path.name, chat_format, ExampleSettings(seq_len=2048))
        assert len(examples) == examples.tally.rows_read


def test_validation_rows_are_never_trained_on_and_an_epoch_covers_the_rest(bpe):
    rows = [{"prompt": "x" * length, "response": "a"} for length in range(1, 21)]
    data = Conversations(
        ConversationSettings(data=lambda: rows, val_fraction=0.2, micro_batch_size=1), chat.for_training(bpe), seed=0
    )
    plan = Plan(data.cfg, CPU, data, None)
    trained = [batch.tokens for batch in data.batches(range(16), plan)]
    held_out = [batch.tokens for batch in data.val_batches(plan)]
    assert len(held_out) == 4 and sorted(trained + held_out) == list(data.examples.lengths - 1)


@given(st.lists(st.integers(2, 9), min_size=1, max_size=4), st.booleans(), st.sampled_from([0, 4]))
@torch.no_grad()
def test_each_conversation_in_a_batch_has_the_loss_that_it_has_alone(lengths, end_to_end, n_experts):
    model, rng = random_model(n_experts=n_experts), np.random.default_rng(0)
    rows = [(rng.integers(300, size=n), rng.integers(2, size=n)) for n in lengths]
    alone = [model(batch.inputs, batch.targets, batch.packing) for batch in (pack([row], CPU) for row in rows)]
    batch = pack(rows, CPU, end_to_end)
    for copies in (1, 2):  # two rows take the masked path
        inputs, targets, positions = (
            x.repeat(copies, 1) for x in (batch.inputs, batch.targets, batch.packing.positions)
        )
        twice = Packing(positions, (targets.flatten() != IGNORE).nonzero()[:, 0], None)
        nll, balance = model(inputs, targets, twice if copies > 1 else batch.packing)
        torch.testing.assert_close(
            nll[: len(batch.inputs)][batch.packing.positions >= 0], torch.cat([x[0] for x, _ in alone])
        )
        torch.testing.assert_close(balance, copies * sum(x for _, x in alone))


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=20),
    st.integers(1, 4),
    st.sampled_from([None, 1, 3]),
    st.integers(1, 60),
)
def test_packing_deals_each_example_once_and_keeps_the_limits(lengths, world_size, limit, max_tokens):
    shares = [packed_micro_batches(lengths, rank, world_size, limit, max_tokens) for rank in range(world_size)]
    pieces = [piece for share in shares for piece in share]
    assert len({len(share) for share in shares}) == 1
    assert sorted(index for piece in pieces for index in piece) == list(range(len(lengths)))
    assert all(len(piece) <= (limit or 99) for piece in pieces)
    assert all(len(piece) == 1 or sum(lengths[i] for i in piece) <= max_tokens for piece in pieces)


@given(st.lists(st.tuples(st.integers(10, 30), st.integers(10, 30), st.integers(1, 4)), min_size=1, max_size=4))
def test_sharing_a_prompt_changes_no_loss_and_no_gradient(shapes):
    model, rng = random_model(), np.random.default_rng(0)
    prompt, rows = rng.integers(300, size=30), []
    for common, unscored, own in shapes:
        ids = np.concatenate([prompt[:common], rng.integers(300, size=own + 1)])
        rows.append((ids, np.arange(len(ids)) >= min(unscored, len(ids) - 1)))
    results = []
    for batch in (pack(rows, CPU, share=share) for share in (True, False)):
        losses = batch.scored(model(batch.inputs, batch.targets, batch.packing)[0])
        results.append([losses, *torch.autograd.grad(losses.mean(), list(model.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_group_computes_its_prompt_once():
    rows = [(np.array([*range(20), reply, 0]), np.arange(22) >= 20) for reply in (7, 8, 9)]
    assert pack(rows, CPU, share=True).inputs.tolist() == [[*range(20), 7, 19, 8, 19, 9]]
