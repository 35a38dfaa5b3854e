import json
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import call, last_json, metrics, random_model, write_rows
from hypothesis import given
from hypothesis import strategies as st

from common import hf
from common.console import UserError
from common.evals import questions, report
from common.tables.rows import Row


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
        {"query": "Why?", "choices": "['x', 'y']", "gold": 1.0},
        {"question": "Why?", "choices": "{'text': ['x', 'y'], 'label': ['A', 'B']}", "answerKey": "B"},
        {"goal": "Why?", "sol1": "x", "sol2": "y", "label": 1},
    ],
)
def test_layouts_of_multiple_choice(row):
    assert questions.choice(Row("", row)) == ("Question: Why?\nAnswer:", ["x", "y"], 1)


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
        (r"\boxed{7{,}250}", "7250", True),
        (r"\boxed{12,\!400}", "12400", True),
        (r"\boxed{31\,200}", "31,200", True),
        ("1,00,000", "100000", True),
        ("1,2,3", "123", False),
        (r"She is at -\$15.", "-15", True),
        ("It is \u22124 degrees.", "-4", True),
        (r"\boxed{\frac{1}{4}}", "4", False),
        (r"\boxed{-\dfrac14}", "-0.25", True),
        (r"2\frac{1}{2}", "5/2", True),
        ("2½", "2.5", True),
        ("0.75", r"\frac{3}{4}", True),
        ("1.5e3", "1500", True),
        ("5/0", "5", False),
        (" paris.\nmore", "Paris", True),
    ],
)
def test_exact_answers(completion, answer, right):
    assert questions.is_right(completion, answer) == right


@given(
    st.integers(-(10**9), 10**9), st.sampled_from([",", "{,}", ",\\!", "\\,", "\u202f", ""]), st.sampled_from("-\u2212")
)
def test_a_number_is_read_whole_however_it_is_spelt(number, separator, minus):
    reply = "So \\boxed{" + f"{number:,}".replace(",", separator).replace("-", minus) + "}."
    assert questions.is_right(reply, str(number)) and not questions.is_right(reply, str(number + 1000))


def test_exact_answers_are_generated_through_the_template(evaluate, chat_run):
    rows = [{"question": "a dog likes", "answer": "Well. #### the sea!"}]
    rows += [{"question": "the cat likes", "answer": "#### us."}]
    result = evaluate(chat_run, rows)
    assert (result["accuracy"], result["data"]) == (0.5, "training data")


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


def test_an_accuracy_of_two_rows_claims_no_certainty(chat_run, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a dog", "response": "the sea!"}] * 2)
    call("eval", init_from=chat_run, data=data, task="exact", compare=chat_run)
    printed = capsys.readouterr().out
    scores = json.loads(printed.splitlines()[-1])
    assert (scores["accuracy"], scores["accuracy_count"], scores["stopped"]) == (1, 2, 1)
    assert scores["accuracy_interval"] == pytest.approx([0.3424, 1], abs=1e-4)
    assert "1.000 (0.34 to 1.00, of 2)" in printed and "± 0.000" not in printed


def test_the_interval_is_that_of_newcombes_example():
    assert report.wilson(81 / 263, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)


def test_a_tie_between_two_replies_counts_half(evaluate, bpe, tmp_path):
    model = random_model()
    model.lm_head.weight.data.zero_()
    hf.save(tmp_path, model, bpe)
    assert evaluate(tmp_path, [{"prompt": "a", "chosen": "the cat sees", "rejected": "us"}])["accuracy"] == 0.5


@pytest.mark.parametrize("fields", [{"answer": "#### 2"}, {"choices": ["x", "y"], "gold": 0}])
def test_rows_that_are_cut_or_skipped_are_counted_in_the_result(evaluate, base_run, fields):
    rows = [{"question": text} | fields for text in ("a", "a dog likes " * 100)]
    result = evaluate(base_run, [*rows, {}], max_new_tokens=1, skip_bad_rows=True)
    assert (result["rows"], result["truncated"], result["dropped"]) == (2, 1, 1)


def test_a_setting_that_the_task_cannot_honour_is_refused(evaluate, chat_run):
    with pytest.raises(UserError, match="task=choice has no use for system"):
        evaluate(chat_run, [{"query": "a", "choices": ["x", "y"], "gold": 0}], system="Be brief.")
