"""Clusters of related images, which a validation split must not separate: video frames and augmented copies."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from pathlib import PurePosixPath

import numpy as np

from advstyle import __version__
from advstyle.data import cache
from advstyle.data.catalog import Catalog
from advstyle.data.scan import Scan
from advstyle.data.similarity import EDGE_DTYPE, find_similar_pairs

_MIN_CACHED_COUNT = 1000

# Each edge has a strength. A cluster that covers its class is split by dropping its edges below the next threshold.
_SAME_CLASS_CORRELATION = 0.9
_CROSS_CLASS_CORRELATION = 0.97
_NAME_STRENGTH = 2.0
_IDENTICAL_STRENGTH = 3.0
_STRENGTH_THRESHOLDS = (0.95, 0.98, 0.995, _NAME_STRENGTH, _IDENTICAL_STRENGTH)

MAX_CLASS_FRACTION = 0.75
"""A stem or a cluster that covers more of a class describes the class, and is not a group within it."""

# A prefix that does not say it is a video may be a camera (`cam1`) or a subclass (`dent`), which training needs.
_MAX_NUMBERED_PREFIX_FRACTION = 0.25
_MAX_WORD_PREFIX_FRACTION = 0.125
_MAX_TRACK_DIGITS = 6  # a longer number is a date
_EXTENSION = r"(?:jpe?g|png|bmp|tiff?|webp)"
_TRANSFORM = (
    r"(?:aug(?:ment(?:ed|ation)?)?|[hv]?flip(?:ped)?(?:lr|tb|ud|[hv])?|mirror(?:ed)?|rot(?:ated?|ation)?|crop(?:ped)?"
    r"|bright(?:er|ness)?|darker|contrast|blur(?:red)?|nois[ey]|zoom(?:ed)?|shift(?:ed)?|shear(?:ed)?|jitter|resized"
    r"|copy|orig(?:inal)?|\d+deg)"
)
_EXPORT_SUFFIX = re.compile(rf"(?:[_.]{_EXTENSION})?\.rf\.[0-9a-z]+$|\.{_EXTENSION}_[0-9a-f-]{{36}}$")
_TRANSFORM_SUFFIX = re.compile(rf"[-_. ]+{_TRANSFORM}(?:[-_ ]?\(?-?\d+(?:\.\d+)?\)?)?$")
_TRANSFORM_PREFIX = re.compile(rf"^{_TRANSFORM}(?:[-_ ]\d+(?=[-_ ]+[a-z].*\d)|\d*)[-_ ]+")
_LEADING_FRAME_NUMBER = re.compile(r"frame[-_ ]?\d+[-_. ]+(?P<video>[a-z].*)")
_TRAILING_TIMESTAMP = re.compile(r"(?P<video>.+?)(?:#t=[\d.]+|[-_ ]+t?[\d.]*\d(?:m?s|sec))")
_FRAME_SUFFIX = re.compile(r"(?:[-_. ]*(?:frame|slice|tile|patch)[-_ ]?|[-_. ]+(?:img|image|[ftz])?)\(?\d+\)?$")
_COUNTER_PREFIX = re.compile(
    r"(?:img|im|image|dsc[nf]?|dcim|pxl|dji|pic|picture|photo|scan|sample|screenshot|file|frame|train|val|test|\W|_)*"
)
_SEQUENCE_MARKER = re.compile(r"(?<![a-z])(?:vid|clip|seq|track|movie).*\d|(?<![a-z])(?:mp4|avi|mov|mkv)$")


def cluster_related_images(catalog: Catalog, scan: Scan, train: np.ndarray) -> tuple[np.ndarray, int]:
    """Cluster the training images by file name and by content.

    Args:
        catalog: The data set.
        scan: The scan of `catalog`.
        train: A mask of the images to cluster. Any other image is a cluster of its own.

    Returns:
        Each image's cluster index, and the number of images whose cluster was split because it covered its class.
    """
    indices = np.flatnonzero(train & (scan.digests != b""))
    indices = indices[np.argsort(scan.digests[indices], kind="stable")]  # so that file order has no effect
    edges = np.concatenate([*_find_name_edges(catalog, indices), *_find_content_edges(catalog, scan, indices)])
    strata = get_strata(catalog)

    def find_oversized_images(selected_edges: np.ndarray) -> np.ndarray:
        clusters = _find_components(selected_edges, len(catalog))
        return np.isin(clusters, _find_oversized_clusters(clusters[indices], strata[indices]))

    # Names that cover a class are dropped first, so that the content can still divide that class into scenes.
    is_name_edge = edges["correlation"] == _NAME_STRENGTH
    is_dropped = is_name_edge & find_oversized_images(edges[is_name_edge])[edges["first"]]
    dropped_edges = [edges[is_dropped]]
    edges = edges[~is_dropped]
    for threshold in _STRENGTH_THRESHOLDS:
        is_dropped = find_oversized_images(edges)[edges["first"]] & (edges["correlation"] < threshold)
        if threshold >= _NAME_STRENGTH:
            dropped_edges.append(edges[is_dropped])
        edges = edges[~is_dropped]
    clusters = _find_components(edges, len(catalog))
    dropped = np.concatenate(dropped_edges)
    dropped = dropped[clusters[dropped["first"]] != clusters[dropped["second"]]]
    return clusters, len(np.union1d(dropped["first"], dropped["second"]))


def get_strata(catalog: Catalog) -> np.ndarray:
    """Return an index for each image's pair of domain and class."""
    return catalog.domain * (len(catalog.classes) + 1) + catalog.label + 1


def draw_clusters(
    catalog: Catalog,
    pool: np.ndarray,
    train: np.ndarray,
    clusters: np.ndarray,
    digests: np.ndarray,
    fraction: float,
    seed: int,
) -> np.ndarray:
    """Draw whole clusters for validation, stratified by domain and class. Each class keeps a training image.

    Args:
        catalog: The data set.
        pool: A mask of the images to draw from.
        train: A mask of all training images. A cluster that has one outside `pool` is not drawn.
        clusters: Each image's cluster index.
        digests: Each image's pixel digest, which orders the clusters together with `seed`.
        fraction: The fraction of each class to draw.
        seed: Seeds the order.

    Returns:
        A mask of the drawn images.
    """
    strata = get_strata(catalog)
    sizes = Counter(strata[pool].tolist())
    quotas = {stratum: max(1, round(fraction * size)) for stratum, size in sizes.items()}
    eligible = pool & ~np.isin(clusters, clusters[train & ~pool])
    counts: dict[int, Counter[int]] = defaultdict(Counter)
    ranks: dict[int, bytes] = {}
    for cluster, stratum, digest in zip(*(x[eligible].tolist() for x in (clusters, strata, digests)), strict=True):
        counts[cluster][stratum] += 1
        rank = hashlib.sha256(b"%d:%s" % (seed, digest)).digest()
        ranks[cluster] = min(rank, ranks.get(cluster, rank))

    drawn_counts: Counter[int] = Counter()
    drawn_clusters: set[int] = set()

    def draw_within_limits(cluster: int, limits: dict[int, int]) -> None:
        totals = {stratum: drawn_counts[stratum] + count for stratum, count in counts[cluster].items()}
        if all(total <= min(limits[stratum], sizes[stratum] - 1) for stratum, total in totals.items()):
            drawn_counts.update(counts[cluster])
            drawn_clusters.add(cluster)

    order = sorted(ranks, key=ranks.__getitem__)
    for cluster in order:
        draw_within_limits(cluster, quotas)
    # Where clusters are larger than the quota, the smallest ones exceed it, up to half of a class if possible.
    order.sort(key=lambda cluster: counts[cluster].total())
    half_sizes = {stratum: size // 2 for stratum, size in sizes.items()}
    for cluster in order:
        if cluster not in drawn_clusters and any(2 * drawn_counts[key] < quotas[key] for key in counts[cluster]):
            draw_within_limits(cluster, half_sizes)
    for cluster in order:
        if not any(drawn_counts[key] for key in counts[cluster]):
            draw_within_limits(cluster, sizes)
    return pool & np.isin(clusters, list(drawn_clusters))


def _find_name_edges(catalog: Catalog, indices: np.ndarray) -> list[np.ndarray]:
    """A group column, or `group="none"`, takes precedence over the sequences that file names suggest."""
    edges = [_make_equal_key_edges(indices, get_original_keys(catalog, indices), _NAME_STRENGTH)]
    if catalog.groups:
        indices = indices[catalog.groups.index[indices] < 0]
    if catalog.columns.get("group", "").casefold() != "none":
        edges.append(_make_equal_key_edges(indices, get_sequence_keys(catalog, indices), _NAME_STRENGTH))
    return edges


def _find_content_edges(catalog: Catalog, scan: Scan, indices: np.ndarray) -> list[np.ndarray]:
    """Transformed copies are matched only within a class, because a mirrored image may belong to another."""
    edges = [
        _make_equal_key_edges(indices, scan.digests[indices].tolist(), _IDENTICAL_STRENGTH),
        _make_equal_key_edges(indices, scan.copy_group_indices[indices].tolist(), _NAME_STRENGTH),
    ]
    for keys, min_correlation, transformed in (
        (get_strata(catalog)[indices], _SAME_CLASS_CORRELATION, True),
        (catalog.domain[indices], _CROSS_CLASS_CORRELATION, False),
    ):
        order = np.argsort(keys, kind="stable")
        for members in np.split(indices[order], np.flatnonzero(np.diff(keys[order])) + 1):
            pairs = _find_cached_pairs(scan.thumbnails[members], min_correlation, transformed)
            pairs["first"] = members[pairs["first"]]
            pairs["second"] = members[pairs["second"]]
            edges.append(pairs)
    return edges


def _find_cached_pairs(thumbnails: np.ndarray, min_correlation: float, transformed: bool) -> np.ndarray:
    """Cache the search of a large set, which every run of a sweep would repeat."""
    if len(thumbnails) < _MIN_CACHED_COUNT:
        return find_similar_pairs(thumbnails, min_correlation, transformed=transformed)
    key = hashlib.sha256(ascii((min_correlation, transformed, __version__)).encode())
    key.update(thumbnails.tobytes())
    path = cache.get_entry_path(f"{key.hexdigest()}.pairs")
    if (content := cache.load_entry(path)) is None:
        content = find_similar_pairs(thumbnails, min_correlation, transformed=transformed).tobytes()
        cache.save_entry(path, content)
    return np.frombuffer(content, EDGE_DTYPE).copy()


def _make_equal_key_edges(indices: np.ndarray, keys: Iterable[Hashable | None], strength: float) -> np.ndarray:
    first_indices: dict[Hashable, int] = {}
    pairs = zip(indices.tolist(), keys, strict=True)
    edges = [(index, first_indices.setdefault(key, index), strength) for index, key in pairs if key is not None]
    return np.array(edges, EDGE_DTYPE)


def _find_components(edges: np.ndarray, image_count: int) -> np.ndarray:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges)), (edges["first"], edges["second"])), shape=(image_count, image_count))
    return connected_components(graph, directed=False)[1]


def _find_oversized_clusters(clusters: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return the clusters most of whose images are in classes that the cluster covers."""
    stratum_sizes = np.bincount(strata)
    _, pair_indices, pair_sizes = np.unique(
        clusters.astype(np.int64) * len(stratum_sizes) + strata, return_inverse=True, return_counts=True
    )
    covers_class = pair_sizes[pair_indices] > MAX_CLASS_FRACTION * stratum_sizes[strata]
    return np.flatnonzero(2 * np.bincount(clusters, covers_class) > np.bincount(clusters))


def get_original_keys(catalog: Catalog, indices: np.ndarray) -> list[Hashable | None]:
    """Match augmented copies, such as `x_aug3.png` and `x_jpg.rf.HASH.jpg`, with their original `x`.

    Args:
        catalog: The data set.
        indices: The images to match.

    Returns:
        For each of `indices`, a key shared with its original and the other copies, or None.
    """
    reserved_names = _get_reserved_names(catalog)
    stems = [_get_stem(catalog.names[index]) for index in indices.tolist()]
    originals = [_strip_augmentation(stem) for stem in stems]
    keys = list(zip(catalog.domain[indices].tolist(), catalog.label[indices].tolist(), originals, strict=True))
    key_counts = Counter(keys)
    class_sizes = Counter(key[:2] for key in keys)
    # In `cat_crop_17` and `black_rot_17`, the number is a counter, and the remainder identifies no photo.
    augmented_keys = {
        key
        for key, stem, original in zip(keys, stems, originals, strict=True)
        if original != stem
        and key_counts[key] <= MAX_CLASS_FRACTION * class_sizes[key[:2]]
        and (original.isdigit() or not _is_counter_prefix(original, reserved_names))
    }
    return [key if key in augmented_keys else None for key in keys]


def get_sequence_keys(catalog: Catalog, indices: np.ndarray) -> list[Hashable | None]:
    """Match the frames of a sequence, such as `clip7_0012.jpg`, by the prefix of their frame number.

    The prefix of a plain counter is not a sequence: a camera's (`IMG_0001`), a class or domain name (`cat_17`), or
    one that covers too much of the classes that it occurs in.

    Args:
        catalog: The data set.
        indices: The images to match.

    Returns:
        For each of `indices`, a key shared with the other frames of its sequence, or None.
    """
    reserved_names = _get_reserved_names(catalog)
    stems = [_normalize_frame_name(_strip_augmentation(_get_stem(catalog.names[index]))) for index in indices.tolist()]
    domains = catalog.domain[indices].tolist()
    labels = catalog.label[indices].tolist()
    class_sizes = Counter(zip(domains, labels, strict=True))
    keys = []
    label_counts: dict[tuple[int, str], Counter[int]] = defaultdict(Counter)
    video_keys = set()
    for domain, label, stem in zip(domains, labels, stems, strict=True):
        match = _FRAME_SUFFIX.search(stem)
        key = (domain, stem[: match.start()] if match else "")
        keys.append(key)
        label_counts[key][label] += 1
        if _SEQUENCE_MARKER.search(key[1]) or (match and "frame" in match[0]):
            video_keys.add(key)

    sequence_keys = set()
    for key, counts in label_counts.items():
        domain, prefix = key
        if key in video_keys:
            max_fraction = 1.0
        elif prefix.isdigit() and len(prefix) <= _MAX_TRACK_DIGITS:
            max_fraction = MAX_CLASS_FRACTION
        elif any(map(str.isdigit, prefix)):
            max_fraction = _MAX_NUMBERED_PREFIX_FRACTION
        else:
            max_fraction = _MAX_WORD_PREFIX_FRACTION
        max_count = max_fraction * sum(class_sizes[domain, label] for label in counts)
        if counts.total() <= max_count and not _is_counter_prefix(prefix, reserved_names):
            sequence_keys.add(key)
    return [key if key in sequence_keys else None for key in keys]


def _normalize_frame_name(stem: str) -> str:
    """Rewrite `frame2_take3`, `take3_2.5s` and `take3#t=2.5` so that `_FRAME_SUFFIX` leaves the video's name."""
    match = _LEADING_FRAME_NUMBER.fullmatch(stem) or _TRAILING_TIMESTAMP.fullmatch(stem)
    return f"{match['video']}_0" if match else stem


def _get_reserved_names(catalog: Catalog) -> set[str]:
    return {_remove_punctuation(name) for name in (*catalog.classes, *catalog.domain_names)}


def _is_counter_prefix(prefix: str, reserved_names: set[str]) -> bool:
    return _remove_punctuation(prefix) in reserved_names or bool(_COUNTER_PREFIX.fullmatch(prefix))


def _get_stem(name: str) -> str:
    return PurePosixPath(name).stem.casefold()


def _remove_punctuation(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def _strip_augmentation(stem: str) -> str:
    stem = _TRANSFORM_PREFIX.sub("", _EXPORT_SUFFIX.sub("", stem))
    while match := _TRANSFORM_SUFFIX.search(stem):
        stem = stem[: match.start()]
    return stem
