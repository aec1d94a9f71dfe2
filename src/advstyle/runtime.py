"""The resources of the Python process: memory, threads and telemetry settings. This module does not import PyTorch."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "alloc_failed")
_M_TRIM_THRESHOLD = -1  # parameters of glibc's mallopt
_M_MMAP_MAX = -4
_MAX_THREADS = 16
_TELEMETRY_OPT_OUT_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_XET_TELEMETRY_ENABLED": "0",
}


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation. On a CPU or MPS, PyTorch raises a plain `RuntimeError`."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _OUT_OF_MEMORY_MESSAGES)


def configure_allocator() -> None:
    """Make glibc reuse freed memory instead of mapping each large tensor anew.

    The page faults of new mappings take a fifth of a CPU training step. The change cannot be undone, so only the
    command line and its worker processes call this.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def configure_garbage_collector() -> None:
    """Run the cycle collector less often, and skip its pass at exit.

    Importing PyTorch and timm creates many long-lived objects. Traversing them takes a third of a command's start-up.
    """
    gc.set_threshold(50_000)
    # Triton prints a leak report for objects that remain uncollected, so it needs the pass at exit.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())


def disable_telemetry() -> None:
    """Disable the telemetry of ONNX Runtime and Hugging Face's clients, in this process and its child processes.

    ONNX Runtime stores a device identifier when it initializes, and only its environment variable prevents that.
    """
    os.environ.update(_TELEMETRY_OPT_OUT_VARIABLES)
    # huggingface_hub reads its variable once, on import, and the caller may have imported it first.
    if hub_constants := sys.modules.get("huggingface_hub.constants"):
        vars(hub_constants)["HF_HUB_DISABLE_TELEMETRY"] = True


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_ordered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], chunk: int = 16, threads: int | None = None
) -> Iterator[Result]:
    """Apply `function` on a thread pool, with a bounded read-ahead of two chunks per thread.

    Args:
        function: It should release the GIL, as Pillow and hashlib do.
        items: The arguments.
        chunk: The number of items in one task.
        threads: The pool size. By default, the number of cores, up to 16.

    Yields:
        The results, in the order of `items`.
    """
    threads = threads or min(count_cores(), _MAX_THREADS)
    remaining_items = iter(items)
    pending: deque[Future[list[Result]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        while chunk_items := list(islice(remaining_items, chunk)):
            pending.append(pool.submit(list, map(function, chunk_items)))
            if len(pending) >= 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
