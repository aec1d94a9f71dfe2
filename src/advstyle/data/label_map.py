"""The mapping from mask pixel values to classes.

A pixel's value is its gray level or palette index, from 0 to 255, or the result of `encode_color` for its color.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from advstyle.data.decode import ImageDecodeError, select_errors

COLOR_FLAG = 1 << 24
_GRAY_MULTIPLIER = 0x010101

ClassNamesByValue = Mapping[int, str | None]  # each value's class, or None to ignore it


@dataclass(frozen=True)
class ClassList:
    """The classes that a data set's files declare. Unless `form` is exact, the masks can override the values."""

    values: ClassNamesByValue = field(default_factory=dict)
    colors: ClassNamesByValue = field(default_factory=dict)
    form: Literal["lines", "table", "exact", "published"] = "table"
    """The "lines" form defines only an order. The "published" form is exact, for a known data set."""

    def __bool__(self) -> bool:
        return bool(self.values or self.colors)


@dataclass(frozen=True)
class LabelMap:
    """The interpretation of pixel values, shared by all masks of a data set."""

    names: ClassNamesByValue = field(default_factory=dict)
    binary: bool = False  # whether pixels are first thresholded to 0 or 255
    palette_colors: bool = False  # whether a palette's colors are the values, instead of its indices
    alpha: bool = False  # whether a mask of a single opaque color is entirely foreground
    orientations: Mapping[str, int] = field(default_factory=dict)  # the EXIF orientation to apply to each image's mask

    def get_identity(self) -> list[Any]:
        """Return a JSON-serializable value for fingerprints."""
        options = [self.binary, self.palette_colors, self.alpha, list(self.orientations.values())]
        return [*sorted(self.names.items()), *(options if any(options) else [])]


def list_classes(names: ClassNamesByValue) -> list[str]:
    """Return the class names, ordered by their lowest pixel value."""
    return list(dict.fromkeys(name for _, name in sorted(names.items()) if name is not None))


def encode_color(red: Any, green: Any, blue: Any) -> Any:
    """Return the pixel value of a color, for integers or int32 arrays. A gray's value is its level."""
    is_colored = (red != green) | (green != blue)
    return red + is_colored * ((COLOR_FLAG | red << 16 | green << 8 | blue) - red)


def format_hex_color(value: int) -> str:
    """Return a pixel value as `#rrggbb`."""
    return f"#{value - COLOR_FLAG if value >= COLOR_FLAG else value * _GRAY_MULTIPLIER:06x}"


def format_mask_value(value: int) -> str:
    """Return a color as `#rrggbb`, and any other pixel value as a decimal number."""
    return format_hex_color(value) if value >= COLOR_FLAG else str(value)


@dataclass(frozen=True)
class MaskScan:
    """The sizes and pixel value statistics of a catalog's masks."""

    files: np.ndarray  # for each mask: its height and width, its palette's length, and the flags of a `MaskFile`
    rows: np.ndarray
    """For each value of each mask: its `colour` in the palette, and how many `pixels` have it.

    Of those, `solid` ones equal all eight neighbours. `joined` ones equal at least two, and are on no slope from a
    lower neighbour to a higher one, as the pixels of a soft edge are.
    """
    decode_errors: dict[int, ImageDecodeError]

    def select(self, indices: np.ndarray) -> "MaskScan":
        """Return the scan of the masks at the ascending `indices`."""
        rows = self.rows[np.isin(self.rows["mask"], indices)]
        rows["mask"] = np.searchsorted(indices, rows["mask"])
        return MaskScan(self.files[indices], rows, select_errors(self.decode_errors, indices))
