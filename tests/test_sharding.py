"""ZeRO stages on real processes, against the same run on one process without them."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import torch
from helpers import (
    ROOT,
    TINY_RUN,
    TINY_SFT,
    assert_same_curve,
    call,
    command,
    flags,
    in_turn,
    launch,
    metrics,
    random_model,
    shared,
    weights_bytes,
    write_rows,
)
from safetensors.torch import load_file

import sft
from common import cli, hf
from common.console import UserError
from common.tokenizer import Tokenizer

SHORT = TINY_RUN | {"max_steps": 6, "eval_every": 3, "save_every": 3, "batch_size": 5, "val_tokens": 100}
MOE = {"n_experts": 3, "n_shared_experts": 1, "experts_per_token": 1, "seq_len": 4}


def assert_same_weights(folder, reference):
    ours, theirs = (load_file(path / "model.safetensors") for path in (folder, reference))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


def compare_with_one_process(tmp_path, script, common, variants, processes=2):
    """Each variant is the settings of an experiment, and the hardware settings to try it with."""
    jobs = {
        f"{name}-{i}": (script, common | run | one)
        for name, (run, hardware) in variants.items()
        for i, one in enumerate(hardware)
    }
    in_turn(tmp_path, jobs, processes)
    for name, (run, hardware) in variants.items():
        call(script, **common | run, out_dir=tmp_path / name)
        for i in range(len(hardware)):
            assert_same_curve(tmp_path / f"{name}-{i}", tmp_path / name)
            assert_same_weights(tmp_path / f"{name}-{i}", tmp_path / name)


STAGES = [{"zero_stage": stage, "micro_batch_size": 2} for stage in (0, 1, 2, 3)]
LEAN = {"zero_stage": 3, "offload": True, "activation_checkpointing": True}


def test_pretraining_gives_one_curve_at_every_stage(tmp_path, text_file):
    variants = {"dense": ({"tie_embeddings": True, "sample_prompts": ["a"], "max_new_tokens": 3}, [*STAGES, LEAN])}
    variants["moe"] = (MOE, [*STAGES[1:], LEAN])
    compare_with_one_process(tmp_path, "pretrain", SHORT | {"data": text_file}, variants)


def test_every_optimizer_steps_uneven_shards_as_it_does_whole_weights(tmp_path, text_file):
    runs = {name: {"optimizer": name, "lr": 1e-3} for name in ("muon", "adamw", "lion", "adafactor")}
    runs["adafactor"]["betas"] = [0.5, 0.99]
    runs["muon"] |= {"n_experts": 2}  # a router of two rows leaves the third process an empty shard
    runs["lion"] |= {"lr": 1e-4}
    variants = {name: (run, [{"zero_stage": 3}]) for name, run in runs.items()}
    compare_with_one_process(tmp_path, "pretrain", SHORT | {"data": text_file, "batch_size": 2}, variants, processes=3)


def test_fine_tuning_gives_one_curve_at_every_stage(tmp_path, base_run, chat_file, bpe):
    moe = tmp_path / "moe-base"
    moe.mkdir()
    hf.save(moe, random_model(n_experts=3, tie_embeddings=True), bpe)
    (moe / "config.json").write_text((moe / "config.json").read_text().replace("float32", "bfloat16"))
    variants = {"full": ({"freeze": ["layers.0"]}, STAGES[1:]), "moe": ({"init_from": moe}, STAGES)}
    variants["lora"] = ({"init_from": moe, "lora_rank": 2}, [*STAGES, LEAN])
    common = TINY_SFT | {"init_from": base_run, "data": chat_file, "batch_size": 5, "max_steps": 4, "lr": 1e-3}
    compare_with_one_process(tmp_path, "sft", common, variants)
    adapters = (load_file(tmp_path / name / "adapter/adapter_model.safetensors") for name in ("lora-3", "lora"))
    torch.testing.assert_close(*adapters, atol=2e-3, rtol=0)


def test_checkpoints_go_on_exactly_and_on_other_hardware(tmp_path, text_file):
    run = SHORT | {"data": text_file, "tie_embeddings": True}
    call("pretrain", **run, out_dir=tmp_path / "one")
    call("pretrain", **run | {"max_steps": 3, "schedule": "constant"}, out_dir=tmp_path / "one-then-two")
    call("pretrain", **run | {"schedule": "constant"}, out_dir=tmp_path / "constant")
    hard = run | {"zero_stage": 3, "dropout": 0.1, "dtype": "float16", "optimizer": "adafactor"}
    jobs = {
        "two-then-one": run | {"zero_stage": 3, "stop_at": 2},
        "one-then-two": run | {"zero_stage": 2, "schedule": "constant"},
        "unbroken": hard,
        "stopped": hard | {"stop_at": 4},
        "resumed": hard | {"out_dir": tmp_path / "stopped"},
    }
    in_turn(tmp_path, {name: ("pretrain", values) for name, values in jobs.items()})
    assert metrics(tmp_path / "two-then-one", "step") == [1, 2]
    call("pretrain", **run, out_dir=tmp_path / "two-then-one")
    assert_same_curve(tmp_path / "two-then-one", tmp_path / "one")
    assert_same_curve(tmp_path / "one-then-two", tmp_path / "constant")
    assert weights_bytes(tmp_path / "stopped") == weights_bytes(tmp_path / "unbroken")


def test_an_overflow_in_one_shard_makes_all_processes_skip_and_rescale(tmp_path, text_file):
    config = tmp_path / "overflow.py"
    config.write_text(
        "import os\n"
        "from common import sharding\n"
        "def _norm(grads, original=sharding.norm, calls=[]):\n"
        "    calls.append(1)\n"
        "    if len(calls) == 2 and os.environ['RANK'] == '1':\n"
        "        sharding.local(grads[0]).fill_(float('inf'))\n"
        "    return original(grads)\n"
        "sharding.norm = _norm\n"
    )
    run = SHORT | {"data": text_file, "dtype": "float16"}
    launch("pretrain", config, processes=2, **run, zero_stage=2, out_dir=tmp_path / "two")
    state = json.loads((tmp_path / "two/checkpoints/step-000006/state.json").read_text())
    assert (state["optimizer_steps"], state["scaler"]["scale"]) == (5, 2**15)
    norms = metrics(tmp_path / "two", "grad_norm")
    assert norms[1] is None and all(0.1 < norm < 10 for norm in norms[2:])


def test_two_nodes_give_the_curve_of_one_process(tmp_path, text_file):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    run = SHORT | {"data": text_file, "cache_dir": tmp_path / "cache"}
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *flags(nnodes=2, master_addr="127.0.0.1", master_port=port),
    ]
    script = command("pretrain", **run, zero_stage=3, out_dir=tmp_path / "nodes")[1:]
    nodes = [subprocess.Popen([*torchrun, f"--node_rank={n}", *script], stdout=subprocess.PIPE) for n in (0, 1)]
    outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert b"finished" in outputs[0] and outputs[1] == b""
    call("pretrain", **run, out_dir=tmp_path / "one")
    assert_same_curve(tmp_path / "nodes", tmp_path / "one")


def test_torchrun_restarts_a_killed_job_which_carries_on(tmp_path, text_file):
    config = tmp_path / "dies.py"
    config.write_text(
        "import os\n"
        "def report(row):\n"
        "    if row['step'] == 5 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        "        os.kill(os.getpid(), 9)\n"
    )
    line = command("pretrain", config, processes=2, **SHORT, data=text_file, zero_stage=3, out_dir=tmp_path / "run")
    result = subprocess.run([*line[:3], "--max-restarts=1", *line[3:]], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and "resuming from" in result.stdout, result.stderr
    assert metrics(tmp_path / "run", "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offload": True}, "set --zero_stage"),
        ({"zero_stage": 4}, "from 0 to 3"),
        ({"world_size": 2}, "is for --dry_run"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, text_file, changes, message):
    with pytest.raises(UserError, match=message):
        call("pretrain", data=text_file, out_dir=tmp_path / "run", **changes)


def test_processes_agree_on_the_micro_batch_and_refuse_different_data(tmp_path, base_run):
    config = tmp_path / "uneven.py"
    config.write_text(
        "import os\n"
        "from common import devices\n"
        "devices.total_memory = lambda device: 4e8 + 1e12 * int(os.environ['RANK'])\n"
        "def data():\n"
        "    return [{'prompt': 'q', 'response': 'a' + os.environ['RANK'] * ('ODD' in os.environ)}] * 12\n"
    )
    run = TINY_SFT | {"init_from": base_run, "max_steps": 2, "configs": [config]}
    in_turn(tmp_path, {"two": ("sft", run | {"zero_stage": 3})})
    del run["configs"]
    same = write_rows(tmp_path / "same.jsonl", [{"prompt": "q", "response": "a"}] * 12)
    call("sft", **run, data=same, out_dir=tmp_path / "one")
    assert_same_curve(tmp_path / "two", tmp_path / "one")
    line = command("sft", config, processes=2, **run, out_dir=tmp_path / "odd")
    assert (
        "different data" in subprocess.run(line, env=os.environ | {"ODD": "1"}, capture_output=True, text=True).stderr
    )


def device_gb(output):
    return float(re.search(r"([\d.]+) GB on each device", output)[1])


def test_a_dry_run_tells_the_size_of_a_checkpoint_and_writes_nothing(tmp_path, text_file, capsys):
    run = SHORT | {"data": text_file, "dim": 512, "n_layer": 4, "hidden_dim": 1024, "max_steps": 1, "val_fraction": 0}
    call("pretrain", **run, out_dir=tmp_path / "run", dry_run=True, world_size=64)
    output = capsys.readouterr().out
    assert not (tmp_path / "run").exists() and "64 x cpu" in output
    call("pretrain", **run, out_dir=tmp_path / "run")
    size = sum(path.stat().st_size for path in (tmp_path / "run/checkpoints/step-000001").iterdir())
    assert f"{size / 1e9:.2f} GB a checkpoint" in output


def test_the_default_micro_batch_is_what_fits(text_file, capsys, monkeypatch):
    monkeypatch.setattr("common.devices.total_memory", lambda world: 8e9)
    call("pretrain", "config/laptop.py", data=text_file, dry_run=True, device="cuda")
    output = capsys.readouterr().out
    assert 5 < device_gb(output) < 8 * 0.8 and "micro-batches of up to 65,536" not in output


@pytest.fixture
def operator(tmp_path, chat_file, monkeypatch):
    """The folders and the environment that the 7B recipe's operators have."""
    (tmp_path / "processed").mkdir()
    (tmp_path / "processed/sft.jsonl").write_text("".join(chat_file.read_text().splitlines(keepends=True)[:8]))
    monkeypatch.setenv("ZY_TRAIN_DATA", str(tmp_path))
    return tmp_path


def test_the_7b_recipe_fits_four_v100s(operator, monkeypatch, capsys):
    monkeypatch.setenv("ZY_MODEL_DIR", str(shared("hf/qwen2.5-7b")))
    (operator / "processed/sft.jsonl").write_text(json.dumps({"prompt": "a", "response": "word " * 3000}))
    call("sft", "config/qwen2_5_7b.py", dry_run=True, world_size=4, device="cuda")
    output = capsys.readouterr().out
    assert "7,615,616,512 parameters" in output and "batch 64, micro-batches of up to 2,048 tokens" in output
    assert device_gb(output) < 32


def test_the_7b_recipe_runs_unchanged_on_a_tiny_qwen2(operator):
    base, tokenizer = operator / "models/Qwen2.5-7B", Tokenizer.load(str(shared("hf/qwen2.5-7b")))
    base.mkdir(parents=True)
    hf.save(base, random_model(vocab_size=152064, dim=8, n_head=2, n_layer=1, qk_norm=False, qkv_bias=True), tokenizer)
    environment = {"ZY_NUM_EPOCHS": "2.5", "ZY_GRAD_ACCUM": "2", "ZY_SAVE_STEPS": "1", "ZY_REPORT_EVERY_STEPS": "2"}
    line = command("sft", "config/qwen2_5_7b.py", processes=2, local_rank=0)
    result = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    pattern = r"^ZY_PROGRESS step=(\d) total=5 epoch=(\d) total_epochs=2.5 loss=[\d.]+ lr=\S+ thr=\d+\.\d{4}$"
    assert re.findall(pattern, result.stdout, flags=re.MULTILINE) == [("2", "1"), ("4", "2"), ("5", "2")]
    out = operator / "checkpoints/qwen2_5_7b_sft"
    assert len(list(out.glob("checkpoints/*"))) == 3 and list(out.glob("tensorboard/events*"))
    assert hf.find(str(out)).folder == out / "final"
    meta = json.loads((out / "training-meta.json").read_text())
    expected = {"model": str(base), "data": str(operator / "processed/sft.jsonl"), "max_seq_len": 2048, "lr": 2e-5}
    expected |= {"num_train_epochs": 2.5, "per_device_batch": 1, "grad_accum": 2, "effective_batch": 4}
    assert meta.items() >= (expected | {"fp16": True, "deepspeed_config": None}).items()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}, "gradient_clipping": 0.5},
            (2, False, "bfloat16", 0.5),
        ),
        ({"zero_optimization": {"stage": 1}, "fp16": {"enabled": False}}, (1, False, "float32", 1.0)),
        (
            {
                "zero_optimization": {"stage": "auto", "offload_optimizer": {"device": "cpu"}},
                "gradient_clipping": "auto",
            }
            | {"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}},
            (3, True, "float16", 1.0),
        ),
    ],
)
def test_a_deepspeed_file_is_honoured_and_the_rest_of_it_listed(operator, monkeypatch, capsys, content, expected):
    (operator / "ds.json").write_text(json.dumps(content | {"optimizer": {"type": "Adam"}}), encoding="utf-8-sig")
    monkeypatch.setenv("ZY_DS_CONFIG", str(operator / "ds.json"))
    cfg = cli.read(sft.Settings, [str(ROOT / "config/qwen2_5_7b.py")])
    assert (cfg.zero_stage, cfg.offload, cfg.dtype, cfg.grad_clip) == expected
    assert capsys.readouterr().err.endswith("ignored: optimizer.type\n")


@pytest.mark.parametrize(
    ("variable", "message"), [("ZY_MODEL_DIR", "no such folder"), ("ZY_DS_CONFIG", "no such DeepSpeed")]
)
def test_a_missing_model_or_deepspeed_file_gives_status_2(operator, monkeypatch, capsys, variable, message):
    monkeypatch.setenv(variable, "absent/name")
    monkeypatch.setattr(
        sys, "argv", ["sft.py", "config/qwen2_5_7b.py", "--local_rank=0", "--zero_stage=0", "--offload=False"]
    )
    with pytest.raises(SystemExit) as stop:
        sft.launch(sft.main, sft.Settings)
    assert stop.value.code == 2 and message in capsys.readouterr().err
