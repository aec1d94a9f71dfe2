import json
import subprocess

import pytest
from PIL import Image

import advstyle
from advstyle import InputError
from advstyle.datasets import generated
from tests.tiny import TINY


@pytest.mark.slow
def test_suite_repeats_seeds_only_for_default_sources(shapes, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in ("first", "second"):
        (data / name).symlink_to(shapes)
    datasets = {"first": {"source": "day"}, "second": {"source": "fog", "settings": {"target_limit": 6}}}
    study = {"settings": {**TINY, "steps": 1}, "seeds": 2, "sources": ["day", "fog"], "datasets": datasets}
    (file := tmp_path / "study.yaml").write_text(
        json.dumps({**study, "rows": {"none": {"settings": {"method": "none"}}}})
    )
    assert len(advstyle.reproduce(file, data, dry_run=True).seconds) == 6
    report = advstyle.reproduce(file, data, out=(out := tmp_path / "out"))
    results = {p.parent.relative_to(out).as_posix(): json.loads(p.read_text()) for p in out.rglob("result.json")}
    assert set(results) == {
        *("first/none/day/seed0", "first/none/day/seed1", "first/none/fog/seed0"),
        *("second/none/fog/seed0", "second/none/fog/seed1", "second/none/day/seed0"),
    }
    assert results["second/none/fog/seed0"]["scores"]["targets"]["day"]["count"] == 6
    others = report.build_tables()["others"]
    expected = sum(results["first/none/fog/seed0"]["balanced_accuracy"].values()) / 2
    assert (others.header[1], others.lines[0][1]) == ("first (fog)", f"{expected:.1f}")
    assert str(advstyle.report(out)) == str(report)


def test_build_dataset_from_pinned_commit_is_atomic(tmp_path, monkeypatch):
    (remote := tmp_path / "maker/cells").mkdir(parents=True)
    Image.new("RGB", (600, 512), "red").save(remote / "a.png")
    for step in ("init", "add .", "-c user.name=t -c user.email=t@example.com commit -m first", "rev-parse HEAD"):
        commit = subprocess.check_output(["git", *step.split()], cwd=remote, text=True).strip()
    redirect = {"COUNT": "1", "KEY_0": f"url.{tmp_path.as_uri()}/.insteadOf", "VALUE_0": "https://github.com/"}
    for name, value in redirect.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)

    def iter_samples(checkout):
        yield generated.Sample("lab", "red", "a", Image.open(checkout("maker/cells", commit, "a.png") / "a.png"))

    monkeypatch.setitem(generated.BUILDERS, "cells", (iter_samples, "a test"))
    generated.build_dataset("cells", tmp_path / "datasets/cells")
    assert Image.open(tmp_path / "datasets/cells/lab/red/a.jpg").size == (300, 256)
    commit = "0" * 40
    with pytest.raises(InputError, match="Cannot fetch"):
        generated.build_dataset("cells", tmp_path / "datasets/other")
    assert [path.name for path in (tmp_path / "datasets").iterdir()] == ["cells"]
