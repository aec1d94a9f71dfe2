"""Rewrite the docs' measured tables from the results saved here: `python -m results.tables`.

A table stands between `<!-- results/NAME -->` and `<!-- end -->`. A key of `FORMS` after the name gives another
table than the main one.
"""

import re
from collections.abc import Callable
from pathlib import Path

from advstyle.files import write_text
from advstyle.reporting.report import SuiteReport, main_table
from advstyle.reporting.results import get_pooled_score, get_source_score, load_results
from advstyle.reporting.tables import build_distance_tables, estimate_row_mean, format_mean_std
from advstyle.runs.sweep import SweepRow
from advstyle.table import Table
from results import summaries

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"(<!-- (results/\S+) ?(\w*) -->)\n.*?<!-- end -->", re.DOTALL)


def distances(folder: Path) -> str:
    return next(build_distance_tables(load_results(folder))).to_markdown()


def groups(folder: Path) -> str:
    """A line for each group, whose rows are named `GROUP-COLUMN`: unseen accuracy, then the source's in brackets."""
    results = load_results(folder)

    def cell(row: SweepRow) -> str:
        unseen, source = (
            format_mean_std(estimate_row_mean(results, row, results.list_columns([row]), m))
            for m in (get_pooled_score, get_source_score)
        )
        return f"{unseen} ({source})"

    sets = results.group_rows()
    header = ["Loop", *(row.name.removeprefix(f"{row.group}-") for row in sets[0])]
    return Table("", header, [[rows[0].group, *map(cell, rows)] for rows in sets]).to_markdown()


def suite(name: str) -> Callable[[Path], str]:
    return lambda folder: SuiteReport.from_directory(folder).build_tables()[name].to_markdown()


FORMS = {
    "": main_table,
    "distances": distances,
    "groups": groups,
    **{name: suite(name) for name in ("usual", "others", "source")},
    **{
        name: getattr(summaries, name)
        for name in ("one_line", "cracks", "frozen_norm", "yolo", "gains", "safety", "alarms")
    },
}


def refreshed(page: Path) -> str:
    def block(found: re.Match[str]) -> str:
        return f"{found[1]}\n{FORMS[found[3]](ROOT / found[2])}\n<!-- end -->"

    return _BLOCK.sub(block, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        write_text(page, refreshed(page))
