import math

import pytest
import torch
import torch.nn.functional as F
from helpers import call, last_json, metrics, write_rows

from common import hf
from common.console import UserError
from common.evals import tasks
from common.tables.records import Row


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(model, rows, **settings):
        data = write_rows(tmp_path / "rows.jsonl", rows)
        call("eval", init_from=model, data=data, device="cpu", dtype="float32", **settings)
        return last_json(capsys)

    return run


def test_last_word_by_hand(evaluate, base_run):
    rows = [{"context": "a dog likes a", "continuation": "bird"}, {"context": "a dog likes the", "continuation": "dog"}]
    result = evaluate(base_run, rows)
    model, tokenizer = hf.load(str(base_run), torch.device("cpu"))
    losses = []
    for row in rows:
        ids, start = torch.tensor(tokenizer.encode(" ".join(row.values()))), len(tokenizer.encode(row["context"]))
        losses.append(F.cross_entropy(model(ids[None])[0, start - 1 : -1], ids[start:], reduction="sum").item())
    assert (result["task"], result["accuracy"], result["accuracy_stderr"]) == ("last_word", 0.5, pytest.approx(0.5))
    assert result["perplexity"] == pytest.approx(math.exp(sum(losses) / 2), rel=1e-4)


def test_the_likeliest_choice_is_the_answer(evaluate, base_run):
    options = ["zqx zqx zqx", "sees a bird."]
    rows = [{"query": "a", "choices": options, "gold": 1}, {"query": "a", "choices": options[::-1], "gold": 0}]
    result = evaluate(base_run, [*rows, rows[0] | {"gold": 0}, "never read"], limit=3)
    assert result["accuracy"] == result["accuracy_norm"] == pytest.approx(2 / 3)
    assert result["accuracy_stderr"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    "row",
    [
        {"query": "Question: Why?\n", "choices": ["x", "y"], "gold": 1},
        {"question": "Why?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
        {"Question": "Why?", "Choices": ["x", "y"], "Answer": "B"},
        {"goal": "Why?", "sol1": "x", "sol2": "y", "label": 1},
    ],
)
def test_layouts_of_multiple_choice(row):
    assert tasks.choice(Row("", row)) == ("Question: Why?\nAnswer:", ["x", "y"], 1)


def test_a_bad_benchmark_row_is_named(evaluate, base_run):
    with pytest.raises(UserError, match="line 1: the right answer '2' is none of 0, 1"):
        evaluate(base_run, [{"query": "a", "choices": ["x", "y"], "gold": 2}])
    with pytest.raises(UserError, match="is '2' an option or its number"):
        evaluate(base_run, [{"query": "a", "choices": ["1", "2", "3"], "answer": "2"}])


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("3 + 4 = 7, so she has $1,200.00.", "1200", True),
        ("#### 18\nThat took 3 steps", "18", True),
        ("It is 18.\nQuestion: what is 5?", "18", True),
        ("18 at first, then 118", "18", False),
        ("-5", "5", False),
        ("pages 10-12", "12", True),
        ("about .5", "5", False),
        ("no idea", "5", False),
        (" paris.\nmore", "Paris", True),
    ],
)
def test_exact_answers(completion, answer, right):
    assert tasks.is_right(completion, answer) == right


def test_exact_answers_are_generated_through_the_template(evaluate, chat_run):
    rows = [{"question": "a dog likes", "answer": "Well. #### the sea!"}, {"question": "the cat", "answer": "#### us."}]
    assert evaluate(chat_run, rows)["accuracy"] == 0.5


def test_chat_loss_is_the_validation_loss_of_training(evaluate, chat_run, chat_file, tmp_path):
    rows = [{"prompt": "us", "response": "the cat sees"}, {"prompt": "a bird", "response": "sea"}]
    held_out = write_rows(tmp_path / "val.jsonl", rows)
    call(
        "sft",
        init_from=chat_run,
        data=chat_file,
        val_data=held_out,
        out_dir=tmp_path / "run",
        max_steps=1,
        dtype="float32",
    )
    result = evaluate(tmp_path / "run", rows, seq_len=100)
    assert result["task"] == "chat" and result["loss_stderr"] > 0
    assert result["loss"] == pytest.approx(metrics(tmp_path / "run", "val_loss")[0], rel=1e-4)


def test_without_data_a_run_is_scored_on_its_own_held_out_text(base_run, capsys):
    call("eval", init_from=base_run, device="cpu", dtype="float32")
    assert last_json(capsys)["loss"] == pytest.approx(metrics(base_run, "val_loss")[-1], rel=1e-4)
