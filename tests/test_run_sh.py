"""run.sh, in a copy of the tree whose .venv leads to the Python of the tests."""

import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, metrics

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs bash")


@pytest.fixture
def run_sh(tmp_path):
    root = shutil.copytree(ROOT, tmp_path / "mon dépôt", ignore=shutil.ignore_patterns(".*", "out", "data", "build"))
    (python := root / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    for name in ("pyvenv.cfg", "installed-parquet", "installed-parquet,plot,gguf"):
        shutil.copyfile(root / "pyproject.toml", root / ".venv" / name)

    def run(*arguments, status=0):
        result = subprocess.run(["bash", root / "run.sh", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


def test_the_main_job_takes_settings(run_sh, tmp_path, text_file):
    run_sh(f"--data={text_file}", "--max_steps=2", "--out_dir=my run")
    assert metrics(tmp_path / "my run", "step") == [2]


def test_all_goes_from_text_to_a_report_and_does_nothing_twice(run_sh, tmp_path, text_file, chat_file):
    assert "does not know '--texts=x'" in run_sh("all", "--texts=x", status=2)
    flags = [f"--text={text_file}", f"--chats={chat_file}", "--minutes=0.02", "--out_dir=mes données"]
    run_sh("all", *flags)
    out = tmp_path / "mes données"
    report = (out / "report.md").read_text(encoding="utf-8")
    assert "> the cat" in report and "final val_bpb" in report
    assert (out / "chat.gguf").read_bytes().startswith(b"GGUF") and (out / "chat.png").exists()
    assert run_sh("all", *flags).count("is finished") == 2
