"""`compare` with three seeds and the baseline methods, relative to one `train`: the default recipe at 112 px."""

from typing import Any

from benchmarks.inputs import write_images
from benchmarks.processes import compute_ratio, create_workspace

METHODS = "advstyle,strong,dinov2-probe,clip-probe,clip-zero-shot"


def run_benchmark(device: str, weights: str, tiny: bool = False, **_: Any) -> dict[str, Any]:
    with create_workspace() as workspace:
        count = 24 if tiny else 1000
        settings = [write_images(workspace.directory / "images", count, 0), "--source=day", "--image-size=112"]
        settings += [f"--weights={weights}", f"--device={device}", *["--steps=1"] * tiny]
        train = workspace.run_advstyle("train", *settings, "--out", workspace.directory / "run")
        compare = workspace.run_advstyle(
            "compare", *settings, f"--methods={METHODS}", "--seeds=3", "--out", workspace.directory / "sweep"
        )
    return {"images": count, "train": train, "compare": compare, "ratio": compute_ratio(compare, train)}
