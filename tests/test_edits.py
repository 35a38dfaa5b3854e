"""The edits that the manual shows, applied as they are printed."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, TINY_RUN, call, flags, metrics

SECTIONS = (ROOT / "docs/make-it-yours.md").read_text(encoding="utf-8").split("\n## ")[1:]


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_an_edit_changes_the_run_and_still_learns(tmp_path, text_file, section):
    shutil.copytree(ROOT / "common", tmp_path / "common")
    for script in ROOT.glob("*.py"):
        shutil.copy(script, tmp_path)
    path = tmp_path / re.search(r"in `([\w/]+\.py)`", section)[1]
    for diff in re.findall(r"```diff\n(.*?)```", section, flags=re.DOTALL):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
        assert (source := path.read_text(encoding="utf-8")).count(old) == 1
        path.write_text(source.replace(old, new), encoding="utf-8")
    run = flags(**TINY_RUN, data=text_file, out_dir="edited") + re.findall(r"`(--optimizer=\w+)`", section)
    subprocess.run([sys.executable, "pretrain.py", *run], cwd=tmp_path, check=True, capture_output=True)
    call("pretrain", **TINY_RUN, data=text_file, out_dir=tmp_path / "plain")
    edited, plain = (metrics(tmp_path / name, "val_loss") for name in ("edited", "plain"))
    assert edited != plain and edited[-1] < edited[0]
