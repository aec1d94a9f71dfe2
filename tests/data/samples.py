"""Small data sets for the tests of reading, caching and checking."""

import io
import zlib

import numpy as np
from PIL import Image


def make_pixels(seed, size=(6, 8)):
    return np.random.default_rng(zlib.crc32(str(seed).encode(errors="replace"))).integers(
        0, 256, (*size, 3), dtype=np.uint8
    )


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def write_images(root, names):
    """Write a distinct image, seeded by its name, under each of `names`."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode_image(make_pixels(name)))
    return root


def write_image_tree(root, *levels, count=2):
    """Write `count` images in every combination of `levels`, each a string of directory names."""
    directories = [""]
    for level in levels:
        directories = [f"{directory}{name}/" for directory in directories for name in level.split()]
    return write_images(root, [f"{directory}{index}.png" for directory in directories for index in range(count)])


def get_catalog_rows(catalog):
    """Return `{name: (domain, class, split)}`."""
    return {
        name: (catalog.domain_names[domain], catalog.classes[label] if label >= 0 else None, str(split))
        for name, domain, label, split in zip(catalog.names, catalog.domain, catalog.label, catalog.split, strict=True)
    }
