"""The settings and recipes of semantic segmentation.

A recipe takes the settings that the user set, and returns defaults for the others.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from advstyle.errors import InputError
from advstyle.settings.base import (
    LENGTH_GROUP,
    MODEL_GROUP,
    OPTIMIZATION_GROUP,
    Recipe,
    Settings,
    define_setting,
    get_default_backbone,
)
from advstyle.settings.values import Boolean, Float, Name, lowercase


def get_default_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of training on tiles: DINOv2's last four blocks with a light decoder, or a U-Net."""
    weights = user.get("weights", "pretrained")
    backbone = user.get("backbone") or get_default_backbone(weights)
    is_resnet = "resnet" in backbone or "resnex" in backbone
    defaults = {
        "backbone": backbone,
        "decoder": "unet" if is_resnet else "light",
        "method": "none",
        "tiles": True,
        "image_size": 224,
        "batch_size": 8,
        "steps": 900,
        "augment": "flip-style",
        "optimizer": "adamw",
        "lr": 2e-4,
        "warmup": 0.1,
        "dice": 1,
    }
    if "dino" in backbone and weights != "random":
        defaults.update(frozen_blocks=8, steps=300, lr=1e-4, head_lr_factor=20)
    return defaults


def get_paper_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return the paper's DeepLab-v2 recipe."""
    defaults = {
        "backbone": "resnet101",
        "image_size": (720, 1280),
        "batch_size": 8,
        "steps": 20000,
        "augment": "none",
        "optimizer": "sgd",
        "lr": 0.0005,
        "head_lr_factor": 10,
        "momentum": 0.9,
        "weight_decay": 0.0005,
        "schedule": "poly",
        "freeze_norm": True,
    }
    if user.get("method", "advstyle") == "advstyle":
        defaults["method_options"] = {"reversal": 5, "strength": None}
    return defaults


def get_quick_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return a short recipe for a CPU. It uses AdamW, because ResNet-18 diverges at the paper's SGD learning rate."""
    return {
        "backbone": "resnet18",
        "image_size": (144, 192),
        "batch_size": 8,
        "steps": 300,
        "augment": "crop",
        "optimizer": "adamw",
        "lr": 2e-4,
        "warmup": 0.05,
    }


class SegmentationSettings(Settings):
    """The settings of a segmentation run."""

    recipes: ClassVar[Mapping[str, Recipe]] = {
        "default": get_default_recipe,
        "finetune": get_default_recipe,
        "paper": get_paper_recipe,
        "quick": get_quick_recipe,
    }

    task: Name = "segmentation"
    decoder: Annotated[Literal["deeplab", "unet", "light", "linear"], lowercase] = define_setting(
        "deeplab", "Segmentation: the decoder after the backbone.", MODEL_GROUP
    )
    tiles: Boolean = define_setting(
        False, "Segmentation: keep aspect ratios, and process tiles of the image size.", LENGTH_GROUP
    )
    scale: Float | None = define_setting(
        None,
        "With tiles: the resize factor. By default 1, or less if masks keep their detail.",
        LENGTH_GROUP,
        ge=0.01,
        le=8,
    )
    dice: Float = define_setting(0.0, "Segmentation: the weight of an added Dice loss.", OPTIMIZATION_GROUP, ge=0)

    def validate_combination(self) -> None:
        """Also check that `scale` comes with `tiles`."""
        super().validate_combination()
        if self.scale and not self.tiles:
            raise InputError(f"`scale={self.scale}` requires `tiles=True`.")
