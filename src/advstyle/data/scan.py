"""The pass that decodes every image and records its size, value range, digest and duplicates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from advstyle import console
from advstyle.data import cache
from advstyle.data.cache import compute_content_key
from advstyle.data.catalog import Catalog
from advstyle.data.decode import ImageDecodeError, decode_image, select_errors
from advstyle.data.image import DecodedImage, Resize, Size, to_array
from advstyle.data.intensity import IntensityRule, Ranges, Window, compute_joint_range
from advstyle.data.similarity import (
    COPY_THUMBNAIL_SIDE,
    THUMBNAIL_SIDE,
    group_copies,
    make_copy_thumbnail,
    make_thumbnail,
)
from advstyle.errors import InputError
from advstyle.runtime import map_ordered

_RECORD = np.dtype(
    [
        ("digest", "S32"),
        ("size", "<i4", 2),
        ("sample_type", "S5"),
        ("value_range", "<f8", 2),
        ("omitted", "u1"),
        ("copy_of", "<i8"),
        ("thumbnail", "u1", THUMBNAIL_SIDE**2),
    ]
)
_THUMBNAIL = Resize((COPY_THUMBNAIL_SIDE,) * 2)

Windows = dict[tuple[int, str], Window]
"""Intensity windows, keyed by domain index and sample type."""


@dataclass(frozen=True)
class Scan:
    """The properties of a catalog's images that only decoding reveals.

    Attributes:
        records: One structured record per image.
        unreadable: The decode errors, by image index.
        variant: The decoding options that the records depend on.
        content_key: The content key of the images. It is None for a subset, and for a scan without thumbnails.
    """

    records: np.ndarray
    decode_errors: dict[int, ImageDecodeError]
    variant: str = ""
    content_key: str | None = None

    @property
    def digests(self) -> np.ndarray:
        """The digest of each image's full-size pixel values, or empty bytes if it is unreadable."""
        return self.records["digest"]

    @property
    def sizes(self) -> np.ndarray:
        """The `(N, 2)` heights and widths, or zeros for an unreadable image."""
        return self.records["size"]

    @property
    def copy_group_indices(self) -> np.ndarray:
        """A group index per image, equal for its identical, resized and recompressed copies."""
        return self.records["copy_of"]

    @property
    def thumbnails(self) -> np.ndarray:
        """The result of `make_thumbnail` for each image."""
        return self.records["thumbnail"]

    def select(self, indices: np.ndarray) -> "Scan":
        """Return the scan of the images at `indices`."""
        return Scan(self.records[indices], select_errors(self.decode_errors, indices), self.variant)

    def group_high_bit_depth(self, domains: np.ndarray) -> dict[tuple[int, str], np.ndarray]:
        """Return the indices of the high-bit-depth images, by domain and sample type."""
        sample_types = self.records["sample_type"]
        return {
            (int(domain), sample_type.decode()): np.flatnonzero((sample_types == sample_type) & (domains == domain))
            for sample_type in np.unique(sample_types[sample_types != b""])
            for domain in np.unique(domains[(sample_types == sample_type) & (domains >= 0)])
        }

    def get_value_ranges(self, domains: np.ndarray) -> Ranges:
        """Return the value ranges of the high-bit-depth images, excluding those whose domain is -1."""
        return {
            group: self.records["value_range"][indices] for group, indices in self.group_high_bit_depth(domains).items()
        }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScannedCatalog(Catalog):
    """A catalog with the scan of its images. Code that takes one needs no further pass over the image files."""

    scan: Scan

    @classmethod
    def from_scan(cls, catalog: Catalog, scan: Scan) -> "ScannedCatalog":
        """Combine `catalog` with the `scan` of its images."""
        values = {field.name: getattr(catalog, field.name) for field in fields(Catalog)}
        return cls(**values, scan=scan)

    def select(self, indices: np.ndarray) -> Self:
        """Return the images at the ascending `indices`, with their part of the scan."""
        return replace(super().select(indices), scan=self.scan.select(indices))


def scan_catalog(catalog: Catalog) -> ScannedCatalog:
    """Return `catalog` with the result of `scan_images`."""
    return ScannedCatalog.from_scan(catalog, scan_images(catalog))


def scan_images(catalog: Catalog) -> Scan:
    """Return the scan of `catalog`. The images are decoded only if neither `catalog` nor the cache has it."""
    content_key = get_content_key(catalog)
    if scan := load_cached_scan(catalog, content_key):
        return scan
    scanner = Scanner(catalog, None, content_key)
    for _ in scanner:
        pass
    return scanner.result


def get_content_key(catalog: Catalog) -> str:
    """Return the content key of the images, from the catalog's scan if it has one."""
    scan = _get_attached_scan(catalog)
    return scan.content_key if scan and scan.content_key else compute_content_key(catalog.images)


def load_cached_scan(catalog: Catalog, content_key: str) -> Scan | None:
    """Return the scan for `content_key` from `catalog` or the cache, or None."""
    scan = _get_attached_scan(catalog)
    if scan and scan.content_key == content_key:
        return scan
    content = cache.load_entry(_get_scan_path(catalog, content_key))
    return Scan(np.frombuffer(content, _RECORD), {}, _get_variant(catalog), content_key) if content else None


def fit_intensity(catalog: Catalog, scan: Scan, sources: Sequence[str] = ()) -> IntensityRule:
    """Return `catalog.intensity` if it is set, and otherwise fit the rule of a run that trains on `sources`."""
    if catalog.intensity:
        return catalog.intensity
    in_source = np.isin(catalog.domain, [catalog.domain_names.index(name) for name in sources])
    is_training = in_source & np.isin(catalog.split, ("", "train"))
    training_ranges = scan.get_value_ranges(np.where(is_training, catalog.domain, -1))
    return IntensityRule.fit(training_ranges, scan.get_value_ranges(catalog.domain))


def choose_windows(catalog: Catalog, scan: Scan) -> Windows:
    """Return the window for each domain and sample type that has high-bit-depth images."""
    rule = fit_intensity(catalog, scan)
    if rule.per_file and not rule.source:
        return {}
    return {
        (domain, sample_type): rule.choose_window(sample_type, compute_joint_range(ranges))
        for (domain, sample_type), ranges in scan.get_value_ranges(catalog.domain).items()
    }


class _ImageResult(NamedTuple):
    record: tuple
    copy_thumbnail: np.ndarray | None
    pixels: np.ndarray | None  # None if no size is requested or the image's window is not known yet


class Scanner:
    """Decodes a catalog's images in parallel. Iteration yields `(index, pixels)` in order, and then sets `result`.

    High-bit-depth images are rendered with `catalog.intensity`. A window that the rule does not fix is fitted to the
    scan of a `ScannedCatalog`; any other catalog is scanned when the first such image occurs.

    Args:
        catalog: The images.
        size: The output size, or None to scan without producing pixels.
        content_key: If given, the scan also groups copies and is cached under this key. Images that need a window
            are then scanned but not yielded.
        digests: Whether to compute the pixel digests.
    """

    result: Scan

    def __init__(
        self, catalog: Catalog, size: Resize | Size | None, content_key: str | None = None, *, digests: bool = True
    ) -> None:
        self._catalog = catalog
        self._content_key = content_key
        self._computes_digests = digests
        self._resize = Resize(size) if isinstance(size, tuple) else size
        self._decode_resize = self._resize or (_THUMBNAIL if catalog.allows_reduced_decode else None)
        self._rule = catalog.intensity or IntensityRule()
        scan = _get_attached_scan(catalog)
        self._windows = choose_windows(catalog, scan) if scan else None

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        with console.track_progress(f"Reading {self._catalog.name}", len(self._catalog)) as advance:
            for index, pixels in enumerate(self.iter_results()):
                if isinstance(pixels, np.ndarray):
                    yield index, pixels
                advance()

    def iter_results(self) -> Iterator[np.ndarray | ImageDecodeError | None]:
        """Yield the pixels, None or the decode error of every image, without a progress bar."""
        catalog = self._catalog
        records = np.zeros(len(catalog), _RECORD)
        errors: dict[int, ImageDecodeError] = {}
        thumbnails = np.zeros((len(catalog) if self._content_key else 0, COPY_THUMBNAIL_SIDE**2), np.uint8)
        for index, result in enumerate(self._process_images()):
            if isinstance(result, ImageDecodeError):
                errors[index] = result
                yield result
                continue
            records[index] = result.record
            if result.copy_thumbnail is not None:
                thumbnails[index] = result.copy_thumbnail
            yield result.pixels
        self.result = Scan(records, errors, _get_variant(catalog), self._content_key)
        if self._content_key:
            _, first_indices, digest_indices = np.unique(records["digest"], return_index=True, return_inverse=True)
            records["copy_of"] = group_copies(thumbnails[first_indices])[digest_indices]
            if not errors:
                require_unchanged(catalog, self._content_key)
                cache.save_entry(_get_scan_path(catalog, self._content_key), records.tobytes())

    def iter_pixels(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the pixels of the images at the ascending `indices`, rendered with the windows of their domains."""
        self._fit_windows()
        for index, source in zip(indices.tolist(), self._catalog.iter_sources(indices), strict=True):
            decoded = self._decode_source(source, self._resize)
            image = self._render_image(index, decoded)
            if image is None:
                raise _make_modified_error(self._catalog)
            yield self._resize_image(image, decoded)

    def _fit_windows(self) -> None:
        if self._windows is None:
            self._windows = choose_windows(self._catalog, scan_images(self._catalog))

    def _process_images(self, start: int = 0) -> Iterator[_ImageResult | ImageDecodeError]:
        chunk_size = 1 if self._resize and self._resize.scale else 4  # with a scale, the results may be large
        requires_pixels = self._resize and not self._content_key
        sources = islice(enumerate(self._catalog.iter_sources()), start, None)
        for result in map_ordered(self._process_image, sources, chunk_size):
            if requires_pixels and isinstance(result, _ImageResult) and result.pixels is None:
                break
            yield result
            start += 1
        else:
            return
        if self._windows is not None:  # the scan has no image of this sample type
            raise _make_modified_error(self._catalog)
        self._fit_windows()
        yield from self._process_images(start)

    def _process_image(self, item: tuple[int, bytes | Path]) -> _ImageResult | ImageDecodeError:
        index, source = item
        try:
            decoded = self._decode_source(source, self._decode_resize)
            needs_full_size = decoded.draft and self._computes_digests and not self._catalog.allows_reduced_decode
            reference = decode_image(source) if needs_full_size else decoded
        except ImageDecodeError as error:
            return type(error)(error.reason, error.name)  # drop the traceback, which references the pixels
        rendered = self._render_image(index, decoded) if self._resize else None
        pixels = self._resize_image(rendered, decoded) if rendered else None
        image = rendered or decoded.to_rgb()

        copy_thumbnail = None
        thumbnail: np.ndarray | int = 0
        if self._content_key:
            # The split depends on the thumbnails, so they must not depend on the requested image size.
            gray = (reference.to_rgb() if needs_full_size else image).convert("L")
            copy_thumbnail = make_copy_thumbnail(gray)
            thumbnail = make_thumbnail(gray)
        sample_type = decoded.high_bit_depth.sample_type if decoded.high_bit_depth else ""
        value_range = decoded.high_bit_depth.value_range if decoded.high_bit_depth else (0, 0)
        digest = reference.compute_digest()[:32] if self._computes_digests else ""
        record = (digest, _get_full_size(image, decoded), sample_type, value_range, decoded.omitted, index, thumbnail)
        return _ImageResult(record, copy_thumbnail, pixels)

    def _decode_source(self, source: bytes | Path, resize: Resize | None) -> DecodedImage:
        return decode_image(source, self._rule.per_file, resize, self._rule.rescales_jpeg2000)

    def _resize_image(self, image: Image.Image, decoded: DecodedImage) -> np.ndarray:
        size = self._resize.compute_size(*_get_full_size(image, decoded)) if self._resize else None
        return to_array(image, size, decoded.draft)

    def _render_image(self, index: int, decoded: DecodedImage) -> Image.Image | None:
        """Return the 8-bit image, or None if its window depends on a scan that is not complete."""
        if not decoded.high_bit_depth or (self._rule.per_file and not self._rule.source):
            return decoded.to_rgb()
        if self._content_key:
            return None
        group = (int(self._catalog.domain[index]), decoded.high_bit_depth.sample_type)
        window = self._rule.get_fixed_window(decoded.high_bit_depth.sample_type) or (self._windows or {}).get(group)
        return decoded.high_bit_depth.render(window) if window else None


def require_unchanged(catalog: Catalog, content_key: str) -> None:
    """Raise `InputError` if the image files no longer match `content_key`."""
    if compute_content_key(catalog.images) != content_key:
        raise _make_modified_error(catalog)


def _make_modified_error(catalog: Catalog) -> InputError:
    return InputError(f"{catalog.name} changed while it was being read. Try again once it is complete.")


def _get_full_size(image: Image.Image, decoded: DecodedImage) -> Size:
    return decoded.draft.full_size if decoded.draft else image.size[::-1]


def _get_attached_scan(catalog: Catalog) -> Scan | None:
    """Return the scan of a `ScannedCatalog`, unless its decoding options have been replaced since."""
    if isinstance(catalog, ScannedCatalog) and catalog.scan.variant == _get_variant(catalog):
        return catalog.scan
    return None


def _get_variant(catalog: Catalog) -> str:
    rule = catalog.intensity or IntensityRule()
    options = {"-per-file": rule.per_file, "-rescaled": rule.rescales_jpeg2000, "-draft": catalog.allows_reduced_decode}
    return "".join(suffix for suffix, is_enabled in options.items() if is_enabled)


def _get_scan_path(catalog: Catalog, content_key: str) -> Path:
    return cache.get_entry_path(f"{content_key}{_get_variant(catalog)}.scan")
