"""Metrics that compare predicted classes with labels."""

from collections.abc import Mapping

import numpy as np

IGNORE_INDEX = 255  # The label of pixels that the loss and the metrics exclude.


def count_overlap(predicted: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Count the pixels in the intersection and the union of two masks, for each class.

    Args:
        predicted: The predicted class index of each pixel.
        labels: The true class index of each pixel, or 255 to exclude it. It has the shape of `predicted`.
        classes: The number of classes.

    Returns:
        `(2, classes)`: the intersections, then the unions. Sum these over the images of a data set.
    """
    is_labeled = labels != IGNORE_INDEX
    flat_indices = labels[is_labeled].astype(np.intp) * classes + predicted[is_labeled]
    confusion = np.bincount(flat_indices, minlength=classes * classes).reshape(classes, classes)
    intersection = confusion.diagonal()
    union = confusion.sum(0) + confusion.sum(1) - intersection
    return np.stack([intersection, union])


def compute_class_iou(counts: np.ndarray) -> np.ndarray:
    """Compute the intersection over union of each class.

    Args:
        counts: `(2, classes)` pixel counts: the intersections, then the unions.

    Returns:
        `(classes,)` fractions, with NaN for a class that is neither labeled nor predicted.
    """
    intersection, union = counts
    iou = np.full(len(intersection), np.nan)
    return np.divide(intersection, union, out=iou, where=union > 0)


# Corruption error on ImageNet-C (Hendrycks and Dietterich, ICLR 2019).

ALEXNET_ERROR = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
"""AlexNet's top-1 error on the published ImageNet-C files, averaged over the five severities."""


def compute_corruption_errors(accuracy: Mapping[str, float]) -> dict[str, float]:
    """Compute the corruption errors of Hendrycks and Dietterich (ICLR 2019), whose mean is the mCE.

    Args:
        accuracy: The top-1 accuracy in percent, by corruption name. Names outside ImageNet-C are ignored.

    Returns:
        The error as a percentage of AlexNet's, by corruption name. It is empty unless `accuracy` has all 15 names.
    """
    if not ALEXNET_ERROR.keys() <= accuracy.keys():
        return {}
    return {name: (100 - accuracy[name]) / alexnet_error for name, alexnet_error in ALEXNET_ERROR.items()}
