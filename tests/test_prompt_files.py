"""generate.py answers a file of prompts, in order, and goes on where it stopped."""

import pytest
from helpers import call, write_rows
from test_scored_rows import read

from common.console import UserError

PROMPTS = ["the cat likes likes", "a dog", "小明 likes", "a dog likes likes likes", "the cat"]
ANSWERS = ["a bird.", "the sea!", "us.", "the sea!", "a bird."]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prompts.txt", "\ufeff" + "\r\n\r\n".join(PROMPTS)),
        ("prompts.csv", "Id;Question\n" + "".join(f"{i};{text}\n" for i, text in enumerate(PROMPTS))),
    ],
    ids=["txt", "csv"],
)
def test_each_prompt_gets_its_completion_in_order(chat_run, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    out = tmp_path / "answers.jsonl"
    call("generate", init_from=chat_run, data=tmp_path / name, out=out, temperature=0, batch_size=3)
    assert [row["completion"] for row in read(out)] == ANSWERS
    assert [row.get("prompt") or row["Question"] for row in read(out)] == PROMPTS


def test_a_command_that_was_cut_off_goes_on_to_the_same_file(chat_run, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": text, "completion": "mine"} for text in PROMPTS])
    out = tmp_path / "answers.jsonl"
    options = {"init_from": chat_run, "data": data, "out": out, "temperature": 5, "seed": 1, "batch_size": 2}
    call("generate", **options, max_new_tokens=6)
    whole = out.read_bytes()
    assert {row["original_completion"] for row in read(out)} == {"mine"}
    lines = whole.splitlines(keepends=True)
    out.write_bytes(b"".join(lines[:2]) + lines[2][:20])
    call("generate", **options, max_new_tokens=6)
    assert out.read_bytes() == whole

    with pytest.raises(UserError, match="max_new_tokens=6, not 7"):
        call("generate", **options, max_new_tokens=7)
    write_rows(data, [{"prompt": "another"}])
    with pytest.raises(UserError, match="does not answer"):
        call("generate", **options, max_new_tokens=6)
    with pytest.raises(UserError, match="which this command writes"):
        call("generate", **options | {"out": data})
    assert out.read_bytes() == whole


def test_a_row_says_whether_its_reply_and_its_prompt_were_cut(chat_run, tmp_path):
    rows = [{"prompt": "a dog", "stopped": "mine"}, {"prompt": "a dog likes " * 1000}]
    options = {"init_from": chat_run, "data": write_rows(tmp_path / "rows.jsonl", rows), "temperature": 0}
    for tokens, stopped in ((1, False), (20, True)):
        call("generate", **options, max_new_tokens=tokens, out=tmp_path / f"{tokens}.jsonl")
        short, long = read(tmp_path / f"{tokens}.jsonl")
        assert short["stopped"] is stopped and short["original_stopped"] == "mine"
        assert long["truncated"] and "truncated" not in short


@pytest.mark.parametrize("script", ["generate", "eval"])
def test_out_is_what_its_name_says_and_replaces_nothing_of_the_users(chat_run, chat_file, tmp_path, script):
    options = {"init_from": chat_run, "data": chat_file, "max_new_tokens": 1, "temperature": 0}
    for name in ("a.csv", "a.xlsx", "a.json", "a.jsonl.gz"):
        with pytest.raises(UserError, match="End it in .jsonl"):
            call(script, **options, out=tmp_path / name)
    out = write_rows(tmp_path / "mine.jsonl", [{"prompt": "keep me"}])
    for _ in range(2):
        call(script, **options, out=out)
    assert [read(path) for path in tmp_path.glob("replaced-*/*")] == [[{"prompt": "keep me"}]]
    assert all(row["stopped"] is False for row in read(out))
    with pytest.raises(UserError, match="which this command writes"):
        call(script, **options | {"data": out}, out=out)
