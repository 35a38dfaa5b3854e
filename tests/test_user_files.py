"""No command removes or replaces a file that flatlm did not write, or one that the command itself reads."""

import random
import shutil
import subprocess

import pytest
import stages
from helpers import TINY_RUN, TINY_SFT, call, crash_at, metrics, weights_bytes

import pretrain
from common import files, hf, upgrade
from common.console import UserError

SHORT = TINY_RUN | {"max_steps": 4, "save_every": 2, "eval_every": 2}
FOLDERS = ["", "best", "final", "source", "source/common", "tensorboard", "adapter", "critic", "checkpoints"]
FOLDERS += ["checkpoints/step-000001", "checkpoints/step-000002", "checkpoints/step-000009", "checkpoints/keep"]
FOLDERS += [
    ".best.old",
    ".best.new",
    ".git.old",
    ".final.trash",
    ".best.flatlm.new/new",
    "checkpoints/.step-000002.new",
]
HARMLESS = ["notes.txt", ".env.new", ".env.old", ".a.trash", ".metrics.jsonl.new", "mine.py", "events.out.tfevents.1"]
OURS = ["config.json", "model.safetensors", "model-00001-of-00002.safetensors", "tokenizer.json", "state.json"]
OURS += ["score.json", "reference.safetensors", "vision.json", "model.py", "meta.json", "train.bin", "log.txt"]


def scatter(folder, rng, names, count):
    """Files of the user's, wherever there is room for them. Gives each one's content."""
    written = {}
    for _ in range(count):
        path = folder / rng.choice(FOLDERS) / rng.choice(names)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            written[path] = rng.randbytes(8).hex()
            path.write_text(written[path])
    return written


def assert_intact(written):
    assert {path: path.read_text() for path in written if path.exists()} == written


def kept(folder, written):
    """Where the user's files are now. Each is in its place, or under the same name in a folder replaced-N/."""
    now = {}
    for path, content in written.items():
        places = [path, *(aside / path.relative_to(folder) for aside in folder.glob("replaced-*"))]
        (place,) = [place for place in places if place.is_file() and place.read_bytes() == content.encode()]
        now[place] = content
    return now


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    return stages.Stages(request, tmp_path_factory)


@pytest.mark.parametrize("name", ["dense", "lora", "vision", "dpo", "grpo", "ppo", "t5"])
def test_scattered_files_survive_a_restart_and_an_overwrite(jobs, tmp_path, name):
    rng, run = random.Random(name), {"device": "cpu", "out_dir": tmp_path, "save_every": 1, "keep_last": 1}
    run |= {"tensorboard": name == "dense", "final_folder": name in ("dpo", "t5")}
    hidden = tmp_path / ".git.old/HEAD"
    hidden.parent.mkdir()
    hidden.write_text("mine")
    written = {hidden: "mine"}
    for changes in ({}, {"max_steps": 3}, {"overwrite": True}):
        jobs.run(name, **run | changes)
        assert metrics(tmp_path, "step")[-1] == changes.get("max_steps", 2)
        assert_intact(written)
        written |= scatter(tmp_path, rng, HARMLESS, 25)
    for changes in ({"max_steps": 3}, {"overwrite": True}):  # a file under one of our names may be in the way
        written |= scatter(tmp_path, rng, OURS, 4)
        jobs.run(name, **run | changes)
        assert metrics(tmp_path, "step")[-1] == changes.get("max_steps", 2)
        written = kept(tmp_path, written)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, text_file):
    """The fingerprint of a run that was extended from four steps to six."""
    folder = tmp_path_factory.mktemp("undisturbed")
    for steps in (4, 6):
        call("pretrain", **SHORT | {"max_steps": steps}, data=text_file, out_dir=folder)
    return hf.find(str(folder)).fingerprint


@pytest.mark.parametrize("seed", range(8))
def test_files_under_our_names_are_moved_aside_and_the_run_is_the_same(tmp_path, text_file, undisturbed, seed):
    rng = random.Random(seed)
    written = scatter(tmp_path, rng, HARMLESS + ["log.txt", "model.py", "score.json", "state.json"], 6)
    for changes in ({}, {"max_steps": 6}, {"overwrite": True}, {"max_steps": 6}):
        call("pretrain", **SHORT | changes, data=text_file, out_dir=tmp_path)
        assert metrics(tmp_path, "step") == list(range(1, changes.get("max_steps", 4) + 1))
        written = kept(tmp_path, written)
        if changes == {"max_steps": 6}:
            assert hf.find(str(tmp_path)).fingerprint == undisturbed
        written |= scatter(tmp_path, rng, OURS + HARMLESS, 6)


def test_an_edited_result_is_moved_aside_and_an_untouched_one_is_replaced(tmp_path, text_file, capsys):
    call("pretrain", **SHORT, data=text_file, out_dir=tmp_path, tensorboard=True)
    edited = {tmp_path / name: "mine" for name in ("generation_config.json", "source/model.py")}
    for path, content in edited.items():
        path.write_text(content)
    call("pretrain", **SHORT, data=text_file, out_dir=tmp_path, overwrite=True)
    assert snapshot(tmp_path / "replaced-1").keys() == kept(tmp_path, edited).keys()
    assert "moved generation_config.json, source/model.py to" in capsys.readouterr().err
    assert not (tmp_path / "replaced-2").exists() and not (tmp_path / "tensorboard").exists()


@pytest.mark.parametrize("own_lines", ["", "secret.txt"])
def test_git_sends_the_model_and_nothing_private(tmp_path, base_run, chat_file, own_lines):
    (config := tmp_path / "mine.py").write_text("_key = 'secret'")
    (run := tmp_path / "run").mkdir()
    if own_lines:
        (run / ".gitignore").write_text(own_lines)
        (run / "secret.txt").write_text("secret")
    call("sft", config, **TINY_SFT, init_from=base_run, data=chat_file, out_dir=run)
    call("generate", init_from=run, data=chat_file, out=run / "answers.jsonl", max_new_tokens=1)
    subprocess.run(["git", "init", "-q"], cwd=run, check=True)
    sent = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=run, text=True).split()
    model = {path.name for path in (run / "best").iterdir()} - {"score.json"}
    assert set(sent) == model | {".gitignore"}


@pytest.mark.parametrize("seed", range(4))
def test_scattered_files_survive_preparing_exporting_and_plotting(tmp_path, text_file, base_run, seed):
    rng = random.Random(seed)
    written = scatter(tmp_path, rng, HARMLESS + [".model.gguf.new", ".plot.png.new", ".meta.json.new"], 60)
    for _ in range(2):
        call("prepare_data", data=text_file, out_dir=tmp_path, vocab_size=300, overwrite=True)
        call("export", init_from=base_run, out=tmp_path / "model.gguf")
        call("plot", runs=base_run, out=tmp_path / "plot.png", figures="loss")
        assert_intact(written)


@pytest.mark.parametrize("name", ["model.gguf", "model.Modelfile", "plot.png"])
def test_an_output_does_not_replace_a_file_of_the_users(tmp_path, base_run, name):
    (tmp_path / name).write_text("mine")
    call("export", init_from=base_run, out=tmp_path / "model.gguf")
    call("plot", runs=base_run, out=tmp_path / "plot.png", figures="loss")
    assert (tmp_path / "replaced-1" / name).read_text() == "mine"


def test_a_rates_file_does_not_replace_a_file_of_the_users(tmp_path, text_file):
    (tmp_path / "rates.jsonl").write_text("mine")
    call("pretrain", **SHORT, data=text_file, dry_run=True, rates_file=tmp_path / "rates.jsonl")
    assert [path.read_text() for path in tmp_path.glob("replaced-*/rates.jsonl")] == ["mine"]


def test_an_edited_modelfile_is_kept(tmp_path, base_run):
    call("export", init_from=base_run, out=tmp_path / "a.gguf")
    edited = "PARAMETER seed 1\n" + (tmp_path / "a.Modelfile").read_text()
    (tmp_path / "a.Modelfile").write_text(edited)
    call("export", init_from=base_run, out=tmp_path / "a.gguf")
    assert [path.read_text() for path in tmp_path.glob("replaced-*/*")] == [edited]


def test_another_tools_token_files_are_moved_aside(tmp_path, text_file):
    (tmp_path / "train.bin").write_text("mine")
    call("prepare_data", data=text_file, out_dir=tmp_path, vocab_size=300, overwrite=True)
    assert (tmp_path / "replaced-1/train.bin").read_text() == "mine"


@pytest.mark.parametrize(
    "reads",
    [
        {"teacher": "run/best"},
        {"teacher": "link"},
        {"init_from": "run/checkpoints/step-000004"},
        {"tokenizer": "run"},
        {"data": "run/log.txt"},
        {"data": "r*/source/*.py"},
        {"val_data": "run/source/model.py", "val_fraction": 0},
    ],
    ids=str,
)
def test_overwrite_refuses_to_remove_what_the_command_reads(tmp_path, text_file, monkeypatch, reads):
    monkeypatch.chdir(tmp_path)
    call("pretrain", **SHORT, data=text_file, out_dir="run")
    (tmp_path / "link").symlink_to(tmp_path / "run/best")
    before = snapshot(tmp_path / "run")
    with pytest.raises(UserError, match="would take in"):
        call("pretrain", **SHORT | {"data": text_file} | reads, out_dir="run", overwrite=True)
    assert snapshot(tmp_path / "run") == before


def test_the_folder_of_the_text_is_refused_as_out_dir(tmp_path, text_file):
    shutil.copy(text_file, tmp_path)
    with pytest.raises(UserError, match="holds the text"):
        call("pretrain", **SHORT, data=tmp_path, out_dir=tmp_path)


def test_overwrite_gets_past_a_damaged_record(tmp_path, text_file):
    call("pretrain", **SHORT, data=text_file, out_dir=tmp_path)
    (tmp_path / "training-meta.json").write_text('{"flatlm_for')
    with pytest.raises(UserError, match="damaged.*--overwrite"):
        call("pretrain", **SHORT, data=text_file, out_dir=tmp_path)
    call("pretrain", **SHORT | {"max_steps": 2}, data=text_file, out_dir=tmp_path, overwrite=True)
    assert metrics(tmp_path, "step") == [1, 2]


def test_a_run_without_a_list_of_its_files_resumes_and_is_overwritten_safely(tmp_path, text_file):
    run = SHORT | {"data": text_file, "max_steps": 6, "keep_last": 1}
    call("pretrain", **run, out_dir=tmp_path / "whole")
    folder = tmp_path / "old"
    with crash_at(pretrain, 5):
        call("pretrain", **run, out_dir=folder)
    written = scatter(folder, random.Random(0), HARMLESS, 60)
    copy = shutil.copytree(folder / "checkpoints/step-000004", folder / "checkpoints/copy")
    for changes in ({}, {"overwrite": True}):
        (folder / ".flatlm-run.json").unlink()
        for model in (folder, folder / "best"):  # the first release wrote no index for a single file
            (model / "model.safetensors.index.json").unlink(missing_ok=True)
        call("pretrain", **run | changes, out_dir=folder)
        assert weights_bytes(folder) == weights_bytes(tmp_path / "whole")
        assert not (folder / "checkpoints/step-000004/state.json").exists() and (copy / "state.json").exists()
        assert_intact(written)
    assert any(folder.glob("replaced-*/source/model.py"))  # nothing tells whether the user has edited it


def test_a_change_that_a_kill_cut_short_in_format_2_is_finished(tmp_path, text_file):
    call("pretrain", **SHORT, data=text_file, out_dir=tmp_path)
    best, ledger = snapshot(tmp_path / "best"), files.read_json(tmp_path / ".flatlm-run.json")
    draft = files.make_draft(tmp_path / "best")
    new = {name: digest for name, digest in ledger["files"].items() if name.startswith("best/")}
    for name in ("config.json", "score.json"):
        (tmp_path / "best" / name).rename(draft / name)
    pending = {"stale": list(new), "new": new, "draft": ".best.flatlm.new/new", "folder": "best"}
    files.write_json(tmp_path / ".flatlm-run.json", ledger | {"mark": ".0123", "pending": pending})
    call("pretrain", **SHORT, data=text_file, out_dir=tmp_path)
    assert snapshot(tmp_path / "best") == best and not draft.parent.exists()


@pytest.mark.parametrize("recorded", ["fingerprint", "sampled_fingerprint"])
def test_a_run_does_not_go_on_over_another_tune_of_its_base(tmp_path, base_run, chat_file, recorded):
    run = TINY_SFT | {"data": chat_file, "lora_rank": 2, "max_steps": 2}
    for name, lr in (("one", 0.01), ("other", 0.02)):
        call("sft", **run, init_from=base_run, lora_targets="q_proj", lr=lr, out_dir=tmp_path / name)
    call("sft", **run, init_from=tmp_path / "one", out_dir=tmp_path / "run")
    meta = files.read_json(tmp_path / "run/training-meta.json")
    if recorded == "sampled_fingerprint":
        meta["base_fingerprint"] = upgrade.sampled_fingerprint(tmp_path / "one")
    files.write_json(tmp_path / "run/training-meta.json", meta)
    with pytest.raises(UserError, match="holds a run with init_from"):
        call("sft", **run | {"max_steps": 3}, init_from=tmp_path / "other", out_dir=tmp_path / "run")


def test_a_run_does_not_go_on_with_another_teacher(tmp_path, base_run, text_file):
    teacher = shutil.copytree(base_run / "best", tmp_path / "teacher")
    run = SHORT | {"data": text_file, "teacher": teacher, "out_dir": tmp_path / "run"}
    call("pretrain", **run)
    model, tokenizer = hf.load(str(teacher), "cpu")
    model.lm_head.weight.data[-1, -1] += 1
    hf.save(teacher, model, tokenizer)
    with pytest.raises(UserError, match="another teacher"):
        call("pretrain", **run | {"max_steps": 6})
