"""Detecting classes that are mirror images of each other, such as left and right arrows."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from advstyle.tasks.base import Reader

_SAMPLE_SIZE = 2000
_CLASS_SAMPLE_RANGE = (10, 150)
_MIN_CLASS_SIZE = 4
_BATCH_SIZE = 32
_IMAGE_SIDE = 64
_ORIENTATION_COUNT = 12
_FOLD_COUNT = 5
_MIN_ACCURACY = 0.65
_MAX_ASYMMETRY = 0.25
_MIN_CLASS_DROP = 0.2
_FALSE_POSITIVE_RATE = 0.002


def find_mirrored_labels(read: Reader, labels: np.ndarray, train: np.ndarray) -> tuple[int, int] | None:
    """Find two classes that a horizontal flip exchanges.

    A ridge classifier is cross-validated on gradient histograms and pixels. Two classes are exchanged if it
    separates their held-out images, and assigns the mirrored images to the opposite class about as reliably.

    Args:
        read: Reads `(N, H, W, 3)` uint8 images by index.
        labels: Each image's class index.
        train: The indices of the training images.

    Returns:
        The two class indices, or None if the flip preserves the labels.
    """
    classes, class_sizes = np.unique(labels[train], return_counts=True)
    classes = classes[class_sizes >= _MIN_CLASS_SIZE]
    if len(classes) < 2:
        return None
    max_count = int(np.clip(_SAMPLE_SIZE // len(classes), *_CLASS_SAMPLE_RANGE))
    shuffled = np.random.default_rng(0).permutation(train)
    shuffled_labels = labels[shuffled]
    sample = np.concatenate([shuffled[shuffled_labels == label][:max_count] for label in classes])
    targets = torch.from_numpy(np.searchsorted(classes, labels[sample]))

    batches = [_extract_features(read(sample[i : i + _BATCH_SIZE])) for i in range(0, len(sample), _BATCH_SIZE)]
    blocks = [_standardize_block(torch.cat(block, dim=1)) for block in zip(*batches, strict=True)]
    # The global histograms alone find an object at any position; the other blocks would add only noise to them.
    for features in (blocks[0], torch.cat(blocks, dim=2)):
        if pair := _find_exchanged_pair(_cross_validate(features, targets, len(classes)), targets):
            return int(classes[pair[0]]), int(classes[pair[1]])
    return None


def _extract_features(pixels: np.ndarray) -> list[Tensor]:
    """Return blocks of shape `(2, N, features)`, for the images and for their mirror images."""
    images = F.interpolate(torch.from_numpy(pixels).permute(0, 3, 1, 2).float(), _IMAGE_SIDE, mode="area")
    images = torch.cat([images, images.flip(3)])
    grad_y, grad_x = torch.gradient(images.mean(1, keepdim=True), dim=(2, 3))
    energy = grad_x.square() + grad_y.square()
    bins = (torch.atan2(grad_y, grad_x) * _ORIENTATION_COUNT / (2 * torch.pi)).round().long() % _ORIENTATION_COUNT
    maps = energy.new_zeros(len(images), _ORIENTATION_COUNT, _IMAGE_SIDE, _IMAGE_SIDE).scatter_(1, bins, energy)
    signed = F.adaptive_avg_pool2d(maps, 4)
    unsigned = signed.unflatten(1, (2, -1)).sum(1)
    global_histograms = torch.cat([signed.mean((2, 3)), unsigned.mean((2, 3))], dim=1)
    colors = F.adaptive_avg_pool2d(images - images.mean((2, 3), keepdim=True), 8)
    blocks = (global_histograms.sqrt(), signed.sqrt(), colors)
    return [F.normalize(block.flatten(1)).unflatten(0, (2, -1)) for block in blocks]


def _standardize_block(block: Tensor) -> Tensor:
    block = block.double() - block[0].mean(0)
    return block / block[0].square().sum(1).mean().sqrt().clamp(min=1e-6)


def _cross_validate(features: Tensor, targets: Tensor, class_count: int) -> Tensor:
    """Return `(2, N, classes)` held-out scores of a class-balanced ridge classifier, fitted without mirror images."""
    features = F.pad(features, (0, 1), value=1.0)
    scores = features.new_zeros(2, len(targets), class_count)
    folds = torch.arange(len(targets)) % _FOLD_COUNT
    for fold in range(_FOLD_COUNT):
        inputs = features[0, folds != fold]
        fold_targets = targets[folds != fold]
        weights = len(inputs) / class_count / torch.bincount(fold_targets)[fold_targets]
        weighted = inputs * weights[:, None]
        class_sums = inputs.new_zeros(class_count, inputs.shape[1]).index_add_(0, fold_targets, weighted)
        gram = weighted.T @ inputs + torch.eye(inputs.shape[1])
        scores[:, folds == fold] = features[:, folds == fold] @ torch.linalg.solve(gram, class_sums.T)
    return scores


def _find_exchanged_pair(scores: Tensor, targets: Tensor) -> tuple[int, int] | None:
    class_count = scores.shape[2]
    is_correct = (scores[:, torch.arange(len(targets)), targets, None] > scores).float()

    def sum_by_class(values: Tensor) -> Tensor:
        return values.new_zeros(class_count, class_count).index_add_(0, targets, values)

    # Entry (a, b) is the fraction of class a that scores higher for a than for b.
    original, mirrored = (sum_by_class(values) / torch.bincount(targets)[:, None] for values in is_correct)
    accuracy = (original + original.T) / 2
    mirrored_accuracy = (mirrored + mirrored.T) / 2
    class_drop = torch.minimum(original - mirrored, (original - mirrored).T)

    # McNemar's test of the change in accuracy, with a Bonferroni correction for the number of pairs.
    change = sum_by_class(is_correct[0] - is_correct[1])
    discordant = sum_by_class((is_correct[0] - is_correct[1]).abs())
    z_scores = (change + change.T) / (discordant + discordant.T).clamp(min=1).sqrt()
    p_values = torch.special.ndtr(-z_scores.double()) * class_count * (class_count - 1) / 2

    is_exchanged = (accuracy >= _MIN_ACCURACY) & (class_drop >= _MIN_CLASS_DROP) & (p_values < _FALSE_POSITIVE_RATE)
    is_exchanged &= mirrored_accuracy <= (1 - accuracy + _MAX_ASYMMETRY).clamp(max=1 - _MIN_ACCURACY)
    if not is_exchanged.any():
        return None
    return divmod(int((z_scores * is_exchanged).argmax()), class_count)
