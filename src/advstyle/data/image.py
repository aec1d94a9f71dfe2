"""Decoded images, their conversion to 8-bit RGB, and their resizing."""

import hashlib
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from advstyle.data.intensity import Window, compute_value_range, fit_window

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class OmittedContent(IntFlag):
    """The parts of a file that the decoder does not read."""

    NOTHING = 0
    FRAMES = 1
    BANDS = 2


class Draft(NamedTuple):
    """The geometry of a JPEG that was decoded at a reduced resolution."""

    full_size: tuple[int, int]  # upright height and width
    box: tuple[float, float, float, float]  # the valid region of the decoded image; its last pixels may be partial


@dataclass(frozen=True)
class HighBitDepthImage:
    """An image's sample values, as stored in its file."""

    values: np.ndarray  # (H, W) or (H, W, 3)
    opacity: np.ndarray | None = None  # (H, W), from 0 to 1
    premultiplied: bool = False
    white_is_zero: bool = False
    orientation: int = 1
    no_data: float | None = None  # a value that marks missing pixels

    @property
    def sample_type(self) -> str:
        """One of `intensity.SAMPLE_TYPES`."""
        return self.values.dtype.name.rstrip("0123456789")

    @cached_property
    def value_range(self) -> Window:
        return compute_value_range(self.values, self.no_data)

    def render(self, window: Window) -> Image.Image:
        """Map `window` to 0 to 255, and return an upright RGB image on a white background. NaN becomes black."""
        levels = _scale_to_levels(self.values, window).clip(0, 255)
        levels = np.atleast_3d(np.nan_to_num(255 - levels if self.white_is_zero else levels, copy=False))
        if self.opacity is not None:
            opacity = self.opacity[..., None]
            levels = np.minimum((levels if self.premultiplied else levels * opacity) + 255 * (1 - opacity), 255)
        pixels = np.rint(levels).astype(np.uint8)
        image = Image.fromarray(pixels if self.values.ndim == 3 else pixels[..., 0])
        return apply_orientation(image, self.orientation).convert("RGB")

    def find_8_bit_window(self) -> Window | None:
        """Return a lossless window if the values are 8-bit levels stored in a wider type, and otherwise None."""
        for window in ((0.0, 255.0), (0.0, 1.0 if self.sample_type == "float" else 65535.0)):
            if all(_are_byte_values(_scale_to_levels(part, window)) for part in (self.values[::16], self.values)):
                return window
        return None


@dataclass(frozen=True)
class DecodedImage:
    """An 8-bit image, a high-bit-depth image, or both if the latter has been scaled per file."""

    image: Image.Image | None = None  # upright and in RGB
    high_bit_depth: HighBitDepthImage | None = None
    omitted: OmittedContent = OmittedContent.NOTHING
    draft: Draft | None = None  # set if `image` was decoded at a reduced resolution

    @classmethod
    def from_samples(cls, samples: HighBitDepthImage, omitted: OmittedContent) -> "DecodedImage":
        """Wrap `samples`, rendering them at once if they are uint8."""
        if samples.values.dtype == np.uint8:
            return cls(samples.render((0, 255)), None, omitted)
        return cls(None, samples, omitted)

    def to_rgb(self) -> Image.Image:
        """Return 8-bit RGB for display. A high-bit-depth image uses its own value range, unlike a model input."""
        if self.image:
            return self.image
        assert self.high_bit_depth is not None
        return self.high_bit_depth.render(fit_window(np.nan_to_num(self.high_bit_depth.value_range).tolist()))

    def compute_digest(self) -> str:
        """Return a hash of the full-size pixel values, independent of the file format and the window."""
        if self.image or not self.high_bit_depth:
            return _hash_image(self.to_rgb())
        if window := self.high_bit_depth.find_8_bit_window():
            return _hash_image(self.high_bit_depth.render(window))
        values = self.high_bit_depth.values
        digest = hashlib.sha256(
            repr((values.shape, self.high_bit_depth.white_is_zero, self.high_bit_depth.orientation)).encode()
        )
        digest.update(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data)
        return digest.hexdigest()


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return `image` transposed according to the EXIF `orientation`."""
    return (
        image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation]) if orientation in _TRANSPOSE_BY_ORIENTATION else image
    )


def to_array(image: Image.Image, size: tuple[int, int] | None, draft: Draft | None = None) -> np.ndarray:
    """Return `image` as uint8 `(H, W, 3)`, resized to `size` (height, width) unless that is None."""
    if size:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR, draft.box if draft else None)
    return np.array(image)


def _scale_to_levels(values: np.ndarray, window: Window) -> np.ndarray:
    black, white = window
    with np.errstate(over="ignore", invalid="ignore"):
        return (values.astype(np.result_type(values, np.float32)) - black) * (255 / (white - black))


def _are_byte_values(levels: np.ndarray) -> bool:
    return bool((np.abs(levels - np.rint(levels).clip(0, 255)) < 1e-3).all())


def _hash_image(image: Image.Image) -> str:
    digest = hashlib.sha256(str(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()


Size = tuple[int, int]
"""Height and width."""

_MAX_ENLARGED_TILES = 256
_OVERSAMPLING = 1.5  # decoded pixels per output pixel, so that resizing removes the artifacts of a reduced decode


@dataclass(frozen=True)
class Resize:
    """The model's input size: `size`, or with a `scale`, the original aspect ratio with `size` as the tile size."""

    size: Size
    scale: float | None = None
    draft: bool = True  # whether a large JPEG may be decoded at a half, a quarter or an eighth of its size

    def compute_size(self, height: int, width: int) -> Size:
        """Return the output size. With a `scale`, it is at least one tile, and downscaling stops at two tiles."""
        if self.scale is None:
            return self.size
        tile_factor = max(self.size[0] / height, self.size[1] / width)
        factor = max(self.scale, min(1, 2 * tile_factor), tile_factor)
        size = [round(height * factor), round(width * factor)]
        # Enlarging a thin image to fill a tile multiplies its area, so its long side is limited.
        max_area = max(height * width * max(self.scale, 1) ** 2, _MAX_ENLARGED_TILES * self.size[0] * self.size[1])
        long_axis = int(size[1] / self.size[1] > size[0] / self.size[0])
        if factor > max(self.scale, 1):
            size[long_axis] = min(size[long_axis], int(max_area // size[1 - long_axis]))
        return size[0], size[1]

    def compute_min_decode_size(self, height: int, width: int) -> Size:
        """Return the smallest resolution at which an image of this size may be decoded."""
        if not self.draft:
            return height, width
        output_height, output_width = self.compute_size(height, width)
        return round(output_height * _OVERSAMPLING), round(output_width * _OVERSAMPLING)
