"""Converts the files of earlier releases to the current format as they are read. No file on disk is changed.

Format 2 only added keys to format 1, so each migration supplies the keys that are absent. `format_version` keeps
the stored value.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from advstyle.runs.metrics import compute_class_metrics, count_copies, get_balanced_accuracies

if TYPE_CHECKING:
    from torch import Tensor

_FIXED_DUPLICATE_RADIUS = 0.35
_FORMAT_1_ROLES = {"plain": "baseline", "none": "baseline", "strong": "control"}
_IGNORED_MASK_VALUE = "255"
_FILE_SYSTEM_BLOCK = bytes(4096)


def migrate_metadata(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `run.json` with the keys that later releases added."""
    # Without `intensity`, each high-bit-depth image was scaled separately. Without `draft`, JPEGs were fully decoded.
    preprocessing = {"intensity": None, "scale": None, "draft": False, **record["preprocessing"]}
    data = record["data"]
    if record["settings"].get("task") == "segmentation" and not data.get("label_map"):
        data = {**data, "label_map": _infer_format_1_label_map(record["classes"])}
    return {**record, "preprocessing": preprocessing, "data": data}


def migrate_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings as the current release writes them for the same algorithm."""
    settings = dict(record)
    is_format_1 = "text_head" not in record
    if not (is_format_1 and "dino" in record["backbone"] and record["objective"] == "views"):
        return settings
    # Format 1 excluded the clean images from the style layers through an option of the method.
    method_options = dict(record["method_options"])
    if record["method"] == "none" or method_options.pop("clean_share", None) == 0.5:
        settings["method_options"] = method_options
        settings["objective_options"] = {**record["objective_options"], "perturb_clean": False}
    return settings


def migrate_result(record: dict[str, Any]) -> dict[str, Any]:
    """Add the per-class metrics, which format 1 lacks, to the content of a `result.json`, in place."""
    scores = record["scores"]
    for score in (*scores["targets"].values(), scores["source_val"], scores["source_test"]):
        if score and score.get("confusion") and "recall" not in score:
            score.update(compute_class_metrics(score["confusion"], record["classes"], count_copies(score)))
    record["balanced_accuracy"] = get_balanced_accuracies(scores["targets"])
    return record


def migrate_sweep(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `sweep.json` with its `command` and the `role` of each row."""
    command = "compare" if record.get("title") == "Does it help?" else "reproduce"  # the title that `compare` wrote
    rows = [{"role": _FORMAT_1_ROLES.get(row["name"], ""), **row} for row in record["rows"]]
    return {"command": command, **record, "rows": rows}


def migrate_statistics(statistics: dict[str, "Tensor"], validation: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Return source statistics with the keys that later releases added.

    Args:
        statistics: The content of `statistics.safetensors`.
        validation: The content of `validation.safetensors`, if any, which replaces an absent sample of logits.
    """
    import torch

    defaults = {"duplicate_radius": torch.tensor(_FIXED_DUPLICATE_RADIUS)}
    if validation:
        defaults |= {"sample.logits": validation["logits"], "sample.labels": validation["labels"].long()}
    return defaults | statistics


def has_zeroed_block(content: bytes) -> bool:
    """Detect a damaged tensor in a format 1 file, which has no checksum: trained weights have no long run of zeros."""
    return not content.strip(b"\0") or _FILE_SYSTEM_BLOCK in content


def _infer_format_1_label_map(classes: list[str]) -> dict[str, str | None]:
    """Format 1 numbered the classes in order, unless they were named by their mask values, and ignored 255."""
    are_mask_values = all(name.isdecimal() and len(name) < 4 for name in classes)
    values = map(int, classes) if are_mask_values else range(len(classes))
    return {_IGNORED_MASK_VALUE: None, **dict(zip(map(str, values), classes, strict=True))}
