"""Segmentation networks. Each maps `(B, 3, H, W)` images to `(B, classes, H, W)` logits.

- `DeepLab`: DeepLab-v2 of Chen et al., TPAMI 2018.
- `UNet`: Ronneberger et al., MICCAI 2015, with a ResNet encoder.
- `Segmenter`: a vision transformer with a small decoder.
"""

from collections.abc import Callable
from functools import partial

import torch
from timm.models import is_model_in_modules
from torch import Tensor, nn
from torch.nn import functional as F

from advstyle.devices import get_memory_format
from advstyle.errors import InputError
from advstyle.metrics.accuracy import IGNORE_INDEX
from advstyle.models.backbones import Backbone
from advstyle.settings.base import DINO


def _make_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU(True)
    )


def _resize_like(maps: Tensor, reference: Tensor) -> Tensor:
    return F.interpolate(maps, reference.shape[2:], mode="bilinear")


DILATIONS = (6, 12, 18, 24)


def resize_logits(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize `(B, classes, H, W)` logits bilinearly to `size`, with aligned corners."""
    return logits if logits.shape[2:] == size else F.interpolate(logits, size, mode="bilinear", align_corners=True)


class DeepLab(nn.Module):
    """A ResNet dilated to stride 8, followed by the sum of four dilated convolutions."""

    def __init__(self, backbone: Backbone, weights: str, class_count: int) -> None:
        super().__init__()
        self.backbone = backbone.create(weights, 0, output_stride=8, global_pool="")
        self.pretrained_cfg = self.backbone.pretrained_cfg
        convolutions = [
            nn.Conv2d(self.backbone.num_features, class_count, 3, padding=dilation, dilation=dilation)
            for dilation in DILATIONS
        ]
        for conv in convolutions:
            nn.init.normal_(conv.weight, std=0.01)
        self.head = nn.ModuleList(convolutions)

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        a, b, c, d = (conv(features).float() for conv in self.head)
        return resize_logits((a + b + c + d).contiguous(), images.shape[2:])


_UNET_WIDTHS = (256, 128, 64, 32)  # at strides 16 to 2


class UNet(nn.Module):
    """A ResNet encoder, and a decoder with a skip connection from each stage."""

    def __init__(self, backbone: Backbone, weights: str, class_count: int) -> None:
        super().__init__()
        self.backbone = backbone.create(weights, 0)
        self.pretrained_cfg = self.backbone.pretrained_cfg
        deepest, *skips = (stage["num_chs"] for stage in reversed(self.backbone.feature_info))
        stages = (
            nn.Sequential(_make_conv_block(deeper_width + skip, width), _make_conv_block(width, width))
            for deeper_width, skip, width in zip((deepest, *_UNET_WIDTHS), skips, _UNET_WIDTHS, strict=False)
        )
        self.head = nn.ModuleList([*stages, nn.Conv2d(_UNET_WIDTHS[-1], class_count, 1)])

    def forward(self, images: Tensor) -> Tensor:
        maps, *skips = reversed(self.backbone.forward_intermediates(images, intermediates_only=True))
        for stage, skip in zip(self.head, skips, strict=False):
            maps = stage(torch.cat([_resize_like(maps, skip), skip], 1))
        return _resize_like(self.head[-1](maps).float().contiguous(), images)


_FEATURE_BLOCK_COUNT = 4  # blocks, evenly spaced, whose outputs the decoder reads
# Each patch is upsampled to 3×3 cells.
_UPSCALE_FACTOR = 3
_STRIDE4_WIDTH = 32
_STRIDE2_WIDTH = 16


class LinearDecoder(nn.Module):
    """A linear classifier of each patch."""

    def __init__(self, features: int, class_count: int) -> None:
        super().__init__()
        self.coarse = nn.Conv2d(features, class_count, 1)
        nn.init.zeros_(self.coarse.weight)

    def forward(self, patches: Tensor, images: Tensor) -> Tensor:
        return _resize_like(self.coarse(patches).float().contiguous(), images)


class LightDecoder(LinearDecoder):
    """Adds a half-resolution residual, whose fine detail comes from convolutions of the input image."""

    def __init__(self, features: int, class_count: int) -> None:
        super().__init__(features, class_count)
        self.cells = nn.Sequential(
            nn.Conv2d(features, _STRIDE4_WIDTH * _UPSCALE_FACTOR**2, 1), nn.PixelShuffle(_UPSCALE_FACTOR)
        )
        self.down2 = _make_conv_block(3, _STRIDE2_WIDTH, 2)
        self.down4 = _make_conv_block(_STRIDE2_WIDTH, _STRIDE4_WIDTH, 2)
        self.up4 = nn.Sequential(
            _make_conv_block(2 * _STRIDE4_WIDTH, _STRIDE4_WIDTH), _make_conv_block(_STRIDE4_WIDTH, _STRIDE2_WIDTH)
        )
        self.up2 = _make_conv_block(2 * _STRIDE2_WIDTH, _STRIDE2_WIDTH)
        self.fine = nn.Conv2d(_STRIDE2_WIDTH, class_count, 1)

    def forward(self, patches: Tensor, images: Tensor) -> Tensor:
        half = self.down2(images)
        quarter = self.down4(half)
        maps = self.up4(torch.cat([_resize_like(self.cells(patches), quarter), quarter], 1))
        maps = self.up2(torch.cat([_resize_like(maps, half), half], 1))
        logits = self.fine(maps).float() + _resize_like(self.coarse(patches).float(), half)
        return _resize_like(logits.contiguous(), images)


class Segmenter(nn.Module):
    """A vision transformer whose intermediate feature maps feed `decoder`."""

    def __init__(self, backbone: Backbone, weights: str, class_count: int, decoder: type[LinearDecoder]) -> None:
        super().__init__()
        self.backbone = backbone.create(weights, 0)
        self.pretrained_cfg = self.backbone.pretrained_cfg
        depth = len(self.backbone.blocks)
        self._block_indices = sorted(
            {(depth * (index + 1) - 1) // _FEATURE_BLOCK_COUNT for index in range(_FEATURE_BLOCK_COUNT)}
        )
        self.head = decoder(len(self._block_indices) * self.backbone.embed_dim, class_count)

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = self.backbone.forward_intermediates(
            images, self._block_indices, norm=True, intermediates_only=True
        )
        return self.head(torch.cat(feature_maps, 1).contiguous(memory_format=get_memory_format(images.device)), images)


DECODERS: dict[str, tuple[str, Callable[..., nn.Module]]] = {  # name: (timm module of the backbones, constructor)
    "deeplab": ("resnet", DeepLab),
    "unet": ("resnet", UNet),
    "light": ("vision_transformer", partial(Segmenter, decoder=LightDecoder)),
    "linear": ("vision_transformer", partial(Segmenter, decoder=LinearDecoder)),
}


def create_model(backbone: Backbone, decoder: str, weights: str, class_count: int) -> nn.Module:
    """Create a segmentation network.

    Args:
        backbone: A ResNet or a plain vision transformer.
        decoder: A key of `DECODERS`.
        weights: The value of the setting `weights`.
        class_count: The number of output channels.

    Raises:
        InputError: If `decoder` does not support `backbone`.
    """
    model_name = backbone.architecture["model_name"]
    compatible = [name for name, (family, _) in DECODERS.items() if is_model_in_modules(model_name, [family])]
    if decoder not in compatible:
        alternatives = " or ".join(f"`decoder={name!r}`" for name in compatible)
        advice = f"Use {alternatives}." if compatible else f"Choose a `backbone` such as resnet18 or {DINO}."
        raise InputError(
            "Segmentation needs a ResNet or a plain vision transformer, with a compatible decoder. "
            f"`decoder={decoder!r}` does not support {backbone.name}. {advice}"
        )
    _, constructor = DECODERS[decoder]
    return constructor(backbone, weights, class_count)


def compute_loss(logits: Tensor, labels: Tensor, label_smoothing: float, dice_weight: float) -> Tensor:
    """Return the mean cross-entropy of the labeled pixels (zero if there are none), plus the weighted Dice loss."""
    pixel_losses = F.cross_entropy(
        logits, labels.long(), ignore_index=IGNORE_INDEX, reduction="none", label_smoothing=label_smoothing
    )
    loss = pixel_losses.sum() / (labels != IGNORE_INDEX).sum().clamp(min=1)
    return loss + dice_weight * compute_dice_loss(logits, labels) if dice_weight else loss


def compute_dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return one minus the soft Dice score, averaged with equal weight over the classes in the batch."""
    one_hot = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)[:, None, None]
    probabilities = logits.softmax(1) * (labels != IGNORE_INDEX)[:, None]
    intersection = (probabilities * one_hot).sum((0, 2, 3))
    class_sizes = one_hot.sum((0, 2, 3))
    class_losses = 1 - (2 * intersection + 1) / (probabilities.sum((0, 2, 3)) + class_sizes + 1)
    return (class_losses * (class_sizes > 0)).sum() / (class_sizes > 0).sum().clamp(min=1)
