"""What a GPU needs of a step, as far as a CPU can show it."""

import numpy as np
import pytest
import torch
from helpers import TINY_RUN, call, metrics, random_model
from torch.utils.flop_counter import FlopCounterMode

from common import parallel
from common.chat.packing import pack
from common.parallel import World
from common.plan import flops_per_token


@pytest.mark.parametrize("end_to_end", [True, False])
def test_forward_and_backward_never_read_from_the_device(end_to_end):
    """A tensor on the meta device has no values, so any wait for one raises."""
    model = random_model().to("meta").train()
    batch = pack([(np.arange(n), np.arange(n) > 2) for n in (9, 5)], World(torch.device("meta")), end_to_end)
    losses = batch.sums(batch.scored(model(batch.inputs, batch.targets, batch.packing)[0]))
    (losses.sum() + model(batch.inputs, batch.targets)[0].sum()).backward()
    assert losses.shape == (2,) and all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_compiles_one_graph_once(tmp_path, text_file, monkeypatch, dtype):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(parallel.devices, "compiler_problem", lambda device: None)
    backend = {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward, "fullgraph": True}
    monkeypatch.setattr(torch, "compile", lambda model, **options: compile(model, **options | backend))
    torch.compiler.reset()
    run = TINY_RUN | {"dtype": dtype, "max_steps": 6, "micro_batch_size": 3, "sample_prompts": "a"}
    call("pretrain", **run, compile=True, data=text_file, out_dir=tmp_path)
    assert len(graphs) == 1


@pytest.mark.parametrize("n_experts", [0, 4])
def test_flops_are_those_that_pytorch_counts(n_experts):
    model, inputs = random_model(n_experts=n_experts), torch.randint(300, (2, 32))
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        model(inputs).sum().backward()
    assert 64 * flops_per_token(model.config, 32) == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_mfu_is_logged_where_the_peak_is_known(tmp_path, text_file, base_run):
    call("pretrain", **TINY_RUN | {"max_steps": 1}, peak_tflops=0.5, data=text_file, out_dir=tmp_path)
    (row,) = metrics(tmp_path)
    assert row["mfu"] == pytest.approx(row["tokens_per_second"] * flops_per_token(random_model().config, 32) / 0.5e12)
    assert not metrics(base_run, "mfu")
