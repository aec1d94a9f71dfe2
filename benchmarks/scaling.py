"""Time and peak memory at a base input size and at ten times that size. Tiny models isolate the non-model cost."""

from typing import Any

from benchmarks.inputs import write_images, write_lines
from benchmarks.processes import SMALL_RUN, Measurement, compute_ratio, create_workspace

NEAR_DUPLICATES_SCRIPT = """
import sys, numpy
from advstyle.data.near_duplicates import group_copies
group_copies(numpy.random.default_rng(0).integers(256, size=(int(sys.argv[1]), 256), dtype=numpy.uint8))
"""


def run_benchmark(tiny: bool = False, **_: Any) -> dict[str, Any]:
    measurements: dict[str, list[Measurement]] = {}
    with create_workspace() as workspace:
        settings = [*SMALL_RUN, "--backbone=test_resnet", "--device=cpu"]
        lines = write_lines(workspace.directory / "lines", 4, (224, 224))
        segmenter = workspace.directory / "segmenter"
        tiles = ["--task=segmentation", "--tiles", "--scale=1", "--image-size=224", "--steps=1"]
        workspace.run_advstyle("train", lines, "--out", segmenter, *settings, *tiles)
        run = workspace.directory / "run"
        training = write_images(workspace.directory / "training", 120, 0)
        settings += ["--source=day", "--image-size=32"]
        workspace.run_advstyle("train", training, "--out", run, *settings, "--steps=100", "--lr=0.05")
        for factor in (1, 10):
            count = factor * (60 if tiny else 1000)
            directory = workspace.directory / str(factor)
            images = write_images(directory / "images", count, 1)
            workspace.run_advstyle("train", images, "--out", directory / "run", *settings, "--steps=1")
            large = write_lines(directory / "lines", 1, (factor * (300 if tiny else 1000), 2000)) / "images"
            for name, results in {
                "drift": workspace.run_advstyle("drift", run, images, "--device=cpu"),
                "adapt": workspace.run_advstyle(
                    "adapt", run, images, "--balanced", "--out", directory / "new", "--device=cpu"
                ),
                "report": workspace.run_advstyle("report", directory / "run"),
                "near_duplicates": workspace.run_python("-c", NEAR_DUPLICATES_SCRIPT, 10 * count),
                "tiles": workspace.run_advstyle(
                    "predict", segmenter, large, "--out", directory / "masks", "--device=cpu"
                ),
            }.items():
                measurements.setdefault(name, []).append(results)
    return {
        name: {
            "usual": base,
            "tenfold": tenfold,
            "time": compute_ratio(tenfold, base),
            "memory": compute_ratio(tenfold, base, "peak_mb"),
        }
        for name, (base, tenfold) in measurements.items()
    }
