"""The memory plan: what it counts, what it changes to make a run fit, and what happens when memory runs out anyway."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    TINY_RL,
    TINY_RUN,
    TINY_SFT,
    assert_same_curve,
    call,
    flags,
    metrics,
    random_model,
    shared,
    write_rows,
)

import model as model_file
import pretrain
from common import cli, devices, hf, memory
from common.build import Plan
from common.console import UserError
from common.devices import total_memory
from common.hf_config import new_config
from common.parallel import World
from common.plan import make_plan
from common.settings import LoraSettings
from common.tokenizer import Tokenizer
from model import ModelConfig

CPU = torch.device("cpu")
REWARD = "def reward(prompts, completions, **columns):\n    return [len(text) for text in completions]\n"


def dry_run(capsys, script, *configs, **values):
    """The planned GB, the summary and the notices."""
    call(script, *configs, dry_run=True, **values)
    output = capsys.readouterr()
    return float(re.search(r"([\d.]+) GB on each device", output.out)[1]), output.out, output.err


def block_cost(device="cpu", dtype=torch.float32):
    config = ModelConfig(dim=64, n_head=4, hidden_dim=96, vocab_size=300, seq_len=64)
    return memory.count_activations(
        Plan(LoraSettings(), World(torch.device(device), dtype), None, config), "windows"
    ).block


def test_the_count_follows_an_edit(monkeypatch):
    stock = block_cost()

    def forward(self, x):  # sine keeps its input: one more tensor of the hidden width
        return self.down_proj((F.silu(self.gate_proj(x)) * self.up_proj(x)).sin())

    monkeypatch.setattr(model_file.MLP, "forward", forward)
    assert block_cost().fixed - stock.fixed == 4 * 96


def test_the_count_knows_which_kernels_keep_their_probabilities():
    assert block_cost().per_key == block_cost("cuda").per_key == 0
    assert block_cost("mps").per_key == 4 * 4  # four heads in fp32
    assert block_cost("cuda", torch.bfloat16).per_key == 0 < block_cost("cpu", torch.bfloat16).per_key


def test_a_mac_can_be_planned_for_from_anywhere(text_file, capsys):
    run = {"data": text_file, "micro_batch_size": 8}
    on_mac, summary, _ = dry_run(capsys, "pretrain", "config/laptop.py", **run, device="mps")
    on_cuda, _, _ = dry_run(capsys, "pretrain", "config/laptop.py", **run, device="cuda", dtype="float32")
    probabilities = 8 * 14 * 10 * 512**2 * 4 / 1e9
    assert "1 x mps, float32" in summary and on_mac > on_cuda + probabilities - 0.5  # CUDA's driver takes 0.5 more


def test_the_micro_batch_goes_first_and_checkpointing_second(text_file, capsys):
    run = {"data": text_file, "device": "cuda", "micro_batch_size": 64, "seq_len": 2048}
    assert "to fit" not in dry_run(capsys, "pretrain", "config/laptop.py", **run, device_memory=80)[2]
    planned, _, notices = dry_run(capsys, "pretrain", "config/laptop.py", **run, device_memory=8)
    assert planned < 8 and re.search(r"uses micro_batch_size=\d, not 64$", notices, flags=re.MULTILINE)
    planned, _, notices = dry_run(capsys, "pretrain", "config/laptop.py", **run, device_memory=2.7)
    assert planned < 2.7 and "activation_checkpointing=True" in notices and "warning" not in notices
    notices = dry_run(capsys, "pretrain", "config/laptop.py", **run, device_memory=2.7, activation_checkpointing=False)[
        2
    ]
    assert "would fit with --activation_checkpointing=True" in notices


def test_a_run_that_is_made_to_fit_has_the_same_curve(tmp_path, text_file, monkeypatch, capsys):
    call("pretrain", **TINY_RUN, data=text_file, out_dir=tmp_path / "roomy")
    monkeypatch.setattr("common.memory.RUNTIME", {"cpu": 0})
    call("pretrain", **TINY_RUN, micro_batch_size=6, device_memory=0.001, data=text_file, out_dir=tmp_path / "tight")
    assert "micro_batch_size=1, not 6" in capsys.readouterr().err
    assert_same_curve(tmp_path / "tight", tmp_path / "roomy")


def test_the_plan_returns_the_fitted_settings_and_leaves_the_scripts_alone(text_file):
    cfg = cli.read(pretrain.Settings, flags(**TINY_RUN | {"data": text_file, "micro_batch_size": None}))
    corpus = pretrain.open_corpus(cfg, None)
    plan = make_plan(cfg, World(CPU), corpus, new_config(cfg, 300), None)
    assert plan.micro_batch_size > 0 and cfg.micro_batch_size is None


def test_a_little_over_warns_and_far_over_is_refused(tmp_path, text_file, capsys):
    run = TINY_RUN | {"data": text_file, "max_steps": 1, "out_dir": tmp_path / "run"}
    with pytest.raises(UserError, match=r"needs about 0.5 GB on each cpu, which has 0.2 GB.*--device_memory=1$"):
        call("pretrain", **run, device_memory=0.2)
    assert not (tmp_path / "run").exists()
    call("pretrain", **run, device_memory=0.4)
    assert "warning: this run needs about" in capsys.readouterr().err and metrics(tmp_path / "run")


def test_the_settings_that_are_advised_do_fit(chat_file, capsys):
    run = {"init_from": shared("hf/qwen2.5-7b"), "data": chat_file, "device": "cuda", "device_memory": 24}
    planned, _, notices = dry_run(capsys, "sft", **run, dtype="bfloat16")
    remedies = re.search(r"It would fit with ([^.]*)", re.sub(r" \(on Linux.*?\)", "", notices))[1].split(", or with ")
    assert planned > 100 and "--lora_rank=16" in remedies
    for remedy in remedies:
        changes = dict(flag[2:].split("=") for flag in remedy.split())
        assert dry_run(capsys, "sft", **run, **changes, dtype="bfloat16")[0] < 24


def test_the_rollouts_cache_is_planned_and_made_to_fit(tmp_path, base_run, capsys):
    base = random_model(n_layer=16, head_dim=128, seq_len=2048)
    hf.save(tmp_path, base, Tokenizer.load(str(base_run)))
    (config := tmp_path / "reward.py").write_text(REWARD)
    run = {"init_from": tmp_path, "data": write_rows(tmp_path / "rows.jsonl", [{"prompt": "the cat"}] * 64)}
    run |= {"device": "cuda", "batch_size": 64, "rollout_batch_size": 512, "max_new_tokens": 1000}
    cache = 512 * 1000 * 16 * 2 * 2 * 128 * 2 / 1e9
    assert cache + 1 < dry_run(capsys, "grpo", config, **run)[0] < 1.1 * cache + 1
    planned, _, notices = dry_run(capsys, "grpo", config, **run, device_memory=6)
    rows = int(re.search(r"rollout_batch_size=(\d+), not 512", notices)[1])
    assert planned < 6 and rows % 8 == 0 and rows > 150


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/\n", {"memory.max": "3000000000"}),
        ("0::/job/step\n", {"job/memory.max": "3000000000\n", "job/step/memory.max": "max\n"}),
        ("4:cpu:/\n3:memory:/docker/a1\n", {"memory/memory.limit_in_bytes": "3000000000\n"}),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, own, files):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(devices, "CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert total_memory(CPU) == 1.5e9


@pytest.fixture
def jobs(tmp_path, text_file, base_run, chat_run, chat_file, pair_file):
    (config := tmp_path / "reward.py").write_text(REWARD)
    tuned, prompts = TINY_SFT | {"max_steps": 3}, TINY_RL | {"max_steps": 2, "init_from": chat_run, "data": chat_file}
    translation = {"dim": 32, "n_layer": 1, "vocab_size": 300, "dropout": 0, "max_new_tokens": 4}
    return {
        "pretrain": ([], TINY_RUN | {"data": text_file, "max_steps": 3}),
        "sft": ([], tuned | {"init_from": base_run, "data": chat_file}),
        "dpo": ([], tuned | {"init_from": chat_run, "data": pair_file}),
        "grpo": ([config], prompts | {"updates_per_rollout": 2}),
        "ppo": ([config], prompts),
        "seq2seq": ([], tuned | translation | {"data": chat_file}),
    }


@pytest.mark.parametrize("failing", [2, 3])
@pytest.mark.parametrize("script", ["pretrain", "sft", "dpo", "grpo", "ppo", "seq2seq"])
def test_running_out_of_memory_repeats_the_step_with_the_same_result(
    tmp_path, jobs, monkeypatch, capsys, script, failing
):
    """The memory runs out at the end of a backward pass, when gradients and metrics have begun to add up."""
    configs, run = jobs[script]
    run |= {"micro_batch_size": 3, "check_model": False}
    call(script, *configs, **run, out_dir=tmp_path / "roomy")
    backward, calls = torch.Tensor.backward, []

    def backward_until_full(loss):
        backward(loss)
        calls.append(1)
        if len(calls) == failing:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.Tensor, "backward", backward_until_full)
    call(script, *configs, **run, out_dir=tmp_path / "tight")
    assert capsys.readouterr().err.count("ran out of memory, so the run goes on with micro_batch_") == 1
    assert_same_curve(tmp_path / "tight", tmp_path / "roomy")


def test_rollouts_that_run_out_of_memory_go_on_in_halves(tmp_path, jobs, monkeypatch, capsys):
    select = model_file.KVCache.select

    def select_at_most_16(cache, rows):
        if len(rows) > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")
        select(cache, rows)

    configs, run = jobs["grpo"]
    call("grpo", *configs, **run, rollout_batch_size=12, out_dir=tmp_path / "small")
    monkeypatch.setattr(model_file.KVCache, "select", select_at_most_16)
    call("grpo", *configs, **run | {"batch_size": 6}, rollout_batch_size=24, out_dir=tmp_path / "halved")
    assert "rollout_batch_size=12" in capsys.readouterr().err
    assert_same_curve(tmp_path / "halved", tmp_path / "small")


def test_when_one_example_is_too_much_the_run_ends_with_advice(tmp_path, jobs, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: torch.empty(2**60, dtype=torch.int8))
    with pytest.raises(UserError, match="out of memory.*activation_checkpointing"):
        call("sft", **jobs["sft"][1], check_model=False, out_dir=tmp_path)


def test_a_dry_run_downloads_no_weights(base_run, chat_file, monkeypatch, capsys):
    asked = []
    monkeypatch.setattr("common.hub.locate", lambda name, weights=False: asked.append(weights) or base_run)
    summary = dry_run(capsys, "sft", init_from="someone/model", data=chat_file, device="cuda", device_memory=8)[1]
    assert asked and not any(asked) and "that fits the device's 8.0 GB" in summary


def test_a_dry_run_refuses_what_a_mac_would(text_file, capsys):
    with pytest.raises(UserError, match="needs NCCL or a CPU"):
        dry_run(capsys, "pretrain", data=text_file, device="mps", zero_stage=3)
