"""Forward and backward time of one layer with p=1.

The variants are `ours` (the library's layer), `plain` (eager PyTorch), `compiled` (`plain` under `torch.compile`)
and `floor` (two elementwise operations with the minimum memory traffic).
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advstyle.layers import create_layer
from benchmarks.harness import Setup, time_variants
from benchmarks.plain_layers import make_baseline_layer

LARGE = [(48, 96, 80, 80), (64, 128, 28, 28)]  # 118 MB and 26 MB in float32
SMALL = (8, 64, 7, 7)
TINY = (2, 4, 2, 2)  # Measures only the per-call overhead.
TOKENS = (32, 384, 196, 1)  # The tokens of ViT-S, in channels-last memory.
FORMATS = [(dtype, channels_last) for dtype in ("float32", "bfloat16") for channels_last in (False, True)]


def _make_tensors(shape: tuple[int, ...], dtype: str, channels_last: bool, device: str) -> tuple[Tensor, Tensor]:
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    x, grad = (
        torch.randn(shape, device=device).to(getattr(torch, dtype), memory_format=memory_format) for _ in range(2)
    )
    return x.requires_grad_(), grad


def _make_layer(variant: str, method: str, channels: int, device: str) -> Any:
    if variant == "ours":
        options = {"dsu_share": 0} if method == "advstyle" else {}
        return create_layer(method, channels, p=1, **options).to(device)
    baseline = make_baseline_layer(method, channels, device)
    if variant == "compiled":
        torch.compiler.reset()
        return torch.compile(baseline, dynamic=False)
    return baseline


def make_workload(variant: str, method: str, **case: Any) -> Callable[[], object]:
    x, grad = _make_tensors(**case)
    if variant == "floor":
        x = x.detach()
        return lambda: (x * 2, x + grad)
    layer = _make_layer(variant, method, x.shape[1], case["device"])
    inputs = [x, *(layer.parameters() if isinstance(layer, torch.nn.Module) else [])]
    return lambda: torch.autograd.grad(layer(x), inputs, grad)


def _iterate_cases(device: str, large: list[tuple[int, ...]]) -> Iterator[tuple[dict[str, Any], dict[str, Setup]]]:
    def make_case(method: str, shape: tuple[int, ...], tensor_format: tuple[str, bool], *extra_variants: str) -> Any:
        arguments = {
            "method": method,
            "shape": shape,
            "dtype": tensor_format[0],
            "channels_last": tensor_format[1],
            "device": device,
        }
        return arguments, {variant: partial(make_workload, variant) for variant in ("ours", "plain", *extra_variants)}

    for tensor_format in FORMATS:
        yield make_case("advstyle-pure", large[0], tensor_format, "floor", "compiled")
        yield make_case("advstyle-pure", large[1], tensor_format, "floor")
    for tensor_format in (FORMATS[0], FORMATS[-1]):
        for method in ("advstyle", "dsu", "mixstyle", "padain"):
            yield make_case(method, large[0], tensor_format)
        yield make_case("efdmix", large[1], tensor_format)
    for method in ("advstyle", "advstyle-pure", "dsu", "mixstyle", "padain"):
        yield make_case(method, TINY, FORMATS[0])
        yield make_case(method, SMALL, FORMATS[0])
        yield make_case(method, TOKENS, FORMATS[1])


def measure_saved_memory(variant: str, method: str) -> float:
    """Return the bytes saved for the backward pass, as a multiple of the input's size."""
    x, _ = _make_tensors((16, 64, 56, 56), "float32", False, "cpu")
    storages = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        _make_layer(variant, method, 64, "cpu")(x)
    return round(sum(storages.values()) / x.nbytes, 3)


def run_benchmark(device: str, tiny: bool = False, **_: Any) -> dict[str, Any]:
    cases = list(_iterate_cases(device, [SMALL, SMALL] if tiny else [*LARGE]))
    methods = ("advstyle-pure", "dsu", "mixstyle", "padain", "efdmix")
    return {
        "times": time_variants(cases[1::8] if tiny else cases, round_seconds=0.02, parallel_warmup=device != "cpu"),
        "kept": {
            method: {variant: measure_saved_memory(variant, method) for variant in ("ours", "plain")}
            for method in methods
        },
    }
