import numpy as np
import pytest
from scipy.stats import ttest_rel

from advstyle.reporting import main_table
from advstyle.reporting.estimates import average_columns, compute_verdicts
from advstyle.reporting.results import load_results
from advstyle.runs.sweep import read_sweep, write_sweep
from advstyle.settings import resolve_settings
from advstyle.studies.study import make_methods_study
from tests.reporting.factories import create_sweep


def compute_verdicts_by_row(directory, accuracies, **options):
    results = load_results(create_sweep(directory, accuracies, **options))
    return {verdict.row: verdict for verdict in compute_verdicts(results)}


def test_interval_matches_paired_t_test_over_seeds(tmp_path):
    baseline = {"a": [40, 50, 60], "b": [20, 22, 21]}
    candidate = {"a": [46, 57, 65], "b": [30, 33, 30]}
    verdict = compute_verdicts_by_row(tmp_path, {"candidate": candidate, "none": baseline})["candidate"]
    baseline_means = np.mean(list(baseline.values()), axis=0)
    candidate_means = np.mean(list(candidate.values()), axis=0)
    expected = ttest_rel(candidate_means, baseline_means).confidence_interval()
    assert verdict.pooled.interval == pytest.approx(tuple(expected))
    assert "a gain over none, +8.0 points" in str(verdict)
    assert "source domain: a cost, -4.0" in str(verdict)


def test_interval_coverage_with_seed_effect_common_to_all_sources():
    rng = np.random.default_rng(0)
    source_effects = np.array([[-6], [1], [2], [7]])
    covered_count = 0
    for _ in range(1000):
        seed_effects = rng.normal(0, 2, 3)
        gains = source_effects + seed_effects + rng.normal(0, 1, (4, 3))
        grid = {str(source): dict(enumerate(seed_gains)) for source, seed_gains in enumerate(gains.tolist())}
        low, high = average_columns(grid).interval
        covered_count += low < source_effects.mean() < high
    assert 930 <= covered_count <= 970


@pytest.mark.parametrize(
    ("candidate_accuracies", "expected_text"),
    [
        ([53, 49, 55], "no clear gain over none"),
        ([40, 41, 40], "worse than none"),
        ([55, 55, 55], "gives no interval"),
        ([None, None, None], "no pair of runs has finished"),
    ],
)
def test_headline_describes_interval(tmp_path, candidate_accuracies, expected_text):
    verdicts = compute_verdicts_by_row(tmp_path, {"none": {"a": [50] * 3}, "candidate": {"a": candidate_accuracies}})
    assert expected_text in verdicts["candidate"].headline


def test_single_seed_has_no_interval_with_multiple_sources(tmp_path):
    baseline = {"a": [50], "b": [50], "c": [50], "d": [50]}
    candidate = {"a": [67], "b": [68], "c": [69], "d": [70]}
    verdict = compute_verdicts_by_row(tmp_path, {"none": baseline, "candidate": candidate})["candidate"]
    assert "one seed" in verdict.headline
    assert "interval" not in str(verdict)
    assert "±" not in main_table(tmp_path)


def test_paired_mean_excludes_seeds_with_failed_runs(tmp_path):
    baseline = {"easy": [80] * 3, "hard": [20] * 3}
    candidate = {"easy": [90, 91, 92], "hard": [20, 21, None]}
    verdict = compute_verdicts_by_row(tmp_path, {"none": baseline, "candidate": candidate})["candidate"]
    assert verdict.pooled.mean == 5.5
    assert verdict.pooled.seed_count == 2
    assert verdict.excluded_run_count == 2
    assert "| candidate | 91.0 ± 1.0 | 20.5 ± 0.7 | 55.5 ± 0.7 |" in main_table(tmp_path)


def test_baseline_and_control_are_selected_within_group(tmp_path):
    accuracy_by_row = {"strong": 55, "plain": 50, "candidate": 58, "large": 70, "large-styled": 72}
    accuracies = {row: {"a": [accuracy]} for row, accuracy in accuracy_by_row.items()}
    row_fields = {"large": {"group": "g"}, "large-styled": {"group": "g"}}
    verdicts = compute_verdicts_by_row(tmp_path, accuracies, row_fields=row_fields)
    baselines = {row: verdict.baseline for row, verdict in verdicts.items()}
    assert baselines == {"strong": "plain", "candidate": "plain", "large-styled": "large"}
    assert verdicts["candidate"].over_control.mean == 3
    assert verdicts["large-styled"].over_control is None


@pytest.mark.parametrize(
    ("overrides", "is_comparable"),
    [({"backbone": "resnet18"}, True), ({"recipe": "quick"}, False), ({"task": "reid"}, False)],
)
def test_control_must_differ_only_in_style_layers(tmp_path, overrides, is_comparable):
    create_sweep(tmp_path, {"plain": {"a": [50]}, "strong": {"a": [55]}, "advstyle": {"a": [58]}})
    sweep = read_sweep(tmp_path)
    study = make_methods_study(["plain", "strong", "advstyle"], "single-source")
    for row, study_row in zip(sweep.rows, study.rows, strict=True):
        row.settings = resolve_settings(**overrides, **study_row.settings).get_identity()
    write_sweep(tmp_path, sweep)
    _, advstyle_verdict = compute_verdicts(load_results(tmp_path))
    assert ("Beyond augmentation alone" in str(advstyle_verdict)) == is_comparable
