"""Execution of a sweep's plan in its directory, which may already contain runs of the same sweep."""

import logging
import os
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from advstyle.console import format_duration
from advstyle.data.findings import format_count
from advstyle.errors import InputError
from advstyle.runs import formats
from advstyle.runs.directory import describe_differences, get_stored_identity, has_progress, lock_output_directory
from advstyle.runs.remarks import describe_outcome
from advstyle.runs.sweep import SUITE, SWEEP, Sweep, read_sweep, remove_seed, write_sweep
from advstyle.studies.cost import Cost, estimate_cost
from advstyle.studies.execution import (
    Job,
    Outcomes,
    allocate_slots,
    create_slurm_executor,
    run_in_process,
    run_in_workers,
    run_on_cluster,
)
from advstyle.studies.plan import SweepPlan
from advstyle.studies.study import Study

logger = logging.getLogger(__name__)

SlurmOptions = str | Mapping[str, Any] | None


def estimate_remaining_cost(plan: SweepPlan, jobs: int | None = None, slurm: SlurmOptions = None) -> Cost:
    """Estimate the unfinished jobs of `plan`, without writing to `plan.out`. The arguments are as for `run_sweep`."""
    _merge_with_stored_sweep(plan, plan.sweep)  # only for its checks
    return _estimate_plan(plan, jobs, slurm)


def run_sweep(plan: SweepPlan, jobs: int | None = None, slurm: SlurmOptions = None, isolate: bool = False) -> None:
    """Execute the unfinished jobs of `plan`. A failure is recorded in `sweep.json`, and the next call retries it.

    Args:
        plan: The result of `plan_sweep`.
        jobs: The number of concurrent runs. By default, one for each device.
        slurm: `sbatch` options, to run on a cluster.
        isolate: Use a worker process even for one run at a time.

    Raises:
        InputError: If an argument is invalid, or `plan.out` is in use or contains an incompatible sweep.
    """
    if jobs is not None and not (isinstance(jobs, int) and jobs >= 1):
        raise InputError(f"`jobs={jobs!r}` must be an integer of at least 1.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("A sweep starts worker processes itself: run it without torchrun, and set `jobs` or `slurm`.")
    executor = None if slurm is None else create_slurm_executor(plan.out, slurm, jobs, plan.jobs[0].settings.device)
    with lock_output_directory(plan.out, SWEEP):
        _merge_with_stored_sweep(plan, plan.sweep)  # rejects other settings before any image is decoded
        pending_jobs = [job for job in plan.jobs if not job.finished]
        fingerprint = _cache_images(plan, pending_jobs or plan.jobs[:1])
        sweep = _merge_with_stored_sweep(
            plan, replace(plan.sweep, data={**plan.sweep.data, "fingerprint": fingerprint})
        )
        cost = _estimate_plan(plan, jobs, slurm)
        for job in plan.jobs:
            sweep.failures.pop(job.trial.directory, None)
        write_sweep(plan.out, sweep)
        logger.info(cost.summary)
        if not pending_jobs:
            return

        if executor is None:
            outcomes = _run_locally(plan, pending_jobs, jobs, isolate)
        else:
            outcomes = run_on_cluster(plan.data, pending_jobs, executor)
        try:
            with closing(outcomes):
                _record_outcomes(plan, sweep, outcomes, cost)
        except KeyboardInterrupt:
            logger.info("Stopped. Finished runs and checkpoints are saved, and the same command resumes the sweep.")
            raise


def initialize_suite(study: Study, out: Path) -> None:
    """Write `suite.json` for a study of several data sets. Raises `InputError` if `out` contains unrelated files."""
    if not (out / SUITE).exists():
        with lock_output_directory(out, SUITE):
            default_sources = {name: dataset.source for name, dataset in study.datasets.items()}
            formats.write_record(out / SUITE, {"title": study.title, "usual_sources": default_sources})


def _estimate_plan(plan: SweepPlan, jobs: int | None, slurm: SlurmOptions) -> Cost:
    device = plan.jobs[0].settings.device if slurm is None else "auto"
    devices = {slot.device for slot in allocate_slots(device, jobs if slurm is None else 1)}
    return estimate_cost(plan.data.get_scanned_catalog(), plan.jobs, device, len(devices))


def _cache_images(plan: SweepPlan, jobs: list[Job]) -> str:
    """Fill the image cache for all `jobs` before they start. Return the data set's fingerprint."""
    for image_size, sources in dict.fromkeys((job.settings.image_size, tuple(job.sources)) for job in jobs):
        fingerprint = plan.data.cache_images(image_size, sources)
    return fingerprint


def _run_locally(plan: SweepPlan, pending_jobs: list[Job], jobs: int | None, isolate: bool) -> Outcomes:
    worker_count = None if jobs is None else min(jobs, len(pending_jobs))
    slots = allocate_slots(plan.jobs[0].settings.device, worker_count)
    if len(slots) == 1 and not isolate:
        return run_in_process(plan.data, pending_jobs)
    logger.info(f"Running {len(slots)} at a time, with {format_count(slots[0].thread_count, 'thread')} each.")
    return run_in_workers(plan.data, pending_jobs, slots)


def _record_outcomes(plan: SweepPlan, sweep: Sweep, outcomes: Outcomes, cost: Cost) -> None:
    """Log each outcome with the remaining time, and store failures in `sweep.json`."""
    start_time = time.perf_counter()
    remaining_estimates = dict(cost.seconds)
    completed_estimate = 0.0
    for position, (job, failure) in enumerate(outcomes, start=1):
        trial = job.trial
        estimate = remaining_estimates.pop(trial)
        if failure is None:
            completed_estimate += estimate
            message = describe_outcome(formats.read_result(job.out))
        else:
            sweep.failures[trial.directory] = failure
            write_sweep(plan.out, sweep)
            message = f"FAILED. {failure}"
        if remaining_estimates and completed_estimate:
            time_ratio = (time.perf_counter() - start_time) / completed_estimate
            message += f" About {format_duration(time_ratio * sum(remaining_estimates.values()))} left."
        logger.info(f"[{position}/{len(cost.seconds)}] {trial.row}, {trial.column}, seed {trial.seed}: {message}")


def _merge_with_stored_sweep(plan: SweepPlan, requested: Sweep) -> Sweep:
    """Add the rows and trials in `plan.out` to `requested`. Raises `InputError` if the runs are not comparable."""
    if not (plan.out / SWEEP).exists():
        return requested
    stored = read_sweep(plan.out)
    if not any(has_progress(plan.out / trial.directory) for trial in stored.trials):
        return requested

    def reject_differences(subject: str, differences: str) -> None:
        if differences:
            raise InputError(
                f"{plan.out} holds a sweep with {subject}: {differences}. Choose another `out`, or delete it."
            )

    stored_settings = remove_seed(get_stored_identity(stored.settings))
    reject_differences("other settings", describe_differences(stored_settings, requested.settings))
    if requested.data["fingerprint"] not in (None, stored.data["fingerprint"]):
        reject_differences("other data", "images, labels or splits have changed")

    rows = {row.name.casefold(): row for row in stored.rows}
    for row in requested.rows:
        if stored_row := rows.get(row.name.casefold()):
            stored_settings = remove_seed(get_stored_identity(stored_row.settings))
            stored_values = {"name": stored_row.name, "protocol": stored_row.protocol, **stored_settings}
            requested_values = {"name": row.name, "protocol": row.protocol, **row.settings}
            reject_differences(f"other settings for {row.name}", describe_differences(stored_values, requested_values))
            if stored_row.weights_sha256 not in (None, row.weights_sha256):
                reject_differences(f"other starting weights for {row.name}", "the file has changed")
        rows[row.name.casefold()] = row

    # A study file defines the order of its rows. Those of `compare` remain in the order in which they were added.
    positions = {} if plan.study.is_comparison else {row.name: index for index, row in enumerate(plan.study.rows)}
    merged_rows = sorted(rows.values(), key=lambda row: positions.get(row.name, len(positions)))
    trials = list(dict.fromkeys(stored.trials + requested.trials))
    return replace(requested, rows=merged_rows, trials=trials, failures=stored.failures)
