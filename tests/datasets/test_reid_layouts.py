import shutil

import numpy as np
import pytest

from advstyle import InputError, check
from advstyle.data.scan import scan_catalog
from advstyle.data_pipeline import load_catalog
from advstyle.tasks.reid.protocol import Search, split_identities
from tests.tasks.synthetic import make_person_image, save, write_market


def write(root, names):
    rng = np.random.default_rng(0)
    for name in names:
        save(root / name, make_person_image(0, rng))
    return root


def rows(catalog):
    labels = [catalog.classes[label] for label in catalog.label]
    return list(zip(labels, catalog.camera.tolist(), catalog.split.tolist(), strict=True))


def write_list(root, text):
    write(root, [f"{name}.png" for name in "abcd"])
    (root / "list.csv").write_text(text, encoding="utf-8")
    return root / "list.csv"


def test_market_drops_junk_and_keeps_distractors(tmp_path):
    gallery = ["-1_c1s1_01_00.jpg", "0000_c2s1_01_00.jpg", "0007_c3s1_01_00.jpg.jpg"]
    names = ["bounding_box_train/0005_c8_f0046985.jpg", "query/0007_c1s1_01_00.webp", "gt_bbox/0007_c1s1_01_00.jpg"]
    write(tmp_path, [*names, *(f"bounding_box_test/{name}" for name in gallery)])
    (tmp_path / "query/Thumbs.db").write_text("")
    expected = [("5", 8, "train"), ("7", 1, "query"), ("0", 2, "gallery"), ("7", 3, "gallery")]
    assert rows(load_catalog(tmp_path, "reid")) == expected
    with pytest.raises(InputError, match=r"holiday\.jpg is not named"):
        load_catalog(write(tmp_path, ["query/holiday.jpg"]), "reid")


@pytest.mark.parametrize("directories", [("train", "test"), ("mask_train_v2", "mask_test_v2")])
def test_msmt17_separates_training_and_test_identities(tmp_path, directories):
    for split, camera in (("train", 1), ("query", 2), ("gallery", 15)):
        name = f"0000/0000_000_{camera:02}_0303morning_0015_0.jpg"
        write(tmp_path / directories[split != "train"], [name])
        (tmp_path / f"list_{split}.txt").write_text(f"{name} 0\n")
    report = check(tmp_path, task="reid")
    assert rows(report.catalog) == [("train-0", 1, "train"), ("test-0", 2, "query"), ("test-0", 15, "gallery")]
    assert [finding.kind for finding in report.findings if finding.fatal] == ["too-few-classes"]


def test_sibling_data_sets_become_domains(tmp_path):
    write_market(tmp_path / "market/Market-1501-v15.09.15")
    write(tmp_path / "viper", [f"cam_{camera}/{n:03}_45.bmp" for camera in "ab" for n in range(6)])
    (tmp_path / "runs").mkdir()
    report = check(tmp_path, task="reid")
    catalog, split = report.catalog, split_identities(report.catalog, ["market"])
    assert report.ok and ["identities", "12", "6", "18"] in [line.split() for line in str(report).splitlines()]
    assert (len(split.train), len(split.val), len(split.source_test)) == (32, 0, 16) and "runs" in catalog.warnings[0]
    tested = catalog.select(split.targets["viper"])
    assert tested.split.tolist() == ["query"] * 3 + ["gallery"] * 3 and tested.camera.tolist() == [0] * 3 + [1] * 3
    assert not np.isin(catalog.label[catalog.split == "train"], tested.label).any()


def test_identity_list_accepts_spreadsheet_format(tmp_path):
    text = "\ufeffA\nFile;Person ID;Cam;Set\na.png;07;Gate;Query\n\nb.png;7,0;ｇate;Gallery\nc.png;7;Hall;gallery\n"
    catalog = load_catalog(write_list(tmp_path, text + "d.png;-1;Hall;gallery"), "reid")
    assert rows(catalog) == [("7", 0, "query"), ("7", 0, "gallery"), ("7", 1, "gallery")]


def test_identities_are_separate_per_domain(tmp_path):
    catalog = load_catalog(write_list(tmp_path, "path,id,domain\na.png,1,x\nb.png,1,y\nc.png,1,y"), "reid")
    assert [label for label, *_ in rows(catalog)] == ["x/1", "y/1", "y/1"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("b.png,,1,train", "identity is empty"), ("b.png,1,,train", "camera is empty"), ("b.png,1,1,probe", "gallery")],
)
def test_missing_cell_is_reported(tmp_path, line, message):
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        load_catalog(write_list(tmp_path, f"path,identity,camera,split\na.png,1,1,train\n{line}"), "reid")


def test_unmatched_queries_are_reported(tmp_path):
    text = "path,identity,camera,split\na.png,1,1,query\nb.png,1,1,gallery\nc.png,2,2,gallery\nd.png,1,1,train"
    kinds = {finding.kind: finding.fatal for finding in check(write_list(tmp_path, text), task="reid").findings}
    assert kinds["no-match"] and not kinds["seen-identity"]


def test_query_duplicate_is_not_match_without_cameras(tmp_path):
    path = write_list(tmp_path, "path,identity\na.png,1\nb.png,1\nc.png,2\nd.png,2")
    shutil.copy(tmp_path / "a.png", tmp_path / "b.png")
    assert Search.from_catalog(
        scan_catalog(load_catalog(path, "reid")), np.arange(4)
    ).get_matchable_queries().tolist() == [2, 3]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("ann/0.png bob/0.png", [("ann", -1, ""), ("bob", -1, "")]),
        (
            "gallery/07/a.png probe/7/a.png train/1/a.png",
            [("7", -1, "gallery"), ("7", -1, "query"), ("1", -1, "train")],
        ),
        ("test/query/7/a.png train/1/a.png", [("7", -1, "query"), ("1", -1, "train")]),
        ("cam_a/1/a.png cam_b/1/a.png", [("1", 0, ""), ("1", 1, "")]),
        ("1/0001_c2s1.png 1/0001_c5s1.png -1/-1_c2s1.png", [("1", 0, ""), ("1", 1, "")]),
        ("x/1/cam1/a.png y/1/cam2/a.png", [("x/1", 0, ""), ("y/1", 1, "")]),
    ],
)
def test_identity_directories_are_read(tmp_path, names, expected):
    assert rows(load_catalog(write(tmp_path, names.split()), "reid")) == expected
