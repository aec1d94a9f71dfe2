"""The one path from a user's data to what a trainer consumes.

    path -> load_catalog() -> Catalog -> prepare_dataset() -> PreparedDataset

`load_catalog` lists the files and labels. `prepare_dataset` decodes each image once, splits the data set and
validates it. Later stages receive its result, and do not read the image files again.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

from advstyle.data.catalog import Catalog
from advstyle.data.intensity import IntensityRule
from advstyle.data.options import DEFAULT_DATA_OPTIONS, DataOptions
from advstyle.data.scan import ScannedCatalog
from advstyle.data.split import Split, resolve_source_names
from advstyle.data.store import ImageStore, open_store
from advstyle.data.validation import validate_split
from advstyle.data.walk import describe_unused_files
from advstyle.datasets import read_catalog
from advstyle.errors import InputError
from advstyle.runs import formats
from advstyle.settings import Settings
from advstyle.tasks import TASKS


@dataclass(frozen=True, eq=False)
class PreparedDataset:
    """A decoded, split and validated data set. Use it as a context manager, which closes `store`.

    Attributes:
        catalog: The names, labels and domains of the images, with their scan and the run's intensity rule.
        store: The images at the run's `image_size`, in the disk cache.
        split: The indices of the training, validation and target images.
        classes: The classes of a model that trains on `split`.
        record: The description of the data that `run.json` stores.
        warnings: Problems that do not prevent training.
    """

    catalog: ScannedCatalog
    store: ImageStore
    split: Split
    classes: list[str]
    record: formats.DataRecord
    warnings: list[str]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.store.close()


def load_catalog(
    data: str | Path, task: str = "classification", options: DataOptions = DEFAULT_DATA_OPTIONS, **overrides: Any
) -> Catalog:
    """List the images and labels of a data set, without decoding an image.

    Args:
        data: A directory, a label table, a list file, a parquet file, or the name of a downloadable data set.
        task: The name of the task, which determines the supported layouts.
        options: How to read the labels.
        **overrides: Fields of `options` to replace.

    Returns:
        The catalog. Its `warnings` name every file under `data` that it does not use.

    Raises:
        InputError: If `data` does not exist or matches no layout.
    """
    options = replace(options, **overrides)
    task_class = TASKS[task]
    path = _make_absolute(data)
    downloaded_path = None if path.exists() else task_class.download_dataset(str(data).lower())
    if not downloaded_path and not (str(data) and path.exists()):
        raise InputError(f"No such file or directory: {str(data)!r}. Give the path of your data, or 'pacs'.")
    path = downloaded_path or path

    catalog = read_catalog(path, task, options)
    if downloaded_path:
        catalog = replace(catalog, name=str(data).lower())
    split_lists = None if options.split_lists is None else _make_absolute(options.split_lists)
    catalog = task_class.complete_catalog(catalog, path, split_lists)
    if warning := describe_unused_files(path, catalog.list_used_files()):
        catalog = replace(catalog, warnings=(*catalog.warnings, warning))
    return catalog


def prepare_dataset(
    catalog: Catalog, sources: Sequence[str], settings: Settings, stored: formats.RunMetadata | None = None
) -> PreparedDataset:
    """Decode, split and validate a data set for one run.

    Args:
        catalog: The result of `load_catalog`.
        sources: The source domains. Every other domain is a target domain.
        settings: The run's settings. `task`, `image_size` and `split_seed` are used.
        stored: The `run.json` of an existing run, whose split and intensity rule are repeated.

    Returns:
        The prepared data set.

    Raises:
        InputError: If an image is unreadable, or the data cannot be trained on.
    """
    task_class = TASKS[settings.task]
    sources = resolve_source_names(catalog, sources)
    stored_rule = IntensityRule.from_json(stored["preprocessing"].get("intensity")) if stored else None
    if stored_rule and (stored_rule.per_file or stored_rule.rescales_jpeg2000):  # a refitted rule would differ
        catalog = replace(catalog, intensity=stored_rule)
    store = open_store(catalog, settings.image_size, sources)
    catalog = ScannedCatalog.from_scan(replace(catalog, intensity=store.intensity), store.scan)

    stored_split = stored["data"]["split"] if stored else None
    split = task_class.split_dataset(catalog, sources, settings.split_seed, stored_split)
    findings = [*task_class.validate_labels(catalog), *task_class.validate_split(catalog, split)]
    warnings = validate_split(catalog, split, findings)

    record = {
        "name": catalog.name,
        "fingerprint": store.fingerprint,
        "sources": split.sources,
        "split": split.description,
        **task_class.get_data_record(catalog),
    }
    if catalog.columns:
        record["columns"] = catalog.columns
    classes = task_class.get_classes(catalog, split)
    return PreparedDataset(catalog, store, split, classes, cast(formats.DataRecord, record), warnings)


def _make_absolute(path: str | Path) -> Path:
    """Unlike `Path.resolve`, keep symbolic links: the layout depends on the link's own name and siblings."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
