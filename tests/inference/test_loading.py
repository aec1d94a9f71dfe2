import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import advstyle
from advstyle import InputError
from advstyle.inference.loading import load_run
from advstyle.inference.predictor import Predictor
from advstyle.placement import attached_layers
from advstyle.runs.formats import read_result

STORED = Path(__file__).with_name("format-1")


def update_metadata(run, **changes):
    plan = json.loads((run / "run.json").read_text())
    for key, value in changes.items():
        plan[key] = {**plan[key], **value} if isinstance(value, dict) else value
    (run / "run.json").write_text(json.dumps(plan))


def test_loaded_run_has_classes_and_preprocessing(run):
    state = torch.get_rng_state()
    trained = load_run(run, "cpu")
    assert trained.task.classes == ["bar", "disc", "post"] and trained.preprocessing.size == (32, 32)
    assert not trained.model.training and not attached_layers(trained.model)
    assert torch.get_rng_state().equal(state)


def test_format_1_run_gives_stored_predictions():
    with (STORED / "predictions.csv").open() as file:
        expected = list(csv.DictReader(file))
    rows = list(advstyle.predict(STORED / "run", STORED / "images", device="cpu", precision="float32"))
    assert [row["label"] for row in rows] == [row["label"] for row in expected]
    assert [row["probability"] for row in rows] == pytest.approx([float(r["probability"]) for r in expected], abs=1e-3)
    assert advstyle.evaluate(STORED / "run", STORED / "images")["trained_on"] == {"day": 3}
    assert read_result(STORED / "run")["format_version"] == 1


def test_loading_ignores_code_and_files_named_by_run(copied_run, tmp_path, monkeypatch):
    (tmp_path / "their_method.py").write_text("Layer = None")
    monkeypatch.syspath_prepend(tmp_path)
    named = {"method": "their_method:Layer", "objective": "their_method:Layer", "weights": "/gone/weights.pth"}
    update_metadata(copied_run, settings=named)
    assert load_run(copied_run).task.settings.method == "their_method:Layer"
    assert "their_method" not in sys.modules


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda run: (run / "run.json").unlink(), "is not a run"),
        (lambda run: (run / "run.json").write_text("{"), "damaged"),
        (lambda run: (run / "model.safetensors").unlink(), "has lost"),
        (lambda run: [(run / name).unlink() for name in ("model.safetensors", "result.json")], "not finished"),
        (lambda run: (run / "model.safetensors").write_bytes(b"cut short"), "Cannot read"),
        (lambda run: update_metadata(run, format_version=99), "newer"),
        (lambda run: update_metadata(run, classes=["a", "b"]), "same run"),
        (lambda run: update_metadata(run, classes="abc"), "damaged"),
        (lambda run: update_metadata(run, settings=[]), "damaged"),
        (lambda run: update_metadata(run, settings={"backbone": "local-dir:somewhere"}), "Unknown backbone"),
        (lambda run: update_metadata(run, preprocessing={"std": [0, 0, 0]}), "damaged"),
    ],
)
def test_unfinished_or_damaged_run_raises(copied_run, harm, message):
    harm(copied_run)
    with pytest.raises(InputError, match=message):
        load_run(copied_run)


def test_unknown_precision_suggests_closest_name(run):
    with pytest.raises(InputError, match="bfloat16"):
        load_run(run, precision="bfloat")


def test_bfloat16_folds_batch_norm_and_keeps_labels(run):
    exact, quick = load_run(run, "cpu", "float32"), load_run(run, "cpu", "bfloat16")
    pixels = np.random.default_rng(0).integers(0, 256, (64, 4, 4, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    actual, expected = quick.predictor(pixels), exact.predictor(pixels)
    assert actual.argmax(1).equal(expected.argmax(1))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.05 * expected.abs().max())
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in quick.predictor._fast_network.modules())
    torch.testing.assert_close(quick.model.state_dict(), exact.model.state_dict(), rtol=0, atol=0)


def test_untraceable_model_runs_unfolded(run):
    class Branching(torch.nn.Sequential):
        def forward(self, images):
            return super().forward(images) if len(images) else None

    trained = load_run(run, "cpu", "bfloat16")
    predictor = Predictor(Branching(trained.model), trained.task, trained.preprocessing, trained.context)
    pixels = np.full((2, 32, 32, 3), 200, np.uint8)
    assert predictor(pixels).argmax(1).equal(trained.predictor(pixels).argmax(1))
