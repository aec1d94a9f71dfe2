"""The readers of data sets on disk. Each module registers its layouts in `LAYOUTS`."""

import os
from dataclasses import replace
from pathlib import Path

from advstyle.data.catalog import Catalog
from advstyle.data.options import DataOptions
from advstyle.data.walk import IMAGE_SUFFIXES, describe_unused_files
from advstyle.datasets.layout import LAYOUTS, Layout, get_layouts
from advstyle.datasets.table import JSON_LINES, SUFFIXES, get_option_name
from advstyle.errors import InputError, MissingColumnError

__all__ = ["LAYOUTS", "DataOptions", "Layout", "read_catalog"]

_READABLE_SUFFIXES = (*IMAGE_SUFFIXES, *SUFFIXES, JSON_LINES, ".txt", ".parquet")


def read_catalog(path: Path, task: str, options: DataOptions) -> Catalog:
    """Read the existing, absolute `path` with the first layout of `task` that recognizes it."""
    layouts = get_layouts(task)
    try:
        layout = next((layout for layout in layouts if layout.bind_options(options).recognizes(path)), None)
        if layout is None:
            supported = "; ".join(layout.describe for layout in layouts)
            raise InputError(f"Cannot read {path} as {task} data. Give one of these, unpacked: {supported}.")
        if not layout.has_columns and (
            names := [get_option_name(role) for role, name in options.get_columns_by_role().items() if name]
        ):
            options_text = ", ".join(names)
            raise MissingColumnError(f"{path} is read as {layout.describe}, which has no columns. Omit {options_text}.")
        catalog = layout.bind_options(options).read(path)
    except MissingColumnError:
        raise
    except InputError as error:  # files of unsupported types are often the cause
        if str(path) + os.sep not in str(error) and (warning := describe_unused_files(path, (), _READABLE_SUFFIXES)):
            raise InputError(f"{error} {warning}") from error
        raise
    return replace(catalog, columns=options.get_column_options())
