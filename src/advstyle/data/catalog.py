"""The catalog of a data set: its files, labels, domains and splits, listed without decoding an image."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from advstyle.data.intensity import IntensityRule
from advstyle.data.label_map import ClassList, LabelMap, MaskScan
from advstyle.errors import InputError, make_unknown_name_error

if TYPE_CHECKING:
    from advstyle.data.findings import Finding


class ImageSource(Protocol):
    """A sequence of encoded images."""

    def iter_sources(self) -> Iterator[bytes | Path]:
        """Yield each image's encoded bytes or path, in order, with bounded memory."""

    def select(self, indices: np.ndarray) -> "ImageSource":
        """Return the images at the ascending `indices`."""

    def list_files(self) -> Sequence[str]:
        """Return every file that the images are read from."""

    def get_selection_key(self) -> bytes:
        """Return an identifier of the parts of `files()` that are the images. It is empty for whole files."""


@dataclass(frozen=True)
class Files:
    """An image source with one file per image, by absolute path."""

    paths: Sequence[str]

    def iter_sources(self) -> Iterator[Path]:
        return map(Path, self.paths)

    def select(self, indices: np.ndarray) -> "Files":
        return Files([self.paths[index] for index in indices])

    def list_files(self) -> Sequence[str]:
        return self.paths

    def get_selection_key(self) -> bytes:
        return b""


@dataclass(frozen=True, eq=False)
class Groups:
    """The assignment of images to patients, parts or videos."""

    column: str
    names: list[str]  # sorted
    index: np.ndarray  # for each image, into `names`, or -1

    @classmethod
    def from_column(cls, column: str, values: Sequence[str | None]) -> "Groups | None":
        """Group images by `values`. Return None if the values are all equal or all distinct."""
        sizes = Counter(value for value in values if value is not None)
        if not 1 < max(sizes.values(), default=0) < len(values):
            return None
        names = sorted(sizes)
        index = _encode_values(values, {name: name for name in names}, names)
        return cls(column, list(map(_escape_invalid_unicode, names)), index)


@dataclass(frozen=True, eq=False, repr=False)
class Catalog:
    """The images of a data set. `names` and every array have one entry per image.

    Attributes:
        name: The base name of the data path.
        names: The images' display names, relative to the data path.
        domain_names: The names of the domains.
        classes: The names of the classes.
        domain: An index into `domain_names`.
        label: An index into `classes`, or -1.
        split: "", "train", "val", "test", "query" or "gallery".
        camera: The camera number, or -1.
        images: The encoded images.
        masks: The encoded segmentation masks.
        notes: The reader's warnings, such as files that it skipped.
        groups: The groups that a validation split must not separate.
        columns: The options that name table columns, such as `label_column`.
        intensity: A run's rule for high-bit-depth images. If None, a window is fitted to each domain.
        draft: Whether a scan may hash large JPEGs at a reduced resolution. Such digests match no run's.
        class_list: The mask values that the data set's files declare.
        label_map: How the task interprets the masks.
        label_findings: The problems detected while inferring `label_map`.
        mask_scan: The values that each mask contains.
        metadata_files: The absolute paths of the tables and lists that were read.
    """

    name: str
    names: list[str]
    domain_names: list[str]
    classes: list[str]
    domain: np.ndarray
    label: np.ndarray
    split: np.ndarray
    camera: np.ndarray
    images: ImageSource
    masks: ImageSource | None = None
    warnings: tuple[str, ...] = ()
    groups: Groups | None = None
    columns: dict[str, str] = field(default_factory=dict)
    intensity: IntensityRule | None = None
    allows_reduced_decode: bool = False
    class_list: ClassList = field(default_factory=ClassList)
    label_map: LabelMap = field(default_factory=LabelMap)
    label_findings: "tuple[Finding, ...]" = ()
    mask_scan: MaskScan | None = None
    metadata_files: tuple[str, ...] = ()

    @classmethod
    def build(
        cls,
        name: str,
        names: Sequence[str],
        images: ImageSource,
        *,
        labels: Sequence[str | None] | None = None,
        domains: Sequence[str] | None = None,
        splits: Sequence[str] | None = None,
        cameras: Sequence[int] | None = None,
        classes: Sequence[str] | None = None,
        masks: ImageSource | None = None,
        notes: Iterable[str] = (),
        groups: Groups | None = None,
        class_list: ClassList | None = None,
        metadata_files: Iterable[str | Path] = (),
    ) -> "Catalog":
        """Create a catalog from per-image names. Spellings that differ in case or Unicode form are merged.

        Args:
            name: The name of the data set.
            names: The images' display names.
            images: The encoded images.
            labels: Each image's class name, or None if it is unlabeled.
            domains: Each image's domain name. The default is one domain, called `name`.
            splits: Each image's split, or "".
            cameras: Each image's camera number.
            classes: The order of the classes. By default they are sorted.
            masks: The encoded segmentation masks.
            notes: Warnings to show to the user.
            groups: The groups that a validation split must not separate.
            class_list: The mask values that the data set's files declare.
            metadata_files: The tables and lists that were read.

        Returns:
            The catalog.

        Raises:
            InputError: If `names` is empty.
        """
        count = len(names)
        if not count:
            raise InputError(f"Found no images in {name}.")
        domains = [name] * count if domains is None else domains
        labels = [None] * count if labels is None else labels
        splits = [""] * count if splits is None else splits
        domain_spellings = _choose_spellings(Counter((domain, domain) for domain in domains))
        if classes is None:
            occurrences = zip(labels, zip(domains, splits, strict=True), strict=True)
            class_spellings = _choose_spellings(
                Counter((label, scope) for label, scope in occurrences if label is not None)
            )
            classes = sorted(set(class_spellings.values()), key=_make_sort_key)
        else:
            class_spellings = {label: label for label in classes}
        domain_names = sorted(set(domain_spellings.values()), key=_make_sort_key)
        return cls(
            name=_escape_invalid_unicode(name),
            names=[_escape_invalid_unicode(text) for text in names],
            domain_names=[_escape_invalid_unicode(text) for text in domain_names],
            classes=[_escape_invalid_unicode(text) for text in classes],
            domain=_encode_values(domains, domain_spellings, domain_names),
            label=_encode_values(labels, class_spellings, classes),
            split=np.array(splits, dtype="U7"),
            camera=np.array([-1] * count if cameras is None else cameras, dtype=np.int64),
            images=images,
            masks=masks,
            warnings=tuple(map(_escape_invalid_unicode, notes)),
            groups=groups,
            class_list=class_list or ClassList(),
        ).add_metadata_files(metadata_files)

    def add_metadata_files(self, paths: Iterable[str | Path]) -> "Catalog":
        """Return a copy whose `metadata_files` include `paths`."""
        return replace(self, metadata_files=tuple(dict.fromkeys([*self.metadata_files, *map(str, paths)])))

    def list_used_files(self) -> list[str]:
        """Return the absolute paths of all images, masks and metadata files."""
        return [*self.images.list_files(), *(self.masks.list_files() if self.masks else ()), *self.metadata_files]

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"<Catalog {self.name}: {len(self)} images, {len(self.classes)} classes, {self.domain_names}>"

    @property
    def labelled(self) -> np.ndarray:
        """A mask of the images that have a label or a mask."""
        return (self.label >= 0) | (self.masks is not None)

    @property
    def trainable_domains(self) -> list[str]:
        is_training = self.labelled & np.isin(self.split, ("", "train"))
        return [self.domain_names[index] for index in np.unique(self.domain[is_training])]

    def resolve_domain_name(self, name: str) -> str:
        """Return the domain name that matches `name` up to case and Unicode form, or raise `InputError`."""
        matches = [
            domain_name
            for domain_name in self.domain_names
            if normalize_name(domain_name) == normalize_name(_escape_invalid_unicode(name))
        ]
        if name not in matches and len(matches) != 1:
            raise make_unknown_name_error("domain", name, self.domain_names)
        return name if name in matches else matches[0]

    def iter_sources(self, indices: np.ndarray | None = None) -> Iterator[bytes | Path]:
        """Yield the encoded bytes or path of every image, or of those at the ascending `indices`."""
        return (self.images if indices is None else self.images.select(_require_ascending(indices))).iter_sources()

    def select(self, indices: np.ndarray) -> Self:
        """Return the images at the ascending `indices`, with the same classes and domains."""
        indices = _require_ascending(indices)
        return replace(
            self,
            names=[self.names[index] for index in indices],
            domain=self.domain[indices],
            label=self.label[indices],
            split=self.split[indices],
            camera=self.camera[indices],
            images=self.images.select(indices),
            mask_scan=self.mask_scan.select(indices) if self.mask_scan else None,
            masks=self.masks.select(indices) if self.masks else None,
            groups=replace(self.groups, index=self.groups.index[indices]) if self.groups else None,
        )

    def count_labels(self) -> np.ndarray:
        """Return the number of labeled images, with shape `(domains, classes)`."""
        table = np.zeros((len(self.domain_names), len(self.classes)), dtype=np.int64)
        labelled = self.label >= 0
        np.add.at(table, (self.domain[labelled], self.label[labelled]), 1)
        return table


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case or Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def _require_ascending(indices: np.ndarray) -> np.ndarray:
    indices = np.asarray(indices, dtype=np.int64)
    if (np.diff(indices) <= 0).any():
        raise ValueError("`indices` must be strictly ascending, because images are read sequentially.")
    return indices


def _choose_spellings(counts: Counter) -> dict[str, str]:
    """Map names that differ only in case or Unicode form to their most frequent spelling.

    `counts` is keyed by `(name, scope)`. Spellings within one scope, such as the classes A and a, remain distinct.
    """
    variants = defaultdict(list)
    for (name, scope), _ in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        variants[normalize_name(name)].append((name, scope))
    spellings: dict[str, str] = {}
    for group in variants.values():
        are_distinct = len({scope for _, scope in group}) < len(group)
        spellings |= {name: unicodedata.normalize("NFC", name if are_distinct else group[0][0]) for name, _ in group}
    return spellings


def _make_sort_key(name: str) -> tuple[int, int, str]:
    """Sort integers numerically, and before all other names."""
    return (0, int(name), name) if re.fullmatch(r"-?[0-9]{1,18}", name) else (1, 0, name)


def _encode_values(values: Sequence[str | None], spellings: dict[str, str], order: Sequence[str]) -> np.ndarray:
    index_by_name = {name: index for index, name in enumerate(order)}
    return np.array([-1 if value is None else index_by_name[spellings[value]] for value in values], dtype=np.int64)


def _escape_invalid_unicode(name: str) -> str:
    """Escape the surrogates of an undecodable file name, which could not be printed or saved."""
    return name.encode(errors="backslashreplace").decode()
