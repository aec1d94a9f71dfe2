import csv
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import advstyle
from advstyle import InputError
from advstyle.cli import main
from advstyle.inference.predictor import Predictor
from advstyle.table import write_csv


def predict(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(["predict", *map(str, arguments)])
    out, err = capsys.readouterr()
    return end.value.code, list(csv.reader(io.StringIO(out, newline=""))), err


def test_files_and_directories_give_one_row_per_image(run, shapes, capsys):
    code, (header, *rows), _ = predict(capsys, run, shapes / "day/bar", shapes / "day/post/0.png")
    assert not code and header == ["path", "label", "probability"] and len(rows) == 13
    assert all(Path(path).parent.name == label and 1 / 3 < float(probability) <= 1 for path, label, probability in rows)


def test_rows_are_computed_lazily(copied_run, shapes, monkeypatch):
    (copied_run / "graph.safetensors").unlink(missing_ok=True)
    sizes, build, call = [], Predictor.__init__, Predictor.__call__
    monkeypatch.setattr(Predictor, "__init__", lambda self, *a: build(self, *a) or setattr(self, "batch_size", 10))
    monkeypatch.setattr(Predictor, "__call__", lambda self, pixels: sizes.append(len(pixels)) or call(self, pixels))
    rows = advstyle.predict(copied_run, shapes)
    assert next(rows) and sizes == [10]
    assert len(list(rows)) == 107


def test_unreadable_file_is_reported_and_skipped(run, shapes, tmp_path, capsys):
    directory = shutil.copytree(shapes / "day/bar", tmp_path / "images")
    (directory / "3.png").write_bytes(b"not a picture")
    code, rows, stderr = predict(capsys, run, directory)
    assert "1 unreadable image" in code and f"Cannot read {directory / '3.png'}" in stderr and len(rows) == 1 + 11


@pytest.mark.skipif(os.name == "nt", reason="these names cannot exist on Windows")
def test_unusual_paths_are_escaped_and_still_open(run, shapes, tmp_path, capsys, monkeypatch):
    names = ["=1+1.png", "+a.png", "@b.png", "-c.png", " =d.png", 'e,"f".png', "g\nh.png", "i\r=j.png", "犬.png"]
    for name in names:
        shutil.copy(shapes / "day/bar/0.png", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    _, (_, *rows), _ = predict(capsys, run, ".")
    assert sorted(Path(path).name for path, _, _ in rows) == sorted(names)
    assert all(Path(path).is_file() and path.lstrip()[0] not in "=+-@" for path, _, _ in rows)


def test_csv_escapes_labels_but_not_numbers():
    out = io.StringIO()
    write_csv([{"label": label, "score": -0.25} for label in ("=SUM(A1)", "-1", "-1+2", "dog")], out)
    assert out.getvalue().split() == ["label,score", "'=SUM(A1),-0.25", "-1,-0.25", "'-1+2,-0.25", "dog,-0.25"]


@pytest.mark.slow
def test_closed_pipe_prints_no_error(run, shapes):
    command = [sys.executable, "-m", "advstyle", "predict", run, shapes]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_invalid_input_fails_before_first_row(run, shapes, tmp_path):
    with pytest.raises(InputError, match="`top` does not apply"):
        advstyle.predict(run, shapes, top=3)
    with pytest.raises(InputError, match="No such file"):
        advstyle.predict(run, [shapes, tmp_path / "absent"])
