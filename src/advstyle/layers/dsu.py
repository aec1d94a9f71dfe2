"""DSU: Li et al., "Uncertainty Modeling for Out-of-Distribution Generalization", ICLR 2022.

With μ and σ the mean and standard deviation of each plane, and ε ~ N(0, 1) per sample and channel:

    y = (σ + ε_σ · S_σ) · (x − μ) / σ + μ + ε_μ · S_μ

S_μ and S_σ are the standard deviations of μ and σ over the batch. Nothing is detached.
"""

from torch import Tensor

from advstyle.layers.base import NoiseLayer, compute_batch_std, mark_fusable, sample_noise
from advstyle.layers.methods import METHODS
from advstyle.ops import NoiseRule


@METHODS.register("dsu")
class DSU(NoiseLayer):
    """Adds Gaussian noise to each plane's statistics, scaled by their standard deviation over the batch.

    It takes the arguments of `StyleLayer`.

    >>> y = DSU(p=0.5)(torch.randn(8, 64, 14, 14))
    """

    @mark_fusable
    def rule(self, stats: Tensor) -> Tensor:
        """Return ε·S, `(2, B, C)`. See `StatisticsLayer.rule`."""
        noise = sample_noise(stats)  # (2, B, C)
        batch_std = compute_batch_std(stats, self.eps)  # (2, 1, C)
        return noise * batch_std

    def _make_noise_rule(self, planes: Tensor) -> NoiseRule:
        return NoiseRule(compute_scales=lambda stats, _sigma: compute_batch_std(stats, self.eps))
