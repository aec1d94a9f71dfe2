"""Peak memory and time of one epoch on PACS's number of images, and on ten times as many.

A tiny model isolates the cost of the data pipeline.
"""

import io
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import advstyle
from advstyle import console
from benchmarks.harness import run_in_subprocess

IMAGE_SIZE = 64


def _write_parquet(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    images = []
    for _ in range(count):
        buffer = io.BytesIO()
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(buffer, "JPEG")
        images.append({"bytes": buffer.getvalue(), "path": None})
    columns = {"image": images, "label": np.arange(count) % 7, "domain": ["abcd"[n % 4] for n in range(count)]}
    pq.write_table(pa.table(columns), path, row_group_size=1000)


def _measure_epoch(directory: Path) -> dict[str, float]:
    os.environ["ADVSTYLE_CACHE"] = str(directory / "cache")
    settings = {
        "recipe": "quick",
        "backbone": "test_resnet",
        "weights": "random",
        "image_size": IMAGE_SIZE,
        "epochs": 1,
    }
    train = advstyle.train
    start_time = time.perf_counter()
    with console.suppress_logging():
        train(directory / "images.parquet", "a", out=directory / "run", device="cpu", **settings)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": round(time.perf_counter() - start_time, 1), "peak_mb": round(peak_mb)}


def run_benchmark(tiny: bool = False, **_: Any) -> dict[str, Any]:
    rows = []
    for count in (100, 1000) if tiny else (9991, 99910):
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_in_subprocess(_write_parquet, Path(temporary_directory, "images.parquet"), count)
            rows.append(
                {
                    "images": count,
                    "pixels_mb": count * IMAGE_SIZE**2 * 3 >> 20,
                    **run_in_subprocess(_measure_epoch, Path(temporary_directory)),
                }
            )
    return {"runs": rows}
