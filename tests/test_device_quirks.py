"""What Macs, Windows, WSL and older GPUs do differently, on the pretend ones."""

import errno
import io
import re
from unittest import mock

import families
import pytest
import torch
from helpers import TINY_RUN, TINY_SFT, call, crash_at, metrics, random_model, weights_bytes
from pretend_gpu import gpu, unwatched

import model as model_file
import pretrain
from common import console, hf
from common.inference.loaded import Loaded
from common.sampling import pick
from common.settings import SamplingSettings


def test_checkpointing_with_dropout_has_the_plain_gradient_on_a_mac():
    own = torch.Generator()  # a Mac's GPU has a generator of its own

    def dropout(x, p=0.5, training=True, inplace=False):
        with unwatched():
            kept = torch.rand(x.shape, generator=own) >= p
        return x * kept.to(x.device)

    def gradient(recompute):
        model, ids = random_model(dropout=0.2).to("mps").train(), torch.arange(64).view(2, 32).to("mps")
        model.model.recompute = recompute
        own.manual_seed(0)
        for _ in range(2):  # a second micro-batch draws on where the first has stopped
            model(ids, ids)[0].sum().backward()
        return [weight.grad.cpu() for weight in model.parameters()]

    states = mock.patch.multiple(torch.mps, get_rng_state=own.get_state, set_rng_state=own.set_state)
    with gpu("mps"), states, mock.patch("torch.nn.functional.dropout", dropout):
        torch.testing.assert_close(gradient(True), gradient(False))


def test_a_mac_never_draws_a_token_of_probability_zero():
    logits = torch.tensor([[0.0, 30.0, 0.0]])
    with gpu("mps"), mock.patch("torch.multinomial", lambda *_, **__: torch.tensor([[2]], device="mps")):
        assert pick(logits.to("mps"), None, SamplingSettings(top_k=0, top_p=0.9), None).tolist() == [1]


def test_a_closed_pipe_on_windows_is_no_error(monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            tried.append(text)
            raise OSError(errno.EINVAL, "Invalid argument")

    tried = []
    monkeypatch.setattr("sys.stdout", Closed())
    console.say("step 1")
    assert tried == ["step 1"]


def test_a_model_that_overflows_float16_trains_on_a_gpu_without_bfloat16(tmp_path, bpe, chat_file, capsys):
    base = families.save("gemma3_text", tmp_path / "base", bpe, settings=families.WINDOWED)
    for layer in base.model.layers:
        layer.post_feedforward_layernorm.weight.data[0] = 50_000
    base.save_pretrained(tmp_path / "base")
    run = TINY_SFT | {"init_from": tmp_path / "base", "data": chat_file, "max_steps": 2, "lora_rank": 2}
    with gpu("turing"):
        call("sft", **run | {"device": "cuda", "dtype": "auto"}, out_dir=tmp_path / "run")
    assert None not in metrics(tmp_path / "run", "loss") and "float32" in capsys.readouterr().out


def test_grouped_heads_of_a_foreign_model_avoid_the_math_kernel(tmp_path, bpe):
    families.save("smollm3", tmp_path, bpe)
    with gpu("windows") as seen:
        model, _ = hf.load(str(tmp_path), torch.device("cuda"), torch.bfloat16)
        assert model.config.n_kv_head < model.config.n_head
        with torch.autocast("cuda", torch.bfloat16):
            model.train()(*[torch.arange(16, device="cuda")[None]] * 2)
    assert {kernel.what for kernel in seen.kernels} == {"efficient"}


def test_a_loaded_model_decodes_without_cudnn(base_run):
    allowed, sdpa = [], model_file.sdpa
    with gpu("ampere"):
        loaded = Loaded(str(base_run), "cuda", None, None)
        with mock.patch("model.sdpa", lambda *x: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()) or sdpa(*x)):
            loaded.generate("the", max_new_tokens=2)
    assert set(allowed) == {False}


@pytest.mark.parametrize("memory", [4, 6, 12, 24])
def test_the_micro_batches_of_a_compiled_step_have_one_shape(text_file, capsys, memory):
    call("pretrain", "config/laptop.py", data=text_file, device="cuda", device_memory=memory, dry_run=True)
    tokens = int(re.search(r"up to ([\d,]+) tokens", capsys.readouterr().out)[1].replace(",", ""))
    assert 128 * 512 % tokens == 0


def test_the_batch_grows_in_quarters_whatever_the_micro_batches_and_resumes_exactly(tmp_path, text_file):
    run = TINY_RUN | {"data": text_file, "batch_size": 8, "batch_ramp": 0.5}
    call("pretrain", **run, out_dir=tmp_path / "whole")
    rows = torch.tensor([0, *metrics(tmp_path / "whole", "tokens")]).diff() // 32
    assert rows.tolist() == [2, 2, 4, 4, 6, 6, *[8] * 6]
    with crash_at(pretrain, 6):
        call("pretrain", **run, out_dir=tmp_path / "broken")
    call("pretrain", **run, out_dir=tmp_path / "broken")
    assert weights_bytes(tmp_path / "broken") == weights_bytes(tmp_path / "whole")
    call("pretrain", **run, micro_batch_size=3, out_dir=tmp_path / "pieces")
    assert metrics(tmp_path / "pieces", "loss") == pytest.approx(metrics(tmp_path / "whole", "loss"), rel=2e-3)
