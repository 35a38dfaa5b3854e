import itertools
import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, TINY_RUN, call, launch, metrics, weights_bytes

import pretrain
from common import cli, hf, hf_config
from common.console import UserError
from model import Transformer


@pytest.fixture
def train(tmp_path, text_file):
    def run(name="run", **changes):
        call("pretrain", **TINY_RUN | {"data": text_file, "out_dir": tmp_path / name} | changes)
        return tmp_path / name

    return run


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "lion", "adafactor"])
def test_every_optimizer_learns_with_its_defaults(train, optimizer):
    losses = metrics(train(optimizer=optimizer, max_steps=60, eval_every=0, save_every=0), "loss")
    assert losses[-1] < 0.6 * losses[0]


def test_metrics_hold_the_documented_figures_and_the_rate_as_set(train, capsys):
    rows = metrics(train(lr=0.0123, sample_prompts=["the cat"]))
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert set(rows[0]) == {"step", "loss", "lr", "grad_norm", "tokens", "seconds", "tokens_per_second"}
    assert [row["step"] for row in rows if {"val_loss", "val_bpb"} <= set(row)] == [4, 8, 12]
    assert rows[-1]["tokens"] == 12 * 6 * 32 and rows[1]["lr"] == 0.0123
    assert capsys.readouterr().out.count("--- sample ---\nthe cat") == 3


@pytest.mark.parametrize("n_experts", [0, 4])
def test_micro_batches_do_not_change_the_curve(train, n_experts):
    whole, pieces = (
        train("whole", n_experts=n_experts),
        train("pieces", n_experts=n_experts, micro_batch_size=4 - n_experts // 2),
    )
    for name in ("loss", "aux_loss", "grad_norm", "val_loss"):
        assert metrics(pieces, name) == pytest.approx(metrics(whole, name), rel=1e-3)


def test_the_balance_loss_is_trained_on(train):
    moe = {"n_experts": 8, "experts_per_token": 1, "max_steps": 40, "eval_every": 0, "save_every": 0}
    free, balanced = (metrics(train(f"c{coef}", aux_loss_coef=coef, **moe), "aux_loss")[-1] for coef in (0, 1))
    assert balanced < 1.15 < free


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_the_fp32_curve(train, dtype):
    half, full = metrics(train("half", dtype=dtype), "loss"), metrics(train("full"), "loss")
    assert half != full and half == pytest.approx(full, rel=0.03)


def test_bits_per_byte_by_hand(base_run, tmp_path, capsys):
    text = "my café owner sees 小明."
    (tmp_path / "short.txt").write_text(text, encoding="utf-8")
    call("eval", init_from=base_run, data=tmp_path / "short.txt", device="cpu", dtype="float32")
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    model, tokenizer = hf.load(str(base_run), torch.device("cpu"))
    ids = torch.tensor([*tokenizer.encode(text), tokenizer.eos_id])
    nll = F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none").detach()
    size = len(tokenizer.decode(ids[1:-1].tolist()).encode())
    assert result["loss"] == pytest.approx(nll.mean().item(), rel=1e-5)
    assert result["bpb"] == pytest.approx(nll[:-1].sum().item() / math.log(2) / size, rel=1e-5)


def test_eval_gives_the_validation_loss_of_training(train, tmp_path, text_file, capsys):
    call("prepare_data", data=text_file, out_dir=tmp_path / "prepared", vocab_size=300, val_fraction=0.05)
    folder = train(data=tmp_path / "prepared")
    call("eval", init_from=folder, data=tmp_path / "prepared", device="cpu", dtype="float32")
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["loss"] == pytest.approx(metrics(folder, "val_loss")[-1], rel=1e-5)


def test_each_mixed_source_has_its_own_validation_loss(train, tmp_path, text_file):
    digits = tmp_path / "digits.txt"
    digits.write_text(" ".join(str(n**3) for n in range(900)))
    row = metrics(train(data=[str(text_file), str(digits)], data_weights=[3, 1]))[-1]
    first, second = row[f"val_loss/{text_file}"], row[f"val_loss/{digits}"]
    assert first != second and row["val_loss"] == pytest.approx(0.75 * first + 0.25 * second)


def test_init_from_takes_over_weights_architecture_and_tokenizer(train, base_run, capsys):
    with pytest.raises(UserError, match="--dim=64 cannot be honoured.*dim is 32"):
        train(init_from=base_run, dim=64)
    folder = train(init_from=base_run, lr=0)
    output = capsys.readouterr()
    assert f"before training: val_loss {metrics(base_run, 'val_loss')[-1]:.4f}" in output.out
    assert weights_bytes(folder) == weights_bytes(base_run)


def test_init_from_inside_out_dir_is_never_overwritten(train, base_run, tmp_path):
    folder = shutil.copytree(base_run, tmp_path / "run")
    with pytest.raises(UserError, match="init_from=.*this command writes or deletes"):
        train(init_from=folder / "best", overwrite=True)
    assert weights_bytes(folder) == weights_bytes(base_run)


def test_epochs_and_minutes_set_the_length(train, capsys, monkeypatch):
    rows = metrics(train("epochs", epochs=0.5, eval_every=0, save_every=0))
    tokens = int(capsys.readouterr().out.split(" training and")[0].split()[-1].replace(",", ""))
    assert len(rows) == math.ceil((tokens - 1) // 32 * 0.5 / 6)
    monkeypatch.setattr("common.run.time", SimpleNamespace(perf_counter=itertools.count(step=5.0).__next__))
    rows = metrics(train("minutes", max_minutes=0.5, eval_every=0, save_every=0))
    assert [row["seconds"] for row in rows] == [5, 10, 15, 20, 25, 30] and "val_loss" in rows[-1]


def test_tensorboard_gets_the_metrics(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = train(tensorboard=True)
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(metrics(folder, "loss"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_head": 5}, "n_head=5 does not divide dim=32"),
        ({"n_kv_head": 3}, "n_kv_head=3 does not divide n_head=4"),
        ({"n_experts": 1}, "experts_per_token=2"),
        ({"seq_len": 100_000}, r"too short: it has \d+ training tokens.*100001"),
        ({"n_layers": 2}, "Did you mean 'n_layer'"),
        ({"data": "absent.txt"}, "absent.txt: no such file"),
        ({"init_from": "absent"}, "absent: no such folder"),
        ({"device": "tpu"}, "device must be"),
        ({"max_steps": 0}, "needs a length"),
        ({"tokenizer": "char", "sample_prompts": ["Ω"]}, "'Ω' is not among"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_folder(train, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(**changes)
    assert not (tmp_path / "run").exists()


def test_a_mistake_ends_in_one_line_and_a_failing_status(tmp_path):
    result = launch("pretrain", data=tmp_path / "absent.txt", out_dir=tmp_path / "run", device="cpu", check=False)
    assert result.returncode == 2 and result.stderr == f"error: {tmp_path / 'absent.txt'}: no such file or folder\n"


@pytest.mark.parametrize(("recipe", "millions"), [("minimind", 26.9), ("gpt2_124m", 123.6)])
def test_recipes_have_their_stated_size(recipe, millions):
    cfg = cli.read(pretrain.Settings, [str(ROOT / f"config/{recipe}.py"), "--data=x"])
    with torch.device("meta"):
        model = Transformer(hf_config.new_config(cfg, 50257 if cfg.tokenizer == "gpt2" else cfg.vocab_size))
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize("recipe", ["small", "shakespeare_char"])
def test_cpu_recipes_run(recipe, tmp_path, text_file):
    call("pretrain", f"config/{recipe}.py", data=text_file, out_dir=tmp_path, max_steps=3, log_every=1)
    losses = metrics(tmp_path, "sampled_loss") or metrics(tmp_path, "loss")
    assert losses[-1] < losses[0]
