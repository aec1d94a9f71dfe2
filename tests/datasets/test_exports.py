"""Export layouts of Kaggle, Hugging Face, Roboflow and fastai."""

import json

import pytest

from advstyle import check
from advstyle.data_pipeline import load_catalog
from advstyle.errors import InputError
from tests.data.samples import get_catalog_rows, write_image_tree, write_images


def write_table(path, header, line, count=4):
    path.write_text(
        "\n".join([header, *(line.format(n=n, odd=n % 2, even=1 - n % 2, late=n > 1) for n in range(count))])
    )
    return path


@pytest.mark.parametrize("data_path", ["", "train.csv"])
@pytest.mark.parametrize("header", ["id_code,diagnosis", "Id,Category", "photo,grade", "My title\n\nphoto;grade"])
def test_manifest_reads_kaggle_layout(tmp_path, header, data_path):
    write_image_tree(tmp_path, "train_images test_images train_masks", count=4)
    write_table(tmp_path / "train.csv", header, "{n};{odd}" if ";" in header else "{n},{odd}")
    write_table(tmp_path / "test.csv", "id", "hidden{n}")
    write_table(tmp_path / "sample_submission.csv", "id,label", "{n},0")
    catalog = load_catalog(tmp_path / data_path)
    assert {name: row[1] for name, row in get_catalog_rows(catalog).items()} == {
        f"train_images/{n}.png": str(n % 2) for n in range(4)
    }
    assert data_path or "test.csv, which has no labels" in " ".join(catalog.warnings)


def test_manifest_rejects_sample_submission(tmp_path):
    file = write_table(write_image_tree(tmp_path, "test", count=4) / "sample_submission.csv", "id,label", "{n},{odd}")
    with pytest.raises(InputError, match="holds no labels"):
        load_catalog(file)


def test_manifest_uses_only_table_for_unlabeled_directories(tmp_path):
    write_table(write_image_tree(tmp_path, "train test", count=4) / "labels.csv", "id,breed", "{n},{odd}")
    assert load_catalog(tmp_path).names == [f"train/{n}.png" for n in range(4)]
    write_table(tmp_path / "old_labels.csv", "id,breed", "{n},0")
    with pytest.raises(InputError, match=r"several tables: labels\.csv, old_labels\.csv"):
        load_catalog(tmp_path)


def test_locate_does_not_substitute_image_from_other_split(tmp_path):
    (write_image_tree(tmp_path, "train test", count=4) / "train/3.png").unlink()
    assert load_catalog(write_table(tmp_path / "train.csv", "id,label", "{n},{odd}")).names[2:] == ["train/2.png", "3"]


def test_locate_disambiguates_duplicate_names_or_raises(tmp_path):
    (write_image_tree(tmp_path, "a b") / "l.csv").write_text("file,label,domain\n0.png,x,a\n0.png,y,b\n")
    assert load_catalog(tmp_path / "l.csv").names == ["a/0.png", "b/0.png"]
    with pytest.raises(InputError, match=r"could be a/0\.png or b/0\.png"):
        load_catalog(write_table(tmp_path / "l.csv", "file,label", "{n}.png,{odd}", count=2))


def test_missing_label_column_error_lists_columns_and_option(tmp_path):
    write_table(
        write_image_tree(tmp_path, "train", count=4) / "train.csv", "id,defect,line,lot", "{n},{odd},L{odd},{n}"
    )
    with pytest.raises(InputError, match=r"columns are: id, defect, line, lot.*`label_column`"):
        load_catalog(tmp_path)


@pytest.mark.parametrize("table_format", ["csv", "jsonl"])
def test_manifest_reads_nested_metadata_files(tmp_path, table_format):
    for directory in write_image_tree(tmp_path, "a b", "train validation", count=4).glob("*/*"):
        write_table(directory / "metadata.csv", "file_name,label", "{n}.png,{odd}")
        if table_format == "jsonl":
            lines = [json.dumps({"file_name": f"{n}.png", "label": n % 2, "box": [1, 2]}) for n in range(4)]
            (directory / "metadata.csv").rename(directory / "metadata.jsonl").write_text("\n".join(lines))
    catalog = load_catalog(tmp_path)
    assert (
        len(catalog) == 16
        and get_catalog_rows(catalog)["b/validation/3.png"] == ("b", "1", "val")
        and not catalog.warnings
    )


def test_manifest_infers_directory_splits_and_warns_about_unlisted_images(tmp_path):
    (write_image_tree(tmp_path, "train test") / "metadata.csv").write_text(
        "file_name,label\ntrain/0.png,x\ntest/0.png,y\n"
    )
    catalog = load_catalog(tmp_path)
    assert catalog.split.tolist() == ["train", "test"] and "Left out 2 files" in catalog.warnings[-1]


def test_manifest_reads_one_hot_columns(tmp_path):
    write_image_tree(tmp_path, "train valid", count=4)
    write_table(tmp_path / "train/_classes.csv", "filename, bus, train", "{n}.png, {odd}, {even}")
    write_table(tmp_path / "valid/_classes.csv", "filename, train, bus", "{n}.png, {odd}, {even}")
    actual = get_catalog_rows(load_catalog(tmp_path))
    assert (actual["train/1.png"][1:], actual["valid/1.png"][1:]) == (("bus", "train"), ("train", "val"))
    write_table(tmp_path / "valid/_classes.csv", "filename, train, bus", "{n}.png, {odd}, 1")
    with pytest.raises(InputError, match="line 3 has several labels: bus and train"):
        load_catalog(tmp_path)


@pytest.mark.parametrize(
    ("column", "cell", "splits"),
    [
        ("is_valid", "{late}", "train train val val"),
        ("isTest", "{odd}", "train test train test"),
        ("is_training_image", "{odd}.0", "test train test train"),
        ("hold_out", "{odd}", "train test train test"),
        ("is_blurred", "{odd}", ""),
    ],
)
def test_boolean_columns_define_splits(tmp_path, column, cell, splits):
    file = write_table(write_image_tree(tmp_path, count=4) / "l.csv", f"path,label,{column}", "{n}.png,{odd}," + cell)
    assert " ".join(load_catalog(file).split).strip() == splits


def test_split_column_is_inferred_from_values(tmp_path):
    (write_image_tree(tmp_path) / "l.csv").write_text("path,label,phase\n0.png,a,Training\n1.png,a,hold-out\n")
    assert load_catalog(tmp_path / "l.csv").split.tolist() == ["train", "test"]


def test_locate_ignores_case_and_unicode_form_and_expands_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write_images(tmp_path, ["Cafe\u0301/A.PNG", "x/b.png", "x/B.png"])))
    (tmp_path / "l.csv").write_text("path,label\ncaf\u00e9/a.png,a\n~/x/b.png,b\nX/B.png,b\n", encoding="utf-8")
    assert load_catalog(tmp_path / "l.csv").names == ["Cafe\u0301/A.PNG", "x/b.png", "x/B.png"]


def test_column_options_override_inference(tmp_path):
    write_image_tree(tmp_path, "train", count=4)
    write_table(tmp_path / "train.csv", "id,shot,label,defect,line,set", "9,{n},x,{odd},L{late},A")
    options = {"path_column": "shot", "label_column": "Defect", "split_column": "none"}
    assert "line) holds domains, pass `domain_column`" in load_catalog(tmp_path, **options).warnings[0]
    assert get_catalog_rows(load_catalog(tmp_path, domain_column="line", **options))["train/3.png"] == (
        "LTrue",
        "1",
        "",
    )
    with pytest.raises(InputError, match="no 'site' column"):
        load_catalog(tmp_path, domain_column="site", **options)


def test_check_rejects_conflicting_labels_for_one_image(tmp_path):
    (finding, *_) = check(write_table(write_image_tree(tmp_path) / "l.csv", "path,label", "0.png,{odd}")).findings
    assert finding.fatal and "several labels" in finding.summary and finding.cases == ["0.png: 0, 1"]


def test_locate_rejects_nul_in_path(tmp_path):
    with pytest.raises(InputError, match="No file can be named"):
        load_catalog(write_table(write_image_tree(tmp_path) / "l.csv", "path,label", "{n}.png\0,{odd}"))


def test_load_catalog_rejects_ambiguous_directory_and_column_labels(tmp_path):
    lines = [f"{line}/{n}.png,{n}" for line in "AB" for n in range(2)]
    (write_image_tree(tmp_path, "A B") / "train.csv").write_text("\n".join(["id,defect", *lines]))
    with pytest.raises(InputError, match=r"directories or a column.*'defect'"):
        load_catalog(tmp_path)
    assert [load_catalog(tmp_path, label_column=name).classes for name in ("defect", "none")] == [
        ["0", "1"],
        ["A", "B"],
    ]


def test_manifest_in_annotations_directory_resolves_images(tmp_path):
    (write_images(tmp_path, [f"train_images/Train_{n}.png" for n in range(4)]) / "annotations").mkdir()
    write_table(tmp_path / "annotations/train.csv", "image_id,ok,rust", "Train_{n},{even},{odd}")
    assert get_catalog_rows(load_catalog(tmp_path))["train_images/Train_1.png"][1:] == ("rust", "train")
