"""Reads Dassl-style list files of `path label` lines, as a data set or as the splits of another."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from advstyle.data.catalog import Catalog, Files, normalize_name
from advstyle.data.findings import format_count
from advstyle.data.walk import is_image_name, is_system_file
from advstyle.datasets.classification_benchmarks import PACS_DAMAGED_FILE
from advstyle.datasets.layout import LAYOUTS, Layout, parse_split_name
from advstyle.datasets.locate import PathHint, PathResolver, get_relative_names, locate_images
from advstyle.datasets.roles import SINGLE_LABEL_MESSAGE
from advstyle.datasets.table import read_text
from advstyle.errors import InputError

LIST_DIRECTORIES = ("splits", "splits_kfold", "image_list", "pacs-splits", ".")
_LINE_PATTERN = re.compile(r"""["']?(.*[^\s,;"'])["']?[\s,;]+["']?([0-9]{1,18})(?:\.0+)?["']?""")
_MAX_LINE_LENGTH = 5000

logger = logging.getLogger(__name__)


class ListEntry(NamedTuple):
    """One line of a list file."""

    path: str
    label: int
    domain: str  # "" if the file name has no domain
    split: str

    @property
    def directory(self) -> str:
        """The name of the image's parent directory."""
        return self.path.rpartition("/")[0].rpartition("/")[2]


def list_files(directory: Path, predicate: Callable[[Path], bool] = lambda file: True) -> list[Path]:
    """Return the `.txt` files in `directory` that satisfy `predicate` and start with list entries."""
    text_files = (
        file for file in directory.glob("*") if file.suffix.lower() == ".txt" and not is_system_file(file.name)
    )
    return sorted(file for file in text_files if predicate(file) and _read_first_paths(file))


def read_lists(files: Iterable[Path]) -> list[ListEntry]:
    """Parse list files, dropping the entries of a list that repeats its domain's other splits, as PACS's `test` does.

    Args:
        files: The list files.

    Returns:
        The entries, in file order.

    Raises:
        InputError: If a file is unreadable or empty, or has a malformed line.
    """
    lists = [_read_list(file) for file in files]
    paths_by_split: dict[tuple[str, bool], set[str]] = defaultdict(set)
    for entries in lists:
        if entries[0].split:
            paths_by_split[entries[0].domain, entries[0].split == "test"].update(entry.path for entry in entries)
    unique_entries = []
    for entries in lists:
        domain = entries[0].domain
        split = entries[0].split
        split_paths = paths_by_split[domain, False]
        if not split:
            split_paths = split_paths | paths_by_split[domain, True]
        is_superset = split in ("", "test") and split_paths <= {entry.path for entry in entries}
        unique_entries += [entry for entry in entries if not (is_superset and entry.path in split_paths)]
    return unique_entries


def is_list_dataset(path: Path) -> bool:
    """Return whether `path` is a list file, or a directory with list files whose images exist."""
    if path.is_file():
        return path.suffix.lower() in (".txt", ".lst", ".list")
    return bool(_find_lists(path))


def read(path: Path) -> Catalog:
    """Build a catalog from the list file or directory at `path`. See `read_lists` and `locate` for errors."""
    files = [path] if path.is_file() else _find_lists(path)
    entries = read_lists(files)
    hints = [PathHint(entry.split, (entry.domain,)) for entry in entries]
    if path.is_file():  # a single list is the entire dataset, whatever split its name has
        entries = [entry._replace(split="") for entry in entries]
    root, images = locate_images([entry.path for entry in entries], _get_image_roots(files[0].parent), path, hints)
    name = path.stem if path.is_file() else path.name
    return Catalog.build(
        name,
        get_relative_names(images, root),
        Files(images),
        labels=_infer_class_names(entries, path),
        domains=[entry.domain or name for entry in entries],
        splits=[entry.split for entry in entries],
        metadata_files=files,
    )


def _get_image_roots(directory: Path) -> list[Path]:
    return [base / subdirectory for base in (directory, directory.parent) for subdirectory in ("", "images", "kfold")]


def _find_lists(data: Path) -> list[Path]:
    """Return the list files in or below `data`, if most of their images exist."""
    directories = {directory.name.lower() for directory in (*data.glob("*/"), *data.glob("images/*/"))}

    def is_dataset_list(file: Path) -> bool:  # other lists beside the images may contain predictions
        domain, split = _parse_list_name(file)
        return file.parent != data or bool(split) or domain.lower() in directories

    for name in LIST_DIRECTORIES:
        files = list_files(data / name, is_dataset_list)
        paths = [path for file in files for path in _read_first_paths(file)]
        if PathResolver().find_root(paths, _get_image_roots(data / name), min_fraction=0.5):
            return files
    return []


def _read_first_paths(file: Path) -> list[str]:
    """Return the first paths in `file`. An unreadable file is an error only if its path denotes a list."""
    try:
        return [entry[0] for entry in map(_parse_line, read_text(file)[: 1 << 16].splitlines()) if entry]
    except InputError as error:
        if _parse_list_name(file)[1] or (file.parent / file.stem).is_dir() or file.parent.name in LIST_DIRECTORIES:
            raise
        logger.debug("Ignoring %s: %s", file, error)
        return []


def _parse_line(line: str) -> tuple[str, int] | None:
    line = line.strip().rstrip(",;")
    match = _LINE_PATTERN.fullmatch(line) if len(line) < _MAX_LINE_LENGTH and not line.startswith("#") else None
    return (match[1].replace("\\", "/"), int(match[2])) if match and is_image_name(match[1]) else None


def _parse_list_name(file: Path) -> tuple[str, str]:
    """Return the domain and split in the name of `file`. Either may be empty."""
    stem = re.sub(r"[-_](kfold|list)$", "", file.stem, flags=re.IGNORECASE)
    last_token = re.split(r"[-_]", stem)[-1]
    split = parse_split_name(last_token) or ""
    return stem[: -len(last_token) - 1] if split else stem, split


def _read_list(file: Path) -> list[ListEntry]:
    domain, split = _parse_list_name(file)
    entries: list[ListEntry] = []
    for line_number, line in enumerate(read_text(file).split("\n"), 1):
        line = line.strip().lstrip("\ufeff")
        if parsed := _parse_line(line):
            entries.append(ListEntry(*parsed, domain, split))
        elif line.strip(",;\t\x1a") and not line.startswith("#"):
            is_title = not entries and not any(map(is_image_name, re.split(r"""[\s,;"']""", line)))
            if not is_title:
                raise _make_line_error(line, f"{file}, line {line_number}")
    if not entries:
        raise InputError(f"{file} lists no images. Each line holds an image's path and a whole-number label.")
    return entries


def _make_line_error(line: str, location: str) -> InputError:
    single_label_line = re.sub(r"([\s,;|]+[0-9]+){2,}$", " 0", line[:_MAX_LINE_LENGTH])
    if parsed := _parse_line(single_label_line):
        return InputError(f"{location}: {parsed[0]} has several labels. {SINGLE_LABEL_MESSAGE}")
    return InputError(f"{location}: expected an image's path and a number, not {line[:100]!r}.")


def _infer_class_names(entries: list[ListEntry], path: Path) -> list[str]:
    """Return each entry's directory name if directories map one-to-one to labels, or else its label as text."""
    pairs_by_list = defaultdict(set)
    for entry in entries:
        pairs_by_list[entry.domain, entry.split].add((entry.label, entry.directory.casefold()))
    label_sets = {frozenset(label for label, _ in pairs) for pairs in pairs_by_list.values()}
    directories = {entry.directory.casefold() for entry in entries}
    label_count = len({entry.label for entry in entries})
    if all(map(_is_one_to_one, pairs_by_list.values())) and 1 < len(directories) <= label_count and all(directories):
        return [entry.directory for entry in entries]
    for labels in label_sets:
        shifted_labels = frozenset(label + 1 for label in labels)
        if len(labels) > 1 and 0 in labels and shifted_labels in label_sets:
            raise InputError(f"Some lists in {path} count their labels from 0 and others from 1. Use one numbering.")
    return [str(entry.label) for entry in entries]


def _is_one_to_one(pairs: set[tuple[int, str]]) -> bool:
    labels, directories = zip(*pairs, strict=True)
    return len(pairs) == len(set(labels)) == len(set(directories))


def apply_split_lists(catalog: Catalog, path: Path) -> Catalog:
    """Assign splits from list files. In a domain that has lists, unlisted images are dropped.

    Args:
        catalog: The dataset.
        path: A list file, or a directory of list files.

    Returns:
        The catalog with the new splits.

    Raises:
        InputError: If there are no lists, or an entry matches no image or has two splits.
    """
    files = [path] if path.is_file() else list_files(path)
    if not files:
        raise InputError(f"Found no split lists in {path}: files such as photo_train.txt, of `path label` lines.")
    try:
        split, is_listed = _match_entries(catalog, read_lists(files))
    except InputError as error:
        raise InputError(f"The split lists in {path} do not fit {catalog.name}: {error}") from error
    is_included = is_listed | ~np.isin(catalog.domain, catalog.domain[is_listed])
    warnings = catalog.warnings
    if not is_included.all():
        example = catalog.names[int(is_included.argmin())]
        warnings += (
            f"Left out {format_count(int((~is_included).sum()), 'image')} on no split list, such as {example}.",
        )
    return (
        replace(catalog, split=split, warnings=warnings).select(np.flatnonzero(is_included)).add_metadata_files(files)
    )


def apply_official_split_lists(catalog: Catalog, data: Path) -> Catalog:
    """Apply official (`_kfold`) lists in or beside `data` if they list exactly these images, or else warn."""
    if np.isin(catalog.split, ("val", "test")).any():
        return catalog
    domains = tuple(f"{name.lower()}_" for name in catalog.domain_names)

    def is_official_list(file: Path) -> bool:
        return file.stem.lower().startswith(domains) and file.stem.lower().endswith("_kfold")

    warnings = []
    for directory in dict.fromkeys(base / name for base in (data, data.parent) for name in LIST_DIRECTORIES):
        if not (files := list_files(directory, is_official_list)):
            continue
        try:
            split, is_listed = _match_entries(catalog, read_lists(files))
            if is_listed.all():
                return replace(catalog, split=split).add_metadata_files(files)
            reason = f"they do not list {catalog.names[int(is_listed.argmin())]}."
        except InputError as error:
            reason = str(error)
        warnings.append(f"The split lists in {directory.name}/ are not used: {reason}")
    return replace(catalog, warnings=(*catalog.warnings, *warnings))


def _match_entries(catalog: Catalog, entries: list[ListEntry]) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's split and whether it is listed. Entries match by domain, class and file stem."""
    images = defaultdict(list)
    for index, (name, domain, label) in enumerate(
        zip(catalog.names, catalog.domain.tolist(), catalog.label.tolist(), strict=True)
    ):
        images[domain, label, _normalize_stem(name)].append(index)
    domains = {normalize_name(name): index for index, name in enumerate(catalog.domain_names)}
    classes = {normalize_name(name): index for index, name in enumerate(catalog.classes)}
    first_label = min(1, min(entry.label for entry in entries))
    # Ignore entries for domains that are not in the catalog, unless no entry would remain.
    entries = [entry for entry in entries if not entry.domain or normalize_name(entry.domain) in domains] or entries
    split = catalog.split.copy()
    is_listed = np.zeros(len(catalog), dtype=bool)
    for entry in entries:
        domain = domains.get(normalize_name(entry.domain or entry.path.partition("/")[0]))
        if len(domains) == 1 and not entry.domain:
            domain = 0
        label = classes.get(normalize_name(entry.directory), entry.label - first_label)
        matches = images.get((domain, label, _normalize_stem(entry.path)), [])
        for normalize in (normalize_name, str):
            if len(matches) > 1:
                matches = [
                    index
                    for index in matches
                    if normalize(f"/{catalog.names[index]}").endswith(normalize(f"/{entry.path}"))
                ]
        if not matches and entry.path != PACS_DAMAGED_FILE:
            raise InputError(f"no image matches {entry.path}.")
        for index in matches:
            if is_listed[index] and split[index] != entry.split:
                raise InputError(f"{entry.path} is listed for both {split[index]} and {entry.split}.")
            split[index] = entry.split
            is_listed[index] = True
    return split, is_listed


def _normalize_stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return normalize_name(name.rpartition(".")[0] or name)


LAYOUTS.register("list-files")(
    Layout("classification", "list files of `path label` lines", is_list_dataset, read, order=40)
)
