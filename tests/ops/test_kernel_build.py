"""Kernels compile on first use. A corrupt cache or a missing compiler must not stop training."""

import itertools
import subprocess
import sys

import numba
import pytest
import torch
from numba.core import caching

from advstyle.ops import cpu, dispatch, portable, restyle_planes
from advstyle.ops.cpu import compile_cfunc


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def compile_adder(amount):
    return compile_cfunc(lambda x: x + amount, f"add_{amount}", "int64(int64)")


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("corrupt", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
def test_corrupt_cache_is_rebuilt(cache_directory, suffix, corrupt):
    compile_adder(1)
    [file] = cache_directory.rglob(f"*.{suffix}")
    file.write_bytes(corrupt(file.read_bytes()))
    assert compile_adder(1).ctypes(2) == 3
    assert compile_adder(1).cache_hits == 1


@pytest.mark.parametrize("step", [(caching._CacheLocator, "ensure_cache_path"), (caching.IndexDataCacheFile, "save")])
def test_unwritable_cache_is_bypassed(cache_directory, monkeypatch, step):
    def raise_permission_error(*args):
        raise PermissionError

    monkeypatch.setattr(*step, raise_permission_error)  # File permissions do not apply to root.
    assert compile_adder(1).ctypes(2) == 3


def test_closures_use_separate_cache_files(cache_directory):
    assert [compile_adder(amount).ctypes(2) for amount in (1, 5)] == [3, 7]
    assert len(list(cache_directory.rglob("*.nbi"))) == 2


def test_kernel_variants_have_unique_names(monkeypatch):
    monkeypatch.setattr(cpu, "compile_cfunc", lambda kernel, name, *args, **options: name)
    variants = [
        (factory, dtype, channels_last, *variant)
        for factory, *variant in [
            (cpu._make_reduction_kernel, False),
            (cpu._make_reduction_kernel, True),
            (cpu._make_affine_kernel,),
        ]
        for dtype, channels_last in itertools.product([torch.float32, torch.bfloat16], [False, True])
    ]
    assert len({cpu._compile_kernel.__wrapped__(*variant) for variant in variants}) == 12


def run_forward_backward():
    torch.manual_seed(0)
    x = torch.randn(3, 4, 9, requires_grad=True)
    y = restyle_planes(x, torch.sin)
    return y, torch.autograd.grad(y.square().sum(), x)


def raise_compiler_error(*args):
    raise subprocess.CalledProcessError(1, "gcc")


@pytest.mark.parametrize("step", ["import", "compute_statistics", "apply_affine", "reduce_gradient"])
def test_build_failure_falls_back_with_one_warning(monkeypatch, step):
    expected = run_forward_backward()
    monkeypatch.setattr(dispatch, "_failed_device_types", set())
    if step == "import":
        monkeypatch.setitem(sys.modules, cpu.__name__, None)
        dispatch.load_kernels.cache_clear()
    else:
        monkeypatch.setattr(cpu, step, raise_compiler_error)
    with pytest.warns(UserWarning, match="could not build its cpu kernels") as warning_records:
        torch.testing.assert_close(
            [run_forward_backward(), run_forward_backward()], [expected] * 2, rtol=1e-4, atol=1e-4
        )
    assert len(warning_records) == 1


def test_error_in_fallback_propagates_and_keeps_kernels_enabled(monkeypatch):
    for module in (cpu, portable):
        monkeypatch.setattr(module, "compute_statistics", raise_compiler_error)
    with pytest.raises(subprocess.CalledProcessError):
        run_forward_backward()
    assert not dispatch._failed_device_types
