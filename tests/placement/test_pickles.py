"""A model that an earlier release pickled while attached still loads, trains and detaches.

Each file in `pickles/` was written by the commit in its name: `torch.save` of an `nn.Sequential`, after
`model.sites = attach(model, p=1, dsu_share=0)` and with every `sigma` set to 0.5.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

from advstyle import detach
from advstyle.placement import attached_layers
from tests.placement.networks import compute_loss, find_sites_with_gradient


def load_model(commit):
    return torch.load(Path(__file__).parent / "pickles" / f"attached_{commit}.pt", weights_only=False)


@pytest.mark.parametrize("commit", ["e6bc8e0", "1b5b68d"])
def test_pickled_model_trains_and_detaches(commit):
    model = load_model(commit)
    layers = attached_layers(model)
    assert list(layers) == ["3", "7"]
    assert all((layer.sigma == 0.5).all() for layer in layers.values())

    images = torch.randn(4, 3, 32, 32)
    compute_loss(model(images)).backward()
    assert find_sites_with_gradient(model.sites) == ["3", "7"]

    expected = model.eval()(images)
    detach(model)
    assert torch.equal(model(images), expected)
    assert all(type(module) is getattr(nn, type(module).__name__) for module in model.modules())
    assert not any("style" in key for key in model.state_dict())


def test_pickled_model_follows_frozen_batch_norm():
    model = load_model("1b5b68d")
    model[5].eval()
    model(torch.randn(4, 3, 32, 32))
    assert [layer.strength for layer in attached_layers(model).values()] == [0.25, 1]
