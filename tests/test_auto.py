"""config/auto.py, on a device whose speed the test sets."""

import random
import runpy

import pytest
from helpers import ROOT, call, crash_at, metrics

import pretrain
from common import files, hf
from common.console import UserError
from common.recipes import auto
from model import ModelConfig

choose = runpy.run_path(str(ROOT / "config/auto.py"))["choose"]


def test_more_compute_buys_a_larger_model_until_the_text_is_the_limit():
    plenty, little = ([choose(10.0**power, size, 1.0, {}) for power in range(10, 21)] for size in (1e13, 1e5))
    widths = [ModelConfig(**{k: v for k, v in x.items() if k in ModelConfig.__dataclass_fields__}).dim for x in plenty]
    assert widths == sorted(widths) and widths[-1] > 8 * widths[0] and not any(x["max_steps"] for x in plenty)
    assert little[-1] == little[-2] and little[-1]["dim"] <= 96
    assert little[-1]["max_steps"] * little[-1]["batch_size"] * little[-1]["seq_len"] < 10 * 1e5


def test_the_printed_choices_are_a_config_and_a_resumed_run_keeps_them(tmp_path, text_file, monkeypatch, capsys):
    run = {"data": text_file, "out_dir": tmp_path / "auto", "n_layer": 1, "save_every": 2, "device": "cpu"}
    run["dtype"] = "float32"
    monkeypatch.setattr(auto, "step_speed", lambda *_: 1e12)
    with crash_at(pretrain, 3):
        call("pretrain", "config/auto.py", **run, max_minutes=10)
    printed = [line for line in capsys.readouterr().out.splitlines() if " = " in line]
    assert "n_layer" not in str(printed) and hf.find(str(tmp_path / "auto")).config.n_layer == 1

    monkeypatch.setattr(auto, "step_speed", lambda *_: 1e6)
    call("pretrain", "config/auto.py", **run, max_minutes=10)
    (tmp_path / "pasted.py").write_text("\n".join(printed))
    call("pretrain", tmp_path / "pasted.py", **run | {"out_dir": tmp_path / "pasted"})
    assert metrics(tmp_path / "pasted", "val_loss")[-1] == metrics(tmp_path / "auto", "val_loss")[-1]
    assert files.read_json(tmp_path / "auto/training-meta.json")["length"] == [10, "minutes"]


def test_a_given_setting_shapes_the_other_choices():
    for flops in (1e11, 1e13, 1e15):
        chosen = choose(flops, 1e7, 1.0, {"dim": 256, "seq_len": 250})
        assert (chosen["n_head"], chosen["short_fraction"]) == (4, 0)


def test_the_printed_choices_keep_the_time_and_a_run_without_results_chooses_anew(
    tmp_path, text_file, monkeypatch, capsys
):
    for speed, length in ((1e12, "max_steps = "), (1e6, "max_minutes = 10")):
        monkeypatch.setattr(auto, "step_speed", lambda *_, speed=speed: speed)
        with crash_at(pretrain, 1):
            call("pretrain", "config/auto.py", data=text_file, out_dir=tmp_path, max_minutes=10)
        assert length in capsys.readouterr().out


def test_it_needs_a_time(text_file):
    with pytest.raises(UserError, match="needs --max_minutes"):
        call("pretrain", "config/auto.py", data=text_file, max_steps=5)


def random_prose(characters):
    """Words by Zipf's law, in no order: past their frequencies, there is only the text itself to learn."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(2000)]
    return " ".join(rng.choices(words, [1 / rank for rank in range(1, 2001)], k=characters))[:characters]


def test_a_short_text_is_not_learnt_by_heart(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(auto, "step_speed", lambda *_: 1e11)
    (tmp_path / "notes.txt").write_text(random_prose(25_000))
    run = {"data": tmp_path / "notes.txt", "val_fraction": 0.2, "dtype": "float32", "device": "cpu"}
    call("pretrain", "config/auto.py", **run, out_dir=tmp_path / "run")
    curve = metrics(tmp_path / "run", "val_loss")
    assert len(curve) >= 8 and curve[-1] < 1.02 * min(curve) < curve[0]
    assert "end before the time is up" in capsys.readouterr().out
