"""The jobs of a sweep, and their execution in this process, in worker processes or on a Slurm cluster.

This module imports PyTorch only inside functions, so that a worker can set its thread count first.
"""

import inspect
import logging
import multiprocessing
import os
import re
import shlex
import threading
import time
import traceback
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pebble

from advstyle import console
from advstyle.data.options import DEFAULT_DATA_OPTIONS, DataOptions
from advstyle.errors import AdvStyleError, InputError, TrainingError, make_unknown_name_error
from advstyle.runs import formats
from advstyle.runs.sweep import FEATURES, Trial
from advstyle.runtime import configure_allocator, count_cores
from advstyle.settings import Settings
from advstyle.settings.values import parse_pairs

if TYPE_CHECKING:
    import submitit

    from advstyle.data.catalog import Catalog
    from advstyle.data.scan import ScannedCatalog

logger = logging.getLogger(__name__)

_DIRECTORY_PREFIX_PATTERN = re.compile(r"(?<![\w/\\.])(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+")
_MAX_FAILURE_LENGTH = 1000
_SIGKILL_EXIT_CODE = -9
_SLURM_LOG_DIRECTORY = ".slurm"
_SLURM_CLUSTERS = ("slurm", "local", "debug")
_SLURM_DEFAULTS = {"job_name": "advstyle", "time": 240, "cpus_per_task": 4, "gpus_per_node": 1}


@dataclass
class SweepData:
    """The data set of a sweep, which each process lists and scans once. Only the fields are pickled."""

    path: str | Path
    task: str
    options: DataOptions = DEFAULT_DATA_OPTIONS

    @cached_property
    def catalog(self) -> "Catalog":
        """The images and labels. After the first scan, this is a `ScannedCatalog`."""
        from advstyle.data_pipeline import load_catalog

        return load_catalog(self.path, self.task, self.options)

    def get_scanned_catalog(self) -> "ScannedCatalog":
        """Return `catalog`, and scan it first unless that has been done."""
        from advstyle.data.scan import ScannedCatalog, scan_catalog

        if not isinstance(self.catalog, ScannedCatalog):
            self.catalog = scan_catalog(self.catalog)
        return self.catalog

    def cache_images(self, image_size: tuple[int, int], sources: Sequence[str]) -> str:
        """Decode the images into the disk cache, and return the data set's fingerprint. This pass also scans them."""
        from advstyle.data.scan import ScannedCatalog
        from advstyle.data.store import open_store

        with closing(open_store(self.catalog, image_size, sources)) as store:
            if not isinstance(self.catalog, ScannedCatalog):
                self.catalog = ScannedCatalog.from_scan(self.catalog, store.scan)
            return store.fingerprint

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SweepData, (self.path, self.task, self.options)


@dataclass(frozen=True)
class Job:
    """One training run of a sweep."""

    trial: Trial
    sources: list[str]
    settings: Settings
    out: Path
    features: bool = False  # whether to write `features.json`
    keep_weights: bool = True

    @property
    def finished(self) -> bool:
        """Whether all output files exist."""
        return (self.out / formats.RESULT_FILE).exists() and (not self.features or (self.out / FEATURES).exists())


Outcomes = Generator[tuple[Job, str | None], None, None]
"""Each job as it ends, with its failure message or None. Closing the generator stops the running jobs."""


def run_job(data: SweepData, job: Job) -> str | None:
    """Execute `job`. Return its failure message, or None if it succeeded."""
    from advstyle.training.run import run_training

    try:
        catalog = data.get_scanned_catalog()
        run_training(catalog, job.sources, job.out, job.settings)
        if job.features:
            from advstyle.studies.features import analyze_features

            analyze_features(catalog, job.sources, job.out, job.settings)
        if not job.keep_weights:
            for path in [*job.out.glob("*.safetensors"), job.out / formats.SAMPLES_FILE]:
                path.unlink(missing_ok=True)
    except Exception as error:  # a failed job must not stop the sweep
        if not isinstance(error, AdvStyleError | OSError):
            logger.info(traceback.format_exc())
        return format_failure(error)
    return None


def format_failure(error: BaseException) -> str:
    """Format `error` as one line for `sweep.json`, with absolute paths reduced to file names."""
    message = str(error) if isinstance(error, AdvStyleError) else f"{type(error).__name__}: {error}"
    single_line = " ".join(message.split())
    return _DIRECTORY_PREFIX_PATTERN.sub("", single_line)[:_MAX_FAILURE_LENGTH]


def run_in_process(data: SweepData, jobs: Sequence[Job]) -> Outcomes:
    """Execute `jobs` sequentially in this process."""
    for job in jobs:
        yield job, run_job(data, job)


@dataclass(frozen=True)
class WorkerSlot:
    """The resources of one worker process."""

    device: str
    thread_count: int


def allocate_slots(device: str, jobs: int | None) -> list[WorkerSlot]:
    """Divide this machine's GPUs (round-robin) and threads among worker processes.

    Args:
        device: The `device` setting. Without an index, a CUDA device means all GPUs.
        jobs: The number of workers. By default, one for each device.

    Returns:
        One slot for each worker, and at most one for each core.
    """
    import torch

    from advstyle.devices import DeviceContext

    uses_all_gpus = DeviceContext.create(device).device.type == "cuda" and ":" not in device
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if uses_all_gpus else [device]
    core_count = count_cores()
    slot_count = min(jobs or len(devices), core_count)
    thread_count = max(1, min(core_count, torch.get_num_threads()) // slot_count)
    return [WorkerSlot(devices[index % len(devices)], thread_count) for index in range(slot_count)]


def run_in_workers(data: SweepData, jobs: Sequence[Job], slots: Sequence[WorkerSlot]) -> Outcomes:
    """Execute `jobs` in long-lived worker processes.

    Each slot has a pool of one process, which binds the worker to its device. A worker is replaced after a failed
    job, because a CUDA error can leave the process unusable.

    Args:
        data: The sweep's data set.
        jobs: The jobs, in the order in which to start them.
        slots: The result of `allocate_slots`.

    Raises:
        TrainingError: If a worker process cannot start.
    """
    pending_jobs = deque(jobs)
    pools: dict[int, pebble.ProcessPool] = {}
    running: dict[Future[str | None], tuple[int, Job]] = {}

    def submit_next_job(slot_index: int) -> None:
        slot = slots[slot_index]
        if slot_index not in pools:
            pools[slot_index] = pebble.ProcessPool(
                max_workers=1,
                initializer=_initialize_worker,
                initargs=(data, slot.thread_count),
                context=multiprocessing.get_context("spawn"),
            )
        job = pending_jobs.popleft()
        device_job = replace(job, settings=job.settings.model_copy(update={"device": slot.device}))
        future = pools[slot_index].schedule(_run_worker_job, (device_job, len(slots) > 1))
        running[future] = (slot_index, job)

    try:
        for slot_index in range(min(len(slots), len(jobs))):
            submit_next_job(slot_index)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot_index, job = running.pop(future)
                failure = _get_failure(future)
                if failure is not None or not pending_jobs:
                    _stop_pools([pools.pop(slot_index)])
                if pending_jobs:
                    submit_next_job(slot_index)
                yield job, failure
    finally:
        _stop_pools(list(pools.values()))


def _stop_pools(pools: Sequence[pebble.ProcessPool]) -> None:
    """Terminate the workers. This is safe during a job: writes are atomic, and locks end with their process."""
    for pool in pools:
        pool.stop()
    for pool in pools:
        pool.join()


def _get_failure(future: Future[str | None]) -> str | None:
    error = future.exception()
    if error is None:
        return future.result()
    if isinstance(error, BrokenProcessPool):
        raise TrainingError(
            "A worker process could not start. A script that runs several jobs at once must do so under "
            '`if __name__ == "__main__":`.'
        ) from error
    if not isinstance(error, pebble.ProcessExpired):
        return format_failure(error)
    if error.exitcode >= 0:
        return f"The worker process exited with status {error.exitcode}."
    message = f"The worker process was killed by signal {-error.exitcode}."
    if error.exitcode == _SIGKILL_EXIT_CODE:
        message += " Memory may have run out: reduce `jobs`."
    return message


_worker_data: SweepData  # set in worker processes only


def _initialize_worker(data: SweepData, thread_count: int) -> None:
    """Pebble's workers ignore SIGINT, so Ctrl-C reaches only the parent, which stops them."""
    global _worker_data
    _worker_data = data
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(thread_count)
    import torch

    torch.set_num_threads(thread_count)
    configure_allocator()


def _exit_with_parent() -> None:
    """An orphaned worker would hold the lock of its run directory, and prevent the sweep from resuming."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_worker_job(job: Job, quiet: bool) -> str | None:
    with console.suppress_logging(quiet):
        return run_job(_worker_data, job)


def create_slurm_executor(
    out: Path, options: str | Mapping[str, Any], jobs: int | None, device: str
) -> "submitit.Executor":
    """Create a submitit executor from the `slurm` argument of a sweep.

    Args:
        out: The sweep's directory, which receives the logs.
        options: `sbatch` options, by their submitit names. `cluster=local` runs the jobs without Slurm.
        jobs: The maximum number of concurrent jobs.
        device: The `device` setting. Unless it is "cpu", each job requests one GPU by default.

    Returns:
        The configured executor.

    Raises:
        InputError: If submitit or Slurm is missing, or an option is invalid.
    """
    try:
        import submitit
        from submitit.slurm.slurm import _make_sbatch_string
    except ImportError as error:
        raise InputError("`slurm` needs submitit: pip install submitit.") from error
    try:
        overrides = parse_pairs(options) if isinstance(options, str) else options
    except ValueError as error:
        raise InputError(f"`slurm={options!r}` must be name=value pairs, such as partition=gpu,time=120.") from error
    overrides = {name.replace("-", "_"): value for name, value in overrides.items()}

    cluster = overrides.pop("cluster", "slurm")
    if cluster not in _SLURM_CLUSTERS:
        raise make_unknown_name_error("cluster", cluster, _SLURM_CLUSTERS)
    sbatch_parameters = inspect.signature(_make_sbatch_string).parameters
    valid_names = [name for name in sbatch_parameters if name not in ("command", "folder")]
    for name in overrides:
        if name not in valid_names:
            raise make_unknown_name_error("Slurm option", name, valid_names)
    if not isinstance(overrides.get("time", 0), int):
        raise InputError(f"The Slurm option time must be an integer number of minutes, not {overrides['time']!r}.")

    parameters = dict(_SLURM_DEFAULTS)
    if jobs:
        parameters["array_parallelism"] = jobs
    if device == "cpu" or overrides.keys() & {"gres", "gpus_per_task"}:
        del parameters["gpus_per_node"]
    parameters |= {name: _parse_slurm_option(name, value) for name, value in overrides.items()}
    try:
        executor = submitit.AutoExecutor(out.absolute() / _SLURM_LOG_DIRECTORY, cluster=cluster)
    except RuntimeError as error:
        raise InputError("Slurm was not found on this machine. Omit `slurm` to run the jobs locally.") from error
    timeout_minutes = parameters.pop("time")
    slurm_parameters = {f"slurm_{name}": value for name, value in parameters.items()}
    executor.update_parameters(timeout_min=timeout_minutes, **slurm_parameters)
    return executor


def _parse_slurm_option(name: str, value: Any) -> Any:
    """Convert a scalar `value` to a list or a dict where submitit iterates over the option `name`."""
    if value is None or isinstance(value, list | tuple | Mapping):
        return value
    try:
        if name in ("setup", "teardown"):
            return str(value).splitlines()
        if name == "srun_args":
            return shlex.split(str(value))
        if name == "additional_parameters":
            return parse_pairs(str(value))
    except ValueError as error:
        expected = "shell arguments" if name == "srun_args" else "name=value pairs"
        raise InputError(f"The Slurm option {name} must be {expected}, not {value!r}.") from error
    return value


def run_on_cluster(data: SweepData, jobs: Sequence[Job], executor: "submitit.Executor") -> Outcomes:
    """Execute `jobs` as one Slurm array. Raises `InputError` if Slurm rejects it."""
    from submitit.core.utils import FailedJobError, UncompletedJobError
    from submitit.helpers import FunctionSequence

    tasks = []
    for job in jobs:
        task = FunctionSequence()  # checkpointable, so submitit requeues it after a timeout
        task.add(run_job, data, job)
        tasks.append(task)
    try:
        running = dict(enumerate(executor.submit_array(tasks)))
    except FailedJobError as error:
        raise InputError(f"Slurm rejected the jobs: {format_failure(error)}") from error
    logger.info(f"Submitted {len(running)} jobs. Their logs are in {executor.folder}.")
    try:
        while running:
            for index in [index for index, slurm_job in running.items() if slurm_job.done()]:
                slurm_job = running.pop(index)
                try:
                    (failure,) = slurm_job.result()
                except UncompletedJobError:
                    failure = f"Slurm job {slurm_job.job_id} ended as {slurm_job.state}. See {_SLURM_LOG_DIRECTORY}."
                yield jobs[index], failure
            if running:
                time.sleep(1)
    finally:
        for slurm_job in running.values():
            slurm_job.cancel(check=False)
