"""Each method, compared with a float64 implementation of its equations that uses the same random numbers."""

import pytest
import torch

from advstyle.layers import METHODS, create_layer, set_domains
from tests.tiny import DEVICES

B = 6
C = 5


def compute_statistics(x, eps=1e-6):
    return x.mean((2, 3), keepdim=True), (x.var((2, 3), correction=0, keepdim=True) + eps).sqrt()


def compute_batch_std(stat):
    return (stat.var(0, correction=0, keepdim=True) + 1e-6).sqrt()


def add_noise(x, compute_scale):
    """Apply Eq. 3–5. `compute_scale(stat, row)` returns Σ for the means (row 0) or the standard deviations (row 1)."""
    mean, std = compute_statistics(x)
    noise = torch.randn(2, B, C, device=x.device).double()[..., None, None]
    mean_scale = compute_scale(mean, 0)
    std_scale = compute_scale(std, 1)
    return (std + noise[1] * std_scale) * (x - mean) / std + mean + noise[0] * mean_scale


def apply_dsu(x, sigma, layer):
    return add_noise(x, lambda stat, row: compute_batch_std(stat))


def apply_pure_advstyle(x, sigma, layer):
    return add_noise(x, lambda stat, row: sigma[row])


def apply_direction_advstyle(x, sigma, layer):
    return add_noise(x, lambda stat, row: sigma[row] / sigma[row].norm() * compute_batch_std(stat).norm())


def apply_intensity_advstyle(x, sigma, layer):
    return add_noise(x, lambda stat, row: compute_batch_std(stat) / compute_batch_std(stat).norm() * sigma[row].norm())


def apply_bounded_advstyle(x, theta, layer):
    """The formula of docs/layers.md. The gradient passes straight through the tanh and the norm."""
    use_dsu = layer.dsu_share and torch.rand(()) < layer.dsu_share
    constant_theta = theta.detach()
    multiplier = (
        1
        + 0.75 * torch.tanh(constant_theta / constant_theta.square().mean(1, keepdim=True).sqrt())
        + (theta - constant_theta)
    )
    std_floor = compute_statistics(x)[1].mean(0) / 4

    def compute_scale(stat, row):
        sigma = layer.strength * (compute_batch_std(stat) ** 2 + std_floor**2).sqrt() * multiplier[row]
        return compute_batch_std(stat) + 0 * sigma if use_dsu else sigma

    return add_noise(x, compute_scale)


def apply_mixstyle(x, sigma, layer):
    partners, weights = layer.sample_partners(B, x.device)
    mean, std = compute_statistics(x.detach())
    mixed_mean, mixed_std = (stat.lerp(stat[partners], weights.double()[:, None, None, None]) for stat in (mean, std))
    return (x - mean) / std * mixed_std + mixed_mean


def apply_padain(x, sigma, layer):
    partners = torch.rand(B, device=x.device).argsort()
    mean, std = compute_statistics(x, 1e-5)
    return (x - mean) / std * std[partners].detach() + mean[partners].detach()


def apply_efdmix(x, sigma, layer):
    partners, weights = layer.sample_partners(B, x.device)
    flat = x.flatten(2)
    values, order = flat.sort(stable=True)
    matched = values[partners].gather(2, order.argsort())
    return (flat + weights.double()[:, None, None] * (matched - flat.detach())).view_as(x)


REFERENCE_IMPLEMENTATIONS = {
    "dsu": apply_dsu,
    "advstyle": apply_bounded_advstyle,
    "advstyle-pure": apply_pure_advstyle,
    "advstyle-direction": apply_direction_advstyle,
    "advstyle-intensity": apply_intensity_advstyle,
    "mixstyle": apply_mixstyle,
    "padain": apply_padain,
    "efdmix": apply_efdmix,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, {}) for method in METHODS.list_names()),
        ("advstyle", {"dsu_share": 0}),
        ("advstyle", {"dsu_share": 0, "strength": 0.4}),
        ("advstyle", {"dsu_share": 1}),
    ],
)
def test_output_and_gradients_match_equations(method, options, memory_format, device):
    layer = create_layer(method, C, p=1, **options).to(device)
    x = (torch.randn(B, C, 7, 7, device=device) + torch.randn(B, C, 1, 1, device=device)).clamp(min=-1)
    x = x.contiguous(memory_format=memory_format).requires_grad_()
    grad = torch.randn_like(x)
    x_float64 = x.detach().double().requires_grad_()
    sigma = torch.randn(2, C, 1, 1, device=device).double().requires_grad_()
    for parameter in layer.parameters():
        parameter.data.copy_(sigma.flatten(1))
    torch.manual_seed(1)
    actual = layer(x)
    torch.manual_seed(1)
    expected = REFERENCE_IMPLEMENTATIONS[method](x_float64, sigma, layer)
    actual.backward(grad)
    expected.backward(grad.double())
    assert actual.is_contiguous(memory_format=memory_format)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(x.grad.double(), x_float64.grad, rtol=1e-4, atol=1e-4)
    for parameter in layer.parameters():
        torch.testing.assert_close(parameter.grad.double(), -5 * sigma.grad.flatten(1), rtol=1e-4, atol=1e-3)


def test_identity_adversarial_and_dsu_calls_are_equally_likely():
    layer = create_layer("advstyle", C, strength=None)
    x = torch.randn(B, C, 4, 4)
    layer.sigma.data.fill_(1000)
    max_changes = torch.tensor([(layer(x) - x).abs().max().item() for _ in range(600)])
    fractions = [(max_changes == 0).float().mean(), (max_changes > 100).float().mean()]
    assert fractions == pytest.approx([1 / 3, 1 / 3], abs=0.06)


@pytest.mark.parametrize("method", ["mixstyle", "efdmix"])
@pytest.mark.parametrize("labels", [None, [2, 0, 2, 2, 1, 0, 2]])
def test_cross_domain_partners_come_from_another_domain(method, labels):
    layer = create_layer(method, C, mix="crossdomain")
    domains = torch.tensor(labels or [0, 0, 0, 1, 1, 1, 1])
    set_domains(layer, labels and domains)
    partners = torch.stack([layer.sample_partners(7, torch.device("cpu"))[0] for _ in range(40)])
    assert (domains[partners] != domains).all()
    assert len(partners.unique()) == 7


def test_mixing_weights_are_sampled_on_cpu_for_other_devices(monkeypatch):
    sample = torch._sample_dirichlet
    devices = []
    monkeypatch.setattr(torch, "_sample_dirichlet", lambda alpha: devices.append(alpha.device.type) or sample(alpha))
    _, weights = create_layer("mixstyle", C).sample_partners(B, torch.device("meta"))
    assert (devices, weights.device.type) == (["cpu"], "meta")
