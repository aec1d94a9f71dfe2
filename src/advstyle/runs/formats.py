"""The schema of a run's JSON files, and their readers and writers. This module does not import PyTorch."""

import base64
import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np
from PIL import Image

from advstyle.errors import InputError
from advstyle.files import write_json
from advstyle.runs.metrics import ClassMetrics, Confusion
from advstyle.runs.migrations import migrate_metadata, migrate_result

FORMAT_VERSION = 2

METADATA_FILE = "run.json"
RESULT_FILE = "result.json"
SAMPLES_FILE = "samples.json"
MODEL_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
SEEN_FILE = "seen.safetensors"
VALIDATION_FILE = "validation.safetensors"
STATISTICS_FILE = "statistics.safetensors"
GRAPH_FILE = "graph.safetensors"

_MAX_THUMBNAIL_SIZE = (640, 128)  # width and height

Samples = dict[str, list[dict[str, Any]]]
"""The stored form, by domain: for each image a `caption`, a base64 `jpeg` and optionally `mistake`."""


class History(TypedDict):
    """Training curves, with one entry for each element of `step`."""

    step: list[int]
    loss: list[float]  # the mean since the previous entry
    lr: list[float]
    sigma: dict[str, list[float | None]]  # by site: the root mean square of Σ


class Score(ClassMetrics):
    """The score of one set of images. Each task adds its own fields."""

    value: float  # the task's metric, in percent
    count: int
    confusion: NotRequired[Confusion]  # this and the next two are a classifier's
    auc: NotRequired[float | None]
    calibration_error: NotRequired[float]
    severities: NotRequired[list[float]]  # of a corruption


class Scores(TypedDict):
    targets: dict[str, Score]
    source_val: Score | None
    source_test: Score | None


class RunMetrics(TypedDict):
    """A run's metrics, in percent. A metric is None if its set has no images."""

    metric: str
    accuracy: dict[str, float]  # the metric, by target domain
    balanced_accuracy: dict[str, float]  # by target domain; empty unless the model is a classifier
    target_pooled: float | None
    target_mean: float | None
    source_val: float | None
    source_test: float | None
    scores: Scores


class DataRecord(TypedDict):
    """The data that a run trained on."""

    name: str
    fingerprint: str
    sources: list[str]
    split: dict[str, Any]
    label_map: NotRequired[dict[str, str | None]]  # in segmentation: the class of each value of the masks
    columns: NotRequired[dict[str, str]]  # the options that named columns
    weights_sha256: NotRequired[str]  # of starting weights from a local file
    choice: NotRequired[str]  # the reason for an automatically selected backbone, head or scale
    earlier_sources: NotRequired[list[str]]  # the domains that those weights had trained on


class Hardware(TypedDict):
    device: str
    name: str
    precision: str
    threads: int
    processes: int


class Calibration(TypedDict):
    """A classifier's probabilities are `softmax(logits / temperature + bias)`."""

    temperature: float
    bias: list[float]
    images: int  # the number of source validation images that it was fitted on


class Threshold(TypedDict):
    """A classifier's decision rule: the argmax, after `offset` is added to the logit of `label`."""

    label: str
    recall: float  # requested, from 0 to 1
    offset: float
    probability: float | None  # with two classes: the probability of `label` above which it is given
    images: int  # of `label` in source validation
    found: int  # how many of them the threshold detects
    enough: bool  # whether `images` is large enough to estimate that recall
    out_of_fold: NotRequired[bool]  # the images are the labelled images of `adapt`, not source validation


class Adaptation(TypedDict):
    """The inputs of `adapt`."""

    run: str  # the directory name of the original run
    changed: bool  # False if the images showed no distribution shift
    balanced: bool  # whether the classes were declared to be equally common
    images: list[str]  # without labels
    labelled: list[str]


class RunMetadata(TypedDict):
    """`run.json`: written before the first step, and extended after the last."""

    settings: dict[str, Any]
    data: DataRecord
    classes: list[str]
    preprocessing: dict[str, Any]
    architecture: NotRequired[dict[str, Any]]  # timm's arguments, where the backbone's name does not give them
    out_of_memory: NotRequired[bool]
    calibration: NotRequired[Calibration]
    threshold: NotRequired[Threshold]
    adaptation: NotRequired[Adaptation]


class RunResult(RunMetrics, RunMetadata):
    """`result.json`: written last, so it marks a finished run."""

    format_version: int
    images_per_second: float
    seconds: dict[str, float]
    steps: int
    sites: list[str]
    history: History
    warnings: list[str]
    versions: dict[str, str]
    hardware: Hardware


class SampleImage(NamedTuple):
    """An image for the report."""

    caption: str
    pixels: np.ndarray  # (H, W, 3) bytes
    mistake: bool = False  # whether it is among the most confident errors


SampleImages = dict[str, list[SampleImage]]
"""By domain."""


def get_classes(metadata: RunMetadata) -> list[str]:
    """Return the run's class names. Raises `ValueError` unless they are a nonempty list of strings."""
    classes = metadata["classes"]
    if not (isinstance(classes, list) and classes and all(isinstance(name, str) for name in classes)):
        raise ValueError("its classes are not a list of names.")
    return classes


def get_trained_domains(metadata: RunMetadata) -> list[str]:
    """Return the names of the domains that the run, or its initial weights, trained on."""
    return sorted({*metadata["data"]["sources"], *metadata["data"].get("earlier_sources", ())})


def make_unfinished_run_error(run: Path) -> InputError:
    """Build the error for a run directory that has no trained model yet."""
    return InputError(f"{run} has not finished training. Its `advstyle train` command resumes it.")


def write_record(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` as a JSON file with a `format_version`."""
    write_json(path, {"format_version": FORMAT_VERSION, **content})


def read_record(
    path: Path,
    required_keys: frozenset[str] = frozenset(),
    migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> dict[str, Any]:
    """Read a file that `write_record` of this or an earlier release wrote.

    Args:
        path: The JSON file.
        required_keys: The top-level keys that it must have.
        migrate: Converts the content to the current format.

    Returns:
        The converted content.

    Raises:
        InputError: If the file is unreadable, damaged, or from a later release.
    """
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by advstyle: it has no format_version.")
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, from a newer advstyle. Upgrade to read it.")
    if missing_keys := required_keys - content.keys():
        raise InputError(f"{path} is damaged: it lacks {', '.join(sorted(missing_keys))}.")
    try:
        return migrate(content)
    except (TypeError, KeyError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None


def read_metadata(run: Path) -> RunMetadata:
    """Read the `run.json` in the directory `run`. Raises `InputError` if it is absent or invalid."""
    if not (run / METADATA_FILE).exists():
        raise InputError(
            f"{run} is not a run: it has no {METADATA_FILE}. "
            "Give the output directory of `advstyle train`, or a sweep's METHOD/SOURCE/seedN."
        )
    return cast(RunMetadata, read_record(run / METADATA_FILE, RunMetadata.__required_keys__, migrate_metadata))


def read_result(run: Path) -> RunResult:
    """Read the `result.json` in the directory `run`. Raises `InputError` if it is absent or invalid."""
    required_keys = RunResult.__required_keys__ - {"balanced_accuracy"}
    return cast(RunResult, read_record(run / RESULT_FILE, required_keys, migrate_result))


def write_samples(run: Path, samples: SampleImages) -> None:
    """Write the `samples.json` of the directory `run`."""
    domains = {
        domain: [
            {"caption": caption, "jpeg": _encode_thumbnail(pixels), "mistake": mistake}
            for caption, pixels, mistake in images
        ]
        for domain, images in samples.items()
    }
    write_record(run / SAMPLES_FILE, {"domains": domains})


def read_samples(run: Path) -> Samples:
    """Read the `samples.json` of the directory `run`. The result is empty if the file is absent."""
    path = run / SAMPLES_FILE
    return read_record(path, frozenset({"domains"}))["domains"] if path.exists() else {}


def _encode_thumbnail(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels)
    buffer = io.BytesIO()
    image.thumbnail(_MAX_THUMBNAIL_SIZE)
    image.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
