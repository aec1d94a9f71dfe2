"""Support for style layers under DistributedDataParallel (DDP) and `fully_shard` (FSDP)."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    """Return whether this process belongs to an initialized process group."""
    return dist.is_available() and dist.is_initialized()


def average_over_ranks(tensor: Tensor) -> None:
    """Average a tensor over the process group, if there is one. Every rank must call this function.

    Args:
        tensor: This rank's value, which is overwritten with the mean.
    """
    if is_distributed():
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


def shift_noise_by_rank(noise: Tensor) -> Tensor:
    """Make noise differ between ranks that share a seed, without consuming random numbers.

    Args:
        noise: Independent, identically distributed values.

    Returns:
        `noise`, rolled by the rank of this process.
    """
    rank = dist.get_rank() if is_distributed() else 0
    return noise.roll(rank) if rank else noise


def add_to_shard(sharded: Any, full_tensor: Tensor) -> None:
    """Add a replicated tensor to a DTensor in place, with no communication.

    Args:
        sharded: The DTensor.
        full_tensor: A tensor with the global shape of `sharded`, equal on every rank.
    """
    from torch.distributed.tensor import distribute_tensor  # This import is slow.

    increment = distribute_tensor(full_tensor, sharded.device_mesh, sharded.placements, src_data_rank=None).to_local()
    local_shard = sharded.to_local()
    local_shard.add_(increment.to(local_shard.device))


def add_zero_gradients(x: Tensor, parameters: list[Tensor]) -> Tensor:
    """Give unused parameters a zero gradient, because DDP waits for the gradient of every parameter in every step.

    Args:
        x: The input of a layer that skips this call.
        parameters: The layer's parameters.

    Returns:
        A tensor that shares the memory of `x`, and depends on `parameters` in the autograd graph.
    """
    return _AddZeroGradients.apply(x, *parameters) if parameters else x


class _AddZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return x.detach()  # Returning `x` would create an autograd view, which the next layer cannot modify in place.

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        return grad_output, *map(torch.zeros_like, ctx.parameters)
