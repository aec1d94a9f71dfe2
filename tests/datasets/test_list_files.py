import pytest

from advstyle.data_pipeline import load_catalog
from advstyle.errors import InputError
from tests.data.samples import get_catalog_rows, write_image_tree, write_images


def write_lists(directory, first_label=1, suffix="png", domains="ab"):
    """Write PACS-style lists: label order is not alphabetical and `test` repeats the whole domain."""
    directory.mkdir(exist_ok=True)
    for domain in domains:
        for split, numbers in (("train", "01"), ("crossval", "2"), ("test", "012")):
            lines = [
                f"{domain}/{name}/{number}.{suffix} {label}\n"
                for label, name in enumerate(["dog", "cat"], first_label)
                for number in numbers
            ]
            (directory / f"{domain}_{split}_kfold.txt").write_text("".join(lines))
    return directory


EXPECTED = {
    f"{domain}/{name}/{number}.png": (domain, name, "val" if number == 2 else "train")
    for domain in "ab"
    for name in ("cat", "dog")
    for number in range(3)
}


@pytest.fixture
def data(tmp_path):
    return write_image_tree(tmp_path / "images", "a b", "cat dog", count=3)


@pytest.mark.parametrize("first_label", [0, 1])
@pytest.mark.parametrize("data_path", ["", "images", "splits"])
def test_load_dassl_layout_accepts_zero_or_one_based_labels(data, tmp_path, first_label, data_path):
    write_lists(tmp_path / "splits", first_label)
    catalog = load_catalog(tmp_path / data_path)
    assert get_catalog_rows(catalog) == EXPECTED and len(catalog) == 12 and not catalog.warnings


def test_load_lists_uses_directory_names_when_numbering_differs(data, tmp_path):
    write_lists(write_lists(tmp_path / "splits", 0, domains="a"), 1, domains="b")
    assert get_catalog_rows(load_catalog(tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "x/a b.png 1\nx/c.png 2\n",
        "\ufeffx\\a b.png\t1\r\n\r\nx\\c.png\t2",
        'My list\npath label\n"x/a b.png",1\n# later\nx/c.png  2.0 \n',
    ],
)
def test_load_list_file_accepts_format_variants(tmp_path, text):
    (write_images(tmp_path, ["x/a b.png", "x/c.png"]) / "mine.txt").write_bytes(text.encode())
    catalog = load_catalog(tmp_path / "mine.txt")
    assert get_catalog_rows(catalog) == {"x/a b.png": ("mine", "1", ""), "x/c.png": ("mine", "2", "")}
    assert catalog.label.tolist() == [0, 1]


def test_load_lists_reports_malformed_lines_and_mixed_numbering(tmp_path):
    (write_images(tmp_path, ["0.png", "1.png"]) / "a_train.txt").write_text("0.png 0\n1.png\n")
    with pytest.raises(InputError, match="line 2"):
        load_catalog(tmp_path)
    (tmp_path / "a_train.txt").write_text("0.png 0\n1.png 1\n")
    (tmp_path / "b_train.txt").write_text("0.png 1\n1.png 2\n")
    with pytest.raises(InputError, match="from 0 and others from 1"):
        load_catalog(tmp_path)


def test_load_lists_warns_about_unlisted_images(data, tmp_path):
    write_lists(tmp_path / "splits", domains="a")
    assert "Left out 6 files" in load_catalog(tmp_path).warnings[0]


@pytest.mark.parametrize("list_directory", ["pacs-splits", "images/splits"])
def test_official_lists_match_any_extension(data, tmp_path, list_directory):
    write_lists(tmp_path / list_directory, suffix="jpg", domains="abc")
    assert get_catalog_rows(load_catalog(data)) == EXPECTED


@pytest.mark.parametrize("change", ["extra", "missing"])
def test_official_lists_are_ignored_on_mismatch(data, tmp_path, change):
    write_lists(tmp_path / "pacs-splits")
    write_images(data, ["a/cat/9.png"]) if change == "extra" else (data / "a/cat/0.png").unlink()
    catalog = load_catalog(data)
    assert (catalog.split == "").all() and "not used" in catalog.warnings[0]


def test_split_lists_filter_only_listed_domains(data, tmp_path):
    catalog = load_catalog(write_images(data, ["a/cat/9.png"]), split_lists=write_lists(tmp_path / "mine", domains="a"))
    assert get_catalog_rows(catalog) == {n: (d, c, s if d == "a" else "") for n, (d, c, s) in EXPECTED.items()}
    assert "a/cat/9.png" in catalog.warnings[0] and list(catalog.iter_sources()) == [data / n for n in catalog.names]


def test_split_lists_reject_mismatched_entries(data, tmp_path):
    with pytest.raises(InputError, match="no split lists"):
        load_catalog(data, split_lists=tmp_path)
    directory = write_lists(tmp_path / "mine")
    (directory / "a_val.txt").write_text("a/cat/0.png 2\n")
    with pytest.raises(InputError, match="both train and val"):
        load_catalog(data, split_lists=directory)
    (data / "a/cat/0.png").unlink()
    with pytest.raises(InputError, match=r"do not fit.*a/cat/0\.png"):
        load_catalog(data, split_lists=directory)


def test_split_lists_match_case_insensitively(tmp_path):
    data = write_images(tmp_path / "d", ["cat/X.PNG", "dog/Y.PNG"])
    (tmp_path / "val.txt").write_text("cat/x.png 0\nDog/y.png 1\n")
    assert load_catalog(data, split_lists=tmp_path / "val.txt").split.tolist() == ["val", "val"]
    assert load_catalog((tmp_path / "val.txt").rename(data / "val.txt")).names == ["cat/X.PNG", "dog/Y.PNG"]


def test_load_lists_rejects_non_utf8_lists_only(data):
    (data / "readme.txt").write_text("café", encoding="cp1252")
    assert len(load_catalog(data)) == 12
    (data / "train.txt").write_text("a/cat/0.png 0\n", encoding="utf-16")
    with pytest.raises(InputError, match=r"train\.txt is not UTF-8"):
        load_catalog(data)


def test_load_list_file_rejects_multiple_labels(tmp_path):
    (write_images(tmp_path, ["0.png"]) / "l.txt").write_text("0.png 0 1 1\n")
    with pytest.raises(InputError, match=r"line 1: 0\.png has several labels"):
        load_catalog(tmp_path / "l.txt")
