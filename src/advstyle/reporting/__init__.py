"""Build tables, plots and verdicts from saved results. No module here imports PyTorch.

`report.write_report` is the entry point. `results` loads a sweep, `estimates` compares its methods, and `shipping`
selects a run. `scores`, `tables`, `diagnostics` and `plots` present them, and `page` renders the HTML.
"""

from advstyle.reporting.report import Report, main_table

__all__ = ["Report", "main_table"]
