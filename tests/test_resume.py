"""Stopping a run in every way, and going on with it."""

import contextlib
import itertools
import json
import math
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import TINY_RUN, TINY_SFT, call, launch, metrics, weights_bytes
from safetensors.torch import load_file

import pretrain
from common import checkpoint, files, manifest, tensors, upgrade
from common import run as run_module
from common.console import UserError
from common.run_folder import RunFolder
from model import Model, Transformer


@pytest.fixture
def train(tmp_path, text_file):
    """A run with dropout that crosses the end of an epoch."""
    text = tmp_path / "short.txt"
    text.write_text(text_file.read_text(encoding="utf-8")[:3000], encoding="utf-8")

    def run(name="run", **changes):
        call("pretrain", **TINY_RUN | {"data": text, "out_dir": tmp_path / name, "dropout": 0.1} | changes)
        return tmp_path / name

    return run


@contextlib.contextmanager
def at_step(number, action):
    """Do something in the middle of a step."""
    original = pretrain.lr_factor

    def hooked(step, *rest):
        if step == number:
            action()
        return original(step, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrain, "lr_factor", hooked)
        yield


def crash():
    raise RuntimeError("power cut")


def assert_same_run(folder, unbroken):
    assert weights_bytes(folder) == weights_bytes(unbroken)
    assert weights_bytes(folder / "best") == weights_bytes(unbroken / "best")
    for name in ("step", "loss", "lr", "grad_norm", "val_loss", "tokens"):
        assert metrics(folder, name) == metrics(unbroken, name)


@pytest.mark.parametrize(
    "changes",
    [{"optimizer": name} for name in ("muon", "adamw", "lion", "adafactor")]
    + [{"dtype": "float16"}, {"n_experts": 4, "tie_embeddings": True}],
    ids=str,
)
def test_a_crashed_run_ends_bit_identical(train, changes):
    with at_step(7, crash), pytest.raises(RuntimeError):
        train(**changes)
    folder, unbroken = train(**changes), train("unbroken", **changes)
    assert_same_run(folder, unbroken)
    states = [json.loads((run / "checkpoints/step-000012/state.json").read_text()) for run in (folder, unbroken)]
    assert states[0]["scaler"] == states[1]["scaler"]
    assert "power cut" in (folder / "log.txt").read_text() and "resuming from" in (folder / "log.txt").read_text()


def test_a_kill_before_any_rename_or_delete_loses_nothing(train, tmp_path):
    """The folder is copied just before each step that changes which files exist, as a kill would leave it."""
    short, count = {"max_steps": 4, "eval_every": 2, "save_every": 2, "keep_last": 1, "n_layer": 1}, itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((Path, "rename"), (Path, "replace"), (shutil, "rmtree")):
            function = getattr(owner, name)

            def snapshot_first(path, *args, original=function, **kwargs):
                if (
                    Path(path).exists()
                    and tmp_path / "run" in Path(path).parents
                    and ".new" not in path.parent.name[-4:]
                ):
                    shutil.copytree(tmp_path / "run", tmp_path / f"killed-{next(count)}")
                return original(path, *args, **kwargs)

            patch.setattr(owner, name, snapshot_first)
        unbroken = train(**short)
    snapshots = list(tmp_path.glob("killed-*"))
    assert len(snapshots) > 10
    for folder in snapshots:
        assert_same_run(train(folder.name, **short), unbroken)
        assert not [path for path in folder.rglob(".*") if path.name not in (".lock", ".flatlm-run.json", ".gitignore")]


def test_a_kill_while_the_finished_model_moves_in_loses_nothing(train):
    folder, unbroken = train(), train("unbroken")
    (folder / "config.json").unlink()
    (folder / "tokenizer.json").unlink()
    assert_same_run(train(), unbroken)
    assert (folder / "config.json").exists() and (folder / "tokenizer.json").exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    with at_step(5, lambda: monkeypatch.setattr(tensors, "save_file", full)), pytest.raises(OSError):
        train(keep_last=1, eval_every=0)
    monkeypatch.undo()
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000004"]
    assert_same_run(train(keep_last=1, eval_every=0), train("unbroken", eval_every=0))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_an_altered_checkpoint_is_reported_and_the_one_before_is_used(train, tmp_path, capsys, name):
    with at_step(10, crash), pytest.raises(RuntimeError):
        train()
    path = tmp_path / "run/checkpoints/step-000008" / name
    content = path.read_bytes()
    path.write_bytes(content.replace(b'"step": 8', b'"step": 9') if name == "state.json" else content[:-2] + b"??")
    assert_same_run(train(), train("unbroken"))
    assert f"step-000008 is damaged, so it is not used: {name} has changed" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_step_saves_and_exits(train, tmp_path, number):
    with at_step(6, lambda: signal.raise_signal(number)), pytest.raises(SystemExit) as stop:
        train()
    assert stop.value.code == 128 + number and RunFolder(tmp_path / "run").checkpoint_steps() == [4, 6]
    assert_same_run(train(), train("unbroken"))


def test_ctrl_c_saves_a_run_whose_output_pipe_it_broke(tmp_path, text_file):
    (config := tmp_path / "interrupt.py").write_text(
        "import os, signal\n"
        "def report(row):\n"
        "    if row['step'] == 2:\n"
        "        reader, writer = os.pipe()\n"
        "        os.close(reader), os.dup2(writer, 1), os.dup2(writer, 2)\n"
        "    if row['step'] == 3:\n"
        "        signal.raise_signal(signal.SIGINT)\n"
    )
    launch("pretrain", config, **TINY_RUN | {"save_every": 0}, data=text_file, out_dir=tmp_path / "run", check=False)
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [4]


def poison(monkeypatch, calls):
    """Make the loss of these training passes NaN."""
    count = itertools.count(1)

    def poisoned(model, *args):
        return Model.in_chunks(model, *args) * (math.nan if model.training and next(count) in calls else 1)

    monkeypatch.setattr(Transformer, "in_chunks", poisoned, raising=False)


def test_a_slow_first_step_does_not_shorten_a_timed_run(train, monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def taking_time(step, total, cfg):
        clock.now += 40 if step == 1 else 2
        return 1.0

    monkeypatch.setattr(run_module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(pretrain, "lr_factor", taking_time)
    folder = train(max_minutes=1, save_every=0, save_minutes=0.1, keep_last=0)
    assert metrics(folder, "seconds")[-1] == 60 and RunFolder(folder).checkpoint_steps() == [1, 4, 7, 10, 11]


def test_a_timed_run_resumes_where_its_schedule_stood(train, monkeypatch):
    totals = []

    def two_seconds(step, total, cfg):
        totals.append(total)
        return 1 / (len(totals) != 25)

    monkeypatch.setattr(run_module, "time", SimpleNamespace(perf_counter=lambda: 2.0 * len(totals)))
    monkeypatch.setattr(pretrain, "lr_factor", two_seconds)
    with pytest.raises(ZeroDivisionError):
        train(max_minutes=1)
    train(max_minutes=1)
    assert totals[2:] == [30] * 29


def test_too_little_disk_space_is_refused_before_the_first_step(train, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=500_000))
    with pytest.raises(UserError, match="needs up to.*keep_last"):
        train()
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_running_out_of_memory_names_the_settings_that_help(train):
    with (
        at_step(2, lambda: torch.empty(2**60, dtype=torch.int8)),
        pytest.raises(UserError, match="out of memory.*micro_batch_size"),
    ):
        train()


def test_one_nan_step_is_skipped(train, monkeypatch):
    poison(monkeypatch, {3})
    losses = metrics(train(), "loss")
    assert losses[2] is None and losses[-1] < losses[0]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_nan_steps_in_a_row_stop_the_run_and_keep_the_good_checkpoint(train, tmp_path, monkeypatch, dtype):
    poison(monkeypatch, range(6, 99))
    with pytest.raises(UserError, match="no longer finite at step 10.*step-000004 is intact"):
        train(keep_last=1, dtype=dtype)
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [4]


def test_a_finished_run_says_so_and_a_longer_one_goes_on(train, capsys):
    folder = train(schedule="constant")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    train(schedule="constant")
    assert "is finished" in capsys.readouterr().out and before == {path: path.read_bytes() for path in before}
    train(schedule="constant", max_steps=16)
    assert "from 12 steps to 16 steps" in capsys.readouterr().err
    assert_same_run(folder, train("unbroken", schedule="constant", max_steps=16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 7}, "batch_size=6, not 7.*--overwrite"),
        ({"max_steps": 8}, "12 steps, which cannot shrink to 8.*--overwrite"),
        ({"tokenizer": "char"}, "other data or tokens.*--overwrite"),
    ],
)
def test_another_experiment_in_the_same_folder_is_refused(train, changes, message):
    train()
    with pytest.raises(UserError, match=message):
        train(**changes)


def test_edited_text_is_refused_but_moved_text_and_new_cadence_are_not(train, tmp_path):
    with at_step(7, crash), pytest.raises(RuntimeError):
        train()
    moved = (tmp_path / "short.txt").rename(tmp_path / "moved.txt")
    (tmp_path / "short.txt").write_bytes(moved.read_bytes().replace(b"cat", b"cow", 1))
    with pytest.raises(UserError, match="other data"):
        train()
    assert metrics(train(data=moved, micro_batch_size=2, log_every=3), "step") == [1, 2, 3, 4, 6, 8, 9, 12]


def test_a_run_that_recorded_only_a_sample_of_its_base_goes_on(tmp_path, base_run, chat_file):
    values = TINY_SFT | {"init_from": base_run, "data": chat_file, "out_dir": tmp_path}
    call("sft", **values)
    meta = files.read_json(tmp_path / "training-meta.json")
    meta["base_fingerprint"] = upgrade.sampled_fingerprint(base_run)
    files.write_json(tmp_path / "training-meta.json", meta)
    call("sft", **values | {"max_steps": 9})
    assert metrics(tmp_path, "step") == list(range(1, 10))


def test_changed_code_is_a_warning(train, capsys):
    (train() / "source/model.py").write_text("# as it was")
    folder = train(max_steps=13)
    assert "warning: model.py changed" in capsys.readouterr().err
    assert (folder / "source/model.py").read_text() == "# as it was"


def test_overwrite_removes_only_what_a_run_wrote(train):
    (train() / "notes.txt").write_text("mine")
    folder = train(max_steps=2, dim=16, overwrite=True)
    assert (folder / "notes.txt").read_text() == "mine"
    assert metrics(folder, "step") == [1, 2] and RunFolder(folder).checkpoint_steps() == [2]


@pytest.mark.parametrize("name", ["ckpt.pt", "config.json", "checkpoint-500", "model.safetensors"])
def test_another_tools_folder_is_refused_even_with_overwrite(train, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("theirs")
    with pytest.raises(UserError, match=f"holds {name}"):
        train(overwrite=True)
    assert os.listdir(tmp_path / "run") == [name]


def test_a_second_run_in_one_folder_is_refused(train, tmp_path):
    with manifest.claim(tmp_path / "run", "run"), pytest.raises(UserError, match="another run is writing"):
        train()


def test_the_last_step_and_the_best_model_are_kept(train, monkeypatch):
    scores = iter([3.0, 1.0, 2.0, 1.5])
    monkeypatch.setattr(pretrain, "validate", lambda *args: {"val_loss": next(scores)})
    folder = train(max_steps=10, keep_last=0)
    best = weights_bytes(folder / "checkpoints/step-000008")
    train(max_steps=11, keep_last=1)
    assert RunFolder(folder).checkpoint_steps() == [11] and weights_bytes(folder / "best") == best


def test_a_checkpoint_holds_clean_keys_and_no_pickle(base_run):
    folder = checkpoint.newest_whole(list(base_run.glob("checkpoints/*")))
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    assert all(name.startswith(("model.", "lm_head.")) for name in load_file(folder / "model.safetensors"))
    assert files.read_json(folder / "state.json")["flatlm_format"] == 1
