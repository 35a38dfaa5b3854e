"""What Windows does differently, imitated: 32-bit integers, files that others hold, and legacy code pages."""

import collections
import functools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT

from common import files, manifest, tensors
from common.batching import stack


def test_targets_are_int64_where_numpy_defaults_to_int32(monkeypatch):
    monkeypatch.setattr(np, "full", functools.partial(np.full, dtype=np.int32))
    batch = stack([(np.arange(5), np.arange(5))], torch.device("cpu"))
    assert batch.inputs.dtype == batch.targets.dtype == torch.int64


def hold_files(monkeypatch, refusals):
    """Refuse each rename and delete this many times. Gives the list of the pauses that are then made."""
    tries, pauses = collections.Counter(), []

    def held(action, path, *rest, **options):
        key = (action, str(path))
        tries[key] += 1
        if tries[key] % (refusals + 1):
            raise PermissionError(13, "used by another process", str(path))
        return action(path, *rest, **options)

    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, functools.partial(held, getattr(os, name)))
    monkeypatch.setattr(files.time, "sleep", pauses.append)
    return pauses


def test_saving_outlasts_a_scanner_that_holds_every_file(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        hold_files(patch, refusals=1)
        listed = manifest.Manifest(tmp_path, "run")
        for value in (1.0, 2.0):  # the second round replaces what the first wrote
            weights = [("a", torch.full((4,), value)), ("b", torch.zeros(4))]
            files.write_json(tmp_path / "note.json", value)
            with files.new_folder(tmp_path / f"new-{value}") as draft:
                tensors.save(draft, "model", weights)
            with listed.new_files(tmp_path / "run", "model.safetensors.index.json") as draft:
                tensors.save(draft, "model", weights, limit=16)
        files.make_draft(tmp_path / "lost")
        files.recover(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        ".flatlm-run.json",
        "new-1.0",
        "new-2.0",
        "note.json",
        "run",
    ]
    assert files.read_json(tmp_path / "note.json") == 2
    for folder in ("new-2.0", "run"):
        assert tensors.read(tensors.index(tmp_path / folder, "model")["a"], "a").tolist() == [2] * 4


def test_a_file_that_stays_held_fails_within_seconds_and_keeps_its_content(tmp_path, monkeypatch):
    files.write_text(tmp_path / "note", "old")
    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        pauses = hold_files(patch, refusals=1000)
        files.write_text(tmp_path / "note", "new")
    assert 1 < sum(pauses) < 10
    assert (tmp_path / "note").read_text() == "old"


def test_pipes_carry_utf8_under_a_legacy_code_page():
    script = """
import sys
from common import cli, settings
def main(cfg):
    line = input()
    print(line, len(line))
    print(line, file=sys.stderr)
cli.launch(main, settings.BaseSettings)
"""
    options = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "capture_output": True, "encoding": "utf-8"}
    result = subprocess.run([sys.executable, "-c", script], input="小明\n", cwd=ROOT, **options)
    assert (result.stdout, result.stderr) == ("小明 2\n", "小明\n")
