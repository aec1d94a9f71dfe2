"""Render the report as one self-contained HTML page, from the template `page.html`."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from statistics import fmean

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from advstyle.reporting import diagnostics, plots, tables
from advstyle.reporting.estimates import Verdict, compute_verdicts, format_signed
from advstyle.reporting.results import Results
from advstyle.reporting.scores import BALANCED_ACCURACY, count_images, get_scores_by_set, is_corruption_test
from advstyle.reporting.shipping import RunSelection, select_run
from advstyle.runs.formats import RunResult, Samples, Score, read_samples
from advstyle.runs.metrics import compute_wilson_interval, count_copies
from advstyle.runs.remarks import format_interval, has_imbalanced_set
from advstyle.runs.sweep import SweepRow, Trial

_MAX_TABLE_ROWS = 200  # the Markdown and LaTeX files have no limit
_MAX_RECALL_HEADLINES = 4
_MAX_CONFUSION_CLASSES = 12
_MAX_CONFUSION_MATRICES = 24


@dataclass(frozen=True)
class Headline:
    """One score at the top of a single run's page. Only classifiers have an `interval`."""

    value: float
    metric: str
    title: str
    image_count: int
    interval: list[float] | None

    @property
    def uncertainty(self) -> str:
        interval = (
            f"95% interval {format_interval(self.interval)}%" if self.interval else f"No interval for {self.metric}"
        )
        return f"{interval}, from {self.image_count:,} {'image' if self.image_count == 1 else 'images'}"


@dataclass(frozen=True)
class ConfusionMatrix:
    """`percentages[i][j]` is the percentage of the images of `classes[i]` that were predicted as `classes[j]`."""

    title: str
    classes: list[str]
    percentages: list[list[float]]


@dataclass(frozen=True)
class Gallery:
    """The images that one run stored, by domain: its most confident `mistakes`, and the other `samples`."""

    trial: Trial
    samples: Samples
    mistakes: Samples


def render_page(results: Results, output_directory: Path) -> str:
    """Render the HTML page, with its plots and images embedded as data URIs.

    Args:
        results: A sweep or a single run.
        output_directory: The directory that the page will be written to. The export command is relative to it.

    Returns:
        The HTML text.
    """
    verdicts = compute_verdicts(results)
    selection = select_run(results)
    common_settings, settings_by_row = _split_settings(results.sweep.rows)
    headlines = []
    if results.is_single_run:
        (result,) = results.runs.values()
        headlines = list(build_headlines(result))

    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["format_signed"] = format_signed
    environment.filters["format_setting"] = diagnostics.format_setting
    environment.filters["format_metric_name"] = tables.format_metric_name
    return environment.get_template("page.html").render(
        results=results,
        sweep=results.sweep,
        seed_count=len({trial.seed for trial in results.runs}),
        headlines=headlines,
        verdicts=verdicts,
        plots=_render_plots(results, verdicts),
        main_tables=[*tables.build_main_tables(results), *tables.build_published_tables(results)],
        distance_tables=list(tables.build_distance_tables(results)),
        domain_tables=list(tables.build_domain_tables(results)),
        task_tables=list(tables.build_task_tables(results))[: plots.MAX_PANELS],
        score_tables=list(tables.build_score_tables(results)),
        max_table_rows=_MAX_TABLE_ROWS,
        confusion_matrices=_build_confusion_matrices(results),
        selection=selection,
        export_command=selection.command(output_directory) if selection else None,
        gallery=_load_gallery(results, selection),
        score_warnings=diagnostics.list_score_warnings(results),
        threshold_description=diagnostics.describe_threshold(results),
        failures=diagnostics.list_failures(results),
        pending_runs=diagnostics.describe_pending_runs(results),
        recipe_overrides=diagnostics.list_recipe_overrides(results),
        data_warnings=diagnostics.list_data_warnings(results),
        provenance=diagnostics.describe_provenance(results),
        common_settings=common_settings,
        settings_by_row=settings_by_row,
    )


def build_headlines(result: RunResult) -> Iterator[Headline]:
    """Yield a run's scores on the target domains and on the source, then its recalls at the threshold."""
    is_balanced = has_imbalanced_set(get_scores_by_set(result))
    metric = BALANCED_ACCURACY if is_balanced else result["metric"]
    target_scores = list(result["scores"]["targets"].values())
    reuses_images = is_corruption_test(result)
    target_type = "corrupted" if reuses_images else "unseen"

    if target_scores and result["target_pooled"] is not None:
        image_counts = [count_images(score) for score in target_scores]
        image_count = max(image_counts) if reuses_images else sum(image_counts)
        if not is_balanced:
            has_interval = all("interval" in score for score in target_scores)
            interval = compute_wilson_interval(result["target_pooled"], image_count) if has_interval else None
            yield Headline(result["target_pooled"], metric, f"Over all {target_type} images", image_count, interval)
        if is_balanced or len(target_scores) > 1:
            value, interval = _average_scores(target_scores, is_balanced, reuses_images)
            yield Headline(value, metric, f"Mean of {target_type} domains", image_count, interval)

    if source_score := result["scores"]["source_test"] or result["scores"]["source_val"]:
        value, interval = _average_scores([source_score], is_balanced, is_correlated=False)
        split = "test" if result["scores"]["source_test"] else "validation"
        yield Headline(value, metric, f"On the source ({split})", count_images(source_score), interval)

    if "threshold" in result:
        label = result["threshold"]["label"]
        for domain, score in list(result["scores"]["targets"].items())[:_MAX_RECALL_HEADLINES]:
            if label in score.get("recall", {}):
                recall = score["recall"][label]
                image_count = score["support"][label] // count_copies(score)
                title = f"On {domain}, at the threshold"
                yield Headline(
                    recall, f"recall of {label}", title, image_count, compute_wilson_interval(recall, image_count)
                )


def _average_scores(scores: list[Score], is_balanced: bool, is_correlated: bool) -> tuple[float, list[float] | None]:
    """Return the mean of `scores` and its 95% interval.

    The margins of independent sets add in quadrature (Zou and Donner's MOVER). Those of correlated sets add linearly.
    """
    values = [score["balanced_accuracy"] if is_balanced else score["value"] for score in scores]
    mean = fmean(values)
    if not all("interval" in score for score in scores):
        return mean, None
    intervals = [score["balanced_interval"] if is_balanced else score["interval"] for score in scores]
    bounds = []
    for side, sign in enumerate((-1, 1)):
        margins = [abs(interval[side] - value) for value, interval in zip(values, intervals, strict=True)]
        total_margin = sum(margins) if is_correlated else math.hypot(*margins)
        bounds.append(mean + sign * total_margin / len(scores))
    return mean, bounds


def _render_plots(results: Results, verdicts: list[Verdict]) -> dict[str, str | list[tuple[str, str]] | None]:
    """Map each plot's name to its data URI, or to a `(title, data URI)` pair for each group of rows."""

    def encode_optional(figure: Figure | None) -> str | None:
        return None if figure is None else plots.encode_figure(figure)

    def encode_groups(plot_group: Callable[[Results, list[SweepRow]], Figure | None]) -> list[tuple[str, str]]:
        titled_plots = []
        for rows in results.group_rows()[: plots.MAX_PANELS]:
            if data_uri := encode_optional(plot_group(results, rows)):
                titled_plots.append((_format_group_title(results, rows), data_uri))
        return titled_plots

    with plots.apply_plot_style():
        return {
            "gains": encode_optional(plots.plot_gains(verdicts)),
            "parameter_curve": encode_optional(plots.plot_parameter_curve(results)),
            "embeddings": encode_optional(plots.plot_embeddings(results)),
            "sigmas": encode_optional(plots.plot_sigmas(results)),
            "domain_scores": encode_groups(plots.plot_domain_scores),
            "losses": encode_groups(plots.plot_losses),
        }


def _format_group_title(results: Results, rows: list[SweepRow]) -> str:
    parts = [rows[0].group]
    if len(results.rows_by_protocol) > 1:
        parts.append(rows[0].protocol)
    return ", ".join(filter(None, parts))


def _split_settings(rows: list[SweepRow]) -> tuple[dict[str, object], dict[str, dict[str, object]]]:
    """Return the settings that are equal in all `rows`, and the remaining settings by row name."""
    common_settings = {}
    for name, value in rows[0].settings.items():
        if all(row.settings.get(name) == value for row in rows):
            common_settings[name] = value
    settings_by_row = {}
    for row in rows:
        row_settings = {name: value for name, value in row.settings.items() if name not in common_settings}
        if row_settings:
            settings_by_row[row.name] = row_settings
    return common_settings, settings_by_row


def _build_confusion_matrices(results: Results) -> list[ConfusionMatrix]:
    """Normalize each confusion matrix by true class, and restrict all of them to the same classes."""
    titles = list(results.confusion_matrices)
    if not results.is_single_run:
        titles = [row.name for row in results.sweep.rows if row.name in results.confusion_matrices]
    if not titles:
        return []
    class_indices = _select_confused_classes(results)
    classes = [results.classes[index] for index in class_indices]
    matrices = []
    for title in titles[:_MAX_CONFUSION_MATRICES]:
        counts = results.confusion_matrices[title][class_indices]
        class_sizes = counts.sum(axis=1).clip(min=1)
        percentages = 100 * counts[:, class_indices].toarray() / class_sizes[:, None]
        matrices.append(ConfusionMatrix(title, classes, percentages.tolist()))
    return matrices


def _select_confused_classes(results: Results) -> list[int]:
    """Return all class indices or, if there are too many, those that occur in the most frequent errors."""
    if len(results.classes) <= _MAX_CONFUSION_CLASSES:
        return list(range(len(results.classes)))
    total = reduce(operator.add, results.confusion_matrices.values()).tocoo()
    error_counts = np.where(total.row != total.col, total.data, 0)
    order = np.argsort(-error_counts, kind="stable")
    class_pairs = np.column_stack([total.row[order], total.col[order]])
    distinct_indices = list(dict.fromkeys(class_pairs.ravel().tolist()))
    return sorted(distinct_indices[:_MAX_CONFUSION_CLASSES])


def _load_gallery(results: Results, selection: RunSelection | None) -> Gallery | None:
    """Load the images of the selected run, or else of the first run that stored any, starting from the last row."""
    trials = [selection.trial] if selection else []
    for runs in reversed(results.runs_by_row.values()):
        trials.extend(runs)
    for trial in trials:
        images_by_domain = read_samples(results.get_run_directory(trial))
        if not images_by_domain:
            continue
        gallery = Gallery(trial, samples={}, mistakes={})
        for domain, images in list(images_by_domain.items())[: plots.MAX_DOMAINS_PER_PANEL]:
            for image in images:
                section = gallery.mistakes if image.get("mistake") else gallery.samples
                section.setdefault(domain, []).append(image)
        return gallery
    return None
