"""`advstyle check`: the contents and the problems of a data set."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from advstyle.data.catalog import Catalog
from advstyle.data.findings import Finding, format_count
from advstyle.data.options import DataOptions
from advstyle.data.scan import scan_catalog
from advstyle.data.split import describe_groups
from advstyle.data.validation import describe_sizes, describe_windows, validate_dataset
from advstyle.data_pipeline import load_catalog
from advstyle.errors import InputError
from advstyle.settings import resolve_settings
from advstyle.table import Table
from advstyle.tasks.base import TASKS, ClassCounts

logger = logging.getLogger(__name__)

_MAX_CLASS_ROWS = 400
_MAX_WARNING_CASES = 20
_MAX_ERROR_CASES = 1000


@dataclass(frozen=True, repr=False)
class CheckReport:
    """The result of `check`. It prints as a table of image counts by class and domain, followed by the findings.

    Attributes:
        catalog: The images and labels.
        findings: The problems, each with all of its cases.
        task: The name of the task.
        images: Paragraphs on the image sizes and intensity windows.
    """

    catalog: Catalog
    findings: list[Finding]
    task: str = "classification"
    images: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        """Whether `train` accepts the data."""
        return not any(finding.fatal for finding in self.findings)

    def __repr__(self) -> str:
        catalog = self.catalog
        task_class = TASKS[self.task]
        totals = {
            "image": len(catalog),
            "domain": len(catalog.domain_names),
            task_class.label_noun: len(catalog.classes),
        }
        title = f"{catalog.name}: {', '.join(format_count(count, noun) for noun, count in totals.items())}"
        if catalog.groups:
            title += f"\n{describe_groups(catalog.groups)}"
        errors = [f"Error: {finding.format_lines(_MAX_ERROR_CASES)}" for finding in self.findings if finding.fatal]
        warnings = [
            f"Warning: {finding.format_lines(_MAX_WARNING_CASES)}" for finding in self.findings if not finding.fatal
        ]
        if errors:
            summary = "Training would refuse this data."
        else:
            summary = "The data can be trained on." if warnings else "No problems found."
        table = _format_count_table(catalog, task_class.count_classes(catalog))
        return "\n\n".join([title, table, *self.images, *errors, *warnings, summary])


def check(
    data: str | Path,
    *,
    task: str | None = None,
    sheet: str | Path | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> CheckReport:
    """Read every image of `data` and report what is wrong. No file of the data is changed.

    Args:
        data: A data set in any form that `train` reads.
        task: "classification", "reid" or "segmentation".
        sheet: A PNG file to write, with sample images as the model receives them, clean and augmented.
        config: A YAML file of settings.
        **settings: Options for reading the data: `split_lists`, `path_column`, `label_column`, `domain_column`,
            `split_column` and `group`. With `sheet`, also the settings of `train`, such as `image_size`.

    Returns:
        The report.

    Raises:
        InputError: If an argument is invalid, or `data` matches no layout.
    """
    options = DataOptions.pop_from(settings)
    if sheet is None:
        for name, value in settings.items():
            if value is not None:
                raise InputError(f"`{name}={value!r}` applies only with `sheet`.")
    resolved = resolve_settings(config, task=task, **settings)
    catalog = load_catalog(data, resolved.task, options)
    catalog = scan_catalog(replace(catalog, allows_reduced_decode=sheet is None))

    sections = {
        "Width × height:": describe_sizes(catalog, catalog.scan),
        "Intensity:": describe_windows(catalog, catalog.scan),
    }
    paragraphs = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
    findings = validate_dataset(catalog, TASKS[resolved.task].validate_labels(catalog))
    report = CheckReport(catalog, findings, resolved.task, paragraphs)

    if sheet is not None and report.ok:
        from advstyle.training.contact_sheet import write_sheet  # imports PyTorch

        write_sheet(Path(sheet).expanduser(), catalog, resolved)
    elif sheet is not None:
        logger.info("No sheet is written while the data has errors.")
    return report


def _format_count_table(catalog: Catalog, counts: ClassCounts) -> str:
    def format_row(title: str, domain_counts: np.ndarray) -> list[str]:
        return [title, *(f"{count:,}" for count in (*domain_counts, domain_counts.sum()))]

    def count_by_domain(domains: np.ndarray) -> np.ndarray:
        return np.bincount(domains, minlength=len(catalog.domain_names))

    rows = list(map(format_row, counts.names[:_MAX_CLASS_ROWS], counts.by_domain))
    omitted_counts = counts.by_domain[_MAX_CLASS_ROWS:]
    if len(omitted_counts):
        rows.append(format_row(f"({len(omitted_counts):,} more)", omitted_counts.sum(axis=0)))
    footer = [format_row(counts.total, count_by_domain(catalog.domain))]
    if (catalog.split != "").any():
        for split in ("train", "val", "test", "query", "gallery", ""):
            domains = catalog.domain[catalog.split == split]
            if len(domains):
                footer.append(format_row(f"  {split or 'no split'}", count_by_domain(domains)))
    return Table("", [counts.heading, *catalog.domain_names, "total"], rows, footer=footer).to_text()
