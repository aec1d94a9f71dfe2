"""Plot a report's results with matplotlib.

Each `plot_*` function returns None if the results have no data for it. Call it inside `apply_plot_style()`.
"""

import base64
import io
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from advstyle.files import atomic_write_path
from advstyle.reporting.estimates import Estimate, Verdict, estimate_column_score, select_baseline
from advstyle.reporting.results import Results, ScoreGetter, get_pooled_score, get_source_score, make_domain_getter
from advstyle.reporting.tables import estimate_row_mean, format_metric_name
from advstyle.runs.sweep import LEAVE_ONE_OUT, SweepRow
from advstyle.table import replace_control_characters

MAX_PANELS = 12
MAX_DOMAINS_PER_PANEL = 20
_FIGURE_WIDTH_INCHES = 10.0
_BASELINE_COLOR = "#6b7280"
_COLORS = ("#2563eb", "#e8830c", "#059669", "#c026d3", "#dc2626", "#0891b2", "#854d0e", "#65a30d", "#4c1d95")
_COLORS_BY_SIGN = {1: "#059669", -1: "#dc2626", 0: _BASELINE_COLOR}
_MARKERS = "osD^v"
_PROGRESS_PERCENTAGES = np.linspace(0, 100, 41)[1:]


class _Tick(NamedTuple):
    """One position on the x axis of `plot_domain_scores`, and the score to plot there."""

    label: str
    column: str
    get_score: ScoreGetter


@contextmanager
def apply_plot_style() -> Iterator[None]:
    """Replace the user's `rcParams` with the report's style, and restore them on exit."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rc("text", parse_math=False)  # a name that contains `$` is not mathtext
        mpl.rc("svg", fonttype="none", hashsalt="advstyle")  # the browser renders the text, and IDs are deterministic
        mpl.rc("font", size=10)
        mpl.rc("axes", titlesize=10.5, edgecolor="#9ca3af", grid=True, axisbelow=True)
        mpl.rc("axes.spines", top=False, right=False)
        mpl.rc("grid", color="#eceef1")
        mpl.rc("legend", frameon=False)
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def encode_figure(figure: Figure) -> str:
    """Encode `figure` as an SVG data URI, without metadata."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=130, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def plot_gains(verdicts: Sequence[Verdict]) -> Figure | None:
    """Plot each row's gain and its interval, on the target domains and on the source domain."""
    verdicts = [verdict for verdict in verdicts if verdict.target_gain]
    if not verdicts:
        return None
    has_one_baseline = len({verdict.baseline for verdict in verdicts}) == 1
    baseline_label = _truncate_label(verdicts[0].baseline) if has_one_baseline else "its own baseline"
    height = 0.7 + 0.3 * len(verdicts)
    figure, (target_axes, source_axes) = _create_panels(2, 2, height, sharex=True, sharey=True)
    panels = [
        (target_axes, "On unseen data", [verdict.target_gain for verdict in verdicts]),
        (source_axes, "On the source domain", [verdict.source_gain for verdict in verdicts]),
    ]
    for axes, title, gains in panels:
        axes.axvline(0, color="#374151", linewidth=0.8)
        for y, gain in enumerate(gains):
            if gain is None:
                continue
            color = _COLORS_BY_SIGN[gain.sign]
            interval = gain.interval or (gain.mean, gain.mean)
            axes.plot(interval, [y, y], color=color, linewidth=2.5, alpha=0.5)
            axes.plot(gain.mean, y, "o", color=color)
        axes.set(title=title, xlabel=f"Points gained over {baseline_label}", ylim=(len(verdicts) - 0.4, -0.6))
    target_axes.set_yticks(range(len(verdicts)), [_truncate_label(verdict.row) for verdict in verdicts])
    return figure


def plot_domain_scores(results: Results, rows: list[SweepRow]) -> Figure | None:
    """Plot the scores of `rows` by domain: one panel for each source, or a single panel under leave-one-out."""
    ticks_by_title = _plan_domain_panels(results, rows)
    if not ticks_by_title:
        return None
    panel_count = len(ticks_by_title)
    tick_count = max(map(len, ticks_by_title.values()))
    if tick_count > 8 or tick_count * len(rows) > 44:
        panels_per_line = 1
    elif tick_count < 5 and panel_count % 3 == 0:
        panels_per_line = 3
    else:
        panels_per_line = 2
    height = 3.4 if tick_count > 8 else 2.6
    figure, panels = _create_panels(panel_count, panels_per_line, height, sharey=True)

    colors = _assign_row_colors(rows)
    row_spacing = min(0.14, 0.75 / len(rows))
    characters_per_panel = 110 / min(panels_per_line, panel_count)
    handles = {}
    for axes, (title, ticks) in zip(panels, ticks_by_title.items(), strict=True):
        for index, row in enumerate(rows):
            offset = (index - (len(rows) - 1) / 2) * row_spacing
            positions = np.arange(len(ticks)) + offset
            estimates = [estimate_column_score(results, row, tick.column, tick.get_score) for tick in ticks]
            marker = _MARKERS[index // len(_COLORS) % len(_MARKERS)]
            handles[row.name] = _draw_estimates(axes, positions, estimates, colors[row.name], marker)
        labels = [_truncate_label(tick.label, 20) for tick in ticks]
        if len(labels) * (max(map(len, labels)) + 1) > characters_per_panel:
            axes.set_xticks(range(len(labels)), labels, rotation=35, ha="right")
        else:
            axes.set_xticks(range(len(labels)), labels)
        axes.set(title=title, xlim=(-0.5, len(labels) - 0.5))
        axes.grid(False, axis="x")
    figure.supylabel(f"{format_metric_name(results.primary_metric.name)} (%)", fontsize=10)
    _add_legend(figure, handles)
    return figure


def plot_parameter_curve(results: Results) -> Figure | None:
    """Plot the target score against `row.x`. Rows without `x` are horizontal lines, as in the paper's Figure 5."""
    curve_rows = [row for row in results.sweep.rows if row.x is not None]
    if not curve_rows:
        return None
    curve_rows.sort(key=lambda row: row.x or 0)
    positions = [row.x or 0 for row in curve_rows]
    protocol_rows = results.rows_by_protocol[curve_rows[0].protocol]
    columns = results.list_columns(protocol_rows)

    figure, (axes,) = _create_panels(1, 1, 3.2)
    if positions[0] > 0 and positions[-1] / positions[0] > 20:
        axes.set_xscale("log")
    estimates = [estimate_row_mean(results, row, columns, get_pooled_score) for row in curve_rows]
    method = str(curve_rows[0].settings["method"])
    handles = {method: _draw_estimates(axes, positions, estimates, _get_color(0), "o-")}
    reference_rows = [row for row in protocol_rows if row.x is None]
    for index, row in enumerate(reference_rows):
        if estimate := estimate_row_mean(results, row, columns, get_pooled_score):
            color = _get_color(index) if index else _BASELINE_COLOR
            handles[row.name] = axes.axhline(estimate.mean, color=color, linestyle="--")
    axes.set_xticks(positions, [f"{x:g}" for x in positions])
    axes.minorticks_off()
    axes.set_xlabel(_truncate_label(results.sweep.axis))
    axes.set_ylabel(f"{format_metric_name(results.task_metric.name)} on unseen data (%)")
    _add_legend(figure, handles)
    return figure


def plot_losses(results: Results, rows: list[SweepRow]) -> Figure | None:
    """Plot the training loss of each of `rows`, averaged over its runs."""
    figure, (axes,) = _create_panels(1, 1, 2.7)
    colors = _assign_row_colors(rows)
    handles = {}
    for row in rows:
        histories = [result["history"] for result in results.runs_by_row[row.name].values()]
        curve = _average_curves((history["step"], history["loss"]) for history in histories)
        if curve is not None:
            (handles[row.name],) = axes.plot(_PROGRESS_PERCENTAGES, curve, color=colors[row.name])
    if not handles:
        return None
    axes.set(xlabel="Training done (%)", ylabel="Training loss", xlim=(0, 100))
    _add_legend(figure, handles)
    return figure


def plot_sigmas(results: Results) -> Figure | None:
    """Plot the root mean square of AdvStyle's noise scale Σ: one panel for each row, and one curve for each site."""
    curves_by_row = _collect_sigma_curves(results)
    if not curves_by_row:
        return None
    figure, panels = _create_panels(min(len(curves_by_row), MAX_PANELS), 3, 2.7, sharey=True)
    handles: dict[str, Line2D] = {}
    for axes, (row_name, curves_by_site) in zip(panels, curves_by_row.items(), strict=False):
        for site, curve in list(curves_by_site.items())[:MAX_DOMAINS_PER_PANEL]:
            color = handles[site].get_color() if site in handles else _get_color(len(handles))
            (handles[site],) = axes.plot(_PROGRESS_PERCENTAGES, curve, color=color)
        axes.set(title=_truncate_label(row_name), xlabel="Training done (%)", xlim=(0, 100), yscale="log")
    y_axis = panels[0].yaxis
    low, high = y_axis.get_view_interval()
    y_axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    y_axis.set_major_formatter(FormatStrFormatter("%g"))  # the default formatter emits mathtext, which is disabled
    y_axis.set_minor_formatter(NullFormatter())
    figure.supylabel("Size of Σ", fontsize=10)
    _add_legend(figure, handles)
    return figure


def plot_embeddings(results: Results) -> Figure | None:
    """Plot the t-SNE embedding of the first seed of each row and column, as in the paper's Figure 4."""
    embeddings: dict[tuple[str, str], dict[str, list[list[float]]]] = {}
    for trial, analysis in results.features.items():
        embeddings.setdefault((trial.row, trial.column), analysis["tsne"])
    if not embeddings:
        return None
    figure, panels = _create_panels(min(len(embeddings), MAX_PANELS), 3, 3.3)
    domains = sorted({domain for points_by_domain in embeddings.values() for domain in points_by_domain})
    handles = {}
    for axes, ((row_name, column), points_by_domain) in zip(panels, embeddings.items(), strict=False):
        for domain, points in points_by_domain.items():
            x, y = np.transpose(points)
            color = _get_color(domains.index(domain))
            handles[domain] = axes.scatter(x, y, s=9, c=color, alpha=0.7, lw=0, rasterized=True)
        axes.set(title=f"{_truncate_label(row_name, 22)} ({_truncate_label(column, 16)})", xticks=[], yticks=[])
    _add_legend(figure, handles)
    return figure


def save_demo_figure(results: Results, images_by_domain: Mapping[str, np.ndarray], path: Path) -> None:
    """Save the demo's figure: example images of each domain, above each method's accuracy on that domain.

    Args:
        results: A sweep with one source domain, whose first row is the baseline.
        images_by_domain: At least six images of each domain, with shape `(N, H, W, 3)`.
        path: The PNG file to write.
    """
    rows = results.sweep.rows
    (source,) = results.list_columns(rows)
    with apply_plot_style():
        figure = Figure(figsize=(_FIGURE_WIDTH_INCHES, 4.2), layout="constrained")
        figure.suptitle("Accuracy (%) after a synthetic change of style; a dot is one seed")
        grid = figure.subplots(2, len(images_by_domain), sharey="row", height_ratios=[1, 1.7], squeeze=False)
        for (domain, images), (image_axes, bar_axes) in zip(images_by_domain.items(), grid.T, strict=True):
            image_axes.imshow(np.vstack([np.hstack(list(images[:3])), np.hstack(list(images[3:6]))]))
            image_axes.set_title(f"{domain} ({'trained on' if domain == source else 'unseen'})")
            image_axes.axis("off")
            get_score = get_source_score if domain == source else make_domain_getter(domain)
            for index, row in enumerate(rows):
                scores = list(results.collect_scores(row, get_score).get(source, {}).values())
                if not scores:
                    continue
                color = _get_color(index - 1) if index else _BASELINE_COLOR
                bar_axes.bar(index, np.mean(scores), color=color, alpha=0.8)
                bar_axes.plot([index] * len(scores), scores, "k.", markersize=4)
                bar_axes.text(index, max(scores) + 3, f"{np.mean(scores):.0f}", ha="center")
            bar_axes.set(xticks=range(len(rows)), xticklabels=[row.name for row in rows], ylim=(0, 112))
            bar_axes.grid(False, axis="x")
        with atomic_write_path(path) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=110)


def _get_color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def _assign_row_colors(rows: list[SweepRow]) -> dict[str, str]:
    """Map each row name to a color. The baseline is gray, unless it is the only row."""
    if len(rows) == 1:
        return {rows[0].name: _get_color(0)}
    baseline = select_baseline(rows)
    other_rows = [row for row in rows if row is not baseline]
    colors = {row.name: _get_color(index) for index, row in enumerate(other_rows)}
    colors[baseline.name] = _BASELINE_COLOR
    return colors


def _truncate_label(text: str, max_length: int = 32) -> str:
    return replace_control_characters(text if len(text) <= max_length else f"{text[: max_length - 1]}…")


def _create_panels(
    panel_count: int, panels_per_line: int, panel_height: float, sharex: bool = False, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """Create a page-wide figure with `panel_count` axes in a grid. `panel_height` is in inches."""
    column_count = min(panels_per_line, panel_count)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure(figsize=(_FIGURE_WIDTH_INCHES, panel_height * row_count + 0.4), layout="constrained")
    panels = list(figure.subplots(row_count, column_count, squeeze=False, sharex=sharex, sharey=sharey).flat)
    for unused_panel in panels[panel_count:]:
        unused_panel.remove()
    return figure, panels[:panel_count]


def _add_legend(figure: Figure, handles: Mapping[str, Artist]) -> None:
    if not handles:
        return
    labels = [_truncate_label(name) for name in handles]
    entry_width = max(map(len, labels)) + 7  # in characters, of which about 100 fit across the figure
    column_count = min(len(labels), max(1, 100 // entry_width))
    figure.legend(list(handles.values()), labels, loc="outside upper center", ncols=column_count)


def _draw_estimates(
    axes: Axes, positions: Iterable[float], estimates: Iterable[Estimate | None], color: str, line_format: str
) -> Line2D:
    """Draw each estimate as a point with a vertical interval, and return the handle for the legend."""
    points = []
    for position, estimate in zip(positions, estimates, strict=True):
        if estimate is not None:
            interval = estimate.interval or (np.nan, np.nan)
            points.append((position, estimate.mean, *interval))
    x, y, low, high = np.reshape(points, (-1, 4)).T
    axes.vlines(x, low, high, color, linewidth=1.6, alpha=0.55)
    (line,) = axes.plot(x, y, line_format, color=color, markersize=5.5)
    return line


def _plan_domain_panels(results: Results, rows: list[SweepRow]) -> dict[str, list[_Tick]]:
    """Map the title of each panel of `plot_domain_scores` to its ticks."""
    columns = [column for column in results.list_columns(rows) if results.list_target_domains(rows, column)]
    metric = results.primary_metric
    if columns and rows[0].protocol == LEAVE_ONE_OUT:
        ticks = [_Tick(column, column, metric.get_target_score) for column in columns[:MAX_DOMAINS_PER_PANEL]]
        return {"The domain left out": ticks}
    ticks_by_title = {}
    for column in columns[:MAX_PANELS]:
        targets = results.list_target_domains(rows, column)[:MAX_DOMAINS_PER_PANEL]
        ticks = [_Tick("(source)", column, metric.get_source_score)]
        ticks += [_Tick(target, column, make_domain_getter(target, metric.key)) for target in targets]
        ticks_by_title[f"Trained on {_truncate_label(column)}"] = ticks
    return ticks_by_title


def _collect_sigma_curves(results: Results) -> dict[str, dict[str, np.ndarray]]:
    """Average Σ over the runs of each row, by row name and site. Curves that never exceed zero are omitted."""
    curves_by_row: dict[str, dict[str, np.ndarray]] = {}
    for row_name, runs in results.runs_by_row.items():
        histories = [result["history"] for result in runs.values()]
        if not histories:
            continue
        for site in histories[0]["sigma"]:
            curve = _average_curves((history["step"], history["sigma"][site]) for history in histories)
            if curve is not None and (curve > 0).any():
                curves_by_row.setdefault(row_name, {})[site] = curve
    return curves_by_row


def _average_curves(curves: Iterable[tuple[list[int], Sequence[float | None]]]) -> np.ndarray | None:
    """Average `(steps, values)` curves. Runs differ in length, so each is resampled at `_PROGRESS_PERCENTAGES`."""
    resampled_curves = []
    for steps, values in curves:
        points = [(step, value) for step, value in zip(steps, values, strict=True) if value is not None]
        if not points:
            continue
        x, y = np.transpose(points)
        resampled_curves.append(np.interp(_PROGRESS_PERCENTAGES, 100 * x / steps[-1], y, left=np.nan))
    return np.mean(resampled_curves, axis=0) if resampled_curves else None
