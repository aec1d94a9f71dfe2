"""Synthetic images for timing the commands."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw

IMAGE_SIZE = 256
ELLIPSE_RADII = {"bar": (100, 15), "disc": (60, 60), "post": (15, 100)}
BACKGROUND_COLORS = {"day": (220, 220, 220), "dusk": (200, 180, 160)}


def write_images(directory: Path, count: int, seed: int) -> Path:
    """Write `count` JPEGs of ellipses as `domain/class/image`, and return `directory`."""
    rng = np.random.default_rng(seed)
    domain_labels = [(domain, label) for domain in BACKGROUND_COLORS for label in ELLIPSE_RADII]
    for index in range(count):
        domain, label = domain_labels[index % len(domain_labels)]
        (radius_x, radius_y) = ELLIPSE_RADII[label]
        (x, y) = rng.integers(105, IMAGE_SIZE - 105, 2)
        image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), BACKGROUND_COLORS[domain])
        ImageDraw.Draw(image).ellipse((x - radius_x, y - radius_y, x + radius_x, y + radius_y), (40, 40, 40))
        noisy = np.asarray(image) + rng.integers(0, 24, (IMAGE_SIZE, IMAGE_SIZE, 1), np.uint8)
        (directory / domain / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noisy).save(directory / domain / label / f"{index}.jpg", quality=85)
    return directory


def write_photos(directory: Path, count: int) -> Path:
    """Write `count` 12-megapixel JPEGs of about 3 MB in two classes, and return `directory`."""
    rng = np.random.default_rng(0)
    noise = Image.fromarray(rng.integers(12, size=(3000, 4000), dtype=np.uint8)).convert("RGB")
    for index in range(count):
        scene = Image.fromarray(rng.integers(230, size=(30, 40, 3), dtype=np.uint8)).resize(noise.size)
        class_directory = directory / "ab"[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        ImageChops.add(scene, noise).save(class_directory / f"{index}.jpg", quality=92)
    return directory


def write_lines(directory: Path, count: int, size: tuple[int, int]) -> Path:
    """Write `count` images of thin lines with their segmentation masks, and return `directory`."""
    rng = np.random.default_rng(0)
    for index in range(count):
        mask = np.broadcast_to(rng.random((size[0], 1)) < 0.05, size).astype(np.uint8)
        for subdirectory, pixels in (("images", 200 - 150 * mask), ("masks", mask)):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / subdirectory / f"{index}.png")
    return directory
