"""The sampled softmax and the bigram start."""

import numpy as np
import pytest
import torch
from helpers import TINY, TINY_RUN, assert_same_curve, call, crash_at, in_turn, metrics, weights_bytes

import pretrain
from common import bigrams
from common.batching import Batch
from common.objective import SampledSoftmax
from common.parallel import World
from model import ModelConfig, Transformer, nll

CPU = World(torch.device("cpu"))
FAST = TINY_RUN | {"sampled_softmax": 0.75, "bigram_init": True, "batch_size": 3}


def test_a_model_that_minimises_the_sampled_loss_has_the_true_distribution():
    truth = 1 / torch.arange(1, 1025)
    truth /= truth.sum()
    unigram, random = truth.flip(0) / 2 + truth / 2, torch.Generator().manual_seed(0)  # other contexts differ
    logits = torch.zeros(1024, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.05)
    for step in range(400):
        targets, others = (torch.multinomial(one, 128, True, generator=random) for one in (truth, truth.flip(0)))
        batches = [Batch(one, one, 0, 0, target_ids=one.numpy()) for one in (targets, others)]
        sampled = SampledSoftmax(batches, unigram, step, CPU)
        assert len(sampled.candidates) <= 320 and torch.isin(targets, sampled.candidates).all()
        optimizer.zero_grad()
        sampled(logits[sampled.candidates].expand(128, -1), targets, targets).mean().backward()
        optimizer.step()
    learnt = logits.detach().softmax(dim=0)
    for tokens in (slice(0, 8), slice(8, 256), slice(256, 1024)):
        assert learnt[tokens].sum().item() == pytest.approx(truth[tokens].sum().item(), rel=0.15)


def test_a_target_that_is_no_candidate_is_an_error_and_not_another_label():
    ids = torch.arange(8)
    sampled = SampledSoftmax([Batch(ids, ids, 0, 0, target_ids=ids.numpy())], torch.full((500,), 1 / 500), 0, CPU)
    other = torch.tensor([min(set(range(500)) - set(sampled.candidates.tolist()))])
    with pytest.raises(IndexError, match="out of bounds"):
        sampled(torch.zeros(1, len(sampled.candidates), requires_grad=True), other, other)


def test_a_new_model_starts_near_the_entropy_of_a_markov_chain():
    random = np.random.RandomState(0)
    ids = [0]
    for step in random.randint(2, size=20_000):
        ids.append((3 * ids[-1] + step) % 20)  # one bit a token, and most of the vocabulary never occurs
    model = Transformer(ModelConfig(**TINY, vocab_size=50, seq_len=32))
    bigrams.initialise(model, [np.array(ids)], CPU)
    tokens = torch.tensor(ids[:33])
    assert nll(model(tokens[None, :-1])[0], tokens[1:], tokens).mean() < np.log(2) + 0.25
    assert len(model.model.embed_tokens.weight.unique(dim=0)) == 50


def test_the_curve_does_not_depend_on_micro_batches_processes_or_a_crash(text_file, tmp_path):
    options = FAST | {"data": text_file}
    call("pretrain", **options, out_dir=tmp_path / "one")
    assert len(metrics(tmp_path / "one", "sampled_loss")) == 9 and len(metrics(tmp_path / "one", "loss")) == 3
    with crash_at(pretrain, 6):
        call("pretrain", **options, out_dir=tmp_path / "broken")
    call("pretrain", **options, out_dir=tmp_path / "broken")
    assert weights_bytes(tmp_path / "broken") == weights_bytes(tmp_path / "one")
    jobs = {"ddp": options | {"micro_batch_size": 1}, "sharded": options | {"zero_stage": 3}}
    in_turn(tmp_path, {name: ("pretrain", job) for name, job in jobs.items()})
    for name in jobs:
        assert_same_curve(tmp_path / name, tmp_path / "one")


def test_validation_uses_the_full_softmax(text_file, tmp_path):
    for fraction in (0, 1):
        options = FAST | {"sampled_softmax": fraction, "max_steps": 1, "lr": 0}
        call("pretrain", **options, data=text_file, out_dir=tmp_path / str(fraction))
    (full,), (sampled,) = (metrics(tmp_path / name) for name in "01")
    assert full["val_loss"] == sampled["val_loss"] and full["loss"] != sampled["sampled_loss"] and "loss" not in sampled


def test_each_first_head_starts_by_looking_one_token_further_back():
    model = Transformer(ModelConfig(dim=64, n_layer=1, n_head=2, rope_theta=500, vocab_size=200, seq_len=32))
    ids = np.random.RandomState(0).randint(200, size=5000)
    bigrams.initialise(model, [ids], CPU)
    attention, seen = model.blocks()[0].self_attn, []
    attention.attend = lambda q, k, v, layout: seen.append(q @ k.mT) or v.transpose(1, 2)
    model(torch.tensor(ids[:3200]).view(100, 32))
    assert (31 - seen[0][:, :, -1].mean(dim=0).argmax(dim=1)).tolist() == [1, 2]
