"""Processes: who computes where, how they agree, and how their gradients add up."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common import console, devices, sharding
from common.batching import Batch
from common.console import UserError, notice
from common.settings import DeviceSettings, ScaleSettings
from common.sharding import Sharding

SAVE_TIME = timedelta(hours=2)  # the others wait in a collective while the main process writes a checkpoint
_ONE_COPY = ScaleSettings()
OUT_OF_MEMORY = (
    "These need less, and train the same: a lower --micro_batch_size, --activation_checkpointing, "
    "--zero_stage=3 on several GPUs, and with it --offload. So do --lora_rank=16, with it --quantize=nf4, "
    "and a lower --seq_len. "
    "--dry_run shows what each needs"
)


@dataclass
class World:
    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    control: Any = None  # a CPU group for small agreements. It has no practical time limit. None: all alone
    sharding: Sharding | None = None
    check_model: bool = True
    switched_off: set[str] = field(default_factory=set)  # what the model check found to be inexact, such as packing
    has_idle_parameters: bool = False  # the model check found some that get no gradient, for which DDP must not wait
    cuda_graphs: bool = False

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def autocast(self) -> Any:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def suit(self, config: Any, dtype_setting: str) -> None:
        """`auto` falls back on float32 for a model that float16 does not suit."""
        if overflows_float16(config) and dtype_setting == "auto" and self.dtype == torch.float16:
            self.dtype = torch.float32
            self.sharding = self.sharding and replace(self.sharding, dtype=self.dtype)

    def compiles(self, setting: bool | str) -> bool:
        """On a CPU, compiling costs up to a minute and gains 10 to 20%, so it is left to those who ask."""
        return setting is True or (setting == "auto" and self.device.type == "cuda")

    def to_device(self, tensor: Tensor) -> Tensor:
        return devices.to_device(tensor, self.device)

    def sum(self, values: Sequence[float]) -> list[float]:
        """Add numbers up over all processes. Every process must call it."""
        if not self.control:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(totals, group=self.control)
        return totals.tolist()

    def broadcast(self, value: Any) -> Any:
        """The main process's value."""
        box = [value]
        if self.control:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def gather(self, mine: list) -> list:
        """All processes' lists, joined in the order of their ranks."""
        shares = [mine] * self.size
        if self.control:
            dist.all_gather_object(shares, mine, group=self.control)
        return [item for share in shares for item in share]

    def in_order(self, numbers: Iterable[int], results: Iterable) -> list:
        """All processes' results, sorted by their numbers. Results beyond a process's numbers are dropped."""
        pairs = self.gather(list(zip(numbers, results, strict=False)))
        return [result for _, result in sorted(pairs, key=lambda pair: pair[0])]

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

    def place(self, model: nn.Module) -> None:
        """Move a model to the device or, under ZeRO, keep only this process's shard of it."""
        if self.sharding:
            self.sharding.apply(model)
        else:
            model.to(self.device)

    def __str__(self) -> str:
        parts = [f"{self.size} x {self.device.type}", str(self.dtype).removeprefix("torch.")]
        if self.device.type == "cpu":
            parts[0] += f" (threads: {torch.get_num_threads()})"
        elif self.device.type == "cuda" and torch.cuda.is_available():
            parts[0] += f" ({torch.cuda.get_device_name(self.device)})"
        if self.sharding:
            offload = " with offload" if self.sharding.offload else ""
            parts.append(f"ZeRO stage {self.sharding.stage}{offload}")
        return ", ".join(parts)


@contextmanager
def start(cfg: DeviceSettings, scale: ScaleSettings = _ONE_COPY) -> Iterator[World]:
    """Join the other processes. Only training gives `scale`."""
    world = _imagine(scale) if scale.dry_run else _join(cfg, scale)
    world.check_model, world.cuda_graphs = cfg.check_model, scale.cuda_graphs
    if scale.zero_stage:
        world.sharding = Sharding(scale.zero_stage, scale.offload, world.device, world.dtype)
    try:
        yield world
    except SystemExit:  # all processes stop together, after a signal
        _leave(world)
        raise
    except Exception as error:
        console.log_error(getattr(cfg, "out_dir", None), world.rank, error)
        if devices.out_of_memory(error):
            advice = OUT_OF_MEMORY if scale is cfg else "Lower the batch size or seq_len, or use half precision"
            raise UserError(f"rank {world.rank} ran out of memory on {world.device}. {advice}") from error
        raise
    _leave(world)


def _leave(world: World) -> None:
    if world.control:
        world.barrier()
        dist.destroy_process_group()


def _imagine(cfg: ScaleSettings) -> World:
    """The world of a dry run, which may be planned on a machine without the GPUs."""
    size = cfg.world_size or int(os.environ.get("WORLD_SIZE", 1))
    kind = cfg.device.lower().partition(":")[0]
    absent = kind in ("cuda", "mps") and devices.is_absent(torch.device(kind))
    device = torch.device(kind) if absent else devices.choose_device(cfg.device)
    if cfg.zero_stage and device.type == "mps":
        raise _cannot_shard(cfg, device)
    if cfg.dtype != "auto":
        return World(device, getattr(torch, cfg.dtype), size=size)
    if absent and kind == "cuda":
        return World(device, torch.bfloat16, size=size)
    return World(device, devices.choose_dtype("auto", device), size=size)


def _cannot_shard(cfg: ScaleSettings, device: torch.device) -> UserError:
    return UserError(f"zero_stage={cfg.zero_stage} needs NCCL or a CPU, so not this {device.type}. Use zero_stage=0")


def _join(cfg: DeviceSettings, scale: ScaleSettings) -> World:
    device = devices.choose_device(cfg.device)
    local_rank = int(os.environ.get("LOCAL_RANK", max(0, scale.local_rank)))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    gpus = torch.cuda.device_count() if device == torch.device("cuda") else 1
    if device.type != "cpu" and local_size > gpus:
        notice(f"{local_size} processes but {gpus} GPU: the spare processes exit, and the result is the same")
        if not (kept := place(rank, size, local_size, gpus)):
            raise SystemExit(0)
        (rank, size), local_size = kept, gpus
    if device.type == "cuda":
        device = torch.device("cuda", local_rank if device.index is None else device.index)
        torch.cuda.set_device(device)
        # Hopper prefers cuDNN's attention, which builds a plan for each new shape: in decoding, at every token.
        torch.backends.cuda.enable_cudnn_sdp(False)
    saves_memory = scale.zero_stage > 0 or bool(getattr(cfg, "quantize", None))
    devices.tune_cpu(cfg.threads, local_size, frugal=saves_memory or device.type != "cpu")
    world = World(device, devices.choose_dtype(cfg.dtype, device), rank, size, local_rank)
    if device.type == "cuda" and world.dtype != torch.float32:  # float32, when asked for, is exact
        torch.set_float32_matmul_precision("high")  # TF32 for what autocast leaves out
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    if scale.zero_stage and device.type != "cpu" and backend != "nccl":
        raise _cannot_shard(scale, device)
    if size > 1 or scale.zero_stage:
        store = next(dist.rendezvous("env://", rank, size))[0] if size > 1 else dist.HashStore()
        # torchrun keeps its store when it restarts the processes, and with it the dead ones' addresses.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=SAVE_TIME)
        world.control = dist.new_group(backend="gloo", timeout=timedelta(days=30))
    return world


def place(rank: int, size: int, local_size: int, gpus: int) -> tuple[int, int] | None:
    """The rank and world size among the processes that get a GPU. Two on one GPU are slower than one."""
    node, local_rank = divmod(rank, local_size)
    kept = min(gpus, local_size)
    return (node * kept + local_rank, size // local_size * kept) if local_rank < kept else None


def wrap(model: nn.Module, compile: bool | str, world: World) -> nn.Module:
    """The model to train through. The plain one keeps its parameter names, and saves, scores and samples."""
    if compile is True and (problem := devices.compiler_problem(world.device)):
        raise UserError(f"compile=True, but torch.compile fails here: {problem}. Use --compile=False")
    if world.compiles(compile):  # under auto, Run lets the compiler start only where that pays
        mode = "reduce-overhead" if world.cuda_graphs else None
        dynamic = False if compile == "auto" else None  # each phase of pretraining keeps its shapes
        model = _compile_blocks(model) if world.sharding else torch.compile(model, mode=mode, dynamic=dynamic)  # type: ignore
    if world.size == 1 or world.sharding:
        return model
    # With three or more processes, DDP's first step rounds differently from later ones, so a resumed run would differ.
    # To prevent that, DDP must neither keep gradients in its buckets nor regroup the buckets. Searching for unused
    # parameters turns the regrouping off.
    exact = world.device.type == "cpu" and world.size > 2
    warnings.filterwarnings("ignore", message=".*find_unused_parameters=True was specified")
    searches = exact or world.has_idle_parameters
    return DistributedDataParallel(model, gradient_as_bucket_view=not exact, find_unused_parameters=searches)


def _compile_blocks(model: Any) -> nn.Module:
    """FSDP's hooks around each block must run eagerly. So do scoring and sampling, whose shapes vary."""

    def when_training(block: nn.Module) -> Callable:
        eager, compiled = block.forward, torch.compile(block.forward)

        def forward(*args: Any, **options: Any) -> Any:
            is_packed = any(getattr(argument, "spans", None) for argument in args)
            return (compiled if model.training and not is_packed else eager)(*args, **options)

        return forward

    for block in model.blocks():
        block.forward = when_training(block)
    return model


def overflows_float16(config: Any) -> bool:
    """The activations of T5 and of Gemma do."""
    return config.has_encoder or (config.is_foreign and config.spec.model_type.startswith("gemma"))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout and gradients for a while."""
    training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(training)
    sharding.release(model)


def accumulate(model: nn.Module, batches: list[Batch], world: World) -> Iterator[tuple[Batch, float]]:
    """Each micro-batch, with the factor that makes all summed losses one mean over the whole step.

    Gradients are averaged over processes, hence `world.size`.
    """
    (total,) = world.sum([sum(batch.weight for batch in batches)])
    for batch in batches:
        last = batch is batches[-1]
        if world.sharding:
            sharding.before_micro_batch(model, last)
        waits = isinstance(model, DistributedDataParallel) and not last
        with model.no_sync() if waits else nullcontext():  # type: ignore[operator]
            yield batch, world.size / (total or 1)
