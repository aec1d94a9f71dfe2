"""pAdaIN: Nuriel et al., "Permuted AdaIN: Reducing the Bias Towards Global Statistics in Image Classification",
CVPR 2021.

With μ and σ the mean and standard deviation of each plane, and a prime for the partner under a random permutation of
the batch:

    y = σ′ · (x − μ) / σ + μ′

μ′ and σ′ are detached. μ and σ are not.
"""

from typing import Any

from torch import Tensor

from advstyle.layers.base import StatisticsLayer
from advstyle.layers.methods import METHODS
from advstyle.layers.mixstyle import sample_permutation


@METHODS.register("padain")
class PAdaIN(StatisticsLayer):
    """Replaces each sample's statistics with those of a partner. It takes the arguments of `StyleLayer`.

    >>> y = PAdaIN(p=0.01)(torch.randn(8, 64, 14, 14))
    """

    placement = "convolutions"
    eps = 1e-5

    def __init__(self, p: float = 0.01, **options: Any) -> None:
        super().__init__(p, **options)

    def perturb(self, planes: Tensor, on: Tensor | float) -> Tensor:
        """Apply `rule`, except to a 1×1 map, whose mean is its entire content. See `StyleLayer.perturb`."""
        if planes.shape[2] == 1:
            return planes
        return super().perturb(planes, on)

    def rule(self, stats: Tensor) -> Tensor:
        """Return (μ′ − μ, σ′ − σ), `(2, B, C)`. See `StatisticsLayer.rule`."""
        partners = sample_permutation(stats.shape[1], stats.device)  # (B,)
        partner_stats = stats.detach().index_select(1, partners)
        return partner_stats - stats
