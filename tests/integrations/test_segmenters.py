"""The U-Nets of MONAI and of segmentation-models-pytorch."""

import pytest
import torch
from torch import nn

import advstyle
from tests.placement.networks import compute_loss, find_sites_with_gradient, get_site_names

pytestmark = pytest.mark.slow

MONAI_OPTIONS = {
    "UNet": {"channels": (4, 8, 16), "strides": (2, 2)},
    "UNet-residual": {"channels": (4, 8, 8, 8), "strides": (2, 2, 2), "num_res_units": 2},
    "AttentionUnet": {"channels": (4, 8, 16), "strides": (2, 2)},
    "BasicUNet": {"features": (4, 4, 8, 8, 8, 4)},
    "BasicUNetPlusPlus": {"features": (2, 2, 4, 4, 4, 2)},
    "DynUNet": {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2], "filters": [4, 8, 16]},
    "SegResNet": {"init_filters": 4, "norm": "instance", "blocks_down": (1, 1, 1), "blocks_up": (1, 1)},
}


@pytest.mark.parametrize("spatial_dims", [2, 3])
@pytest.mark.parametrize("name", MONAI_OPTIONS)
def test_monai_unet_gets_at_least_three_sites_in_encoder(name, spatial_dims):
    nets = pytest.importorskip("monai.networks.nets")
    model = getattr(nets, name.partition("-")[0])(
        spatial_dims=spatial_dims, in_channels=1, out_channels=2, **MONAI_OPTIONS[name]
    )
    sites = advstyle.attach(model, p=1, dsu_share=0)
    assert len(sites) >= 3
    x = torch.randn(2, 1, *[32] * spatial_dims)
    compute_loss(model(x)).backward()
    assert find_sites_with_gradient(sites) == get_site_names(sites)

    # Randomizing the upsampling layers changes the decoder's activations, but not the encoder's.
    site_outputs = []
    for site in sites:
        site.layer.register_forward_hook(lambda _, args, out: site_outputs.append(out.clone()))
    with torch.no_grad():
        before = compute_loss(model.eval()(x))
        for module in model.modules():
            if isinstance(module, nn.Upsample | nn.modules.conv._ConvTransposeNd):
                module.register_forward_hook(lambda _, args, out: torch.randn_like(out))
        assert compute_loss(model(x)) != before
    torch.testing.assert_close(site_outputs[: len(sites)], site_outputs[len(sites) :])


@pytest.mark.parametrize("example", [None, torch.zeros(1, 3, 128, 128), torch.zeros(1, 3, 64, 96)])
def test_mix_transformer_layout_is_channels_first(example):
    smp = pytest.importorskip("segmentation_models_pytorch")
    sites = advstyle.attach(smp.Segformer("mit_b0", encoder_weights=None), example=example)
    assert [(site.channels, site.layout) for site in sites] == [(c, "channels_first") for c in (32, 32, 64, 160, 256)]


def test_sites_are_in_encoder_even_if_decoder_is_larger():
    smp = pytest.importorskip("segmentation_models_pytorch")
    sites = advstyle.attach(smp.UnetPlusPlus("resnet18", encoder_weights=None), example=torch.zeros(1, 3, 64, 64))
    assert get_site_names(sites) == [
        f"encoder.{name}" for name in ("conv1", "maxpool", "layer1", "layer2", "layer3", "layer4")
    ]
