"""Turns a predictor's outputs into scores. `train` calls `score_split` and `evaluate` calls `score_domains`.

Both score through `compute_records` and `DomainScorer`.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from advstyle import console
from advstyle.data import corruptions
from advstyle.data.catalog import Catalog
from advstyle.data.findings import describe_decode_errors, format_count, raise_if_fatal
from advstyle.data.scan import ScannedCatalog, Scanner, scan_catalog
from advstyle.data.split import Split
from advstyle.data.validation import get_image_warnings
from advstyle.datasets.classification_benchmarks import is_imagenet_c
from advstyle.errors import InputError, make_unknown_name_error
from advstyle.inference.file_io import write_predictions
from advstyle.inference.loading import LoadedRun
from advstyle.inference.predictor import Predictor
from advstyle.metrics.accuracy import compute_corruption_errors
from advstyle.runs.formats import FORMAT_VERSION, RunMetrics, SampleImages, Score, Threshold, get_trained_domains
from advstyle.runs.metrics import get_balanced_accuracies
from advstyle.runs.remarks import describe_adaptation
from advstyle.runs.seen import is_mostly_seen, match_training_hashes, read_adaptation_markers, read_adapted, read_seen
from advstyle.tasks.base import PredictionRow, Reader, ScoredSet, Task
from advstyle.tasks.classification import Classification

logger = logging.getLogger(__name__)

_SAMPLES_PER_CORRUPTION = 4
_SAMPLE_SEVERITY_INDEX = 2

type OutputBatches = Iterable[tuple[list[int], Tensor]]
"""Batches of image indices, each with the model's outputs for them."""


class Evaluation(TypedDict):
    """The result of `evaluate`. Metrics are in percent. With `corruptions`, each corruption is a domain."""

    format_version: int
    metric: str
    accuracy: dict[str, float]  # the metric, by domain
    balanced_accuracy: dict[str, float]  # by domain; empty unless the model is a classifier
    pooled: float  # over all images
    mean: float  # over domains
    target_pooled: float | None  # this and the next two exclude the domains that the run has seen
    target_mean: float | None
    target_balanced: float | None  # the mean of the domains' balanced accuracies
    trained_on: dict[str, int]  # by domain: the number of images that the run trained on, if any
    adapted_on: dict[str, int]  # by domain: the number of images that it was adapted to, if any
    held_out: dict[str, float]  # for the domains in those two: the metric over their other images
    scores: dict[str, Score]  # the task's full scores, by domain
    classes: list[str]  # the names of the scores' class indices
    warnings: list[str]
    threshold: Threshold | None  # the decision threshold, if a recall was requested
    clean: NotRequired[float]  # with `corruptions`: the metric on the same images without corruption
    ce: NotRequired[dict[str, float]]  # corruption errors, on the released ImageNet-C
    mce: NotRequired[float]


@dataclass(frozen=True, eq=False)
class DomainScorer:
    """Scores any subset of the images that a model has been run on.

    Attributes:
        task: Computes the metric.
        catalog: The labels.
        indices: The ascending indices of the images that were run.
        records: The task's record of each of them.
    """

    task: Task
    catalog: ScannedCatalog
    indices: np.ndarray
    records: np.ndarray

    def get_records(self, indices: np.ndarray) -> np.ndarray:
        """Return the records of the images at `indices` of the catalog."""
        return self.records[np.searchsorted(self.indices, indices)]

    def compute_score(self, indices: np.ndarray) -> Score:
        """Return the score of the images at `indices` of the catalog."""
        return self.task.compute_score(self.get_records(indices), self.catalog, indices)


def select_images(
    run: LoadedRun, catalog: Catalog, domains: Sequence[str], split: str | None
) -> tuple[Catalog, list[str]]:
    """Select the labeled images to score, and map their labels to the model's class indices.

    Args:
        run: The trained model.
        catalog: The data set.
        domains: The domains to keep. Empty keeps all.
        split: The split to keep. None keeps all.

    Returns:
        The selected images, and warnings about them.

    Raises:
        InputError: If a domain or the split is unknown, or no labeled image remains.
    """
    catalog = run.task.apply_stored_labels(catalog, run.metadata)
    mask = np.ones(len(catalog), dtype=bool)
    if domains:
        domain_indices = [catalog.domain_names.index(catalog.resolve_domain_name(name)) for name in domains]
        mask &= np.isin(catalog.domain, domain_indices)
    if split is not None:
        splits = [name for name in np.unique(catalog.split[mask]).tolist() if name]
        if split not in splits:
            raise make_unknown_name_error("split", split, splits)
        mask &= catalog.split == split
    warnings = list(catalog.warnings)
    if unlabeled_count := int((mask & ~catalog.labelled).sum()):
        warnings.append(f"Left out {format_count(unlabeled_count, 'image')} with no label.")
    mask &= catalog.labelled
    if not mask.any():
        raise InputError(f"{catalog.name} has no labelled images to score. `advstyle predict` needs no labels.")
    if not mask.all():
        catalog = catalog.select(np.flatnonzero(mask))
    catalog, task_warnings = run.task.select_evaluation_images(catalog)
    return replace(catalog, intensity=run.preprocessing.intensity), warnings + task_warnings


def score_domains(run: LoadedRun, catalog: Catalog, warnings: list[str], predictions: Path | None = None) -> Evaluation:
    """Score each domain of a `select_images` result.

    Args:
        run: The trained model.
        catalog: The images to score.
        warnings: Earlier warnings, which the result includes.
        predictions: A CSV file to write, with a row for each image.

    Returns:
        The evaluation.

    Raises:
        InputError: If an image is unreadable, or the task cannot score the data.
    """
    scorer = _predict_catalog(run.predictor, catalog)
    catalog = scorer.catalog
    findings = list(run.task.validate_evaluation(catalog))
    raise_if_fatal(findings)
    warnings = [
        *warnings,
        *(finding.format_brief() for finding in findings),
        *get_image_warnings(catalog, catalog.scan),
    ]

    is_trained = match_training_hashes(catalog.scan.digests, read_seen(run.directory))
    is_adapted = match_training_hashes(catalog.scan.digests, read_adapted(run.directory))
    is_marker = match_training_hashes(catalog.scan.digests, read_adaptation_markers(run.directory, run.metadata))
    if predictions is not None:
        write_predictions(predictions, _iter_prediction_rows(scorer, is_trained, is_adapted))

    scores = {}
    trained_on = {}
    adapted_on = {}
    held_out = {}
    seen_domains = set(run.metadata["data"].get("earlier_sources", ()))
    for domain_index in np.unique(catalog.domain):
        name = catalog.domain_names[domain_index]
        indices = np.flatnonzero(catalog.domain == domain_index)
        scores[name] = scorer.compute_score(indices)
        unseen_indices = indices[~(is_trained | is_adapted)[indices]]
        if 0 < len(unseen_indices) < len(indices):
            try:
                held_out[name] = scorer.compute_score(unseen_indices)["value"]
            except InputError as error:  # in re-identification, the remaining images may contain no match
                logger.debug(f"{name} has no held-out score: {error}")
        if is_adapted[indices].any():
            adapted_on[name] = int(is_adapted[indices].sum())
        if is_trained[indices].any():
            trained_on[name] = int(is_trained[indices].sum())
        is_source = name in trained_on and name in get_trained_domains(run.metadata)
        if is_source or is_mostly_seen(is_trained[indices]) or is_marker[indices].any():
            seen_domains.add(name)

    warnings += _describe_seen_images(run, is_trained, is_adapted)
    result = _build_evaluation(run, catalog, scores, seen_domains, warnings)
    result.update({"trained_on": trained_on, "adapted_on": adapted_on, "held_out": held_out})
    if is_imagenet_c(catalog) and (errors := compute_corruption_errors(result["accuracy"])):
        result["ce"] = errors
        result["mce"] = float(np.mean(list(errors.values())))
    return result


def score_corrupted(run: LoadedRun, catalog: Catalog, warnings: list[str], limit: int, seed: int) -> Evaluation:
    """Score up to `limit` images under each corruption. Seen images are excluded, unless there are no others."""
    scanned = scan_catalog(catalog)
    raise_if_fatal(describe_decode_errors(scanned, scanned.scan.decode_errors))
    seen_hashes = np.union1d(read_seen(run.directory), read_adapted(run.directory))
    is_seen = match_training_hashes(scanned.scan.digests, seen_hashes)
    warnings = [*warnings, *get_image_warnings(scanned, scanned.scan)]
    candidates = np.flatnonzero(~is_seen | is_seen.all())
    if len(candidates) < len(scanned):
        warnings.append(f"Left out {format_count(int(is_seen.sum()), 'image')} that the run trained on.")
    indices = corruptions.sample_images(scanned, candidates, limit, seed)
    if len(indices) < len(candidates):
        warnings.append(f"Corrupted a sample of {len(indices):,} of {len(candidates):,} images. `limit` raises that.")
    warnings += _describe_seen_images(run, is_seen[indices], is_seen[indices])

    def read_images(requested: np.ndarray) -> np.ndarray:
        return np.stack(list(Scanner(scanned, run.preprocessing.resize).iter_pixels(requested)))

    scores, _ = score_corruptions(run.predictor, scanned, read_images, indices, seed)
    result = _build_evaluation(run, scanned, scores, set(), warnings)
    clean_scorer = _predict_catalog(run.predictor, scanned.select(indices))
    result["clean"] = clean_scorer.compute_score(clean_scorer.indices)["value"]
    return result


def _predict_catalog(predictor: Predictor, catalog: Catalog) -> DomainScorer:
    """Decode, scan and predict every image in one pass, holding one batch of pixels at a time."""
    scanner = Scanner(catalog, predictor.preprocessing.resize)
    records = compute_records(predictor.task, catalog, predictor.predict_batches(scanner))
    raise_if_fatal(describe_decode_errors(catalog, scanner.result.decode_errors))
    scanned = ScannedCatalog.from_scan(catalog, scanner.result)
    return DomainScorer(predictor.task, scanned, np.arange(len(catalog)), np.stack(records))


def _iter_prediction_rows(
    scorer: DomainScorer, is_trained: np.ndarray, is_adapted: np.ndarray
) -> Iterator[PredictionRow]:
    catalog = scorer.catalog
    has_adapted_column = is_adapted.any()
    task_rows = cast(Classification, scorer.task).iter_prediction_rows(scorer.records, catalog)
    for index, task_row in enumerate(task_rows):
        row = {
            "path": Path(catalog.names[index]),
            "domain": catalog.domain_names[catalog.domain[index]],
            "trained_on": int(is_trained[index]),
            **task_row,
        }
        if has_adapted_column:
            row["adapted_on"] = int(is_adapted[index])
        yield row


def _describe_seen_images(run: LoadedRun, is_trained: np.ndarray, is_adapted: np.ndarray) -> list[str]:
    warnings = []
    if is_trained.any():
        warnings.append(
            f"The run trained on {is_trained.sum():,} of these {len(is_trained):,} images, "
            "which inflates the scores they are in."
        )
    if "adaptation" in run.metadata and (is_trained | is_adapted).any():
        warnings.append(describe_adaptation(run.metadata["adaptation"]))
    return warnings


def _build_evaluation(
    run: LoadedRun, catalog: Catalog, scores: dict[str, Score], seen_domains: set[str], warnings: list[str]
) -> Evaluation:
    targets = {name: score for name, score in scores.items() if name not in seen_domains}
    pooled, mean = aggregate_scores(run.task, scores)
    assert pooled is not None and mean is not None
    target_pooled, target_mean = aggregate_scores(run.task, targets)
    balanced_accuracies = list(get_balanced_accuracies(targets).values())
    return Evaluation(
        format_version=FORMAT_VERSION,
        metric=run.task.metric,
        accuracy={name: score["value"] for name, score in scores.items()},
        balanced_accuracy=get_balanced_accuracies(scores),
        pooled=pooled,
        mean=mean,
        target_pooled=target_pooled,
        target_mean=target_mean,
        target_balanced=float(np.mean(balanced_accuracies)) if balanced_accuracies else None,
        trained_on={},
        adapted_on={},
        held_out={},
        scores=scores,
        classes=catalog.classes,
        warnings=warnings,
        threshold=run.threshold,
    )


def compute_records(task: Task, catalog: Catalog, batches: OutputBatches) -> list[np.ndarray]:
    """Reduce each image's output to the task's record, one batch at a time."""
    return [
        record for indices, outputs in batches for record in task.compute_records(outputs, catalog, np.array(indices))
    ]


def aggregate_scores(task: Task, scores: Mapping[str, Score]) -> tuple[float, float] | tuple[None, None]:
    """Return the metric over all images of the domains in `scores`, and its mean over them, or None for no domain."""
    if not scores:
        return None, None
    return task.pool_scores(list(scores.values())), float(np.mean([score["value"] for score in scores.values()]))


def require_scorable(task: Task, catalog: Catalog, split: Split) -> None:
    """Raise `InputError` now for settings that `score_split` would reject after training."""
    task.validate_training(catalog, split)
    if task.settings.corruptions:
        corruptions.require_corruptible(task.settings)
        if not len(split.val) + len(split.source_test):
            raise InputError("`corruptions=True` needs held-out source images, and there are too few to hold any out.")


def score_split(
    predictor: Predictor, catalog: ScannedCatalog, read: Reader, split: Split
) -> tuple[RunMetrics, SampleImages]:
    """Calibrate a newly trained model on source validation, then score every held-out set of its split.

    Args:
        predictor: The model.
        catalog: The labels.
        read: Reads images by index.
        split: The run's split.

    Returns:
        The metrics of `result.json`, and sample images of each set for the report.
    """
    task = predictor.task
    settings = task.settings
    calibration_outputs = _calibrate_task(predictor, catalog, read, split)
    samples: SampleImages = {}

    def score_set(title: str, indices: np.ndarray) -> Score:
        outputs = calibration_outputs.get(indices.tobytes())
        if outputs is not None:
            records = compute_records(task, catalog, [(indices.tolist(), torch.from_numpy(outputs))])
        else:
            local_records = compute_records(task, catalog, _predict_local_part(predictor, read, indices))
            records = [record for part in predictor.context.all_gather(local_records) for record in part]
        scorer = DomainScorer(task, catalog, indices, np.stack(records))
        samples[title] = task.render_sample_images(ScoredSet(catalog, indices, scorer.records, read, predictor))
        return scorer.compute_score(indices)

    sources = ", ".join(split.sources)
    val = score_set(f"{sources} (validation)", split.val) if len(split.val) else None
    test = score_set(f"{sources} (test)", split.source_test) if len(split.source_test) else None
    targets: dict[str, Score] = {}
    if settings.corruptions:
        held_out = np.union1d(split.val, split.source_test)
        indices = corruptions.sample_images(catalog, held_out, corruptions.DEFAULT_LIMIT, settings.split_seed)
        targets, corrupted_samples = score_corruptions(predictor, catalog, read, indices, settings.split_seed)
        samples.update(corrupted_samples)
    else:
        for name, indices in split.targets.items():
            limit = settings.target_limit or len(indices)
            targets[name] = score_set(name, corruptions.sample_images(catalog, indices, limit, settings.split_seed))

    pooled, mean = aggregate_scores(task, targets)
    metrics = RunMetrics(
        metric=task.metric,
        accuracy={name: score["value"] for name, score in targets.items()},
        balanced_accuracy=get_balanced_accuracies(targets),
        target_pooled=pooled,
        target_mean=mean,
        source_val=val["value"] if val else None,
        source_test=test["value"] if test else None,
        scores={"targets": targets, "source_val": val, "source_test": test},
    )
    return metrics, samples


def score_corruptions(
    predictor: Predictor, catalog: ScannedCatalog, read: Reader, indices: np.ndarray, seed: int
) -> tuple[dict[str, Score], SampleImages]:
    """Score the images at `indices` under every corruption and severity.

    Returns:
        By corruption: the score over all severities, with one value for each in `severities`; and sample images.
    """
    task = predictor.task
    context = predictor.context
    blocks = np.split(indices, range(corruptions.BLOCK_SIZE, len(indices), corruptions.BLOCK_SIZE))
    local_blocks = blocks[context.rank :: context.world_size]
    sample_indices = indices[:: -(-len(indices) // _SAMPLES_PER_CORRUPTION)]
    records = {}  # by image index: (corruptions, severities, *record)
    sample_pixels = {}  # by image index: (corruptions, H, W, 3)
    with console.track_progress("Corrupting", sum(map(len, local_blocks))) as advance:
        for block in local_blocks:
            for index, versions in zip(block, corruptions.corrupt_images(read(block), seed, advance), strict=True):
                images = ((index, pixels) for severities in versions for pixels in severities)
                flat_records = np.stack(compute_records(task, catalog, predictor.predict_batches(images)))
                records[index] = flat_records.reshape(*versions.shape[:2], *flat_records.shape[1:])
                if index in sample_indices:
                    sample_pixels[index] = versions[:, _SAMPLE_SEVERITY_INDEX].copy()
    for rank_records, rank_pixels in context.all_gather((records, sample_pixels)):
        records = records | rank_records
        sample_pixels = sample_pixels | rank_pixels

    def read_samples(corruption_index: int, requested: np.ndarray) -> np.ndarray:
        return np.stack([sample_pixels[index][corruption_index] for index in requested])

    scores = {}
    samples = {}
    for corruption_index, name in enumerate(corruptions.CORRUPTIONS):
        by_severity = np.stack([records[index][corruption_index] for index in indices], axis=1)
        scores[name] = task.compute_score(np.concatenate(by_severity), catalog, np.tile(indices, len(by_severity)))
        scores[name]["severities"] = [task.compute_score(level, catalog, indices)["value"] for level in by_severity]
        sample_records = by_severity[_SAMPLE_SEVERITY_INDEX, np.isin(indices, sample_indices)]
        reader = partial(read_samples, corruption_index)
        samples[name] = task.render_sample_images(ScoredSet(catalog, sample_indices, sample_records, reader, predictor))
    return scores, samples


def _predict_local_part(predictor: Predictor, read: Reader, indices: np.ndarray) -> Iterator[tuple[list[int], Tensor]]:
    """Predict this process's contiguous part of `indices`, so that each image is run once over all ranks."""
    context = predictor.context
    return predictor.predict_indices(read, np.array_split(indices, context.world_size)[context.rank], "Scoring")


def _calibrate_task(predictor: Predictor, catalog: Catalog, read: Reader, split: Split) -> dict[bytes, np.ndarray]:
    """Call `Task.calibrate`. Return the outputs that it requested, by the bytes of their indices, for reuse."""
    outputs_by_indices = {}

    def compute_outputs(indices: np.ndarray) -> np.ndarray:
        batches = _predict_local_part(predictor.to_float32(), read, indices)
        parts = predictor.context.all_gather([outputs.cpu().numpy() for _, outputs in batches])
        outputs_by_indices[indices.tobytes()] = np.concatenate([outputs for part in parts for outputs in part])
        return outputs_by_indices[indices.tobytes()]

    predictor.task.calibrate(catalog, split, compute_outputs)
    return outputs_by_indices
