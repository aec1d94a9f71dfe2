"""`retrieval_scores` against a per-query NumPy loop at Market-1501's size, and its memory at MSMT17's.

Both start from the embeddings and use the same tie order. Run it as `python -m benchmarks.retrieval [--tiny]`.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from advstyle.metrics import retrieval_scores
from benchmarks.harness import run_in_subprocess, time_variants

MARKET = {"queries": 3368, "gallery": 15913, "identities": 750, "cameras": 6}
MSMT17 = {"queries": 11659, "gallery": 82161, "identities": 3060, "cameras": 15}
TINY = {"queries": 50, "gallery": 400, "identities": 20, "cameras": 3}
EMBEDDING_SIZE = 512
NOISE_LEVELS = (2.0, 3.0)  # A strong and a weak model. The speedup is smaller when matches rank low.


def _make_embeddings(queries: int, gallery: int, identities: int, cameras: int, noise: float) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    count = queries + gallery
    ids = rng.integers(identities, size=count)
    camera_ids = rng.integers(cameras, size=count)
    embeddings = rng.standard_normal((count, EMBEDDING_SIZE), dtype=np.float32)
    embeddings *= noise
    embeddings += rng.standard_normal((identities, EMBEDDING_SIZE), dtype=np.float32)[ids]
    return [part for column in (embeddings, ids, camera_ids) for part in np.split(column, [queries])]


def _score_with_loop(query, gallery, query_ids, gallery_ids, query_cameras, gallery_cameras) -> float:
    query, gallery = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (query, gallery))
    precisions = []
    cmc = np.zeros(len(gallery))
    for distances, identity, camera in zip(1 - query @ gallery.T, query_ids, query_cameras, strict=True):
        order = np.argsort(distances, kind="stable")
        is_same_identity = gallery_ids[order] == identity
        hits = is_same_identity[~(is_same_identity & (gallery_cameras[order] == camera))]
        if hits.any():
            cmc[hits.argmax() :] += 1
            precisions.append((hits.cumsum() / np.arange(1, len(hits) + 1))[hits].mean())
    return float(np.mean(precisions))


def _score_with_library(*arguments: np.ndarray) -> float:
    return retrieval_scores(*arguments).mean_ap


def _make_workload(variant: Callable[..., float], **case: Any) -> Callable[[], float]:
    return partial(variant, *_make_embeddings(**case))


def _measure_once(variant: Callable[..., float], **case: Any) -> dict[str, float]:
    """Score one case. The peak memory is that of the whole process, including the embeddings."""
    workload = _make_workload(variant, **case)
    start_time = time.perf_counter()
    mean_ap = workload()
    seconds = time.perf_counter() - start_time
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"mean_ap": round(mean_ap, 6), "seconds": round(seconds, 2), "peak_mb": round(peak_mb)}


def run_benchmark(tiny: bool = False, **_: Any) -> dict[str, Any]:
    market, msmt17 = (TINY, TINY) if tiny else (MARKET, MSMT17)
    largest = {**msmt17, **run_in_subprocess(_measure_once, _score_with_library, **msmt17, noise=NOISE_LEVELS[-1])}
    variants = {"advstyle": _score_with_library, "loop": _score_with_loop}
    cases = [{**market, "noise": noise} for noise in NOISE_LEVELS]
    setups = {name: partial(_make_workload, variant) for name, variant in variants.items()}
    rows = time_variants([(case, setups) for case in cases], rounds=3, warmup_calls=1)
    for case, row in zip(cases, rows, strict=True):
        row["ratio"] = round(row["ms"]["loop"] / row["ms"]["advstyle"], 1)
        row["mean_ap"] = {
            name: run_in_subprocess(_measure_once, variant, **case)["mean_ap"] for name, variant in variants.items()
        }
    return {"market": rows, "msmt17": largest}


if __name__ == "__main__":
    print(json.dumps(run_benchmark("--tiny" in sys.argv)))
