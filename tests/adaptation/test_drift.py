import json
import shutil

import pytest
from PIL import Image, ImageEnhance, ImageFilter

import advstyle
from advstyle.runs import formats
from tests.adaptation.conftest import run_command
from tests.tiny import write_shapes


@pytest.fixture(scope="module")
def source_paths(tmp_path_factory):
    """Source-domain images that are not in the run's data set."""
    day = write_shapes(tmp_path_factory.mktemp("fresh") / "shapes", each=60) / "day"
    return [path for path in sorted(day.glob("*/*")) if path.parent.name != "bar" or int(path.stem) >= 40]


@pytest.mark.slow
def test_drift_accepts_source_images_of_any_mix_and_count(run, source_paths):
    for paths in (source_paths, source_paths[:20], source_paths[-50:], source_paths[:2]):
        result = advstyle.drift(run, paths)
        assert (result["shifted"], result["images"], result["differences"]) == (False, len(paths), [])


@pytest.mark.slow
def test_drift_accepts_frames_of_one_source_scene(run, source_paths, write_frames):
    assert sum(advstyle.drift(run, write_frames(path))["shifted"] for path in source_paths[::14]) <= 1


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda image: ImageEnhance.Brightness(image).enhance(0.6), ("brightness", "darker")),
        (lambda image: image.filter(ImageFilter.GaussianBlur(2)), ("sharpness", "blurrier")),
        (lambda image: Image.blend(image, Image.new("RGB", image.size, "blue"), 0.2), ("colour", "bluer")),
        (lambda image: image.resize((12, 12)), ("resolution", "lower")),
    ],
)
def test_drift_detects_and_describes_transform(run, source_paths, tmp_path, change, difference):
    for index, path in enumerate(source_paths[::4]):
        change(Image.open(path)).save(tmp_path / f"{index}.png")
    result = advstyle.drift(run, tmp_path)
    assert result["shifted"] and result["distance"] > result["limit"]
    assert difference in [(entry["property"], entry["change"]) for entry in result["differences"]]


def test_drift_ranks_outlier_first_and_skips_unreadable_file(run, data, source_paths, tmp_path, capsys):
    (broken := tmp_path / "0.png").write_text("no image")
    outlier = data / "dusk/disc/3.png"
    run_command(["drift", str(run), *map(str, [*source_paths[:30], broken, outlier]), "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["shifted"] is False
    assert (result["unusual"][0]["path"], result["unreadable"]) == (str(outlier), [str(broken)])
    with pytest.raises(advstyle.InputError, match="None of the images"):
        advstyle.drift(run, broken)


def test_drift_command_prints_differences(run, data, capsys):
    run_command(["drift", str(run), str(data / "dusk")])
    text = capsys.readouterr().out
    assert text.startswith("Shifted") and "colour: redder" in text and ".png" in text


@pytest.mark.slow
def test_drift_recomputes_missing_statistics_from_data(run, data, tmp_path):
    earlier_run = shutil.copytree(run, tmp_path / "older", ignore=shutil.ignore_patterns(formats.STATISTICS_FILE))
    with pytest.raises(advstyle.InputError, match="`data`"):
        advstyle.drift(earlier_run, data / "fog")
    with pytest.raises(advstyle.InputError, match="none of the images"):
        advstyle.drift(earlier_run, data / "fog", data=data / "dusk")
    stored = advstyle.drift(run, data / "fog")
    for source in (data, data / "day"):
        assert advstyle.drift(earlier_run, data / "fog", data=source)["distance"] == pytest.approx(
            stored["distance"], 0.01
        )


def test_drift_of_adapted_run_uses_target_statistics(adapted, data, holdout_directory):
    assert not advstyle.drift(adapted, holdout_directory)["shifted"]
    assert advstyle.drift(adapted, data / "day")["shifted"]


def test_drift_reports_the_shifted_camera_of_three(run, source_paths, tmp_path, capsys):
    for index, path in enumerate(source_paths[:90]):
        (directory := tmp_path / f"camera{index % 3}" / "monday").mkdir(parents=True, exist_ok=True)
        brightness = 0.5 if index % 3 == 1 else 1
        ImageEnhance.Brightness(Image.open(path)).enhance(brightness).save(directory / f"{index}.png")
    result = advstyle.drift(run, tmp_path)
    assert result["shifted"]
    assert result["outlier_fraction"] == pytest.approx(1 / 3, abs=0.05)
    expected = [(str(tmp_path / f"camera{index}"), 30, index == 1) for index in range(3)]
    assert [(row["path"], row["images"], row["shifted"]) for row in result["subdirectories"]] == expected
    run_command(["drift", str(run), str(tmp_path)])
    assert "Shifted subdirectories (1 of 3)" in capsys.readouterr().out
