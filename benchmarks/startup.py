"""Start-up latency of `--help`, the import, a layer's first call, and the first step of `train`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.inputs import write_images
from benchmarks.processes import create_workspace

IMPORT_SCRIPT = """
import time, torch
start_time = time.perf_counter()
from advstyle import AdvStyle, attach
print(time.perf_counter() - start_time)
"""
FIRST_CALL_SCRIPT = """
import sys, time, torch, advstyle
x = torch.randn(8, 64, 28, 28, device=sys.argv[1], requires_grad=True)
layer = advstyle.AdvStyle(64, p=1).to(x.device)
(x * torch.randn_like(x)).sum().backward()
start_time = time.perf_counter()
layer(x).sum().backward()
x.grad.sum().item()
print(time.perf_counter() - start_time)
"""
FIRST_STEP_SCRIPT = """
import os, advstyle.cli
from advstyle.runtime import configure_garbage_collector
configure_garbage_collector()  # as the command does before it imports
from advstyle.training.step import TrainStep
TrainStep.__call__ = lambda *_: os._exit(0)
advstyle.cli.main()
"""
FIRST_STEP_FLAGS = {"paper": ["--recipe=paper"], "dinov2": ["--backbone=dinov2-small"], "default": []}


def _run_python(*arguments: str, **environment: str) -> str:
    return subprocess.check_output([sys.executable, *arguments], env={**os.environ, **environment}, text=True)


def _time_help() -> float:
    start_time = time.perf_counter()
    _run_python("-m", "advstyle", "--help")
    return time.perf_counter() - start_time


def _time_first_steps(device: str, weights: str) -> dict[str, float]:
    """Time each recipe from process start to its first step, with the data cached by a preceding run."""
    seconds = {}
    with create_workspace() as workspace:
        images = write_images(workspace.directory / "images", 120, 0)
        cache = workspace.directory / "cache"
        for name, settings in FIRST_STEP_FLAGS.items():
            command = ["train", images, "--source=day", f"--weights={weights}", f"--device={device}", *settings]
            for _ in range(2):
                measurement = workspace.run_python(
                    "-c", FIRST_STEP_SCRIPT, *command, "--out", workspace.directory / name, cache=cache
                )
            seconds[f"first_step_{name}"] = measurement["seconds"]
    return seconds


def run_benchmark(device: str, weights: str, **_: Any) -> dict[str, Any]:
    seconds = {
        "help": statistics.median(_time_help() for _ in range(5)),
        "import": float(_run_python("-c", IMPORT_SCRIPT)),
    }
    with tempfile.TemporaryDirectory() as cache:
        for name in ("first_call", "first_call_cached"):
            seconds[name] = float(
                _run_python("-c", FIRST_CALL_SCRIPT, device, NUMBA_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
            )
    seconds |= _time_first_steps(device, weights)
    return {"seconds": {name: round(value, 3) for name, value in seconds.items()}}
