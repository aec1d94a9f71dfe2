"""Reads `domain/class/image` and `class/image` directories, with split directories at any level."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from advstyle.data.catalog import Catalog, Files, Groups
from advstyle.data.options import DataOptions
from advstyle.data.walk import walk_directory
from advstyle.datasets import manifest, roles
from advstyle.datasets.layout import LAYOUTS, Layout, find_adjacent_masks, is_clip_name, is_mask_directory_name
from advstyle.datasets.manifest import has_label_name, require_no_unread_labels
from advstyle.datasets.table import concatenate_tables
from advstyle.datasets.tree import ImageDirectory, find_labeled_directories, is_class_clip_tree, truncate_to_class_depth
from advstyle.errors import InputError, MissingColumnError

_ADVICE = "Arrange them as domain/class/image or class/image, or give a CSV file of paths and labels."


def read_class_directories(root: Path, options: DataOptions) -> Catalog:
    """Read the classes from the directories, or from a label table if the directories cannot be the classes."""
    listing = list(walk_directory(root))
    if not listing:
        raise InputError(f"Found no images in {root}. {_ADVICE}")
    adjacent_masks = {parts: find_adjacent_masks(files) for parts, files in listing}
    listing = [(parts, [file for file in files if file not in adjacent_masks[parts]]) for parts, files in listing]
    directories = find_labeled_directories(root, listing)
    tables = manifest.find_candidate_tables(root)
    has_column_options = any(name for role, name in options.get_columns_by_role().items() if role != "group")
    if tables and (has_column_options or len({directory.levels for directory in directories}) < 2):
        return manifest.read_files(root, tables, options)
    if not directories:
        has_masks = any(adjacent_masks.values()) or any(
            is_mask_directory_name(part) for parts, _ in listing for part in parts
        )
        hint = " For images and masks, give `task='segmentation'`." if has_masks else ""
        raise InputError(f"The images in {root} are in no class directories. {_ADVICE}{hint}")
    directories = truncate_to_class_depth(directories, _ADVICE)
    has_clips = is_class_clip_tree(directories)
    clips = [_find_clip(directory, has_clips) for directory in directories for _ in directory.files]
    warnings = []
    if has_clips:
        warnings.append(f"The directories are read as class/clip/image, such as {'/'.join(directories[0].levels)}.")
        directories = [replace(directory, levels=directory.levels[:1]) for directory in directories]
    names = [name for directory in directories for name in directory.list_paths()]
    catalog = Catalog.build(
        root.name,
        names,
        Files([f"{root}/{name}" for name in names]),
        labels=[directory.levels[-1] for directory in directories for _ in directory.files],
        domains=[directory.levels[0] for directory in directories for _ in directory.files]
        if directories[0].levels[1:]
        else None,
        splits=[directory.split for directory in directories for _ in directory.files],
        notes=warnings,
        groups=None if "group" in options.get_columns_by_role() else Groups.from_column("clip", clips),
    )
    if has_column_options or (options.get_columns_by_role().get("group") and not tables):
        raise MissingColumnError(f"A column is named, but {root} holds no CSV file. Give the path of one.")
    if tables:
        catalog = _apply_tables(catalog, tables, options)
    if "label" not in options.get_columns_by_role():
        require_no_unread_labels(root, catalog)
    return catalog


def _find_clip(directory: ImageDirectory, has_clips: bool) -> str | None:
    """Return the group name of the frames in `directory`, or None if it is not a clip's directory."""
    if has_clips:
        return "/".join(filter(None, (directory.split, *directory.levels)))
    is_clip = directory.parts[-1] != directory.levels[-1] and is_clip_name(directory.parts[-1])
    return "/".join(directory.parts) if is_clip else None


def _apply_tables(catalog: Catalog, files: list[Path], options: DataOptions) -> Catalog:
    """Take groups from the tables beside class directories, and reject a table whose labels contradict them."""
    is_group_required = bool(options.get_columns_by_role().get("group"))
    try:
        table = concatenate_tables([manifest.read_manifest_table(file, options) for file in files])
        roles.require_named_columns(table, options)
        groups = roles.read_groups(table, options)
        rows = {file: row for row, file in enumerate(manifest.locate_rows(table)[1])}
    except InputError as error:
        if is_group_required:
            raise
        # A table with another name may be unrelated to the images.
        warnings = [f"{files[0].name} is not used: {error}"] if manifest.has_conventional_name(files[0]) else []
        return replace(catalog, warnings=(*catalog.warnings, *warnings))
    catalog = catalog.add_metadata_files(files)
    if groups:
        index = np.append(groups.index, -1)[[rows.get(file, -1) for file in catalog.images.list_files()]]
        catalog = replace(catalog, groups=replace(groups, index=index))
    if "label" in options.get_columns_by_role():
        return catalog
    # A single level of directories could also be the domains, with the classes in a column.
    labeled_files = zip(catalog.images.list_files(), catalog.label.tolist(), strict=True)
    label_by_row = {rows[file]: label for file, label in labeled_files if file in rows}
    is_label_table = has_label_name(files[0])
    columns = {}
    if (is_label_table or manifest.has_conventional_name(files[0])) and len(catalog.domain_names) == 1:
        columns = {name: table.unassigned_columns[name] for name in roles.find_categorical_columns(table)}
    if "label" in table.cells and is_label_table:
        columns = {table.column_names["label"]: table.cells["label"]} | columns
    for name, cells in columns.items():
        if len({(label, cells[row]) for row, label in label_by_row.items()}) > len(set(label_by_row.values())):
            raise InputError(
                f"Cannot tell whether the classes are the directories or a column of {table.path}, such as {name!r}. "
                f"{roles.format_column_advice(table, 'label')} For the directories, set `label_column='none'`."
            )
    advice = roles.format_column_advice(table, "label")
    note = f"The classes are the directories, not a column of {table.path.name}. {advice}"
    return (
        replace(catalog, warnings=(*catalog.warnings, note))
        if "label" in table.cells or table.unassigned_columns
        else catalog
    )


LAYOUTS.register("folders")(
    Layout(
        "classification",
        "a directory of domain/class/image or class/image",
        lambda path, options: path.is_dir(),
        read_class_directories,
        order=90,
        has_columns=True,
    )
)
