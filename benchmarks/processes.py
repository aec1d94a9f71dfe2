"""Measures the time and peak memory of whole processes, including start-up."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Measurement = dict[str, float]

SMALL_RUN = ("--recipe=quick", "--method=none", "--weights=random", "--batch-size=16")
# A child process inherits the peak memory of its parent, so a minimal launcher starts each measured process.
_LAUNCHER = """
import pathlib, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[2:], check=True)
seconds = time.perf_counter() - start
pathlib.Path(sys.argv[1]).write_text(f"{seconds} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}")
"""


class Workspace:
    """A temporary working directory. The file `output` holds the standard output of the latest process."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.output = directory / "output"

    def run_python(self, *arguments: Any, cache: Path | None = None) -> Measurement:
        """Run Python with `arguments`, and return `seconds` and `peak_mb`. `cache` defaults to an empty directory."""
        with self.output.open("w") as stdout, tempfile.TemporaryDirectory(dir=self.directory) as empty_cache:
            results = self.directory / "figures"
            environment = {**os.environ, "ADVSTYLE_CACHE": str(cache or empty_cache)}
            command = [sys.executable, "-c", _LAUNCHER, results, sys.executable, *map(str, arguments)]
            subprocess.run(command, stdout=stdout, env=environment, check=True)
        seconds, kilobytes = map(float, results.read_text().split())
        return {"seconds": round(seconds, 2), "peak_mb": round(kilobytes / 1024)}

    def run_advstyle(self, *arguments: Any, cache: Path | None = None) -> Measurement:
        return self.run_python("-m", "advstyle", *arguments, cache=cache)


@contextmanager
def create_workspace() -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory() as directory:
        yield Workspace(Path(directory))


def compute_ratio(numerator: Measurement, denominator: Measurement, key: str = "seconds") -> float:
    return round(numerator[key] / denominator[key], 2)
