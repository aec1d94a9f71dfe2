"""TIFF compressions, damaged TIFF segments and the value range of JPEG 2000."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile

from advstyle.data.decode import ImageDecodeError, decode_image, decode_to_array
from advstyle.tasks.segmentation.mask_files import read_mask
from tests.data.samples import make_pixels

SEGMENT_OPTIONS = [{"rowsperstrip": 16}, {"tile": (16, 16)}]
VALUES = np.random.default_rng(0).integers(100, 120, (40, 44)).astype(np.uint16)


def encode_tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("compression", ["jpeg2000", "png", "webp", "jpegxl", "lerc"])
def test_8_bit_tiff_decodes_under_any_compression(compression):
    expected = make_pixels(0, (32, 32))
    assert np.array_equal(decode_to_array(encode_tiff(expected, compression=compression), None), expected)


def test_mask_tiff_decodes_under_png_compression():
    expected = (VALUES % 3).astype(np.uint8)
    assert np.array_equal(read_mask(encode_tiff(expected, compression="png")).values, expected)


@pytest.mark.parametrize("options", SEGMENT_OPTIONS)
@pytest.mark.parametrize("compression", ["lzw", "packbits", "zlib", "zstd", "lzma"])
@pytest.mark.parametrize("kept_fraction", [0, 0.25])
def test_16_bit_tiff_with_short_segment_is_rejected(compression, options, kept_fraction):
    content = encode_tiff(VALUES, compression=compression, **options)
    assert np.array_equal(decode_image(content).high_bit_depth.values, VALUES)
    buffer = io.BytesIO(content)
    with tifffile.TiffFile(buffer) as tiff:
        tag = tiff.pages.first.tags["TileByteCounts" if "tile" in options else "StripByteCounts"]
        tag.overwrite((int(tag.value[0] * kept_fraction), *tag.value[1:]))
    with pytest.raises(ImageDecodeError):
        decode_image(buffer.getvalue())


@pytest.mark.parametrize("bit_depth", [9, 12, 16])
@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3)])
def test_jpeg_2000_keeps_stored_values(bit_depth, shape):
    expected = np.random.default_rng(0).integers(0, 2**bit_depth, shape).astype(np.uint16)
    content = imagecodecs.jpeg2k_encode(expected, bitspersample=bit_depth, reversible=True, codecformat="jp2")
    assert np.array_equal(decode_image(content).high_bit_depth.values, expected)
