"""Label arrays from a catalog's masks: lookup, caching, random crops and the scale. Labels are never interpolated."""

import hashlib
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from advstyle import console
from advstyle.data import cache
from advstyle.data.cache import compute_content_key
from advstyle.data.catalog import Catalog
from advstyle.data.image import Resize, Size, apply_orientation, to_array
from advstyle.data.label_map import LabelMap
from advstyle.data.scan import ScannedCatalog
from advstyle.data.store import DiskArray, RaggedArray, open_disk_array
from advstyle.errors import InputError
from advstyle.metrics.accuracy import IGNORE_INDEX
from advstyle.runtime import map_ordered
from advstyle.tasks.base import select_evenly_spaced
from advstyle.tasks.segmentation.labeling import binarize_mask, get_mask_values
from advstyle.tasks.segmentation.mask_files import WHITE, encode_runs, get_mask_scan, read_mask


def resize_mask(mask: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resize `mask` to `(height, width)` with nearest-neighbor sampling."""
    return np.asarray(Image.fromarray(mask).resize((size[1], size[0]), Image.Resampling.NEAREST))


def make_class_lookup(catalog: Catalog, classes: Sequence[str]) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that maps mask values to indices into `classes`, or to `IGNORE_INDEX`.

    Raises:
        InputError: If `catalog` has a class that is not in `classes`.
    """
    index_by_name = {_normalize_class_name(name): index for index, name in enumerate(classes)} | {
        name: index for index, name in enumerate(classes)
    }
    table = {-1: IGNORE_INDEX}
    for value, name in sorted(catalog.label_map.names.items()):
        if name is not None:
            if (index := index_by_name.get(name, index_by_name.get(_normalize_class_name(name)))) is None:
                raise InputError(f"{catalog.name} has the class {name!r}, but the model has only {', '.join(classes)}.")
            table[value] = index
    keys = np.array(list(table))
    class_indices = np.array(list(table.values()), np.uint8)

    def lookup_classes(values: np.ndarray) -> np.ndarray:
        nearest = np.searchsorted(keys, values, "right") - 1
        return np.where(keys[nearest] == values, class_indices[nearest], np.uint8(IGNORE_INDEX))

    return lookup_classes


def find_classes_in_masks(catalog: Catalog) -> np.ndarray:
    """Return an `(N, classes)` boolean array of the classes that each mask contains."""
    rows = get_mask_values(get_mask_scan(catalog), catalog.label_map)
    present = np.zeros((len(catalog), IGNORE_INDEX + 1), bool)
    present[rows["mask"], make_class_lookup(catalog, catalog.classes)(rows["value"])] = True
    return present[:, : len(catalog.classes)]


def read_labels(catalog: Catalog, classes: Sequence[str], size: tuple[int, int] | None = None) -> Iterator[np.ndarray]:
    """Yield each mask as a uint8 array of class indices.

    Args:
        catalog: The data set, with masks.
        classes: The class names that the indices refer to.
        size: The output height and width, or None for the size of each mask.
    """
    assert catalog.masks is not None
    lookup = make_class_lookup(catalog, classes)
    label_map = catalog.label_map

    def decode_labels(name_and_source: tuple[str, bytes | Path]) -> np.ndarray:
        values, peak = _read_values(name_and_source[1], label_map)
        if orientation := label_map.orientations.get(name_and_source[0]):
            values = np.asarray(apply_orientation(Image.fromarray(values), orientation))
        values = resize_mask(values, size) if size else values
        runs, lengths = encode_runs(values)
        return lookup(binarize_mask(runs, peak) if label_map.binary else runs).repeat(lengths).reshape(values.shape)

    return map_ordered(
        decode_labels, zip(catalog.names, catalog.masks.iter_sources(), strict=True), chunk=2 if size else 1
    )


def open_masks(catalog: Catalog, classes: Sequence[str], size: tuple[int, int]) -> DiskArray:
    """Return the result of `read_labels` as a cached `(N, H, W)` uint8 array."""

    def write_masks(write: cache.Write) -> None:
        for mask in _track_progress(catalog, read_labels(catalog, classes, size)):
            write(mask.data)

    return open_disk_array(
        cache.get_entry_path(f"{_compute_cache_key(catalog, classes)}-{size[0]}x{size[1]}.masks"),
        (len(catalog), *size),
        write_masks,
    )


def open_resized_masks(catalog: Catalog, classes: Sequence[str], sizes: list[Size]) -> RaggedArray:
    """Return the result of `read_labels` as a cached array in which mask `i` has the size `sizes[i]`."""

    def iter_masks() -> Iterator[np.ndarray]:
        return _track_progress(catalog, map(resize_mask, read_labels(catalog, classes), sizes))

    return RaggedArray(_compute_cache_key(catalog, classes), sizes, (), iter_masks)


def _compute_cache_key(catalog: Catalog, classes: Sequence[str]) -> str:
    assert catalog.masks is not None
    orientations = [catalog.label_map.orientations.get(name) for name in catalog.names]
    identity = ascii(
        (compute_content_key(catalog.masks), catalog.label_map.get_identity(), orientations, list(classes))
    )
    return hashlib.sha256(identity.encode()).hexdigest()


def _track_progress(catalog: Catalog, masks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    with console.track_progress("Caching masks", len(catalog)) as advance:
        for mask in masks:
            yield mask
            advance()


def _normalize_class_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _read_values(source: bytes | Path, label_map: LabelMap) -> tuple[np.ndarray, int]:
    """Return the pixel values that `label_map` looks up, as `get_mask_values` does for a scan, and their maximum."""
    mask = read_mask(source)
    values = mask.values
    if label_map.palette_colors and mask.palette is not None:
        values = np.concatenate([mask.palette, np.arange(len(mask.palette), 256)]).astype(np.int32)[values]
    if label_map.alpha and mask.opaque:
        values = np.full_like(values, WHITE)
    return values, int(values.max())


ZOOM_RANGE = (0.75, 1.5)
CLASS_CENTERED_PROBABILITY = 0.5  # of centering a crop on a uniformly sampled class, which favors small classes
_ANCHORS_PER_CLASS = 64  # candidate crop centers in each mask


class CropSampler:
    """Samples randomly zoomed crops of the size `tile` from images and their masks."""

    def __init__(self, images: RaggedArray, masks: RaggedArray, tile: Size) -> None:
        self._images = images
        self._masks = masks
        self._tile = tile
        self._anchors: dict[int, np.ndarray] = {}

    def __call__(self, indices: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        pixels, labels = zip(*(self._sample_crop(index, rng) for index in indices.tolist()), strict=True)
        return np.stack(pixels), np.stack(labels)

    def _sample_crop(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        size = np.array(self._images.sizes[index])
        tile = np.array(self._tile)
        zoom = max(math.exp(rng.uniform(*np.log(ZOOM_RANGE))), *tile / size)
        height, width = window = (tile / zoom).round().astype(int)
        center = rng.random(2) * size
        if rng.random() < CLASS_CENTERED_PROBABILITY and len(anchors := self._get_anchors(index)):
            center = np.array(divmod(rng.choice(anchors), size[1])) + rng.uniform(-0.4, 0.4, 2) * window
        top, left = (center - window / 2).round().astype(int).clip(0, size - window)
        image, mask = (
            array.read_rows(index, top, height)[:, left : left + width] for array in (self._images, self._masks)
        )
        return to_array(Image.fromarray(image), self._tile), resize_mask(mask, self._tile)

    def _get_anchors(self, index: int) -> np.ndarray:
        """Return flat pixel indices, equally many for each class in the mask."""
        if index not in self._anchors:
            mask = self._masks.read_rows(index)
            present = np.flatnonzero(Image.fromarray(mask).histogram()[:IGNORE_INDEX])
            class_positions = (np.flatnonzero(mask == label) for label in present)
            self._anchors[index] = np.ravel(
                [
                    positions[np.linspace(0, len(positions) - 1, _ANCHORS_PER_CLASS, dtype=int)]
                    for positions in class_positions
                ]
            )
        return self._anchors[index]


MIN_CLASS_WIDTH = 4  # in pixels, after scaling
_SCALE_SAMPLE_SIZE = 32


def choose_scale(catalog: ScannedCatalog, train: np.ndarray, tile: Size) -> tuple[float, str]:
    """Choose the smallest scale at which the thinnest class stays `MIN_CLASS_WIDTH` pixels wide.

    Args:
        catalog: The data set, with masks.
        train: The indices of the training images; no other mask is read.
        tile: The tile size, below which images are not reduced.

    Returns:
        The scale, and a sentence that explains it, which is empty if there was no choice.
    """
    height, width = np.median(catalog.scan.sizes[train], axis=0).astype(int).tolist()
    min_scale = Resize(tile, 0.01).compute_size(height, width)[0] / height
    if min_scale >= 1:
        return 1.0, ""
    class_examples = find_classes_in_masks(catalog)[train].argmax(0)
    sample = train[np.union1d(select_evenly_spaced(len(train), _SCALE_SAMPLE_SIZE), class_examples)]
    widths = compute_mean_widths(read_labels(catalog.select(sample), catalog.classes))
    if np.isinf(widths).all():
        return 1.0, ""
    scale = round(float(np.clip(MIN_CLASS_WIDTH / widths.min(), max(min_scale, 0.01), 1)), 2)
    reason = f"the thinnest class, {catalog.classes[widths.argmin()]}, is about {widths.min():.0f} pixels wide"
    return scale, f"Chose `scale={scale:g}`: {reason}."


def compute_mean_widths(masks: Iterable[np.ndarray]) -> np.ndarray:
    """Return twice the area over the perimeter for each label: the width of a line, or inf without a perimeter."""
    area, perimeter = np.zeros((2, IGNORE_INDEX + 1))
    for mask in masks:
        area += np.bincount(mask.ravel(), minlength=IGNORE_INDEX + 1)
        for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
            border = first != second
            perimeter += np.bincount(np.append(first[border], second[border]), minlength=IGNORE_INDEX + 1)
    return np.divide(2 * area, perimeter, out=np.full_like(area, np.inf), where=perimeter > 0)[:IGNORE_INDEX]
