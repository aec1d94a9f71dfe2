"""The cost of the default layer in an eager training loop: one call, and one ResNet-18 step, in a single process."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import timm
import torch

import advstyle
from advstyle.devices import DeviceContext
from benchmarks import layers


def _make_step(attached: bool, context: DeviceContext, batch_size: int) -> Callable[[], object]:
    model = timm.create_model("resnet18")
    if attached:
        advstyle.attach(model)
    model.to(context.device, memory_format=torch.channels_last)
    images = torch.randn(batch_size, 3, 224, 224).to(context.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)

    def step() -> None:
        with context.autocast():
            loss = model(images).logsumexp(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _time_interleaved(
    variants: dict[str, Callable[[], object]], context: DeviceContext, calls: int
) -> dict[str, float]:
    """Return each variant's median milliseconds per call. The first round is a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(6):
        for name, workload in variants.items():
            start_time = time.perf_counter()
            for _ in range(calls):
                workload()
            context.synchronize()
            times[name].append((time.perf_counter() - start_time) / calls)
    return {name: round(1e3 * statistics.median(durations[1:]), 3) for name, durations in times.items()}


def run_benchmark(device: str, tiny: bool = False, **_: Any) -> dict[str, Any]:
    context = DeviceContext.create(device)
    rows = []
    calls = 1 if tiny else 15
    for shape in (layers.TINY,) if tiny else (layers.TINY, layers.LARGE[0], (64, 64, 112, 112)):
        for dtype, channels_last in (layers.FORMATS[0], layers.FORMATS[-1]):
            case = {"shape": shape, "dtype": dtype, "channels_last": channels_last, "device": device}
            variants = {
                variant: layers.make_workload(variant, "advstyle", **case) for variant in ("ours", "plain", "floor")
            }
            rows.append({**case, "ms": _time_interleaved(variants, context, calls)})
    steps = {name: _make_step(name == "attached", context, 2 if tiny else 64) for name in ("none", "attached")}
    return {"layers": rows, "step_ms": _time_interleaved(steps, context, calls)}
