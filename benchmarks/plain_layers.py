"""The baseline layers: each method's published equations in eager PyTorch, for `(B, C, H, W)` feature maps."""

import random
from typing import Any

import torch
from torch import Tensor, nn


def compute_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.mean((2, 3), keepdim=True), (x.var((2, 3), keepdim=True) + 1e-6).sqrt()


def compute_batch_std(stat: Tensor) -> Tensor:
    return (stat.var(0, keepdim=True) + 1e-6).sqrt()


def add_noise(x: Tensor, mean: Tensor, std: Tensor, mean_scale: Tensor, std_scale: Tensor) -> Tensor:
    new_mean = mean + torch.randn_like(mean) * mean_scale
    new_std = std + torch.randn_like(std) * std_scale
    return new_std * ((x - mean) / std) + new_mean


class GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return -5 * grad


class PureAdvStyle(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.sigma = nn.Parameter(torch.full((2, channels, 1, 1), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        sigma = GradientReversal.apply(self.sigma).to(x.dtype)
        return add_noise(x, *compute_statistics(x), sigma[0], sigma[1])


class ReleasedAdvStyle(PureAdvStyle):
    def forward(self, x: Tensor) -> Tensor:
        return random.choice([lambda x: x, super().forward, apply_dsu])(x)


def apply_dsu(x: Tensor) -> Tensor:
    mean, std = compute_statistics(x)
    return add_noise(x, mean, std, compute_batch_std(mean), compute_batch_std(std))


def _sample_partners(x: Tensor) -> tuple[Tensor, Tensor]:
    weight = torch.distributions.Beta(0.1, 0.1).sample((len(x), 1, 1, 1))
    return torch.randperm(len(x)).to(x.device), weight.to(x)


def apply_mixstyle(x: Tensor) -> Tensor:
    (mean, std) = compute_statistics(x.detach())
    (partner, weight) = _sample_partners(x)
    new_mean, new_std = (weight * stat + (1 - weight) * stat[partner] for stat in (mean, std))
    return new_std * ((x - mean) / std) + new_mean


def apply_padain(x: Tensor) -> Tensor:
    (mean, std) = compute_statistics(x)
    partner = torch.randperm(len(x)).to(x.device)
    return std[partner].detach() * ((x - mean) / std) + mean[partner].detach()


def apply_efdmix(x: Tensor) -> Tensor:
    (partner, weight) = _sample_partners(x)
    flat = x.flatten(2)
    values, order = flat.sort()
    matched = values[partner].gather(2, order.argsort())
    return (flat + (1 - weight[..., 0]) * (matched - flat.detach())).view_as(x)


def make_baseline_layer(method: str, channels: int, device: str) -> Any:
    """Return the baseline of `method`, which perturbs on every call."""
    functions = {"dsu": apply_dsu, "mixstyle": apply_mixstyle, "padain": apply_padain, "efdmix": apply_efdmix}
    return functions.get(method) or PureAdvStyle(channels).to(device)
