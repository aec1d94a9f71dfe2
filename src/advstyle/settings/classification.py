"""The settings and recipes of classification.

    probe      Fit a linear head on a frozen backbone, from the training images and augmented views of them.
    finetune   Train the whole network on each batch and on an augmented view of it.
    default    `probe`, unless the backbone or another setting calls for `finetune`: see `select_default_recipe`.
    paper      The paper's PACS recipe.
    quick      `paper` at 96 pixels for 300 steps.

A recipe takes the settings that the user set, and returns defaults for the others.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from advstyle.errors import InputError
from advstyle.settings.base import (
    AUTO,
    CLIP,
    DINO,
    MODEL_GROUP,
    Recipe,
    Settings,
    define_setting,
    get_default_backbone,
    is_foundation_model,
)
from advstyle.settings.values import Boolean, Options, RecallTarget

# Setting any of these, which a frozen backbone has no use for, makes the default recipe fine-tune.
FINETUNE_SETTINGS = frozenset(
    {"lr", "head_lr_factor", "zero_head", "optimizer", "momentum", "weight_decay", "schedule", "warmup"}
    | {"label_smoothing"}
)
FINETUNE_OBJECTIVE_OPTIONS = frozenset(
    {"edges", "tone", "fourier", "convolution", "jitter", "clutter", "perturb_clean"}
)


def select_default_recipe(user: Mapping[str, Any]) -> str:
    """Return "probe" for a pretrained foundation model with no fine-tuning setting, and "finetune" otherwise."""
    if "objective" in user:
        return "probe" if user["objective"] == "probe" else "finetune"
    if user.get("weights") == "random" or not is_foundation_model(_get_backbone(user)):
        return "finetune"
    if FINETUNE_SETTINGS & user.keys() or FINETUNE_OBJECTIVE_OPTIONS & user.get("objective_options", {}).keys():
        return "finetune"
    return "probe"


def get_default_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of the recipe that `select_default_recipe` names."""
    return ClassificationSettings.recipes[select_default_recipe(user)](user)


def get_probe_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of a linear probe, which `advstyle.training.linear_probe` trains."""
    backbone = _get_backbone(user)
    defaults = {
        **_get_adamw_defaults(backbone),  # used only by style layers with `reversal` above 0
        "objective": "probe",
        "backbone": AUTO if backbone == DINO else backbone,
        "augment": "crop-zoom",
        "sampler": "classes",
        "batch_size": 16,
        "steps": 100,  # a recipe may set both `steps` and `epochs`: the longer applies
        "epochs": 1,
        "zero_head": True,
    }
    if backbone in (AUTO, DINO, CLIP):
        defaults["sites"] = ("patch_embed", "blocks.0", "blocks.1", "blocks.3")
    if user.get("method", "advstyle") == "advstyle":
        # With reversal=0 the noise scale does not learn, so a step needs no backward pass.
        defaults["method_options"] = {"p": 1, "dsu_share": 0, "strength": 0.5, "reversal": 0}
    if user.get("text_head"):
        # The text embeddings cover more styles than the views do, so the head stays close to them.
        defaults.update(steps=50, epochs=None)
        defaults["objective_options"] = {"l2": 2, "view_share": 0.5}
    return defaults


def get_finetune_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of fine-tuning, which `advstyle.training.trainer` runs."""
    backbone = _get_backbone(user)
    uses_views = user.get("objective", "views") == "views"
    defaults = {
        **_get_adamw_defaults(backbone),
        "objective": "views",
        "backbone": backbone,
        "sampler": "classes",
        "batch_size": 64,
        "steps": 600,  # a recipe may set both `steps` and `epochs`: the longer applies
        "epochs": 5,
        "label_smoothing": 0.1,
    }
    if uses_views and user.get("method", "advstyle") == "advstyle":
        defaults["method_options"] = {"strength": 0.5}  # the augmented views already vary the style
    if is_foundation_model(backbone):
        defaults.update(batch_size=32, steps=200, zero_head=True)
        if uses_views:
            defaults["objective_options"] = {"perturb_clean": False}
    return defaults


def get_paper_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return the paper's PACS recipe. JiGen and FACT follow their authors' released recipes."""
    return _get_paper_defaults(user) | _get_objective_defaults(user)


def get_quick_recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """Return the paper's recipe at a size and length that suit a CPU."""
    return get_paper_recipe(user) | {"image_size": 96, "steps": 300, "epochs": None, "lr": 0.004, "schedule": "cosine"}


def _get_backbone(user: Mapping[str, Any]) -> str:
    return user.get("backbone") or get_default_backbone(user.get("weights", "pretrained"))


def _get_adamw_defaults(backbone: str) -> dict[str, Any]:
    defaults = {"optimizer": "adamw", "lr": 1e-4, "head_lr_factor": 10, "warmup": 0.1}
    if is_foundation_model(backbone):
        defaults.update(lr=2e-5, head_lr_factor=50)
    elif backbone.startswith("resnet18"):
        defaults.update(lr=3e-4)
    return defaults


def _get_paper_defaults(user: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {
        "backbone": "resnet18",
        "image_size": 224,
        "batch_size": 64,
        "epochs": 50,
        "augment": "paper",
        "optimizer": "sgd",
        "lr": 0.001,
        "momentum": 0.9,
        "weight_decay": 0.0005,
        "schedule": "cosine-epoch",
    }
    if user.get("method", "advstyle") == "advstyle":
        defaults["method_options"] = {"reversal": 5, "strength": None}
    return defaults


def _get_objective_defaults(user: Mapping[str, Any]) -> dict[str, Any]:
    if user.get("objective") == "jigen":
        return {"augment": "crop-jitter", "image_size": 222, "batch_size": 128, "epochs": 30, "schedule": "drop"}
    if user.get("objective") == "fact":
        return {"augment": "crop-jitter", "batch_size": 32, "epochs": 100, "optimizer": "nesterov", "schedule": "drop"}
    return {}


class ClassificationSettings(Settings):
    """The settings of a classification run."""

    recipes: ClassVar[Mapping[str, Recipe]] = {
        "default": get_default_recipe,
        "probe": get_probe_recipe,
        "finetune": get_finetune_recipe,
        "paper": get_paper_recipe,
        "quick": get_quick_recipe,
    }

    text_head: Boolean | None = define_setting(
        None, "Initialize CLIP's head from the class names. By default, if they are informative.", MODEL_GROUP
    )
    descriptions: Options = define_setting(
        {}, "Descriptions of classes whose names are codes: 0=a cat,1=a dog.", MODEL_GROUP
    )
    recall: RecallTarget | None = define_setting(
        None, "The recall to reach for one class, such as defect=0.95, by a threshold from validation.", MODEL_GROUP
    )

    def validate_combination(self) -> None:
        """Also check that the objective belongs to the recipe."""
        super().validate_combination()
        if self.recipe in ("probe", "finetune") and (self.recipe == "probe") != (self.objective == "probe"):
            raise InputError(f"`objective={self.objective!r}` conflicts with `recipe={self.recipe!r}`. Omit one.")
