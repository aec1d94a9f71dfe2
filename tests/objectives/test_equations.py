"""JiGen and FACT against float64 transcriptions of what their authors' code computes."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from advstyle.settings import resolve_settings
from tests.objectives.test_objectives import create_objective, make_batch


def compute_loss_and_inputs(objective, batch):
    """The loss, and the images from 0 to 1 that the network got."""
    captured_inputs = []
    with objective.normalise.register_forward_pre_hook(lambda _, args: captured_inputs.append(args[0])):
        loss = objective(batch)
    [images] = captured_inputs
    return loss, images


def perturb_parameters(module):
    """Add noise to the weights. The outputs of a newly initialized network are too similar to reveal a wrong term."""
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return module


def assert_same_loss(loss, objective, expected_value, reference):
    loss.backward()
    expected_value.backward()
    actual, expected = (
        torch.cat([p.grad.flatten() for p in module.parameters() if p.requires_grad])
        for module in (objective, reference)
    )
    assert loss.item() == pytest.approx(expected_value.item(), rel=1e-4)
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def split_tiles(images):
    side = images.shape[2] // 3
    return F.unfold(images, side, stride=side).mT.unflatten(2, (3, -1))  # (B, 9, colours, pixels)


def infer_permutations(objective, images, shuffled):
    """Each image's puzzle label, and a mask of its grayscale tiles, inferred from the pixels."""
    before = split_tiles(images)
    after = split_tiles(shuffled)
    luma = torch.tensor([0.299, 0.587, 0.114])
    orders = torch.cdist(luma @ after, luma @ before).argmin(2)
    moved = before[torch.arange(len(images))[:, None], orders]
    is_gray = (after == after[:, :, :1]).all((2, 3))
    torch.testing.assert_close(after, torch.where(is_gray[..., None, None], (luma @ moved)[:, :, None], moved))
    matches = (orders[:, None] == objective.permutations).all(2)
    assert (matches.sum(1) == 1).all()
    return matches.int().argmax(1), is_gray


def test_jigen_shuffle_and_grayscale_rates_are_one_tenth():
    objective = create_objective("jigen", method="none")
    images = torch.rand(4000, 3, 9, 9)
    with torch.no_grad():
        _, shuffled = compute_loss_and_inputs(
            objective, make_batch()._replace(images=images, targets=torch.arange(4000) % 3)
        )
    labels, is_gray = infer_permutations(objective, images, shuffled)
    assert (labels == 0).float().mean() == pytest.approx(0.9 + 0.1 / 31, abs=0.015)
    assert labels.unique().tolist() == list(range(31))
    assert is_gray.float().mean() == pytest.approx(0.1, abs=0.01)
    assert is_gray.any(1).float().mean() == pytest.approx(1 - 0.9**9, abs=0.03)  # each tile by itself


def test_jigen_loss_matches_reference():
    objective = perturb_parameters(create_objective("jigen", method="none", objective_options="whole=0.4"))
    batch = make_batch()
    reference = copy.deepcopy(objective).double()
    loss, shuffled = compute_loss_and_inputs(objective, batch)
    labels, _ = infer_permutations(objective, batch.images, shuffled)
    assert 0 < labels.count_nonzero() < len(labels)
    pooled = reference.model.forward_features(reference.normalise(shuffled).double()).mean((2, 3))
    expected_value = F.cross_entropy(reference.model.fc(pooled), batch.targets)
    assert_same_loss(
        loss, objective, expected_value + 0.7 * F.cross_entropy(reference.puzzle_head(pooled), labels), reference
    )


@pytest.mark.parametrize("size", [(32, 32), (31, 33)])
def test_fact_mixes_amplitudes_symmetrically_per_pair(size):
    objective = create_objective("fact", method="none")
    images = torch.randint(256, (8, 3, *size)) / 255
    images[4:] = images[4:] ** 3
    batch = make_batch()._replace(images=images)
    torch.manual_seed(1)
    _, inputs = compute_loss_and_inputs(objective, batch)
    torch.manual_seed(1)
    weights = torch.rand(4).tolist()
    spectra = np.fft.fft2(images.double().numpy() * 255)
    assert torch.equal(inputs[:8], images)
    for first, weight in enumerate(weights):
        for index, other in ((first, 7 - first), (7 - first, first)):
            amplitude = (1 - weight) * abs(spectra[index]) + weight * abs(spectra[other])
            expected_value = (
                np.fft.ifft2(amplitude * np.exp(1j * np.angle(spectra[index]))).real.clip(0, 255).astype(np.uint8)
            )
            error = abs(inputs[8 + index].numpy() * 255 - expected_value)
            assert error.max() < 1.01 and (error > 0.01).mean() < 0.01  # float32 may fall across a whole level


@pytest.mark.parametrize("epoch", [0, 2, 4, 5, 49])
def test_fact_loss_matches_reference(epoch):
    objective = perturb_parameters(create_objective("fact", method="none")).train()
    batch = make_batch(progress=epoch / 50)
    reference = copy.deepcopy(objective).double()
    loss, inputs = compute_loss_and_inputs(objective, batch)
    inputs = reference.normalise(inputs).double()
    original, mixed = reference.model.train()(inputs).chunk(2)
    with torch.no_grad():
        teacher_original, teacher_mixed = reference.teacher.train()(inputs).chunk(2)

    def compute_kl(teacher, student):
        return F.kl_div((student / 10).log_softmax(1), (teacher / 10).softmax(1), reduction="batchmean")

    weight = 2 * math.exp(-5 * (1 - min(epoch, 5) / 5) ** 2)
    consistency = weight * (compute_kl(teacher_original, mixed) + compute_kl(teacher_mixed, original))
    expected_value = (
        F.cross_entropy(original, batch.targets) / 2 + F.cross_entropy(mixed, batch.targets) / 2 + consistency
    )
    assert consistency > 2e-4 * expected_value  # or the comparison would not see it
    assert_same_loss(loss, objective, expected_value, reference)


@pytest.mark.parametrize("step", [0, 9, 5000])
def test_fact_teacher_averages_parameters_but_not_buffers(step):
    objective = perturb_parameters(create_objective("fact", method="none"))
    objective(make_batch())
    before = copy.deepcopy(objective.teacher)
    momentum = min(1 - 1 / (step + 1), 0.9995)
    with torch.no_grad():
        objective.after_step(make_batch(float(step)))
    pairs = zip(before.parameters(), objective.model.parameters(), strict=True)
    expected_value = [momentum * old + (1 - momentum) * new for old, new in pairs]
    torch.testing.assert_close(list(objective.teacher.parameters()), expected_value, rtol=0, atol=1e-6)
    torch.testing.assert_close(list(objective.teacher.buffers()), list(before.buffers()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("objective", "overrides"),
    [
        ("jigen", {"image_size": (222, 222), "batch_size": 128, "epochs": 30, "optimizer": "sgd"}),
        # 16 pairs are 32 images, so an epoch in which each image leads a pair is two passes over the data.
        ("fact", {"image_size": (224, 224), "batch_size": 2 * 16, "epochs": 2 * 50, "optimizer": "nesterov"}),
    ],
)
def test_paper_recipe_uses_published_settings(objective, overrides):
    expected = {
        "lr": 0.001,
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "schedule": "drop",
        "augment": "crop-jitter",
        **overrides,
    }
    settings = resolve_settings(recipe="paper", objective=objective)
    assert {name: getattr(settings, name) for name in expected} == expected
