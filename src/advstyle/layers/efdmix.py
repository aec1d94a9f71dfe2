"""EFDMix: Zhang et al., "Exact Feature Distribution Matching for Arbitrary Style Transfer and Domain
Generalization", CVPR 2022.

In each plane, x̃ holds the k-th smallest value of a partner sample at the position of the k-th smallest value of x.
With w ~ Beta(α, α) per sample (the paper's 1 − λ):

    y = x + w · (x̃ − stop_gradient(x))

The gradient is therefore 1 to the sample itself, and w to its partner.
"""

from typing import Any

import torch
from torch import Tensor

from advstyle.layers.methods import METHODS
from advstyle.layers.mixstyle import MixingLayer


@METHODS.register("efdmix")
class EFDMix(MixingLayer):
    """Interpolates each plane's sorted values with those of a partner, which changes all moments of the distribution.

    It takes the arguments of `MixingLayer`.

    >>> y = EFDMix(p=0.5, mix="random")(torch.randn(8, 64, 14, 14))
    """

    def perturb(self, planes: Tensor, on: Tensor | float) -> Tensor:
        """Compute the equation of the module docstring. See `StyleLayer.perturb`."""
        partners, weights = self.sample_partners(len(planes), planes.device)  # each (B,)
        weights = (weights * on).to(planes.dtype)
        return _MixSortedValues.apply(planes, partners, weights[:, None, None])


class _MixSortedValues(torch.autograd.Function):
    """EFDMix with one sort for a sample and its partner. It saves int32 indices instead of the activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, partners: Tensor, weights: Tensor) -> Tensor:
        planes = x.detach().contiguous()  # (B, C, N)
        order = _sort_positions(planes)
        # For each position, the position of the value with the same rank in the partner's plane.
        partner_positions = torch.empty_like(order).scatter_(2, order, order[partners])
        ctx.save_for_backward(partner_positions.int(), partners, weights)
        output = torch.empty_like(x)  # Preserves the memory format.
        matched = planes[partners].gather(2, partner_positions)  # x̃
        return output.copy_(planes.lerp(matched, weights))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        partner_positions, partners, weights = ctx.saved_tensors
        grad_partners = grad_output.new_empty(grad_output.shape)
        grad_partners.scatter_(2, partner_positions.long(), grad_output * weights)
        return grad_output.index_add(0, partners, grad_partners), None, None


def _sort_positions(x: Tensor) -> Tensor:
    """Return the stable argsort of each plane of `(B, C, N)`."""
    if x.device.type != "cpu" or x.dtype == torch.float64 or torch.compiler.is_compiling():
        return x.argsort(dim=2, stable=True)
    # NumPy's vectorized sort is several times faster than PyTorch's, but it is unstable and returns no indices.
    # So sort int64 keys, with the value in the upper 32 bits and the position in the lower 32.
    bits = (x.float() + 0.0).view(torch.int32)  # Adding zero converts -0.0 to 0.0.
    positions = torch.arange(x.shape[2])
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # Invert negative floats, so that integer order is float order.
    keys = torch.add(positions, ordered_bits, alpha=1 << 32)
    keys.numpy().sort(axis=2)
    return keys.bitwise_and_(0xFFFFFFFF)
