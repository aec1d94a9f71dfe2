"""Select the run to deploy, and build the commands that the CLI suggests after a run."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from advstyle.reporting.estimates import Estimate, average_columns, compute_paired_gains, format_gain, select_baseline
from advstyle.reporting.results import Results
from advstyle.reporting.scores import describe_missed_recall, get_scores_by_set
from advstyle.runs import formats
from advstyle.runs.formats import RunResult, Score, Threshold
from advstyle.runs.metrics import exceeds_chance_level, is_imbalanced
from advstyle.runs.remarks import CHANCE_LEVEL_WARNING
from advstyle.runs.sweep import REPRODUCE, SweepRow, Trial
from advstyle.table import replace_control_characters

_RECALL_ADVICE = "Request a higher recall, or train or adapt with labelled images of that domain, then evaluate again."


@dataclass(frozen=True)
class RunSelection:
    """The run that a report selects.

    Attributes:
        trial: The method, source and seed of the run.
        run_directory: The directory that holds its weights.
        reason: How it was selected. Empty if it was the only run.
        missed_recall: A description of the requested recall that it missed. Empty if it missed none.
        is_above_chance: Whether it beats a constant prediction on every scored set.
    """

    trial: Trial
    run_directory: Path
    reason: str
    missed_recall: str
    is_above_chance: bool

    @property
    def name(self) -> str:
        return f"{self.trial.row}, {self.trial.column}, seed {self.trial.seed}"

    def command(self, start: Path | None = None) -> str:
        """Return the export command, with the run's path relative to the directory `start` if one is passed."""
        if start is None:
            return format_export_command(self.run_directory)
        return format_export_command(Path(os.path.relpath(self.run_directory.resolve(), start.resolve())))

    def __str__(self) -> str:
        if self.missed_recall:
            return replace_control_characters(
                f"No run is recommended: {self.name} misses the requested recall. {_RECALL_ADVICE}"
            )
        prefix = "To ship" if self.is_above_chance else "Not ready"
        summary = f"{prefix}: {self.name}. {self.reason}".rstrip()
        return f"{replace_control_characters(summary)}\n  {replace_control_characters(self.command())}"


def format_command(*arguments: str | Path) -> str:
    """Quote an `advstyle` command for a POSIX shell. A path that starts with `-` gets the prefix `./`."""
    tokens = ["advstyle"]
    for argument in arguments:
        resembles_flag = isinstance(argument, Path) and str(argument).startswith("-")
        tokens.append(f".{os.sep}{argument}" if resembles_flag else str(argument))
    return shlex.join(tokens)


def format_export_command(run_directory: Path, *flags: str) -> str:
    """Return the command that exports `run_directory` to `model.onnx`, with the extra `flags`."""
    return format_command("export", run_directory, *flags, "--out", "model.onnx")


def format_export_advice(
    scores: Mapping[str, Score], threshold: Threshold | None, run_directory: Path, *flags: str
) -> str:
    """Suggest exporting a run, unless a requested recall was missed or has not been measured.

    Args:
        scores: The model's scores, by the name of the scored set.
        threshold: The decision threshold that produced `scores`, if a recall was requested.
        run_directory: The run to export.
        *flags: Extra flags for the export command.

    Returns:
        A message that ends with the export command, or a warning with no command.
    """
    if missed_recall := describe_missed_recall(scores, threshold):
        return f"{missed_recall} {_RECALL_ADVICE}"
    if threshold is not None and not scores:
        return "The requested recall has not been measured on new images. Check it with `advstyle evaluate`."
    if all(map(exceeds_chance_level, scores.values())):
        purpose = "To export the model"
    else:
        purpose = "Train for longer or on more images. To export the model as it is"
    return f"{purpose}:\n  {format_export_command(run_directory, *flags)}"


def list_next_steps(result: RunResult, data_arguments: Sequence[str | Path], run_directory: Path) -> list[str]:
    """List the messages that end `advstyle train`.

    Args:
        result: The finished run's result.
        data_arguments: The command-line arguments that specified the dataset.
        run_directory: The finished run.

    Returns:
        One message for each suggested step.
    """
    messages = []
    validation_score = result["scores"]["source_val"]
    support = validation_score.get("support", {}) if validation_score else {}
    if is_imbalanced(support) and "threshold" not in result and (run_directory / formats.VALIDATION_FILE).exists():
        rarest_class = min(support, key=support.__getitem__)
        command = format_command("evaluate", run_directory, *data_arguments, "--recall", f"{rarest_class}=0.95")
        messages.append(f"To see what a higher recall would cost:\n  {command}")
    messages.append(format_export_advice(get_scores_by_set(result), result.get("threshold"), run_directory))
    return messages


def select_run(results: Results) -> RunSelection | None:
    """Select the best method by its paired gain on the target domains, then its best seed by source validation.

    Args:
        results: A sweep or a single run.

    Returns:
        The selection. None for a `reproduce` study, and if the selected method has no run with saved weights.
    """
    if results.sweep.command == REPRODUCE:
        return None
    finished_groups = ([row for row in rows if results.runs_by_row[row.name]] for rows in results.group_rows())
    rows = next(filter(None, finished_groups), None)
    if rows is None:
        return None
    row, method_reason = _select_method(results, rows)
    trials = [
        trial
        for trial in results.runs_by_row[row.name]
        if (results.get_run_directory(trial) / formats.MODEL_FILE).exists()
    ]
    if not trials:
        return None

    reasons = [method_reason]
    column = _select_source(results, trials)
    source_trials = [trial for trial in trials if trial.column == column]
    if len(source_trials) < len(trials):
        reasons.append("Its source has the most training images.")
    trial = max(source_trials, key=lambda trial: _get_validation_score(results, trial))
    result = results.runs[trial]
    if len(source_trials) > 1:
        has_validation = result["source_val"] is not None
        reasons.append("It is the best seed on source validation." if has_validation else "It is the first seed.")
    scores = get_scores_by_set(result)
    is_above_chance = all(map(exceeds_chance_level, scores.values()))
    if not is_above_chance:
        reasons.append(f"On at least one set it is no better than {CHANCE_LEVEL_WARNING}.")
    return RunSelection(
        trial=trial,
        run_directory=results.get_run_directory(trial),
        reason=" ".join(filter(None, reasons)),
        missed_recall=describe_missed_recall(scores, result.get("threshold")),
        is_above_chance=is_above_chance,
    )


def _select_method(results: Results, rows: list[SweepRow]) -> tuple[SweepRow, str]:
    """Return the row with the largest paired gain over the baseline, and the reason. The baseline wins a tie."""
    if len(rows) == 1:
        return rows[0], ""
    baseline = select_baseline(rows)
    metric = results.primary_metric
    gains_by_row = {row.name: compute_paired_gains(results, row, baseline, metric.get_target_score) for row in rows}
    del gains_by_row[baseline.name]
    # A gain over only some of the sources is not comparable with a gain over all of them.
    max_source_count = max(map(len, gains_by_row.values()))
    gains: dict[str, Estimate] = {}
    for name, grid in gains_by_row.items():
        if len(grid) == max_source_count and (gain := average_columns(grid)):
            gains[name] = gain
    if not gains:
        return _select_method_by_validation(results, rows)

    best_name = max(gains, key=lambda name: gains[name].mean)
    best_gain = gains[best_name]
    bias_warning = (
        "The target scores were used to select this method, so they are now optimistic: test it on new images."
    )
    if round(best_gain.mean, 9) <= 0:
        return baseline, f"No method has a paired gain over it in {metric.name}. {bias_warning}"
    qualifier = "" if best_gain.sign > 0 else ", which is not a clear gain"
    reason = f"Its method has the largest paired gain over {baseline.name} in {metric.name}"
    best_row = next(row for row in rows if row.name == best_name)
    return best_row, f"{reason}, {format_gain(best_gain)}{qualifier}. {bias_warning}"


def _select_method_by_validation(results: Results, rows: list[SweepRow]) -> tuple[SweepRow, str]:
    """Return the row with the best mean score on one source's validation set. The last row wins a tie."""
    column = _select_source(results, [trial for row in rows for trial in results.runs_by_row[row.name]])
    candidates = []
    for row in reversed(rows):
        trials = [trial for trial in results.runs_by_row[row.name] if trial.column == column]
        if trials:
            mean_score = fmean(_get_validation_score(results, trial) for trial in trials)
            candidates.append((round(mean_score, 9), row))
    _, best_row = max(candidates, key=lambda candidate: candidate[0])
    if all(result["source_val"] is None for result in results.runs_by_row[best_row.name].values()):
        return best_row, "There are no paired target scores and no validation images, so this is the last method."
    metric_name = results.primary_metric.name
    return best_row, (
        f"There are no paired target scores, so its method was selected by mean {metric_name} on source "
        "validation, which does not measure domain generalization."
    )


def _select_source(results: Results, trials: list[Trial]) -> str:
    """Return the column with the most training images. Validation scores of different sources are not comparable."""

    def get_priority(trial: Trial) -> tuple[bool, int]:
        result = results.runs[trial]
        training_image_count = result["data"]["split"].get("counts", {}).get("train", 0)
        return result["source_val"] is not None, training_image_count

    return max(trials, key=get_priority).column


def _get_validation_score(results: Results, trial: Trial) -> float:
    score = results.runs[trial]["scores"]["source_val"]
    if score is None:
        return 0.0
    return score["balanced_accuracy"] if results.is_imbalanced else score["value"]
