"""Describe the context of a report's scores: failed runs, warnings, changed settings and the environment."""

from collections import Counter
from collections.abc import Mapping

from advstyle.reporting.results import Results
from advstyle.reporting.scores import describe_missed_recall, describe_missing_target, get_scores_by_set
from advstyle.runs.metrics import exceeds_chance_level
from advstyle.runs.remarks import (
    CHANCE_LEVEL_WARNING,
    describe_adaptation,
    describe_chance_level_sets,
    format_threshold,
)

_NON_RECIPE_SETTINGS = ("precision", "split_seed")
_DURATION_SETTINGS = ("epochs", "steps")
_MAX_NAMED_ROWS = 3


def format_setting(value: object) -> str:
    """Format the value of a setting. A list of integers is formatted as a size, such as `224×224`."""
    if value is None:
        return "unset"
    if isinstance(value, dict):
        return ", ".join(f"{name}={option}" for name, option in value.items()) or "none"
    if isinstance(value, list):
        separator = "×" if all(isinstance(element, int) for element in value) else ", "
        return separator.join(map(str, value))
    return str(value)


def list_failures(results: Results) -> list[str]:
    """List each failed trial with its error message."""
    errors = results.sweep.failures
    failed_trials = [trial for trial in results.sweep.trials if trial.directory in errors]
    return [f"{trial.row}, {trial.column}, seed {trial.seed}: {errors[trial.directory]}" for trial in failed_trials]


def describe_pending_runs(results: Results) -> str:
    """Return a sentence that counts the trials that have neither finished nor failed, or "" if there are none."""
    trials = results.sweep.trials
    pending_count = sum(trial not in results.runs and trial.directory not in results.sweep.failures for trial in trials)
    return f"Runs not yet finished: {pending_count} of {len(trials)}." if pending_count else ""


def list_score_warnings(results: Results) -> list[str]:
    """List the warnings about the scores: no target domain, a missed recall, or a model at chance level."""
    warnings = [describe_missing_target(results.runs.values())]
    if results.is_single_run:
        (result,) = results.runs.values()
        warnings.append(describe_missed_recall(get_scores_by_set(result), result.get("threshold")))
        warnings.extend(describe_chance_level_sets(get_scores_by_set(result)))
    else:
        warnings.extend(_describe_row_recall(results, row.name) for row in results.sweep.rows)
        warnings.extend(_describe_chance_level_runs(results, row.name) for row in results.sweep.rows)
    return [warning for warning in warnings if warning]


def describe_threshold(results: Results) -> str:
    """Describe the decision threshold that was fitted on the fewest images, or return "" if no run has one."""
    thresholds = [result["threshold"] for result in results.runs.values() if "threshold" in result]
    if not thresholds:
        return ""
    threshold = min(thresholds, key=lambda threshold: threshold["images"]).copy()
    if not results.is_single_run:
        threshold["probability"] = None  # it is different in each run of a sweep
    return format_threshold(threshold)


def list_adaptations(results: Results) -> list[str]:
    """Describe each run that `advstyle adapt` created."""
    return [describe_adaptation(result["adaptation"]) for result in results.runs.values() if "adaptation" in result]


def list_data_warnings(results: Results) -> list[str]:
    """List the adaptations, followed by the distinct warnings that the runs stored."""
    warnings = dict.fromkeys(warning for result in results.runs.values() for warning in result["warnings"])
    return [*list_adaptations(results), *warnings]


def list_recipe_overrides(results: Results) -> list[str]:
    """List each setting that differs from the study's recipe, with the affected rows unless all are affected."""
    row_names_by_override: dict[str, list[str]] = {}
    for row in results.sweep.rows:
        overrides = []
        recipe_settings = dict(row.settings)
        for name, (recipe_value, actual_value) in row.departures.items():
            recipe_settings[name] = recipe_value
            if name not in _DURATION_SETTINGS and name not in _NON_RECIPE_SETTINGS:
                overrides.append(f"{name} is {format_setting(actual_value)}, not {format_setting(recipe_value)}")
        if any(name in row.departures for name in _DURATION_SETTINGS):
            overrides.append(f"the length is {_format_duration(row.settings)}, not {_format_duration(recipe_settings)}")
        for override in overrides:
            row_names_by_override.setdefault(override, []).append(row.name)

    descriptions = []
    for override, row_names in row_names_by_override.items():
        if len(row_names) == len(results.sweep.rows):
            descriptions.append(override)
        elif len(row_names) <= _MAX_NAMED_ROWS:
            descriptions.append(f"{override} ({', '.join(row_names)})")
        else:
            descriptions.append(f"{override} ({len(row_names)} rows)")
    return descriptions


def describe_provenance(results: Results) -> dict[str, str]:
    """Describe the data, hardware, run time and library versions behind the scores, by heading."""
    split_methods = []
    devices = []
    versions: list[str] = []
    total_seconds = 0.0
    for result in results.runs.values():
        split_methods.append(result["data"]["split"]["method"])
        devices.append(f"{result['hardware']['name']} ({result['hardware']['precision']})")
        versions.extend(f"{package} {version}" for package, version in result["versions"].items())
        total_seconds += result["seconds"]["training"] + result["seconds"]["scoring"]
    data = results.sweep.data
    return {
        "data": f"{data['name']} (fingerprint {data['fingerprint']})",
        "validation split": ", ".join(dict.fromkeys(split_methods)),
        "hardware": "; ".join(dict.fromkeys(devices)),
        "time in all runs": f"{total_seconds / 60:.1f} min",
        "versions": ", ".join(dict.fromkeys(versions)),
    }


def _describe_row_recall(results: Results, row_name: str) -> str:
    runs = results.runs_by_row[row_name].values()
    miss_count = sum(
        bool(describe_missed_recall(get_scores_by_set(result), result.get("threshold"))) for result in runs
    )
    return f"{row_name} missed the requested recall in {miss_count} of {len(runs)} runs." if miss_count else ""


def _describe_chance_level_runs(results: Results, row_name: str) -> str:
    """Name the scored sets on which a run of the row is no better than a constant prediction."""
    run_counts: Counter[str] = Counter()
    chance_level_counts: Counter[str] = Counter()
    for result in results.runs_by_row[row_name].values():
        for set_name, score in get_scores_by_set(result).items():
            run_counts[set_name] += 1
            if not exceeds_chance_level(score):
                chance_level_counts[set_name] += 1
    entries = [f"{name} ({count} of {run_counts[name]} runs)" for name, count in chance_level_counts.items()]
    return f"{row_name} is no better than {CHANCE_LEVEL_WARNING} on: {', '.join(entries)}." if entries else ""


def _format_duration(settings: Mapping[str, object]) -> str:
    return " or ".join(f"{settings[unit]} {unit}" for unit in _DURATION_SETTINGS if settings.get(unit))
