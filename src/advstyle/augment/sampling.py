"""Random values of shape `(B, 1, 1, 1)`: one for each image of a batch."""

import torch
from torch import Tensor


def sample_uniform(images: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Sample a uniform value in `[low, high)` for each image."""
    return images.new_empty(len(images), 1, 1, 1).uniform_(low, high)


def sample_bernoulli(images: Tensor, p: float) -> Tensor:
    """Sample a boolean for each image, which is true with probability `p`."""
    return sample_uniform(images) < p


def apply_with_probability(p: float, augmented: Tensor, images: Tensor) -> Tensor:
    """Select each image from `augmented` with probability `p`, and otherwise from `images`."""
    return torch.where(sample_bernoulli(images, p), augmented, images)
