"""The fused noise kernels of DSU and AdvStyle, compared with their rules in plain PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from advstyle import AdvStyle
from advstyle.layers import DSU, create_layer
from advstyle.ops import cpu_noise, dispatch
from tests.ops.noise_cases import (
    RULES,
    assert_fused_matches_unfused,
    assert_results_close,
    copy_unfused,
    make_feature_map,
    make_layer,
    run_seeded_pass,
)
from tests.tiny import DEVICES

pytestmark = pytest.mark.filterwarnings("error:advstyle could not build")
parametrize_rules = pytest.mark.parametrize(("method", "options"), RULES)
FUSED_GPU_VARIABLE = "ADVSTYLE_FUSED_GPU_NOISE"


@pytest.fixture(autouse=True)
def enable_gpu_kernels(monkeypatch):
    monkeypatch.setenv(FUSED_GPU_VARIABLE, "1")


@parametrize_rules
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(6, 5, 7, 7), (40, 70, 9), (2, 1, 2, 2, 3)])
@pytest.mark.parametrize(
    "mask_options", [{}, {"clean_share": 0.5}, {"mask": torch.tensor([True, True, False, True])[::2]}]
)
def test_fused_kernels_match_unfused_rule(method, options, device, shape, mask_options):
    layer = make_layer(method, shape[1], **options, **mask_options).to(device)
    tolerance = 2e-5 if shape[1] > 1 else 1e-2  # With one channel, the gradient of a normalized Σ cancels.
    assert_fused_matches_unfused(layer, make_feature_map(*shape).to(device), tolerance)


@parametrize_rules
@pytest.mark.parametrize("device", DEVICES)
def test_fused_kernels_handle_zero_sigma_and_constant_channel(method, options, device):
    x = make_feature_map(6, 5, 4, 4)
    x[:, 2] = 0
    assert_fused_matches_unfused(make_layer(method, 5, sigma=0, **options).to(device), x.to(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[:1],
        lambda x: x[1:],
        lambda x: x[:, :, ::2],
        lambda x: x[:1].expand(3, -1, -1, -1),
        lambda x: x.permute(0, 3, 1, 2),
        lambda x: x.permute(0, 2, 3, 1),
        lambda x: x.transpose(0, 1),
        lambda x: x.mT,
        lambda x: x.flatten(2).mT,
    ],
)
@pytest.mark.parametrize("prefix_tokens", [0, 1])
def test_fused_kernels_accept_any_strides(view, layout, prefix_tokens, device):
    x = view(torch.randn(4, 5, 6, 7, device=device))
    channels = x.shape[1 if layout == "channels_first" else -1]
    layer = make_layer("advstyle", channels, dsu_share=0, layout=layout, prefix_tokens=prefix_tokens).to(device)
    assert_fused_matches_unfused(layer, x)
    broadcast_grad = torch.ones((), device=device).expand(x.shape)
    assert_results_close(
        run_seeded_pass(layer, x, broadcast_grad), run_seeded_pass(copy_unfused(layer), x, broadcast_grad), 1e-4
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("parameter_dtype", [torch.float32, torch.bfloat16])
def test_fused_kernels_accept_bfloat16(parameter_dtype, device):
    layer = make_layer("advstyle", 5, dsu_share=0).to(device, parameter_dtype)
    assert_fused_matches_unfused(layer, make_feature_map(6, 5, 7, 7).to(device, torch.bfloat16), 1e-2)


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("input_format", ["contiguous", "channels_last", "tokens"])
@pytest.mark.parametrize(
    ("method", "max_operations", "branch_count"),
    [
        ("advstyle", 12, 3),
        ("advstyle-pure", 11, 2),
        ("advstyle-direction", 11, 2),
        ("advstyle-intensity", 11, 2),
        ("dsu", 10, 2),
    ],
)
def test_dispatched_operation_count_is_bounded_in_every_branch(
    method, max_operations, branch_count, input_format, device
):
    x = make_feature_map(4, 8, 3, 3).to(
        device, memory_format=torch.channels_last if input_format == "channels_last" else None
    )
    layer = create_layer(method, 8, layout="channels_last" if input_format == "tokens" else "channels_first").to(device)
    x = (x.flatten(2).mT.contiguous() if input_format == "tokens" else x).requires_grad_()
    grad = torch.randn_like(x)
    branches = set()
    layer(x)
    for _ in range(20):
        layer.zero_grad()
        x.grad = None
        with OperationCounter() as counter:
            y = layer(x)
            y.backward(grad)
        assert counter.count <= max_operations
        is_adversarial = any(parameter.grad.any() for parameter in layer.parameters())
        branches.add((torch.equal(y, x), is_adversarial))
    assert len(branches) == branch_count


@parametrize_rules
def test_second_derivatives_match_unfused_rule(method, options):
    layer = make_layer(method, 3, clean_share=0.25, **options)
    x = make_feature_map(4, 3, 3, 3) + torch.rand(4, 3, 3, 3)
    results = []
    for variant in (layer, copy_unfused(layer)):
        torch.manual_seed(1)
        inputs = [x.clone().requires_grad_(), *variant.parameters()]
        first_derivatives = torch.autograd.grad(variant(variant(inputs[0])).sin().sum(), inputs, create_graph=True)
        gradient_penalty = sum(grad.square().sum() for grad in first_derivatives)
        results.append([*first_derivatives, *torch.autograd.grad(gradient_penalty, inputs)])
    assert_results_close(*results, 1e-3)


@pytest.mark.parametrize("create_graph", [False, True])
def test_sigma_gradient_ignores_later_updates_and_needs_no_input_gradient(create_graph):
    layer = make_layer("advstyle-direction", 3)
    x = make_feature_map(4, 3, 5, 5)
    results = []
    for sigma_step in (0, 1):
        torch.manual_seed(1)
        loss = layer(x).relu_().sum()
        with torch.no_grad():
            layer.sigma += sigma_step
        results.append(
            [torch.autograd.grad(loss, layer.sigma, retain_graph=True, create_graph=create_graph)[0] for _ in range(2)]
        )
    assert results[0][0].any()
    torch.testing.assert_close(results, [[results[0][0]] * 2] * 2)


def test_backward_accepts_saved_tensors_with_changed_strides():
    layer = make_layer("advstyle", 5)
    x = make_feature_map(4, 5, 3, 3).contiguous(memory_format=torch.channels_last)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        actual = run_seeded_pass(layer, x, x)
    assert_results_close(actual, run_seeded_pass(layer, x, x))


@pytest.mark.parametrize(
    ("base", "members"),
    [
        (DSU, {"rule": lambda self, stats: 0 * stats}),
        (AdvStyle, {"rule": lambda self, stats: 0 * stats}),
        (AdvStyle, {"scales": lambda self, sigma, stats: 0 * sigma}),
        (AdvStyle, {"perturb": lambda self, planes, on: planes}),
    ],
)
def test_overridden_method_disables_fusion(base, members):
    subclass = type("CustomLayer", (base,), members)
    x = make_feature_map(4, 3, 5, 5)
    layer = subclass(p=1) if base is DSU else subclass(3, p=1, dsu_share=0)
    assert torch.equal(layer(x), x)


def test_subclass_can_detach_statistics():
    x = make_feature_map(4, 3, 5, 5).requires_grad_()
    subclass = type("CustomLayer", (DSU,), {"detach_statistics": True})
    [grad] = torch.autograd.grad(subclass(p=1)(x), x, torch.ones_like(x))
    assert (grad != 1).all()
    assert (grad == grad[..., :1, :1]).all()


@pytest.mark.parametrize("step", ["forward", "backward"])
def test_build_failure_falls_back_with_one_warning(monkeypatch, step):
    layer = make_layer("advstyle", 5, dsu_share=0, clean_share=0.5)
    x = make_feature_map(4, 5, 3, 3).contiguous(memory_format=torch.channels_last)
    expected = run_seeded_pass(layer, x, x)
    monkeypatch.setattr(dispatch, "_failed_device_types", set())
    monkeypatch.setattr(cpu_noise, step, lambda *args: subprocess.check_call(["false"]))
    with pytest.warns(UserWarning, match="could not build its cpu kernels") as warning_records:
        for _ in range(2):
            assert_results_close(run_seeded_pass(layer, x, x), expected)
    assert len(warning_records) == 1


@pytest.mark.slow
def test_triton_kernels_match_unfused_rule_in_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.ops.noise_cases"]
    root = Path(__file__).parents[2]
    process = subprocess.run(
        command, cwd=root, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.cuda
def test_gpu_kernels_require_environment_variable(monkeypatch):
    planes = torch.zeros(2, 3, 4, device="cuda")
    assert dispatch.can_fuse_noise(planes, None)
    monkeypatch.delenv(FUSED_GPU_VARIABLE)
    assert not dispatch.can_fuse_noise(planes, None)


@pytest.mark.cuda
def test_cuda_graph_replays_every_branch():
    layer = AdvStyle(16).cuda()
    x = make_feature_map(8, 16, 7, 7).cuda().requires_grad_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
        [grad] = torch.autograd.grad(y.square().sum(), layer.sigma)
    branches = set()
    for _ in range(40):
        graph.replay()
        branches.add((torch.equal(y, x), bool(grad.any())))
    assert branches == {(True, False), (False, False), (False, True)}
    assert not dispatch._failed_device_types
