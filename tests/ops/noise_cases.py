"""Helpers that compare the fused noise kernels with plain PyTorch. As a script, it tests Triton's interpreter."""

import copy
from unittest import mock

import torch

from advstyle import set_mask
from advstyle.layers import advstyle, create_layer
from advstyle.ops import dispatch

RULES = [
    ("dsu", {}),
    ("advstyle", {"dsu_share": 1}),
    ("advstyle", {"dsu_share": 0, "strength": 0.7, "reversal": 2}),
    ("advstyle", {"dsu_share": 0, "strength": 0}),
    ("advstyle-pure", {}),
    ("advstyle-direction", {}),
    ("advstyle-direction", {"strength": 1.5}),
    ("advstyle-intensity", {}),
    ("advstyle-intensity", {"strength": 1.5}),
]


def copy_unfused(layer):
    """Copy `layer` and override its `rule`, which disables the fused kernels."""
    unfused_layer = copy.deepcopy(layer)
    unfused_layer.rule = lambda stats: type(unfused_layer).rule(unfused_layer, stats)
    return unfused_layer


def make_feature_map(*shape):
    """Make post-ReLU activations with a different mean in each plane."""
    values = torch.randn(shape)
    plane_means = torch.randn(*shape[:2], *[1] * (len(shape) - 2))
    return (values + plane_means).relu()


def make_layer(method, channels, sigma=1.0, mask=None, **options):
    """Make a layer that always perturbs, with random parameters of standard deviation `sigma`."""
    layer = create_layer(method, channels, **{"p": 1, **options})
    layer._started = True
    set_mask(layer, mask)
    for parameter in layer.parameters():
        parameter.data.normal_().mul_(sigma)
    return layer


def run_seeded_pass(layer, x, grad):
    """Return the output, the gradients, the RMS of Σ, and the next random number of each generator."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = layer(x)
    grads = torch.autograd.grad(y, [x, *layer.parameters()], grad)
    scale_rms = layer.compute_scale_rms() if isinstance(layer, advstyle.AdvStyle) else None
    return [y, *grads, torch.tensor(scale_rms or 0.0), torch.rand(1), torch.rand(1, device=x.device)]


def assert_results_close(actual, expected, tolerance=2e-5):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.dtype == expected_tensor.dtype
        torch.testing.assert_close(
            actual_tensor, expected_tensor, rtol=0, atol=tolerance * max(expected_tensor.abs().max().item(), 1e-3)
        )


def assert_fused_matches_unfused(layer, x, tolerance=2e-5):
    grad = torch.randn_like(x)
    kernels = dispatch.load_noise_kernels(x.device.type)
    with mock.patch.object(kernels, "backward", wraps=kernels.backward) as backward:
        actual = run_seeded_pass(layer, x, grad)
        expected = run_seeded_pass(copy_unfused(layer), x, grad)
    assert backward.call_count == 1
    assert not dispatch._failed_device_types
    assert_results_close(actual, expected, tolerance)
    return actual[0]


def run_interpreter_cases():
    """Route CPU tensors to the Triton kernels. It requires `TRITON_INTERPRET=1`."""
    from advstyle.ops import cuda_noise, portable

    dispatch.load_noise_kernels = lambda device_type: cuda_noise
    dispatch._run_primitive = lambda primitive, x, *args: getattr(portable, primitive)(*args)
    torch.manual_seed(0)
    for index, (method, options) in enumerate(RULES):
        mask = torch.tensor([True, False, True]) if index % 2 else None
        memory_format = torch.channels_last if index % 3 == 0 else torch.contiguous_format
        x = make_feature_map(3, 35, 2, 3).contiguous(memory_format=memory_format)
        assert_fused_matches_unfused(make_layer(method, 35, mask=mask, **options), x)
    assert_fused_matches_unfused(
        make_layer("advstyle", 2, sigma=0, dsu_share=0, clean_share=0.5), make_feature_map(33, 2, 4)
    )
    # During CUDA graph capture, both Bernoulli samples are tensors.
    for use_dsu, on in [(False, True), (True, True), (False, False)]:
        with mock.patch.object(advstyle, "sample_bernoulli", return_value=torch.tensor(use_dsu)):
            layer = make_layer("advstyle", 3)
            layer._sample_gate = lambda x, on=on: torch.tensor(float(on))
            x = make_feature_map(2, 3, 5)
            assert torch.equal(assert_fused_matches_unfused(layer, x), x) != on


if __name__ == "__main__":
    run_interpreter_cases()
