"""Image classification: one class for each image."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from advstyle.data.catalog import Catalog
from advstyle.data.findings import Finding, format_count, format_list
from advstyle.data.samplers import compute_sampling_weights, shuffle_within_classes
from advstyle.data.scan import ScannedCatalog
from advstyle.data.split import Split
from advstyle.datasets.classification_benchmarks import download_pacs, name_pacs_classes, name_vlcs_classes
from advstyle.datasets.list_files import apply_official_split_lists, apply_split_lists
from advstyle.datasets.roles import SINGLE_LABEL_MESSAGE
from advstyle.errors import InputError
from advstyle.runs import formats
from advstyle.runs.formats import SampleImage, Score
from advstyle.settings import ClassificationSettings, Settings
from advstyle.tasks.base import (
    TASKS,
    FileOutputs,
    PredictionRow,
    Reader,
    ScoredSet,
    Task,
    select_evenly_spaced,
)
from advstyle.tasks.classification.decision import (
    Decision,
    fit_calibration,
    fit_threshold,
    make_identity_calibration,
    parse_recall,
    require_examples,
)
from advstyle.tasks.classification.scores import (
    get_predicted_classes,
    get_probabilities,
    match_classes,
    score_records,
    to_records,
)

if TYPE_CHECKING:
    from torch import Tensor, nn

SAMPLE_COUNT = 8
_MAX_VALIDATION_LOGITS = 2**22  # approximate limit on the stored logits: 16 MB


@TASKS.register("classification")
class Classification(Task):
    """A timm classifier with calibrated probabilities and an optional threshold for one class's recall."""

    settings: ClassificationSettings
    is_classifier = True
    metric = "accuracy"
    predict_options = ("probabilities",)
    evaluate_options = ("predictions", "recall")

    @classmethod
    def download_dataset(cls, name: str) -> Path | None:
        return download_pacs() if name == "pacs" else None

    @classmethod
    def complete_catalog(cls, catalog: Catalog, path: Path, split_lists: Path | None) -> Catalog:
        catalog = name_vlcs_classes(name_pacs_classes(catalog))
        return (
            apply_official_split_lists(catalog, path)
            if split_lists is None
            else apply_split_lists(catalog, split_lists)
        )

    @classmethod
    def validate_labels(cls, catalog: ScannedCatalog) -> Iterator[Finding]:
        counts = catalog.count_labels()
        present = counts.any(axis=0)
        if present.sum() < 2:
            class_count = format_count(int(present.sum()), "class")
            yield Finding(
                "too-few-classes", f"Found {class_count} in {catalog.name}; training needs two or more.", fatal=True
            )
        elif (
            len(train_labels := np.unique(catalog.label[np.isin(catalog.split, ("train", "")) & catalog.labelled])) == 1
        ):
            yield cls._report_single_class(catalog.classes[train_labels[0]])
        if unlabelled := [catalog.names[index] for index in np.flatnonzero(catalog.label < 0)]:
            yield Finding("unlabelled", f"Left out {format_count(len(unlabelled), 'image')} with no label:", unlabelled)
        labels_by_image = defaultdict(set)
        for name, label in zip(catalog.names, catalog.label.tolist(), strict=True):
            labels_by_image[name].update([catalog.classes[label]] if label >= 0 else [])
        if conflicts := [
            f"{name}: {format_list(sorted(labels))}" for name, labels in labels_by_image.items() if len(labels) > 1
        ]:
            summary = f"{format_count(len(conflicts), 'image')} listed with several labels. {SINGLE_LABEL_MESSAGE}"
            yield Finding("several-labels", summary, conflicts, fatal=True)
        missing = [
            f"{domain} has no {format_list([catalog.classes[index] for index in np.flatnonzero(present & (row == 0))])}"
            for domain, row in zip(catalog.domain_names, counts, strict=True)
            if (present & (row == 0)).any()
        ]
        if missing:
            yield Finding("missing-class", f"Classes are missing from {format_count(len(missing), 'domain')}:", missing)
        spellings = defaultdict(list)
        for name in catalog.classes:
            spellings[name.casefold()].append(name)
        if case_variants := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
            yield Finding(
                "similar-classes", "These differ only in letter case, and count as separate classes:", case_variants
            )

    @classmethod
    def validate_split(cls, catalog: Catalog, split: Split) -> Iterator[Finding]:
        train_labels = np.unique(catalog.label[split.train])
        scored = np.concatenate([split.val, split.source_test, *split.targets.values()])
        if len(train_labels) < 2 <= len(np.unique(catalog.label[catalog.labelled])):
            yield cls._report_single_class(catalog.classes[train_labels[0]])
        elif untrained := [catalog.classes[index] for index in np.setdiff1d(catalog.label[scored], train_labels)]:
            summary = (
                f"No training image for {format_count(len(untrained), 'class')}, whose images will count as errors:"
            )
            yield Finding("untrained-class", summary, untrained)

    @staticmethod
    def _report_single_class(name: str) -> Finding:
        summary = f"Every training image is of the class {name!r}; training needs two or more."
        return Finding("too-few-classes", summary, fatal=True)

    def __init__(self, settings: Settings, classes: Sequence[str], architecture: dict[str, Any] | None = None) -> None:
        super().__init__(settings, classes, architecture)
        self.threshold: formats.Threshold | None = None
        self.calibration = make_identity_calibration(len(self.classes))
        self._validation: dict[str, Tensor] = {}
        self._is_out_of_fold = False  # whether `_validation` comes from the labeled images of an adaptation

    @property
    def decision(self) -> Decision:
        """The rule that converts logits to labels and probabilities."""
        return Decision(self.classes, self.calibration, self.threshold)

    @property
    def offsets(self) -> Tensor:
        """`decision.offsets` as a tensor."""
        import torch

        return torch.from_numpy(self.decision.offsets)

    def validate_training(self, catalog: Catalog, split: Split) -> None:
        if self.settings.recall is not None:
            index, _ = parse_recall(self.settings.recall, self.classes)
            require_examples(catalog.label[split.val], index, self.classes[index])

    def calibrate(self, catalog: Catalog, split: Split, outputs: Reader) -> None:
        import torch

        class_count = len(self.classes)
        train_labels = catalog.label[split.train]
        weights = compute_sampling_weights(self.settings.sampler, catalog, split.train)
        prior = np.bincount(train_labels, minlength=class_count) / len(train_labels)
        sampled = np.bincount(train_labels, weights, class_count)
        indices = _sample_per_class(
            split.val, catalog.label[split.val], max(5, _MAX_VALIDATION_LOGITS // class_count**2)
        )
        logits = outputs(indices) if len(indices) else np.zeros((0, class_count), np.float32)
        labels = catalog.label[indices]
        self._validation = {"logits": torch.from_numpy(logits), "labels": torch.from_numpy(labels)}
        self.calibration = fit_calibration(logits, labels, prior, sampled)
        if self.settings.recall:
            self._fit_threshold(self.settings.recall)

    def save_state(self, run_directory: Path) -> dict[str, Any]:
        from advstyle.runs.weights import save_tensors

        if len(self._validation.get("labels", ())):
            metadata = {"out_of_fold": True} if self._is_out_of_fold else {}
            save_tensors(run_directory / formats.VALIDATION_FILE, self._validation, **metadata)
        return {"calibration": self.calibration, **({"threshold": self.threshold} if self.threshold else {})}

    def load_state(self, metadata: formats.RunMetadata) -> None:
        decision = Decision.from_metadata(metadata)
        self.calibration = decision.calibration
        self.threshold = decision.threshold

    def set_recall(self, recall: Mapping[str, Any], run_directory: Path) -> None:
        """Fit a new `threshold` on the validation logits that `save_state` wrote.

        Args:
            recall: One class name and its requested recall.
            run_directory: The directory of the run.

        Raises:
            InputError: If the run has no validation logits, or `recall` is invalid.
        """
        if not (run_directory / formats.VALIDATION_FILE).exists():
            raise InputError(
                f"{run_directory} has no {formats.VALIDATION_FILE} to fit a threshold on: it had no validation images, "
                "or is from an earlier advstyle. Train again in a new directory, or omit `recall`."
            )
        self._read_validation(run_directory)
        self._fit_threshold(recall)

    def update_calibration(
        self, run_directory: Path, before: tuple[Tensor, Tensor], after: tuple[Tensor, Tensor]
    ) -> None:
        """Transfer the calibration and the threshold to an adapted model whose logit statistics have changed.

        The threshold is fitted again on the transformed validation logits. The old threshold would correct a bias
        that the adaptation has already removed.

        Args:
            run_directory: The directory of the original run.
            before: The per-class mean and standard deviation of the original logits.
            after: Those of the adapted logits.
        """
        import torch

        old_mean, old_std = before
        mean, std = after
        bias = torch.tensor(self.calibration["bias"]) + (old_mean - mean) / self.calibration["temperature"]
        self.calibration = {**self.calibration, "bias": bias.tolist()}
        if self.threshold or (run_directory / formats.VALIDATION_FILE).exists():
            self._read_validation(run_directory)
            self._validation["logits"] = (self._validation["logits"] - old_mean) * (std / old_std) + mean
        if self.threshold:
            self._fit_threshold({self.threshold["label"]: self.threshold["recall"]})

    def replace_validation(self, logits: Tensor, labels: Tensor) -> None:
        """Fit thresholds on these out-of-fold `logits` of a new domain, instead of on source validation."""
        import torch

        max_count = max(5, _MAX_VALIDATION_LOGITS // len(self.classes) ** 2)
        indices = torch.from_numpy(_sample_per_class(np.arange(len(labels)), labels.numpy(), max_count))
        self._validation = {"logits": logits[indices], "labels": labels[indices]}
        self._is_out_of_fold = True
        if self.threshold:
            self._fit_threshold({self.threshold["label"]: self.threshold["recall"]})

    def _read_validation(self, run_directory: Path) -> None:
        from advstyle.runs.weights import load_tensors

        self._validation, metadata = load_tensors(run_directory / formats.VALIDATION_FILE)
        self._is_out_of_fold = bool(metadata.get("out_of_fold"))
        shapes = {key: tensor.shape[1:] for key, tensor in self._validation.items()}
        if shapes != {"logits": (len(self.classes),), "labels": ()}:
            raise InputError(f"{run_directory / formats.VALIDATION_FILE} is not from this run. Restore it from a copy.")

    def _fit_threshold(self, recall: Mapping[str, Any]) -> None:
        index, fraction = parse_recall(recall, self.classes)
        logits, labels = (self._validation[key].numpy() for key in ("logits", "labels"))
        self.threshold = fit_threshold(logits, labels, index, self.classes[index], fraction, self.calibration)
        if self._is_out_of_fold:
            self.threshold["out_of_fold"] = True

    @classmethod
    def find_mirrored_labels(cls, catalog: Catalog, train: np.ndarray, read: Reader) -> tuple[int, int] | None:
        from advstyle.tasks.classification import mirroring

        return mirroring.find_mirrored_labels(read, catalog.label, train)

    def build_model(self, weights: str) -> nn.Module:
        from advstyle.tasks.classification import text_head

        model: Any = super().build_model(weights)
        if self.settings.text_head and (file := self.backbone.get_weights_file(weights)):
            head = text_head.build_text_head(
                file, text_head.get_class_prompts(self.classes, self.settings.descriptions)
            )
            model.head.load_state_dict({"weight": head - head.mean(0), "bias": head.new_zeros(len(head))})
        return model

    def find_low_margin_samples(self, outputs: Tensor, rounding: float) -> Tensor:
        best, second = (outputs + self.offsets.to(outputs.device)).topk(2).values.unbind(1)
        return ~(best - second > rounding * outputs.abs().amax(1).clamp(min=1))

    def compute_records(self, outputs: Tensor, catalog: Catalog, indices: np.ndarray) -> np.ndarray:
        import torch

        return to_records(*map(torch.from_numpy, self.decision(outputs.cpu().numpy())))

    def compute_score(self, records: np.ndarray, catalog: ScannedCatalog, indices: np.ndarray) -> Score:
        return score_records(records, catalog.label[indices], catalog.classes, len(indices) // len(np.unique(indices)))

    def iter_prediction_rows(self, records: np.ndarray, catalog: Catalog) -> Iterator[PredictionRow]:
        """Yield the columns of `evaluate`'s predictions file, for each image of `catalog`."""
        for record, label, predicted in zip(records, catalog.label, get_predicted_classes(records), strict=True):
            probability, *class_probabilities = get_probabilities(record[None])[0].tolist()
            row = {"label": catalog.classes[label], "predicted": self.classes[predicted], "probability": probability}
            yield self.decision.add_class_columns({**row, "correct": int(label == predicted)}, class_probabilities)

    def render_sample_images(self, scored: ScoredSet) -> list[SampleImage]:
        """Return examples across the classes, followed by the most confident errors."""
        labels = scored.catalog.label[scored.indices]
        predictions = get_predicted_classes(scored.records)
        examples = np.argsort(labels, kind="stable")[select_evenly_spaced(len(labels), SAMPLE_COUNT)]
        errors = np.flatnonzero(labels != predictions)
        errors = errors[np.argsort(-scored.records[errors, 1], kind="stable")[:SAMPLE_COUNT]]
        positions = np.concatenate([examples, errors])
        images = scored.pixels(scored.indices[positions])

        samples: list[SampleImage] = []
        for position, image in zip(positions, images, strict=True):
            label = scored.catalog.classes[labels[position]]
            predicted = self.classes[predictions[position]]
            if len(samples) < len(examples):
                caption = label if label == predicted else f"{label} (taken for {predicted})"
                samples.append(SampleImage(caption, image))
            else:
                probability = get_probabilities(scored.records[[position]])[0, 0]
                name = scored.catalog.names[scored.indices[position]]
                caption = f"{label}, taken for {predicted} ({probability:.0%}): {name}"
                samples.append(SampleImage(caption, image, mistake=True))
        return samples

    def select_evaluation_images(self, catalog: Catalog) -> tuple[Catalog, list[str]]:
        return match_classes(catalog, self.classes)

    def predict(self, paths: Sequence[Path], outputs: FileOutputs, **options: Any) -> Iterator[PredictionRow]:
        batches = ((batch, logits.cpu().numpy()) for batch, logits in outputs(paths))
        return self.decision.iter_rows(batches, bool(options.get("probabilities")))

    def prepare_export(self, model: nn.Module) -> None:
        """Fold the threshold into the head's bias, so that a plain argmax reaches the recall."""
        if self.threshold:
            add_to_logits(model, self.get_head(model), self.offsets, self.settings.image_size)

    def get_export_metadata(self) -> dict[str, Any]:
        bias = np.array(self.calibration["bias"]) - self.offsets.double().numpy() / self.calibration["temperature"]
        return {
            "classes": self.classes,
            "timm": {**timm, "num_classes": len(self.classes)} if (timm := self.backbone.architecture) else None,
            "calibration": {**self.calibration, "bias": bias.tolist()},
            "threshold": self.threshold,
        }


def _sample_per_class(indices: np.ndarray, labels: np.ndarray, max_count: int) -> np.ndarray:
    """Return a seeded sample of up to `max_count` `indices` per label, in ascending order."""
    order, ranks = shuffle_within_classes(labels, np.random.default_rng(0))
    return np.sort(indices[order[ranks < max_count]])


def add_to_logits(model: nn.Module, head: nn.Module, offsets: Tensor, image_size: tuple[int, int]) -> None:
    """Add `offsets` to the logits through the bias of each output layer; a distilled model averages two.

    Args:
        model: The classifier, which is modified in place.
        head: Its head.
        offsets: One value per class.
        image_size: The input size, for verifying the result.

    Raises:
        InputError: If the head has no such bias.
    """
    import torch
    from torch import nn

    images = torch.randn(1, 3, *image_size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(images) + offsets
        layers = (layer for layer in head.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
        for layer in layers:
            if layer.bias is not None and layer.bias.shape == offsets.shape:
                layer.bias += offsets
        actual = model(images)
    if not torch.allclose(actual, expected, rtol=1e-4, atol=1e-4):
        raise InputError("Cannot export a `recall` threshold: the head of this backbone has no output bias.")
