"""compile=auto, on a CPU that stands in for a GPU. A counter takes the compiler's place, and the clock is set."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from helpers import TINY_RUN, assert_same_curve, call, metrics

import pretrain
from common import devices, parallel, run
from common.console import UserError

PHASES = TINY_RUN | {"n_layer": 1, "vocab_size": 300, "short_fraction": 0.5, "sampled_softmax": 0.9, "eval_every": 0}
PHASES |= {"max_steps": 40, "save_every": 0}


@pytest.fixture
def gpu(monkeypatch):
    seen = SimpleNamespace(now=0.0, step_seconds=1, step=0, compiled_at=[], fails=False)
    real_compile, schedule = torch.compile, pretrain.lr_factor

    def backend(graph, inputs):
        if seen.fails:
            raise RuntimeError("no valid triton configs")
        seen.compiled_at.append(seen.step)
        seen.now += 60
        return graph.forward

    def taking_time(step, *rest):
        seen.step, seen.now = step, seen.now + seen.step_seconds
        return schedule(step, *rest)

    monkeypatch.setattr(parallel.World, "compiles", lambda world, setting: bool(setting))
    monkeypatch.setattr(devices, "compiler_problem", lambda device: None)
    monkeypatch.setattr(torch, "compile", lambda model, **options: real_compile(model, **options, backend=backend))
    monkeypatch.setattr(pretrain, "lr_factor", taking_time)
    monkeypatch.setattr(run, "time", SimpleNamespace(perf_counter=lambda: seen.now))
    torch.compiler.reset()
    return seen


@pytest.mark.parametrize(("step_seconds", "steps"), [(1, []), (20, [4]), (40, [4, 24])])
def test_only_a_phase_that_earns_it_back_is_compiled_and_only_once(gpu, tmp_path, text_file, step_seconds, steps):
    gpu.step_seconds = step_seconds
    call("pretrain", **PHASES, data=text_file, out_dir=tmp_path)
    assert gpu.compiled_at == steps


def test_compiling_takes_no_phase_its_share_and_the_time_is_kept(gpu, tmp_path, text_file):
    gpu.step_seconds = 10
    call("pretrain", **PHASES, max_minutes=20, data=text_file, out_dir=tmp_path)
    names = Counter("loss" if "loss" in row else "sampled" for row in metrics(tmp_path))
    assert len(gpu.compiled_at) == 2 and names["loss"] / names.total() == pytest.approx(0.1, abs=0.02)
    assert gpu.now == pytest.approx(20 * 60, rel=0.02)


def test_a_compiler_that_fails_on_the_model_leaves_the_run_going(gpu, tmp_path, text_file):
    gpu.step_seconds, gpu.fails = 100, True
    for name, setting in (("auto", "auto"), ("eager", False)):
        call("pretrain", **PHASES | {"max_steps": 20}, compile=setting, data=text_file, out_dir=tmp_path / name)
    assert_same_curve(tmp_path / "auto", tmp_path / "eager")


def test_without_a_compiler_auto_says_so_and_true_stops(gpu, tmp_path, text_file, monkeypatch, capsys):
    gpu.step_seconds = 100
    monkeypatch.setattr(devices, "compiler_problem", lambda device: "no C compiler")
    call("pretrain", **PHASES, data=text_file, out_dir=tmp_path / "auto")
    assert "running eagerly" in capsys.readouterr().err and not gpu.compiled_at
    with pytest.raises(UserError, match="no C compiler"):
        call("pretrain", **PHASES, compile=True, data=text_file, out_dir=tmp_path / "true")
