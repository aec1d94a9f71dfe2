"""Selects between the compiled kernels and `portable`, and falls back to `portable` if a kernel fails to build."""

import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from advstyle.ops import portable

_failed_device_types: set[str] = set()


@functools.cache
def load_kernels(device_type: str, dtype: torch.dtype) -> ModuleType:
    """Import the implementation of the three primitives.

    Args:
        device_type: The `device.type` of the input.
        dtype: The dtype of the input.

    Returns:
        The module `cpu` or `cuda` on the platforms where it is validated, and `portable` elsewhere.
    """
    if sys.platform != "linux":
        return portable
    if device_type == "cpu" and dtype in (torch.float32, torch.bfloat16):
        return importlib.import_module("advstyle.ops.cpu")
    has_triton = device_type == "cuda" and torch.version.cuda and importlib.util.find_spec("triton")
    if has_triton and dtype != torch.float64 and torch.cuda.get_device_capability()[0] >= 8:
        return importlib.import_module("advstyle.ops.cuda")
    return portable


@functools.cache
def load_noise_kernels(device_type: str) -> ModuleType:
    """Import the fused noise kernels.

    Args:
        device_type: `cpu` or `cuda`.

    Returns:
        The module `cpu_noise` or `cuda_noise`.
    """
    return importlib.import_module(f"advstyle.ops.{device_type}_noise")


def _has_raw_storage(x: Tensor) -> bool:
    """Return whether a kernel can read `x.data_ptr()`, which excludes subclasses such as DTensor and FakeTensor."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.numel() > 0


def can_fuse_noise(planes: Tensor, sigma: Tensor | None) -> bool:
    """Check whether the fused noise kernels support a call.

    The CUDA kernels have not run on a GPU, so they require `ADVSTYLE_FUSED_GPU_NOISE=1` in the environment.

    Args:
        planes: The input, `(B, C, N)`.
        sigma: The layer's learned parameter, or None if it has none.

    Returns:
        True if `noise.add_noise` may be called.
    """
    device = planes.device
    if device.type in _failed_device_types or not _has_raw_storage(planes):
        return False
    if device.type == "cuda" and os.environ.get("ADVSTYLE_FUSED_GPU_NOISE") != "1":
        return False
    if sigma is not None:
        is_readable = _has_raw_storage(sigma) and sigma.device == device
        if not is_readable or sigma.shape != (2, planes.shape[1]):
            return False
    kernels = run_with_fallback(device.type, lambda: load_kernels(device.type, planes.dtype), lambda: portable)
    return kernels is not portable


def run_with_fallback[T](device_type: str, kernel: Callable[[], T], fallback: Callable[[], T]) -> T:
    """Call `kernel`. After its first failure on `device_type`, warn once and call `fallback` from then on.

    Args:
        device_type: The device type for which a failure is recorded.
        kernel: Computes the result with a compiled kernel.
        fallback: Computes the same result in plain PyTorch.

    Returns:
        The result of `kernel` or of `fallback`.

    Raises:
        Exception: Any error of `fallback`. The kernels then remain enabled.
    """
    if device_type in _failed_device_types:
        return fallback()
    try:
        return kernel()
    except Exception as error:  # Kernels build on first use, and a toolchain can fail with any exception type.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
    _failed_device_types.add(device_type)  # Record it first, because `fallback` can re-enter this function.
    try:
        result = fallback()
    except Exception:  # The error is not specific to the kernel: out of memory, for example.
        _failed_device_types.discard(device_type)
        raise
    warnings.warn(
        f"advstyle could not build its {device_type} kernels, so style layers use plain PyTorch, "
        f"which is slower ({cause}).",
        stacklevel=1,
    )
    return result


def _run_primitive(name: str, x: Tensor, *args: Any) -> Tensor:
    """Call the primitive `name` with `args`, in the implementation for the device and dtype of `x`."""
    fallback = functools.partial(getattr(portable, name), *args)
    # Inside an autograd function, grad mode is enabled only for `create_graph=True`. Kernels record no graph.
    if torch.is_grad_enabled() or not _has_raw_storage(x):
        return fallback()
    device_type = x.device.type
    return run_with_fallback(device_type, lambda: getattr(load_kernels(device_type, x.dtype), name)(*args), fallback)


def compute_statistics(x: Tensor, eps: float) -> Tensor:
    """Dispatch `portable.compute_statistics`, with the same arguments and result."""
    return _run_primitive("compute_statistics", x, x, eps)


def reduce_gradient(grad: Tensor, x: Tensor, stats: Tensor) -> Tensor:
    """Dispatch `portable.reduce_gradient`, with the same arguments and result."""
    return _run_primitive("reduce_gradient", x, grad, x, stats)


def apply_affine(base: Tensor, gain: Tensor | None, x: Tensor, stats: Tensor, coefficients: Tensor) -> Tensor:
    """Dispatch `portable.apply_affine`, with the same arguments and result."""
    return _run_primitive("apply_affine", x, base, gain, x, stats, coefficients)
