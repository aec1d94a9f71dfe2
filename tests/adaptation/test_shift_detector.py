import numpy as np
import pytest
import torch

from advstyle.adaptation.drift import ShiftDetector, compare_activations
from advstyle.adaptation.statistics import fit_statistics, sample_source_images
from advstyle.runs.migrations import migrate_statistics

WIDTH = 64
EVEN_LABELS = torch.arange(240) % 3


def make_activations(rows):
    return {"style": rows, "content": rows}


def make_rows(labels):
    return 6 * torch.eye(WIDTH)[labels] + torch.randn(len(labels), WIDTH)


@pytest.fixture
def statistics():
    torch.manual_seed(0)
    return fit_statistics(make_activations(make_rows(EVEN_LABELS)), labels=EVEN_LABELS)


def test_source_sample_covers_all_of_120_classes():
    labels = np.tile(np.repeat(np.arange(120), 4), 2)
    indices = sample_source_images(labels, np.arange(480), np.arange(480, 960), (32, 32))
    assert len(set(labels[indices[:85]])) == 85
    assert len(set(labels[indices[85:]])) == 120
    assert (np.bincount(labels[indices[85:]]) >= 4).sum() == 8


def test_source_of_video_frames_accepts_new_scenes_and_detects_shift():
    torch.manual_seed(0)
    frames = torch.randn(20, WIDTH)[torch.randperm(240) % 20] + 0.05 * torch.randn(240, WIDTH)
    statistics = fit_statistics(make_activations(frames))
    assert not compare_activations(statistics, [make_activations(torch.randn(100, WIDTH))]).shifted
    assert compare_activations(statistics, [make_activations(torch.randn(100, WIDTH) + 2)]).shifted


@pytest.mark.parametrize("labels", [EVEN_LABELS, EVEN_LABELS * 0, EVEN_LABELS[:12]], ids=["even", "one-class", "12"])
def test_class_mix_is_not_a_shift(statistics, labels):
    assert not compare_activations(statistics, [make_activations(make_rows(labels))]).shifted


def test_offset_below_the_median_limit_is_detected_by_the_mean(statistics):
    comparison = compare_activations(statistics, [make_activations(make_rows(EVEN_LABELS) * 0.8 + 0.8)])
    assert (comparison.medians < comparison.limits).all()
    assert comparison.has_mean_shift and comparison.shifted


@pytest.mark.parametrize("has_new_keys", [True, False])
def test_minority_of_identical_outliers_is_detected(statistics, has_new_keys):
    if not has_new_keys:
        statistics = {key: value for key, value in statistics.items() if not key.startswith(("class_", "duplicate_"))}
        statistics = migrate_statistics(statistics, {})
    rows = torch.cat([make_rows(EVEN_LABELS[:120]), torch.full((80, WIDTH), -5.0)])
    comparison = compare_activations(statistics, map(make_activations, rows.split(32)))
    assert comparison.shifted
    assert comparison.outlier_fraction == pytest.approx(0.4, abs=0.02)


def test_one_shifted_subset_of_three_is_significant(statistics):
    detector = ShiftDetector(statistics)
    for name, offset in (("a", 0), ("b", 0.9), ("c", 0)):
        detector.add_batch(make_activations(make_rows(EVEN_LABELS[:60]) * 0.8 + offset), [name] * 60)
    assert not detector.compare_all().shifted
    assert [name for name, row in detector.compare_subsets().items() if detector.is_subset_significant(row)] == ["b"]
