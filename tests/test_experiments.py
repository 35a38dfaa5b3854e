"""Branches, sweeps over seeds, Qwen's window, and state that an edited script keeps."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from helpers import TINY_RUN, TINY_SFT, call, metrics, random_model, weights_bytes
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.axes import Axes

from common import hf, kept
from common.console import UserError
from common.evals import comparison
from model import nll

COOLED = {"schedule": "wsd", "decay_fraction": 0.5, "max_steps": 10}


@pytest.fixture(scope="module")
def trunk(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("trunk") / "run"
    settings = TINY_RUN | {"schedule": "constant", "keep_steps": [3, 5], "keep_last": 1, "dropout": 0.1}
    call("pretrain", **settings, data=text_file, out_dir=folder)
    return folder


def test_chosen_checkpoints_stay(trunk):
    assert [int(path.name[5:]) for path in sorted(trunk.glob("checkpoints/*"))] == [3, 5, 12]


def test_a_branch_is_the_run_that_was_planned_so(trunk, text_file, tmp_path):
    settings = TINY_RUN | COOLED | {"data": text_file, "dropout": 0.1}
    call("pretrain", **settings, out_dir=tmp_path / "planned")
    call("pretrain", **settings, out_dir=tmp_path / "branch", branch_from=trunk / "checkpoints/step-000005")
    assert weights_bytes(tmp_path / "branch") == weights_bytes(tmp_path / "planned")
    assert metrics(tmp_path / "branch", "loss") == metrics(tmp_path / "planned", "loss")[5:]


def test_a_branch_of_lora_is_the_run_that_was_planned_so(base_run, chat_file, tmp_path):
    settings = TINY_SFT | {"init_from": base_run, "data": chat_file, "lora_rank": 2, "warmup_steps": 1}
    call("sft", **settings, schedule="constant", keep_steps=[2], out_dir=tmp_path / "trunk")
    call("sft", **settings | COOLED, out_dir=tmp_path / "planned")
    call(
        "sft", **settings | COOLED, out_dir=tmp_path / "branch", branch_from=tmp_path / "trunk/checkpoints/step-000002"
    )
    assert weights_bytes(tmp_path / "branch") == weights_bytes(tmp_path / "planned")


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [
        (5, {"seed": 7}, "seed=.*not 7"),
        (5, {"dim": 64}, "dim=32, not 64"),
        (5, {"max_steps": 4}, "counts from the start"),
        (4, {}, "Beside it are step-000003"),
    ],
)
def test_a_branch_that_cannot_go_on_is_refused(trunk, text_file, tmp_path, step, changes, message):
    parent = trunk / f"checkpoints/step-{step:06}"
    with pytest.raises(UserError, match=message):
        call("pretrain", **TINY_RUN | changes, data=text_file, out_dir=tmp_path / "run", branch_from=parent)


def test_seeds_are_one_experiment(base_run, tmp_path, capsys, monkeypatch):
    def copy(name, loss, **settings):
        folder = shutil.copytree(base_run, tmp_path / name)
        meta = json.loads((folder / "training-meta.json").read_text())
        (folder / "training-meta.json").write_text(json.dumps(meta | {"settings": meta["settings"] | settings}))
        rows = [{"step": step, "tokens": 9, "seconds": 1, "val_loss": loss + 2 - step} for step in (1, 2)]
        (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return folder

    for seed in (1, 2, 3):
        copy(f"a{seed}", float(seed), seed=seed)
        copy(f"b{seed}", seed + 0.5, seed=seed, loops=2)
        (copy(f"c{seed}", seed + 5.0, seed=seed) / "source/model.py").write_text("edited")
    bands = []
    monkeypatch.setattr(Axes, "fill_between", lambda _, x, low, high, **style: bands.append([*low, *high]))
    call("plot", runs=tmp_path / "[abc]*", out=tmp_path / "plot.png")
    table = capsys.readouterr().out
    assert bands == [[2, 1, 4, 3], [2.5, 1.5, 4.5, 3.5], [7, 6, 9, 8]]
    assert "| final val_loss | 2 ± 1 | 2.5 ± 1 | 7 ± 1 |" in table
    assert "| +0.5, within the noise (p = 0.57) | +5, exceeds the noise (p = 0.0036) |" in table
    assert "| loops | - | 2 | - |" in table and "| code |  | the same | other model.py |" in table


@pytest.mark.parametrize(("t", "size"), [(4.303, 2), (2.776, 3), (2.228, 6)])
def test_the_noise_test_meets_students_table(t, size):
    values = np.arange(float(size))
    gap = t * np.sqrt(2 * values.var(ddof=1) / size)
    assert comparison.t_test(list(values), list(values + gap), False).p == pytest.approx(0.05, abs=1e-4)


@pytest.mark.parametrize("full_layers", [[], [0], [1]])
def test_a_window_goes_to_transformers_and_back(tmp_path, bpe, full_layers):
    model, ids = random_model(sliding_window=5, full_layers=full_layers), torch.arange(20)[None]
    hf.save(tmp_path, model, bpe)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(theirs).__name__ == "Qwen3ForCausalLM"
    torch.testing.assert_close(model(ids), theirs(ids).logits, atol=1e-4, rtol=1e-4)
    theirs.save_pretrained(tmp_path)
    assert hf.load(str(tmp_path), torch.device("cpu"))[0].config == model.config
    with pytest.raises(UserError, match="no sliding window"):
        call("export", init_from=tmp_path, out=tmp_path / "model.gguf")


def test_a_loss_may_read_the_logits_after_the_cross_entropy():
    def with_z(logits, targets, places):
        return nll(logits, targets, places) + logits.logsumexp(dim=1).square()

    model, ids = random_model().train(), torch.arange(20)[None]
    expected = with_z(model(ids)[0], ids[0], None)
    torch.testing.assert_close(model(ids, ids, measure=with_z)[0][0], expected)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
KEYS = st.integers(0, 2) | st.sampled_from(["1", "a:b", "tensor", ""]) | st.tuples(st.integers(0, 1))
STATES = st.recursive(
    LEAVES | st.lists(st.integers(0, 9), max_size=3).map(torch.tensor),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner) | st.just(Counter("ab")),
    max_leaves=12,
)


@given(STATES)
def test_nested_state_comes_back_as_it_was(value):
    tensors = {}
    outline = json.loads(json.dumps(kept.split(value, "state", tensors)))
    assert repr(
        kept.join(outline, {name: one.clone for name, one in tensors.items()}, lambda name, values, on_cpu: values)
    ) == repr(value)
