import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import advstyle
from advstyle import InputError
from advstyle.settings import resolve_settings
from advstyle.tasks.base import create_task
from advstyle.tasks.segmentation import prediction
from advstyle.tasks.segmentation.models import resize_logits
from tests.tasks.synthetic import CLASSES, SEGMENTATION, make_scene, save

CPU = {"device": "cpu", "precision": "float32"}


def test_training_exceeds_constant_baseline(segmentation_run):
    result = segmentation_run[1]
    assert result["metric"] == "mIoU" and result["classes"] == CLASSES
    assert min(result["source_val"], result["accuracy"]["dusk"]) > 50  # one class for every pixel scores about 20
    assert result["sites"] == [f"backbone.{n}" for n in ("conv1", "maxpool", "layer1", "layer2", "layer3", "layer4")]


def test_predicted_masks_match_stored_scores(scenes, segmentation_run, tmp_path):
    run, result = segmentation_run
    predicted = []
    ground_truth = []
    for row in advstyle.predict(run, scenes / "dusk/images", out=tmp_path, **CPU):
        mask, labels = (np.array(Image.open(path)) for path in (row["mask"], scenes / "dusk/masks" / row["path"].name))
        predicted += mask[labels != 255].tolist()
        ground_truth += labels[labels != 255].tolist()
    expected = 100 * jaccard_score(ground_truth, predicted, average=None)
    score = result["scores"]["targets"]["dusk"]
    assert score["iou"] == pytest.approx(dict(zip(CLASSES, expected, strict=True)))
    assert (score["value"], score["count"]) == pytest.approx((expected.mean(), 30))
    assert advstyle.evaluate(run, scenes, domain="dusk", **CPU)["scores"]["dusk"] == score


@pytest.mark.slow
def test_predict_overwrites_only_predicted_masks(scenes, segmentation_run, tmp_path):
    run = segmentation_run[0]
    data = shutil.copytree(scenes / "dusk", tmp_path / "dusk")
    for _ in range(2):
        assert len(list(advstyle.predict(run, data / "images", out=tmp_path / "out", **CPU))) == 30
    for out, message in (
        (data / "masks", "Cannot overwrite"),
        (data / "images/new", "inside the input"),
        (None, "as `out`"),
    ):
        with pytest.raises(InputError, match=message):
            advstyle.predict(run, data / "images", out=out)
    for mask in sorted((data / "masks").iterdir()):
        mask.rename(mask.with_stem(f"{mask.stem}_segmentation"))
    with pytest.raises(InputError, match="not predictions"):
        advstyle.predict(run, data / "images", out=data / "masks")
    shutil.copy(data / "images/0.png", data / "images/0.bmp")
    with pytest.raises(InputError, match="among the images"):
        advstyle.predict(run, data / "images/0.bmp", out=data / "images")
    with pytest.raises(InputError, match="would both be"):
        advstyle.predict(run, data / "images", out=tmp_path / "out")


def test_evaluate_matches_classes_by_name(scenes, segmentation_run, tmp_path):
    run, result = segmentation_run
    data = shutil.copytree(scenes / "dusk", tmp_path / "dusk")
    for path in (data / "masks").iterdir():
        save(path, 255 - np.array(Image.open(path)))
    (data / "classes.csv").write_text("value,name\n255,ground\n254,leaf\n253,brick\n0,void\n")
    assert advstyle.evaluate(run, data, **CPU)["accuracy"] == result["accuracy"]
    for text, message in (("254,leaf\n253,slate", "class 'slate'"), ("254,leaf", "no class")):
        (data / "classes.csv").write_text(f"value,name\n255,ground\n0,void\n{text}")
        with pytest.raises(InputError, match=message):
            advstyle.evaluate(run, data, **CPU)


def test_invalid_masks_are_reported_before_training(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    rng = np.random.default_rng(0)
    save(data / "day/masks/0.png", make_scene(rng, (20, 24))[1])
    save(data / "day/masks/2.png", np.full((40, 48), 7, np.uint8))
    save(data / "dusk/masks/0.png", make_scene(rng)[0])
    save(data / "dusk/masks/2.png", make_scene(rng)[1], format="JPEG")
    report = advstyle.check(data, task="segmentation")
    with pytest.raises(InputError) as error:
        advstyle.train(data, "day", out=tmp_path / "run", **SEGMENTATION)
    cases = ("day/images/0.png: 24 × 20, for an image of 48 × 40", "day/images/2.png: 7", "as a photo does", "JPEG")
    assert not report.ok and all(case in str(report) and case in str(error.value) for case in cases)


def test_absent_classes_have_no_iou_and_pooling_adds_counts():
    task = create_task(resolve_settings(**SEGMENTATION), CLASSES)
    sets = ([[1, 0, 0], [2, 1, 0]], [[8, 3, 0], [8, 3, 0]])
    scores = [task.compute_score(np.array([counts]), None, None) for counts in sets]
    assert scores[0]["iou"] == {"ground": 50, "leaf": 0, "brick": None} and scores[0]["value"] == 25
    assert task.pool_scores(scores) == pytest.approx((90 + 75) / 2)
    assert task.loss(torch.randn(2, 3, 4, 4), torch.full((2, 4, 4), 255, dtype=torch.uint8)) == 0


def test_chunked_label_mask_equals_argmax(monkeypatch):
    logits = torch.randn(7, 5, 6)
    monkeypatch.setattr(prediction, "_MAX_CHUNK_ELEMENTS", 2 * 20 * 30)
    assert (
        prediction.compute_label_mask(logits, (20, 30)) == resize_logits(logits[None], (20, 30))[0].argmax(0).numpy()
    ).all()


@pytest.mark.slow
def test_compare_shows_classes_and_overlays(scenes, tmp_path):
    report = advstyle.compare(scenes, out=tmp_path, sources="day", seeds=1, **{**SEGMENTATION, "steps": 2})
    page = report.page.read_text(encoding="utf-8")
    assert not report.failures and len(report.results.runs) == 3
    assert "IoU (%) by class, day → dusk" in page and "image, labels, prediction" in page
