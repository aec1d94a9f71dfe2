"""Ultralytics' YOLO11n on blood cells, trained in one lab and scored in two others: `python -m results.yolo_labs DATA`.

DATA holds `LAB/images` and `LAB/labels` for the labs `bccd`, `pbc` and `raabin` of the TXL-PBC dataset (Gan and Li,
github.com/lugan113/TXL-PBC_Dataset), whose images are 640x480, about 360x363, and 575x575. Weights start at random.
Runs that `yolo_labs.json` already holds are not repeated.
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

import torch
from ultralytics import YOLO

import advstyle

SOURCE, LABS, CLASSES = "bccd", ("bccd", "pbc", "raabin"), ["WBC", "RBC", "Platelet"]
SEEDS, MOST_SCORED = 4, 100
COMMON = {"imgsz": 128, "batch": 8, "device": "cpu", "plots": False, "verbose": False}
TRAINING = {"epochs": 20, "nbs": 8, "optimizer": "AdamW", "lr0": 0.004, "warmup_bias_lr": 0, "close_mosaic": 3}
OUT = Path(__file__).with_suffix(".json")


def describe(root: Path, lab: str, scratch: Path) -> str:
    """A data file that trains on four fifths of the source, and scores on the rest, or on another lab."""
    source = sorted(map(str, (root / SOURCE / "images").iterdir()))
    scored = source[::5] if lab == SOURCE else sorted(map(str, (root / lab / "images").iterdir()))[::5]
    lists = {"train": sorted(set(source) - set(source[::5])), "val": scored[:MOST_SCORED]}
    for split, paths in lists.items():
        (scratch / f"{lab}-{split}.txt").write_text("\n".join(paths))
    files = {split: str(scratch / f"{lab}-{split}.txt") for split in lists}
    (scratch / f"{lab}.yaml").write_text(json.dumps({**files, "names": CLASSES}))
    return str(scratch / f"{lab}.yaml")


def run(root: Path, method: str, seed: int, scratch: Path) -> dict[str, float]:
    """mAP50 of the last epoch in each lab."""
    data = {lab: describe(root, lab, scratch) for lab in LABS}
    threads = torch.get_num_threads()
    model = YOLO("yolo11n.yaml")
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))
    advstyle.attach(model, method)
    model.train(data=data[SOURCE], seed=seed, val=False, save=False, cache=True, project=scratch, **COMMON, **TRAINING)
    return {lab: round(100 * model.val(data=data[lab], project=scratch, **COMMON).box.map50, 1) for lab in LABS}


def main(root: Path) -> None:
    runs = json.loads(OUT.read_text()) if OUT.exists() else {}
    for seed, method in itertools.product(range(SEEDS), ("advstyle", "none")):
        if (key := f"{method}/seed {seed}") not in runs:
            with tempfile.TemporaryDirectory() as scratch:
                runs[key] = run(root.resolve(), method, seed, Path(scratch))
            OUT.write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
