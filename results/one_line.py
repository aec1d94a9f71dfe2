"""The README's snippet in a plain loop: `python -m results.one_line DATA SET/SOURCE/ARM/SEED…`.

DATA holds the sets of `advstyle reproduce real-shifts`. The loop has the `quick` recipe's network, size, steps and
optimizer. Each run is saved in `results/one_line/`, and is not repeated.
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from torchvision.transforms import v2

import advstyle
from advstyle.data.scan import scan_catalog
from advstyle.data.store import open_store
from advstyle.data_pipeline import load_catalog
from advstyle.files import write_json
from advstyle.tasks import TASKS

SIDE, STEPS, BATCH, MOST_SCORED = 96, 300, 64, 3000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ARMS = ("plain", "advstyle")
OUT = Path(__file__).with_suffix("")

normalise = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
move = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(SIDE, padding=SIDE // 16, padding_mode="reflect")])


def train(pixels: torch.Tensor, labels: torch.Tensor, arm: str) -> torch.nn.Module:
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=int(labels.max()) + 1)
    augment = torch.nn.Identity()
    if arm == "advstyle":
        advstyle.attach(model, strength=0.5)
        augment = advstyle.StyleAugment()
    model.to(DEVICE, memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.004, momentum=0.9, weight_decay=0.0005, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for batch in torch.multinomial(1 / labels.bincount()[labels], STEPS * BATCH, replacement=True).split(BATCH):
        images = torch.stack([move(image) for image in pixels[batch]]).to(DEVICE) / 255
        loss = torch.nn.functional.cross_entropy(model(normalise(augment(images))), labels[batch].to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return advstyle.detach(model).eval()


def run(data: Path, source: str, arm: str, seed: int) -> dict[str, dict[str, float]]:
    """Scores on each unseen domain, and on the source's validation images."""
    catalog = load_catalog(data)
    split, store = (
        TASKS["classification"].split_dataset(scan_catalog(catalog), [source], 0),
        open_store(catalog, (SIDE, SIDE), [source]),
    )

    def read(indices: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.from_numpy(store.read(indices)).permute(0, 3, 1, 2), torch.from_numpy(
            catalog.label[indices]
        ).long()

    torch.manual_seed(seed)
    model, scores = train(*read(split.train), arm), {}
    every = -(-sum(map(len, split.targets.values())) // MOST_SCORED)
    for domain, indices in {source: split.val, **{d: each[::every] for d, each in split.targets.items()}}.items():
        pixels, labels = read(indices)
        with torch.no_grad():
            logits = torch.cat([model(normalise(some / 255)) for some in pixels.to(DEVICE).split(BATCH)])
        right = logits.argmax(1).cpu() == labels
        recalls = labels.bincount(right) / labels.bincount()
        figures = {"accuracy": right.float().mean(), "balanced_accuracy": recalls.nanmean()}
        scores[domain] = {"images": len(labels), **{key: round(100 * x.item(), 2) for key, x in figures.items()}}
    return scores


if __name__ == "__main__":
    for name, source, arm, seed in (each.split("/") for each in sys.argv[2:]):
        assert arm in ARMS
        if not (path := OUT / name / source / f"{arm}-seed{seed}.json").exists():
            data = next(found for end in ("", ".parquet") if (found := Path(sys.argv[1], name + end)).exists())
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, run(data, source, arm, int(seed)))
