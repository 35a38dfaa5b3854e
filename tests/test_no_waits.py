"""What lets a GPU work ahead of the host: decisions on the device, and saves in the background."""

import math
import threading

import pytest
import torch
from helpers import TINY_RUN, call, metrics, random_model
from pretend_gpu import by_line, gpu

import pretrain
from common import checkpoint, orthogonal
from common.optim import clip_and_step, make_optimizer
from common.run_folder import RunFolder
from common.sampling import complete
from common.settings import OptimizerSettings, SamplingSettings

CPU = torch.device("cpu")
ON_GPU = TINY_RUN | {"device": "cuda", "dtype": "auto", "compile": False, "eval_every": 0, "save_every": 0}


@pytest.mark.parametrize("kind", ["ampere", "turing"])
def test_pretraining_does_not_wait_between_log_lines(text_file, tmp_path, monkeypatch, kind):
    counts, schedule = [], pretrain.lr_factor
    options = ON_GPU | {"sampled_softmax": 0.5, "max_steps": 6, "log_every": 5, "micro_batch_size": 3}
    with gpu(kind) as seen:
        monkeypatch.setattr(pretrain, "lr_factor", lambda *args: counts.append(len(seen.waits)) or schedule(*args))
        call("pretrain", **options, data=text_file, out_dir=tmp_path)
    assert by_line(seen.waits[counts[1] : counts[4]]) == {} and counts[5] > counts[4]
    assert metrics(tmp_path, "step") == [5, 6]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_device_clips_and_skips_as_the_host_does(optimizer):
    def train(device):
        model = random_model().to(device)
        stepper = make_optimizer(model, OptimizerSettings(optimizer=optimizer, lr=0.01))
        norms = []
        for factor in (math.inf, 1.0, math.nan, 1e-4):
            ids = torch.arange(16, device=device)[None]
            (model(ids, ids)[0].sum() * factor).backward()
            norms.append(clip_and_step(stepper, torch.amp.GradScaler(enabled=False), 1.0, wait=False))
        return [weight.cpu() for weight in model.parameters()], int(stepper.steps), norms[-1]

    expected, _, _ = train("cpu")
    with gpu("ampere"):
        weights, steps, norm = train("cuda")
    assert steps == 2 and isinstance(norm, torch.Tensor)
    torch.testing.assert_close(weights, expected, atol=2e-4, rtol=0)


def test_training_goes_on_while_a_checkpoint_is_sealed_and_a_failure_stops_the_run(text_file, tmp_path, monkeypatch):
    went_on, seal, schedule = threading.Event(), checkpoint.seal, pretrain.lr_factor

    def slow_seal(folder, state):
        assert went_on.wait(30)
        if state["step"] == 4:
            raise OSError("the disk is full")
        seal(folder, state)

    monkeypatch.setattr(checkpoint, "seal", slow_seal)
    monkeypatch.setattr(
        pretrain, "lr_factor", lambda step, *rest: (step == 3 and went_on.set()) or schedule(step, *rest)
    )
    with gpu("ampere"), pytest.raises(OSError, match="disk is full"):
        call("pretrain", **ON_GPU | {"save_every": 2, "keep_last": 1}, data=text_file, out_dir=tmp_path)
    assert RunFolder(tmp_path).checkpoint_steps() == [2] and not checkpoint.damage(RunFolder(tmp_path).checkpoint(2))


def test_decoding_waits_once_in_eight_tokens(bpe):
    prompts, cfg = [[5, 6, 7]], SamplingSettings(temperature=0, max_new_tokens=24)
    expected = complete(random_model(), bpe, prompts, cfg, torch.Generator())
    with gpu("ampere") as seen:
        model = random_model().to("cuda")
        before = len(seen.waits)
        assert complete(model, bpe, prompts, cfg, torch.Generator("cuda")) == expected
    assert len(expected[0].ids) == 24 and len(seen.waits) - before == 3


def test_steps_on_the_gram_matrix_are_those_on_the_matrix():
    torch.manual_seed(0)
    wide = torch.randn(2, 16, 4) @ torch.randn(2, 4, 128) + 0.01 * torch.randn(2, 16, 128)
    expected = orthogonal.orthogonalize(wide.double()).float()
    torch.testing.assert_close(orthogonal.orthogonalize(wide), expected, atol=2e-3, rtol=0)
