import copy

import pytest
import timm
import torch
from torch import nn

import advstyle
from advstyle.adaptation.activations import get_leaf_layers, record_activations
from advstyle.adaptation.fitting import sample_by_hash
from advstyle.adaptation.head import compute_balancing_weights, fit_head
from advstyle.adaptation.statistics import get_head_parameters

PATTERNS = torch.randn(3, 3, 1, 1, generator=torch.Generator().manual_seed(1))


def make_images(labels, shift=0.0):
    """`shift` moves every image towards the pattern of class 0."""
    noise = torch.randn(len(labels), 3, 4, 4) * 0.3
    return PATTERNS[labels] + noise + shift * (PATTERNS[0] - PATTERNS.mean(0))


def train_classifier(norm=nn.Identity, bias=True):
    model = nn.Sequential(nn.Conv2d(3, 12, 1), norm(12), nn.Flatten(), nn.Dropout(0.1), nn.Linear(192, 3, bias=bias))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    labels = torch.arange(60) % 3
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(make_images(labels)), labels).backward()
        optimizer.step()
    return model


def compute_accuracy(model, shift):
    labels = torch.arange(300) % 3
    return (copy.deepcopy(model).eval()(make_images(labels, shift)).argmax(1) == labels).float().mean()


EVEN_LABELS = torch.arange(90) % 3


@pytest.mark.parametrize("options", [{}, {"norm": nn.BatchNorm2d}, {"bias": False}], ids=str)
def test_align_restores_accuracy_under_shift(options):
    model = train_classifier(**options)
    source = zip(make_images(EVEN_LABELS).split(16), EVEN_LABELS.split(16), strict=True)
    keys = list(model.state_dict())
    assert compute_accuracy(model, 4) < 0.5
    assert advstyle.align(model, source, iter(make_images(EVEN_LABELS, 4).split(7))) is model
    assert compute_accuracy(model, 4) > 0.95
    assert list(model.state_dict()) == keys
    assert all(module.training and not module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    "labels", [EVEN_LABELS * 0, (torch.arange(100) < 5).long(), EVEN_LABELS[:8]], ids=["one", "95:5", "8"]
)
def test_align_refusal_preserves_state_dict(labels):
    model = train_classifier(nn.BatchNorm2d)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(advstyle.RefusedError):
        advstyle.align(model, [{"pixel_values": make_images(EVEN_LABELS)}], [make_images(labels, 4)])
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_align_rejects_invalid_model_or_batches():
    batch = [make_images(EVEN_LABELS)]
    for model, source, target, message in [
        (nn.Conv2d(3, 5, 1), batch, batch, "adapts classifiers"),
        (nn.ReLU(), batch, batch, "Linear"),
        (train_classifier(), ["a path"], batch, "`source` batch must be"),
        (train_classifier(), batch, [], "`target` must contain images"),
    ]:
        with pytest.raises(advstyle.InputError, match=message):
            advstyle.align(model, source, target)


def test_balancing_weights_equalize_class_totals():
    labels = torch.tensor([0] * 70 + [1] * 20 + [2] * 10)
    logits = 5 * torch.eye(3)[labels] + 0.3 * torch.randn(100, 3) + torch.tensor([0, 9, 0])
    sample_weights = compute_balancing_weights(logits, torch.full((100,), -1))
    assert torch.bincount(labels, sample_weights) == pytest.approx([1 / 3] * 3, abs=0.1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"img_size": 32}),
        ("test_convnext", {}),
        ("test_efficientnet", {}),
        ("deit_tiny_distilled_patch16_224", {"img_size": 32, "depth": 1}),
        ("swinv2_tiny_window8_256", {"img_size": 32, "depths": (1, 1), "num_heads": (3, 3), "window_size": 4}),
    ],
)
def test_fit_head_centers_logits_of_timm_models(name, options):
    model = timm.create_model(name, num_classes=3, **options).eval()
    batch = torch.randn(9, 3, 32, 32) + 3
    classifiers = model.get_classifier()
    heads = get_leaf_layers(nn.ModuleList(classifiers) if isinstance(classifiers, tuple) else classifiers)
    features = record_activations(model, heads, 9, lambda: model(batch))["content"]
    weight, bias = get_head_parameters(heads)
    before = model(batch).detach()
    assert torch.allclose(features @ weight + bias, before - before.mean(1, keepdim=True), atol=1e-4)
    with torch.no_grad():
        heads[0].bias[0] += 50
    fit_head(heads, features, torch.full((9,), -1), balanced=True)
    assert model(batch).detach().mean(0).std() < 0.01


def test_sample_by_hash_returns_lowest_distinct_keys():
    assert sample_by_hash([(bytes([key]), key) for key in (5, 1, 9, 1, 3, 5, 0)], 3) == [0, 1, 3]
