"""`attach` on a small, randomly initialized model of each architecture family."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from advstyle import attach, detach
from advstyle.placement import attached_layers
from tests.placement.networks import (
    capture_structure,
    collect_float_tensors,
    compute_loss,
    find_sites_with_gradient,
    get_site_names,
)

pytestmark = pytest.mark.slow

#: Name → (model factory, prefix of every site name, number of sites, input shape).
FAMILIES = {}


def add_family(name, build_model, prefix="", site_count=0, shape=(3, 64, 64)):
    FAMILIES[name] = build_model, prefix, site_count, shape


def add_timm(name, site_count, side=64, **options):
    add_family(
        f"timm-{name}", lambda: timm.create_model(name, num_classes=3, **options), "", site_count, (3, side, side)
    )


def add_torchvision(name, site_count, prefix="", shape=(3, 64, 64), **options):
    def build_model():
        return torchvision.models.get_model(name, num_classes=3, **options)

    add_family(f"torchvision-{name}", build_model, prefix, site_count, shape)


def add_transformers(name, site_count, task="ForImageClassification", prefix="", shape=(3, 64, 64), **options):
    def build_model():
        config = getattr(transformers, name + "Config")(**options)
        return getattr(transformers, name + task)(config)

    add_family(f"transformers-{name}", build_model, prefix, site_count, shape)


for name, site_count in {
    "test_resnet": 6, "test_efficientnet": 5, "test_byobnet": 5, "test_nfnet": 5, "test_convnext": 5,
    "test_mambaout": 5, "regnetx_002": 5, "mobilenetv3_small_050": 5, "mobilenetv4_conv_small_050": 5,
    "lcnet_035": 6, "ghostnet_050": 6, "dla46x_c": 5, "mobilevit_xxs": 6, "edgenext_xx_small": 5,
    "efficientvit_b0": 5, "pvt_v2_b0": 5, "starnet_s050": 5, "xcit_nano_12_p16_224": 4,
}.items():  # fmt: skip
    add_timm(name, site_count)
TINY_VIT_OPTIONS = {"img_size": 64, "embed_dim": 24, "depth": 6, "num_heads": 2}
for name in (
    "vit_tiny_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "beit_base_patch16_224",
    "cait_xxs24_224",
):
    add_timm(name, 4, **TINY_VIT_OPTIONS)
add_timm("eva02_tiny_patch14_224", 4, 56, **{**TINY_VIT_OPTIONS, "img_size": 56})
add_timm("gmlp_ti16_224", 4, img_size=64)
add_timm("pit_ti_224", 3, img_size=64)
add_timm("coat_lite_tiny", 4, img_size=64, embed_dims=(16, 32, 48, 64))
add_timm("swin_tiny_patch4_window7_224", 5, img_size=64, embed_dim=12, depths=(1, 1, 2, 1))
add_family("timm-poolformer", lambda: timm.models.MetaFormer(depths=(1, 1, 2, 1), dims=(8, 16, 24, 32)), site_count=5)
add_family("timm-focalnet", lambda: timm.models.FocalNet(embed_dim=8), site_count=5)

add_torchvision("squeezenet1_1", 6)
add_torchvision("shufflenet_v2_x0_5", 4)
add_torchvision("mobilenet_v2", 6, width_mult=0.25)
add_torchvision("mnasnet0_5", 5)
add_torchvision("googlenet", 4, init_weights=False, aux_logits=False)
add_torchvision("lraspp_mobilenet_v3_large", 5, "backbone.", weights_backbone=None)
add_torchvision(
    "fasterrcnn_mobilenet_v3_large_fpn", 6, "backbone.body.", weights_backbone=None, min_size=64, max_size=64,
    rpn_post_nms_top_n_test=4,
)  # fmt: skip
MODELS = torchvision.models
add_family("torchvision-densenet", lambda: MODELS.DenseNet(4, (2, 2, 2, 2), 8, num_classes=3), site_count=6)
add_family("torchvision-vit", lambda: MODELS.VisionTransformer(64, 16, 6, 2, 16, 16), site_count=4)
add_family(
    "torchvision-swin", lambda: MODELS.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [4, 4], 1, 0, 0, 0), site_count=3
)
VIDEO = MODELS.video.resnet
add_family(
    "torchvision-r3d",
    lambda: VIDEO.VideoResNet(VIDEO.BasicBlock, [VIDEO.Conv3DSimple] * 4, [1] * 4, VIDEO.BasicStem),
    site_count=5,
    shape=(3, 4, 32, 32),
)

TINY_ENCODER_CONFIG = {
    "hidden_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2, "intermediate_size": 16,
    "image_size": 64, "patch_size": 16,
}  # fmt: skip
TINY_STAGES_CONFIG = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 2, 1, 1]}
for name in ("ViT", "DeiT", "Beit", "Dinov2", "Dinov2WithRegisters"):
    add_transformers(name, 4, **TINY_ENCODER_CONFIG)
add_transformers("CLIPVision", 4, "ModelWithProjection", **TINY_ENCODER_CONFIG)
add_transformers("SiglipVision", 4, "Model", **TINY_ENCODER_CONFIG)
add_transformers("VideoMAE", 4, "ForVideoClassification", shape=(4, 3, 64, 64), num_frames=4, **TINY_ENCODER_CONFIG)
add_transformers("Timesformer", 4, "ForVideoClassification", shape=(4, 3, 64, 64), num_frames=4, **TINY_ENCODER_CONFIG)
add_transformers("MobileNetV1", 3, depth_multiplier=0.25)
add_transformers("Cvt", 3, embed_dim=[8, 24, 36], depth=[3, 3, 3])
add_transformers("ResNet", 6, embedding_size=8, **TINY_STAGES_CONFIG)
add_transformers("ConvNextV2", 5, **TINY_STAGES_CONFIG)
add_transformers("Swin", 3, image_size=64, embed_dim=8, depths=[2, 2, 2], num_heads=[1, 2, 2], window_size=4)
add_transformers(
    "Segformer", 5, "ForSemanticSegmentation", "segformer.", num_attention_heads=[1] * 4,
    decoder_hidden_size=8,
    **TINY_STAGES_CONFIG,
)  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
def test_attach_preserves_eval_output_and_trains_sigma(family):
    build_model, prefix, site_count, shape = FAMILIES[family]
    model = build_model()
    x = torch.randn(2, *shape)
    for module in model.modules():
        if isinstance(module, nn.Linear) and not module.weight.any():  # a zero-initialized head blocks the gradient
            module.reset_parameters()
        if isinstance(module, nn.BatchNorm2d):  # with the initial running statistics, activations vanish
            module.track_running_stats = False
            module.running_mean = None
            module.running_var = None
    with torch.no_grad():
        expected = collect_float_tensors(model.eval()(x))
    before = capture_structure(model)

    sites = attach(model, p=1, dsu_share=0)
    assert len(sites) == site_count, sites
    assert all(name.startswith(prefix) for name in get_site_names(sites)), sites
    assert not any(name.endswith(("attention", "attn", "mlp")) for name in get_site_names(sites)), sites
    assert list(attached_layers(model)) == get_site_names(sites)
    assert set(before[1]) < set(model.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(collect_float_tensors(model(x)), expected, rtol=0, atol=0)

    for site in sites:
        site.layer.train()
    compute_loss(model(x)).backward()
    assert find_sites_with_gradient(sites) == get_site_names(sites)
    assert capture_structure(detach(model)) == before
