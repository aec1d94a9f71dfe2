import csv
import json

import pytest
from scipy.stats import binomtest

import advstyle
from advstyle.reporting.page import build_headlines
from advstyle.reporting.shipping import format_export_advice, list_next_steps
from advstyle.runs import formats
from advstyle.runs.metrics import compute_class_metrics
from advstyle.runs.sweep import COMPARE_TITLE, SWEEP
from tests.reporting.factories import create_sweep, make_result

pytestmark = pytest.mark.slow

CLASSES = ["cat", "dog"]
THRESHOLD = {"label": "dog", "recall": 0.9, "offset": 0, "probability": 0.5, "images": 10, "found": 10, "enough": True}


def make_score(correct_cats, correct_dogs, class_size=10):
    counts = [[0, 0, correct_cats], [0, 1, class_size - correct_cats]]
    counts += [[1, 1, correct_dogs], [1, 0, class_size - correct_dogs]]
    accuracy = 50 * (correct_cats + correct_dogs) / class_size
    return {"value": accuracy, "count": 2 * class_size, **compute_class_metrics(counts, CLASSES)}


def make_run_result(target_scores, **overrides):
    accuracies = {domain: score["value"] for domain, score in target_scores.items()}
    mean = sum(accuracies.values()) / len(accuracies) if accuracies else None
    summary = {"accuracy": accuracies, "target_pooled": mean, "target_mean": mean, "source_val": 100.0}
    scores = {"targets": target_scores, "source_val": make_score(10, 10), "source_test": None}
    return make_result(50.0, "far", CLASSES, {}) | summary | {"scores": scores} | overrides


def report_run(directory, run_result):
    formats.write_record(directory / formats.RESULT_FILE, run_result)
    (directory / formats.MODEL_FILE).touch()
    return advstyle.report(directory)


def report_sweep(directory, accuracies):
    """Source validation ranks the runs in the opposite order to their target `accuracies`."""
    create_sweep(directory, accuracies)
    for path in directory.rglob(formats.RESULT_FILE):
        run_result = formats.read_result(path.parent)
        run_result["scores"]["source_val"] = {"value": run_result["source_val"], "count": 10}
        formats.write_record(path, run_result)
        path.with_name(formats.MODEL_FILE).touch()
    return advstyle.report(directory)


@pytest.mark.parametrize(
    ("accuracies", "expected_name", "expected_reason"),
    [
        ([71, 70, 74], "candidate, a, seed 1", "largest paired gain over none in accuracy, +20.7 points"),
        ([45, 65, 55], "candidate, a, seed 0", "which is not a clear gain"),
        ([40, 42, 41], "none, a, seed 0", "No method has a paired gain"),
        ([50, 51, 52], "none, a, seed 0", "No method has a paired gain"),
    ],
)
def test_selection_follows_paired_gain_and_discloses_it(tmp_path, accuracies, expected_name, expected_reason):
    report = report_sweep(tmp_path, {"none": {"a": [50, 51, 52]}, "candidate": {"a": accuracies}})
    assert report.ship.name == expected_name
    for text in (str(report.ship), report.page.read_text()):
        assert expected_reason in text
        assert "target scores were used to select" in text


def test_selection_ignores_gain_over_subset_of_sources(tmp_path):
    accuracies = {"none": {"a": [50], "b": [50]}, "partial": {"a": [70], "b": [None]}, "full": {"a": [75], "b": [55]}}
    assert report_sweep(tmp_path, accuracies).ship.trial.row == "full"


def test_selection_does_not_fall_back_to_worse_method_with_weights(tmp_path):
    report = report_sweep(tmp_path, {"none": {"a": [50]}, "candidate": {"a": [70]}})
    (report.ship.run_directory / formats.MODEL_FILE).unlink()
    assert advstyle.report(tmp_path).ship is None


@pytest.mark.parametrize(
    ("stored_fields", "is_selected"),
    [({"command": "reproduce"}, False), ({"title": "Table 1"}, False), ({"title": COMPARE_TITLE}, True)],
)
def test_only_compare_selects_run(tmp_path, stored_fields, is_selected):
    report_sweep(tmp_path, {"none": {"a": [50]}, "candidate": {"a": [70]}})
    sweep = json.loads((tmp_path / SWEEP).read_text())
    del sweep["command"]
    (tmp_path / SWEEP).write_text(json.dumps(sweep | stored_fields))
    report = advstyle.report(tmp_path)
    assert (report.ship is not None) == is_selected
    assert ("advstyle export" in report.page.read_text()) == is_selected


def test_intervals_are_clipped_to_possible_range(tmp_path):
    report = report_sweep(tmp_path, {"none": {"a": [10, 60]}, "candidate": {"a": [90, 50]}})
    assert report.verdicts["candidate"].pooled.interval == (-100, 100)
    with (tmp_path / "summary.csv").open() as file:
        intervals = {(record["gain_over"], record["low"], record["high"]) for record in csv.DictReader(file)}
    assert intervals == {("", "0.0", "100.0"), ("none", "-100.0", "100.0")}


def test_source_only_report_has_interval_and_warning(tmp_path):
    report = report_run(tmp_path, make_run_result({}))
    assert "95% interval 83–100%, from 20 images" in report.page.read_text()
    for text in (str(report), report.page.read_text(), (tmp_path / "tables.md").read_text()):
        assert "No target domain was tested" in text


def test_pooled_headline_has_wilson_interval():
    pooled, domain_mean, _ = build_headlines(make_run_result({"b": make_score(8, 6), "c": make_score(9, 7)}))
    expected = binomtest(30, 40).proportion_ci(method="wilson")
    assert pooled.interval == pytest.approx([100 * expected.low, 100 * expected.high])
    assert domain_mean.interval == pytest.approx(pooled.interval, abs=3)


def test_corrupted_copies_count_once_and_are_not_a_target_domain(tmp_path):
    score = make_score(40, 40, class_size=50) | {"severities": [80.0] * 5}
    page = report_run(tmp_path, make_run_result({"fog": score, "snow": score})).page.read_text()
    assert "95% interval 58–92%, from 20 images" in page
    assert "No target domain was tested" in page


@pytest.mark.parametrize(("correct_dogs", "is_missed"), [(8, True), (9, False)])
def test_export_is_suggested_only_if_requested_recall_is_reached(tmp_path, correct_dogs, is_missed):
    run_result = make_run_result({"far": make_score(10, correct_dogs)}, threshold=THRESHOLD)
    report = report_run(tmp_path, run_result)
    assert (report.ship is None) == is_missed
    assert "No target domain" not in str(report)
    for text in (list_next_steps(run_result, ["data"], tmp_path)[-1], report.page.read_text()):
        assert ("90% recall of dog was missed on: far (80.0%)" in text) == is_missed
        assert ("advstyle export" in text) != is_missed
        assert not is_missed or "to ship" not in text.lower()


@pytest.mark.parametrize(("detected_count", "expected"), [(6, "was missed"), (10, "has not been measured")])
def test_export_is_not_suggested_for_unscored_threshold(tmp_path, detected_count, expected):
    advice = format_export_advice({}, THRESHOLD | {"found": detected_count}, tmp_path)
    assert expected in advice
    assert "advstyle export" not in advice
