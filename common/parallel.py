"""Devices and processes: who computes where, in which precision, and how gradients add up."""

import ctypes
import os
import platform
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.batching import Batch
from common.console import UserError, notice
from common.settings import BaseSettings


@dataclass(kw_only=True)
class DeviceSettings(BaseSettings):
    device: str = "auto"  # cuda, cuda:N, mps or cpu; auto: the first of these that works
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the matmuls; auto: by hardware support
    threads: int | None = None  # CPU threads of each process; None: the cores, shared out

    LIMITS: ClassVar[dict] = {"threads": (1, 4096)}


@dataclass
class World:
    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    control: Any = None  # a CPU group for small agreements. It has no practical time limit

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self) -> Any:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def to_device(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def sum(self, values: Sequence[float]) -> list[float]:
        """Add numbers up over all processes. Every process must call it."""
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.control)
        return totals.tolist()

    def broadcast(self, value: Any) -> Any:
        """The main process's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def interleave(self, mine: list) -> list:
        """All processes' results, in the order of a list of which each took `[rank::size]`."""
        shares = [mine] * self.size
        if self.size > 1:
            dist.all_gather_object(shares, mine, group=self.control)
        return [shares[i % self.size][i // self.size] for i in range(sum(map(len, shares)))]

    def barrier(self) -> None:
        self.sum([0])

    @contextmanager
    def one_first(self) -> Iterator[None]:
        """One process on each node goes first, to prepare or download. The others then find it done."""
        if self.local_rank != 0:
            self.barrier()
        yield
        if self.local_rank == 0:
            self.barrier()
        self.barrier()

    def __str__(self) -> str:
        cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if cuda else f"threads: {torch.get_num_threads()}"
        return f"{self.size} x {self.device.type} ({name}), {str(self.dtype).removeprefix('torch.')}"


@contextmanager
def start(cfg: DeviceSettings) -> Iterator[World]:
    device = choose_device(cfg.device)
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    devices = torch.cuda.device_count() if device == torch.device("cuda") else 1
    if device.type != "cpu" and local_size > devices:
        notice(f"{local_size} processes but {devices} GPU: the spare processes exit, and the result is the same")
        if not (kept := place(rank, size, local_size, devices)):
            raise SystemExit(0)
        (rank, size), local_size = kept, devices
    if device.type == "cuda":
        device = torch.device("cuda", local_rank if device.index is None else device.index)
        torch.cuda.set_device(device)
    _tune_cpu(cfg.threads, local_size)
    world = World(device, choose_dtype(cfg.dtype, device), rank, size, local_rank)
    if size > 1:
        backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, rank=rank, world_size=size)
        world.control = dist.new_group(backend="gloo", timeout=timedelta(days=30))
    yield world
    if size > 1:
        world.barrier()
        dist.destroy_process_group()


def place(rank: int, size: int, local_size: int, devices: int) -> tuple[int, int] | None:
    """The rank and world size among the processes that get a GPU. Two on one GPU are slower than one."""
    node, local_rank = divmod(rank, local_size)
    kept = min(devices, local_size)
    return (node * kept + local_rank, size // local_size * kept) if local_rank < kept else None


def choose_device(name: str) -> torch.device:
    if name == "auto":
        if not (problem := _cuda_problem()):
            return torch.device("cuda")
        if shutil.which("nvidia-smi") and "CUDA_VISIBLE_DEVICES" not in os.environ:
            notice(f"warning: there is an NVIDIA driver, but {problem}. See pytorch.org/get-started for a build")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    kind, _, index = name.lower().partition(":")
    if kind not in ("cuda", "mps", "cpu") or not (index == "" or index.isdecimal()):
        raise UserError(f"device must be auto, cuda, cuda:N, mps or cpu, not '{name}'")
    if kind == "cuda" and (problem := _cuda_problem(int(index or 0))):
        raise UserError(f"device={name}, but {problem}")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError("device=mps, but this machine or this PyTorch has no Apple GPU support")
    return torch.device(kind, int(index)) if index else torch.device(kind)


def _cuda_problem(index: int = 0) -> str | None:
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        return f"PyTorch {torch.__version__} finds no such GPU"
    major, minor = torch.cuda.get_device_capability(index)
    built = [int(arch[3:].rstrip("af")) for arch in torch.cuda.get_arch_list() if arch.startswith("sm_")]
    if built and 10 * major + minor < min(built):
        return f"PyTorch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)} (try cu126)"
    return None


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native_bf16 = device.type == "cpu" and bool(features.get("amx_bf16") or features.get("avx512_bf16"))
    if name == "auto":
        return torch.bfloat16 if native_bf16 else torch.float16 if device.type == "cuda" else torch.float32
    if name == "bfloat16" and device.type == "cuda" and not native_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} can only emulate bfloat16. Use --dtype=float16")
    if name != "float32" and device.type == "cpu" and not native_bf16:
        notice(f"warning: this CPU emulates {name}, many times slower than float32")
    return getattr(torch, name)


def _tune_cpu(threads: int | None, local_size: int) -> None:
    if threads is None and "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        # That 1 is torchrun's default, which would leave most cores of a laptop idle.
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = max(1, min(allowed, torch.cpu.get_capabilities()["num_physical_cores"]) // local_size)
    if threads:
        torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # malloc would hand each step's tensors back to the system, and fault them in again in the next.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def wrap(model: nn.Module, compile: bool | str, world: World) -> nn.Module:
    """The model to train through. The plain one keeps its parameter names, and saves, scores and samples."""
    # On a CPU, compiling costs up to a minute and gains 10 to 20%, so it is left to those who ask.
    if compile is True or (compile == "auto" and world.device.type == "cuda"):
        problem = _compiler_problem(world.device)
        if problem and compile is True:
            raise UserError(f"compile=True, but torch.compile fails here: {problem}. Use --compile=False")
        if problem:
            notice(f"running eagerly, because torch.compile fails here: {problem}")
        else:
            notice("compiling: the first step takes a minute or two")
            model = torch.compile(model)  # type: ignore[assignment]
    if world.size == 1:
        return model
    # DDP regroups its buckets after the first step, which from three processes on changes the rounding,
    # and so a resumed run's bits. Searching for unused parameters turns the regrouping off.
    fixed_buckets = world.device.type == "cpu" and world.size > 2
    warnings.filterwarnings("ignore", message=".*find_unused_parameters=True was specified")
    return DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=fixed_buckets)


def _compiler_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # a missing compiler, missing headers, no Triton, too old a GPU
        return str(error).strip().partition("\n")[0]
    return None


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout and gradients for a while."""
    training = model.training
    with torch.no_grad():
        model.eval()
        yield
    model.train(training)


def accumulate(model: nn.Module, batches: list[Batch], world: World) -> Iterator[tuple[Batch, float]]:
    """Each micro-batch, with the factor that makes all summed losses one mean over the whole step.

    Gradients are averaged over processes, hence `world.size`, and only after the last micro-batch.
    """
    (total,) = world.sum([sum(batch.weight for batch in batches)])
    for batch in batches:
        waits = isinstance(model, DistributedDataParallel) and batch is not batches[-1]
        with model.no_sync() if waits else nullcontext():  # type: ignore[operator]
            yield batch, world.size / (total or 1)
