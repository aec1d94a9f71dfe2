import json
import shutil

import numpy as np
import pytest

import advstyle
from advstyle import InputError
from advstyle.cli import main
from advstyle.inference.predictor import Predictor

pytestmark = pytest.mark.slow


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(list(map(str, arguments)))
    assert not end.value.code
    return capsys.readouterr()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_evaluate_matches_result_and_predict(run, shapes, precision):
    stored = json.loads((run / "result.json").read_text())
    result = advstyle.evaluate(run, shapes, device="cpu", precision=precision)
    for name, score in stored["scores"]["targets"].items():
        rounded = {key: pytest.approx(score[key], abs=3) for key in ("auc", "calibration_error")}
        assert result["scores"][name] == score | rounded
    assert (result["target_pooled"], result["target_mean"]) == (stored["target_pooled"], stored["target_mean"])
    assert result["held_out"] == {"day": stored["source_val"]}
    rows = advstyle.predict(run, shapes, device="cpu", precision=precision)
    assert result["pooled"] == pytest.approx(100 * np.mean([row["label"] == row["path"].parent.name for row in rows]))


def test_pooled_weights_images_and_mean_weights_domains(run, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data", ignore=shutil.ignore_patterns("dusk"))
    for path in (data / "day").rglob("[1-9]*.png"):
        path.unlink()
    result = advstyle.evaluate(run, data)
    day, fog = result["accuracy"].values()
    assert result["pooled"] == pytest.approx((3 * day + 36 * fog) / 39)
    assert result["mean"] == pytest.approx((day + fog) / 2)


def test_evaluate_streams_batches(run, shapes, monkeypatch):
    expected, sizes = advstyle.evaluate(run, shapes), []
    build, call = Predictor.__init__, Predictor.__call__
    monkeypatch.setattr(Predictor, "__init__", lambda self, *a: build(self, *a) or setattr(self, "batch_size", 25))
    monkeypatch.setattr(Predictor, "__call__", lambda self, pixels: sizes.append(len(pixels)) or call(self, pixels))
    assert advstyle.evaluate(run, shapes) == expected and sizes == [25, 25, 25, 25, 8]


def test_training_images_are_recognized_after_renaming(run, shapes, tmp_path, capsys):
    data = shutil.copytree(shapes / "day", tmp_path / "new-site")
    table, stderr = run_command(capsys, "evaluate", run, data)
    assert "trained on 33 of these 36 images" in stderr
    assert "trained on" in table and table.splitlines()[2].split()[5:7] == ["36", "33"]
    assert json.loads(run_command(capsys, "evaluate", run, data, "--json").out)["target_pooled"] is None
    assert not advstyle.evaluate(run, shapes, domain="fog")["warnings"]


def test_classes_match_by_name_and_unknown_classes_count_as_errors(run, shapes, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(shapes / "day/post", data / "POST")
    shutil.copytree(shapes / "day/bar", data / "apple")
    result = advstyle.evaluate(run, data)
    assert result["classes"] == ["bar", "disc", "post", "apple"]
    assert {true for true, _, _ in result["scores"]["data"]["confusion"]} == {2, 3}
    posts = sum(row["label"] == "post" for row in advstyle.predict(run, data / "POST"))
    assert posts and result["pooled"] == pytest.approx(100 * posts / 24)
    assert any("12 images count as errors" in warning and "apple" in warning for warning in result["warnings"])
    shutil.rmtree(data / "POST")
    with pytest.raises(InputError, match=r"No class .* apple.* bar"):
        advstyle.evaluate(run, data)


def test_split_option_selects_images(run, shapes, tmp_path):
    shutil.copytree(shapes / "day", tmp_path / "data/train")
    shutil.copytree(shapes / "fog", tmp_path / "data/test")
    result = advstyle.evaluate(run, tmp_path / "data", split="test")
    assert result["scores"]["data"] == advstyle.evaluate(run, shapes)["scores"]["fog"]


def test_unreadable_images_are_listed(run, shapes, tmp_path):
    data = shutil.copytree(shapes / "fog", tmp_path / "data")
    for name in ("bar/3.png", "post/5.png"):
        (data / name).write_bytes(b"")
    with pytest.raises(InputError, match=r"(?s)bar/3\.png.*post/5\.png"):
        advstyle.evaluate(run, data)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"domain": "fig"}, "mean 'fog'"), ({"split": "test"}, "Unknown split"), ({"limit": 5}, "`corruptions=True`")],
)
def test_invalid_options_are_rejected(run, shapes, options, message):
    with pytest.raises(InputError, match=message):
        advstyle.evaluate(run, shapes, **options)
