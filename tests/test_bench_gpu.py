"""bench/gpu.py, in its form for a CPU."""

import os
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT

gpu = runpy.run_path(str(ROOT / "bench/gpu.py"))
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def outcomes(report):
    rows = [line.split(" | ") for line in report.splitlines() if line.startswith("| ") and "| outcome |" not in line]
    return {row[0][2:].removesuffix(", float32").removesuffix(", bfloat16"): row[1] for row in rows}


def test_the_commands_that_users_run_pass(tmp_path):
    command = [sys.executable, ROOT / "bench/gpu.py", "--device=cpu", "--parts=commands"]
    result = subprocess.run(command, cwd=tmp_path, env=ONE_THREAD, capture_output=True, text=True)
    report = (tmp_path / "out/gpu-report.md").read_text(encoding="utf-8")
    assert result.returncode == 0 and "6 ok, 0 failed, 0 skipped" in report, report
    assert "resumed at step" in report


def test_broken_stages_are_reported_and_the_others_still_run(tmp_path):
    root = shutil.copytree(ROOT, tmp_path / "Ada Byron", ignore=shutil.ignore_patterns(".*", "out", "data", "build"))
    (root / "ppo.py").write_text("raise RuntimeError(f'no kernel in {__file__}')")
    with (root / "dpo.py").open("a", encoding="utf-8") as script:
        script.write("print('a fused loss is switched off', file=__import__('sys').stderr)\n")
    with (root / "seq2seq.py").open("a", encoding="utf-8") as script:  # only its first run, the reference, learns
        script.write("_factors = iter([1] * 8)\nlr_factor = lambda *_: next(_factors, 0)\n")
    command = [sys.executable, root / "bench/gpu.py", "--device=cpu", "--parts=stages"]
    result = subprocess.run(command, cwd=tmp_path, env=ONE_THREAD, capture_output=True, text=True)
    report = (tmp_path / "out/gpu-report.md").read_text(encoding="utf-8")
    assert result.returncode == 1
    assert {job for job, outcome in outcomes(report).items() if outcome != "ok"} == {"DPO", "PPO", "T5"}, report
    assert outcomes(report)["evaluation"] == "ok"
    assert "a fused loss is switched off" in report and "RuntimeError: no kernel in .../ppo.py" in report
    assert not any(private in report for private in ("Byron", tmp_path.name, sys.prefix))


FAKE_WORKER = """
import json, os, sys, time
for line in sys.stdin:
    name, report = json.loads(line)
    if name == "hang":
        time.sleep(60)
    if name == "crash":
        os._exit(7)
    print(json.dumps({"status": "ok", "text": str(open(report).read().count("| FAILED |")) + " on disk"}), flush=True)
"""


def test_a_hang_or_a_crash_costs_one_job_and_the_deadline_holds(tmp_path, monkeypatch):
    monkeypatch.setitem(gpu["Worker"].run.__globals__, "WORKER", [sys.executable, "-c", FAKE_WORKER])
    report, worker = gpu["Report"](tmp_path / "report.md", []), gpu["Worker"]("cpu", tmp_path)
    limits = {"hang": 0.5, "crash": 20, "work": 20}
    jobs = [gpu["Job"](name, [name, str(report.path)], seconds) for name, seconds in limits.items()]
    try:
        gpu["run_part"]("In time", jobs, time.monotonic() + 60, worker, report)
        gpu["run_part"]("Too late", jobs[-1:], time.monotonic(), worker, report)
    finally:
        worker.stop()
    assert report.statuses == ["FAILED", "FAILED", "ok", "skipped"]
    assert "status 7" in report.path.read_text() and "2 on disk" in report.path.read_text()


SKIPPING_WORKER = """
import json, sys
for line in sys.stdin:
    status = "skipped" if "nccl" in line else "ok"
    print(json.dumps({"status": status, "text": line, "dtypes": ["float32"]}), flush=True)
"""


@pytest.mark.parametrize(
    "parts, status, summary",
    [(["compiled", "commands"], 0, "Passed"), (["commands", "sharding"], 1, "no success"), ([], 1, "no success")],
)
def test_a_skipped_job_or_an_empty_report_is_no_success(tmp_path, monkeypatch, capsys, parts, status, summary):
    monkeypatch.setitem(gpu["main"].__globals__, "WORKER", [sys.executable, "-c", SKIPPING_WORKER])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu.py", f"--out={tmp_path / 'report.md'}", "--parts", *parts])
    with pytest.raises(SystemExit) as ending:
        gpu["main"]()
    report = (tmp_path / "report.md").read_text()
    assert ending.value.code == status
    assert summary in report.splitlines()[2] and summary in capsys.readouterr().out.splitlines()[-1]
    if parts:
        assert list(outcomes(report))[1].startswith("torchrun")


def test_windows_paths_and_the_users_name_stay_out_of_the_report(monkeypatch):
    monkeypatch.setitem(os.environ, "LOGNAME", "ada")
    text = r"""File "D:\work\lib\x.py", 'C:\\Users\\Ada Byron\\y.py', torchinductor_ada: adafactor at 9 tokens/s"""
    cleaned = gpu["anonymous"](text, [Path(r"C:\Users\Ada Byron")])
    assert cleaned == """File ".../x.py", '.../y.py', torchinductor_...: adafactor at 9 tokens/s"""
