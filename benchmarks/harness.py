"""Times variants in separate processes, in interleaved rounds, so that background load affects all of them equally."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

Setup = Callable[..., Callable[[], object]]
"""Takes the arguments of a case, and returns the workload to time."""

_workload: Callable[[], object]  # Set in each worker process.


def _time_workload(calls: int) -> float:
    """Return the mean seconds per call of this process's workload."""
    import torch

    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start_time = time.perf_counter()
    for _ in range(calls):
        _workload()
    synchronize()
    return (time.perf_counter() - start_time) / calls


def _prepare_workload(setup: Setup, case: dict[str, Any], warmup_calls: int) -> None:
    global _workload
    _workload = setup(**case)
    _time_workload(warmup_calls)


def run_in_subprocess(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return `function(*args, **kwargs)`, computed in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args, **kwargs).result()


def time_variants(
    cases: Iterable[tuple[dict[str, Any], dict[str, Setup]]],
    *,
    rounds: int = 5,
    round_seconds: float = 0.05,
    warmup_calls: int = 2,
    parallel_warmup: bool = False,
) -> list[dict[str, Any]]:
    """Time every variant of every case.

    Args:
        cases: Pairs of a case's arguments and the setup function of each variant, by name.
        rounds: The number of timings per variant.
        round_seconds: The approximate duration of one timing, which has at least one call.
        warmup_calls: The number of untimed calls.
        parallel_warmup: Whether the variants warm up concurrently.

    Returns:
        For each case, its arguments and, under `ms`, each variant's median milliseconds per call.
    """
    rows = []
    with ExitStack() as stack:
        pools: dict[str, ProcessPoolExecutor] = {}
        for case, variants in cases:
            warmups = []
            for name, setup in variants.items():
                if name not in pools:
                    pools[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                warmups.append(pools[name].submit(_prepare_workload, setup, case, warmup_calls))
                if not parallel_warmup:
                    warmups[-1].result()
            for warmup in warmups:
                warmup.result()
            calls = {
                name: max(1, int(round_seconds / pools[name].submit(_time_workload, 1).result())) for name in variants
            }
            times: dict[str, list[float]] = {name: [] for name in variants}
            for _ in range(rounds):
                for name in variants:
                    time.sleep(0.02)  # The previous variant's OpenMP threads busy-wait briefly.
                    times[name].append(pools[name].submit(_time_workload, calls[name]).result())
            rows.append(
                {
                    **case,
                    "ms": {name: round(1e3 * statistics.median(durations), 4) for name, durations in times.items()},
                }
            )
    return rows
