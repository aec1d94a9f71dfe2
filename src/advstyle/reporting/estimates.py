"""Estimate mean scores, and each method's paired gain over its baseline, with confidence intervals.

The seed is the unit of replication. Source domains are fixed rather than sampled, and runs with the same seed start
from the same head weights. Each seed therefore contributes one observation, its mean over the sources, and an
interval has `seed_count - 1` degrees of freedom.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

from advstyle.reporting.results import (
    Results,
    ScoreGetter,
    ScoreGrid,
    get_balanced_domain_mean,
    get_balanced_source_score,
    get_domain_mean,
    get_pooled_score,
    get_source_score,
)
from advstyle.runs.sweep import BASELINE, CONTROL, SweepRow
from advstyle.table import replace_control_characters

CONFIDENCE_LEVEL = 0.95
SCORE_BOUNDS = (0.0, 100.0)
GAIN_BOUNDS = (-100.0, 100.0)
_STYLE_LAYER_SETTINGS = {"method", "method_options", "sites"}


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds.

    Attributes:
        mean: The mean of the observations.
        seed_count: The number of observations.
        std: Their sample standard deviation, or None for one seed.
        bounds: The range of the estimated quantity. `interval` is clipped to it.
    """

    mean: float
    seed_count: int
    std: float | None = None
    bounds: tuple[float, float] = GAIN_BOUNDS

    @classmethod
    def from_values(cls, values: Iterable[float], bounds: tuple[float, float] = GAIN_BOUNDS) -> "Estimate | None":
        """Create an estimate from one value for each seed. Return None if `values` is empty."""
        observations = list(values)
        if not observations:
            return None
        std = stdev(observations) if len(observations) > 1 else None
        return cls(fmean(observations), len(observations), std, bounds)

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval. None for one seed, and for tied seeds, which give no estimate of the variance."""
        if self.std is None or self.std < 1e-9:
            return None
        t_quantile = float(stdtrit(self.seed_count - 1, (1 + CONFIDENCE_LEVEL) / 2))
        margin = t_quantile * self.std / math.sqrt(self.seed_count)
        minimum, maximum = self.bounds
        return max(self.mean - margin, minimum), min(self.mean + margin, maximum)

    @property
    def sign(self) -> int:
        """1 if `interval` is entirely above zero, -1 if it is entirely below zero, and otherwise 0."""
        if self.interval is None:
            return 0
        low, high = self.interval
        if round(low, 9) > 0:
            return 1
        return -1 if round(high, 9) < 0 else 0


@dataclass(frozen=True)
class Verdict:
    """One row's paired gains, in percentage points. A gain is None if no pair of runs has the score.

    Attributes:
        row: The name of the row.
        baseline: The name of the row that it is compared with.
        pooled: The gain in the task's metric over all target images.
        domain_mean: The gain in the task's metric, averaged over the target domains.
        source: The gain in the task's metric on the source domain.
        over_control: As `pooled`, but over `control`.
        control: The strong-augmentation row that differs from `row` only in its style layers, or "".
        excluded_run_count: The number of planned runs of `row` that are not in the comparison.
        missing_columns: The columns that have no pair of finished runs.
        balanced: The gain in balanced accuracy, averaged over the target domains.
        balanced_source: The gain in balanced accuracy on the source domain.
        balanced_over_control: As `balanced`, but over `control`.
        is_imbalanced: Whether the text reports the balanced gains first.
    """

    row: str
    baseline: str
    pooled: Estimate | None
    domain_mean: Estimate | None
    source: Estimate | None
    over_control: Estimate | None
    control: str
    excluded_run_count: int
    missing_columns: tuple[str, ...]
    balanced: Estimate | None
    balanced_source: Estimate | None
    balanced_over_control: Estimate | None
    is_imbalanced: bool

    @property
    def target_gain(self) -> Estimate | None:
        """The gain in the primary metric on the target domains."""
        return self.balanced if self.is_imbalanced else self.pooled

    @property
    def source_gain(self) -> Estimate | None:
        """The gain in the primary metric on the source domain."""
        return self.balanced_source if self.is_imbalanced else self.source

    @property
    def headline(self) -> str:
        """A clause that describes `target_gain`."""
        if self.target_gain is None:
            reason = "no pair of runs has finished" if self.source is None else "the data has no unseen domain"
            return f"no verdict against {self.baseline}, as {reason}"
        description = _describe_gain(self.target_gain, self.baseline)
        return f"in balanced accuracy, {description}" if self.is_imbalanced else description

    @property
    def details(self) -> list[str]:
        """Sentences on the secondary gains and on the runs that the comparison excludes."""
        sentences = []
        control_gain = self.balanced_over_control if self.is_imbalanced else self.over_control
        if control_gain:
            sentences.append(f"Beyond augmentation alone: {_describe_gain(control_gain, self.control)}.")
        if not self.is_imbalanced and self.pooled and self.domain_mean:
            difference = abs(self.pooled.mean - self.domain_mean.mean)
            if difference > 1e-9:
                sentences.append(f"With each unseen domain counted equally: {format_gain(self.domain_mean)}.")
        if self.source_gain:
            sentences.append(f"On the source domain: {_describe_source_gain(self.source_gain)}.")
        if self.pooled is None:
            return sentences
        if self.is_imbalanced:
            sentences.append(f"In accuracy, which the majority classes dominate: {format_gain(self.pooled)}.")
        if self.excluded_run_count:
            sentences.append(f"Runs excluded because their pair or seed is incomplete: {self.excluded_run_count}.")
        if self.missing_columns:
            sentences.append(f"The comparison does not cover {', '.join(self.missing_columns)}.")
        return sentences

    def __str__(self) -> str:
        lines = [f"{self.row}: {self.headline}.", *self.details]
        return "\n  ".join(map(replace_control_characters, lines))


def average_columns(grid: ScoreGrid, bounds: tuple[float, float] = GAIN_BOUNDS) -> Estimate | None:
    """Estimate the mean over all columns from the seeds that have a score in every column.

    Args:
        grid: Scores or gains, by column and seed.
        bounds: The range of the values in `grid`.

    Returns:
        The estimate, or None if `grid` is empty. If no seed is complete, the mean of the column means, without `std`.
    """
    if not grid:
        return None
    columns = grid.values()
    complete_seeds = sorted(set.intersection(*map(set, columns)))
    if not complete_seeds:
        column_means = [fmean(column.values()) for column in columns]
        return Estimate.from_values([fmean(column_means)], bounds)
    seed_means = [fmean(column[seed] for column in columns) for seed in complete_seeds]
    return Estimate.from_values(seed_means, bounds)


def estimate_column_score(results: Results, row: SweepRow, column: str, get_score: ScoreGetter) -> Estimate | None:
    """Estimate the score of `row` in `column`. Return None if no run there has the score."""
    scores_by_seed = results.collect_scores(row, get_score).get(column, {})
    return Estimate.from_values(scores_by_seed.values(), SCORE_BOUNDS)


def compute_paired_gains(results: Results, row: SweepRow, reference: SweepRow, get_score: ScoreGetter) -> ScoreGrid:
    """Subtract the scores of `reference` from those of `row`, for each column and seed that both have."""
    reference_scores = results.collect_scores(reference, get_score)
    gains: ScoreGrid = {}
    for column, scores_by_seed in results.collect_scores(row, get_score).items():
        for seed, score in scores_by_seed.items():
            if seed in reference_scores.get(column, {}):
                gains.setdefault(column, {})[seed] = score - reference_scores[column][seed]
    return gains


def select_baseline(rows: list[SweepRow]) -> SweepRow:
    """Return the row with the baseline role, or else the first row. Of several, `objective="plain"` is preferred."""
    candidates = [row for row in rows if row.role == BASELINE] or rows[:1]
    return min(candidates, key=lambda row: row.settings.get("objective") != "plain")


def compute_verdicts(results: Results) -> list[Verdict]:
    """Compare every row, except the baselines, with the baseline of its group."""
    verdicts: list[Verdict] = []
    for rows in results.group_rows():
        baseline = select_baseline(rows)
        verdicts.extend(_compute_verdict(results, row, baseline, rows) for row in rows if row is not baseline)
    return verdicts


def format_signed(value: float) -> str:
    """Format `value` with a sign and one decimal. A value that rounds to zero is `+0.0`."""
    return f"{value:+z.1f}"


def format_gain(gain: Estimate) -> str:
    """Format `gain` in points, followed by its interval if it has one."""
    text = f"{format_signed(gain.mean)} points"
    if gain.interval is None:
        return text
    low, high = gain.interval
    return f"{text} (95% interval {format_signed(low)} to {format_signed(high)})"


def _compute_verdict(results: Results, row: SweepRow, baseline: SweepRow, group_rows: list[SweepRow]) -> Verdict:
    def estimate_gain(reference: SweepRow | None, get_score: ScoreGetter) -> Estimate | None:
        if reference is None:
            return None
        return average_columns(compute_paired_gains(results, row, reference, get_score))

    control = next((other for other in group_rows if other is not baseline and _is_control_for(other, row)), None)
    pooled_gains = compute_paired_gains(results, row, baseline, get_pooled_score)
    pooled_gain = average_columns(pooled_gains)
    planned_run_count = sum(trial.row == row.name for trial in results.sweep.trials)
    compared_run_count = len(pooled_gains) * pooled_gain.seed_count if pooled_gain else 0
    return Verdict(
        row=row.name,
        baseline=baseline.name,
        pooled=pooled_gain,
        domain_mean=estimate_gain(baseline, get_domain_mean),
        source=estimate_gain(baseline, get_source_score),
        over_control=estimate_gain(control, get_pooled_score),
        control=control.name if control else "",
        excluded_run_count=planned_run_count - compared_run_count,
        missing_columns=tuple(column for column in results.list_columns(group_rows) if column not in pooled_gains),
        balanced=estimate_gain(baseline, get_balanced_domain_mean),
        balanced_source=estimate_gain(baseline, get_balanced_source_score),
        balanced_over_control=estimate_gain(control, get_balanced_domain_mean),
        is_imbalanced=results.is_imbalanced,
    )


def _is_control_for(candidate: SweepRow, row: SweepRow) -> bool:
    """Return whether `candidate` has the control role and equals `row` without its style layers."""
    if candidate.role != CONTROL or candidate.settings.get("method") != "none" or row.settings.get("method") == "none":
        return False
    setting_names = (row.settings.keys() | candidate.settings.keys()) - _STYLE_LAYER_SETTINGS
    return all(row.settings.get(name) == candidate.settings.get(name) for name in setting_names)


def _describe_gain(gain: Estimate, reference_name: str) -> str:
    amount = format_gain(gain)
    if gain.seed_count == 1:
        return f"{amount} against {reference_name}, from one seed, which cannot tell a gain from chance"
    if gain.interval is None:
        return (
            f"no clear gain over {reference_name}, {amount} in each of {gain.seed_count} seeds, which gives no interval"
        )
    outcome = {1: "a gain over", -1: "worse than", 0: "no clear gain over"}[gain.sign]
    return f"{outcome} {reference_name}, {amount} from {gain.seed_count} seeds"


def _describe_source_gain(gain: Estimate) -> str:
    if gain.interval is None:
        return format_gain(gain)
    outcome = {1: "a gain", -1: "a cost", 0: "no clear change"}[gain.sign]
    return f"{outcome}, {format_gain(gain)}"
