"""Decoding of files with more than 8 bits or more than three bands."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from advstyle.data.decode import ImageDecodeError, ImageTooLargeError, decode_image, decode_to_array, read_image
from advstyle.data.image import OmittedContent
from tests.data.samples import encode_image, make_pixels

RGB = make_pixels(0, (24, 32))
GRAY = np.repeat(RGB[..., :1], 3, axis=2)
DIM = np.full((24, 32, 1), 20, np.uint8)


def encode_tiff(values, photometric="minisblack", **options):
    out = io.BytesIO()
    tifffile.imwrite(out, values, photometric=photometric, **options)
    return out.getvalue()


def scale_values(pixels, white, dtype=np.uint16):
    return np.rint(pixels * (white / 255)).astype(dtype)


FILES = {
    "12-bit grey PNG": (encode_image(scale_values(GRAY[..., 0], 4095)), GRAY),
    "12-bit PGM": (encode_image(scale_values(GRAY[..., 0], 4095), "PPM"), GRAY),
    "12-bit colour PNG": (imagecodecs.png_encode(scale_values(RGB, 4095)), RGB),
    "12-bit colour PPM": (b"P6 32 24 65535\n" + scale_values(RGB, 4095, ">u2").tobytes(), RGB),
    "12-bit colour JPEG 2000": (
        imagecodecs.jpeg2k_encode(scale_values(RGB, 4095), codecformat="jp2", reversible=True),
        RGB,
    ),
    "packed 12-bit": (encode_tiff(scale_values(GRAY[..., 0], 4095), bitspersample=12), GRAY),
    "LZW, big-endian": (encode_tiff(scale_values(RGB, 16383), "rgb", compression="lzw", byteorder=">"), RGB),
    "planar, tiled": (
        encode_tiff(scale_values(RGB, 1023).transpose(2, 0, 1), "rgb", planarconfig="separate", tile=(16, 16)),
        RGB,
    ),
    "planar 8-bit": (encode_tiff(RGB.transpose(2, 0, 1), "rgb", planarconfig="separate"), RGB),
    "float colour": (encode_tiff(RGB / 255, "rgb"), RGB),
    "half floats": (encode_tiff(RGB.astype(np.float16), "rgb", bigtiff=True), RGB),
    "white is zero": (encode_tiff(scale_values(255 - GRAY[..., 0], 4095), "miniswhite"), GRAY),
    "white is zero, 8-bit": (encode_tiff(255 - GRAY[..., 0], "miniswhite"), GRAY),
    "three grey bands": (encode_tiff(RGB, planarconfig="contig"), RGB),
    "turned": (encode_tiff(np.rot90(scale_values(RGB, 4095)), "rgb", extratags=[(274, "H", 1, 6)]), RGB),
}


@pytest.mark.parametrize("name", FILES)
def test_decode_recovers_8_bit_image(name):
    data, expected = FILES[name]
    assert np.array_equal(decode_to_array(bytes(data), None), expected)
    assert not decode_image(bytes(data)).omitted


@pytest.mark.parametrize(
    "data",
    [
        encode_tiff(np.dstack([RGB, DIM]), "rgb", extrasamples=["unspecified"]),
        encode_tiff(np.dstack([RGB, *[DIM] * 9]), planarconfig="contig"),
        encode_tiff(scale_values(np.dstack([RGB, DIM]), 4095), "rgb", extrasamples=["unassalpha"]),
    ],
    ids=["infrared", "twelve bands", "infrared tagged as alpha"],
)
def test_extra_bands_are_flagged_and_not_used_as_alpha(data, caplog):
    assert np.array_equal(decode_to_array(data, None), RGB)
    assert decode_image(data).omitted == OmittedContent.BANDS
    assert not caplog.records


@pytest.mark.parametrize("write", [imagecodecs.png_encode, lambda values: encode_tiff(values, "rgb")])
def test_16_bit_transparency_is_white(write):
    alpha = np.full((24, 32), 65535, np.uint16)
    alpha[:4] = 0
    actual = decode_to_array(bytes(write(np.dstack([scale_values(RGB, 4095), alpha]))), None)
    assert (actual[:4] == 255).all()
    assert np.array_equal(actual[4:], RGB[4:])


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_extra_frames_are_flagged(format):
    first = Image.fromarray(GRAY)
    data = encode_image(first, format, save_all=True, append_images=[Image.fromarray(255 - GRAY)], lossless=True)
    assert decode_image(data).omitted == OmittedContent.FRAMES
    assert np.array_equal(decode_to_array(data, None), GRAY)
    assert not decode_image(encode_image(first, format)).omitted


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("subfiletype", "omitted"), [(0, OmittedContent.FRAMES), (1, OmittedContent.NOTHING)])
def test_tiff_preview_is_not_flagged_as_frame(dtype, subfiletype, omitted):
    with tifffile.TiffWriter(out := io.BytesIO()) as writer:
        writer.write(RGB.astype(dtype), photometric="rgb")
        writer.write(RGB[::2, ::2].astype(dtype), photometric="rgb", subfiletype=subfiletype)
    assert decode_image(out.getvalue()).omitted == omitted
    assert np.array_equal(decode_to_array(out.getvalue(), None), RGB)


def test_digest_is_independent_of_format():
    def compute_digest(data):
        return decode_image(bytes(data)).compute_digest()

    assert (
        compute_digest(encode_image(RGB))
        == compute_digest(encode_tiff(scale_values(RGB, 65535), "rgb"))
        == compute_digest(encode_tiff(RGB / 255, "rgb"))
    )
    values = scale_values(RGB, 4095)
    assert compute_digest(imagecodecs.png_encode(values)) == compute_digest(encode_tiff(values, "rgb", byteorder=">"))
    assert compute_digest(encode_tiff(values, "rgb")) != compute_digest(encode_tiff(values ^ 1, "rgb"))


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -np.inf, -3e38, 900.0, -9999.0])
def test_outlier_values_do_not_affect_window(outlier):
    values = GRAY[..., 0] / 255
    values[0, : 1 if outlier == 900 else None] = outlier
    assert np.array_equal(
        decode_to_array(encode_tiff(values, extratags=[(42113, "s", 0, "-9999")]), None)[1:], GRAY[1:]
    )


def test_large_png_metadata_is_skipped():
    text = PngImagePlugin.PngInfo()
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    text.add_text("notes", "x" * 2 * limit, zip=True)
    for options in ({"icc_profile": bytes(2 * limit)}, {"pnginfo": text}):
        assert np.array_equal(decode_to_array(encode_image(RGB, **options), None), RGB)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_orientation_is_applied_despite_malformed_exif_tag():
    tags = struct.pack("<HHHII", 2, 274, 3, 1, 8) + struct.pack("<HHI4sI", 283, 2, 4, b"300\0", 0)
    image = read_image(encode_image(RGB, exif=b"II*\0\x08\0\0\0" + tags))
    assert np.array_equal(image, np.rot90(RGB))
    assert (image.format, image.info["orientation"]) == ("PNG", 8)


@pytest.mark.parametrize("name", ["float colour", "LZW, big-endian", "12-bit colour PNG", "12-bit colour PPM"])
def test_truncated_file_is_rejected(name):
    with pytest.raises(ImageDecodeError):
        decode_to_array(bytes(FILES[name][0][:-900]), None)


@pytest.mark.parametrize("options", [{"tile": (16, 16)}, {"compression": "packbits"}, {"compression": "zlib"}])
def test_truncated_tiff_is_rejected_for_every_layout(options):
    with pytest.raises(ImageDecodeError):
        decode_to_array(bytes(encode_tiff(scale_values(RGB, 16383), "rgb", **options)[:-900]), None)


def test_oversized_16_bit_tiff_is_rejected_from_header(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", shape=(9000, 9000), dtype=np.uint16)
    with pytest.raises(ImageTooLargeError, match=r"a\.tif.*9000"):
        decode_to_array(tmp_path / "a.tif", None)


def test_camera_raw_file_is_rejected(tmp_path):
    (tmp_path / "a.NEF").write_bytes(encode_image(RGB, "TIFF"))
    with pytest.raises(ImageDecodeError, match="camera raw"):
        decode_to_array(tmp_path / "a.NEF", None)


@pytest.mark.parametrize("max_value", [1023, 4095, 65535])
def test_16_bit_pgm_retains_stored_values(max_value):
    values = np.arange(1024, dtype=">u2").reshape(32, 32)
    assert (decode_image(b"P5 32 32 %d\n" % max_value + values.tobytes()).high_bit_depth.values == values).all()


def test_all_zero_alpha_channel_is_ignored(tmp_path):
    colors = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    Image.fromarray(np.pad(colors, ((0, 0), (0, 0), (0, 1)))).save(tmp_path / "a.png")
    assert (decode_to_array(tmp_path / "a.png", None) == colors).all()
