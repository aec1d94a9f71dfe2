"""The primitives of `portable` as Triton kernels for NVIDIA GPUs. Each makes one pass over memory.

A program processes one sample, in tiles of `TILE_C` channels by `TILE_N` positions. Sizes are run-time arguments,
so a new shape reuses one of a few compiled tilings.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def compute_statistics(x: Tensor, eps: float) -> Tensor:
    """Compute `portable.compute_statistics` for dense `x`."""
    stats = x.new_empty((2, *x.shape[:2]), dtype=torch.float32)
    launch_kernel(reduce_planes, True, x, x, stats, stats, eps)
    return stats


def reduce_gradient(grad: Tensor, x: Tensor, stats: Tensor) -> Tensor:
    """Compute `portable.reduce_gradient` for dense `grad` and `x` of the same memory order."""
    grad_delta = torch.empty_like(stats)
    launch_kernel(reduce_planes, False, x, grad, stats, grad_delta, 0.0)
    return grad_delta


def apply_affine(base: Tensor, gain: Tensor | None, x: Tensor, stats: Tensor, coefficients: Tensor) -> Tensor:
    """Compute `portable.apply_affine` for dense `base` and `x` of the same memory order."""
    out = torch.empty_like(x)
    if gain is None and base is not x:  # The kernel reads `base` only if it has a gain.
        gain = torch.zeros_like(stats[0])
    gain_or_unused = stats if gain is None else gain.contiguous()
    launch_kernel(transform_planes, gain is not None, x, base, gain_or_unused, stats, coefficients.contiguous(), out)
    return out


def launch_kernel(kernel: Any, variant: bool, x: Tensor, *operands: Tensor | float) -> None:
    """Choose the tile size and the grid for `x`, and launch `kernel` on its device.

    Args:
        kernel: `reduce_planes` or `transform_planes`.
        variant: The kernel's `IS_STATISTICS` or `HAS_GAIN`.
        x: Dense planes, `(B, C, N)`.
        *operands: The kernel's arguments between `x` and `plane_count`.
    """
    batch_size, channels, positions = x.shape
    channels_last = not x.is_contiguous()
    is_reduction = kernel is reduce_planes
    if channels_last:
        tile_c = 16 if is_reduction and positions > 256 else 64
    elif positions >= 2048:
        tile_c = 1
    else:
        tile_c = 8 if positions > 128 else 64
    tile_size = 4096 if channels_last or tile_c == 64 else 2048
    tile_n = tile_size // tile_c
    channel_tiles = (channels + tile_c - 1) // tile_c
    position_tiles = 1 if is_reduction else (positions + tile_n - 1) // tile_n  # A reduction loops over positions.
    grid = (batch_size * channel_tiles * position_tiles,)
    with torch.cuda.device_of(x):
        kernel[grid](x, *operands, batch_size * channels, channels, positions, variant, channels_last, tile_c, tile_n)


# Triton reads a parameter's annotation as its kernel type, so only compile-time constants carry one.
@triton.jit
def _compute_offsets(sample, c, n, channels, positions, CHANNELS_LAST: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the `(TILE_C, TILE_N)` element offsets of channels `c` and positions `n` in one sample."""
    sample_offset = sample.to(tl.int64) * channels * positions
    if CHANNELS_LAST:
        return sample_offset + (n[None, :] * channels + c[:, None])
    else:
        return sample_offset + (c[:, None] * positions + n[None, :])


@triton.jit(do_not_specialize=["plane_count"])
def reduce_planes(  # type: ignore[no-untyped-def]
    x, grad, stats, out, eps, plane_count, channels, positions,
    IS_STATISTICS: tl.constexpr, CHANNELS_LAST: tl.constexpr, TILE_C: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    """The kernel of `compute_statistics` if `IS_STATISTICS`, and otherwise that of `reduce_gradient`.

    Both sum a weight, and the weight times the centered `x`. The weight is the centered `x` for the statistics,
    and `grad` for the gradient. `mean_row` and `std_row` become the two rows of `out`, `(2, B, C)`.
    """
    channel_tiles = tl.cdiv(channels, TILE_C)
    sample = tl.program_id(0) // channel_tiles
    c = tl.program_id(0) % channel_tiles * TILE_C + tl.arange(0, TILE_C)
    plane = sample * channels + c  # (TILE_C,)
    channel_mask = c < channels
    if IS_STATISTICS:
        # Center on the mean of 16 evenly spaced values, to avoid cancellation in the one-pass variance.
        pivot_positions = tl.arange(0, 16) * (positions // 16) + tl.arange(0, 16) * (positions % 16) // 16
        pivot_samples = tl.load(
            x + _compute_offsets(sample, c, pivot_positions, channels, positions, CHANNELS_LAST),
            channel_mask[:, None],
            0.0,
        )
        center = tl.sum(pivot_samples.to(tl.float32), 1) / 16
    else:
        center = tl.load(stats + plane, channel_mask, 0.0)
    weight_sums = tl.zeros((TILE_C, TILE_N), tl.float32)
    product_sums = tl.zeros((TILE_C, TILE_N), tl.float32)
    for start in tl.range(0, positions, TILE_N, num_stages=3):
        n = start + tl.arange(0, TILE_N)
        offsets = _compute_offsets(sample, c, n, channels, positions, CHANNELS_LAST)
        mask = channel_mask[:, None] & (n < positions)[None, :]
        centered = tl.where(mask, tl.load(x + offsets, mask, 0.0).to(tl.float32) - center[:, None], 0.0)
        if IS_STATISTICS:  # noqa: SIM108
            weight = centered
        else:
            weight = tl.load(grad + offsets, mask, 0.0).to(tl.float32)
        weight_sums += weight
        product_sums += weight * centered
    mean_row = tl.sum(weight_sums, 1)
    std_row = tl.sum(product_sums, 1)
    if IS_STATISTICS:
        mean_offset = mean_row / positions
        mean_row = center + mean_offset
        std_row = tl.sqrt(tl.abs(std_row / positions - mean_offset * mean_offset) + eps)
    else:
        std_row = std_row / tl.load(stats + plane_count + plane, channel_mask, 1.0)
    tl.store(out + plane, mean_row, channel_mask)
    tl.store(out + plane_count + plane, std_row, channel_mask)


@triton.jit(do_not_specialize=["plane_count"])
def transform_planes(  # type: ignore[no-untyped-def]
    x, base, gain, stats, coefficients, out, plane_count, channels, positions,
    HAS_GAIN: tl.constexpr, CHANNELS_LAST: tl.constexpr, TILE_C: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    """The kernel of `apply_affine`. Without `HAS_GAIN`, it reads neither `gain` nor `base`, which must be `x`."""
    channel_tiles = tl.cdiv(channels, TILE_C)
    position_tiles = tl.cdiv(positions, TILE_N)
    # Reverse the tile order, to start with the data that the preceding reduction left in the L2 cache.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    sample = tile // (channel_tiles * position_tiles)
    c = tile // position_tiles % channel_tiles * TILE_C + tl.arange(0, TILE_C)
    n = tile % position_tiles * TILE_N + tl.arange(0, TILE_N)
    plane = sample * channels + c  # (TILE_C,)
    channel_mask = c < channels
    offsets = _compute_offsets(sample, c, n, channels, positions, CHANNELS_LAST)
    mask = channel_mask[:, None] & (n < positions)[None, :]
    value = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    slope = tl.load(coefficients + plane_count + plane, channel_mask, 0.0) / tl.load(
        stats + plane_count + plane, channel_mask, 1.0
    )
    affine = (value - tl.load(stats + plane, channel_mask, 0.0)[:, None]) * slope[:, None]
    affine += tl.load(coefficients + plane, channel_mask, 0.0)[:, None]
    if HAS_GAIN:
        scale = 1 + tl.load(gain + plane, channel_mask, 0.0)
        value = tl.load(base + offsets, mask, 0.0).to(tl.float32) * scale[:, None]
    tl.store(out + offsets, (value + affine).to(out.dtype.element_ty), mask)
