"""The layouts of segmentation with mask files: a user's directories, CamVid, Cityscapes and GTA5."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from advstyle.data.catalog import Catalog
from advstyle.data.label_map import ClassList
from advstyle.data.walk import is_image_name
from advstyle.datasets.class_lists import find_class_masks, read_class_list
from advstyle.datasets.entries import Entry, build_catalog, list_images, pair_masks, remove_suffix
from advstyle.datasets.layout import LAYOUTS, Layout, parse_split_name
from advstyle.datasets.table import read_text
from advstyle.errors import InputError

_IMAGE_DIRECTORIES = ("images", "image", "imgs", "img")
_MASK_DIRECTORIES = ("masks", "mask", "labels", "annotations")
_IMAGE_WORDS = (*_IMAGE_DIRECTORIES, "jpegimages", "leftimg8bit", "frames", "photos", "sat", "dir")
# If an image has masks in several directories, the one whose word comes first here is read.
_MASK_WORDS = (
    *_MASK_DIRECTORIES,
    *("segmentationclass", "segmentationclasspng", "segmentationclassaug", "label", "annotation", "ann", "anns"),
    *("annot", "seg", "segs", "segmentation", "segmentations", "gt", "groundtruth", "trimaps"),
)
_FORMAT_WORDS = ("lab", "bin", "binary", "color", "colour", "rgb", "manual", "labelids", "instanceids", "labeltrainids")
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_EXPECTED = (
    "images/ and masks/ with files of the same names, or NAME_mask.png beside each image, "
    "alone or in a directory for each domain"
)
_SPLIT_LIST_DIRECTORIES = ("ImageSets/Segmentation", "ImageSets", "splits")

_CAMVID_CLASSES = (
    *("sky", "building", "pole", "road", "pavement", "tree"),
    *("sign", "fence", "car", "pedestrian", "bicyclist"),
)
_CAMVID_CLASS_LIST = ClassList(dict(enumerate([*_CAMVID_CLASSES, None])), form="published")
_CAMVID_DUSK_PREFIX = "0001TP"
_CAMVID_SPLITS = ("train", "val", "test")

_CITYSCAPES_LABEL_IDS = (7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33)
_CITYSCAPES_CLASSES = (
    *("road", "sidewalk", "building", "wall", "fence", "pole", "light", "sign", "vegetation", "terrain"),
    *("sky", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"),
)
_CITYSCAPES_CLASS_LIST = ClassList(
    {**dict.fromkeys([*range(35), 255]), **dict(zip(_CITYSCAPES_LABEL_IDS, _CITYSCAPES_CLASSES, strict=True))},
    form="published",
)


class _ParsedPath(NamedTuple):
    """An image or mask file, with its path divided at the directory that marks it as one, such as `masks`."""

    path: str
    above: tuple[str, ...]  # the directories before that one
    below: tuple[str, ...]  # the directories after it
    name: str  # without the extension
    role_word: str  # the word that marks it, or ""

    @property
    def location(self) -> tuple[str, ...]:
        return tuple(part.casefold() for part in (*self.above, *self.below))

    @property
    def split(self) -> str:
        return next(filter(None, map(parse_split_name, (*self.above, *self.below[:1]))), "")


def read_mask_directories(root: Path) -> Catalog:
    """Pair each image with its mask, or with its binary masks that are named by class."""
    files, masks = _find_files_and_masks(root)
    paired_paths = _list_paired_paths(masks)
    if not masks and not all(
        any(file.role_word in names for file in files) for names in (_IMAGE_DIRECTORIES, _MASK_DIRECTORIES)
    ):
        raise InputError(f"Cannot read {root} as segmentation data. Arrange it as {_EXPECTED}, or give COCO's JSON.")

    labeled_directories = {file.path.rpartition("/")[0] for file in files if file.path in masks}

    def needs_mask(file: _ParsedPath) -> bool:
        """Return whether a missing mask is an error. VOC labels only some images, and test sets often have no masks."""
        if file.path in paired_paths or file.role_word in (*_MASK_WORDS, "jpegimages"):
            return False
        in_images = file.role_word in _IMAGE_DIRECTORIES and file.role_word in file.path.lower().split("/")
        return file.path.rpartition("/")[0] in labeled_directories or (in_images and file.split != "test")

    entries = [_make_entry(file) for file in files if file.path in masks or needs_mask(file)]
    entries, split_files = _apply_split_lists(root, entries, {file.path: file.above for file in files})
    if len({entry.domain is None for entry in entries}) > 1:
        raise InputError(
            f"{root} has images both inside and outside its domain directories. Move them into a domain's directory."
        )
    declared, class_files = read_class_list(root, (entry.image for entry in entries))
    suffixed_masks = [
        [(f"{root}/{mask}", _get_class_suffix(entry.image, mask)) for mask in masks.get(entry.image, ())]
        for entry in entries
    ]
    if class_masks := find_class_masks(suffixed_masks, declared):
        note = f"The suffixes of the masks' names are read as classes: {', '.join(class_masks.classes[1:])}."
        catalog = replace(build_catalog(root, entries, class_masks.class_list, [note]), masks=class_masks)
    else:
        pairs = pair_masks(
            ((str(index), entry.image) for index, entry in enumerate(entries)),
            ((str(index), mask) for index, entry in enumerate(entries) for mask in masks.get(entry.image, ())),
        )
        entries = [entry._replace(mask=mask) for entry, (_, mask) in zip(entries, pairs, strict=True)]
        catalog = build_catalog(root, entries, declared)
    return catalog.add_metadata_files([*split_files, *class_files])


def _get_class_suffix(image: str, mask: str) -> str:
    """Return the words that the name of `mask` adds to that of `image`, without those that describe a format."""
    image_words, mask_words = (_remove_role_words(Path(path).stem) for path in (image, mask))
    suffix = "_".join(word for word in mask_words[len(image_words) :] if word not in _FORMAT_WORDS)
    return "" if len(suffix) < 2 or suffix.isdecimal() else suffix


def has_masks(root: Path) -> bool:
    """Return whether an image under `root` has a mask file that is not a JPEG."""
    return any(
        not mask.lower().endswith(_JPEG_SUFFIXES)
        for mask_paths in _find_files_and_masks(root)[1].values()
        for mask in mask_paths
    )


def parse_domain_and_split(directories: Sequence[str]) -> tuple[str | None, str]:
    """Return the domain and the split that a sequence of parent directories names."""
    domain = "/".join(part for part in directories if not parse_split_name(part))
    return domain or None, next(filter(None, map(parse_split_name, directories)), "")


def _find_files_and_masks(root: Path) -> tuple[list[_ParsedPath], dict[str, list[str]]]:
    """Return every file, and the mask paths of each image that has any."""
    files = _parse_paths(list_images(root))
    masks = _match_masks(
        [file for file in files if file.role_word not in _MASK_WORDS],
        [file for file in files if file.role_word in _MASK_WORDS],
    )
    parents = {file.above for file in files if file.path in masks}  # their other subdirectories hold previews
    adjacent = _match_adjacent_masks([_clear_mask_role(file) for file in files if not _is_within(file.above, parents)])
    return [_clear_mask_role(file) if file.path in adjacent else file for file in files], masks | adjacent


def _list_paired_paths(masks: dict[str, list[str]]) -> set[str]:
    return {*masks, *(mask for mask_paths in masks.values() for mask in mask_paths)}


def _make_entry(file: _ParsedPath) -> Entry:
    """A directory with only `image.png` and `mask.png` is one sample, not a domain."""
    above = file.above if file.role_word or _remove_role_words(file.name) else file.above[:-1]
    return Entry(file.path, file.split, parse_domain_and_split(above)[0])


def _is_within(directories: Sequence[str], parents: set[tuple[str, ...]]) -> bool:
    return any(tuple(directories[:depth]) in parents for depth in range(len(directories) + 1))


def _split_words(name: str) -> list[str]:
    return re.split(r"[-_. ]+", re.sub(r"(?i)ground[-_ ]truth", "gt", name))


def _parse_paths(paths: Sequence[str]) -> list[_ParsedPath]:
    """Find each path's image or mask directory. A name like `img_dir` counts unless beside `images` and `masks`."""
    exact_matches: dict[str, _ParsedPath] = {}
    roles_by_parent = defaultdict(set)
    for path in paths:
        *directories, name = remove_suffix(path).split("/")
        index = next(
            (
                depth
                for depth, part in enumerate(directories)
                if part.lower() in (*_IMAGE_DIRECTORIES, *_MASK_DIRECTORIES)
            ),
            None,
        )
        if index is not None:
            exact_matches[path] = file = _ParsedPath(
                path, tuple(directories[:index]), tuple(directories[index + 1 :]), name, directories[index].lower()
            )
            roles_by_parent[file.above].add(file.role_word in _MASK_DIRECTORIES)
    complete_parents = {above for above, matches in roles_by_parent.items() if len(matches) == 2}

    def parse_path(path: str) -> _ParsedPath:
        *directories, name = remove_suffix(path).split("/")
        if path in exact_matches:
            return exact_matches[path]
        for index in () if _is_within(directories, complete_parents) else reversed(range(len(directories))):
            words = _split_words(directories[index])
            role_words = [word for word in (*_MASK_WORDS, *_IMAGE_WORDS) if word in map(str.lower, words)]
            if role_words:
                remainder = "_".join(word for word in words if word.lower() not in role_words)
                above = (*directories[:index], *filter(None, [remainder]))
                return _ParsedPath(path, above, tuple(directories[index + 1 :]), name, role_words[0])
        return _ParsedPath(path, tuple(directories), (), name, "")

    return [parse_path(path) for path in paths]


def _clear_mask_role(file: _ParsedPath) -> _ParsedPath:
    """Drop the role of a mask directory. With masks beside their images, a directory named `seg` is a domain."""
    return (
        file
        if file.role_word not in _MASK_WORDS
        else _ParsedPath(file.path, tuple(file.path.split("/")[:-1]), (), file.name, "")
    )


def _remove_role_words(name: str) -> tuple[str, ...]:
    words = _split_words(name.casefold())
    return tuple(word for word in words if word not in (*_IMAGE_WORDS, *_MASK_WORDS))


def _has_mask_word(name: str) -> bool:
    return any(word in _MASK_WORDS for word in _split_words(name.casefold()))


def _iter_image_names(mask: str) -> Iterator[tuple[int, str | tuple[str, ...]]]:
    """Yield `(rank, name)` candidates for a mask's image: the same name, without words like `mask`, then truncated."""
    yield 0, mask.casefold()
    yield 1, re.sub(r"[-_. ][^-_. ]+$", "", mask.casefold()) if _has_mask_word(_split_words(mask)[-1]) else ""
    yield 1, (words := _remove_role_words(mask))
    if (
        len(words) > 1 and words[-1].isdecimal() and _has_mask_word(_split_words(mask)[-2])
    ):  # match `a_mask_2`, to report a second mask
        yield 1, words[:-1]
    while len(words) > 1 and not words[-1].isdecimal():
        yield 2, (words := words[:-1])


def _match_masks(images: Sequence[_ParsedPath], masks: Sequence[_ParsedPath]) -> dict[str, list[str]]:
    """Return the best-ranked mask paths of each image that has any."""
    images_by_name = defaultdict(list)
    for image in images:
        for name in (image.name.casefold(), _remove_role_words(image.name)):
            images_by_name[image.location, name].append(image)
    ranked: dict[str, dict[tuple[int, int], list[str]]] = defaultdict(lambda: defaultdict(list))
    for mask in masks:
        directory_rank = (
            max(len(_MASK_DIRECTORIES) - 1, _MASK_WORDS.index(mask.role_word)) if mask.role_word in _MASK_WORDS else 0
        )
        for rank, name in _iter_image_names(mask.name):
            matches = images_by_name.get((mask.location, name), [])
            matches = [image for image in matches if image.role_word] or matches
            if matches and (isinstance(name, str) or len({image.name for image in matches}) == 1):
                for image in matches:
                    ranked[image.path][directory_rank, rank].append(mask.path)
                break
    return {image: mask_paths[min(mask_paths)] for image, mask_paths in ranked.items()}


def _match_adjacent_masks(files: Sequence[_ParsedPath]) -> dict[str, list[str]]:
    """Match masks in their image's directory: by a word such as `mask`, or else as the PNG beside a JPEG."""
    matches = _match_masks(
        [file for file in files if not _has_mask_word(file.name)], [file for file in files if _has_mask_word(file.name)]
    )
    jpeg = [file for file in files if file.path.lower().endswith(_JPEG_SUFFIXES)]
    png = [file for file in files if file.path.lower().endswith(".png")]
    matches = matches or _match_masks(jpeg, png)
    adjacent = {
        image: [mask for mask in mask_paths if Path(mask).parent == Path(image).parent]
        for image, mask_paths in matches.items()
    }
    return {image: mask_paths for image, mask_paths in adjacent.items() if mask_paths}


def _apply_split_lists(
    root: Path, entries: Sequence[Entry], parents: Mapping[str, tuple[str, ...]]
) -> tuple[list[Entry], list[Path]]:
    """Assign splits from lists of names, as in VOC's `ImageSets` and mmsegmentation's `splits`.

    Args:
        root: The data directory.
        entries: The images.
        parents: For each image, the path of the directory that holds its image directory and the lists.

    Returns:
        The entries and the list files. Where a training list exists, an image on no list is dropped.
    """
    read_lists = cache(lambda parent: _read_split_lists(root.joinpath(*parent)))
    splits = {}
    for entry in entries:
        split_by_name = read_lists(parents[entry.image])
        parts = remove_suffix(entry.image).casefold().split("/")
        path_suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
        splits[entry.image] = next((split_by_name[name] for name in path_suffixes if name in split_by_name), "")
    parents_with_train_list = {parents[image] for image, split in splits.items() if split == "train"}
    selected = [
        entry._replace(split=splits[entry.image] or entry.split)
        for entry in entries
        if splits[entry.image] or parents[entry.image] not in parents_with_train_list
    ]
    return selected, [file for parent in set(parents.values()) for file in _find_split_lists(root.joinpath(*parent))]


def _find_split_lists(parent: Path) -> list[Path]:
    lists = (
        [file for file in sorted((parent / directory).glob("*.txt")) if parse_split_name(file.stem)]
        for directory in _SPLIT_LIST_DIRECTORIES
    )
    return next(filter(None, lists), [])


def _read_split_lists(parent: Path) -> dict[str, str]:
    """Return the split of each name in the lists under `parent`."""
    splits: dict[str, str] = {}
    for file in _find_split_lists(parent):
        split = parse_split_name(file.stem) or ""
        for line in filter(None, map(str.strip, read_text(file).replace("\\", "/").splitlines())):
            first_field = line.split()[0]  # a mask's path may follow the image's
            name = next((remove_suffix(text) for text in (first_field, line) if is_image_name(text)), line)
            if splits.setdefault(name.removeprefix("./").lstrip("/").casefold(), split) != split:
                raise InputError(f"{file} lists {name}, and so does another split's list. Keep it in one.")
    return splits


def is_camvid(path: Path) -> bool:
    """Recognize SegNet's 11-class copy of CamVid (Brostow, Fauqueur and Cipolla, 2009)."""
    return any((path / split).is_dir() and (path / f"{split}annot").is_dir() for split in _CAMVID_SPLITS)


def read_camvid(root: Path) -> Catalog:
    """Read the domains `day` and `dusk` from the frame names. The stock splits mix them, so only `day` keeps them."""
    entries = []
    for split in _CAMVID_SPLITS:
        for image, mask in pair_masks(_list_keyed_images(root, split), _list_keyed_images(root, f"{split}annot")):
            if image.rpartition("/")[2].startswith(_CAMVID_DUSK_PREFIX):
                entries.append(Entry(image, domain="dusk", mask=mask))
            else:
                entries.append(Entry(image, split, domain="day", mask=mask))
    return build_catalog(root, entries, _CAMVID_CLASS_LIST)


def is_cityscapes(path: Path) -> bool:
    """Recognize Cityscapes (Cordts et al., CVPR 2016)."""
    return (path / "leftImg8bit").is_dir() and (path / "gtFine").is_dir()


def read_cityscapes(root: Path) -> Catalog:
    """Read `train` and `val`. The masks of `test` contain no classes."""
    entries = []
    for split in ("train", "val"):
        images = _list_keyed_images(root, f"leftImg8bit/{split}", "_leftImg8bit")
        masks = _list_keyed_images(root, f"gtFine/{split}", "_gtFine_labelIds")
        entries += [Entry(image, split, mask=mask) for image, mask in pair_masks(images, masks)]
    return build_catalog(root, entries, _CITYSCAPES_CLASS_LIST)


def is_gta5(path: Path) -> bool:
    """Recognize GTA5 (Richter et al., ECCV 2016) by its directory name, since `images` and `labels` are generic."""
    name = path.name.lower().replace("_", "").replace("-", "")
    has_gta_name = "gta5" in name or "gtav" in name or path.name.lower() == "gta"
    return has_gta_name and (path / "images").is_dir() and (path / "labels").is_dir()


def read_gta5(root: Path) -> Catalog:
    """Read GTA5, whose masks use Cityscapes' label ids."""
    pairs = pair_masks(_list_keyed_images(root, "images"), _list_keyed_images(root, "labels"))
    return build_catalog(root, [Entry(image, mask=mask) for image, mask in pairs], _CITYSCAPES_CLASS_LIST)


def _list_keyed_images(root: Path, directory: str, stem_suffix: str = "") -> list[tuple[str, str]]:
    """Return `(key, path)` for the images whose stem ends in `stem_suffix`. The key omits that and `directory`."""
    paths = (path for path in list_images(root, directory) if remove_suffix(path).endswith(stem_suffix))
    return [(remove_suffix(path).removeprefix(directory).removesuffix(stem_suffix), path) for path in paths]


LAYOUTS.register("mask-folders")(Layout("segmentation", _EXPECTED, Path.is_dir, read_mask_directories, order=90))


LAYOUTS.register("camvid")(Layout("segmentation", "CamVid's train and trainannot", is_camvid, read_camvid))
LAYOUTS.register("cityscapes")(
    Layout("segmentation", "Cityscapes' leftImg8bit and gtFine", is_cityscapes, read_cityscapes)
)
LAYOUTS.register("gta5")(Layout("segmentation", "a directory gta5 with images and labels", is_gta5, read_gta5))
