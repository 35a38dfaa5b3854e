"""Every stage on each kind of pretend GPU, and the pretend GPU itself on planted mistakes."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from pretend_gpu import KINDS, by_line, gpu
from stages import JOBS, TRAINING, Stages
from torch import nn
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint

from common.run import Run

TOLERANCES = {"ampere": 0.04, "windows": 0.04, "turing": 0.01, "mps": 1e-3}  # by the precision of each
START_UP = {"model_check.py", "plan.py"}  # they run the plain pass, whose speed does not matter
# The host has to learn: where the targets are, which pictures to load, and how many tokens each expert gets.
WAITS_PER_FORWARD = {"t5": 1, "vision": 1, "moe": 2}
# Passes over a whole rollout, whose results the host reads at once: the reference, and PPO's old policy and critic.
SCORING_PASSES = {"grpo": 1, "ppo": 3}


@pytest.fixture(scope="module")
def stages(request, tmp_path_factory):
    return Stages(request, tmp_path_factory)


@contextlib.contextmanager
def second_step(seen):
    """From the end of the first step, which loads a teacher, through its logging, to the second one's validation."""
    step = SimpleNamespace(start=None, waits=None, micro_batches=0)
    real_due, real_add = Run.due, Run.add

    def due(run, every):
        if run.step == 1 and step.start is None:
            step.start = len(seen.waits)
        if run.step == 2 and step.waits is None:
            step.waits = seen.waits[step.start :]
        return real_due(run, every)

    def add(run, *tokens, **metrics):
        if run.step == 2 and tokens:
            step.micro_batches += 1
        real_add(run, *tokens, **metrics)

    with mock.patch.multiple(Run, due=due, add=add):
        yield step


def assert_few_waits(name, kind, step):
    assert step.micro_batches >= 3  # so that one more wait in each cannot hide
    sampling = [wait for wait in step.waits if "sampling.py" in wait.files]
    training = [wait for wait in step.waits if "sampling.py" not in wait.files]
    assert len(sampling) <= 1, by_line(sampling)  # the few tokens come back together

    optimizers = 2 if name == "ppo" else 1
    per_optimizer = 2 if kind == "turing" else 1  # the gradient's norm and, in float16, the loss scale
    ceiling = optimizers * per_optimizer + SCORING_PASSES.get(name, 0)
    ceiling += WAITS_PER_FORWARD.get(name, 0) * step.micro_batches
    assert len(training) <= ceiling, by_line(training)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", JOBS)
def test_a_stage_follows_the_cpu_on_its_fast_path(stages, name, kind):
    stages.on_cpu(name)
    eager = {"compile": False} if name in TRAINING else {}
    with gpu(kind) as seen, second_step(seen) as step:
        result = stages.run(name, device=KINDS[kind].device.type, dtype="auto", **eager)
    stages.assert_follows_the_cpu(name, result, TOLERANCES[kind])

    kernels = [kernel for kernel in seen.kernels if not kernel.files & START_UP]
    assert kernels
    if kind == "mps":  # it has no fused backward pass, and must wait for every copy
        return
    if name in TRAINING:
        assert_few_waits(name, kind, step)
    assert by_line(kernel for kernel in kernels if kernel.what == "math") == {}


@pytest.mark.parametrize("how", ["raises", "wrong"])
def test_a_faulty_gpu_kernel_is_switched_off_with_one_notice(stages, how):
    stages.on_cpu("sft")

    def spoilt(*arguments, **options):
        if how == "raises":
            raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build")
        return 2 * kernel(*arguments, **options)

    with gpu("ampere"):
        kernel = varlen.varlen_attn
        with mock.patch.object(varlen, "varlen_attn", spoilt):
            result = stages.run("sft", device="cuda", dtype="auto", compile=False, micro_batch_size=1)
    (notice,) = [line for line in result.notices.splitlines() if "is switched off" in line]
    assert notice.startswith("packing")
    stages.assert_follows_the_cpu("sft", result._replace(notices=""), TOLERANCES["ampere"])


def ones(*shape, device="cuda", **options):
    return torch.ones(shape, device=device, **options)


def attend(dtype=torch.bfloat16, kv_heads=4, head_dim=8, device="cuda", grad=False, **options):
    q = ones(2, 4, 16, head_dim, dtype=dtype, device=device, requires_grad=grad)
    k = ones(2, kv_heads, 16, head_dim, dtype=dtype, device=device)
    return F.scaled_dot_product_attention(q, k, k, enable_gqa=kv_heads != 4, **options)


def attend_varlen():
    x, borders = ones(4, 2, 8, dtype=torch.float16), torch.tensor([0, 4], dtype=torch.int32, device="cuda")
    return varlen.varlen_attn(x, x, x, borders, borders, 4, 4)


class BackwardOnTheHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.ones(3)


MISTAKES = {
    "mixed": ("ampere", "same device", lambda: ones(3) + torch.ones(3)),
    "sum_on_the_host": ("ampere", "same device", lambda: torch.zeros(()).add_(ones(3).sum())),
    "host_by_device_index": ("ampere", "same device", lambda: torch.ones(3)[ones(2, dtype=torch.long)]),
    "in_backward": ("ampere", "same device", lambda: BackwardOnTheHost.apply(ones(3, requires_grad=True)).backward()),
    "numpy": ("ampere", "to numpy", lambda: ones(3).numpy()),
    "host_generator": ("ampere", "generator", lambda: ones(3).multinomial(1, generator=torch.Generator())),
    "device_generator": ("ampere", "generator", lambda: torch.rand(3, generator=torch.Generator("cuda"))),
    "flash_on_windows": ("windows", "not enabled for build", attend_varlen),
    "flash_on_turing": ("turing", "Ampere", attend_varlen),
    "non_blocking": ("mps", "freed memory", lambda: torch.ones(3).to("mps", non_blocking=True)),
    "float64": ("mps", "float64", lambda: ones(3, device="mps").double()),
    "mask": ("mps", "misreads", lambda: attend(device="mps", attn_mask=ones(2, 1, 1, 16, device="mps") > 0)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_pretend_gpu_refuses_a_mistake(name):
    kind, message, mistake = MISTAKES[name]
    with gpu(kind), pytest.raises((RuntimeError, TypeError), match=message):
        mistake()


def test_waits_are_noted_by_line():
    waiting = [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: bool(x[0]),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x[: x.argmax()],
        lambda x: x.cpu(),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: torch.ones(3).to(x.device),
        lambda x: torch.tensor([1], device=x.device),
    ]
    with gpu("ampere") as seen:
        x = torch.ones(3).pin_memory().to("cuda", non_blocking=True)
        (x * torch.tensor(2.0))[x.long()].to("cpu", non_blocking=True)
        for wait in waiting:
            wait(x)
    lines = [f"test_pretend_gpus.py:{wait.__code__.co_firstlineno}" for wait in waiting]
    assert [wait.line for wait in seen.waits] == lines


@pytest.mark.parametrize(
    ("kind", "options", "kernel"),
    [
        ("ampere", {"kv_heads": 2}, "flash"),
        ("ampere", {"dtype": torch.float32}, "efficient"),
        ("windows", {}, "efficient"),
        ("windows", {"kv_heads": 2}, "math"),
        ("windows", {"head_dim": 12}, "math"),
        ("turing", {"dtype": torch.float16}, "efficient"),
        ("turing", {}, "math"),
        ("mps", {"dtype": torch.float32, "device": "mps"}, "math"),
    ],
    ids=str,
)
def test_only_the_math_kernel_keeps_its_probabilities(kind, options, kernel):
    saved = []
    with gpu(kind) as seen, torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda _: None):
        attend(grad=True, **options)
    assert [event.what for event in seen.kernels] == [kernel]
    assert ((2, 4, 16, 16) in saved) == (kernel == "math")


def test_modules_checkpoints_and_gradients_stay_on_the_device():
    def gradients(device):
        torch.manual_seed(0)
        with torch.device(device):
            first = nn.Linear(8, 8)
        rest = nn.Sequential(nn.RMSNorm(8), nn.Dropout(0.5))
        rest.register_buffer("shift", torch.arange(8.0))
        rest.to(device)
        with torch.random.fork_rng():
            x = torch.randn(3, 8, device=device)
        y = checkpoint(lambda x: rest(first(x)) + rest.shift, x, use_reentrant=False)
        return torch.autograd.grad(y.square().sum(), [*first.parameters(), *rest.parameters()])

    with gpu("ampere"):
        found = gradients("cuda")
        assert all(gradient.is_cuda for gradient in found)
    with mock.patch.object(torch.cuda, "device_count", lambda: 0):
        torch.testing.assert_close(found, gradients("cpu"))


@pytest.mark.parametrize("skip_matmuls", [False, True])
def test_counted_bytes_are_those_worked_by_hand(skip_matmuls):
    with gpu("ampere", memory=10**6, count_bytes=True, skip_matmuls=skip_matmuls) as seen:
        weight, x = ones(64, 32, requires_grad=True), ones(10, 32)
        held = 4 * (64 * 32 + 10 * 32)
        with torch.autocast("cuda", torch.bfloat16):
            y = F.linear(x, weight)
            assert seen.live_bytes == held + 2 * (64 * 32 + 10 * 32 + 10 * 64)  # two casts and the product
        assert bool(y.any()) != skip_matmuls
        y.backward(y.detach())
        assert seen.live_bytes == held + 2 * 10 * 64 + 4 * 64 * 32
        assert seen.peak_bytes == seen.live_bytes + 2 * 64 * 32  # the gradient was in both precisions at once

        before = seen.live_bytes
        normed = F.rms_norm(weight, (32,))
        assert seen.live_bytes == before + 4 * (normed.numel() + len(normed))  # and one number for each row
        with torch.inference_mode():
            assert bool(F.linear(x, weight).any()) != skip_matmuls
        with pytest.raises(torch.OutOfMemoryError):
            ones(250_000)


def test_nothing_stays_behind():
    def state():
        patched = torch.cuda.is_available, torch.Generator, varlen.varlen_attn
        return patched, torch.get_float32_matmul_precision(), torch.backends.cuda.cudnn_sdp_enabled()

    before = state()
    with pytest.raises(ZeroDivisionError), gpu("ampere"):
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.enable_cudnn_sdp(False)
        x = ones(3)
        raise ZeroDivisionError
    assert state() == before
    assert x.numpy().sum() == 3
