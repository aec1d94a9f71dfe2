"""Build the tables that compare the rows of a sweep. `advstyle.table.Table` renders them as text, Markdown or LaTeX."""

from collections.abc import Collection, Iterator
from itertools import product
from statistics import fmean, stdev
from typing import Literal

from scipy.sparse import csr_array

from advstyle.reporting.estimates import SCORE_BOUNDS, Estimate, average_columns, estimate_column_score
from advstyle.reporting.results import Metric, Results, ScoreGetter, get_domain_mean, make_domain_getter
from advstyle.reporting.scores import EMPTY_CELL, build_run_tables, get_task_fields
from advstyle.runs.formats import RunResult
from advstyle.runs.sweep import LEAVE_ONE_OUT, SweepRow
from advstyle.table import Table


def format_mean_std(estimate: Estimate | None, digits: int = 1) -> str:
    """Format `estimate` as `mean ± std` with `digits` decimals. An estimate from one seed has only the mean."""
    if estimate is None:
        return EMPTY_CELL
    if estimate.std is None:
        return f"{estimate.mean:.{digits}f}"
    return f"{estimate.mean:.{digits}f} ± {estimate.std:.{digits}f}"


def format_metric_name(name: str) -> str:
    """Capitalize `name`, unless it has mixed case, as mAP and mIoU do."""
    return name.capitalize() if name.islower() else name


def format_count_range(counts: Collection[int]) -> str:
    """Format the range of `counts` as `2–3`, or as `3` if they are all equal."""
    minimum = min(counts, default=0)
    maximum = max(counts, default=0)
    return str(minimum) if minimum == maximum else f"{minimum}–{maximum}"


def estimate_row_mean(results: Results, row: SweepRow, columns: list[str], get_score: ScoreGetter) -> Estimate | None:
    """Estimate the mean of `row` over `columns`. Return None if a column is missing, as the mean is not comparable."""
    grid = results.collect_scores(row, get_score)
    return average_columns(grid, SCORE_BOUNDS) if len(grid) == len(columns) else None


def build_all_tables(results: Results) -> list[Table]:
    """Build every table, in the order of `tables.md`."""
    return [
        *build_main_tables(results),
        *build_published_tables(results),
        *build_distance_tables(results),
        *build_task_tables(results),
        *build_domain_tables(results),
        *build_score_tables(results),
    ]


def build_main_tables(results: Results) -> list[Table]:
    """Build a table in the layout of the paper's Table 1 for each protocol and reported metric."""
    combinations = product(results.rows_by_protocol.values(), results.reported_metrics)
    return [_build_main_table(results, rows, metric) for rows, metric in combinations]


def build_published_tables(results: Results) -> Iterator[Table]:
    """Yield a table of all published scores, unless the main tables already include all of them."""
    rows = [row for row in results.sweep.rows if row.published]
    headings = list(dict.fromkeys(heading for row in rows for heading in row.published))
    included_headings = set()
    for protocol_rows in results.rows_by_protocol.values():
        included_headings.update(_list_comparable_headings(results, protocol_rows))
    if included_headings.issuperset(headings):
        return
    lines = [[row.name, *(_format_published_score(row, heading) for heading in headings)] for row in rows]
    caption = _describe_published_scores(results)
    yield Table("Published figures", ["Method", *headings], lines, caption, published=len(headings))


def build_domain_tables(results: Results) -> Iterator[Table]:
    """Yield each reported metric by target domain. Under leave-one-out, the main table already has that layout."""
    for protocol, rows in results.rows_by_protocol.items():
        if protocol == LEAVE_ONE_OUT:
            continue
        for metric in results.reported_metrics:
            yield from _build_target_tables(results, rows, format_metric_name(metric.name), metric.key)


def build_threshold_tables(results: Results) -> Iterator[Table]:
    """Yield the recall and the precision, by target domain, of each class that has a decision threshold."""
    labels = dict.fromkeys(result["threshold"]["label"] for result in results.runs.values() if "threshold" in result)
    for rows, label, key in product(results.rows_by_protocol.values(), labels, ("recall", "precision")):
        yield from _build_target_tables(results, rows, f"{key.capitalize()} of {label}", key, label)


def build_score_tables(results: Results) -> Iterator[Table]:
    """Yield a single run's score tables, or a sweep's tables by class and of probability quality."""
    if results.is_single_run:
        (result,) = results.runs.values()
        yield from build_run_tables(result)
        return
    yield from build_threshold_tables(results)
    yield from _build_class_tables(results)
    yield from _build_probability_tables(results)


def build_task_tables(results: Results) -> Iterator[Table]:
    """Yield the CMC ranks of re-identification, and a segmentation sweep's IoU by class."""
    for rows, column, target, ranks in _iter_task_field(results, "cmc"):
        getters = [make_domain_getter(target)]
        getters += [make_domain_getter(target, "cmc", rank) for rank in ranks]
        lines = [[row.name, *(_format_score(results, row, column, getter) for getter in getters)] for row in rows]
        header = ["Method", format_metric_name(results.task_metric.name), *(f"Rank-{rank}" for rank in ranks)]
        yield Table(f"Retrieval (%), {_format_domain_pair(rows, column, target)}", header, lines)

    if results.is_single_run:  # its score tables include the IoU
        return
    for rows, column, target, labels in _iter_task_field(results, "iou"):
        lines = []
        for label in labels:
            get_iou = make_domain_getter(target, "iou", label)
            lines.append([label, *(_format_score(results, row, column, get_iou) for row in rows)])
        header = ["Class", *(row.name for row in rows)]
        yield Table(f"IoU (%) by class, {_format_domain_pair(rows, column, target)}", header, lines)


def build_distance_tables(results: Results) -> Iterator[Table]:
    """Yield the A-distance from the source to each target domain, if the study analyzed features."""
    # distances[column, row][target] has one value for each seed.
    distances: dict[tuple[str, str], dict[str, list[float]]] = {}
    for trial, analysis in results.features.items():
        for target, distance in analysis["a_distance"].items():
            distances_by_target = distances.setdefault((trial.column, trial.row), {})
            distances_by_target.setdefault(target, []).append(distance)
    if not distances:
        return

    targets = sorted({target for distances_by_target in distances.values() for target in distances_by_target})
    lines = []
    for (column, row_name), distances_by_target in distances.items():
        cells = [
            format_mean_std(Estimate.from_values(distances_by_target.get(target, ())), digits=3) for target in targets
        ]
        mean_distance = fmean(map(fmean, distances_by_target.values()))
        lines.append([column, row_name, *cells, f"{mean_distance:.3f}"])
    lines.sort(key=lambda line: line[0])
    header = [_get_column_heading(results.sweep.rows), "Method", *targets, "Mean"]
    caption = "From 0, where a linear classifier cannot tell the two apart, to 2, where it always can."
    yield Table("A-distance from the source to each unseen domain", header, lines, caption, names=2)


def _build_main_table(results: Results, rows: list[SweepRow], metric: Metric) -> Table:
    columns = results.list_columns(rows)
    is_task_metric = metric == results.task_metric
    has_mean = len(columns) > 1
    has_domain_mean = is_task_metric and any(len(results.list_target_domains(rows, column)) > 1 for column in columns)
    published_headings = _list_comparable_headings(results, rows) if is_task_metric else []

    header = ["Method", *columns]
    captions = []
    if has_mean:
        header += ["Mean", "Std."]
        captions.append("Std. is across the columns.")
    if has_domain_mean:
        header.append("Domain mean")
        captions.append("Domain mean counts each unseen domain equally.")
    header += ["On source", "Seeds"]
    header += ["Published mean" if heading == "Mean" else f"Published {heading}" for heading in published_headings]
    if published_headings:
        captions.append(_describe_published_scores(results))

    lines = []
    has_seed_std = False
    for row in rows:
        estimates = [estimate_column_score(results, row, column, metric.get_target_score) for column in columns]
        cells = [format_mean_std(estimate) for estimate in estimates]
        if has_mean:
            cells.append(format_mean_std(estimate_row_mean(results, row, columns, metric.get_target_score)))
            cells.append(_format_column_std(estimates))
        if has_domain_mean:
            cells.append(format_mean_std(estimate_row_mean(results, row, columns, get_domain_mean)))
        cells.append(format_mean_std(estimate_row_mean(results, row, columns, metric.get_source_score)))
        has_seed_std = has_seed_std or any("±" in cell for cell in cells)
        seed_counts = [sum(trial.column == column for trial in results.runs_by_row[row.name]) for column in columns]
        cells.append(format_count_range(seed_counts))
        cells += [_format_published_score(row, heading) for heading in published_headings]
        lines.append([row.name, *cells])
    if has_seed_std:
        captions.insert(0, "± is the standard deviation over seeds.")

    title = _format_main_title(rows, metric.name, is_pooled=is_task_metric)
    return Table(title, header, lines, " ".join(captions), published=len(published_headings))


def _format_main_title(rows: list[SweepRow], metric_name: str, is_pooled: bool) -> str:
    quantity = f"{format_metric_name(metric_name)} (%)"
    if rows[0].protocol == LEAVE_ONE_OUT:
        return f"{quantity} on the domain left out of training"
    target_type = "corrupted" if rows[0].settings.get("corruptions") else "unseen"
    aggregation = f"over all {target_type} images" if is_pooled else f"as a mean of the {target_type} domains"
    return f"{quantity} {aggregation}, by the domain trained on"


def _format_column_std(estimates: list[Estimate | None]) -> str:
    """Format the standard deviation of the column means, if no column is missing."""
    means = [estimate.mean for estimate in estimates if estimate]
    return f"{stdev(means):.1f}" if len(means) == len(estimates) else EMPTY_CELL


def _format_score(results: Results, row: SweepRow, column: str, get_score: ScoreGetter) -> str:
    return format_mean_std(estimate_column_score(results, row, column, get_score))


def _format_published_score(row: SweepRow, heading: str) -> str:
    return str(row.published.get(heading, EMPTY_CELL))


def _format_domain_pair(rows: list[SweepRow], column: str, target: str) -> str:
    source = "the rest" if rows[0].protocol == LEAVE_ONE_OUT else column
    return f"{source} → {target}"


def _get_column_heading(rows: list[SweepRow]) -> str:
    return "Left out" if rows[0].protocol == LEAVE_ONE_OUT else "Source"


def _list_comparable_headings(results: Results, rows: list[SweepRow]) -> list[str]:
    """List the published scores for the main table: the mean if every domain is a column, or else each column."""
    columns = results.list_columns(rows)
    covers_all_domains = results.collect_domains(rows).issubset(columns)
    headings = ["Mean"] if covers_all_domains else columns
    return [heading for heading in headings if any(heading in row.published for row in rows)]


def _describe_published_scores(results: Results) -> str:
    dataset = f" ({results.sweep.published_on})" if results.sweep.published_on else ""
    return f"Published figures{dataset} were not measured here."


def _build_target_tables(
    results: Results, rows: list[SweepRow], quantity: str, key: str, subkey: str | None = None
) -> Iterator[Table]:
    """Yield one table of `score[key][subkey]` with a column for each target domain, if there is a target domain."""
    targets = sorted(results.list_target_domains(rows))
    if not targets:
        return
    getters = [make_domain_getter(target, key, subkey) for target in targets]
    lines = []
    for column, row in product(results.list_columns(rows), rows):
        lines.append([column, row.name, *(_format_score(results, row, column, getter) for getter in getters)])
    header = [_get_column_heading(rows), "Method", *targets]
    yield Table(f"{quantity} (%) on each unseen domain", header, lines, names=2)


def _build_class_tables(results: Results) -> Iterator[Table]:
    """Yield one table of each row's recall and precision by class, if the sweep has confusion matrices."""
    row_names = [row.name for row in results.sweep.rows if row.name in results.confusion_matrices]
    columns = [_format_recall_and_precision(results.confusion_matrices[name]) for name in row_names]
    lines = []
    for label, *cells in zip(results.classes, *columns, strict=True):
        if any(cell != f"{EMPTY_CELL} / {EMPTY_CELL}" for cell in cells):
            lines.append([label, *cells])
    if lines:
        caption = "All of a method's runs and unseen domains are counted together."
        yield Table("Recall / precision (%) by class", ["Class", *row_names], lines, caption)


def _format_recall_and_precision(confusion_matrix: csr_array) -> list[str]:
    """Return `recall / precision` for each class."""
    true_counts = confusion_matrix.sum(axis=1)
    predicted_counts = confusion_matrix.sum(axis=0)
    cells = []
    for correct_count, *totals in zip(confusion_matrix.diagonal(), true_counts, predicted_counts, strict=True):
        percentages = [f"{100 * correct_count / total:.1f}" if total else EMPTY_CELL for total in totals]
        cells.append(" / ".join(percentages))
    return cells


def _build_probability_tables(results: Results) -> Iterator[Table]:
    """Yield one table of each row's AUC and calibration error, if any run stored them."""
    getters = [_make_domain_mean_getter("auc"), _make_domain_mean_getter("calibration_error")]
    lines = []
    for rows in results.rows_by_protocol.values():
        columns = results.list_columns(rows)
        for row in rows:
            lines.append(
                [row.name, *(format_mean_std(estimate_row_mean(results, row, columns, getter)) for getter in getters)]
            )
    if any(cell != EMPTY_CELL for line in lines for cell in line[1:]):
        yield Table("Probabilities (%), as a mean of unseen domains", ["Method", "AUC", "Calibration error"], lines)


def _make_domain_mean_getter(key: str) -> ScoreGetter:
    def get_mean(result: RunResult) -> float | None:
        scores = [make_domain_getter(domain, key)(result) for domain in result["accuracy"]]
        available_scores = [score for score in scores if score is not None]
        return fmean(available_scores) if available_scores else None

    return get_mean


def _iter_task_field(
    results: Results, key: Literal["cmc", "iou"]
) -> Iterator[tuple[list[SweepRow], str, str, list[str]]]:
    """Yield `(rows, column, target, subkeys)` for each protocol, column and target domain whose scores have `key`."""
    for rows in results.rows_by_protocol.values():
        subkeys: dict[tuple[str, str], list[str]] = {}
        runs = [run for row in rows for run in results.runs_by_row[row.name].items()]
        for trial, result in runs:
            for target, score in result["scores"]["targets"].items():
                if key in score:
                    subkeys.setdefault((trial.column, target), []).extend(get_task_fields(score)[key])
        for (column, target), names in subkeys.items():
            yield rows, column, target, list(dict.fromkeys(names))
