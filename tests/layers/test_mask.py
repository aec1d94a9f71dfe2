"""`set_mask` and `clean_share`, for built-in and user-defined methods."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from advstyle import InputError, set_domains, set_mask
from advstyle.layers import METHODS, StatisticsLayer, StyleLayer, create_layer


class PixelNoise(StyleLayer):
    def perturb(self, planes, on):
        return planes + on * torch.randn_like(planes)


class StatisticsShift(StatisticsLayer):
    def rule(self, stats):
        return torch.rand_like(stats)


class StatisticsShiftWithNoise(StatisticsShift):
    def perturb(self, planes, on):
        return super().perturb(planes, on) + on * torch.randn_like(planes)


CUSTOM_METHODS = [f"{__name__}:{cls.__name__}" for cls in (PixelNoise, StatisticsShift, StatisticsShiftWithNoise)]


def run_seeded_pass(method, mask=None, **options):
    torch.manual_seed(0)
    layer = create_layer(method, 3, p=1, **options)
    x = torch.randn(8, 3, 4, 4, requires_grad=True)
    set_mask(layer, mask)
    y = layer(x)
    grads = torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])
    return x, y, grads, torch.get_rng_state()


@pytest.mark.parametrize("method", [*METHODS.list_names(), *CUSTOM_METHODS])
def test_set_mask_leaves_excluded_samples_unchanged(method):
    mask = torch.tensor([True, False, False, True])
    x, masked, _, masked_rng_state = run_seeded_pass(method, mask)
    _, unmasked, _, unmasked_rng_state = run_seeded_pass(method)
    assert not torch.equal(masked, unmasked)
    assert torch.equal(masked, torch.where(mask.repeat(2)[:, None, None, None], unmasked, x))
    assert torch.equal(masked_rng_state, unmasked_rng_state)


@pytest.mark.parametrize("method", [*METHODS.list_names(), *CUSTOM_METHODS])
def test_clean_share_equals_mask_and_combines_with_set_mask(method):
    index = torch.arange(8)
    torch.testing.assert_close(
        run_seeded_pass(method, clean_share=0.5), run_seeded_pass(method, index >= 4), rtol=0, atol=0
    )
    combined = run_seeded_pass(method, index < 6, clean_share=0.5)
    torch.testing.assert_close(combined, run_seeded_pass(method, (index >= 4) & (index < 6)), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["advstyle", "efdmix"])
def test_changing_mask_causes_no_recompilation(method):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    layer = create_layer(method, 3, p=1)
    x = torch.randn(8, 3, 4, 4)
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for mask in (torch.arange(8) < 4, torch.arange(8) >= 4):
        set_mask(layer, mask)
        y = compiled(x)
        assert torch.equal(y[~mask], x[~mask])
        assert not torch.equal(y, x)
    assert counter.frame_count == 1


def test_state_dict_excludes_mask_and_domains():
    layer = create_layer("mixstyle", 3)
    set_mask(layer, torch.ones(4, dtype=torch.bool))
    set_domains(layer, torch.arange(4))
    assert not layer.state_dict()


def test_wrong_perturb_shape_raises_input_error():
    class Transposed(StyleLayer):
        def perturb(self, planes, on):
            return planes.mT

    with pytest.raises(InputError, match=r"Transposed.perturb must return a tensor of the shape \(2, 3, 4\)"):
        Transposed(p=1)(torch.zeros(2, 3, 4))


def test_invalid_mask_raises_input_error():
    for mask in ([True], torch.ones(8), torch.ones(8, 1, dtype=torch.bool), torch.ones(0, dtype=torch.bool)):
        with pytest.raises(InputError, match="bool tensor with one value for each image"):
            run_seeded_pass("dsu", mask)
    with pytest.raises(InputError, match="given 3 values, but the batch holds 8"):
        run_seeded_pass("dsu", torch.ones(3, dtype=torch.bool))
