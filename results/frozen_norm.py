"""Style layers in a plain loop whose batch norms are frozen: `python -m results.frozen_norm DATA`.

DATA holds `pacs`, `wbc` and `plants` as `domain/class/image` folders. ImageNet ResNet-18, 64 px, 120 steps of 32
images. Runs that `frozen_norm.json` already holds are not repeated.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import advstyle

SOURCES = {"pacs": "photo", "wbc": "bccd", "plants": "lab"}
ARMS = {
    "none": None,
    **{f"strength {value}": {"strength": value} for value in (1, 0.5, 0.25, 0.1)},
    **{f"strength {value}, no DSU": {"strength": value, "dsu_share": 0} for value in (0.25, 0.1)},
}
RUNS = [*itertools.product([0], ARMS, SOURCES), (1, "none", "pacs"), (1, "strength 0.1", "pacs")]
SIDE, STEPS, BATCH, MOST_IMAGES = 64, 120, 32, 1000
OUT = Path(__file__).with_suffix(".json")


def read(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    classes, paths = sorted(path.name for path in folder.iterdir()), sorted(folder.glob("*/*"))
    paths = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[:MOST_IMAGES]]
    pixels = torch.tensor(np.stack([Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path in paths])) / 255
    images = (pixels - torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN)) / torch.tensor(timm.data.IMAGENET_DEFAULT_STD)
    return images.permute(0, 3, 1, 2), torch.tensor([classes.index(path.parent.name) for path in paths])


def run(domains: dict, source: str, options: dict | None, seed: int) -> dict[str, float]:
    """Accuracy on each domain; on the source, of the fifth that was held out."""
    torch.manual_seed(seed)
    images, labels = domains[source]
    held = len(labels) // 5
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=int(labels.max()) + 1)
    if options is not None:
        advstyle.attach(model, **options)
    model.to(memory_format=torch.channels_last).train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=0.0005, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for batch in torch.randint(held, len(labels), (STEPS, BATCH)):
        flipped = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, images[batch].flip(3), images[batch])
        with torch.autocast("cpu", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(flipped), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    scored = {**domains, source: (images[:held], labels[:held])}
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        guesses = {name: torch.cat([model.eval()(x).argmax(1) for x in scored[name][0].split(100)]) for name in scored}
    return {name: round(100 * (guesses[name] == y).float().mean().item(), 1) for name, (_, y) in scored.items()}


def main(root: Path) -> None:
    data = {name: {folder.name: read(folder) for folder in sorted((root / name).iterdir())} for name in SOURCES}
    runs = json.loads(OUT.read_text()) if OUT.exists() else {}
    for seed, arm, name in RUNS:
        if (key := f"{name}/{arm}/seed {seed}") not in runs:
            runs[key] = run(data[name], SOURCES[name], ARMS[arm], seed)
            OUT.write_text(json.dumps(runs, indent=1) + "\n")
            print(key, runs[key], flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
