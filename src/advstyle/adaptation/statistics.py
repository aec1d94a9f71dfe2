"""The source statistics: a summary of a run's source images, with no pixels, that new images are tested against."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

from advstyle.adaptation.activations import (
    ActivationExtractor,
    Activations,
    Layer,
    concatenate_activations,
    create_extractor,
)
from advstyle.data import cache
from advstyle.data.catalog import Catalog
from advstyle.data.findings import describe_decode_errors, raise_if_fatal
from advstyle.data.scan import Scanner, scan_catalog
from advstyle.data.split import Split
from advstyle.data.store import ImageStore
from advstyle.errors import InputError
from advstyle.inference.loading import LoadedRun
from advstyle.metrics.distribution_shift import measure_appearance, with_resolution
from advstyle.runs import formats
from advstyle.runs.migrations import migrate_statistics
from advstyle.runs.seen import match_training_hashes, read_seen
from advstyle.runs.weights import load_tensors, save_tensors

Statistics = dict[str, Tensor]

MIN_SOURCE_COUNT = 6  # images
# (name, activation, maximum number of principal components to whiten). Whitening detects variation that the source
# lacks. The distance without it detects an excess of the variation that the source has.
DISTANCES = (("style", "style", 32), ("plain", "style", 0), ("content", "content", 32))
ACTIVATION_NAMES = ("style", "content")

_MAX_SOURCE_COUNT = 256
_MAX_SOURCE_PIXELS = _MAX_SOURCE_COUNT * 224**2  # bounds the cost of large images, down to 48 images
_CLASS_SAMPLE_SIZE = 4  # the minimum number of images from which the spread of a class is estimated
_FULLY_SAMPLED_CLASS_COUNT = 8  # classes that get `_CLASS_SAMPLE_SIZE` images before the others get their second
_DUPLICATE_RADIUS_RATIO = 0.35  # of the median style distance between two images of one class
_MIN_PAIR_COUNT = 20  # of same-class pairs for that median; with fewer, all pairs are used
_MAX_DUPLICATE_FRACTION = 0.2  # above this, the limits are cross-validated over groups of near-duplicates
_FOLD_COUNT = 5
_MIN_GROUPS_PER_CLASS = 6  # for the class means that the mean shift is measured against


def measure_source_statistics(
    extractor: ActivationExtractor,
    catalog: Catalog,
    store: ImageStore,
    split: Split,
    entry: Callable[[str], Path] | None = None,
) -> Statistics:
    """Compute the source statistics at the end of training.

    Args:
        extractor: Wraps the trained model.
        catalog: The data set.
        store: Its decoded images.
        split: The run's split.
        entry: Maps a name to the path of a cache entry. Only the activations of a frozen backbone can be cached.

    Returns:
        The result of `measure_statistics` for a sample of the source images.
    """
    holdout = np.union1d(split.val, split.source_test)
    indices = sample_source_images(catalog.label, split.train, holdout, extractor.preprocessing.size)
    images = (store.read(index)[0] for index in indices[:, None])
    cache_path = entry(f"activations{hashlib.sha256(indices.tobytes()).hexdigest()[:16]}") if entry else None
    return measure_statistics(extractor, images, store.scan.sizes[indices], catalog.label[indices], cache_path)


def write_statistics(run_directory: Path, statistics: Statistics) -> None:
    """Save `statistics` in `run_directory`, unless they are empty."""
    if statistics:
        save_tensors(run_directory / formats.STATISTICS_FILE, statistics)


def load_statistics(run: LoadedRun, data: str | Path | None) -> Statistics:
    """Load the statistics of `run`, or recompute them if it has no statistics file.

    Args:
        run: A finished run.
        data: The data set that it was trained on. It is read only to recompute the statistics.

    Returns:
        The source statistics.

    Raises:
        InputError: If the file is missing, and `data` is None or has too few of the run's source images.
    """
    if (run.directory / formats.STATISTICS_FILE).exists():
        statistics = load_tensors(run.directory / formats.STATISTICS_FILE)[0]
        validation_path = run.directory / formats.VALIDATION_FILE
        validation = load_tensors(validation_path)[0] if validation_path.exists() else {}
        return migrate_statistics(statistics, validation)
    if data is None:
        raise InputError(
            f"{run.directory} has no {formats.STATISTICS_FILE}: it may be from an earlier advstyle. "
            "Set `data` to the data set that it was trained on."
        )
    return _recompute_statistics(run, data)


def _recompute_statistics(run: LoadedRun, data: str | Path) -> Statistics:
    catalog = replace(run.load_catalog(data), intensity=run.preprocessing.intensity)
    source_names = run.metadata["data"]["sources"]
    source_domains = [index for index, name in enumerate(catalog.domain_names) if name in source_names]
    is_source = np.isin(catalog.domain, source_domains) if source_domains else True
    catalog = scan_catalog(catalog.select(np.flatnonzero(catalog.labelled & is_source)))
    scan = catalog.scan
    raise_if_fatal(describe_decode_errors(catalog, scan.decode_errors))

    training_hashes = read_seen(run.directory)
    is_train = match_training_hashes(scan.digests, training_hashes) | (len(training_hashes) == 0)
    if not is_train.any():
        raise InputError(f"`data={str(data)!r}` contains none of the images that {run.directory} was trained on.")
    is_holdout = ~is_train & np.isin(catalog.domain, catalog.domain[is_train])

    extractor = create_extractor(run, moments=True)
    labels = catalog.label
    if extractor.heads:
        labels = run.task.select_evaluation_images(catalog)[0].label  # indices into the model's classes
        is_train &= labels < len(run.task.classes)
        is_holdout &= labels < len(run.task.classes)
    resize = extractor.preprocessing.resize
    indices = sample_source_images(labels, np.flatnonzero(is_train), np.flatnonzero(is_holdout), resize.size)
    sorted_indices = np.sort(indices)
    pixels = dict(zip(sorted_indices, Scanner(catalog, resize).iter_pixels(sorted_indices), strict=True))
    statistics = measure_statistics(
        extractor, (pixels[index] for index in indices), scan.sizes[indices], labels[indices]
    )
    if not statistics:
        raise InputError(
            f"`data={str(data)!r}` must have at least {MIN_SOURCE_COUNT} source images with finite activations."
        )
    return statistics


def sample_source_images(
    labels: np.ndarray, train: np.ndarray, holdout: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """Sample source images evenly over the classes.

    Args:
        labels: The class of every image in the data set.
        train: The indices of the training images.
        holdout: The indices of the other source images.
        size: The model's input size, which limits the sample size.

    Returns:
        Image indices. Up to a third are from `holdout`, and these come first.
    """
    count = int(np.clip(_MAX_SOURCE_PIXELS // (size[0] * size[1]), 48, _MAX_SOURCE_COUNT))
    rng = np.random.default_rng(0)

    def sample_round_robin(indices: np.ndarray, max_count: int, priority_class_count: int) -> np.ndarray:
        indices = rng.permutation(indices)
        indices = indices[np.argsort(labels[indices], kind="stable")]
        ranks = np.arange(len(indices)) - np.searchsorted(labels[indices], labels[indices])
        priority_classes = rng.permutation(np.unique(labels[indices]))[:priority_class_count]
        ranks[np.isin(labels[indices], priority_classes) & (ranks < _CLASS_SAMPLE_SIZE)] = 0
        order = np.lexsort((rng.random(len(indices)), ranks))
        return rng.permutation(indices[order[:max_count]])

    holdout_sample = sample_round_robin(holdout, min(count // 3, len(train) // 2), 0)
    train_sample = sample_round_robin(train, count - len(holdout_sample), _FULLY_SAMPLED_CLASS_COUNT)
    return np.concatenate([holdout_sample, train_sample])


def measure_statistics(
    extractor: ActivationExtractor,
    images: Iterable[np.ndarray],
    sizes: np.ndarray,
    labels: np.ndarray,
    cache_path: Path | None = None,
) -> Statistics:
    """Pass a sample of source images through the model, and summarize it.

    Args:
        extractor: Wraps the model.
        images: The pixels, in the order of `sample_source_images`.
        sizes: The original height and width of each image.
        labels: The class of each image.
        cache_path: A cache entry for the activations.

    Returns:
        The statistics. Empty if there are under `MIN_SOURCE_COUNT` images, or an activation is not finite.
    """
    if len(labels) < MIN_SOURCE_COUNT:
        return {}
    if cache_path and (serialized := cache.load_entry(cache_path)):
        activations = safetensors.torch.load(serialized)
    else:
        batches = extractor.extract_activations((measure_appearance(pixels), pixels) for pixels in images)
        activations = concatenate_activations(
            {**batch, "looks": torch.tensor(appearances, dtype=torch.float64)} for appearances, batch in batches
        )
        if cache_path:
            cache.save_entry(cache_path, safetensors.torch.save(activations))
    properties = with_resolution(activations["looks"].tolist(), sizes)
    statistics = fit_statistics(activations, properties, torch.from_numpy(labels))
    if statistics and extractor.heads:
        statistics |= compute_class_statistics(activations, torch.from_numpy(labels), extractor.heads)
    return statistics


def fit_statistics(
    activations: Activations, properties: np.ndarray | None = None, labels: Tensor | None = None
) -> Statistics:
    """Fit a Gaussian for each of `DISTANCES`, and set its scale and limits on images that it was not fitted on.

    Those are the first third of the rows. If many rows are near-duplicates, as video frames are, that third would
    underestimate the distance of a new scene, so each group of near-duplicates is held out in turn.

    Args:
        activations: Those of the source sample, in the order of `sample_source_images`.
        properties: The images' appearance, from `with_resolution`.
        labels: The images' classes. By default they count as one class.

    Returns:
        The statistics, or an empty dictionary if an activation is not finite.
    """
    if not all(activations[activation_name].isfinite().all() for activation_name in ACTIVATION_NAMES):
        return {}
    styles = activations["style"]
    labels = torch.zeros(len(styles), dtype=torch.long) if labels is None else labels
    groups, _ = _group_near_duplicates(styles / _compute_spread(styles), labels)
    group_count = int(groups.max()) + 1
    holdout_count = len(styles) // 3
    if MIN_SOURCE_COUNT <= group_count < (1 - _MAX_DUPLICATE_FRACTION) * len(styles):
        statistics = _fit_gaussians(activations, groups >= 0, groups)
        holdout_distances = torch.empty(len(styles), len(DISTANCES))
        for fold in range(_FOLD_COUNT):
            in_fold = groups % _FOLD_COUNT == fold
            fold_statistics = _fit_gaussians(activations, ~in_fold, groups)
            holdout_distances[in_fold] = compute_distances(fold_statistics, activations)[in_fold]
    else:
        statistics = _fit_gaussians(activations, torch.arange(len(styles)) >= holdout_count, groups)
        holdout_distances = compute_distances(statistics, activations)[:holdout_count]
    scales = holdout_distances.median(0).values
    for (name, _, _), scale in zip(DISTANCES, scales, strict=True):
        statistics[f"{name}.spread"] = statistics[f"{name}.spread"] * scale
    holdout_distances = (holdout_distances / scales).clamp(min=1e-3)
    margin = max(1.2, 1 + 2 / min(holdout_count, group_count) ** 0.5)  # a small sample underestimates the tail
    statistics["limit.varied"] = holdout_distances.quantile(0.8, dim=0) * margin
    statistics["limit.single"] = torch.maximum(holdout_distances.amax(0) * 1.1, statistics["limit.varied"])
    statistics |= _compute_class_styles(standardize_styles(statistics, styles), labels)
    if properties is not None:
        low, median, high = torch.from_numpy(np.quantile(properties, [0.16, 0.5, 0.84], axis=0)).float()
        statistics |= {"appearance.median": median, "appearance.spread": (high - low) / 2}
    return statistics


def _compute_spread(rows: Tensor) -> Tensor:
    """Return the standard deviation of each column, with a floor for nearly constant columns."""
    spread = rows.std(0)
    return spread + 0.1 * spread.mean() + 1e-6


def _fit_gaussians(activations: Activations, mask: Tensor, groups: Tensor) -> Statistics:
    """Fit the rows in `mask`. The number of their `groups` limits the number of principal components."""
    statistics = Statistics()
    group_count = len(groups[mask].unique())
    for name, activation_name, max_component_count in DISTANCES:
        rows = activations[activation_name][mask]
        mean = rows.mean(0)
        spread = _compute_spread(rows)
        _, singular_values, directions = torch.linalg.svd((rows - mean) / spread, full_matrices=False)
        count = min(max_component_count, group_count // 4, len(singular_values) - 1)
        variances = singular_values.square() / len(rows) + 1e-6
        # The remaining directions are assigned the variance of the first discarded component.
        directions = directions[:count] * (1 - variances[count] / variances[:count]).sqrt()[:, None]
        statistics |= {f"{name}.mean": mean, f"{name}.spread": spread, f"{name}.directions": directions}
    return statistics


def _group_near_duplicates(rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return a group index for each row, and the radius of a group around its first row."""
    rows = rows - rows.mean(0)  # `cdist` loses precision far from the origin
    pair_distances = torch.cdist(rows, rows).fill_diagonal_(0)
    all_pairs = torch.ones_like(pair_distances, dtype=torch.bool).triu(1)
    class_pairs = all_pairs & (labels[:, None] == labels)
    pairs = class_pairs if class_pairs.sum() >= _MIN_PAIR_COUNT else all_pairs
    radius = _DUPLICATE_RADIUS_RATIO * pair_distances[pairs].median()
    groups = torch.full((len(rows),), -1)
    group_count = 0
    for index in range(len(rows)):
        if groups[index] < 0:
            groups[(groups < 0) & (pair_distances[index] <= radius)] = group_count
            group_count += 1
    return groups, radius


def _compute_class_styles(styles: Tensor, labels: Tensor) -> Statistics:
    """Return the near-duplicate radius of the standardized `styles`, and their class means if the sample suffices."""
    groups, radius = _group_near_duplicates(styles, labels)
    statistics = {"duplicate_radius": radius}
    class_masks = [labels == label for label in labels.unique()]
    group_count = torch.tensor([len(groups[mask].unique()) for mask in class_masks]).median()
    if group_count >= _MIN_GROUPS_PER_CLASS:
        statistics["class_styles.means"] = torch.stack([styles[mask].mean(0) for mask in class_masks])
        statistics["class_styles.sample_size"] = group_count.float()
    return statistics


def standardize_styles(statistics: Statistics, styles: Tensor) -> Tensor:
    """Center and scale `styles` so that the norm of a typical source image is 1."""
    return (styles - statistics["plain.mean"]) / statistics["plain.spread"]


def compute_distances(statistics: Statistics, activations: Activations) -> Tensor:
    """Return the Mahalanobis distances from the source, `(images, len(DISTANCES))`. The source's median is 1."""
    columns = []
    for name, activation_name, _ in DISTANCES:
        rows = (activations[activation_name] - statistics[f"{name}.mean"]) / statistics[f"{name}.spread"]
        squared_distances = rows.square().sum(1) - (rows @ statistics[f"{name}.directions"].T).square().sum(1)
        columns.append(squared_distances.clamp(min=1e-6).sqrt())
    return torch.stack(columns, 1)


def get_head_parameters(heads: Sequence[Layer]) -> tuple[Tensor, Tensor]:
    """Return the `(features, classes)` weight and the bias that map `content` to the mean logits of `heads`.

    Both are centered over the classes, which changes no prediction.
    """
    weight = torch.cat([head.weight.detach().flatten(1).T for head in heads]).float().cpu() / len(heads)
    bias_sum = sum(head.bias.detach().cpu() for head in heads if head.bias is not None)
    bias = torch.zeros(weight.shape[1]) + bias_sum / len(heads)
    return weight - weight.mean(1, keepdim=True), bias - bias.mean()


def make_uniform_weights(count: int) -> Tensor:
    """Return `count` equal sample weights that sum to 1."""
    return torch.full((count,), 1 / count)


def compute_class_cosines(features: Tensor, weight: Tensor, sample_weights: Tensor) -> Tensor:
    """Return the cosines between the centered `features` and the columns of `weight`, as `(images, classes)`."""
    return F.normalize(features - sample_weights @ features, dim=1) @ F.normalize(weight, dim=0)


def compute_separation(features: Tensor, weight: Tensor, sample_weights: Tensor | None = None) -> Tensor:
    """Measure how much of the variation in `features` is between classes, regardless of their mean and scale.

    For each of K classes, select the 1/K of the images with the highest cosine. The result is their mean cosine.
    """
    if sample_weights is None:
        sample_weights = make_uniform_weights(len(features))
    cosines, order = compute_class_cosines(features, weight, sample_weights).sort(0, descending=True)
    cumulative_weights = sample_weights[order].cumsum(0).clamp(max=1 / weight.shape[1])
    selected_weights = cumulative_weights.diff(dim=0, prepend=torch.zeros_like(cumulative_weights[:1]))
    return (cosines * selected_weights).sum()


def compute_logit_moments(logits: Tensor, sample_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted mean of each class's logit, and the standard deviation pooled over the classes."""
    mean = sample_weights @ logits
    variances = sample_weights @ (logits - mean).square()
    return mean, variances.mean().sqrt().clamp(min=1e-12)


def compute_class_statistics(activations: Activations, labels: Tensor, heads: Sequence[Layer]) -> Statistics:
    """Compute the statistics that only adaptation uses, with all classes weighted equally.

    Args:
        activations: Those of the source sample.
        labels: The class of each image.
        heads: The model's classification layers.

    Returns:
        The class separation, the logits and their moments, the median nearest-neighbor distance (`gap`), and the
        moments of the batch norms' inputs.
    """
    features = activations["content"]
    weight, bias = get_head_parameters(heads)
    class_counts = torch.bincount(labels, minlength=weight.shape[1])
    sample_weights = 1 / (class_counts[labels] * class_counts.count_nonzero())
    single_class_separations = torch.full((len(class_counts),), torch.nan)
    for label in (class_counts >= _CLASS_SAMPLE_SIZE).nonzero()[:, 0]:
        single_class_separations[label] = compute_separation(features[labels == label], weight)
    logits = features @ weight + bias
    logit_mean, logit_std = compute_logit_moments(logits, sample_weights)
    pair_distances = torch.cdist(features, features).fill_diagonal_(torch.inf)
    statistics = {
        "separation": compute_separation(features, weight, sample_weights),
        "separation.alone": single_class_separations,
        "sample.logits": logits,
        "sample.labels": labels.long(),
        "logits.mean": logit_mean,
        "logits.spread": logit_std,
        "gap": pair_distances.amin(1).median(),
    }
    for name in ("mean", "square"):
        if name in activations:
            statistics[f"norm.{name}"] = sample_weights @ activations[name]
    return statistics
