import shutil

import pytest

from advstyle.data_pipeline import load_catalog, prepare_dataset
from advstyle.errors import InputError
from advstyle.settings import resolve_settings
from tests.data.samples import write_image_tree, write_images


@pytest.fixture
def get_warnings(tmp_path):
    def run(*sources):
        with prepare_dataset(
            load_catalog(tmp_path), sources, resolve_settings(recipe="paper", image_size=8)
        ) as dataset:
            return dataset.warnings

    return run


def test_prepare_dataset_has_no_warnings_for_clean_data(tmp_path, get_warnings):
    write_image_tree(tmp_path, "a b", "cat dog")
    assert get_warnings("a") == []


@pytest.mark.parametrize(
    ("copy_name", "cause"),
    [
        ("b/train/cat/x.png", "more than one domain"),
        ("a/val/cat/x.png", "more than one split"),
        ("a/train/dog/x.png", "more than one label"),
    ],
)
def test_prepare_dataset_reports_identical_images(tmp_path, get_warnings, copy_name, cause):
    write_image_tree(tmp_path, "a b", "train val", "cat dog")
    shutil.copy(tmp_path / "a/train/cat/0.png", tmp_path / copy_name)
    (warning,) = get_warnings("a")
    assert cause in warning
    assert f"a/train/cat/0.png = {copy_name}" in warning


def test_prepare_dataset_reports_class_without_training_images(tmp_path, get_warnings):
    write_images(write_image_tree(tmp_path, "a b", "cat dog"), ["b/fox/0.png"])
    missing, untrained = get_warnings("a")
    assert "a has no fox" in missing
    assert untrained.startswith("No training image")
    assert "fox" in untrained


def test_prepare_dataset_rejects_single_class(tmp_path, get_warnings):
    write_image_tree(tmp_path, "cat")
    with pytest.raises(InputError, match="two or more"):
        get_warnings()
