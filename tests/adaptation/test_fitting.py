from contextlib import suppress

import pytest
import torch
from torch import nn

import advstyle
from advstyle.adaptation.fitting import count_distinct_images
from advstyle.adaptation.head import _solve_ridge, predict_out_of_fold

CLASS_COUNT = 8
CLASS_MEANS = 5 * torch.eye(CLASS_COUNT, 24)
EVEN_LABELS = torch.arange(240) % CLASS_COUNT


def make_images(labels, shift=0.0):
    offset = shift * CLASS_MEANS[0] + 2.0 * (shift > 0) * (torch.arange(24) >= CLASS_COUNT)
    return (CLASS_MEANS[labels] + torch.randn(len(labels), 24) + offset)[:, :, None, None]


def make_classifier(norm):
    model = nn.Sequential(norm(24), nn.Flatten(), nn.Linear(24, CLASS_COUNT)).eval()
    model[2].load_state_dict({"weight": CLASS_MEANS, "bias": torch.zeros(CLASS_COUNT)})
    return model


def measure_gain(norm, labels, shift):
    """Return the change in accuracy on new images with the same `labels`; a refusal changes nothing."""
    torch.manual_seed(0)
    model = make_classifier(norm)
    test_images = make_images(labels, shift)
    correct_before = model(test_images).argmax(1) == labels
    with suppress(advstyle.RefusedError):
        advstyle.align(model, [(make_images(EVEN_LABELS), EVEN_LABELS)], [make_images(labels, shift)])
    return (model(test_images).argmax(1) == labels).float().mean() - correct_before.float().mean()


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
@pytest.mark.parametrize("shift", [0.1, 1.0])
@pytest.mark.parametrize("present_count", [1, 2, 4, 6, 7])
def test_align_keeps_accuracy_when_classes_are_missing(norm, shift, present_count):
    assert measure_gain(norm, torch.arange(240) % present_count, shift) >= -0.02


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm2d])
@pytest.mark.parametrize("present_count", [6, 8])
def test_align_gains_under_a_large_offset(norm, present_count):
    assert measure_gain(norm, torch.arange(240) % present_count, 1.0) > 0.25


def test_out_of_fold_logits_do_not_memorize_random_labels():
    torch.manual_seed(0)
    features = torch.randn(200, 600)
    labels = torch.arange(200) % 2
    logits = predict_out_of_fold(torch.randn(600, 2), torch.zeros(2), features, labels, balanced=False)
    assert (logits.argmax(1) == labels).float().mean() < 0.62


@pytest.mark.parametrize("shape", [(30, 5), (5, 30)])
def test_ridge_matches_the_dual_solution(shape):
    features = torch.randn(shape)
    targets = torch.randn(shape[0], 2)
    expected = features.T @ torch.linalg.solve(features @ features.T / shape[0] + torch.eye(shape[0]), targets)
    torch.testing.assert_close(_solve_ridge(features, targets, torch.tensor(1.0)), expected, atol=1e-4, rtol=1e-4)


def test_ridge_accepts_more_rows_than_a_gram_matrix_could_hold():
    weights = _solve_ridge(torch.ones(200_000, 1), torch.full((200_000, 1), 1 / 200_000), torch.tensor(1.0))
    assert weights.item() == pytest.approx(0.5)


def test_distinct_images_counts_duplicates_across_chunks():
    features = torch.randn(200, 16).repeat(3, 1)
    assert count_distinct_images(features, {"gap": torch.tensor(1.0)}) == pytest.approx(200)
