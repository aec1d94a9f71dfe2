import pytest
import timm
import torch
from safetensors.torch import save_file

from advstyle import InputError
from advstyle.models.backbones import Backbone


def test_short_names_select_torchvision_weights():
    assert [Backbone(name, (32, 32)).architecture["model_name"] for name in ("resnet50", "vgg16")] == [
        "resnet50.tv_in1k",
        "vgg16.tv_in1k",
    ]


@pytest.mark.parametrize("stored_classes", [3, 10])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_local_weights_load_with_new_head_and_size(tmp_path, name, stored_classes):
    stored = timm.create_model(name, num_classes=stored_classes)
    save_file(stored.state_dict(), tmp_path / f"{name}.safetensors")
    model = Backbone(name, (32, 64)).create(str(tmp_path), 3)
    assert torch.equal(list(model.parameters())[5], list(stored.parameters())[5])
    assert not torch.equal(model.get_classifier().weight, stored.get_classifier().weight[:3])
    assert model(torch.zeros(2, 3, 32, 64)).shape == (2, 3)


def test_weights_with_other_keys_are_rejected(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    save_file({f"backbone.{key}": value for key, value in state.items()}, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="weights are missing"):
        Backbone("test_resnet", (32, 32)).create(str(tmp_path / "other.safetensors"), 3)
