"""Data options and names that are not UTF-8, through every command."""

import json
import logging
import pickle
import sys

import pytest

import advstyle
from advstyle.cli import main
from advstyle.data.options import DataOptions
from advstyle.studies.execution import SweepData
from tests.data.samples import write_image_tree
from tests.tiny import TINY, to_flags

COLUMNS = {"label_column": "defect", "domain_column": "line", "group": "reel"}
SHORT = TINY | {"steps": 1, "method": "none"}


@pytest.fixture
def export(tmp_path):
    root = write_image_tree(tmp_path / "data", "train_images", count=40)
    rows = [f"{n},{n % 2},{'AB'[n // 20]},r{n // 4}" for n in range(40)]
    (root / "train.csv").write_text("\n".join(["id,defect,line,reel", *rows]))
    return root


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert not exit_info.value.code
    return capsys.readouterr().out


@pytest.mark.slow
def test_flags_select_columns(export, tmp_path, capsys):
    assert "10 groups by reel" in run_command(capsys, "check", export, *to_flags(COLUMNS))
    run_command(capsys, "train", export, "--source", "all", "--out", tmp_path / "run", *to_flags(COLUMNS | SHORT))
    data = json.loads((tmp_path / "run/result.json").read_text())["data"]
    assert data["sources"] == ["A", "B"] and data["split"]["groups"] == {"column": "reel", "train": 9, "val": 1}
    scored = json.loads(run_command(capsys, "evaluate", tmp_path / "run", export, "--json", *to_flags(COLUMNS)))
    assert sum(scored["trained_on"].values()) == 36


def test_sweep_rejects_changed_grouping(export, tmp_path):
    settings = TINY | {"steps": 1, "seeds": 1, "source": "A", "out": tmp_path / "sweep"}
    assert not advstyle.compare(export, "none", **COLUMNS, **settings).failures
    with pytest.raises(advstyle.InputError, match="other data"):
        advstyle.compare(export, "none", **COLUMNS | {"group": "none"}, **settings)
    restored = pickle.loads(pickle.dumps(SweepData(export, "classification", DataOptions(**COLUMNS))))
    assert restored.catalog.groups.column == "reel"


def test_commands_accept_non_utf8_paths(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # pytest-xdist cannot serialize a captured log with surrogates
    sys.stderr.reconfigure(errors="backslashreplace")  # as Python sets it, and pytest does not
    data, out = (
        write_image_tree(tmp_path / "d\udce9", "a\udce9 b\udce9", "c\udce9 dog", "f\udce9", count=3),
        tmp_path / "r\udce9",
    )
    assert "c\\udce9" in run_command(capsys, "check", data)
    run_command(capsys, "train", data, "--source", "a\udce9", "--out", out, *to_flags(SHORT))
    assert "b\\udce9" in run_command(capsys, "evaluate", out, data, "--domain", "b\udce9")
    run_command(capsys, "report", out)
    assert "b\\udce9" in (out / "report.html").read_text(encoding="utf-8")


def test_stored_column_is_optional_but_validated(export, tmp_path):
    advstyle.train(export, "A", out=tmp_path / "run", **COLUMNS, **SHORT)
    rows = [row.split(",") for row in (export / "train.csv").read_text().splitlines()]

    def evaluate_domains(rows):
        (export / "train.csv").write_text("\n".join(map(",".join, rows)))
        return list(advstyle.evaluate(tmp_path / "run", export)["accuracy"])

    assert (
        evaluate_domains([row[:3] for row in rows]) == ["A", "B"]
        and len(evaluate_domains([row[:2] for row in rows])) == 1
    )
    rows[5][2] = ""
    with pytest.raises(advstyle.InputError, match="line 6"):
        evaluate_domains(rows)
