"""A custom style method. Compare it with the built-in methods by its import path:

PYTHONPATH=examples advstyle compare DATA --methods none,dsu,own_method:StyleJitter --out runs/jitter
"""

import torch

from advstyle.layers import StatisticsLayer


class StyleJitter(StatisticsLayer):
    """Moves each plane's mean and standard deviation by up to `amount` of that standard deviation."""

    needs_batch = False

    def __init__(self, p=0.5, *, amount=0.3, **options):
        super().__init__(p, **options)
        self.amount = amount

    def rule(self, stats):
        _mean, std = stats  # each (batch, channels)
        return (2 * torch.rand_like(stats) - 1) * self.amount * std.detach()
