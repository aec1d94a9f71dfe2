import json

import numpy as np
import pytest

from advstyle import InputError, check
from advstyle.data_pipeline import load_catalog
from advstyle.tasks.segmentation.masks import read_labels
from tests.tasks.synthetic import save

coco = pytest.importorskip("pycocotools.mask")
pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")

EXPECTED = np.zeros((8, 10), np.uint8)
EXPECTED[1:7, 1:9], EXPECTED[2:4, 2:4] = 1, 2
SMALL = {
    "polygon": [[2, 2, 4, 2, 4, 4, 2, 4], [5, 5, 6, 6]],
    "runs": {"size": [8, 10], "counts": [18, 2, 6, 2, 52]},
    "packed": {"size": [8, 10], "counts": coco.encode(np.asfortranarray(EXPECTED // 2))["counts"].decode()},
}


def write(root, file="train/_annotations.coco.json", directory="train", small=SMALL["polygon"], **changes):
    save(root / directory / "a.jpg", np.random.default_rng(len(file)).integers(256, size=(8, 10, 3), dtype=np.uint8))
    names = {0: "parts", 7: "bolt", 3: "plate"}
    shapes = {7: small, 3: [[1, 1, 9, 1, 9, 7, 1, 7]]}
    data = {
        "categories": [{"id": n, "name": name, "supercategory": "parts" if n else "none"} for n, name in names.items()],
        "images": [{"id": 5, "file_name": "a.jpg", "height": 8, "width": 10}],
        "annotations": [
            {"image_id": 5, "category_id": n, "segmentation": shape, "bbox": [2, 2, 2, 2], **changes}
            for n, shape in shapes.items()
        ],
    }
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text(json.dumps(data))
    return root


def read_masks(catalog):
    return np.stack(list(read_labels(catalog, catalog.classes)))


@pytest.mark.parametrize("form", SMALL)
def test_small_shapes_cover_large_shapes(tmp_path, form):
    report = check(write(tmp_path, small=SMALL[form]), task="segmentation")
    assert report.ok and report.catalog.classes == ["background", "plate", "bolt"]
    assert (read_masks(report.catalog) == EXPECTED).all()


@pytest.mark.parametrize(
    ("file", "directory", "domain"),
    [
        ("{}/_annotations.coco.json", "{}", "data"),
        ("annotations/instances_{}2017.json", "images/{}2017", "data"),
        ("lab/{}.json", "lab/{}", "lab"),
    ],
)
def test_annotation_files_locate_their_images(tmp_path, file, directory, domain):
    for split in ("train", "val"):
        root = write(tmp_path / "data", file.format(split), directory.format(split))
    catalog = load_catalog(root, "segmentation")
    assert catalog.names == [f"{directory.format(split)}/a.jpg" for split in ("train", "val")]
    assert catalog.split.tolist() == ["train", "val"] and catalog.domain_names == [domain]
    assert load_catalog(root / file.format("val"), "segmentation").split.tolist() == ["val"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"segmentation": []}, "not as boxes"),
        ({"category_id": 9}, "category_id 9"),
        ({"segmentation": {"size": [4, 4], "counts": [16]}}, "Its size is"),
        ({"segmentation": {"size": [8, 10], "counts": [70, 70]}}, "cannot draw a shape of a.jpg"),
        ({"segmentation": {"size": [8, 10], "counts": [7, 7]}}, "cannot draw a shape of a.jpg"),
        ({"folder": "train", "file": "b.json", "small": [["x"] * 6]}, "cannot draw"),
    ],
)
def test_invalid_annotations_raise(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        check(write(tmp_path, **changes), task="segmentation")
