"""What this machine can do: the device, its memory, the precision, the threads and the compiler."""

import ctypes
import math
import os
import platform
import re
import shutil
import sys
from pathlib import Path

import torch
from torch import Tensor

from common.console import UserError, first_line, notice
from common.cpus import cores

# Dense half-precision TFLOP/s from NVIDIA's data sheets, by a part of the GPU's name. The first match counts.
PEAKS = {"B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}
PEAKS |= {"V100": 125, "T4": 65, "RTX 4090": 165, "RTX 3090": 71}
BUILD_ADVICE = "docs/install.md and pytorch.org/get-started give the line that installs a build for it"
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def peak_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for part, peak in PEAKS.items() if re.search(rf"\b{part}\b(?! Laptop)", name)), None)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        if not (problem := _cuda_problem()):
            return torch.device("cuda")
        if shutil.which("nvidia-smi") and "CUDA_VISIBLE_DEVICES" not in os.environ:
            notice(f"warning: there is an NVIDIA driver, but {problem}, so the GPU stays idle. {BUILD_ADVICE}")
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
    own = 10 * major + minor
    built = [(kind, int(arch)) for kind, arch in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))]
    # Machine code (sm) runs on later GPUs of its own generation, and PTX (compute) on all later ones.
    if not built or any(arch <= own and (kind == "compute" or arch // 10 == major) for kind, arch in built):
        return None
    remedy = "try cu126" if own < min(arch for _, arch in built) else "try a build for a newer CUDA"
    return f"PyTorch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)} ({remedy})"


def is_absent(device: torch.device) -> bool:
    """A dry run may plan for a kind of device that this machine lacks."""
    if device.type == "mps":
        return not torch.backends.mps.is_available()
    return device.type == "cuda" and not torch.cuda.is_available()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """On CUDA the host does not wait for the copy. On MPS it must, or the GPU could read memory that was freed."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def host_memory() -> float:
    """One process's part of the RAM or, if that is lower, of a container's or a job's limit. In bytes."""
    if sys.platform == "win32":
        kilobytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        total = 1024 * kilobytes.value or math.inf  # some virtual machines do not tell
    else:
        total = min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits()])
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _cgroup_limits() -> list[int]:
    """A limit may stand on this process's group or on any above it, in cgroup v2's file or in v1's."""
    paths = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        if not controllers:
            paths += [CGROUPS / folder / "memory.max" for folder in (group, *group.parents)]
        elif "memory" in controllers.split(","):
            paths += [CGROUPS / "memory" / folder / "memory.limit_in_bytes" for folder in (group, *group.parents)]
    limits = [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]
    return [int(limit) for limit in limits if limit != "max"]


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("amx_bf16") or features.get("avx512_bf16"))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    native_bf16 = has_bfloat16(device)
    if name == "auto":
        if native_bf16:
            return torch.bfloat16
        return torch.float16 if device.type == "cuda" else torch.float32
    if name == "bfloat16" and device.type == "cuda" and not native_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} can only emulate bfloat16. Use --dtype=float16")
    if name != "float32" and device.type == "cpu" and not native_bf16:
        notice(f"warning: this CPU emulates {name}, many times slower than float32")
    return getattr(torch, name)


def tune_cpu(threads: int | None, local_size: int, frugal: bool) -> None:
    if threads is None and "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        # That 1 is torchrun's default, which would leave most cores of a laptop idle.
        physical = torch.cpu.get_capabilities().get("num_physical_cores") or cores()
        threads = max(1, min(cores(), physical) // local_size)
    if threads:
        torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        from common import spinning

        if "GOMP_SPINCOUNT" not in os.environ:
            spinning.yield_when_busy()
        # malloc would hand each step's tensors back to the system, and fault them in again in the next.
        # Keeping them is faster, but fragments the heap, which a run that shards or quantizes cannot afford.
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
        if frugal:
            options = {trim_threshold: 2**24, mmap_threshold: 2**18}
        else:
            options = {trim_threshold: 2**31 - 1, mmap_max: 0}
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def compiler_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # a missing compiler, missing headers, no Triton, too old a GPU
        return first_line(error)
    return None


def out_of_memory(error: BaseException) -> bool:
    """Whether the error means that memory ran out. A CPU and MPS report that as a plain RuntimeError."""
    said = isinstance(error, RuntimeError) and any(x in str(error) for x in ("out of memory", "DefaultCPUAllocator"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def total_memory(device: torch.device) -> float:
    """Of one process's device, in bytes. Unknown counts as unlimited."""
    if is_absent(device):
        return math.inf
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":  # the system keeps the rest of the RAM
        return torch.mps.recommended_max_memory()
    return host_memory()
