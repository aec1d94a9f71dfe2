"""An attached model supports copying, checkpointing, compilation and distributed training."""

import copy
import pickle
import random

import numpy as np
import pytest
import timm
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from advstyle import InputError, attach, detach
from advstyle.placement import attached_layers
from tests.placement.networks import (
    ALWAYS_ADVERSARIAL,
    ResidualBlock,
    build_conv_unit,
    build_head,
    build_plain_network,
    build_resnet,
    capture_structure,
    compute_loss,
    find_sites_with_gradient,
    get_site_names,
)


@pytest.fixture
def x():
    return torch.randn(4, 3, 32, 32)


def run_with_seed(model, x):
    torch.manual_seed(1)
    return model(x)


class StatefulModule(nn.Module):
    """Uses every random number generator and modifies its attributes, even in eval mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.history = []

    def forward(self, x):
        self.calls += 1
        self.latest = x
        self.history.append(x)
        return x + torch.rand(()) + random.random() + np.random.rand()


def test_tracing_has_no_side_effects():
    model = nn.Sequential(build_plain_network(), StatefulModule())
    model[0][1].eval()
    model[0][0].requires_grad_(False)
    before = capture_structure(model)
    state = copy.deepcopy(model.state_dict())
    rng_states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    attach(model)
    assert torch.equal(torch.get_rng_state(), rng_states[0])
    assert random.getstate() == rng_states[1]
    np.testing.assert_equal(np.random.get_state(), rng_states[2])
    assert capture_structure(detach(model)) == before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model[1].history == []
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attach_works_with_gradients_disabled(mode, x):
    model = build_plain_network().requires_grad_(False)
    with mode():
        sites = attach(model, **ALWAYS_ADVERSARIAL)
    compute_loss(model(x)).backward()
    assert find_sites_with_gradient(sites) == ["3", "7"]


def test_method_none_attaches_nothing():
    model = build_plain_network()
    before = capture_structure(model)
    assert list(attach(model, "none")) == []
    assert detach(model) is model
    assert capture_structure(model) == before


def test_layers_follow_model_mode_and_dtype(x):
    model = build_resnet().double().eval()
    keys = list(model.state_dict())
    sites = attach(model)
    assert [key for key in model.state_dict() if not key.endswith(".style.sigma")] == keys
    assert {site.layer.sigma for site in sites} <= set(model.parameters())
    assert {(site.layer.training, site.layer.sigma.dtype) for site in sites} == {(False, torch.float64)}
    model.train().float()
    assert {(site.layer.training, site.layer.sigma.dtype) for site in sites} == {(True, torch.float32)}


def test_sequential_keeps_length_and_supports_slicing(x):
    model = nn.Sequential(build_conv_unit(3, 4, 3, 2), build_conv_unit(4, 8, 3, 2), *build_head(8))
    sites = attach(model, **ALWAYS_ADVERSARIAL)
    assert (len(model), len(model[0])) == (5, 3)
    compute_loss(model[:2](x)).backward()
    assert find_sites_with_gradient(sites) == ["0", "1"]


class ChildIterator(nn.Module):
    def __init__(self):
        super().__init__()
        self.block1 = ResidualBlock(4, 4)
        self.block2 = ResidualBlock(4, 4)

    def forward(self, x):
        for child in self.children():
            x = child(x)
        return x


def build_block_with_shared_activation():
    relu = nn.ReLU()
    return nn.Sequential(nn.Conv2d(4, 4, 1), relu, nn.Conv2d(4, 4, 1), relu)


@pytest.mark.parametrize(
    "build", [ChildIterator, build_block_with_shared_activation, lambda: build_conv_unit(4, 4)[:2]]
)
def test_layer_runs_once_on_site_output(build, x):
    model = nn.Sequential(build_conv_unit(3, 4), build(), *build_head(4))
    before = capture_structure(model)
    expected = model[:2](x)
    [site] = attach(model, at="1")
    layer_inputs = []
    site.layer.register_forward_pre_hook(lambda _, args: layer_inputs.append(args[0]))
    model(x)
    torch.testing.assert_close(layer_inputs, [expected])
    assert capture_structure(detach(model)) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_has_independent_layers(clone, x):
    model = build_resnet()
    sites = attach(model, **ALWAYS_ADVERSARIAL)
    model_copy = clone(model)
    assert torch.equal(run_with_seed(model_copy, x), run_with_seed(model, x))
    compute_loss(model_copy(x)).backward()
    assert find_sites_with_gradient(sites) == []
    assert all(layer.sigma.grad.any() for layer in attached_layers(model_copy).values())
    assert capture_structure(detach(model_copy)) == capture_structure(build_resnet())
    assert list(attached_layers(model)) == get_site_names(sites)


def test_state_dict_restores_sigma():
    model = build_plain_network()
    resumed = build_plain_network()
    sigma = attach(model)[0].layer.sigma
    nn.init.normal_(sigma)
    sites = attach(resumed)
    resumed.load_state_dict(model.state_dict())
    assert torch.equal(sites[0].layer.sigma, sigma)


def build_transformers_vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 3}
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=8, **sizes))


@pytest.mark.parametrize("before_attaching", [True, False])
@pytest.mark.parametrize(
    ("build", "enable_method"),
    [
        (lambda: timm.create_model("test_resnet", zero_init_last=False), "set_grad_checkpointing"),
        (lambda: timm.create_model("test_efficientnet"), "set_grad_checkpointing"),
        (lambda: timm.create_model("test_vit", img_size=32), "set_grad_checkpointing"),
        (build_transformers_vit, "gradient_checkpointing_enable"),
    ],
)
@pytest.mark.slow
def test_activation_checkpointing_changes_no_gradient(build, enable_method, before_attaching, x):
    model = build()
    checkpointed_model = copy.deepcopy(model)
    if before_attaching:
        getattr(checkpointed_model, enable_method)()
    sites = attach(model, **ALWAYS_ADVERSARIAL)
    checkpointed_sites = attach(checkpointed_model, **ALWAYS_ADVERSARIAL)
    getattr(checkpointed_model, enable_method)()
    compute_loss(run_with_seed(model, x)).backward()
    compute_loss(run_with_seed(checkpointed_model, x)).backward()
    assert find_sites_with_gradient(checkpointed_sites) == get_site_names(sites)
    expected = [site.layer.sigma.grad for site in sites]
    actual = [site.layer.sigma.grad for site in checkpointed_sites]
    torch.testing.assert_close(actual, expected)


def test_sites_inside_reentrant_checkpoint_receive_gradient(x):
    class ReentrantCheckpoint(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=True)

    model = ReentrantCheckpoint(nn.Conv2d(3, 3, 1), build_plain_network())
    sites = attach(model, **ALWAYS_ADVERSARIAL)
    compute_loss(model(x)).backward()
    assert find_sites_with_gradient(sites) == ["1.3", "1.7"]


@pytest.mark.parametrize("through_wrapper", [True, False])
@pytest.mark.slow
def test_graph_compiled_before_attach_is_not_reused(through_wrapper, x):
    torch.compiler.reset()
    model = build_plain_network()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    original_output = compiled(x)
    sites = attach(compiled if through_wrapper else model, **ALWAYS_ADVERSARIAL)
    compute_loss(compiled(x)).backward()
    assert find_sites_with_gradient(sites) == ["3", "7"]
    assert detach(compiled) is compiled
    torch.testing.assert_close(compiled(x), original_output)


@pytest.mark.slow
def test_compiled_training_does_not_recompile(x):
    torch.compiler.reset()
    graphs = []
    model = nn.Sequential(
        build_conv_unit(3, 4), ResidualBlock(4, 4), nn.MaxPool2d(2), nn.Sequential(ResidualBlock(4, 8))
    )
    attach(model)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(6):
        compute_loss(compiled(x)).backward()
        optimizer.step()
    assert len(graphs) == 1


def test_distributed_data_parallel_must_wrap_after_attach(tmp_path, x):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        with pytest.raises(InputError, match="Call attach first"):
            attach(DistributedDataParallel(build_plain_network()))
        model = build_plain_network()
        sites = attach(model)
        wrapped = DistributedDataParallel(model)
        for _ in range(12):
            compute_loss(wrapped(x)).backward()
        assert find_sites_with_gradient(sites) == list(attached_layers(wrapped)) == ["3", "7"]
    finally:
        dist.destroy_process_group()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_layers_are_created_on_model_device(x):
    model = build_plain_network().cuda()
    sites = attach(model, example=x, **ALWAYS_ADVERSARIAL)
    model(x.cuda()).square().sum().backward()
    assert find_sites_with_gradient(sites) == ["3", "7"]
