"""Run the CUDA tests and the benchmarks offline. Each part saves a JSON file, and is skipped if that file exists."""

import argparse
import importlib
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from advstyle.devices import DeviceContext
from advstyle.files import write_json

PARTS = {
    "cpu": [
        *("layers", "step", "arithmetic", "default", "training", "sharing", "startup"),
        *("commands", "photos", "scaling", "streaming", "retrieval"),
    ],
    "cuda": ["tests", "eager", "layers", "step", "default", "training", "startup"],
}


def _run_cuda_tests(**_: Any) -> dict[str, Any]:
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", "4"], capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return {"summary": process.stdout.splitlines()[-1]}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help="the parts to run; all of the device's by default")
    parser.add_argument("--data", required=True, help="a local copy of PACS")
    parser.add_argument("--weights", default="pretrained", help="as for advstyle train")
    parser.add_argument("--device", choices=PARTS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--runs", type=Path, help="a new directory for the runs of the timed row of Table 1")
    parser.add_argument("--tiny", action="store_true", help="smoke-test the parts on tiny inputs")
    options = vars(parser.parse_args())
    parts = options.pop("parts")
    output_directory = options.pop("out")
    uses_mixed_precision = DeviceContext.create(options["device"]).dtype != torch.float32
    options["precisions"] = ["auto", "float32"] if uses_mixed_precision else ["auto"]
    for part in parts or PARTS[options["device"]]:
        path = output_directory / f"{part}.json"
        if not path.exists():
            run_benchmark = (
                _run_cuda_tests if part == "tests" else importlib.import_module(f"benchmarks.{part}").run_benchmark
            )
            start_time = time.perf_counter()
            results = run_benchmark(**options)
            hardware = {**DeviceContext.create(options["device"]).describe(), "torch": torch.__version__}
            write_json(path, {"hardware": hardware, "took_seconds": round(time.perf_counter() - start_time), **results})
        print(part, json.dumps(json.loads(path.read_text())), flush=True)


if __name__ == "__main__":
    main()
