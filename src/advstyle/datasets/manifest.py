"""The manifest layout: tables of paths and labels, with optional domain, split and group columns."""

import html
import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from advstyle.data.catalog import Catalog, Files, normalize_name
from advstyle.data.options import DataOptions
from advstyle.data.walk import is_system_file, walk_directory
from advstyle.datasets import roles
from advstyle.datasets.layout import (
    LAYOUTS,
    UNLABELED_NAMES,
    Layout,
    find_split,
    get_significant_tokens,
    parse_split,
    parse_split_name,
    split_words,
)
from advstyle.datasets.locate import PathHint, get_relative_names, locate_images
from advstyle.datasets.roles import SINGLE_LABEL_MESSAGE, find_label_typos, read_labels
from advstyle.datasets.table import (
    DEFAULT_ALIASES,
    IMAGE_ID_ALIASES,
    JSON_LINES,
    SUFFIXES,
    ColumnAliases,
    Table,
    concatenate_tables,
    get_column_aliases,
    has_header,
    read_table,
)
from advstyle.datasets.tree import ImageDirectory, assign_splits
from advstyle.errors import InputError

_SUFFIXES = (*SUFFIXES, JSON_LINES)
_MANIFEST_STEMS = ("manifest", "metadata")
_ROBOFLOW_STEM = "_classes"

_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".toml", ".csv", ".tsv", ".tab", ".txt")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".ods", ".xls", ".xlsb", ".numbers")
_BINARY_SUFFIXES = (
    *(".parquet", ".feather", ".arrow", ".pkl", ".pickle", ".npy", ".npz", ".mat"),
    *(".h5", ".hdf5", ".db", ".sqlite", ".sqlite3"),
)
_LABEL_NAME = re.compile(r"\b(labels?|annotations?|gt|ground ?truths?|targets)\b")
_MAX_INSPECTED_BYTES = 1 << 24  # inspected per file or archive member


def is_manifest(path: Path, options: DataOptions) -> bool:
    """Return whether `path` is a manifest, or a directory that contains manifests."""
    if path.is_file():
        return path.suffix.lower() in _SUFFIXES or (
            path.suffix.lower() == ".txt" and _has_manifest_header(path, options)
        )
    return bool(_find_manifests(path, options))


def read(path: Path, options: DataOptions) -> Catalog:
    """Read the manifest file or directory at `path`. See `read_files`."""
    return read_files(path, [path] if path.is_file() else _find_manifests(path, options), options)


def read_files(data: Path, files: list[Path], options: DataOptions) -> Catalog:
    """Build a catalog from manifests.

    Args:
        data: The dataset: a manifest, or a directory.
        files: The manifests, which are `data` itself or are below it.
        options: Column name overrides.

    Returns:
        One sample per row, except for the rows of unlabeled test manifests.

    Raises:
        InputError: If a manifest is malformed or ambiguous, or its images cannot be found.
    """
    if _is_submission(data) and data.is_file():
        raise InputError(f"{data} is a submission template and holds no labels. Pass the training table as `data`.")
    path_parts = {file: () if file == data else (*file.parent.relative_to(data).parts, file.stem) for file in files}
    if len(files) > 1 and files[0].parent == data and not all(map(find_split, path_parts.values())):
        file_names = ", ".join(file.name for file in files)
        raise InputError(f"{data} holds several tables: {file_names}. Pass the one with labels as `data`.")
    tables = [read_manifest_table(file, options, find_split(parts)) for file, parts in path_parts.items()]
    table = concatenate_tables([_join_label_file(file_table, options) for file_table in tables])
    roles.require_named_columns(table, options)
    table = roles.infer_label_column(table)
    labels, warnings = read_labels(table)

    # A competition's test table has no labels, and often no images.
    test_files = [file_table.path for file_table in tables if set(file_table.cells["split"]) == {"test"}]
    warnings += _get_placeholder_warnings(table, labels, test_files)
    labeled_files = {file for file, label in zip(table.files, labels, strict=True) if label}
    unlabeled_files = [file for file in test_files if file not in labeled_files]
    if unlabeled_files and labeled_files:
        rows = [row for row, file in enumerate(table.files) if file not in unlabeled_files]
        table = table.select(rows)
        labels = [labels[row] for row in rows]
        warnings += [f"Left out {file.relative_to(data)}, which has no labels." for file in unlabeled_files]

    overrides = options.get_columns_by_role()
    domains = roles.read_domains(table)
    if domains is None and "domain" not in overrides:
        domain_by_file = {file: _get_directory_domain(parts[:-1]) for file, parts in path_parts.items()}
        domains = infer_domains([domain_by_file[file] for file in table.files], labels, data.name)
    splits = roles.read_splits(table, domains)
    _require_training_labels(table, labels, splits)
    root, images = locate_rows(table)
    names = get_relative_names(images, root or data)
    if not any(splits) and "split" not in overrides:
        splits = _infer_directory_splits(names)
        if any(splits):
            warnings.append("The splits come from the images' folders. If that is wrong, pass `split_column='none'`.")

    typos = find_label_typos(labels)
    warnings += [f"The label {typo!r} is read as {label!r}." for typo, label in typos.items()]
    warnings += table.warnings
    warnings += roles.get_label_column_warnings(table, options)
    if not domains:
        warnings += roles.get_domain_column_warnings(table, options)
    if data.is_dir() and not has_conventional_name(files[0]):
        warnings.append(f"The labels come from {files[0].name}.")
    return Catalog.build(
        data.stem if data.is_file() else data.name,
        names,
        Files(images),
        labels=[label and typos.get(label, label) for label in labels],
        domains=domains,
        splits=splits,
        groups=roles.read_groups(table, options),
        notes=warnings,
        metadata_files=[*files, *table.joined_files],
    )


def _get_placeholder_warnings(table: Table, labels: Sequence[str | None], test_files: Sequence[Path]) -> list[str]:
    """Return a warning for each test table with a constant label, if the dataset has several classes."""
    if len(set(labels) - {None}) <= 1:
        return []
    warnings = []
    for test_file in test_files:
        values = [label for file, label in zip(table.files, labels, strict=True) if file == test_file]
        if len(values) > 1 and len(set(values)) == 1 and values[0]:
            warnings.append(
                f"Every label in {test_file.name} is {values[0]!r}. If that is a placeholder, remove the column."
            )
    return warnings


def _get_directory_domain(parts: Sequence[str]) -> str:
    return "/".join(part for part in parts if get_significant_tokens(part) and not parse_split(part))


def _require_training_labels(table: Table, labels: Sequence[str | None], splits: Sequence[str]) -> None:
    for row, (label, split, cell) in enumerate(zip(labels, splits, table.cells["label"], strict=True)):
        if label is None and split != "test" and cell.lower() not in UNLABELED_NAMES:
            raise InputError(
                f"{table.format_location(row)}: the label is {cell or 'empty'}, which stands for no label. "
                "Fill it in, remove the row, or rename the class."
            )


def read_manifest_table(
    file: Path, options: DataOptions, split: str = "", defaults: ColumnAliases = DEFAULT_ALIASES
) -> Table:
    """Read one manifest and infer its path and split columns.

    Args:
        file: The manifest.
        options: Column name overrides.
        split: The default split, derived from the path of `file`.
        defaults: The default column aliases.

    Returns:
        A table with path and split columns.

    Raises:
        InputError: If the file is malformed or has no path column.
    """
    aliases = dict(get_column_aliases(options, defaults))
    required = {role: aliases.pop(role) for role in ("path", "label")}
    table = read_table(file, required, aliases, lenient=True)
    return roles.infer_path_column(roles.infer_split_column(table, options, split), options)


def _join_label_file(table: Table, options: DataOptions) -> Table:
    """Join the labels of `train_labels.csv` to an unlabeled `train.csv`, by path or ID."""
    if "label" in table.cells or not (split := parse_split_name(table.path.stem)):
        return table
    for file in _list_tables(table.path.parent):
        if parse_split(file.stem) == split and {"label", "labels"} & set(split_words(file.stem)):
            label_table = roles.infer_label_column(read_manifest_table(file, options, split))
            rows = set(zip(label_table.cells["path"], label_table.cells["label"], strict=True))
            if len(label_by_path := dict(rows)) < len(rows):
                raise InputError(f"{file} gives an image several labels. {SINGLE_LABEL_MESSAGE}")
            labels = [label_by_path.get(path, "") for path in table.cells["path"]]
            table = replace(table, joined_files=(file,))
            return table.assign(
                "label", labels, [label_table.column_names["label"]], f"The labels come from {file.name}."
            )
    return table


def locate_rows(table: Table) -> tuple[Path | None, list[str]]:
    """Return the common image root (None if there are several) and each row's file. See `locate` for errors."""
    rows_by_file = defaultdict(list)
    for row, file in enumerate(table.files):
        rows_by_file[file].append(row)
    paths = table.get_required_cells("path")
    splits = table.cells["split"]
    split_by_cell = {cell: parse_split(cell) for cell in set(splits)}
    hint_columns = [table.cells[role] for role in ("label", "domain", "group") if role in table.cells]
    roots = set()
    images = []
    for file, rows in rows_by_file.items():
        directory = file.parent
        default_split = parse_split(file.stem)
        hints = [
            PathHint(split_by_cell[splits[row]] or default_split, tuple(cells[row] for cells in hint_columns))
            for row in rows
        ]
        search_roots = [directory, directory / "images", directory.parent, Path.cwd(), directory.parent / "images"]
        if (
            split_words(directory.name)
            and not get_significant_tokens(directory.name)
            and next(walk_directory(directory), None) is None
        ):
            search_roots.insert(0, directory.parent)  # the table is in a directory such as `annotations/`
        root, resolved = locate_images(
            [paths[row] for row in rows], search_roots, file, hints, roles.format_column_advice(table, "path")
        )
        roots.add(root)
        images += resolved
    return roots.pop() if len(roots) == 1 else None, images


def infer_domains(names: Sequence[str], labels: Sequence[str | None], default: str) -> list[str] | None:
    """Return `names` as domains, or None if they are constant or map one-to-one to `labels`."""
    if len(set(names)) < 2 or len(set(zip(names, labels, strict=True))) == len(set(names)) == len(set(labels)):
        return None
    return [name or default for name in names]


def has_conventional_name(file: Path) -> bool:
    """Return whether `file` has a conventional manifest name, such as `metadata.csv` or `train.csv`."""
    return file.stem.lower() in (*_MANIFEST_STEMS, _ROBOFLOW_STEM) or bool(parse_split(file.stem))


def find_full_manifests(directory: Path) -> list[Path]:
    """Return the first `manifest.*` or `metadata.*` table in `directory`, as a list of at most one path."""
    return [file for file in _list_tables(directory) if file.stem.lower() in _MANIFEST_STEMS][:1]


def find_candidate_tables(directory: Path) -> list[Path]:
    """Return the tables that may hold the labels of `directory`, based on file names only."""
    split_tables = _find_split_tables(directory)
    training_tables = split_tables if "train" in (parse_split(file.stem) for file in split_tables) else []
    other_tables = [
        file
        for file in _list_tables(directory)
        if file not in split_tables and "predictions" not in split_words(file.stem)
    ]
    label_tables = [
        file for file in other_tables if {"label", "labels", "annotations", "metadata"} & set(split_words(file.stem))
    ]
    return (
        find_full_manifests(directory)
        or training_tables
        or _find_nested_manifests(directory)
        or label_tables
        or other_tables
        or split_tables
        or _find_split_tables(directory / "annotations")
    )


def _find_manifests(directory: Path, options: DataOptions) -> list[Path]:
    """Return the manifests that have conventional names. Other tables may contain predictions, and are ignored."""
    split_tables = _find_split_tables(directory)
    has_split_tables = any(parse_split_name(file.stem) or parse_split(file.stem) == "train" for file in split_tables)
    files = find_full_manifests(directory) or (split_tables if has_split_tables else [])
    if any(_has_manifest_header(file, options) for file in files):
        return files
    files = _find_nested_manifests(directory)
    if not any(file.stem == _ROBOFLOW_STEM or _has_manifest_header(file, options) for file in files):
        return []
    covered = {file.parent.relative_to(directory).parts for file in files}
    uncovered = (
        parts for parts, _ in walk_directory(directory) if parts[:1] not in covered and parts[:2] not in covered
    )
    return [] if any(parts and find_split(parts) != "test" for parts in uncovered) else files


def _has_manifest_header(file: Path, options: DataOptions) -> bool:
    aliases = get_column_aliases(options)
    return has_header(file, {"path": [*aliases["path"], *IMAGE_ID_ALIASES], "label": aliases["label"]})


def _list_tables(directory: Path) -> list[Path]:
    files = (file for file in directory.glob("*") if file.suffix.lower() in _SUFFIXES and not is_system_file(file.name))
    return sorted(file for file in files if file.is_file() and not _is_submission(file))


def _is_submission(file: Path) -> bool:
    return "submission" in split_words(file.stem)


def _find_split_tables(directory: Path) -> list[Path]:
    """Return `train.csv` and its siblings, with `train_labels.csv` as the fallback for a missing `train.csv`."""
    tables = _list_tables(directory)
    exact_splits = {parse_split_name(file.stem) for file in tables}
    return [
        file
        for file in tables
        if parse_split_name(file.stem) or ((split := parse_split(file.stem)) and split not in exact_splits)
    ]


def _find_nested_manifests(directory: Path, depth: int = 2) -> list[Path]:
    """Return the manifest of each split or domain subdirectory, as Hugging Face and Roboflow write them."""
    manifests = []
    for subdirectory in sorted(path for path in directory.glob("*/") if not is_system_file(path.name)):
        paths = (
            subdirectory / f"{stem}{suffix}" for stem in (*_MANIFEST_STEMS, _ROBOFLOW_STEM) for suffix in _SUFFIXES
        )
        manifests += [file for file in paths if file.is_file()][:1] or (
            _find_nested_manifests(subdirectory, depth - 1) if depth > 1 else []
        )
    return manifests


def _infer_directory_splits(names: list[str]) -> list[str]:
    """Return each image's split if all are in split directories, including train and at least one other."""
    parents = [tuple(name.split("/")[:-1]) for name in names]
    split_by_parent = {
        node.parts: node.split
        for node in assign_splits([ImageDirectory(parts, [], parts) for parts in set(parents)], {})
    }
    splits = [split_by_parent.get(parts, "") for parts in parents]
    return splits if all(splits) and {"train"} < set(splits) else [""] * len(names)


def has_label_name(path: Path) -> bool:
    """Return whether the file name of `path` denotes labels, as `labels.csv` and `ground_truth.xlsx` do."""
    return bool(_LABEL_NAME.search(" ".join(split_words(path.stem))))


def require_no_unread_labels(root: Path, catalog: Catalog) -> None:
    """Verify that no unused file below `root` appears to label the images.

    Args:
        root: The data directory.
        catalog: The images of `root`, with directory names as classes.

    Raises:
        InputError: An unused table lists the images, or has a label name and is not a list of the classes.
    """
    for parts, names in walk_directory(root, (*_TEXT_SUFFIXES, *_WORKBOOK_SUFFIXES, *_BINARY_SUFFIXES)):
        for name in names:
            path = root.joinpath(*parts, name)
            if str(path) in catalog.metadata_files or not _is_label_table(path, catalog, is_top_level=not parts):
                continue
            raise InputError(
                f"{path} appears to hold the labels, but is not read, so the directories "
                f"({', '.join(catalog.classes[:3])}) may not be the classes. Save it as {root / 'manifest.csv'} in "
                f"UTF-8, with the columns path and label. If the directories are the classes, pass "
                "`label_column='none'`."
            )


def _is_label_table(path: Path, catalog: Catalog, is_top_level: bool) -> bool:
    is_text_list = path.suffix.lower() == ".txt"  # also used for class names and split lists
    is_named = has_label_name(path)
    is_beside_classes = is_top_level and len(catalog.domain_names) == 1 and not is_text_list
    if not (is_named or is_beside_classes) or not path.is_file():
        return False
    name_words = set() if is_named else set(split_words(path.stem))
    if {"predictions", "submission", "split", "splits"} & name_words:
        return False
    tokens = _read_tokens(path)
    if "results" in name_words and {"prediction", "predicted", "confidence"} & tokens:  # a model's output
        return False
    image_names = {normalize_name(name.rpartition("/")[2]) for name in catalog.names}
    image_tokens = {name.rpartition(" ")[2] for name in image_names}
    if len(image_tokens & tokens) >= min(2, len(image_tokens)):
        return True
    if all(_tokenize(name) <= tokens for name in catalog.classes):
        return False
    stems = {name.rpartition(".")[0] for name in image_tokens}
    if is_named and not is_text_list:
        return True
    return (is_named or path.suffix.lower() in _WORKBOOK_SUFFIXES) and 2 * len(stems & tokens) > len(stems)


def _read_tokens(path: Path) -> set[str]:
    """Return the tokens of a text file or of a workbook's XML members. Other formats have none."""
    try:
        if path.suffix.lower() in _WORKBOOK_SUFFIXES and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                members = [name for name in archive.namelist() if re.search(r"sharedStrings|worksheets/|content", name)]
                markup = b" ".join(archive.open(name).read(_MAX_INSPECTED_BYTES) for name in members[:8])
            return _tokenize(html.unescape(re.sub(r"<[^<>]*>", " ", markup.decode(errors="replace"))))
        if path.suffix.lower() not in _TEXT_SUFFIXES:
            return set()
        with path.open("rb") as file:
            content = file.read(_MAX_INSPECTED_BYTES)
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}, which may hold the labels: {error}.") from error
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return _tokenize(content.decode(encoding, errors="replace"))


def _tokenize(text: str) -> set[str]:
    return set(re.findall(r"""[^\s"',;:|/\\<>\[\]{}=]+""", normalize_name(text)))


LAYOUTS.register("manifest")(
    Layout("classification", "a CSV or TSV file of paths and labels", is_manifest, read, order=30, has_columns=True)
)
