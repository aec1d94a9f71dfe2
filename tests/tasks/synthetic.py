"""Synthetic re-identification and segmentation data, and settings that train on it quickly."""

import numpy as np
from PIL import Image

from tests.tiny import TINY

REID = {**TINY, "task": "reid", "image_size": "32x16", "lr": 0.02}
SEGMENTATION = {**TINY, "task": "segmentation", "batch_size": 8, "lr": 0.001}
CLASSES = ["ground", "leaf", "brick"]
_COLORS = np.array([(90, 90, 90), (40, 200, 60), (210, 60, 40)])


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def make_person_image(identity, rng):
    """Return an image whose stripe frequencies encode `identity`. The phase and color are random."""
    frequency_x, frequency_y = np.random.default_rng(identity).uniform(0.4, 2.6, 2)
    x, y = np.meshgrid(np.arange(16) + rng.uniform(0, 9), np.arange(32) + rng.uniform(0, 9))
    image = rng.integers(90, 165, size=3) + 35 * (np.sin(frequency_x * x) + np.sin(frequency_y * y))[..., None]
    return (image + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)


def write_market(directory, train=8, test=4, images_per_group=4, first=1):
    rng = np.random.default_rng(first)
    for number in range(first, first + train + test):
        for shot in range(images_per_group):
            part = "bounding_box_train" if number < first + train else "bounding_box_test" if shot else "query"
            save(directory / part / f"{number:04}_c{shot % 2 + 1}s1_{shot:06}_00.png", make_person_image(number, rng))
    return directory


def make_scene(rng, size=(40, 48), brightness=1.0):
    """Return an image of two rectangles on a background, and its mask, whose top row is ignored."""
    mask = np.zeros(size, np.uint8)
    for value in (1, 2):
        top, left = (rng.integers(side // 2) for side in size)
        mask[top : top + size[0] // 2, left : left + size[1] // 2] = value
    image = (
        (_COLORS[mask] * brightness * rng.uniform(0.85, 1.15) + rng.normal(0, 4, (*size, 3)))
        .clip(0, 255)
        .astype(np.uint8)
    )
    mask[0] = 255
    return image, mask


def write_scenes(directory, images_per_group=30):
    rng = np.random.default_rng(0)
    for domain, brightness in (("day", 1.0), ("dusk", 0.85)):
        for number in range(images_per_group):
            image, mask = make_scene(rng, (40 + number % 2 * 7, 48), brightness)
            save(directory / domain / "images" / f"{number}.png", image)
            save(directory / domain / "masks" / f"{number}.png", mask)
    (directory / "classes.txt").write_text("\n".join(CLASSES))
    return directory
