import shutil

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import advstyle
from advstyle.runs import formats
from advstyle.runs.weights import read_safetensors_metadata, save_tensors
from tests.adaptation.conftest import run_command
from tests.tiny import TINY

pytestmark = pytest.mark.slow


def has_equal_weights(first, second):
    actual, expected = (load_file(run / formats.MODEL_FILE) for run in (first, second))
    return all(torch.equal(actual[key], expected[key]) for key in actual)


def test_adapt_improves_accuracy_on_holdout_target_images(run, adapted, holdout_directory):
    before, after = (advstyle.evaluate(directory, holdout_directory)["pooled"] for directory in (run, adapted))
    assert after >= max(90, before + 20)


def test_adapt_ignores_file_names_and_preserves_original_run(run, adapted, data, tmp_path):
    before = {path: path.read_bytes() for path in run.iterdir()}
    (flat := tmp_path / "flat").mkdir()
    for index, path in enumerate(sorted(data.glob("dusk/*/*[02468].png"), reverse=True)):
        shutil.copy(path, flat / f"{index}.png")
    (flat / "broken.png").write_text("no image")
    run_command(["adapt", str(run), str(flat), "--out", str(tmp_path / "new")])
    assert has_equal_weights(adapted, tmp_path / "new")
    assert before == {path: path.read_bytes() for path in run.iterdir()}


def test_evaluate_marks_images_used_for_adaptation(adapted, data, capsys, tmp_path):
    assert sorted(formats.read_metadata(adapted)["adaptation"]["images"]) == sorted(
        map(str, data.glob("dusk/*/*[02468].png"))
    )
    result = advstyle.evaluate(adapted, data, predictions=tmp_path / "rows.csv")
    assert result["adapted_on"] == {"dusk": 60} and "dusk" in result["held_out"]
    assert result["target_pooled"] == pytest.approx(result["accuracy"]["fog"])
    assert "adapted_on" in (tmp_path / "rows.csv").read_text().splitlines()[0]
    run_command(["evaluate", str(adapted), str(data)])
    assert "adapted on" in capsys.readouterr().out


def test_warm_start_excludes_adapted_domain_from_targets(adapted, data, tmp_path):
    result = advstyle.train(
        data, "day", out=tmp_path / "next", **{**TINY, "weights": str(adapted / formats.MODEL_FILE)}
    )
    assert list(result["accuracy"]) == ["fog"]


def test_adapted_run_supports_report_predict_and_export(run, adapted, holdout_directory, tmp_path):
    report = advstyle.report(adapted, out=tmp_path / "report")
    assert "adapted from run" in str(report) and "adapted from run" in report.page.read_text(encoding="utf-8")
    assert formats.read_result(adapted)["accuracy"] == {}
    first, second = (formats.read_metadata(directory) for directory in (run, adapted))
    assert {key for key in second if first.get(key) != second[key]} == {"adaptation", "calibration", "threshold"}
    batch_rows = list(advstyle.predict(adapted, holdout_directory, recall="disc=0.5"))
    (single_row,) = advstyle.predict(adapted, batch_rows[7]["path"], recall="disc=0.5")
    assert single_row["probability"] == pytest.approx(batch_rows[7]["probability"], abs=1e-3)
    file = advstyle.export(adapted, out=tmp_path / "model.safetensors")
    timm.create_model(**read_safetensors_metadata(file)["timm"]).load_state_dict(load_file(file), strict=True)


@pytest.mark.parametrize(
    ("patterns", "reason"),
    [
        (["dusk/bar/*"], "one class"),
        (["dusk/disc/*"], "one class"),
        (["fog/post/*", "fog/bar/1.png", "fog/disc/1.png"], "one class"),
        (["dusk/*/[012].png"], "Too few"),
    ],
)
def test_adapt_refuses_insufficient_images_and_writes_nothing(run, data, tmp_path, patterns, reason):
    with pytest.raises(advstyle.RefusedError, match=reason):
        advstyle.adapt(run, [path for pattern in patterns for path in data.glob(pattern)], out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_adapt_counts_near_duplicate_frames_once(run, data, write_frames, tmp_path):
    scenes = [write_frames(path) for path in data.glob("dusk/*/0.png")]
    with pytest.raises(advstyle.RefusedError, match="Too few"):
        advstyle.adapt(run, scenes, out=tmp_path / "new", balanced=True)


@pytest.mark.parametrize("directory", ["day", "day/disc"])
def test_adapt_to_source_images_preserves_weights(run, data, tmp_path, directory):
    assert not advstyle.adapt(run, data / directory, out=tmp_path / "new")["adaptation"]["changed"]
    assert has_equal_weights(run, tmp_path / "new")


def test_adapt_accepts_single_class_with_labeled_images(run, data, holdout_directory, tmp_path):
    labeled_directory = shutil.copytree(
        data / "dusk", tmp_path / "few", ignore=shutil.ignore_patterns("??.png", "[13579].png")
    )
    images = list(data.glob("dusk/bar/?[02468].png"))
    record = advstyle.adapt(run, images, labelled=labeled_directory, out=tmp_path / "new")["adaptation"]
    assert (len(record["labelled"]), len(record["images"])) == (15, 15)
    assert advstyle.evaluate(tmp_path / "new", holdout_directory)["pooled"] >= 90
    assert advstyle.evaluate(tmp_path / "new", data)["trained_on"]["dusk"] == 15
    shutil.rmtree(labeled_directory / "post")
    with pytest.raises(advstyle.InputError, match="too few of: post"):
        advstyle.adapt(run, images, labelled=labeled_directory, out=tmp_path / "other")


def test_adapt_rejects_invalid_arguments(run, adapted, data, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    for first, paths, out, message in [
        (run, empty, tmp_path / "new", "Found no images"),
        (run, data / "dusk", run, "the run to adapt"),
        (run, data / "dusk", adapted, "already holds a run"),
        (run, data / "dusk", data, "already holds other files"),
        (adapted, data / "dusk", tmp_path / "new", "already adapted"),
    ]:
        with pytest.raises(advstyle.InputError, match=message):
            advstyle.adapt(first, paths, out=out)
    with pytest.raises(advstyle.InputError, match="holds an adapted run"):
        advstyle.train(data, "day", out=adapted, **TINY)


def test_adapt_does_not_correct_head_bias_twice(run, data, holdout_directory, tmp_path):
    """Lower the bias of `bar` by 30, and compensate for it in the threshold and the calibration."""
    biased = shutil.copytree(run, tmp_path / "biased")
    for name, key in ((formats.MODEL_FILE, "fc.bias"), (formats.VALIDATION_FILE, "logits")):
        tensors = load_file(biased / name)
        tensors[key][..., 0] -= 30
        save_tensors(biased / name, tensors)
    metadata = formats.read_metadata(biased)
    metadata["threshold"]["offset"] += 30
    metadata["calibration"]["bias"][0] += 30 / metadata["calibration"]["temperature"]
    formats.write_record(biased / formats.METADATA_FILE, metadata)
    (biased / formats.STATISTICS_FILE).unlink()
    advstyle.adapt(biased, data.glob("dusk/*/*[02468].png"), out=tmp_path / "new", data=data, balanced=True)
    (score,) = advstyle.evaluate(tmp_path / "new", holdout_directory)["scores"].values()
    assert score["balanced_accuracy"] > 85 and score["calibration_error"] < 25


def test_adapt_accepts_fully_labeled_images(run, holdout_directory, tmp_path):
    result = advstyle.adapt(run, holdout_directory, labelled=holdout_directory, out=tmp_path / "new")
    assert (len(result["adaptation"]["images"]), len(result["adaptation"]["labelled"])) == (0, 60)
    assert advstyle.evaluate(tmp_path / "new", holdout_directory)["pooled"] > 90


def test_adapt_stores_window_of_high_bit_depth_images(run, holdout_directory, tmp_path):
    (tiff_directory := tmp_path / "deep").mkdir()
    for index, path in enumerate(sorted(holdout_directory.glob("*/*"))):
        tifffile.imwrite(
            tiff_directory / f"{index}.tif", np.asarray(Image.open(path), np.float32) * 3 - 400, photometric="rgb"
        )
    advstyle.adapt(run, tiff_directory, out=tmp_path / "new", balanced=True)
    batch_rows = list(advstyle.predict(tmp_path / "new", tiff_directory))
    (single_row,) = advstyle.predict(tmp_path / "new", batch_rows[5]["path"])
    assert single_row["probability"] == pytest.approx(batch_rows[5]["probability"], abs=1e-4)


def test_labeled_adaptation_selects_threshold_on_target_domain(run, data, holdout_directory, tmp_path, capsys):
    labelled = shutil.copytree(data / "dusk", tmp_path / "labelled", ignore=shutil.ignore_patterns("*[13579].png"))
    threshold = advstyle.adapt(run, labelled, labelled=labelled, out=tmp_path / "new")["threshold"]
    assert (threshold["out_of_fold"], threshold["images"]) == (True, 20)
    rows = list(advstyle.predict(tmp_path / "new", holdout_directory / "disc", recall="disc=0.95"))
    assert sum(row["label"] == "disc" for row in rows) >= 18
    assert "20 of its images in the new domain (out of fold)" in capsys.readouterr().err


def test_adapt_accepts_statistics_without_logit_sample(run, data, holdout_directory, tmp_path):
    earlier_run = shutil.copytree(run, tmp_path / "earlier")
    statistics = load_file(run / formats.STATISTICS_FILE)
    new_prefixes = ("sample.", "class_styles.", "duplicate_radius")
    save_tensors(
        earlier_run / formats.STATISTICS_FILE,
        {key: value for key, value in statistics.items() if not key.startswith(new_prefixes)},
    )
    advstyle.adapt(earlier_run, data.glob("dusk/*/*[02468].png"), out=tmp_path / "new")
    assert advstyle.evaluate(tmp_path / "new", holdout_directory)["pooled"] >= 90
