"""The registry of data set layouts, and the interpretation of directory, file and column names that they share.

A new layout is a module of this package that registers a `Layout`.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from advstyle.data.catalog import Catalog
from advstyle.data.options import DataOptions
from advstyle.errors import make_unknown_name_error
from advstyle.registry import Registry

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}

UNLABELED_NAMES = ("unlabeled", "unlabelled")
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
# Words that carry no information, as in `train_images`, `Training set` and `data-part-1`.
FILLER_WORDS = IMAGE_WORDS | {
    *("data", "dataset", "set", "split", "files", "list", "label", "labels", "annotations", "metadata"),
    *("part", "shard", "chunk", "jpg", "jpeg", "png", "v", "dir", "csv", "lists", "splits"),
}
_MASK_NOUNS = "masks?|seg|segmentation|gt"  # these mark a mask in a file name as well as in a directory name


@dataclass(frozen=True)
class Layout:
    """One way to store a data set on disk. Both functions receive an absolute path that exists.

    Attributes:
        task: The name of the task.
        describe: A phrase for the error message that lists the supported layouts.
        recognizes: Tests a path from file names and headers, without decoding an image.
        read: Builds the catalog.
        order: Of the layouts that recognize a path, the one with the lowest value reads it.
        has_columns: Whether both functions also receive the `DataOptions`, as `options`.
    """

    task: str
    describe: str
    recognizes: Callable[..., bool]
    read: Callable[..., Catalog]
    order: int = 50
    has_columns: bool = False

    def bind_options(self, options: DataOptions) -> "Layout":
        """Return this layout with `options` bound, so that its functions take only the path."""
        if not self.has_columns:
            return self
        return replace(
            self, recognizes=partial(self.recognizes, options=options), read=partial(self.read, options=options)
        )


LAYOUTS: Registry[Layout] = Registry("layout", "advstyle.datasets")


def get_layouts(task: str) -> list[Layout]:
    """Return the task's layouts, in the order in which they are tried."""
    layouts = sorted((LAYOUTS[name] for name in LAYOUTS.list_names()), key=lambda layout: layout.order)
    if task not in (tasks := sorted({layout.task for layout in layouts})):
        raise make_unknown_name_error("task", task, tasks)
    return [layout for layout in layouts if layout.task == task]


def parse_split_name(word: str) -> str | None:
    """Return "train", "val" or "test" if `word` is a synonym of it, and otherwise None."""
    return _SPLITS.get(word.lower())


def split_words(name: str) -> list[str]:
    """Split `name` into lowercase words and numbers: `trainImages_2` gives `train`, `images` and `2`."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def get_significant_tokens(name: str) -> list[str]:
    """Return the tokens of `name` that are neither numbers nor in `FILLERS`."""
    return [word for word in split_words(name) if word not in FILLER_WORDS and not word.isdecimal()]


def parse_split(name: str) -> str:
    """Return the split of a name like `train_images`, `val2017` or `hold-out`, or "" for one like `train_station`."""
    return parse_split_name("".join(get_significant_tokens(name))) or ""


def find_split(names: Iterable[str]) -> str:
    """Return the split of the first of `names` that has one, or ""."""
    return next(filter(None, map(parse_split, names)), "")


def is_unlabeled_name(name: str, siblings: Iterable[str]) -> bool:
    """Return whether the directory `name` holds images with no label.

    CVAT writes them to `no_label`. That is a class if one of `siblings` is named like `with_label`.
    """
    if "".join(get_significant_tokens(name)) in (
        *UNLABELED_NAMES,
        "unannotated",
        "untagged",
        "notlabeled",
        "notlabelled",
    ):
        return True
    has_label_class = any("label" in split_words(sibling) for sibling in siblings if sibling != name)
    return "".join(split_words(name)) in ("nolabel", "nolabels") and not has_label_class


def is_clip_name(name: str) -> bool:
    """Return whether `name` is a numbered recording, such as `clip_01` or `video3`."""
    return bool(re.search(r"\b(clip|video|vid|seq|sequence|take|recording) \d", " ".join(split_words(name))))


def find_adjacent_masks(files: list[str]) -> set[str]:
    """Return the `files` named like `a_mask.png` or `a_mask_1.png`, if an image `a` is among them."""
    stems = {file.rpartition(".")[0].casefold() for file in files}
    pattern = re.compile(rf"(.+)[-_. ]({_MASK_NOUNS})([-_. ]?\d+)?\.\w+")
    return {file for file in files if (match := pattern.fullmatch(file.casefold())) and match[1] in stems}


def is_mask_directory_name(name: str) -> bool:
    """Return whether `name` is that of a mask directory, such as `masks`, `ann_dir` or `SegmentationClass`."""
    pattern = rf"\b({_MASK_NOUNS}|segmentations|labels?|ann|annotations?|ground ?truths?)( \d+| dir| class| object)?$"
    return bool(re.search(pattern, " ".join(split_words(name))))
