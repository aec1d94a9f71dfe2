"""The adversarial update, the initialization and the bound of AdvStyle's Σ."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from advstyle import AdvStyle, InputError, ascend
from advstyle.layers.advstyle import reverse_gradient


def make_model(**options):
    style = AdvStyle(8, p=1, dsu_share=0, **options)
    return nn.Sequential(nn.Conv2d(3, 8, 3), style, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))


def make_batch():
    labels = torch.arange(64) % 2
    return torch.randn(64, 3, 6, 6) + labels[:, None, None, None], labels


def estimate_loss(model, images, labels):
    """Average the loss over 30 fixed noise samples, without changing the generator state."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(5)
        return sum(F.cross_entropy(model(images), labels).item() for _ in range(30)) / 30


def train_model(model, optimizer, images, labels, steps):
    for _ in range(steps):
        model.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"strength": None}])
def test_sigma_increases_loss_that_weights_decrease(options):
    model = make_model(**options)
    batch = make_batch()
    untrained_loss = estimate_loss(model, *batch)
    train_model(model, torch.optim.SGD([*model[0].parameters(), *model[-1].parameters()], 0.1), *batch, 60)
    trained_loss = estimate_loss(model, *batch)
    train_model(model, torch.optim.SGD(model[1].parameters(), 0.1), *batch, 60)
    assert trained_loss < 0.9 * untrained_loss
    assert estimate_loss(model, *batch) > 1.05 * trained_loss


def test_unbounded_sigma_initializes_to_first_batch_std():
    layer = AdvStyle(3, p=0, strength=None)
    x = torch.randn(16, 3, 5, 5) + torch.randn(16, 3, 1, 1)
    layer(x)
    layer(x * 9)
    batch_stds = [stat.std(0, correction=0) for stat in (x.mean((2, 3)), x.std((2, 3), correction=0))]
    torch.testing.assert_close(layer.sigma.data, torch.stack(batch_stds), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"strength": None}])
@pytest.mark.parametrize("copies", [1, 8])
def test_scale_is_nonzero_for_identical_samples(options, copies):
    layer = AdvStyle(32, p=1, dsu_share=0, **options)
    layer(torch.randn(1, 32, 8, 8).expand(copies, -1, -1, -1))
    assert 0.1 < layer.compute_scale_rms() < 1


def test_bounded_scale_is_independent_of_learning_rate():
    losses = []
    for lr in (1e-6, 1e-3, 10):
        torch.manual_seed(0)
        model = make_model()
        batch = make_batch()
        train_model(model, torch.optim.SGD(model[1].parameters(), lr), *batch, 20)
        losses.append(estimate_loss(model, *batch))
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)


@pytest.mark.parametrize(
    "make_optimizer", [lambda p: torch.optim.SGD(p, 0.05, 0.9), lambda p: torch.optim.AdamW(p, 0.05)]
)
def test_bounded_layer_converges_with_high_learning_rate(make_optimizer):
    model = make_model()
    (images, labels) = make_batch()
    train_model(model, make_optimizer(model.parameters()), images, labels, 200)
    assert (model.eval()(images).argmax(1) == labels).float().mean() > 0.9


def test_ascend_increases_loss_and_updates_only_sigma():
    model = make_model(strength=None)
    (images, labels) = make_batch()
    initial = estimate_loss(model, images, labels)
    weights = model[0].weight.clone()
    ascend(model, lambda: F.cross_entropy(model(images), labels), lr=2, steps=40)
    assert estimate_loss(model, images, labels) > initial
    assert torch.equal(model[0].weight, weights)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("value", [torch.inf, torch.nan, 1e30])
def test_unbounded_sigma_initializes_from_first_finite_batch(value, compiled):
    layer, reference_layer = (AdvStyle(3, p=1, strength=None) for _ in range(2))
    x = torch.randn(8, 3, 5, 5)
    non_finite_x = x.clone()
    non_finite_x[2, 1, 0, 0] = value
    torch.compiler.reset()
    forward = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    forward(non_finite_x)
    assert forward(x).isfinite().all()
    reference_layer(x)
    torch.testing.assert_close(layer.sigma, reference_layer.sigma)


def test_ascend_skips_non_finite_gradient():
    model = make_model(strength=None)
    (images, labels) = make_batch()
    model(images)
    initial = model[1].sigma.clone()
    ascend(model, lambda: F.cross_entropy(model(images * torch.inf), labels), lr=1)
    assert torch.equal(model[1].sigma, initial)


def test_wrong_channel_count_and_missing_layers_raise_input_error():
    with pytest.raises(InputError, match="built for 8 channels"):
        AdvStyle(8)(torch.zeros(2, 5, 5, 8))
    with pytest.raises(InputError, match="attach"):
        ascend(nn.Linear(1, 1), lambda: None, lr=1)


def test_reverse_gradient_preserves_value_and_negates_gradient():
    x = torch.tensor([0.3, -7.0], requires_grad=True)
    y = reverse_gradient(x, 5)
    y.sum().backward()
    assert torch.equal(y, x)
    assert x.grad.tolist() == [-5, -5]
