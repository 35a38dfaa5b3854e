"""`drift` shows how far tuning has moved a model, and `retain` holds it."""

import json
import shutil

import pytest
import torch
import transformers
from helpers import TINY_SFT, assert_same_curve, call, crash_at, in_turn, last_json, metrics, weights_bytes, write_rows

import sft
from common import files
from common.chat import general
from common.console import UserError

ROWS = [{"prompt": "us" + " sees" * number, "response": "my café owner"} for number in range(10)]


@pytest.fixture(scope="module")
def chat_run(chat_run, tmp_path_factory):
    """With a context that the general prompts fit."""
    folder = shutil.copytree(chat_run, tmp_path_factory.mktemp("long") / "run")
    files.write_json(folder / "config.json", files.read_json(folder / "config.json") | {"max_position_embeddings": 128})
    return folder


@pytest.fixture(scope="module")
def run(chat_run, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("retain") / "rows.jsonl", ROWS)
    return TINY_SFT | {"init_from": chat_run, "data": data, "lr": 0.003, "seq_len": 128}


def test_no_prompt_is_both_retained_and_measured(chat_run, tmp_path):
    assert not set(general.RETAINED) & set(general.MEASURED)
    (tmp_path / "mine.txt").write_text(f"a dog\n{general.RETAINED[0]}\n")
    with pytest.raises(UserError, match="on which `retain` trains"):
        call("eval", init_from=chat_run, compare=True, drift_prompts=tmp_path / "mine.txt")


@torch.no_grad()
def test_drift_is_the_kl_that_transformers_gives(run, chat_run, tmp_path, capsys):
    with torch.enable_grad():
        call("sft", **run, out_dir=tmp_path / "run")
    (tmp_path / "mine.txt").write_bytes("\ufeffa dog\r\n\r\n小明 likes\r\n".encode())
    call("eval", init_from=tmp_path / "run", compare=True, drift_prompts=tmp_path / "mine.txt", max_new_tokens=4)
    said = capsys.readouterr().out
    base, tuned = (transformers.AutoModelForCausalLM.from_pretrained(one) for one in (chat_run, tmp_path / "run"))
    tokenizer, divergences = transformers.AutoTokenizer.from_pretrained(chat_run), []
    for prompt in ("a dog", "小明 likes"):
        turns = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = base.generate(**inputs, max_new_tokens=48)
        p, q = (model(ids).logits[0, inputs["input_ids"].size(1) - 1 : -1].log_softmax(-1) for model in (base, tuned))
        divergences += (p.exp() * (p - q)).sum(dim=1).tolist()
    assert json.loads(said.splitlines()[-1])["drift"] == pytest.approx(sum(divergences) / len(divergences), rel=1e-3)
    assert "prompt:   a dog\n  base: the sea!" in said


def test_retain_lowers_the_drift_and_the_task_is_still_learnt(run, tmp_path, capsys):
    found = []
    for retain in (0, 2):
        call("sft", **run | {"max_steps": 40, "save_every": 0}, retain=retain, out_dir=tmp_path / str(retain))
        call("eval", init_from=tmp_path / str(retain), compare=True, max_new_tokens=16)
        found.append(last_json(capsys))
    assert found[1]["drift"] < found[0]["drift"] / 3 and found[1]["loss"] < found[1]["base"]["loss"] / 2
    assert metrics(tmp_path / "2", "retain_kl")[0] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2, "quantize": "nf4"}], ids=str)
def test_it_resumes_to_the_same_bytes(run, tmp_path, more):
    call("sft", **run, **more, retain=1, out_dir=tmp_path / "whole")
    with crash_at(sft, 6):
        call("sft", **run, **more, retain=1, out_dir=tmp_path / "broken")
    call("sft", **run, **more, retain=1, out_dir=tmp_path / "broken")
    assert weights_bytes(tmp_path / "broken") == weights_bytes(tmp_path / "whole")


def test_two_processes_give_the_curve_of_one(run, tmp_path):
    run = run | {"retain": 1, "batch_size": 2, "max_steps": 4}  # one general row a step, so a process has none
    call("sft", **run, out_dir=tmp_path / "one")
    in_turn(tmp_path, {"ddp": ("sft", run), "sharded": ("sft", run | {"zero_stage": 3})})
    for name in ("ddp", "sharded"):
        assert_same_curve(tmp_path / name, tmp_path / "one")


def test_a_base_that_does_not_chat_has_nothing_to_retain(run, base_run, tmp_path):
    run = run | {"init_from": base_run, "max_steps": 1, "out_dir": tmp_path / "run"}
    with pytest.raises(UserError, match="--retain=1.0 cannot be honoured"):
        call("sft", **run, retain=1)
    call("sft", "config/support.py", **run)
    assert not metrics(tmp_path / "run", "retain_kl")
