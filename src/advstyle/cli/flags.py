"""Arguments that several commands share, and a flag for each setting."""

import ast
import inspect
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from advstyle.data.options import DataOptions
from advstyle.settings.base import MACHINE_GROUP, get_all_fields
from advstyle.settings.classification import get_default_recipe

Data = Annotated[str, typer.Argument(help="A directory, a CSV or TSV list, a parquet file, or pacs.")]
Run = Annotated[Path, typer.Argument(help="The directory of a finished run.")]
Config = Annotated[Path | None, typer.Option(help="A YAML file of settings. Flags win over it.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.", rich_help_panel=MACHINE_GROUP)]
Precision = Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.", rich_help_panel=MACHINE_GROUP)]
Intensity = Annotated[
    tuple[float, float] | None,
    typer.Option(help="The window for images of more than 8 bits, in place of the run's.", metavar="BLACK WHITE"),
]
Recall = Annotated[
    list[str] | None,
    typer.Option(
        help="A class's recall to reach, such as defect=0.95. The threshold is picked on the run's source validation.",
        metavar="CLASS=FRACTION",
        show_default="the run's own rule",
    ),
]

COMMON = ("task", "recipe", "backbone", "image_size", "steps", "recall")
_COMMON_PANEL = "Common settings"
_METAVARS = {"recall": "CLASS=FRACTION", "image_size": "SIZE"}


def with_data_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Replace the `**options` parameter of `command` with one flag for each field of `DataOptions`."""
    flags = {
        option.name: Annotated[
            str | None,
            typer.Option(
                help=option.metadata["help"],
                rich_help_panel="Reading the data",
                metavar="DIRECTORY" if option.name == "split_lists" else "NAME",
            ),
        ]
        for option in fields(DataOptions)
    }
    return _add_flags(command, flags)


def _get_value_type(annotation: Any) -> Any:
    """Return `annotation` without `| None` and without `Annotated` metadata."""
    if type(None) in get_args(annotation):
        annotation = get_args(annotation)[0]
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _format_default(value: Any) -> str | bool:
    if isinstance(value, tuple):
        return str(value[0]) if isinstance(value[0], int) else ",".join(value)
    if isinstance(value, dict):
        return ",".join(f"{name}={option}" for name, option in value.items()) or False
    if isinstance(value, bool):
        return str(value).lower()
    return False if value is None else str(value)


def with_settings[Command: Callable[..., Any]](
    *, without: tuple[str, ...] = (), defaults: bool = True
) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `**settings` parameter with one flag for each setting.

    Args:
        without: The settings that get no flag.
        defaults: Whether `--help` shows the values of the default recipe. An absent flag is always passed as None.
    """

    def add_setting_flags(command: Command) -> Command:
        flags = {}
        recipe_defaults = get_default_recipe({})
        for name, field in get_all_fields().items():
            if name in without:
                continue
            value_type = _get_value_type(field.annotation)
            choices = f" One of {', '.join(get_args(value_type))}." if get_origin(value_type) is Literal else ""
            option = typer.Option(
                help=field.description + choices,
                rich_help_panel=_COMMON_PANEL if name in COMMON else field.json_schema_extra["group"],
                metavar=_METAVARS.get(name, "N" if value_type in (int, float) else None),
                show_default=_format_default(recipe_defaults.get(name, field.default)) if defaults else False,
            )
            flag_type: Any = {bool: bool, dict: list[str]}.get(get_origin(value_type) or value_type, str)
            flags[name] = Annotated[flag_type | None, option]
        return _add_flags(command, flags)

    return add_setting_flags


def _add_flags[Command: Callable[..., Any]](command: Command, flags: dict[str, Any]) -> Command:
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    signature = inspect.signature(command)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    parameters += [inspect.Parameter(name, keyword_only, default=None, annotation=flag) for name, flag in flags.items()]
    # `--help` orders its panels by their first parameter, so the common settings come first.
    parameters.sort(key=lambda item: (item.kind, item.kind == keyword_only and item.name not in COMMON))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def format_keywords_as_flags(message: str, flags: Collection[str]) -> str:
    """Rewrite the Python keywords in a message as the equivalent command-line flags.

    Messages name a parameter in backticks: `lr=0.1` becomes `--lr 0.1`, and `tiles=False` becomes `--no-tiles`.

    Args:
        message: An error or log message.
        flags: The names of the command's options, such as "batch_size". Other text in backticks is unchanged.
    """

    def format_flag(match: re.Match[str]) -> str:
        name, literal = match.groups()
        if name not in flags:
            return match[0]
        flag = name.replace("_", "-")
        if literal in (None, "True"):
            return f"--{flag}"
        if literal == "False":
            return f"--no-{flag}"
        try:
            value = ast.literal_eval(literal)
        except (ValueError, SyntaxError):  # a placeholder, as in `source=NAME`
            return f"--{flag} {literal}"
        return f"--{flag} {_format_flag_value(name, value)}"

    return re.sub(r"`([a-z_]+)(?:=([^`]+))?`", format_flag, message)


def _format_flag_value(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return shlex.quote(",".join(f"{key}={item}" for key, item in value.items()))
    if isinstance(value, list | tuple):
        separator = {"image_size": "x", "intensity": " "}.get(name, ",")
        return separator.join(shlex.quote(str(item)) for item in value)
    return shlex.quote(str(value))
