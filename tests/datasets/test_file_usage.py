"""Every file below the data path is used or reported, and none is read as something else."""

import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from advstyle import InputError, check
from advstyle.data.scan import scan_catalog
from advstyle.data.split import make_split
from advstyle.data.walk import find_images
from advstyle.data_pipeline import load_catalog
from advstyle.tasks.segmentation.masks import read_labels
from tests.data.samples import encode_image, make_pixels, write_image_tree, write_images

LABELS = {f"cam{camera}/{index}.png": ("good", "dent")[index] for camera in (1, 2) for index in range(2)}


def write_file(path, content=b"x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_mask(path, rows, value=255):
    mask = np.zeros((6, 8), np.uint8)
    mask[rows] = value
    write_file(path, encode_image(mask))


@pytest.mark.parametrize(
    ("name", "content", "file_type"),
    [
        ("clip.MP4", b"x", ".mp4"),
        ("all.zip", b"x", ".zip"),
        ("scan.nii.gz", b"x", ".nii.gz"),
        ("IM0001", bytes(128) + b"DICM", "DICOM"),
        ("1.2.840.7", bytes(128) + b"DICM", "DICOM"),
        ("LICENSE", b"x", "with no extension"),
    ],
)
def test_unused_file_is_reported_by_type(tmp_path, capsys, name, content, file_type):
    write_file(write_image_tree(tmp_path, "good dent") / "jam" / name, content)
    expected = f"Left out 1 file: 1 {file_type} (jam/{name}). No file is used in jam/."
    assert load_catalog(tmp_path).warnings == (expected,)
    assert len(find_images(tmp_path)) == 4
    assert expected in " ".join(capsys.readouterr().err.split())


def test_check_reports_empty_class_directory(tmp_path):
    (write_image_tree(tmp_path, "good dent") / "jam").mkdir()
    report = str(check(tmp_path))
    assert "No file is used in jam/" in report and "No problems found" not in report


def test_load_error_names_unsupported_files(tmp_path):
    write_file(tmp_path / "good/a.avi")
    with pytest.raises(InputError, match=r"1 \.avi \(good/a\.avi\)"):
        load_catalog(tmp_path)


def test_images_listed_through_symlink_count_as_used(tmp_path):
    data = write_image_tree(tmp_path / "data", "cam1 cam2")
    (tmp_path / "alias").symlink_to(data)
    rows = [f"{tmp_path}/alias/{name},{label}" for name, label in LABELS.items()]
    write_file(data / "manifest.csv", "\n".join(["path,label", *rows]))
    assert load_catalog(data).warnings == ()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.json", json.dumps(LABELS)),
        ("export.json", json.dumps(LABELS)),
        ("cam1/labels.json", json.dumps({"0": "good", "1": "dent"})),
        ("ground_truth.xls", b"\xd0\xcf"),
        ("labels.txt", "\n".join(f"{name} {label}" for name, label in LABELS.items())),
        ("labels.csv", "path,label\n" + "\n".join(map(",".join, LABELS.items()))),
        ("labels.csv", ("path,label\n" + "\n".join(map(",".join, LABELS.items()))).encode("utf-16")),
    ],
)
def test_unread_label_table_is_rejected(tmp_path, name, content):
    write_file(write_image_tree(tmp_path, "cam1 cam2") / name, content)
    with pytest.raises(InputError, match=name):
        load_catalog(tmp_path)
    assert load_catalog(tmp_path, label_column="none").classes == ["cam1", "cam2"]


def test_workbook_that_lists_images_is_rejected(tmp_path):
    with zipfile.ZipFile(write_image_tree(tmp_path, "cam1 cam2") / "inspection.xlsx", "w") as archive:
        archive.writestr("xl/sharedStrings.xml", "".join(f"<si><t>{name}</t></si>" for name in LABELS))
    with pytest.raises(InputError, match=r"inspection\.xlsx"):
        load_catalog(tmp_path)


@pytest.mark.parametrize("name", ["labels.json", "labels.txt", "config.json"])
def test_class_name_list_is_not_a_label_table(tmp_path, name):
    write_file(write_image_tree(tmp_path, "cat dog") / name, json.dumps({"0": "cat", "1": "dog"}))
    catalog = load_catalog(tmp_path)
    assert catalog.classes == ["cat", "dog"] and name in catalog.warnings[0]


@pytest.mark.parametrize(
    ("directories", "expected"), [("no no_label yes", "no yes"), ("no_label with_label", "no_label with_label")]
)
def test_no_label_is_a_class_only_beside_its_opposite(tmp_path, directories, expected):
    assert load_catalog(write_image_tree(tmp_path, directories)).classes == expected.split()


@pytest.mark.parametrize("pattern", ["{label}/{label}{clip}", "{label}/clip_{clip}", "site/{label}/video{clip}"])
def test_clips_stay_on_one_side_of_validation(tmp_path, pattern):
    clips = [pattern.format(label=label, clip=clip) for label in ("good", "jam") for clip in range(5)]
    catalog = load_catalog(write_image_tree(tmp_path, " ".join(clips), count=4))
    assert catalog.classes == ["good", "jam"] and len(catalog.groups.names) == 10
    split = make_split(scan_catalog(catalog), catalog.domain_names, 0)
    assert len(split.val) and set(catalog.groups.index[split.val]).isdisjoint(catalog.groups.index[split.train])


def test_domains_with_one_class_each_are_not_classes(tmp_path):
    assert load_catalog(write_image_tree(tmp_path, "site1/good site2/dent")).classes == ["dent", "good"]


def test_mask_suffixes_become_classes(tmp_path):
    write_images(tmp_path, ["images/a.png", "images/b.png"])
    write_mask(tmp_path / "masks/a_dent.png", slice(0, 2))
    write_mask(tmp_path / "masks/a_rust.png", slice(4, 6))
    write_mask(tmp_path / "masks/b_rust.png", slice(0, 3))
    catalog = load_catalog(tmp_path, "segmentation")
    assert catalog.classes == ["background", "dent", "rust"] and len(catalog.warnings) == 1
    actual = [labels[:, 0].tolist() for labels in read_labels(catalog, catalog.classes)]
    assert actual == [[1, 1, 0, 0, 2, 2], [2, 2, 2, 0, 0, 0]]


def test_masks_of_two_annotators_are_rejected(tmp_path):
    write_images(tmp_path, ["images/a.png"])
    write_mask(tmp_path / "masks/a_alice.png", slice(0, 3))
    write_mask(tmp_path / "masks/a_bob.png", slice(0, 4))
    with pytest.raises(InputError, match="mostly the same pixels"):
        check(tmp_path, task="segmentation")


@pytest.mark.parametrize("labels", [[-1, 1, 1], [-1, 0, 1], [-2, -1, 0]])
def test_parquet_keeps_negative_labels_and_domains(tmp_path, labels):
    images = [encode_image(make_pixels(index)) for index in range(3)]
    pq.write_table(pa.table({"image": images, "label": labels, "domain": [-30, 0, 30]}), tmp_path / "a.parquet")
    catalog = load_catalog(tmp_path / "a.parquet")
    assert [int(catalog.classes[index]) for index in catalog.label] == labels
    assert catalog.domain_names == ["-30", "0", "30"]


@pytest.mark.parametrize("empty_outline", [[[]], [[1, 1, 2, 2]], {"size": [6, 8], "counts": []}])
@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
def test_coco_with_empty_outline_background_category_and_panoptic_file(tmp_path, empty_outline):
    pytest.importorskip("pycocotools")
    write_images(tmp_path, ["train2017/a.png", "panoptic_train2017/a.png"])
    shapes = [[[0, 0, 8, 0, 8, 2, 0, 2]], empty_outline]
    content = {
        "images": [{"id": 1, "file_name": "a.png", "height": 6, "width": 8}],
        "categories": [{"id": 0, "name": "_background_"}, {"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 4, 8, 2], "segmentation": s} for s in shapes],
    }
    write_file(tmp_path / "annotations/instances_train2017.json", json.dumps(content))
    panoptic = content | {"annotations": [{"image_id": 1, "file_name": "a.png", "segments_info": []}]}
    write_file(tmp_path / "annotations/panoptic_train2017.json", json.dumps(panoptic))
    catalog = load_catalog(tmp_path, "segmentation")
    assert catalog.classes == ["background", "cat"] and catalog.names == ["train2017/a.png"]
    assert next(read_labels(catalog, catalog.classes))[:, 0].tolist() == [1, 1, 0, 0, 255, 255]
    assert "panoptic_train2017.json" in catalog.warnings[-1]


@pytest.mark.parametrize("prefix", ["/data/upload/3/", "/data/local-files/?d=", "s3://bucket/", "C:\\export\\"])
def test_paths_from_another_machine_match_by_their_ends(tmp_path, prefix):
    rows = [f"{prefix}{name},{label}" for name, label in LABELS.items()]
    write_file(write_image_tree(tmp_path, "cam1 cam2") / "manifest.csv", "\n".join(["path,label", *rows]))
    assert load_catalog(tmp_path).names == list(LABELS)


def test_missing_test_image_does_not_match_training_image(tmp_path):
    write_file(
        write_image_tree(tmp_path, "train") / "manifest.csv", "path,label\n/server/test/0.png,a\n/server/test/1.png,b"
    )
    with pytest.raises(InputError, match="Cannot find the images"):
        load_catalog(tmp_path)
