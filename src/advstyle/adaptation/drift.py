"""Tests for a distribution shift between a set of images and a run's source statistics, and the `drift` report."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from advstyle.adaptation.activations import Activations, create_extractor
from advstyle.adaptation.statistics import (
    ACTIVATION_NAMES,
    DISTANCES,
    Statistics,
    compute_distances,
    standardize_styles,
)
from advstyle.errors import InputError
from advstyle.inference.file_io import FilePredictor
from advstyle.inference.loading import LoadedRun
from advstyle.metrics.distribution_shift import APPEARANCE_PROPERTIES, measure_appearance, with_resolution
from advstyle.runs.formats import FORMAT_VERSION
from advstyle.runs.metrics import compute_wilson_interval

_SKETCH_WIDTH = 32  # columns of the random projection in which near-duplicates are counted
_MAX_SKETCH_COUNT = 512  # rows that are compared pairwise
_MIN_EFFECTIVE_COUNT = 8  # independent images, for a test of their mean
_MEAN_SHIFT_TOLERANCE = 0.45  # the limit at an infinite sample size, where a typical source image is at 1
_MAX_OUTLIER_PERCENT = 15  # for the lower end of the 95% interval
_EXTREME_RATIO = 2  # an extreme distance is this multiple of the limit for a single image
_MAX_EXTREME_FRACTION = 0.1
_MIN_EXTREME_COUNT = 3
_MIN_SUBSET_FRACTION = 0.05  # many smaller subsets would raise false alarms by multiple testing
_REPORTED_IMAGE_COUNT = 10  # the length of `Drift.unusual`
_MIN_DIFFERENCE_SIZE = 1.5  # in units of a property's spread in the source


class Comparison(NamedTuple):
    """The result for one set of images. The last axis of each tensor is that of `DISTANCES`."""

    distances: Tensor  # one row for each image
    medians: Tensor
    limits: Tensor  # of the medians
    outlier_fraction: float  # of the images with a distance above the limit for a single image
    has_excess_outliers: bool
    mean_shift: float | None  # None if the images or the source statistics are insufficient
    mean_shift_limit: float | None
    effective_count: float  # the number of independent images that would give an equally precise mean

    @property
    def has_mean_shift(self) -> bool:
        return self.mean_shift is not None and self.mean_shift > (self.mean_shift_limit or 0)

    @property
    def shifted(self) -> bool:
        return bool((self.medians > self.limits).any()) or self.has_excess_outliers or self.has_mean_shift


class ShiftDetector:
    """Accumulates batches of activations: a few numbers for each image, and one sum for each subset.

    Args:
        statistics: The run's source statistics.
    """

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        generator = torch.Generator().manual_seed(0)
        projection = torch.randn(len(statistics["plain.mean"]), _SKETCH_WIDTH, generator=generator)
        self._projection = projection / math.sqrt(_SKETCH_WIDTH)
        self._distances: list[Tensor] = []
        self._sketches: list[Tensor] = []
        self._indices: dict[str, list[int]] = {}
        self._sums: dict[str, Activations] = {}
        self._image_count = 0

    def add_batch(self, activations: Activations, subsets: Sequence[str] | None = None) -> None:
        """Add images, each to the subset that `subsets` names.

        Raises:
            InputError: An activation is not finite.
        """
        batch_distances = compute_distances(self._statistics, activations)
        if not batch_distances.isfinite().all():
            raise InputError("The model's activations are not finite on the images in `paths`.")
        self._distances.append(batch_distances)
        self._sketches.append(standardize_styles(self._statistics, activations["style"]) @ self._projection)
        for row, subset in enumerate(subsets or [""] * len(batch_distances)):
            self._indices.setdefault(subset, []).append(self._image_count + row)
            sums = self._sums.setdefault(subset, {})
            for name in ACTIVATION_NAMES:
                sums[name] = activations[name][row].double() + sums.get(name, 0)
        self._image_count += len(batch_distances)

    def compare_all(self) -> Comparison:
        """Test all images together.

        Raises:
            InputError: No image was added.
        """
        if not self._image_count:
            raise InputError("None of the images could be read.")
        sums = {name: torch.stack([subset[name] for subset in self._sums.values()]).sum(0) for name in ACTIVATION_NAMES}
        return _compare_rows(self._statistics, torch.cat(self._distances), torch.cat(self._sketches), sums)

    def compare_subsets(self) -> dict[str, Comparison]:
        """Test each subset separately, in the order of their names."""
        all_distances = torch.cat(self._distances)
        sketches = torch.cat(self._sketches)
        return {
            subset: _compare_rows(self._statistics, all_distances[indices], sketches[indices], self._sums[subset])
            for subset, indices in sorted(self._indices.items())
        }

    def is_subset_significant(self, comparison: Comparison) -> bool:
        """Whether a result of `compare_subsets` is enough to report the whole set as shifted."""
        count = len(comparison.distances)
        is_large = comparison.effective_count >= _MIN_EFFECTIVE_COUNT
        is_large &= count >= _MIN_SUBSET_FRACTION * self._image_count
        is_extreme = bool((comparison.medians > _EXTREME_RATIO * self._statistics["limit.single"]).any())
        return (is_large and comparison.shifted) or (is_extreme and count >= _MIN_EXTREME_COUNT)


def compare_activations(statistics: Statistics, batches: Iterable[Activations]) -> Comparison:
    """Test all `batches` together against the source `statistics`."""
    detector = ShiftDetector(statistics)
    for activations in batches:
        detector.add_batch(activations)
    return detector.compare_all()


def _compare_rows(statistics: Statistics, image_distances: Tensor, sketches: Tensor, sums: Activations) -> Comparison:
    count = len(image_distances)
    single_limits = statistics["limit.single"]
    means = {name: (total / count).float()[None] for name, total in sums.items()}

    # The limit of the median goes from `limit.single` (few or near-identical images) to `limit.varied`.
    variances = image_distances.square().mean(0) - compute_distances(statistics, means)[0].square()
    spreads = variances.clamp(min=0).sqrt()  # about 1 on the source
    diversity = ((spreads - 0.5) / 0.4).clamp(0, 1) * min(1, (count - 1) / 20)
    limits = single_limits.lerp(statistics["limit.varied"], diversity)

    effective_count = _estimate_effective_count(statistics, sketches)
    ratios = (image_distances / single_limits).amax(1)
    outlier_fraction = int((ratios > 1).sum()) / count
    has_many_outliers = (
        compute_wilson_interval(100 * outlier_fraction, round(effective_count))[0] > _MAX_OUTLIER_PERCENT
    )
    has_many_outliers &= effective_count >= _MIN_EFFECTIVE_COUNT
    has_many_extremes = int((ratios > _EXTREME_RATIO).sum()) >= max(_MIN_EXTREME_COUNT, _MAX_EXTREME_FRACTION * count)

    mean_shift = mean_shift_limit = None
    if "class_styles.means" in statistics and effective_count >= _MIN_EFFECTIVE_COUNT:
        mean_shift = _compute_mean_shift(statistics, means["style"][0])
        sampling_variance = 1 / effective_count + 1 / statistics["class_styles.sample_size"].item()
        mean_shift_limit = math.sqrt(_MEAN_SHIFT_TOLERANCE**2 + 3 * sampling_variance)
    return Comparison(
        distances=image_distances,
        medians=image_distances.median(0).values,
        limits=limits,
        outlier_fraction=outlier_fraction,
        has_excess_outliers=has_many_outliers or has_many_extremes,
        mean_shift=mean_shift,
        mean_shift_limit=mean_shift_limit,
        effective_count=effective_count,
    )


def _estimate_effective_count(statistics: Statistics, sketches: Tensor) -> float:
    """Return Kish's effective sample size, with near-duplicates treated as copies of one image."""
    sample = sketches[torch.randperm(len(sketches), generator=torch.Generator().manual_seed(0))[:_MAX_SKETCH_COUNT]]
    sample = sample - sample.mean(0)
    radius = statistics["duplicate_radius"]
    is_duplicate = torch.cdist(sample, sample).fill_diagonal_(0) <= radius
    return len(sample) ** 2 / int(is_duplicate.sum())


def _compute_mean_shift(statistics: Statistics, mean_style: Tensor) -> float:
    """Return the distance of `mean_style` from the affine span of the class means, which ignores the class mix."""
    class_means = statistics["class_styles.means"]
    center = class_means.mean(0)
    basis = torch.linalg.svd(class_means - center, full_matrices=False).Vh[: len(class_means) - 1]
    offset = standardize_styles(statistics, mean_style) - center
    return float((offset - offset @ basis.T @ basis).norm())


class Difference(TypedDict):
    """One property in which the images differ from the source."""

    property: str  # brightness, contrast, colour, sharpness, resolution, texture or content
    change: str  # the direction, such as "darker"
    size: float  # in units of the property's spread in the source


class ImageDistance(TypedDict):
    """The distance of one image from the source."""

    path: str
    distance: float


class ShiftSummary(TypedDict):
    """Distances are from the source images, where a typical held-out one is at 1."""

    shifted: bool  # by the median distance, the mean shift or the outlier fraction
    distance: float  # the median over the images, in style or in content: whichever is larger relative to its limit
    limit: float  # from the spread among held-out source images
    mean_shift: float | None  # of the mean style, apart from the class mix; None if it cannot be tested
    mean_shift_limit: float | None
    outlier_fraction: float  # of the images that are more distant than every held-out source image
    images: int


class SubdirectoryDrift(ShiftSummary):
    """The result for the images under `path`."""

    path: str


class Drift(ShiftSummary):
    """The result for all images. A shifted subdirectory can also set `shifted`."""

    format_version: int
    subdirectories: list[SubdirectoryDrift]  # of the images' common directory; empty unless there are several
    differences: list[Difference]  # the largest first
    unusual: list[ImageDistance]  # the largest distance first
    unreadable: list[str]


def measure_drift(run: LoadedRun, statistics: Statistics, paths: Sequence[Path]) -> Drift:
    """Compare image files with the source, with one batch of pixels in memory at a time.

    Args:
        run: Provides the model and its preprocessing.
        statistics: The source statistics of `run`.
        paths: The image files.

    Returns:
        The result for all images, and for each subdirectory.

    Raises:
        InputError: If no image is readable, or an activation is not finite.
    """
    extractor = create_extractor(run)
    detector = ShiftDetector(statistics)
    reader = FilePredictor(extractor.predict_batches, extractor.preprocessing)
    subdirectories = dict(zip(paths, _get_subdirectories(paths), strict=True))
    appearances: list[list[float]] = []
    images = (
        ((path, measure_appearance(pixels)), pixels) for path, pixels in reader.iter_readable_images(paths, "Comparing")
    )
    for keys, activations in extractor.extract_activations(images):
        appearances.extend(appearance for _, appearance in keys)
        detector.add_batch(activations, [subdirectories[path] for path, _ in keys])

    comparison = detector.compare_all()
    subset_comparisons = detector.compare_subsets()
    if len(subset_comparisons) == 1:
        subset_comparisons = {}
    summary = _summarize_comparison(comparison)
    summary["shifted"] |= any(map(detector.is_subset_significant, subset_comparisons.values()))

    readable_indices = np.setdiff1d(np.arange(len(paths)), list(reader.scan.decode_errors))
    properties = with_resolution(appearances, reader.scan.sizes[readable_indices])
    ranking = comparison.distances.amax(1).sort(descending=True, stable=True)
    return {
        "format_version": FORMAT_VERSION,
        **summary,
        "subdirectories": [
            {"path": path, **_summarize_comparison(subset)} for path, subset in subset_comparisons.items()
        ],
        "differences": _list_differences(statistics, comparison, properties),
        "unusual": [
            ImageDistance(path=str(paths[readable_indices[index]]), distance=distance.item())
            for distance, index in zip(ranking.values[:_REPORTED_IMAGE_COUNT], ranking.indices, strict=False)
        ],
        "unreadable": reader.unreadable,
    }


def _get_subdirectories(paths: Sequence[Path]) -> list[str]:
    """Return each path's ancestor one level below the common directory of all `paths`."""
    directories = [path.absolute().parent.parts for path in paths]
    common_levels = takewhile(lambda names: len(set(names)) == 1, zip(*directories, strict=False))
    depth = len(list(common_levels)) + 1
    return [str(Path(*parts[:depth])) for parts in directories]


def _summarize_comparison(comparison: Comparison) -> ShiftSummary:
    index = (comparison.medians / comparison.limits).argmax()
    return ShiftSummary(
        shifted=comparison.shifted,
        distance=comparison.medians[index].item(),
        limit=comparison.limits[index].item(),
        mean_shift=comparison.mean_shift,
        mean_shift_limit=comparison.mean_shift_limit,
        outlier_fraction=comparison.outlier_fraction,
        images=len(comparison.distances),
    )


def _list_differences(statistics: Statistics, comparison: Comparison, properties: np.ndarray) -> list[Difference]:
    """List the differences, largest first. A style shift that no appearance property explains is "texture"."""
    excess_distances = {
        activation_name: median.item()
        for (_, activation_name, _), median, limit in zip(DISTANCES, comparison.medians, comparison.limits, strict=True)
        if median > limit
    }
    if comparison.has_mean_shift:
        excess_distances.setdefault("style", comparison.mean_shift)
    differences = list(_compare_appearance(statistics, properties))
    change = "unfamiliar to the model"
    if "style" in excess_distances and not differences:
        differences.append(Difference(property="texture", change=change, size=excess_distances["style"]))
    if "content" in excess_distances:
        differences.append(Difference(property="content", change=change, size=excess_distances["content"]))
    return sorted(differences, key=lambda difference: -difference["size"])


def _compare_appearance(statistics: Statistics, properties: np.ndarray) -> Iterator[Difference]:
    changes = np.median(properties, axis=0) - statistics["appearance.median"].numpy()
    spreads = statistics["appearance.spread"].tolist()
    for definition, change, spread in zip(APPEARANCE_PROPERTIES, changes.tolist(), spreads, strict=True):
        name, decrease_label, increase_label, min_spread = definition
        size = abs(change) / max(spread, min_spread)
        if size > _MIN_DIFFERENCE_SIZE:
            yield Difference(property=name, change=increase_label if change > 0 else decrease_label, size=size)
