"""The device, precision and distributed rank that a run computes with."""

import atexit
import gc
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from advstyle.errors import AdvStyleError, InputError
from advstyle.layers.distributed import is_distributed
from advstyle.runs.formats import Hardware

# On MPS, batch norm computes wrong gradients for channels-last inputs: https://github.com/pytorch/pytorch/issues/175189
_CONTIGUOUS_DEVICE_TYPES = ("mps",)


@dataclass(frozen=True)
class DeviceContext:
    """A device, the autocast dtype on it, and this process's rank under `torchrun`."""

    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    world_size: int = 1

    @classmethod
    def create(cls, device: str = "auto", precision: str = "auto") -> "DeviceContext":
        """Create the context of a single process.

        Args:
            device: A PyTorch device name, or "auto" for an accelerator if there is one.
            precision: A dtype name, or "auto" for 16 bits if the device accelerates them.

        Returns:
            The context.

        Raises:
            InputError: If the device is unknown or unavailable.
        """
        torch_device = _resolve_device(device)
        dtype = _select_fastest_dtype(torch_device) if precision == "auto" else getattr(torch, precision)
        return cls(torch_device, dtype)

    def autocast(self, *, cache: bool = True) -> torch.autocast:
        """Return the autocast context of `dtype`. `cache` is its `cache_enabled`."""
        is_mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_mixed else None, is_mixed, cache)

    def synchronize(self) -> None:
        """Wait for the device's queued operations."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of every process, ordered by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite `tensors` on every rank with those of rank 0."""
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only. Every rank returns its result, or raises its error."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = function()
            except (AdvStyleError, OSError) as error:
                outcome = error
        outcome = self.all_gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def describe(self) -> Hardware:
        """Return the `hardware` record of `result.json`."""
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        else:
            name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        return {
            "device": self.device.type,
            "name": name,
            "precision": str(self.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "processes": self.world_size,
        }


@contextmanager
def open_training_context(device: str, precision: str) -> Iterator[DeviceContext]:
    """Yield the context of a training run, and join `torchrun`'s process group if there is one.

    The caller's random state and current device are restored on exit. The arguments are `DeviceContext.create`'s.
    """
    context = DeviceContext.create(device, precision)
    is_cuda = context.device.type == "cuda"
    with ExitStack() as stack:
        if context.device.type == "cpu":
            stack.enter_context(torch.random.fork_rng([], device_type="cuda"))
        else:
            stack.enter_context(torch.random.fork_rng([context.device], device_type=context.device.type))
        if is_cuda:
            stack.enter_context(torch.cuda.device(context.device))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if is_cuda else "gloo")
            # Keep the group until exit: under torchrun it cannot be initialized a second time.
            atexit.register(_destroy_process_group)
        if is_distributed():
            context = replace(context, rank=dist.get_rank(), world_size=dist.get_world_size())
        yield context


def get_memory_format(device: torch.device) -> torch.memory_format:
    """Return channels-last, which is faster, on every device where its results are correct."""
    return torch.contiguous_format if device.type in _CONTIGUOUS_DEVICE_TYPES else torch.channels_last


def enable_cudnn_benchmark() -> AbstractContextManager[None]:
    """Return a context in which cuDNN benchmarks its algorithms, unless the caller requires determinism."""
    if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return nullcontext()
    return override_attribute(torch.backends.cudnn, "benchmark", True)


@contextmanager
def allow_cudnn_tf32(allowed: bool) -> Iterator[None]:
    """Within the block, allow or forbid cuDNN to round float32 to TF32."""
    cudnn: Any = torch.backends.cudnn
    precision = "tf32" if allowed else "ieee"
    with (
        override_attribute(cudnn.conv, "fp32_precision", precision),
        override_attribute(cudnn.rnn, "fp32_precision", precision),
    ):
        yield


@contextmanager
def override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set one attribute within the block. Unlike `cudnn.flags`, this leaves the other flags unchanged."""
    previous_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous_value)


def _resolve_device(name: str) -> torch.device:
    default_device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = default_device if name == "auto" else torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Choose auto, cpu, cuda, cuda:N or mps.") from None
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if device.type != default_device.type or index >= torch.get_device_module(default_device).device_count():
        raise InputError(f"This machine has no device {device.type}:{index}. Use `device='auto'` or `device='cpu'`.")
    return torch.device(device.type, index)


def _select_fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        major_version = torch.cuda.get_device_capability(device)[0]
        if major_version >= 8:
            return torch.bfloat16
        return torch.float16 if major_version == 7 else torch.float32
    if device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
        return torch.bfloat16
    return torch.float32


def _destroy_process_group() -> None:
    """Stop the group's threads. A thread that frees a tensor during interpreter shutdown aborts the process."""
    gc.collect()  # the threads run while any DDP wrapper references the group
    if dist.is_initialized():
        dist.destroy_process_group()
