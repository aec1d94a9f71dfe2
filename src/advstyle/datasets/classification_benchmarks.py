"""Public classification benchmarks.

PACS is by Li, Yang, Song and Hospedales (ICCV 2017), and VLCS by Fang, Xu and Rockmore (ICCV 2013). ImageNet-C and
CIFAR-C are by Hendrycks and Dietterich (ICLR 2019); each of their corruptions is a domain.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from advstyle.data.catalog import Catalog, Files
from advstyle.data.corruptions import CORRUPTIONS, SEVERITIES
from advstyle.data.decode import is_readable
from advstyle.data.walk import walk_directory
from advstyle.datasets.entries import list_subdirectories
from advstyle.datasets.layout import LAYOUTS, Layout
from advstyle.errors import InputError
from advstyle.files import PinnedFile, download_pinned_file
from advstyle.runtime import map_ordered

PACS_CLASSES = ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]
PACS_COUNTS = {
    "art_painting": [379, 255, 285, 184, 201, 295, 449],
    "cartoon": [389, 457, 346, 135, 324, 288, 405],
    "photo": [189, 202, 182, 186, 199, 280, 432],
    "sketch": [772, 740, 753, 608, 816, 80, 160],
}
# Dassl skips this file as damaged, so a copy may lack it or hold it broken.
PACS_DAMAGED_FILE = "sketch/dog/n02103406_4068-1.png"

PACS_FILE = PinnedFile(
    "flwrlabs/pacs",
    "394113073258ead631f617d2e13bb377c0715c4b",
    "data/train-00000-of-00001.parquet",
    "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
    repository_type="dataset",
)

VLCS_CLASSES = ["bird", "car", "chair", "dog", "person"]
_VLCS_DOMAINS = {"caltech101", "labelme", "sun09", "voc2007", "caltech", "pascal", "sun"}
_DASSL_DOMAINS = ["caltech", "labelme", "pascal", "sun"]
_END_OF_JPEG = b"\xff\xd9"

_MAX_DAMAGED_COUNT = 5  # more indicate a broken download, which validation rejects

_CORRUPTION_NAMES = (*CORRUPTIONS, "speckle_noise", "gaussian_blur", "spatter", "saturate")
_SEVERITY_NAMES = tuple(str(level + 1) for level in range(SEVERITIES))
_ARCHIVES = ("noise", "blur", "weather", "digital", "extra")  # each may have been unpacked into its own directory


@dataclass(frozen=True, eq=False)
class CifarArrays:
    """An `ImageSource` of the rows of `.npy` files of equal length. `rows` index their concatenation."""

    paths: Sequence[str]
    rows: np.ndarray

    def iter_sources(self) -> Iterator[bytes]:
        for file_index, path in enumerate(self.paths):
            images = _open_array(Path(path))
            header = b"P6 %d %d 255\n" % (images.shape[2], images.shape[1])
            for row in self.rows[self.rows // len(images) == file_index] % len(images):
                yield header + images[row].tobytes()

    def select(self, indices: np.ndarray) -> "CifarArrays":
        return replace(self, rows=self.rows[indices])

    def list_files(self) -> Sequence[str]:
        return self.paths

    def get_selection_key(self) -> bytes:
        return self.rows.tobytes()


def download_pacs() -> Path:
    """Return the verified parquet file, in Hugging Face's cache. Raises `InputError` if the download fails."""
    advice = "Or give the path of a local copy: a directory of domain/class/image, or a parquet file."
    return download_pinned_file(PACS_FILE, "PACS", advice)


def name_pacs_classes(catalog: Catalog) -> Catalog:
    """Recognize PACS by its domains and image counts, and set its class names. Other data is returned unchanged."""
    for domain, counts in zip(catalog.domain_names, catalog.count_labels().tolist(), strict=True):
        expected = PACS_COUNTS.get(domain)
        if not expected or counts not in (expected, [expected[0] - (domain == "sketch"), *expected[1:]]):
            return catalog
    if all(name.isdigit() for name in catalog.classes) and (catalog.label >= 0).all():
        names = [
            f"{catalog.domain_names[domain]}/{PACS_CLASSES[label]}/{name.rpartition('/')[2]}"
            if name.split("/")[:-1] in ([], [catalog.domain_names[domain], catalog.classes[label]])
            else name
            for name, domain, label in zip(catalog.names, catalog.domain, catalog.label, strict=True)
        ]
        catalog = replace(catalog, classes=list(PACS_CLASSES), names=names)
    return drop_damaged_images(catalog, [name.endswith(PACS_DAMAGED_FILE) for name in catalog.names], "PACS")


def name_vlcs_classes(catalog: Catalog) -> Catalog:
    """Give VLCS DomainBed's class names, and drop its truncated JPEG. Other data is returned unchanged."""
    domains = [name.lower() for name in catalog.domain_names]
    if domains == _DASSL_DOMAINS and catalog.classes == list("01234"):
        catalog = replace(catalog, classes=list(VLCS_CLASSES))
    if catalog.classes != VLCS_CLASSES or not _VLCS_DOMAINS.issuperset(domains):
        return catalog
    return drop_damaged_images(catalog, [not _has_jpeg_end_marker(source) for source in catalog.iter_sources()], "VLCS")


def _has_jpeg_end_marker(source: bytes | Path) -> bool:
    """Find a truncated file without decoding it. Its name differs between copies of VLCS."""
    if isinstance(source, bytes):
        return source.endswith(_END_OF_JPEG)
    with suppress(OSError), source.open("rb", buffering=0) as file:
        file.seek(-len(_END_OF_JPEG), os.SEEK_END)
        return file.read() == _END_OF_JPEG
    return False


def drop_damaged_images(catalog: Catalog, suspects: list[bool], title: str) -> Catalog:
    """Drop the `suspects` that cannot be decoded, with a warning that names the data set `title`."""
    indices = np.flatnonzero(suspects)
    readable = map_ordered(is_readable, catalog.iter_sources(indices))
    damaged = [index for index, is_valid in zip(indices, readable, strict=True) if not is_valid]
    if not 0 < len(damaged) <= _MAX_DAMAGED_COUNT:
        return catalog
    warnings = [f"Left out {catalog.names[index]}, which is damaged in this copy of {title}." for index in damaged]
    return replace(catalog.select(np.delete(np.arange(len(catalog)), damaged)), warnings=(*catalog.warnings, *warnings))


def _find_corruption_directories(root: Path) -> list[Path]:
    """Find the directories that are named after a corruption and contain `severity/class/`.

    A user's domains named `fog` or `snow` lack that structure.
    """

    def has_severities(directory: Path) -> bool:
        levels = list_subdirectories(directory)
        return bool(levels) and all(level.name in _SEVERITY_NAMES and list_subdirectories(level) for level in levels)

    parents = (root, *(root / archive for archive in _ARCHIVES))
    candidates = [root, *(parent / name for parent in parents for name in _CORRUPTION_NAMES)]
    return [path for path in candidates if path.name in _CORRUPTION_NAMES and path.is_dir() and has_severities(path)]


def _read_imagenet_c(root: Path) -> Catalog:
    names: list[str] = []
    labels: list[str] = []
    domains: list[str] = []
    for directory in _find_corruption_directories(root):
        for parts, files in walk_directory(directory):
            if len(parts) >= 2:
                prefix = directory.relative_to(root).joinpath(*parts).as_posix()
                names += [f"{prefix}/{name}" for name in files]
                labels += [parts[1]] * len(files)
                domains += [directory.name] * len(files)
    return Catalog.build(root.name, names, Files([f"{root}/{name}" for name in names]), labels=labels, domains=domains)


def is_imagenet_c(catalog: Catalog) -> bool:
    """Return whether this is the complete ImageNet-C, to which AlexNet's published errors apply."""
    class_names = [catalog.classes[label] for label in np.unique(catalog.label)]
    if len(class_names) != 1000 or not all(re.fullmatch(r"n[0-9]{8}", name) for name in class_names):
        return False
    sizes = Counter(tuple(name.split("/")[-4:-2]) for name in catalog.names)
    counts = {sizes[name, level] for name in CORRUPTIONS for level in _SEVERITY_NAMES}
    return len(counts) == 1 and counts != {0}


def _open_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, OSError) as error:
        raise InputError(f"Cannot read {path}: {error}. Unpack it again.") from None


def _find_corruption_arrays(root: Path) -> list[Path]:
    return [path for name in _CORRUPTION_NAMES if (path := root / f"{name}.npy").is_file()]


def _read_cifar_c(root: Path) -> Catalog:
    paths = _find_corruption_arrays(root)
    labels = _open_array(root / "labels.npy")
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise InputError(f"{root / 'labels.npy'} must hold one integer for each image.")
    for path in paths:
        images = _open_array(path)
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[::3] != (len(labels), 3):
            raise InputError(
                f"{path} holds {images.dtype} {images.shape}, not uint8 ({len(labels)}, height, width, 3) "
                "to match labels.npy."
            )
    return Catalog.build(
        root.name,
        [f"{path.name}[{row}]" for path in paths for row in range(len(labels))],
        CifarArrays([str(path) for path in paths], np.arange(len(paths) * len(labels))),
        labels=[str(label) for label in labels.tolist()] * len(paths),
        domains=[name for path in paths for name in [path.stem] * len(labels)],
        metadata_files=[root / "labels.npy"],
    )


LAYOUTS.register("imagenet-c")(
    Layout(
        "classification",
        "ImageNet-C",
        lambda path: bool(_find_corruption_directories(path)),
        _read_imagenet_c,
        order=20,
    )
)
LAYOUTS.register("cifar-c")(
    Layout("classification", "CIFAR-C", lambda path: bool(_find_corruption_arrays(path)), _read_cifar_c, order=20)
)
