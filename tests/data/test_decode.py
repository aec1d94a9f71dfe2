import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from advstyle.data.decode import ImageTooLargeError, decode_to_array
from advstyle.data.walk import find_images
from advstyle.errors import InputError
from advstyle.runtime import map_ordered
from tests.data.samples import encode_image, make_pixels, write_images


def test_resizing_is_pillow_bilinear_to_height_and_width():
    source = make_pixels(0, (30, 20))
    result = decode_to_array(encode_image(source), (8, 12))
    assert result.shape == (8, 12, 3)
    assert result.dtype == np.uint8
    assert result.flags.writeable
    assert np.array_equal(result, Image.fromarray(source).resize((12, 8), Image.Resampling.BILINEAR))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(format, orientation, rotation_count):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(make_pixels(0), format, exif=exif, lossless=True)
    assert np.array_equal(decode_to_array(data, None), np.rot90(make_pixels(0), rotation_count))


def test_rotated_jpeg_is_upright_from_path_and_bytes(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "a.jpg").write_bytes(data := encode_image(make_pixels(0), "JPEG", exif=exif))
    assert decode_to_array(data, None).shape == (8, 6, 3)
    assert np.array_equal(decode_to_array(data, None), decode_to_array(tmp_path / "a.jpg", None))


def make_palette_image():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "format", "options", "expected"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGB", (4, 4), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (make_palette_image(), "PNG", {}, (10, 200, 30)),
        (make_palette_image(), "PNG", {"transparency": 1}, (255, 255, 255)),
        (make_palette_image(), "GIF", {}, (10, 200, 30)),
        (Image.new("L", (4, 4), 77), "PNG", {}, (77, 77, 77)),
        (Image.new("1", (4, 4), 1), "PNG", {}, (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("I;16", (4, 4), 100 * 257), "PNG", {}, (100, 100, 100)),
        (Image.new("I;16B", (4, 4), 100 * 257), "TIFF", {}, (100, 100, 100)),
        (Image.new("I", (4, 4), 100 * 257), "TIFF", {}, (100, 100, 100)),
        (Image.new("F", (4, 4), 0.2), "TIFF", {}, (51, 51, 51)),
    ],
)
def test_decode_converts_every_mode_to_rgb(image, format, options, expected):
    assert (decode_to_array(encode_image(image, format, **options), (2, 2)) == expected).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_oversized_image_is_rejected_from_header(side):
    data = encode_image(make_pixels(0))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(ImageTooLargeError, match="80 megapixels"):
        decode_to_array(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], (8, 8))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (encode_image(make_pixels(0, (64, 64)), "JPEG")[:1500], "truncated"),
        (encode_image(make_pixels(0, (64, 64)))[:1500], "truncated"),
        (encode_image(make_pixels(0), "EPS"), "not an image"),
    ],
    ids=["empty", "text", "jpeg", "png", "postscript"],
)
def test_decode_error_names_file_and_reason(tmp_path, content, reason):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.jpg.*{reason}"):
        decode_to_array(tmp_path / "bad.jpg", None)


def test_map_ordered_bounds_read_ahead():
    counter = itertools.count()
    data = encode_image(make_pixels(0))
    next(map_ordered(len, (data for _ in counter)))
    assert next(counter) <= 512


def test_find_images_sorts_and_skips_system_files_and_cycles(tmp_path):
    write_images(
        tmp_path,
        ["b/2.PNG", "a/1.jpg", "a/._1.jpg", "__MACOSX/3.jpg", ".ipynb_checkpoints/4.jpg", "Thumbs.db"],
    )
    (tmp_path / "a/loop").symlink_to(tmp_path)
    paths = find_images([tmp_path / "b/2.PNG", tmp_path, tmp_path / "Thumbs.db"])
    assert paths == [tmp_path / "a/1.jpg", tmp_path / "b/2.PNG"]


def test_find_images_rejects_empty_or_missing_path(tmp_path):
    with pytest.raises(InputError, match="no images"):
        find_images([tmp_path])
    with pytest.raises(InputError, match="No such file"):
        find_images([tmp_path / "gone"])
