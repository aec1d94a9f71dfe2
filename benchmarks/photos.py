"""`check` and `predict` on 12-megapixel JPEGs, compared with a Pillow loop and a plain timm script."""

from typing import Any

from benchmarks.commands import read_predicted_labels, run_baseline_script, train_and_export
from benchmarks.inputs import write_photos
from benchmarks.processes import compute_ratio, create_workspace

PILLOW_SCRIPT = """
import pathlib, sys
from PIL import Image
for path in pathlib.Path(sys.argv[1]).rglob("*.jpg"):
    Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
"""


def run_benchmark(device: str, weights: str, tiny: bool = False, **_: Any) -> dict[str, Any]:
    rows = []
    with create_workspace() as workspace:
        run = train_and_export(workspace, "resnet18", weights, device)
        for count in (2,) if tiny else (10, 100):
            photos = write_photos(workspace.directory / str(count), count)
            pillow_loop = workspace.run_python("-c", PILLOW_SCRIPT, photos)
            check = workspace.run_advstyle("check", photos)
            baseline = run_baseline_script(workspace, run, photos, device)
            baseline_labels = read_predicted_labels(workspace)
            predict = workspace.run_advstyle("predict", run, photos, f"--device={device}")
            labels = read_predicted_labels(workspace)
            times = {"pillow_loop": pillow_loop, "check": check, "plain": baseline, "predict": predict}
            ratios = {
                "check": compute_ratio(pillow_loop, check),
                "predict": compute_ratio(pillow_loop, predict),
                "predict_to_plain": compute_ratio(baseline, predict),
            }
            rows.append(
                {"images": count, **times, "ratios": ratios, "labels_that_differ": len(labels - baseline_labels)}
            )
    return {"rows": rows}
