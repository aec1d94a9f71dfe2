"""The parquet layout of Hugging Face datasets: one file or a directory of shards, with embedded or linked images."""

import json
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from advstyle.data.catalog import Catalog
from advstyle.data.options import DataOptions
from advstyle.data.walk import walk_directory
from advstyle.datasets import roles
from advstyle.datasets.layout import (
    FILLER_WORDS,
    LAYOUTS,
    Layout,
    find_split,
    get_significant_tokens,
    parse_split,
    parse_split_name,
)
from advstyle.datasets.locate import PathResolver
from advstyle.datasets.manifest import infer_domains
from advstyle.datasets.roles import read_labels
from advstyle.datasets.table import (
    DEFAULT_ALIASES,
    PATH_ALIASES,
    Table,
    concatenate_tables,
    format_cell,
    get_column_aliases,
    match_columns,
    normalize_integers,
)
from advstyle.errors import InputError

_SUFFIXES = (".parquet", ".parq", ".pq")
_PARQUET_ALIASES = DEFAULT_ALIASES | {"path": ("image", "img", "image_bytes", "jpg", "png", *PATH_ALIASES)}
_BATCH_SIZE = 32
# Shard counters and codec names that Hugging Face, Spark, Arrow and DuckDB append to file names.
_COUNTERS = (
    "[0-9]+[-_]of[-_][0-9]+",
    "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",  # a UUID
    "(?=[a-f]*[0-9])[0-9a-f]{12,}(-[0-9]+)?",  # a hash
    "c?0[0-9]{2,}|[0-9]{5,}",
    f"({'|'.join(sorted(FILLER_WORDS))}|batch)[-_]?[0-9]+",
    "snappy|gz|gzip|zstd",
)
_COUNTER = re.compile(f"(^|[-_. ])({'|'.join(_COUNTERS)})(?=$|[-_. ])", re.IGNORECASE)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Shard:
    path: Path
    column: str
    row_count: int
    linked_files: list[str]  # image files that rows reference instead of embedding


@dataclass(frozen=True, eq=False)
class ParquetImages:
    """An image source that streams selected rows from parquet shards."""

    shards: list[_Shard]
    rows: np.ndarray  # ascending indices into the concatenated shards

    def iter_sources(self) -> Iterator[bytes | Path]:
        start = 0
        for shard in self.shards:
            local_rows = set((self.rows[(self.rows >= start) & (self.rows < start + shard.row_count)] - start).tolist())
            start += shard.row_count
            if local_rows:
                yield from _stream_shard(shard, local_rows)

    def select(self, indices: np.ndarray) -> "ParquetImages":
        return replace(self, rows=self.rows[indices])

    def list_files(self) -> list[str]:
        return [file for shard in self.shards for file in (str(shard.path), *shard.linked_files)]

    def get_selection_key(self) -> bytes:
        return self.rows.tobytes()


def is_parquet(path: Path, options: DataOptions) -> bool:
    """Return whether `path` is a parquet file, or a directory of shards."""
    if path.is_file():
        return path.suffix.lower() in _SUFFIXES
    # Beside image directories, a parquet file without embedded images is not the dataset.
    paths = _list_shards(path)
    return bool(paths) and (next(walk_directory(path), None) is None or _has_embedded_images(paths[0], options))


def read(path: Path, options: DataOptions) -> Catalog:
    """Build a catalog from parquet shards without reading the image bytes.

    Args:
        path: A parquet file, or a directory of shards.
        options: Column name overrides.

    Returns:
        One sample per row.

    Raises:
        InputError: If a shard is corrupt, or a required column or value is missing.
    """
    paths = [path] if path.is_file() else _list_shards(path)
    name = path.stem if path.is_file() else path.name
    shards = []
    names = []
    tables = []
    classes = []
    resolver = PathResolver()
    for shard in paths:
        with _open_parquet(shard) as file:
            table, image_column = _read_metadata_table(shard, file, options)
            stored_paths, has_links = _read_stored_paths(file, image_column)
            links = [resolver.resolve_file(shard.parent, link) for link in stored_paths if link] if has_links else []
            shards.append(_Shard(shard, image_column, len(table), links))
            names += [_strip_absolute_prefix(link) or f"{shard.name}#{row}" for row, link in enumerate(stored_paths)]
            tables.append(roles.infer_split_column(table, options, _get_shard_split(shard.relative_to(path))))
            if "label" in table.column_names:
                classes.append(_read_class_names(file, table.column_names["label"]))
    table = concatenate_tables(tables)
    roles.require_named_columns(table, options)
    table = roles.infer_label_column(table)
    declared_classes = list(dict.fromkeys(chain.from_iterable(classes))) if all(classes) else []
    if declared_classes:
        labels = [cell or None for cell in table.cells["label"]]
        warnings: list[str] = []
    else:
        labels, warnings = _read_plain_labels(table)
    if any(table.cells.get("domain", ())) and "" in table.cells["domain"]:
        raise InputError(f"{path}: {names[table.cells['domain'].index('')]} has no domain, but other images have one.")
    domains = roles.read_domains(table)
    if domains is None and "domain" not in options.get_columns_by_role():
        shard_domains = _get_shard_domains([shard.relative_to(path) for shard in paths])
        domain_by_shard = dict(zip(paths, shard_domains, strict=True))
        domains = infer_domains([domain_by_shard[shard] for shard in table.files], labels, name)
        if domains and len({shard.parent for shard in paths}) == 1:
            warnings.append("The shards' names are read as domains. If that is wrong, pass `domain_column='none'`.")
    if len(set(names)) < len(names):
        names = ["/".join(filter(None, parts)) for parts in zip(domains or repeat(""), labels, names, strict=False)]
    return Catalog.build(
        name,
        names,
        ParquetImages(shards, np.arange(len(names))),
        labels=labels,
        domains=domains,
        splits=_read_shard_splits(table, domains),
        classes=declared_classes or None,
        groups=roles.read_groups(table, options),
        notes=[*warnings, *table.warnings, *([] if domains else roles.get_domain_column_warnings(table, options))],
    )


def _read_plain_labels(table: Table) -> tuple[list[str | None], list[str]]:
    """Read labels that have no `ClassLabel` metadata. A negative number is a class unless only test rows have it."""
    labels, warnings = read_labels(table)
    cells = normalize_integers(table.cells["label"])
    negative_classes = {
        cell
        for cell, label, split in zip(cells, labels, table.cells["split"], strict=True)
        if label is None and re.fullmatch(r"-[0-9]+", cell) and parse_split(split) != "test"
    }
    warnings += [f"The label {name} is read as a class. If it means no label, write null." for name in negative_classes]
    return [cell if cell in negative_classes else label for cell, label in zip(cells, labels, strict=True)], warnings


def _read_shard_splits(table: Table, domains: list[str] | None) -> list[str]:
    """Return each row's split. It may be empty only if no row of the same domain is marked `train`."""
    rows = list(zip(domains or repeat(""), table.cells["split"], strict=False))
    training_domains = {domain for domain, split in rows if split == "train"}
    for row, (domain, split) in enumerate(rows):
        if not split and domain in training_domains:
            raise InputError(
                f"{table.format_location(row)} has no split, but other images are for training. "
                "Put train, val or test in the "
                "file's name or its split column."
            )
    splits = roles.read_splits(table.assign("split", [split or "train" for _, split in rows]), domains)
    return [split if explicit_split else "" for split, (_, explicit_split) in zip(splits, rows, strict=True)]


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Pass a file object, because pyarrow accepts only UTF-8 paths. Without `buffer_size`, pyarrow loads an
        # entire row group, which may be the entire file.
        with path.open("rb") as source, pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as parquet: {error} Copy or download it again.") from error


def _list_shards(directory: Path) -> list[Path]:
    return [directory.joinpath(*parts, name) for parts, names in walk_directory(directory, _SUFFIXES) for name in names]


def _find_image_column(file: pq.ParquetFile, options: DataOptions) -> str | None:
    """Return the column that matches a path alias, or else the first binary column."""
    schema = file.schema_arrow
    matches = match_columns(schema.names, {"path": get_column_aliases(options, _PARQUET_ALIASES)["path"]})
    if matches or options.path_column:
        return schema.names[matches["path"]] if matches else None
    return next((field.name for field in schema if _is_image(field.type)), None)


def _read_metadata_table(path: Path, file: pq.ParquetFile, options: DataOptions) -> tuple[Table, str]:
    """Return the non-image columns as text, and the name of the image column."""
    schema = file.schema_arrow
    row_count = file.metadata.num_rows
    image_column = _find_image_column(file, options)
    aliases = {**get_column_aliases(options, _PARQUET_ALIASES), "path": [image_column] if image_column else []}
    matched_columns = {schema.names[index] for index in match_columns(schema.names, aliases).values()}
    cells = []
    for field in schema:
        is_scalar = not (_is_bytes(field.type) or pa.types.is_nested(field.type))
        should_read = field.name != image_column and (is_scalar or field.name in matched_columns)
        cells.append(_read_text_column(file, field.name) if should_read else [""] * row_count)
    table = replace(Table.from_columns(path, schema.names, cells, list(range(1, row_count + 1)), aliases), unit="row")
    if image_column is None:
        raise roles.make_missing_column_error(table, "path", options.path_column or "image")
    return table, image_column


def _is_image(dtype: pa.DataType) -> bool:
    return _is_bytes(dtype) or "bytes" in _get_field_names(dtype)


def _is_bytes(dtype: pa.DataType) -> bool:
    return dtype in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def _get_field_names(dtype: pa.DataType) -> list[str]:
    return [field.name for field in dtype] if pa.types.is_struct(dtype) else []


def _has_embedded_images(path: Path, options: DataOptions) -> bool:
    try:
        with _open_parquet(path) as file:
            column = _find_image_column(file, options)
            return column is not None and _is_image(file.schema_arrow.field(column).type)
    except InputError as error:
        logger.debug("Ignoring %s: %s", path, error)
        return False


def _read_stored_paths(file: pq.ParquetFile, column: str) -> tuple[list[str | None], bool]:
    """Return each row's file name, and whether any row may reference a file instead of embedding it."""
    dtype = file.schema_arrow.field(column).type
    if _is_text(dtype):
        return file.read([column]).column(0).to_pylist(), True
    if not _is_image(dtype):
        raise InputError(f"The column {column!r} holds {dtype}. It must hold encoded images or their paths.")
    if "path" not in _get_field_names(dtype):
        header = file.schema_arrow.names
        path_columns = match_columns(header, {"path": [name for name in PATH_ALIASES if name != column]})
        if path_columns and _is_text(file.schema_arrow.field(path_columns["path"]).type):
            return file.read([header[path_columns["path"]]]).column(0).to_pylist(), False
        return [None] * file.metadata.num_rows, False
    leaf_index = [leaf.path for leaf in file.schema].index(f"{column}.bytes")
    statistics = (file.metadata.row_group(group).column(leaf_index).statistics for group in range(file.num_row_groups))
    is_embedded = all(stats is not None and stats.null_count == 0 for stats in statistics)
    return file.read([f"{column}.path"]).flatten().column(0).to_pylist(), not is_embedded


def _strip_absolute_prefix(name: str | None) -> str | None:
    """Reduce an absolute path to its base name, because it refers to the machine that wrote the shard."""
    return re.split(r"[/\\]", name)[-1] if name and re.match(r"[/\\]|\w+:", name) else name


def _read_class_names(file: pq.ParquetFile, column: str) -> list[str]:
    """Return the names of a Hugging Face `ClassLabel` column, or an empty list for other columns."""
    try:
        if not pa.types.is_integer(file.schema_arrow.field(column).type):
            return []
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return [str(name) for name in features[column]["names"]]
    except (KeyError, TypeError, ValueError) as error:
        logger.debug("Column %r has no ClassLabel metadata: %r", column, error)
        return []


def _read_text_column(file: pq.ParquetFile, column: str) -> list[str]:
    """Read `column` as text. Null, NaN and a negative `ClassLabel` index become empty strings."""
    names = _read_class_names(file, column)
    cells = file.read([column]).column(0)
    values = (cells.cast(pa.string()) if pa.types.is_temporal(cells.type) else cells).to_pylist()
    values = [None if isinstance(value, float) and math.isnan(value) else value for value in values]
    if names:
        values = [None if value is None or value < 0 else value for value in values]
    if names and (max_index := max(filter(None, values), default=0)) >= len(names):
        raise InputError(f"The column {column!r} holds {max_index}, but its metadata names only {len(names)} values.")
    return [names[value] if names and value is not None else format_cell(value) for value in values]


def _stream_shard(shard: _Shard, selected_rows: set[int]) -> Iterator[bytes | Path]:
    with _open_parquet(shard.path) as file:
        if file.metadata.num_rows != shard.row_count:
            raise InputError(f"{shard.path} changed after it was opened. Try again once it is complete.")
        resolver = PathResolver()
        start = 0
        for group in range(file.num_row_groups):
            end = start + file.metadata.row_group(group).num_rows
            if not selected_rows.isdisjoint(range(start, end)):
                batches = file.iter_batches(_BATCH_SIZE, [group], [shard.column], use_threads=False)
                cells = chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
                for row, cell in enumerate(cells, start):
                    if row in selected_rows:
                        yield _resolve_image_cell(cell, shard.path.parent, resolver)
            start = end


def _resolve_image_cell(cell: dict[str, Any] | bytes | str | None, root: Path, resolver: PathResolver) -> bytes | Path:
    """Return the embedded bytes of `cell`, or the file that it references. A null cell has no bytes."""
    value = (cell["bytes"] or cell.get("path")) if isinstance(cell, dict) else cell
    if isinstance(value, str):
        return Path(resolver.resolve_file(root, value))
    return value or b""


def _get_shard_split(relative_path: Path) -> str:
    return find_split([relative_path.stem, *_split_stem(relative_path), *_get_directory_names(relative_path)])


def _get_shard_domains(shards: list[Path]) -> list[str]:
    """Return each shard's directory (`photo/`, `domain=photo/`) if these differ, or else its name, without splits."""
    directories = [
        "/".join(name for name in _get_directory_names(shard) if name != "data" and not parse_split_name(name))
        for shard in shards
    ]
    return directories if len(set(directories)) > 1 else [_get_shard_name(shard) for shard in shards]


def _get_directory_names(relative_path: Path) -> list[str]:
    return [part.split("=")[-1] for part in relative_path.parent.parts]


def _split_stem(relative_path: Path) -> list[str]:
    return re.split(r"[-_. ]", _strip_counters(relative_path))


def _strip_counters(relative_path: Path) -> str:
    return re.sub(r"(?i)(hold|held)[-_ ]out", "holdout", _COUNTER.sub("", relative_path.stem))


def _get_shard_name(relative_path: Path) -> str:
    tokens = re.findall(
        r"([-_. ]*)([^-_. ]+(?:[-_. ][0-9]+\b)?)", _strip_counters(relative_path)
    )  # `train-1` is one token
    name = "".join(separator + word for separator, word in tokens if not find_split([word])).strip("-_. ")
    return name if get_significant_tokens(name) else ""


LAYOUTS.register("parquet")(
    Layout("classification", "a parquet file or a folder of them", is_parquet, read, order=20, has_columns=True)
)
