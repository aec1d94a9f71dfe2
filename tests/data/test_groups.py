import shutil

import pytest

from advstyle import InputError, check
from advstyle.data.scan import scan_catalog
from advstyle.data.split import make_split, resolve_source_names
from advstyle.data_pipeline import load_catalog
from tests.data.samples import write_image_tree, write_images


def write_label_table(root, rows, header="label,patient_id"):
    write_images(root, [f"{n}.png" for n in range(len(rows))])
    lines = [",".join(map(str, (f"{n}.png", *row))) for n, row in enumerate(rows)]
    (root / "list.csv").write_text("\n".join([f"path,{header}", *lines]))
    return root / "list.csv"


def get_train_and_val_groups(catalog, split):
    return [set(catalog.groups.index[side].tolist()) for side in (split.train, split.val)]


@pytest.mark.slow
@pytest.mark.parametrize("max_stratified_groups", [2000, 5], ids=["stratified", "shuffled"])
def test_train_and_val_groups_are_disjoint(tmp_path, monkeypatch, max_stratified_groups):
    monkeypatch.setattr("advstyle.data.split._MAX_STRATIFIED_GROUPS", max_stratified_groups)
    catalog = load_catalog(write_label_table(tmp_path, [("ab"[n // 3 < 4], f"p{n // 3}") for n in range(120)]))
    splits = [make_split(scan_catalog(catalog), [], seed) for seed in (0, 1, 0)]
    for split in splits:
        train, val = get_train_and_val_groups(catalog, split)
        assert not train & val
        assert set(catalog.label[split.val]) == set(catalog.label[split.train]) == {0, 1}
        assert split.description["groups"] == {"column": "patient_id", "train": 36, "val": 4}
    assert splits[0].val.tolist() == splits[2].val.tolist() != splits[1].val.tolist()


def test_groups_spanning_sources_are_not_separated(tmp_path):
    file = write_label_table(tmp_path, [(n % 2, n // 4, "xy"[n % 4 > 1]) for n in range(40)], "label,run,domain")
    catalog = load_catalog(file, group="run")
    split = make_split(scan_catalog(catalog), ["all"])
    train, val = get_train_and_val_groups(catalog, split)
    assert len(split.val) == 4
    assert not train & val
    assert split.description["method"] == "grouped"
    assert "group-across-domains" in [finding.kind for finding in check(file, group="run").findings]


def test_duplicates_merge_groups_and_single_group_class_trains(tmp_path):
    file = write_label_table(tmp_path, [("ab"[n < 2], n // 2) for n in range(10)])
    shutil.copy(tmp_path / "2.png", tmp_path / "4.png")
    catalog = load_catalog(file)
    validation_sets = {tuple(make_split(scan_catalog(catalog), [], seed).val.tolist()) for seed in range(20)}
    assert validation_sets <= {(2, 3, 4, 5), (6, 7), (8, 9)}
    assert len(validation_sets) > 1


def test_too_few_groups_leave_no_validation(tmp_path):
    assert not len(
        make_split(scan_catalog(load_catalog(write_label_table(tmp_path, [(n % 2, n % 2) for n in range(8)]))), []).val
    )


@pytest.mark.parametrize(("patient", "options"), [("{n}", {}), ("p", {}), ("{odd}", {"group": "none"})])
def test_uninformative_group_column_gives_stratified_split(tmp_path, patient, options):
    plain = make_split(
        scan_catalog(load_catalog(write_label_table(tmp_path, [(n % 3,) for n in range(30)], "label"))), []
    )
    file = write_label_table(tmp_path, [(n % 3, patient.format(n=n, odd=n % 2)) for n in range(30)])
    assert make_split(scan_catalog(load_catalog(file, **options)), []).description == plain.description


def test_check_reports_groups_across_predefined_splits(tmp_path):
    rows = [("a", "P1", "train"), ("b", "p1", "test"), ("b", "P2", "train"), ("a", "", "train")]
    report = check(write_label_table(tmp_path, rows, "label,Subject,split"))
    assert "2 groups by Subject" in str(report)
    assert {f.kind: f.cases for f in report.findings} == {
        "group-across-splits": ["p1: test, train"],
        "no-group": ["3.png"],
    }


def test_group_option_requires_existing_column(tmp_path):
    with pytest.raises(InputError, match=r"no 'lot' column.*path, label, patient_id.*`group`"):
        load_catalog(write_label_table(tmp_path / "a", [(0, 0)]), group="lot")
    with pytest.raises(InputError, match="holds no CSV"):
        load_catalog(write_image_tree(tmp_path / "b", "cat dog"), group="lot")


def test_source_all_selects_trainable_domains_unless_shadowed(tmp_path):
    catalog = load_catalog(write_image_tree(write_image_tree(tmp_path / "x", "a b", "cat dog"), "c", "test", "cat dog"))
    assert resolve_source_names(catalog, ["all"]) == ["a", "b"]
    assert resolve_source_names(catalog, ["B"]) == ["b"]
    assert resolve_source_names(load_catalog(write_image_tree(tmp_path / "y", "a all", "cat dog")), ["all"]) == ["all"]
