"""Determines the classes of a user's masks: from a class list file, or from file names such as `x_dent.png`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import ImageColor

from advstyle.data.decode import read_image
from advstyle.data.label_map import ClassList, encode_color, format_hex_color, list_classes
from advstyle.datasets.table import SUFFIXES, Table, has_header, is_missing, normalize_integer, read_table, read_text
from advstyle.errors import InputError
from advstyle.metrics.accuracy import IGNORE_INDEX

BACKGROUND = "background"
_LABELME_IGNORE = "__ignore__"
_IGNORED = ("ignore", _LABELME_IGNORE, "void")
_TITLES = ("name", "class", "classes", "class_name", "class name", "class_names")
_LIST_FILE_STEM = re.compile(r"_?classes|class_names|class_dict(_\w+)?|label_?map|label_colou?rs|labels")
_NAME_COLUMN = {"name": ("name", "class", "class_name", "class_names", "label", "label_name", "category")}
_VALUE_COLUMN = {"value": ("value", "pixel_value", "index", "id", "class_id", "label_id")}
_COLOR_COLUMN = {"colour": ("color", "colour", "rgb", "hex")}
_CHANNEL_COLUMNS = {"red": ("r", "red"), "green": ("g", "green"), "blue": ("b", "blue")}
_RGB = r"(?P<colour>\d{1,3}[, \t]+\d{1,3}[, \t]+\d{1,3})"
_COLOR_LINES = (rf"(?P<name>.+?)[:,\s]+{_RGB}(:.*)?", rf"{_RGB}[:,\s]+(?P<name>.+)")  # CVAT's, and CamVid's
_NUMBERED_LINE = r"(?P<value>\d{1,3})\s*[:,;=\s]\s*(?P<name>\D.*)"

_Row = tuple[str, int, int | None, str]  # the location for error messages, the mask value, the color and the name
_MAX_IOU = 0.5  # above this, two masks of one image are alternative annotations, not two classes


def read_class_list(root: Path, images: Iterable[str]) -> tuple[ClassList, list[Path]]:
    """Read the class list in `root`, or else the equal lists between it and the `images`. Also return their files."""
    if file := _find_list_file(root):
        return _read_list_file(file), [file]
    directories = {
        parent
        for directory in {image.rpartition("/")[0] for image in images}
        for parent in Path(directory, "_").parents
    }
    lists = {
        file: _read_list_file(file) for directory in sorted(directories) if (file := _find_list_file(root / directory))
    }
    first = next(iter(lists), root)
    for file, class_list in lists.items():
        if class_list != lists[first]:
            raise InputError(f"{first} and {file} list different classes. Put one list for all the masks in {root}.")
    return lists.get(first, ClassList()), list(lists)


def parse_class_name(text: str) -> str | None:
    """Return `text`, or None if it marks pixels to ignore."""
    return None if text.lower() in _IGNORED else text


def is_background_name(name: str) -> bool:
    """Return whether `name` is a spelling of the background class, such as labelme's `_background_`."""
    return name.strip("_- ").casefold() in (BACKGROUND, "bg")


def _find_list_file(directory: Path) -> Path | None:
    files = [
        file
        for file in sorted(directory.iterdir())
        if file.suffix.lower() in (*SUFFIXES, ".txt") and _is_class_list(file)
    ]
    files = [file for file in files if file.stem.lower() == "classes"] or files
    if len(files) > 1 and any(_read_list_file(file) != _read_list_file(files[0]) for file in files[1:]):
        raise InputError(f"{directory} has both {files[0].name} and {files[1].name}. Keep one.")
    return next(iter(files), None)


def _is_class_list(file: Path) -> bool:
    if file.stem.lower() == "labels":  # other formats use this name too, so require labelme's first line
        return file.suffix.lower() == ".txt" and read_text(file).startswith(_LABELME_IGNORE)
    return bool(_LIST_FILE_STEM.fullmatch(file.stem.lower()))


def _read_list_file(file: Path) -> ClassList:
    is_table = file.suffix.lower() != ".txt" or has_header(file, _NAME_COLUMN | _VALUE_COLUMN)
    rows, has_values = _parse_table(file) if is_table else _parse_lines(file)
    values: dict[int, str] = {}
    colors: dict[int, str] = {}
    for location, value, color, name in rows:
        if values.setdefault(value, name) != name:
            raise InputError(f"{location}: the value {value} is already {values[value]!r}.")
        if color is not None and colors.setdefault(color, name) != name and not has_values:
            raise InputError(f"{location}: the colour {format_hex_color(color)} is already {colors[color]!r}.")
    if len(set(colors.values())) < len(set(values.values())):  # a shared color cannot identify a class
        colors = {}
    by_value = {value: parse_class_name(name) for value, name in values.items()}
    by_color = {color: parse_class_name(name) for color, name in colors.items()}
    return ClassList(by_value, by_color, "table" if has_values else "lines")


def _parse_lines(file: Path) -> tuple[list[_Row], bool]:
    """Return the rows of a text file, and whether they have explicit values. labelme counts from -1."""
    lines = [line.strip() for line in read_text(file).rstrip().splitlines()]
    content_lines = {
        f"{file}, line {index}": line for index, line in enumerate(lines, 1) if line and not line.startswith("# ")
    }
    for pattern in (*_COLOR_LINES, _NUMBERED_LINE):
        matches = {
            location: match for location, line in content_lines.items() if (match := re.fullmatch(pattern, line[:1000]))
        }
        if not matches or len(matches) < len(content_lines):
            continue
        if pattern != _NUMBERED_LINE:
            return [
                (location, index, _parse_color(match["colour"], location), match["name"])
                for index, (location, match) in enumerate(matches.items())
            ], False
        if [int(match["value"]) for match in matches.values()] != list(range(len(lines))):
            return [
                (location, _parse_byte(match["value"], location), None, match["name"])
                for location, match in matches.items()
            ], True
    while lines and (lines[0].startswith("# ") or lines[0].lower() in _TITLES):
        lines.pop(0)
    if "" in lines or not lines:
        line = [*lines, ""].index("") + 1
        raise InputError(f"{file}, line {line} is empty. Name the value 0 on line 1, and so on, or write `ignore`.")
    return [(str(file), value, None, name) for value, name in enumerate(lines, -(lines[0] == _LABELME_IGNORE))], False


def _parse_table(file: Path) -> tuple[list[_Row], bool]:
    key = next(
        (key for key in (_VALUE_COLUMN, _CHANNEL_COLUMNS, _COLOR_COLUMN) if has_header(file, _NAME_COLUMN | key)),
        _VALUE_COLUMN,
    )
    table = read_table(file, key | _NAME_COLUMN, _VALUE_COLUMN | _CHANNEL_COLUMNS | _COLOR_COLUMN)
    has_values = "value" in table.cells
    values = table.get_required_cells("value") if has_values else [str(row) for row in range(len(table.lines))]
    rows: list[_Row] = []
    for row, (value, name) in enumerate(zip(values, table.get_required_cells("name"), strict=True)):
        location = table.format_location(row)
        color = None
        if is_missing(name) and not name.lower().startswith("unlabel"):
            raise InputError(f"{location}: the name is {name}. Name the class, or write `ignore`.")
        with suppress(InputError) if has_values else nullcontext():  # with explicit values, the colors are optional
            color = _parse_color(_get_color_cell(table, row), location)
        rows.append((location, _parse_byte(value, location), color, name))
    return rows, has_values


def _get_color_cell(table: Table, row: int) -> str:
    if "colour" in table.cells:
        return table.cells["colour"][row]
    return " ".join(
        normalize_integer(table.cells[part][row]) if part in table.cells else "0" for part in _CHANNEL_COLUMNS
    )


def _parse_color(text: str, location: str) -> int:
    if match := re.fullmatch(rf"[(\[]?{_RGB}[)\]]?", text):
        return encode_color(*(_parse_byte(part, location) for part in re.findall(r"\d+", match["colour"])))
    try:
        return encode_color(*ImageColor.getrgb(text)[:3])
    except ValueError:
        raise InputError(f"{location}: cannot read the colour {text!r}. Write it as #ff8000 or as 255 128 0.") from None


def _parse_byte(cell: str, location: str) -> int:
    with suppress(ValueError):
        if (number := float(cell.replace(",", "."))).is_integer() and 0 <= number <= 255:
            return int(number)
    raise InputError(f"{location}: the value must be an integer from 0 to 255, not {cell!r}.")


@dataclass(frozen=True)
class ClassMasks:
    """An `ImageSource` of PGM files. Class `classes[i]` has the value `i`, and smaller regions cover larger ones."""

    masks: Sequence[Sequence[tuple[str, str]]]  # for each image: (absolute path, class suffix)
    classes: Sequence[str]

    @property
    def class_list(self) -> ClassList:
        return ClassList({IGNORE_INDEX: None, **dict(enumerate(map(parse_class_name, self.classes)))}, form="exact")

    def iter_sources(self) -> Iterator[bytes]:
        return map(self._compose_mask, self.masks)

    def select(self, indices: np.ndarray) -> "ClassMasks":
        return replace(self, masks=[self.masks[index] for index in indices])

    def list_files(self) -> Sequence[str]:
        return [path for masks in self.masks for path, _ in masks]

    def get_selection_key(self) -> bytes:
        return ascii((self.classes, [[suffix for _, suffix in masks] for masks in self.masks])).encode()

    def _compose_mask(self, masks: Sequence[tuple[str, str]]) -> bytes:
        regions = {path: _read_region(path) for path, _ in masks}
        for (first_path, first), (second_path, second) in combinations(regions.items(), 2):
            if first.shape != second.shape:
                raise InputError(f"{first_path} and {second_path} are masks of one image, but differ in size.")
            if (first & second).sum() > _MAX_IOU * (first | second).sum():
                raise InputError(
                    f"{first_path} and {second_path} mark mostly the same pixels, so their suffixes cannot be "
                    "classes. Keep one of these masks."
                )
        labels = np.zeros(regions[masks[0][0]].shape, np.uint8)
        for path, suffix in sorted(masks, key=lambda mask: -int(regions[mask[0]].sum())):
            if not suffix and regions[path].any():
                raise InputError(f"{path} has no class suffix, but other masks have one, such as _{self.classes[1]}.")
            if suffix and not is_background_name(suffix):
                labels[regions[path]] = self.classes.index(suffix)
        return b"P5 %d %d 255\n" % labels.shape[::-1] + labels.tobytes()


def find_class_masks(masks: Sequence[Sequence[tuple[str, str]]], declared: ClassList) -> ClassMasks | None:
    """Decide whether the suffixes of the masks' file names are classes.

    Args:
        masks: For each image, the absolute path and the suffix ("" if absent) of each of its masks.
        declared: The data's class list, which may be empty.

    Returns:
        The composed masks, or None if the pixel values identify the classes.

    Raises:
        InputError: There are more suffixes than a mask can hold.
    """
    examples: Mapping[str, str] = {suffix: path for image_masks in masks for path, suffix in image_masks if suffix}
    suffixes = sorted(suffix for suffix in examples if not is_background_name(suffix))
    declared_names = {name.casefold() for name in list_classes(declared.values)}
    is_declared = bool(suffixes) and declared_names.issuperset(suffixes)
    if not all(masks) or not (is_declared or (len(suffixes) > 1 and not declared)):
        return None
    foregrounds = [_find_foreground_values(_read_levels(examples[suffix])) for suffix in suffixes]
    values = set().union(*foregrounds)
    if len(values) > 1 or (is_declared and len(suffixes) == 1 and values != {255}):
        return None
    if len(suffixes) >= IGNORE_INDEX:
        raise InputError(f"The masks' names have {len(suffixes)} class suffixes; the limit is {IGNORE_INDEX - 1}.")
    return ClassMasks(masks, [BACKGROUND, *suffixes])


def _read_levels(path: str) -> np.ndarray:
    """Return the mask's gray levels or palette indices. Soft edges of a black and white mask are thresholded."""
    image = read_image(Path(path))
    if image.mode in ("RGBA", "LA") and np.ptp(alpha := np.asarray(image.getchannel("A"))):
        levels = alpha
    else:
        levels = np.asarray(image if len(image.getbands()) == 1 else image.convert("RGB").convert("L"))
    if levels.dtype == bool:
        return levels * np.uint8(255)
    foreground = levels[levels > 127]
    is_soft = levels.max() == 255 and len(np.unique(levels)) > 8 and np.median(foreground) > 240
    return (levels > 127) * np.uint8(255) if is_soft else levels


def _find_foreground_values(levels: np.ndarray) -> set[float]:
    return set(np.unique(levels).tolist()) - {0}


def _read_region(path: str) -> np.ndarray:
    levels = _read_levels(path)
    if len(_find_foreground_values(levels)) > 1:
        raise InputError(f"{path} has several nonzero values, but a mask whose name ends in its class must be binary.")
    return levels != 0
