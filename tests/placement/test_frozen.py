"""Networks with a frozen stem, or with frozen batch norms."""

import copy
import pickle

import pytest
import timm
import torch
from torch import nn

from advstyle.placement import attach, attached_layers
from advstyle.placement.frozen_norm import FROZEN_NORM_OPTIONS
from tests.placement.networks import (
    build_plain_network,
    build_resnet,
    compute_loss,
    find_sites_with_gradient,
    get_site_names,
)

FROZEN_STRENGTH = FROZEN_NORM_OPTIONS["strength"]


def measure_saved_bytes(model, x):
    """Return the size of the activations that autograd saves in a forward pass."""
    weight_addresses = {tensor.data_ptr() for tensor in model.state_dict().values()}
    storages = {}

    def record_tensor(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        model(x)
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weight_addresses)


def freeze_parameters_before(model, first_trainable):
    parameter_names = [name for name, _ in model.named_parameters()]
    first_index = next(index for index, name in enumerate(parameter_names) if name.startswith(first_trainable))
    for index, parameter in enumerate(model.parameters()):
        parameter.requires_grad_(index >= first_index)
    return model


def build_vit():
    return timm.create_model("vit_tiny_patch16_224", img_size=64, embed_dim=24, num_heads=2)


def build_resnet18():
    return timm.create_model("resnet18", channels=(8, 16, 32, 64), zero_init_last=False)


@pytest.mark.parametrize(
    ("build", "first_trainable", "expected"),
    [
        (build_resnet18, "layer2", ["layer1", "layer2", "layer3", "layer4"]),
        (build_resnet18, "layer4", ["layer3", "layer4"]),
        (build_resnet18, "layer4.1", ["layer4"]),
        (build_vit, "blocks.5", ["blocks.6", "blocks.9"]),
        (build_vit, "blocks.11", ["blocks.10"]),
    ],
)
def test_frozen_stem_limits_saved_activations(build, first_trainable, expected):
    model = freeze_parameters_before(build(), first_trainable)
    x = torch.randn(4, 3, 64, 64)
    before = measure_saved_bytes(model, x)
    sites = attach(model, p=1, dsu_share=0)
    assert measure_saved_bytes(model, x) < 1.5 * before
    compute_loss(model(x)).backward()
    assert find_sites_with_gradient(sites) == expected


@pytest.mark.parametrize(
    ("build", "first_trainable", "expected"), [(build_resnet18, "fc", "layer4"), (build_vit, "head", "blocks.10")]
)
def test_linear_probe_gets_last_site_that_affects_the_head(build, first_trainable, expected):
    assert get_site_names(attach(freeze_parameters_before(build(), first_trainable))) == [expected]


def test_frozen_stem_is_not_excluded_with_at_or_trainable_class_token():
    assert get_site_names(attach(freeze_parameters_before(build_resnet18(), "layer4"), at="maxpool")) == ["maxpool"]
    model = freeze_parameters_before(build_vit(), "head")
    model.cls_token.requires_grad_(True)
    assert len(attach(model)) == 4


def get_strengths_after_forward(model, forward=None):
    forward = forward or model
    forward(torch.randn(2, 3, 32, 32))
    return [layer.strength for layer in attached_layers(model).values()]


def freeze_norms(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    return model


@pytest.mark.parametrize("clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_strength_follows_batch_norm_mode(clone):
    model = build_plain_network().eval()
    attach(model)
    model = clone(model)
    assert get_strengths_after_forward(model.train()) == [1, 1]
    assert get_strengths_after_forward(freeze_norms(model)) == [FROZEN_STRENGTH] * 2
    assert [layer.dsu_share for layer in attached_layers(model).values()] == [0, 0]
    assert get_strengths_after_forward(model.train()) == [1, 1]
    assert [layer.dsu_share for layer in attached_layers(model).values()] == [0.5, 0.5]


def test_strength_follows_next_batch_norm_after_replacement():
    model = build_resnet()
    attach(model)
    timm.layers.norm_act.freeze_batch_norm_2d(model.layer2)
    assert get_strengths_after_forward(model) == [1, 1, FROZEN_STRENGTH, 1, 1, 1]


@pytest.mark.parametrize("strength", [1, None])
def test_explicit_strength_is_not_changed(strength):
    model = build_plain_network()
    attach(model, strength=strength)
    assert get_strengths_after_forward(freeze_norms(model)) == [strength] * 2


@pytest.mark.slow
def test_strength_follows_batch_norm_mode_when_compiled():
    torch.compiler.reset()
    model = build_plain_network()
    attach(model)
    compiled = torch.compile(freeze_norms(model), backend="eager", fullgraph=True)
    assert get_strengths_after_forward(model, compiled) == [FROZEN_STRENGTH] * 2
