"""Inference of the label map, which assigns a class to each mask value, from all the masks of a data set."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from advstyle.data.findings import Finding, format_count, format_list
from advstyle.data.label_map import (
    COLOR_FLAG,
    ClassList,
    ClassNamesByValue,
    LabelMap,
    MaskScan,
    encode_color,
    format_hex_color,
    format_mask_value,
    list_classes,
)
from advstyle.metrics.accuracy import IGNORE_INDEX
from advstyle.tasks.segmentation.mask_files import WHITE

_MAX_NOISE_PIXELS = 8  # a gray level or color with no more pixels in all the masks is not a class
_MIN_GRAY_GAP = 16  # closer gray levels are not visually distinct
_CLASS_LIST_ADVICE = "A classes.csv with the columns value and name settles it: name 255, or call it `ignore`."


def _compute_voc_color(index: int) -> int:
    """Return the VOC and labelme color of `index`, whose bits fill red, green and blue from the highest bit."""
    return encode_color(*(sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3)))


_VOC_INDEX = {_compute_voc_color(index): index for index in range(256)}


class ValueCounts(NamedTuple):
    """The counts of one value over several masks. `mask_files._count_values` defines `joined` and `solid`."""

    masks: int = 0
    pixels: int = 0
    joined: int = 0
    solid: int = 0


@dataclass
class LabelingResult:
    """A label map, with the warnings and errors from its inference."""

    label_map: LabelMap
    findings: list[Finding] = field(default_factory=list)

    def add_finding(self, text: str, fatal: bool = False) -> None:
        """Record a warning about the mask values, or an error if `fatal`."""
        self.findings.append(Finding("mask-values", text, fatal=fatal))

    def set_names(self, names: ClassNamesByValue) -> None:
        """Set the class name of each value. 255 is ignored unless `names` contains it."""
        self.label_map = replace(self.label_map, names={IGNORE_INDEX: None, **names})


def infer_label_map(
    scan: MaskScan, declared: ClassList, domain: np.ndarray, trained: ClassNamesByValue | None = None
) -> LabelingResult:
    """Infer the class of each mask value.

    Args:
        scan: The values that the masks contain.
        declared: The data set's class list, which may be empty.
        domain: The domain index of each mask.
        trained: The label map of a trained run. It applies unless `declared` contradicts it.

    Returns:
        The label map and its findings, which are fatal if the values are ambiguous.
    """
    declares_white = WHITE in declared.values
    trained = trained or {}
    if trained and len(list_classes(trained)) != 2:  # with two classes, black and white would fit the run as well
        trained = {IGNORE_INDEX: None, **trained}
    if trained and _are_unnamed(trained) and not set(list_classes(declared.values)) & set(list_classes(trained)):
        has_colors = any(name.startswith("#") for name in list_classes(trained))
        declared = ClassList(trained, trained if has_colors else {})
    alpha = scan.files["alpha"]
    opaque = scan.files["opaque"]
    result = LabelingResult(LabelMap(alpha=bool(alpha.any() and opaque.any() and (alpha | opaque).all())))
    if alpha.any():
        result.add_finding(f"The alpha channel is the mask in {format_count(int(alpha.sum()), 'file')}.")
    _infer_palette_mode(result, scan, declared, domain)
    rows = get_mask_values(scan, result.label_map)
    counts_by_value = _sum_counts(rows)
    lossy = int(scan.files["lossy"].sum())
    levels = _find_region_values(counts_by_value, declared, lossy > 0)
    by_value = declared.form == "table" and _has_all_values(declared.values, levels)
    if max(levels, default=0) >= COLOR_FLAG or (_has_all_values(declared.colors, levels) and not by_value):
        _assign_color_classes(result, counts_by_value, levels, declared)
    else:
        declared = _adjust_class_offsets(declared, levels, trained)
        if not _assign_binary_classes(result, rows, declared, lossy > 0):
            _assign_gray_classes(result, counts_by_value, levels, declared)
            if lossy:
                result.add_finding(
                    f"JPEG blends labels, except black and white. Save {format_count(lossy, 'mask')} as PNG.",
                    fatal=True,
                )
            elif WHITE in counts_by_value and not declares_white:
                _report_white_value(result, counts_by_value, is_declared=WHITE in declared.values)
    if not declared:
        result.add_finding("There is no classes.txt or classes.csv, so the masks' values name the classes.")
    return result


def get_mask_values(scan: MaskScan, label_map: LabelMap) -> np.ndarray:
    """Return a copy of `scan.rows` whose `value` column contains the keys of `label_map.names`."""
    rows = scan.rows.copy()
    if label_map.palette_colors:
        rows["value"] = rows["colour"]
    if label_map.alpha:
        rows["value"][scan.files["opaque"][rows["mask"]]] = WHITE
    if label_map.binary:
        rows["value"] = binarize_mask(rows["value"], _compute_mask_maxima(rows)[rows["mask"]])
    return rows


def binarize_mask(values: np.ndarray, peak: np.ndarray | int) -> np.ndarray:
    """Round `values` to 0 or 255. In a mask whose maximum `peak` is 1, the value 1 becomes 255."""
    return (values > np.where(peak == 1, 0, WHITE // 2)) * np.uint8(WHITE)


def _compute_mask_maxima(rows: np.ndarray) -> np.ndarray:
    maxima = np.zeros(rows["mask"].max(initial=0) + 1, np.int32)
    np.maximum.at(maxima, rows["mask"], rows["value"])
    return maxima


def _sum_counts(rows: np.ndarray) -> dict[int, ValueCounts]:
    values, inverse = np.unique(rows["value"], return_inverse=True)
    sums = [
        np.bincount(inverse),
        *(np.bincount(inverse, rows[name]).astype(np.int64) for name in ValueCounts._fields[1:]),
    ]
    return dict(zip(values.tolist(), map(ValueCounts, *(column.tolist() for column in sums)), strict=True))


def _has_all_values(names: ClassNamesByValue, values: list[int]) -> bool:
    return bool(names) and set(values) <= set(names)


def _are_unnamed(names: ClassNamesByValue) -> bool:
    return all(name in (None, str(value), format_hex_color(value), "1", str(WHITE)) for value, name in names.items())


def _infer_palette_mode(result: LabelingResult, scan: MaskScan, declared: ClassList, domain: np.ndarray) -> None:
    """Use palette indices as the values, unless the palettes differ by file and only the colors are consistent."""
    has_palette = scan.files["palette"][scan.rows["mask"]] > 0
    rows = scan.rows[has_palette]
    non_palette_values = set(np.unique(scan.rows["value"][~has_palette]).tolist()) - {0}
    if (rows["value"] == rows["colour"]).all():
        return

    def count_distinct(*columns: np.ndarray) -> int:
        return len(np.unique(np.stack(columns), axis=1).T)

    indices, colors = (np.unique(rows[name]).tolist() for name in ("value", "colour"))
    pair_count = count_distinct(rows["value"], rows["colour"])
    row_domains = domain[rows["mask"]]
    has_no_unused_entries = (np.bincount(rows["mask"])[rows["mask"]] == scan.files["palette"][rows["mask"]]).all()
    is_per_file = has_no_unused_entries and count_distinct(row_domains, rows["value"], rows["colour"]) > count_distinct(
        row_domains, rows["value"]
    )
    by_color = count_distinct(rows["mask"], rows["colour"]) == len(rows) and (
        (pair_count > len(indices) and (pair_count > len(colors) or is_per_file))
        or max(non_palette_values, default=0) >= COLOR_FLAG
        or (set(colors) - {0} <= non_palette_values and not set(indices) - {0} <= non_palette_values)
        or (_has_all_values(declared.colors, colors) and declared.form == "lines")
        or (
            _has_all_values({**declared.values, **declared.colors}, colors)
            and not _has_all_values(declared.values, indices)
        )
    )
    result.label_map = replace(result.label_map, palette_colors=bool(by_color))
    if pair_count > len(indices):
        basis = "colour, and not its index," if by_color else "index, and not its colour,"
        result.add_finding(f"The masks' palettes differ from one another. A pixel's {basis} gives its class.")


def _find_region_values(counts_by_value: Mapping[int, ValueCounts], declared: ClassList, lossy: bool) -> list[int]:
    """Return the values that form regions, excluding isolated pixels, antialiased edges and JPEG artifacts."""
    total = ValueCounts(*map(sum, zip(*counts_by_value.values(), strict=True)))
    edge_values = {
        value
        for value, counts in counts_by_value.items()
        if value >= 2 * _MIN_GRAY_GAP and counts.solid < counts.pixels / 4
    }
    off_white = any(WHITE - _MIN_GRAY_GAP < value < WHITE for value in edge_values)
    if not (lossy or off_white) and total.solid <= total.pixels / 10:  # too fine for edges to be told from regions
        return list(counts_by_value)
    blended = lossy or off_white or len(edge_values - {WHITE}) >= 4
    bright_pixels = sum(counts.pixels for value, counts in counts_by_value.items() if WHITE // 2 < value <= WHITE)
    declared_values = {*declared.colors, *(declared.values if declared.form == "table" else ())} - {1}

    def is_level(value: int, counts: ValueCounts) -> bool:
        if value in (0, WHITE) or (value in declared_values and not lossy):
            return True
        if not blended:
            return counts.pixels > _MAX_NOISE_PIXELS and max(counts.joined, 4 * counts.solid) >= counts.pixels / 2
        is_artifact = min(value, abs(WHITE - value)) < _MIN_GRAY_GAP and (lossy or counts.solid < bright_pixels / 4)
        return counts.solid > _MAX_NOISE_PIXELS and counts.solid >= counts.pixels / 4 and not is_artifact

    return [value for value, counts in counts_by_value.items() if is_level(value, counts)]


def _assign_color_classes(
    result: LabelingResult, counts_by_value: Mapping[int, ValueCounts], levels: list[int], declared: ClassList
) -> None:
    """Name the classes of color masks from the declared colors, the VOC palette or the hexadecimal values."""
    border = _compute_voc_color(IGNORE_INDEX)
    levels = [
        value
        for value in levels
        if value != WHITE or counts_by_value[value].joined > _MAX_NOISE_PIXELS or len(counts_by_value) < 8
    ]
    names = dict(declared.colors)
    if not declared:
        names = {value: None if value == border else format_hex_color(value) for value in levels}
    elif not names:
        indexed = {IGNORE_INDEX: None, **declared.values}
        if all(_VOC_INDEX.get(value) in indexed for value in levels):
            names = {value: indexed[index] for value, index in _VOC_INDEX.items() if index in indexed and index >= 0}
            result.add_finding("The masks have VOC's colours, and are read as the values that VOC gives those.")
        elif len(declared.values) == len(levels) == 2 and levels[0] == 0:
            names = dict(zip(levels, (name for _, name in sorted(declared.values.items())), strict=True))
        else:
            colors = format_list([format_hex_color(value) for value in levels])
            advice = "List them in a classes.csv with the columns name, r, g and b."
            result.add_finding(
                f"The masks hold colours ({colors}), but the list of classes gives none. {advice}", fatal=True
            )
    if border in counts_by_value and names.setdefault(border, None) is None:
        result.add_finding(
            f"VOC's colour for borders, {format_hex_color(border)}, is ignored: neither trained on nor scored."
        )
    result.label_map = replace(result.label_map, names=_ignore_blended_values(result, counts_by_value, levels, names))


def _ignore_blended_values(
    result: LabelingResult, counts_by_value: Mapping[int, ValueCounts], levels: list[int], names: ClassNamesByValue
) -> ClassNamesByValue:
    """Return `names` with every undeclared value outside `levels` mapped to None, which means ignored."""
    blends = sorted(set(counts_by_value).difference(levels, names))
    if blends:
        pixels = format_count(sum(counts_by_value[value].pixels for value in blends), "pixel")
        examples = format_list([format_mask_value(value) for value in blends], most=3)
        result.add_finding(f"Ignored {pixels} on soft edges or in isolation, whose values form no regions: {examples}.")
    return {**dict.fromkeys(blends), **names}


def _adjust_class_offsets(declared: ClassList, levels: list[int], trained: ClassNamesByValue) -> ClassList:
    """Renumber the `declared` names to agree with the mask values `levels`, or with the `trained` label map."""
    values = dict(declared.values)
    if declared.form == "lines" and set(values) == {0} and len(levels) == 2 and values[0] != "background":
        values = {0: "background", 1: values[0]}  # the object alone is named
    if -1 in values:
        offset = max(values) + 1 in levels and values.get(0) != "_background_"
        values = {value + offset: name for value, name in values.items() if value + offset >= 0}
    has_same_classes = (
        list_classes(values) == list_classes(trained) and _has_all_values(trained, levels) and WHITE not in values
    )
    if has_same_classes and all(values.get(value, trained[value]) == trained[value] for value in levels):
        return ClassList({**values, **trained} if trained.get(WHITE) is None else trained)
    return replace(declared, values=values)


def _assign_binary_classes(result: LabelingResult, rows: np.ndarray, declared: ClassList, lossy: bool) -> bool:
    """Read the masks as binary, with 255 or 1 as the foreground, if possible. Return whether they were."""
    values = declared.values
    if values and not (set(values) == {0, 1} or (set(values) == {0, WHITE} and values[WHITE])):
        return False
    maxima = _compute_mask_maxima(rows)
    zero_one_count = int((maxima == 1).sum())
    counts_by_value = _sum_counts(rows[maxima[rows["mask"]] != 1])
    bright_count = int((maxima > WHITE // 2).sum())
    is_background = (maxima[rows["mask"]] > WHITE // 2) & (rows["value"] <= WHITE // 2)
    if not (bright_count or WHITE in values) or (
        zero_one_count and bright_count and not is_background.any() and WHITE not in values
    ):
        return False
    if counts_by_value and not set(_find_region_values(counts_by_value, declared, lossy)) <= {0, WHITE}:
        return False
    names = [name for _, name in sorted(values.items())] or ["0", "1" if zero_one_count > bright_count else str(WHITE)]
    intermediate_values = [value for value in counts_by_value if value not in (0, WHITE)]
    result.label_map = replace(result.label_map, binary=bool(zero_one_count or intermediate_values))
    result.set_names({0: names[0], WHITE: names[1]})
    if WHITE not in values:
        result.add_finding(f"The masks are black and white, so 255 is the class {names[1]!r}, and is not ignored.")
    if zero_one_count:
        result.add_finding(
            f"In {format_count(zero_one_count, 'mask')} of only 0 and 1, the value 1 is read as 255. "
            f"{_CLASS_LIST_ADVICE}"
        )
    if intermediate_values:
        pixels = format_count(sum(counts_by_value[value].pixels for value in intermediate_values), "pixel")
        result.add_finding(f"{pixels} of soft edges or noise, between 0 and 255, went to the nearer of the two.")
    return True


def _assign_gray_classes(
    result: LabelingResult, counts_by_value: Mapping[int, ValueCounts], levels: list[int], declared: ClassList
) -> None:
    """Name the classes of grayscale masks. 255 is ignored among class indices, but is a class among gray levels."""
    names = dict(declared.values)
    intermediate_values = [value for value in levels if value not in (0, WHITE)]
    are_gray_levels = (
        bool(intermediate_values)
        and intermediate_values[-1] >= 4 * _MIN_GRAY_GAP - 1
        and bool((np.diff(levels) >= _MIN_GRAY_GAP).all())
    )
    if not declared:
        names = {
            value: format_mask_value(value)
            for value in (levels if are_gray_levels else counts_by_value)
            if are_gray_levels or value != IGNORE_INDEX
        }
    elif (
        declared.form == "lines"
        and len(levels) == len(names)
        and are_gray_levels
        and intermediate_values[0] >= len(names)
    ):
        names = dict(zip(levels, names.values(), strict=True))
        meanings = format_list([f"{value} is {name or 'ignored'}" for value, name in names.items()])
        result.add_finding(f"The masks' grey levels take the listed names in order: {meanings}.")
    elif (
        declared.form == "lines"
        and len(names) > 2
        and not intermediate_values
        and WHITE in counts_by_value
        and WHITE not in names
    ):
        result.add_finding(
            f"The masks hold only 0 and 255, and the list does not say which class is 255. {_CLASS_LIST_ADVICE}",
            fatal=True,
        )
    result.set_names(_ignore_blended_values(result, counts_by_value, levels, names) if are_gray_levels else names)


def _report_white_value(result: LabelingResult, counts_by_value: Mapping[int, ValueCounts], is_declared: bool) -> None:
    """Report how the value 255 is interpreted, or an error if that is ambiguous."""
    names = result.label_map.names
    white = counts_by_value[WHITE]
    class_counts = {value: counts for value, counts in counts_by_value.items() if 0 < value < WHITE}
    if names.get(WHITE):
        result.add_finding(f"The masks hold grey levels, so 255 is the class {names[WHITE]!r}, and is not ignored.")
    elif (
        not is_declared
        and len(class_counts) == 1
        and len(names) <= 3
        and _is_negligible(class_counts[min(class_counts)], white)
    ):
        [(value, rare)] = class_counts.items()
        evidence = f"{format_count(white.masks, 'mask')} hold 255, and only {rare.masks} a few pixels of {value}."
        result.add_finding(
            f"Cannot tell whether 255 is the object or is to be ignored: {evidence} {_CLASS_LIST_ADVICE}", fatal=True
        )
    else:
        fraction = white.pixels / sum(counts.pixels for counts in counts_by_value.values())
        extent = f"{fraction:.1%} of the pixels, in {format_count(white.masks, 'mask')}"
        result.add_finding(f"The value 255 ({extent}) is ignored: neither trained on nor scored. {_CLASS_LIST_ADVICE}")


def _is_negligible(rare: ValueCounts, white: ValueCounts) -> bool:
    return rare.masks <= max(1, white.masks / 10) and rare.pixels < white.pixels / 100
