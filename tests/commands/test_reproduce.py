import json
from statistics import fmean, stdev

import pytest

import advstyle
from advstyle import InputError
from advstyle.cli import main
from advstyle.studies.plan import plan_sweep
from advstyle.studies.study import list_builtin_studies, load_study
from tests.tiny import TINY

ROW_SELECTIONS = {
    "table1": "resnet18,resnet18+padain,resnet18+efdmix,jigen+advstyle,fact+advstyle",
    "table3": None,
    "table4": "none,conv1,to-res4",
    "table5": None,
    "figure4": "none,advstyle",
    "figure5": "none,lambda=0.5,lambda=20",
    "leave-one-out": "none,mixstyle",
}


@pytest.mark.slow
@pytest.mark.parametrize("study", ROW_SELECTIONS)
def test_paper_study_runs_end_to_end(study, shapes, tmp_path):
    settings = {**TINY, "steps": 2, "image_size": 36}
    report = advstyle.reproduce(
        study, shapes, out=tmp_path, rows=ROW_SELECTIONS[study], sources="day", seeds=1, **settings
    )
    assert not report.failures and len(report.results.runs) == len(report.results.sweep.rows) > 1
    assert "backbone is test_resnet, not resnet" in str(report) and "the length is 2 steps, not" in str(report)
    assert "Published mean" not in str(report)  # only one of the three sources ran
    assert report.ship is None
    published = any(row.published for row in report.results.sweep.rows)
    assert ("Published figures" in report.page.read_text(encoding="utf-8")) == published
    if study == "figure4":
        analysis = json.loads((tmp_path / "advstyle/day/seed0/features.json").read_text())
        assert set(analysis["a_distance"]) == {"dusk", "fog"} and len(analysis["tsne"]["day"]) == 36
        assert "A-distance" in str(report) and "t-SNE of the features" in report.page.read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "rows"),
    [
        ("methods", "advstyle-bounded,advstyle-iterative"),
        ("ablation", "default,no-clutter"),
        ("backbones", "resnet18*"),
        ("adversary", "cnn-adamw0.001-60-*bounded"),
    ],
)
def test_project_study_runs_end_to_end(study, rows, shapes, tmp_path):
    settings = {name: value for name, value in TINY.items() if name != "recipe"}
    report = advstyle.reproduce(study, shapes, out=tmp_path, rows=rows, sources="day", seeds=1, **settings)
    assert not report.failures and len(report.results.runs) == 2


@pytest.mark.parametrize("name", [n for n in list_builtin_studies() if "task" not in load_study(n).settings])
def test_builtin_study_rows_have_distinct_valid_settings(name, shapes, tmp_path):
    rows = plan_sweep(load_study(name), shapes, tmp_path, {}, sources="day").sweep.rows
    assert len({json.dumps([row.settings, row.protocol]) for row in rows}) == len(rows)
    assert not any(row.departures for row in rows)


def test_table1_published_mean_and_std_match_columns():
    rows = load_study("table1").rows
    assert len(rows) == 24
    for row in rows:
        *cells, mean, std = row.published.values()
        accuracies = [float(cell.split()[0]) for cell in cells]
        assert (mean, std) == pytest.approx(
            (fmean(accuracies), stdev(accuracies)), abs=0.35
        )  # one published Std. is off by 0.3


def test_dry_run_rejects_unknown_sites(shapes):
    with pytest.raises(InputError, match="conv1"):
        advstyle.reproduce("table4", shapes, rows="conv1", dry_run=True, **{**TINY, "backbone": "test_convnext"})


def test_dry_run_counts_steps_and_writes_nothing(shapes, tmp_path):
    cost = advstyle.reproduce("table5", shapes, out=tmp_path / "out", rows="advstyle-*", dry_run=True, **TINY)
    assert sum(cost.steps.values()) == 2 * 3 * 3 * 4 and cost.total > 0 and "18 runs to do" in str(cost)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("arguments", "expected"), [([], "table4"), (["table4", "--list"], "to-res2")])
def test_reproduce_lists_studies_and_rows(arguments, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["reproduce", *arguments])
    assert expected in capsys.readouterr().out


def test_override_that_makes_rows_identical_is_rejected(shapes):
    with pytest.raises(InputError, match="resnet18 and resnet50 the same"):
        advstyle.reproduce("table1", shapes, rows="resnet18,resnet50", dry_run=True, **TINY)


def test_caller_settings_override_study_file(shapes, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("Recipe: quick\nsources: [[day, fog]]\nseeds: [7]\nrows:\n  a:\n  b: {settings: {lr: 0.5}}\n")
    jobs = plan_sweep(load_study(path), shapes, tmp_path, {"steps": 9}).jobs
    assert [(job.sources, job.settings.seed, job.settings.steps, job.settings.lr) for job in jobs] == [
        (["day", "fog"], 7, 9, 0.004),
        (["day", "fog"], 7, 9, 0.5),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title: x", "needs 'rows'"),
        ("rows: [a, b]", "`name: value` lines"),
        ("rows: {a: {setings: {}}}", "Did you mean 'settings'"),
        ("rows: {a: {settings: {sites: [[3]]}}}", "a list of names"),
        ("rows: {a: {settings: {split_seed: 1}}}", "must be equal in all rows"),
        ("rows: {a: {x: big}}", "should be a valid number"),
        ("rows: {a: {}, A: {}}", "letter case"),
    ],
)
def test_load_study_reports_file_and_error(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=f"mine.yaml: .*{message}"):
        load_study(tmp_path / "mine.yaml")
