"""Decoding mask files of any bit depth and channel count, and scanning the values that they contain."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from advstyle import console
from advstyle.data import cache
from advstyle.data.cache import compute_content_key
from advstyle.data.catalog import Catalog
from advstyle.data.decode import ImageDecodeError, decode_image, read_image
from advstyle.data.image import OmittedContent
from advstyle.data.label_map import MaskScan, encode_color
from advstyle.runtime import map_ordered

WHITE = 255
_MAX_JPEG_CHROMA = 16  # the largest channel difference that JPEG causes in a gray pixel


class MaskFile(NamedTuple):
    """The pixel values of a mask file, and the properties of its encoding."""

    values: np.ndarray  # (H, W): uint8, or int32 where there are colours
    palette: np.ndarray | None = None  # the value of each index's colour
    lossy: bool = False
    alpha: bool = False  # `values` is the alpha channel
    opaque: bool = False  # a uniform color with a constant alpha channel
    turned: bool = False  # the mask was rotated by its EXIF orientation tag


def read_mask(source: bytes | Path) -> MaskFile:
    """Decode a mask from its path or bytes. Raise `ImageDecodeError` if it cannot represent class labels."""
    try:
        return _decode_mask(source)
    except ImageDecodeError as error:
        raise ImageDecodeError(error.reason, "a mask" if isinstance(source, bytes) else str(source)) from None


def encode_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the run-length encoding of `values`, as the value and the length of each run."""
    flat = values.ravel()
    starts = np.flatnonzero(np.concatenate([[flat.size > 0], flat[1:] != flat[:-1]]))
    return flat[starts], np.diff(starts, append=flat.size)


def _decode_mask(source: bytes | Path) -> MaskFile:
    try:
        image = read_image(source)
    except ImageDecodeError:
        # Pillow cannot read a TIFF with 64-bit samples (the NumPy default) or with PNG compression.
        decoded = decode_image(source)
        if OmittedContent.FRAMES in decoded.omitted or (
            decoded.high_bit_depth and decoded.high_bit_depth.values.ndim > 2
        ):
            raise
        return (
            MaskFile(_convert_to_uint8(decoded.high_bit_depth.values))
            if decoded.high_bit_depth
            else _convert_image(decoded.to_rgb(), lossy=False)
        )
    if image.format == "JPEG2000" and (deep := decode_image(source).high_bit_depth) and deep.values.ndim == 2:
        return MaskFile(_convert_to_uint8(deep.values))  # Pillow shifts these values to 16 bits
    if image.format == "TIFF" and OmittedContent.FRAMES in decode_image(source).omitted:
        raise ImageDecodeError("it has several pages; save one page that holds each pixel's class")
    mask = _convert_image(image, lossy=image.format in ("JPEG", "MPO"))
    return mask._replace(turned=image.info.get("orientation", 1) != 1)


def _convert_image(image: Image.Image, lossy: bool) -> MaskFile:
    if image.mode in ("P", "PA"):
        colors = np.array(image.getpalette() or [], np.int32).reshape(-1, 3)
        return MaskFile(np.asarray(image.getchannel(0)), encode_color(*colors.T))
    if len(image.getbands()) == 1:
        return MaskFile(_convert_to_uint8(np.asarray(image)), lossy=lossy)
    pixels = np.asarray(image if image.mode in ("RGB", "RGBA") else image.convert("RGBA"))
    values, green, blue = (pixels[..., channel] for channel in range(3))
    if (values != green).any() or (values != blue).any():
        if not lossy:
            values = encode_color(*(channel.astype(np.int32) for channel in (values, green, blue)))
        elif np.ptp(pixels[..., :3], axis=2).max() > _MAX_JPEG_CHROMA:
            raise ImageDecodeError("JPEG blends its colours; save masks as PNG")
    if pixels.shape[2] == 3:
        return MaskFile(values, lossy=lossy)
    return _apply_opacity(values, pixels[..., 3])


def _apply_opacity(values: np.ndarray, opacity: np.ndarray) -> MaskFile:
    """Use the alpha channel as the mask if the colors carry no labels: they are black, white or a photograph."""
    is_uniform = values.min() == values.max()
    if opacity.min() == opacity.max() and not (is_uniform and opacity.max() == 0):
        return MaskFile(values, opaque=bool(is_uniform))
    is_visible = opacity > opacity.max() // 2
    visible, lengths = encode_runs(values[is_visible])
    is_black_or_white = len(visible) <= 1 and np.isin(visible, (0, WHITE)).all()
    if is_black_or_white or (len(np.unique(visible)) > 32 and lengths.mean() < 3):
        return MaskFile(opacity, alpha=True)
    return MaskFile(values if values.dtype == np.uint8 and not is_uniform else values * is_visible)


def _convert_to_uint8(values: np.ndarray) -> np.ndarray:
    """Convert to uint8, preserving small integers. White (65535, or 1.0 among fractions) becomes 255."""
    if values.dtype in (np.uint8, bool):
        return values.astype(np.uint8, copy=False)
    distinct = np.unique(encode_runs(values)[0])
    if distinct[0] in (-1, -100) and np.isin(distinct[1:], range(WHITE)).all():  # conventional signed ignore indices
        return np.where(values < 0, WHITE, values).astype(np.uint8)
    is_integral = bool((distinct == np.rint(distinct)).all())
    peak = distinct[-1]
    if distinct[0] >= 0 and is_integral and (distinct[distinct != 65535] <= WHITE).all():
        return np.minimum(values, WHITE).astype(np.uint8)
    if distinct[0] >= 0 and not is_integral and peak <= WHITE:
        return np.rint(values * (WHITE if peak <= 1 else 1)).astype(np.uint8)
    has_gradient = peak > 65535 - 257 and ((distinct > 4096) & (distinct < 61440)).any()
    if distinct[0] >= 0 and is_integral and peak <= 65535 and (has_gradient or not (distinct % 257).any()):
        return np.rint(values / 257).astype(np.uint8)
    raise ImageDecodeError(f"its values run from {distinct[0]:g} to {peak:g}; number the classes from 0 to 255")


_MAX_VALUES_PER_MASK = 512  # the most frequent are recorded; antialiased edges can have thousands
_BAND_PIXELS = 1 << 20  # pixels examined at a time
_FILE_DTYPE = np.dtype(
    [("size", "<i4", 2), ("palette", "<i2"), ("lossy", "?"), ("alpha", "?"), ("opaque", "?"), ("turned", "?")]
)
_ROW_DTYPE = np.dtype([(name, "<i4") for name in ("mask", "value", "colour", "pixels", "joined", "solid")])
_NEIGHBOR_OFFSETS = [(dy, dx) for dy in range(3) for dx in range(3) if (dy, dx) != (1, 1)]


def scan_masks(catalog: Catalog) -> MaskScan:
    """Count the values of every mask of `catalog`. The result is cached by the content of the files."""
    assert catalog.masks is not None
    entry = cache.get_entry_path(f"{compute_content_key(catalog.masks)}.mask-values")
    if cached := cache.load_entry(entry):
        arrays = np.load(io.BytesIO(cached))
        return MaskScan(arrays["files"], arrays["rows"], {})
    files = np.zeros(len(catalog), _FILE_DTYPE)
    rows = [np.zeros(0, _ROW_DTYPE)]
    unreadable = {}
    with console.track_progress("Reading masks", len(catalog)) as advance:
        for index, result in enumerate(map_ordered(_scan_mask, catalog.masks.iter_sources(), chunk=2)):
            if isinstance(result, ImageDecodeError):
                unreadable[index] = result
            else:
                files[index], mask_rows = result
                mask_rows["mask"] = index
                rows.append(mask_rows)
            advance()
    scan = MaskScan(files, np.concatenate(rows), unreadable)
    if not unreadable:
        np.savez(buffer := io.BytesIO(), files=scan.files, rows=scan.rows)
        cache.save_entry(entry, buffer.getvalue())
    return scan


def get_mask_scan(catalog: Catalog) -> MaskScan:
    """Return the scan that `Segmentation.complete_catalog` stored in `catalog`."""
    assert catalog.mask_scan is not None
    return catalog.mask_scan


def _scan_mask(source: bytes | Path) -> tuple[tuple, np.ndarray] | ImageDecodeError:
    """Return the `_FILE_DTYPE` fields and the value counts of one mask, or the reason that it is unreadable."""
    try:
        mask = read_mask(source)
    except ImageDecodeError as error:
        return ImageDecodeError(error.reason, error.name)  # without the traceback, which holds the pixels
    rows = _count_values(mask.values)
    palette = np.zeros(0) if mask.palette is None else mask.palette
    rows["colour"] = rows["value"]
    in_palette = rows["value"] < len(palette)
    rows["colour"][in_palette] = palette[rows["value"][in_palette]]
    if len(rows) > 32 and mask.values.dtype != np.uint8 and rows["joined"].sum() < mask.values.size / 2:
        return ImageDecodeError("it holds colours that form no regions, as a photo does")
    if mask.lossy and 0 < rows["value"].max() < 64 and rows["solid"][1:].sum() > 0:
        return ImageDecodeError("JPEG blends class numbers; save masks as PNG")
    rows = rows[np.sort(np.argsort(-rows["pixels"], kind="stable")[:_MAX_VALUES_PER_MASK])]
    return (mask.values.shape, len(palette), mask.lossy, mask.alpha, mask.opaque, mask.turned), rows


def _count_values(values: np.ndarray) -> np.ndarray:
    """Return one `_ROW_DTYPE` row per distinct value.

    `solid` counts the pixels whose 3×3 neighborhood is uniform. `joined` counts the pixels that equal at least two
    neighbors and are not part of a gray-level gradient.
    """
    runs, lengths = encode_runs(values)
    distinct, inverse = np.unique(runs, return_inverse=True)
    rows = np.zeros(len(distinct), _ROW_DTYPE)
    rows["value"] = distinct
    rows["pixels"] = rows["joined"] = rows["solid"] = np.bincount(inverse, lengths)
    padded = np.pad(values, 1, "reflect")
    step = max(1, _BAND_PIXELS // values.shape[1])
    for top in range(0, len(values), step):
        band = padded[top : top + step + 2]
        equal_in_row = (band[:, :-2] == band[:, 1:-1]) & (band[:, 2:] == band[:, 1:-1])
        equal_in_column = band[1:, 1:-1] == band[:-1, 1:-1]
        solid = equal_in_row[:-2] & equal_in_row[1:-1] & equal_in_row[2:] & equal_in_column[1:] & equal_in_column[:-1]
        y, x = np.divmod(np.flatnonzero(~solid), solid.shape[1])
        centers = band[y + 1, x + 1]
        neighbors = np.stack([band[y + dy, x + dx] for dy, dx in _NEIGHBOR_OFFSETS])
        is_isolated = (neighbors == centers).sum(0) < 2
        if values.dtype == np.uint8:  # colours have no order
            is_isolated |= (neighbors.min(0) < centers) & (centers < neighbors.max(0))
        position = np.searchsorted(distinct, centers)
        rows["solid"] -= np.bincount(position, minlength=len(distinct))
        rows["joined"] -= np.bincount(position[is_isolated], minlength=len(distinct))
    return rows
