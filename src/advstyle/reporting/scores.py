"""Summarize one model's scores: tables by scored set and by class, and warnings about what was not achieved."""

from collections.abc import Collection, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, TypedDict, cast

from advstyle.runs.formats import RunResult, Score, Threshold
from advstyle.runs.metrics import compute_wilson_interval, count_copies
from advstyle.runs.remarks import describe_chance_level_sets, format_interval, has_imbalanced_set
from advstyle.table import Table, replace_control_characters

if TYPE_CHECKING:
    from advstyle.inference.evaluation import Evaluation

BALANCED_ACCURACY = "balanced accuracy"
SOURCE_SET_TITLES = {"source_val": "source (validation)", "source_test": "source (test)"}
MAX_TERMINAL_CLASS_ROWS = 24
EMPTY_CELL = "–"
_SEVERITY_COUNT = 5

Cells = Mapping[str, float | str | None]
"""One table column by row title, or one table row by column title."""


class TaskFields(TypedDict, total=False):
    """The fields that re-identification and segmentation add to a `Score`."""

    cmc: dict[str, float]  # by rank
    iou: dict[str, float | None]  # by class name


def get_task_fields(score: Score) -> TaskFields:
    """Return `score` itself, typed so that its task-specific fields can be accessed."""
    return cast(TaskFields, score)


def get_scores_by_set(result: RunResult) -> dict[str, Score]:
    """Return a run's scores by the title of the scored set: the target domains first, then the source sets."""
    scores = dict(result["scores"]["targets"])
    if validation_score := result["scores"]["source_val"]:
        scores[SOURCE_SET_TITLES["source_val"]] = validation_score
    if test_score := result["scores"]["source_test"]:
        scores[SOURCE_SET_TITLES["source_test"]] = test_score
    return scores


def build_run_tables(result: RunResult, max_class_rows: int | None = None) -> list[Table]:
    """Build the score tables of a training run.

    Args:
        result: The run's result.
        max_class_rows: The maximum number of rows in the table by class. None means no limit.

    Returns:
        The table by scored set, followed by the tables by class. Empty if the run has no scores.
    """
    scores = get_scores_by_set(result)
    if not scores:
        return []
    metric = result["metric"]
    summary_rows: dict[str, Cells] = {}
    if len(result["accuracy"]) > 1:
        balanced_mean = _average_values(result["balanced_accuracy"])
        summary_rows["unseen, pooled"] = {metric: result["target_pooled"]}
        summary_rows["unseen, mean of domains"] = {metric: result["target_mean"], BALANCED_ACCURACY: balanced_mean}
    set_table = _build_set_table(scores, metric, {}, summary_rows)
    return [set_table, *_build_class_tables(scores, result.get("threshold"), max_class_rows)]


def build_evaluation_tables(evaluation: "Evaluation") -> list[Table]:
    """Build the score tables of `advstyle evaluate`: the table by domain, followed by the tables by class."""
    scores = evaluation["scores"]
    metric = evaluation["metric"]
    extra_columns: dict[str, Cells] = {
        "trained on": evaluation["trained_on"],
        "adapted on": evaluation["adapted_on"],
        f"{metric} on the rest": evaluation["held_out"],
        "CE": evaluation.get("ce", {}),
    }
    if "clean" in evaluation:
        for index in range(_SEVERITY_COUNT):
            severity_scores = {corruption: score["severities"][index] for corruption, score in scores.items()}
            extra_columns[f"severity {index + 1}"] = severity_scores
    summary_rows = _build_evaluation_summary(evaluation)
    if "mce" in evaluation:
        summary_rows["mCE"] = {"CE": evaluation["mce"]}
    set_table = _build_set_table(scores, metric, extra_columns, summary_rows)
    return [set_table, *_build_class_tables(scores, evaluation["threshold"], MAX_TERMINAL_CLASS_ROWS)]


def format_terminal_tables(tables: list[Table], scores: Mapping[str, Score]) -> str:
    """Format `tables` for a terminal, followed by a warning if any of `scores` is at chance level."""
    paragraphs = [table.to_text(rules=False) for table in tables]
    paragraphs.append("\n".join(describe_chance_level_sets(scores)))
    return "\n\n".join(filter(None, paragraphs))


def count_images(score: Score) -> int:
    """Return the number of distinct images in `score`. An image that was scored at several severities counts once."""
    return (sum(score.get("support", {}).values()) or score["count"]) // count_copies(score)


def is_corruption_test(result: RunResult) -> bool:
    """Return whether the run's target domains are all corrupted copies of source images."""
    target_scores = result["scores"]["targets"].values()
    return bool(target_scores) and all("severities" in score for score in target_scores)


def describe_missing_target(results: Collection[RunResult]) -> str:
    """Return a warning if none of the finished runs in `results` was scored on a real target domain, or else ""."""
    if not results or any(result["scores"]["targets"] and not is_corruption_test(result) for result in results):
        return ""
    if not any(map(get_scores_by_set, results)):
        return "No target domain was tested: the model has no scores. Run `advstyle evaluate` on labelled images."
    images = "source images and corrupted copies of them" if any(map(is_corruption_test, results)) else "source images"
    return f"No target domain was tested: the scores are on {images}, and do not predict the score on a new domain."


def describe_missed_recall(scores: Mapping[str, Score], threshold: Threshold | None) -> str:
    """Describe where a model's recall is below the requested recall.

    Args:
        scores: The model's scores, by the name of the scored set.
        threshold: The decision threshold that produced `scores`, or None if no recall was requested.

    Returns:
        A sentence that names each such set with its recall, or "" if there is none.
    """
    if threshold is None:
        return ""
    label = threshold["label"]
    requested = 100 * threshold["recall"]
    recalls = {name: score["recall"][label] for name, score in scores.items() if label in score.get("recall", {})}
    if not recalls and threshold["images"]:
        recalls["the images that the threshold was fitted on"] = 100 * threshold["found"] / threshold["images"]
    misses = [f"{name} ({recall:.1f}%)" for name, recall in recalls.items() if recall < requested - 1e-9]
    if not misses:
        return ""
    return replace_control_characters(
        f"The requested {requested:g}% recall of {label} was missed on: {', '.join(misses)}."
    )


def _average_values(values_by_domain: Mapping[str, float]) -> float | None:
    return fmean(values_by_domain.values()) if values_by_domain else None


def _format_cell(value: float | str | None, interval: list[float] | None = None) -> str:
    """Format an `int` as a count, and a `float` as a percentage with its optional `interval`."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.1f} ({format_interval(interval)})" if interval else f"{value:.1f}"


def _build_evaluation_summary(evaluation: "Evaluation") -> dict[str, Cells]:
    """Build the rows that aggregate all domains, by row title."""
    metric = evaluation["metric"]
    domain_mean = {metric: evaluation["mean"], BALANCED_ACCURACY: _average_values(evaluation["balanced_accuracy"])}
    if "clean" in evaluation:
        return {"mean of corruptions": domain_mean, "uncorrupted": {metric: evaluation["clean"]}}
    if len(evaluation["scores"]) < 2:
        return {}
    rows: dict[str, Cells] = {"pooled": {metric: evaluation["pooled"]}, "mean of domains": domain_mean}
    if not evaluation["trained_on"] and not evaluation["adapted_on"]:
        return rows

    image_type = "training" if evaluation["trained_on"] else "adaptation"
    rows = {f"{title}, with {image_type} images": cells for title, cells in rows.items()}
    if evaluation["target_pooled"] is not None:
        rows["unseen, pooled"] = {metric: evaluation["target_pooled"]}
        rows["unseen, mean of domains"] = {
            metric: evaluation["target_mean"],
            BALANCED_ACCURACY: evaluation["target_balanced"],
        }
    return rows


def _build_set_table(
    scores: Mapping[str, Score], metric: str, extra_columns: Mapping[str, Cells], summary_rows: Mapping[str, Cells]
) -> Table:
    """Build a table with one row for each scored set, followed by `summary_rows`. Empty columns are dropped."""
    metric_column = {name: _format_cell(score["value"], score.get("interval")) for name, score in scores.items()}
    balanced_column = {
        name: _format_cell(score.get("balanced_accuracy"), score.get("balanced_interval"))
        for name, score in scores.items()
    }
    is_imbalanced = has_imbalanced_set(scores)
    columns: dict[str, Cells] = {metric: metric_column, BALANCED_ACCURACY: balanced_column}
    if is_imbalanced:
        columns = dict(reversed(columns.items()))
    columns["images"] = {name: score.get("count") for name, score in scores.items()}
    columns.update(extra_columns)
    columns["AUC"] = {name: score.get("auc") for name, score in scores.items()}
    columns["calibration error"] = {name: score.get("calibration_error") for name, score in scores.items()}
    columns = {title: cells for title, cells in columns.items() if any(map(_format_cell, cells.values()))}

    lines = []
    for name in scores:
        lines.append([name, *(_format_cell(cells.get(name)) for cells in columns.values())])
    for name, cells in summary_rows.items():
        lines.append([name, *(_format_cell(cells.get(title)) for title in columns)])

    captions = []
    if is_imbalanced:
        captions.append("The classes are imbalanced, so go by balanced accuracy: the mean of their recalls.")
    if BALANCED_ACCURACY in columns:
        captions.append("In brackets: 95% intervals, from the number of images.")
    return Table("Scores (%)", ["", *columns], lines, " ".join(captions))


def _build_class_tables(scores: Mapping[str, Score], threshold: Threshold | None, max_rows: int | None) -> list[Table]:
    tables = [_build_recall_table(scores, threshold, max_rows), _build_iou_table(scores)]
    return [table for table in tables if table.lines]


def _build_recall_table(scores: Mapping[str, Score], threshold: Threshold | None, max_rows: int | None) -> Table:
    """Build a row for each set and class. `max_rows` retains the threshold's class first, then the lowest recalls."""
    threshold_label = threshold["label"] if threshold else None
    priorities = {}
    for name, score in scores.items():
        for label, recall in score.get("recall", {}).items():
            priorities[name, label] = (label != threshold_label, recall)
    retained_keys = set(sorted(priorities, key=priorities.__getitem__)[:max_rows])

    lines = []
    for name, label in priorities:
        if (name, label) not in retained_keys:
            continue
        score = scores[name]
        recall = score["recall"][label]
        image_count = score["support"][label] // count_copies(score)
        recall_cell = _format_cell(recall, compute_wilson_interval(recall, image_count))
        precision_cell = _format_cell(score["precision"].get(label, "never predicted"))
        lines.append([name, label, recall_cell, precision_cell, _format_cell(image_count)])

    title = "By class (%)"
    if threshold:
        title += f", at the threshold for {100 * threshold['recall']:g}% recall of {threshold_label}"
    caption = ""
    if len(retained_keys) < len(priorities):
        caption = f"Of {len(priorities):,} lines, these have the lowest recalls. The JSON has all."
    return Table(title, ["", "class", "recall", "precision", "images"], lines, caption, names=2)


def _build_iou_table(scores: Mapping[str, Score]) -> Table:
    """Build a row for each class that has an IoU in at least one scored set."""
    columns = {}
    labels: list[str] = []
    for name, score in scores.items():
        iou_by_class = get_task_fields(score).get("iou")
        if isinstance(iou_by_class, dict):
            columns[name] = iou_by_class
            labels.extend(label for label, iou in iou_by_class.items() if iou is not None)
    lines = []
    for label in dict.fromkeys(labels):
        cells = [_format_cell(column.get(label)) or EMPTY_CELL for column in columns.values()]
        lines.append([label, *cells])
    return Table("IoU (%) by class", ["class", *columns], lines)
