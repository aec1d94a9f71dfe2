"""The user's own network and `Dataset`, from Python."""

import json
import runpy

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import advstyle
from advstyle import InputError
from advstyle.data_pipeline import load_catalog
from advstyle.datasets.in_memory import materialize_dataset
from tests.test_examples import EXAMPLES

SMALL = {"image_size": 16, "batch_size": 8, "steps": 30, "lr": 0.01, "objective": "plain", "precision": "float32"}


class Net(nn.Module):
    """Its head is declared first, and flattens with `view`."""

    def __init__(self, classes, width=4):
        super().__init__()
        self.fc = nn.Linear(width * 64, classes)
        self.body = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))

    def forward(self, x):
        return self.fc(self.body(x).view(len(x), -1))


def make_dataset(count=24):
    """Return a data set whose label is the bright half of each image."""
    labels, images = torch.arange(count) % 2, 0.3 * torch.rand(count, 1, 16, 16)
    images[labels == 0, :, :8] += 0.7
    images[labels == 1, :, 8:] += 0.7
    return TensorDataset(images, labels)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out, data = tmp_path_factory.mktemp("own"), {"a": make_dataset(), "b": make_dataset()}
    return out, data, advstyle.train(data, "a", model=Net, out=out, augment="none", **SMALL)


def test_custom_model_learns_and_weights_load(trained):
    out, data, result = trained
    assert result["sites"] == ["body"]
    assert advstyle.evaluate(out, data["b"], model=Net)["mean"] > 90
    Net(2).load_state_dict(load_file(out / "model.safetensors"))


def test_stored_run_requires_factory(trained):
    out, data, _ = trained
    assert __name__ not in json.dumps(json.loads((out / "run.json").read_text()))
    with pytest.raises(InputError, match="pass the function that builds it"):
        advstyle.evaluate(out, data)
    with pytest.raises(InputError, match="does not hold"):
        advstyle.evaluate(out, data, model=lambda classes: Net(classes, 6))


def test_factory_with_different_modules_is_rejected(trained):
    def build_other_network(classes):
        (network := Net(classes)).body[1] = nn.Tanh()
        return network

    with pytest.raises(InputError, match="other modules"):
        advstyle.evaluate(*trained[:2], model=build_other_network)


def test_drift_accepts_factory(trained, tmp_path):
    Image.new("RGB", (16, 16), "red").save(tmp_path / "red.png")
    with pytest.raises(InputError, match=r"^own-"):
        advstyle.drift(trained[0], tmp_path)
    assert advstyle.drift(trained[0], tmp_path, model=Net)["shifted"]


def test_finished_run_requires_same_network(trained):
    out, data, result = trained
    assert advstyle.train(data, "a", model=lambda classes: Net(classes), out=out, augment="none", **SMALL) == result
    with pytest.raises(InputError, match="backbone"):
        advstyle.train(data, "a", model=lambda classes: Net(classes, 6), out=out, augment="none", **SMALL)


def test_factory_network_is_not_modified(tmp_path):
    network = Net(2)
    before = network.fc.weight.detach().clone()
    advstyle.train(make_dataset(), model=lambda _: network, out=tmp_path, **{**SMALL, "steps": 1})
    assert torch.equal(network.fc.weight, before) and type(network) is Net


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": Net(2)}, "takes a function"),
        ({"model": lambda _: None}, "must return"),
        ({"model": lambda _: Net(5)}, r"logits of shape \(2, 2\)"),
        ({"image_size": 32}, "cannot take"),
        ({"backbone": "resnet18"}, "Omit `backbone`"),
        ({"jobs": 2}, "in this process"),
        ({"data": DataLoader(make_dataset())}, "Give a torch Dataset"),
        ({"data": {"a": []}}, "holds no images"),
        ({"data": TensorDataset(-torch.ones(4, 3, 8, 8), torch.arange(4))}, "Leave Normalize out"),
        ({"data": TensorDataset(torch.ones(4, 3, 8, 8), torch.ones(4, 8, 8))}, "its label"),
    ],
)
def test_invalid_argument_raises_input_error(arguments, message, tmp_path):
    defaults = {"data": {"a": make_dataset(), "b": make_dataset()}, "model": Net, "out": tmp_path, **SMALL}
    with pytest.raises(InputError, match=message):
        advstyle.compare(**defaults | arguments)


def test_image_types_produce_identical_data():
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    forms = (pixels, Image.fromarray(pixels), torch.tensor(pixels).permute(2, 0, 1), ToTensor()(pixels))
    [table] = {materialize_dataset([(image, 0)]) for image in forms} | {
        materialize_dataset([{"image": pixels, "label": torch.tensor(0)}])
    }
    np.testing.assert_array_equal(Image.open(table.parent / "0/0.png"), pixels)


def test_image_folder_keeps_class_names(shapes):
    dataset = ImageFolder(next(shapes.iterdir()))
    catalog = load_catalog(materialize_dataset(Subset(dataset, range(len(dataset)))))
    assert [catalog.classes[label] for label in catalog.label].count(dataset.classes[0]) == dataset.targets.count(0)
    assert list(catalog.classes) == dataset.classes


@pytest.mark.slow
def test_own_model_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "own_model.py"))
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("plain", "strong", "advstyle", "south", "east"))
    assert not json.loads((tmp_path / "runs/own/sweep.json").read_text())["failures"]
