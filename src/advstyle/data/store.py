"""Decoded images in a cache file, with random access by index."""

import hashlib
import json
import math
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from advstyle.data import cache
from advstyle.data.cache import Write, compute_content_key
from advstyle.data.catalog import Catalog
from advstyle.data.findings import describe_decode_errors, raise_if_fatal
from advstyle.data.image import Resize, Size
from advstyle.data.intensity import IntensityRule, Window
from advstyle.data.scan import (
    Scan,
    ScannedCatalog,
    Scanner,
    choose_windows,
    fit_intensity,
    get_content_key,
    load_cached_scan,
    require_unchanged,
    scan_images,
)


class DiskArray:
    """A thread-safe uint8 array on disk, indexed along its first axis."""

    def __init__(self, file: BinaryIO, shape: tuple[int, ...]) -> None:
        """Take ownership of `file`, a result of `cache.open_entry`."""
        self.shape = shape
        self.nbytes = math.prod(shape)
        self._release = weakref.finalize(self, file.close)
        self._file = pa.OSFile(os.fsencode(file.name))  # for positioned reads on every platform

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, indices: np.ndarray) -> np.ndarray:
        """Return a writable copy of the rows at `indices`."""
        positions = np.asarray(indices).tolist()
        if positions and not 0 <= min(positions) <= max(positions) < len(self):
            raise IndexError(f"`indices` must be between 0 and {len(self) - 1}.")
        row_bytes = self.nbytes // len(self)
        rows = np.empty((len(positions), row_bytes), dtype=np.uint8)
        for row, position in zip(rows, positions, strict=True):
            row[:] = self.read_bytes(position * row_bytes, row_bytes)
        return rows.reshape(len(positions), *self.shape[1:])

    def read_bytes(self, start: int, count: int) -> np.ndarray:
        """Return `count` bytes from the byte offset `start`."""
        return np.frombuffer(self._file.read_at(count, start), np.uint8)

    def close(self) -> None:
        self._file.close()
        self._release()


class ImageStore(DiskArray):
    """A catalog's images as uint8 `(N, H, W, 3)`, with their scan, intensity rule and fingerprint."""

    def __init__(
        self, file: BinaryIO, shape: tuple[int, ...], scan: Scan, intensity: IntensityRule, fingerprint: str
    ) -> None:
        super().__init__(file, shape)
        self.scan = scan
        self.digests = scan.digests
        self.intensity = intensity
        self.fingerprint = fingerprint
        self.key = Path(file.name).name  # identifies the pixels, independent of the cache directory


def open_disk_array(path: Path, shape: tuple[int, ...], write_content: Callable[[Write], object]) -> DiskArray:
    """Open the cache entry `path` as an array. `write_content` is called if it is missing or corrupt."""
    return DiskArray(cache.open_entry(path, math.prod(shape), write_content), shape)


def open_store(catalog: Catalog, size: tuple[int, int], sources: Sequence[str] = ()) -> ImageStore:
    """Open the decoded images of `catalog` from the cache, decoding them if necessary.

    One pass scans and stores 8-bit data. High-bit-depth data needs a second pass, once its windows are known.

    Args:
        catalog: The images. The scan of a `ScannedCatalog` is reused.
        size: The height and width of the stored images.
        sources: The source domains, to which the intensity rule is fitted if `catalog` has none.

    Returns:
        The open store.

    Raises:
        InputError: If an image is unreadable or changes, or the cache cannot be written.
    """
    content_key = get_content_key(catalog)
    shape = (len(catalog), *size, 3)
    scan = load_cached_scan(catalog, content_key)
    file = None

    def scan_and_write(write: Write) -> None:
        nonlocal scan
        scanner = Scanner(catalog, size, content_key)
        for written_count, (index, pixels) in enumerate(scanner):
            if index == written_count:  # after a skipped image, the entry is incomplete and will be discarded
                write(pixels.data)
        scan = scanner.result

    if scan is None:
        path = _get_pixels_path(catalog, content_key, size, {})
        file = cache.try_open_entry(path, math.prod(shape), scan_and_write)
    scan = scan or scan_images(catalog)
    raise_if_fatal(describe_decode_errors(catalog, scan.decode_errors))

    intensity = fit_intensity(catalog, scan, sources)
    if file is None:
        file = _open_rendered_pixels(ScannedCatalog.from_scan(replace(catalog, intensity=intensity), scan), size)
    return ImageStore(file, shape, scan, intensity, _compute_fingerprint(catalog, content_key))


def _open_rendered_pixels(catalog: ScannedCatalog, size: Size) -> BinaryIO:
    """Open the cache entry of a scanned catalog's pixels, rendering them with its windows if it is missing."""
    content_key = get_content_key(catalog)

    def write_pixels(write: Write) -> None:
        scanner = Scanner(catalog, size, digests=False)
        for _, pixels in scanner:
            write(pixels.data)
        raise_if_fatal(describe_decode_errors(catalog, scanner.result.decode_errors))
        require_unchanged(catalog, content_key)

    group_indices = catalog.scan.group_high_bit_depth(catalog.domain)
    windows = {group_indices[key].tobytes(): window for key, window in choose_windows(catalog, catalog.scan).items()}
    path = _get_pixels_path(catalog, content_key, size, windows)
    return cache.open_entry(path, len(catalog) * math.prod(size) * 3, write_pixels)


def _get_pixels_path(catalog: Catalog, content_key: str, size: Size, windows: dict[bytes, Window]) -> Path:
    rule = catalog.intensity or IntensityRule()
    scaling = (rule.per_file, windows, "rescaled") if rule.rescales_jpeg2000 else (rule.per_file, windows)
    name = hashlib.sha256(repr((content_key, scaling)).encode()).hexdigest()
    return cache.get_entry_path(f"{name}-{size[0]}x{size[1]}.pixels")


def _compute_fingerprint(catalog: Catalog, key: str) -> str:
    # A single domain is named after the data directory, which may be renamed.
    domains = catalog.domain_names if len(catalog.domain_names) > 1 else []
    masks = [compute_content_key(catalog.masks), catalog.label_map.get_identity()] if catalog.masks else None
    digest = hashlib.sha256(json.dumps([key, masks, catalog.classes, domains, catalog.split.tolist()]).encode())
    for column in (catalog.domain, catalog.label, catalog.camera, *([catalog.groups.index] if catalog.groups else [])):
        digest.update(column.astype("<i8").tobytes())
    return digest.hexdigest()[:32]


class RaggedArray:
    """Cached uint8 arrays of different `sizes`. `arrays` is called only if the entry for `key` is missing."""

    def __init__(
        self, key: object, sizes: list[Size], channels: tuple[int, ...], arrays: Callable[[], Iterable[np.ndarray]]
    ) -> None:
        self.sizes = sizes
        self._channels = channels
        self._starts = np.cumsum([0, *(math.prod((*size, *channels)) for size in sizes)]).tolist()

        def write_content(write: cache.Write) -> None:
            for array in arrays():
                write(array.data)

        name = hashlib.sha256(ascii((key, sizes)).encode()).hexdigest()
        self._rows = open_disk_array(cache.get_entry_path(f"{name}.ragged"), (self._starts[-1],), write_content)

    def read_rows(self, index: int, top: int = 0, count: int | None = None) -> np.ndarray:
        """Return a read-only array of `count` pixel rows of array `index`, starting at row `top`."""
        height, width = self.sizes[index]
        row_bytes = math.prod((width, *self._channels))
        values = self._rows.read_bytes(self._starts[index] + top * row_bytes, (count or height) * row_bytes)
        return values.reshape(-1, width, *self._channels)

    def read(self, indices: np.ndarray) -> np.ndarray:
        """Stack the arrays at `indices`, which must have equal sizes."""
        return np.stack([self.read_rows(index) for index in indices])


def compute_resized_sizes(catalog: ScannedCatalog, resize: Resize) -> list[Size]:
    """Return the size of each image under `resize`."""
    return [resize.compute_size(*size) for size in catalog.scan.sizes.tolist()]


def open_resized(catalog: ScannedCatalog, store: ImageStore, resize: Resize) -> RaggedArray:
    """Open the images of `store`, each at the size that `resize` gives it."""

    def iter_pixels() -> Iterable[np.ndarray]:
        content_key = get_content_key(catalog)
        for _, image in Scanner(replace(catalog, intensity=store.intensity), resize, digests=False):
            yield image
        require_unchanged(catalog, content_key)

    return RaggedArray(store.key, compute_resized_sizes(catalog, resize), (3,), iter_pixels)
