import pytest

from advstyle.data_pipeline import load_catalog
from advstyle.errors import InputError
from tests.data.samples import write_images


@pytest.fixture
def load_labels(tmp_path):
    def load_catalog_with_labels(*labels):
        write_images(tmp_path, [f"{n}.png" for n in range(len(labels))])
        (tmp_path / "l.csv").write_text("path,label\n" + "".join(f'{n}.png,"{x}"\n' for n, x in enumerate(labels)))
        return load_catalog(tmp_path / "l.csv")

    return load_catalog_with_labels


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["5", "5,000", "5.000", "5.0"], ["5", "5,000", "5.000"]),
        (["0.000", "1.000", "1"], ["0", "1"]),
        (["-1", "1"], ["-1", "1"]),
        (["-2", "-1", "0"], ["-2", "-1", "0"]),
        (["+", "-"], ["+", "-"]),
        (["none", "dent"], ["dent", "none"]),
        (["['cat']", "cat", "[3]"], ["3", "cat"]),
        (["dog", "hot dog", "maillot", "maillot, tank suit"], ["dog", "hot dog", "maillot", "maillot, tank suit"]),
    ],
)
def test_read_labels_returns_expected_classes(load_labels, labels, classes):
    assert load_labels(*labels).classes == classes


@pytest.mark.parametrize("cell", ["nan", "NA", "n/a", "<NA>", "null", "#VALUE!", "?", "-", "-1", "-1.0", "-100", "[]"])
def test_read_labels_rejects_missing_value_markers(load_labels, cell):
    with pytest.raises(InputError, match=r"line 4: the label is .* no label"):
        load_labels("0", "1", cell)


@pytest.mark.parametrize("cell", ["a|z", "a; z", "a,b", "b a", "a+b", "['x', 'y']", "[1 2]", "[1, 2]"])
def test_read_labels_rejects_multiple_labels(load_labels, cell):
    with pytest.raises(InputError, match=r"line 4: .* several labels"):
        load_labels("a", "b", cell)


@pytest.mark.parametrize(
    ("labels", "expected_warning"), [(["5000", "5,000"], "'5,000' and '5000'"), (["a", "None"], "'None'")]
)
def test_read_labels_warns_about_ambiguous_classes(load_labels, labels, expected_warning):
    assert expected_warning in load_labels(*labels).warnings[0]


def test_read_labels_ignores_pasted_markup(load_labels):
    assert load_labels("dent", "dent", "dent\0", "\x1b[31mdent\x1b[0m", "<b>dent</b>", "**dent**").classes == ["dent"]


def test_read_labels_decodes_html_entities(load_labels):
    catalog = load_labels("dent", "dent", "dent&nbsp;", "<b>dent</b>&nbsp;", "R&amp;D", "R&#38;D", "R&D")
    assert set(catalog.classes) == {"R&D", "dent"}
