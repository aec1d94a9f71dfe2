import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from advstyle import InputError, check
from advstyle.data.scan import scan_catalog
from advstyle.data.split import make_split
from advstyle.data_pipeline import load_catalog
from advstyle.tasks.segmentation.mask_files import read_mask
from advstyle.tasks.segmentation.masks import open_masks
from tests.tasks.synthetic import save


def write(root, pairs, values=(0, 1)):
    rng = np.random.default_rng(0)
    for image, mask in pairs:
        save(root / image, rng.integers(256, size=(1, len(values), 3), dtype=np.uint8))
        save(root / mask, np.uint8([values]))
    return root


def labels(catalog, width):
    return open_masks(catalog, catalog.classes, (1, width)).read([0])[0, 0].tolist()


def test_camvid_domains_come_from_frame_names(tmp_path):
    names = [("train", "0001TP_1"), ("train", "0006R0_1"), ("val", "0016E5_1"), ("test", "0001TP_2"), ("test", "Seq05")]
    write(tmp_path, [(f"{s}/{name}.webp", f"{s}annot/{name}.png") for s, name in names], (0, 10, 11))
    catalog = load_catalog(tmp_path, "segmentation")
    counts = make_split(scan_catalog(catalog), ["day"]).description["counts"]
    assert counts == {"train": 1, "val": 1, "source_test": 1, "targets": {"dusk": 2}}
    assert labels(catalog, 3) == [0, 10, 255] and catalog.classes[10] == "bicyclist"


def test_gta5_is_scored_on_cityscapes_val(tmp_path):
    ids = (0, 7, 8, 9, 17, 19, 28, 29, 33, 34)
    write(tmp_path / "GTA5", [(f"images/{n:05}.png", f"labels/{n:05}.png") for n in range(3)], ids)
    for split in ("train", "val", "test"):
        pairs = [
            (f"leftImg8bit/{split}/a/a_1_leftImg8bit.png", f"gtFine/{split}/a/a_1_gtFine_{variant}.png")
            for variant in ("labelIds", "color")
        ]
        write(tmp_path / "cityscapes", pairs, ids)
    report = check(tmp_path, task="segmentation")
    catalog = report.catalog
    [target] = make_split(scan_catalog(catalog), ["GTA5"]).targets["cityscapes"]
    assert report.ok and len(catalog) == 5 and catalog.names[target].startswith("cityscapes/leftImg8bit/val")
    assert labels(catalog, 10) == [255, 0, 1, 255, 5, 6, 15, 255, 18, 255] and len(catalog.classes) == 19


@pytest.mark.parametrize(
    ("image", "mask", "domain", "split"),
    [
        ("images/a.jpg", "masks/a_mask.png", "data", ""),
        ("Images/validation/a.jpg", "Annotations/validation/a.png", "data", "val"),
        ("lab/train/images/x/a.jpg", "lab/train/labels/x/a.png", "lab", "train"),
    ],
)
def test_image_and_mask_directories_are_paired(tmp_path, image, mask, domain, split):
    catalog = load_catalog(write(tmp_path / "data", [(image, mask)]), "segmentation")
    assert (catalog.names, catalog.domain_names, catalog.split[0]) == ([image], [domain], split)


@pytest.mark.parametrize(
    ("values", "file", "text", "classes", "expected"),
    [
        ((0, 255), "notes.txt", "", ["0", "255"], [0, 1]),
        ((0, 40, 255), "notes.txt", "", ["0", "40"], [0, 1, 255]),
        ((0, 1, 2), "classes.txt", "\ufeffVoid\r\nsky\r\nsea\r\n\r\n", ["sky", "sea"], [255, 0, 1]),
        ((0, 1), "classes.txt", "Name\nsky\nsea", ["sky", "sea"], [0, 1]),
        ((0, 10), "classes.csv", "id,name\n0.00E+00,sky\n1.00E+01,sea", ["sky", "sea"], [0, 1]),
        ((0, 1), "class_dict.csv", "name,r,g,b\nsea,1,1,1\nsky,0,0,0", ["sea", "sky"], [1, 0]),
        ((5, 9, 7), "classes.csv", "Name;ID\nsea;9\nsky;5,0\nsea;7", ["sky", "sea"], [0, 1, 1]),
    ],
)
def test_classes_come_from_file_or_masks(tmp_path, values, file, text, classes, expected):
    (write(tmp_path, [("images/a.png", "masks/a.png")], values) / file).write_text(text, encoding="utf-8")
    catalog = load_catalog(tmp_path, "segmentation")
    assert catalog.classes == classes and labels(catalog, 4 * len(values)) == np.repeat(expected, 4).tolist()


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("classes.txt", "sky\n\nsea", "line 2 is empty"),
        ("classes.csv", "value,name\n300,sky", "line 2: the value must be"),
        ("classes.csv", "value,name\n1,sky\n1,sea", "already 'sky'"),
        ("images/b.png", "", "no mask.*\n.*b.png"),
        ("masks/a.bmp", "", "several masks"),
    ],
)
def test_ambiguous_layout_raises(tmp_path, file, text, message):
    (write(tmp_path, [("images/a.png", "masks/a.png")]) / file).write_text(text)
    with pytest.raises(InputError, match=message):
        load_catalog(tmp_path, "segmentation")


def test_mask_values_are_independent_of_encoding(tmp_path):
    values = np.uint8([[0, 1, 2]])
    palette = Image.fromarray(values)
    palette.putpalette([9, 9, 9, 200, 0, 0, 0, 0, 200])
    for image in (palette, values.astype(np.uint16), np.dstack([values] * 3)):
        assert read_mask(save(tmp_path / "mask.png", image)).values.tolist() == [[0, 1, 2]]
    for variant in (np.int64, np.float64):
        tifffile.imwrite(tmp_path / "mask.tif", values.astype(variant))
        assert read_mask(tmp_path / "mask.tif").values.tolist() == [[0, 1, 2]]
    for numbers in ([256], [0, 1, 300, 65535]):
        with pytest.raises(InputError, match="0 to 255"):
            read_mask(save(tmp_path / "mask.png", np.uint16([numbers])))


def test_edited_mask_invalidates_cache(tmp_path):
    for values in ((0, 1), (1, 0)):
        write(tmp_path, [("images/a.png", "masks/a.png")], values)
        assert labels(load_catalog(tmp_path, "segmentation"), 2) == list(values)


@pytest.mark.parametrize(
    ("image", "mask", "domain", "split"),
    [
        ("VOC2012/JPEGImages/{}.jpg", "VOC2012/SegmentationClass/{}.png", "VOC2012", ""),
        ("lab/img_dir/val/{}.jpg", "lab/ann_dir/val/{}.png", "lab", "val"),
        ("train_images/{}.jpg", "train_masks/{}.png", "data", "train"),
        ("val/{}.png", "val_labels/{}_L.png", "data", "val"),
        ("Images/{}.jpg", "Ground Truth/{}_1stHO.png", "data", ""),
        ("images/img_{}.jpg", "masks/mask_{}.png", "data", ""),
        ("images/mask_{}.jpg", "masks/mask_{}.jpg.png", "data", ""),
        ("valid/{}_jpg.rf.0a.jpg", "valid/{}_jpg.rf.0a_mask.png", "data", "val"),
        ("seg/{}_sat.jpg", "seg/{}_mask.png", "seg", ""),
        ("lab/images/{}.png", "lab/images/{}-gt.png", "lab", ""),
        ("{}.jpg", "{}.png", "data", ""),
        ("lab/{}/image.png", "lab/{}/mask.png", "lab", ""),
    ],
)
def test_annotation_tool_layouts_are_read(tmp_path, image, mask, domain, split):
    pairs = [(image.format(name), mask.format(name)) for name in ("1", "1_1", "2")]
    catalog = load_catalog(write(tmp_path / "data", pairs), "segmentation")
    actual = [
        (name, file.removeprefix(f"{tmp_path}/data/"))
        for name, file in zip(catalog.names, catalog.masks.list_files(), strict=True)
    ]
    assert (sorted(actual), catalog.domain_names, set(catalog.split)) == (sorted(pairs), [domain], {split})


def test_second_adjacent_mask_is_reported(tmp_path):
    write(tmp_path, [("a.png", "a_mask.png"), ("a.png", "a_mask_1.png")])
    with pytest.raises(InputError, match="several masks"):
        load_catalog(tmp_path, "segmentation")


def test_voc_lists_define_splits(tmp_path):
    write(
        tmp_path,
        [(f"JPEGImages/{n}.jpg", f"Segmentation{variant}/{n}.png") for n in "abc" for variant in ("Class", "Object")],
    )
    shutil.copy(tmp_path / "JPEGImages/a.jpg", tmp_path / "JPEGImages/d.jpg")
    (lists := tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    for name, text in (("train", "b\r\n\r\n"), ("val", "a"), ("trainval", "a\nb"), ("test", "d")):
        (lists / f"{name}.txt").write_text(text)
    catalog = load_catalog(tmp_path, "segmentation")
    assert catalog.split.tolist() == ["val", "train"] and "Class" in catalog.masks.list_files()[0]
    assert "Left out 7 files" in catalog.warnings[0] and "JPEGImages/c.jpg" in catalog.warnings[0]


def test_class_lists_of_splits_must_agree(tmp_path):
    for split in ("train", "valid"):
        write(tmp_path / split, [("a.jpg", "a_mask.png")])
        (tmp_path / split / "_classes.csv").write_text("Pixel Value, Class\n0, sky\n1, sea")
    assert load_catalog(tmp_path, "segmentation").classes == ["sky", "sea"]
    (tmp_path / "valid/_classes.csv").write_text("Pixel Value, Class\n1, sky\n0, sea")
    with pytest.raises(InputError, match="different classes"):
        load_catalog(tmp_path, "segmentation")


def test_gta5_masks_may_differ_slightly_in_size(tmp_path):
    root = write(tmp_path / "gta5", [("images/1.png", "labels/1.png")], [7] * 10 + [26] * 10)
    save(root / "labels/1.png", np.uint8([[7] * 10 + [26] * 11]))
    report = check(root, task="segmentation")
    assert report.ok and "stretched" in str(report) and labels(report.catalog, 2) == [0, 13]
