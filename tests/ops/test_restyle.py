"""`restyle_planes`, compared with a float64 implementation of its equation."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from advstyle import InputError
from advstyle.ops import compute_plane_statistics, dispatch, restyle_planes
from advstyle.ops.dispatch import load_kernels
from tests.tiny import DEVICES

pytestmark = pytest.mark.filterwarnings("error:advstyle could not build")

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 6e-3, torch.float16: 8e-4}


def compute_coupled_delta(stats):
    """A nonlinear rule in which each sample depends on the other samples."""
    return stats.roll(1, 1).sin() * 0.5 + stats.mean(1, keepdim=True) * 0.1


def restyle_reference(x, rule):
    mean = x.mean(2)
    std = (x.var(2, correction=0) + 1e-6).sqrt()
    delta = rule(torch.stack([mean, std]))
    normalized = (x - mean[..., None]) / std[..., None]
    return normalized * (std + delta[1])[..., None] + (mean + delta[0])[..., None]


def compute_relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def to_memory_order(x, channels_last):
    return x.mT.contiguous().mT if channels_last else x


def assert_matches_float64(shape, dtype, device, channels_last, grad_channels_last):
    x = to_memory_order((torch.randn(shape, device=device) * 2 + 1).to(dtype), channels_last).requires_grad_()
    grad = to_memory_order(torch.randn(shape, device=device).to(dtype), grad_channels_last)
    x_float64 = x.detach().double().requires_grad_()
    actual = restyle_planes(x, compute_coupled_delta)
    expected = restyle_reference(x_float64, compute_coupled_delta)
    assert actual.dtype == dtype
    assert actual.is_contiguous() == x.is_contiguous()
    assert compute_relative_error(actual, expected) < TOLERANCE[dtype]
    [actual_grad] = torch.autograd.grad(actual, x, grad)
    [expected_grad] = torch.autograd.grad(expected, x_float64, grad.double())
    assert compute_relative_error(actual_grad, expected_grad) < 2 * TOLERANCE[dtype]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(3, 5, 49), (2, 80, 784), (2, 16, 9216)])
def test_output_and_gradient_match_float64(shape, dtype, device, channels_last):
    assert_matches_float64(shape, dtype, device, channels_last, channels_last)


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.tuples(st.integers(1, 5), st.integers(1, 70), st.integers(8, 600)), st.booleans(), st.booleans())
def test_random_shapes_and_gradient_memory_orders_match_float64(shape, channels_last, grad_channels_last):
    torch.manual_seed(0)
    assert_matches_float64(shape, torch.float32, "cpu", channels_last, grad_channels_last)


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_kernels_are_the_default(device):
    assert load_kernels(device, torch.bfloat16).__name__ == f"advstyle.ops.{device}"
    assert device not in dispatch._failed_device_types


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_std_is_accurate_for_large_mean(device, channels_last):
    x = torch.randn(2, 16, 9216, device=device) * 0.01 + 1000
    x[:, 0, 0] = 0  # An outlier at the first position, which a naive kernel would use as its pivot.
    stats = compute_plane_statistics(to_memory_order(x, channels_last), 0)
    torch.testing.assert_close(stats[1].double(), x.double().std(2, correction=0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zero_delta_is_exact_and_nan_stays_in_one_plane(device, dtype):
    x = torch.randn(3, 5, 49, device=device).to(dtype)
    assert torch.equal(restyle_planes(x, torch.zeros_like), x)
    x[1, 2, 3] = torch.nan
    assert restyle_planes(x, torch.ones_like).isnan().any(2).nonzero().tolist() == [[1, 2]]


def test_strided_input_and_broadcast_gradient_match_reference():
    base = torch.randn(4, 6, 40, requires_grad=True)
    actual, expected = (
        restyle(base[::2, 1:, ::2], compute_coupled_delta).sum() for restyle in (restyle_planes, restyle_reference)
    )
    torch.testing.assert_close(torch.autograd.grad(actual, base), torch.autograd.grad(expected, base))


def test_second_derivatives_pass_gradgradcheck():
    x = torch.randn(2, 2, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: restyle_planes(x, compute_coupled_delta), x)
    assert torch.autograd.gradgradcheck(lambda x: restyle_planes(x, compute_coupled_delta), x)


def test_backward_saves_only_input_and_statistics():
    x = torch.randn(4, 8, 100, requires_grad=True)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_tensors.append(t) or t, lambda t: t):
        restyle_planes(x, compute_coupled_delta)
    assert {t.data_ptr() for t in saved_tensors if t.numel() > 2 * 4 * 8} == {x.data_ptr()}


@pytest.mark.parametrize("is_learned", [False, True])
def test_detach_stops_gradient_through_statistics(is_learned):
    x = torch.randn(2, 3, 9, requires_grad=True)
    delta = torch.randn(2, 2, 3, requires_grad=is_learned)
    restyle_planes(x, lambda stats: delta, detach=True).sum().backward()
    torch.testing.assert_close(x.grad, (1 + delta[1] / compute_plane_statistics(x)[1])[..., None].expand_as(x))
    assert not is_learned or delta.grad[0].tolist() == [[9] * 3] * 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(), (5,), (4, 1), (2, 1, 1), (2, 1, 5), (1, 4, 5), (2, 4, 5)])
def test_delta_is_broadcast_and_converted(shape, device):
    x = torch.randn(4, 5, 9, device=device, requires_grad=True)
    delta = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    actual = restyle_planes(x, lambda stats: delta)
    expected = restyle_reference(x, lambda stats: delta.to(x).expand(2, 4, 5))
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(y.square().sum(), (x, delta)) for y in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda stats: stats[:, :2], r"shape \(2, 2, 5\)"),
        (lambda stats: stats.mT, r"shape \(2, 5, 4\)"),
        (lambda stats: stats[None], "does not broadcast"),
        (lambda stats: stats.unbind(), "not a tuple"),
        (lambda stats: None, "not a NoneType"),
        (lambda stats: stats * 1j, "real tensor"),
        (lambda stats: stats.to_sparse(), "dense"),
        (lambda stats: stats.mul_(2), "must not write"),
    ],
)
def test_invalid_rule_raises_input_error(rule, message):
    with pytest.raises(InputError, match=message):
        restyle_planes(torch.randn(4, 5, 9), rule)
