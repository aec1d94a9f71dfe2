"""Whole-process float32 timings of the default recipe for each backbone: training on PACS Photo, then prediction."""

import json
from typing import Any

from benchmarks.inputs import write_images
from benchmarks.processes import create_workspace

PREDICTION_COUNT = 200


def run_benchmark(data: str, device: str, weights: str, tiny: bool = False, **_: Any) -> dict[str, Any]:
    results: dict[str, Any] = {"predicted_images": PREDICTION_COUNT}
    with create_workspace() as workspace:
        device_flags = f"--device={device}", "--precision=float32"
        images = write_images(workspace.directory / "images", PREDICTION_COUNT, 1)
        for backbone in ("dinov2-small", "auto"):
            settings = [f"--backbone={backbone}", f"--weights={weights}", "--target-limit=1", *["--steps=1"] * tiny]
            run = workspace.directory / backbone
            train = workspace.run_advstyle("train", data, "--source=photo", "--out", run, *settings, *device_flags)
            result = json.loads((run / "result.json").read_text())
            results[result["settings"]["backbone"]] = {
                "training_images": result["data"]["split"]["counts"]["train"],
                "images_per_second": result["images_per_second"],
                "train": train,
                "predict": workspace.run_advstyle("predict", run, images, *device_flags),
            }
    return results
