"""Log output and progress bars. Both go to standard error, which leaves standard output to results.

Modules log through `logging.getLogger(__name__)`. To quiet the package, raise the level of the `advstyle` logger.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

PACKAGE_LOGGER = logging.getLogger("advstyle")
_PROGRESS_LOG_INTERVAL_SECONDS = 20


class StderrHandler(logging.Handler):
    """Prints records to the current `sys.stderr`, unless a handler of the application's root logger does."""

    def __init__(self) -> None:
        super().__init__()
        self.format_text: Callable[[str], str] = str  # the command replaces it to show keywords as flags

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record`, with a prefix if it is a warning."""
        root_streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if sys.stderr in root_streams or sys.stdout in root_streams:
            return
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + self.format_text(self.format(record)), file=sys.stderr, flush=True)


STDERR_HANDLER = StderrHandler()


def configure_logging() -> None:
    """Show the package's messages by default. A level that the application has already set is kept."""
    PACKAGE_LOGGER.addHandler(STDERR_HANDLER)
    if PACKAGE_LOGGER.level == logging.NOTSET:
        PACKAGE_LOGGER.setLevel(logging.INFO)


@contextmanager
def suppress_logging(enabled: bool = True) -> Iterator[None]:
    """Hide the package's messages, warnings and progress bars within the block, if `enabled`."""
    previous_level = PACKAGE_LOGGER.level
    if enabled:
        PACKAGE_LOGGER.setLevel(logging.ERROR)
    try:
        yield
    finally:
        PACKAGE_LOGGER.setLevel(previous_level)


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded to seconds, minutes or hours, with the unit."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


@contextmanager
def track_progress(title: str, total: int | None, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Show a progress bar on a terminal, or else log a line every 20 seconds.

    Args:
        title: The text before the bar.
        total: The number of items, if known.
        completed: The number of items that are already done.

    Yields:
        `advance(count=1, status=None)`, to call after each `count` items. The remaining time is estimated from
        its first call on, which excludes any warm-up.
    """
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    shows_bar = console.is_terminal and PACKAGE_LOGGER.isEnabledFor(logging.INFO)
    columns: tuple[Any, ...] = (*Progress.get_default_columns(), MofNCompleteColumn(), "{task.fields[status]}")
    with Progress(*columns, console=console, transient=True, disable=not shows_bar, redirect_stdout=False) as bar:
        task_id = bar.add_task(escape(title), total=total, completed=completed, status="")
        last_log_time = monotonic()
        last_status = ""
        first_update: tuple[float, int] | None = None

        def advance(count: int = 1, status: str | None = None) -> None:
            nonlocal completed, last_log_time, last_status, first_update
            now = monotonic()
            completed += count
            first_update = first_update or (now, completed)
            last_status = status or last_status
            bar.update(task_id, completed=completed, status=escape(last_status))
            if shows_bar or now - last_log_time <= _PROGRESS_LOG_INTERVAL_SECONDS:
                return
            last_log_time = now
            line = f"{title}: {completed}/{total or '?'} {last_status}".rstrip()
            first_time, first_completed = first_update
            if total and first_completed < completed < total:
                seconds_per_item = (now - first_time) / (completed - first_completed)
                line += f", about {format_duration(seconds_per_item * (total - completed))} left"
            PACKAGE_LOGGER.info(line)

        yield advance
