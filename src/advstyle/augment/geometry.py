"""Flips, crops, affine warps and random erasing. `mirror=False` omits the horizontal flip."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from advstyle.augment.sampling import apply_with_probability, sample_bernoulli, sample_uniform

_ERASE_AREA_RANGE = (0.02, 0.4)
_ERASE_ASPECT_RANGE = (0.3, 1 / 0.3)
_ERASE_ATTEMPTS = 100
# The released code writes ImageNet's mean after normalization. This color normalizes to the same values.
_ERASE_COLOR = (0.485 * 1.229, 0.456 * 1.224, 0.406 * 1.225)


def flip_randomly(images: Tensor, mirror: bool = True) -> Tensor:
    """Flip each image horizontally with probability 0.5."""
    return apply_with_probability(0.5, images.flip(3), images) if mirror else images


def translate_randomly(images: Tensor, mirror: bool = True) -> Tensor:
    """Apply the paper's augmentation: flip, and with probability 0.5 enlarge by 9/8 and crop at a random position."""
    side = 1 - sample_bernoulli(images, 0.5) / 9
    return _crop_and_flip(images, side, side, mirror)


def crop_and_resize(images: Tensor, min_area: float, mirror: bool = True) -> Tensor:
    """Flip, and enlarge a crop with at least the fraction `min_area` of the area and an aspect ratio of 3:4 to 4:3."""
    area = sample_uniform(images, min_area, 1)
    max_log_ratio = (-area.log()).clamp(max=math.log(4 / 3))  # the crop must fit inside the image
    ratio = (sample_uniform(images, -1, 1) * max_log_ratio).exp()
    return _crop_and_flip(images, (area * ratio).sqrt(), (area / ratio).sqrt(), mirror)


def zoom_to_center(images: Tensor, mirror: bool = True) -> Tensor:
    """Flip, and enlarge a region near the center by a factor of 1.4 to 2.9."""
    side = sample_uniform(images, 0.35, 0.7)
    return _crop_and_flip(images, side, side, mirror, max_offset=0.4)


def jitter_box(images: Tensor) -> Tensor:
    """Flip, shift and zoom slightly, like the errors of a detector's bounding boxes."""
    side = sample_uniform(images, 0.85, 1.1)
    flip_sign = 1 - 2 * sample_bernoulli(images, 0.5)
    offset_x = sample_uniform(images, -0.12, 0.12)
    offset_y = sample_uniform(images, -0.06, 0.06)
    zero = torch.zeros_like(side)
    return _warp_affine(images, (side * flip_sign, zero, offset_x), (zero, side, offset_y))


def erase_rectangle(images: Tensor, p: float = 0.5) -> Tensor:
    """With probability `p`, fill one rectangle of each image (Zhong et al., "Random Erasing", AAAI 2020).

    The timm and torchvision versions sample on the host, so a CUDA graph could not replay them.
    """
    batch_size, _, height, width = images.shape
    area = images.new_empty(batch_size, _ERASE_ATTEMPTS, 1, 1).uniform_(*_ERASE_AREA_RANGE) * (height * width)
    aspect = torch.empty_like(area).uniform_(*_ERASE_ASPECT_RANGE)
    heights = (area * aspect).sqrt().round()
    widths = (area / aspect).sqrt().round()
    fits = (heights < height) & (widths < width)
    is_first_fit = fits & (fits.cumsum(1) == 1)

    def sample_interval_mask(sides: Tensor, length: int) -> Tensor:
        side = (sides * is_first_fit).sum(1, keepdim=True)
        start = (sample_uniform(images) * (length - side + 1)).floor()
        offset = torch.arange(length, device=images.device) - start
        return (offset >= 0) & (offset < side)

    mask = sample_bernoulli(images, p) & sample_interval_mask(heights, height).mT & sample_interval_mask(widths, width)
    color = torch.cat([images.new_full((1, 1, 1), value) for value in _ERASE_COLOR])
    return torch.where(mask, color, images)


def sample_clamped_grid(images: Tensor, grid: Tensor) -> Tensor:
    """Compute `grid_sample` with border padding, which is faulty on MPS (PyTorch issue 125098), without that mode.

    Args:
        images: `(B, C, H, W)`.
        grid: `(B, H, W, 2)` coordinates `(x, y)`, as for `align_corners=False`.

    Returns:
        The resampled images, equal to those of border padding up to rounding.
    """
    height, width = images.shape[2:]
    x = grid[..., 0].clamp(1 / width - 1, 1 - 1 / width)
    y = grid[..., 1].clamp(1 / height - 1, 1 - 1 / height)
    return F.grid_sample(images, torch.stack([x, y], dim=3), padding_mode="zeros", align_corners=False)


def _crop_and_flip(images: Tensor, width: Tensor, height: Tensor, mirror: bool, max_offset: float = 1.0) -> Tensor:
    """Enlarge a random crop. `width` and `height` are fractions of the image, `max_offset` of the free margin."""
    flip_sign = 1 - 2 * sample_bernoulli(images, 0.5 if mirror else 0.0)
    offset_x = (1 - width) * sample_uniform(images, -max_offset, max_offset)
    offset_y = (1 - height) * sample_uniform(images, -max_offset, max_offset)
    zero = torch.zeros_like(width)
    return _warp_affine(images, (width * flip_sign, zero, offset_x), (zero, height, offset_y))


def _warp_affine(images: Tensor, x_row: tuple[Tensor, ...], y_row: tuple[Tensor, ...]) -> Tensor:
    """Resample with the affine matrix whose rows `(a, b, c)` give `a·x + b·y + c`, for x and y in [-1, 1]."""
    height, width = images.shape[2:]
    x = torch.linspace(1 / width - 1, 1 - 1 / width, width, device=images.device)
    y = torch.linspace(1 / height - 1, 1 - 1 / height, height, device=images.device)
    grid = torch.stack([(a * x + c + b * y[:, None])[:, 0] for a, b, c in (x_row, y_row)], dim=3)
    if images.device.type == "mps":
        return sample_clamped_grid(images, grid)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
