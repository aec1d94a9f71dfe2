"""The fused operation of AdvStyle, DSU, MixStyle and pAdaIN: y = x + Δμ + Δσ·x̂, where x̂ = (x − μ) / σ.

A method supplies a *rule*, which maps the statistics (μ, σ) to `delta` = (Δμ, Δσ). The rule runs under ordinary
autograd, between two autograd functions that process the large tensor:

    x ── _ComputeStatistics ── stats ── rule ── delta ── _ApplyDelta ── y

The input gradient has two terms: `grad_y · (1 + gain)`, where gain = Δσ / σ, and the gradient through `stats`. To
write both in one pass over memory, `_ApplyDelta.backward` returns `grad_y` and `gain` as the gradients of two
placeholder outputs of `_ComputeStatistics`, whose backward runs last and computes the sum.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from advstyle.errors import InputError
from advstyle.ops import dispatch, portable

Rule = Callable[[Tensor], Tensor]


def restyle_planes(
    x: Tensor, rule: Rule, *, eps: float = 1e-6, detach: bool = False, sample_mask: Tensor | None = None
) -> Tensor:
    """Add `rule(stats)` to the mean and standard deviation of each plane.

    The backward pass saves at most `x` and tensors of `(2, B, C)` values.

    Args:
        x: Planes, `(B, C, N)`.
        rule: Maps the statistics, `(2, B, C)` in float32 or wider with the means first, to a tensor that
            broadcasts to that shape.
        eps: Added to the variance before the square root.
        detach: Whether to stop the gradient through the statistics.
        sample_mask: A `(B,)` or scalar bool tensor. Samples where it is False are unchanged.

    Returns:
        `(B, C, N)`, in the dtype of `x`.

    Raises:
        InputError: `rule` modifies its argument in place, or returns an invalid type or shape.
    """
    if torch.compiler.is_compiling():  # The compiler fuses plain PyTorch, also with the adjacent operations.
        stats = portable.compute_statistics(x.detach() if detach else x, eps)
        delta = _evaluate_rule(rule, stats, sample_mask)
        return portable.apply_affine(x, None, x, stats, delta)

    x = to_dense_layout(x)
    if detach:
        stats = compute_plane_statistics(x, eps)
        placeholders = []
    else:
        stats, *placeholders = _ComputeStatistics.apply(x, eps)
    delta = _evaluate_rule(rule, stats, sample_mask)
    if not (stats.requires_grad or delta.requires_grad):
        return _ApplyConstantDelta.apply(x, stats, delta)
    if detach:  # `delta` has learned parameters, and `_ApplyDelta` reaches `x` only through the placeholders.
        _, *placeholders = _ComputeStatistics.apply(x, eps)
    return _ApplyDelta.apply(x, stats, delta, *placeholders)


def compute_plane_statistics(x: Tensor, eps: float = 1e-6) -> Tensor:
    """Compute the mean and standard deviation of each plane (AdvStyle's Eq. 1–2), with no gradient.

    Args:
        x: Planes, `(B, C, N)`.
        eps: Added to the variance before the square root.

    Returns:
        `(2, B, C)`: the means, then the standard deviations.
    """
    implementation = portable if torch.compiler.is_compiling() else dispatch
    with torch.no_grad():
        return implementation.compute_statistics(to_dense_layout(x), eps)


def to_dense_layout(x: Tensor) -> Tensor:
    """Make planes contiguous or channels-last, the two memory orders that the kernels read.

    Args:
        x: Planes, `(B, C, N)`, with any strides.

    Returns:
        `x` itself if it has one of these orders, and otherwise a copy.
    """
    _, channels, positions = x.shape
    # The stride comparison precedes `x.mT` because it dispatches no operation.
    if x.is_contiguous() or x.stride() == (channels * positions, 1, channels) or x.mT.is_contiguous():
        return x
    return _match_memory_order(x, x)


def _match_memory_order(x: Tensor, reference: Tensor) -> Tensor:
    """Return `x` in the dense memory order that is closest to that of `reference`."""
    channels_last = reference.stride(1) < reference.stride(2) and not reference.is_contiguous()
    return x.mT.contiguous().mT if channels_last else x.contiguous()


def _evaluate_rule(rule: Rule, stats: Tensor, sample_mask: Tensor | None) -> Tensor:
    """Return `rule(stats)` in the shape, dtype and device of `stats`. The kernels do not validate their inputs."""
    has_version = not (torch.compiler.is_compiling() or stats.is_inference())
    version = stats._version if has_version else None
    delta = rule(stats)
    if has_version and version != stats._version:
        raise InputError("A style layer's rule must not write into `stats`. Return the change as a new tensor.")
    if not isinstance(delta, Tensor) or delta.is_complex() or delta.layout != torch.strided:
        type_name = delta.type() if isinstance(delta, Tensor) else type(delta).__name__
        raise InputError(f"A style layer's rule must return one dense, real tensor, not a {type_name}.")
    if delta.shape != stats.shape:
        trailing_sizes = zip(delta.shape[::-1], stats.shape[::-1], strict=False)
        if delta.dim() > 3 or any(size != 1 and size != expected for size, expected in trailing_sizes):
            raise InputError(
                f"A style layer's rule returned the shape {tuple(delta.shape)}, which does not broadcast to "
                f"the shape of `stats`, (2, batch, channels) = {tuple(stats.shape)}."
            )
        delta = delta.expand(stats.shape)
    delta = delta.to(stats)
    return delta if sample_mask is None else torch.where(sample_mask[..., None], delta, 0)


class _ComputeStatistics(torch.autograd.Function):
    """Maps x to its statistics and two placeholders. The backward pass writes the complete gradient of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        stats = dispatch.compute_statistics(x, eps)
        ctx.save_for_backward(x, stats)
        ctx.set_materialize_grads(False)
        # With zero strides, each placeholder allocates one element.
        output_placeholder = x.new_empty_strided(x.shape, (0, 0, 0))  # (B, C, N)
        gain_placeholder = stats.new_empty_strided(x.shape[:2], (0, 0))  # (B, C)
        return stats, output_placeholder, gain_placeholder

    @staticmethod
    def backward(ctx: Any, grad_stats: Tensor | None, grad_output: Tensor | None, gain: Tensor | None) -> Any:
        x, stats = ctx.saved_tensors
        # ∂μ/∂x = 1 / N and ∂σ/∂x = x̂ / N, so the gradient through `stats` is affine in x̂.
        coefficients = torch.zeros_like(stats) if grad_stats is None else grad_stats / x.shape[2]
        if grad_output is None:
            grad_output = torch.zeros_like(x)
        return dispatch.apply_affine(grad_output, gain, x, stats, coefficients), None


class _ApplyDelta(torch.autograd.Function):
    """Computes y = x + Δμ + Δσ·x̂. The backward pass defers the gradient of x to `_ComputeStatistics`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stats: Tensor, delta: Tensor, *placeholders: Tensor) -> Tensor:
        ctx.save_for_backward(x, stats, delta)
        return dispatch.apply_affine(x, None, x, stats, delta)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        x, stats, delta = ctx.saved_tensors
        _, needs_grad_stats, needs_grad_delta, *_ = ctx.needs_input_grad
        grad_output = _match_memory_order(grad_output, x)
        gain = delta[1] / stats[1]  # (B, C)
        grad_delta = grad_stats = None
        if needs_grad_stats or needs_grad_delta:
            grad_delta = dispatch.reduce_gradient(grad_output, x, stats)  # (2, B, C)
            if needs_grad_stats:
                grad_stats = grad_delta * -gain
        return None, grad_stats, grad_delta, grad_output, gain


class _ApplyConstantDelta(torch.autograd.Function):
    """`_ApplyDelta` for constant `stats` and `delta`. The gradient is `grad_y · (1 + gain)`, so x is not saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stats: Tensor, delta: Tensor) -> Tensor:
        ctx.save_for_backward(stats, delta)
        return dispatch.apply_affine(x, None, x, stats, delta)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        stats, delta = ctx.saved_tensors
        grad_output = to_dense_layout(grad_output)
        gain = delta[1] / stats[1]  # (B, C)
        grad_x = dispatch.apply_affine(grad_output, gain, grad_output, stats, torch.zeros_like(stats))
        return grad_x, None, None
