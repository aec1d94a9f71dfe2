"""What the package needs from the user's environment, and what it leaves there. These tests need no extra."""

import os
import subprocess
import sys
import tomllib
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import pytest
from packaging.requirements import Requirement

import advstyle
from tests.tiny import TINY

ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def run_program(program, home, *arguments):
    """Run `program` in a new process with an empty home directory and no opt-out, such as the variable CI."""
    inherited_names = ("PATH", "PYTHONPATH", "OMP_NUM_THREADS", "ADVSTYLE_CACHE")
    environment = {name: os.environ[name] for name in inherited_names if name in os.environ}
    home.mkdir()
    environment["HOME"] = str(home)
    process = subprocess.run(
        [sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
def test_commands_work_without_onnx_extra(shapes, tmp_path, monkeypatch):
    for name in ONNX_PACKAGES:
        monkeypatch.setitem(sys.modules, name, None)
    run = tmp_path / "run"
    advstyle.train(shapes, "day", out=run, **{**TINY, "steps": 30})
    assert not (run / "graph.safetensors").exists()
    rows = list(advstyle.predict(run, shapes / "day"))
    assert len(rows) == 36
    assert sum(row["label"] == Path(row["path"]).parent.name for row in rows) > 24
    assert advstyle.evaluate(run, shapes)["trained_on"].keys() == {"day"}
    assert advstyle.export(run, out=tmp_path / "model.safetensors").exists()
    with pytest.raises(advstyle.InputError, match=r'pip install "\.\[onnx\]"'):
        advstyle.export(run, out=tmp_path / "model.onnx")


def test_export_error_keeps_installed_onnxruntime(tmp_path, monkeypatch):
    runtime = ModuleType("onnxruntime")
    runtime.__spec__ = ModuleSpec("onnxruntime", None)
    for name in ONNX_PACKAGES:
        monkeypatch.setitem(sys.modules, name, runtime if name == "onnxruntime" else None)
    with pytest.raises(advstyle.InputError, match=r"pip install onnx onnxscript\."):
        advstyle.export(tmp_path, out=tmp_path / "model.onnx")


def test_requirements_accept_existing_training_environment():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    specifiers = {requirement.name: requirement.specifier for requirement in map(Requirement, project["dependencies"])}
    assert not specifiers.keys() & set(ONNX_PACKAGES)
    installed = {"torch": "2.11.0", "timm": "1.0.29", "huggingface-hub": "1.33.0", "pillow": "12.3.0", "numpy": "2.5.0"}
    assert [name for name, version in installed.items() if version not in specifiers[name]] == []


@pytest.mark.slow
def test_onnxruntime_stores_no_device_identifier(tmp_path):
    pytest.importorskip("onnxruntime")
    stored = Path(__file__).parent / "inference"
    program = "import advstyle, sys; list(advstyle.predict(*sys.argv[1:])); print('onnxruntime' in sys.modules)"
    stdout = run_program(program, tmp_path / "home", stored / "format-2/run", stored / "format-1/images")
    assert stdout.strip() == "True"
    assert list((tmp_path / "home").rglob("*")) == []


@pytest.mark.parametrize("imports", ["advstyle, huggingface_hub.constants", "huggingface_hub.constants, advstyle"])
def test_hub_telemetry_is_disabled_in_either_import_order(tmp_path, imports):
    program = f"import {imports}; print(huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY)"
    assert run_program(program, tmp_path / "home").strip() == "True"
