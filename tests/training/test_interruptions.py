"""`advstyle train` in subprocesses that receive SIGINT or SIGKILL, or run out of disk space."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import timm
from safetensors.torch import load_file, save_file

from tests.tiny import TINY, to_flags
from tests.training.child import run_command

resource = pytest.importorskip("resource")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and POSIX signals")]

SETTINGS = {**TINY, "steps": 24, "batch_size": 8, "checkpoint_seconds": 0}


class TrainProcess:
    """Runs the command in a subprocess, forked from a server that has already imported PyTorch."""

    def __init__(self, data, out, source="day", **settings):
        self.out = out
        self.log = out.with_name(f"{out.name}-{time.monotonic_ns()}.log")
        arguments = ["train", str(data), "--source", source, "--out", str(out), *to_flags({**SETTINGS, **settings})]
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["advstyle.commands.train", "advstyle.cli", "advstyle.ops.cpu", "torch._dynamo"])
        self.process = context.Process(target=run_command, args=(arguments, dict(os.environ), self.log), daemon=True)
        self.process.start()

    def pause_after_checkpoint(self):
        while not (self.out / "checkpoint.safetensors").exists():
            assert self.process.is_alive(), self.log.read_text()
            time.sleep(0.002)
        os.kill(self.process.pid, signal.SIGSTOP)
        return self

    def wait_for_exit(self):
        """Return the exit code and the output."""
        if self.process.is_alive():
            os.kill(self.process.pid, signal.SIGCONT)
        self.process.join(300)
        output = self.log.read_text()
        assert "Traceback" not in output
        return self.process.exitcode, output

    def get_error(self):
        code, output = self.wait_for_exit()
        assert code == 1 and output.count("Error:") == 1, output
        return output.splitlines()[-1]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


@pytest.fixture(scope="module")
def reference_run(shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    assert TrainProcess(shapes, out).wait_for_exit()[0] == 0
    return out


@pytest.mark.parametrize("failure", ["ctrl-c", "kill", "full disk"])
def test_resume_after_failure_matches_uninterrupted_run(shapes, reference_run, tmp_path, failure):
    out = tmp_path / "run"
    interrupted = TrainProcess(shapes, out).pause_after_checkpoint()
    if failure == "full disk":
        resource.prlimit(interrupted.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        assert "Cannot write" in interrupted.get_error()
    elif failure == "ctrl-c":
        os.kill(interrupted.process.pid, signal.SIGINT)
        code, output = interrupted.wait_for_exit()
        assert code == 130 and "The same command resumes" in output
    else:
        interrupted.process.kill()
        interrupted.process.join()
    assert not (out / "result.json").exists()

    code, output = TrainProcess(shapes, out).wait_for_exit()
    assert code == 0 and "Resuming from step" in output
    actual, expected = (load_file(run / "model.safetensors") for run in (out, reference_run))
    assert actual.keys() == expected.keys() and all(actual[key].equal(expected[key]) for key in actual)
    results = [json.loads((run / "result.json").read_text()) for run in (out, reference_run)]
    assert results[0]["history"] == results[1]["history"]
    assert read_files(out).keys() == read_files(reference_run).keys()  # no partial file remains


def test_locked_run_directory_is_rejected_and_first_run_finishes(shapes, tmp_path):
    live = TrainProcess(shapes, tmp_path / "run").pause_after_checkpoint()
    try:
        message = TrainProcess(shapes, tmp_path / "run").get_error()
    finally:
        code, _ = live.wait_for_exit()
    assert "live run" in message and code == 0


def test_resume_rejects_different_settings_sources_and_data(shapes, reference_run, tmp_path):
    before = read_files(reference_run)
    assert "lr is 0.05 there and 0.01 now" in TrainProcess(shapes, reference_run, lr=0.01).get_error()
    assert "other sources" in TrainProcess(shapes, reference_run, source="fog").get_error()
    changed = shutil.copytree(shapes, tmp_path / "shapes")
    shutil.copy(changed / "fog/bar/0.png", changed / "day/bar/0.png")
    assert "other data" in TrainProcess(changed, reference_run).get_error()
    assert read_files(reference_run) == before


def test_output_directory_with_unrelated_files_is_rejected(shapes, tmp_path):
    (out := tmp_path / "thesis").mkdir()
    (out / "result.json").write_text("mine")
    assert "already holds other files" in TrainProcess(shapes, out).get_error()
    assert read_files(out) == {"result.json": b"mine"}


def test_nonfinite_loss_stops_training_and_keeps_finite_checkpoint(shapes, tmp_path):
    out = tmp_path / "run"
    message = TrainProcess(shapes, out, lr=1e9).get_error()
    assert "not finite" in message and "--lr" in message
    assert all(tensor.isfinite().all() for tensor in load_file(out / "checkpoint.safetensors").values())
    assert not (out / "model.safetensors").exists()


def test_weights_of_another_architecture_are_rejected(shapes, tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors")
    assert (
        "does not hold test_resnet"
        in TrainProcess(shapes, tmp_path / "run", weights=tmp_path / "vit.safetensors").get_error()
    )
    assert not read_files(tmp_path / "run")


def test_failed_weights_download_prints_one_error(shapes, tmp_path):
    command = [sys.executable, "-m", "advstyle", "train", shapes, "--source", "day", "--out", tmp_path / "run"]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    process = subprocess.run(
        command + to_flags({**TINY, "weights": "pretrained"}), env=offline, capture_output=True, text=True
    )
    [message] = [line for line in process.stderr.splitlines() if "of related images" not in line]
    assert process.returncode == 1
    assert message.startswith("Error: Cannot load the weights")
    assert "--weights" in message
    assert not read_files(tmp_path / "run")
