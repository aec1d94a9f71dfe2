import os

import numpy as np
import pytest
import torch

from advstyle.devices import DeviceContext
from advstyle.runs.sweep import Trial
from advstyle.studies.execution import allocate_slots, create_slurm_executor
from advstyle.studies.features import _sample_class_matched_pairs


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)


@pytest.mark.parametrize(("jobs", "threads"), [(None, [8]), (3, [2] * 3), (20, [1] * 8)])
def test_allocate_slots_does_not_oversubscribe_cores(eight_cores, jobs, threads):
    assert [slot.thread_count for slot in allocate_slots("cpu", jobs)] == threads


@pytest.mark.parametrize(
    ("device", "jobs", "gpu_indices"), [("auto", None, "01"), ("cuda", 3, "010"), ("cuda:1", 2, "11")]
)
def test_allocate_slots_assigns_gpus_round_robin(eight_cores, monkeypatch, device, jobs, gpu_indices):
    monkeypatch.setattr(DeviceContext, "create", lambda _: DeviceContext(torch.device("cuda"), torch.float32))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [slot.device for slot in allocate_slots(device, jobs)] == [f"cuda:{index}" for index in gpu_indices]


def test_trial_directory_is_unique_and_inside_sweep():
    names = ["a/b", "a:b", "a-b", "..", "", "x" * 300, "x" * 301]
    directories = {Trial(name, name, 0).directory for name in names}
    assert len(directories) == len(names)
    assert all(len(parts := f.split("/")) == 3 and ".." not in parts and len(f) < 140 for f in directories)


def test_class_matched_pairs_have_equal_labels():
    labels = np.array([0] * 8 + [1] * 2 + [0] * 3 + [1] * 6 + [2])
    source_indices, target_indices = _sample_class_matched_pairs(
        labels, np.arange(10), np.arange(10, 20), np.random.default_rng(0)
    )
    assert (
        sorted(labels[source_indices]) == sorted(labels[target_indices]) == [0, 0, 0, 1, 1]
        and source_indices.max() < 10 <= target_indices.min()
    )


def test_slurm_options_reach_batch_script(monkeypatch, tmp_path):
    submitit = pytest.importorskip("submitit")
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda _: 2))
    executor = create_slurm_executor(tmp_path, "partition=gpu,time=90,cpus-per-task=6", 5, "auto")._executor
    script = executor._make_submission_file_text("run", "0")
    assert all(f"--{line}" in script for line in ("partition=gpu", "time=90", "cpus-per-task=6", "gpus-per-node=1"))
    assert executor.parameters["array_parallelism"] == 5
