"""`predict` and `evaluate`, as commands and from Python, compared with a plain timm inference script."""

import csv
from pathlib import Path
from typing import Any

from benchmarks.inputs import write_images
from benchmarks.processes import SMALL_RUN, Measurement, Workspace, compute_ratio, create_workspace

BASELINE_SCRIPT = """
import csv, json, os, sys, timm, torch
from PIL import Image
from safetensors import safe_open
from torchvision import transforms as T

weights, paths, device = sys.argv[1], open(sys.argv[2]).read().splitlines(), sys.argv[3]
metadata = {key: json.loads(value) for key, value in safe_open(weights, "pt").metadata().items()}
model = timm.create_model(**metadata["timm"], checkpoint_path=weights).eval().to(device)
config = metadata["preprocessing"]
transform = T.Compose([T.Resize(config["size"]), T.ToTensor(), T.Normalize(config["mean"], config["std"])])

def load_batch(batch):
    return batch, torch.stack([transform(Image.open(path).convert("RGB")) for path in batch])

workers = min(4, len(os.sched_getaffinity(0)))
loader = torch.utils.data.DataLoader(
    paths, 64, num_workers=workers, collate_fn=load_batch, multiprocessing_context="fork"
)
out = csv.writer(sys.stdout)
out.writerow(["path", "label", "probability"])
with torch.inference_mode():
    for batch, images in loader:
        scores, labels = model(images.to(device)).softmax(1).max(1)
        out.writerows(zip(batch, (metadata["classes"][label] for label in labels.tolist()), scores.tolist()))
"""


PYTHON_API_SCRIPT = (
    "import advstyle, sys; list(advstyle.predict(*sys.argv[1:3], device=sys.argv[3], precision=sys.argv[4]))"
)


def train_and_export(workspace: Workspace, backbone: str, weights: str, device: str, size: int = 224) -> Path:
    """Train a linear probe on synthetic images, export it for the baseline script, and return its run directory."""
    run = workspace.directory / backbone
    images = write_images(workspace.directory / "training", 36, 0)
    settings = [f"--backbone={backbone}", f"--image-size={size}", "--objective=probe", "--steps=1"]
    workspace.run_advstyle(
        "train",
        images,
        "--source=day",
        "--out",
        run,
        *SMALL_RUN,
        *settings,
        f"--weights={weights}",
        f"--device={device}",
    )
    workspace.run_advstyle("export", run, "--out", run.with_suffix(".safetensors"))
    return run


def run_baseline_script(workspace: Workspace, run: Path, images: Path, device: str) -> Measurement:
    paths = workspace.directory / "paths"
    paths.write_text("\n".join(map(str, sorted(images.rglob("*.jpg")))))
    return workspace.run_python("-c", BASELINE_SCRIPT, run.with_suffix(".safetensors"), paths, device)


def read_predicted_labels(workspace: Workspace) -> set[tuple[str, str]]:
    """Return the `(path, label)` pairs in the CSV output of the latest process."""
    with workspace.output.open(newline="") as file:
        return {(row["path"], row["label"]) for row in csv.DictReader(file)}


def run_benchmark(device: str, weights: str, precisions: list[str], tiny: bool = False, **_: Any) -> dict[str, Any]:
    rows = []
    with create_workspace() as workspace:
        counts = (2, 4) if tiny else (100, 1000)
        image_directories = {count: write_images(workspace.directory / str(count), count, 1) for count in counts}
        for backbone in ("resnet18", "dinov2-small"):
            run = train_and_export(workspace, backbone, weights, device)
            for count, images in image_directories.items():
                baseline = run_baseline_script(workspace, run, images, device)
                baseline_labels = read_predicted_labels(workspace)
                for precision in precisions:
                    device_flags = f"--device={device}", f"--precision={precision}"
                    times = {"predict": workspace.run_advstyle("predict", run, images, *device_flags)}
                    labels = read_predicted_labels(workspace)
                    times["evaluate"] = workspace.run_advstyle("evaluate", run, images, *device_flags)
                    if count == counts[0]:
                        times["predict()"] = workspace.run_python(
                            "-c", PYTHON_API_SCRIPT, run, images, device, precision
                        )
                    ratios = {name: compute_ratio(baseline, results) for name, results in times.items()}
                    case = {"backbone": backbone, "images": count, "precision": precision, "plain": baseline}
                    rows.append(
                        {**case, **times, "ratios": ratios, "labels_that_differ": len(labels - baseline_labels)}
                    )
    return {"rows": rows}
