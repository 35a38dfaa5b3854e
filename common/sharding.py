"""ZeRO (Rajbhandari et al. 2020) on FSDP2, applied from outside the model.

stage 1: each process keeps its share of the master weights and of the optimizer state
stage 2: also of the gradients, which are reduced after every micro-batch
stage 3: also of the weights that it computes with, which are gathered block by block

The helpers for tensors take plain ones too, so the code that calls them has one path.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass
class Sharding:
    stage: int
    offload: bool
    device: torch.device
    dtype: torch.dtype

    def apply(self, model: Any) -> None:
        """One group for each block, and one for the rest, which keeps tied embeddings one parameter."""
        for module in [*model.blocks(), model]:
            if not hasattr(module, "reshard"):
                self._shard(module)
        model.sharding = self

    @contextmanager
    def while_building(self) -> Iterator[None]:
        """Shard each block as soon as it is made, so that no process ever holds a whole new model."""

        def on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
            if module and hasattr(module, "is_block"):
                self._shard(module)

        with nn.modules.module.register_module_module_registration_hook(on_registration):
            yield

    def _shard(self, module: nn.Module) -> None:
        from torch.distributed import fsdp  # a second of imports that unsharded runs are spared

        half = None if self.dtype == torch.float32 else self.dtype
        is_wsl = "microsoft" in platform.release().lower()  # it refuses to pin more than 1 or 2 GB
        offload = fsdp.CPUOffloadPolicy(pin_memory=self.device.type == "cuda" and not is_wsl)
        fsdp.fully_shard(
            module,
            mesh=dist.init_device_mesh(self.device.type, (dist.get_world_size(),)),
            # The outer group is needed again at once, by the head's backward pass.
            reshard_after_forward=self.stage == 3 and hasattr(module, "is_block"),
            # The residual stream stays in fp32, as it does under plain autocast.
            mp_policy=fsdp.MixedPrecisionPolicy(half, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=offload if self.offload else fsdp.OffloadPolicy(),
        )


def of(model: nn.Module) -> Sharding | None:
    return getattr(model, "sharding", None)


def before_micro_batch(model: Any, last: bool) -> None:
    model.set_requires_gradient_sync(last or model.sharding.stage > 1)
    model.set_reshard_after_backward(last or model.sharding.stage == 3)


def release(model: nn.Module) -> None:
    """Drop the weights that a forward pass gathered. Until then they stand in for the shards, and could go stale."""
    for module in model.modules() if of(model) else []:
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This process's rows of a tensor, in its own memory."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All rows. Every process must call it."""
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor


def share(tensor: Tensor, like: Any) -> Tensor:
    """This process's rows of a whole tensor, if it were sharded as `like` is, on the device of `like`."""
    if is_sharded(like):
        rows = -(-len(tensor) // like.device_mesh.size())
        tensor = tensor[rows * like.device_mesh.get_local_rank() :][:rows]
    return tensor.to(like.device)


@torch.no_grad()
def assign(target: Tensor, tensor: Tensor) -> None:
    local(target).copy_(share(tensor, target))


def like(other: Tensor, tensor: Tensor) -> Tensor:
    """A copy of a whole tensor, which is placed and sharded as `other` is."""
    copy = torch.empty_like(other, dtype=tensor.dtype)
    assign(copy, tensor)
    return copy


def norm(tensors: list[Any]) -> Tensor:
    """The 2-norm of all their entries together. Every process must call it."""
    parts = [local(tensor) for tensor in tensors]
    if parts[0].is_cpu:  # a CPU adds a tensor up in fp32 and in order, and so loses 0.5% of 60 million entries
        parts = [piece for part in parts for piece in part.flatten().split(2**20)]
    total = torch.stack(torch._foreach_norm(parts)).square().sum()
    if is_sharded(tensors[0]):
        total = total.to(tensors[0].device_mesh.device_type)
        dist.all_reduce(total)
    return total.sqrt()


def anywhere(model: nn.Module, condition: bool) -> bool:
    """Whether a condition holds in any process that has a shard of the model."""
    if not (plan := of(model)):
        return condition
    votes = torch.tensor(int(condition), device=plan.device)
    dist.all_reduce(votes)
    return bool(votes)
