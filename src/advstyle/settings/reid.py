"""The settings and recipes of re-identification.

A recipe takes the settings that the user set, and returns defaults for the others.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from advstyle.settings.base import DINO, MODEL_GROUP, Recipe, Settings, define_setting, get_default_backbone
from advstyle.settings.values import Integer, Name


def get_default_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of fine-tuning DINOv2, pooled in horizontal stripes, or another backbone."""
    weights = user.get("weights", "pretrained")
    needs_feature_maps = user.get("objective") == "dropblock"
    backbone = user.get("backbone") or ("resnet18" if needs_feature_maps else get_default_backbone(weights))
    defaults = {
        "method": "none",  # style layers add no mAP in short runs
        "backbone": backbone,
        "image_size": (192, 96),
        "batch_size": 32,
        "steps": 1500,
        "augment": "reid",
        "lr": 0.01,
        "head_lr_factor": 5,
        "warmup": 0.05,
        "label_smoothing": 0.1,
    }
    if weights != "random" and (backbone == DINO or fnmatchcase(backbone, "vit_*dino*")):
        defaults |= {
            "stripes": 4,
            "image_size": (126, 56),
            "steps": 400,  # or `epochs`, if that is longer
            "epochs": 1,
            "augment": "reid-camera",
            "optimizer": "adamw",
            "lr": 3e-5,
            "head_lr_factor": 150,
            "warmup": 0.1,
        }
    return defaults | _get_style_defaults(user.get("method", "none"), backbone)


def get_paper_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe of the paper's released re-identification code."""
    method = user.get("method", "advstyle-direction")  # the variant that the released code implements
    defaults = {
        "backbone": "osnet_x1_0",
        "method": method,
        "image_size": (256, 128),
        "batch_size": 32,
        # The released code runs 180 epochs, but ends each when a camera is exhausted: on Market-1501, after about
        # 170 of 404 steps.
        "epochs": 75,
        "sampler": "cameras",
        "augment": "reid",
        "optimizer": "sgd",
        "lr": 0.01,
        "head_lr_factor": 5,
        "momentum": 0.9,
        "weight_decay": 1e-5,
        "schedule": "thirds",
        "label_smoothing": 0.1,
    }
    if method == "advstyle" or method.startswith("advstyle-"):
        defaults["method_options"] = {"reversal": 10, "strength": None}
    return defaults


def get_quick_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return the paper's recipe at a size and length that suit a CPU, without style layers."""
    return get_paper_recipe(user) | {
        "method": "none",
        "backbone": "resnet18",
        "image_size": (128, 64),
        "steps": 600,
        "epochs": None,
        "schedule": "cosine",
    }


def _get_style_defaults(method: str, backbone: str) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if method == "advstyle":
        defaults["method_options"] = {"strength": 0.25 if backbone == DINO else 0.5}
    if method == "advstyle" and backbone.startswith("resnet"):
        defaults["sites"] = ("backbone.conv1", "backbone.maxpool", "backbone.layer1")
    if method != "none" and backbone == DINO:
        # Skip the patch embedding and block 0: they encode clothing color, which identifies people.
        defaults["sites"] = ("backbone.blocks.1", "backbone.blocks.3", "backbone.blocks.5")
    return defaults


class ReidSettings(Settings):
    """The settings of a re-identification run."""

    recipes: ClassVar[Mapping[str, Recipe]] = {
        "default": get_default_recipe,
        "finetune": get_default_recipe,
        "paper": get_paper_recipe,
        "quick": get_quick_recipe,
    }

    task: Name = "reid"
    stripes: Integer = define_setting(
        0, "Re-identification: pool a transformer in this many horizontal stripes.", MODEL_GROUP, ge=0, le=64
    )
