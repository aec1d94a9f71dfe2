import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import advstyle
from advstyle.devices import DeviceContext
from advstyle.placement import attached_layers
from advstyle.settings import resolve_settings
from advstyle.tasks.base import create_task
from advstyle.training.builder import build_objective
from advstyle.training.loader import LoadedBatch
from advstyle.training.step import TrainStep
from tests.tiny import TINY

STYLES = ("jitter", "convolution", "edges", "tone", "fourier", "clutter")


def augment_with_styles(images, *enabled_styles):
    settings = resolve_settings(
        **TINY, method="none", objective="views", objective_options={s: s in enabled_styles for s in STYLES}
    )
    return build_objective(create_task(settings, "ab"), "random").augment_images(images)


@pytest.mark.parametrize("style", STYLES)
def test_style_changes_images_within_unit_range(style):
    images = torch.rand(12, 3, 20, 31)
    images[0] = 0  # a blank image has no contrast to divide by
    out = augment_with_styles(images, style)
    assert not torch.allclose(out, images)
    assert 0 <= out.min() <= out.max() <= 1


def test_views_without_styles_equal_input():
    images = torch.rand(2, 3, 8, 8)
    assert torch.equal(augment_with_styles(images), images)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["advstyle", "dsu", "mixstyle", "efdmix"])
def test_dinov2_finetune_has_zero_head_and_unperturbed_clean_images(method):
    settings = resolve_settings(
        objective="views", image_size=28, method=method, method_options="p=1", precision="float32"
    )
    objective = build_objective(create_task(settings, "ab"), "random")
    changed = []
    first = next(iter(attached_layers(objective.model).values()))
    first.register_forward_hook(lambda _, inputs, output: changed.append((inputs[0] != output).flatten(1).any(1)))
    loaded = LoadedBatch(torch.randint(256, (6, 28, 28, 3), dtype=torch.uint8), torch.arange(6) % 2, torch.zeros(6))
    loss = TrainStep(objective, DeviceContext.create("cpu", "float32"), 1, 1)(0, loaded)
    assert not changed[0][:6].any() and changed[0][6:].any()
    assert loss.item() == pytest.approx(np.log(2))


def test_crossdomain_partners_differ_in_domain_across_views():
    settings = resolve_settings(**TINY, objective="views", method="mixstyle", method_options="p=1,mix=crossdomain")
    objective = build_objective(create_task(settings, "ab"), "random")
    domains = torch.arange(8) % 2
    batches = []
    objective.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    loaded = LoadedBatch(torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8), domains, domains)
    TrainStep(objective, DeviceContext.create("cpu", "float32"), 1, 1)(0, loaded)
    partners, _ = next(iter(attached_layers(objective.model).values())).sample_partners(16, torch.device("cpu"))
    true_domains = batches[0].targets  # the same as the domains, here
    assert (true_domains[partners] != true_domains).all()


@pytest.mark.slow
def test_finetune_learns_label_defined_only_by_color(tmp_path):
    rng = np.random.default_rng(0)
    for domain, light in (("sun", 1.0), ("shade", 0.7)):
        for label, color in (("ripe", (200, 50, 40)), ("unripe", (70, 115, 40))):  # equally bright
            (directory := tmp_path / "fruit" / domain / label).mkdir(parents=True)
            for index in range(40):
                image = Image.fromarray(rng.integers(90, 160, (32, 32, 3), np.uint8))
                (x, y) = rng.integers(4, 14, 2)
                ImageDraw.Draw(image).ellipse((x, y, x + 14, y + 14), tuple(map(int, color + rng.normal(0, 12, 3))))
                Image.fromarray((np.array(image) * light).astype(np.uint8)).save(directory / f"{index}.png")
    settings = {**TINY, "recipe": "default", "steps": 300, "lr": 0.003}
    result = advstyle.train(tmp_path / "fruit", "sun", out=tmp_path / "run", **settings)
    assert result["source_val"] == 100
    assert result["accuracy"]["shade"] > 95
