"""Study definitions: the rows of settings to compare, from a YAML file or from method names."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, ValidationError, model_validator

from advstyle.errors import InputError, make_unknown_name_error
from advstyle.runs.sweep import COMPARE_TITLE, DEFAULT_ROLES, PROTOCOLS, SINGLE_SOURCE, SweepRow
from advstyle.settings.resolve import parse_settings
from advstyle.settings.values import normalize_keys, parse_scalar, read_yaml
from advstyle.table import Table

Sources = str | Sequence[str | Sequence[str]]
"""Domain names. A nested list, or `a+b`, is a group of domains."""
Seeds = int | str | Sequence[int]
"""A seed count, or the seeds as a list or a comma-separated string."""

_BUILTIN_DIRECTORY = Path(__file__).with_name("builtin")
_BASELINE_ROWS = {"plain": {"method": "none", "objective": "plain"}, "strong": {"method": "none", "objective": "views"}}
_ALTERNATIVE_ROW_NAMES = ("dinov2-probe", "clip-probe", "clip-zero-shot")  # defined in the study `real-shifts`
_PROTOCOL_ALIASES = {"leave-one-domain-out": "leave-one-out", "single": "single-source"}
_MAPPING_EXPECTED = "Write it as `name: value` lines"


class _FileSection(BaseModel):
    """A mapping in a study file. Keys are case-insensitive, and a null value is treated as absent."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, content: object) -> dict[str, Any]:
        if not isinstance(content, dict | None):
            raise InputError(f"{_MAPPING_EXPECTED}.")
        entries = normalize_keys(content or {}, cls.model_fields, "key")
        return {key: value for key, value in entries.items() if value is not None}


class _RowSection(_FileSection):
    settings: dict[Any, Any] = {}
    protocol: str = ""
    group: str = ""
    role: Literal["baseline", "control", ""] = ""
    x: FiniteFloat | None = None
    published: dict[str, str] = {}


class SuiteDataset(_FileSection):
    """One data set of a study that has several."""

    source: str = ""  # the default source domain
    settings: Annotated[dict[Any, Any], AfterValidator(parse_settings)] = {}


class _StudyFile(_FileSection):
    datasets: dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], SuiteDataset] = {}
    rows: dict[str, _RowSection] = {}
    title: str = ""
    about: str = ""
    notes: list[str] | str = []
    published_on: str = ""
    axis: str = ""
    recipe: str = "paper"
    task: str | None = None
    settings: dict[Any, Any] = {}
    protocol: str = SINGLE_SOURCE
    sources: list[str | list[str]] | str = []
    seeds: list[int] | int | str = 3
    features: bool = False


@dataclass
class Study:
    """A set of rows to train and compare. docs/studies.md describes the fields that a study file sets.

    Attributes:
        rows: Each row's `settings` are only those that differ from the study's `settings`.
        features: Whether each run also writes `features.json`.
        is_comparison: Whether the study comes from `compare`. A row's settings then override the caller's.
        datasets: The data sets of a suite, which runs one sweep on each.
        default_source: If set, the other source domains are trained with the first seed only.
    """

    title: str
    rows: list[SweepRow]
    settings: dict[str, Any] = field(default_factory=dict)
    sources: Sources = ()
    seeds: Seeds = 3
    features: bool = False
    about: str = ""
    notes: list[str] = field(default_factory=list)
    published_on: str = ""
    axis: str = ""
    is_comparison: bool = False
    datasets: dict[str, SuiteDataset] = field(default_factory=dict)
    default_source: str = ""


def make_methods_study(methods: Sequence[str], protocol: str) -> Study:
    """Create the study of `compare`, with one row for each of `methods` under `protocol`."""
    names = dict.fromkeys(name if ":" in name else name.lower() for name in methods)  # import paths keep their case
    alternatives = {
        row.name: row.settings for row in load_study("real-shifts").rows if row.name in _ALTERNATIVE_ROW_NAMES
    }
    predefined_rows = _BASELINE_ROWS | alternatives
    protocol = _parse_protocol(protocol)
    rows = [
        SweepRow(name, dict(predefined_rows.get(name, {"method": name})), protocol, role=DEFAULT_ROLES.get(name, ""))
        for name in names
    ]
    return Study(COMPARE_TITLE, rows, is_comparison=True)


def list_builtin_studies() -> list[str]:
    """Return the names of the built-in studies."""
    return sorted(path.stem for path in _BUILTIN_DIRECTORY.glob("*.yaml"))


def load_study(study: str | Path) -> Study:
    """Load a study.

    Args:
        study: The name of a built-in study, or the path of a YAML file.

    Returns:
        The validated study.

    Raises:
        InputError: If there is no such study, or its file is invalid.
    """
    name = str(study).lower()
    path = Path(study).expanduser()
    if name in list_builtin_studies():
        path = _BUILTIN_DIRECTORY / f"{name}.yaml"
    elif not path.suffix and not path.is_file():
        raise make_unknown_name_error("study", str(study), list_builtin_studies())
    content = read_yaml(path)
    try:
        return _build_study(path.stem, _StudyFile.model_validate(content))
    except ValidationError as error:
        raise InputError(f"{path.name}: {_format_validation_error(error)}") from None
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None


def _format_validation_error(error: ValidationError) -> str:
    details = error.errors()[0]
    location = " → ".join(str(part) for part in details["loc"] if "[" not in str(part))
    message = details["msg"].removeprefix("Value error, ").replace("Input", "It").rstrip(".")
    if details["type"] == "dict_type":
        message = _MAPPING_EXPECTED
    return f"{location}: {message}." if location else f"{message}."


def _build_study(name: str, file: _StudyFile) -> Study:
    if not file.rows:
        raise InputError("A study needs 'rows': a mapping from each row's name to its 'settings'.")
    if len({row_name.casefold() for row_name in file.rows}) < len(file.rows):
        raise InputError("Two rows have names that differ only in letter case. Rename one.")
    rows = [_build_row(row_name, section, file.protocol) for row_name, section in file.rows.items()]
    recipe_and_task = parse_settings(file.model_dump(include={"recipe", "task"}, exclude_none=True))
    return Study(
        title=file.title.strip() or name,
        rows=rows,
        settings=recipe_and_task | parse_settings(file.settings),
        datasets=file.datasets,
        notes=[file.notes] if isinstance(file.notes, str) else file.notes,
        **file.model_dump(include={"sources", "seeds", "features", "about", "published_on", "axis"}),
    )


def _build_row(name: str, section: _RowSection, default_protocol: str) -> SweepRow:
    settings = parse_settings(section.settings)
    if forbidden_names := settings.keys() & {"seed", "split_seed", "task"}:
        raise InputError(f"The row {name} sets {min(forbidden_names)}, which must be equal in all rows.")
    published: dict[str, Any] = {key: _parse_published_value(text) for key, text in section.published.items()}
    protocol = _parse_protocol(section.protocol or default_protocol)
    role = section.role or DEFAULT_ROLES.get(name, "")
    return SweepRow(name, settings, protocol, section.group, section.x, published, role=role)


def _parse_protocol(name: object) -> str:
    protocol = str(name).strip().lower().replace("_", "-")
    protocol = _PROTOCOL_ALIASES.get(protocol, protocol)
    if protocol not in PROTOCOLS:
        raise make_unknown_name_error("protocol", name, PROTOCOLS)
    return protocol


def _parse_published_value(text: str) -> float | str:
    """Convert `text` to a number only if that preserves its formatting, so "54.30" stays a string."""
    value = parse_scalar(text)
    return value if isinstance(value, int | float) and str(value) == text else text


def format_study_list() -> str:
    """Format the name, title and row count of each built-in study."""
    studies = {name: load_study(name) for name in list_builtin_studies()}
    return _format_columns({name: f"{study.title} ({len(study.rows)} rows)" for name, study in studies.items()})


def format_row_list(name: str | Path) -> str:
    """Format the common settings and the rows of the study that `load_study` finds for `name`."""
    study = load_study(name)
    common_settings = {**study.settings, "seeds": study.seeds}
    if study.sources:
        common_settings["sources"] = study.sources
    row_descriptions = {}
    for row in study.rows:
        protocol = {} if row.protocol == SINGLE_SOURCE else {"protocol": row.protocol}
        row_descriptions[row.name] = _format_settings({**protocol, **row.settings})
    sections = [
        study.title,
        study.about,
        f"All rows: {_format_settings(common_settings)}\n",
        _format_columns(row_descriptions),
    ]
    return "\n".join(filter(None, sections))


def _format_settings(settings: dict[str, Any]) -> str:
    return " ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()
    )


def _format_columns(descriptions: dict[str, str]) -> str:
    first_line, *other_lines = map(list, descriptions.items())
    return Table("", first_line, other_lines, names=2).to_text(rules=False)
