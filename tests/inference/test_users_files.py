"""Nothing of the user's is overwritten or changed, and nothing damaged is used."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import advstyle
from advstyle import InputError, TrainingError
from advstyle.inference.predictor import Predictor
from advstyle.training.step import TrainStep
from tests.tiny import TINY

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.mark.parametrize("name", ["mine.safetensors", "mine.onnx"])
def test_export_replaces_only_export(run, tmp_path, name):
    save_file({"mine": torch.ones(1)}, path := tmp_path / name, {"task": "mine"})
    before = path.read_bytes()
    with pytest.raises(InputError, match="not an earlier export"):
        advstyle.export(run, out=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["report.html", "tables.md", "tables.tex", "summary.csv", "runs.csv"])
def test_report_replaces_only_report(run, tmp_path, name):
    for _ in range(2):
        advstyle.report(run, out=tmp_path)
    (tmp_path / name).write_text("# mine\n")
    with pytest.raises(InputError, match=name):
        advstyle.report(run, out=tmp_path)
    assert (tmp_path / name).read_text() == "# mine\n"


@pytest.mark.parametrize("intact_fraction", [0, 0.5, 0.9])
@pytest.mark.parametrize("version", [1, 2])
def test_model_with_zeroed_blocks_is_rejected(run, shapes, tmp_path, intact_fraction, version):
    copy = shutil.copytree(FORMAT_1 / "run" if version == 1 else run, tmp_path / "run")
    content = (copy / "model.safetensors").read_bytes()
    start = int(intact_fraction * len(content))
    (copy / "model.safetensors").write_bytes(content[:start] + bytes(len(content) - start))
    with pytest.raises(InputError, match=r"model\.safetensors"):
        advstyle.predict(copy, shapes)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
@pytest.mark.parametrize("at", [0, 2])
def test_smaller_batch_reuses_directory_after_out_of_memory(shapes, tmp_path, monkeypatch, error, at):
    take = TrainStep.__call__

    def raise_out_of_memory(self, step, loaded):
        if len(loaded.pixels) > 8 and step == at:
            raise error
        return take(self, step, loaded)

    monkeypatch.setattr(TrainStep, "__call__", raise_out_of_memory)
    settings = {**TINY, "checkpoint_seconds": 0, "out": tmp_path}
    with pytest.raises(TrainingError, match="out of memory with `batch_size=16`"):
        advstyle.train(shapes, "day", **settings)
    assert advstyle.train(shapes, "day", **{**settings, "batch_size": 8})["history"]["step"] == [1, 2, 3, 4]


def test_prediction_halves_batch_until_it_fits(copied_run, shapes, monkeypatch):
    run = copied_run
    (run / "graph.safetensors").unlink(missing_ok=True)
    expected, forward = [row["label"] for row in advstyle.predict(run, shapes)], Predictor._forward

    def raise_out_of_memory(self, pixels):
        if len(pixels) > 5:
            raise MemoryError
        return forward(self, pixels)

    monkeypatch.setattr(Predictor, "_forward", raise_out_of_memory)
    assert [row["label"] for row in advstyle.predict(run, shapes)] == expected


def test_library_calls_restore_process_state(shapes, tmp_path, monkeypatch, request):
    def get_process_state():
        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.enabled, torch.get_rng_state().tolist()

    request.addfinalizer(lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "tf32"))
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # `cudnn.flags` raises after this
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    before, during, take = get_process_state(), [], TrainStep.__call__
    monkeypatch.setattr(
        TrainStep, "__call__", lambda *arguments: (during.append(get_process_state()[:3]), take(*arguments))[1]
    )
    advstyle.train(shapes, "day", out=tmp_path, **{**TINY, "precision": "bfloat16"})
    advstyle.evaluate(tmp_path, shapes, precision="bfloat16")
    list(advstyle.predict(tmp_path, shapes, precision="bfloat16"))
    advstyle.export(tmp_path, out=tmp_path / "model.onnx")
    assert get_process_state() == before and set(during) == {before[:3]}


def test_home_directory_is_expanded_in_paths(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(shapes.parent)
    (tmp_path / "settings.yaml").write_text("steps: 1")
    advstyle.train(shapes, "day", out="~/run", config="~/settings.yaml", **{**TINY, "steps": None})
    advstyle.report("~/run", out="~/page")
    assert (tmp_path / "page/report.html").exists() and not Path("~").exists()
