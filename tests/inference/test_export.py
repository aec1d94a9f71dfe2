import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import timm
from safetensors import safe_open

import advstyle
from advstyle import AdvStyleError, InputError
from advstyle.inference import onnx_export
from tests.tiny import TINY

GUIDE = Path(__file__).parents[2] / "docs/shipping.md"


@pytest.mark.slow
def test_documented_scripts_match_predict(run, shapes, tmp_path):
    onnx = pytest.importorskip("onnx")
    for file_format in ("onnx", "safetensors"):
        assert advstyle.export(run, format=file_format, out=tmp_path) == tmp_path / f"model.{file_format}"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.safetensors"]
    assert not any(node.metadata_props for node in onnx.load(tmp_path / "model.onnx").graph.node)

    rows = list(advstyle.predict(run, shapes))
    blocks = [code for code in re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.S) if "advstyle" not in code]
    script = "\n".join(["import sys; sys.modules['advstyle'] = None", *blocks])
    command = [sys.executable, "-c", script, *(row["path"] for row in rows)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [str([row["label"] for row in rows])] * 2, done.stderr


@pytest.mark.slow
def test_resized_transformer_export_loads_strictly_in_timm(shapes, tmp_path):
    settings = {**TINY, "backbone": "test_vit", "image_size": "32x48", "steps": 1}
    advstyle.train(shapes, "day", out=tmp_path / "run", **settings)
    path = advstyle.export(tmp_path / "run", out=tmp_path / "vit.safetensors")
    with safe_open(path, "pt") as file:
        model = timm.create_model(**json.loads(file.metadata()["timm"]), checkpoint_path=str(path))
    assert model.patch_embed.img_size == (32, 48)
    assert path.stat().st_mode == (tmp_path / "run/run.json").stat().st_mode


@pytest.mark.slow
def test_inaccurate_onnx_file_is_not_written(run, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    convert = onnx_export._convert_model

    def convert_incorrectly(model, *arguments, **options):
        converted = convert(model, *arguments, **options)
        model.get_classifier().bias.data[0] += 1
        return converted

    before = (earlier := advstyle.export(run, out=tmp_path / "model.onnx")).read_bytes()
    assert advstyle.export(run, out=earlier) == earlier
    monkeypatch.setattr(onnx_export, "_convert_model", convert_incorrectly)
    with pytest.raises(AdvStyleError, match="differs from PyTorch"):
        advstyle.export(run, out=earlier)
    assert list(tmp_path.iterdir()) == [earlier] and earlier.read_bytes() == before


@pytest.mark.parametrize(
    "name", ["", "model.safetensors", "result.json", "checkpoint.safetensors", "../copied/run.json"]
)
def test_export_never_overwrites_run_files(run, copied_run, name):
    for source in (run, copied_run):
        with pytest.raises(InputError, match="own files"):
            advstyle.export(source, format="safetensors", out=copied_run / name)


@pytest.mark.parametrize(
    ("file_format", "name", "message"),
    [
        ("onxx", "m", "mean 'onnx'"),
        (None, "m", "format='onnx'"),
        ("onnx", "m.safetensors", "named as"),
        ("onnx", "notes.txt", "exists"),
    ],
)
def test_invalid_format_or_path_is_rejected(run, tmp_path, file_format, name, message):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=message):
        advstyle.export(run, format=file_format, out=tmp_path / name)
