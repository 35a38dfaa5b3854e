"""Packing and the KV cache give the plain model's result or are switched off, and slips in an edit stop the run."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, TINY_RUN, TINY_SFT, assert_same_curve, call, in_turn, last_json, random_model, weights_bytes
from hypothesis import given
from hypothesis import strategies as st

import model as model_file
from common import model_check, stand_in
from common.chat.packing import pack
from common.console import UserError
from common.model_check import CACHE, PACKING
from common.parallel import World
from common.sampling import next_logits
from model import Attention, KVCache, Layout, ModelConfig
from model_t5 import SourceCache, T5Config

CPU = torch.device("cpu")
SIZES = TINY | {"vocab_size": 300, "seq_len": 32}


def switched_off(config=None, dtype=torch.float32):
    world, config = World(CPU, dtype), config or ModelConfig(**SIZES)
    model_check.check(config, world, packs=not config.has_encoder, generates=True, trains_on=config.seq_len)
    return world.switched_off


def notices(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "is switched off" in line]


def spoil(patch, way, how):
    """Make packed rows or the cache raise, or give values that are a fifth too large, or NaN."""
    sequences, extend = Layout.sequences, KVCache.extend

    def spoilt(values):
        if how == "raises":
            raise RuntimeError("no kernel image")
        return values * (1.2 if how == "wrong" else torch.nan)

    if way == PACKING:
        patch.setattr(Layout, "sequences", lambda self, q, k, v: sequences(self, q, k, spoilt(v) if self.spans else v))
    else:
        patch.setattr(KVCache, "extend", lambda self, layer, k, v: extend(self, layer, k, spoilt(v)))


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
def test_stock_models_pass_when_they_are_tried(monkeypatch, config, dtype):
    monkeypatch.setattr(stand_in, "STOCK_DIGEST", "")
    assert switched_off(config, dtype) == set()


@pytest.mark.parametrize("how", ["raises", "wrong", "nan"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", [PACKING, CACHE])
def test_only_the_faulty_way_is_switched_off(monkeypatch, capsys, way, dtype, how):
    spoil(monkeypatch, way, how)
    assert switched_off(dtype=dtype) == {way}
    (notice,) = notices(capsys)
    assert way in notice and ("no kernel image" in notice) == (how == "raises")


def test_a_run_with_faulty_packing_has_the_right_curve(tmp_path, base_run, chat_file, monkeypatch, capsys):
    run = TINY_SFT | {"data": chat_file, "init_from": base_run}
    call("sft", **run, out_dir=tmp_path / "sound")
    spoil(monkeypatch, PACKING, "wrong")
    call("sft", **run, out_dir=tmp_path / "faulty")
    assert len(notices(capsys)) == 1
    assert_same_curve(tmp_path / "faulty", tmp_path / "sound")


@pytest.mark.parametrize("way", [PACKING, CACHE])
def test_sampling_and_scoring_with_a_faulty_way_are_right(chat_run, chat_file, monkeypatch, capsys, way):
    call("eval", init_from=chat_run, data=chat_file)
    loss = last_json(capsys)["loss"]
    spoil(monkeypatch, way, "nan")
    call("generate", init_from=chat_run, prompts=["the cat likes likes", "小明"], temperature=0)
    assert capsys.readouterr().out == "a bird.\n---\nus.\n"
    call("eval", init_from=chat_run, data=chat_file)
    assert last_json(capsys)["loss"] == pytest.approx(loss, rel=1e-3)


def own_block_of_32(x):
    blocks = x.size(1) // 32
    means = x[:, : blocks * 32].unflatten(1, (blocks, 32)).mean(2).repeat_interleave(32, dim=1)
    return F.pad(means, (0, 0, 0, x.size(1) - blocks * 32))


LEAKS = {
    "the next token": lambda x: F.pad(x[:, 1:], (0, 0, 0, 1)),
    "the last of the context": lambda x: F.pad(x[:, 599:], (0, 0, 0, min(599, x.size(1)))),
    "the next token, late in the context": lambda x: F.pad(x[:, 501:], (0, 0, 500, 1))[:, : x.size(1)],
    "its own block": own_block_of_32,
    "the batch's mean": lambda x: x.mean(dim=0, keepdim=True),
    "the next row": lambda x: F.pad(x[1:], (0, 0, 0, 0, 0, 1)),
    "a later token in a batch only": lambda x: x.flip(1) * (len(x) > 1),
}


@pytest.mark.parametrize("name", LEAKS)
@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_leak_is_found_at_any_distance_and_across_the_batch(monkeypatch, name, only_in_training):
    forward = Attention.forward

    def leaking(self, x, layout):
        return forward(self, x, layout) + LEAKS[name](x) * (self.training or not only_in_training)

    monkeypatch.setattr(Attention, "forward", leaking)
    with pytest.raises(UserError, match="a position sees (a later token|other rows)"):
        switched_off(ModelConfig(**SIZES | {"seq_len": 600}))


def test_a_leak_through_the_targets_or_behind_a_zero_buffer_is_found(monkeypatch):
    in_chunks, start, forward = model_file.Model.in_chunks, Attention.__init__, Attention.forward

    def with_targets(self, head, measure, x, targets, *rest):
        return in_chunks(self, head, measure, x + self.embed(targets), targets, *rest)

    def with_buffer(self, *arguments):
        start(self, *arguments)
        self.mix = torch.nn.Buffer(torch.zeros(()))

    with monkeypatch.context() as patch, pytest.raises(UserError, match="through `targets`"):
        patch.setattr(model_file.Model, "in_chunks", with_targets)
        switched_off()
    monkeypatch.setattr(Attention, "__init__", with_buffer)
    monkeypatch.setattr(Attention, "forward", lambda self, x, layout: forward(self, x, layout) + self.mix * x.flip(1))
    with pytest.raises(UserError, match="a later token"):
        switched_off()


def test_experts_with_a_limit_on_their_tokens_leak(monkeypatch):
    forward = model_file.MLP.forward

    def with_capacity(self, x):  # an expert drops the last of the batch's tokens
        return forward(self, x) * (torch.arange(len(x)) < 12)[:, None]

    monkeypatch.setattr(model_file.MLP, "forward", with_capacity)
    with pytest.raises(UserError, match="a position sees"):
        switched_off(ModelConfig(**SIZES, n_experts=8))


def test_a_t5_writes_the_same_without_its_cache():
    model = T5Config(**SIZES, n_decoder_layer=2).build().eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    sources, beams = torch.randint(300, (2, 5)), torch.randint(300, (6, 3))
    model.switched_off = {CACHE}
    expected = torch.stack([model(row[None], sources=sources[[i // 3]])[0, -1] for i, row in enumerate(beams)])
    torch.testing.assert_close(next_logits(model, beams, SourceCache(sources)), expected)


def test_the_check_leaves_the_run_as_it_is(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(stand_in, "STOCK_DIGEST", "")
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
        "import model\n"
        "_own, _rank = model.Layout.sequences, int(os.environ['RANK'])\n"
        "model.Layout.sequences = lambda self, q, k, v: _own(self, q, k, v * (1 + _rank * bool(self.spans)))\n"
    )
    run = TINY_SFT | {"init_from": base_run, "data": chat_file, "max_steps": 3}
    in_turn(tmp_path, {"two": ("sft", run | {"zero_stage": 3, "configs": [config]})})
    call("sft", **run, out_dir=tmp_path / "one")
    assert (tmp_path / "two/log.txt").read_text().count("packing is switched off") == 1
    assert_same_curve(tmp_path / "two", tmp_path / "one")


def window_in_odd_blocks(query, key, index, config):
    return (key <= query) & (query - key < 3) if index % 2 else key <= query


def test_a_window_longer_than_the_check_is_not_taken_for_the_causal_rule():
    assert model_file.is_causal(lambda query, key: key <= query) and model_file.is_causal(lambda q, k: q >= k)
    assert not model_file.is_causal(lambda query, key: (key <= query) & (query - key < 10**6))
    assert not model_file.is_causal(lambda query, key: query <= key)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.sampled_from([0, 16]), st.booleans())
@torch.no_grad()
def test_every_path_obeys_the_rule_of_who_sees_whom(lengths, prefix, windowed):
    model, rng = random_model(), np.random.default_rng(0)
    start = rng.integers(300, size=prefix + 1)
    rows = [np.append(start, rng.integers(300, size=length)) for length in lengths]
    causal = model(torch.tensor(rows[0][None]))
    with pytest.MonkeyPatch.context() as patch:
        if windowed:
            patch.setattr(model_file, "sees", window_in_odd_blocks)
        alone = [model(torch.tensor(row[None]))[0] for row in rows]
        assert torch.allclose(alone[0], causal[0], atol=1e-4) == (not windowed or len(rows[0]) <= 3)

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


def test_a_window_keeps_packing_and_the_cache(monkeypatch):
    monkeypatch.setattr(model_file, "sees", window_in_odd_blocks)
    assert switched_off() == set()
