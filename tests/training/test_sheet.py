import numpy as np
import pytest
import torch
from PIL import Image

import advstyle
from advstyle.errors import InputError
from tests.tasks.synthetic import REID, SEGMENTATION, write_market, write_scenes
from tests.tiny import TINY, write_shapes

SMALL = {"backbone": "test_resnet", "image_size": 16}


def test_sheet_shows_model_input_and_augmentation(shapes, tmp_path):
    state = torch.get_rng_state()
    report = advstyle.check(shapes, sheet=tmp_path / "a.png", **SMALL)
    assert "day: 32 × 32" in str(report) and torch.equal(state, torch.get_rng_state())
    tiles = np.asarray(Image.open(tmp_path / "a.png"))[44:236]
    clean, augmented = (tiles[::12, left : left + 192 : 12] for left in (204, 402))
    assert np.array_equal(clean, Image.open(shapes / "day/bar/0.png").resize((16, 16), Image.Resampling.BILINEAR))
    assert not np.array_equal(clean, augmented)
    before = (tmp_path / "a.png").read_bytes()
    advstyle.check(shapes, sheet=tmp_path / "a.png", seed=1, **SMALL)
    assert (tmp_path / "a.png").read_bytes() != before


def test_sheet_rejects_unsafe_paths(shapes, tmp_path):
    Image.new("L", (2, 2)).save(user_file := tmp_path / "user.png")
    for path, cause in (
        (user_file, "not an earlier sheet"),
        (shapes / "day/bar/new.png", "among the data"),
        (tmp_path / "a.jpg", "end in .png"),
    ):
        with pytest.raises(InputError, match=cause):
            advstyle.check(shapes, sheet=path, **SMALL)
    assert Image.open(user_file).size == (2, 2)
    with pytest.raises(InputError, match="only with `sheet`"):
        advstyle.check(shapes, image_size=16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write_dataset", "settings"),
    [
        (lambda root: write_market(root, train=4, test=2), REID),
        (write_scenes, SEGMENTATION),
        (lambda root: write_shapes(root, 2), {**TINY, "objective": "fact"}),
        (lambda root: write_shapes(root, 2), {**TINY, "objective": "jigen"}),
    ],
)
def test_sheet_supports_other_tasks_and_objectives(tmp_path, write_dataset, settings):
    write_dataset(tmp_path / "data")
    advstyle.check(tmp_path / "data", sheet=tmp_path / "a.png", **settings)
    assert Image.open(tmp_path / "a.png").height > 8 * 96
