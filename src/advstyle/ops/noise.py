"""`restyle_planes` with a fused rule, for the methods whose `delta` is noise times a per-channel scale.

Under autograd, the rules of DSU and AdvStyle dispatch dozens of small operations, which take longer than the passes
over a small feature map. Here one kernel computes the rule and another its gradient. The plain PyTorch rules in
`layers/dsu.py` and `layers/advstyle.py` are the definition: they serve second derivatives and the fallback, and the
tests compare the kernels with them.

The kernels use these names for the terms of `layers/advstyle.py`, each `(2, C)`:

    batch_std      S
    base_scale     strength · √(S² + (std_floor_ratio · σ̄)²), or 1 without a bound
    multiplier     1 + max_modulation · tanh(θ / rms(θ)), or θ without a bound; θ is `sigma`
    learned_scale  base_scale · multiplier
    scales         Σ: `learned_scale`, after a variant has replaced its norm or its direction with that of S
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advstyle.ops import dispatch
from advstyle.ops.restyle import restyle_planes, to_dense_layout

# The indices of the `(2, C)` terms in `SavedTensors.channel_terms`. `cuda_noise` uses the same order.
BATCH_MEAN, BATCH_STD, SIGMA, BASE_SCALE, MULTIPLIER = range(5)
TERM_COUNT = 5


class ScaleBound(NamedTuple):
    """The constants of AdvStyle's bound on Σ."""

    strength: float
    std_floor_ratio: float
    max_modulation: float


class NoiseRule(NamedTuple):
    """The noise scale of one call, as a PyTorch function and as kernel parameters. The defaults describe DSU.

    Attributes:
        compute_scales: Maps `(stats, sigma)` to the scale, `(2, 1, C)`, in plain PyTorch.
        sigma: The learned parameter θ, `(2, C)`, contiguous float32.
        use_batch_std: Whether this call uses S instead of Σ. It is a scalar tensor during CUDA graph capture.
        reversal: λ. The gradient of `sigma` is multiplied by −λ.
        bound: The bound on Σ, or None for Σ = θ.
        batch_std_component: The component of Σ that S supplies: `norm`, `direction` or None.
    """

    compute_scales: Callable[[Tensor, Any], Tensor]
    sigma: Tensor | None = None
    use_batch_std: bool | Tensor = True
    reversal: float = 0.0
    bound: ScaleBound | None = None
    batch_std_component: str | None = None

    def to_kernel_arguments(self) -> tuple[bool, bool, bool, float, float, float]:
        """Flatten the variant and the bound.

        Returns:
            The kernel arguments from `is_bounded` to `max_modulation`.
        """
        is_bounded = self.bound is not None
        norm_from_batch = self.batch_std_component == "norm"
        direction_from_batch = self.batch_std_component == "direction"
        strength, floor_ratio, modulation = self.bound or (0, 0, 0)
        return is_bounded, norm_from_batch, direction_from_batch, float(strength), float(floor_ratio), float(modulation)


class SavedTensors(NamedTuple):
    """The buffers that the forward kernels write and the backward kernels read, with leading axes flattened."""

    noise: Tensor  # (2, B, C), zero for masked samples
    stats: Tensor  # (2·B, C)
    gain: Tensor  # (B, C): Δσ / σ
    channel_terms: Tensor  # (TERM_COUNT·2, C)


def is_dense_view(planes: Tensor, x: Tensor) -> bool:
    """Check whether the kernels can process `x` through `planes` with no copy.

    Args:
        planes: `(B, C, N)`, derived from `x`.
        x: The feature map.

    Returns:
        True if `planes` covers all the memory of `x`, in an order that the kernels read.
    """
    return planes.data_ptr() == x.data_ptr() and planes.numel() == x.numel() and to_dense_layout(planes) is planes


def add_noise(
    x: Tensor, planes: Tensor, noise: Tensor, rule: NoiseRule, eps: float, sample_mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Add `noise` times the scale of `rule` to the statistics of each plane.

    The caller must check `can_fuse_noise(planes, rule.sigma)` and `is_dense_view(planes, x)`.

    Args:
        x: The feature map, in any shape.
        planes: A `(B, C, N)` view of `x`.
        noise: Standard normal noise, `(2, B, C)` float32. The rows of masked samples are zeroed in place.
        rule: The noise scale.
        eps: Added to each variance before the square root.
        sample_mask: A `(B,)` or scalar bool tensor. Samples where it is False are unchanged.

    Returns:
        The result in the shape of `x`, and Σ as `(2, C)`. Σ is None if the fallback ran.
    """
    batch_size, channels, _ = planes.shape
    output = torch.empty_like(x)
    # All five buffers share one allocation, which saves dispatched operations.
    row_counts = [2 * batch_size, batch_size, 2 * TERM_COUNT, 2 * batch_size, 2]
    workspace = noise.new_empty((sum(row_counts), channels))
    stats, gain, channel_terms, delta, scales = workspace.split_with_sizes(row_counts)
    saved = SavedTensors(noise, stats, gain, channel_terms)

    def run_kernels() -> Any:
        kernels = dispatch.load_noise_kernels(x.device.type)
        sigma = noise if rule.sigma is None else rule.sigma  # DSU discards Σ, so any readable buffer will do.
        kernels.forward(planes, sigma, sample_mask, saved, rule, eps, delta, scales, output)
        return None, kernels

    def run_fallback() -> Any:
        return _add_noise_unfused(planes, rule.sigma, noise, rule, eps, sample_mask), None

    fallback_planes, kernels = dispatch.run_with_fallback(x.device.type, run_kernels, run_fallback)
    if kernels is None:
        fallback_planes = _with_strides(fallback_planes, planes.stride())
        return fallback_planes.as_strided(x.shape, x.stride()), None
    return _FusedNoise.apply(x, planes, rule.sigma, (output, saved, kernels, rule, eps)), scales


def _add_noise_unfused(
    planes: Tensor, sigma: Tensor | None, noise: Tensor, rule: NoiseRule, eps: float, sample_mask: Tensor | None
) -> Tensor:
    def compute_delta(stats: Tensor) -> Tensor:
        return noise * rule.compute_scales(stats, sigma)

    return restyle_planes(planes, compute_delta, eps=eps, sample_mask=sample_mask)


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


class _FusedNoise(torch.autograd.Function):
    """Connects the output of the forward kernels, which have already run, to the autograd graph.

    The fused backward pass returns its gradient for `x`, which skips the backward of the view `planes`. The unfused
    one returns it for `planes`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, planes: Tensor, sigma: Tensor | None, forward_state: tuple[Any, ...]) -> Tensor:
        output, saved, ctx.kernels, ctx.rule, ctx.eps = forward_state
        ctx.x_strides = x.stride()
        ctx.planes_strides = planes.stride()
        ctx.save_for_backward(planes, *saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        planes, *buffers = ctx.saved_tensors
        saved = SavedTensors(*buffers)
        grad_output = _with_strides(grad_output, ctx.x_strides)
        planes = _with_strides(planes, ctx.planes_strides)  # A saved-tensor hook can change the strides.
        needs_grad_x, _, needs_grad_sigma, _ = ctx.needs_input_grad
        create_graph = torch.is_grad_enabled()
        rule = ctx.rule

        def run_kernels() -> Any:
            grad_x = torch.empty_like(grad_output) if needs_grad_x else None
            grad_sigma = saved.stats.new_empty((2, planes.shape[1]))
            ctx.kernels.backward(planes, grad_output, saved, rule, grad_x, grad_sigma)
            return grad_x, None, grad_sigma if needs_grad_sigma else None, None

        @torch.enable_grad()
        def run_fallback() -> Any:
            """Recompute the forward pass in plain PyTorch, and differentiate it."""
            x = planes.view_as(planes)
            # Use the value from the forward pass, because an optimizer step may have changed the parameter.
            sigma = saved.channel_terms[2 * SIGMA : 2 * SIGMA + 2].clone()
            if needs_grad_sigma:
                sigma = sigma + (rule.sigma - rule.sigma.detach())  # Same value, with a gradient to the parameter.
            inputs = [tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in (x, sigma)]
            output = _add_noise_unfused(inputs[0], inputs[1], saved.noise, rule, ctx.eps, None)
            grad_output_planes = grad_output.as_strided(planes.shape, planes.stride())
            grad_planes, grad_sigma = torch.autograd.grad(
                output, inputs, grad_output_planes, create_graph=create_graph, materialize_grads=True
            )
            return None, grad_planes if needs_grad_x else None, grad_sigma if needs_grad_sigma else None, None

        if create_graph:
            return run_fallback()
        return dispatch.run_with_fallback(grad_output.device.type, run_kernels, run_fallback)
