"""Export of PyTorch datasets to the cache as image files and a manifest.

The export is validated, fingerprinted and read by worker processes like any dataset on disk."""

import csv
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import numpy as np
from PIL import Image

from advstyle.errors import InputError
from advstyle.files import get_cache_directory

if TYPE_CHECKING:
    from torch.utils.data import Dataset

DataSource = Union[str, Path, "Dataset[Any]", Mapping[str, "Dataset[Any]"]]
_MANIFEST_NAME = "dataset.csv"
_ITEM_FORMAT = 'Each item must be (image, label), or a dict with "image" and "label".'


def materialize_dataset(data: DataSource) -> str | Path:
    """Return a path from which `data` can be read.

    Args:
        data: A path, a dataset, or a mapping from domain name to dataset.

    Returns:
        `data` if it is a path, or else the manifest of its export in the cache.

    Raises:
        InputError: If a dataset is empty, or an item is not an image and a label.
    """
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    domains = data if isinstance(data, Mapping) else {"dataset": data}
    cache_directory = get_cache_directory() / "datasets"
    cache_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
        staging_directory = Path(temporary_directory, "dataset")
        staging_directory.mkdir()
        export_directory = cache_directory / _write_datasets(domains, staging_directory)
        try:
            staging_directory.rename(export_directory)
        except OSError:
            if not export_directory.is_dir():  # otherwise identical data is already cached
                raise
    return export_directory / _MANIFEST_NAME


def _write_datasets(domains: Mapping[Any, Any], directory: Path) -> str:
    """Write the images and the manifest to `directory`, and return a hash of the content."""
    if not domains:
        raise InputError("`data` has no domain. Give a Dataset, or a mapping from each domain's name to its Dataset.")
    digest = hashlib.sha256()
    rows = [("path", "label", "domain")]
    for domain_index, (domain, dataset) in enumerate(domains.items()):
        classes = _get_class_names(dataset)
        previous_row_count = len(rows)
        for index, item in enumerate(_iterate_items(dataset, domain)):
            try:
                image, label = (item["image"], item["label"]) if isinstance(item, Mapping) else item[:2]
                pil_image = _convert_to_pil(image)
                class_name = _format_label(label, classes)
            except (TypeError, ValueError, LookupError) as error:
                raise InputError(f"Item {index} of {domain}: {error}. {_ITEM_FORMAT}") from None
            extension = "tif" if pil_image.mode in ("F", "I") else "png"
            relative_path = f"{domain_index}/{index}.{extension}"
            path = directory / relative_path
            path.parent.mkdir(exist_ok=True)
            pil_image.save(path, compress_level=1)
            rows.append((relative_path, class_name, str(domain)))
            digest.update(ascii(rows[-1]).encode() + path.read_bytes())
        if len(rows) == previous_row_count:
            raise InputError(f"{domain} holds no images.")
    with (directory / _MANIFEST_NAME).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return digest.hexdigest()[:16]


def _iterate_items(dataset: Any, domain: Any) -> Iterator[Any]:
    from torch.utils.data import DataLoader, IterableDataset  # lazy: reading a path does not need PyTorch

    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    if isinstance(dataset, str | DataLoader) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"{domain} is a {type(dataset).__name__}. Give a torch Dataset, such as a loader's `dataset`.")
    return (dataset[index] for index in range(len(dataset)))


def _get_class_names(dataset: Any) -> Sequence[str] | None:
    """Return the `classes` attribute of a torchvision dataset, unwrapping any `Subset`."""
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    return classes if isinstance(classes, list | tuple) else None


def _format_label(label: Any, classes: Sequence[str] | None) -> str:
    if isinstance(label, str):
        return label
    values = np.asarray(label)
    if values.size != 1 or values.dtype.kind not in "biuf" or not float(values.item()).is_integer():
        raise ValueError("its label is not one class's name or number")
    class_index = int(values.item())
    return str(classes[class_index] if classes and class_index >= 0 else class_index)


def _convert_to_pil(image: Any) -> Image.Image:
    """Convert a `(C, H, W)` tensor, an `(H, W, C)` array, or either of shape `(H, W)`, to a PIL image."""
    if isinstance(image, Image.Image):
        return image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV") else image
    if hasattr(image, "movedim"):
        image = image.detach().cpu().float() if image.is_floating_point() else image.cpu()
        image = image.numpy() if image.ndim != 3 or len(image) > 4 else image.movedim(0, 2).numpy()
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"its image, of shape {pixels.shape}, is not grey, RGB or RGBA")
    if pixels.dtype.kind == "f":
        if not (pixels.min() > -0.01 and pixels.max() < 1.01):
            raise ValueError("its image is not from 0 to 1. Leave Normalize out of its transform: training does that")
        pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
