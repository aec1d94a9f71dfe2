"""The arithmetic of a classifier's probabilities, thresholds and scores."""

import numpy as np
import pytest
import timm
import torch
from scipy.special import softmax
from scipy.stats import binomtest

from advstyle.models.backbones import get_classifier
from advstyle.runs.metrics import compute_class_metrics, compute_wilson_interval, exceeds_chance_level, is_imbalanced
from advstyle.tasks.classification import add_to_logits
from advstyle.tasks.classification.decision import (
    fit_calibration,
    fit_threshold,
    make_identity_calibration,
)
from advstyle.tasks.classification.scores import score_records, to_records

RARE = np.array([0.95, 0.05])
EVEN = np.array([0.5, 0.5])


def sample_logits(rng, count, scale=1.0):
    """Labels at 95:5, and logits that would be calibrated for equal classes, times `scale`."""
    labels = (np.arange(count) % 20 == 0).astype(int)
    return scale * np.column_stack([np.zeros(count), 2 * rng.normal(2 * labels - 1)]), labels


def test_calibration_recovers_temperature_and_prior():
    fitted = fit_calibration(*sample_logits(np.random.default_rng(0), 20_000, scale=3), RARE, EVEN)
    assert fitted["temperature"] == pytest.approx(3, rel=0.07)
    assert np.diff(fitted["bias"])[0] == pytest.approx(np.log(5 / 95), abs=0.15)


@pytest.mark.parametrize("labels", [[], [0] * 30, [0] * 28 + [1] * 2, [0, 1] * 15])
def test_calibration_of_constant_logits_returns_prior(labels):
    fitted = fit_calibration(np.zeros((len(labels), 2)), np.array(labels, dtype=int), RARE, EVEN)
    assert softmax(fitted["bias"]) == pytest.approx(RARE, abs=1e-3)


@pytest.mark.parametrize("margin", [0.5, 3, 50, 1e6])
def test_calibration_regularizes_temperature_on_separable_sample(margin):
    labels = np.arange(30) % 2
    temperature = fit_calibration(margin * np.eye(2)[labels], labels, EVEN, EVEN)["temperature"]
    assert temperature <= 1.001 and (temperature > 0.5 if margin >= 3 else margin / temperature < np.log(99))


def test_calibration_keeps_initial_bias_of_absent_classes():
    logits, labels = sample_logits(np.random.default_rng(0), 200)
    prior = np.array([0.9, 0.05, 0.05, 0])
    sampled = np.array([1, 1, 1, 0]) / 3
    bias = fit_calibration(np.pad(logits, ((0, 0), (0, 2))), labels, prior, sampled)["bias"]
    assert bias[2:] == pytest.approx([np.log(0.15), 0])


@pytest.mark.parametrize(("images", "recall"), [(400, 0.95), (2000, 0.9), (400, 0.5)])
def test_threshold_reaches_recall_in_expectation(images, recall):
    rng = np.random.default_rng(0)
    test_margins = 2 * rng.normal(1, size=20_000)
    thresholds = [
        fit_threshold(*sample_logits(rng, images), 1, "rare", recall, make_identity_calibration(2)) for _ in range(300)
    ]
    assert all(t["enough"] and t["found"] >= recall * t["images"] for t in thresholds)
    assert recall - 0.01 <= np.mean([(test_margins + t["offset"] > 0).mean() for t in thresholds]) <= recall + 0.06


def test_threshold_approximates_recall_with_three_positives():
    """The lowest of three alone would give 75%."""
    rng = np.random.default_rng(0)
    test_margins = 2 * rng.normal(1, size=20_000)
    thresholds = [
        fit_threshold(*sample_logits(rng, 60), 1, "rare", 0.95, make_identity_calibration(2)) for _ in range(300)
    ]
    assert (
        not thresholds[0]["enough"]
        and 0.92 < np.mean([(test_margins + t["offset"] > 0).mean() for t in thresholds]) < 0.98
    )


@pytest.mark.parametrize("images", [2, 50])
def test_threshold_is_zero_for_separated_classes(images):
    labels = np.repeat([0, 1], images)
    assert (
        fit_threshold(np.array([[1.0, 0], [0, 9]])[labels], labels, 1, "b", 0.9, make_identity_calibration(2))["offset"]
        == 0
    )


def test_threshold_reaches_recall_with_tied_logits():
    threshold = fit_threshold(np.tile([3.0, 0, 1], (9, 1)), np.arange(9) % 3, 1, "b", 1, make_identity_calibration(3))
    assert threshold["found"] == 3 and threshold["offset"] > 3 and not threshold["enough"]


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "levit_128s"])
def test_add_to_logits_supports_timm_heads(name):
    model = timm.create_model(name, num_classes=3).eval()
    images = torch.randn(1, 3, 224, 224)
    images = images[..., :160, :160] if name == "test_vit" else images
    before = model(images)
    add_to_logits(model, get_classifier(model), torch.tensor([0, 2.0, 0]), images.shape[2:])
    assert (model(images) - before)[0].tolist() == pytest.approx([0, 2, 0], abs=1e-4)


def test_class_metrics_detect_majority_classifier():
    majority, perfect = (compute_class_metrics([[0, 0, 95], [1, predicted, 5]], "ab") for predicted in (0, 1))
    assert (majority["balanced_accuracy"], majority["recall"], majority["precision"]) == (
        50,
        {"a": 100, "b": 0},
        {"a": 95},
    )
    assert not exceeds_chance_level(majority) and exceeds_chance_level(perfect, clearly=True)
    assert is_imbalanced(majority["support"]) and is_imbalanced({"a": 49, "b": 49, "c": 2})
    assert not is_imbalanced({"a": 60, "b": 40})


def test_intervals_match_wilson_and_reach_nominal_coverage():
    for hits, count in [(0, 5), (3, 7), (200, 200)]:
        expected = binomtest(hits, count).proportion_ci(method="wilson")
        assert compute_wilson_interval(100 * hits / count, count) == pytest.approx(100 * np.array(expected), abs=1e-9)
    draws = np.random.default_rng(0).binomial([190, 10], [0.9, 0.7], (1000, 2)).tolist()
    spans = [compute_class_metrics([[0, 0, a], [0, 1, 190 - a], [1, 1, b], [1, 0, 10 - b]], "ab") for a, b in draws]
    assert 0.93 < np.mean([low <= 80 <= high for low, high in (s["balanced_interval"] for s in spans)]) < 0.99


def test_calibration_error_and_small_records_for_many_classes():
    probabilities = torch.zeros(10, 1000, dtype=torch.float64)
    probabilities[:, :2] = torch.tensor([0.9, 0.1])
    records = to_records(probabilities.argmax(1), probabilities)
    score = score_records(records, np.repeat([0, 1], [6, 4]), list(map(str, range(1000))))
    assert records.shape == (10, 2) and score["auc"] is None and score["calibration_error"] == 30
