"""The contact sheet of `advstyle check`: sample images as stored, as the model's input, and augmented."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from PIL.PngImagePlugin import PngInfo

from advstyle.data.catalog import Catalog
from advstyle.data.decode import ImageDecodeError, read_image
from advstyle.data.image import Size
from advstyle.data.scan import ScannedCatalog, Scanner
from advstyle.data.walk import is_image_name
from advstyle.errors import InputError
from advstyle.files import atomic_write_path, require_replaceable
from advstyle.models.backbones import to_unit_range
from advstyle.objectives import Batch
from advstyle.settings import Settings
from advstyle.tasks import TASKS
from advstyle.tasks.base import create_task, select_evenly_spaced
from advstyle.training.builder import build_objective, validate_settings
from advstyle.training.step import seed_generators

logger = logging.getLogger(__name__)

# A PNG text chunk that identifies a contact sheet, which may be overwritten.
_MARKER_KEY = "Software"
_MARKER_VALUE = "advstyle check"

_MIN_ROW_COUNT = 8
_MAX_ROW_COUNT = 28
_AUGMENTED_COLUMN_COUNT = 4

# In pixels.
_MIN_TILE_SIZE = 192
_MARGIN = 6
_CAPTION_HEIGHT = 22


def write_sheet(path: Path, catalog: ScannedCatalog, settings: Settings) -> None:
    """Write a contact sheet with a row for each domain and class.

    Args:
        path: The PNG file to write.
        catalog: The data set.
        settings: The settings that determine the image size and the augmentation.

    Raises:
        InputError: If a setting is invalid, or `path` is inside the data set or is an unrelated file.
    """
    validate_settings(settings)
    _validate_output_path(path, catalog)
    indices = _select_rows(catalog)
    settings, _ = TASKS[settings.task].complete_settings(settings, catalog, np.flatnonzero(catalog.labelled))
    resize = create_task(settings, catalog.classes).resize
    resized_images = Scanner(catalog, resize).iter_pixels(indices)
    inputs = np.stack([_crop_center(pixels, settings.image_size) for pixels in resized_images])
    augmented_columns = _sample_augmentations(catalog, indices, inputs, settings)
    sheet = _render_sheet(catalog, indices, [inputs, *augmented_columns], settings.image_size)

    png_info = PngInfo()
    png_info.add_text(_MARKER_KEY, _MARKER_VALUE)
    with atomic_write_path(path) as temporary_path:
        sheet.save(temporary_path, "PNG", pnginfo=png_info, compress_level=3)
    logger.info(f"Wrote {path}.")


def _render_sheet(catalog: Catalog, indices: np.ndarray, columns: Sequence[np.ndarray], size: Size) -> Image.Image:
    """Draw each original image and its entries in `columns`, which are enlarged by an integer factor."""
    height, width = size
    zoom = math.ceil(_MIN_TILE_SIZE / max(height, width))
    tile_size = (width * zoom, height * zoom)
    column_width = tile_size[0] + _MARGIN
    row_height = tile_size[1] + _MARGIN + _CAPTION_HEIGHT
    sheet_size = (_MARGIN + column_width * (len(columns) + 1), _CAPTION_HEIGHT + row_height * len(indices))
    sheet = Image.new("RGB", sheet_size, "gainsboro")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(14)

    for column, title in enumerate(["file", f"input, {width} x {height}", "augmented in training"]):
        draw.text((_MARGIN + column_width * column, 4), title, "black", font)
    originals = Scanner(catalog, None).iter_pixels(indices)
    for row, (index, original) in enumerate(zip(indices, originals, strict=True)):
        top = 2 * _CAPTION_HEIGHT + row_height * row
        draw.text((_MARGIN, top - _CAPTION_HEIGHT + 4), _format_caption(catalog, index, original), "black", font)
        sheet.paste(ImageOps.contain(Image.fromarray(original), tile_size), (_MARGIN, top))
        for column, images in enumerate(columns, 1):
            tile = Image.fromarray(images[row]).resize(tile_size, Image.Resampling.NEAREST)
            sheet.paste(tile, (_MARGIN + column_width * column, top))
    return sheet


def _format_caption(catalog: Catalog, index: int, pixels: np.ndarray) -> str:
    height, width = pixels.shape[:2]
    fields = [catalog.names[index], f"{width} x {height}", catalog.domain_names[catalog.domain[index]]]
    if catalog.label[index] >= 0:
        fields.append(catalog.classes[catalog.label[index]])
    return "  |  ".join(fields)


def _crop_center(pixels: np.ndarray, size: Size) -> np.ndarray:
    height, width = size
    top = (pixels.shape[0] - height) // 2
    left = (pixels.shape[1] - width) // 2
    return pixels[top : top + height, left : left + width].copy()


def _select_rows(catalog: Catalog) -> np.ndarray:
    """Return the indices of evenly spaced labeled images from each combination of domain and class."""
    labeled_indices = np.flatnonzero(catalog.labelled)
    pairs = [catalog.domain[labeled_indices], catalog.label[labeled_indices]]
    _, group_ids = np.unique(pairs, axis=1, return_inverse=True)
    groups = select_evenly_spaced(int(group_ids.max()) + 1, _MAX_ROW_COUNT)
    rows_per_group = math.ceil(_MIN_ROW_COUNT / len(groups))
    selected_indices = []
    for group in groups:
        members = labeled_indices[group_ids.ravel() == group]
        selected_indices.append(members[select_evenly_spaced(len(members), rows_per_group)])
    return np.sort(np.concatenate(selected_indices))


@torch.no_grad()
def _sample_augmentations(
    catalog: Catalog, indices: np.ndarray, pixels: np.ndarray, settings: Settings
) -> list[np.ndarray]:
    """Apply the training step's augmentation to `pixels` several times. Of two views of an image, keep the last."""
    task = create_task(settings.model_copy(update={"method": "none"}), catalog.classes)
    rows = torch.arange(len(indices))
    read_targets = task.make_target_reader(catalog.select(indices))
    targets = torch.from_numpy(read_targets(rows.numpy()))
    zero = torch.zeros(())
    columns = []
    with torch.random.fork_rng([]):
        seed_generators(torch.device("cpu"), settings.seed)
        objective = build_objective(task, "random")
        for _ in range(_AUGMENTED_COLUMN_COUNT):
            images, augmented_targets = task.augment_batch(to_unit_range(torch.from_numpy(pixels)), targets)
            # `expand` reorders `domains` with the images, so it can carry the row numbers.
            batch = objective.expand(Batch(images, augmented_targets, zero, zero, zero, domains=rows))
            source_rows = rows if batch.domains is None else batch.domains
            last_position_by_row = {row: position for position, row in enumerate(source_rows.tolist())}
            views = batch.images[[last_position_by_row[row] for row in rows.tolist()]]
            columns.append((views.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy())
    return columns


def _validate_output_path(path: Path, catalog: Catalog) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"`sheet={str(path)!r}` must end in .png.")
    image_directories = {Path(file).parent for file in catalog.images.list_files() if is_image_name(file)}
    if path.parent.resolve() in {directory.resolve() for directory in image_directories}:
        raise InputError(f"`sheet={str(path)!r}` would be among the data set's images. Choose another directory.")
    require_replaceable(path, _is_contact_sheet, "sheet", "sheet")


def _is_contact_sheet(path: Path) -> bool:
    try:
        return read_image(path).info.get(_MARKER_KEY) == _MARKER_VALUE
    except ImageDecodeError as error:
        logger.debug(f"{path} is not a contact sheet: {error}")
        return False
