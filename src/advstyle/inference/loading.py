"""Loads the model of a finished run. Nothing is downloaded, and no code that the run names is imported."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from advstyle.data.catalog import Catalog
from advstyle.data.intensity import Window
from advstyle.data.options import DataOptions
from advstyle.data_pipeline import load_catalog
from advstyle.devices import DeviceContext
from advstyle.errors import InputError, MissingColumnError, format_exception_message
from advstyle.inference.predictor import Predictor, create_predictor
from advstyle.models import custom
from advstyle.models.preprocessing import Preprocessing
from advstyle.runs import formats
from advstyle.runs.remarks import format_threshold
from advstyle.runs.weights import load_tensors
from advstyle.settings.resolve import load_stored_settings, parse_settings
from advstyle.tasks.base import Task, create_task
from advstyle.tasks.classification import Classification

logger = logging.getLogger(__name__)

Recall = str | list[str] | Mapping[str, Any]
"""A requested recall: `"defect=0.95"` or `{"defect": 0.95}`."""

_OPTIONAL_COLUMN_OPTIONS = {"group": "group", "split": "split_column", "domain": "domain_column"}


@dataclass(frozen=True, eq=False, repr=False)
class LoadedRun:
    """A finished run, in memory.

    Attributes:
        directory: The run directory.
        model: The network in eval mode and float32, without style layers. It takes normalized images.
        task: The task, with its calibration.
        preprocessing: The preprocessing of the model's inputs.
        metadata: The content of `run.json`.
        context: The device and the precision to predict with.
    """

    directory: Path
    model: nn.Module
    task: Task
    preprocessing: Preprocessing
    metadata: formats.RunMetadata
    context: DeviceContext

    @cached_property
    def predictor(self) -> Predictor:
        """The model as a function of pixels."""
        return create_predictor(self.model, self.task, self.preprocessing, self.context)

    @property
    def threshold(self) -> formats.Threshold | None:
        """A classifier's decision threshold, if it has one."""
        return self.task.threshold if isinstance(self.task, Classification) else None

    def load_catalog(self, data: str | Path, **options: Any) -> Catalog:
        """Read `data` with `options`, and with the run's own column options for the columns that `data` has."""
        overrides = {name: value for name, value in options.items() if value is not None}
        stored: dict[str, Any] = DataOptions.pop_from(
            dict(self.metadata["data"].get("columns", {}))
        ).get_column_options()
        while True:
            try:
                return load_catalog(data, self.task.settings.task, **stored | overrides)
            except MissingColumnError as error:
                if not stored:
                    raise
                missing_option = _OPTIONAL_COLUMN_OPTIONS.get(error.role)
                logger.debug(f"Reading {data} without a column that the run was trained with: {error}")
                if missing_option in stored:
                    del stored[missing_option]
                else:
                    stored = {}

    def set_recall(self, recall: Recall | None) -> None:
        """Fit a threshold for `recall`, unless it is None, and log the threshold in use. No file is changed."""
        if recall is not None:
            self.task.require_options(["recall"], self.task.evaluate_options)
            cast(Classification, self.task).set_recall(parse_settings({"recall": recall})["recall"], self.directory)
        if self.threshold:
            logger.info(format_threshold(self.threshold))


def load_run(
    run: str | Path,
    device: str = "auto",
    precision: str = "auto",
    intensity: Window | None = None,
    factory: custom.ModelFactory | None = None,
) -> LoadedRun:
    """Load a finished run from its `run.json` and `model.safetensors`.

    Args:
        run: The run directory.
        device: The device to load the model on.
        precision: The precision to predict in.
        intensity: A window for all images of more than 8 bits, instead of the run's rule.
        factory: Builds the network, if the run trained a user's own.

    Returns:
        The run.

    Raises:
        InputError: If the run is missing, unfinished or damaged, or `factory` does not match it.
    """
    directory = Path(run).expanduser()
    context = DeviceContext.create(**parse_settings({"device": device, "precision": precision}))
    metadata = formats.read_metadata(directory)
    model_path = directory / formats.MODEL_FILE
    if not model_path.exists():
        if (directory / formats.RESULT_FILE).exists():
            raise InputError(f"{directory} has lost its {formats.MODEL_FILE}. Restore that file, or train again.")
        raise formats.make_unfinished_run_error(directory)
    with _report_invalid_metadata(directory):
        task, preprocessing = _parse_metadata(metadata)

    backbone = task.settings.backbone
    is_custom = backbone.startswith(custom.PREFIX)
    if factory is not None and not is_custom:
        raise InputError(f"{directory} holds a {backbone}, not a network of your own. Omit `model`.")
    with custom.use_factory(factory) if is_custom else _report_invalid_metadata(directory), torch.random.fork_rng([]):
        model = task.build_model("random")
    try:
        model.load_state_dict(load_tensors(model_path)[0])
    except RuntimeError as error:
        raise InputError(
            f"{model_path} does not hold the {backbone} that {formats.METADATA_FILE} describes. "
            f"Are they from the same run? {format_exception_message(error)}"
        ) from None
    with _report_invalid_metadata(directory):
        task.load_state(metadata)
    model.eval().to(context.device)
    return LoadedRun(directory, model, task, preprocessing.with_window(intensity), metadata, context)


@contextmanager
def _report_invalid_metadata(directory: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{directory / formats.METADATA_FILE} is damaged, or from a newer advstyle: {error}") from None


def _parse_metadata(metadata: formats.RunMetadata) -> tuple[Task, Preprocessing]:
    settings = load_stored_settings(metadata["settings"])
    classes = formats.get_classes(metadata)
    preprocessing = Preprocessing.from_json(metadata["preprocessing"])
    if ":" in settings.backbone and "architecture" not in metadata:
        raise ValueError(f"Unknown backbone {settings.backbone!r}.")
    task = create_task(settings, classes, metadata.get("architecture"))
    if (preprocessing.size, preprocessing.scale) != (task.resize.size, task.resize.scale):
        raise ValueError("its preprocessing does not match its settings.")
    return task, preprocessing
