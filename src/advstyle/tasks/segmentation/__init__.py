"""Semantic segmentation: one class for each pixel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from advstyle.data.catalog import Catalog
from advstyle.data.findings import Finding, format_count, raise_if_fatal
from advstyle.data.image import Resize, to_array
from advstyle.data.scan import ScannedCatalog
from advstyle.data.split import select_held_out
from advstyle.data.store import RaggedArray
from advstyle.errors import InputError
from advstyle.metrics.accuracy import IGNORE_INDEX, compute_class_iou, count_overlap
from advstyle.runs.formats import SampleImage, Score
from advstyle.settings import SegmentationSettings, Settings
from advstyle.tasks.base import (
    TASKS,
    ClassCounts,
    Cropper,
    FileOutputs,
    PredictionRow,
    Reader,
    ScoredSet,
    Task,
    select_evenly_spaced,
)
from advstyle.tasks.segmentation.labeling import get_mask_values
from advstyle.tasks.segmentation.mask_files import get_mask_scan, scan_masks
from advstyle.tasks.segmentation.masks import (
    CropSampler,
    choose_scale,
    find_classes_in_masks,
    open_masks,
    open_resized_masks,
    read_labels,
    resize_mask,
)
from advstyle.tasks.segmentation.validation import (
    apply_labeling,
    infer_labeling,
    validate_mask_sizes,
    validate_mask_values,
)

if TYPE_CHECKING:
    from torch import Tensor, nn

SAMPLE_COUNT = 4
_MAX_SAMPLE_SIDE = 640


class SegmentationScore(Score):
    """The mean IoU, with per-class values and the pixel counts that pooling needs."""

    iou: dict[str, float | None]  # by class; None where it is neither labelled nor predicted
    pixels: list[list[int]]  # each class's intersection, then each class's union


@TASKS.register("segmentation")
class Segmentation(Task):
    """A backbone with a decoder that returns logits for every pixel."""

    settings: SegmentationSettings
    metric = "mIoU"
    predict_options = ("out",)

    @classmethod
    def complete_catalog(cls, catalog: Catalog, path: Path, split_lists: Path | None) -> Catalog:
        catalog = super().complete_catalog(catalog, path, split_lists)
        catalog = replace(catalog, mask_scan=scan_masks(catalog))
        labeling = infer_labeling(catalog)
        return replace(apply_labeling(catalog, labeling), label_findings=tuple(labeling.findings))

    @classmethod
    def get_data_record(cls, catalog: Catalog) -> dict[str, Any]:
        """Record the mask value of each class, and 255 if the masks use it for ignored pixels."""
        has_ignore_value = IGNORE_INDEX in get_mask_values(get_mask_scan(catalog), catalog.label_map)["value"]
        names = catalog.label_map.names.items()
        return {
            "label_map": {
                str(value): name for value, name in names if name or (value == IGNORE_INDEX and has_ignore_value)
            }
        }

    @classmethod
    def apply_stored_labels(cls, catalog: Catalog, metadata: Mapping[str, Any]) -> Catalog:
        trained = {int(value): name for value, name in metadata["data"]["label_map"].items()}
        labeling = infer_labeling(catalog, trained)
        raise_if_fatal(labeling.findings)
        notes = (*catalog.warnings, *(finding.format_brief() for finding in labeling.findings))
        return replace(apply_labeling(catalog, labeling), warnings=notes)

    @classmethod
    def count_classes(cls, catalog: Catalog) -> ClassCounts:
        present = find_classes_in_masks(catalog)
        by_domain = [present[catalog.domain == index].sum(0) for index in range(len(catalog.domain_names))]
        return ClassCounts("images with", catalog.classes, np.stack(by_domain, 1))

    @classmethod
    def validate_labels(cls, catalog: ScannedCatalog) -> Iterator[Finding]:
        findings = [*catalog.label_findings, *validate_mask_values(catalog), *validate_mask_sizes(catalog)]
        yield from findings
        if any(finding.fatal for finding in findings):
            return
        present = find_classes_in_masks(catalog)
        if present.any(0).sum() < 2:
            classes = format_count(int(present.any(0).sum()), "class")
            yield Finding("too-few-classes", f"Found {classes} in the masks; training needs two or more.", fatal=True)
        missing = []
        for index, domain in enumerate(catalog.domain_names):
            in_domain = present[catalog.domain == index].any(0)
            if not in_domain.any():
                yield Finding("no-labels", f"No mask of {domain} has a labelled pixel. Remove that domain.", fatal=True)
            elif not in_domain.all():
                missing.append(
                    f"{domain} has no {', '.join(catalog.classes[label] for label in np.flatnonzero(~in_domain))}"
                )
        if missing:
            yield Finding("missing-class", f"Classes are missing from {format_count(len(missing), 'domain')}:", missing)

    def __init__(self, settings: Settings, classes: Sequence[str], architecture: dict[str, Any] | None = None) -> None:
        from advstyle.tasks.segmentation.augment import make_paired_augment

        super().__init__(settings, classes, architecture)
        self._augment = make_paired_augment(self.settings.augment)

    @property
    def resize(self) -> Resize:
        return Resize(self.settings.image_size, self.settings.scale)

    @classmethod
    def complete_settings(
        cls, settings: SegmentationSettings, catalog: ScannedCatalog, train: np.ndarray
    ) -> tuple[Settings, str]:
        if not settings.tiles or settings.scale:
            return settings, ""
        scale, reason = choose_scale(catalog, train, settings.image_size)
        return settings.model_copy(update={"scale": scale}), reason

    @classmethod
    def find_mirrored_labels(cls, catalog: Catalog, train: np.ndarray, read: Reader) -> tuple[int, int] | None:
        from advstyle.tasks.segmentation.augment import find_mirrored_labels

        return find_mirrored_labels(read, catalog, train)

    def build_model(self, weights: str) -> nn.Module:
        from advstyle.tasks.segmentation.models import create_model

        return create_model(self.backbone, self.settings.decoder, weights, len(self.classes))

    def get_head(self, model: Any) -> nn.Module:
        return model.head

    def get_output_layers(self, model: Any) -> list[nn.Linear | nn.Conv2d]:
        """Exclude hidden decoder layers whose width equals the class count; they have no bias."""
        return [layer for layer in super().get_output_layers(model) if layer.bias is not None]

    def make_target_reader(self, catalog: Catalog) -> Reader:
        return open_masks(catalog, self.classes, self.settings.image_size).read

    def make_cropper(self, catalog: Catalog, images: RaggedArray) -> Cropper:
        return CropSampler(images, open_resized_masks(catalog, self.classes, images.sizes), self.settings.image_size)

    def augment_batch(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._augment(images, targets)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy of the labeled pixels, plus the Dice loss if `dice` is set."""
        from advstyle.tasks.segmentation.models import compute_loss

        return compute_loss(outputs, targets, self.settings.label_smoothing, self.settings.dice)

    def compute_records(self, outputs: Tensor, catalog: Catalog, indices: np.ndarray) -> np.ndarray:
        """Return each image's intersection and union counts, at the full size of its mask."""
        from advstyle.tasks.segmentation.prediction import compute_label_mask

        rows = [
            count_overlap(compute_label_mask(logits, labels.shape), labels, len(self.classes))
            for logits, labels in zip(outputs, self._read_labels(catalog, indices), strict=True)
        ]
        return np.array(rows, dtype=np.int32)

    def compute_score(self, records: np.ndarray, catalog: ScannedCatalog, indices: np.ndarray) -> SegmentationScore:
        counts = records.sum(0, dtype=np.int64)
        iou = {
            name: None if math.isnan(value) else 100 * value
            for name, value in zip(self.classes, compute_class_iou(counts).tolist(), strict=True)
        }
        return {"value": _compute_mean_iou(counts), "count": len(records), "iou": iou, "pixels": counts.tolist()}

    def pool_scores(self, scores: Sequence[SegmentationScore]) -> float:
        return _compute_mean_iou(np.sum([score["pixels"] for score in scores], axis=0))

    def render_sample_images(self, scored: ScoredSet) -> list[SampleImage]:
        from advstyle.tasks.segmentation.prediction import PALETTE, compute_label_mask

        catalog = scored.catalog
        indices = scored.indices
        positions = select_evenly_spaced(len(indices), SAMPLE_COUNT)
        samples = []
        for position, labels in zip(positions, self._read_labels(catalog, indices[positions]), strict=True):
            batch = scored.pixels(indices[[position]])
            image = batch[0]
            reduction = math.ceil(max(image.shape) / _MAX_SAMPLE_SIDE)
            size = tuple(math.ceil(side / reduction) for side in image.shape[:2])
            image = to_array(Image.fromarray(image), size)
            masks = (resize_mask(labels, size), compute_label_mask(scored.predict(batch)[0], size))
            panels = [image, *(image // 2 + PALETTE[mask] // 2 for mask in masks)]
            mean_iou = _compute_mean_iou(scored.records[position])
            caption = f"{catalog.names[indices[position]]}: image, labels, prediction (mIoU {mean_iou:.0f})"
            samples.append(SampleImage(caption, np.concatenate(panels, axis=1)))
        return samples

    def select_evaluation_images(self, catalog: Catalog) -> tuple[Catalog, list[str]]:
        """Select each domain's held-out images, as in training. Classes are matched by name when masks are read."""
        catalog = select_held_out(catalog)
        findings = list(validate_mask_values(catalog))
        raise_if_fatal(findings)
        return catalog, [finding.format_brief() for finding in findings]

    def validate_evaluation(self, catalog: ScannedCatalog) -> Iterator[Finding]:
        return validate_mask_sizes(catalog)

    def predict(self, paths: Sequence[Path], outputs: FileOutputs, **options: Any) -> Iterator[PredictionRow]:
        from advstyle.tasks.segmentation.prediction import plan_mask_paths, write_masks

        if "out" not in options:
            raise InputError("A segmentation run writes masks. Pass their directory as `out`.")
        return write_masks(plan_mask_paths(paths, Path(options["out"]).expanduser()), outputs)

    def _read_labels(self, catalog: Catalog, indices: np.ndarray) -> Iterator[np.ndarray]:
        return read_labels(catalog.select(indices), self.classes)


def _compute_mean_iou(counts: np.ndarray) -> float:
    """Return the mean IoU in percent, over the classes that are labeled or predicted."""
    return 100 * float(np.nanmean(compute_class_iou(counts))) if counts.any() else 0.0
