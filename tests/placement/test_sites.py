import pytest
import timm
import torch
import torchvision
from torch import nn

from advstyle import InputError
from advstyle.placement import attach, attached_layers
from tests.placement.networks import (
    LeNet,
    ResidualBlock,
    TinyOSNet,
    UNet,
    build_conv_unit,
    build_head,
    build_plain_network,
    build_resnet,
    capture_structure,
    compute_loss,
    find_sites_with_gradient,
    get_site_names,
)

RESNET_SITES = ["conv1", "maxpool", "layer1", "layer2", "layer3", "layer4"]


def build_on_meta_device(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


@pytest.mark.parametrize("name", ["resnet18", "resnet101"])
@pytest.mark.parametrize("build", [timm.create_model, torchvision.models.get_model])
@pytest.mark.slow
def test_resnet_sites_match_the_paper(build, name):
    model = build_on_meta_device(build, name)
    sites = attach(model)
    assert get_site_names(sites) == list(attached_layers(model)) == RESNET_SITES
    assert all(site.layer.sigma.is_meta for site in sites)


@pytest.mark.parametrize("side", [16, 32, 64])
def test_sites_do_not_depend_on_example_size(side):
    assert get_site_names(attach(build_resnet(), example=torch.randn(8, 3, side, side))) == RESNET_SITES


@pytest.mark.parametrize("build", [timm.create_model, torchvision.models.get_model])
@pytest.mark.slow
def test_vgg16_sites_are_first_three_pools(build):
    assert get_site_names(attach(build_on_meta_device(build, "vgg16"))) == ["features.4", "features.9", "features.16"]


@pytest.mark.parametrize(
    ("build", "method", "expected"),
    [
        (build_resnet, "dsu", RESNET_SITES),
        (build_resnet, "mixstyle", ["layer1", "layer2", "layer3"]),
        (TinyOSNet, "advstyle", ["conv1", "conv2", "conv3", "conv4"]),
        (TinyOSNet, "efdmix", ["conv2", "conv3"]),
        (build_plain_network, "mixstyle", ["3", "7"]),
        (build_plain_network, "padain", ["0", "4", "8"]),
        (build_resnet, "padain", ["conv1", *(f"layer{i}.0.conv{j}" for i in (1, 2, 3, 4) for j in (1, 2))]),
        (LeNet, "padain", ["conv1", "conv2"]),
        (UNet, "advstyle", ["down.0", "down.1", "middle"]),
        (lambda: nn.Sequential(UNet(), nn.Sigmoid()), "advstyle", ["0.down.0", "0.down.1", "0.middle"]),
        (lambda: UNet(nn.Conv3d, nn.InstanceNorm3d, nn.MaxPool3d), "dsu", ["down.0", "down.1", "middle"]),
        (lambda: UNet(nn.Conv1d, nn.BatchNorm1d, nn.MaxPool1d), "dsu", ["down.0", "down.1", "middle"]),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(900, 2)), "dsu", ["1"]),
        (
            lambda: nn.Sequential(build_conv_unit(3, 4, 3, 2), build_conv_unit(4, 8, 3, 2), *build_head(8)),
            "dsu",
            ["0", "1"],
        ),
    ],
)
def test_sites_by_architecture_and_method(build, method, expected):
    assert get_site_names(attach(build(), method)) == expected


def test_segmentation_head_after_dilated_backbone_is_excluded():
    backbone = timm.create_model("resnet10t", features_only=True, output_stride=8, out_indices=[4])

    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = backbone
            self.head = ResidualBlock(512, 5)

        def forward(self, x):
            return self.head(self.backbone(x)[0])

    assert get_site_names(attach(Segmenter())) == [f"backbone.{name}" for name in RESNET_SITES]


def test_module_before_instance_norm_is_excluded():
    model = nn.Sequential(
        *build_conv_unit(3, 4, norm=nn.InstanceNorm2d), ResidualBlock(4, 8), nn.MaxPool2d(2), ResidualBlock(8, 9)
    )
    assert get_site_names(attach(model)) == ["3", "5"]


@pytest.mark.parametrize(("depth", "blocks"), [(12, [0, 3, 6, 9]), (2, [0])])
def test_vit_sites_are_evenly_spaced_and_count_prefix_tokens(depth, blocks):
    model = timm.models.VisionTransformer(32, 8, embed_dim=16, depth=depth, num_heads=2, reg_tokens=4)
    sites = attach(model)
    assert get_site_names(sites) == [f"blocks.{index}" for index in blocks]
    assert {(site.layout, site.layer.prefix_tokens, site.channels) for site in sites} == {("channels_last", 5, 16)}


@pytest.mark.parametrize(("name", "side"), [("convnext_atto", 160), ("pvt_v2_b0", 128)])
@pytest.mark.slow
def test_layout_is_inferred_when_channels_equal_height_and_width(name, side):
    sites = attach(build_on_meta_device(timm.create_model, name), example=torch.zeros(1, 3, side, side))
    assert sites[1].channels == side // 4
    assert {site.layout for site in sites} == {"channels_first"}


def test_at_accepts_names_and_patterns_in_any_order():
    assert get_site_names(attach(build_resnet(), at=["layer[34]", "maxpool"])) == ["maxpool", "layer3", "layer4"]
    assert get_site_names(attach(build_resnet(), at="layer*")) == RESNET_SITES[2:]
    assert get_site_names(attach(build_resnet(), at="layer1.*.conv?")) == ["layer1.0.conv1", "layer1.0.conv2"]


class SiameseNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build_resnet()
        self.unused = nn.Conv2d(3, 3, 1)

    def forward(self, left, right):
        return {"distance": self.net(left) - self.net(right)}


@pytest.mark.parametrize("pack", [lambda x: (x, x), lambda x: {"left": x, "right": x}])
def test_example_can_hold_multiple_arguments(pack):
    model = SiameseNetwork()
    x = torch.randn(2, 3, 32, 32)
    sites = attach(model, example=pack(x), p=1, dsu_share=0)
    compute_loss(model(x, x.flip(0))).backward()
    assert find_sites_with_gradient(sites) == [f"net.{name}" for name in RESNET_SITES]


def test_example_can_be_a_data_loader_batch():
    assert get_site_names(attach(build_plain_network(), example=[torch.randn(2, 3, 8, 8), torch.zeros(2).long()])) == [
        "3",
        "7",
    ]


def test_container_without_forward_traces_its_trainable_network():
    container = nn.Module()
    container.net = build_plain_network()
    container.teacher = build_plain_network().requires_grad_(False)
    container.loss = nn.CrossEntropyLoss()
    assert get_site_names(attach(container)) == ["net.3", "net.7"]


def test_attached_layers_names_are_relative_to_the_argument():
    pair = nn.ModuleDict({"a": build_plain_network(), "b": build_plain_network()})
    attach(pair["a"])
    attach(pair["b"])
    assert list(attached_layers(pair)) == ["a.3", "a.7", "b.3", "b.7"]


def build_resnet_with_replaced_forward():
    model = build_resnet()
    model.maxpool.forward = model.maxpool.forward
    return model


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (build_resnet, {"at": ["layer1", "layr2"]}, "Did you mean 'layer2'"),
        (build_resnet, {"at": "layer1.0.relu"}, "runs 2 times"),
        (build_resnet, {"at": "fc"}, r"shape \(1, 3\)"),
        (build_resnet, {"at": ["layer1", "layer1.0"]}, "same output"),
        (build_resnet, {"at": []}, "names or patterns"),
        (build_resnet, {"at": 3}, "names or patterns"),
        (build_resnet, {"method": "advstlye"}, "Did you mean 'advstyle'"),
        (build_resnet, {"method": None}, "Unknown method"),
        (build_resnet, {"probability": 1}, "option"),
        (build_resnet, {"p": 2}, "from 0 to 1"),
        (build_resnet, {"example": torch.zeros(1, 5, 8, 8)}, "`example` does not fit"),
        (LeNet, {"example": torch.zeros(3, 32, 32)}, "batch axis"),
        (SiameseNetwork, {}, "Pass one input batch as `example`"),
        (SiameseNetwork, {"example": (torch.zeros(1, 3, 8, 8),) * 2, "at": "unused"}, "never calls"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU()), {}, "no convolution"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU()), {"example": torch.zeros(2, 4)}, "no insertion point"),
        (lambda: nn.Conv2d(3, 4, 3), {}, "no insertion point"),
        (lambda: nn.ModuleDict({"a": build_plain_network(), "b": build_plain_network()}), {}, "one of a, b"),
        (lambda: nn.Sequential(nn.LazyConv2d(4, 3)), {}, "Run one batch"),
        (build_resnet_with_replaced_forward, {}, "replaced"),
    ],
)
def test_invalid_input_raises_and_leaves_model_unchanged(build, arguments, message):
    model = build()
    before = capture_structure(model)
    with pytest.raises(InputError, match=message):
        attach(model, **arguments)
    assert capture_structure(model) == before


def test_attaching_twice_raises():
    model = build_resnet()
    attach(model)
    before = capture_structure(model)
    for target in (model, model.layer1, nn.Sequential(model)):
        with pytest.raises(InputError, match="detach"):
            attach(target, "dsu")
    assert capture_structure(model) == before


def test_attachment_prints_as_table():
    assert str(attach(build_plain_network(), "dsu")).splitlines() == [
        "site  layer  channels  layout",
        "----  -----  --------  --------------",
        "3     DSU    4         channels_first",
        "7     DSU    8         channels_first",
    ]
