"""sweep.py, and whether its verdict can be trusted."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, TINY_RUN, flags, metrics

import sweep
from common.console import UserError
from common.evals import comparison, sweeps

RUN = TINY_RUN | {"max_steps": 30, "eval_every": 0, "save_every": 0, "log_every": 0, "check_model": False}


def test_pairing_takes_out_what_a_seed_does_to_both_sides():
    base, edit = [3.0, 4.0, 5.0], [2.9, 3.8, 4.7]
    paired, apart = (comparison.t_test(edit, base, is_paired) for is_paired in (True, False))
    assert paired.p == pytest.approx(1 - (12 / 14) ** 0.5)  # t^2 = 12, at two degrees of freedom
    assert apart.p > 0.8 and paired.mean == pytest.approx(-0.2)


class Simulated:
    """A point of the grid whose scores are noise around `mean`."""

    def __init__(self, random, mean):
        self.scores, self.name, self.settings = random.normal(mean, 1, 6), "", {}

    def runs(self, seeds):
        rows = ([{"step": 1, "val_loss": self.scores[seed]}] for seed in seeds)
        return [comparison.Curves("", one, {"data": "", "seed": seed}) for one, seed in zip(rows, seeds, strict=True)]


@pytest.mark.parametrize(("gain", "low", "high"), [(0, 0, 0.05), (10, 0.9, 1)])
def test_equal_sides_are_seldom_called_different_though_one_chooses_among_more_rates(monkeypatch, gain, low, high):
    random, verdicts = np.random.RandomState(0), []
    monkeypatch.setattr(sweeps, "say", lambda text: None)
    for _ in range(1000):
        sides = [[Simulated(random, 0) for _ in range(2)], [Simulated(random, -gain) for _ in range(8)]]
        best = [sweeps.best_of(points, range(3), "val_loss") for points in sides]
        verdicts.append(sweeps.verdict(best[1], best[0], sweeps.fresh(range(3), sides), "val_loss")["verdict"])
    assert low <= 1 - verdicts.count("unclear") / 1000 <= high and (not gain or "worse" not in verdicts)


def test_a_grid_runs_marks_what_diverged_and_is_continued(text_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sweep.signal, "signal", lambda *_: None)
    data = shutil.copy(text_file, tmp_path / "text.txt")
    words = ["pretrain.py", *flags(**RUN, data=data), "--seeds=1", f"--out_dir={tmp_path / 'out'}"]
    with pytest.raises(UserError, match="unknown setting 'lrr'"):
        sweep.main([*words, "--vary", "lrr=1"])
    sweep.main([*words, "--vary", "lr=0.02,1e4"])
    capsys.readouterr()
    sweep.main([*words, "--vary", "lr=0.001,0.02,1e4"])
    said = capsys.readouterr()
    assert said.err.count("seed 0:") == 1 and "| lr=1e4 | 1 diverged |" in said.out
    result = json.loads(said.out.splitlines()[-1])
    assert (result["best"], result["at_edge"]) == ({"lr": "0.02"}, [])
    with (tmp_path / "out/sweep.csv").open() as file:
        _, best, _ = csv.DictReader(file)
    assert float(best["val_loss"]) == metrics(tmp_path / best["folder"], "val_loss")[-1]
    assert float(best["tokens"]) == 30 * 6 * 32 and float(best["flops"]) > float(best["parameters"]) > 10**4
    assert (tmp_path / "out/sweep.png").read_bytes().startswith(b"\x89PNG")

    data.write_text(text_file.read_text(encoding="utf-8")[1:], encoding="utf-8")
    with pytest.raises(UserError, match="earlier runs no longer fit.*other data"):
        sweep.main([*words, "--vary", "lr=0.02"])


def test_an_edit_is_judged_against_a_revision_and_the_checkout_stays_as_it_is(text_file, tmp_path):
    checkout = tmp_path / "my code"
    shutil.copytree(ROOT / "common", checkout / "common")
    for script in ROOT.glob("*.py"):
        shutil.copy(script, checkout)
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-C", checkout]
    for words in (["init"], ["add", "*.py"], ["commit", "-m", "a"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    command = [sys.executable, "sweep.py", "pretrain.py", "--against=HEAD", "--out_dir=out"]
    assert b"your code is the same as HEAD" in subprocess.run(command, cwd=checkout, capture_output=True).stderr
    source = (checkout / "model.py").read_text(encoding="utf-8")
    edited = source.replace("    n_layer: int = 4", "    gain: float = 1.0\n    n_layer: int = 4")
    edited = edited.replace("return self.norm(x), routings", "return self.norm(x) * self.config.gain, routings")
    (checkout / "model.py").write_text(edited, encoding="utf-8")

    words = ["pretrain.py", *flags(**RUN, data=text_file, gain=0.001), "--against=HEAD", "--seeds=3", "--out_dir=out"]
    said = subprocess.check_output([sys.executable, "sweep.py", *words], cwd=checkout, text=True)
    result = json.loads(said.splitlines()[-1])
    assert result["verdict"] == "worse" and 0 < result["interval"][0] < result["difference"] < result["interval"][1]
    assert result["parameters_ratio"] == 1 and (checkout / "model.py").read_text(encoding="utf-8") == edited

    (checkout / "model.py").write_text(edited.replace("self.config.gain", "self.config.gian"), encoding="utf-8")
    result = subprocess.run([sys.executable, "sweep.py", *words, "--seeds=2"], cwd=checkout, capture_output=True)
    assert result.returncode == 2 and b"no verdict, since edit failed with AttributeError" in result.stderr
