"""Read the target images for `advstyle adapt`, adapt a run's model to them, and write the result as a new run."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from advstyle import console
from advstyle.adaptation.activations import Activations, Layer, concatenate_activations, create_extractor
from advstyle.adaptation.fitting import adapt_model, get_max_image_count, sample_by_hash
from advstyle.adaptation.head import UNLABELED
from advstyle.adaptation.statistics import (
    MIN_SOURCE_COUNT,
    Statistics,
    fit_statistics,
    get_head_parameters,
    write_statistics,
)
from advstyle.data.findings import describe_decode_errors, format_count, format_list, raise_if_fatal
from advstyle.data.intensity import IntensityRule
from advstyle.data.scan import Scan, Scanner
from advstyle.errors import InputError
from advstyle.inference.evaluation import select_images
from advstyle.inference.file_io import FilePredictor
from advstyle.inference.loading import LoadedRun
from advstyle.metrics.distribution_shift import measure_appearance, with_resolution
from advstyle.runs import formats
from advstyle.runs.directory import lock_output_directory
from advstyle.runs.remarks import describe_adaptation
from advstyle.runs.seen import get_lineage, read_adaptation_markers, read_seen, write_seen
from advstyle.runs.weights import save_tensors
from advstyle.tasks.classification import Classification

logger = logging.getLogger(__name__)

_MIN_LABELED_PER_CLASS = 2
_MAX_REFERENCE_COUNT = 512  # images in the adapted run's statistics


class TargetImage(NamedTuple):
    """One decoded image of the target domain."""

    name: str
    pixels: np.ndarray
    digest: bytes
    original_size: np.ndarray
    label: int  # or `UNLABELED`


def require_adaptable(run: LoadedRun, out: Path) -> None:
    """Raise `InputError` unless `run` is an unadapted classifier, and `out` can receive the new run."""
    if not isinstance(run.task, Classification):
        raise InputError(
            f"A {run.task.settings.task} run cannot be adapted: no method has been shown to be safe for it. "
            "`advstyle drift` does support it."
        )
    if "adaptation" in run.metadata:
        raise InputError(f"{run.directory} is already adapted. Adapt its original run to all the images instead.")
    if out.resolve().is_relative_to(run.directory.resolve()):
        raise InputError(f"{out} is, or is inside, the run to adapt. Choose another `out`.")
    _require_no_run(out)


def _require_no_run(out: Path) -> None:
    """Only an interrupted adaptation may be overwritten."""
    if not (out / formats.METADATA_FILE).exists():
        return
    if (out / formats.RESULT_FILE).exists() or "adaptation" not in formats.read_metadata(out):
        raise InputError(f"{out} already holds a run. Choose another `out`, or delete that directory.")


def load_unlabeled_images(run: LoadedRun, paths: Sequence[Path]) -> tuple[list[TargetImage], IntensityRule]:
    """Decode a sample of image files that depends only on their pixels. Unreadable files are logged and skipped.

    Args:
        run: Provides the preprocessing.
        paths: The image files.

    Returns:
        The sample, and the run's intensity rule extended by the windows that were fitted to these files.

    Raises:
        InputError: If no file is readable.
    """
    extractor = create_extractor(run)
    reader = FilePredictor(extractor.predict_batches, extractor.preprocessing)
    path_indices = {path: index for index, path in enumerate(paths)}
    decoded = (
        (path_indices[path], pixels) for path, pixels in reader.iter_readable_images(paths, "Reading", digests=True)
    )
    sample = _sample_decoded(decoded, get_max_image_count(len(run.task.classes)))
    if not sample:
        raise InputError("None of the images could be read.")
    value_ranges = reader.scan.get_value_ranges(np.zeros(len(paths), int))
    images = _make_images(sample, list(map(str, paths)), reader.scan, np.full(len(paths), UNLABELED))
    return images, run.preprocessing.intensity.with_unseen(value_ranges)


def load_labeled_images(run: LoadedRun, data: str | Path) -> list[TargetImage]:
    """Decode a sample of a labeled data set.

    Args:
        run: Provides the classes and the preprocessing.
        data: The `labelled` argument of `adapt`.

    Returns:
        The sample.

    Raises:
        InputError: If an image is unreadable, a class is not in the model, or a class has under two images.
    """
    classes = run.task.classes
    catalog, _ = select_images(run, run.load_catalog(data), (), None)
    if unknown_classes := catalog.classes[len(classes) :]:
        raise InputError(f"`labelled={str(data)!r}` has classes that the model lacks: {format_list(unknown_classes)}.")
    scanner = Scanner(catalog, run.preprocessing.resize)
    sample = _sample_decoded(scanner, 4 * get_max_image_count(len(classes)))
    raise_if_fatal(describe_decode_errors(catalog, scanner.result.decode_errors))
    counts = np.bincount([catalog.label[index] for index, _ in sample], minlength=len(classes))
    rare_classes = [name for name, count in zip(classes, counts, strict=True) if count < _MIN_LABELED_PER_CLASS]
    if rare_classes:
        raise InputError(
            f"`labelled` needs at least {_MIN_LABELED_PER_CLASS} images of every class; 5 to 20 are recommended. "
            f"{data} has too few of: {format_list(rare_classes)}."
        )
    return _make_images(sample, catalog.names, scanner.result, catalog.label)


def _hash_pixels(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(pixels.tobytes()).digest()


def _sample_decoded(decoded: Iterable[tuple[int, np.ndarray]], max_count: int) -> list[tuple[int, np.ndarray]]:
    return sample_by_hash(((_hash_pixels(pixels), (index, pixels)) for index, pixels in decoded), max_count)


def _make_images(
    sample: list[tuple[int, np.ndarray]], names: Sequence[str], scan: Scan, labels: np.ndarray
) -> list[TargetImage]:
    return [
        TargetImage(names[index], pixels, scan.digests[index], scan.sizes[index], int(labels[index]))
        for index, pixels in sample
    ]


def adapt_run(
    run: LoadedRun, statistics: Statistics, images: list[TargetImage], balanced: bool, out: Path
) -> formats.RunResult:
    """Adapt the model of `run` in memory, and write it as a new run.

    Args:
        run: A run that passed `require_adaptable`.
        statistics: Its source statistics.
        images: The target images. Of duplicates, the first is used.
        balanced: Assume that the classes are equally frequent.
        out: The new run's directory.

    Returns:
        The content of `out/result.json`.

    Raises:
        RefusedError: If the images do not suffice. Nothing is written.
    """
    task = cast(Classification, run.task)
    original_result = formats.read_result(run.directory)
    extractor = create_extractor(run)
    images = sample_by_hash(((_hash_pixels(image.pixels), image) for image in images), len(images))
    labels = torch.tensor([image.label for image in images])

    def compute_activations(indices: torch.Tensor) -> Activations:
        batches = []
        with console.track_progress("Adapting", len(indices)) as advance:
            for keys, activations in extractor.extract_activations((index, images[index].pixels) for index in indices):
                batches.append(activations)
                advance(len(keys))
        return concatenate_activations(batches)

    result = adapt_model(run.model, extractor.heads, statistics, compute_activations, labels, balanced)
    source_moments = (statistics["logits.mean"], statistics["logits.spread"])
    task.update_calibration(run.directory, source_moments, result.logit_moments or source_moments)
    if result.out_of_fold_logits is not None:
        task.replace_validation(result.out_of_fold_logits, labels[labels >= 0])

    used_images = [images[index] for index in result.indices]
    if 0 < len(used_images) < len(images):
        unused = format_count(len(images) - len(used_images), "unlabelled image")
        logger.info(f"Used only the labelled images: the {unused} had too few distinct images or classes.")
    if len(used_images) >= MIN_SOURCE_COUNT:  # `drift` then measures from the target domain
        statistics = _fit_target_statistics(used_images, result.activations, extractor.heads)

    record = formats.Adaptation(
        run=run.directory.resolve().name,
        changed=bool(used_images),
        balanced=balanced,
        images=[image.name for image in images if image.label == UNLABELED],
        labelled=[image.name for image in images if image.label != UNLABELED],
    )
    _write_run(out, run, original_result, record, images, statistics)
    logger.info(describe_adaptation(record))
    return formats.read_result(out)


def _fit_target_statistics(images: list[TargetImage], activations: Activations, heads: Sequence[Layer]) -> Statistics:
    images = images[:_MAX_REFERENCE_COUNT]  # in hash order, so a random sample
    activations = {name: rows[:_MAX_REFERENCE_COUNT] for name, rows in activations.items()}
    sizes = np.stack([image.original_size for image in images])
    properties = with_resolution([measure_appearance(image.pixels) for image in images], sizes)
    weight, bias = get_head_parameters(heads)
    predictions = (activations["content"] @ weight + bias).argmax(1)
    return fit_statistics(activations, properties, predictions)


def _write_run(
    out: Path,
    run: LoadedRun,
    original_result: formats.RunResult,
    record: formats.Adaptation,
    images: list[TargetImage],
    statistics: Statistics,
) -> None:
    labeled_digests = np.array([image.digest for image in images if image.label != UNLABELED])
    unlabeled_digests = np.array([image.digest for image in images if image.label == UNLABELED])
    empty_scores: dict[str, Any] = {  # the stored scores are those of the unadapted model
        "accuracy": {},
        "balanced_accuracy": {},
        "scores": formats.Scores(targets={}, source_val=None, source_test=None),
        **dict.fromkeys(("target_pooled", "target_mean", "source_val", "source_test")),
    }
    updates: dict[str, Any] = {
        "adaptation": record,
        "format_version": formats.FORMAT_VERSION,
        "preprocessing": run.preprocessing.to_json(),
    }
    with lock_output_directory(out, formats.METADATA_FILE):
        _require_no_run(out)
        # The metadata is written first, so that an interrupted write is recognized and can be repeated.
        formats.write_record(out / formats.METADATA_FILE, {**run.metadata, **updates})
        updates |= run.task.save_state(out)
        metadata = cast(formats.RunMetadata, {**run.metadata, **updates})
        formats.write_record(out / formats.METADATA_FILE, metadata)
        markers = read_adaptation_markers(run.directory, run.metadata)
        write_seen(out, labeled_digests, read_seen(run.directory), adapted=unlabeled_digests, markers=markers)
        lineage = get_lineage(out, metadata)  # reads the hashes that were just written
        save_tensors(out / formats.MODEL_FILE, run.model.state_dict(), classes=run.task.classes, **lineage)
        if (run.directory / formats.GRAPH_FILE).exists():  # it contains no weights, so it remains valid
            shutil.copyfile(run.directory / formats.GRAPH_FILE, out / formats.GRAPH_FILE)
        write_statistics(out, statistics)
        formats.write_record(out / formats.RESULT_FILE, {**original_result, **empty_scores, **updates})
