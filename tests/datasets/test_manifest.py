import pytest

from advstyle.data_pipeline import load_catalog
from advstyle.datasets.table import read_table
from advstyle.errors import InputError
from tests.data.samples import get_catalog_rows, write_images

HEADER = "path,label,domain,split\n"
BODY = "x/0.png,cat,a,train\nx/1 b.png,chèvre,a,val\nx/2.png,cat,b,test\n"
CLEAN = HEADER + BODY
ROWS = {
    "x/0.png": ("a", "cat", "train"),
    "x/1 b.png": ("a", "chèvre", "val"),
    "x/2.png": ("b", "cat", "test"),
}


@pytest.fixture
def load_manifest(tmp_path):
    write_images(tmp_path, ROWS)

    def load_text(text, name="list.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return load_catalog(tmp_path / name)

    return load_text


FORMAT_VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "bom-crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "sep=,\nOur images, May\n,,,\n" + CLEAN,
    "empty-rows": CLEAN.replace("\n", "\n,,,\n\n") + "# the end\n",
    "other-names": "File Name,CLASS,Domain,Subset\n" + BODY.replace("val", "Validation"),
    "more-columns": "".join(f'{n},"a, b",{line},\n' for n, line in enumerate(CLEAN.splitlines())),
    "backslashes": CLEAN.replace("x/", ".\\x\\"),
    "repeated-header": HEADER + CLEAN,
}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_manifest_accepts_format_variants(load_manifest, variant):
    assert get_catalog_rows(load_manifest(FORMAT_VARIANTS[variant])) == ROWS


def test_manifest_converts_absolute_paths_to_relative_names(load_manifest, tmp_path):
    assert get_catalog_rows(load_manifest(CLEAN.replace("x/", f"{tmp_path}/x/"), "list.txt")) == ROWS


def test_manifest_normalizes_integers_and_ignores_empty_columns(load_manifest):
    catalog = load_manifest("path,label,domain\nx/0.png,10.0,\nx/2.png,2,\n")
    assert (catalog.classes, catalog.domain_names, catalog.label.tolist()) == (["2", "10"], ["list"], [1, 0])


def test_manifest_allows_unlabeled_test_rows(load_manifest):
    assert load_manifest(CLEAN.replace("cat,b", ",b")).label.tolist() == [0, 1, -1]


def test_manifest_file_names_define_splits(load_manifest, tmp_path):
    load_manifest("path,label\nx/0.png,cat\n", "train.csv")
    load_manifest("path,label\nx/2.png,dog\n", "test.csv")
    assert load_catalog(tmp_path).split.tolist() == ["test", "train"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        (BODY, "no header row with the columns path and label"),
        (HEADER, "no rows"),
        ("path,label,Label\n", "Two columns"),
        (CLEAN.replace("chèvre", ""), "line 3: the label is empty"),
        (CLEAN.replace(",b,", ",,"), "line 4: the domain is empty"),
        (CLEAN.replace("val", ""), "line 3: the split is empty"),
        (CLEAN.replace("val", "spare"), "line 3: the split 'spare'"),
        (CLEAN.replace("chèvre", "a,b"), "line 3: more cells"),
        (CLEAN.replace("chèvre", '"a'), "line 3.*quote"),
        (CLEAN.replace("x/", "y/"), "Cannot find the images.*y/0.png"),
    ],
)
def test_manifest_reports_cause_of_invalid_input(load_manifest, text, message):
    with pytest.raises(InputError, match=message):
        load_manifest(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_manifest_rejects_non_utf8_encodings(load_manifest, encoding):
    with pytest.raises(InputError, match="UTF-8"):
        load_manifest(CLEAN, encoding=encoding)


def test_read_table_matches_custom_columns(tmp_path):
    (tmp_path / "t.csv").write_text("Title\nPerson ID;Cam;note\n7;2;x\n")
    table = read_table(tmp_path / "t.csv", {"identity": ["person_id"], "camera": ["cam"]}, {"mask": ["mask"]})
    assert table.cells == {"identity": ["7"], "camera": ["2"]} and table.lines == [3]


def test_manifest_merges_label_typos(load_manifest):
    catalog = load_manifest(
        "path,label\n" + "".join(f"x/0.png,{label}\n" for label in ("Cat", "cat", "cat", "cat.", "A", "a"))
    )
    assert catalog.classes == ["A", "a", "cat"] and "'Cat' is read as 'cat'" in catalog.warnings[0]


def test_load_directory_reports_malformed_manifest(load_manifest, tmp_path):
    (tmp_path / "metadata.csv").write_text(CLEAN.replace("cat,a", "cat,a,b"), encoding="utf-8")
    with pytest.raises(InputError, match="line 2"):
        load_catalog(tmp_path)
