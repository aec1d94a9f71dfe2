"""Re-identification networks. They return identity logits in training mode, and embeddings in eval mode.

- `Embedder`: a timm backbone with the batch-norm neck of Luo et al., CVPRW 2019.
- `StripeEmbedder`: a vision transformer pooled in horizontal stripes, after Sun et al., ECCV 2018.
- `OSNet`: Zhou et al., "Omni-Scale Feature Learning for Person Re-Identification", ICCV 2019, at width x1.0.
  Its module names match the authors' checkpoint.
"""

from collections import OrderedDict
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from timm.models import is_model_in_modules
from torch import Tensor, nn
from torch.nn import functional as F

from advstyle.errors import InputError, format_exception_message
from advstyle.models.backbones import Backbone
from advstyle.models.weights import find_weights_file, read_weights


class Embedder(nn.Module):
    """A timm backbone with a batch-norm neck and a linear classifier of identities."""

    def __init__(self, backbone: Backbone, weights: str, identity_count: int) -> None:
        super().__init__()
        self.backbone = backbone.create(weights, 0)
        self.pretrained_cfg = self.backbone.pretrained_cfg
        self.neck = nn.BatchNorm1d(self.backbone.head_hidden_size)
        self.classifier = nn.Linear(self.neck.num_features, identity_count, bias=False)
        nn.init.normal_(self.classifier.weight, std=0.01)

    def get_classifier(self) -> nn.Module:
        return nn.ModuleList([self.neck, self.classifier])

    def forward(self, images: Tensor) -> Tensor:
        embedding = self.neck(self.backbone(images))
        return self.classifier(embedding) if self.training else embedding


_LOGIT_SCALE = 16  # multiplies cosine similarities


class StripeEmbedder(nn.Module):
    """Returns `(B, identities, stripes)` logits in training mode, and unit-length embeddings in eval mode.

    All stripes have the same norm, so the cosine of two embeddings is the mean of their stripes' cosines.
    """

    pooling: Tensor

    def __init__(self, backbone: Backbone, weights: str, identity_count: int, stripes: int) -> None:
        super().__init__()
        if not is_model_in_modules(backbone.architecture.get("model_name", ""), ["vision_transformer"]):
            raise InputError(
                f"`stripes={stripes}` needs a plain vision transformer, not {backbone.name}. Use `stripes=0`."
            )
        self.backbone = backbone.create(weights, 0)
        self.pretrained_cfg = self.backbone.pretrained_cfg
        depth = len(self.backbone.blocks)
        self._block_indices = sorted({(depth - 1) // 2, depth - 1})  # the middle block retains color and texture
        rows = torch.eye(self.backbone.patch_embed.grid_size[0])
        self.register_buffer("pooling", F.adaptive_avg_pool1d(rows, stripes).T.contiguous(), persistent=False)
        self.neck = nn.BatchNorm1d(stripes * len(self._block_indices) * self.backbone.embed_dim, affine=False)
        self.classifier = nn.Linear(self.neck.num_features, identity_count, bias=False)
        nn.init.normal_(self.classifier.weight, std=0.01)

    def get_classifier(self) -> nn.Module:
        return nn.ModuleList([self.neck, self.classifier])

    def _normalize_stripes(self, rows: Tensor) -> Tensor:
        return F.normalize(rows.float().unflatten(1, (len(self.pooling), -1)), dim=2, eps=1e-3)

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = self.backbone.forward_intermediates(
            images, self._block_indices, norm=True, intermediates_only=True
        )
        pooled = self.pooling @ torch.cat([feature_map.mean(3) for feature_map in feature_maps], 1).transpose(1, 2)
        stripes = self._normalize_stripes(self.neck(pooled.flatten(1).float()))
        if not self.training:
            return stripes.flatten(1) / len(self.pooling) ** 0.5
        return _LOGIT_SCALE * torch.einsum("bsc,isc->bis", stripes, self._normalize_stripes(self.classifier.weight))


OSNET_NAMES = ("osnet", "osnet_x1_0")
HUB_REPOSITORY = "kaiyangzhou/osnet"
HUB_FILE = "osnet_x1_0_imagenet.pth"
EMBEDDING_DIM = 512


def _make_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, *, linear: bool = False
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    block = nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(out_channels)))
    if not linear:
        block.add_module("relu", nn.ReLU(inplace=True))
    return block


def _make_lite_conv(width: int) -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(width, width, 1, bias=False),
            conv2=nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False),
            bn=nn.BatchNorm2d(width),
            relu=nn.ReLU(inplace=True),
        )
    )


class ChannelGate(nn.Module):
    """Scales each channel by a function of the globally pooled features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(width, width // 16, 1)
        self.fc2 = nn.Conv2d(width // 16, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc2(self.fc1(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


class OmniScaleBlock(nn.Module):
    """A residual block that sums four streams of one to four lite convolutions through a shared gate."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        width = out_channels // 4
        self.conv1 = _make_conv_block(in_channels, width)
        self.conv2a = _make_lite_conv(width)
        self.conv2b, self.conv2c, self.conv2d = (
            nn.Sequential(*(_make_lite_conv(width) for _ in range(depth))) for depth in (2, 3, 4)
        )
        self.gate = ChannelGate(width)
        self.conv3 = _make_conv_block(width, out_channels, linear=True)
        self.downsample = (
            nn.Identity() if in_channels == out_channels else _make_conv_block(in_channels, out_channels, linear=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        bottleneck = self.conv1(x)
        a, b, c, d = (self.gate(stream(bottleneck)) for stream in (self.conv2a, self.conv2b, self.conv2c, self.conv2d))
        return (self.conv3(a + b + c + d) + self.downsample(x)).relu_()


def _make_stage(in_channels: int, out_channels: int, *, downsample: bool) -> nn.Sequential:
    transition = [nn.Sequential(_make_conv_block(out_channels, out_channels), nn.AvgPool2d(2))] if downsample else []
    return nn.Sequential(
        OmniScaleBlock(in_channels, out_channels), OmniScaleBlock(out_channels, out_channels), *transition
    )


class OSNet(nn.Module):
    """Returns identity logits in training mode, and `(B, 512)` embeddings in eval mode."""

    def __init__(self, identity_count: int) -> None:
        super().__init__()
        self.conv1 = _make_conv_block(3, 64, 7, 2)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.conv2 = _make_stage(64, 256, downsample=True)
        self.conv3 = _make_stage(256, 384, downsample=True)
        self.conv4 = _make_stage(384, 512, downsample=False)
        self.conv5 = _make_conv_block(512, 512)
        self.fc = nn.Sequential(nn.Linear(512, EMBEDDING_DIM), nn.BatchNorm1d(EMBEDDING_DIM), nn.ReLU())
        self.classifier = nn.Linear(EMBEDDING_DIM, identity_count)
        self.feature_info = [{"module": f"conv{number}"} for number in range(1, 6)]  # the stages, as timm lists them
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.01)
            if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def forward(self, images: Tensor) -> Tensor:
        maps = self.conv5(self.conv4(self.conv3(self.conv2(self.maxpool(self.conv1(images))))))
        embedding = self.fc(maps.mean((2, 3)))
        return self.classifier(embedding) if self.training else embedding


def create_osnet(name: str, weights: str, image_size: tuple[int, int], identity_count: int) -> OSNet:
    """Create OSNet with a new classifier.

    Args:
        name: One of `OSNET_NAMES`.
        weights: The value of the setting `weights`.
        image_size: The input height and width.
        identity_count: The number of training identities.

    Raises:
        InputError: If `image_size` is too small, or any weight outside the classifier cannot be loaded.
    """
    if min(image_size) < 16:
        raise InputError(
            f"OSNet needs an `image_size` of at least 16 pixels a side, not {image_size[0]}x{image_size[1]}."
        )
    model = OSNet(identity_count)
    path = find_weights_file(name, weights)
    if weights == "random":
        return model
    try:
        state_dict = read_weights(path or Path(hf_hub_download(HUB_REPOSITORY, HUB_FILE)))
        model.load_state_dict({**state_dict, **model.classifier.state_dict(prefix="classifier.")})
    except Exception as error:  # the hub, the file formats and PyTorch raise unrelated exception types
        raise InputError(
            f"Cannot load the weights of OSNet from {path or 'Hugging Face'}: {format_exception_message(error)} "
            f"Pass the authors' {HUB_FILE} as `weights`, or use `backbone='resnet18'` or `weights='random'`."
        ) from error
    return model
