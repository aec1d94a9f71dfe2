import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

import advstyle
from advstyle import InputError
from advstyle.cli import main
from advstyle.data import scan
from advstyle.reporting import main_table
from advstyle.runs.directory import lock_output_directory
from advstyle.runs.sweep import read_sweep
from tests.tiny import TINY, to_flags

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FAULTY_MODULE = "tests.studies.faulty"


def run_compare(data, out, methods="none,dsu", **options):
    return advstyle.compare(data, methods, out=out, **{"seeds": 1, "sources": "day", **TINY, **options})


def get_result_mtimes(out):
    return {str(path.parent.relative_to(out)): path.stat().st_mtime_ns for path in out.glob("*/*/*/result.json")}


def read_result(out, run):
    return json.loads((out / run / "result.json").read_text())


@pytest.fixture(scope="module")
def sweep(shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    return out, run_compare(shapes, out, None, seeds=2)


def test_compare_defaults_to_plain_strong_and_advstyle(sweep):
    out, report = sweep
    settings = [read_result(out, f"{row}/day/seed1")["settings"] for row in ("plain", "strong", "advstyle")]
    assert [(s["method"], s["objective"], s["seed"]) for s in settings] == [
        ("none", "plain", 1),
        ("none", "views", 1),
        ("advstyle", "plain", 1),
    ]
    gains = [
        read_result(out, f"advstyle/day/seed{n}")["target_pooled"]
        - read_result(out, f"plain/day/seed{n}")["target_pooled"]
        for n in (0, 1)
    ]
    verdict = report.verdicts["advstyle"]
    assert verdict.pooled.mean == pytest.approx(sum(gains) / 2)
    assert verdict.over_control is None  # under the quick recipe, the control also differs in its objective
    assert str(verdict) in str(report) and report.page.exists()


def test_trials_are_ordered_by_seed_and_use_one_split(sweep):
    out, _ = sweep
    assert [cell.seed for cell in read_sweep(out).trials] == [0, 0, 0, 1, 1, 1]
    assert len({read_result(out, run)["data"]["split"]["hash"] for run in get_result_mtimes(out)}) == 1


def test_stored_files_have_no_paths_and_suffice_for_report(sweep, shapes, tmp_path):
    out, report = sweep
    for path in [*out.rglob("*.json"), *out.glob("*.*")]:
        assert str(shapes.parents[1]) not in path.read_text(encoding="utf-8")
    for path in [out / "sweep.json", *out.rglob("result.json")]:
        (tmp_path / path.relative_to(out)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / path.relative_to(out))
    assert str(advstyle.report(tmp_path)) == str(report) and main_table(tmp_path) == main_table(out)


def test_report_of_single_run_includes_samples(sweep, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["report", str(sweep[0] / "advstyle/day/seed0"), "--out", str(tmp_path)])
    assert "dusk" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "data:image/jpeg" in page and "Σ by layer" in page and "Verdict" not in page


def test_rerun_extends_sweep_without_repeating_runs(shapes, tmp_path):
    run_compare(shapes, tmp_path, "none", keep_weights=False)
    first = get_result_mtimes(tmp_path)
    assert not list(tmp_path.rglob("*.safetensors")) and not list(tmp_path.rglob("samples.json"))
    run_compare(shapes, tmp_path, "none", seeds=[0, 5])
    report = run_compare(shapes, tmp_path, "dsu", sources=["day", "dusk+fog"])
    assert first.items() <= get_result_mtimes(tmp_path).items()
    assert set(get_result_mtimes(tmp_path)) == {
        "none/day/seed0",
        "none/day/seed5",
        "dsu/day/seed0",
        "dsu/dusk+fog/seed0",
    }
    assert report.verdicts["dsu"].missing_columns == ("dusk+fog",)


def test_compare_rejects_changed_settings_changed_data_and_locked_directory(sweep, shapes, tmp_path):
    out, _ = sweep
    before = (out / "sweep.json").read_bytes()
    with pytest.raises(InputError, match="steps is 4 there and 5 now"):
        run_compare(shapes, out, "dsu", steps=5)
    with pytest.raises(InputError, match="protocol"):
        run_compare(shapes, out, "plain", protocol="leave-one-out")
    changed = shutil.copytree(shapes, tmp_path / "shapes")
    (changed / "fog/bar/0.png").unlink()
    with pytest.raises(InputError, match="other data"):
        run_compare(changed, out, "plain")
    with lock_output_directory(out, "sweep.json"), pytest.raises(InputError, match="in use"):
        run_compare(shapes, out, "plain")
    assert (out / "sweep.json").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "none,advstile"}, "Did you mean 'advstyle'"),
        ({"sources": "dya"}, "Did you mean 'day'"),
        ({"seeds": 0}, "count from 1"),
        ({"seeds": 10**12}, "count from 1"),
        ({"jobs": 0}, "at least 1"),
        ({"protocol": "leave-out"}, "Did you mean 'leave-one-out'"),
        ({"slurm": "partitoin=gpu"}, "Did you mean 'partition'"),
        ({"slurm": "gpu"}, "name=value"),
    ],
)
def test_compare_rejects_invalid_argument_before_writing(shapes, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_compare(shapes, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_leave_one_out_trains_on_remaining_domains(shapes, tmp_path):
    run_compare(shapes, tmp_path, "none", protocol="leave-one-out", sources="fog")
    run = read_result(tmp_path, "none/fog/seed0")
    assert run["data"]["sources"] == ["day", "dusk"] and list(run["accuracy"]) == ["fog"]


def test_single_domain_is_evaluated_on_corruptions(shapes, tmp_path):
    pytest.importorskip("imagecorruptions", exc_type=ImportError)
    report = run_compare(shapes / "day", tmp_path, "none", sources=None)
    assert len(read_result(tmp_path, "none/day/seed0")["accuracy"]) == 15 and "corrupted" in str(report)


def test_compare_loads_method_by_import_path(shapes, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    report = run_compare(shapes, tmp_path, "none,own_method:StyleJitter", method_options="p=1,amount=0.5")
    plain, custom = report.results.runs.values()
    assert custom["sites"] and custom["history"]["loss"] != plain["history"]["loss"]


def test_failed_run_is_recorded_and_retried(shapes, tmp_path, monkeypatch):
    report = run_compare(shapes, tmp_path, f"{FAULTY_MODULE}:RaisingLayer,none")
    assert report.failures == [f"{FAULTY_MODULE}:RaisingLayer, day, seed 0: RuntimeError: cannot use faulty.py"]
    assert "cannot use faulty.py" in report.page.read_text(encoding="utf-8") and len(get_result_mtimes(tmp_path)) == 1
    monkeypatch.setenv("DISABLE_FAULT", "1")
    assert (
        not run_compare(shapes, tmp_path, f"{FAULTY_MODULE}:RaisingLayer,none").failures
        and len(get_result_mtimes(tmp_path)) == 2
    )


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_killed_worker_fails_only_its_run(sweep, shapes, tmp_path, capsys):
    command = [
        "compare",
        str(shapes),
        "--out",
        str(tmp_path),
        "--methods",
        f"{FAULTY_MODULE}:KilledLayer,plain",
        *to_flags(TINY),
    ]
    with pytest.raises(SystemExit, match="1"):
        main([*command, "--seeds", "1", "--source", "day", "--jobs", "2"])
    assert "killed by signal 9" in capsys.readouterr().out
    actual, expected = (read_result(out, "plain/day/seed0")["history"]["loss"] for out in (tmp_path, sweep[0]))
    assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_sigint_stops_workers_and_sweep_resumes(shapes, tmp_path):
    pid_file = tmp_path / "worker.pid"
    out = tmp_path / "out"
    methods = f"none,{FAULTY_MODULE}:BlockingLayer"
    command = [
        "compare",
        shapes,
        "--out",
        out,
        "--methods",
        methods,
        "--seeds",
        "1",
        "--source",
        "day",
        *to_flags(TINY),
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "advstyle", *command],
        cwd=ROOT,
        env={**os.environ, "WORKER_PID_FILE": str(pid_file)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (pid_file.exists() and pid_file.read_text()):
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
        messages = process.communicate()[1]
    assert process.returncode == 130 and "Stopped." in messages and "Traceback" not in messages
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)
    assert "not yet finished: 1 of 2" in str(advstyle.report(out))
    assert not run_compare(shapes, out, methods).failures and len(get_result_mtimes(out)) == 2


@pytest.mark.parametrize(("cluster", "methods"), [("debug", f"{FAULTY_MODULE}:RaisingLayer,none"), ("local", "none")])
def test_slurm_jobs_run_through_submitit(shapes, tmp_path, cluster, methods):
    pytest.importorskip("submitit")
    report = run_compare(shapes, tmp_path, methods, slurm=f"cluster={cluster},partition=gpu,time=5")
    assert list(get_result_mtimes(tmp_path)) == ["none/day/seed0"] and len(report.failures) == methods.count(",")


def test_sweep_without_progress_accepts_new_settings(shapes, tmp_path):
    arguments = {"methods": "none", "sources": "day", "seeds": 1, "out": tmp_path}
    (invalid_weights := tmp_path.with_suffix(".pth")).write_text("no weights")
    assert advstyle.compare(shapes, **arguments, **{**TINY, "weights": invalid_weights}).failures
    assert not advstyle.compare(shapes, **arguments, **TINY).failures


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_worker_exits_when_parent_is_killed(shapes, tmp_path):
    pid_file = tmp_path / "worker.pid"
    arguments = ["compare", shapes, "--out", tmp_path / "out", "--methods", f"{FAULTY_MODULE}:BlockingLayer"]
    command = [sys.executable, "-m", "advstyle", *arguments, "--seeds", "1", "--source", "day", *to_flags(TINY)]
    environment = {**os.environ, "WORKER_PID_FILE": str(pid_file)}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not pid_file.exists():
            time.sleep(0.1)
        process.kill()
        process.communicate(timeout=60)  # returns only when the worker has also closed its standard error
    assert process.returncode == -signal.SIGKILL


def test_worker_is_replaced_after_failure_with_same_thread_count(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    report = run_compare(shapes, tmp_path, f"{FAULTY_MODULE}:ProcessReportingLayer", seeds=2, isolate=True)
    process_ids, thread_counts = zip(*(failure.split()[-2:] for failure in report.failures), strict=True)
    assert len({*process_ids, str(os.getpid())}) == 3
    assert thread_counts == ("1", "1")


def test_sweep_decodes_each_image_once(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("ADVSTYLE_CACHE", str(tmp_path / "cache"))
    decode_image = Mock(wraps=scan.decode_image)
    monkeypatch.setattr(scan, "decode_image", decode_image)
    report = run_compare(shapes, tmp_path / "out", "none", sources="day,fog")
    assert not report.failures
    assert decode_image.call_count == len(list(shapes.glob("*/*/*.png")))
