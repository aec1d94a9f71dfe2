import shutil
import sys

import joblib
import numpy as np
import pytest
import sklearn.utils.parallel  # noqa: F401  (subclasses joblib.Parallel, so it must load before the patch)

import advstyle
from advstyle import InputError
from advstyle.data import corruptions
from advstyle.reporting.scores import build_evaluation_tables
from advstyle.runs.formats import read_samples
from tests.tiny import TINY

pytestmark = pytest.mark.slow

pytest.importorskip("imagecorruptions", exc_type=ImportError)


@pytest.fixture(autouse=True)
def disable_workers(monkeypatch):
    """Avoid the start-up of worker processes. tests/data/test_corruptions.py has real ones."""
    monkeypatch.setattr(joblib, "Parallel", lambda *arguments, original=joblib.Parallel: original(1))


def test_single_domain_run_scores_corruptions_as_targets(shapes, tmp_path, monkeypatch):
    settings = {**TINY, "corruptions": True}
    result = advstyle.train(shapes / "day", out=tmp_path / "run", **settings)
    assert tuple(result["accuracy"]) == corruptions.CORRUPTIONS
    for score in result["scores"]["targets"].values():
        assert score["count"] == 3 * 5 and score["value"] == pytest.approx(np.mean(score["severities"]))
    assert read_samples(tmp_path / "run")["snow"]

    monkeypatch.setattr(corruptions, "corrupt_image", None)  # from here on, the cache must serve
    assert advstyle.train(shapes / "day", out=tmp_path / "other", **settings, seed=1)["target_pooled"] is not None
    again = advstyle.evaluate(tmp_path / "run", shapes / "day", corruptions=True, precision="float32")
    assert again["scores"] == result["scores"]["targets"] and again["clean"] == result["source_val"]
    assert again["warnings"] == ["Left out 33 images that the run trained on."]
    assert "mce" not in again and "severity 5" in build_evaluation_tables(again)[0].header


def test_sample_is_reported_and_independent_of_block_size(run, shapes, monkeypatch):
    result = advstyle.evaluate(run, shapes, domain="dusk", corruptions=True, limit=3)
    assert "3 of 36 images" in result["warnings"][0]
    monkeypatch.setattr(corruptions, "BLOCK_SIZE", 2)
    assert advstyle.evaluate(run, shapes, domain="dusk", corruptions=True, limit=3) == result


def test_invalid_corruption_settings_fail_before_training(shapes, tmp_path):
    with pytest.raises(InputError, match="at least 32"):
        advstyle.train(shapes, "day", out=tmp_path / "run", **{**TINY, "image_size": 16}, corruptions=True)
    single = shutil.copytree(shapes / "day", tmp_path / "single", ignore=shutil.ignore_patterns("[1-9]*.png"))
    with pytest.raises(InputError, match="held-out"):
        advstyle.train(single, out=tmp_path / "run", **TINY, corruptions=True)
    assert not (tmp_path / "run/run.json").exists()


def test_only_corruptions_require_library(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    assert advstyle.train(shapes, "day", out=tmp_path / "run", **TINY)["accuracy"].keys() == {"dusk", "fog"}
    with pytest.raises(InputError, match="pip install imagecorruptions"):
        advstyle.evaluate(tmp_path / "run", shapes, corruptions=True)
