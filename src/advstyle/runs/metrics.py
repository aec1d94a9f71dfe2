"""A classifier's metrics, computed from stored confusion counts. This module uses only the standard library."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean
from typing import Any, TypedDict

Confusion = list[list[int]]
"""A sparse confusion matrix: `[true class, predicted class, count]` for each nonzero count."""

_IMBALANCE_THRESHOLD = 0.25  # reached by two classes at 75:25
_Z_95 = NormalDist().inv_cdf(0.975)


class ClassMetrics(TypedDict, total=False):
    """A classifier's metrics on one set, in percent. The 95% intervals cover the sampling error of its images."""

    interval: list[float]  # of accuracy
    balanced_accuracy: float  # the mean of `recall`
    balanced_interval: list[float]
    support: dict[str, int]  # the image count of each class that is present
    recall: dict[str, float]
    precision: dict[str, float]  # of each class that was predicted


def compute_class_metrics(confusion: Confusion, classes: Sequence[str], copies: int = 1) -> ClassMetrics:
    """Compute the per-class metrics and the intervals of one set.

    Args:
        confusion: The confusion counts.
        classes: The class names.
        copies: How often each image was scored. The intervals count each image once.

    Returns:
        The metrics.
    """
    support: Counter[str] = Counter()
    predicted: Counter[str] = Counter()
    correct: Counter[str] = Counter()
    for true_index, predicted_index, count in confusion:
        support[classes[true_index]] += count
        predicted[classes[predicted_index]] += count
        if true_index == predicted_index:
            correct[classes[true_index]] += count
    recall = {name: 100 * correct[name] / count for name, count in support.items()}
    balanced = fmean(recall.values())

    # Combine the classes' intervals by Zou and Donner's method of variance estimates recovery.
    intervals = {name: compute_wilson_interval(recall[name], count / copies) for name, count in support.items()}
    lower_margin = math.hypot(*(recall[name] - low for name, (low, _) in intervals.items())) / len(support)
    upper_margin = math.hypot(*(high - recall[name] for name, (_, high) in intervals.items())) / len(support)
    return ClassMetrics(
        interval=compute_wilson_interval(100 * correct.total() / support.total(), support.total() / copies),
        balanced_accuracy=balanced,
        balanced_interval=[max(0.0, balanced - lower_margin), min(100.0, balanced + upper_margin)],
        support=dict(support),
        recall=recall,
        precision={name: 100 * correct[name] / predicted[name] for name in classes if name in predicted},
    )


def compute_wilson_interval(percent: float, count: float) -> list[float]:
    """Return Wilson's 95% interval for a percentage of `count` images."""
    fraction = percent / 100
    weight = _Z_95**2 / count
    center = fraction + weight / 2
    margin = math.sqrt(weight * fraction * (1 - fraction) + weight**2 / 4)
    return [min(100.0, max(0.0, 100 * (center + sign * margin) / (1 + weight))) for sign in (-1, 1)]


def is_imbalanced(support: Mapping[str, int]) -> bool:
    """Test the total variation distance from uniform classes, which bounds accuracy minus balanced accuracy."""
    total = sum(support.values())
    return sum(abs(count / total - 1 / len(support)) for count in support.values()) / 2 >= _IMBALANCE_THRESHOLD


def exceeds_chance_level(metrics: ClassMetrics, *, clearly: bool = False) -> bool:
    """Return whether balanced accuracy, or with `clearly` its whole interval, beats a constant prediction."""
    class_count = len(metrics.get("support", ()))
    if class_count < 2:
        return True
    value = metrics["balanced_interval"][0] if clearly else metrics["balanced_accuracy"]
    return value > 100 / class_count + 1e-9


def get_balanced_accuracies(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return the balanced accuracy of each of the named `scores` that has one."""
    return {name: score["balanced_accuracy"] for name, score in scores.items() if "balanced_accuracy" in score}


def count_copies(score: Mapping[str, Any]) -> int:
    """Return how often each image of a score was scored: once per corruption severity, or else once."""
    return len(score.get("severities", ())) or 1
