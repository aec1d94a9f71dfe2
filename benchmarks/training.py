"""`advstyle train` with the paper's recipe against the baseline pipeline, and one whole row of Table 1."""

import io
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import advstyle
from advstyle import console
from advstyle.data_pipeline import load_catalog
from benchmarks import plain_training
from benchmarks.harness import run_in_subprocess


def _write_jpegs(data: str, domain: str, directory: Path, max_count: int) -> None:
    """Write one domain as JPEG files in class directories, the layout of PACS that the baseline reads."""
    catalog = load_catalog(data)
    indices = np.flatnonzero(catalog.domain == catalog.domain_names.index(domain))
    indices = indices[:: max(1, len(indices) // max_count)]
    for index, source in zip(indices, catalog.iter_sources(indices), strict=True):
        path = directory / catalog.classes[catalog.label[index]] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.open(io.BytesIO(source) if isinstance(source, bytes) else source).convert("RGB").save(path, quality=90)


def _train_with_library(data: str | Path, source: Any, **settings: Any) -> Any:
    with tempfile.TemporaryDirectory() as out, console.suppress_logging():
        return advstyle.train(data, source, out=out, recipe="paper", method="advstyle", **settings)


def _time_table_row(data: str, runs: Path | None, **settings: Any) -> dict[str, Any]:
    """Time ResNet-18 with AdvStyle for every source domain, including loading, evaluation and the report."""
    _train_with_library(data, "photo", **settings, epochs=1)
    with tempfile.TemporaryDirectory() as temporary_directory, console.suppress_logging():
        reproduce = advstyle.reproduce
        start_time = time.perf_counter()
        reproduce("table1", data, out=runs or temporary_directory, rows="resnet18+advstyle", seeds=1, **settings)
        return {"seconds": round(time.perf_counter() - start_time, 1)}


def run_benchmark(
    device: str, data: str, weights: str, runs: Path | None, tiny: bool = False, **_: Any
) -> dict[str, Any]:
    on_gpu = device != "cpu"
    size = {"steps": 130 if on_gpu else 16, "image_size": 32 if tiny else 224}
    with tempfile.TemporaryDirectory() as temporary_directory:
        _write_jpegs(data, "photo", Path(temporary_directory), 2000 if on_gpu else 400)
        throughputs = {
            "baseline": round(
                run_in_subprocess(plain_training.measure_throughput, Path(temporary_directory), device, **size), 1
            )
        }
        for precision in ("auto", "float32"):
            result = run_in_subprocess(
                _train_with_library,
                temporary_directory,
                (),
                device=device,
                weights=weights,
                precision=precision,
                **size,
            )
            throughputs[precision] = result["images_per_second"]
    row = (
        {"table_1_row": run_in_subprocess(_time_table_row, data, runs, device=device, weights=weights)}
        if on_gpu and not tiny
        else {}
    )
    return {"images_per_second": throughputs, **row}
