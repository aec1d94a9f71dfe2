"""The `Report` that commands return, and the HTML, Markdown, LaTeX and CSV files that are written for it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from advstyle.errors import InputError
from advstyle.files import atomic_write_path
from advstyle.reporting import diagnostics, tables
from advstyle.reporting.diagnostics import list_failures
from advstyle.reporting.estimates import (
    SCORE_BOUNDS,
    Estimate,
    Verdict,
    average_columns,
    compute_verdicts,
    estimate_column_score,
)
from advstyle.reporting.results import (
    Results,
    ScoreGetter,
    ScoreGrid,
    get_balanced_domain_mean,
    get_balanced_source_score,
    get_domain_mean,
    get_pooled_score,
    get_source_score,
    load_results,
)
from advstyle.reporting.scores import MAX_TERMINAL_CLASS_ROWS, build_run_tables
from advstyle.reporting.shipping import RunSelection, select_run
from advstyle.reporting.tables import format_count_range, format_mean_std
from advstyle.runs import formats
from advstyle.runs.sweep import SUITE, SWEEP
from advstyle.table import Table, escape_csv_formula, escape_markdown, replace_control_characters

PAGE_FILENAME = "report.html"
_MAX_PRINTED_FAILURES = 10

# A file with one of these names is overwritten only if its content starts with the pattern.
_FILE_SIGNATURES = {
    PAGE_FILENAME: rb'<!doctype html>.*<p class="brand">advstyle report</p>',
    "tables.md": rb"# [^\n]*\n.*\n## [^\n]* \(%\) [^\n]*\n\n\| Method \|",
    "tables.tex": rb"% Needs \\usepackage\{booktabs\}\n\n\\begin\{table\}",
    "summary.csv": rb"row,column,measure,gain_over,mean,",
    "runs.csv": rb"row,column,seed,status,",
}

# The keys are the names of the scores in the CSV files.
_TASK_SCORE_GETTERS = {"pooled": get_pooled_score, "domain_mean": get_domain_mean, "on_source": get_source_score}
_BALANCED_SCORE_GETTERS = {"balanced_mean": get_balanced_domain_mean, "balanced_on_source": get_balanced_source_score}

CsvRecord = Sequence[str | float | None]


@dataclass(frozen=True, repr=False)
class Report:
    """The report on a sweep or a single run. It prints as the main tables, the warnings and the verdicts.

    Attributes:
        results: The loaded runs.
        page: The path of the HTML page. The other files are in the same directory.
    """

    results: Results
    page: Path

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """The verdict on each row except the baselines, by row name."""
        return {verdict.row: verdict for verdict in compute_verdicts(self.results)}

    @property
    def failures(self) -> list[str]:
        """Each failed trial, with its error message."""
        return diagnostics.list_failures(self.results)

    @property
    def ship(self) -> RunSelection | None:
        """The run to ship. None for a `reproduce` study, or if the selected run has no weights or missed a recall."""
        selection = select_run(self.results)
        return None if selection is None or selection.missed_recall else selection

    def __repr__(self) -> str:
        results = self.results
        if results.is_single_run:
            (result,) = results.runs.values()
            printed_tables = build_run_tables(result, MAX_TERMINAL_CLASS_ROWS)
        else:
            printed_tables = tables.build_main_tables(results)
            printed_tables += tables.build_distance_tables(results)
            printed_tables += tables.build_threshold_tables(results)

        failures = self.failures
        messages = _list_messages(results)
        messages += [f"Failed: {failure}" for failure in failures[:_MAX_PRINTED_FAILURES]]
        if len(failures) > _MAX_PRINTED_FAILURES:
            messages.append(f"{len(failures) - _MAX_PRINTED_FAILURES} more failed: see runs.csv.")

        paragraphs = [table.to_text() for table in printed_tables]
        paragraphs.append("\n".join(map(replace_control_characters, messages)))
        paragraphs.append("\n".join(map(str, self.verdicts.values())))
        return "\n\n".join(filter(None, paragraphs))


@dataclass(frozen=True, repr=False)
class SuiteReport:
    """A study's results across datasets. It prints as its tables. Each dataset's directory has a full report.

    Attributes:
        sweeps: The results of each dataset whose sweep has started.
        default_sources: The source domain that the study specifies for each dataset.
    """

    sweeps: dict[str, Results]
    default_sources: dict[str, str]

    @classmethod
    def from_directory(cls, directory: Path) -> "SuiteReport":
        """Load the study in `directory`, which has a `suite.json` and a subdirectory for each dataset."""
        default_sources = formats.read_record(directory / SUITE, frozenset({"usual_sources"}))["usual_sources"]
        started_datasets = [dataset for dataset in default_sources if (directory / dataset / SWEEP).exists()]
        sweeps = {dataset: load_results(directory / dataset) for dataset in started_datasets}
        return cls(sweeps, default_sources)

    @property
    def failures(self) -> list[str]:
        """Each failed trial, with its dataset and its error message."""
        return [f"{name}: {failure}" for name, results in self.sweeps.items() for failure in list_failures(results)]

    def build_tables(self) -> dict[str, Table]:
        """Build the tables `usual`, `others` and `source`, omitting any that would have no dataset."""
        default_columns = []
        other_columns = []
        for dataset, results in self.sweeps.items():
            for source in results.list_columns(results.sweep.rows):
                if source == self.default_sources[dataset]:
                    default_columns.append((dataset, source))
                else:
                    other_columns.append((dataset, source))

        target_title = "Balanced accuracy (%), as a mean of the unseen domains, from"
        source_title = "Balanced accuracy (%) on the source's validation images"
        specifications = [
            ("usual", f"{target_title} each set's usual source", default_columns, get_balanced_domain_mean),
            ("others", f"{target_title} the other sources", other_columns, get_balanced_domain_mean),
            ("source", source_title, default_columns, get_balanced_source_score),
        ]
        return {
            key: self._build_table(title, columns, get_score)
            for key, title, columns, get_score in specifications
            if columns
        }

    def _build_table(self, title: str, columns: list[tuple[str, str]], get_score: ScoreGetter) -> Table:
        """Build a table with a row for each method, and a column for each `(dataset, source)` in `columns`."""
        headings = [f"{dataset} ({source})" for dataset, source in columns]
        row_names = dict.fromkeys(row.name for results in self.sweeps.values() for row in results.sweep.rows)
        lines = []
        for row_name in row_names:
            grid: ScoreGrid = {heading: {} for heading in headings}
            for heading, (dataset, source) in zip(headings, columns, strict=True):
                for trial, result in self.sweeps[dataset].runs_by_row.get(row_name, {}).items():
                    if trial.column == source and (score := get_score(result)) is not None:
                        grid[heading][trial.seed] = score
            cells = [format_mean_std(Estimate.from_values(scores.values(), SCORE_BOUNDS)) for scores in grid.values()]
            mean = average_columns(grid, SCORE_BOUNDS) if all(grid.values()) else None
            seed_counts = [len(scores) for scores in grid.values()]
            lines.append([row_name, *cells, format_mean_std(mean), format_count_range(seed_counts)])
        return Table(title, ["Method", *headings, "Mean", "Seeds"], lines)

    def __repr__(self) -> str:
        paragraphs = [table.to_text() for table in self.build_tables().values()]
        paragraphs.append("\n".join(replace_control_characters(f"Failed: {failure}") for failure in self.failures))
        return "\n\n".join(filter(None, paragraphs))


def write_report(results_directory: Path, output_directory: Path) -> Report:
    """Write `report.html`, `tables.md`, `tables.tex`, `summary.csv` and `runs.csv`.

    Args:
        results_directory: The directory of a sweep or a single run.
        output_directory: The directory to write to. The files of an earlier report are replaced.

    Returns:
        The report.

    Raises:
        InputError: If the results cannot be loaded, or a file that is not from a report would be overwritten.
    """
    # Imported here because matplotlib is slow to import, and `main_table` does not need it.
    from advstyle.reporting.page import render_page

    results = load_results(results_directory)
    _check_overwrite(output_directory)
    contents = {
        "tables.md": _render_markdown(results),
        "tables.tex": _render_latex(results),
        "summary.csv": _render_summary_csv(results),
        "runs.csv": _render_runs_csv(results),
        PAGE_FILENAME: render_page(results, output_directory),
    }
    for filename, text in contents.items():
        with atomic_write_path(output_directory / filename) as temporary_path:
            temporary_path.write_bytes(text.encode())  # text mode would translate the CSV line endings
    return Report(results, output_directory / PAGE_FILENAME)


def main_table(directory: str | Path) -> str:
    """Render the main table of a sweep or a single run.

    Args:
        directory: The output directory of `compare`, `reproduce` or `train`.

    Returns:
        The table as Markdown. If there are several main tables, each is preceded by its title.

    Raises:
        InputError: If the results cannot be loaded.
    """
    main_tables = tables.build_main_tables(load_results(Path(directory).expanduser()))
    if len(main_tables) == 1:
        return main_tables[0].to_markdown()
    return "\n\n".join(f"{escape_markdown(table.title)}:\n\n{table.to_markdown()}" for table in main_tables)


def _check_overwrite(output_directory: Path) -> None:
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"Cannot write the report to '{output_directory}': it is a file, not a directory.")
    for filename, signature in _FILE_SIGNATURES.items():
        path = output_directory / filename
        is_report_file = path.is_file() and re.match(signature, path.read_bytes(), re.DOTALL)
        if path.exists() and not is_report_file:
            raise InputError(
                f"'{path}' is not from an earlier report, and would be overwritten. Choose another output directory."
            )


def _list_messages(results: Results) -> list[str]:
    """List the sentences that accompany the tables in the terminal and in `tables.md`."""
    messages = []
    if overrides := diagnostics.list_recipe_overrides(results):
        messages.append(f"Unlike the study's recipe: {'; '.join(overrides)}.")
    messages.append(diagnostics.describe_pending_runs(results))
    messages += diagnostics.list_adaptations(results)
    messages.append(diagnostics.describe_threshold(results))
    messages += diagnostics.list_score_warnings(results)
    return [message for message in messages if message]


def _render_markdown(results: Results) -> str:
    messages = []
    for verdict in compute_verdicts(results):
        messages.append(" ".join([f"Verdict on {verdict.row}: {verdict.headline}.", *verdict.details]))
    messages += _list_messages(results)
    messages += [f"Failed: {failure}" for failure in diagnostics.list_failures(results)]
    messages += [f"Note: {note}" for note in results.sweep.notes]

    paragraphs = [f"# {escape_markdown(results.sweep.title)}", *map(escape_markdown, messages)]
    for table in tables.build_all_tables(results):
        paragraphs += [f"## {escape_markdown(table.title)}", table.to_markdown(), escape_markdown(table.caption)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _render_latex(results: Results) -> str:
    environments = [table.to_latex() for table in tables.build_all_tables(results)]
    return "\n\n".join([r"% Needs \usepackage{booktabs}", *environments]) + "\n"


def _render_summary_csv(results: Results) -> str:
    """Render one unrounded record for each mean score and each gain. An empty `column` means all columns."""
    records: list[CsvRecord] = [["row", "column", "measure", "gain_over", "mean", "sd", "low", "high", "seeds"]]
    for keys, estimate in _iter_estimates(results):
        if estimate is not None:
            low, high = estimate.interval or (None, None)
            records.append([*keys, estimate.mean, estimate.std, low, high, estimate.seed_count])
    return _format_csv(records)


def _iter_estimates(results: Results) -> Iterator[tuple[tuple[str, str, str, str], Estimate | None]]:
    """Yield `(row, column, measure, gain_over)` and the estimate, for the scores and then for the gains."""
    getters = _TASK_SCORE_GETTERS | _BALANCED_SCORE_GETTERS
    for rows in results.rows_by_protocol.values():
        columns = results.list_columns(rows)
        for row, (measure, get_score) in product(rows, getters.items()):
            for column in columns:
                yield (row.name, column, measure, ""), estimate_column_score(results, row, column, get_score)
            yield (row.name, "", measure, ""), tables.estimate_row_mean(results, row, columns, get_score)
    for verdict in compute_verdicts(results):
        gains = [
            ("pooled", verdict.baseline, verdict.pooled),
            ("domain_mean", verdict.baseline, verdict.domain_mean),
            ("on_source", verdict.baseline, verdict.source),
            ("balanced_mean", verdict.baseline, verdict.balanced),
            ("balanced_on_source", verdict.baseline, verdict.balanced_source),
            ("pooled", verdict.control, verdict.over_control),
            ("balanced_mean", verdict.control, verdict.balanced_over_control),
        ]
        for measure, reference_name, gain in gains:
            yield (verdict.row, "", measure, reference_name), gain


def _render_runs_csv(results: Results) -> str:
    """Render one record for each trial, including failed and unfinished trials."""
    targets = sorted(results.list_target_domains(results.sweep.rows))
    header = ["row", "column", "seed", "status", *_TASK_SCORE_GETTERS]
    header += [f"on {target}" for target in targets]
    header += ["error", *_BALANCED_SCORE_GETTERS]
    records: list[CsvRecord] = [header]
    for trial in results.sweep.trials:
        error = results.sweep.failures.get(trial.directory)
        fields: dict[str, str | float | None] = {"row": trial.row, "column": trial.column, "seed": trial.seed}
        fields["error"] = error
        if result := results.runs.get(trial):
            fields["status"] = "finished"
            for measure, get_score in (_TASK_SCORE_GETTERS | _BALANCED_SCORE_GETTERS).items():
                fields[measure] = get_score(result)
            for target, score in result["accuracy"].items():
                fields[f"on {target}"] = score
        else:
            fields["status"] = "failed" if error else "not finished"
        records.append([fields.get(name) for name in header])
    return _format_csv(records)


def _format_csv(records: list[CsvRecord]) -> str:
    """Format `records` as CSV, escaping strings that a spreadsheet would evaluate as formulas."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for record in records:
        writer.writerow(escape_csv_formula(value) if isinstance(value, str) else value for value in record)
    return buffer.getvalue()
