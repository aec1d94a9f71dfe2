"""Finds near-duplicate and similar images from small grayscale thumbnails."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 24
EDGE_DTYPE = np.dtype([("first", "<i8"), ("second", "<i8"), ("correlation", "<f4")])

_DESCRIPTOR_SIDE = 12
_LEAF_SIZE = 512
_TREE_COUNT = 4
_NEIGHBOR_COUNT = 4
_MIN_DESCRIPTOR_NORM = 4.0  # in gray levels; below it, an image is uniform
_MIN_TEMPLATE_NORM = 0.5
_MIN_TEMPLATE_IMAGES = 8

COPY_THUMBNAIL_SIDE = 16
_COPY_TREE_COUNT = 4
_COPY_LEAF_SIZE = 256
_COPY_NEIGHBOR_COUNT = 12
_MAX_PIXEL_DIFFERENCE = 12  # in gray levels, at any pixel of two thumbnails
_MAX_RELATIVE_DISTANCE = 0.3  # the distance of two thumbnails, divided by their contrast
# Every other image must be at least _GAP_RATIO * (distance + _ROUNDING_ERROR) away.
_GAP_RATIO = 2.0
_ROUNDING_ERROR = 0.3


def make_thumbnail(image: Image.Image) -> np.ndarray:
    """Return `image` as `THUMBNAIL_SIDE`² gray levels."""
    return np.asarray(image.convert("L").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR)).ravel()


def find_similar_pairs(thumbnails: np.ndarray, min_correlation: float, *, transformed: bool) -> np.ndarray:
    """Find enough pairs to connect each set of near-identical images.

    Args:
        thumbnails: `(N, THUMBNAIL_SIDE²)` uint8.
        min_correlation: The lowest correlation of a returned pair.
        transformed: Whether to also compare flipped, rotated and cropped versions.

    Returns:
        An array of `EDGE_DTYPE`, with indices into `thumbnails`.
    """
    identity, *transforms = _build_projections()
    template = _compute_template(_compute_descriptors(thumbnails, identity))
    references = _compute_descriptors(thumbnails, identity, template)
    tree_count = _TREE_COUNT if len(thumbnails) > _LEAF_SIZE else 1
    rng = np.random.default_rng(0)
    indices = np.arange(len(thumbnails))
    edges = [np.zeros(0, EDGE_DTYPE)]
    for projection in [identity] * tree_count + (transforms if transformed else []):
        queries = _compute_descriptors(thumbnails, projection, template)
        for query_indices, reference_indices in _partition_points(queries, references, indices, indices, rng):
            correlations = queries[query_indices] @ references[reference_indices].T
            correlations[query_indices[:, None] == reference_indices] = -1
            for rows, columns in _select_matches(correlations, min_correlation):
                matches = [query_indices[rows], reference_indices[columns], correlations[rows, columns]]
                edges.append(np.rec.fromarrays(matches, dtype=EDGE_DTYPE))
    return np.concatenate(edges)


def _select_matches(correlations: np.ndarray, min_correlation: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each row's first match, which connects a cluster of any size, and then its best matches."""
    rows = np.flatnonzero(correlations.max(axis=1) >= min_correlation)
    if not len(rows):
        return
    candidates = correlations[rows]
    yield rows, (candidates >= min_correlation).argmax(axis=1)
    for _ in range(_NEIGHBOR_COUNT):
        columns = candidates.argmax(axis=1)
        is_match = candidates[np.arange(len(rows)), columns] >= min_correlation
        yield rows[is_match], columns[is_match]
        candidates[np.arange(len(rows)), columns] = -1


def _partition_points(
    queries: np.ndarray,
    references: np.ndarray,
    query_indices: np.ndarray,
    reference_indices: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the query and reference indices of each leaf of a random projection tree."""
    if not len(query_indices):
        return
    if len(reference_indices) <= _LEAF_SIZE:
        for start in range(0, len(query_indices), _LEAF_SIZE):
            yield query_indices[start : start + _LEAF_SIZE], reference_indices
        return
    first, second = references[rng.choice(reference_indices, 2, replace=False)]
    projections = references[reference_indices] @ (first - second)
    lower, upper = np.array_split(reference_indices[np.argsort(projections, kind="stable")], 2)
    is_lower = queries[query_indices] @ (first - second) < np.median(projections)
    yield from _partition_points(queries, references, query_indices[is_lower], lower, rng)
    yield from _partition_points(queries, references, query_indices[~is_lower], upper, rng)


def _compute_descriptors(
    thumbnails: np.ndarray, projection: np.ndarray, template: np.ndarray | None = None
) -> np.ndarray:
    """Return unit vectors orthogonal to `template`, and zeros for uniform images."""
    descriptors = thumbnails.astype(np.float32) @ projection
    if template is not None:
        descriptors -= np.outer(descriptors @ template, template)
    norms = np.linalg.norm(descriptors, axis=1, keepdims=True)
    return descriptors / np.where(norms < _MIN_DESCRIPTOR_NORM, np.float32(np.inf), norms)


def _compute_template(descriptors: np.ndarray) -> np.ndarray | None:
    """Return the direction that all images share, such as a fixed camera's background, if there is one."""
    if len(descriptors) < _MIN_TEMPLATE_IMAGES:
        return None
    mean = descriptors.mean(axis=0)
    norm = np.linalg.norm(mean)
    return mean / norm if norm > _MIN_TEMPLATE_NORM else None


@functools.cache
def _build_projections() -> list[np.ndarray]:
    """Return a matrix from thumbnail to descriptor for each geometric transform. The first is the identity."""
    from scipy.ndimage import gaussian_filter

    def make_rotation(degrees: float) -> np.ndarray:
        cosine = np.cos(np.radians(degrees))
        sine = np.sin(np.radians(degrees))
        return np.array([[cosine, -sine], [sine, cosine]])

    mirror = np.diag([-1.0, 1.0])
    transforms = [(make_rotation(degrees), (0.0, 0.0)) for degrees in (*range(0, 50, 9), *range(-45, 0, 9))]
    transforms += [(make_rotation(degrees), (0.0, 0.0)) for degrees in (90, 180, 270)]
    for scale in (0.9, 0.8):
        offsets = itertools.product((0.8 * (scale - 1), 0.0, 0.8 * (1 - scale)), repeat=2)
        transforms += [(scale * np.eye(2), (x, y)) for x, y in offsets]
    transforms += [(0.7 * np.eye(2), (0.0, 0.0))]
    transforms += [(matrix @ mirror, offset) for matrix, offset in transforms]

    pixels = _make_grid(THUMBNAIL_SIDE)
    cells = _make_grid(_DESCRIPTOR_SIDE)
    # The window excludes the corners, which a rotation fills with a constant.
    window = np.clip(4 * (1.05 - np.linalg.norm(cells, axis=1)), 0, 1)
    projections = []
    for matrix, offset in transforms:
        bandwidth = 1.2 * np.linalg.norm(matrix[0]) / _DESCRIPTOR_SIDE
        squared_distances = np.square(pixels[:, None] - (cells @ matrix.T + offset)).sum(axis=2)
        weights = np.exp(-squared_distances / (2 * bandwidth**2))
        weights[weights < 1e-12] = 0  # subnormal float32 values are slow
        weights = (weights / weights.sum(axis=0)).reshape(-1, _DESCRIPTOR_SIDE, _DESCRIPTOR_SIDE)
        window_map = window.reshape(1, _DESCRIPTOR_SIDE, _DESCRIPTOR_SIDE)
        blurred, coverage = (gaussian_filter(x, (0, 1.5, 1.5)) for x in (weights * window_map, window_map))
        high_pass = (weights - blurred / coverage) * window_map
        projections.append(high_pass.reshape(len(pixels), -1).astype(np.float32))
    return projections


def _make_grid(side: int) -> np.ndarray:
    """Return the `(side², 2)` pixel centers `(x, y)` of an image that spans -1 to 1."""
    axis = np.linspace(1 / side - 1, 1 - 1 / side, side)
    return np.stack(np.meshgrid(axis, axis), axis=2).reshape(-1, 2)


def make_copy_thumbnail(image: Image.Image) -> np.ndarray:
    """Return `image` as `COPY_THUMBNAIL_SIDE`² gray levels."""
    return np.asarray(
        image.convert("L").resize((COPY_THUMBNAIL_SIDE, COPY_THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    ).ravel()


def group_copies(thumbnails: np.ndarray) -> np.ndarray:
    """Group resized and recompressed copies.

    Args:
        thumbnails: uint8 `(N, COPY_THUMBNAIL_SIDE²)`, of distinct images.

    Returns:
        For each thumbnail, the lowest index among its copies and itself.
    """
    count = len(thumbnails)
    neighbors, distances = _find_nearest_neighbors(thumbnails)
    gaps = (distances[:, 1:] >= _GAP_RATIO * (distances[:, :-1] + _ROUNDING_ERROR)) & (
        distances[:, :-1] < _MAX_PIXEL_DIFFERENCE / 2
    )
    precedes_gap = np.logical_or.accumulate(gaps[:, ::-1], axis=1)[:, ::-1]
    queries, rank = np.nonzero(precedes_gap)
    matches = neighbors[queries, rank]
    query_pixels = thumbnails[queries].astype(np.int16)
    match_pixels = thumbnails[matches].astype(np.int16)
    is_copy = (
        np.isin(queries * count + matches, matches * count + queries)
        & (np.abs(query_pixels - match_pixels).max(axis=1) <= _MAX_PIXEL_DIFFERENCE)
        & (
            distances[queries, rank]
            < _MAX_RELATIVE_DISTANCE * np.minimum(query_pixels.std(axis=1), match_pixels.std(axis=1))
        )
    )
    queries = queries[is_copy]
    matches = matches[is_copy]
    first_indices = np.arange(count)
    while (first_indices[queries] != first_indices[matches]).any():
        np.minimum.at(first_indices, queries, first_indices[matches])
        np.minimum.at(first_indices, matches, first_indices[queries])
    return first_indices


def _find_nearest_neighbors(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's neighbors and their ascending RMS distances, padded with infinity."""
    neighbors = np.full((len(points), _COPY_NEIGHBOR_COUNT), -1)
    distances = np.full(neighbors.shape, np.inf, np.float32)
    rng = np.random.default_rng(0)
    for _ in range(_COPY_TREE_COUNT if len(points) > _COPY_LEAF_SIZE else 1):
        for leaf in _iter_leaves(points, np.arange(len(points)), rng):
            centered = points[leaf].astype(np.float32) - points[leaf[0]]
            norms = np.square(centered).sum(axis=1)
            leaf_distances = np.sqrt((norms[:, None] + norms - 2 * centered @ centered.T).clip(0)) / COPY_THUMBNAIL_SIDE
            np.fill_diagonal(leaf_distances, np.inf)
            leaf_indices = np.searchsorted(leaf, neighbors[leaf]).clip(max=len(leaf) - 1)
            rows, columns = np.nonzero(leaf[leaf_indices] == neighbors[leaf])
            leaf_distances[rows, leaf_indices[rows, columns]] = np.inf  # exclude neighbors from earlier trees
            candidates = np.hstack([neighbors[leaf], np.broadcast_to(leaf, leaf_distances.shape)])
            leaf_distances = np.hstack([distances[leaf], leaf_distances])
            best = np.argpartition(leaf_distances, _COPY_NEIGHBOR_COUNT - 1, axis=1)[:, :_COPY_NEIGHBOR_COUNT]
            neighbors[leaf] = np.take_along_axis(candidates, best, 1)
            distances[leaf] = np.take_along_axis(leaf_distances, best, 1)
    order = np.argsort(distances, axis=1)
    return np.take_along_axis(neighbors, order, 1), np.take_along_axis(distances, order, 1)


def _iter_leaves(points: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the sorted leaves of a random projection tree over `members`."""
    if len(members) > _COPY_LEAF_SIZE:
        first_point, second_point = points[rng.choice(members, 2, replace=False)].astype(np.float32)
        projections = np.einsum("ij,j->i", points[members], first_point - second_point)
        for half in np.array_split(members[np.argsort(projections)], 2):
            yield from _iter_leaves(points, half, rng)
    elif len(members):
        yield np.sort(members)
