"""The layouts of re-identification: a table, a directory per identity, Market-1501, MSMT17 and VIPeR.

None of these data sets is ever downloaded.
"""

import re
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np

from advstyle.data.catalog import Catalog, Files, normalize_name
from advstyle.data.options import DataOptions
from advstyle.data.split import shuffle_identities
from advstyle.data.walk import walk_directory
from advstyle.datasets import roles
from advstyle.datasets.entries import Entry, build_catalog, list_images, remove_suffix
from advstyle.datasets.layout import LAYOUTS, Layout
from advstyle.datasets.locate import get_relative_names
from advstyle.datasets.manifest import find_candidate_tables, find_full_manifests, locate_rows, read_manifest_table
from advstyle.datasets.roles import find_label_typos
from advstyle.datasets.table import (
    DOMAIN_ALIASES,
    PATH_ALIASES,
    SPLIT_ALIASES,
    Table,
    has_header,
    is_missing,
    normalize_integer,
    read_text,
)
from advstyle.datasets.tree import find_labeled_directories, truncate_to_class_depth
from advstyle.errors import InputError

_MARKET_SPLITS = {"bounding_box_train": "train", "query": "query", "bounding_box_test": "gallery"}
_MARKET_NAME = re.compile(r"(-?[0-9]+)_c([0-9]{1,6})", re.IGNORECASE)
_MARKET_JUNK_IDENTITY = -1  # the protocol discards it. Identity 0, a distractor, stays in the gallery.

_MSMT17_PARTS = {"train": "train", "query": "test", "gallery": "test"}  # each part numbers its identities from 0
_MSMT17_LINE = re.compile(r"((?:\S*/)?[^_/\s]+_[^_/\s]+_([0-9]{1,6})_\S+)\s+([0-9]+)")

_VIPER_SPLITS = {"cam_a": "query", "cam_b": "gallery"}

_SPLIT_NAMES = _MARKET_SPLITS | {"probe": "query", "gallery": "gallery"}
_CAMERA_DIRECTORY = re.compile(r"cam(era)?[-_ ]?([0-9]+|[a-z])|cam(era)?[-_ ].+", re.IGNORECASE)
_ADVICE = "Arrange them as identity/image, alone or in train/, query/ and gallery/, or give a CSV file of them."

_IDENTITY_ALIASES = {
    "path": (*PATH_ALIASES, "image_id"),
    "label": ("identity", "person_id", "pid", "person", "label", "class", "individual_id", "vehicle_id", "id"),
    "camera": ("camera", "camera_id", "cam_id", "cam"),
    "domain": DOMAIN_ALIASES,
    "split": SPLIT_ALIASES,
}
JUNK = "-1"


def read_identity_directories(root: Path) -> Catalog:
    """Read `identity/image`, with directories for splits, domains or cameras at any level."""
    directories = []
    for directory in find_labeled_directories(root, list(walk_directory(root)), _SPLIT_NAMES):
        levels = tuple(level for level in directory.levels if not _CAMERA_DIRECTORY.fullmatch(level))
        if levels:
            directories.append(replace(directory, levels=levels))
    if not directories:
        raise InputError(f"Found no directories of identities in {root}. {_ADVICE}")
    directories = truncate_to_class_depth(directories, _ADVICE)
    images = [(directory, file) for directory in directories for file in directory.files]
    names = [name for directory in directories for name in directory.list_paths()]
    domains = [directory.levels[0] for directory, _ in images] if len(directories[0].levels) > 1 else None

    # A domain has cameras only if every one of its images names one.
    cameras = [_find_camera(directory.parts, file) for directory, file in images]
    domain_cameras = list(zip(domains or [""] * len(names), cameras, strict=True))
    incomplete_domains = {domain for domain, camera in domain_cameras if not camera}
    cameras = ["" if domain in incomplete_domains else camera for domain, camera in domain_cameras]
    return build_identity_catalog(
        root.name,
        names,
        Files([f"{root}/{name}" for name in names]),
        [directory.levels[-1] for directory, _ in images],
        domains,
        [directory.split for directory, _ in images],
        encode_camera_names(cameras),
        [],
    )


def _find_camera(parts: tuple[str, ...], file: str) -> str:
    """Return the camera from a directory such as `cam2` or a file name like Market-1501's, or ""."""
    for part in parts:
        if _CAMERA_DIRECTORY.fullmatch(part):
            return normalize_name(part)
    match = _MARKET_NAME.match(file)
    return str(int(match[2])) if match else ""


def is_market(path: Path) -> bool:
    """Recognize Market-1501 (Zheng et al., ICCV 2015), and DukeMTMC-reID, which has the same layout."""
    return (path / "bounding_box_train").is_dir() or (path / "bounding_box_test").is_dir()


def read_market(root: Path) -> Catalog:
    """Read the identity and the camera of each image from its file name."""
    entries = []
    for directory, split in _MARKET_SPLITS.items():
        for image in list_images(root, directory):
            match = _MARKET_NAME.match(image.rpartition("/")[2])
            if not match:
                raise InputError(f"{root / image} is not named like 0001_c1….jpg, by identity and camera. Rename it.")
            if int(match[1]) != _MARKET_JUNK_IDENTITY:
                entries.append(Entry(image, split, identity=str(int(match[1])), camera=int(match[2])))
    return build_catalog(root, entries)


def is_msmt17(path: Path) -> bool:
    """Recognize either release of MSMT17 (Wei et al., CVPR 2018)."""
    return (path / "list_query.txt").is_file() and (path / "list_gallery.txt").is_file()


def read_msmt17(root: Path) -> Catalog:
    """Read the list files. As in the standard protocol, `list_val.txt` is not used."""
    entries = []
    for split, part in _MSMT17_PARTS.items():
        directory = f"mask_{part}_v2" if (root / f"mask_{part}_v2").is_dir() else part
        list_file = root / f"list_{split}.txt"
        for line_number, line in enumerate(read_text(list_file).splitlines(), 1):
            if match := _MSMT17_LINE.fullmatch(line.strip()):
                identity = f"{part}-{int(match[3])}"
                entries.append(Entry(f"{directory}/{match[1]}", split, identity=identity, camera=int(match[2])))
            elif line.strip():
                raise InputError(
                    f"{list_file}, line {line_number}: expected a path like 0000/0000_000_01_….jpg and a number."
                )
    return build_catalog(root, entries).add_metadata_files(root / f"list_{split}.txt" for split in _MSMT17_PARTS)


def is_viper(path: Path) -> bool:
    """Recognize VIPeR (Gray, Brennan and Tao, PETS 2007), whose camera directories contain the images directly."""
    return all((path / name).is_dir() and any((path / name).glob("[0-9]*.*")) for name in _VIPER_SPLITS)


def read_viper(root: Path) -> Catalog:
    """Read VIPeR with a fixed split, since it has no official one.

    The first half of `shuffle_identities(..., 0)` is the test set, with camera A as the queries and camera B as the
    gallery. The second half is the training set.
    """
    entries = []
    identities = []
    for camera, (directory, split) in enumerate(_VIPER_SPLITS.items()):
        for image in list_images(root, directory):
            identities.append(remove_suffix(image).rpartition("/")[2].partition("_")[0])
            entries.append(Entry(image, split, identity=identities[-1], camera=camera))
    order = shuffle_identities(identities, 0)
    test_identities = set(order[: len(order) // 2])
    entries = [entry if entry.identity in test_identities else entry._replace(split="train") for entry in entries]
    return build_catalog(root, entries)


def is_identity_list(path: Path, options: DataOptions) -> bool:
    """Return whether `path` is a file, or a directory with an identity table."""
    if path.is_file() or (any(options.get_columns_by_role().values()) and find_candidate_tables(path)):
        return True
    return any(
        has_header(file, {role: _IDENTITY_ALIASES[role] for role in ("path", "label")})
        for file in _find_tables(path, options)
    )


def read(path: Path, options: DataOptions) -> Catalog:
    """Build a catalog from the table in or at `path`. Raise `InputError` if it is malformed or `group` is set."""
    if options.get_columns_by_role().get("group"):
        raise InputError("The validation split is already grouped by identity. Leave out `group`.")
    (file,) = [path] if path.is_file() else _find_tables(path, options)
    table = read_manifest_table(file, options, defaults=_IDENTITY_ALIASES)
    roles.require_named_columns(table, options)
    if "label" not in table.cells:
        raise roles.make_missing_column_error(table, "label", "identity")
    root, images = locate_rows(table)
    domains = roles.read_domains(table)
    return build_identity_catalog(
        path.stem if path.is_file() else path.name,
        get_relative_names(images, root or path),
        Files(images),
        roles.require_complete_column(table, "label", "identity", allowed=("Nan",)),
        domains,
        roles.read_splits(table, domains, extra_splits=("query", "gallery")),
        _read_cameras(table, domains),
        list(table.warnings),
    ).add_metadata_files([file])


def build_identity_catalog(
    name: str,
    names: list[str],
    images: Files,
    raw_identities: list[str],
    domains: list[str] | None,
    splits: list[str],
    cameras: list[int],
    warnings: list[str],
) -> Catalog:
    """Build a re-identification catalog, normalizing identities and dropping junk images (identity -1).

    Args:
        name: The dataset name.
        names: Each image's display name.
        images: The image files.
        raw_identities: Each image's identity, as written in the source.
        domains: Each image's domain, or None for a single domain.
        splits: Each image's split.
        cameras: Each image's camera index, or -1.
        warnings: Warnings to store in the catalog.

    Returns:
        A catalog whose classes are the identities, prefixed with their domains.
    """
    raw_identities = list(map(_normalize_identifier, raw_identities))
    typos = find_label_typos(raw_identities)
    identities = [typos.get(identity, identity) for identity in raw_identities]
    if domains is not None:  # identities are unique only within a domain
        identities = [f"{domain.casefold()}/{identity}" for domain, identity in zip(domains, identities, strict=True)]
    valid_rows = [row for row, identity in enumerate(raw_identities) if identity != JUNK]
    warnings = [*warnings, *(f"The identity {typo!r} is read as {identity!r}." for typo, identity in typos.items())]
    if junk_count := len(raw_identities) - len(valid_rows):
        warnings.append(f"Left out {junk_count:,} of the images for their identity {JUNK}, which marks junk.")
    return Catalog.build(
        name,
        [names[row] for row in valid_rows],
        images.select(np.array(valid_rows)),
        labels=[identities[row] for row in valid_rows],
        domains=domains and [domains[row] for row in valid_rows],
        splits=[splits[row] for row in valid_rows],
        cameras=[cameras[row] for row in valid_rows],
        notes=warnings,
    )


def encode_camera_names(names: list[str]) -> list[int]:
    """Return the index of each name in sorted order, and -1 for an empty name."""
    index_by_name = {name: index for index, name in enumerate(sorted({"", *names}), -1)}
    return [index_by_name[name] for name in names]


def _find_tables(directory: Path, options: DataOptions) -> list[Path]:
    """Return the manifest of `directory` or, if `options` names a column, its only candidate table."""
    if not any(options.get_columns_by_role().values()):
        return find_full_manifests(directory)
    if len(files := find_candidate_tables(directory)) > 1:
        raise InputError(f"{directory} holds several tables: {', '.join(file.name for file in files)}. Give one.")
    return files


def _normalize_identifier(cell: str) -> str:
    """Normalize Unicode and numeric forms, so that 7, 007 and 7.0 are equal."""
    text = normalize_integer(unicodedata.normalize("NFKC", cell))
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _read_cameras(table: Table, domains: list[str] | None) -> list[int]:
    """Return each row's camera index. Within a domain, either all rows or none must have a camera."""
    cells = table.cells.get("camera", [""] * len(table))
    names = ["" if is_missing(cell) else _normalize_identifier(cell).casefold().rstrip(".") for cell in cells]
    domain_keys = list(map(normalize_name, domains or [""] * len(names)))
    domains_with_cameras = {domain for domain, name in zip(domain_keys, names, strict=True) if name}
    for row, (domain, name) in enumerate(zip(domain_keys, names, strict=True)):
        if not name and domain in domains_with_cameras:
            raise InputError(
                f"{table.format_location(row)}: the camera is empty. Fill it in, or remove the row or the column."
            )
    return encode_camera_names(names)


LAYOUTS.register("market")(
    Layout("reid", f"Market-1501's or Duke's {', '.join(_MARKET_SPLITS)}", is_market, read_market)
)
LAYOUTS.register("msmt17")(Layout("reid", "MSMT17's directory with list_query.txt", is_msmt17, read_msmt17))
LAYOUTS.register("viper")(Layout("reid", "VIPeR's cam_a and cam_b", is_viper, read_viper))
LAYOUTS.register("identity-folders")(
    Layout("reid", "a directory for each identity", Path.is_dir, read_identity_directories, order=90)
)


LAYOUTS.register("identity-list")(
    Layout("reid", "a CSV or TSV file of paths and identities", is_identity_list, read, order=30, has_columns=True)
)
