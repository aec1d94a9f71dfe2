"""Joint augmentation of images and masks, and detection of classes that a horizontal flip exchanges."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from advstyle.augment.pipelines import AUGMENTS, NO_FLIP_SUFFIX, apply_camera_styles
from advstyle.data.catalog import Catalog
from advstyle.data.image import to_array
from advstyle.errors import make_unknown_name_error
from advstyle.metrics.accuracy import IGNORE_INDEX
from advstyle.tasks.base import Reader, select_evenly_spaced
from advstyle.tasks.segmentation.masks import read_labels

GEOMETRIC = ("none", "flip", "paper", "crop")  # the augmentations that only move pixels

PairedTransform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def make_paired_augment(name: str) -> PairedTransform:
    """Return the augmentation `name` as a function of images and their `(B, H, W)` masks.

    The pixel coordinates are transformed as two extra image channels. Each output pixel then gathers one label, so
    labels are never interpolated.

    Raises:
        InputError: If segmentation does not support `name`.
    """
    base_name = name.removesuffix(NO_FLIP_SUFFIX)
    if base_name == "flip-style":
        flip = make_paired_augment(name.replace("flip-style", "flip"))
        return lambda images, masks: flip(apply_camera_styles(images), masks)
    if base_name not in GEOMETRIC:
        raise make_unknown_name_error("augment for segmentation", name, (*GEOMETRIC, "flip-style"))
    transform = AUGMENTS[name]

    def augment_pair(images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        batch_size, height, width = masks.shape
        axes = (torch.arange(length, device=images.device, dtype=images.dtype) for length in (height, width))
        coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij")).expand(batch_size, -1, -1, -1)
        transformed = transform(torch.cat([images, coordinates], 1))
        row, column = transformed[:, 3:].round().long().flatten(2).unbind(1)
        return transformed[:, :3], masks.flatten(1).gather(1, row * width + column).view_as(masks)

    return augment_pair if name != "none" else lambda images, masks: (images, masks)


_SAMPLE_SIZE = 64
_MASK_SIDE = 96
_MIN_IMAGE_COUNT = 6
_MIN_ORDER_CONSISTENCY = 0.95
_MAX_AREA_RATIO = 2.0
_MAX_COLOR_DIFFERENCE = 24  # in 8-bit levels


def find_mirrored_labels(read: Reader, catalog: Catalog, train: np.ndarray) -> tuple[int, int] | None:
    """Find two classes of similar area, color and height, of which one is consistently left of the other.

    Args:
        read: Reads `(N, H, W, 3)` uint8 images by index.
        catalog: The data set, with masks.
        train: The ascending indices of the training images.

    Returns:
        The two class indices, or None if a horizontal flip preserves the labels.
    """
    sample = np.unique(train[select_evenly_spaced(len(train), _SAMPLE_SIZE)])
    size = (_MASK_SIDE, _MASK_SIDE)
    rows, columns = np.indices(size)
    regions = np.full((len(catalog.classes), len(sample), 6), np.nan)  # area, x, y, red, green, blue
    for index, mask in enumerate(read_labels(catalog.select(sample), catalog.classes, size)):
        image = to_array(Image.fromarray(read(sample[[index]])[0]), size)
        for label in np.unique(mask[mask != IGNORE_INDEX]):
            region = mask == label
            regions[label, index] = region.sum(), columns[region].mean(), rows[region].mean(), *image[region].mean(0)
    frequent_labels = np.flatnonzero(np.isfinite(regions[:, :, 0]).sum(axis=1) >= _MIN_IMAGE_COUNT).tolist()
    pairs = itertools.combinations(frequent_labels, 2)
    return next(((a, b) for a, b in pairs if _is_mirrored_pair(regions[a], regions[b])), None)


def _is_mirrored_pair(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare the regions within each image, or across images if the two classes seldom occur together."""
    x_offsets = first[:, 1] - second[:, 1]
    if np.isfinite(x_offsets).sum() < _MIN_IMAGE_COUNT:
        x_offsets = np.subtract.outer(first[:, 1], second[:, 1])
    x_offsets = x_offsets[np.isfinite(x_offsets)]
    first_median = np.nanmedian(first, axis=0)
    second_median = np.nanmedian(second, axis=0)
    differences = np.abs(first_median - second_median)
    return bool(
        max((x_offsets > 0).mean(), (x_offsets < 0).mean()) >= _MIN_ORDER_CONSISTENCY
        and 1 / _MAX_AREA_RATIO <= first_median[0] / second_median[0] <= _MAX_AREA_RATIO
        and differences[2] < np.abs(x_offsets).mean() / 2
        and differences[3:].max() <= _MAX_COLOR_DIFFERENCE
    )
