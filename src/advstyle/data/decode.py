"""Image decoding, shared by training and prediction."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from advstyle.data import tiff
from advstyle.data.image import (
    DecodedImage,
    Draft,
    HighBitDepthImage,
    OmittedContent,
    Resize,
    apply_orientation,
    to_array,
)
from advstyle.data.walk import RAW_SUFFIXES
from advstyle.errors import InputError

logger = logging.getLogger(__name__)

MAX_PIXELS = 80_000_000
_MIN_DRAFT_SIDE = 1024  # pixels on the shorter side
_MAX_VALUES = 4 * MAX_PIXELS
_OVER_LIMIT = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_PNG_MAGIC = b"\x89PNG\r\n\x1a\n"


class ImageDecodeError(InputError):
    """An image that cannot be decoded. `reason` is the cause, and `name` identifies the image."""

    def __init__(self, reason: str, name: str = "an image") -> None:
        super().__init__(reason, name)
        self.reason = reason
        self.name = name

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.reason}."


class ImageTooLargeError(ImageDecodeError):
    """An image of more than `MAX_PIXELS`."""


def decode_to_array(source: bytes | Path, size: tuple[int, int] | None) -> np.ndarray:
    """Decode one image to uint8 `(H, W, 3)` for display. Model inputs come from `Scanner`, which applies windows."""
    return to_array(decode_image(source).to_rgb(), size)


def is_readable(source: bytes | Path) -> bool:
    """Return whether `source` can be decoded."""
    try:
        decode_image(source)
    except ImageDecodeError as error:
        logger.debug("%s", error)
        return False
    return True


def decode_image(
    source: bytes | Path, per_file: bool = False, resize: Resize | None = None, rescale_jpeg2000: bool = False
) -> DecodedImage:
    """Decode the first frame at its full bit depth.

    Args:
        source: The encoded bytes or the path.
        per_file: Whether to also scale a high-bit-depth image to 8 bits by its own values.
        resize: The output size, for which a large JPEG may be decoded at a reduced resolution.
        rescale_jpeg2000: See `IntensityRule.rescales_jpeg2000`.

    Returns:
        The decoded image.

    Raises:
        ImageDecodeError: If the file is unreadable, unsupported or too large.
    """
    return _read_source(
        source, partial(_decode_file, per_file=per_file, resize=resize, rescale_jpeg2000=rescale_jpeg2000)
    )


def read_image(source: bytes | Path) -> Image.Image:
    """Return the first frame upright, with Pillow's values, mode and palette, or raise `ImageDecodeError`.

    `info["orientation"]` is the EXIF orientation that was applied.
    """
    return _read_source(source, lambda file: _load_upright(_open_image(file)))


def read_header(source: bytes | Path) -> tuple[int, int, int]:
    """Return the EXIF orientation and the stored height and width, or `(1, 0, 0)` for an unreadable image."""

    def parse_header(file: BinaryIO) -> tuple[int, int, int]:
        image = _open_image(file)
        if image.format == "PNG" and not {"exif", "Raw profile type exif", "xmp"} & set(image.info):
            return 1, image.height, image.width  # Pillow would decode it, to find a tag after the pixel data
        orientation = _read_orientation(image)
        is_transposed = image.format == "TIFF" and orientation > 4  # Pillow reports their upright size
        return (orientation, *image.size) if is_transposed else (orientation, image.height, image.width)

    try:
        return _read_source(source, parse_header)
    except ImageDecodeError as error:
        logger.debug("%s", error)
        return 1, 0, 0


def _read_source[Result](source: bytes | Path, reader: Callable[[BinaryIO], Result]) -> Result:
    name = "an image" if isinstance(source, bytes) else str(source)
    try:
        if name.lower().endswith(RAW_SUFFIXES):  # many are TIFF files, whose first page is a small preview
            raise ImageDecodeError("camera raw files are not read; convert it to TIFF")
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            try:
                return reader(file)
            except ValueError:  # Pillow rejects a PNG whose profile or text decompresses to over a megabyte
                if not _has_magic(file, _PNG_MAGIC):
                    raise
                return reader(io.BytesIO(_strip_png_metadata(file)))
    except ImageDecodeError as error:
        raise type(error)(error.reason, name) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageTooLargeError(_OVER_LIMIT, name) from None
    except UnidentifiedImageError:
        is_empty = not (len(source) if isinstance(source, bytes) else Path(source).stat().st_size)
        raise ImageDecodeError(
            "the file is empty" if is_empty else "not an image in a supported format", name
        ) from None
    except Exception as error:  # The parsers raise many types on a damaged file.
        raise ImageDecodeError(getattr(error, "strerror", None) or str(error) or repr(error), name) from error


@contextmanager
def _log_parser_errors(operation: str) -> Iterator[None]:
    """Log and ignore a failure that does not affect the pixels. Parsers raise many exception types."""
    try:
        yield
    except Exception as error:
        logger.debug("%s failed: %r", operation, error)


def _decode_file(file: BinaryIO, per_file: bool, resize: Resize | None, rescale_jpeg2000: bool) -> DecodedImage:
    try:
        header = tiff.PillowTiffFile(file) if _has_magic(file, tiff.MAGIC) else _open_image(file)
        _require_size(*header.size)
        draft = _configure_draft(header, resize) if resize else None
        decoded = _decode_with_pillow(header, file, rescale_jpeg2000)
        if decoded.image:
            return replace(decoded, draft=draft)
    except tiff.UnsupportedByPillowError:
        decoded = tiff.read_with_tifffile(file, _require_size)
    if not per_file:
        return decoded
    with _log_parser_errors("Scaling with Pillow"):
        image = _load_upright(_open_image(file))
        return replace(
            decoded, image=_scale_per_file(image) if _is_high_bit_depth(image) else _composite_on_white(image)
        )
    return replace(decoded, image=decoded.to_rgb())


def _configure_draft(image: Image.Image, resize: Resize) -> Draft | None:
    """Configure a large JPEG to decode at a reduced resolution, if `resize` allows it."""
    if image.format not in ("JPEG", "MPO") or min(stored := image.size) < _MIN_DRAFT_SIDE:
        return None
    orientation = _read_orientation(image)
    order = 1 if orientation > 4 else -1  # between Pillow's stored (width, height) and upright (height, width)
    height, width = stored[::order]
    min_width, min_height = resize.compute_min_decode_size(height, width)[::order]
    if not (reduced := image.draft(None, (min_width, min_height))) or image.size == stored:
        return None
    rows, columns = image.size[::order]
    box_height, box_width = reduced[1][2:][::order]
    left = columns - box_width if orientation in (2, 3, 6, 7) else 0
    top = rows - box_height if orientation in (3, 4, 7, 8) else 0
    return Draft((height, width), (left, top, left + box_width, top + box_height))


def _decode_with_pillow(image: Image.Image, file: BinaryIO, rescale_jpeg2000: bool) -> DecodedImage:
    omitted = OmittedContent.FRAMES if _has_more_frames(image, file) else OmittedContent.NOTHING
    if (values := _read_high_bit_depth(image, file, rescale_jpeg2000)) is not None:
        opacity = tiff.compute_opacity(values[..., -1], 65535) if values.shape[-1] in (2, 4) else None
        if opacity is None and values.shape[-1] in (2, 4):
            omitted |= OmittedContent.BANDS
        colors = values[..., :3] if values.shape[-1] > 2 else values[..., 0]
        return DecodedImage.from_samples(
            HighBitDepthImage(colors, opacity, orientation=_read_orientation(_open_image(file))), omitted
        )
    scale = _get_pgm_scale(image)
    loaded = _load_upright(image)
    if _is_high_bit_depth(loaded):
        values = np.asarray(loaded) if scale == 1 else np.rint(np.asarray(loaded) / scale)
        return DecodedImage.from_samples(
            HighBitDepthImage(values.astype(np.float32 if loaded.mode == "F" else np.uint16, copy=False)), omitted
        )
    return DecodedImage(_composite_on_white(loaded), None, omitted)


def _get_pgm_scale(image: Image.Image) -> float:
    """Return the factor by which Pillow scales a PGM's maximum value to 65535."""
    if (image.format, image.mode) != ("PPM", "I"):
        return 1
    codec, _, _, arguments = image.tile[0]  # type: ignore[attr-defined]
    return 65535 / arguments[-1] if codec.startswith("ppm") else 1


def _has_magic(file: BinaryIO, magic: bytes | tuple[bytes, ...]) -> bool:
    file.seek(0)
    start = file.read(8)
    file.seek(0)
    return start.startswith(magic)


def _open_image(file: BinaryIO) -> Image.Image:
    """Parse the header. Only raster formats are allowed, because Pillow runs an external program for PostScript."""
    return Image.open(file, formats=_get_supported_formats())


@cache
def _get_supported_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _strip_png_metadata(png: BinaryIO) -> bytes:
    """Remove the color profile, and any text chunk that could decompress to a megabyte."""
    png.seek(0)
    chunks = [png.read(len(_PNG_MAGIC))]
    while (chunk_header := png.read(8))[4:].isalpha():
        chunk_body = png.read(int.from_bytes(chunk_header[:4]) + 4)
        if chunk_header[4:] != b"iCCP" and (chunk_header[4:] not in (b"zTXt", b"iTXt") or len(chunk_body) < 1000):
            chunks += [chunk_header, chunk_body]
    return b"".join(chunks)


def _load_upright(image: Image.Image) -> Image.Image:
    _require_size(*image.size)
    tiff_orientation = _read_orientation(image) if image.format == "TIFF" else None  # `load` transposes a TIFF itself
    image.load()
    orientation = tiff_orientation or _read_orientation(image)
    upright = image if tiff_orientation else apply_orientation(image, orientation)
    upright.format = image.format
    upright.info["orientation"] = orientation
    return upright


def _read_orientation(image: Image.Image) -> int:
    with _log_parser_errors("Reading the EXIF orientation"):
        if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return int(orientation)
    return 1


def _require_size(width: int, height: int, bands: int = 1) -> None:
    if width * height > MAX_PIXELS:
        raise ImageTooLargeError(f"{width} × {height} is {_OVER_LIMIT}")
    if width * height * bands > _MAX_VALUES:
        raise ImageTooLargeError(
            f"{width} × {height} × {bands} is over the limit of {_MAX_VALUES // 10**6} million values"
        )


def _has_more_frames(image: Image.Image, file: BinaryIO) -> bool:
    with _log_parser_errors("Counting the frames"):
        if image.format == "MPO" or not getattr(image, "is_animated", False):  # MPO: a photo with its depth map
            return False
        return image.format != "TIFF" or tiff.has_more_pages(file)
    return True


def _read_high_bit_depth(image: Image.Image, file: BinaryIO, rescale_jpeg2000: bool) -> np.ndarray | None:
    """Return the `(H, W, bands)` values of a file that Pillow would truncate or rescale, or None."""
    if image.format not in ("PNG", "PPM", "JPEG2000"):
        return None
    if image.mode not in ("RGB", "RGBA", "LA") and (image.format != "JPEG2000" or rescale_jpeg2000):
        return None
    codec, _, offset, arguments = image.tile[0]  # type: ignore[attr-defined]
    if image.format == "PNG" and arguments.endswith(";16B"):
        import imagecodecs

        return imagecodecs.png_decode(_strip_png_metadata(file))
    if codec == "ppm" and arguments[-1] > 255:
        file.seek(offset)
        return np.frombuffer(file.read(), ">u2", image.width * image.height * 3).reshape(image.height, -1, 3)
    if image.format == "JPEG2000":
        file.seek(0)
        data = file.read()
        if data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F > 7:  # the SIZ marker stores the bit depth minus one
            import imagecodecs

            return np.atleast_3d(imagecodecs.jpeg2k_decode(data))
    return None


def _is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _composite_on_white(image: Image.Image) -> Image.Image:
    # Some writers set the entire alpha channel of an opaque image to zero.
    is_alpha_unused = image.mode == "RGBA" and not image.getchannel("A").getbbox() and image.getcolors(1) is None
    if image.has_transparency_data and not is_alpha_unused:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_per_file(image: Image.Image) -> Image.Image:
    """Map 65535 to white for 16-bit files, and otherwise the smallest standard full scale that fits the values."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    peak = 65535.0 if image.mode.startswith("I;16") or image.format == "PPM" else float(values.max())
    white = next((scale for scale in (1.0, 255.0, 65535.0) if peak <= scale), peak)
    return HighBitDepthImage(values).render((0, white))


def select_errors(errors: dict[int, ImageDecodeError], indices: np.ndarray) -> dict[int, ImageDecodeError]:
    """Return the `errors` of the images at `indices`, keyed by their positions in `indices`."""
    return {position: errors[index] for position, index in enumerate(indices) if index in errors}
