import shutil

import numpy as np
import pytest
from PIL import Image

import advstyle
from advstyle import InputError
from advstyle.data.catalog import Catalog, Files
from advstyle.data.corruptions import CORRUPTIONS
from advstyle.data.decode import decode_to_array
from advstyle.data_pipeline import load_catalog
from advstyle.datasets.classification_benchmarks import is_imagenet_c
from advstyle.inference import evaluation
from advstyle.metrics.accuracy import ALEXNET_ERROR, compute_corruption_errors
from advstyle.reporting.scores import build_evaluation_tables


@pytest.fixture
def cifar(shapes, tmp_path):
    """`dusk` and `fog` in CIFAR-C's layout, under two corruptions' names."""
    for domain, name in (("dusk", "snow"), ("fog", "fog")):
        np.save(tmp_path / f"{name}.npy", [np.array(Image.open(p)) for p in sorted(shapes.glob(f"{domain}/*/*"))])
    np.save(tmp_path / "labels.npy", np.repeat(np.arange(3, dtype=np.uint8), 12))
    return tmp_path


def test_cifar_c_pixels_and_class_order_are_exact(run, shapes, cifar):
    picked = (decode_to_array(source, None) for source in load_catalog(cifar).iter_sources(np.array([5, 36 + 7])))
    np.testing.assert_array_equal(list(picked), [np.load(cifar / "snow.npy")[5], np.load(cifar / "fog.npy")[7]])
    result, plain = advstyle.evaluate(run, cifar), advstyle.evaluate(run, shapes)["scores"]
    assert result["scores"] == {"snow": plain["dusk"], "fog": plain["fog"]}
    assert "mce" not in result and "alphabetical" in result["warnings"][0]


@pytest.mark.parametrize("labels", [None, np.arange(5), np.array([{}] * 36)])
def test_cifar_c_with_invalid_labels_is_rejected(cifar, labels):
    (cifar / "labels.npy").unlink()
    if labels is not None:
        np.save(cifar / "labels.npy", labels)
    with pytest.raises(InputError, match=r"labels\.npy"):
        load_catalog(cifar)


@pytest.mark.parametrize("archive", ["", "weather"])
def test_imagenet_c_has_one_domain_per_corruption(shapes, tmp_path, archive):
    for name in ("snow/1", "snow/2", "fog/1"):
        shutil.copytree(shapes / "dusk", tmp_path / archive / name)
    catalog = load_catalog(tmp_path)
    assert (catalog.domain_names, catalog.classes) == (["fog", "snow"], ["bar", "disc", "post"])
    assert catalog.count_labels().tolist() == [[12] * 3, [24] * 3] and not is_imagenet_c(catalog)


def test_user_data_is_not_detected_as_imagenet_c(shapes, tmp_path):
    for name in ("fog/1", "fog/2", "clear/1", "clear/2"):
        shutil.copytree(shapes / "day/bar", tmp_path / name)
    assert load_catalog(tmp_path).domain_names == ["clear", "fog"]


def test_corruption_errors_require_complete_imagenet_c():
    parts = [(name, level, f"n{label:08}") for name in CORRUPTIONS for level in "12345" for label in range(1000)]
    names, (domains, _, labels) = ["/".join([*part, "a.JPEG"]) for part in parts], zip(*parts, strict=True)
    catalog = Catalog.build("c", names, Files(names), labels=labels, domains=domains)
    assert is_imagenet_c(catalog)
    assert not is_imagenet_c(catalog.select(np.arange(1000, len(catalog))))  # a severity is missing
    assert not is_imagenet_c(catalog.select(np.flatnonzero(catalog.label < 200)))


def test_alexnet_errors_normalize_to_100():
    alexnet = {name: 100 * (1 - error) for name, error in ALEXNET_ERROR.items()}
    assert compute_corruption_errors({**alexnet, "spatter": 0}) == pytest.approx(dict.fromkeys(CORRUPTIONS, 100))
    assert compute_corruption_errors({"fog": 50}) == {}


def test_evaluate_reports_mce_for_imagenet_c(run, shapes, tmp_path, monkeypatch):
    for name in CORRUPTIONS:
        shutil.copytree(shapes / "fog", tmp_path / name / "1", ignore=shutil.ignore_patterns("[1-9]*.png"))
    monkeypatch.setattr(evaluation, "is_imagenet_c", lambda catalog: True)
    result = advstyle.evaluate(run, tmp_path)
    assert result["mce"] == pytest.approx(np.mean([(100 - result["mean"]) / e for e in ALEXNET_ERROR.values()]))
    assert list(filter(None, build_evaluation_tables(result)[0].lines[-1])) == ["mCE", f"{result['mce']:.1f}"]
