import shutil

import pytest

from advstyle.commands.check import check
from tests.data.samples import write_image_tree, write_images


@pytest.fixture(autouse=True)
def image_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVSTYLE_CACHE", str(tmp_path / ".cache"))


def split_cells(report):
    return [line.split() for line in str(report).splitlines()]


def test_clean_data_reports_counts(tmp_path):
    report = check(write_images(write_image_tree(tmp_path, "photo sketch", "cat [red]dog"), ["photo/cat/x.png"]))
    assert report.ok and str(report).endswith("No problems found.") and str(tmp_path) not in str(report)
    for row in ("class photo sketch total", "cat 3 2 5", "[red]dog 2 2 4", "total 5 4 9"):
        assert row.split() in split_cells(report)


def test_report_lists_all_problems(tmp_path):
    write_images(write_image_tree(tmp_path, "a b", "train val", "cat dog"), ["a/train/fox/0.png"])
    for name in ("a/val/dog/0.png", "b/val/dog/0.png"):
        (tmp_path / name).write_bytes(b"")
    shutil.copy(tmp_path / "a/train/cat/0.png", tmp_path / "b/val/cat/copy.png")
    report = check(tmp_path)
    assert not report.ok and ["val", "4", "5", "9"] in split_cells(report)
    assert [finding.kind for finding in report.findings] == [
        "unreadable",
        "missing-class",
        "duplicate-across-domains",
    ]
    for text in (
        "a/val/dog/0.png: the file is empty",
        "b has no fox",
        "a/train/cat/0.png = b/val/cat/copy.png",
    ):
        assert text in str(report)


def test_report_with_only_warnings_is_ok(tmp_path):
    report = check(write_images(write_image_tree(tmp_path, "a b", "cat dog"), ["a/fox/0.png"]))
    assert report.ok and report.findings


@pytest.mark.parametrize("levels", [("cat",), ("val test", "cat dog")])
def test_untrainable_data_is_not_ok(tmp_path, levels):
    assert not check(write_image_tree(tmp_path, *levels)).ok


def test_oversized_image_has_separate_finding(tmp_path, monkeypatch):
    monkeypatch.setattr("advstyle.data.decode.MAX_PIXELS", 10)
    report = check(write_image_tree(tmp_path, "cat dog"))
    assert not report.ok and [finding.kind for finding in report.findings] == ["too-large"]
