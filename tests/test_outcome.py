"""How a run ends, what it reports, and the hints that answer a wrong setting."""

import json

import pytest
from helpers import TINY_SFT, call, crash_at, launch, metrics, weights_bytes, write_rows

import sft
from common import cli
from common.console import UserError


def test_patience_stops_at_the_same_step_after_a_crash_and_names_the_best_model(chat_run, tmp_path, capsys):
    data = write_rows(tmp_path / "train.jsonl", [{"prompt": "a dog", "response": "us."}] * 6)
    val_data = write_rows(tmp_path / "val.jsonl", [{"prompt": "a dog", "response": "the sea!"}])
    options = TINY_SFT | {"init_from": chat_run, "data": data, "val_data": val_data, "lr": 0.003, "patience": 3}
    options |= {"max_steps": 40, "eval_every": 1, "save_every": 1, "val_fraction": None}
    call("sft", **options, out_dir=tmp_path / "whole")
    printed = capsys.readouterr().out
    assert metrics(tmp_path / "whole", "step") == [1, 2, 3, 4]
    assert "before training, " in printed and "best is better than the final model" in printed
    assert f"--init_from={tmp_path / 'whole' / 'best'}" in printed.splitlines()[-1]
    with crash_at(sft, 3):
        call("sft", **options, out_dir=tmp_path / "broken")
    call("sft", **options, out_dir=tmp_path / "broken")
    assert weights_bytes(tmp_path / "broken") == weights_bytes(tmp_path / "whole")


FAKE_WANDB = """
import json, pathlib
run = None
def _write(entry):
    with pathlib.Path(__file__).with_name("calls.jsonl").open("a") as file:
        print(json.dumps(entry), file=file)
def init(project, group, config):
    global run
    run = True
    _write(config["max_steps"])
def log(data, step):
    _write([step, data["loss"]])
"""


def test_two_processes_make_one_wandb_run(chat_run, chat_file, tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text(FAKE_WANDB)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    options = TINY_SFT | {"max_steps": 2, "init_from": chat_run, "data": chat_file, "out_dir": tmp_path / "run"}
    launch("sft", "config/wandb_log.py", processes=2, **options)
    calls = list(map(json.loads, (tmp_path / "calls.jsonl").read_text().splitlines()))
    assert calls == [2, *([row["step"], row["loss"]] for row in metrics(tmp_path / "run"))]


@pytest.mark.parametrize(
    ("flag", "hint"),
    [
        ("--wandb", "config/wandb_log.py"),
        ("--learning_rate=1e-4", "that is 'lr'"),
        ("--num_train_epochs=1", "that is 'epochs'"),
        ("--load_in_4bit", "that is 'quantize=nf4'"),
        ("--block_size=8", "that is 'seq_len'"),
        ("--batch_sise=8", "Did you mean 'batch_size'"),
        ("--colour=red", "'colour'. --help"),
    ],
)
def test_an_unknown_setting_gets_a_hint_only_if_there_is_a_good_one(flag, hint):
    with pytest.raises(UserError, match=hint):
        cli.read(sft.Settings, [flag])


def test_a_constant_in_a_config_is_told_of_the_underscore(tmp_path):
    (tmp_path / "mine.py").write_text("SHOP = 'a'\n")
    with pytest.raises(UserError, match="call it _SHOP"):
        cli.read(sft.Settings, [str(tmp_path / "mine.py")])
