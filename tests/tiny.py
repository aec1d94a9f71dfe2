"""Synthetic data, and settings that train on it in under a second."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

TINY = {
    "recipe": "quick",
    "backbone": "test_resnet",
    "weights": "random",
    "image_size": 32,
    "batch_size": 16,
    "steps": 4,
    "lr": 0.05,
    "device": "cpu",
    "precision": "float32",
}
DOMAINS = {
    "day": ((40, 40, 40), (220, 220, 220)),
    "dusk": ((90, 30, 20), (200, 130, 90)),
    "fog": ((120,) * 3, (190,) * 3),
}
CLASSES = ("bar", "disc", "post")


def to_flags(settings):
    return [text for name, value in settings.items() for text in (f"--{name.replace('_', '-')}", str(value))]


def write_shapes(directory, each=12):
    rng = np.random.default_rng(0)
    for domain, (foreground, background) in DOMAINS.items():
        for label, (radius_x, radius_y) in zip(CLASSES, [(13, 2), (8, 8), (2, 13)], strict=True):
            (directory / domain / label).mkdir(parents=True)
            for number in range(each):
                image, (x, y) = Image.new("RGB", (32, 32), background), rng.integers(13, 20, 2)
                ImageDraw.Draw(image).ellipse((x - radius_x, y - radius_y, x + radius_x, y + radius_y), foreground)
                noisy = (np.array(image) + rng.normal(0, 5, (32, 32, 3))).clip(0, 255).astype(np.uint8)
                Image.fromarray(noisy).save(directory / domain / label / f"{number}.png")
    return directory
