"""The augmentations that the `augment` setting names."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from advstyle.augment import geometry, photometric
from advstyle.augment.sampling import apply_with_probability
from advstyle.augment.style import CAMERA_STYLES, apply_styles
from advstyle.registry import Registry

AUGMENTS: Registry[Callable[[Tensor], Tensor]] = Registry("augment", "advstyle.augment", importable=True)

NO_FLIP_SUFFIX = "-no-flip"


def _register_variants[Augment: Callable[..., Tensor]](name: str) -> Callable[[Augment], Augment]:
    """Register an augmentation as `name`, and with `mirror=False` as `name + NO_FLIP_SUFFIX`."""

    def register_variants(augment: Augment) -> Augment:
        AUGMENTS.register(name + NO_FLIP_SUFFIX)(partial(augment, mirror=False))
        return AUGMENTS.register(name)(augment)

    return register_variants


AUGMENTS.register("none")(lambda images: images)
_register_variants("flip")(geometry.flip_randomly)
_register_variants("paper")(geometry.translate_randomly)


@_register_variants("crop")
def crop_half(images: Tensor, mirror: bool = True) -> Tensor:
    """Crop at least half of the area."""
    return geometry.crop_and_resize(images, 0.5, mirror)


@_register_variants("crop-zoom")
def crop_zoom(images: Tensor, mirror: bool = True) -> Tensor:
    """Vary the distance and the framing."""
    return apply_with_probability(
        0.2, geometry.zoom_to_center(images, mirror), geometry.crop_and_resize(images, 0.25, mirror)
    )


@_register_variants("crop-jitter")
def crop_jitter(images: Tensor, mirror: bool = True) -> Tensor:
    """Apply the crop and the color jitter of JiGen and FACT."""
    return photometric.jitter_color(geometry.crop_and_resize(images, 0.8, mirror), 0.4, 0.4, 0.4, 0.4)


def apply_camera_styles(images: Tensor) -> Tensor:
    """Apply one of `CAMERA_STYLES` to a random half of the images.

    Every style is computed for each of them, so that the operations do not depend on the random values.
    """
    device = images.device
    order = torch.rand(len(images), device=device).argsort()
    indices = order[: math.ceil(len(images) / 2)]
    style_count = len(CAMERA_STYLES)
    repeated = images[indices].repeat(style_count, 1, 1, 1)
    styled = apply_styles(repeated, CAMERA_STYLES).unflatten(0, (style_count, -1))  # (styles, images, 3, H, W)
    style_indices = torch.randint(style_count, indices.shape, device=device)
    return images.index_copy(0, indices, styled[style_indices, torch.arange(len(indices), device=device)])


@_register_variants("flip-style")
def flip_style(images: Tensor, mirror: bool = True) -> Tensor:
    return geometry.flip_randomly(apply_camera_styles(images), mirror)


@AUGMENTS.register("reid")
def augment_reid(images: Tensor) -> Tensor:
    """Apply the flip and the color jitter of the released re-identification code."""
    return photometric.jitter_color(geometry.flip_randomly(images), 0.2, 0.15)


@AUGMENTS.register("reid-erase")
def augment_reid_with_erasing(images: Tensor) -> Tensor:
    return geometry.erase_rectangle(augment_reid(images))


@AUGMENTS.register("reid-camera")
def augment_reid_camera(images: Tensor) -> Tensor:
    """Vary framing, exposure and white balance. The color cast is mild, because color identifies people."""
    images = photometric.jitter_color(geometry.jitter_box(images), 0.3, 0.3, 0.3)
    return apply_with_probability(0.7, images.lerp(photometric.apply_color_cast(images), 0.4), images)
