"""From logits to labels and probabilities: calibration and the recall threshold. Does not import torch."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from advstyle.errors import InputError, make_unknown_name_error
from advstyle.runs.formats import Calibration, RunMetadata, Threshold, get_classes
from advstyle.tasks.classification.scores import normalize_class_names

TEMPERATURE_RANGE = (0.1, 10.0)
# Standard deviations of Gaussian priors. Without them, a few correctly classified validation images would drive the
# temperature to zero.
_LOG_TEMPERATURE_STD = math.log(2)
_BIAS_STD = 1.0


def fit_calibration(logits: np.ndarray, labels: np.ndarray, prior: np.ndarray, sampled: np.ndarray) -> Calibration:
    """Fit a temperature and a bias per class by maximum a posteriori (Alexandari et al., 2020).

    The bias starts from `log(prior / sampled)`, and keeps that value for a class without validation images.

    Args:
        logits: The `(N, classes)` validation logits. N may be 0.
        labels: Their class indices.
        prior: The fraction of the training images in each class.
        sampled: The fraction of the sampled batches in each class.
    """
    bias = np.log(np.divide(prior, sampled, out=np.ones(len(prior)), where=prior > 0))
    is_usable = (prior[labels] > 0) & np.isfinite(logits).all(1)
    present, labels, counts = np.unique(labels[is_usable], return_inverse=True, return_counts=True)
    if len(present) < 2:
        return Calibration(temperature=1.0, bias=bias.tolist(), images=0)

    from scipy.optimize import minimize  # imported here, because `predict` does not need SciPy
    from scipy.special import log_softmax

    logits = logits[is_usable][:, present].astype(np.float64)
    rows = np.arange(len(labels))
    weights = (prior[present] / counts)[labels]  # reweight validation to the class prior
    weights *= len(labels) / weights.sum()
    prior_std = np.array([_LOG_TEMPERATURE_STD, *[_BIAS_STD] * len(present)])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = logits * np.exp(-parameters[0])
        log_probabilities = log_softmax(scaled + bias[present] + parameters[1:], axis=1)
        residuals = np.exp(log_probabilities)
        residuals[rows, labels] -= 1
        gradient = np.array([-weights @ np.einsum("ij,ij->i", residuals, scaled), *(weights @ residuals)])
        return -weights @ log_probabilities[rows, labels] + (
            (parameters / prior_std) ** 2
        ).sum() / 2, gradient + parameters / prior_std**2

    bounds = [tuple(np.log(TEMPERATURE_RANGE)), *[(None, None)] * len(present)]
    parameters = minimize(
        compute_loss_and_gradient, np.zeros(len(prior_std)), jac=True, bounds=bounds, options={"maxiter": 100}
    ).x
    bias[present] += parameters[1:]
    return Calibration(temperature=float(np.exp(parameters[0])), bias=bias.tolist(), images=len(labels))


def make_identity_calibration(class_count: int) -> Calibration:
    """Return the calibration that equals a plain softmax."""
    return Calibration(temperature=1.0, bias=[0.0] * class_count, images=0)


def validate_calibration(stored: Calibration, class_count: int) -> Calibration:
    """Return `stored` with float values. Raise `ValueError` if its size or a value is invalid."""
    values = np.array([stored["temperature"], *stored["bias"]], dtype=np.float64)
    if len(values) != class_count + 1 or not np.isfinite(values).all() or values[0] <= 0:
        raise ValueError("its calibration cannot be used.")
    return Calibration(temperature=values[0].item(), bias=values[1:].tolist(), images=stored["images"])


_TIE_TOLERANCE = 1e-4  # rounding can reverse the order of margins that are closer than this


def parse_recall(recall: Mapping[str, Any], classes: list[str]) -> tuple[int, float]:
    """Parse the setting `recall`.

    Args:
        recall: One class name and its recall, written as 0.95, 95% or 95.
        classes: The model's class names.

    Returns:
        The class index and the recall in (0, 1].

    Raises:
        InputError: If there is not exactly one entry, or its class or value is invalid.
    """
    if len(recall) != 1:
        raise InputError(f"`recall` takes one class, such as defect=0.95, but got {len(recall)}.")
    ((requested_name, value),) = recall.items()
    if (name := normalize_class_names(classes, [requested_name])[0]) not in classes:
        raise make_unknown_name_error("class", requested_name, classes)
    try:
        number = float(str(value).removesuffix("%"))
    except ValueError:
        number = math.nan
    fraction = number / 100 if str(value).endswith("%") or number >= 10 else number
    if not 0 < fraction <= 1:
        raise InputError(f"The `recall` of {name} must be above 0 and at most 1, such as 0.95, not {value}.")
    return classes.index(name), fraction


def require_examples(labels: np.ndarray, index: int, name: str) -> None:
    """Raise `InputError` unless `labels` contains the class `index`, whose name is `name`."""
    if not (labels == index).any():
        raise InputError(
            f"Source validation has no image of {name} to fit a threshold on. Add images of it, or omit `recall`."
        )


def fit_threshold(
    logits: np.ndarray, labels: np.ndarray, index: int, name: str, recall: float, calibration: Calibration
) -> Threshold:
    """Fit an offset to one class's logit, so that new source images reach `recall` on average.

    Args:
        new margin is below the k-th lowest of n margins with probability k / (n + 1), as in split conformal
            prediction. The threshold is midway between that margin and the next lower negative one, which adds no
            validation false positive and tolerates some distribution shift. It is stricter than the argmax only if
            that removes false positives and there are enough positive images.

    Args:
        logits: The `(N, classes)` validation logits.
        labels: Their class indices.
        index: The index of the positive class.
        name: Its name.
        recall: The requested recall, in (0, 1].
        calibration: Converts the threshold to a probability, if there are two classes.

    Raises:
        InputError: If `labels` does not contain `index`.
    """
    require_examples(labels, index, name)
    logits = np.nan_to_num(logits).astype(np.float64)
    margins = logits[:, index] - np.delete(logits, index, axis=1).max(1)
    positive_margins = np.sort(margins[labels == index])
    negative_margins = margins[labels != index]
    rank = min(len(positive_margins), math.floor((len(positive_margins) + 1) * (1 - recall) + 1e-9))
    quantile = positive_margins[max(rank, 1) - 1]
    lower_margins = negative_margins[negative_margins < quantile - _TIE_TOLERANCE]
    threshold = (quantile + lower_margins.max()) / 2 if len(lower_margins) else quantile - 1
    if not rank or not (lower_margins >= 0).any():
        threshold = min(threshold, 0.0)
    if not rank:
        threshold = min(threshold, _estimate_normal_quantile(positive_margins, negative_margins, recall))
    probability = None
    if logits.shape[1] == 2:  # the rule is then a threshold on the class's probability
        log_odds = threshold / calibration["temperature"] + calibration["bias"][index] - calibration["bias"][1 - index]
        probability = math.exp(-np.logaddexp(0, -log_odds))
    return Threshold(
        label=name,
        recall=recall,
        offset=0.0 - float(threshold),
        probability=probability,
        images=len(positive_margins),
        found=int((positive_margins > threshold).sum()),
        enough=rank > 0,
    )


def _estimate_normal_quantile(positive_margins: np.ndarray, negative_margins: np.ndarray, recall: float) -> float:
    """Return the margin that a fraction `recall` of new positives exceeds under a normal distribution.

    This applies if there are too few positives for an empirical quantile, so the variance is pooled with the
    negatives.
    """
    deviations = np.concatenate(
        [margins - margins.mean() for margins in (positive_margins, negative_margins) if len(margins)]
    )
    return positive_margins.mean() - NormalDist().inv_cdf(min(recall, 0.999)) * deviations.std() * math.sqrt(
        1 + 1 / len(positive_margins)
    )


@dataclass(frozen=True)
class Decision:
    """The decision rule: the label is the argmax of `logits + offsets`. The probabilities ignore the offsets."""

    classes: list[str]
    calibration: Calibration
    threshold: Threshold | None

    @classmethod
    def from_metadata(cls, metadata: RunMetadata) -> "Decision":
        """Read the rule from `run.json`. Raise `ValueError` if its calibration or threshold is invalid."""
        classes = get_classes(metadata)
        count = len(classes)
        decision = cls(
            classes,
            validate_calibration(metadata.get("calibration", make_identity_calibration(count)), count),
            metadata.get("threshold"),
        )
        if not np.isfinite(decision.offsets).all():
            raise ValueError("its threshold cannot be used.")
        return decision

    @property
    def offsets(self) -> np.ndarray:
        """The additive logit offset of each class; nonzero only for the class of `threshold`."""
        offsets = np.zeros(len(self.classes), np.float32)
        if self.threshold:
            offsets[self.classes.index(self.threshold["label"])] = self.threshold["offset"]
        return offsets

    @np.errstate(invalid="ignore")
    def __call__(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(N,)` class indices and the `(N, classes)` float64 probabilities."""
        scaled = logits.astype(np.float64) / self.calibration["temperature"] + self.calibration["bias"]
        weights = np.exp(scaled - scaled.max(1, keepdims=True))
        return (logits + self.offsets).argmax(1), weights / weights.sum(1, keepdims=True)

    def iter_rows(
        self, batches: Iterable[tuple[list[Path], np.ndarray]], probabilities: bool
    ) -> Iterator[dict[str, Any]]:
        """Yield a prediction row per image of `(paths, logits)` batches, with class columns if `probabilities`."""
        for paths, logits in batches:
            labels, batch_probabilities = self(logits)
            for path, label, class_probabilities in zip(
                paths, labels.tolist(), batch_probabilities.astype(np.float32), strict=True
            ):
                row = {"path": path, "label": self.classes[label], "probability": class_probabilities[label].item()}
                yield self.add_class_columns(row, class_probabilities.tolist()) if probabilities else row

    def add_class_columns(self, row: dict[str, Any], probabilities: list[float]) -> dict[str, Any]:
        """Return `row` with a column per class. All get a prefix if a class name conflicts with another column."""
        has_conflict = probabilities and not {*row, "path", "domain", "trained_on", "adapted_on"}.isdisjoint(
            self.classes
        )
        names = [f"probability_{name}" for name in self.classes] if has_conflict else self.classes
        return row | dict(zip(names, probabilities, strict=False))
