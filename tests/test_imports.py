"""Imports run one way, and pretraining needs none of the features."""

import ast
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, TINY_RUN, call, flags, weights_bytes

CORE = [ROOT / "pretrain.py", ROOT / "dataset.py", *sorted(ROOT.glob("common/*.py"))]
FEATURES = [path.parent for path in sorted(ROOT.glob("common/*/__init__.py"))]
OTHER_MODELS = {path.stem for path in ROOT.glob("model_*.py")}
SCRIPTS = {path.stem for path in ROOT.glob("*.py")} - OTHER_MODELS - {"model", "dataset"}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def tree(path):
    return ast.parse(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("path", CORE, ids=lambda path: path.name)
def test_the_core_reaches_a_feature_only_inside_a_function(path):
    banned = (*(f"common.{folder.name}." for folder in FEATURES), *(f"{name}." for name in OTHER_MODELS))
    assert [name for name in imported(tree(path).body) if f"{name}.".startswith(banned)] == []


def test_nothing_shared_imports_a_script_and_the_model_imports_only_torch():
    for path in ROOT.glob("common/**/*.py"):
        assert not SCRIPTS & {name.partition(".")[0] for name in imported(ast.walk(tree(path)))}, path
    packages = {name.partition(".")[0] for name in imported(ast.walk(tree(ROOT / "model.py")))}
    assert packages - sys.stdlib_module_names == {"torch"}


def test_pretraining_resumes_and_samples_without_any_feature(tmp_path, text_file):
    (tmp_path / "common").mkdir()
    for path in [*CORE, ROOT / "model.py"]:
        shutil.copy(path, tmp_path / path.relative_to(ROOT))
    run = TINY_RUN | {"data": text_file, "sampled_softmax": 1, "bigram_init": True, "schedule": "constant"}
    run |= {"sample_prompts": ["the"], "max_new_tokens": 4, "cache_dir": tmp_path / "cache"}
    for steps in (4, 12):
        command = [sys.executable, "pretrain.py", *flags(**run | {"max_steps": steps}, out_dir="run")]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stderr
    assert "resuming from" in result.stdout and "--- sample ---\nthe" in result.stdout
    call("pretrain", **run, out_dir=tmp_path / "whole")
    assert weights_bytes(tmp_path / "run") == weights_bytes(tmp_path / "whole")
