"""MixStyle: Zhou et al., "Domain Generalization with MixStyle", ICLR 2021.

With μ and σ the mean and standard deviation of each plane, a prime for a partner sample of the batch, and
w ~ Beta(α, α) per sample (the paper's 1 − λ):

    y = (σ + w · (σ′ − σ)) · (x − μ) / σ + μ + w · (μ′ − μ)

All four statistics are detached. EFDMix reuses the sampling of partners and weights, `MixingLayer`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from advstyle.errors import InputError, make_unknown_name_error
from advstyle.layers.base import StatisticsLayer, StyleLayer, describe_value, repeat_to_batch, validate_range
from advstyle.layers.methods import METHODS

MIX_MODES = ("random", "crossdomain")


class MixingLayer(StyleLayer):
    """A layer that mixes the style of each sample with that of a partner sample.

    Args:
        p: The probability that a call perturbs.
        alpha: The partner's weight is sampled from Beta(alpha, alpha).
        mix: `random` permutes the batch. `crossdomain` takes each partner from another domain, according to
            `set_domains`. Without domain labels, the two halves of the batch count as two domains.
        **options: `clean_share`, `layout` and `prefix_tokens`, as in `StyleLayer`.

    Raises:
        InputError: `mix` is unknown, or a numeric option is out of range.
    """

    placement = "early"

    def __init__(self, p: float = 0.5, *, alpha: float = 0.1, mix: str = "random", **options: Any) -> None:
        super().__init__(p, **options)
        if mix not in MIX_MODES:
            raise make_unknown_name_error("mix", mix, MIX_MODES)
        self.alpha = validate_range("alpha", alpha, 1e-3)
        self.mix = mix
        self.domains: Tensor | None = None  # (B,), from `set_domains`

    def sample_partners(self, batch_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Sample a partner and a mixing weight for each sample.

        Args:
            batch_size: B.
            device: The device of the results.

        Returns:
            The partners' indices and the partners' weights, each `(B,)`.

        Raises:
            InputError: `batch_size` is not a multiple of the number of domain labels.
        """
        # Only CPU and CUDA are certain to implement the Beta sampler. MPS lacks it in torch 2.11.
        sampling_device = device if device.type == "cuda" else "cpu"
        alpha = torch.full((batch_size,), float(self.alpha), device=sampling_device)
        weights = torch.distributions.Beta(alpha, alpha, validate_args=False).sample().to(device)
        if self.mix == "random":
            return sample_permutation(batch_size, device), weights

        domains = self.domains
        if domains is None:
            domains = torch.arange(batch_size, device=device) < batch_size // 2
        domains = repeat_to_batch(domains, batch_size, device, "set_domains")
        is_other_domain = domains[:, None] != domains  # (B, B)
        # Scores are in [1, 2) for other domains and in [0, 1) for the same one, so argmax prefers another domain.
        scores = torch.rand(batch_size, batch_size, device=device) + is_other_domain
        return scores.argmax(1), weights


@METHODS.register("mixstyle")
class MixStyle(MixingLayer, StatisticsLayer):
    """Interpolates each plane's statistics with those of a partner. It takes the arguments of `MixingLayer`.

    >>> y = MixStyle(p=0.5, mix="random")(torch.randn(8, 64, 14, 14))
    """

    detach_statistics = True

    def rule(self, stats: Tensor) -> Tensor:
        """Return w · (μ′ − μ, σ′ − σ), `(2, B, C)`. See `StatisticsLayer.rule`."""
        partners, weights = self.sample_partners(stats.shape[1], stats.device)  # each (B,)
        partner_stats = stats.index_select(1, partners)
        return (partner_stats - stats) * weights[:, None]


def sample_permutation(batch_size: int, device: torch.device) -> Tensor:
    """Sample a uniform permutation, using only operations that a CUDA graph can capture.

    Args:
        batch_size: B.
        device: The device of the result.

    Returns:
        `(B,)` int64.
    """
    return torch.rand(batch_size, device=device).argsort()


def set_domains(model: nn.Module, domains: Tensor | None) -> None:
    """Set the domain labels that layers with `mix="crossdomain"` use for subsequent batches.

    Args:
        model: A module that contains style layers.
        domains: One label for each image, `(B,)`, or None to treat the halves of a batch as two domains.

    Raises:
        InputError: `domains` is neither None nor a non-empty, one-dimensional tensor.
    """
    is_valid = isinstance(domains, Tensor) and domains.dim() == 1 and len(domains) > 0
    if domains is not None and not is_valid:
        raise InputError(
            "set_domains: domains must be None or a tensor with one label for each image, "
            f"not {describe_value(domains)}."
        )
    for layer in model.modules():
        if isinstance(layer, MixingLayer):
            layer.domains = domains
