import numpy as np
from PIL import Image

import advstyle
from advstyle.data.similarity import group_copies
from tests.data.samples import make_pixels


def make_scene(seed):
    return Image.fromarray(make_pixels(seed, (6, 6))).resize((96, 96), Image.Resampling.BICUBIC)


def test_check_reports_resized_and_recompressed_copies(tmp_path):
    for directory in ("a/train/cat", "a/train/dog", "a/val/cat", "a/val/dog", "b/train/cat", "b/train/dog"):
        (tmp_path / directory).mkdir(parents=True)
        make_scene(directory).save(tmp_path / directory / "0.png")
    assert not advstyle.check(tmp_path).findings
    make_scene("a/train/cat").resize((50, 40)).save(tmp_path / "b/train/cat/small.png")
    make_scene("a/train/dog").save(tmp_path / "a/val/dog/rough.jpg", quality=40)
    assert {finding.kind: finding.cases for finding in advstyle.check(tmp_path).findings} == {
        "near-duplicate-across-domains": ["a/train/cat/0.png ~ b/train/cat/small.png"],
        "near-duplicate-across-splits": ["a/train/dog/0.png ~ a/val/dog/rough.jpg"],
    }


def test_group_copies_detects_copies_among_similar_images():
    rng = np.random.default_rng(0)
    originals = rng.integers(50, 200, 256) + rng.normal(0, 2, (3000, 256))
    copied = np.repeat(np.arange(50), 2)
    points = np.vstack([originals, originals[copied] + rng.normal(0, 0.3, (100, 256))])
    first = group_copies(np.rint(points).astype(np.uint8))
    assert np.array_equal(first[:3000], np.arange(3000))
    assert np.mean(first[3000:] == copied) > 0.9


def test_uniform_images_are_not_copies():
    assert group_copies(np.array([[200] * 256, [201] * 256], np.uint8)).tolist() == [0, 1]
    assert group_copies(np.zeros((1, 256), np.uint8)).tolist() == [0]
