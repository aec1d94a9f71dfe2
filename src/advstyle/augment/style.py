"""Changes of an image's style that move no pixel."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advstyle.augment import photometric
from advstyle.augment.samples import is_torchvision_image, map_images
from advstyle.augment.sampling import apply_with_probability, sample_uniform
from advstyle.errors import InputError, make_unknown_name_error


def _jitter_and_posterize(images: Tensor) -> Tensor:
    jittered = photometric.jitter_color(images, 0.5, 0.5, 0.8, 0.5)
    return apply_with_probability(0.5, photometric.posterize_images(jittered), jittered)


def _mix_with_neighbor(images: Tensor) -> Tensor:
    return photometric.mix_amplitudes(
        images, torch.arange(len(images), device=images.device).roll(1), sample_uniform(images)
    )


STYLES: dict[str, Callable[[Tensor], Tensor]] = {
    "edges": lambda images: photometric.extract_edges(images).expand_as(images),
    "tone": photometric.apply_tone_curve,
    "fourier": _mix_with_neighbor,
    "convolution": photometric.apply_random_convolution,
    "jitter": _jitter_and_posterize,
    "cast": photometric.apply_color_cast,
    "sharpness": photometric.perturb_sharpness,
    "clutter": photometric.overlay_clutter,
    "surround": photometric.replace_background,
}


CAMERA_STYLES = ("cast", "clutter", "tone", "sharpness", "clutter")  # they keep fine texture, which can be the label
DEFAULT_STYLES = ("cast", "clutter", "tone", "sharpness", "edges", "convolution")


def apply_styles(images: Tensor, styles: Sequence[str]) -> Tensor:
    """Split a `(B, 3, H, W)` batch into equal chunks, and apply one of `styles` to each, in order."""
    if not styles:
        return images
    chunks = zip(styles, images.tensor_split(len(styles)), strict=True)
    return torch.cat([STYLES[name](chunk) for name, chunk in chunks if len(chunk)])


class StyleAugment(nn.Module):
    """Applies a random one of `styles` to each image with probability `p`. In eval mode it is the identity.

    An image is a `(B, C, H, W)` or `(C, H, W)` tensor, a Pillow image, or an array with its channels last or none.
    It has one channel or three, as uint8 or as floats from 0 to 1. In a list of images or of samples, every image
    is augmented. In one sample, such as `(image, target)` or `{"image": ..., "mask": ...}`, the target is unchanged.
    The result has the types and dtypes of the input.

    Args:
        p: The probability that an image is augmented.
        styles: Keys of `STYLES`.

    Raises:
        InputError: `p` is outside [0, 1], or `styles` is empty or has an unknown name.

    >>> images = StyleAugment()(torch.rand(8, 3, 96, 96))
    """

    def __init__(self, p: float = 0.5, styles: Sequence[str] = DEFAULT_STYLES) -> None:
        super().__init__()
        self.p = p
        self.styles = (styles,) if isinstance(styles, str) else tuple(styles)
        if not (0 <= p <= 1 and self.styles):
            raise InputError(f"StyleAugment needs p from 0 to 1 and at least one style, but got {p=} and {styles=}.")
        for name in set(self.styles) - STYLES.keys():
            raise make_unknown_name_error("style", name, STYLES)

    def forward(self, image: Any, *targets: Any, **albumentations_parameters: Any) -> Any:
        if not self.training:
            return (image, *targets) if targets else image
        augmented = map_images(self._augment_image, image, can_be_pair=not targets)
        other_outputs = [self._augment_image(value) if is_torchvision_image(value) else value for value in targets]
        return (augmented, *other_outputs) if targets else augmented

    def _augment_image(self, image: Any) -> Any:
        if isinstance(image, Tensor):
            return self._augment_tensor(image)
        if isinstance(image, np.ndarray):
            channels_first = torch.tensor(np.atleast_3d(image).copy()).movedim(-1, -3)
            channels_last = self._augment_tensor(channels_first).movedim(-3, -1)
            return np.ascontiguousarray(channels_last.numpy()).reshape(image.shape)

        from PIL import Image

        if not isinstance(image, Image.Image):
            raise InputError(f"StyleAugment needs a tensor, an array or a Pillow image, not {type(image).__name__}.")
        is_grayscale = image.mode.startswith(("I", "F")) or image.mode == "L"
        pixels = np.asarray(image if is_grayscale else image.convert("RGB"))  # RGB would clip high bit depths
        return Image.fromarray(self._augment_image(pixels))

    def _augment_tensor(self, image: Tensor) -> Tensor:
        is_uint8 = image.dtype == torch.uint8
        if image.ndim not in (3, 4) or image.shape[-3] not in (1, 3) or not (is_uint8 or image.is_floating_point()):
            raise InputError(
                f"StyleAugment needs bytes or floats in 1 or 3 channels, not {image.dtype} {tuple(image.shape)}."
            )
        batch = image.as_subclass(Tensor).reshape(-1, *image.shape[-3:])
        batch = batch.float() / (255 if is_uint8 else 1)
        # On an accelerator, the range check would synchronize with the device.
        if batch.is_cpu and batch.numel() and not -0.1 <= batch.min() <= batch.max() <= 1.1:
            raise InputError("StyleAugment needs floats from 0 to 1. Put it before the normalisation.")
        with torch.autocast(batch.device.type, enabled=False):
            self._augment_batch_in_place(batch)
        if is_uint8:
            batch.mul_(255).round_()
        result = torch.empty_like(image).copy_(batch.reshape(image.shape))
        return result.as_subclass(type(image)) if is_torchvision_image(image) else result

    def _augment_batch_in_place(self, batch: Tensor) -> None:
        # The styles are sampled on the CPU, so that selecting images does not synchronize with the device.
        style_indices = torch.randint(len(self.styles), (len(batch),))
        style_indices = style_indices.where(torch.rand(len(batch)) < self.p, -1)
        for style_index in set(style_indices.tolist()) - {-1}:
            image_indices = (style_indices == style_index).nonzero()[:, 0]
            # On MPS, a non-blocking copy can read a temporary after it is freed (pytorch/pytorch#189690).
            image_indices = image_indices.to(batch.device, non_blocking=batch.is_cuda)
            rgb_images = batch[image_indices].expand(-1, 3, -1, -1).contiguous()
            augmented = STYLES[self.styles[style_index]](rgb_images)
            if batch.shape[1] == 1:
                augmented = photometric.to_grayscale(augmented)
            batch[image_indices] = augmented.clamp(0, 1)
