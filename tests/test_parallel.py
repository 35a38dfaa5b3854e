"""Real torchrun processes on loopback, and the choice of device and precision."""

import subprocess
import time

import psutil
import pytest
import torch
from helpers import TINY_RUN, call, command, launch, metrics, weights_bytes
from hypothesis import given
from hypothesis import strategies as st

from common import devices, parallel
from common.console import UserError
from common.run_folder import RunFolder


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def test_two_processes_give_the_curve_of_one(tmp_path, text_file):
    """With an odd batch, empty micro-batches, experts without tokens, tied weights and a cold cache."""
    run = TINY_RUN | {"data": text_file, "batch_size": 3, "seq_len": 8, "tie_embeddings": True, "val_tokens": 200}
    run |= {"n_experts": 8, "experts_per_token": 1, "sample_prompts": ["a"], "cache_dir": tmp_path / "cache"}
    result = launch("pretrain", processes=2, **run, micro_batch_size=1, out_dir=tmp_path / "two")
    assert result.stderr.count("training a BPE") == 1 and result.stdout.count("finished") == 1
    call("pretrain", **run, out_dir=tmp_path / "one")
    for name in ("loss", "aux_loss", "grad_norm", "val_loss", "val_bpb", "tokens"):
        assert metrics(tmp_path / "two", name) == pytest.approx(metrics(tmp_path / "one", name), rel=1e-3)


def test_three_processes_survive_a_signal_and_a_kill_bit_identically(tmp_path, text_file):
    run = TINY_RUN | {"data": text_file, "processes": 3, "dropout": 0.1, "max_steps": 60, "eval_every": 20}
    folder, quiet = RunFolder(tmp_path / "run"), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    with subprocess.Popen(command("pretrain", **run | {"save_every": 0}, out_dir=folder.path), **quiet) as torchrun:
        wait_for(lambda: folder.metrics.exists() and folder.metrics.stat().st_size, torchrun)
        psutil.Process(torchrun.pid).children()[-1].terminate()  # one rank alone sees it
    (stopped,) = folder.checkpoint_steps()
    assert torchrun.returncode != 0 and stopped == metrics(folder.path, "step")[-1] < 60

    with subprocess.Popen(command("pretrain", **run, out_dir=folder.path), **quiet) as torchrun:
        wait_for(lambda: folder.checkpoint_steps()[-1] > stopped, torchrun)
        for worker in psutil.Process(torchrun.pid).children():
            worker.kill()
    assert not (folder.path / "config.json").exists()

    launch("pretrain", **run, out_dir=folder.path)
    launch("pretrain", **run, out_dir=tmp_path / "unbroken")
    assert weights_bytes(folder.path) == weights_bytes(tmp_path / "unbroken")
    assert metrics(folder.path, "loss") == metrics(tmp_path / "unbroken", "loss")


def test_a_failed_rank_fails_the_job_and_stands_in_the_log(tmp_path, text_file):
    config = tmp_path / "faulty.py"
    config.write_text("import os, torch\nif os.environ['RANK'] == '1':\n    torch.Tensor.backward = lambda _: 1 / 0\n")
    result = launch("pretrain", config, processes=2, **TINY_RUN, data=text_file, out_dir=tmp_path / "run", check=False)
    log = (tmp_path / "run/log.txt").read_text()
    assert result.returncode != 0 and "error in rank 1" in log and "ZeroDivisionError" in log


def test_a_mistake_is_reported_once(tmp_path):
    result = launch("pretrain", processes=2, data=tmp_path / "absent.txt", out_dir=tmp_path / "run", check=False)
    assert (
        result.returncode != 0
        and result.stderr.count("no such file") == 1
        and 'pretrain.py", line' not in result.stderr
    )


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 4))
def test_spare_processes_leave_and_the_rest_are_numbered_without_gaps(nodes, per_node, gpus):
    places = [parallel.place(rank, nodes * per_node, per_node, gpus) for rank in range(nodes * per_node)]
    size = nodes * min(per_node, gpus)
    assert [place for place in places if place] == [(rank, size) for rank in range(size)]


def test_only_the_global_rank_0_is_main():
    assert not parallel.World(torch.device("cpu"), rank=2, size=4, local_rank=0).is_main


def test_a_gpu_without_bfloat16_gets_float16_and_never_an_emulation(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    assert devices.choose_dtype("auto", torch.device("cuda")) == torch.float16
    with pytest.raises(UserError, match="Tesla T4 can only emulate"):
        devices.choose_dtype("bfloat16", torch.device("cuda"))


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_gets_bfloat16_only_where_it_is_native(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": native})
    assert devices.choose_dtype("auto", torch.device("cpu")) == dtype


def test_a_gpu_that_this_pytorch_cannot_use_is_named(monkeypatch, capsys):
    fake = {"is_available": True, "device_count": 1, "get_device_capability": (7, 0), "get_device_name": "V100"}
    for name, value in (fake | {"get_arch_list": ["sm_75", "sm_90a", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, value=value: value)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.choose_device("auto").type != "cuda" and "no kernels for V100" in capsys.readouterr().err
