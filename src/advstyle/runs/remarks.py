"""The sentences that accompany a classifier's scores, shared by the log, the terminal and the report."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean

from advstyle.runs.formats import Adaptation, RunResult, Score, Threshold
from advstyle.runs.metrics import compute_wilson_interval, exceeds_chance_level, is_imbalanced
from advstyle.table import replace_control_characters

CHANCE_LEVEL_WARNING = "always guessing one class"


def format_threshold(threshold: Threshold) -> str:
    """Describe a decision threshold and the evidence for it."""
    recall = threshold["recall"]
    image_count = threshold["images"]
    detected_count = threshold["found"]
    level = "" if threshold["probability"] is None else f" (a probability of {threshold['probability']:.3g})"
    origin = "the new domain (out of fold)" if threshold.get("out_of_fold") else "source validation"
    interval = format_interval(compute_wilson_interval(100 * detected_count / image_count, image_count))
    text = (
        f"The threshold for {100 * recall:g}% recall of {threshold['label']}{level} rests on {image_count:,} of its "
        f"images in {origin}, and finds {detected_count:,} (95% interval {interval}%)."
    )
    if not threshold["enough"]:
        needed = f"at least {math.ceil(recall / (1 - recall) - 1e-9):,}" if recall < 1 else "more than any set has"
        text += f" Those are too few images: this recall needs {needed}, so new ones may fall short of it."
    return replace_control_characters(text)


def has_imbalanced_set(scores: Mapping[str, Score]) -> bool:
    """Return whether any of the scored sets has imbalanced classes."""
    return any(is_imbalanced(score.get("support", {})) for score in scores.values())


def describe_outcome(result: RunResult) -> str:
    """Return a run's main target metric as a short phrase."""
    if has_imbalanced_set(result["scores"]["targets"]):
        return f"balanced accuracy {fmean(result['balanced_accuracy'].values()):.1f} on target domains."
    value = result["target_pooled"]
    return "finished." if value is None else f"{result['metric']} {value:.1f} on target domains."


def format_interval(interval: list[float]) -> str:
    """Format an interval with its bounds rounded outwards to integers."""
    return f"{math.floor(round(interval[0], 6))}–{math.ceil(round(interval[1], 6))}"


def describe_adaptation(record: Adaptation) -> str:
    """Describe what an adapted run was fitted on."""
    counts = {"unlabelled": len(record["images"]), "labelled": len(record["labelled"])}
    images = " and ".join(f"{count:,} {label_state}" for label_state, count in counts.items() if count) + " images"
    if not record["changed"]:
        return replace_control_characters(
            f"The model is that of {record['run']}, unchanged: the {images} were like its source."
        )
    return replace_control_characters(
        f"The model is adapted from {record['run']}, on {images}. Its scores on their domain do not measure "
        "generalization; for a fair score, give `advstyle evaluate` other images of that domain."
    )


def describe_chance_level_sets(scores: Mapping[str, Score]) -> Iterator[str]:
    """Yield warnings that name the sets in `scores` on which the model does not beat chance."""
    failed = [name for name, score in scores.items() if not exceeds_chance_level(score)]
    uncertain = [
        name for name, score in scores.items() if name not in failed and not exceeds_chance_level(score, clearly=True)
    ]
    for names, comparison in ((failed, "no better"), (uncertain, "not clearly better")):
        if names:
            yield replace_control_characters(
                f"The model is {comparison} than {CHANCE_LEVEL_WARNING} on: {', '.join(names)}."
            )
