"""The three primitives in plain PyTorch: differentiable, for any device and floating-point dtype.

x̂ is the instance-normalized input, `(x - mean) / std`. The modules `cpu` and `cuda` implement the same functions.
"""

import torch
from torch import Tensor


def compute_statistics(x: Tensor, eps: float) -> Tensor:
    """Compute the mean and the standard deviation of each plane, from the biased variance.

    Args:
        x: Planes, `(B, C, N)`.
        eps: Added to the variance before the square root.

    Returns:
        `(2, B, C)` in float32 or wider: the means, then the standard deviations.
    """
    upcast = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(upcast, dim=2, correction=0)  # each (B, C)
    std = (variance + eps).sqrt()
    return torch.stack([mean, std])


def reduce_gradient(grad: Tensor, x: Tensor, stats: Tensor) -> Tensor:
    """Reduce the gradient of y = x + Δμ + Δσ·x̂ to the gradient of (Δμ, Δσ).

    Args:
        grad: The gradient of y, `(B, C, N)`.
        x: Planes, `(B, C, N)`.
        stats: The statistics of `x`, `(2, B, C)`.

    Returns:
        `(2, B, C)`: the sum of `grad` over each plane, then the sum of `grad · x̂`.
    """
    mean, std = stats
    centered = x - mean[..., None]
    grad_delta_std = (grad * centered).sum(2) / std
    grad_delta_mean = grad.sum(2, dtype=stats.dtype)
    return torch.stack([grad_delta_mean, grad_delta_std])


def apply_affine(base: Tensor, gain: Tensor | None, x: Tensor, stats: Tensor, coefficients: Tensor) -> Tensor:
    """Compute `base · (1 + gain) + offset + slope · x̂`.

    The forward pass calls it with `base = x`, and the backward pass with the output gradient as `base`.

    Args:
        base: `(B, C, N)`, in the memory order of `x`.
        gain: `(B, C)`, or None for zero.
        x: Planes, `(B, C, N)`.
        stats: The statistics of `x`, `(2, B, C)`.
        coefficients: `(2, B, C)`: the offsets, then the slopes.

    Returns:
        `(B, C, N)`, in the dtype and memory order of `x`.
    """
    mean, std = stats[..., None]  # each (B, C, 1)
    offset, slope = coefficients[..., None]
    scaled_base = base if gain is None else base * (1 + gain[..., None])
    result = (x - mean) * (slope / std) + offset + scaled_base
    return result.to(x.dtype)
