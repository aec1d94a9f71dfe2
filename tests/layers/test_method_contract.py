"""The behavior that every registered method must have."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from advstyle import InputError
from advstyle.layers import METHODS, create_layer
from tests.tiny import DEVICES

pytestmark = pytest.mark.parametrize("method", METHODS.list_names())


def make_feature_map(*shape, device="cpu"):
    """Make activations with a different mean in each plane."""
    values = torch.randn(shape, device=device)
    plane_means = torch.randn(*shape[:2], *[1] * (len(shape) - 2), device=device)
    return (values + plane_means) * 2


def assert_finite_pass(layer, x):
    x = x.clone().requires_grad_()
    y = layer(x)
    y.backward(torch.randn_like(y))
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert all(tensor.isfinite().all() for tensor in [y, x.grad, *(p.grad for p in layer.parameters())])
    return y


def test_eval_mode_returns_input_object(method):
    x = make_feature_map(4, 3, 5, 5)
    assert create_layer(method, 3, p=1).eval()(x) is x


def test_p_is_probability_of_perturbation(method):
    layer = create_layer(method, 3, p=0.3)
    x = make_feature_map(16, 3, 4, 4)
    perturbed_count = sum(not torch.equal(layer(x), x) for _ in range(300))
    assert perturbed_count / 300 == pytest.approx(0.3, abs=0.08)


@pytest.mark.parametrize("spatial", [(9,), (3, 4), (2, 3, 4)])
def test_layouts_give_equal_results(method, spatial):
    x = make_feature_map(8, 3, *spatial)
    torch.manual_seed(1)
    channels_first_output = assert_finite_pass(create_layer(method, 3, p=1), x)
    torch.manual_seed(1)
    channels_last_output = assert_finite_pass(
        create_layer(method, 3, p=1, layout="channels_last"), x.movedim(1, -1).contiguous()
    )
    assert not torch.equal(channels_first_output, x)
    torch.testing.assert_close(channels_last_output.movedim(-1, 1), channels_first_output, rtol=1e-4, atol=1e-4)


def test_prefix_tokens_are_neither_changed_nor_measured(method):
    tokens = make_feature_map(8, 3, 10).mT.contiguous()
    torch.manual_seed(1)
    with_prefix = assert_finite_pass(create_layer(method, 3, p=1, layout="channels_last", prefix_tokens=2), tokens)
    torch.manual_seed(1)
    without_prefix = create_layer(method, 3, p=1, layout="channels_last")(tokens[:, 2:])
    torch.testing.assert_close(with_prefix, torch.cat([tokens[:, :2], without_prefix], 1))


@pytest.mark.filterwarnings("ignore:.*batch of one")
@pytest.mark.parametrize("device", DEVICES)
def test_edge_case_inputs_give_finite_results(method, device):
    zero_channel = make_feature_map(4, 3, 6, 6)
    zero_channel[:, 1] = 0
    edge_cases = [
        make_feature_map(1, 3, 6, 6),
        make_feature_map(4, 3, 1, 1),
        zero_channel,
        (make_feature_map(4, 3, 6, 6) * 20 + 400).half(),
        zero_channel / 1000 + 1e4,
    ]
    for x in edge_cases:
        assert_finite_pass(create_layer(method, 3, p=1).to(device), x.to(device))


def test_batch_size_one_perturbs_or_warns_once(method, recwarn):
    layer = create_layer(method, 3, p=1)
    x = make_feature_map(1, 3, 6, 6)
    max_change = max((layer(x) - x).abs().max() for _ in range(8))
    if layer.needs_batch:
        assert max_change == 0
        assert len(recwarn) == 1
    else:
        assert max_change > 0.1
        assert not recwarn


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_replays_random_numbers(method, reentrant):
    x = make_feature_map(8, 3, 5, 5).requires_grad_()
    for seed in range(6):
        gradients = []
        for call in (lambda model: model(x), lambda model: checkpoint(model, x, use_reentrant=reentrant)):
            torch.manual_seed(seed)
            x.grad = None
            call(nn.Sequential(nn.Tanh(), create_layer(method, 3, p=0.6), nn.Tanh())).sum().backward()
            gradients.append(x.grad)
        torch.testing.assert_close(*gradients)


def test_copied_and_restored_layers_give_equal_outputs(method):
    layer = create_layer(method, 3, p=1)
    x = make_feature_map(8, 3, 5, 5)
    layer(x)
    for parameter in layer.parameters():
        parameter.data += torch.rand_like(parameter)
    restored = create_layer(method, 3, p=1)
    restored.load_state_dict(layer.state_dict())
    outputs = []
    for layer_copy in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), restored, layer):
        torch.manual_seed(1)
        outputs.append(layer_copy(x * 3))
    assert all(torch.equal(output, outputs[-1]) for output in outputs)
    torch.testing.assert_close(restored.state_dict(), layer.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_one_compiled_graph_both_perturbs_and_skips(method):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    x = make_feature_map(8, 3, 5, 5)
    layer = torch.compile(create_layer(method, 3, p=0.5), backend=counter, fullgraph=True)
    assert {torch.equal(assert_finite_pass(layer, x), x) for _ in range(20)} == {False, True}
    assert counter.frame_count == 1


@pytest.mark.cuda
def test_cuda_graph_resamples_on_each_replay(method):
    layer = create_layer(method, 16, p=0.5).cuda()
    x = make_feature_map(8, 16, 7, 7, device="cuda")
    graph = torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    changes = []
    for _ in range(40):
        graph.replay()
        changes.append((y - x).abs().sum().item())
    assert 0 in changes
    assert len(set(changes)) > 5


def test_invalid_arguments_raise_input_error(method):
    with pytest.raises(InputError, match="from 0 to 1"):
        create_layer(method, 3, p=50)
    with pytest.raises(InputError, match="Did you mean 'layout'"):
        create_layer(method, 3, layuot="channels_last")
    with pytest.raises(InputError, match="before the pooling"):
        create_layer(method, 3)(torch.zeros(4, 3))
