"""Infers what each level of a tree of image directories represents: a split, a domain, a class, or nothing."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from advstyle.data.catalog import normalize_name
from advstyle.datasets.layout import (
    IMAGE_WORDS,
    find_split,
    get_significant_tokens,
    is_clip_name,
    is_mask_directory_name,
    is_unlabeled_name,
    parse_split,
    parse_split_name,
    split_words,
)
from advstyle.errors import InputError

logger = logging.getLogger(__name__)

Parts = tuple[str, ...]
_MAX_MASK_COLORS = 32


@dataclass(frozen=True)
class ImageDirectory:
    """A directory that contains images.

    Attributes:
        parts: Its path components below the data directory.
        files: The names of its images.
        levels: The components that can name a domain or a class.
        split: The split that one of the other components names, or "".
    """

    parts: Parts
    files: list[str]
    levels: Parts
    split: str = ""

    def list_paths(self) -> list[str]:
        """Return the paths of its images, relative to the data directory."""
        prefix = "".join(f"{part}/" for part in self.parts)
        return [prefix + file for file in self.files]


def find_labeled_directories(
    root: Path, listing: Iterable[tuple[Parts, list[str]]], extra_splits: Mapping[str, str] | None = None
) -> list[ImageDirectory]:
    """Select the directories whose path gives their images a label, and assign their splits.

    Args:
        root: The data directory.
        listing: The result of `walk_directory(root)`.
        extra_splits: A task's additional directory names for splits.

    Returns:
        The directories, without those of masks and of unlabeled images.
    """
    directories = _drop_mask_directories(root, [ImageDirectory(parts, files, parts) for parts, files in listing])
    directories = assign_splits(_drop_container_levels(directories), extra_splits or {})
    directories = _drop_container_levels(directories)
    unlabeled = {
        (*parent, name)
        for parent, names in _group_children(directories).items()
        for name in names
        if len(parent) < 2 and is_unlabeled_name(name, names)
    }
    return [
        directory
        for directory in directories
        if directory.levels and unlabeled.isdisjoint((directory.levels[:1], directory.levels[:2]))
    ]


def assign_splits(directories: list[ImageDirectory], extra_splits: Mapping[str, str]) -> list[ImageDirectory]:
    """Move split names from `levels` to `split`, and drop the other siblings of split directories.

    A directory counts as a split only if its siblings support that, because `train` can be a class name.
    """
    children = _group_children(directories)
    splits_by_parent = {}
    for parent, names in children.items():
        splits = _match_split_names(names, extra_splits)
        certain_splits = [name for name in splits if (*parent, name) in children or _is_container_name(name)]
        if len(certain_splits) > 1 or (splits.keys() == names and (certain_splits or len(names) > 1)):
            splits_by_parent[parent] = splits

    result = []
    for directory in directories:
        levels = directory.levels
        depth = next((depth for depth in range(len(levels)) if levels[:depth] in splits_by_parent), None)
        if depth is None:
            result.append(directory)
        elif split := splits_by_parent[levels[:depth]].get(levels[depth]):
            inner_split = extra_splits.get("".join(levels[depth + 1 : depth + 2]).lower())  # as in `test/query/`
            end = depth + (2 if inner_split else 1)
            result.append(replace(directory, levels=levels[:depth] + levels[end:], split=inner_split or split))
    return result


def truncate_to_class_depth(directories: list[ImageDirectory], advice: str) -> list[ImageDirectory]:
    """Reduce every `levels` to (class) or to (domain, class). Deeper directories belong to their class.

    Raises:
        InputError: If the top directories differ in depth. The message ends with `advice`.
    """
    # Skip a single top directory that only wraps the data set.
    while len({directory.levels[0] for directory in directories}) == 1 and _get_typical_depth(directories) > 2:
        directories = [replace(item, levels=item.levels[1:]) for item in directories if len(item.levels) > 1]
    directories_by_top = defaultdict(list)
    for directory in directories:
        directories_by_top[directory.levels[0]].append(directory)
    top_by_depth = {min(_get_typical_depth(group), 2): top for top, group in directories_by_top.items()}
    if len(top_by_depth) > 1:
        raise InputError(
            f"Cannot tell what the top directories are: {top_by_depth[1]!r} holds images, but {top_by_depth[2]!r} "
            f"holds directories of images. {advice}"
        )
    (depth,) = top_by_depth
    return [replace(item, levels=item.levels[:depth]) for item in directories if len(item.levels) >= depth]


def is_class_clip_tree(directories: list[ImageDirectory]) -> bool:
    """Return whether two levels are (class, clip) rather than (domain, class).

    Domains share classes. Clips have names that occur below one class only, or numbered names such as `clip_01`.
    """
    pairs = {tuple(map(normalize_name, directory.levels)) for directory in directories}
    if len(directories[0].levels) != 2 or len({parent for parent, _ in pairs}) < 2:
        return False
    has_unique_names = len({name for _, name in pairs}) == len(pairs) > len({parent for parent, _ in pairs})
    return has_unique_names or all(is_clip_name(name) for _, name in pairs)


def _group_children(directories: list[ImageDirectory]) -> dict[Parts, set[str]]:
    children = defaultdict(set)
    for directory in directories:
        for depth, name in enumerate(directory.levels):
            children[directory.levels[:depth]].add(name)
    return children


def _is_container_name(name: str) -> bool:
    """Return whether `name` states only that the directory holds images, and at most of which split."""
    return not IMAGE_WORDS.isdisjoint(split_words(name)) and bool(parse_split(name) or not get_significant_tokens(name))


def _match_split_names(siblings: Collection[str], extra_splits: Mapping[str, str]) -> dict[str, str]:
    """Map the `siblings` that name splits to them: `train`, `train_images`, or `seg_train` beside `seg_test`."""
    exact = {name: split for name in siblings if (split := extra_splits.get(name.lower()) or parse_split_name(name))}
    common_words = set.intersection(*(set(split_words(name)) for name in siblings)) if len(siblings) > 1 else set()
    inferred = {
        name: parse_split(" ".join(word for word in split_words(name) if word not in common_words)) for name in siblings
    }
    inferred = {name: split for name, split in inferred.items() if split} | exact
    # Without a training split, or with a repeated one, names such as `test1` and `test2` are domains or classes.
    is_consistent = "train" in inferred.values() and len(set(inferred.values())) == len(inferred)
    return inferred if is_consistent else exact


def _drop_mask_directories(root: Path, directories: list[ImageDirectory]) -> list[ImageDirectory]:
    """Drop a directory such as `masks/` if it is beside `images/` or has few colors, since `mask` can be a class."""
    children = _group_children(directories)
    is_mask_path: dict[Parts, bool] = {}
    result = []
    for directory in directories:
        paths = [directory.parts[: depth + 1] for depth in range(len(directory.parts))]
        for path in paths:
            if path not in is_mask_path:
                is_mask_path[path] = is_mask_directory_name(path[-1]) and (
                    any(map(_is_container_name, children[path[:-1]]))
                    or (
                        _is_bare_mask_name(path[-1])
                        and _has_few_colors(root.joinpath(*directory.parts, directory.files[0]))
                    )
                )
        if not any(is_mask_path[path] for path in paths):
            result.append(directory)
    return result


def _is_bare_mask_name(name: str) -> bool:
    """Return whether a mask directory's name adds at most a split, unlike the class name `no_mask`."""
    has_second_word = bool(find_split(split_words(name)) or "truth" in split_words(name))
    return len(get_significant_tokens(name)) <= 1 + has_second_word


def _has_few_colors(file: Path) -> bool:
    try:
        with Image.open(file) as image:
            return image.getcolors(_MAX_MASK_COLORS) is not None
    except (OSError, ValueError, Image.DecompressionBombError) as error:  # the scan reports unreadable images
        logger.debug(f"Cannot count the colors of {file!r}: {error!r}")
        return False


def _drop_container_levels(directories: list[ImageDirectory]) -> list[ImageDirectory]:
    """Remove a level that is only `images/`, its numbered parts, or a repeat of its parent, as in `train/train/`."""
    children = _group_children(directories)
    container_parents = set()
    for parent, names in children.items():
        are_containers = all(_is_container_name(name) and not parse_split(name) for name in names)
        are_leaves = not any((*parent, name) in children for name in names)
        if names == set(parent[-1:]) or (are_containers and (len(names) == 1 or are_leaves)):
            container_parents.add(parent)

    def filter_levels(levels: Parts) -> Parts:
        return tuple(name for depth, name in enumerate(levels) if levels[:depth] not in container_parents)

    return [replace(directory, levels=filter_levels(directory.levels)) for directory in directories]


def _get_typical_depth(directories: list[ImageDirectory]) -> int:
    """Return the number of levels that most images have."""
    image_counts: Counter[int] = Counter()
    for directory in directories:
        image_counts[len(directory.levels)] += len(directory.files)
    return max(image_counts, key=lambda depth: (image_counts[depth], depth))
