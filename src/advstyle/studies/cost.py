"""Estimates of the time and memory of training runs, from a few steps timed on this machine."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from advstyle.console import format_duration
from advstyle.data import corruptions
from advstyle.data.catalog import Catalog
from advstyle.data.findings import format_count, format_list
from advstyle.data.scan import ScannedCatalog, scan_catalog
from advstyle.data.split import Split, resolve_source_names
from advstyle.data.store import compute_resized_sizes
from advstyle.devices import DeviceContext, open_training_context
from advstyle.errors import InputError
from advstyle.inference.evaluation import require_scorable
from advstyle.inference.predictor import compute_tile_starts
from advstyle.runs.formats import Hardware
from advstyle.runs.sweep import Trial
from advstyle.settings import SegmentationSettings, Settings
from advstyle.settings.base import AUTO, DINO
from advstyle.settings.resolve import resolve_with_overrides
from advstyle.studies.execution import Job, format_failure
from advstyle.table import Table
from advstyle.tasks import TASKS
from advstyle.tasks.base import Task, create_task
from advstyle.training.builder import build_objective, count_steps, validate_settings
from advstyle.training.loader import LoadedBatch
from advstyle.training.step import EAGER_CALLS, TrainStep

logger = logging.getLogger(__name__)

_CPU_BATCH_PIXELS = 2**18  # in a timed batch: saturates the cores, and takes little time
_INFERENCE_TIME_RATIO = 0.25  # the time to score an image, relative to a training step on it
_CORRUPTED_COPY_COUNT = 15 * 5  # corruptions × severities
_BASE_MEMORY_BYTES = {"cpu": 900 * 10**6, "cuda": 600 * 10**6}  # the imported libraries, or the CUDA context
_TRAINABLE_COPY_COUNT = 4  # a parameter, its gradient and the optimizer's two moments
_ACTIVATION_OVERHEAD = 1.5  # the backward pass and augmentation, relative to the saved activations


@dataclass(frozen=True, repr=False)
class Cost:
    """The estimate for the unfinished runs of a sweep. It prints as a table with one line per row of the study.

    Attributes:
        seconds: The estimated time of each unfinished trial.
        steps: The training steps of each unfinished trial.
        finished: The number of finished trials.
        devices: The number of devices that run trials concurrently.
        memory: The peak memory of the largest run, in bytes.
    """

    seconds: dict[Trial, float]
    steps: dict[Trial, int]
    finished: int
    devices: int = 1
    memory: int = 0

    @classmethod
    def concatenate(cls, costs: dict[str, "Cost"]) -> "Cost":
        """Combine the `costs` of several data sets. Each trial's column is prefixed with its data set's name."""
        seconds = {}
        steps = {}
        for dataset_name, cost in costs.items():
            for trial in cost.seconds:
                prefixed_trial = replace(trial, column=f"{dataset_name}/{trial.column}")
                seconds[prefixed_trial] = cost.seconds[trial]
                steps[prefixed_trial] = cost.steps[trial]
        return cls(
            seconds=seconds,
            steps=steps,
            finished=sum(cost.finished for cost in costs.values()),
            devices=max(cost.devices for cost in costs.values()),
            memory=max(cost.memory for cost in costs.values()),
        )

    @property
    def total(self) -> float:
        """The wall-clock seconds for all unfinished runs."""
        return sum(self.seconds.values()) / self.devices

    @property
    def summary(self) -> str:
        """One sentence with the run count and the total time."""
        finished = f" ({self.finished} finished already)" if self.finished else ""
        duration = f": roughly {format_duration(self.total)} on this machine" if self.total else ""
        return f"{format_count(len(self.seconds), 'run')} to do{finished}{duration}."

    def __repr__(self) -> str:
        trials_by_row: dict[str, list[Trial]] = {}
        for trial in self.seconds:
            trials_by_row.setdefault(trial.row, []).append(trial)
        lines = []
        for row_name, trials in trials_by_row.items():
            step_count = sum(self.steps[trial] for trial in trials)
            seconds = sum(self.seconds[trial] for trial in trials)
            lines.append([row_name, str(len(trials)), f"{step_count:,}", format_duration(seconds)])
        table = Table("", ["row", "runs", "steps", "time"], lines)
        return f"{table.to_text(rules=False)}\n\n{self.summary}"


@dataclass(frozen=True, repr=False)
class Preview:
    """The result of `train(dry_run=True)`, which prints as a table.

    `seconds` and `memory` (in bytes) are estimates. They are zero if no training step could be timed.
    """

    settings: Settings
    split: Split
    classes: list[str]
    hardware: Hardware
    steps: int
    seconds: float
    memory: int

    def __repr__(self) -> str:
        settings = self.settings
        split = self.split
        targets = [f"{name} ({format_count(len(indices), 'image')})" for name, indices in split.targets.items()]
        test_data = format_list(targets) or "no other domain"
        if settings.corruptions:
            test_data = "corruptions of held-out source images"
        length = f"{format_count(self.steps, 'step')} of {settings.batch_size} images"
        size = "×".join(map(str, settings.image_size))
        if isinstance(settings, SegmentationSettings) and settings.tiles:
            size = f"scale {settings.scale:g}, in tiles of {size}"
        duration = f"roughly {format_duration(self.seconds)}, without start-up and decoding"
        header, *lines = [
            ["train on", f"{format_count(len(split.train), 'image')} of {format_list(split.sources)}"],
            ["validate on", format_count(len(split.val), "image")],
            ["test on", test_data],
            ["classes", format_list(self.classes)],
            ["model", f"{settings.backbone} at {size}, weights {settings.weights}"],
            ["recipe", f"{settings.recipe}: method {settings.method}, objective {settings.objective}, {length}"],
            ["device", "{name} ({device}, {precision})".format_map(self.hardware)],
            ["time", duration if self.seconds else "unknown"],
            ["memory", f"roughly {self.memory / 1e9:.1f} GB" if self.memory else "unknown"],
        ]
        return Table("", header, lines, names=2).to_text(rules=False)


def estimate_cost(catalog: ScannedCatalog, jobs: Sequence[Job], device: str, device_count: int = 1) -> Cost:
    """Estimate the cost of `jobs`, by timing each distinct network, image size and objective once.

    Args:
        catalog: The data set.
        jobs: The runs. Finished ones are only counted.
        device: The device on which to time the steps.
        device_count: The number of devices that run jobs concurrently.

    Returns:
        The estimate.

    Raises:
        InputError: If a job's split or model is invalid.
    """
    splits: dict[tuple[str, ...], Split] = {}
    seconds_per_image: dict[str, float] = {}
    cached_feature_keys: set[tuple[object, ...]] = set()
    peak_memory = 0
    seconds = {}
    steps = {}
    for job in jobs:
        if job.finished:
            continue
        settings = job.settings
        sources = tuple(job.sources)
        if sources not in splits:
            splits[sources] = TASKS[settings.task].split_dataset(catalog, sources, settings.split_seed)
        split = splits[sources]

        timed = _get_timing_settings(settings, device)
        key = repr(
            (timed.backbone, timed.image_size, timed.method, timed.sites, timed.objective, timed.objective_options)
        )
        if key not in seconds_per_image:
            seconds_per_image[key], memory = _measure_step(catalog, split, timed)
            peak_memory = max(peak_memory, memory)

        scored_count = _count_scored_images(split, settings)
        if settings.objective == "probe":  # only the first run extracts features; later runs read the cache
            feature_key = (timed.backbone, timed.image_size, sources)
            inference_cost: float = 0 if feature_key in cached_feature_keys else len(split.train) + scored_count
            cached_feature_keys.add(feature_key)
        else:
            inference_cost = _INFERENCE_TIME_RATIO * scored_count * _count_tiles_per_image(catalog, split, settings)
        steps[job.trial] = count_steps(settings, len(split.train))[0]
        seconds[job.trial] = seconds_per_image[key] * (steps[job.trial] * settings.batch_size + inference_cost)
    return Cost(seconds, steps, len(jobs) - len(seconds), device_count, peak_memory)


def _count_scored_images(split: Split, settings: Settings) -> int:
    holdout_count = len(split.val) + len(split.source_test)
    if settings.corruptions:
        return holdout_count + _CORRUPTED_COPY_COUNT * min(holdout_count, corruptions.DEFAULT_LIMIT)
    return holdout_count + sum(len(indices[: settings.target_limit or None]) for indices in split.targets.values())


def _count_tiles_per_image(catalog: ScannedCatalog, split: Split, settings: Settings) -> float:
    if not (isinstance(settings, SegmentationSettings) and settings.tiles):
        return 1
    completed_settings, _ = TASKS[settings.task].complete_settings(settings, catalog, split.train)
    sizes = compute_resized_sizes(catalog, create_task(completed_settings, catalog.classes).resize)
    return fmean(math.prod(map(len, compute_tile_starts(size, settings.image_size))) for size in sizes)


def _get_timing_settings(settings: Settings, device: str) -> Settings:
    """Remove the style layers, which add little to a step, so that the methods of a sweep need only one timing.

    They remain for the `minimax` objective, which takes extra passes for them. They also remain at explicit `sites`,
    so that an unknown module name is rejected before the first run.
    """
    method = settings.method if settings.objective == "minimax" or settings.sites else "none"
    if settings.backbone == AUTO:
        settings = resolve_with_overrides(settings, backbone=DINO, text_head=False)
    return settings.model_copy(update={"method": method, "compile": False, "device": device})


def _measure_step(catalog: ScannedCatalog, split: Split, settings: Settings) -> tuple[float, int]:
    """Return the seconds per image and the peak bytes. Both are zero if the step fails, as the run then will."""
    with open_training_context(settings.device, settings.precision) as context:
        task = create_task(settings, TASKS[settings.task].get_classes(catalog, split))
        try:
            return _time_training_steps(task, catalog, split, context)
        except InputError:
            raise
        except Exception as error:  # the other runs of the sweep may still succeed
            logger.info(f"The estimate omits {settings.backbone}, whose training step failed: {format_failure(error)}")
            return 0.0, 0
        finally:
            torch.cuda.empty_cache()


def _time_training_steps(
    task: Task, catalog: ScannedCatalog, split: Split, context: DeviceContext
) -> tuple[float, int]:
    settings = task.settings
    is_cuda = context.device.type == "cuda"
    height, width = settings.image_size
    batch_size = settings.batch_size
    if not is_cuda:
        batch_size = min(batch_size, max(2, _CPU_BATCH_PIXELS // (height * width)))

    train_step = TrainStep(build_objective(task, "random"), context, 100, 100)
    pixels = torch.randint(256, (batch_size, height, width, 3), dtype=torch.uint8, device=context.device)
    indices = split.train.take(range(batch_size), mode="wrap")
    targets = torch.from_numpy(task.make_target_reader(catalog)(indices)).to(context.device)
    durations: list[float] = []
    saved_bytes: dict[int, int] = {}
    for step in range(EAGER_CALLS + 4 if is_cuda else 3):
        start_time = time.perf_counter()
        with _record_saved_tensors(train_step.objective, saved_bytes) if step == 0 else nullcontext():
            train_step(step, LoadedBatch(pixels, targets, pixels.new_zeros(batch_size)))
        context.synchronize()
        durations.append(time.perf_counter() - start_time)
    activation_bytes = sum(saved_bytes.values()) * settings.batch_size / batch_size
    return min(durations) / batch_size, _estimate_peak_memory(train_step.objective, activation_bytes, context.device)


@contextmanager
def _record_saved_tensors(model: nn.Module, bytes_by_address: dict[int, int]) -> Iterator[None]:
    """Record the size of each storage that autograd saves for the backward pass, except the parameters."""
    parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def record_tensor(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in parameter_addresses:
            bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        yield


def _estimate_peak_memory(model: nn.Module, activation_bytes: float, device: torch.device) -> int:
    parameter_bytes = sum(
        parameter.nbytes * (_TRAINABLE_COPY_COUNT if parameter.requires_grad else 1) for parameter in model.parameters()
    )
    base_bytes = _BASE_MEMORY_BYTES.get(device.type, _BASE_MEMORY_BYTES["cpu"])
    return round(base_bytes + parameter_bytes + _ACTIVATION_OVERHEAD * activation_bytes)


def preview_run(catalog: Catalog, sources: Sequence[str], settings: Settings, empty_directory: Path) -> Preview:
    """Validate and estimate one run, without training it.

    Args:
        catalog: The data set.
        sources: The source domains.
        settings: The run's settings.
        empty_directory: A directory that contains no run. Nothing is written to it.

    Returns:
        The plan and the estimate.

    Raises:
        InputError: If training would reject the settings, the source names or the split.
    """
    validate_settings(settings)
    catalog = scan_catalog(catalog)
    task_class = TASKS[settings.task]
    source_names = resolve_source_names(catalog, sources)
    split = task_class.split_dataset(catalog, source_names, settings.split_seed)
    settings, _ = task_class.complete_settings(settings, catalog, split.train)
    task = create_task(settings, task_class.get_classes(catalog, split))
    require_scorable(task, catalog, split)
    trial = Trial(settings.method, "+".join(source_names), settings.seed)
    cost = estimate_cost(catalog, [Job(trial, source_names, settings, empty_directory)], settings.device)
    hardware = DeviceContext.create(settings.device, settings.precision).describe()
    return Preview(settings, split, task.classes, hardware, cost.steps[trial], cost.total, cost.memory)
