import zipfile

import pytest

from advstyle.data_pipeline import load_catalog
from advstyle.errors import InputError
from tests.data.samples import encode_image, get_catalog_rows, make_pixels, write_image_tree, write_images


@pytest.mark.parametrize(
    ("levels", "name", "expected"),
    [
        (("a b", "cat dog"), "b/dog/0.png", ("b", "dog", "")),
        (("a", "cat dog"), "a/dog/0.png", ("a", "dog", "")),
        (("cat dog",), "dog/0.png", ("data", "dog", "")),
        (("Train Valid test", "cat dog"), "Valid/dog/0.png", ("data", "dog", "val")),
        (("train test", "a b", "cat dog"), "test/b/dog/0.png", ("b", "dog", "test")),
        (("a b", "train val", "cat dog"), "b/val/dog/0.png", ("b", "dog", "val")),
        (("cat dog", "train val"), "dog/val/0.png", ("data", "dog", "val")),
        (("images", "a b", "cat dog"), "images/b/dog/0.png", ("b", "dog", "")),
        (("a b", "cat dog", "monday"), "b/dog/monday/0.png", ("b", "dog", "")),
        (("a b", "car test train"), "b/train/0.png", ("b", "train", "")),
        (("a b", "images", "cat dog"), "b/images/dog/0.png", ("b", "dog", "")),
        (("train val", "cat dog", "Images"), "val/dog/Images/0.png", ("data", "dog", "val")),
        (("train_images test_images", "cat dog"), "test_images/dog/0.png", ("data", "dog", "test")),
        (("seg_train seg_test", "cat dog"), "seg_test/dog/0.png", ("data", "dog", "test")),
        (("train", "train", "cat dog"), "train/train/dog/0.png", ("data", "dog", "train")),
        (("train holdout", "cat dog"), "holdout/dog/0.png", ("data", "dog", "test")),
        (("test1 test2", "cat dog"), "test2/dog/0.png", ("test2", "dog", "")),
        (("bullet_train test_tube",), "test_tube/0.png", ("data", "test_tube", "")),
        (("mask no_mask",), "mask/0.png", ("data", "mask", "")),
        (("image table text",), "image/0.png", ("data", "image", "")),
        (("train val", "car train"), "val/train/0.png", ("data", "train", "val")),
    ],
)
def test_supported_layouts_are_read(tmp_path, levels, name, expected):
    catalog = load_catalog(write_image_tree(tmp_path / "data", *levels))
    assert get_catalog_rows(catalog)[name] == expected and catalog.name == "data" and not catalog.warnings
    assert len(catalog) == len(list(tmp_path.rglob("*.png"))) and (catalog.camera == -1).all()


def test_system_files_are_ignored(tmp_path):
    clean = get_catalog_rows(load_catalog(write_image_tree(tmp_path, "a b", "cat dog")))
    write_images(tmp_path, ["__MACOSX/a/cat/0.png", "a/.ipynb_checkpoints/0.png", "a/cat/._0.png", "a/cat/Thumbs.db"])
    (tmp_path / "a/empty").mkdir()
    (tmp_path / "predictions.csv").write_text("path,label\na/cat/0.png,dog\n")
    (tmp_path / "predictions.txt").write_text("a/cat/0.png 1\n")
    assert get_catalog_rows(load_catalog(tmp_path)) == clean


def test_results_table_is_ignored_only_if_it_holds_predictions(tmp_path):
    write_images(tmp_path, ["cam1/0.png", "cam1/1.png", "cam2/2.png", "cam2/3.png"])
    rows = "0.png,ok\n1.png,dent\n2.png,ok\n3.png,dent\n"
    (tmp_path / "results.csv").write_text(f"file,prediction\n{rows}")
    assert list(load_catalog(tmp_path).classes) == ["cam1", "cam2"]
    (tmp_path / "results.csv").unlink()
    with zipfile.ZipFile(tmp_path / "results.xlsx", "w") as workbook:
        workbook.writestr("xl/sharedStrings.xml", f"<t>file,verdict\n{rows}</t>")
    with pytest.raises(InputError, match="appears to hold the labels"):
        load_catalog(tmp_path)


def test_missing_class_does_not_shift_labels(tmp_path):
    catalog = load_catalog(write_images(tmp_path, ["a/ant/0.png", "a/bee/0.png", "a/cat/0.png", "b/cat/0.png"]))
    assert catalog.classes == ["ant", "bee", "cat"] and catalog.label.tolist() == [0, 1, 2, 2]


def test_spellings_merge_only_across_domains(tmp_path):
    names = ["a/dog/0.png", "a/dog/1.png", "b/Dog/0.png", "a/caf\u00e9/0.png", "b/cafe\u0301/0.png"]
    assert load_catalog(write_images(tmp_path / "x", names)).classes == ["caf\u00e9", "dog"]
    assert load_catalog(write_image_tree(tmp_path / "y", "A a 10 2")).classes == ["2", "10", "A", "a"]


def test_misplaced_images_are_reported(tmp_path):
    catalog = load_catalog(write_images(write_image_tree(tmp_path, "a b", "cat dog"), ["cover.png", "a/preview.png"]))
    assert len(catalog) == 8 and "cover.png, a/preview.png" in catalog.warnings[0]


def test_unlabeled_test_directory_is_not_class(tmp_path):
    catalog = load_catalog(write_images(write_image_tree(tmp_path, "train", "cat dog"), ["test/0.png"]))
    assert catalog.classes == ["cat", "dog"] and "test/0.png" in catalog.warnings[0]


def test_office_home_layouts_are_read(tmp_path):
    names = [f"{domain}/{label}/1.jpg" for domain in ("Art", "Real World") for label in ("Alarm_Clock", "TV")]
    assert load_catalog(write_images(tmp_path / "office_home", names)).domain_names == ["Art", "Real World"]
    dassl = load_catalog(write_image_tree(tmp_path / "office_home_dg", "art real_world", "train val", "Alarm_Clock TV"))
    assert get_catalog_rows(dassl)["real_world/val/TV/0.png"] == ("real_world", "TV", "val")


def test_vlcs_layouts_have_same_classes(tmp_path):
    bed = load_catalog(
        write_image_tree(tmp_path / "a", "Caltech101 LabelMe SUN09 VOC2007", "bird car chair dog person", count=1)
    )
    dassl = load_catalog(
        write_image_tree(tmp_path / "b", "CALTECH LABELME PASCAL SUN", "train crossval test full", "0 1 2 3 4", count=1)
    )
    assert dassl.classes == bed.classes and len(dassl) == 60 and "CALTECH/full/" in dassl.warnings[0]
    assert get_catalog_rows(dassl)["SUN/crossval/3/0.png"] == ("SUN", "dog", "val")


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "no images"), (["0.png"], "no class directories"), (["a/0.png", "b/cat/0.png"], "Cannot tell")],
)
def test_unsupported_layout_error_describes_expected(tmp_path, names, message):
    with pytest.raises(InputError, match=f"{message}.*domain/class/image"):
        load_catalog(write_images(tmp_path, names))


def test_invalid_arguments_are_rejected(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        load_catalog(tmp_path / "gone")
    with pytest.raises(InputError, match="unpacked"):
        load_catalog(write_images(tmp_path, ["data.zip"]) / "data.zip")
    with pytest.raises(InputError, match="Did you mean 'classification'"):
        load_catalog(tmp_path, task="clasification")


@pytest.mark.parametrize(
    "directories",
    [
        "images masks",
        "JPEGImages SegmentationClass",
        "train_images test_images",
        "train_images train_masks",
        "img_1 img_2",
    ],
)
def test_directories_without_class_names_are_rejected(tmp_path, directories):
    with pytest.raises(InputError, match="no class directories"):
        load_catalog(write_image_tree(tmp_path, directories))


def test_masks_and_unlabeled_images_are_excluded(tmp_path):
    (write_image_tree(tmp_path, "cat dog masks unlabeled", count=1) / "masks/0.png").write_bytes(
        encode_image(make_pixels(0) // 128 * 255)
    )
    catalog = load_catalog(tmp_path)
    assert catalog.classes == ["cat", "dog"] and "masks/0.png, unlabeled/0.png" in catalog.warnings[0]


def test_spellings_merge_across_splits(tmp_path):
    assert load_catalog(write_images(tmp_path, ["train/dog/0.png", "train/dog/1.png", "val/Dog/0.png"])).classes == [
        "dog"
    ]


def test_table_beside_class_directories_provides_groups(tmp_path):
    (write_image_tree(tmp_path, "a b", "cat dog", count=1) / "metadata.csv").write_text(
        "file_name,patient\nb/cat/0.png,7\na/cat/0.png,8\na/dog/0.png,8"
    )
    catalog = load_catalog(tmp_path)
    assert catalog.domain_names == ["a", "b"] and catalog.groups.index.tolist() == [1, 1, 0, -1]


@pytest.mark.parametrize(
    "levels",
    [("Caltech101 LabelMe SUN09 VOC2007", "bird car chair dog person"), ("CALTECH LABELME PASCAL SUN", "0 1 2 3 4")],
)
def test_vlcs_loads_without_its_truncated_jpeg(tmp_path, levels):
    *_, last = sorted(write_image_tree(tmp_path, *levels, count=1).rglob("*.png"))
    last.with_name("cut.jpg").write_bytes(encode_image(make_pixels(0, (64, 64)), "JPEG")[:-200])
    catalog = load_catalog(tmp_path)
    assert len(catalog) == 20 and "cut.jpg, which is damaged" in catalog.warnings[0]
