"""Parses values as users write them in flags, YAML files and Python, and defines the pydantic types of settings."""

import contextlib
import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, Field

from advstyle.errors import InputError, make_unknown_name_error

MAX_YAML_BYTES = 64 * 1024
MAX_YAML_DEPTH = 16
_LITERALS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "none"), None),
}


def parse_names(value: Any) -> tuple[str, ...]:
    """Return the names in a list, or in a comma-separated string."""
    names = value.split(",") if isinstance(value, str) else value
    return tuple(name for name in map(str.strip, names) if name)


def parse_pairs(text: str) -> dict[str, Any]:
    """Parse `name=value,name=value`. A value may contain commas, as in `partition=a,b,time=60`."""
    parts = re.split(r",(?=\s*[\w-]+\s*=)", text.strip(", "))
    pairs = (part.split("=", 1) for part in parts if part)
    return {name.strip(): parse_scalar(value) for name, value in pairs}


def parse_scalar(value: Any) -> Any:
    """Convert a string to the number, boolean or None that it spells. Other strings are only stripped.

    Raises:
        ValueError: If `value` is an infinite or NaN number.
    """
    if value is None or isinstance(value, int):
        return value
    if not isinstance(value, str):
        if not math.isfinite(value):
            raise ValueError("a finite number")
        return float(value)
    text = value.strip()
    if text.lower() in _LITERALS:
        return _LITERALS[text.lower()]
    with contextlib.suppress(ValueError):
        return int(text)
    with contextlib.suppress(ValueError):
        return parse_scalar(float(text))
    return text


def normalize_keys(values: Mapping[Any, Any], valid_names: Collection[str], category: str) -> dict[str, Any]:
    """Return `values` with each key in lowercase and with underscores as separators.

    Raises:
        InputError: If a key is not in `valid_names`, or occurs twice. `category` names the keys in the message.
    """
    normalized: dict[str, Any] = {}
    for key, value in values.items():
        name = re.sub(r"[-\s]+", "_", str(key).strip().lower())
        if name not in valid_names:
            raise make_unknown_name_error(category, key, valid_names)
        if name in normalized:
            raise InputError(f"The {category} {name} is given twice.")
        normalized[name] = value
    return normalized


def _make_validator(parse: Any, expected: str) -> BeforeValidator:
    """Return a pydantic validator that calls `parse`, and reports any failure as "expected `expected`"."""

    def validate_value(value: Any) -> Any:
        try:
            return parse(value)
        except (ValueError, TypeError, OverflowError):
            raise ValueError(expected) from None

    return BeforeValidator(validate_value)


def _parse_number(value: Any) -> int | float:
    number = parse_scalar(value)
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(value)
    return number


def _parse_size(value: Any) -> tuple[Any, Any]:
    sides = value if isinstance(value, list | tuple) else re.split("[xX×]", str(value))
    height, width = [*sides, *sides] if len(sides) == 1 else sides
    return _parse_number(height), _parse_number(width)


def _parse_options(value: Any) -> dict[str, Any]:
    if isinstance(value, list) and all(isinstance(part, str) for part in value):  # a repeated flag
        value = ",".join(value)
    if isinstance(value, str):
        return parse_pairs(value)
    return {str(name): parse_scalar(option) for name, option in dict(value or {}).items()}


def _parse_recall(value: Any) -> dict[str, Any]:
    """Split each `CLASS=FRACTION` at its last `=`, because a class name can contain `,` and `=`."""
    entries = [value] if isinstance(value, str) else value
    if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
        value = dict(entry.rstrip(", ").rsplit("=", 1) for entry in entries if entry)
    return _parse_options(value)


def _normalize_case(name: str) -> str:
    is_import_path = re.search(r":\D", name)  # `module:Class`, but not `cuda:0`
    return name if is_import_path else name.lower()


lowercase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Text = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Name = Annotated[str, AfterValidator(_normalize_case)]
Boolean = Annotated[bool, _make_validator(parse_scalar, "true or false")]
Integer = Annotated[int, _make_validator(_parse_number, "an integer")]
Float = Annotated[float, _make_validator(_parse_number, "a finite number with a decimal point, such as 0.001")]
NameList = Annotated[tuple[str, ...], _make_validator(parse_names, "a list of names")]
Options = Annotated[dict[str, Any], _make_validator(_parse_options, "name=value pairs")]
RecallTarget = Annotated[dict[str, Any], _make_validator(_parse_recall, "CLASS=FRACTION, such as defect=0.95")]
_Side = Annotated[int, Field(ge=8, le=8192)]
ImageSize = Annotated[tuple[_Side, _Side], _make_validator(_parse_size, "a size such as 224 or 256x128")]


class _StringLoader(yaml.SafeLoader):
    """Loads every scalar except null as a string. YAML would convert names such as 1.000 and 0100 to numbers."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [resolver for resolver in resolvers if resolver[0].endswith(":null")]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_yaml(path: str | Path) -> dict[str, Any]:
    """Return the mapping in a YAML or JSON file, with numbers and booleans left as strings.

    Raises:
        InputError: If the file is unreadable, is not a mapping, exceeds `MAX_YAML_BYTES` or `MAX_YAML_DEPTH`, or has
            an alias or a duplicate key.
    """
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
        if len(content) > MAX_YAML_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_YAML_BYTES // 1024} KiB for a settings file.")
        _validate_yaml_structure(content, path)
        values = yaml.load(content, _StringLoader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must contain `name: value` lines, such as `epochs: 10`.")
    return values or {}


def _validate_yaml_structure(content: bytes, path: Path) -> None:
    """Reject aliases and deep nesting, which can exhaust memory, and duplicate keys, which PyYAML drops silently."""
    stack: list[list[str | None] | None] = []  # per open mapping, its alternating keys and values; None for a list
    event: Any
    for event in yaml.parse(content):
        location = f"{path}, line {event.start_mark.line + 1}"
        if isinstance(event, yaml.AliasEvent):
            raise InputError(f"{location}: aliases (*name) are not supported. Write the value out.")
        siblings = stack[-1] if stack else None
        if isinstance(event, yaml.NodeEvent) and siblings is not None:
            text = getattr(event, "value", None)
            is_key = len(siblings) % 2 == 0
            if is_key and text in siblings[::2]:
                raise InputError(f"{location}: {text!r} is given twice.")
            siblings.append(text)
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append([] if isinstance(event, yaml.MappingStartEvent) else None)
        elif isinstance(event, yaml.CollectionEndEvent):
            stack.pop()
        if len(stack) > MAX_YAML_DEPTH:
            raise InputError(f"{location}: nested more than {MAX_YAML_DEPTH} deep.")
