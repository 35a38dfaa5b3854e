import copy
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, random_model
from hypothesis import given
from hypothesis import strategies as st

import model as model_file
from common import hf, model_check, sampling
from common.parallel import World
from model import IGNORE, KVCache, ModelConfig, balance_loss, make_layouts, sdpa


def tokens(*shape):
    return torch.randint(300, shape, generator=torch.Generator().manual_seed(1))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(("dim", "width"), [(512, 1408), (768, 2048), (96, 256), (64, 192)])
def test_default_width_is_eight_thirds_rounded_up_to_64(dim, width):
    assert ModelConfig(dim=dim, vocab_size=9, seq_len=9).hidden_dim == width


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.sampled_from([0, 4]))
@torch.no_grad()
def test_a_prompt_fed_to_the_cache_in_pieces_gives_the_logits_of_one_pass(sizes, n_experts):
    model, inputs, cache = random_model(n_experts=n_experts), tokens(2, sum(sizes)), KVCache(32)
    whole = model(inputs)
    for piece in inputs.split(sizes, dim=1):
        torch.testing.assert_close(model(piece, cache=cache)[:, -1], whole[:, cache.length - 1], atol=2e-5, rtol=0)


def test_rope_tells_distant_positions_apart_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        cos = make_layouts(torch.zeros(1, 4098, 1), None, None, random_model().config)[0].cos[-2:]
    torch.testing.assert_close(cos[:, 0, 0], torch.tensor([4096.0, 4097.0]).cos())


@pytest.mark.parametrize("training", [False, True])
def test_the_chunked_loss_is_plain_cross_entropy(monkeypatch, training):
    model, inputs, targets = random_model().train(training), tokens(3, 9), tokens(3, 9).flip(0)
    targets[0, :4] = IGNORE
    plain = F.cross_entropy(model(inputs).mT, targets, reduction="none")
    monkeypatch.setattr(model_file, "CHUNK_LOGITS", 4 * 300)
    monkeypatch.setattr(model_file, "KEPT_LOGITS", 8 * 300)
    sizes = []
    model.lm_head.register_forward_hook(lambda head, x, logits: sizes.append(len(logits)))
    chunked, _ = model(inputs, targets)
    assert sizes == [4] * 6 + [3]
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(gradients(model, chunked.sum()), gradients(model, plain.sum()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("n_experts", [0, 4])
def test_a_batch_without_targets_adds_zero(n_experts):
    model = random_model(n_experts=n_experts)
    nll, balance = model(tokens(2, 5), torch.full((2, 5), IGNORE))
    assert nll.sum() == balance == 0
    assert all((gradient == 0).all() for gradient in gradients(model, nll.sum() + balance).values())


def test_an_expert_without_tokens_gets_a_zero_gradient():
    model = random_model(n_experts=8, experts_per_token=1)
    grads = gradients(model, model(tokens(1, 1), tokens(1, 1))[0].sum())
    assert sum(bool(grads[f"model.layers.0.mlp.experts.{e}.up_proj.weight"].any()) for e in range(8)) == 1


def test_the_main_loss_trains_a_top_1_router():
    model = random_model(n_experts=4, experts_per_token=1)
    grads = gradients(model, model(tokens(2, 8), tokens(2, 8))[0].sum())
    assert grads["model.layers.0.mlp.gate.weight"].abs().max() > 1e-2


def test_shared_experts_add_to_the_routed_ones():
    moe, x = random_model(n_experts=4, n_shared_experts=2).model.layers[0].mlp, torch.randn(1, 1, 32)
    top = moe.gate(x).softmax(-1).flatten().topk(2)
    routed = sum(p / top.values.sum() * moe.experts[e](x) for p, e in zip(*top, strict=True))
    torch.testing.assert_close(moe(x)[0], routed + moe.shared_expert(x))


def test_balance_loss_by_hand_and_without_padding():
    chosen = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    probabilities = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.3, 0.7], [0.0, 1.0]])
    routing = torch.stack([chosen, probabilities])[None, :, None]
    # Shares 2/3 and 1/3, mean probabilities 0.6 and 0.4, two experts, three real tokens.
    expected = 2 * (2 / 3 * 0.6 + 1 / 3 * 0.4) * 3
    assert balance_loss(routing, torch.tensor([[5, 5, 5, IGNORE]])).item() == pytest.approx(expected)


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 3, "full_layers": [0]}], ids=str)
def test_the_dense_model_compiles_to_one_graph(changes):
    model, inputs = random_model(**changes).train(), tokens(2, 8)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    grads = [gradients(model, forward(inputs, inputs)[0].sum()) for forward in (compiled, model)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    longer = tokens(3, 12)  # a second shape compiles again, with symbolic sizes
    torch.testing.assert_close(compiled(longer, longer)[0], model(longer, longer)[0])


def test_a_hook_keeps_the_logits_that_it_saw():
    model, inputs, seen = random_model().train(), tokens(2, 8), []
    expected = model(inputs).flatten(0, 1)
    model.lm_head.register_forward_hook(lambda head, x, logits: seen.append(logits))
    model(inputs, inputs)[0].sum().backward()
    torch.testing.assert_close(seen, [expected])


def test_a_changed_window_holds_from_the_next_pass():
    model, inputs = random_model().train(), tokens(2, 8)
    before = model(inputs)
    model.config.sliding_window = 2
    torch.testing.assert_close(model(inputs), random_model(sliding_window=2)(inputs))
    assert not torch.allclose(model(inputs), before)


def test_the_sampled_head_runs_the_users_own_layer():
    class Capped(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model, inputs, vocabulary = random_model().train(), tokens(2, 8), torch.tensor([3, 5, 299])
    model.lm_head = Capped(32, 300)
    sampled, _ = model(inputs, inputs, measure=lambda logits, *_: logits, vocabulary=vocabulary)
    expected = model(inputs)[..., vocabulary]
    torch.testing.assert_close(sampled, expected)
    torch.testing.assert_close(gradients(model, sampled.sum()), gradients(model, expected.sum()))


@pytest.mark.parametrize("rows", [1, 5, 64, 65])
@pytest.mark.parametrize("wide", sorted({False, sampling.WIDE_CPU}))
def test_the_kernels_for_few_rows_give_the_plain_product(monkeypatch, rows, wide):
    monkeypatch.setattr(sampling, "WIDE_CPU", wide)
    monkeypatch.setattr(sampling, "BLAS_ROWS", 0)
    layer, x = model_file.Linear(48, 96), torch.randn(rows, 3, 48)[:, -1:]
    sampling.use_few_row_matmuls(layer)
    assert type(layer) is not torch.nn.Linear
    with torch.inference_mode():
        torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)


@pytest.mark.parametrize("length, kv_heads", [(24, 4), (24, 2), (520, 2)])
def test_attention_in_half_precision_has_the_values_and_gradients_of_float32(length, kv_heads):
    torch.manual_seed(0)
    exact = [torch.randn(2, length, heads, 8, requires_grad=True) for heads in (4, kv_heads, kv_heads)]
    with torch.autocast("cpu", torch.bfloat16):
        ours = sdpa(*(tensor.bfloat16().transpose(1, 2) for tensor in exact), None).float()
    wanted = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in exact), is_causal=True, enable_gqa=True)
    slope = torch.randn_like(wanted)
    results = [[output, *torch.autograd.grad(output, exact, slope)] for output in (ours, wanted)]
    torch.testing.assert_close(*results, atol=0.05, rtol=0.02)


def test_the_file_runs_alone(tmp_path):
    shutil.copy(ROOT / "model.py", tmp_path)
    program = """
import torch
from model import *
model, ids = Transformer(ModelConfig(vocab_size=9, seq_len=8, n_experts=2)), torch.randint(9, (2, 8))
losses, _ = model(ids, ids)
losses.sum().backward()
print(f"{losses.mean().exp():.1f}", *model(ids, cache=KVCache(8)).shape)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "9.0 2 1 9\n", result.stderr


def test_a_loaded_model_has_right_second_derivatives_and_works_under_torch_func(tmp_path, bpe):
    hf.save(tmp_path, random_model(), bpe)
    model, _ = hf.load(str(tmp_path), torch.device("cpu"))
    model_check.speed_up(model, World(torch.device("cpu")))  # as flatlm.load does
    weights, inputs = dict(model.named_parameters()), tokens(2, 8)
    direction = {name: 0.1 * torch.randn_like(weight) for name, weight in weights.items()}

    def loss(weights, inputs=inputs):
        return torch.func.functional_call(model, weights, (inputs, inputs.flip(1)))[0].mean()

    def flat(tensors):
        return torch.cat([tensor.flatten() for tensor in tensors])

    def gradient_at(distance):
        return flat(torch.func.grad(loss)({n: w + distance * direction[n] for n, w in weights.items()}).values())

    differences = (gradient_at(2e-3) - gradient_at(-2e-3)) / 4e-3
    first = torch.autograd.grad(loss(weights), list(weights.values()), create_graph=True)
    backward = flat(torch.autograd.grad(first, list(weights.values()), list(direction.values())))
    forward = flat(torch.func.jvp(torch.func.grad(loss), (weights,), (direction,))[1].values())
    assert (backward - differences).norm() < 2e-3 * differences.norm()
    torch.testing.assert_close(forward, backward, atol=1e-4, rtol=1e-3)
    per_row = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, inputs[:, None])
    torch.testing.assert_close(flat(rows.mean(0) for rows in per_row.values()), gradient_at(0), atol=1e-5, rtol=1e-3)


def test_a_copy_of_a_model_computes_with_its_own_weights():
    model, inputs = random_model(), tokens(2, 8)
    model_check.speed_up(model, World(torch.device("cpu")))
    copied, before = copy.deepcopy(model), model(inputs, inputs)[0]
    model.load_state_dict(random_model(seed=1).state_dict())
    torch.testing.assert_close(copied(inputs, inputs)[0], before)
