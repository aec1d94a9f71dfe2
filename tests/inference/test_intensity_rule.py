"""One rule for deep images, from training to every later command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

import advstyle
from advstyle.data import scan
from advstyle.data.store import open_store
from advstyle.data_pipeline import load_catalog
from advstyle.errors import InputError
from advstyle.runs.seen import write_seen
from tests.tiny import TINY

pytestmark = pytest.mark.slow


def write_high_bit_depth(shapes, root, **whites):
    """Grey copies of some domains, each with its own value for white."""
    for domain, white in whites.items():
        for file in (shapes / domain).rglob("*.png"):
            (copy := root / file.relative_to(shapes)).parent.mkdir(parents=True, exist_ok=True)
            grey = np.asarray(Image.open(file).convert("L"))
            Image.fromarray(grey if white == 255 else np.rint(grey * (white / 255)).astype(np.uint16)).save(copy)
    return root


def predict_probabilities(run, paths, **options):
    return [row["probability"] for row in advstyle.predict(run, paths, **options)]


@pytest.fixture(scope="module")
def clean(shapes, tmp_path_factory):
    """The 8-bit result, and its probabilities for `fog`."""
    root = tmp_path_factory.mktemp("clean")
    result = advstyle.train(
        write_high_bit_depth(shapes, root / "data", day=255, fog=255), "day", out=root / "run", **TINY
    )
    return result, predict_probabilities(root / "run", root / "data/fog")


def test_high_bit_depth_target_matches_8_bit_result(shapes, tmp_path, clean):
    data, run = write_high_bit_depth(shapes, tmp_path / "data", day=255, fog=4095), tmp_path / "run"
    result = advstyle.train(data, "day", out=run, **TINY)
    assert result["preprocessing"]["intensity"] == {
        "source": {},
        "unseen": {"uint": [[0, 4095]]},
        "rescales_jpeg2000": False,
    }
    assert result["scores"] == clean[0]["scores"] and not result["warnings"]
    assert advstyle.evaluate(run, data)["accuracy"]["fog"] == result["accuracy"]["fog"]
    assert predict_probabilities(run, data / "fog") == clean[1]
    assert predict_probabilities(run, write_high_bit_depth(shapes, tmp_path / "other", fog=65535)) == clean[1]


def test_targets_of_two_depths_keep_their_windows(shapes, tmp_path, clean):
    data, run = write_high_bit_depth(shapes, tmp_path / "data", day=255, dusk=65535, fog=4095), tmp_path / "run"
    advstyle.train(data, "day", out=run, **TINY)
    assert predict_probabilities(run, data)[-len(clean[1]) :] == pytest.approx(clean[1], abs=1e-5)


def test_documented_snippet_matches_intensity_window(shapes, tmp_path):
    guide, names = (Path(__file__).parents[2] / "docs/shipping.md").read_text(encoding="utf-8"), {}
    exec(next(block for block in guide.split("```") if "def prepare" in block).removeprefix("python"), names)
    catalog = load_catalog(write_high_bit_depth(shapes, tmp_path, day=3000))
    store = open_store(catalog, (16, 20), ["day"])
    stored = {"size": (16, 20), "mean": 0, "std": 1 / 255, "intensity": store.intensity.to_json()}
    prepared = names["prepare"](catalog.images.list_files()[:2], stored)
    assert np.allclose(prepared.transpose(0, 2, 3, 1), store.read([0, 1]), atol=1e-3)


def test_source_window_applies_to_targets(shapes, tmp_path, capsys):
    data, run = write_high_bit_depth(shapes, tmp_path / "data", day=4095, dusk=200, fog=65535), tmp_path / "run"
    assert "0 (black) to 4095 (white)" in str(advstyle.check(data))
    result = advstyle.train(data, "day", out=run, **TINY)
    assert result["preprocessing"]["intensity"] == {
        "source": {"uint": [[0, 4095]]},
        "unseen": {},
        "rescales_jpeg2000": False,
    }
    assert any("fog" in warning and "--intensity 0 65535" in warning for warning in result["warnings"])
    scored = advstyle.evaluate(run, data)
    ties = {"auc": None}  # these images are all but black, so rounding alone ranks them
    assert scored["scores"]["dusk"] | ties == result["scores"]["targets"]["dusk"] | ties
    assert scored["trained_on"] == {"day": 33}
    dim = data / "dusk/bar/0.png"
    assert predict_probabilities(run, dim)[0] == pytest.approx(
        predict_probabilities(run, [dim, data / "fog"])[0], abs=1e-5
    )
    assert "another intensity range" in capsys.readouterr().err
    assert predict_probabilities(run, data / "fog", intensity=(0, 65535)) == predict_probabilities(
        run, write_high_bit_depth(shapes, tmp_path / "b", fog=4095)
    )
    with pytest.raises(InputError, match="must rise"):
        advstyle.evaluate(run, data, intensity=(5, 5))
    with safe_open(advstyle.export(run, out=tmp_path / "a.safetensors"), "pt") as file:
        assert json.loads(file.metadata()["preprocessing"])["intensity"] == result["preprocessing"]["intensity"]


def test_cache_separates_intensity_rules(shapes, tmp_path):
    catalog = load_catalog(write_high_bit_depth(shapes, tmp_path, day=4095, fog=16383))
    day, fog = (open_store(catalog, (32, 32), [name]).read([0]).mean() for name in ("day", "fog"))
    assert day / fog == pytest.approx(4, rel=0.02)


def test_8_bit_images_are_decoded_once(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("ADVSTYLE_CACHE", str(tmp_path / "cache"))
    real, opened = scan.decode_image, []
    monkeypatch.setattr(scan, "decode_image", lambda *args: (opened.append(args), real(*args))[1])
    advstyle.train(shapes, "day", out=tmp_path / "run", **TINY)
    assert len(opened) == len(list(shapes.rglob("*.png")))


def test_run_without_rule_scales_each_file(tmp_path):
    stored = Path(__file__).parent / "format-1"
    values = np.random.default_rng(0).integers(0, 4096, (32, 32), np.uint16)
    for name, pixels in (("deep", values), ("dark", np.rint(values / 257).astype(np.uint8))):
        (tmp_path / name / "bar").mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / name / "bar/0.tif")
    assert predict_probabilities(stored / "run", tmp_path / "deep") == predict_probabilities(
        stored / "run", tmp_path / "dark"
    )
    run = shutil.copytree(stored / "run", tmp_path / "run")
    write_seen(run, scan.scan_images(load_catalog(tmp_path / "dark")).digests, np.zeros(0, np.int64))
    for window in (None, (0, 4095)):
        scored = advstyle.evaluate(run, tmp_path / "deep", intensity=window)
        assert scored["trained_on"] == {"deep": 1}
        assert any("no intensity rule" in warning for warning in scored["warnings"]) == (window is None)


def test_every_command_reports_unread_content(shapes, tmp_path, capsys):
    data, run = write_high_bit_depth(shapes, tmp_path / "data", day=255, fog=255), tmp_path / "run"
    for name in ("day/bar/scan.DCM", "fog/bar/head.nii.gz"):
        (data / name).write_bytes(b"x")
    page = Image.new("L", (8, 8))
    page.save(data / "fog/bar/stack.tif", save_all=True, append_images=[page])
    messages = [str(advstyle.check(data)), str(advstyle.train(data, "day", out=run, **TINY)["warnings"])]
    messages.append(str(advstyle.evaluate(run, data)["warnings"]))
    capsys.readouterr()
    predict_probabilities(run, data)
    for text in (*messages, capsys.readouterr().err):
        assert all(part in text for part in ("1 .dcm", "scan.DCM", "head.nii.gz", "stack.tif"))
    (tmp_path / "only/a").mkdir(parents=True)
    (tmp_path / "only/a/0.jxl").write_bytes(b"x")
    with pytest.raises(InputError, match=r"1 \.jxl"):
        advstyle.check(tmp_path / "only")
