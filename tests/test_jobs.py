"""The scores of labels, JSON and tool calls."""

import json
import random

import pytest
from helpers import call, last_json, write_rows
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support

from common.inference.answers import Answer, Answerer


@pytest.fixture
def scores(chat_run, tmp_path, capsys, monkeypatch):
    """What eval.py reports for these rows, if the model gives these replies."""

    def score(rows, replies, **more):
        monkeypatch.setattr(Answerer, "answer", lambda *_: [Answer(text, True, False, []) for text in replies])
        call("eval", init_from=chat_run, data=write_rows(tmp_path / "rows.jsonl", rows), seq_len=2048, **more)
        return last_json(capsys)

    return score


def asked(answers):
    return [{"prompt": f"us {number}", "response": answer} for number, answer in enumerate(answers)]


@pytest.mark.parametrize("seed", range(3))
def test_labels_are_scored_as_in_scikit_learn(scores, seed):
    rng, labels = random.Random(seed), ["billing", "bug", "new feature"]
    truths = labels + rng.choices(labels, [5, 2, 1], k=27)
    guesses = rng.choices([*labels[: 2 + seed], "no idea"], k=30)
    found = scores(asked(truths), [rng.choice([text, text.upper() + ".\n"]) for text in guesses])
    options = {"labels": labels, "zero_division": 0}
    assert found["job"] == "labels" and found["no_label"] == pytest.approx(guesses.count("no idea") / 30)
    assert found["accuracy"] == pytest.approx(accuracy_score(truths, guesses))
    assert found["macro_f1"] == pytest.approx(f1_score(truths, guesses, average="macro", **options))
    for name, values in zip(
        ["precision", "recall"], precision_recall_fscore_support(truths, guesses, **options), strict=False
    ):
        assert [found[f"{name}/{label}"] for label in labels] == pytest.approx(values)


def test_the_commonest_confusions_come_first_and_the_base_is_scored_too(scores):
    found = scores(asked(["a", "a", "a", "b"]), ["b", "b", "what?", "b"], compare=True)
    assert found["confusions"] == [["a", "b", 2], ["a", "what?", 1]] and found["base"]["recall/b"] == 1


def test_json_is_compared_by_its_values(scores):
    order = {"qty": 1, "to": {"city": "Oslo"}}
    replies = ['{"to": {"city": "Oslo"}, "qty": 1.0}', '{"qty": true, "to": {"city": "Oslo"}}', '{"qty": 1']
    replies += [json.dumps(order | {"more": 0}), f"Here: {json.dumps(order)}"]
    found = scores(asked([order] * 5), replies)
    wanted = {"job": "JSON", "accuracy": 0.2, "parses": 0.6, "accuracy/qty": 0.4, "accuracy/to.city": 0.6}
    assert found.items() >= wanted.items()


def test_calls_are_judged_by_function_and_arguments(scores):
    def row(number, *calls):
        made = [{"type": "function", "function": {"name": name, "arguments": {"x": 1}}} for name in calls]
        turns = [{"role": "assistant", "content": "", "tool_calls": made}, {"role": "tool", "content": "2"}]
        turns = [
            {"role": "user", "content": f"us {number}"},
            *turns * bool(calls),
            {"role": "assistant", "content": "a"},
        ]
        return {"messages": turns, "tools": [{"type": "function", "function": {"name": "f"}}]}

    def written(name, x=1):
        return f'<tool_call>\n{{"name": "{name}", "arguments": {{"x": {x}}}}}\n</tool_call>'

    rows = [row(0, "f", "g"), row(1, "f"), row(2, "f"), row(3, "f"), row(4), row(5)]
    found = scores(
        rows, [written("g") + written("f"), written("f", 2), written("g"), "no", written("f"), "other words"]
    )
    wanted = {"function_accuracy": 0.5, "argument_accuracy": 0.25, "missed_calls": 0.25, "unwanted_calls": 0.5}
    assert found.items() >= wanted.items() and found["accuracy"] == pytest.approx(2 / 6)


def test_free_answers_are_no_job_and_are_not_written(scores):
    assert not {"job", "accuracy"} & scores(asked(["the sea", "a bird", "us"]), []).keys()
