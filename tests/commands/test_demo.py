import pytest
from PIL import Image

import advstyle


@pytest.mark.slow
def test_demo_trains_both_methods_and_writes_figure_and_report(tmp_path, capsys):
    report = advstyle.demo(out=tmp_path, seeds=1, steps=40)
    assert "synthetic" in capsys.readouterr().err
    assert list(report.verdicts) == ["advstyle"]
    assert all(run["source_val"] > 50 for run in report.results.runs.values())
    assert Image.open(tmp_path / "demo.png").width > 1000
    assert "advstyle" in report.page.read_text()


def test_demo_rejects_directory_with_unrelated_files(tmp_path):
    (tmp_path / "demo.png").write_text("mine")
    with pytest.raises(advstyle.InputError, match="other files"):
        advstyle.demo(out=tmp_path)
    assert (tmp_path / "demo.png").read_text() == "mine"
