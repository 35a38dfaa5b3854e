"""eval.py shows its work: each row's result, the user's metric, held-out rows, and the base beside the tuned model."""

import json
import statistics

import pytest
from helpers import TINY_SFT, call, last_json, metrics, write_rows

from common.console import UserError
from common.evals import tasks


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize(
    ("completion", "answer", "right"),
    [
        ("Line one.\nLine two.", "Line one.\nLine two.", True),
        ("Line one.\r\n\r\nline  two", "Line one.\nLine two.", True),
        ("Line one.", "Line one.\nLine two.", False),
        ("<think>\nIs it Rome?\n</think>\n\nParis", "Paris", True),
        ("<think>\nParis\n</think>\n\nRome", "Paris", False),
        ("<think>It is 12", "12", False),
        ("<think>7?</think> It is 1,200.", "1200", True),
        ("\n Paris\nQuestion: And Italy?", "Paris", True),
    ],
)
def test_an_answer_is_right_whatever_its_lines_and_thoughts(completion, answer, right):
    assert tasks.is_right(completion, answer) == right


ROWS = {
    "chat": {"prompt": "a dog", "response": "the sea!"},
    "exact": {"prompt": "a dog", "response": "the sea!"},
    "preference": {"prompt": "a dog", "chosen": "the sea!", "rejected": "us."},
    "choice": {"query": "a dog", "choices": ["the sea!", "us."], "gold": 0},
    "last_word": {"context": "a dog sees the", "continuation": "sea"},
    "text": {"text": "a dog sees the sea!"},
    "ids": {"input_ids": [5, 6, 7, 8]},
}


@pytest.mark.parametrize("task", ROWS)
def test_every_task_writes_its_rows(chat_run, tmp_path, task):
    data = write_rows(tmp_path / "rows.jsonl", [ROWS[task]])
    call("eval", init_from=chat_run, data=data, task=task, out=tmp_path / "scores.jsonl")
    (row,) = read(tmp_path / "scores.jsonl")
    assert row["prompt"] and row["expected"] and isinstance(row["completion"], str) and row["score"] >= 0
    if task in ("chat", "exact"):
        assert (row["prompt"], row["expected"], row["completion"], row["score"]) == ("a dog", *["the sea!"] * 2, 1)


def test_a_config_gives_the_rows_and_the_metric(chat_run, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "def data():\n    return [{'prompt': 'a dog', 'word': 'sea'}, {'prompt': 'the cat', 'word': 'sea'}]\n"
        "def metric(prompts, completions, word):\n    return [w in c for w, c in zip(word, completions)]\n"
        "dtype = 'float32'\nlora_rank = 8\n"
    )
    call("eval", tmp_path / "mine.py", init_from=chat_run, out=tmp_path / "scores.jsonl")
    assert last_json(capsys)["metric"] == 0.5
    assert [row["score"] for row in read(tmp_path / "scores.jsonl")] == [1, 0]


def test_a_tuned_run_is_scored_on_the_rows_that_it_held_out(chat_run, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [{"Asks": f"a dog {i}", "Says": "us."} for i in range(30)])
    fields = {"prompt_field": "Asks", "response_field": "Says"}
    call("sft", **TINY_SFT | {"lr": 0.01}, **fields, init_from=chat_run, data=data, out_dir=tmp_path / "run")
    assert "next: " in capsys.readouterr().out.splitlines()[-1]
    data.unlink()
    call("eval", init_from=tmp_path / "run", compare=True, out=tmp_path / "scores.jsonl")
    printed = capsys.readouterr().out
    scores, rows = json.loads(printed.splitlines()[-1]), read(tmp_path / "scores.jsonl")
    assert scores["rows"] == len(rows) == 3
    assert scores["loss"] == pytest.approx(metrics(tmp_path / "run", "val_loss")[-1], rel=1e-4)
    assert scores["base"]["loss"] > scores["loss"]
    gains = [row["score"] - row["base_score"] for row in rows]
    assert f"{statistics.mean(gains):+.3f} ± {statistics.stdev(gains) / 3**0.5:.3f} |" in printed
    assert f"tuned: {rows[0]['completion']}" in printed


def test_a_base_without_chat_tokens_can_be_compared(chat_run, capsys):
    call("eval", init_from=chat_run, compare=True, max_new_tokens=8)
    scores = last_json(capsys)
    assert scores["accuracy"] == 1 > scores["base"]["accuracy"]


def test_out_replaces_only_an_earlier_output(chat_run, chat_file, tmp_path):
    for _ in range(2):
        call("eval", init_from=chat_run, data=chat_file, limit=2, out=tmp_path / "scores.jsonl")
    mine = write_rows(tmp_path / "mine.jsonl", [{"prompt": "keep me"}])
    with pytest.raises(UserError, match="no earlier output"):
        call("eval", init_from=chat_run, data=chat_file, out=mine)
    assert read(mine) == [{"prompt": "keep me"}]
