"""The float32 FLOP rate of each default recipe's training step, as a fraction of that of a large matmul."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import run_in_subprocess, time_variants
from benchmarks.step import make_training_step

RECIPES: dict[str, dict[str, Any]] = {
    "paper": {"recipe": "paper"},
    "classification": {"backbone": "dinov2-small"},
    "reid": {"task": "reid", "backbone": "resnet18"},
    "reid-stripes": {"task": "reid"},
    "segmentation": {"task": "segmentation"},
}
_MATRIX_SIZE = 2048


def _make_matmul(device: str, **_: Any) -> Callable[[], object]:
    matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE, device=device)
    return partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))


def _count_flops(**case: Any) -> int:
    step = make_training_step(**case)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # It cannot count fused attention.
        step()
    return counter.get_total_flops()


def run_benchmark(device: str, tiny: bool = False, **_: Any) -> dict[str, Any]:
    results = {}
    for name, settings in RECIPES.items():
        case = {**settings, "device": device, "precision": "float32", **({"batch_size": 2} if tiny else {})}
        [row] = time_variants(
            [(case, {"step": make_training_step, "product": _make_matmul})], rounds=1 if tiny else 5, round_seconds=0.5
        )
        flops = {"step": run_in_subprocess(_count_flops, **case), "product": 2 * _MATRIX_SIZE**3}
        rates = {variant: round(flops[variant] / ms / 1e6, 1) for variant, ms in row["ms"].items()}
        results[name] = {"ms": row["ms"]["step"], "gflops": rates, "share": round(rates["step"] / rates["product"], 2)}
    return results
