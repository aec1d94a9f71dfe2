"""Prediction through ONNX Runtime, which must say what PyTorch says."""

import json
import shutil
import subprocess
import sys

import pytest

import advstyle
from advstyle.inference.onnx_export import write_graph
from advstyle.inference.onnx_runtime import load_graph
from advstyle.runs import formats
from tests.tiny import TINY, to_flags

pytestmark = pytest.mark.slow

CPU = {"device": "cpu", "precision": "float32"}


def predict_rows(run, images, **options):
    return list(advstyle.predict(run, images, probabilities=True, **CPU, **options))


def assert_same_rows(rows, expected):
    assert len(rows) == len(expected) > 0
    for row, other in zip(rows, expected, strict=True):
        assert list(row) == list(other) and row == pytest.approx(other, abs=1e-5)


@pytest.fixture(scope="module")
def traced(shapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("traced") / "run"
    advstyle.train(shapes, "day", out=run, **{**TINY, "steps": 60}, recall="disc=0.5")
    (run / formats.GRAPH_FILE).unlink()
    expected = predict_rows(run, shapes / "dusk")
    write_graph(run)
    return run, expected


def test_graph_matches_pytorch_and_has_no_weights_or_paths(shapes, traced):
    run, expected = traced
    assert load_graph(run, 1, "auto", "auto") and load_graph(run, 10**9, **CPU)
    assert_same_rows(predict_rows(run, shapes / "dusk"), expected)
    stored = (run / formats.GRAPH_FILE).read_bytes()
    assert len(stored) < (run / formats.MODEL_FILE).stat().st_size / 20 and b".py" not in stored


def test_predict_with_graph_does_not_import_torch(shapes, tmp_path):
    settings = to_flags({**TINY, "backbone": "test_vit", "steps": 1})
    command = [sys.executable, "-m", "advstyle", "train", shapes, "--source=day", "--out", tmp_path, *settings]
    subprocess.run(command, check=True, capture_output=True)
    code = "import advstyle, sys; print(len(list(advstyle.predict(*sys.argv[1:]))), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path, shapes / "fog"]).split() == [b"36", b"False"]


@pytest.mark.parametrize(("device", "precision"), [("cuda", "auto"), ("cpu", "bfloat16")])
def test_graph_is_skipped_for_other_device_or_precision(traced, device, precision):
    assert load_graph(traced[0], 1, device, precision) is None


def test_damaged_graph_falls_back_and_damaged_weights_raise(shapes, traced, tmp_path):
    run = shutil.copytree(traced[0], tmp_path / "run")

    def corrupt_file(name):
        content = (run / name).read_bytes()
        (run / name).write_bytes(content[:-600] + bytes(500) + content[-100:])

    corrupt_file(formats.GRAPH_FILE)
    assert load_graph(run, 1, **CPU) is None
    assert_same_rows(predict_rows(run, shapes / "dusk"), traced[1])
    shutil.copy(traced[0] / formats.GRAPH_FILE, run)
    corrupt_file(formats.MODEL_FILE)
    with pytest.raises(advstyle.InputError, match="damaged"):
        predict_rows(run, shapes / "dusk")


@pytest.mark.parametrize(
    "change", [{"classes": [1, 2, 3]}, {"preprocessing": {"size": [32, 32], "mean": [0] * 3, "std": [1] * 3}}]
)
def test_graph_is_skipped_if_metadata_changed(traced, tmp_path, change):
    run = shutil.copytree(traced[0], tmp_path / "run")
    metadata = json.loads((run / formats.METADATA_FILE).read_text())
    (run / formats.METADATA_FILE).write_text(json.dumps(metadata | change))
    assert load_graph(run, 1, **CPU) is None


def test_adapted_run_uses_its_own_weights(shapes, traced, tmp_path):
    advstyle.adapt(traced[0], shapes / "dusk", labelled=shapes / "dusk", out=(run := tmp_path / "run"), **CPU)
    assert load_graph(run, 1, **CPU)
    rows = predict_rows(run, shapes / "dusk")
    (run / formats.GRAPH_FILE).unlink()
    assert_same_rows(rows, predict_rows(run, shapes / "dusk"))
    assert [row["disc"] for row in rows] != pytest.approx([row["disc"] for row in traced[1]], abs=1e-3)
