"""Measures of the distribution shift between two domains."""

import math
import warnings

import numpy as np

from advstyle.errors import InputError

MIN_SAMPLES = 6  # Each half of a domain must fill three cross-validation folds.


def compute_a_distance(first: np.ndarray, second: np.ndarray, seed: int = 0) -> float:
    """Compute the proxy A-distance of Ben-David et al., "A theory of learning from different domains" (2010).

    The distance is 2·(1 − 2e), where e is the test error of a linear SVM that classifies samples by domain. The
    larger domain is subsampled to the size of the smaller, so a random classifier has e = 0.5. The error comes from
    two-fold cross-validation, with the feature scaling and the SVM's C fitted on the training fold only.

    Args:
        first: The features of one domain, `(samples, features)`.
        second: The features of the other domain, `(samples, features)`.
        seed: The seed of the subsampling, the folds and the SVM.

    Returns:
        A value from 0 (indistinguishable) to 2 (linearly separable).

    Raises:
        InputError: A domain has fewer than `MIN_SAMPLES` samples.
    """
    # scikit-learn is slow to import, and only this function needs it.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import LinearSVC

    sample_count = min(len(first), len(second))
    if sample_count < MIN_SAMPLES:
        raise InputError(f"The A-distance needs at least {MIN_SAMPLES} samples of each domain, not {sample_count}.")
    rng = np.random.default_rng(seed)
    subsamples = [rng.permutation(np.asarray(domain))[:sample_count] for domain in (first, second)]
    features = np.concatenate(subsamples)  # (2·sample_count, features)
    domain_labels = np.repeat([0, 1], sample_count)

    svm = make_pipeline(StandardScaler(), LinearSVC(random_state=seed))
    tuned_svm = GridSearchCV(svm, {"linearsvc__C": np.logspace(-4, 0, 5)}, cv=3)
    folds = StratifiedKFold(2, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        accuracy = cross_val_score(tuned_svm, features, domain_labels, cv=folds).mean()
    error = 1 - accuracy
    return max(0.0, float(2 * (1 - 2 * error)))


# Interpretable image properties, such as brightness and sharpness, that describe a distribution shift.

# For each property: its name, the adjectives for a decrease and an increase, and the minimum standard deviation.
APPEARANCE_PROPERTIES = (
    ("brightness", "darker", "brighter", 0.02),
    ("contrast", "flatter", "stronger", 0.01),
    ("colour", "greener", "redder", 0.01),
    ("colour", "yellower", "bluer", 0.01),
    ("colour", "greyer", "more saturated", 0.01),
    ("sharpness", "blurrier", "sharper or noisier", 0.05),
    ("resolution", "lower", "higher", 0.1),
)
_MAX_SIDE = 256  # A larger image is subsampled for the color statistics, and center-cropped for the sharpness.


def measure_appearance(pixels: np.ndarray) -> list[float]:
    """Measure the brightness, contrast, color and sharpness of an image.

    Args:
        pixels: An RGB image, `(H, W, 3)` uint8.

    Returns:
        One value for each property, in order, except for the resolution.
    """
    stride = math.ceil(max(pixels.shape[:2]) / _MAX_SIDE)
    subsampled = pixels[::stride, ::stride].transpose(2, 0, 1)
    channels = np.ascontiguousarray(subsampled, dtype=np.float32) / 255  # (3, h, w)
    gray = channels.mean(0)  # (h, w)
    red, green, blue = channels.mean((1, 2))
    red_green = red - green
    blue_yellow = blue - (red + green) / 2
    saturation = np.ptp(channels, axis=0).mean()

    # Sharpness is the log ratio of second to first differences, in the green channel at full resolution.
    top, left = (max(0, side - _MAX_SIDE) // 2 for side in pixels.shape[:2])
    center_crop = pixels[top : top + _MAX_SIDE, left : left + _MAX_SIDE, 1].astype(np.float32)
    first_differences = 1 + _sum_differences(center_crop, order=1)
    second_differences = 1 + _sum_differences(center_crop, order=2)
    sharpness = np.log(second_differences / first_differences)
    return [float(value) for value in (gray.mean(), gray.std(), red_green, blue_yellow, saturation, sharpness)]


def _sum_differences(channel: np.ndarray, order: int) -> np.floating:
    """Sum the absolute finite differences of an `(H, W)` array along both axes."""
    vertical = np.abs(np.diff(channel, order, axis=0)).sum()
    horizontal = np.abs(np.diff(channel, order, axis=1)).sum()
    return vertical + horizontal


def with_resolution(appearances: list[list[float]], sizes: np.ndarray) -> np.ndarray:
    """Append the resolution, the mean of log height and log width, to the other properties of each image.

    Args:
        appearances: The other properties, one list for each image.
        sizes: The height and width of each image file before resizing, `(images, 2)`.

    Returns:
        `(images, properties)`.
    """
    log_resolution = np.log(sizes.clip(min=1)).mean(1)
    return np.column_stack([appearances, log_resolution])
