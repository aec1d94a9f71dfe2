import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import advstyle
from advstyle.placement import attached_layers
from tests.placement.networks import build_resnet, capture_structure, compute_loss

peft = pytest.importorskip("peft")
hotswap = pytest.importorskip("peft.utils.hotswap")
pytestmark = pytest.mark.slow


def add_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["conv1", "conv2"], **options))


def get_sigmas(model):
    return [layer.sigma for layer in attached_layers(model).values()]


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_sigma_is_saved_with_the_adapter(safe_serialization, tmp_path):
    model = add_lora(build_resnet())
    before = capture_structure(model)
    expected = [nn.init.normal_(site.layer.sigma) for site in advstyle.attach(model)]
    assert len(expected) == 5
    model.save_pretrained(tmp_path, safe_serialization=safe_serialization)

    resumed = peft.PeftModel.from_pretrained(build_resnet(), tmp_path, is_trainable=True)  # loads without style layers
    advstyle.attach(resumed)
    resumed.load_adapter(tmp_path, "default", is_trainable=True)
    torch.testing.assert_close(get_sigmas(resumed), expected)
    assert all(sigma.requires_grad for sigma in get_sigmas(resumed))
    assert capture_structure(advstyle.detach(model)) == before


@pytest.mark.filterwarnings("error:advstyle")
def test_layers_attached_before_peft_can_be_modules_to_save(tmp_path):
    base = build_resnet()
    advstyle.attach(base, at="layer*", p=1, dsu_share=0)
    model = add_lora(copy.deepcopy(base), modules_to_save=["style"])
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(5):
        compute_loss(model(torch.randn(2, 3, 64, 64))).backward()
        optimizer.step()
    assert all(sigma.any() for sigma in get_sigmas(model))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(get_sigmas(peft.PeftModel.from_pretrained(base, tmp_path)), get_sigmas(model))


def build_attached_model(**options):
    model = add_lora(build_resnet(), **options)
    for site in advstyle.attach(model):
        nn.init.normal_(site.layer.sigma)
    return model


@pytest.mark.parametrize("is_attached", [True, False])
def test_saved_adapter_can_be_hotswapped(is_attached, tmp_path):
    source = build_attached_model(init_lora_weights=False)
    source.save_pretrained(tmp_path)
    target = build_attached_model() if is_attached else add_lora(build_resnet())
    hotswap.hotswap_adapter(target, str(tmp_path), "default", torch_device="cpu")
    expected = {key: value for key, value in source.state_dict().items() if "lora_" in key}
    assert expected
    torch.testing.assert_close({key: target.state_dict()[key] for key in expected}, expected)


def test_sigma_is_loaded_from_named_adapter_subdirectory(tmp_path):
    source = build_attached_model()
    source.add_adapter("second", copy.deepcopy(source.peft_config["default"]))
    source.save_pretrained(tmp_path, selected_adapters=["second"])
    target = build_attached_model()
    target.load_adapter(tmp_path, "second", subfolder="second")
    torch.testing.assert_close(get_sigmas(target), get_sigmas(source))


def test_sigma_is_loaded_from_adapter_file_that_contains_it(tmp_path):
    """Earlier releases wrote `sigma` into the adapter's file."""
    source = build_attached_model()
    source.save_pretrained(tmp_path)
    adapter_path = tmp_path / "adapter_model.safetensors"
    layers_path = tmp_path / "advstyle.safetensors"
    save_file(load_file(adapter_path) | load_file(layers_path), tmp_path / "merged")
    (tmp_path / "merged").replace(adapter_path)
    layers_path.unlink()
    target = build_attached_model()
    target.load_adapter(tmp_path, "default")
    torch.testing.assert_close(get_sigmas(target), get_sigmas(source))
