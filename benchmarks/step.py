"""One training step with AdvStyle at six insertion points, compared with the same step without style layers."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from advstyle.devices import open_training_context
from advstyle.runtime import configure_allocator
from advstyle.settings import resolve_settings
from advstyle.tasks.base import create_task
from advstyle.training.builder import build_objective
from advstyle.training.loader import LoadedBatch
from advstyle.training.step import TrainStep
from benchmarks.harness import time_variants

VARIANTS: dict[str, dict[str, Any]] = {
    "none": {"recipe": "paper", "method": "none"},
    "advstyle": {"recipe": "paper", "method": "advstyle"},
    "minimax": {"recipe": "paper", "method": "advstyle", "objective": "minimax"},
    "default": {"recipe": "default", "objective": "views"},
}
_STEPS = 1000
_process_contexts = ExitStack()  # Never closed: the contexts last until the worker process exits.


def make_training_step(device: str, **overrides: Any) -> Callable[[], object]:
    settings = resolve_settings(**overrides)
    context = _process_contexts.enter_context(open_training_context(device, settings.precision))
    configure_allocator()
    torch.backends.cudnn.benchmark = True
    train_step = TrainStep(build_objective(create_task(settings, "abcdefg"), "random"), context, _STEPS, _STEPS)
    pixels = torch.randint(256, (settings.batch_size, *settings.image_size, 3), dtype=torch.uint8, device=device)
    domains = torch.arange(settings.batch_size, device=device) % 7
    steps = itertools.count()
    labels = pixels[..., 0] % 7 if settings.task == "segmentation" else domains
    return lambda: train_step(next(steps) % _STEPS, LoadedBatch(pixels, labels, domains))


def run_benchmark(device: str, tiny: bool = False, **_: Any) -> dict[str, Any]:
    def make_case(backbone: str, batch_size: int, *variants: str) -> Any:
        size = {"image_size": 32, "batch_size": 4} if tiny else {"image_size": 224, "batch_size": batch_size}
        setups = {variant: partial(make_training_step, **VARIANTS[variant]) for variant in variants}
        return {"backbone": backbone, "device": device, **size}, setups

    if device == "cpu":  # Use many short rounds, because the Bernoulli samples make the step time vary.
        cases = [
            make_case("resnet18", 16, *VARIANTS),
            make_case("resnet50", 16, "none", "advstyle"),
        ]
        return {"times": time_variants(cases, rounds=2 if tiny else 15)}
    cases = [make_case("resnet18", 64, *VARIANTS), make_case("resnet50", 64, "none", "advstyle")]
    return {"times": time_variants(cases, round_seconds=0.1, warmup_calls=6, parallel_warmup=True)}
