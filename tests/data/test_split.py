import json
import shutil

import numpy as np
import pytest

from advstyle.data.decode import decode_to_array
from advstyle.data.scan import scan_catalog
from advstyle.data.split import make_split
from advstyle.data_pipeline import load_catalog
from advstyle.errors import InputError
from tests.data.samples import encode_image, make_pixels, write_image_tree, write_images


def get_names(catalog, indices):
    return {catalog.names[index] for index in indices}


def test_make_split_samples_10_percent_per_source_class(tmp_path):
    catalog = load_catalog(write_image_tree(tmp_path, "a b c", "cat dog", count=20))
    split = make_split(scan_catalog(catalog), ["a"])
    assert np.bincount(catalog.label[split.val]).tolist() == [2, 2]
    assert sorted([*split.train, *split.val]) == list(range(40))
    assert {name: len(indices) for name, indices in split.targets.items()} == {"b": 40, "c": 40}
    assert json.loads(json.dumps(split.description))["method"] == "stratified"
    assert make_split(scan_catalog(catalog), ["a"]).description == split.description
    assert make_split(scan_catalog(catalog), ["a"], seed=1).description["hash"] != split.description["hash"]
    assert set(make_split(scan_catalog(catalog), ["b", "a", "a"]).val) == {
        *split.val,
        *make_split(scan_catalog(catalog), ["b"]).val,
    }


def test_tiny_classes_keep_a_training_image(tmp_path):
    catalog = load_catalog(write_images(tmp_path, ["one/0.png", "two/0.png", "two/1.png"]))
    split = make_split(scan_catalog(catalog), [])
    assert catalog.label[split.train].tolist() == [0, 1]
    assert catalog.label[split.val].tolist() == [1]
    assert split.targets == {}


def test_make_split_uses_predefined_splits(tmp_path):
    catalog = load_catalog(write_image_tree(tmp_path, "a b", "train val test", "cat dog"))
    split = make_split(scan_catalog(catalog), ["a"])
    for indices, directory in ((split.train, "a/train"), (split.val, "a/val"), (split.source_test, "a/test")):
        assert get_names(catalog, indices) == {name for name in catalog.names if name.startswith(directory)}
    assert len(split.targets["b"]) == 12
    assert split.description["method"] == "given"


def test_validation_is_sampled_only_from_train(tmp_path):
    catalog = load_catalog(write_image_tree(tmp_path, "train test", "cat dog", count=5))
    split = make_split(scan_catalog(catalog), [])
    assert catalog.split[split.val].tolist() == ["train"] * 2
    assert len(split.source_test) == 10


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_identical_images_are_in_one_split(tmp_path, seed):
    write_image_tree(tmp_path, "a b", "cat dog", count=12)
    for index in range(12):  # the same pixels in other bytes
        (tmp_path / f"a/cat/{index}.bmp").write_bytes(encode_image(make_pixels(f"a/cat/{index}.png"), "BMP"))
    for index in range(6):
        shutil.copy(tmp_path / f"a/dog/{index}.png", tmp_path / f"b/cat/copy{index}.png")
    catalog = load_catalog(tmp_path)
    split = make_split(scan_catalog(catalog), ["a", "b"], seed)
    train, val = (
        {decode_to_array(s, None).tobytes() for s in catalog.iter_sources(part)} for part in (split.train, split.val)
    )
    assert val
    assert not train & val
    assert len(split.train) + len(split.val) == len(catalog)


def test_make_split_rejects_invalid_sources(tmp_path):
    catalog = load_catalog(write_images(tmp_path, ["photo/cat/0.png", "photo/dog/0.png", "sketch/test/cat/0.png"]))
    with pytest.raises(InputError, match="Did you mean 'photo'"):
        make_split(scan_catalog(catalog), ["foto"])
    with pytest.raises(InputError, match="`source`: photo, sketch"):
        make_split(scan_catalog(catalog), [])
    with pytest.raises(InputError, match="no labelled training images"):
        make_split(scan_catalog(catalog), ["sketch"])
