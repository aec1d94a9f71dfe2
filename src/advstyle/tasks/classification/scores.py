"""Classification metrics: matching a data set's classes to the model's, per-image records and their scores."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from advstyle.data.catalog import Catalog, normalize_name
from advstyle.data.findings import Finding, format_count
from advstyle.datasets.classification_benchmarks import CifarArrays
from advstyle.errors import InputError
from advstyle.runs.formats import Score
from advstyle.runs.metrics import compute_class_metrics

if TYPE_CHECKING:
    from torch import Tensor


def match_classes(catalog: Catalog, model_classes: list[str]) -> tuple[Catalog, list[str]]:
    """Relabel a catalog with the model's class indices, matching by name.

    Args:
        catalog: The data set to evaluate.
        model_classes: The model's class names. Other classes get higher indices, so their images count as errors.

    Returns:
        The relabeled catalog, and warnings.

    Raises:
        InputError: If no class of `catalog` is in `model_classes`.
    """
    warnings = []
    names = normalize_class_names(model_classes, catalog.classes)
    if (
        isinstance(catalog.images, CifarArrays)
        and len(names) == len(model_classes)
        and not set(names) & set(model_classes)
    ):
        names = model_classes
        warnings.append(f"CIFAR numbers its classes in alphabetical order: 0 is read as {model_classes[0]}, and so on.")
    model_class_set = set(model_classes)
    class_sizes = catalog.count_labels().sum(axis=0)
    unknown_counts = {
        name: int(size) for name, size in zip(names, class_sizes, strict=True) if size and name not in model_class_set
    }
    if unknown_counts and len(unknown_counts) == np.count_nonzero(class_sizes):
        dataset_classes = Finding(
            "classes", f"No class of {catalog.name} is one of the model's. It has:", list(unknown_counts)
        )
        raise InputError(
            f"{dataset_classes.format_brief()}. {Finding('classes', 'The model has:', model_classes).format_brief()}."
        )
    if unknown_counts:
        summary = (
            f"{format_count(sum(unknown_counts.values()), 'image')} count as errors, since the model lacks the class:"
        )
        warnings.append(Finding("classes", summary, list(unknown_counts)).format_brief())
    index_by_name = {name: index for index, name in enumerate([*model_classes, *unknown_counts])}
    label = np.array([*(index_by_name.get(name, -1) for name in names), -1])[catalog.label]
    return replace(catalog, classes=list(index_by_name), label=label), warnings


def normalize_class_names(model_classes: list[str], names: list[str]) -> list[str]:
    """Return `names`, replacing each that matches exactly one model class up to letter case and Unicode form."""
    exact_names = set(model_classes)
    name_counts = Counter(map(normalize_name, model_classes))
    spelling = {normalize_name(name): name for name in model_classes if name_counts[normalize_name(name)] == 1}
    return [name if name in exact_names else spelling.get(normalize_name(name), name) for name in names]


MAX_RECORDED_CLASSES = 100  # limits memory use; with more classes there is no AUC
_CALIBRATION_BIN_COUNT = 15


def to_records(predicted: Tensor, probabilities: Tensor) -> np.ndarray:
    """Return one record per image: the predicted class, its log odds, then the log odds of every class.

    Unlike probabilities, log odds distinguish confident predictions in float32.
    """
    import torch

    log_odds = torch.logit(probabilities.nan_to_num(), eps=1e-15)
    columns = [predicted[:, None], log_odds.gather(1, predicted[:, None])]
    return torch.cat([*columns, log_odds] if log_odds.shape[1] <= MAX_RECORDED_CLASSES else columns, 1).float().numpy()


def get_predicted_classes(records: np.ndarray) -> np.ndarray:
    """Return the predicted class index of each record."""
    return records[:, 0].astype(np.int64)


def get_probabilities(records: np.ndarray) -> np.ndarray:
    """Return the probability of the predicted class, followed by those of all classes if they were recorded."""
    return 1 / (1 + np.exp(-records[:, 1:].astype(np.float64)))


def score_records(records: np.ndarray, labels: np.ndarray, classes: list[str], copies: int = 1) -> Score:
    """Compute the accuracy and the other classification metrics.

    Args:
        records: The result of `to_records`.
        labels: The true class indices.
        classes: The class names.
        copies: The number of records of each image.
    """
    predicted = get_predicted_classes(records)
    pairs, counts = np.unique(np.stack([labels, predicted], 1), axis=0, return_counts=True)
    confusion = np.column_stack([pairs, counts]).tolist()
    is_correct = labels == predicted
    return {
        "value": 100 * float(is_correct.mean()),
        "count": len(records),
        **compute_class_metrics(confusion, classes, copies),  # type: ignore[typeddict-item]
        "auc": _compute_auc(records[:, 2:], labels),
        "calibration_error": _compute_calibration_error(get_probabilities(records[:, :2])[:, 0], is_correct),
        "confusion": confusion,
    }


def _compute_auc(log_odds: np.ndarray, labels: np.ndarray) -> float | None:
    """Return the one-vs-rest AUC in percent, averaged over the model's classes that occur in `labels`."""
    present = np.unique(labels)
    if len(present) < 2 or not len(scored_classes := present[present < log_odds.shape[1]]):
        return None
    from sklearn.metrics import roc_auc_score  # imported here, because `predict` does not need scikit-learn

    return round(
        100 * float(np.mean([roc_auc_score(labels == index, log_odds[:, index]) for index in scored_classes])), 2
    )


def _compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error (Guo et al., 2017), in percentage points."""
    gaps = np.bincount(
        (confidence * _CALIBRATION_BIN_COUNT).astype(int).clip(max=_CALIBRATION_BIN_COUNT - 1),
        weights=confidence - is_correct,
    )
    return round(100 * float(np.abs(gaps).sum()) / len(is_correct), 2)
