"""TIFF decoding: Pillow reads 8-bit gray and RGB files, and tifffile reads the others."""

import math
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag

from advstyle.data.image import DecodedImage, HighBitDepthImage, OmittedContent

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _GRAY, _RGB, _PALETTE = 0, 1, 2, 3  # photometric interpretations
_PREMULTIPLIED, _ALPHA = 1, 2  # ExtraSamples values
_GDAL_NODATA = 42113
_PILLOW_COMPRESSIONS = TiffImagePlugin.COMPRESSION_INFO.keys() - {50001}  # its wheels build libtiff without WebP
_BYTE_STREAM_COMPRESSIONS = (1, 5, 8, 32773, 32946, 34925, 50000)  # none, LZW, Deflate, PackBits, LZMA, Zstandard


class UnsupportedByPillowError(Exception):
    """A TIFF file that requires `read_with_tifffile`."""


class PillowTiffFile(TiffImagePlugin.TiffImageFile):
    """Pillow's TIFF reader, restricted to the bit depths, bands and compressions that it reads correctly."""

    def _setup(self) -> None:
        tags = self.tag_v2
        if tags.get(Tag.Compression, 1) not in _PILLOW_COMPRESSIONS:
            raise UnsupportedByPillowError
        photometric = tags.get(Tag.PhotometricInterpretation, _WHITE_IS_ZERO)
        if photometric in (_WHITE_IS_ZERO, _GRAY, _RGB):
            extra_band_count = tags.get(Tag.SamplesPerPixel, 1) - (3 if photometric == _RGB else 1)
            has_alpha = (photometric, *tags.get(Tag.ExtraSamples, ())) in (
                (_RGB, _ALPHA),
                (_RGB, _PREMULTIPLIED),
                (_GRAY, _ALPHA),
            )
            is_high_bit_depth = max(tags.get(Tag.BitsPerSample, (1,))) > 8 or max(tags.get(Tag.SampleFormat, (1,))) > 1
            if is_high_bit_depth or (
                extra_band_count > has_alpha and tags.get(Tag.Compression) != 6
            ):  # old-style JPEG is mislabeled as gray
                raise UnsupportedByPillowError
        super()._setup()


def read_with_tifffile(file: BinaryIO, require_size: Callable[[int, int, int], None]) -> DecodedImage:
    """Decode the first three bands of the first page, or its first band if it has fewer.

    Args:
        file: The TIFF file.
        require_size: Called with the width, height and band count before decoding.

    Returns:
        The decoded image.

    Raises:
        ValueError: If the file is damaged or its sample format is unsupported.
    """
    with _open_tiff(file) as tiff:
        page = tiff.pages.first
        require_size(page.imagewidth, page.imagelength, page.samplesperpixel * page.imagedepth)
        if page.photometric not in (_WHITE_IS_ZERO, _GRAY, _RGB, _PALETTE):
            raise ValueError(f"TIFF photometric {page.photometric} is unsupported with compression {page.compression}")
        _require_complete_segments(page, file)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (separate bands, H, W, interleaved bands)
        bands = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        if page.photometric == _PALETTE:
            bands = (page.colormap.T[bands[..., 0]] >> 8).astype(np.uint8)
        if bands.dtype.kind not in "uif":
            raise ValueError(f"its values are {bands.dtype}, not real numbers")
        omitted = OmittedContent.FRAMES if page.imagedepth > 1 or _has_extra_pages(tiff) else OmittedContent.NOTHING
        opacity = None
        extra_sample_type = page.extrasamples[-1] if page.extrasamples else 0
        if extra_sample_type in (_ALPHA, _PREMULTIPLIED) and bands.shape[-1] in (2, 4):
            opaque_value = 1 if bands.dtype.kind == "f" else 2**page.bitspersample - 1
            if (opacity := compute_opacity(bands[..., -1], opaque_value)) is not None:
                bands = bands[..., :-1]
        if bands.shape[-1] not in (1, 3):
            omitted |= OmittedContent.BANDS
        values = bands[..., :3] if bands.shape[-1] >= 3 else bands[..., 0]
        samples = HighBitDepthImage(
            values,
            opacity,
            premultiplied=extra_sample_type == _PREMULTIPLIED,
            white_is_zero=page.tags.valueof(Tag.PhotometricInterpretation.value) == _WHITE_IS_ZERO,
            orientation=int(page.tags.valueof(Tag.Orientation.value, 1)),
            no_data=page.nodata if _GDAL_NODATA in page.tags else None,
        )
        return DecodedImage.from_samples(samples, omitted)


def _require_complete_segments(page: Any, file: BinaryIO) -> None:
    """Raise `ValueError` if a strip or tile is missing or decompresses short, because tifffile would pad it."""
    from tifffile import TIFF

    if page.is_contiguous:  # read in one call, which fails if the file is truncated
        return
    segment_count = math.prod(page.chunked)
    if min(len(page.dataoffsets), len(page.databytecounts)) < segment_count:
        raise ValueError(f"it lists fewer than its {segment_count} strips or tiles")
    may_be_sparse = page.is_tiled or page.is_geotiff or _GDAL_NODATA in page.tags
    for index in range(segment_count):
        offset = page.dataoffsets[index]
        byte_count = page.databytecounts[index]
        if not offset and not byte_count and may_be_sparse:
            continue
        if not offset or not byte_count:
            raise ValueError(f"strip or tile {index} is missing")
        if offset + byte_count > page.parent.filehandle.size:
            raise ValueError("the file is truncated")
        if page.compression not in _BYTE_STREAM_COMPRESSIONS or page.fillorder != 1:
            continue
        _, (_, _, top, left, _), (depth, height, width, band_count) = page.decode(None, index)
        # A tile at the image's edge may be stored cropped.
        cropped_height = min(height, page.imagelength - top)
        cropped_width = min(width, page.imagewidth - left)
        expected_size, *cropped_sizes = (
            depth * rows * math.ceil(columns * band_count * page.bitspersample / 8)
            for rows, columns in ((height, width), (cropped_height, width), (cropped_height, cropped_width))
        )
        file.seek(offset)
        actual_size = len(TIFF.DECOMPRESSORS[page.compression](file.read(byte_count), out=expected_size))
        if actual_size < expected_size and actual_size not in cropped_sizes:
            raise ValueError(f"strip or tile {index} is damaged: it has {actual_size} of {expected_size} bytes")


def compute_opacity(band: np.ndarray, opaque_value: int) -> np.ndarray | None:
    """Return `band` as opacity from 0 to 1, or None if no pixel is opaque: writers also tag infrared as alpha."""
    return np.nan_to_num(band.astype(np.float32) / opaque_value).clip(0, 1) if (band == opaque_value).any() else None


def has_more_pages(file: BinaryIO) -> bool:
    """Return whether `file` has a further page that is not a preview or a mask."""
    with _open_tiff(file) as tiff:
        return _has_extra_pages(tiff)


def _has_extra_pages(tiff: Any) -> bool:
    """Return whether a page after the first is neither a preview nor a mask."""
    return any(page.index and not (page.is_reduced or page.is_mask) for page in tiff.pages)


def _open_tiff(file: BinaryIO) -> Any:
    import tifffile

    file.seek(0)
    return tifffile.TiffFile(file, is_lsm=False, is_scanimage=False)  # these would load every page's tags
