"""Builds a catalog from one entry per image, or from several data sets. Re-ID and segmentation layouts share this."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from advstyle.data.catalog import Catalog, Files
from advstyle.data.findings import Finding, format_count, raise_if_fatal
from advstyle.data.label_map import ClassList
from advstyle.data.options import DEFAULT_DATA_OPTIONS
from advstyle.data.walk import is_system_file, walk_directory
from advstyle.datasets.layout import LAYOUTS, Layout, get_layouts
from advstyle.errors import InputError

_COLLECTION_ORDER = 70  # after the layouts of specific data sets, and before those that accept any directory


class Entry(NamedTuple):
    """One image. Paths are relative to the data directory, with `/` as the separator."""

    image: str
    split: str = ""
    domain: str | None = None
    identity: str | None = None
    camera: int = -1
    mask: str | None = None


def list_images(root: Path, subdirectory: str = "") -> list[str]:
    """Return the images in and below `root/subdirectory`, relative to `root`. A missing directory has none."""
    if not (root / subdirectory).is_dir():
        return []
    return [
        "/".join(filter(None, (subdirectory, *parts, name)))
        for parts, names in walk_directory(root / subdirectory)
        for name in names
    ]


def remove_suffix(path: str) -> str:
    """Return `path` without its file extension."""
    return path.rpartition(".")[0]


def pair_masks(images: Iterable[tuple[str, str]], masks: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Match each image with the mask that has the same key, ignoring case.

    Args:
        images: `(key, path)` pairs.
        masks: `(key, path)` pairs.

    Returns:
        `(image path, mask path)` pairs.

    Raises:
        InputError: If an image has no mask, or several.
    """
    masks_by_key = defaultdict(list)
    for key, mask in masks:
        masks_by_key[key.casefold()].append(mask)
    matches = [(image, masks_by_key[key.casefold()]) for key, image in images]
    problems = {
        "with no mask. Add masks, or remove:": [image for image, paths in matches if not paths],
        "with several masks. Keep one:": [f"{image}: {' and '.join(paths)}" for image, paths in matches if paths[1:]],
    }
    raise_if_fatal(
        Finding("pairs", f"{format_count(len(cases), 'image')} {problem}", cases, fatal=True)
        for problem, cases in problems.items()
        if cases
    )
    return [(image, paths[0]) for image, paths in matches]


def build_catalog(
    root: Path, entries: Sequence[Entry], class_list: ClassList | None = None, warnings: Iterable[str] = ()
) -> Catalog:
    """Build the catalog of `entries`. With a `class_list` they have masks, and otherwise identities."""
    return Catalog.build(
        root.name,
        [entry.image for entry in entries],
        Files([f"{root}/{entry.image}" for entry in entries]),
        labels=[entry.identity for entry in entries],
        domains=[entry.domain or root.name for entry in entries],
        splits=[entry.split for entry in entries],
        cameras=[entry.camera for entry in entries],
        masks=None if class_list is None else Files([f"{root}/{entry.mask}" for entry in entries]),
        class_list=class_list,
        notes=warnings,
    )


def list_subdirectories(parent: Path) -> list[Path]:
    """Return the sorted subdirectories of `parent`, without hidden and system directories."""
    return sorted(path for path in parent.glob("*/") if path.is_dir() and not is_system_file(path.name))


def _find_members(task: str, root: Path) -> dict[str, tuple[Layout, Path]]:
    """Find the data sets in the subdirectories of `root`, or one level lower, where archives often unpack."""
    layouts = [
        layout.bind_options(DEFAULT_DATA_OPTIONS) for layout in get_layouts(task) if layout.order < _COLLECTION_ORDER
    ]
    members = {}
    for top in list_subdirectories(root):
        for candidates in ([top], list_subdirectories(top)):
            matches = {path: layout for path in candidates for layout in reversed(layouts) if layout.recognizes(path)}
            for path, layout in matches.items():
                name = top.name if len(matches) == 1 else f"{top.name}/{path.name}"
                members[name] = layout, path
            if matches:
                break
    return members


def _is_collection(task: str, root: Path) -> bool:
    return root.is_dir() and bool(_find_members(task, root))


def _read_collection(task: str, root: Path) -> Catalog:
    """Concatenate data sets. One with a single domain contributes a domain named after its directory."""
    members = _find_members(task, root)
    catalogs = {name: layout.read(path) for name, (layout, path) in members.items()}
    first_name, first_catalog = next(iter(catalogs.items()))
    domains_by_member = {
        name: catalog.domain_names if len(catalog.domain_names) > 1 else [name] for name, catalog in catalogs.items()
    }
    domain_counts = Counter(domain for names in domains_by_member.values() for domain in names)
    image_names = []
    domains = []
    labels = []
    for name, catalog in catalogs.items():
        if catalog.class_list != first_catalog.class_list:
            raise InputError(f"{first_name} and {name} have different classes. Give the directory of just one.")
        directory = members[name][1].relative_to(root).as_posix()
        unique_domains = [
            domain if domain_counts[domain] == 1 or domain == name else f"{name}/{domain}"
            for domain in domains_by_member[name]
        ]
        image_names += [f"{directory}/{image}" for image in catalog.names]
        domains += [unique_domains[index] for index in catalog.domain]
        labels += [None if label < 0 else f"{name}/{catalog.classes[label]}" for label in catalog.label]
    parts = catalogs.values()
    masks = [file for part in parts if part.masks for file in part.masks.list_files()]
    return Catalog.build(
        root.name,
        image_names,
        Files([file for part in parts for file in part.images.list_files()]),
        labels=labels,
        domains=domains,
        splits=np.concatenate([part.split for part in parts]).tolist(),
        cameras=np.concatenate([part.camera for part in parts]).tolist(),
        masks=Files(masks) if masks else None,
        class_list=first_catalog.class_list,
        notes=[warning for part in parts for warning in part.warnings],
        metadata_files=[file for part in parts for file in part.metadata_files],
    )


for _task in ("reid", "segmentation"):
    LAYOUTS.register(f"{_task}-collection")(
        Layout(
            _task,
            "a directory of such data sets",
            partial(_is_collection, _task),
            partial(_read_collection, _task),
            _COLLECTION_ORDER,
        )
    )
