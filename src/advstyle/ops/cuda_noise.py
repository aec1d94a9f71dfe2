"""The Triton kernels of `noise`, which defines their terms. They have not run on a GPU.

They mirror `cpu_noise`. A program processes both statistics of `TILE_C` channels, and loops over the batch in tiles
of `TILE_B` samples. If the rule needs a norm over the channels, one program processes all of them. `PADDED_C` is
the channel count rounded up to a power of two. `FLAG_IS_TENSOR` says that `use_batch_std` is a pointer.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from advstyle.ops import cuda
from advstyle.ops.noise import NoiseRule, SavedTensors


def forward(
    planes: Tensor, sigma: Tensor, sample_mask: Tensor | None, saved: SavedTensors, rule: NoiseRule, eps: float,
    delta: Tensor, scales: Tensor, output: Tensor,
) -> None:  # fmt: skip
    """Run the forward pass of `noise.add_noise`. The arguments are those of `cpu_noise.forward`."""
    cuda.launch_kernel(cuda.reduce_planes, True, planes, planes, saved.stats, saved.stats, eps)
    mask_stride = sample_mask.stride(0) if sample_mask is not None and sample_mask.dim() else 0
    _launch_kernel(_compute_delta, planes, saved, rule, sigma, delta, scales, sample_mask, mask_stride, eps)
    cuda.launch_kernel(cuda.transform_planes, False, planes, planes, saved.stats, saved.stats, delta, output)


def backward(
    planes: Tensor, grad_output: Tensor, saved: SavedTensors, rule: NoiseRule, grad_x: Tensor | None, grad_sigma: Tensor
) -> None:
    """Run the backward pass of `noise.add_noise`. The arguments are those of `cpu_noise.backward`."""
    grad_delta = cuda.reduce_gradient(grad_output, planes, saved.stats)  # (2·B, C)
    positions = planes.shape[2]
    _launch_kernel(_compute_rule_gradient, planes, saved, rule, grad_delta, grad_sigma, positions, float(rule.reversal))
    coefficients = grad_delta  # The kernel has overwritten it.
    if grad_x is not None:
        cuda.launch_kernel(
            cuda.transform_planes, True, planes, grad_output, saved.gain, saved.stats, coefficients, grad_x
        )


def _launch_kernel(
    kernel: Any, planes: Tensor, saved: SavedTensors, rule: NoiseRule, *operands: Tensor | float | None
) -> None:
    batch_size, channels, _ = planes.shape
    padded_c = triton.next_power_of_2(channels)
    tile_c = max(padded_c, 32) if rule.batch_std_component else 32
    tile_b = max(1, 1024 // tile_c)
    flag_is_tensor = isinstance(rule.use_batch_std, Tensor)
    use_batch_std = rule.use_batch_std if flag_is_tensor else float(rule.use_batch_std)
    rule_arguments = (use_batch_std, *rule.to_kernel_arguments(), flag_is_tensor)
    grid = ((channels + tile_c - 1) // tile_c,)
    with torch.cuda.device_of(planes):
        kernel[grid](*saved, *operands, batch_size, channels, *rule_arguments, padded_c, tile_c, tile_b)


@triton.jit
def _index_tile(start, c, batch_size, channels, TILE_B: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the samples, `(B, C)` offsets, `(2, B, C)` offsets and bounds mask of a `(2, TILE_B, TILE_C)` tile."""
    k = tl.arange(0, 2)[:, None, None]
    b = start + tl.arange(0, TILE_B)[None, :, None]
    plane = 0 * k + b * channels + c[None, None, :]
    return b, plane, k * batch_size * channels + plane, (k < 2) & (b < batch_size) & (c < channels)[None, None, :]


@triton.jit
def _compute_norm(rows, channel_mask):  # type: ignore[no-untyped-def]
    """Return the L2 norm of `(2, TILE_C)` rows over the valid channels, as `(2, 1)`."""
    return tl.sqrt(tl.sum(tl.where(channel_mask, rows * rows, 0.0), 1))[:, None]


@triton.jit(do_not_specialize=["mask_stride", "batch_size"])
def _compute_delta(  # type: ignore[no-untyped-def]
    noise, stats, gain, terms, sigma, delta, scales, sample_mask, mask_stride, eps, batch_size, channels,
    use_batch_std,
    IS_BOUNDED: tl.constexpr, NORM_FROM_BATCH: tl.constexpr, DIRECTION_FROM_BATCH: tl.constexpr,
    strength, std_floor_ratio, max_modulation,
    FLAG_IS_TENSOR: tl.constexpr, PADDED_C: tl.constexpr, TILE_C: tl.constexpr, TILE_B: tl.constexpr,
):  # fmt: skip
    """Compute Σ, and `delta = noise · scale`."""
    k = tl.arange(0, 2)[:, None]
    c = tl.program_id(0) * TILE_C + tl.arange(0, TILE_C)
    term_offsets = k * channels + c[None, :]
    channel_mask = (k < 2) & (c < channels)[None, :]

    # Compute the batch mean and S, each (2, TILE_C).
    batch_mean = tl.zeros((2, TILE_C), tl.float32)
    for start in range(0, batch_size, TILE_B):
        _b, _plane, offsets, mask = _index_tile(start, c, batch_size, channels, TILE_B)
        batch_mean += tl.sum(tl.load(stats + offsets, mask, 0.0), 1)
    batch_mean = batch_mean / batch_size
    batch_std = tl.zeros((2, TILE_C), tl.float32)
    for start in range(0, batch_size, TILE_B):
        _b, _plane, offsets, mask = _index_tile(start, c, batch_size, channels, TILE_B)
        centered = tl.where(mask, tl.load(stats + offsets, mask, 0.0) - batch_mean[:, None, :], 0.0)
        batch_std += tl.sum(centered * centered, 1)
    batch_std = tl.sqrt(batch_std / batch_size + eps)

    # Compute Σ from the two factors of the learned scale. A variant takes its norm or its direction from S.
    theta = tl.load(sigma + term_offsets, channel_mask, 0.0)
    base_scale = tl.full((2, TILE_C), 1.0, tl.float32)
    multiplier = theta
    if IS_BOUNDED:
        all_channels = tl.arange(0, PADDED_C)[None, :]
        full_sigma = tl.load(sigma + k * channels + all_channels, (k < 2) & (all_channels < channels), 0.0)
        sigma_rms = tl.sqrt(tl.sum(full_sigma * full_sigma, 1) / channels)[:, None] + 1e-20
        std_floor = std_floor_ratio * tl.sum(tl.where(k == 1, batch_mean, 0.0), 0)[None, :]
        base_scale = strength * tl.sqrt(batch_std * batch_std + std_floor * std_floor)
        multiplier = 1 + max_modulation * (2 * tl.sigmoid(2 * theta / sigma_rms) - 1)  # tanh(z) = 2·sigmoid(2z) − 1
    learned_scale = base_scale * multiplier
    if NORM_FROM_BATCH:
        learned_scale = learned_scale * (
            _compute_norm(batch_std, channel_mask) / tl.maximum(_compute_norm(learned_scale, channel_mask), 1e-12)
        )
    if DIRECTION_FROM_BATCH:
        learned_scale = batch_std * (
            _compute_norm(learned_scale, channel_mask) / tl.maximum(_compute_norm(batch_std, channel_mask), 1e-12)
        )

    # The order of the terms is that of `noise.BATCH_MEAN` to `noise.MULTIPLIER`.
    tl.store(terms + term_offsets, batch_mean, channel_mask)
    tl.store(terms + 2 * channels + term_offsets, batch_std, channel_mask)
    tl.store(terms + 4 * channels + term_offsets, theta, channel_mask)
    tl.store(terms + 6 * channels + term_offsets, base_scale, channel_mask)
    tl.store(terms + 8 * channels + term_offsets, multiplier, channel_mask)
    tl.store(scales + term_offsets, learned_scale, channel_mask)

    # delta = noise · scale, and zero for the samples that `sample_mask` excludes.
    noise_scale = tl.where(tl.load(use_batch_std) if FLAG_IS_TENSOR else use_batch_std > 0, batch_std, learned_scale)
    for start in range(0, batch_size, TILE_B):
        b, plane, offsets, mask = _index_tile(start, c, batch_size, channels, TILE_B)
        tile_delta = tl.load(noise + offsets, mask, 0.0) * noise_scale[:, None, :]
        if sample_mask is not None:
            is_excluded = tl.load(sample_mask + b * mask_stride, b < batch_size, 0) == 0
            tile_delta = tl.where(is_excluded, 0.0, tile_delta)
            tl.store(noise + offsets, tl.zeros_like(tile_delta), mask & is_excluded)
        tl.store(delta + offsets, tile_delta, mask)
        tl.store(gain + plane, tile_delta / tl.load(stats + offsets, mask, 1.0), mask & (k == 1)[:, :, None])


@triton.jit(do_not_specialize=["positions", "batch_size"])
def _compute_rule_gradient(  # type: ignore[no-untyped-def]
    noise, stats, gain, terms, grad_delta, grad_sigma, positions, reversal, batch_size, channels, use_batch_std,
    IS_BOUNDED: tl.constexpr, NORM_FROM_BATCH: tl.constexpr, DIRECTION_FROM_BATCH: tl.constexpr,
    strength, std_floor_ratio, max_modulation,
    FLAG_IS_TENSOR: tl.constexpr, PADDED_C: tl.constexpr, TILE_C: tl.constexpr, TILE_B: tl.constexpr,
):  # fmt: skip
    """Write `grad_sigma`, and overwrite `grad_delta` with `grad_stats / N`, the coefficients of `apply_affine`."""
    k = tl.arange(0, 2)[:, None]
    c = tl.program_id(0) * TILE_C + tl.arange(0, TILE_C)
    term_offsets = k * channels + c[None, :]
    channel_mask = (k < 2) & (c < channels)[None, :]

    # delta = noise · scale
    grad_scale = tl.zeros((2, TILE_C), tl.float32)
    for start in range(0, batch_size, TILE_B):
        _b, _plane, offsets, mask = _index_tile(start, c, batch_size, channels, TILE_B)
        grad_scale += tl.sum(tl.load(noise + offsets, mask, 0.0) * tl.load(grad_delta + offsets, mask, 0.0), 1)
    batch_mean = tl.load(terms + term_offsets, channel_mask, 0.0)
    batch_std = tl.load(terms + 2 * channels + term_offsets, channel_mask, 1.0)
    base_scale = tl.load(terms + 6 * channels + term_offsets, channel_mask, 0.0)
    multiplier = tl.load(terms + 8 * channels + term_offsets, channel_mask, 0.0)

    # Split the gradient of the scale between S and the learned scale.
    grad_batch_std = tl.zeros_like(grad_scale)
    grad_learned = grad_scale
    if NORM_FROM_BATCH:
        grad_learned, grad_batch_std = _compute_rescale_gradient(
            grad_scale, base_scale * multiplier, batch_std, channel_mask
        )
    if DIRECTION_FROM_BATCH:
        grad_batch_std, grad_learned = _compute_rescale_gradient(
            grad_scale, batch_std, base_scale * multiplier, channel_mask
        )
    used_batch_std = tl.load(use_batch_std) if FLAG_IS_TENSOR else use_batch_std > 0
    grad_batch_std = tl.where(used_batch_std, grad_scale, grad_batch_std)
    grad_learned = tl.where(used_batch_std, 0.0, grad_learned)
    tl.store(grad_sigma + term_offsets, -reversal * grad_learned * base_scale, channel_mask)

    # The gradient of a statistic through the rule is affine in its deviation from the batch mean.
    slope = grad_batch_std / batch_std
    grad_floor = tl.zeros_like(grad_scale)
    if IS_BOUNDED:
        base_factor = grad_learned * multiplier * strength * strength / tl.where(base_scale > 0, base_scale, 1.0)
        slope += base_factor
        grad_floor = tl.where(
            k == 1, tl.sum(base_factor, 0)[None, :] * std_floor_ratio * std_floor_ratio * batch_mean, 0.0
        )
    tl.debug_barrier()  # `grad_delta` is read above and overwritten below.
    for start in range(0, batch_size, TILE_B):
        _b, plane, offsets, mask = _index_tile(start, c, batch_size, channels, TILE_B)
        grad_through_rule = (
            slope[:, None, :] * (tl.load(stats + offsets, mask, 0.0) - batch_mean[:, None, :]) + grad_floor[:, None, :]
        )
        grad_through_input = tl.load(gain + plane, mask, 0.0) * tl.load(grad_delta + offsets, mask, 0.0)
        tl.store(grad_delta + offsets, (grad_through_rule / batch_size - grad_through_input) / positions, mask)


@triton.jit
def _compute_rescale_gradient(grad_scale, direction, intensity, channel_mask):  # type: ignore[no-untyped-def]
    """Return the gradients of both vectors in `scale = direction · ‖intensity‖ / ‖direction‖`."""
    projection = tl.sum(grad_scale * direction, 1)[:, None]
    direction_norm = tl.maximum(_compute_norm(direction, channel_mask), 1e-12)
    intensity_norm = _compute_norm(intensity, channel_mask)
    norm_ratio = intensity_norm / direction_norm
    direction_factor = tl.where(direction_norm > 1e-12, projection / direction_norm * norm_ratio / direction_norm, 0.0)
    intensity_factor = projection / direction_norm / tl.where(intensity_norm > 0, intensity_norm, 1.0)
    return norm_ratio * grad_scale - direction_factor * direction, intensity_factor * intensity
