"""The primitives of `portable` as numba kernels for float32 and bfloat16. Each makes one pass over memory.

numba compiles each kernel once per dtype and memory order, never per shape, and caches it on disk. The kernels run
on PyTorch's thread pool, through `torch_parallel_for` of its stable C interface. A second pool would compete for
the cores, and would ignore `torch.set_num_threads`.

A kernel processes the *groups* `begin` to `end`. It views planes as `(groups, N, width)` and statistics as
`(2, groups, width)`. A group is one plane of a contiguous tensor (width 1), or one channels-last sample (width C).
`args` is an int64 array of those three sizes, followed by the tensor addresses.
"""

import ctypes
import functools
import logging
import struct
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name
from numba import carray, extending, types
from numba.core.caching import FunctionCache
from torch import Tensor

logger = logging.getLogger(__name__)

_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2  # begin, end, grain size, kernel, args

_GRAIN_SIZE = 32768  # The minimum number of elements per thread, as in PyTorch.
_CHUNK_ROWS = 256  # Rows accumulated in float32 before the partial sum is added to a float64 total.
_CHUNK_ELEMENTS = 32 * _CHUNK_ROWS  # The same for a contiguous plane, whose sum is spread over SIMD lanes.
_PIVOT_SAMPLES = 16
_REDUCTION_FASTMATH = {"reassoc", "contract", "nsz"}  # Allows vectorized sums, and preserves NaN and infinity.
_F32 = np.float32
_intrinsic: Any = extending.intrinsic
_inline = numba.njit(fastmath=_REDUCTION_FASTMATH, error_model="numpy", forceinline=True)


def compute_statistics(x: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
    """Compute `portable.compute_statistics` for dense `x`, into `out` if it is not None."""
    stats = x.new_empty((2, *x.shape[:2]), dtype=torch.float32) if out is None else out
    [eps_bits] = struct.unpack("i", struct.pack("f", eps))
    _launch_kernel(_make_reduction_kernel, (True,), x, eps_bits, stats, stats)
    return stats


def reduce_gradient(grad: Tensor, x: Tensor, stats: Tensor) -> Tensor:
    """Compute `portable.reduce_gradient` for dense `grad` and `x` of the same memory order."""
    grad_delta = torch.empty_like(stats)
    _launch_kernel(_make_reduction_kernel, (False,), x, grad, stats, grad_delta)
    return grad_delta


def apply_affine(
    base: Tensor, gain: Tensor | None, x: Tensor, stats: Tensor, coefficients: Tensor, out: Tensor | None = None
) -> Tensor:
    """Compute `portable.apply_affine` for dense `base` and `x`, into `out` if it is not None."""
    out = torch.empty_like(x) if out is None else out
    coefficients = coefficients.contiguous()
    gain_or_null = 0 if gain is None else gain.contiguous()
    _launch_kernel(_make_affine_kernel, (), x, base, stats, out, coefficients, gain_or_null)
    return out


def _launch_kernel(factory: Callable[..., Any], variant: tuple[bool, ...], x: Tensor, *operands: Tensor | int) -> None:
    batch_size, channels, positions = x.shape
    channels_last = not x.is_contiguous()
    groups, width = (batch_size, channels) if channels_last else (batch_size * channels, 1)
    addresses = [operand if isinstance(operand, int) else operand.data_ptr() for operand in (x, *operands)]
    args = (ctypes.c_int64 * 9)(groups, positions, width, *addresses)
    kernel = _compile_kernel(factory, x.dtype, channels_last, *variant)
    groups_per_thread = max(1, _GRAIN_SIZE // (positions * width))
    status = _parallel_for(0, groups, groups_per_thread, kernel.address, args)
    if status:
        raise RuntimeError(f"torch_parallel_for returned status {status} for planes of shape {tuple(x.shape)}.")


@functools.cache
def _compile_kernel(factory: Callable[..., Any], dtype: torch.dtype, channels_last: bool, *variant: bool) -> Any:
    storage_type = np.float32 if dtype == torch.float32 else np.uint16  # numba has no bfloat16.
    kernel = factory(storage_type, channels_last, *variant)
    name = "_".join(map(str, (factory.__name__, dtype.itemsize, channels_last, *variant)))
    signature = types.void(types.int64, types.int64, types.CPointer(types.int64))
    fastmath = _REDUCTION_FASTMATH if factory is _make_reduction_kernel else {"contract"}
    return compile_cfunc(kernel, name, signature, fastmath=fastmath, error_model="numpy")


def compile_cfunc(function: Any, name: str, signature: Any, **options: Any) -> Any:
    """Compile with `numba.cfunc` and its disk cache. A corrupt cache is rebuilt, and an unwritable one is bypassed.

    Args:
        function: The Python function. Its `__qualname__` is overwritten.
        name: A name that differs between the closures of one definition. numba derives cache file names from
            `__qualname__`, and numbers the entries under one name without a lock.
        signature: The numba signature.
        **options: Passed to `numba.cfunc`.

    Returns:
        The compiled `CFunc`.
    """
    # Machines with different CPUs can share the cache directory.
    function.__qualname__ = f"{name}_{get_host_cpu_name()}".replace("-", "_")
    for flush_cache in (False, True):
        try:
            if flush_cache:
                FunctionCache(function).flush()
            return numba.cfunc(signature, cache=True, **options)(function)
        except Exception as error:  # Unpickling a corrupt cache file can raise any exception type.
            logger.debug("Cached compilation of %s failed with flush_cache=%s: %r", name, flush_cache, error)
    return numba.cfunc(signature, **options)(function)  # An error unrelated to the cache is raised here.


def _make_reduction_kernel(storage_type: Any, channels_last: bool, is_statistics: bool) -> Callable[..., None]:
    """Make the kernel of `compute_statistics` if `is_statistics`, and otherwise that of `reduce_gradient`.

    Both sum a weight, and the weight times the centered `x`. The weight is the centered `x` for the statistics,
    and `grad` for the gradient. For the statistics, `args[4]` holds the bits of `eps` instead of `grad`'s address.
    """

    def reduce_groups(begin: int, end: int, args: Any) -> None:
        groups = args[0]
        positions = args[1]
        width = args[2] if channels_last else 1
        x = carray(_to_pointer(args[3]), (groups, positions, width), storage_type)
        weight = x if is_statistics else carray(_to_pointer(args[4]), (groups, positions, width), storage_type)
        stats = carray(_to_pointer(args[5]), (2, groups, width), _F32)
        out = carray(_to_pointer(args[6]), (2, groups, width), _F32)
        sums = np.empty((2, width))  # float64
        chunk_sums = np.empty((2, width), _F32)
        pivot = np.empty(width, _F32)
        eps = np.int32(args[4]).view(_F32)
        pivot_stride = (positions + _PIVOT_SAMPLES - 1) // _PIVOT_SAMPLES
        for group in range(begin, end):
            for c in range(width):
                sums[0, c] = sums[1, c] = chunk_sums[0, c] = chunk_sums[1, c] = pivot[c] = 0
            if is_statistics:
                # Center on an estimate of the mean, to avoid cancellation in the one-pass variance.
                sample_weight = _F32(1 / ((positions + pivot_stride - 1) // pivot_stride))
                for n in range(0, positions, pivot_stride):
                    for c in range(width):
                        pivot[c] += sample_weight * _to_float32(x[group, n, c])
            center = pivot if is_statistics else stats[0, group]
            if channels_last:
                _sum_channels_last(weight[group], x[group], pivot, center, sums, chunk_sums)
            else:
                offset = group * positions * x.itemsize
                x_plane = carray(_to_pointer(args[3] + offset), positions, storage_type)
                weights = x_plane if is_statistics else carray(_to_pointer(args[4] + offset), positions, storage_type)
                _sum_plane(weights, x_plane, pivot, center, sums)
            for c in range(width):
                if is_statistics:
                    mean_offset = sums[0, c] / positions
                    out[0, group, c] = pivot[c] + mean_offset
                    variance = _F32(abs(sums[1, c] / positions - mean_offset * mean_offset))
                    out[1, group, c] = np.sqrt(variance + eps)
                else:
                    out[0, group, c] = sums[0, c]
                    out[1, group, c] = sums[1, c] / stats[1, group, c]

    return reduce_groups


@_inline
def _sum_plane(weight: Any, x: Any, weight_center: Any, x_center: Any, sums: Any) -> None:
    """Add Σw and Σw·(x − x_center) to `sums`, `(2, 1)`, where w = weight − weight_center and x is `(N,)`."""
    for start in range(0, len(x), _CHUNK_ELEMENTS):
        weight_chunk = weight[start : start + _CHUNK_ELEMENTS]
        x_chunk = x[start : start + _CHUNK_ELEMENTS]
        weight_sum = product_sum = _F32(0)
        for n in range(len(x_chunk)):
            centered_weight = _to_float32(weight_chunk[n]) - weight_center[0]
            weight_sum += centered_weight
            product_sum += centered_weight * (_to_float32(x_chunk[n]) - x_center[0])
        sums[0, 0] += weight_sum
        sums[1, 0] += product_sum


@_inline
def _sum_channels_last(weight: Any, x: Any, weight_center: Any, x_center: Any, sums: Any, chunk_sums: Any) -> None:
    """Compute `_sum_plane` for every channel of one `(N, C)` sample. `chunk_sums` is zeroed scratch, `(2, C)`."""
    positions, width = x.shape
    for start in range(0, positions, _CHUNK_ROWS):
        for n in range(start, min(start + _CHUNK_ROWS, positions)):
            for c in range(width):
                centered_weight = _to_float32(weight[n, c]) - weight_center[c]
                chunk_sums[0, c] += centered_weight
                chunk_sums[1, c] += centered_weight * (_to_float32(x[n, c]) - x_center[c])
        for c in range(width):
            for k in range(2):
                sums[k, c] += chunk_sums[k, c]
                chunk_sums[k, c] = 0


def _make_affine_kernel(storage_type: Any, channels_last: bool) -> Callable[..., None]:
    """Make the kernel of `apply_affine`. `args[8]`, the address of `gain`, is 0 for no gain."""

    def transform_groups(begin: int, end: int, args: Any) -> None:
        groups = args[0]
        positions = args[1]
        width = args[2] if channels_last else 1
        x = carray(_to_pointer(args[3]), (groups, positions, width), storage_type)
        base = carray(_to_pointer(args[4]), (groups, positions, width), storage_type)
        stats = carray(_to_pointer(args[5]), (2, groups, width), _F32)
        out = carray(_to_pointer(args[6]), (groups, positions, width), storage_type)
        coefficients = carray(_to_pointer(args[7]), (2, groups, width), _F32)
        gain = carray(_to_pointer(args[8]), (groups, width), _F32)
        terms = np.empty((4, width), _F32)
        for group in range(begin, end):
            for c in range(width):
                terms[0, c] = _F32(1) + gain[group, c] if args[8] else _F32(1)  # scale of `base`
                terms[1, c] = stats[0, group, c]  # mean
                terms[2, c] = coefficients[1, group, c] / stats[1, group, c]  # slope / std
                terms[3, c] = coefficients[0, group, c]  # offset
            if channels_last:
                for n in range(positions):
                    for c in range(width):
                        affine = (_to_float32(x[group, n, c]) - terms[1, c]) * terms[2, c] + terms[3, c]
                        out[group, n, c] = _to_storage(_to_float32(base[group, n, c]) * terms[0, c] + affine, out)
            else:
                scale, mean, slope, offset = terms[0, 0], terms[1, 0], terms[2, 0], terms[3, 0]
                for n in range(positions):
                    affine = (_to_float32(x[group, n, 0]) - mean) * slope + offset
                    out[group, n, 0] = _to_storage(_to_float32(base[group, n, 0]) * scale + affine, out)

    return transform_groups


# A numba intrinsic receives the types of its arguments, and returns a signature and a function that emits LLVM IR.


@_intrinsic
def _to_pointer(typing_context: Any, address: Any) -> Any:
    """Cast an int64 address to a void pointer."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit_ir


@_intrinsic
def _to_float32(typing_context: Any, value: Any) -> Any:
    """Convert a stored element to float32. A uint16 holds a bfloat16, which is the upper half of a float32."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if value == types.float32:
            return args[0]
        uint32 = context.get_value_type(types.uint32)
        bits = builder.shl(builder.zext(args[0], uint32), uint32(16))
        return builder.bitcast(bits, context.get_value_type(types.float32))

    return types.float32(value), emit_ir


@_intrinsic
def _to_storage(typing_context: Any, value: Any, array: Any) -> Any:
    """Convert a float32 to the element type of `array`. bfloat16 is rounded to nearest, with ties to even."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == types.float32:
            return args[0]
        uint32 = context.get_value_type(types.uint32)
        bits = builder.bitcast(args[0], uint32)
        is_odd = builder.and_(builder.lshr(bits, uint32(16)), uint32(1))
        rounding_bias = builder.add(is_odd, uint32(0x7FFF))
        rounded = builder.lshr(builder.add(bits, rounding_bias), uint32(16))
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        result = builder.select(is_nan, uint32(0x7FC0), rounded)  # 0x7FC0 is the quiet NaN of bfloat16.
        return builder.trunc(result, context.get_value_type(types.uint16))

    return array.dtype(types.float32, array), emit_ir
