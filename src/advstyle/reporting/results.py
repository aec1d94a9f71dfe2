"""Load the saved results of a sweep or a single run, and extract scores from them.

A sweep is a grid. A row is a method, a column is a source domain (or, under leave-one-out, the held-out domain), and a
trial is one row, column and seed. A single run is loaded as a sweep with one trial.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypedDict, cast

import numpy as np
from scipy.sparse import csr_array

from advstyle.errors import InputError
from advstyle.reporting.scores import BALANCED_ACCURACY, SOURCE_SET_TITLES, get_scores_by_set, get_task_fields
from advstyle.runs import formats
from advstyle.runs.formats import RunResult
from advstyle.runs.remarks import has_imbalanced_set
from advstyle.runs.sweep import FEATURES, SWEEP, Sweep, SweepRow, Trial, read_sweep, remove_seed

ScoreGetter = Callable[[RunResult], float | None]
"""Extracts one score, in percent, from a run's result. Returns None if the run has no such score."""

ScoreGrid = dict[str, dict[int, float]]
"""One score for each run of a row, indexed as `grid[column][seed]`."""


class FeatureAnalysis(TypedDict):
    """The contents of a run's `features.json`, by domain."""

    a_distance: dict[str, float]
    tsne: dict[str, list[list[float]]]


class Metric(NamedTuple):
    """A metric's display name, its key in a `Score`, and the getters for its target and source scores."""

    name: str
    key: str
    get_target_score: ScoreGetter
    get_source_score: ScoreGetter


def get_pooled_score(result: RunResult) -> float | None:
    """Return the task's metric over all target images."""
    return result["target_pooled"]


def get_domain_mean(result: RunResult) -> float | None:
    """Return the task's metric, averaged over the target domains."""
    return result["target_mean"]


def get_source_score(result: RunResult) -> float | None:
    """Return the task's metric on the source test set, or on the source validation set if there is no test set."""
    return result["source_val"] if result["source_test"] is None else result["source_test"]


def get_balanced_domain_mean(result: RunResult) -> float | None:
    """Return the balanced accuracy, averaged over the target domains."""
    accuracies = result["balanced_accuracy"].values()
    return fmean(accuracies) if accuracies else None


def get_balanced_source_score(result: RunResult) -> float | None:
    """Return the balanced accuracy on the source test set, or on the source validation set if there is no test set."""
    score = result["scores"]["source_test"] or result["scores"]["source_val"]
    return score.get("balanced_accuracy") if score else None


def make_domain_getter(domain: str, key: str = "value", subkey: str | None = None) -> ScoreGetter:
    """Create a getter for one entry of a target domain's score.

    Args:
        domain: The target domain.
        key: The field of its `Score`. The default is the task's metric.
        subkey: The entry of that field, if the field is a mapping. For example, a class name under `recall`.

    Returns:
        A getter that returns None if the domain, `key` or `subkey` is missing.
    """

    def get_score(result: RunResult) -> float | None:
        score: Mapping[str, object] = result["scores"]["targets"].get(domain) or {}
        value = score.get(key)
        if subkey is not None and isinstance(value, Mapping):
            value = value.get(subkey)
        return cast(float | None, value)

    return get_score


@dataclass
class Results:
    """The finished runs of a sweep.

    Attributes:
        directory: The directory that they were loaded from.
        sweep: The planned rows and trials, including failed and unfinished trials.
        is_single_run: Whether `directory` is a run directory rather than a sweep directory.
        runs: The result of each finished trial.
        features: The feature analysis of each trial that has one.
        confusion_matrices: Counts by row, summed over runs and target domains. For a single run, by scored set.
    """

    directory: Path
    sweep: Sweep
    is_single_run: bool = False
    runs: dict[Trial, RunResult] = field(default_factory=dict)
    features: dict[Trial, FeatureAnalysis] = field(default_factory=dict)
    confusion_matrices: dict[str, csr_array] = field(default_factory=dict)

    @cached_property
    def runs_by_row(self) -> dict[str, dict[Trial, RunResult]]:
        runs_by_row: dict[str, dict[Trial, RunResult]] = {row.name: {} for row in self.sweep.rows}
        for trial, result in self.runs.items():
            runs_by_row[trial.row][trial] = result
        return runs_by_row

    @cached_property
    def rows_by_protocol(self) -> dict[str, list[SweepRow]]:
        rows_by_protocol: dict[str, list[SweepRow]] = {}
        for row in self.sweep.rows:
            rows_by_protocol.setdefault(row.protocol, []).append(row)
        return rows_by_protocol

    @cached_property
    def is_imbalanced(self) -> bool:
        """Whether any scored set of any run has imbalanced classes."""
        return any(has_imbalanced_set(get_scores_by_set(result)) for result in self.runs.values())

    @property
    def task_metric(self) -> Metric:
        """The task's metric, such as accuracy or mAP."""
        name = next((result["metric"] for result in self.runs.values()), "score")
        return Metric(name, "value", get_pooled_score, get_source_score)

    @property
    def primary_metric(self) -> Metric:
        """The metric that decides verdicts: balanced accuracy if `is_imbalanced`, and otherwise `task_metric`."""
        if self.is_imbalanced:
            return Metric(BALANCED_ACCURACY, "balanced_accuracy", get_balanced_domain_mean, get_balanced_source_score)
        return self.task_metric

    @property
    def reported_metrics(self) -> list[Metric]:
        """`primary_metric`, followed by `task_metric` if it is different."""
        return [self.primary_metric, self.task_metric] if self.is_imbalanced else [self.task_metric]

    @property
    def classes(self) -> list[str]:
        return next((result["classes"] for result in self.runs.values()), [])

    def get_run_directory(self, trial: Trial) -> Path:
        """Return the directory of `trial`, whether or not it exists."""
        return self.directory if self.is_single_run else self.directory / trial.directory

    def group_rows(self) -> list[list[SweepRow]]:
        """Group the rows that are compared with each other: those with the same `protocol` and `group`."""
        groups: dict[tuple[str, str], list[SweepRow]] = {}
        for row in self.sweep.rows:
            groups.setdefault((row.protocol, row.group), []).append(row)
        return list(groups.values())

    def list_columns(self, rows: list[SweepRow]) -> list[str]:
        """List the columns in which any of `rows` has a planned trial, sorted by name."""
        row_names = {row.name for row in rows}
        return sorted({trial.column for trial in self.sweep.trials if trial.row in row_names})

    def list_target_domains(self, rows: list[SweepRow], column: str | None = None) -> list[str]:
        """List the target domains of the finished runs of `rows`, in all columns or only in `column`."""
        domains: list[str] = []
        for row in rows:
            for trial, result in self.runs_by_row[row.name].items():
                if column is None or trial.column == column:
                    domains.extend(result["accuracy"])
        return list(dict.fromkeys(domains))

    def collect_domains(self, rows: list[SweepRow]) -> set[str]:
        """Return every source and target domain of the finished runs of `rows`."""
        domains = set(self.list_target_domains(rows))
        for row in rows:
            for result in self.runs_by_row[row.name].values():
                domains.update(result["data"]["sources"])
        return domains

    def collect_scores(self, row: SweepRow, get_score: ScoreGetter) -> ScoreGrid:
        """Apply `get_score` to each finished run of `row`, omitting runs that have no such score."""
        grid: ScoreGrid = {}
        for trial, result in self.runs_by_row[row.name].items():
            score = get_score(result)
            if score is not None:
                grid.setdefault(trial.column, {})[trial.seed] = score
        return grid

    def add_run(self, trial: Trial, result: RunResult) -> None:
        """Store `result`, moving its confusion counts into `confusion_matrices` because they dominate its size."""
        scores = result["scores"]
        classes = result["classes"]
        scored_sets = [(domain, score, True) for domain, score in scores["targets"].items()]
        for key, source_score in (("source_val", scores["source_val"]), ("source_test", scores["source_test"])):
            if source_score:
                scored_sets.append((SOURCE_SET_TITLES[key], source_score, False))

        for title, score, is_target in scored_sets:
            counts = score.pop("confusion", None)
            if counts and self.is_single_run:
                self._add_confusion_counts(title, counts, len(classes))
            elif counts and is_target:
                self._add_confusion_counts(trial.row, counts, len(classes))
            task_fields = get_task_fields(score)
            iou = task_fields.get("iou")
            if isinstance(iou, list):  # indexed by class; the tables need it by class name
                task_fields["iou"] = dict(zip(classes, iou, strict=True))
        self.runs[trial] = result

    def _add_confusion_counts(self, key: str, counts: list[list[int]], class_count: int) -> None:
        true_indices, predicted_indices, image_counts = np.array(counts, dtype=np.int64).T
        matrix = csr_array((image_counts, (true_indices, predicted_indices)), shape=(class_count, class_count))
        if key in self.confusion_matrices:
            matrix = matrix + self.confusion_matrices[key]
        self.confusion_matrices[key] = matrix


def load_results(directory: Path) -> Results:
    """Load a sweep or a single run. Only `sweep.json` and each finished run's `result.json` are required.

    Args:
        directory: The output directory of `compare`, `reproduce` or `train`.

    Returns:
        The finished runs.

    Raises:
        InputError: If `directory` has no results, a file is damaged, or a run used different data than its sweep.
    """
    if (directory / SWEEP).exists():
        results = Results(directory, read_sweep(directory))
    elif (directory / formats.RESULT_FILE).exists():
        sweep = _make_single_run_sweep(formats.read_result(directory))
        results = Results(directory, sweep, is_single_run=True)
    elif (directory / formats.METADATA_FILE).exists():
        raise formats.make_unfinished_run_error(directory)
    else:
        raise InputError(
            f"Directory '{directory}' holds no results: it has neither {SWEEP} nor {formats.RESULT_FILE}. "
            "Pass the output directory of compare, reproduce or train."
        )

    expected_fingerprint = results.sweep.data["fingerprint"]
    for trial in results.sweep.trials:
        run_directory = results.get_run_directory(trial)
        if not (run_directory / formats.RESULT_FILE).exists():
            continue
        result = formats.read_result(run_directory)
        fingerprint = result["data"]["fingerprint"]
        if fingerprint != expected_fingerprint:
            raise InputError(
                f"Run '{run_directory}' has data fingerprint {fingerprint}, but its sweep has {expected_fingerprint}. "
                "Delete the run, and run the sweep again."
            )
        results.add_run(trial, result)
        if (run_directory / FEATURES).exists():
            analysis = formats.read_record(run_directory / FEATURES, FeatureAnalysis.__required_keys__)
            results.features[trial] = cast(FeatureAnalysis, analysis)
    return results


def _make_single_run_sweep(result: RunResult) -> Sweep:
    settings = remove_seed(result["settings"])
    column = "+".join(result["data"]["sources"])
    row = SweepRow(settings["method"], settings)
    trial = Trial(row.name, column, result["settings"]["seed"])
    title = f"{settings['backbone']} trained on {column}"
    if "adaptation" in result:
        title += ", then adapted"
    return Sweep(title, dict(result["data"]), settings, [row], [trial])
