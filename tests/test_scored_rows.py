"""eval.py shows its work: each row's result, the user's metric, held-out rows, and the base beside the tuned model."""

import json
import shutil
import statistics

import pytest
from helpers import TINY_RUN, TINY_SFT, call, last_json, metrics, write_rows

from common.console import UserError
from common.evals import questions, report
from common.inference.answers import Answer, Answerer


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
    assert questions.is_right(completion, answer) == right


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
    assert row["stopped"] is (True if task in ("chat", "exact") else None)
    if task in ("chat", "exact"):
        assert (row["prompt"], row["expected"], row["completion"], row["score"]) == ("a dog", *["the sea!"] * 2, 1)


def test_a_config_gives_the_rows_and_the_metric(chat_run, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "def data():\n    return [{'prompt': f'{who} likes', 'word': 'sea'} for who in ('a dog', 'the cat')]\n"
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
    assert f"{statistics.mean(gains):+.3f} ± {statistics.stdev(gains) / 3**0.5 or 1 / 3:.3f} |" in printed
    assert f"tuned: {rows[0]['completion']}" in printed


def test_a_base_without_chat_tokens_can_be_compared(chat_run, capsys):
    call("eval", init_from=chat_run, compare=True, max_new_tokens=8)
    scores = last_json(capsys)
    assert scores["accuracy"] == 1 > scores["base"]["accuracy"]


def test_training_rows_stand_for_the_held_out_ones(chat_run, tmp_path, capsys):
    rows = [{"prompt": f"a dog {i}", "response": "us."} for i in range(30)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": "a new dog", "response": "us."}])

    def scored(run, data):
        call("eval", init_from=tmp_path / run, data=data)
        scores = last_json(capsys)
        return scores["data"], scores["rows"]

    for run, fraction in (("split", 0.2), ("whole", 0)):
        options = TINY_SFT | {"max_steps": 1, "val_fraction": fraction}
        call("sft", **options, init_from=chat_run, data=data, out_dir=tmp_path / run)
    held = ("held-out", len(read(tmp_path / "split/held-out.jsonl")))
    assert scored("split", data) == held
    assert scored("split", other) == ("given", 1)
    assert scored("whole", shutil.copy(data, tmp_path / "copy.jsonl")) == ("training data", 30)
    with pytest.raises(UserError, match="trained on files among"):
        scored("split", [str(data), str(other)])
    data.unlink()
    assert scored("split", write_rows(tmp_path / "longer.jsonl", [ROWS["chat"], *rows])) == held


@pytest.mark.parametrize("task", ["chat", "exact"])
def test_prompts_that_a_model_was_trained_on_are_not_scored_as_new(chat_run, tmp_path, capsys, task):
    rows = [{"prompt": f"a dog {i}", "response": "us."} for i in range(30)]

    def tune(name, base, rows, fraction):
        data = write_rows(tmp_path / f"{name}.jsonl", rows)
        options = TINY_SFT | {"max_steps": 1, "val_fraction": fraction}
        call("sft", **options, init_from=base, data=data, out_dir=tmp_path / name)
        return tmp_path / name

    def scored(run, rows=None, **options):
        options |= {"data": write_rows(tmp_path / "given.jsonl", rows)} if rows else {}
        call("eval", init_from=run, task=task, max_new_tokens=2, **options)
        scores = last_json(capsys)
        return scores["data"], scores["rows"], scores.get("trained_on", 0)

    run = tune("split", chat_run, rows, 0.2)
    held = read(run / "held-out.jsonl")
    assert scored(run, [row for row in rows if row != held[0]]) == ("given", 5, 24)
    retyped = [row | {"prompt": row["prompt"].upper() + " "} for row in rows if row not in held]
    assert scored(run, retyped) == ("training data", 24, 0)
    other = tune("other", chat_run, held[:2], 0)
    assert scored(run, compare=other) == ("held-out", 4, 2)
    assert scored(tune("later", other, rows, 0.2)) == ("held-out", 4, 2)


def test_losses_of_rows_that_were_cut_differently_are_not_subtracted():
    tuned, base = (report.Report({"loss": 5.0, "truncated": cut}) for cut in (0, 1))
    assert "none: the rows were cut differently" in report.table({"base": base, "tuned": tuned})


def test_held_out_text_is_scored_as_it_was_or_not_at_all(text_file, tmp_path, capsys):
    (books := tmp_path / "books").mkdir()
    shutil.copy(text_file, books / "a.txt")
    (books / "b.txt").write_text("".join(f"Quite another story, {i * i}!\n" for i in range(500)))
    run = tmp_path / "run"
    call("pretrain", **TINY_RUN | {"max_steps": 2}, data=books, out_dir=run)

    def assert_held_out(**given):
        call("eval", init_from=run, **given)
        scores = last_json(capsys)
        assert (scores["data"], scores["loss"]) == ("held-out", pytest.approx(metrics(run, "val_loss")[-1], rel=1e-4))

    assert_held_out(data=books)
    with pytest.raises(UserError, match="trained on files among"):
        call("eval", init_from=run, data=books / "a.txt")
    books.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="give their new name"):
        call("eval", init_from=run)
    assert_held_out(data=tmp_path / "moved")
    (tmp_path / "moved").rename(books)
    (books / "c.txt").write_text("One more story. " * 100)
    with pytest.raises(UserError, match="has changed since"):
        call("eval", init_from=run)


def test_a_base_that_has_changed_stops_a_comparison_and_an_export(text_file, chat_file, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    call("pretrain", **TINY_RUN | {"max_steps": 2}, data=text_file, out_dir=base)
    call("sft", **TINY_SFT | {"max_steps": 1}, init_from=base, data=chat_file, lora_rank=2, merge=False, out_dir=run)
    call("export", init_from=run, out=tmp_path / "before.gguf")
    call("pretrain", **TINY_RUN | {"max_steps": 4}, data=text_file, out_dir=base)
    with pytest.raises(UserError, match="has changed since"):
        call("eval", init_from=run, compare=True)
    with pytest.raises(UserError, match="has changed since"):
        call("export", init_from=run, out=tmp_path / "after.gguf")


@pytest.mark.parametrize(
    ("function", "score"),
    [
        ("def metric(prompts, completions, answer, **_): return [completions == answer]", 1),
        ("def metric(completions, prompts, **_): return [(prompts, completions) == (['a dog'], ['us.'])]", 1),
        ("def metric(completions, **columns): return [columns['prompts'] == ['a dog']]", 1),
        ("def metric(answer, completions): return [completions == answer]", 1),
        ("def metric(asked, texts, **_): return [(asked, texts) == (['a dog'], ['us.'])]", 1),
        ("def metric(*given, **_): return [given == (['a dog'], ['us.'])]", 1),
        (
            "reward = [lambda completions: ['<think>' in completions[0]], lambda prompts: [2]]",
            3,
        ),
    ],
)
def test_a_function_gets_its_arguments_by_name_and_a_metric_no_thinking(
    chat_run, tmp_path, capsys, monkeypatch, function, score
):
    monkeypatch.setattr(Answerer, "answer", lambda *_: [Answer("<think>\nHm.\n</think>\n\nus.", True, False, [])])
    (tmp_path / "mine.py").write_text(function)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a dog", "answer": "us."}])
    call("eval", tmp_path / "mine.py", init_from=chat_run, data=data, dtype="float32")
    assert last_json(capsys)["metric"] == score
