import copy
import math

import pytest
import torch
from helpers import random_model
from hypothesis import given
from hypothesis import strategies as st

import pretrain
from common import optim, sharding
from common.optim import clip_and_step, make_optimizer
from common.schedule import lr_factor
from common.settings import OptimizerSettings, ScheduleSettings

NO_SCALER = torch.amp.GradScaler("cpu", enabled=False)


def fill_gradients(model, seed, size=1.0):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = size * torch.randn_like(parameter)


def both_after_three_steps(cfg, make_theirs):
    ours = random_model(tie_embeddings=True)
    theirs = copy.deepcopy(ours)
    for model, optimizer in ((ours, make_optimizer(ours, cfg)), (theirs, make_theirs(theirs))):
        for seed in range(3):
            fill_gradients(model, seed)
            optimizer.step()
    return ours, theirs


def test_adamw_is_pytorchs_without_decay_on_norms():
    def make_theirs(model):
        matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        groups = [{"params": matrices, "weight_decay": 0.3}, {"params": vectors, "weight_decay": 0}]
        return torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9))

    cfg = OptimizerSettings(optimizer="adamw", lr=0.01, betas=[0.8, 0.9], weight_decay=0.3)
    ours, theirs = both_after_three_steps(cfg, make_theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_muon_is_pytorchs_on_the_blocks_matrices():
    def make_theirs(model):
        matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
        return torch.optim.Muon(matrices, lr=0.1, momentum=0.9, weight_decay=0.2)

    ours, theirs = both_after_three_steps(OptimizerSettings(lr=0.1, weight_decay=0.2), make_theirs)
    for mine, other, start in zip(*(m.model.layers.parameters() for m in (ours, theirs, random_model())), strict=True):
        if mine.ndim == 2:
            assert (mine - other).norm() < 0.05 * (other - start).norm()  # theirs iterates in bfloat16


def test_muon_iterates_in_half_precision_unless_the_run_is_in_float32(monkeypatch):
    monkeypatch.setattr("common.devices.has_bfloat16", lambda device: True)
    half, exact = (pretrain.Settings(data="unused", dtype=dtype) for dtype in ("auto", "float32"))
    models = (*both_after_three_steps(half, lambda model: make_optimizer(model, exact)), random_model())
    rounded, precise, start = (model.model.layers[0].mlp.up_proj.weight for model in models)
    assert 0 < (rounded - precise).norm() < 0.05 * (precise - start).norm()


def test_lion_by_hand():
    param, state = torch.zeros(2), {}
    for step, grad in enumerate(([10.0, -1.0], [-0.5, 1.0]), start=1):
        optim.lion([param], [torch.tensor(grad)], [state], {"lr": 0.1, "betas": [0.9, 0.99]}, step)
    # The second signs are those of 0.9 * [0.1, -0.01] + 0.1 * [-0.5, 1].
    assert param.tolist() == pytest.approx([-0.2, 0.0])


def test_adafactor_is_transformers_with_an_absolute_rate():
    from transformers.optimization import Adafactor

    cfg = OptimizerSettings(optimizer="adafactor", lr=0.01, weight_decay=0)
    options = {"lr": 0.01, "scale_parameter": False, "relative_step": False}
    ours, theirs = both_after_three_steps(cfg, lambda model: Adafactor(model.parameters(), **options))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", optim.RULES)
def test_matrices_decay_as_configured_and_norms_and_biases_do_not(name):
    model = random_model(qkv_bias=True)
    before = copy.deepcopy(model)
    fill_gradients(model, 0, size=0)
    make_optimizer(model, OptimizerSettings(optimizer=name, lr=0.1, weight_decay=0.5)).step()
    for now, then in zip(model.parameters(), before.parameters(), strict=True):
        torch.testing.assert_close(now, then * (0.95 if now.ndim == 2 else 1))


def test_gradients_are_unscaled_before_they_are_clipped(monkeypatch):
    model, seen = random_model(), []
    monkeypatch.setitem(optim.RULES, "lion", lambda params, grads, *rest: seen.extend(g.flatten() for g in grads))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(3 * sum(p.sum() for p in model.parameters())).backward()
    norm = clip_and_step(make_optimizer(model, OptimizerSettings(optimizer="lion")), scaler, grad_clip=0.5)
    assert norm == pytest.approx(3 * math.sqrt(sum(p.numel() for p in model.parameters())), rel=1e-4)
    assert torch.cat(seen).norm().item() == pytest.approx(0.5, rel=1e-3)


def test_the_norm_of_a_large_gradient_is_accurate():
    assert sharding.norm([torch.full((30_000_000,), 0.1)]).item() == pytest.approx(0.1 * math.sqrt(3e7), rel=1e-3)


def test_a_gradient_that_is_not_finite_moves_no_weight():
    model = random_model()
    fill_gradients(model, 0)
    model.lm_head.weight.grad[0, 0] = math.nan
    assert math.isnan(clip_and_step(make_optimizer(model, OptimizerSettings()), NO_SCALER, 1.0))
    torch.testing.assert_close(model.state_dict(), random_model().state_dict(), atol=0, rtol=0)


@given(st.sampled_from(["cosine", "wsd", "constant"]), st.integers(1, 60), st.integers(0, 80), st.floats(0, 1))
def test_the_rate_is_positive_and_finite_throughout(schedule, total, warmup, fraction):
    cfg = ScheduleSettings(schedule=schedule, warmup_steps=warmup, min_lr_ratio=0, decay_fraction=fraction)
    factors = [lr_factor(step, total, cfg) for step in range(1, total + 1)]
    assert min(factors) > 0 and max(factors) == pytest.approx(1)


def test_cosine_restarts_are_pytorchs():
    cfg = ScheduleSettings(warmup_steps=0, min_lr_ratio=0.1, restart_period=5, restart_multiplier=2)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=5, T_mult=2, eta_min=0.1)
    for step in range(1, 41):
        assert lr_factor(step, 40, cfg) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_cosine_and_wsd_by_hand():
    cosine = ScheduleSettings(warmup_steps=2, min_lr_ratio=0.2)
    assert [lr_factor(step, 5, cosine) for step in range(1, 6)] == pytest.approx([0.5, 1, 1, 0.8, 0.4])
    wsd = ScheduleSettings(schedule="wsd", warmup_steps=2, min_lr_ratio=0, decay_fraction=0.5)
    assert [lr_factor(step, 8, wsd) for step in range(1, 9)] == pytest.approx([0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25])
