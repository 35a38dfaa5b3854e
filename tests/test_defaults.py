"""What a user gets without asking: enough steps, recipes that suit other data, no lost work, and old runs as begun."""

import datetime
import importlib
import re
import signal
import subprocess

import pytest
import torch
from helpers import (
    ROOT,
    TINY_RUN,
    TINY_SFT,
    call,
    command,
    crash_at,
    last_json,
    raw_text,
    rows_of,
    weights_bytes,
    write_rows,
)

import pretrain
import sft
from common import cli, files
from common.console import UserError
from common.parallel import World
from common.recipes import arithmetic
from common.rl.rollouts import Prompts
from common.schedule import warmup_steps
from common.tables.rows import validation_of


def settings_of(recipe):
    """Those of the script that the manual's table of recipes names."""
    for line in (ROOT / "docs/runs.md").read_text(encoding="utf-8").splitlines():
        if line.startswith("|") and recipe in (names := re.findall(r"`(\w+)`", line.split("|")[1])):
            scripts = re.findall(r"`(\w+)\.py`", line.split("|")[2]) or ["sft"]
            return importlib.import_module(scripts[names.index(recipe) % len(scripts)]).Settings
    raise LookupError(recipe)


RECIPES = sorted(path.stem for path in ROOT.glob("config/*.py"))


def questions(path, count, field="question"):
    return write_rows(path, [{field: f"the cat sees {number}", "answer": "us."} for number in range(count)])


def mark_as_release_0_2(folder):
    meta = files.read_json(folder / "training-meta.json")
    meta["settings"]["use_splits"] = True
    del meta["settings"]["quotes"]
    files.write_json(folder / "training-meta.json", meta)


@pytest.mark.parametrize(
    ("rows", "length", "steps"),
    [
        (100, {}, 60),
        (850, {}, 100),
        (100, {"epochs": 2}, 10),
        (100, {"max_steps": 7}, 7),
        (100, {"min_steps": 0}, 10),
        (100, {"epochs": 1, "min_steps": 9}, 9),
    ],
)
def test_few_rows_get_enough_steps_and_a_given_length_is_exact(base_run, tmp_path, capsys, rows, length, steps):
    options = {"init_from": base_run, "data": questions(tmp_path / "rows.jsonl", rows), "dry_run": True}
    (config := tmp_path / "mine.py").write_text("".join(f"{name} = {value}\n" for name, value in length.items()))
    call("sft", **options, **length)
    call("sft", config, **options)
    assert capsys.readouterr().out.count(f"training:  {steps} steps") == 2


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_suits_other_data_and_saves_by_the_clock(recipe):
    cfg = cli.read(settings_of(recipe), [f"config/{recipe}.py", "--data=mine", "--init_from=base"])
    assert not getattr(cfg, "system", None)
    assert 0 < cfg.save_minutes <= 15
    for examples in (100, 3000, 1_000_000):
        if steps := cfg.total_steps(examples):
            assert warmup_steps(steps, cfg) <= max(1, steps / 4)


@pytest.mark.parametrize("recipe", ["support", "sft_smollm2", "vision", "qlora_8gb"])
def test_a_chat_recipe_on_a_hundred_rows_can_learn_and_be_judged(base_run, tmp_path, capsys, recipe):
    plain = {
        "init_from": base_run,
        "vision_tower": None,
        "image_tokens": None,
        "quantize": None,
        "offload": False,
        "device": "cpu",
    }
    call("sft", f"config/{recipe}.py", **plain, data=questions(tmp_path / "rows.jsonl", 100), dry_run=True)
    printed = capsys.readouterr().out
    assert "80 examples to train on, 20 to validate on" in printed
    assert int(re.search(r"training:  (\d+) steps", printed)[1]) >= 30


@pytest.mark.parametrize("recipe", ["grpo", "ppo", "on_policy"])
def test_a_reward_recipe_validates_on_sums_that_no_stage_has_seen_or_on_the_users_own_rows(bpe, tmp_path, recipe):
    def held_out(*flags):
        cfg = cli.read(settings_of(recipe), [f"config/{recipe}.py", f"--out_dir={tmp_path}", *flags])
        return {row["prompt"] for row in Prompts(cfg, bpe, World(torch.device("cpu"))).held_out_rows()}

    pretrained = {row.value["text"][:8] for row in rows_of(arithmetic.worked_examples())}
    assert pretrained == {row["prompt"] for row in arithmetic.training_problems()}
    sums = held_out()
    assert len(sums) == 1000 and not sums & pretrained
    own = held_out(f"--data={questions(tmp_path / 'mine.jsonl', 50, 'prompt')}")
    assert len(own) == 10 and not own & sums


def test_a_share_to_hold_out_is_refused_where_the_rows_come_with_their_own():
    with pytest.raises(UserError, match="--val_fraction=0.5 cannot be honoured"):
        validation_of(cli.read(settings_of("grpo"), ["config/grpo.py", "--val_fraction=0.5"]))
    assert validation_of(cli.read(settings_of("grpo"), ["config/grpo.py", "--val_fraction=0"])) is None


@pytest.mark.parametrize("script", ["pretrain", "sft"])
def test_typed_flags_that_could_do_nothing_are_refused(script, chat_run, text_file, tmp_path):
    options = TINY_RUN | {"data": text_file, "out_dir": tmp_path / "run"}
    val_data = questions(tmp_path / "other.jsonl", 4, "prompt")
    if script == "sft":
        options = TINY_SFT | {"init_from": chat_run, "out_dir": tmp_path / "run"}
        options["data"] = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}", "response": "us"} for n in range(9)])
    with pytest.raises(UserError, match="--val_fraction=0.3 cannot be honoured, because val_data"):
        call(script, **options | {"val_data": val_data, "val_fraction": 0.3})
    with pytest.raises(UserError, match="--patience=50 cannot be honoured.*too rarely"):
        call(script, **options | {"patience": 50, "val_fraction": 0.3})


def test_a_run_of_release_0_2_keeps_the_length_system_prompt_and_warm_up_that_were_defaults(
    base_run, tmp_path, text_file
):
    tuning = {"init_from": base_run, "data": questions(tmp_path / "rows.jsonl", 50), "save_every": 2}
    pretraining = {name: value for name, value in TINY_RUN.items() if name != "warmup_steps"} | {"data": text_file}
    for script, recipe, options, former in (
        (sft, "config/support.py", tuning, {"epochs": 1, "system": "the sea!", "val_fraction": 0.1}),
        (pretrain, "config/laptop.py", pretraining | {"max_new_tokens": 1}, {"warmup_steps": 50}),
    ):
        whole, old = (tmp_path / script.__name__ / name for name in ("whole", "old"))
        call(script.__name__, recipe, **options, **former, out_dir=whole)
        with crash_at(script, 5):
            call(script.__name__, recipe, **options, **former, out_dir=old)
        mark_as_release_0_2(old)
        call(script.__name__, recipe, **options, out_dir=old)
        assert weights_bytes(old) == weights_bytes(whole)


def test_a_run_of_release_0_2_reads_its_workbook_as_it_began(base_run, tmp_path):
    # Each answer, its format, and what that release made of it.
    cells = [(1234.5, '"$"#,##0.00', "1234.5"), (0.155, "0%", "15.5%"), (7, "000", "007"), (1.5, "# ?/?", "1.5")]
    cells += [(datetime.time(9, 30), "hh:mm", "09:30:00"), ("merged", "@", "merged"), (None, "@", "")]
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["question", "answer"])
    for number, (value, number_format, _) in enumerate(cells):
        book.active.append([f"us {number}", value])
        book.active.cell(number + 2, 2).number_format = number_format
    book.active.merge_cells("B7:B8")
    book.save(tmp_path / "a.xlsx")
    rows = [{"question": f"us {number}", "answer": text} for number, (_, _, text) in enumerate(cells)]
    options = TINY_SFT | {"init_from": base_run, "data": write_rows(tmp_path / "as_read.jsonl", rows)}
    call("sft", **options, out_dir=tmp_path / "whole")
    with crash_at(sft, 6):
        call("sft", **options, out_dir=tmp_path / "old")
    mark_as_release_0_2(tmp_path / "old")
    options["data"] = tmp_path / "a.xlsx"
    call("sft", **options, out_dir=tmp_path / "old")
    assert weights_bytes(tmp_path / "old") == weights_bytes(tmp_path / "whole")


def test_pretraining_keeps_the_two_readings_of_a_workbook_apart(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active["A1"], book.active["A2"] = "text", 1.5
    book.active["A2"].number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    old, new = (raw_text(tmp_path / "a.xlsx", 0.0, use_splits=x) for x in ("0.2", True))
    assert [piece.text for text in (old, new) for piece in text.pieces()] == ["1.5", "1.50"] and old.key != new.key


def signal_at(folder, step, name):
    path = folder / "stop.py"
    path.write_text(f"import signal\ndef report(row):\n  if row['step'] == {step}: signal.raise_signal(signal.{name})")
    return path


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no SIGHUP")
def test_a_closed_terminal_saves_the_run(tmp_path, text_file, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    options = TINY_RUN | {"data": text_file, "save_every": 0, "out_dir": tmp_path / "run"}
    with pytest.raises(SystemExit) as stop:
        call("pretrain", signal_at(tmp_path, 5, "SIGHUP"), **options)
    (checkpoint,) = (tmp_path / "run/checkpoints").glob("step-*")
    assert stop.value.code == 128 + signal.SIGHUP and checkpoint.name in ("step-000005", "step-000006")


def test_a_run_that_was_extended_and_stopped_is_scored_by_its_newest_checkpoint(tmp_path, text_file, capsys):
    def loss(model):
        call("eval", init_from=model)
        return last_json(capsys)["loss"]

    options = TINY_RUN | {"data": text_file, "out_dir": tmp_path / "run"}
    call("pretrain", **options | {"max_steps": 2})
    finished = loss(tmp_path / "run")
    with crash_at(pretrain, 10):
        call("pretrain", **options)
    assert loss(tmp_path / "run") == loss(tmp_path / "run/checkpoints/step-000008") < finished


def test_a_run_that_diverges_in_its_last_steps_does_not_finish(base_run, chat_file, tmp_path):
    with pytest.raises(UserError, match="no longer finite"):
        call("sft", init_from=base_run, data=chat_file, max_steps=4, lr=1e30, val_fraction=0, out_dir=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_failed_write_of_tokens_names_its_folder(tmp_path, text_file):
    resource = pytest.importorskip("resource")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    line = command("prepare_data", data=text_file, tokenizer="char", out_dir=tmp_path / "tokens")
    result = subprocess.run(line, capture_output=True, encoding="utf-8", preexec_fn=limit_files)
    assert result.returncode == 1 and str(tmp_path / "tokens") in result.stderr.splitlines()[-1]
