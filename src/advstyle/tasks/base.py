"""The `Task` base class, its registry, and the types of its interface.

Importing this module, or the package of a task, must not import torch or timm, because `check` and ONNX inference use
them. Methods that build or run a model import those libraries locally.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from advstyle.data.catalog import Catalog
from advstyle.data.findings import Finding
from advstyle.data.image import Resize
from advstyle.data.scan import ScannedCatalog
from advstyle.data.split import Split, make_split
from advstyle.data.store import RaggedArray
from advstyle.errors import InputError
from advstyle.registry import Registry
from advstyle.runs.formats import RunMetadata, SampleImage, Score
from advstyle.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor, nn

TASKS: Registry[type[Task]] = Registry("task", "advstyle.tasks")

Reader = Callable[[np.ndarray], np.ndarray]
"""Maps image indices to an array with one row per image."""

Cropper = Callable[[np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""Maps image indices to one random crop per image, and the targets of the crops."""

PredictionRow = dict[str, Any]
"""One row of a prediction table, by column name. File columns are `Path`s, so that a writer can rebase them."""


class FileOutputs(Protocol):
    """Runs the model on image files."""

    def __call__(self, paths: Sequence[Path], title: str = ...) -> Iterator[tuple[list[Path], Tensor]]:
        """Yield batches of the readable `paths` with the model's outputs. `title` labels the progress bar."""


@dataclass(frozen=True, eq=False)
class ScoredSet:
    """A scored set of images, from which a task renders the samples of a report."""

    catalog: ScannedCatalog
    indices: np.ndarray
    records: np.ndarray  # one for each of `indices`
    pixels: Reader
    predict: Callable[[np.ndarray], Tensor]  # maps pixels to the model's outputs


class ClassCounts(NamedTuple):
    """The rows of the table that `check` prints."""

    heading: str
    names: list[str]
    by_domain: np.ndarray  # (names, domains)
    total: str = "images"  # the title of the row that counts each domain's images


class Task(ABC):
    """The task-specific parts of the pipeline, in four sections: data, model, scoring and prediction.

    Args:
        subclass sets `metric`, implements `compute_score` and `predict`, and registers itself in `TASKS`. The other
            defaults assume one label per image. The data hooks are class methods, because they run before the
            settings and classes are final.

    Args:
        settings: The settings of the run.
        classes: The class names, in the order of the model's outputs.
        architecture: The stored timm arguments of the backbone, or None to derive them from `settings`.
    """

    metric: ClassVar[str]
    """The name of the metric in `Score["value"]`."""
    label_noun: ClassVar[str] = "class"
    """The term for a label in messages."""
    is_classifier: ClassVar[bool] = False
    """Whether the model is a timm classifier, which the feature analysis and some objectives require."""
    predict_options: ClassVar[tuple[str, ...]] = ()
    """The options of `advstyle.predict` that this task accepts."""
    evaluate_options: ClassVar[tuple[str, ...]] = ()
    """The options of `advstyle.evaluate` that this task accepts."""
    output_name: ClassVar[str] = "logits"
    """The name of the output of an exported model."""

    def __init__(self, settings: Settings, classes: Sequence[str], architecture: dict[str, Any] | None = None) -> None:
        from advstyle.models.backbones import Backbone

        self.settings = settings
        self.classes = list(classes)
        self.backbone = Backbone(settings.backbone, settings.image_size, architecture)

    @property
    def resize(self) -> Resize:
        """The resizing that is applied to the model's input images."""
        return Resize(self.settings.image_size)

    # --- Data ---

    @classmethod
    def download_dataset(cls, name: str) -> Path | None:
        """Download the built-in data set `name` and return its path, or None if the task has no such data set."""
        return None

    @classmethod
    def complete_catalog(cls, catalog: Catalog, path: Path, split_lists: Path | None) -> Catalog:
        """Add task-specific information to a catalog.

        Args:
            catalog: The catalog that a layout read.
            path: The path that it was read from.
            split_lists: A directory of split lists, if the user passed one.

        Raises:
            InputError: If `split_lists` is set and the task does not support it.
        """
        if split_lists is not None:
            raise InputError(f"`split_lists={str(split_lists)!r}` applies only to classification. Omit it.")
        return catalog

    @classmethod
    def get_data_record(cls, catalog: Catalog) -> dict[str, Any]:
        """Return the entries under `data` in `run.json` that describe how the labels were read."""
        return {}

    @classmethod
    def apply_stored_labels(cls, catalog: Catalog, metadata: Mapping[str, Any]) -> Catalog:
        """Return `catalog` with its labels interpreted as in the run that `metadata` describes."""
        return catalog

    @classmethod
    def split_dataset(
        cls, catalog: ScannedCatalog, sources: Sequence[str], seed: int, stored: Mapping[str, Any] | None = None
    ) -> Split:
        """Split a data set into training, validation, source test and target images.

        Args:
            catalog: The data set.
            sources: The names of the source domains.
            seed: Seeds the selection of validation images.
            stored: The split record of an existing run, to reproduce its split.
        """
        return make_split(catalog, sources, seed, stored)

    @classmethod
    def get_classes(cls, catalog: Catalog, split: Split) -> list[str]:
        """Return the class names of a model that is trained on `split`."""
        return catalog.classes

    @classmethod
    def validate_labels(cls, catalog: ScannedCatalog) -> Iterable[Finding]:
        """Return the label problems that do not depend on the choice of source domains."""
        return ()

    @classmethod
    def validate_split(cls, catalog: Catalog, split: Split) -> Iterable[Finding]:
        """Return the problems of one run's `split`."""
        return ()

    @classmethod
    def count_classes(cls, catalog: Catalog) -> ClassCounts:
        """Count the images by class and domain."""
        return ClassCounts(cls.label_noun, catalog.classes, catalog.count_labels().T, "total")

    @classmethod
    def complete_settings(cls, settings: Any, catalog: ScannedCatalog, train: np.ndarray) -> tuple[Settings, str]:
        """Derive the task's unset settings from the `train` images. Return the settings and the reason."""
        return settings, ""

    @classmethod
    def find_mirrored_labels(cls, catalog: Catalog, train: np.ndarray, read: Reader) -> tuple[int, int] | None:
        """Return two class indices that a horizontal flip of the `train` images exchanges, or None."""
        return None

    # --- Model and training ---

    def build_model(self, weights: str) -> nn.Module:
        """Build the network without style layers. `weights` is a value of the setting of that name."""
        return self.backbone.create(weights, len(self.classes))

    def get_head(self, model: nn.Module) -> nn.Module:
        """Return the part of `model` that is not pretrained."""
        from advstyle.models.backbones import get_classifier

        return get_classifier(model)

    def get_output_layers(self, model: nn.Module) -> list[nn.Linear | nn.Conv2d]:
        """Return the layers of the head that have one output channel per class."""
        from torch import nn

        layers = (layer for layer in self.get_head(model).modules() if isinstance(layer, nn.Linear | nn.Conv2d))
        return [layer for layer in layers if len(layer.weight) == len(self.classes)]

    def make_target_reader(self, catalog: Catalog) -> Reader:
        """Return a reader of the `targets` that `loss` takes."""
        return catalog.label.take

    def make_cropper(self, catalog: Catalog, images: RaggedArray) -> Cropper:
        """Return the crop sampler that replaces whole images and their targets if `tiles=True`."""
        raise NotImplementedError

    def augment_batch(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the setting `augment` to a batch, and return the images and targets."""
        from advstyle.augment import AUGMENTS

        return AUGMENTS[self.settings.augment](images), targets

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the scalar training loss of a batch."""
        from torch.nn import functional as F

        return F.cross_entropy(outputs.float(), targets, label_smoothing=self.settings.label_smoothing)

    def validate_training(self, catalog: Catalog, split: Split) -> None:  # noqa: B027
        """Raise `InputError`, before training, for settings that `calibrate` or scoring would reject."""

    def calibrate(self, catalog: Catalog, split: Split, outputs: Reader) -> None:  # noqa: B027
        """Fit the post-processing after training. `outputs` reads the model's float32 outputs by image index."""

    def save_state(self, run_directory: Path) -> dict[str, Any]:
        """Write the state from `calibrate` to `run_directory`, and return its entries for `run.json`."""
        return {}

    def load_state(self, metadata: RunMetadata) -> None:  # noqa: B027
        """Restore the entries that `save_state` returned."""

    # --- Scoring ---

    def find_low_margin_samples(self, outputs: Tensor, rounding: float) -> Tensor | None:
        """Return a mask of the samples to recompute in float32, or None.

        Args:
            outputs: A batch of outputs that were computed in 16 bits.
            rounding: The relative error of `outputs`.
        """
        return None

    def compute_records(self, outputs: Tensor, catalog: Catalog, indices: np.ndarray) -> np.ndarray:
        """Reduce a batch of `outputs` to one small record per image, so that scoring can be streamed and sharded."""
        return outputs.cpu().numpy()

    @abstractmethod
    def compute_score(self, records: np.ndarray, catalog: ScannedCatalog, indices: np.ndarray) -> Score:
        """Return the metrics of the images at `indices`, from their `compute_records` rows."""

    def pool_scores(self, scores: Sequence[Any]) -> float:
        """Return the metric over the union of several image sets, from their `Score`s."""
        return float(np.average([score["value"] for score in scores], weights=[score["count"] for score in scores]))

    def render_sample_images(self, scored: ScoredSet) -> list[SampleImage]:
        """Return a few captioned images for the report."""
        return []

    def select_evaluation_images(self, catalog: Catalog) -> tuple[Catalog, list[str]]:
        """Return the images that `evaluate` scores, labeled with the model's class indices, and any warnings."""
        return catalog, []

    def validate_evaluation(self, catalog: ScannedCatalog) -> Iterable[Finding]:
        """Return the problems of the `select_evaluation_images` result that only its scan reveals."""
        return ()

    # --- Prediction and export ---

    @abstractmethod
    def predict(self, paths: Sequence[Path], outputs: FileOutputs, **options: Any) -> Iterator[PredictionRow]:
        """Yield the prediction rows of image files.

        Args:
            paths: The image files.
            outputs: Runs the model on them.
            **options: The members of `predict_options` that the caller set.
        """

    def require_options(self, requested: Iterable[str], supported: Sequence[str]) -> None:
        """Raise `InputError` if a `requested` option name is not in `supported`."""
        for name in requested:
            if name not in supported:
                raise InputError(f"`{name}` does not apply to a {self.settings.task} run. Omit it.")

    def prepare_export(self, model: nn.Module) -> None:  # noqa: B027
        """Modify `model` in place before it is exported."""

    def get_export_metadata(self) -> dict[str, Any]:
        """Return the JSON metadata of an exported model, apart from its task and preprocessing."""
        return {"classes": self.classes}


def create_task(settings: Settings, classes: Sequence[str], architecture: dict[str, Any] | None = None) -> Task:
    """Instantiate the task that `settings.task` names. The arguments are those of `Task`."""
    return TASKS[settings.task](settings, classes, architecture)


def select_evenly_spaced(length: int, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced indices in `range(length)`."""
    return np.unique(np.linspace(0, length - 1, count).astype(int))
