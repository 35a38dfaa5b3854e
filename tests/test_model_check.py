"""Shortcuts give the plain model's result, and one that does not is switched off."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, TINY_RUN, TINY_SFT, assert_same_curve, call, in_turn, last_json, random_model, weights_bytes
from hypothesis import given
from hypothesis import strategies as st

import model as model_file
from common import attention, fast_loss, hf, kernels, model_check, shortcuts
from common.chat.packing import pack
from common.parallel import World
from common.sampling import next_logits
from model import KVCache, ModelConfig
from model_t5 import SourceCache, T5Config

CPU = torch.device("cpu")
LAYOUTS = [
    shortcuts.PADDED_ROWS,
    shortcuts.PACKING,
    shortcuts.SHARED_PREFIXES,
    shortcuts.CACHE,
    shortcuts.PADDED_PROMPTS,
]
SIZES = TINY | {"vocab_size": 300, "seq_len": 32}


def switched_off(config=None, dtype=torch.float32):
    world = World(CPU, dtype)
    model_check.check(config or ModelConfig(**SIZES), world, LAYOUTS, trains=True)
    return world.switched_off


def notices(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "is switched off" in line]


def spoil(patch, owner, name, how):
    """Make a function raise, or return values that are a fifth too large, or NaN."""
    original = getattr(owner, name)

    def spoilt(*arguments, **options):
        if how == "raises":
            raise RuntimeError("no kernel image")
        result = original(*arguments, **options)
        factor = 1.2 if how == "wrong" else torch.nan
        return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor

    patch.setattr(owner, name, staticmethod(spoilt) if name == "backward" else spoilt)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "config",
    [
        ModelConfig(**SIZES),
        ModelConfig(**SIZES | {"n_experts": 8, "n_shared_experts": 1}),
        ModelConfig(**SIZES | {"n_layer": 24, "qk_norm": False, "qkv_bias": True, "tie_embeddings": True}),
        ModelConfig(dim=8, n_head=2, vocab_size=3, seq_len=1),
        T5Config(**SIZES, n_decoder_layer=2, gated=False),
    ],
    ids=["dense", "experts", "deep", "least", "t5"],
)
def test_stock_models_keep_every_shortcut(config, dtype):
    assert switched_off(config, dtype) == set()


@pytest.mark.parametrize("how", ["raises", "wrong", "nan"])
@pytest.mark.parametrize(
    ("owner", "name", "shortcut", "dtype"),
    [
        (F, "scaled_dot_product_attention", shortcuts.FUSED_ATTENTION, torch.float32),
        (F, "scaled_dot_product_attention", shortcuts.FUSED_ATTENTION, torch.bfloat16),
        (F, "scaled_dot_product_attention", shortcuts.FUSED_ATTENTION, torch.float16),
        (attention, "attend_apart", shortcuts.FUSED_ATTENTION, torch.float32),
        (kernels.FastRMSNorm, "backward", shortcuts.NORM, torch.float32),
        (kernels._FewRowsLinear, "forward", shortcuts.FEW_ROWS, torch.float32),
        (kernels, "cast_once", shortcuts.CAST_ONCE, torch.bfloat16),
        (fast_loss, "_in_chunks", shortcuts.CHUNKED_LOSS, torch.float32),
        (fast_loss._InPlaceNLL, "backward", shortcuts.IN_PLACE_LOSS, torch.bfloat16),
        (KVCache, "extend", shortcuts.CACHE, torch.float32),
    ],
)
def test_only_the_faulty_shortcut_is_switched_off(monkeypatch, capsys, owner, name, shortcut, dtype, how):
    spoil(monkeypatch, owner, name, how)
    assert switched_off(dtype=dtype) == {shortcut}
    (notice,) = notices(capsys)
    assert shortcut in notice and ("no kernel image" in notice) == (how == "raises")


@pytest.mark.parametrize("how", ["raises", "wrong"])
@pytest.mark.parametrize("script", ["pretrain", "sft"])
def test_a_run_with_a_faulty_kernel_has_the_right_curve(
    tmp_path, text_file, base_run, chat_file, monkeypatch, capsys, script, how
):
    """A new model's attention adds nothing at first, since its output layer starts at zero."""
    run = TINY_RUN | {"data": text_file} if script == "pretrain" else TINY_SFT | {"data": chat_file}
    run |= {"init_from": base_run} if script == "sft" else {}
    call(script, **run, out_dir=tmp_path / "sound")
    assert "fused attention" in capsys.readouterr().out
    spoil(monkeypatch, F, "scaled_dot_product_attention", how)
    call(script, **run, out_dir=tmp_path / "faulty")
    output = capsys.readouterr()
    assert output.err.count("is switched off") == 1 and "fused attention" not in output.out
    assert_same_curve(tmp_path / "faulty", tmp_path / "sound")


@pytest.mark.parametrize(("owner", "name"), [(F, "scaled_dot_product_attention"), (KVCache, "extend")])
def test_sampling_and_scoring_with_a_faulty_shortcut_are_right(chat_run, chat_file, monkeypatch, capsys, owner, name):
    call("eval", init_from=chat_run, data=chat_file)
    loss = last_json(capsys)["loss"]
    spoil(monkeypatch, owner, name, "nan")
    call("generate", init_from=chat_run, prompts=["the cat likes likes", "小明"], temperature=0)
    output = capsys.readouterr()
    assert output.out == "a bird.\n---\nus.\n" and output.err.count("is switched off") == 1
    call("eval", init_from=chat_run, data=chat_file)
    assert last_json(capsys)["loss"] == pytest.approx(loss, rel=1e-3)


def test_a_t5_writes_the_same_without_its_cache():
    model = hf.new(T5Config(**SIZES, n_decoder_layer=2)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    sources, beams = torch.randint(300, (2, 5)), torch.randint(300, (6, 3))
    model.switched_off = {shortcuts.CACHE}
    expected = torch.stack([model(row[None], sources=sources[[i // 3]])[0, -1] for i, row in enumerate(beams)])
    torch.testing.assert_close(next_logits(model, beams, SourceCache(sources)), expected)


def test_the_check_leaves_the_run_format_of(tmp_path, text_file):
    state = torch.get_rng_state()
    switched_off()
    assert torch.equal(torch.get_rng_state(), state)
    for check in (True, False):
        call("pretrain", **TINY_RUN, dropout=0.1, check_model=check, data=text_file, out_dir=tmp_path / str(check))
    assert weights_bytes(tmp_path / "True") == weights_bytes(tmp_path / "False")


def test_a_fault_in_one_process_is_heeded_by_all(tmp_path, base_run, chat_file):
    config = tmp_path / "faulty.py"
    config.write_text(
        "import os\n"
        "from common import attention\n"
        "if os.environ['RANK'] == '1':\n"
        "    attention.attend_apart = lambda q, *rest: q.transpose(1, 2)\n"
    )
    run = TINY_SFT | {"init_from": base_run, "data": chat_file, "max_steps": 3}
    in_turn(tmp_path, {"two": ("sft", run | {"zero_stage": 3, "configs": [config]})})
    call("sft", **run, out_dir=tmp_path / "one")
    assert (tmp_path / "two/log.txt").read_text().count("fused attention is switched off") == 1
    assert_same_curve(tmp_path / "two", tmp_path / "one")


def window_in_odd_blocks(query, key, index, config):
    return (key <= query) & (query - key < 3) if index % 2 else key <= query


def test_a_window_longer_than_the_check_is_not_taken_for_the_causal_rule(monkeypatch):
    config = ModelConfig(**SIZES)
    assert attention.is_causal(0, config)
    monkeypatch.setattr(model_file, "sees", lambda query, key, *_: (key <= query) & (query - key < 10**6))
    assert not attention.is_causal(0, config)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.sampled_from([0, 16]), st.booleans(), st.booleans())
@torch.no_grad()
def test_every_path_obeys_the_rule_of_who_sees_whom(lengths, prefix, fast, windowed):
    model, rng = random_model(), np.random.default_rng(0)
    start = rng.integers(300, size=prefix + 1)
    rows = [np.append(start, rng.integers(300, size=length)) for length in lengths]
    causal = model(torch.tensor(rows[0][None]))
    with pytest.MonkeyPatch.context() as patch:
        if windowed:
            patch.setattr(model_file, "sees", window_in_odd_blocks)
        alone = [model(torch.tensor(row[None]))[0] for row in rows]
        assert torch.equal(alone[0], causal[0]) == (not windowed or len(rows[0]) <= 3)
        if fast:
            kernels.speed_up(model, World(CPU))

        losses = [
            F.cross_entropy(logits[prefix:-1], torch.tensor(row[prefix + 1 :]), reduction="none")
            for logits, row in zip(alone, rows, strict=True)
        ]
        for end_to_end, share in [(False, False), (True, False), (True, True)]:
            batch = pack([(row, np.arange(len(row)) > prefix) for row in rows], World(CPU), end_to_end, share)
            packed = batch.scored(model(batch.inputs, batch.targets, batch.packing)[0])
            torch.testing.assert_close(packed, torch.cat(losses), atol=1e-4, rtol=0)

        width, cache = max(map(len, rows)), KVCache(4)
        padded = torch.tensor(np.stack([np.pad(row, (width - len(row), 0)) for row in rows]))
        cache.padding = torch.tensor([[width - len(row)] for row in rows]) if len(set(lengths)) > 1 else None
        model(padded[:, :-1], cache=cache)
        last = torch.stack([logits[-1] for logits in alone])
        torch.testing.assert_close(model(padded[:, -1:], cache=cache)[:, 0], last, atol=1e-4, rtol=0)


def test_a_window_keeps_every_shortcut(monkeypatch):
    monkeypatch.setattr(model_file, "sees", window_in_odd_blocks)
    assert switched_off() == set()


def test_the_loss_is_tried_in_several_chunks_and_blocks(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fast_loss, "checkpoint", lambda work, *chunk, **options: work(*chunk).detach())
        patch.setattr(model_check.edit_check, "is_edited", lambda config: True)
        assert switched_off() == {shortcuts.CHUNKED_LOSS}
    softmax, blocks = torch.softmax, []
    monkeypatch.setattr(torch, "softmax", lambda x, **options: blocks.append(len(x)) or softmax(x, **options))
    fast_loss.fast_nll(torch.zeros(14, 96), torch.zeros(14, dtype=torch.long), None)
    assert blocks == [7, 7]
