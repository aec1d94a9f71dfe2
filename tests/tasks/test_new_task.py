"""A task from outside the package: regression of the horizontal extent of a bright region."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from PIL import Image

import advstyle
from advstyle.data.catalog import Catalog, Files
from advstyle.data.findings import Finding
from advstyle.datasets import LAYOUTS, Layout
from advstyle.settings import Settings
from advstyle.tasks import TASKS
from advstyle.tasks.base import Task

POSITIONS = [str(number) for number in range(4)]
RECIPE = {
    "backbone": "test_resnet",
    "weights": "random",
    "image_size": 32,
    "steps": 60,
    "batch_size": 16,
    "augment": "none",
    "optimizer": "adamw",
    "lr": 0.01,
    "method": "none",
    "precision": "float32",
}


class Position(Task):
    metric = "hit rate"

    @classmethod
    def validate_labels(cls, catalog):
        yield Finding("note", "Positions count from the left.")

    def build_model(self, weights):
        return self.backbone.create(weights, 1)

    def loss(self, outputs, targets):
        return (outputs[:, 0] - targets).square().mean()

    def compute_score(self, records, catalog, indices):
        return {"value": 100 * float((records[:, 0].round() == catalog.label[indices]).mean()), "count": len(indices)}

    def predict(self, paths, outputs, **options):
        for batch, batch_outputs in outputs(paths):
            yield from ({"path": p, "position": x} for p, x in zip(batch, batch_outputs[:, 0].tolist(), strict=True))


def read_catalog(root):
    files = sorted(root.glob("*.png"))
    domains, labels, _ = zip(*(file.stem.split("_") for file in files), strict=True)
    images = Files([str(file) for file in files])
    return Catalog.build(root.name, [f.name for f in files], images, labels=labels, domains=domains, classes=POSITIONS)


@pytest.fixture
def data(tmp_path):
    class PositionSettings(Settings):
        recipes: ClassVar = {"default": lambda user: RECIPE}
        task: str = "position"

    TASKS.register("position")(Position)
    LAYOUTS.register("position")(Layout("position", "domain_position_number.png files", Path.is_dir, read_catalog))
    (directory := tmp_path / "spots").mkdir()
    rng = np.random.default_rng(0)
    for domain in "ab":
        for number in range(40):
            pixels = rng.integers(0, 40, (32, 32), np.uint8)
            pixels[:, : 4 + number % 4 * 8] = 220
            Image.fromarray(pixels).save(directory / f"{domain}_{number % 4}_{number}.png")
    return directory


@pytest.mark.slow
def test_custom_task_supports_every_command(data, tmp_path):
    assert "Positions count from the left." in str(advstyle.check(data, task="position"))
    result = advstyle.train(data, "a", task="position", out=(run := tmp_path / "run"))
    assert result["metric"] == "hit rate" and result["accuracy"]["b"] > 90
    assert advstyle.evaluate(run, data, domain="b")["accuracy"] == result["accuracy"]
    assert "Hit rate" in advstyle.report(run).page.read_text(encoding="utf-8")
    assert round(next(advstyle.predict(run, data / "b_2_2.png"))["position"]) == 2
    assert advstyle.export(run, out=tmp_path / "model.safetensors").exists()
