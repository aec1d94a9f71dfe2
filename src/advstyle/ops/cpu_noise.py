"""The numba kernels of `noise`, which defines their terms: the rule on `(2, B, C)` statistics, and its gradient.

Each kernel compiles once for all methods, dtypes and shapes. Index `k` is 0 for the means and 1 for the standard
deviations, `b` is the sample and `c` the channel.
"""

import ctypes
import functools
import math
from typing import Any

import numpy as np
from numba import carray, types
from torch import Tensor

from advstyle.ops import cpu
from advstyle.ops.noise import BASE_SCALE, BATCH_MEAN, BATCH_STD, MULTIPLIER, SIGMA, TERM_COUNT, NoiseRule, SavedTensors

_F32 = np.float32
_MIN_NORM = 1e-12  # The lower limit of a norm that is used as a divisor.


def forward(
    planes: Tensor, sigma: Tensor, sample_mask: Tensor | None, saved: SavedTensors, rule: NoiseRule, eps: float,
    delta: Tensor, scales: Tensor, output: Tensor,
) -> None:  # fmt: skip
    """Run the forward pass of `noise.add_noise`.

    Args:
        planes: The dense input, `(B, C, N)`.
        sigma: θ, `(2, C)`.
        sample_mask: A `(B,)` or scalar bool tensor, or None to perturb every sample.
        saved: Holds the noise, and receives the values for `backward`.
        rule: The noise scale.
        eps: Added to each variance before the square root.
        delta: Receives (Δμ, Δσ), `(2·B, C)`.
        scales: Receives Σ, `(2, C)`.
        output: Receives the result, in the memory order of `planes`.
    """
    cpu.compute_statistics(planes, eps, saved.stats)
    if sample_mask is None:
        mask_address, mask_stride = 0, -1
    else:
        mask_address = sample_mask.data_ptr()
        mask_stride = sample_mask.stride(0) if sample_mask.dim() else 0
    addresses = [tensor.data_ptr() for tensor in (*saved, sigma, delta, scales)]
    kernel = _compile_kernel(_compute_delta)
    kernel(
        *addresses, mask_address, mask_stride, *planes.shape[:2], eps, rule.use_batch_std, *rule.to_kernel_arguments()
    )
    cpu.apply_affine(planes, None, planes, saved.stats, delta, output)


def backward(
    planes: Tensor, grad_output: Tensor, saved: SavedTensors, rule: NoiseRule, grad_x: Tensor | None, grad_sigma: Tensor
) -> None:
    """Run the backward pass of `noise.add_noise`.

    Args:
        planes: The dense input, `(B, C, N)`.
        grad_output: The gradient of the result, in the memory order of `planes`.
        saved: The values from `forward`.
        rule: The noise scale.
        grad_x: Receives the gradient of the input, unless it is None.
        grad_sigma: Receives the reversed gradient of θ, `(2, C)`.
    """
    grad_delta = cpu.reduce_gradient(grad_output, planes, saved.stats)  # (2·B, C)
    addresses = [tensor.data_ptr() for tensor in (*saved, grad_delta, grad_sigma)]
    kernel = _compile_kernel(_compute_rule_gradient)
    kernel(*addresses, *planes.shape, rule.reversal, rule.use_batch_std, *rule.to_kernel_arguments())
    coefficients = grad_delta  # The kernel has overwritten it.
    if grad_x is not None:
        cpu.apply_affine(grad_output, saved.gain, planes, saved.stats, coefficients, grad_x)


@functools.cache
def _compile_kernel(kernel: Any) -> Any:
    """Compile `_compute_delta` or `_compute_rule_gradient` to a C function that takes addresses as integers."""
    float_pointer = types.CPointer(types.float32)
    mask_pointer = types.CPointer(types.uint8)
    pointer_types = [float_pointer] * 7 + [mask_pointer] if kernel is _compute_delta else [float_pointer] * 6
    # Both kernels end with three sizes, `eps` or `reversal`, four flags, and the three constants of the bound.
    scalar_types = [types.int64] * 3 + [types.float64] + [types.int64] * 4 + [types.float64] * 3
    signature = types.void(*pointer_types, *scalar_types)
    cfunc = cpu.compile_cfunc(kernel, kernel.__name__, signature, error_model="numpy")
    # numba's `cfunc.ctypes` rejects an integer for a typed pointer, so declare the pointers as `void *`.
    c_types: list[Any] = [ctypes.c_void_p] * len(pointer_types)
    c_types += [ctypes.c_double if scalar is types.float64 else ctypes.c_int64 for scalar in scalar_types]
    function: Any = ctypes.CFUNCTYPE(None, *c_types)(cfunc.address)
    function.cfunc = cfunc  # Keeps the machine code alive.
    return function


def _compute_delta(  # type: ignore[no-untyped-def]
    noise_ptr, stats_ptr, gain_ptr, terms_ptr, sigma_ptr, delta_ptr, scales_ptr, mask_ptr,
    mask_stride, batch_size, channels, eps,
    use_batch_std, is_bounded, norm_from_batch, direction_from_batch,
    strength, std_floor_ratio, max_modulation,
):  # fmt: skip
    """Compute Σ, and `delta = noise · scale`. A negative `mask_stride` means that there is no mask."""
    noise = carray(noise_ptr, (2, batch_size, channels))
    stats = carray(stats_ptr, (2, batch_size, channels))
    delta = carray(delta_ptr, (2, batch_size, channels))
    sigma = carray(sigma_ptr, (2, channels))
    scales = carray(scales_ptr, (2, channels))
    gain = carray(gain_ptr, (batch_size, channels))
    terms = carray(terms_ptr, (TERM_COUNT, 2, channels))
    for k in range(1, -1, -1):  # k = 1 runs first, because both rows need σ̄ = terms[BATCH_MEAN, 1].
        # Reduce over the batch. `batch_std` holds the sum of squares until the next step.
        batch_mean = terms[BATCH_MEAN, k]
        batch_std = terms[BATCH_STD, k]
        sigma_rms = batch_std_norm = learned_norm = 0.0
        for c in range(channels):
            batch_mean[c] = batch_std[c] = 0
            sigma_rms += sigma[k, c] * sigma[k, c]
        for b in range(batch_size):
            for c in range(channels):
                batch_mean[c] += stats[k, b, c]
        for c in range(channels):
            batch_mean[c] /= batch_size
        for b in range(batch_size):
            for c in range(channels):
                centered = stats[k, b, c] - batch_mean[c]
                batch_std[c] += centered * centered
        sigma_rms = math.sqrt(sigma_rms / channels) + 1e-20

        # Compute S, and the two factors of the learned scale.
        for c in range(channels):
            std = math.sqrt(batch_std[c] / batch_size + eps)
            base_scale = strength * math.hypot(std, std_floor_ratio * terms[BATCH_MEAN, 1, c]) if is_bounded else 1.0
            multiplier = 1 + max_modulation * math.tanh(sigma[k, c] / sigma_rms) if is_bounded else sigma[k, c]
            batch_std[c] = std
            terms[SIGMA, k, c] = sigma[k, c]
            terms[BASE_SCALE, k, c] = base_scale
            terms[MULTIPLIER, k, c] = multiplier
            batch_std_norm += std * std
            learned_norm += base_scale * multiplier * base_scale * multiplier
        batch_std_norm = math.sqrt(batch_std_norm)
        learned_norm = math.sqrt(learned_norm)

        # Compute Σ. A variant takes its norm or its direction from S.
        norm_ratio = batch_std_norm / max(learned_norm, _MIN_NORM) if norm_from_batch else 1.0
        for c in range(channels):
            if direction_from_batch:
                scales[k, c] = batch_std[c] * learned_norm / max(batch_std_norm, _MIN_NORM)
            else:
                scales[k, c] = terms[BASE_SCALE, k, c] * terms[MULTIPLIER, k, c] * norm_ratio

        noise_scale = batch_std if use_batch_std else scales[k]
        for b in range(batch_size):
            is_perturbed = mask_ptr[b * mask_stride] if mask_stride >= 0 else True
            for c in range(channels):
                delta[k, b, c] = noise[k, b, c] * noise_scale[c] if is_perturbed else _F32(0)
                noise[k, b, c] = noise[k, b, c] if is_perturbed else _F32(0)
                gain[b, c] = delta[1, b, c] / stats[1, b, c]


def _compute_rule_gradient(  # type: ignore[no-untyped-def]
    noise_ptr, stats_ptr, gain_ptr, terms_ptr, grad_delta_ptr, grad_sigma_ptr,
    batch_size, channels, positions, reversal,
    use_batch_std, is_bounded, norm_from_batch, direction_from_batch,
    strength, std_floor_ratio, max_modulation,
):  # fmt: skip
    """Write `grad_sigma`, and overwrite `grad_delta` with `grad_stats / N`, the coefficients of `apply_affine`."""
    noise = carray(noise_ptr, (2, batch_size, channels))
    stats = carray(stats_ptr, (2, batch_size, channels))
    grad_delta = carray(grad_delta_ptr, (2, batch_size, channels))
    gain = carray(gain_ptr, (batch_size, channels))
    terms = carray(terms_ptr, (TERM_COUNT, 2, channels))
    grad_sigma = carray(grad_sigma_ptr, (2, channels))
    scratch = np.empty((3, channels), _F32)
    grad_scale = scratch[0]
    slope = scratch[1]  # The gradient of a statistic through S, per unit of deviation from the batch mean.
    grad_floor = scratch[2]  # The gradient of a standard deviation through σ̄. Both rows add to it.
    inverse_positions = _F32(1 / positions)
    for k in range(2):
        # delta = noise · scale
        for c in range(channels):
            grad_scale[c] = 0
        for b in range(batch_size):
            for c in range(channels):
                grad_scale[c] += noise[k, b, c] * grad_delta[k, b, c]

        # In the variants, scale = direction · ‖intensity‖ / ‖direction‖. Each norm adds a gradient along its vector.
        projection = direction_norm = intensity_norm = 0.0
        for c in range(channels):
            batch_std = terms[BATCH_STD, k, c]
            learned_scale = terms[BASE_SCALE, k, c] * terms[MULTIPLIER, k, c]
            direction, intensity = (batch_std, learned_scale) if direction_from_batch else (learned_scale, batch_std)
            projection += grad_scale[c] * direction
            direction_norm += direction * direction
            intensity_norm += intensity * intensity
        direction_norm = max(math.sqrt(direction_norm), _MIN_NORM)
        intensity_norm = math.sqrt(intensity_norm)
        norm_ratio = intensity_norm / direction_norm
        direction_factor = intensity_factor = 0.0
        if direction_norm > _MIN_NORM:
            direction_factor = projection * norm_ratio / (direction_norm * direction_norm)
        if intensity_norm > 0:
            intensity_factor = projection / (direction_norm * intensity_norm)

        for c in range(channels):
            batch_std = terms[BATCH_STD, k, c]
            base_scale = terms[BASE_SCALE, k, c]
            multiplier = terms[MULTIPLIER, k, c]
            if use_batch_std:
                grad_batch_std = grad_scale[c]
                grad_learned = 0.0
            elif norm_from_batch:
                grad_batch_std = intensity_factor * batch_std
                grad_learned = norm_ratio * grad_scale[c] - direction_factor * base_scale * multiplier
            elif direction_from_batch:
                grad_batch_std = norm_ratio * grad_scale[c] - direction_factor * batch_std
                grad_learned = intensity_factor * base_scale * multiplier
            else:
                grad_batch_std = 0.0
                grad_learned = grad_scale[c]
            grad_sigma[k, c] = -reversal * grad_learned * base_scale  # Straight through the tanh.
            # The gradient of `base_scale` with respect to S is `base_factor · S`, and likewise for the floor.
            base_factor = 0.0
            if is_bounded and base_scale > 0:
                base_factor = grad_learned * multiplier * strength * strength / base_scale
            slope[c] = (grad_batch_std / batch_std + base_factor) / batch_size
            floor_term = base_factor * std_floor_ratio * std_floor_ratio * terms[BATCH_MEAN, 1, c] / batch_size
            grad_floor[c] = (grad_floor[c] if k else 0) + floor_term

        # Add the gradient of the statistics through the rule to their gradient through x̂.
        for b in range(batch_size):
            for c in range(channels):
                centered = stats[k, b, c] - terms[BATCH_MEAN, k, c]
                grad_through_rule = slope[c] * centered + (grad_floor[c] if k else _F32(0))
                grad_delta[k, b, c] = (grad_through_rule - gain[b, c] * grad_delta[k, b, c]) * inverse_positions
