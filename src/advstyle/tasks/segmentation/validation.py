"""Validation of a segmentation data set: mask values, sizes and EXIF orientation."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from advstyle.data import cache
from advstyle.data.cache import compute_content_key
from advstyle.data.catalog import Catalog
from advstyle.data.decode import ImageDecodeError, decode_image, read_header
from advstyle.data.findings import Finding, format_count, format_list
from advstyle.data.image import apply_orientation
from advstyle.data.label_map import ClassNamesByValue, LabelMap, format_mask_value, list_classes
from advstyle.data.scan import ScannedCatalog
from advstyle.errors import InputError
from advstyle.metrics.accuracy import IGNORE_INDEX
from advstyle.runtime import map_ordered
from advstyle.tasks.segmentation.labeling import LabelingResult, get_mask_values, infer_label_map
from advstyle.tasks.segmentation.mask_files import get_mask_scan, read_mask

logger = logging.getLogger(__name__)

_SIZE_TOLERANCE = 0.1  # relative; some masks of published data sets, such as GTA5, differ from their images


def _report_masks(
    catalog: Catalog, issue_type: str, problem: str, cases: dict[Any, str], fatal: bool = True
) -> Iterator[Finding]:
    if cases:
        details = [f"the mask of {catalog.names[index]}: {case}" for index, case in cases.items()]
        yield Finding(issue_type, f"{format_count(len(cases), 'mask')} {problem}:", details, fatal)


def validate_mask_sizes(catalog: ScannedCatalog) -> Iterator[Finding]:
    """Report masks whose size differs from their image's."""
    scan = get_mask_scan(catalog)
    image_sizes = catalog.scan.sizes
    label_map = catalog.label_map
    is_transposed = np.array([label_map.orientations.get(name, 1) > 4 for name in catalog.names])
    sizes = np.where(is_transposed[:, None], scan.files["size"][:, ::-1], scan.files["size"])
    is_mismatched = (sizes != image_sizes).any(1) & sizes.all(1) & image_sizes.all(1)
    is_tolerated = (np.abs(sizes - image_sizes) <= _SIZE_TOLERANCE * image_sizes).all(1) & (
        catalog.class_list.form == "published"
    )
    for fatal, problem in (
        (True, "of the wrong size. Replace or remove"),
        (False, "of another size, stretched to fit"),
    ):
        indices = np.flatnonzero(is_mismatched & (is_tolerated != fatal))
        cases = {i: "{1} × {0}, for an image of {3} × {2}".format(*sizes[i], *image_sizes[i]) for i in indices}
        yield from _report_masks(catalog, "mask-size", problem, cases, fatal)


def validate_mask_values(catalog: Catalog) -> Iterator[Finding]:
    """Report masks that cannot be read, or contain a value that is not a class."""
    scan = get_mask_scan(catalog)
    label_map = catalog.label_map
    unreadable = {index: error.reason for index, error in scan.decode_errors.items()}
    yield from _report_masks(catalog, "unreadable-mask", "cannot be read. Replace or remove", unreadable)
    rows = get_mask_values(scan, label_map)
    unknown_values = dict[int, list[str]]()
    for index, value in rows[~np.isin(rows["value"], list(label_map.names))][["mask", "value"]].tolist():
        unknown_values.setdefault(index, []).append(format_mask_value(value))
    values = {index: format_list(names, most=10) for index, names in unknown_values.items()}
    yield from _report_masks(
        catalog, "unknown-label", "with a value that is no class. Correct them, or the list of classes", values
    )


def infer_labeling(catalog: Catalog, trained: ClassNamesByValue | None = None) -> LabelingResult:
    """Infer the label map and mask orientations. `trained` is the stored label map of a run, if any."""
    if catalog.class_list.form == "published":
        return LabelingResult(LabelMap(catalog.class_list.values))
    if catalog.class_list.form == "exact":
        result = LabelingResult(LabelMap(catalog.class_list.values))
    else:
        result = infer_label_map(get_mask_scan(catalog), catalog.class_list, catalog.domain, trained)
    orientations, findings = infer_mask_orientations(catalog)
    return LabelingResult(replace(result.label_map, orientations=orientations), result.findings + findings)


def apply_labeling(catalog: Catalog, labeling: LabelingResult) -> Catalog:
    """Return `catalog` with the inferred label map, and its classes in the declared order.

    Raises:
        InputError: If there are more than 255 classes.
    """
    names = labeling.label_map.names
    declared_classes = [name for name in list_classes(catalog.class_list.values) if name in names.values()]
    classes = list(dict.fromkeys([*(declared_classes if len(declared_classes) > 1 else ()), *list_classes(names)]))
    if len(classes) > IGNORE_INDEX or max(catalog.class_list.values, default=0) > IGNORE_INDEX:
        raise InputError(f"{catalog.name} has over {IGNORE_INDEX} classes, which is the limit for segmentation.")
    return replace(catalog, label_map=labeling.label_map, classes=classes)


# The number of images per domain whose edges are compared, and their size.
_EDGE_SAMPLE_SIZE = 12
_EDGE_IMAGE_SIDE = 96
_MIN_CONTRAST_RATIO = 1.25


def infer_mask_orientations(catalog: Catalog) -> tuple[dict[str, int], list[Finding]]:
    """Find the masks that were annotated before their image's EXIF orientation was applied.

    The sizes decide for non-square images that are rotated by 90 degrees, and the other masks of the domain follow
    those. Otherwise the edges of the masks are compared with those of the images.

    Returns:
        The EXIF orientation to apply to each such mask, by image name, and warnings.
    """
    headers = _read_headers(catalog)
    orientation = headers[:, 0]
    stored_sizes = headers[:, 1:]
    if not (orientation > 1).any():
        return {}, []
    files = get_mask_scan(catalog).files
    tagged = (orientation > 1) & ~files["turned"]
    is_transposed = tagged & (orientation > 4) & (stored_sizes[:, 0] != stored_sizes[:, 1])
    matches_stored_size = (files["size"] == stored_sizes).all(1)
    needs_rotation = is_transposed & matches_stored_size
    is_ambiguous = np.zeros(len(catalog), bool)
    for in_domain in (catalog.domain == domain for domain in np.unique(catalog.domain[tagged & ~is_transposed])):
        undecided = in_domain & tagged & ~is_transposed & matches_stored_size
        votes = set(matches_stored_size[in_domain & is_transposed].tolist())
        rotate = (
            votes.pop() if len(votes) == 1 else _compare_edge_contrast(catalog, np.flatnonzero(undecided), orientation)
        )
        needs_rotation |= undecided & bool(rotate)
        is_ambiguous |= undecided & (rotate is None)
    findings = [
        Finding(
            "mask-orientation",
            text.format(format_count(int(selection.sum()), "mask"), catalog.names[selection.argmax()]),
        )
        for selection, text in (
            (
                needs_rotation,
                "Turned {} by the photo's EXIF tag, since they fit the photo as it is stored, such as {}.",
            ),
            (
                is_ambiguous,
                "Cannot tell whether {} were drawn before or after the photo was turned by its EXIF tag, such as {}. "
                "They are taken to fit the upright photo; otherwise remove the photos' tags.",
            ),
        )
        if selection.any()
    ]
    return {catalog.names[index]: int(orientation[index]) for index in np.flatnonzero(needs_rotation)}, findings


def _read_headers(catalog: Catalog) -> np.ndarray:
    """Return an `(N, 3)` array of each image's EXIF orientation, stored height and stored width."""
    entry = cache.get_entry_path(f"{compute_content_key(catalog.images)}.orientations")
    if not (packed := cache.load_entry(entry)):
        packed = np.array(list(map_ordered(read_header, catalog.iter_sources())), "<i4").tobytes()
        cache.save_entry(entry, packed)
    return np.frombuffer(packed, "<i4").reshape(-1, 3)


def _compare_edge_contrast(catalog: Catalog, indices: np.ndarray, orientation: np.ndarray) -> bool | None:
    """Return whether rotating the masks clearly raises the image contrast on their edges, or None if ambiguous."""
    indices = indices[:: max(1, len(indices) // _EDGE_SAMPLE_SIZE)]
    sample = catalog.select(indices)
    assert sample.masks is not None
    edge_contrast = np.zeros(2)
    for exif_orientation, image, source in zip(
        orientation[indices].tolist(), sample.iter_sources(), sample.masks.iter_sources(), strict=True
    ):
        try:
            rgb_image = decode_image(image).to_rgb()
            mask = Image.fromarray(read_mask(source).values)
        except ImageDecodeError as error:  # reported by the data set validation
            logger.debug("Skipping an unreadable file in the edge comparison: %s", error)
            continue
        size = (min(_EDGE_IMAGE_SIDE, *rgb_image.size),) * 2
        contrast = _compute_gradient_magnitude(np.asarray(rgb_image.resize(size, Image.Resampling.BOX), np.float32))
        for index, candidate in enumerate((mask, apply_orientation(mask, exif_orientation))):
            edges = (
                _compute_gradient_magnitude(
                    np.asarray(candidate.resize(size, Image.Resampling.NEAREST), np.int64)[..., None]
                )
                > 0
            )
            edge_contrast[index] += contrast[edges].mean() if edges.any() else 0
    original, rotated = edge_contrast
    if rotated > _MIN_CONTRAST_RATIO * original:
        return True
    return False if original > _MIN_CONTRAST_RATIO * rotated else None


def _compute_gradient_magnitude(pixels: np.ndarray) -> np.ndarray:
    """Return the absolute differences to the pixels two rows below and two columns to the right, summed."""
    corner = pixels[:-2, :-2]
    return (np.abs(pixels[2:, :-2] - corner) + np.abs(pixels[:-2, 2:] - corner)).sum(2)
