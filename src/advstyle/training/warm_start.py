"""Starts a run from a model of this package: restores its head by class name, and excludes the domains it has seen."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from advstyle.data.findings import format_count
from advstyle.data.intensity import IntensityRule
from advstyle.data.scan import ScannedCatalog, scan_images
from advstyle.data.split import Split
from advstyle.models.weights import find_weights_file
from advstyle.runs import formats
from advstyle.runs.seen import get_lineage, is_mostly_seen, match_training_hashes, parse_lineage
from advstyle.runs.weights import load_tensors, read_safetensors_metadata
from advstyle.settings import Settings
from advstyle.tasks.base import Task


@dataclass(frozen=True, eq=False)
class WarmStart:
    """The history of a run's initial weights. Every field is empty for weights from another source.

    Attributes:
        file: The weights file.
        classes: The classes of its head.
        sources: The names of the domains that it trained on.
        seen: The hashes of the images that it trained on or was adapted to.
        markers: The result of `read_adaptation_markers`.
        intensity: Its run's intensity rule, if that decodes high-bit-depth images to other digests than a new run.
    """

    file: Path | None = None
    classes: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    seen: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    markers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    intensity: IntensityRule | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> "WarmStart":
        """Read the history from the run that contains the weights file, or else from the file's header."""
        file = find_weights_file(settings.backbone, settings.weights)
        header = read_safetensors_metadata(file) if file else {}
        if file is None or "format_version" not in header:
            return cls()
        run = file.resolve().parent
        intensity = None
        if file.resolve().name == formats.MODEL_FILE and (run / formats.METADATA_FILE).exists():
            metadata = formats.read_metadata(run)
            header = {"classes": metadata["classes"], **get_lineage(run, metadata)}
            rule = IntensityRule.from_json(metadata["preprocessing"]["intensity"])
            intensity = rule if rule.per_file or rule.rescales_jpeg2000 else None
        seen, markers = parse_lineage(header)
        return cls(file, header.get("classes", []), header.get("sources", []), seen, markers, intensity)

    def exclude_seen_targets(self, catalog: ScannedCatalog, split: Split) -> tuple[Split, list[str], list[str]]:
        """Remove the domains that the initial weights trained on, or were adapted to, from the target domains.

        Returns:
            The new split, the names of the removed domains, and warnings.
        """
        digests = catalog.scan.digests
        if self.intensity and catalog.scan.group_high_bit_depth(catalog.domain):
            digests = scan_images(replace(catalog, intensity=self.intensity)).digests
        is_seen = match_training_hashes(digests, self.seen)
        is_marker = match_training_hashes(digests, self.markers)
        seen_domains = [
            name
            for name, indices in split.targets.items()
            if name in self.sources or is_mostly_seen(is_seen[indices]) or is_marker[indices].any()
        ]
        targets = {name: indices for name, indices in split.targets.items() if name not in seen_domains}
        warnings = [
            f"The starting weights trained on {name}, or were adapted to it, so it is not scored as a target domain."
            for name in seen_domains
        ]
        scored_indices = np.concatenate([split.val, split.source_test, *targets.values()])
        if count := int(is_seen[scored_indices].sum()):
            images = format_count(count, "scored image")
            warnings.append(f"The starting weights trained on {images}, which inflates scores.")
        return replace(split, targets=targets), seen_domains, warnings

    @torch.no_grad()
    def restore_head(self, model: nn.Module, task: Task) -> None:
        """Copy the stored head into `model`: its hidden layers, and the output row of each class that both have."""
        if self.file is None:
            return
        stored_index_by_class = {name: index for index, name in enumerate(self.classes)}
        rows = [index for index, name in enumerate(task.classes) if name in stored_index_by_class]
        stored_rows = [stored_index_by_class[task.classes[index]] for index in rows]
        stored_state = load_tensors(self.file)[0]
        head_tensors = set(task.get_head(model).state_dict(keep_vars=True).values())
        output_tensors = {parameter for layer in task.get_output_layers(model) for parameter in layer.parameters()}
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor not in head_tensors or key not in stored_state:
                continue
            stored = stored_state[key]
            if tensor in output_tensors and stored.shape == (len(stored_index_by_class), *tensor.shape[1:]):
                tensor[rows] = stored[stored_rows]
            elif tensor not in output_tensors and stored.shape == tensor.shape:
                tensor.copy_(stored)
