"""Competition datasets: a table of IDs beside an image directory."""

import numpy as np
import pytest
from PIL import Image

import advstyle
from advstyle.data_pipeline import load_catalog
from advstyle.errors import InputError
from tests.tiny import TINY

IMAGE_COUNT = 24


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(list(str(path).encode())).integers(0, 256, (8, 8, 3), np.uint8)).save(path)


def write_table(path, header, row, count=IMAGE_COUNT):
    path.write_text("\n".join([header, *(",".join(map(str, row(number))) for number in range(count))]))


@pytest.fixture
def write_dataset(tmp_path):
    def write_files(header, row, name="{}.png"):
        for number in range(IMAGE_COUNT):
            write_image(tmp_path / "parts" / "train_images" / name.format(number))
        write_table(tmp_path / "parts" / "train.csv", header, row)
        return tmp_path / "parts"

    return write_files


def get_labels_by_name(catalog):
    return {
        name.split("/")[-1]: catalog.classes[index] for name, index in zip(catalog.names, catalog.label, strict=True)
    }


@pytest.mark.parametrize(("id_format", "name"), [("{}", "{:04}.png"), ("{}.0", "{}.png"), ("a{}.dcm", "a{}.png")])
def test_locate_resolves_reformatted_ids(write_dataset, id_format, name):
    actual = get_labels_by_name(load_catalog(write_dataset("id,label", lambda n: [id_format.format(n), n % 3], name)))
    assert actual == {name.format(number): str(number % 3) for number in range(IMAGE_COUNT)}


def test_path_column_prefers_image_id_over_row_id(write_dataset):
    actual = get_labels_by_name(
        load_catalog(write_dataset("id,photo_id,label", lambda n: [n, IMAGE_COUNT - 1 - n, int(n < 8)]))
    )
    assert (actual["0.png"], actual["23.png"]) == ("0", "1")


def test_manifest_joins_separate_label_file(write_dataset):
    directory = write_dataset("id,line,lot", lambda n: [n, "AB"[n // 12], n // 4])
    write_table(directory / "train_labels.csv", "id,label", lambda n: [IMAGE_COUNT - 1 - n, "xy"[n % 2]])
    catalog = load_catalog(directory, domain_column="line")
    assert get_labels_by_name(catalog) == {f"{number}.png": "yx"[number % 2] for number in range(IMAGE_COUNT)}
    assert catalog.domain_names == ["A", "B"] and len(catalog.groups.names) == 6


def test_manifest_drops_unlabeled_test_table(write_dataset):
    directory = write_dataset("id,label,line", lambda n: [n, n % 2, "AB"[n // 12]])
    write_table(directory / "test.csv", "id,label,line", lambda n: [100 + n, "", ""], 5)
    assert len(load_catalog(directory, domain_column="line")) == IMAGE_COUNT


def test_manifest_warns_about_constant_test_labels(write_dataset):
    directory = write_dataset("id,label", lambda n: [n, n % 2])
    write_table(directory / "test.csv", "id,label", lambda n: [100 + n, 0], 3)
    for number in range(3):
        write_image(directory / "test_images" / f"{100 + number}.png")
    assert any("placeholder" in warning for warning in load_catalog(directory).warnings)


@pytest.mark.parametrize("header", ["id,class,target", "id,category,is_defect"])
def test_manifest_warns_about_alternative_label_column(write_dataset, header):
    catalog = load_catalog(write_dataset(header, lambda n: [n, ("screw", "nut")[n % 2], int(n % 6 == 0)]))
    assert any(f"`label_column={header.split(',')[2]!r}`" in warning for warning in catalog.warnings)


def test_group_column_skips_unique_ids(write_dataset):
    assert (
        load_catalog(write_dataset("id,label,Lot No.,PatientID", lambda n: [n, n % 2, n // 4, n])).groups.column
        == "Lot No."
    )


def test_boolean_labels_merge_with_zero_and_one(write_dataset):
    actual = get_labels_by_name(
        load_catalog(write_dataset("id,label", lambda n: [n, ("True", "False", "1", "0")[n % 4]]))
    )
    assert [actual[f"{number}.png"] for number in range(4)] == ["True", "False", "True", "False"]


def test_manifest_rejects_regression_targets(write_dataset):
    with pytest.raises(InputError, match="Regression"):
        load_catalog(write_dataset("id,label", lambda n: [n, round(0.11 + n / 37, 3)]))


@pytest.mark.slow
def test_evaluate_reuses_training_column_options(write_dataset, tmp_path):
    directory = write_dataset("id,verdict,line,shift", lambda n: [n, n % 2, "AB"[n // 12], n % 5])
    result = advstyle.train(directory, "A", out=tmp_path / "run", label_column="verdict", domain_column="line", **TINY)
    assert advstyle.evaluate(tmp_path / "run", directory)["target_pooled"] == result["target_pooled"]
    write_table(directory / "train.csv", "id,verdict,shift", lambda n: [n, n % 2, n % 5])
    assert list(advstyle.evaluate(tmp_path / "run", directory)["accuracy"]) == ["parts"]


def test_load_catalog_excludes_mask_files(tmp_path):
    for name in ("a/x (1)", "a/x (1)_mask", "a/x (1)_mask_1", "b/y", "b/y_mask", "b/face_mask"):
        write_image(tmp_path / f"{name}.png")
    catalog = load_catalog(tmp_path)
    assert catalog.names == ["a/x (1).png", "b/face_mask.png", "b/y.png"] and "3 .png" in catalog.warnings[0]


def test_check_rejects_single_training_class(tmp_path):
    for name in ("train/good/0", "train/good/1", "test/good/0", "test/crack/0"):
        write_image(tmp_path / f"{name}.png")
    assert not advstyle.check(tmp_path).ok
