"""Reads COCO's JSON files of polygons and run-length encodings, and rasterizes one mask for each image."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from advstyle.data.catalog import Catalog
from advstyle.data.decode import MAX_PIXELS
from advstyle.data.findings import format_count
from advstyle.data.label_map import ClassList
from advstyle.data.walk import walk_directory
from advstyle.datasets.class_lists import BACKGROUND, is_background_name, parse_class_name
from advstyle.datasets.entries import Entry, build_catalog, list_images
from advstyle.datasets.layout import LAYOUTS, Layout, parse_split_name
from advstyle.datasets.segmentation_layouts import has_masks, parse_domain_and_split
from advstyle.datasets.table import read_text
from advstyle.errors import InputError, format_exception_message
from advstyle.metrics.accuracy import IGNORE_INDEX

_LIST_KEYS = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
_HEADER_BYTES = 1 << 16
_MALFORMED_JSON_ERRORS = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RecursionError)


class _ImageAnnotations(NamedTuple):
    """One image's annotations."""

    file: Path
    name: str
    size: tuple[int, int]
    shapes: list[tuple[str, Any, bool]]  # the category, COCO's `segmentation`, and whether that is only a box


@dataclass(frozen=True)
class RasterizedMasks:
    """An `ImageSource` of PGM files."""

    images: Sequence[_ImageAnnotations]
    values: dict[str, int]  # by category

    def iter_sources(self) -> Iterator[bytes]:
        for image in self.images:
            try:
                mask = _rasterize_mask(image, self.values)
            except InputError:
                raise
            except _MALFORMED_JSON_ERRORS as error:
                raise InputError(
                    f"{image.file}: cannot draw a shape of {image.name}. {format_exception_message(error)}"
                ) from None
            yield b"P5 %d %d 255\n" % image.size[::-1] + mask.tobytes()

    def select(self, indices: np.ndarray) -> "RasterizedMasks":
        return RasterizedMasks([self.images[index] for index in indices], self.values)

    def list_files(self) -> Sequence[str]:
        return sorted({str(image.file) for image in self.images})

    def get_selection_key(self) -> bytes:
        return ascii((self.values, [(str(image.file), image.name) for image in self.images])).encode()


def find_annotation_files(path: Path) -> list[Path]:
    """Return the COCO instance files under `path`, or `path` itself if it is a JSON file."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".json" else []
    files = [path.joinpath(*parts, name) for parts, names in walk_directory(path, (".json",)) for name in names]
    return [
        file for file in files if not file.name.startswith(("captions_", "person_keypoints_")) and _is_coco_file(file)
    ]


def read_coco(path: Path) -> Catalog:
    """Read one annotation file, or all under a directory. Raises `InputError` if they are invalid or only boxes."""
    files = find_annotation_files(path)
    root = path
    if not path.is_dir():
        root = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    by_name = defaultdict(list)
    for image in list_images(root):
        by_name[image.rpartition("/")[2].casefold()].append(image)
    entries_by_image: dict[str, tuple[Entry, _ImageAnnotations]] = {}
    categories: dict[str, None] = {}
    for file in files:
        try:
            images, names = _parse_annotation_file(file)
        except InputError:
            raise
        except _MALFORMED_JSON_ERRORS as error:
            cause = f"An entry has no {error}." if isinstance(error, KeyError) else format_exception_message(error)
            raise InputError(f"{file} is not in COCO's format. {cause}") from None
        categories |= dict.fromkeys(names)
        directories = [part for part in file.relative_to(root).parts[:-1] if part.lower() != "annotations"]
        file_split = next(filter(None, map(parse_split_name, re.findall("[a-zA-Z]+", file.stem))), "")
        domain, split = parse_domain_and_split(directories)
        for shapes in images:
            image = _locate_image(shapes, by_name, directories, file_split)
            if image in entries_by_image:
                raise InputError(
                    f"{entries_by_image[image][1].file} and {file} both list {image}. Keep one, or give its path."
                )
            image_parents = image.split("/")[:-1]
            image_split = parse_domain_and_split(image_parents if root == path else [root.name, *image_parents])[1]
            entries_by_image[image] = Entry(image, split or file_split or image_split, domain), shapes

    ordered = [entries_by_image[image] for image in sorted(entries_by_image)]
    if not ordered:
        raise InputError(f"{files[0]} has no polygons or run lengths. Panoptic and caption files are not read.")
    boxes = [is_box for _, image in ordered for *_, is_box in image.shapes]
    if all(boxes):
        raise InputError(f"{files[0]} has no polygons or run lengths. Export the data for segmentation, not as boxes.")
    warnings = []
    if any(boxes):
        warnings.append(f"Ignored the pixels of {format_count(sum(boxes), 'annotation')} with a box and no outline.")
    names = list(dict.fromkeys([BACKGROUND, *categories]))
    if len(names) > IGNORE_INDEX:
        raise InputError(f"{root} has over {IGNORE_INDEX} classes, which is the limit for segmentation.")
    declared = ClassList({IGNORE_INDEX: None, **dict(enumerate(map(parse_class_name, names)))}, form="exact")
    masks = RasterizedMasks([image for _, image in ordered], {name: value for value, name in enumerate(names)})
    return replace(build_catalog(root, [entry for entry, _ in ordered], declared, warnings), masks=masks)


def _is_coco_file(file: Path) -> bool:
    """Test whether COCO's top-level lists start within the first bytes of `file`."""
    try:
        with file.open("rb") as stream:
            start = stream.read(_HEADER_BYTES)
    except OSError:  # it is then reported as an unused file
        return False
    return len(set(_LIST_KEYS.findall(start))) >= (1 if len(start) == _HEADER_BYTES else 3)


def _parse_annotation_file(file: Path) -> tuple[list[_ImageAnnotations], list[str]]:
    """Return the file's images and category names. Both are empty if it has no annotations, as for a test set."""
    data = json.loads(read_text(file))
    if any("segments_info" in annotation or "caption" in annotation for annotation in data.get("annotations", ())):
        return [], []  # a panoptic or caption file, which is reported as unused
    names = {item["id"]: str(item["name"]).strip() for item in data.get("categories", ())}
    names = {category_id: BACKGROUND if is_background_name(name) else name for category_id, name in names.items()}
    images = {}
    for item in data["images"]:
        size = int(item["height"]), int(item["width"])
        if min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
            raise InputError(f"{file} gives {item['file_name']} the size {size[1]} × {size[0]}, which cannot be read.")
        if item["id"] in images:
            raise InputError(f"{file} has two images with the id {item['id']}.")
        images[item["id"]] = _ImageAnnotations(file, item["file_name"].replace("\\", "/"), size, [])
    for item in data.get("annotations", ()):
        for key, valid_ids in (("image_id", images), ("category_id", names)):
            if item[key] not in valid_ids:
                raise InputError(f"{file} has an annotation with the {key} {item[key]!r}, which it does not list.")
        shape = item.get("segmentation")
        if is_box := not _has_outline(shape):
            left, top, width, height = item["bbox"]
            shape = [[left, top, left + width, top, left + width, top + height, left, top + height]]
        images[item["image_id"]].shapes.append((names[item["category_id"]], shape, is_box))
    used = {name for image in images.values() for name, *_ in image.shapes}
    parents = {
        item.get("supercategory") for item in data.get("categories", ()) if item.get("supercategory") != item["name"]
    }
    # Roboflow lists the supercategory as a category without annotations.
    classes = [name for _, name in sorted(names.items()) if name in used or name not in parents]
    return (list(images.values()), classes) if used else ([], [])


def _has_outline(segmentation: Any) -> bool:
    """Return whether `segmentation` has run lengths or a polygon of at least three points."""
    if isinstance(segmentation, dict):
        return bool(segmentation.get("counts"))
    return bool(segmentation and _list_polygons(segmentation))


def _list_polygons(segmentation: list[Any]) -> list[Any]:
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return [polygon for polygon in polygons if len(polygon) >= 6]


def _locate_image(image: _ImageAnnotations, by_name: dict[str, list[str]], directories: list[str], split: str) -> str:
    """Find the image's file. Prefer the JSON file's directory, then the listed path, then the split."""
    listed_parts = PurePosixPath(image.name.casefold()).parts

    def rank_path(path: str) -> tuple[bool, bool, int, bool]:
        parts = path.casefold().split("/")
        common_part_count = sum(a == b for a, b in zip(reversed(parts), reversed(listed_parts), strict=False))
        splits = map(parse_split_name, re.findall("[a-z]+", path.casefold().rpartition("/")[0]))
        is_panoptic_mask = path.casefold().endswith(".png") and any("panoptic" in part for part in parts[:-1])
        return (
            not is_panoptic_mask,
            path.split("/")[: len(directories)] == directories,
            common_part_count,
            split in splits,
        )

    ranks = {path: rank_path(path) for path in by_name.get("".join(listed_parts[-1:]), ())}
    best = [path for path, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) != 1:
        problem = f"which could be {best[0]} or {best[1]}" if best else "which is not in the data directory"
        raise InputError(f"{image.file} lists {image.name}, {problem}.")
    return best[0]


def _rasterize_mask(image: _ImageAnnotations, values: dict[str, int]) -> np.ndarray:
    """Draw boxes first, then shapes in order of decreasing area, so that small shapes stay visible."""
    try:
        from pycocotools import mask as coco
    except ImportError:
        raise InputError("COCO's annotations need pycocotools: pip install 'advstyle[coco]'") from None
    layers = []
    for name, shape, is_box in image.shapes:
        if isinstance(shape, dict):
            if tuple(shape["size"]) != image.size:
                raise ValueError(f"Its size is {shape['size']}, and the image's is {list(image.size)}")
            is_uncompressed = isinstance(shape["counts"], list)
            if is_uncompressed and sum(shape["counts"]) != image.size[0] * image.size[1]:
                raise ValueError("Its run lengths do not add up to the image's size")
            runs = coco.frPyObjects(shape, *image.size) if is_uncompressed else shape
        else:
            polygons = _list_polygons(shape)
            if not all((np.abs(np.array(polygon, float)) < 10 * max(image.size)).all() for polygon in polygons):
                raise ValueError("It has a point far outside the image")
            runs = coco.merge(coco.frPyObjects(polygons, *image.size))
        layers.append((not is_box, -int(coco.area(runs)), IGNORE_INDEX if is_box else values[name], runs))
    mask = np.zeros(image.size, np.uint8, order="F")
    for *_, value, runs in sorted(layers, key=lambda layer: layer[:3]):
        mask[coco.decode(runs) > 0] = value
    return mask


def _is_coco_dataset(path: Path) -> bool:
    """Mask files take precedence over annotations."""
    return bool(find_annotation_files(path)) and not (path.is_dir() and has_masks(path))


LAYOUTS.register("coco")(
    Layout("segmentation", "COCO's JSON files with their images", _is_coco_dataset, read_coco, order=80)
)
