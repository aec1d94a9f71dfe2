"""The stages of a training run, from a catalog and settings to a finished run directory.

`run_training` prepares the data and completes the settings. `_train_and_save` then trains, scores and saves.
"""

import logging
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from advstyle import __version__, console
from advstyle.adaptation.activations import ActivationExtractor
from advstyle.adaptation.statistics import measure_source_statistics, write_statistics
from advstyle.data.catalog import Catalog
from advstyle.data.findings import format_count
from advstyle.data.split import resolve_source_names
from advstyle.data.validation import describe_windows
from advstyle.data_pipeline import PreparedDataset, prepare_dataset
from advstyle.devices import DeviceContext, open_training_context
from advstyle.errors import InputError, TrainingError
from advstyle.inference.evaluation import require_scorable, score_split
from advstyle.models.weights import compute_weights_digest
from advstyle.runs import formats
from advstyle.runs.directory import has_progress, lock_output_directory, record_out_of_memory, require_same_run
from advstyle.runs.formats import SampleImages, write_samples
from advstyle.runs.seen import get_lineage, write_seen
from advstyle.runs.weights import save_tensors
from advstyle.runtime import is_out_of_memory
from advstyle.settings import ClassificationSettings, Settings
from advstyle.tasks import TASKS
from advstyle.tasks.base import Task, create_task
from advstyle.training.builder import build_objective, count_steps, validate_settings
from advstyle.training.linear_probe import LinearProbeTrainer
from advstyle.training.loader import BatchLoader
from advstyle.training.selection import select_backbone, select_flip
from advstyle.training.step import seed_generators
from advstyle.training.trainer import Progress, Trainer
from advstyle.training.warm_start import WarmStart

logger = logging.getLogger(__name__)


def run_training(catalog: Catalog, sources: Sequence[str], out: Path, settings: Settings) -> formats.RunResult:
    """Train on `sources`, and score every other domain. An interrupted run resumes, and a finished run is only read.

    Args:
        catalog: The result of `load_catalog`.
        sources: The source domains.
        out: The run directory.
        settings: The run's settings.

    Returns:
        The content of `out/result.json`.

    Raises:
        InputError: If the data or a setting is invalid, or `out` contains another run.
        TrainingError: If training diverges or runs out of memory.
    """
    validate_settings(settings)
    sources = resolve_source_names(catalog, sources)
    with (
        _open_context(settings) as context,
        _open_run_directory(out, context) as stored_metadata,
        prepare_dataset(catalog, sources, settings, stored_metadata) as dataset,
    ):
        start_time = time.perf_counter()
        dataset, settings = _select_model(dataset, settings, context)
        dataset, settings = _select_augmentation(dataset, settings, context, stored_metadata)
        context.on_rank_zero(lambda: require_same_run(out, settings, dataset.record))
        if context.on_rank_zero((out / formats.RESULT_FILE).exists):
            logger.info(f"{out} is already finished.")
        else:
            _run_with_failure_handling(
                lambda: _train_and_save(dataset, settings, context, out, start_time), settings, context, out
            )
        return context.on_rank_zero(lambda: formats.read_result(out))


def _train_and_save(
    dataset: PreparedDataset, settings: Settings, context: DeviceContext, out: Path, start_time: float
) -> None:
    warm_start = WarmStart.from_settings(settings)
    dataset = _exclude_seen_targets(dataset, warm_start)
    _log_dataset(dataset)
    task = create_task(settings, dataset.classes)
    require_scorable(task, dataset.catalog, dataset.split)

    loader = BatchLoader(dataset, task, context)
    trainer = _create_trainer(dataset, task, warm_start, context)
    metadata = _write_metadata(dataset, trainer, out)
    _log_training_start(dataset, trainer)
    progress = trainer.fit(loader, out / formats.CHECKPOINT_FILE)

    scoring_start_time = time.perf_counter()
    metrics, sample_images = score_split(trainer.create_predictor(), dataset.catalog, loader.read_images, dataset.split)
    timings = _summarize_timings(progress, start_time, scoring_start_time)
    result = {**metrics, **timings, **_describe_run(dataset, trainer, metadata, progress)}
    context.on_rank_zero(lambda: _save_run(dataset, trainer, warm_start, metadata, result, sample_images, out))


@contextmanager
def _open_context(settings: Settings) -> Iterator[DeviceContext]:
    """Select the device and the precision, and join the process group under torchrun. Only rank 0 logs."""
    with (
        open_training_context(settings.device, settings.precision) as context,
        console.suppress_logging(context.rank > 0),
    ):
        if settings.batch_size % context.world_size:
            raise InputError(f"`batch_size={settings.batch_size}` must divide among {context.world_size} processes.")
        yield context


@contextmanager
def _open_run_directory(out: Path, context: DeviceContext) -> Iterator[formats.RunMetadata | None]:
    """Lock `out`, and yield its `run.json` if it contains a finished or resumable run."""
    with ExitStack() as stack:
        context.on_rank_zero(lambda: stack.enter_context(lock_output_directory(out, formats.METADATA_FILE)))
        yield context.on_rank_zero(lambda: formats.read_metadata(out) if has_progress(out) else None)


def _select_model(
    dataset: PreparedDataset, settings: Settings, context: DeviceContext
) -> tuple[PreparedDataset, Settings]:
    """Resolve the settings that depend on the data, such as `backbone="auto"`, and record the reason."""
    record = dataset.record.copy()
    if digest := compute_weights_digest(settings.backbone, settings.weights):
        record["weights_sha256"] = digest
    if isinstance(settings, ClassificationSettings):
        settings, reason = select_backbone(dataset, settings, context)
    else:
        settings, reason = TASKS[settings.task].complete_settings(settings, dataset.catalog, dataset.split.train)
    if reason:
        record["choice"] = reason
    return replace(dataset, record=record), settings


def _select_augmentation(
    dataset: PreparedDataset, settings: Settings, context: DeviceContext, stored_metadata: formats.RunMetadata | None
) -> tuple[PreparedDataset, Settings]:
    """Disable the horizontal flip if it would change labels."""
    selected_settings, warnings = context.on_rank_zero(
        lambda: select_flip(settings, dataset.catalog, dataset.split.train, dataset.store.read, stored_metadata)
    )
    return replace(dataset, warnings=dataset.warnings + warnings), selected_settings


def _exclude_seen_targets(dataset: PreparedDataset, warm_start: WarmStart) -> PreparedDataset:
    """Remove the target domains that the initial weights were trained on."""
    split, seen_domains, warnings = warm_start.exclude_seen_targets(dataset.catalog, dataset.split)
    record = dataset.record.copy()
    if earlier_sources := sorted({*warm_start.sources, *seen_domains}):
        record["earlier_sources"] = earlier_sources
    return replace(dataset, split=split, record=record, warnings=dataset.warnings + warnings)


def _log_dataset(dataset: PreparedDataset) -> None:
    for line in describe_windows(dataset.catalog, dataset.catalog.scan):
        logger.info(line)
    for warning in dataset.warnings:
        logger.warning(warning)
    related = dataset.split.description.get("related")
    if related and related["cluster_count"]:
        clusters = format_count(related["cluster_count"], "cluster")
        logger.info(
            f"Kept {clusters} of related images ({related['image_count']} frames or copies) "
            "on one side of the validation split."
        )
    if "choice" in dataset.record:
        logger.info(dataset.record["choice"])


def _create_trainer(dataset: PreparedDataset, task: Task, warm_start: WarmStart, context: DeviceContext) -> Trainer:
    """Build the model with its style layers, in a `LinearProbeTrainer` or, for fine-tuning, a `Trainer`."""
    settings = task.settings
    seed_generators(context.device, settings.seed)
    objective = build_objective(task, settings.weights, warm_start)
    total_steps, steps_per_epoch = count_steps(settings, len(dataset.split.train))
    trainer_class = LinearProbeTrainer if settings.objective == "probe" else Trainer
    return trainer_class(objective, dataset, context, total_steps, steps_per_epoch)


def _write_metadata(dataset: PreparedDataset, trainer: Trainer, out: Path) -> formats.RunMetadata:
    """Write `run.json`, against which a resumed run is compared."""
    task = trainer.task
    metadata = formats.RunMetadata(
        settings=task.settings.to_record(),
        data=dataset.record,
        classes=task.classes,
        preprocessing=trainer.preprocessing.to_json(),
    )
    if ":" in task.settings.backbone:
        metadata["architecture"] = task.backbone.architecture
    trainer.context.on_rank_zero(lambda: formats.write_record(out / formats.METADATA_FILE, metadata))
    return metadata


def _log_training_start(dataset: PreparedDataset, trainer: Trainer) -> None:
    settings = trainer.task.settings
    hardware = trainer.context.describe()
    layers = format_count(len(trainer.sites), "style layer")
    size = "×".join(map(str, settings.image_size))
    logger.info(
        f"Training {trainer.describe_model()} with {settings.method} ({layers}) "
        f"on {len(dataset.split.train)} images of {', '.join(dataset.split.sources)}: "
        f"{trainer.total_steps} steps at {size} on {hardware['name']} in {hardware['precision']}."
    )


def _summarize_timings(progress: Progress, start_time: float, scoring_start_time: float) -> dict[str, object]:
    now = time.perf_counter()
    seconds = {"training": progress.seconds, "scoring": now - scoring_start_time, "this_start": now - start_time}
    return {
        "images_per_second": round(progress.images_per_second, 1),
        "seconds": {name: round(value, 2) for name, value in seconds.items()},
    }


def _describe_run(
    dataset: PreparedDataset, trainer: Trainer, metadata: formats.RunMetadata, progress: Progress
) -> dict[str, object]:
    """Return the entries of `result.json` other than the metrics and the timings."""
    library_versions = {name: version(name) for name in ("torch", "timm", "pillow")}
    return {
        "steps": trainer.total_steps,
        "sites": trainer.sites,
        **metadata,
        "history": progress.history,
        "warnings": dataset.warnings,
        "versions": {"advstyle": __version__, "python": platform.python_version(), **library_versions},
        "hardware": trainer.context.describe(),
    }


def _save_run(
    dataset: PreparedDataset,
    trainer: Trainer,
    warm_start: WarmStart,
    metadata: formats.RunMetadata,
    result: Mapping[str, object],
    sample_images: SampleImages,
    out: Path,
) -> None:
    """Write the run's files. `result.json` is the last, because it marks the run as finished."""
    task = trainer.task
    extractor = ActivationExtractor(trainer.model, task, trainer.preprocessing, trainer.context, moments=True)
    statistics = measure_source_statistics(
        extractor, dataset.catalog, dataset.store, dataset.split, trainer.get_cache_locator()
    )
    write_statistics(out, statistics)  # the reference for drift detection and adaptation
    task_state = task.save_state(out)  # a classifier's calibration and decision threshold
    formats.write_record(out / formats.METADATA_FILE, {**metadata, **task_state})
    write_seen(out, dataset.store.digests[dataset.split.train], warm_start.seen, markers=warm_start.markers)
    lineage = get_lineage(out, metadata)
    save_tensors(out / formats.MODEL_FILE, trainer.model.state_dict(), classes=task.classes, **lineage)
    write_samples(out, sample_images)
    formats.write_record(out / formats.RESULT_FILE, {**result, **task_state})
    (out / formats.CHECKPOINT_FILE).unlink(missing_ok=True)


def _run_with_failure_handling(
    train_model: Callable[[], None], settings: Settings, context: DeviceContext, out: Path
) -> None:
    """Call `train_model`, and explain how to continue after an interruption or an out-of-memory error."""
    try:
        return train_model()
    except KeyboardInterrupt:
        logger.info("Interrupted. The same command resumes from the last checkpoint.")
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    # Outside the handler, the traceback no longer references the tensors.
    record_out_of_memory(out)
    raise TrainingError(
        f"The {context.device.type} ran out of memory with `batch_size={settings.batch_size}` and "
        f"`image_size={settings.image_size}`. Reduce one of them; the same `out` can be reused."
    )
