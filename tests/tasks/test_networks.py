import pytest
import timm
import torch
from safetensors.torch import save_file

from advstyle import InputError
from advstyle.models.backbones import Backbone
from advstyle.tasks.reid.models import Embedder, OSNet, create_osnet
from advstyle.tasks.segmentation.models import DeepLab


def test_osnet_matches_reference_keys_and_parameter_count():
    model = OSNet(7)
    state = model.state_dict()
    assert sum(p.numel() for name, p in model.named_parameters() if "classifier" not in name) == 2_169_508
    shapes = {
        "conv1.conv.weight": (64, 3, 7, 7),
        "conv2.0.conv2a.conv1.weight": (64, 64, 1, 1),
        "conv2.0.conv2b.1.conv2.weight": (64, 1, 3, 3),
        "conv2.2.0.conv.weight": (256, 256, 1, 1),
        "conv3.0.downsample.bn.bias": (384,),
        "conv4.1.gate.fc1.bias": (8,),
        "fc.1.running_mean": (512,),
    }
    assert {key: state[key].shape for key in shapes} == shapes
    images = torch.rand(2, 3, 32, 16)
    assert (model(images).shape, model.eval()(images).shape) == ((2, 7), (2, 512))


@pytest.mark.slow
def test_create_osnet_rejects_incomplete_checkpoint(tmp_path):
    state = OSNet(1000).state_dict()
    path = tmp_path / "osnet.pth"
    torch.save({f"module.{key}": value for key, value in state.items()}, path)
    loaded = create_osnet("osnet", str(path), (32, 16), 7).state_dict()
    assert all(loaded[key].equal(state[key]) for key in state if "classifier" not in key)
    del state["conv5.conv.weight"]
    torch.save(state, path)
    with pytest.raises(InputError, match=r"conv5\.conv\.weight"):
        create_osnet("osnet", str(path), (32, 16), 7)


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "test_efficientnet"])
def test_embedder_supports_timm_backbones(backbone):
    model = Embedder(Backbone(backbone, (64, 32)), "random", 7)
    images = torch.rand(2, 3, 64, 32)
    assert (model(images).shape, model.eval()(images).shape) == ((2, 7), (2, model.neck.num_features))


def test_deeplab_has_stride_8_and_loads_weights_directory(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    save_file(state, tmp_path / "test_resnet.safetensors")
    model = DeepLab(Backbone("test_resnet", (40, 64)), str(tmp_path), 5)
    images = torch.rand(2, 3, 40, 64)
    assert all(value.equal(state[key]) for key, value in model.backbone.state_dict().items())
    assert (model.backbone(images).shape[2:], model(images).shape) == ((5, 8), (2, 5, 40, 64))
