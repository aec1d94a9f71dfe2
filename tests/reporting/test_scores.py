import shlex

import pytest

import advstyle
from advstyle.reporting.scores import build_run_tables
from advstyle.runs import formats
from advstyle.runs.metrics import compute_class_metrics
from tests.reporting.factories import create_sweep, make_result


def make_imbalanced_score(true_negatives, true_positives):
    """Return the score on a set of 95 negative and 5 positive images."""
    counts = [[0, 0, true_negatives], [0, 1, 95 - true_negatives], [1, 1, true_positives], [1, 0, 5 - true_positives]]
    confusion = [entry for entry in counts if entry[2]]
    return {"value": float(true_negatives + true_positives), "count": 100, "confusion": confusion}


def report_scores(directory, scores_by_row):
    """Report a sweep in which `scores_by_row[row][seed]` is `(target_score, validation_score)`."""
    accuracies = {row: {"a": [target["value"] for target, _ in scores]} for row, scores in scores_by_row.items()}
    create_sweep(directory, accuracies)
    for row, scores_by_seed in scores_by_row.items():
        for seed, (target_score, validation_score) in enumerate(scores_by_seed):
            run_directory = directory / row / "a" / f"seed{seed}"
            result = formats.read_result(run_directory)
            result["scores"] = {"targets": {"far": target_score}, "source_val": validation_score, "source_test": None}
            formats.write_record(run_directory / formats.RESULT_FILE, result)
            (run_directory / formats.MODEL_FILE).touch()
    return advstyle.report(directory)


def test_imbalanced_verdict_uses_balanced_accuracy_and_warns_of_constant_model(tmp_path):
    constant_score = make_imbalanced_score(95, 0)
    validation_score = make_imbalanced_score(90, 5)
    scores_by_row = {
        "none": [(constant_score, constant_score)] * 3,
        "candidate": [(make_imbalanced_score(true_negatives, 5), validation_score) for true_negatives in (80, 81, 82)],
    }
    report = report_scores(tmp_path, scores_by_row)
    verdict = report.verdicts["candidate"]
    assert verdict.headline.startswith("in balanced accuracy, a gain over none, +42.6")
    assert verdict.pooled.mean == pytest.approx(-9)
    assert "-9.0" in verdict.details[-1]
    assert str(report).startswith("Balanced accuracy")
    for text in (str(report), report.page.read_text(), (tmp_path / "tables.md").read_text()):
        assert "none is no better than always guessing one class on: far (3 of 3 runs)" in text
        assert "candidate is no better" not in text


@pytest.mark.slow
def test_seed_is_selected_by_balanced_validation_accuracy(tmp_path):
    high = make_imbalanced_score(90, 5)
    medium = make_imbalanced_score(90, 4)
    low = make_imbalanced_score(95, 1)
    perfect = make_imbalanced_score(95, 5)
    directory = tmp_path / "a b"
    report = report_scores(
        directory, {"overfit": [(low, perfect), (low, high)], "robust": [(high, low), (medium, high)]}
    )
    assert shlex.split(report.ship.command())[2] == str(directory / "robust/a/seed1")
    assert "<pre>advstyle export robust/a/seed1 --out" in report.page.read_text()
    for weights_path in directory.rglob(formats.MODEL_FILE):
        weights_path.unlink()
    assert advstyle.report(directory).ship is None


def test_run_tables_include_iou_by_class():
    result = make_result(50.0, "far", ["road", "sky", "boat"], {"iou": {"road": 80.0, "sky": 20.0, "boat": None}})
    assert build_run_tables(result)[-1].lines == [["road", "80.0"], ["sky", "20.0"]]


def test_truncated_class_table_retains_threshold_class_and_lowest_recalls():
    classes = [f"c{index}" for index in range(50)]
    confusion = []
    for index in range(50):
        confusion.append([index, index, index + 1])
        confusion.append([index, (index + 1) % 50, 9])
    result = make_result(50.0, "far", classes, compute_class_metrics(confusion, classes))
    result["threshold"] = {"label": "c49", "recall": 1}
    class_table = build_run_tables(result, max_class_rows=3)[-1]
    assert [line[1] for line in class_table.lines] == ["c0", "c1", "c49"]
