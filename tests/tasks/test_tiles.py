"""Segmentation at the images' own sizes."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import advstyle
from advstyle import InputError
from advstyle.data.scan import scan_catalog
from advstyle.data.store import RaggedArray
from advstyle.data_pipeline import load_catalog
from advstyle.devices import DeviceContext
from advstyle.inference.loading import load_run
from advstyle.inference.predictor import TiledPredictor
from advstyle.models.preprocessing import Preprocessing
from advstyle.runs.weights import save_tensors
from advstyle.settings import resolve_settings
from advstyle.tasks.base import create_task
from advstyle.tasks.segmentation.masks import CropSampler, choose_scale, compute_mean_widths
from advstyle.tasks.segmentation.models import compute_dice_loss
from advstyle.tasks.segmentation.prediction import compute_label_mask
from advstyle.training.builder import build_objective
from advstyle.training.warm_start import WarmStart
from tests.tasks.synthetic import save

pytestmark = pytest.mark.slow

CPU = {"device": "cpu", "precision": "float32"}
TILED = {"task": "segmentation", "backbone": "test_vit", "weights": "random", "image_size": 32, **CPU}


def make_line_image(rng, size, width=2):
    mask = np.zeros(size, np.uint8)
    for top in rng.integers(size[0] - width, size=1 + size[0] // 60):
        mask[top : top + width] = 1
    return (200 - 150 * mask[..., None] + rng.normal(0, 5, (*size, 3))).clip(0, 255).astype(np.uint8), mask


def write_lines(directory, sizes, width=2):
    rng = np.random.default_rng(0)
    for number, size in enumerate(sizes):
        for subdirectory, pixels in zip(("images", "masks"), make_line_image(rng, size, width), strict=True):
            save(directory / subdirectory / f"{number}.png", pixels)
    return directory


@pytest.fixture(scope="module")
def tiled_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiles")
    write_lines(root / "data/near", [(40, 56), (60, 33)] * 6)
    write_lines(root / "data/far", [(130, 90), (32, 200), (24, 30)])
    return root, advstyle.train(root / "data", "near", out=root / "run", **TILED, steps=100, lr=0.003)


def test_tiled_prediction_preserves_thin_lines(tiled_run, tmp_path):
    root, result = tiled_run
    intersection = union = 0
    for row in advstyle.predict(root / "run", root / "data/far/images", out=tmp_path, **CPU):
        predicted, expected = (
            np.array(Image.open(path)) for path in (row["mask"], root / "data/far/masks" / row["path"].name)
        )
        intersection = intersection + (predicted & expected).sum()
        union = union + (predicted | expected).sum()
    score = result["scores"]["targets"]["far"]
    assert score["iou"]["1"] == pytest.approx(100 * intersection / union) and intersection / union > 0.7
    assert advstyle.evaluate(root / "run", root / "data", domain="far", **CPU)["scores"]["far"] == score


def test_drift_and_export_support_tiled_run(tiled_run, tmp_path):
    root, _ = tiled_run
    assert advstyle.drift(root / "run", root / "data/far/images", **CPU)["images"] == 3
    assert load_run(root / "run").preprocessing.scale == 1
    assert advstyle.export(root / "run", out=tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("size", [(16, 24), (17, 25), (100, 31), (45, 170)])
def test_tiles_cover_every_pixel_at_correct_offset(size):
    preprocessing = Preprocessing((16, 24), (0.0,) * 3, (1.0,) * 3, scale=1)
    predictor = TiledPredictor(
        nn.Identity(), create_task(resolve_settings(**TILED), "rgb"), preprocessing, DeviceContext.create(**CPU)
    )
    predictor.batch_size = 3
    rng = np.random.default_rng(0)
    expected = rng.integers(3, size=size)
    assert np.array_equal(predictor(np.eye(3, dtype=np.uint8)[expected][None] * 255)[0], expected)


def test_classes_are_resized_without_blending():
    labels = torch.tensor([[0, 9], [0, 9]], dtype=torch.uint8)
    assert compute_label_mask(labels, (3, 6)).tolist() == [[0, 0, 0, 9, 9, 9]] * 3


def test_crop_sampler_aligns_masks_and_oversamples_small_class():
    mask = np.zeros((300, 400), np.uint8)
    mask[200:208, 50:58] = 1
    images = RaggedArray("spot", [mask.shape], (3,), lambda: [np.dstack([255 * mask] * 3)])
    crops = CropSampler(images, RaggedArray("its mask", [mask.shape], (), lambda: [mask]), (32, 32))
    pixels, labels = crops(np.zeros(200, int), np.random.default_rng(0))
    assert 0.15 < labels.any((1, 2)).mean() < 0.35  # about 1% of uniformly sampled crops would contain it
    assert ((pixels[..., 0] > 127) != labels).sum() < 0.1 * labels.sum()
    assert np.array_equal(crops(np.zeros(200, int), np.random.default_rng(0))[0], pixels)


@pytest.mark.parametrize(("size", "width", "expected"), [((60, 60), 30, 1), ((640, 50), 2, 1), ((320, 320), 2, 1)])
def test_choose_scale_keeps_small_images_and_thin_classes(tmp_path, size, width, expected):
    catalog = load_catalog(write_lines(tmp_path, [size] * 2, width), "segmentation")
    assert choose_scale(scan_catalog(catalog), np.arange(2), (32, 32))[0] == expected


def test_choose_scale_reduces_images_with_wide_regions(tmp_path):
    mask = np.zeros((640, 800), np.uint8)
    mask[100:400] = 1
    assert compute_mean_widths([mask])[1] == 300
    save(tmp_path / "images/0.png", np.dstack([200 * mask] * 3))
    save(tmp_path / "masks/0.png", mask)
    scale, reason = choose_scale(scan_catalog(load_catalog(tmp_path, "segmentation")), np.arange(1), (32, 32))
    assert scale == 0.1 and "`scale=0.1`" in reason
    assert "scale 0.1, in tiles of 32×32" in str(advstyle.train(tmp_path, dry_run=True, **TILED))
    save(tmp_path / "masks/0.png", 0 * mask)
    assert choose_scale(scan_catalog(load_catalog(tmp_path, "segmentation")), np.arange(1), (32, 32)) == (1, "")


def test_dice_loss_excludes_ignored_pixels_and_absent_classes():
    labels = torch.tensor([[[0, 1], [255, 1]]])
    logits = 50 * torch.eye(3)[torch.tensor([[[0, 1], [1, 0]]])].movedim(-1, 1)
    assert compute_dice_loss(logits, labels).item() == pytest.approx(1 - (3 / 4 + 3 / 4) / 2)


@pytest.mark.parametrize("choice", [{}, {"decoder": "linear"}, {"backbone": "test_resnet"}])
def test_decoder_returns_full_size_logits_and_all_gradients(choice):
    settings = resolve_settings(**TILED | choice | {"method": "advstyle", "image_size": "48x80"})
    model = build_objective(create_task(settings, "abc"), "random").model
    (logits := model(torch.rand(2, 3, 48, 80))).sum().backward()
    assert logits.shape == (2, 3, 48, 80) and all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize("count", [2, 32])
@pytest.mark.parametrize("backbone", ["test_vit", "test_resnet"])
def test_warm_start_restores_decoder(backbone, count, tmp_path, caplog):
    classes = list(map(str, range(count)))
    images = torch.rand(2, 3, 32, 32)
    settings = resolve_settings(**TILED | {"backbone": backbone})
    first = build_objective(create_task(settings, classes), "random").model
    first(images)  # which moves the batch norms' statistics
    save_tensors(file := tmp_path / "model.safetensors", first.state_dict(), classes=classes)
    second = build_objective(create_task(settings, classes[::-1]), str(file), WarmStart(file, classes)).model
    torch.testing.assert_close(second.eval()(images), first.eval()(images).flip(1))
    assert not caplog.records


def test_frozen_blocks_do_not_train():
    model = build_objective(
        create_task(resolve_settings(**TILED, frozen_blocks=4, method="none"), "ab"), "random"
    ).model
    trained = {name.split(".")[2] for name, p in model.named_parameters() if p.requires_grad and "head" not in name}
    assert trained == {"4", "5"} and all(p.requires_grad for p in model.head.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "test_convnext"}, "needs a ResNet or a plain vision transformer"),
        ({"decoder": "unet"}, "Use `decoder='light'` or `decoder='linear'`"),
        ({"tiles": False, "scale": 0.5}, "requires `tiles=True`"),
        ({"frozen_blocks": 7}, "at least that many"),
    ],
)
def test_train_rejects_incompatible_settings(scenes, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        advstyle.train(scenes, "day", out=tmp_path, **TILED | settings)
