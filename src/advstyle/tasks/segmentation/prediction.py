"""Predicted masks: resizing the model's outputs to each image's size, and writing them as PNG files."""

import colorsys
import logging
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from torch.nn import functional as F

from advstyle.data.decode import ImageDecodeError, decode_image, read_image
from advstyle.data.walk import is_image_name
from advstyle.datasets.layout import is_mask_directory_name
from advstyle.errors import InputError
from advstyle.files import atomic_write_path, require_replaceable
from advstyle.metrics.accuracy import IGNORE_INDEX
from advstyle.tasks.base import FileOutputs, PredictionRow
from advstyle.tasks.segmentation.models import resize_logits

logger = logging.getLogger(__name__)

_PNG_SIGNATURE = ("Software", "advstyle")
_MAX_CHUNK_ELEMENTS = 2**26

PALETTE = np.array(
    [
        [round(255 * part) for part in colorsys.hsv_to_rgb(0.58 + 0.382 * n, 0.85, 1 - n % 3 / 5)]
        for n in range(IGNORE_INDEX)
    ]
    + [[0, 0, 0]],
    dtype=np.uint8,
)
"""A color for each class, with hues a golden angle apart, and black for `IGNORE_INDEX`."""


def compute_label_mask(output: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """Return the uint8 class mask of one image.

    Args:
        output: `(classes, H, W)` logits, which are resized before the argmax, or `(H, W)` class indices, whose one-
            hot encoding is resized.
        size: The height and width of the result.
    """
    if output.ndim == 2 and output.shape == size:
        return output.cpu().numpy()
    classes = output.unique() if output.ndim == 2 else torch.arange(len(output), device=output.device).byte()
    best_scores = None
    labels = torch.zeros(size, dtype=torch.uint8, device=output.device)
    for chunk in classes.split(max(1, _MAX_CHUNK_ELEMENTS // math.prod(size))):  # limits memory
        if output.ndim == 2:
            scores = F.interpolate((output == chunk[:, None, None])[None].float(), size, mode="bilinear")
        else:
            scores = resize_logits(output[None, chunk.long()], size)
        chunk_scores, indices = scores[0].max(0)
        labels = (
            chunk[indices] if best_scores is None else torch.where(chunk_scores > best_scores, chunk[indices], labels)
        )
        best_scores = chunk_scores if best_scores is None else best_scores.maximum(chunk_scores)
    return labels.cpu().numpy()


def write_masks(destinations: dict[Path, Path], outputs: FileOutputs) -> Iterator[PredictionRow]:
    """Write a palette PNG of class indices for each image in `destinations`, and yield its prediction row."""
    png_info = PngInfo()
    png_info.add_text(*_PNG_SIGNATURE)
    for batch, batch_outputs in outputs(list(destinations)):
        for path, logits in zip(batch, batch_outputs, strict=True):
            mask = Image.fromarray(compute_label_mask(logits, decode_image(path).to_rgb().size[::-1]))
            mask.putpalette(PALETTE.tobytes())
            with atomic_write_path(destinations[path]) as temporary_path:
                mask.save(temporary_path, "PNG", pnginfo=png_info)
            yield {"path": path, "mask": destinations[path]}


def plan_mask_paths(paths: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Map image paths to mask paths that mirror their directory structure.

    Args:
        paths: The image files.
        out: The output directory.

    Raises:
        InputError: If two masks would share a path, or a mask would be written among the images or the ground-truth
            masks, or replace a file that is not an earlier prediction.
    """
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Choose a directory for `out`.")
    absolute_paths = {path: Path(os.path.abspath(path)) for path in paths}  # noqa: PTH100 (links keep their names)
    common_directory = os.path.commonpath([path.parent for path in absolute_paths.values()])
    destinations = {
        path: out / absolute_paths[path].relative_to(common_directory).with_suffix(".png") for path in paths
    }
    image_by_destination: dict[str, Path] = {}
    input_directories = {path.parent.resolve() for path in absolute_paths.values()}
    for path, destination in destinations.items():
        if (other := image_by_destination.setdefault(str(destination).casefold(), path)) != path:
            raise InputError(f"The masks of {other} and {path} would both be {destination}. Rename one image.")
        if destination.parent.resolve() in input_directories:
            raise InputError(f"{destination} would lie among the images. Choose a separate directory for `out`.")
        require_replaceable(destination, partial(_is_replaceable, image_path=path), "predicted mask", "out")
    for directory in {destination.parent for destination in destinations.values()}:
        if directory.is_dir() and any(map(is_mask_directory_name, (out.name, *directory.relative_to(out).parts))):
            foreign_masks = (
                file for file in directory.iterdir() if is_image_name(file.name) and not _is_prediction(file)
            )
            if mask := next(foreign_masks, None):  # predictions beside true masks could later be read as labels
                raise InputError(
                    f"{directory} contains masks that are not predictions, such as {mask.name}. Choose another `out`."
                )
    return destinations


def _is_replaceable(file: Path, image_path: Path) -> bool:
    return not file.samefile(image_path) and _is_prediction(file)


def _is_prediction(file: Path) -> bool:
    try:
        return read_image(file).info.get(_PNG_SIGNATURE[0]) == _PNG_SIGNATURE[1]
    except ImageDecodeError as error:
        logger.debug("%s is not a predicted mask: %s", file, error)
        return False
