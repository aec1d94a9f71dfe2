"""Every Triton kernel compiles to machine code for Ampere and Hopper. Ahead-of-time compilation needs no GPU."""

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import JITFunction, mangle_type  # noqa: E402

from advstyle.ops import NoiseRule, ScaleBound, cuda, cuda_noise  # noqa: E402
from advstyle.ops.noise import TERM_COUNT, SavedTensors  # noqa: E402

B, C, N = 4, 40, 300
BOUND = ScaleBound(strength=1.0, std_floor_ratio=0.25, max_modulation=0.75)
MASK = torch.ones(B, dtype=torch.bool)

# Together, the cases take both sides of every compile-time branch: (dtype, channels_last, sample_mask, rule).
CASES = {
    "dsu": (torch.float32, False, None, NoiseRule(None)),
    "bounded": (torch.bfloat16, True, MASK, NoiseRule(None, use_batch_std=torch.tensor(False), bound=BOUND)),
    "direction": (torch.float16, False, None, NoiseRule(None, use_batch_std=False, batch_std_component="norm")),
    "intensity": (torch.float32, False, None, NoiseRule(None, use_batch_std=False, batch_std_component="direction")),
}


def record_launches(monkeypatch, dtype, channels_last, sample_mask, rule):
    """Return the `(kernel, arguments)` of each launch in a forward and a backward pass, without running any."""
    launches = []
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *arguments, **options: launches.append((kernel, arguments)))
    planes = torch.empty(B, N, C, dtype=dtype).mT if channels_last else torch.empty(B, C, N, dtype=dtype)
    stats = torch.empty(2, B, C)
    sigma = torch.empty(2, C)
    saved = SavedTensors(stats, stats, torch.empty(B, C), torch.empty(2 * TERM_COUNT, C))
    cuda_noise.forward(planes, sigma, sample_mask, saved, rule, 1e-6, stats, sigma, planes)
    cuda_noise.backward(planes, planes, saved, rule, planes, sigma)
    return launches


def compile_launch(kernel, arguments, capability):
    signature = {}
    constants = {}
    for parameter, argument in zip(kernel.params, arguments, strict=True):
        if parameter.is_constexpr or argument is None:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = argument
        else:
            signature[parameter.name] = mangle_type(argument)
    return triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32))


@pytest.fixture(scope="module", autouse=True)
def private_triton_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("case", CASES)
def test_kernels_compile_ahead_of_time(monkeypatch, case, capability):
    launches = record_launches(monkeypatch, *CASES[case])
    assert len(launches) == 6
    for kernel, arguments in launches:
        compiled = compile_launch(kernel, arguments, capability)
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"].startswith(b"\x7fELF")


def test_compiled_launches_cover_every_triton_function(monkeypatch):
    kernels = {kernel for kernel, _ in record_launches(monkeypatch, *CASES["dsu"])}
    kernel_sources = "\n".join(kernel.src for kernel in kernels)
    for module in (cuda, cuda_noise):
        for name, value in vars(module).items():
            if isinstance(value, JITFunction):
                assert f"{name}(" in kernel_sources
