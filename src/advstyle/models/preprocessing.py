"""The preprocessing that a run applies to each image. This module does not import PyTorch."""

from dataclasses import dataclass, field, replace
from typing import Any

from advstyle.data.image import Resize, Size
from advstyle.data.intensity import IntensityRule, Window

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """Convert to 8 bits, resize bilinearly, scale to [0, 1], subtract `mean` and divide by `std`.

    Attributes:
        size: The height and width of the model's input.
        mean: The mean of each RGB channel.
        std: The standard deviation of each RGB channel.
        intensity: The windows that map images of more than 8 bits to 8 bits.
        scale: For tiled segmentation, the resize factor. With None, images are stretched to `size`.
        draft: Whether a large JPEG may be decoded at a reduced size.
    """

    size: Size
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    intensity: IntensityRule = field(default_factory=IntensityRule)
    scale: float | None = None
    draft: bool = True

    @classmethod
    def from_model(cls, model: object, size: Size) -> "Preprocessing":
        """Return the preprocessing with the normalization of the model's pretrained weights."""
        config = getattr(model, "pretrained_cfg", {})
        return cls(size, tuple(config.get("mean", IMAGENET_MEAN)), tuple(config.get("std", IMAGENET_STD)))

    @property
    def resize(self) -> Resize:
        return Resize(self.size, self.scale, self.draft)

    def with_window(self, window: Window | None) -> "Preprocessing":
        """Return a copy that uses `window`, unless it is None, for all images of more than 8 bits."""
        return self if window is None else replace(self, intensity=self.intensity.with_window(window))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Preprocessing":
        """Parse the result of `to_json`. Raises `ValueError` if it is invalid."""
        height, width = stored["size"]
        mean = tuple(map(float, stored["mean"]))
        std = tuple(map(float, stored["std"]))
        if not len(mean) == len(std) == 3 or min(std) <= 0:
            raise ValueError(f"its preprocessing has invalid mean={mean} or std={std}.")
        intensity = IntensityRule.from_json(stored["intensity"])
        return cls((height, width), mean, std, intensity, stored["scale"], bool(stored["draft"]))

    def to_json(self) -> dict[str, Any]:
        """Return the `preprocessing` record of `run.json`."""
        return {**vars(self), "intensity": self.intensity.to_json()}

    def to_export_metadata(self) -> dict[str, Any]:
        """Return `to_json` with the steps that are the same in every run, which another program must reproduce."""
        return {
            **self.to_json(),
            "channel_order": "RGB",
            "resize": "bilinear",
            "antialias": True,
            "align_corners": False,
            "keep_aspect_ratio": self.scale is not None,
            "resize_reference": "Pillow's Image.resize with Resampling.BILINEAR, on 8-bit pixels, with no crop",
        }
