"""On a GPU, each way of training must follow the CPU's curve. Without one, these are skipped."""

import pytest
import torch
from helpers import TINY_RUN, TINY_SFT, call, metrics

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
WAYS = [
    {"dtype": "float32", "compile": False},
    {"dtype": "auto"},
    {"dtype": "float16", "compile": False, "zero_stage": 3, "offload": True, "activation_checkpointing": True},
]


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("kind", ["dense", "moe", "sft", "lora"])
def test_cuda_follows_the_cpu(tmp_path, text_file, base_run, chat_file, kind, way):
    text, chats = TINY_RUN | {"data": text_file}, TINY_SFT | {"data": chat_file, "init_from": base_run}
    script, run = {
        "dense": ("pretrain", text),
        "moe": ("pretrain", text | {"n_experts": 4}),
        "sft": ("sft", chats),
        "lora": ("sft", chats | {"lora_rank": 2}),
    }[kind]
    call(script, **run, out_dir=tmp_path / "cpu")
    call(script, **run | way | {"device": "cuda", "sample_prompts": ["the"]}, out_dir=tmp_path / "cuda")
    assert metrics(tmp_path / "cuda", "loss") == pytest.approx(metrics(tmp_path / "cpu", "loss"), rel=0.05)
