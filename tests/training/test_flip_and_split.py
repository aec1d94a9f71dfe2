import itertools
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import advstyle
from advstyle.augment import AUGMENTS, geometry
from advstyle.data import split
from advstyle.data.scan import scan_catalog
from advstyle.data_pipeline import load_catalog
from advstyle.settings import resolve_settings
from advstyle.tasks.classification.mirroring import find_mirrored_labels
from advstyle.tasks.segmentation.augment import make_paired_augment
from advstyle.training import run
from advstyle.training.selection import select_flip

SETTINGS = {"backbone": "test_resnet", "weights": "random", "image_size": 32, "precision": "float32"}
SETTINGS |= {"method": "none", "steps": 2, "batch_size": 4}


def make_arrow(rng, quarter_turns):
    rows, columns = np.mgrid[:32, :32]
    row, column = rng.integers(7, 25, 2)
    pixels = rng.normal(100, 8, (32, 32, 3))
    pixels[(abs(rows - row) < (columns - column + 6) / 2) & (columns < column + 6)] += 100
    return np.ascontiguousarray(np.rot90(pixels, quarter_turns)).astype(np.uint8)


def write_arrows(directory, turns_by_class):
    rng = np.random.default_rng(0)
    for (name, quarter_turns), index in itertools.product(turns_by_class.items(), range(24)):
        (directory / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_arrow(rng, quarter_turns)).save(directory / name / f"clip{index // 4}_{index}.png")
    return directory


@pytest.mark.parametrize(
    ("turns", "expected"), [((0, 2), (0, 1)), ((1, 0, 3, 2), (1, 3)), ((1, 3), None), ((0, 1), None)]
)
def test_find_mirrored_labels_detects_only_exchanged_classes(turns, expected):
    rng = np.random.default_rng(0)
    labels = np.arange(len(turns)).repeat(25)
    pixels = np.stack([make_arrow(rng, turns[label]) for label in labels])
    assert find_mirrored_labels(pixels.__getitem__, labels, np.arange(len(labels))) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("turns_by_class", "recipe", "expected"),
    [
        ({"a": 0, "b": 2}, "default", "paper-no-flip"),
        ({"a": 0, "b": 2}, "paper", "paper"),
        ({"a": 1, "b": 3}, "default", "paper"),
        ({"turn_left": 1, "turn_right": 3}, "quick", "paper-no-flip"),
    ],
)
def test_train_stores_and_reports_the_flip_decision(tmp_path, turns_by_class, recipe, expected):
    data = write_arrows(tmp_path / "data", turns_by_class)
    result = advstyle.train(data, out=tmp_path / "run", recipe=recipe, **SETTINGS)
    assert result["settings"]["augment"] == expected
    assert any("flip" in warning for warning in result["warnings"]) == (expected != "paper")
    assert advstyle.train(data, out=tmp_path / "run", recipe=recipe, **SETTINGS) == result


@pytest.mark.slow
def test_resume_keeps_the_stored_flip_and_split(tmp_path, monkeypatch):
    data = write_arrows(tmp_path / "data", {"left": 0, "right": 2})

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:  # as a release that neither detects mirrored classes nor clusters images
        patch.setattr(run, "select_flip", lambda settings, *_: (settings, []))
        patch.setattr(split, "cluster_related_images", lambda catalog, scan, train: (scan.digests, 0))
        patch.setattr(run, "score_split", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            advstyle.train(data, out=tmp_path / "run", checkpoint_seconds=0, **SETTINGS)
    stored = json.loads((tmp_path / "run/run.json").read_text())
    result = advstyle.train(data, out=tmp_path / "run", **SETTINGS)
    assert result["settings"]["augment"] == "paper"
    assert result["data"]["split"] == stored["data"]["split"]
    assert result["data"]["split"]["hash"] != split.make_split(scan_catalog(load_catalog(data)), []).description["hash"]


@pytest.mark.parametrize(
    ("second_level", "shuffled", "expected"),
    [(200, False, "flip-style-no-flip"), (90, False, "flip-style"), (200, True, "flip-style")],
)
def test_segmentation_disables_flip_for_classes_that_differ_only_in_side(tmp_path, second_level, shuffled, expected):
    rng = np.random.default_rng(0)
    masks = np.zeros((12, 32, 32), np.uint8)
    masks[:, 8:24, 4:12] = 1
    masks[:, 8:24, 20:28] = 2
    if shuffled:
        masks[::2] = masks[::2, :, ::-1]
    images = (np.array([20, 200, second_level])[masks, None] + rng.integers(0, 9, (12, 32, 32, 3))).astype(np.uint8)
    for name, arrays in (("images", images), ("masks", masks)):
        (tmp_path / name).mkdir()
        for index, array in enumerate(arrays):
            Image.fromarray(array).save(tmp_path / name / f"{index:02}.png")
    catalog = load_catalog(tmp_path, "segmentation")
    settings, _ = select_flip(resolve_settings(task="segmentation"), catalog, np.arange(12), images.__getitem__, None)
    assert settings.augment == expected


@pytest.mark.parametrize("name", ["flip", "paper", "crop", "crop-zoom", "crop-jitter"])
def test_no_flip_variants_never_mirror(name):
    images = torch.linspace(0.2, 0.6, 16).expand(64, 3, 16, 16)

    def count_mirrored(outputs):
        return int((outputs[:, 0, 8, 0] > outputs[:, 0, 8, -1]).sum())

    assert count_mirrored(AUGMENTS[f"{name}-no-flip"](images)) == 0
    assert count_mirrored(AUGMENTS[name](images)) > 16


def test_no_flip_style_leaves_masks_unchanged():
    masks = torch.randint(3, (8, 16, 16))
    assert torch.equal(make_paired_augment("flip-style-no-flip")(torch.rand(8, 3, 16, 16), masks)[1], masks)


def test_clamped_grid_equals_border_padding():
    images = torch.rand(2, 3, 9, 14)
    grid = 3 * torch.rand(2, 9, 14, 2) - 1.5
    expected = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    torch.testing.assert_close(geometry.sample_clamped_grid(images, grid), expected)
