"""Correction of a classifier's linear head for a target domain.

There are two estimators. `fit_head` centers the logits on the target images, and needs labels or a balanced class
mix. `fit_mixture` needs neither: it estimates the class mix together with the offset of the logits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from advstyle.adaptation.activations import Layer
from advstyle.adaptation.statistics import Statistics, compute_logit_moments, get_head_parameters, make_uniform_weights

UNLABELED = -1

_BALANCING_ITERATION_COUNT = 3
_SOFT_LABEL_SCALE = 2.0  # the inverse temperature, for standardized logits
_RIDGE_PENALTY = 2.0  # relative to the mean variance of the features
_FOLD_COUNT = 5

_EM_ITERATION_COUNT = 25
_SCALE_RANGE = (0.3, 1.5)
_COVARIANCE_SHRINKAGE = 0.3  # of the mean within-class variance
_MIN_CLASS_SAMPLE_SIZE = 2  # source images for a class mean
_MIN_CLUSTER_SCORE = 0.2  # nats per image
_MIN_RELATIVE_PRIOR = 0.15  # of the prior in an even mix


def compute_balancing_weights(logits: Tensor, labels: Tensor) -> Tensor:
    """Return sample weights that give every class an equal total. `UNLABELED` images get soft labels from `logits`."""
    one_hot = F.one_hot(labels + 1, logits.shape[1] + 1)[:, 1:].float()
    sample_weights = (one_hot / one_hot.sum(0)).mean(1) if one_hot.any() else make_uniform_weights(len(logits))
    for _ in range(_BALANCING_ITERATION_COUNT):
        mean, std = compute_logit_moments(logits, sample_weights)
        soft_labels = (_SOFT_LABEL_SCALE * (logits - mean) / std).softmax(1)
        memberships = torch.where(labels[:, None] < 0, soft_labels, one_hot)
        sample_weights = (memberships / memberships.sum(0).clamp(min=1e-6)).mean(1)
    return sample_weights / sample_weights.sum()


def fit_head(heads: Sequence[Layer], features: Tensor, labels: Tensor, balanced: bool) -> tuple[Tensor, Tensor]:
    """Update `heads` in place, so that the class-balanced mean of their logits on `features` is near zero.

    Args:
        heads: The model's classification layers.
        features: The heads' input on the target images.
        labels: A class or `UNLABELED` for each image. If any image has a label, every class must have one.
        balanced: Assume that the classes are equally frequent, instead of estimating their mix.

    Returns:
        The result of `compute_logit_moments` for the updated heads.
    """
    weight_delta, bias_delta, sample_weights = _solve_head(*get_head_parameters(heads), features, labels, balanced)
    update_heads(heads, features, weight_delta, bias_delta)
    weight, bias = get_head_parameters(heads)
    return compute_logit_moments(features @ weight + bias, sample_weights)


def predict_out_of_fold(weight: Tensor, bias: Tensor, features: Tensor, labels: Tensor, balanced: bool) -> Tensor:
    """Return the logits of the labeled rows, each from a `fit_head` that did not use its label.

    Every class must have at least two labeled rows, so that each fold leaves one.
    """
    labeled_indices = (labels >= 0).nonzero()[:, 0]
    indices_by_class = labeled_indices[labels[labeled_indices].argsort(stable=True)]
    logits = torch.empty(len(labels), len(bias))
    for fold in range(min(_FOLD_COUNT, len(indices_by_class))):
        fold_indices = indices_by_class[fold::_FOLD_COUNT]
        fold_labels = labels.index_fill(0, fold_indices, UNLABELED)
        weight_delta, bias_delta, _ = _solve_head(weight, bias, features, fold_labels, balanced)
        logits[fold_indices] = features[fold_indices] @ (weight + weight_delta) + bias + bias_delta
    return logits[labeled_indices]


@torch.no_grad()
def update_heads(heads: Sequence[Layer], features: Tensor, weight_delta: Tensor, bias_delta: Tensor) -> None:
    """Add `weight_delta` and `bias_delta` to the parameters of `heads`.

    If a head has no bias, `bias_delta` is applied through a linear combination of `features` that is nearly constant.
    """
    has_bias = all(head.bias is not None for head in heads)
    if not has_bias:
        mean = features.mean(0)
        penalty = (features - mean).square().mean() * _RIDGE_PENALTY
        direction = _solve_ridge(features, torch.ones(len(features), 1), penalty)[:, 0]
        weight_delta = weight_delta + torch.outer(direction / (mean @ direction).clamp(min=1e-12), bias_delta)
    input_widths = [head.weight[0].numel() for head in heads]
    for head, head_delta in zip(heads, weight_delta.split(input_widths), strict=True):
        head.weight += len(heads) * head_delta.T.reshape(head.weight.shape).to(head.weight)
        if has_bias and head.bias is not None:
            head.bias += bias_delta.to(head.bias)


def _solve_head(
    weight: Tensor, bias: Tensor, features: Tensor, labels: Tensor, balanced: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the change of `weight`, the change of `bias`, and the sample weights that balance the classes."""
    logits = features @ weight + bias
    sample_weights = make_uniform_weights(len(labels)) if balanced else compute_balancing_weights(logits, labels)
    feature_mean = sample_weights @ features
    centered_features = features - feature_mean
    logit_std = _compute_logit_std(centered_features @ weight, sample_weights)

    weight_delta = torch.zeros_like(weight)
    if (labels >= 0).any():
        combined_weight = weight + _fit_discriminant(centered_features, labels, sample_weights) * logit_std
        combined_std = _compute_logit_std(centered_features @ combined_weight, sample_weights)
        weight_delta = combined_weight * logit_std / combined_std - weight  # preserves the scale of the logits

    # James–Stein shrinkage: an offset that is within its sampling error is not removed.
    offset = sample_weights @ logits
    offset_variance = logit_std.square() * sample_weights.square().sum()
    shrinkage = (1 - offset_variance / offset.square().mean().clamp(min=1e-12)).clamp(min=0)
    bias_delta = -offset * shrinkage - feature_mean @ weight_delta
    return weight_delta, bias_delta, sample_weights


def _compute_logit_std(logits: Tensor, sample_weights: Tensor) -> Tensor:
    return compute_logit_moments(logits, sample_weights)[1]


def _fit_discriminant(centered_features: Tensor, labels: Tensor, sample_weights: Tensor) -> Tensor:
    """Return LDA weights from the labeled class means and the covariance of all images. Their logits have std 1."""
    one_hot = F.one_hot(labels + 1)[:, 1:].float()
    penalty = centered_features.square().mean() * _RIDGE_PENALTY
    weight = _solve_ridge(centered_features, one_hot / one_hot.sum(0), penalty)
    weight = weight - weight.mean(1, keepdim=True)
    return weight / _compute_logit_std(centered_features @ weight, sample_weights)


def _solve_ridge(features: Tensor, targets: Tensor, penalty: Tensor) -> Tensor:
    """Return the weights of a ridge regression, up to a factor. Solves the smaller of the primal and dual systems."""
    rows = features.double()
    is_primal = len(rows) > rows.shape[1]
    gram = (rows.T @ rows if is_primal else rows @ rows.T) / len(rows)
    gram.diagonal().add_(penalty + 1e-12)
    if is_primal:
        return torch.linalg.solve(gram, rows.T @ targets.double()).float()
    return (rows.T @ torch.linalg.solve(gram, targets.double())).float()


class Mixture(NamedTuple):
    """A Gaussian mixture in which an image of class k has the logits `scale * class_means[k] + offset + noise`.

    The class means and the shape of the noise are those of the source. Expectation-maximization fits the rest.
    """

    posteriors: Tensor  # `(images, classes)`
    correction: Tensor  # removes the offset when it is added to the logits
    scale: float
    points: Tensor  # the whitened and centered logits
    class_points: Tensor  # the whitened class means
    cluster_score: float  # the mean log-likelihood ratio against a single Gaussian

    @property
    def is_clustered(self) -> bool:
        """Whether the images form separate clusters at the class means."""
        return self.cluster_score > _MIN_CLUSTER_SCORE

    @property
    def has_all_classes(self) -> bool:
        return bool(self.posteriors.mean(0).min() * self.posteriors.shape[1] >= _MIN_RELATIVE_PRIOR)

    def estimate_accuracy(self, predictions: Tensor) -> float:
        """Return the expected fraction of correct `predictions`, under the posteriors."""
        return self.posteriors.gather(1, predictions[:, None]).mean().item()

    def compute_correlation(self, predictions: Tensor) -> float:
        """Return the correlation between `points` and the means of their predicted classes. It ignores offsets."""
        assigned = self.class_points[predictions]
        return F.cosine_similarity((assigned - assigned.mean(0)).flatten(), self.points.flatten(), dim=0).item()


def fit_mixture(logits: Tensor, statistics: Statistics) -> Mixture:
    """Fit the mixture from two initializations: no offset, and an even class mix.

    Args:
        logits: `(images, classes)`, with zero mean in each row.
        statistics: The run's source statistics.

    Returns:
        The fit with the higher likelihood.
    """
    class_means, whitening = _fit_source_logits(statistics)
    points = (logits - logits.mean(0)) @ whitening
    class_points = class_means @ whitening
    centered_logits = logits - compute_balancing_weights(logits, torch.full((len(logits),), UNLABELED)) @ logits
    fits = [_maximize_likelihood(points, class_points, start.argmax(1)) for start in (logits, centered_logits)]
    log_likelihood, posteriors, scale = max(fits, key=lambda fit: fit[0])
    variances = torch.linalg.eigvalsh(points.T.double() @ points.double() / len(points)).clamp(min=1e-12)
    return Mixture(
        posteriors=posteriors,
        correction=scale * posteriors.mean(0) @ class_means - logits.mean(0),
        scale=scale,
        points=points,
        class_points=class_points,
        cluster_score=log_likelihood + (variances.log() + 1).sum().item() / 2,
    )


def _fit_source_logits(statistics: Statistics) -> tuple[Tensor, Tensor]:
    """Return the mean logits of each class, and a `(classes, classes - 1)` matrix that whitens the noise.

    A class with too few source images is assumed to raise only its own logit.
    """
    class_count = len(statistics["logits.mean"])
    centering = torch.eye(class_count) - 1 / class_count
    class_means = statistics["logits.mean"] + statistics["logits.spread"] * centering / centering.square().mean().sqrt()
    covariance = 1e-6 * statistics["logits.spread"].square() * torch.eye(class_count)
    if "sample.logits" in statistics:
        logits = statistics["sample.logits"] @ centering
        labels = statistics["sample.labels"]
        counts = torch.bincount(labels, minlength=class_count)
        is_sampled = counts >= _MIN_CLASS_SAMPLE_SIZE
        sums = torch.zeros_like(class_means).index_add_(0, labels, logits)
        class_means[is_sampled] = sums[is_sampled] / counts[is_sampled, None]
        residuals = logits - class_means[labels]
        covariance += residuals.T @ residuals / len(residuals)
    basis = torch.linalg.qr(centering[:, :-1]).Q
    variances, directions = torch.linalg.eigh(basis.T @ covariance @ basis)
    return class_means, basis @ directions / (variances + _COVARIANCE_SHRINKAGE * variances.mean()).sqrt()


def _maximize_likelihood(points: Tensor, class_points: Tensor, initial_labels: Tensor) -> tuple[float, Tensor, float]:
    """Return the mean log-likelihood (without its constant), the posteriors and the scale."""
    class_count, dimension = class_points.shape
    posteriors = 0.98 * F.one_hot(initial_labels, class_count) + 0.02 / class_count
    products = points @ class_points.T
    point_norms = points.square().sum(1, keepdim=True)
    for _ in range(_EM_ITERATION_COUNT):
        priors = posteriors.mean(0) + 1e-6
        centered_products = products - (products @ priors)[:, None]
        class_norms = (class_points - priors @ class_points).square().sum(1)
        covariance = (posteriors * centered_products).sum(1).mean()
        scale = (covariance / (priors @ class_norms + 1e-9)).clamp(*_SCALE_RANGE)
        squared_distances = (point_norms - 2 * scale * centered_products + scale**2 * class_norms).clamp(min=0)
        variance = (posteriors * squared_distances).sum(1).mean() / dimension + 1e-9
        log_joint = priors.log() - squared_distances / (2 * variance)
        posteriors = log_joint.softmax(1)
    return (log_joint.logsumexp(1).mean() - dimension / 2 * variance.log()).item(), posteriors, scale.item()
