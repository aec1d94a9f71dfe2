"""Calibration, recall thresholds and exports on an imbalanced data set."""

import csv
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import advstyle
from advstyle import InputError
from advstyle.cli import main
from tests.tiny import TINY, to_flags

pytestmark = pytest.mark.slow

GUIDE = Path(__file__).parents[2] / "docs/shipping.md"
SETTINGS = {**TINY, "image_size": 16, "steps": 40, "sampler": "classes", "method": "none", "augment": "none"}


def write_parts(directory, sizes=(("line-a", 800), ("line-b", 200))):
    """Write a data set in which 5% of the parts have a darker spot on average. Domains differ in brightness."""
    rng = np.random.default_rng(0)
    rows = ["id,label,domain,split"]
    (directory / "images").mkdir(parents=True)
    for brightness, (line, count) in enumerate(sizes):
        for number in range(count):
            pixels = np.full((16, 16, 3), 120.0 + brightness)
            faulty = number % 20 == 0
            pixels[4:12, 4:12] -= 12 * rng.normal(3 + 2 * faulty)
            pixels[0] = rng.integers(118, 123, (16, 3))  # avoids duplicate images
            Image.fromarray(pixels.astype(np.uint8)).save(directory / f"images/{line}-{number}.png")
            split = "train" if number < 400 else "val"
            rows.append(f"{line}-{number},{'defect' if faulty else 'good'},{line},{split}")
    (directory / "parts.csv").write_text("\n".join(rows))
    return directory / "parts.csv"


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(list(map(str, arguments)))
    assert not end.value.code
    return capsys.readouterr()


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="module")
def run(parts, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "it's a $run"
    advstyle.train(parts, "line-a", out=out, **SETTINGS)
    return out


def read_rows(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8"))))


def test_export_preserves_recall_threshold(parts, tmp_path, capsys, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    arguments = [
        "train",
        parts,
        "--source",
        "line-a",
        "--recall",
        "defect=0.95",
        "--out",
        "my run",
        *to_flags(SETTINGS),
    ]
    table, stderr = run_command(capsys, *arguments)
    result = json.loads(Path("my run/result.json").read_text())
    recall = result["scores"]["targets"]["line-b"]["recall"]["defect"]
    assert table.index("balanced accuracy") < table.index("  accuracy")
    assert re.search(rf"line-b +defect +{recall:.1f} \(", table)
    assert "rests on 20 of its images" in stderr and "too few" not in stderr
    assert result["scores"]["source_val"]["recall"]["defect"] == 100 and result["threshold"]["offset"] > 0
    assert "recall of defect" in Path("my run/report.html").read_text()

    run_command(capsys, *shlex.split(stderr.splitlines()[-1])[1:])
    advstyle.export("my run", out="model.safetensors")
    images = sorted(parts.parent.glob("images/line-b*"))
    rows = list(advstyle.predict("my run", images, probabilities=True, precision="float32"))
    blocks = [code for code in re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.S) if "advstyle" not in code]
    script = "\n".join(["import sys; sys.modules['advstyle'] = None", *blocks, "print(probabilities.tolist())"])
    process = subprocess.run([sys.executable, "-c", script, *(r["path"] for r in rows)], capture_output=True, text=True)
    assert process.stdout.splitlines()[:2] == [str([row["label"] for row in rows])] * 2, process.stderr
    actual = np.array([[row["defect"], row["good"]] for row in rows])
    assert np.allclose(json.loads(process.stdout.splitlines()[2]), actual, atol=1e-4)
    flagged = np.array([row["label"] == "defect" for row in rows])
    assert (flagged == (actual[:, 0] > result["threshold"]["probability"])).all()
    faulty = np.array([int(row["path"].stem.split("-")[-1]) % 20 == 0 for row in rows])
    assert 100 * flagged[faulty].mean() == pytest.approx(recall)


def test_calibration_changes_probabilities_but_not_labels(run, parts, tmp_path):
    images = sorted(parts.parent.glob("images/line-a*"))
    rows = list(advstyle.predict(run, images, probabilities=True))
    assert 0.02 < np.mean([row["defect"] for row in rows]) < 0.09
    assert all(row["probability"] == row[row["label"]] for row in rows)
    plan = json.loads((shutil.copytree(run, tmp_path / "run") / "run.json").read_text())
    del plan["calibration"]
    (tmp_path / "run/run.json").write_text(json.dumps(plan))
    plain = list(advstyle.predict(tmp_path / "run", images, probabilities=True))
    assert [row["label"] for row in plain] == [row["label"] for row in rows]
    assert np.mean([row["defect"] for row in plain]) > 0.12


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_recall_after_training_changes_only_labels(run, parts, tmp_path, precision):
    before = {path: path.read_bytes() for path in run.iterdir()}
    options = {"domain": "line-b", "predictions": tmp_path / "rows.csv"}
    default_result = advstyle.evaluate(run, parts, **options)
    default_rows = read_rows(tmp_path / "rows.csv")
    recall_result = advstyle.evaluate(run, parts, recall="Defect=95%", precision=precision, **options)
    rows = read_rows(tmp_path / "rows.csv")
    assert default_result["threshold"] is None and recall_result["threshold"]["recall"] == 0.95
    assert sum(r["predicted"] == "defect" for r in rows) > sum(r["predicted"] == "defect" for r in default_rows)
    assert np.allclose(*([float(r["defect"]) for r in table_rows] for table_rows in (rows, default_rows)), atol=0.05)
    paths = [parts.parent / row["path"] for row in rows]
    exact = {r["path"]: r["label"] for r in advstyle.predict(run, paths, recall={"defect": 0.95}, precision="float32")}
    assert [exact[path] for path in paths] == [row["predicted"] for row in rows]
    assert before == {path: path.read_bytes() for path in run.iterdir()}


def test_scores_match_prediction_rows(run, parts, tmp_path):
    result = advstyle.evaluate(run, parts, predictions=tmp_path / "rows.csv")
    rows = read_rows(tmp_path / "rows.csv")
    assert len(rows) == 1000 and sum(row["trained_on"] == "1" for row in rows) == 400
    labels, predicted, probabilities = zip(
        *((r["label"], r["predicted"], float(r["defect"])) for r in rows[800:]), strict=True
    )
    score = result["scores"]["line-b"]
    assert result["balanced_accuracy"]["line-b"] == pytest.approx(
        100 * metrics.balanced_accuracy_score(labels, predicted)
    )
    assert score["precision"]["defect"] == pytest.approx(
        100 * metrics.precision_score(labels, predicted, pos_label="defect")
    )
    assert score["auc"] == pytest.approx(
        100 * metrics.roc_auc_score(np.equal(labels, "defect"), probabilities), abs=0.05
    )


def test_evaluate_overwrites_only_prediction_files(run, parts, tmp_path):
    options = {"domain": "line-b"}
    advstyle.evaluate(run, parts, predictions=tmp_path / "earlier.csv", **options)
    (tmp_path / "noted.csv").write_text((tmp_path / "earlier.csv").read_text().replace("\n", ",note\n"))
    (tmp_path / "mine.csv").write_text("path,label\n")
    (tmp_path / "link.csv").symlink_to(parts)
    for path in (parts, run / "result.json", *(tmp_path / f"{name}.csv" for name in ("noted", "mine", "link"))):
        before = path.read_bytes()
        with pytest.raises(InputError, match=r"Choose another (file|`predictions`)"):
            advstyle.evaluate(run, parts, predictions=path, **options)
        assert path.read_bytes() == before
    with pytest.raises(InputError, match="inside the data"):
        advstyle.evaluate(run, parts.parent, predictions=parts.parent / "metadata.csv")


def test_class_columns_get_prefix_on_name_conflict(shapes, tmp_path):
    for old, new in (("bar", "label"), ("post", "=post")):
        shutil.copytree(shapes / "day" / old, tmp_path / "data" / new)
    advstyle.train(tmp_path / "data", out=tmp_path / "run", **TINY)
    row = next(advstyle.predict(tmp_path / "run", tmp_path / "data", probabilities=True))
    assert list(row) == ["path", "label", "probability", "probability_=post", "probability_label"]


@pytest.mark.parametrize(
    ("recall", "message"),
    [
        ("defcet=0.9", "mean 'defect'"),
        ("defect=1.5", "at most 1"),
        ("defect=0", "above 0"),
        ("defect=most", "such as 0.95"),
        ("0.95", "CLASS=FRACTION"),
        ("", "one class"),
        (["defect=0.9", "good=0.9"], "one class"),
    ],
)
def test_invalid_recall_is_rejected_before_writing(run, parts, tmp_path, recall, message):
    with pytest.raises(InputError, match=message):
        advstyle.export(run, out=tmp_path / "model.safetensors", recall=recall)
    with pytest.raises(InputError, match=message):
        advstyle.train(parts, "line-a", out=tmp_path / "run", recall=recall, **SETTINGS)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_threshold_warns_on_small_sample(run, tmp_path, capsys):
    stderr = run_command(capsys, "export", run, "--recall", "defect=0.99", "--out", tmp_path / "model.safetensors").err
    assert "rests on 20 of its images" in stderr and "needs at least 99" in stderr


def test_format_1_run_has_balanced_scores_and_rejects_recall(tmp_path):
    old = Path(__file__).parents[1] / "inference/format-1/run"
    assert "balanced accuracy" in str(advstyle.report(old, out=tmp_path))
    with pytest.raises(InputError, match="earlier advstyle"):
        advstyle.export(old, out=tmp_path / "model.safetensors", recall="bar=0.9")


def test_report_shows_confident_errors_and_export_command(run, parts, tmp_path):
    advstyle.evaluate(run, parts, domain="line-b", predictions=tmp_path / "rows.csv", precision="float32")
    errors = {r["path"]: float(r["probability"]) for r in read_rows(tmp_path / "rows.csv") if r["correct"] == "0"}
    captions = [
        s["caption"] for s in json.loads((run / "samples.json").read_text())["domains"]["line-b"] if s["mistake"]
    ]
    assert [errors[caption.split()[-1]] for caption in captions] == pytest.approx(
        sorted(errors.values())[::-1][:8], 1e-4
    )
    report = advstyle.report(run, out=tmp_path)
    assert captions[0] in report.page.read_text()
    assert shlex.split(str(report.ship).splitlines()[-1]) == ["advstyle", "export", str(run), "--out", "model.onnx"]


def test_predict_does_not_import_scoring_libraries(run, parts):
    call = f"list(advstyle.predict({str(run)!r}, {str(parts.parent / 'images/line-a-0.png')!r}, recall='defect=0.9'))"
    script = f"import sys, advstyle; {call}; print(*{{'sklearn', 'scipy.stats', 'scipy.optimize'}} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", script]).strip()


def test_dry_run_prints_plan_without_writing(parts, tmp_path, capsys):
    arguments = ["train", parts, "--source", "line-a", "--out", tmp_path / "run", "--dry-run", *to_flags(SETTINGS)]
    plan = run_command(capsys, *arguments).out
    assert all(text in plan for text in ("400 images of line-a", "line-b (200 images)", "40 steps of 16", " GB"))
    assert re.search(r"time +roughly \d", plan) and not list(tmp_path.iterdir())
