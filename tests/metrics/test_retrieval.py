import math

import numpy as np
import pytest
import torch

from advstyle import InputError
from advstyle.metrics import find_nearest, retrieval, retrieval_scores


def compute_reference_scores(query, gallery, query_ids, gallery_ids, query_cameras, gallery_cameras):
    """Compute mAP, CMC and the query count by the Market-1501 protocol, in plain Python."""
    precisions = []
    first_ranks = []
    for query_index, query_row in enumerate(query.tolist()):
        cosine = [
            math.fsum(np.multiply(query_row, gallery_row)) / (math.hypot(*query_row) * math.hypot(*gallery_row))
            for gallery_row in gallery.tolist()
        ]
        order = sorted(range(len(gallery)), key=lambda index: -cosine[index])
        if query_cameras is not None:
            order = [
                index
                for index in order
                if (gallery_ids[index], gallery_cameras[index]) != (query_ids[query_index], query_cameras[query_index])
            ]
        if ranks := [rank for rank, index in enumerate(order, 1) if gallery_ids[index] == query_ids[query_index]]:
            precisions.append(sum(hit / rank for hit, rank in enumerate(ranks, 1)) / len(ranks))
            first_ranks.append(ranks[0])
    cmc = [np.mean(np.array(first_ranks) <= k) for k in range(1, len(gallery) + 1)]
    return np.mean(precisions), cmc, len(first_ranks)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("has_cameras", [True, False])
@pytest.mark.parametrize("has_ties", [True, False])
def test_scores_match_reference_implementation(seed, has_cameras, has_ties, monkeypatch):
    monkeypatch.setattr(retrieval, "_BLOCK_SIZE", 7 * 60)
    rng = np.random.default_rng(seed)
    embeddings = rng.choice([-1.0, 1.0], (90, 4)) if has_ties else rng.normal(size=(90, 4))
    embeddings *= 2.0 ** rng.integers(-3, 4, (90, 1))
    ids = np.split(rng.integers(20, size=90), [30])
    camera_ids = np.split(rng.integers(3, size=90), [30])
    arguments = (*np.split(embeddings, [30]), *ids, *(camera_ids if has_cameras else (None, None)))
    scores = retrieval_scores(*arguments)
    (mean_ap, cmc, query_count) = compute_reference_scores(*arguments)
    assert (scores.mean_ap, scores.queries) == pytest.approx((mean_ap, query_count), abs=1e-12)
    np.testing.assert_allclose(scores.cmc, cmc)


@pytest.mark.parametrize("convert", [list, np.float32, lambda x: torch.tensor(x).bfloat16().requires_grad_()])
def test_scores_match_hand_computed_example(convert):
    gallery = [[1, 0], [4, 1], [2, 1], [1, 1], [0, 0], [-1, 1]]
    scores = retrieval_scores(
        convert([[1, 0]]), convert(gallery), ["a"], list("abacca"), [1], torch.tensor([1, 1, 2, 2, 2, 3])
    )
    assert scores.mean_ap == pytest.approx((1 / 2 + 2 / 5) / 2)
    assert scores.cmc[[0, 1, 9]].tolist() == [0, 1, 1]


def test_nearest_breaks_ties_by_gallery_order():
    [(indices, similarities)] = find_nearest([[2, 0]], [[0, 1], [3, 0], [0, 2], [1, 0]], 3)
    assert (indices.tolist(), similarities.tolist()) == ([1, 3, 0], [1, 1, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 0]], [[1, 0]], [1], [1], [0], [0]), "No query has a match"),
        (([[1, 0]], [[1, 0, 0]], [1], [1]), "one width"),
        (([[1, 0]], [[1, 0]], [1, 2], [1]), "ids have the shapes"),
        (([[1, 0]], [[np.nan, 0]], [1], [1]), "finite"),
        (([[1, 0]], [[1, 0]], [1], [1], [0], None), "both"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        retrieval_scores(*arguments)
