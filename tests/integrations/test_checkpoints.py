"""Checkpoints and weight averages from before and after `attach`."""

import pytest
import torch
from timm.utils import ModelEma, ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from advstyle import attach, detach
from tests.placement.networks import ALWAYS_ADVERSARIAL, build_plain_network, compute_loss


def test_checkpoint_without_layers_loads_strictly():
    saved = build_plain_network().state_dict()
    model = build_plain_network()
    sigma = nn.init.normal_(attach(model)[0].layer.sigma)
    before = sigma.detach().clone()
    assert not any(model.load_state_dict(saved))
    assert torch.equal(sigma, before)
    torch.testing.assert_close(detach(model).state_dict(), saved)


def test_other_missing_keys_still_raise():
    saved = build_plain_network().state_dict()
    model = build_plain_network()
    attach(model)
    del saved["0.weight"]
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "0.weight"\. '):
        model.load_state_dict(saved)


AVERAGES = {
    "timm": lambda model: ModelEma(model, decay=0),
    "timm-2": lambda model: ModelEmaV2(model, decay=0),
    "timm-3": lambda model: ModelEmaV3(model, decay=0),
    "torch": AveragedModel,
    "torch-buffers": lambda model: AveragedModel(model, use_buffers=True),
}


@pytest.mark.parametrize("created_before_attach", [True, False])
@pytest.mark.parametrize("implementation", AVERAGES)
def test_weight_average_matches_model(implementation, created_before_attach):
    model = build_plain_network()
    average = AVERAGES[implementation](model) if created_before_attach else None
    attach(model)
    average = average or AVERAGES[implementation](model)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    update = average.update_parameters if implementation.startswith("torch") else average.update
    update(model)
    expected = (detach(model) if created_before_attach else model).state_dict()
    torch.testing.assert_close((average.ema if implementation == "timm" else average.module).state_dict(), expected)


def test_original_tensors_keep_their_positions():
    model = build_plain_network()
    model[0].style = nn.Linear(1, 1)  # an unrelated module with the layers' attribute name
    keys = list(model.state_dict())
    parameters = list(model.parameters())
    sites = attach(model)
    assert list(model.state_dict()) == [*keys, "3.style.sigma", "7.style.sigma"]
    assert list(map(id, model.parameters())) == list(map(id, [*parameters, *(site.layer.sigma for site in sites)]))


@pytest.mark.parametrize("use_buffers", [True, False])
def test_average_of_enclosing_module_created_before_attach(use_buffers):
    model = nn.Sequential(build_plain_network(), nn.Linear(3, 2))
    average = AveragedModel(model, use_buffers=use_buffers)
    attach(model[0])
    keys = list(model.state_dict())
    compute_loss(model(torch.randn(4, 3, 8, 8))).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    average.update_parameters(model)
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(average.module.state_dict(), detach(model).state_dict())


def test_average_with_layers_is_updated_from_detached_model():
    model = build_plain_network()
    attach(model)
    average = AveragedModel(model, use_buffers=True)
    detach(model)(torch.randn(4, 3, 8, 8))
    average.update_parameters(model)
    torch.testing.assert_close(detach(average.module).state_dict(), model.state_dict())


@pytest.mark.slow
def test_lightning_weight_averaging_created_before_attach(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = build_plain_network()

        def configure_optimizers(self):  # runs after the callback has copied the model
            self.sites = attach(self.network, **ALWAYS_ADVERSARIAL)
            return torch.optim.SGD(self.parameters(), 0.01)

        def training_step(self, images):
            return compute_loss(self.network(images))

        def validation_step(self, images):
            self.network(images)

    model = Classifier()
    callback = lightning.callbacks.WeightAveraging()
    loader = DataLoader(torch.randn(8, 3, 8, 8), batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, callbacks=[callback], logger=False, default_root_dir=tmp_path
    )
    trainer.fit(model, loader, loader)
    assert all(site.layer.sigma.any() for site in model.sites)
    torch.testing.assert_close(detach(model).state_dict(), callback._average_model.module.state_dict())
