"""The `advstyle` command. Each subcommand is a thin wrapper around the Python function of the same name.

Those functions are imported only when they run, which keeps `--help` quick.
"""

import functools
import io
import sys
from collections.abc import Callable
from typing import Any

import typer

from advstyle import __version__
from advstyle.cli import commands
from advstyle.cli.flags import format_keywords_as_flags
from advstyle.console import STDERR_HANDLER
from advstyle.errors import AdvStyleError
from advstyle.runtime import configure_allocator, configure_garbage_collector, is_out_of_memory

COMMANDS_BY_PANEL: dict[str, list[Callable[..., None]]] = {
    "Start": [commands.demo, commands.check, commands.train],
    "Compare": [commands.compare, commands.reproduce, commands.report],
    "Use a trained model": [commands.evaluate, commands.predict, commands.drift, commands.adapt, commands.export],
}


def _print_version(requested: bool) -> None:
    if requested:
        print(f"advstyle {__version__}")
        raise typer.Exit


def _configure_messages(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Show the version."),
) -> None:
    """Make a vision model survive a change of domain, by adversarial style augmentation."""
    group: Any = context.command
    options = group.commands[context.invoked_subcommand].params
    flags = {flag[2:].replace("-", "_") for option in options for flag in option.opts if flag.startswith("--")}
    STDERR_HANDLER.format_text = functools.partial(format_keywords_as_flags, flags=flags)


def build_app() -> typer.Typer:
    """Return the Typer application with all subcommands."""
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, callback=_configure_messages
    )
    for panel, functions in COMMANDS_BY_PANEL.items():
        for function in functions:
            app.command(rich_help_panel=panel)(function)
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run the command with `arguments`, or with `sys.argv`. Bad input exits with one message and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape characters that the locale cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments is None:  # not called from a user's program, so process-wide changes are safe
        configure_allocator()
        configure_garbage_collector()
    try:
        build_app()(arguments, prog_name="advstyle")
    except (AdvStyleError, OSError) as error:
        sys.exit(f"Error: {STDERR_HANDLER.format_text(str(error))}")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit("Error: Ran out of memory. Free some, or give a smaller --batch-size or --image-size.")
    finally:
        STDERR_HANDLER.format_text = str
