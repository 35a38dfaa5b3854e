"""The one mechanism that decides which files are flatlm's to replace."""

import itertools
import shutil
from pathlib import Path

import pytest

from common import manifest
from common.console import UserError


def contents(folder):
    visible = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_text() for path in visible}


def write_one(path, text):
    with manifest.new_file(path) as draft:
        draft.write_text(text)


def write_set(folder, texts):
    with manifest.claim(folder, "data") as listed, listed.new_files(folder / "set", "done", listed.files()) as draft:
        for name, text in texts.items():
            (draft / name).write_text(text)


def test_a_file_replaces_only_its_own_unchanged_forerunner(tmp_path, capsys):
    (out := tmp_path / "out.txt").write_text("mine")
    write_one(out, "first")
    write_one(out, "x" * 3_000_000)
    out.write_text(edited := "x" * 20_000 + "y" + "x" * 2_979_999)
    write_one(out, "third")
    assert contents(tmp_path) == {"out.txt": "third", "replaced-1/out.txt": "mine", "replaced-2/out.txt": edited}
    assert capsys.readouterr().err.count("moved out.txt to") == 2


def test_nothing_is_written_through_a_link(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/done").write_text("mine")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/set").symlink_to(tmp_path / "mine")
    (tmp_path / "out/one").symlink_to(tmp_path / "mine/done")
    write_set(tmp_path / "out", {"done": "new"})
    write_one(tmp_path / "out/one", "new")
    assert contents(tmp_path / "mine") == {"done": "mine"}
    assert (tmp_path / "out/set/done").read_text() == (tmp_path / "out/one").read_text() == "new"


def test_a_failed_write_names_its_path_and_keeps_the_old_file(tmp_path):
    write_one(tmp_path / "out.txt", "old")
    with pytest.raises(OSError, match="No space.*out.txt"), manifest.new_file(tmp_path / "out.txt") as draft:
        draft.write_text("half")
        raise OSError(28, "No space left on device")
    assert contents(tmp_path) == {"out.txt": "old"}


def test_a_kill_at_any_moment_leaves_the_old_set_or_the_new(tmp_path, monkeypatch):
    old, new, count = {"a": "1", "b": "1", "done": "1"}, {"a": "2", "c": "2", "done": "2"}, itertools.count()
    write_set(tmp_path / "live", old)
    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            function = getattr(Path, name)

            def copy_first(path, *args, original=function, **kwargs):
                shutil.copytree(tmp_path / "live", tmp_path / f"killed-{next(count)}")
                return original(path, *args, **kwargs)

            patch.setattr(Path, name, copy_first)
        write_set(tmp_path / "live", new)
    outcomes = []
    for folder in tmp_path.glob("killed-*"):
        assert not (folder / "set/done").exists() or contents(folder / "set") in (old, new)
        with manifest.claim(folder, "data") as listed:
            outcomes.append(contents(folder / "set"))
            assert len(listed.files()) == len(contents(folder)) == 3
    assert old in outcomes and new in outcomes and all(outcome in (old, new) for outcome in outcomes)


@pytest.mark.parametrize("name", ["d/out.jsonl", "d", "d/*.jsonl", "**/*.jsonl", "link", "links", ["a", "./d/../d"]])
def test_an_output_that_is_an_input_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("links").mkdir()
    write_one(Path("d/out.jsonl"), "rows")
    for link in ("link", "links/rows.jsonl"):
        Path(link).symlink_to(tmp_path / "d/out.jsonl")
    manifest.refuse_inputs([Path("e/out.csv")], {"data": name, "val_data": None})
    with pytest.raises(UserError, match="data=.* would take in"):
        manifest.refuse_inputs([Path("d/out.jsonl")], {"data": name})
