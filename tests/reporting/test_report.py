import base64
import csv
import re
from xml.etree import ElementTree

import pytest

import advstyle
from advstyle import InputError
from advstyle.reporting.report import main_table
from tests.reporting.factories import create_sweep

pytestmark = pytest.mark.slow

SPECIAL_NAME = "=<b>$a^{$|_%&\n猫"


def read_text(directory, filename):
    return (directory / filename).read_text(encoding="utf-8")


def read_records(directory, filename):
    with (directory / filename).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.filterwarnings("error")
def test_special_characters_are_escaped_in_every_format(tmp_path):
    accuracies = {"none": {SPECIAL_NAME: [50, 51]}, SPECIAL_NAME: {SPECIAL_NAME: [40, 42]}}
    score_fields = {"confusion": [[0, 1, 3]]}
    create_sweep(tmp_path, accuracies, target=SPECIAL_NAME, classes=[SPECIAL_NAME, "dog"], score_fields=score_fields)
    advstyle.report(tmp_path)

    page = read_text(tmp_path, "report.html")
    assert "=<b>" not in page
    assert "=&lt;b&gt;$a^{$" in page
    assert not re.search(r'(src|href)="(?!data:)', page)

    encoded_plots = re.findall(r'svg\+xml;base64,([^"]+)', page)
    assert len(encoded_plots) == 4
    for encoded_plot in encoded_plots:
        svg = ElementTree.fromstring(base64.b64decode(encoded_plot))
        assert SPECIAL_NAME.replace("\n", " ") in "".join(svg.itertext())

    assert r"| =\<b\>\$a^\{\$\|\_%\& 猫 | 41.0 ± 1.4 |" in read_text(tmp_path, "tables.md")
    latex = read_text(tmp_path, "tables.tex")
    assert r"=\textless{}b\textgreater{}\$a\textasciicircum{}\{\$\textbar{}\_\%\& 猫 &" in latex

    for filename in ("runs.csv", "summary.csv"):
        assert {record["row"] for record in read_records(tmp_path, filename)} == {"none", f"'{SPECIAL_NAME}"}
    gains = [record for record in read_records(tmp_path, "summary.csv") if record["gain_over"]]
    assert [gain["mean"] for gain in gains if gain["measure"] == "pooled"] == ["-9.5"]


def test_published_scores_are_marked_and_excluded_from_verdict(tmp_path):
    row_fields = {"candidate": {"published": {"a": "67.8 ± 0.6", "Mean": 58.7}}}
    create_sweep(tmp_path, {"none": {"a": [50]}, "candidate": {"a": [52]}}, row_fields=row_fields)
    report = advstyle.report(tmp_path)
    page = read_text(tmp_path, "report.html")
    assert 'class="published">58.7<' in page
    assert 'class="published">67.8 ± 0.6<' in page
    assert "<td>52.0<" in page
    assert report.verdicts["candidate"].pooled.mean == 2


@pytest.mark.parametrize(
    ("columns", "expected_suffix"),
    [(["a"], "| Published a |"), (["a", "far"], "| Published mean |")],
)
def test_published_mean_requires_every_domain_as_source(columns, expected_suffix, tmp_path):
    row_fields = {"candidate": {"published": {"a": 67.8, "Mean": 58.7}}}
    create_sweep(tmp_path, {"candidate": {column: [52] for column in columns}}, row_fields=row_fields)
    header = main_table(tmp_path).splitlines()[0]
    assert header.endswith(f"| Seeds {expected_suffix}")


@pytest.mark.parametrize(
    ("score_fields", "expected_markdown", "expected_html"),
    [
        ({"cmc": {"1": 61.0, "5": 72.0, "10": 83.0}}, "| none | 50.0 | 61.0 | 72.0 | 83.0 |", "<td>50.0<"),
        ({"iou": {"cat": 12.5, "dog": None}}, "| cat | 12.5 |\n| dog | – |", "<td>12.5<"),
    ],
)
def test_task_specific_scores_are_reported(tmp_path, score_fields, expected_markdown, expected_html):
    advstyle.report(create_sweep(tmp_path, {"none": {"a": [50]}}, score_fields=score_fields))
    assert expected_markdown in read_text(tmp_path, "tables.md")
    assert expected_html in read_text(tmp_path, "report.html")


def test_page_size_is_bounded_with_many_classes_and_runs(tmp_path):
    accuracies = {}
    for row in range(10):
        accuracies[f"m{row}"] = {
            f"d{column}": [40 + row + seed * column / 4 for seed in range(10)] for column in range(5)
        }
    confusion = [[index, index, 5] for index in range(0, 1000, 4)]
    confusion.append([700, 900, 50])
    classes = [f"c{index}" for index in range(1000)]
    advstyle.report(create_sweep(tmp_path, accuracies, classes=classes, score_fields={"confusion": confusion}))
    page = read_text(tmp_path, "report.html")
    assert len(page) < 600_000
    assert ">c700<" in page
    assert ">c900<" in page
    assert "12 of 1000 classes" in page


def test_report_is_written_when_all_runs_failed(tmp_path):
    report = advstyle.report(create_sweep(tmp_path, {"none": {"a": [None]}, "candidate": {"a": [None]}}))
    assert len(report.failures) == 2
    assert "It diverged." in read_text(tmp_path, "report.html")
    assert read_text(tmp_path, "runs.csv").count("failed") == 2


@pytest.mark.parametrize(
    ("sweep_json", "expected_message"),
    [
        (None, "holds no results"),
        ('{"format_version": 99}', "newer advstyle"),
        ('{"format_version": 1, "rows": [3], "cells": []}', "damaged"),
    ],
)
def test_invalid_directory_raises_input_error(tmp_path, sweep_json, expected_message):
    if sweep_json:
        (tmp_path / "sweep.json").write_text(sweep_json)
    with pytest.raises(InputError, match=expected_message):
        advstyle.report(tmp_path)
