"""`format-2` holds a run and its predictions as commit 1b5b68d wrote them, for the images in `format-1`."""

import csv
import sys
from pathlib import Path

import pytest

import advstyle
from advstyle.runs.formats import read_result

STORED = Path(__file__).with_name("format-2")
IMAGES = Path(__file__).with_name("format-1") / "images"


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_format_2_run_gives_stored_predictions(backend, monkeypatch):
    if backend == "torch":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    else:
        pytest.importorskip("onnxruntime")
    with (STORED / "predictions.csv").open() as file:
        expected = list(csv.DictReader(file))
    actual = list(advstyle.predict(STORED / "run", IMAGES, device="cpu", precision="float32"))
    assert [row["label"] for row in actual] == [row["label"] for row in expected]
    expected_probabilities = [float(row["probability"]) for row in expected]
    assert [row["probability"] for row in actual] == pytest.approx(expected_probabilities, abs=1e-4)


def test_format_2_run_recognizes_training_images():
    assert read_result(STORED / "run")["format_version"] == 2
    assert advstyle.evaluate(STORED / "run", IMAGES)["trained_on"] == {"day": 3}
