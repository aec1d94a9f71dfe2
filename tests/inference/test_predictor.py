import numpy as np
import pytest
import torch
from torch import nn

from advstyle.data.image import Resize
from advstyle.devices import DeviceContext
from advstyle.inference.predictor import TiledPredictor
from advstyle.models.preprocessing import Preprocessing
from advstyle.settings import resolve_settings
from advstyle.tasks.base import create_task


@pytest.mark.parametrize("size", [(1, 20_000), (20_000, 1), (2, 10**6)])
def test_resize_limits_area_of_thin_image(size):
    height, width = Resize((224, 224), 1.0).compute_size(*size)
    assert min(height, width) == 224
    assert height * width <= 256 * 224**2


@pytest.mark.parametrize(("size", "expected"), [((100, 300), (224, 672)), ((300, 90_000), (300, 90_000))])
def test_resize_keeps_aspect_ratio_of_other_images(size, expected):
    assert Resize((224, 224), 1.0).compute_size(*size) == expected


@pytest.mark.parametrize("size", [(20, 1200), (1200, 20), (30, 40)])
def test_tiled_labels_match_pixelwise_model(size):
    task = create_task(resolve_settings(task="segmentation"), ["red", "green", "blue"])
    preprocessing = Preprocessing((8, 16), mean=(0, 0, 0), std=(1, 1, 1), scale=1.0)
    predictor = TiledPredictor(nn.Identity(), task, preprocessing, DeviceContext.create("cpu", "float32"))
    labels = np.random.default_rng(0).integers(3, size=size)
    pixels = np.eye(3, dtype=np.uint8)[labels] * 255
    assert torch.equal(predictor(pixels[None])[0], torch.from_numpy(labels).byte())
