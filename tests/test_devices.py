"""What flatlm makes of a machine's GPU and PyTorch build."""

import pytest
import torch
from helpers import random_model
from torch.profiler import profile

from common import devices
from common.console import UserError
from common.sampling import complete
from common.settings import SamplingSettings


@pytest.mark.parametrize(
    ("capability", "built", "problem"),
    [
        ((8, 9), ["sm_75", "sm_86", "sm_90"], None),
        ((7, 0), ["sm_75", "sm_86"], "try cu126"),
        ((12, 0), ["sm_50", "sm_86", "sm_90"], "newer CUDA"),
        ((12, 0), ["sm_86", "sm_90", "compute_90"], None),
        ((11, 0), ["sm_90", "sm_100", "sm_120", "compute_120"], "newer CUDA"),
        ((9, 4), ["gfx90a", "gfx942"], None),
    ],
)
def test_a_gpu_that_the_build_has_no_kernels_for_is_noticed(monkeypatch, capability, built, problem):
    facts = {"is_available": True, "device_count": 1, "get_device_capability": capability, "get_arch_list": built}
    for name, value in (facts | {"get_device_name": "a GPU"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    if problem:
        with pytest.raises(UserError, match=problem):
            devices.choose_device("cuda")
    else:
        assert devices.choose_device("auto").type == "cuda"


def test_sampling_under_autocast_casts_each_weight_once(bpe):
    model = random_model(vocab_size=bpe.size)
    with profile(record_shapes=True) as profiler, torch.autocast("cpu", torch.bfloat16):
        (written,) = complete(model, bpe, [[1, 2]], SamplingSettings(max_new_tokens=6), torch.Generator())
    casts = [event.input_shapes[0] for event in profiler.events() if event.name == "aten::_to_copy"]
    assert len(written.ids) > 1 and casts.count(list(model.lm_head.weight.shape)) == 1
