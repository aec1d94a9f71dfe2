import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

import advstyle
from advstyle.data.image import to_array

GUIDE = Path(__file__).parents[2] / "docs/shipping.md"


def test_export_metadata_specifies_resize(tmp_path):
    path = advstyle.export(Path(__file__).with_name("format-2") / "run", out=tmp_path / "model.safetensors")
    with safe_open(path, "pt") as file:
        preprocessing = json.loads(file.metadata()["preprocessing"])
    expected = {"resize": "bilinear", "antialias": True, "keep_aspect_ratio": False, "channel_order": "RGB"}
    assert {key: preprocessing[key] for key in expected} == expected


@pytest.mark.parametrize("shape", [(320, 320), (97, 211), (20, 300), (9, 13), (32, 48)])
def test_documented_opencv_resize_matches_preprocessing(shape):
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.S)
    namespace = {"np": np}
    exec(next(block for block in blocks if "def resize_opencv_image" in block), namespace)
    rgb_image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    actual = namespace["resize_opencv_image"](rgb_image[:, :, ::-1], 32, 48)
    expected = to_array(Image.fromarray(rgb_image), (32, 48))
    assert np.abs(actual.astype(int) - expected).max() <= 1
