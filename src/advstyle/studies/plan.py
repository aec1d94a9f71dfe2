"""Expansion of a study into jobs: data sets × rows × source domains × seeds."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import combinations
from pathlib import Path
from typing import Any

from advstyle.data.catalog import Catalog
from advstyle.data.corruptions import require_corruptible
from advstyle.data.options import DEFAULT_DATA_OPTIONS, DataOptions
from advstyle.data.split import resolve_source_names
from advstyle.datasets import generated
from advstyle.errors import InputError, make_unknown_name_error
from advstyle.models.weights import compute_weights_digest
from advstyle.runs.sweep import COMPARE, CONTROL, LEAVE_ONE_OUT, REPRODUCE, Sweep, SweepRow, Trial, remove_seed
from advstyle.settings import Settings
from advstyle.settings.resolve import apply_recipe, parse_settings
from advstyle.settings.values import parse_names
from advstyle.studies.execution import Job, SweepData
from advstyle.studies.study import Seeds, Sources, Study
from advstyle.tasks import TASKS
from advstyle.training.builder import validate_settings

_MAX_SEED_COUNT = 1000


@dataclass(frozen=True)
class SweepPlan:
    """The jobs of one sweep, ordered by seed, so that an interrupted sweep has complete paired results."""

    study: Study
    data: SweepData
    out: Path
    sweep: Sweep
    jobs: list[Job]


def plan_sweep(
    study: Study,
    data: str | Path,
    out: Path,
    overrides: dict[str, Any],
    *,
    rows: str | Sequence[str] | None = None,
    sources: Sources | None = None,
    seeds: Seeds | None = None,
    options: DataOptions = DEFAULT_DATA_OPTIONS,
    keep_weights: bool = True,
) -> SweepPlan:
    """Validate the arguments of a sweep and list its jobs. Nothing is written.

    Args:
        study: The rows and their common settings.
        data: The path or name of the data set.
        out: The sweep's directory.
        overrides: The caller's settings.
        rows: Names or patterns of the rows to run. By default, all.
        sources: Replaces `study.sources`.
        seeds: Replaces `study.seeds`.
        options: How to read the data set.
        keep_weights: Whether finished runs retain their weights.

    Returns:
        The plan.

    Raises:
        InputError: If a name or a setting is invalid, or `overrides` makes two rows identical.
    """
    selected_rows = _select_rows(study.rows, rows)
    common_settings = dict(study.settings)
    baseline = apply_recipe(common_settings, overrides, {"method": "none"})
    is_classifier = TASKS[baseline.task].is_classifier
    if study.features and not is_classifier:
        raise InputError(f"The feature analysis supports only classification, not `task={baseline.task!r}`.")
    seed_values = _parse_seeds(study.seeds if seeds is None else seeds, baseline.seed)
    sweep_data = SweepData(data, baseline.task, options)
    if len(sweep_data.catalog.domain_names) == 1 and is_classifier:
        common_settings["corruptions"] = True  # in place of target domains
        baseline = apply_recipe(common_settings, overrides, {"method": "none"})

    is_probe = baseline.objective == "probe"
    row_settings, row_records = _resolve_rows(study, selected_rows, common_settings, overrides, is_probe)
    columns_by_protocol = {
        row.protocol: _list_columns(sweep_data.catalog, row.protocol, sources or study.sources) for row in selected_rows
    }
    if is_probe:  # a run without style layers reuses the cached views of a run with them, so it goes last
        selected_rows = sorted(selected_rows, key=lambda row: row_settings[row.name].method == "none")

    jobs = []
    column_names = dict.fromkeys(name for columns in columns_by_protocol.values() for name in columns)
    for seed in seed_values:
        for column in column_names:
            if seed != seed_values[0] and study.default_source not in ("", column):
                continue
            for row in selected_rows:
                if domains := columns_by_protocol[row.protocol].get(column):
                    trial = Trial(row.name, column, seed)
                    settings = row_settings[row.name].model_copy(update={"seed": seed})
                    jobs.append(Job(trial, domains, settings, out / trial.directory, study.features, keep_weights))
    sweep = Sweep(
        title=study.title,
        data={"name": sweep_data.catalog.name, "fingerprint": None},
        settings=remove_seed(baseline.get_identity()),
        rows=row_records,
        trials=[job.trial for job in jobs],
        about=study.about,
        notes=study.notes,
        published_on=study.published_on,
        axis=study.axis,
        command=COMPARE if study.is_comparison else REPRODUCE,
    )
    return SweepPlan(study, sweep_data, out, sweep, jobs)


def iter_suite_datasets(
    study: Study, data: str | Path, datasets: str | Sequence[str] | None
) -> Iterator[tuple[str, Study, str | Path]]:
    """Split a study of several data sets into one study for each.

    Args:
        study: A study with `datasets`.
        data: The directory that contains the data sets. A missing built-in data set is downloaded into it.
        datasets: The names to run. By default, all.

    Yields:
        The name, the study and the path of each data set.

    Raises:
        InputError: If a name is not in the study.
    """
    names = parse_names(datasets or ()) or tuple(study.datasets)
    for name in names:
        if name not in study.datasets:
            raise make_unknown_name_error("data set", name, study.datasets)
    directory = Path(data).expanduser()
    for name in names:
        candidates = (directory / f"{name}{suffix}" for suffix in ("", ".parquet", ".csv"))
        path = next(filter(Path.exists, candidates), None)
        if path is None and name in generated.BUILDERS:
            path = directory / name
            generated.build_dataset(name, path)
        dataset = study.datasets[name]
        settings = study.settings | dataset.settings
        yield name, replace(study, settings=settings, default_source=dataset.source, datasets={}), path or name


def _select_rows(rows: list[SweepRow], requested: str | Sequence[str] | None) -> list[SweepRow]:
    def matches_pattern(row: SweepRow, pattern: str) -> bool:
        return row.name == pattern or fnmatchcase(row.name.lower(), pattern.lower())

    patterns = parse_names(requested or ()) or ("*",)
    for pattern in patterns:
        if not any(matches_pattern(row, pattern) for row in rows):
            raise make_unknown_name_error("row", pattern, (row.name for row in rows))
    return [row for row in rows if any(matches_pattern(row, pattern) for pattern in patterns)]


def _resolve_rows(
    study: Study, rows: list[SweepRow], common_settings: dict[str, Any], overrides: dict[str, Any], is_probe: bool
) -> tuple[dict[str, Settings], list[SweepRow]]:
    """Return the validated settings of each row by name, and the rows as `sweep.json` stores them."""
    get_weights_digest = functools.cache(compute_weights_digest)
    row_settings = {}
    records = []
    for row in rows:
        if study.is_comparison and is_probe and row.role == CONTROL:
            row = replace(row, settings={"method": "none"})  # the probe already applies strong augmentation
        layers = (overrides, row.settings) if study.is_comparison else (row.settings, overrides)
        settings = apply_recipe(common_settings, *layers)
        validate_settings(settings)
        if settings.corruptions:
            require_corruptible(settings)
        actual = remove_seed(settings.get_identity())
        departures = {}
        if not study.is_comparison:
            specified = remove_seed(apply_recipe(study.settings, row.settings).get_identity())
            departures = {name: [specified[name], value] for name, value in actual.items() if value != specified[name]}
        digest = get_weights_digest(settings.backbone, settings.weights)
        row_settings[row.name] = settings
        records.append(replace(row, settings=actual, departures=departures, weights_sha256=digest))
    _require_distinct_rows(records)
    return row_settings, records


def _require_distinct_rows(rows: list[SweepRow]) -> None:
    """Reject rows that the study distinguishes, but that the caller's settings make identical."""
    for first, second in combinations(rows, 2):
        is_identical = first.settings == second.settings and first.protocol == second.protocol
        if is_identical and first.departures != second.departures:
            raise InputError(
                f"These settings make the rows {first.name} and {second.name} the same. "
                "Omit the setting that distinguishes them, or select one with `rows`."
            )


def _list_columns(catalog: Catalog, protocol: str, sources: Sources | None) -> dict[str, list[str]]:
    """Map the name of each column of the results table to its source domains.

    Under leave-one-out, `sources` names the domains to leave out. By default, each domain is one column.
    """
    trainable_domains = catalog.trainable_domains
    if not trainable_domains:
        raise InputError(f"{catalog.name} has no training images.")
    if not isinstance(sources, list | tuple):
        entries: Sequence[object] = [] if sources is None else [sources]
    else:
        entries = sources
    groups = [group for entry in entries for group in _parse_domain_groups(catalog, entry)]
    if protocol != LEAVE_ONE_OUT:
        groups = groups or [[name] for name in trainable_domains]
        return {"+".join(group): group for group in groups}

    groups = groups or [[name] for name in catalog.domain_names if trainable_domains != [name]]
    columns = {"+".join(group): [name for name in trainable_domains if name not in group] for group in groups}
    if not columns or not all(columns.values()):
        raise InputError(
            "Leave-one-out leaves no domain to train on. Use `protocol='single-source'`, or other `sources`."
        )
    return columns


def _parse_domain_groups(catalog: Catalog, entry: object) -> list[list[str]]:
    """Parse a list as one group, and a string as comma-separated groups of the form `a+b`."""

    def split_names(text: str, separator: str) -> list[str]:
        return [text] if text in catalog.domain_names else [part.strip() for part in text.split(separator)]

    if isinstance(entry, list | tuple):
        return [resolve_source_names(catalog, [str(name) for name in entry])]
    return [resolve_source_names(catalog, split_names(group, "+")) for group in split_names(str(entry), ",")]


def _parse_seeds(seeds: Seeds, first_seed: int) -> list[int]:
    """Return the distinct seeds. A count starts at `first_seed`."""
    values: Sequence[object] = ()
    if isinstance(seeds, str) and "," in seeds:
        values = parse_names(seeds)
    elif isinstance(seeds, Sequence) and not isinstance(seeds, str):
        values = seeds
    elif str(seeds).strip().isdecimal():
        values = range(first_seed, first_seed + min(int(seeds), _MAX_SEED_COUNT + 1))
    if not 1 <= len(values) <= _MAX_SEED_COUNT:
        raise InputError(f"`seeds={seeds!r}` must be a count from 1 to {_MAX_SEED_COUNT}, or a list such as 3,4,5.")
    return list(dict.fromkeys(parse_settings({"seed": value})["seed"] for value in values))
