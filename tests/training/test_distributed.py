"""Two real processes under torchrun, on this machine's loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import advstyle
from advstyle.training.builder import list_objective_names
from tests.tiny import to_flags
from tests.training.ranks import INTERRUPT_STEP, SETTINGS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")]
every_objective = pytest.mark.parametrize("objective", list_objective_names())


def run_torchrun(module, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "-m", module]
    process = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *arguments],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    return process


def are_weights_equal(one, other):
    actual, expected = (load_file(run / "model.safetensors") for run in (one, other))
    return all(actual[key].equal(expected[key]) for key in expected)


@pytest.fixture(scope="module")
def output_directory(shapes, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    run_torchrun("tests.training.ranks", shapes, output_directory)
    return output_directory


@pytest.fixture(scope="module")
def ranks(output_directory):
    return [json.loads((output_directory / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@every_objective
def test_ranks_share_sigma_and_sample_different_noise_and_images(ranks, objective):
    first, second = (rank["objectives"][objective] for rank in ranks)
    assert first["sigma"] == second["sigma"] and first["sigma"][0] != first["sigma"][-1]
    for name in ("noise", "batches"):
        assert all(actual != expected for actual, expected in zip(first[name], second[name], strict=True))
    assert len(first["batches"][0]) == SETTINGS["batch_size"] // 2


@every_objective
def test_distributed_resume_gives_identical_weights(output_directory, ranks, objective):
    assert ranks[1]["objectives"][objective]["steps_after_break"] == SETTINGS["steps"] - INTERRUPT_STEP
    assert are_weights_equal(output_directory / objective, output_directory / f"{objective}-resumed")


def test_distributed_scoring_counts_every_image_once(shapes, output_directory, ranks):
    first, second = (rank["objectives"]["plain"]["scored"] for rank in ranks)
    assert first and second and len({*first, *second}) == 2 * 36 + 3
    assert len(first + second) == 2 * 36 + 2 * 3  # validation's outputs are gathered whole, to calibrate on
    single_process_result = advstyle.evaluate(
        output_directory / "plain", shapes, domain=["dusk", "fog"], device="cpu", precision="float32"
    )
    assert (
        json.loads((output_directory / "plain/result.json").read_text())["scores"]["targets"]
        == single_process_result["scores"]
    )


def test_only_rank_zero_writes_files(ranks):
    assert ranks[0]["written"] and not ranks[1]["written"]


def test_process_group_threads_stop_before_exit(ranks):
    for rank in ranks:
        assert rank["threads_at_exit"] and not [name for name in rank["threads_at_exit"] if "gloo" in name]


def test_cli_resumes_under_torchrun_and_logs_once(shapes, output_directory):
    out = output_directory / "interrupted"
    process = run_torchrun("advstyle", "train", shapes, "--source", "day", "--out", out, *to_flags(SETTINGS))
    assert process.stderr.count(f"Resuming from step {INTERRUPT_STEP}.") == process.stdout.count("unseen, pooled") == 1
    assert json.loads((out / "result.json").read_text())["hardware"]["processes"] == 2
    assert are_weights_equal(output_directory / "plain", out)
