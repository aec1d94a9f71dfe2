"""Mean average precision (mAP) and the cumulative matching characteristic (CMC), by the Market-1501 protocol.

Zheng et al., "Scalable Person Re-identification: A Benchmark", ICCV 2015. The gallery is ranked by cosine
similarity, and ties keep their gallery order. Q is the number of queries, G the gallery size, and D the embedding size.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from advstyle.errors import InputError

_BLOCK_SIZE = 2**24  # The number of similarities in memory at one time.
_MIN_CMC_LENGTH = 50  # Callers can read the commonly reported ranks even from a smaller gallery.


@dataclass(frozen=True, eq=False)
class RetrievalScores:
    """The scores of a retrieval evaluation, as fractions.

    Attributes:
        mean_ap: The mean average precision.
        cmc: `cmc[k - 1]` is the fraction of queries with a match in the top k. Its length is max(G, 50).
        queries: The number of scored queries, which are those with at least one valid match in the gallery.
    """

    mean_ap: float
    cmc: np.ndarray
    queries: int


def retrieval_scores(
    query: Any,
    gallery: Any,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
) -> RetrievalScores:
    """Compute mAP and CMC from embeddings. Each argument can be an array, a tensor or a list.

    Gallery items that have both the identity and the camera of a query are excluded for that query. A query with no
    remaining match is not scored. Similarities are float64 for float64 embeddings, and otherwise float32.

    Args:
        query: The query embeddings, `(Q, D)`.
        gallery: The gallery embeddings, `(G, D)`.
        query_ids: The identities, `(Q,)`, as numbers or strings.
        gallery_ids: The identities, `(G,)`.
        query_cameras: The cameras, `(Q,)`, or None to exclude no gallery item.
        gallery_cameras: The cameras, `(G,)`, or None if `query_cameras` is None.

    Returns:
        The scores, averaged over the scored queries.

    Raises:
        InputError: The shapes disagree, an embedding is not finite, only one side has cameras, or no query has a match.
    """
    query, gallery = _validate_embeddings(query, gallery)
    if (query_cameras is None) != (gallery_cameras is None):
        raise InputError("Pass both query_cameras and gallery_cameras, or neither.")
    query_ids, gallery_ids = _encode_labels("ids", query_ids, gallery_ids, len(query), len(gallery))
    if query_cameras is None:  # Distinct cameras exclude nothing.
        query_cameras = np.zeros(len(query))
        gallery_cameras = np.ones(len(gallery))
    query_cameras, gallery_cameras = _encode_labels("cameras", query_cameras, gallery_cameras, len(query), len(gallery))

    # The gallery items with the identity of query i are `gallery_order[starts[i] : ends[i]]`.
    gallery_order = np.argsort(gallery_ids, kind="stable")
    sorted_ids = gallery_ids[gallery_order]
    starts = sorted_ids.searchsorted(query_ids, "left").tolist()
    ends = sorted_ids.searchsorted(query_ids, "right").tolist()

    ranks_by_query = []
    similarity_rows = _iterate_similarities(query, gallery)
    for similarities, start, end, camera in zip(similarity_rows, starts, ends, query_cameras, strict=True):
        same_identity = gallery_order[start:end]
        is_same_camera = gallery_cameras[same_identity] == camera
        matches = same_identity[~is_same_camera]
        if len(matches):
            similarities[same_identity[is_same_camera]] = -np.inf  # Rank the excluded items last.
            ranks_by_query.append(_rank_matches(similarities, matches))
    if not ranks_by_query:
        raise InputError(
            "No query has a match in the gallery, which is an item with the same identity and a different camera. "
            "For a single camera, pass query_cameras=None and gallery_cameras=None."
        )
    return _summarize_ranks(ranks_by_query, len(gallery))


def find_nearest(query: Any, gallery: Any, top: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Find the gallery items that are most similar to each query.

    Args:
        query: The query embeddings, `(Q, D)`.
        gallery: The gallery embeddings, `(G, D)`.
        top: The maximum number of items for each query.

    Yields:
        For each query, the gallery indices and their cosine similarities, in descending order of similarity.

    Raises:
        InputError: The shapes disagree, or an embedding is not finite.
    """
    query, gallery = _validate_embeddings(query, gallery)
    top = min(top, len(gallery))
    for similarities in _iterate_similarities(query, gallery):
        threshold = np.partition(similarities, -top)[-top]
        candidates = np.flatnonzero(similarities >= threshold)  # Ties can make this longer than `top`.
        order = np.argsort(-similarities[candidates], kind="stable")
        indices = candidates[order[:top]]
        yield indices, similarities[indices]


def _summarize_ranks(ranks_by_query: list[np.ndarray], gallery_size: int) -> RetrievalScores:
    """Compute the scores from the ascending, 1-based ranks of each query's matches."""
    query_count = len(ranks_by_query)
    ranks = np.concatenate(ranks_by_query)
    match_counts = np.array([len(query_ranks) for query_ranks in ranks_by_query])
    offsets = match_counts.cumsum() - match_counts  # The index in `ranks` of each query's first match.

    # The precision at a query's k-th match is k / rank.
    match_numbers = np.arange(1, len(ranks) + 1) - offsets.repeat(match_counts)
    average_precisions = np.add.reduceat(match_numbers / ranks, offsets) / match_counts

    first_match_histogram = np.bincount(ranks[offsets] - 1, minlength=max(gallery_size, _MIN_CMC_LENGTH))
    cmc = first_match_histogram.cumsum() / query_count
    return RetrievalScores(float(average_precisions.mean()), cmc, query_count)


def _rank_matches(similarities: np.ndarray, matches: np.ndarray) -> np.ndarray:
    """Return the ascending, 1-based ranks of the gallery indices `matches` among `(G,)` similarities."""
    match_similarities = similarities[matches]
    match_similarities.sort()
    # Only the items at least as similar as the worst match affect the ranks, so sort only those.
    candidates = similarities.compress(similarities >= match_similarities[0])
    candidates.sort()
    left = candidates.searchsorted(match_similarities, "left")
    right = candidates.searchsorted(match_similarities, "right")
    if (right - left).max() == 1:
        return len(candidates) + 1 - right[::-1]
    # A match ties with another item, so the gallery order decides.
    ranking = np.argsort(-similarities, kind="stable")
    return np.flatnonzero(np.isin(ranking, matches)) + 1


def _iterate_similarities(query: np.ndarray, gallery: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each query's `(G,)` cosine similarities, in a buffer that later iterations overwrite.

    The similarities are scaled instead of the gallery, to avoid a copy of a large gallery.
    """
    query_scale = _compute_inverse_norms(query)  # (Q,)
    gallery_scale = _compute_inverse_norms(gallery)  # (G,)
    block_rows = max(1, _BLOCK_SIZE // len(gallery))
    buffer = np.empty((min(block_rows, len(query)), len(gallery)), gallery.dtype)
    for start in range(0, len(query), block_rows):
        rows = slice(start, start + block_rows)
        normalized_queries = query[rows] * query_scale[rows, None]
        block = np.matmul(normalized_queries, gallery.T, out=buffer[: len(normalized_queries)])
        for similarities in block:
            similarities *= gallery_scale
            yield similarities


def _compute_inverse_norms(embeddings: np.ndarray) -> np.ndarray:
    """Return 1 / ‖row‖ for each row, and 1 for a zero row."""
    norms = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings))
    is_finite = np.isfinite(norms)
    if not is_finite.all():
        raise InputError(f"The norm of the embedding in row {is_finite.argmin()} is not finite.")
    return 1 / np.where(norms > 0, norms, 1)


def _to_numpy(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # Detects a tensor without importing torch.
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:  # NumPy has no bfloat16.
            values = values.float()
    return np.asarray(values)


def _validate_embeddings(query: Any, gallery: Any) -> tuple[np.ndarray, np.ndarray]:
    """Check the shapes, and convert both to arrays of one floating-point dtype."""
    query = _to_numpy(query)
    gallery = _to_numpy(gallery)
    if query.ndim != 2 or query.shape[1:] != gallery.shape[1:] or not (query.size and gallery.size):
        raise InputError(
            "query and gallery must be non-empty matrices of one width, with a row for each image, but their shapes "
            f"are {query.shape} and {gallery.shape}."
        )
    dtype = np.float64 if np.float64 in (query.dtype, gallery.dtype) else np.float32
    return query.astype(dtype, copy=False), gallery.astype(dtype, copy=False)


def _encode_labels(
    label_name: str, query_labels: Any, gallery_labels: Any, query_count: int, gallery_size: int
) -> list[np.ndarray]:
    """Map numeric or string labels to integer codes that the queries and the gallery share."""
    query_labels = _to_numpy(query_labels)
    gallery_labels = _to_numpy(gallery_labels)
    if query_labels.shape != (query_count,) or gallery_labels.shape != (gallery_size,):
        raise InputError(
            f"There are {query_count} queries and {gallery_size} gallery items, but query_{label_name} and "
            f"gallery_{label_name} have the shapes {query_labels.shape} and {gallery_labels.shape}."
        )
    _, codes = np.unique(np.concatenate([query_labels, gallery_labels]), return_inverse=True)
    return np.split(codes, [query_count])
