"""The settings that every task shares, and the names of the default backbones.

Each field is a keyword of `advstyle.train`, a flag of the command, a key of a settings file and a key of `run.json`.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from advstyle.errors import InputError
from advstyle.settings.values import Boolean, Float, ImageSize, Integer, Name, NameList, Options, Text, lowercase

type Recipe = Callable[[Mapping[str, Any]], dict[str, Any]]
"""A function from the settings that the user set to the defaults of the other settings."""

SETTINGS_CLASSES: dict[str, type["Settings"]] = {}
"""The settings class of each task, by task name."""

MODEL_GROUP = "What to train"
LENGTH_GROUP = "Size and length"
OPTIMIZATION_GROUP = "Optimization"
MACHINE_GROUP = "Machine"

RUNTIME_SETTINGS = ("device", "graphs", "compile", "checkpoint_seconds")
"""The settings that may change when a run resumes."""

DINO = "dinov2-small"
CLIP = "clip-vit-b32"
AUTO = "auto"  # DINO or CLIP, selected from the training images

# timm's default tags for the CNNs are retrained weights. The paper starts from the original torchvision weights.
TIMM_NAMES = {
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.tv_in1k",
    "resnet101": "resnet101.tv_in1k",
    "vgg16": "vgg16.tv_in1k",
    DINO: "vit_small_patch14_dinov2.lvd142m",
    CLIP: "vit_base_patch32_clip_quickgelu_224.openai",  # OpenAI's weights need QuickGELU
}


def define_setting(default: Any, description: str, group: str, **bounds: Any) -> Any:
    """Return a pydantic field whose flag `--help` lists under `group`. `bounds` are pydantic's `ge` and `le`."""
    return Field(default, description=description, json_schema_extra={"group": group}, **bounds)


class Settings(BaseModel):
    """The resolved settings of one run. Each task has a subclass, which adds its own fields and its recipes.

    A field's default applies only if neither the user nor the recipe sets it. `model_fields_set` holds the names
    that the user set.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, allow_inf_nan=False, defer_build=True
    )
    recipes: ClassVar[Mapping[str, Recipe]]

    task: Name = define_setting("classification", "classification, reid or segmentation.", MODEL_GROUP)
    recipe: Name = define_setting(
        "default", "The defaults of all other settings: default, probe, finetune, paper or quick.", MODEL_GROUP
    )
    method: Name = define_setting("advstyle", "The style method, none, or an import path module:Class.", MODEL_GROUP)
    method_options: Options = define_setting({}, "Options of the method, such as p=0.5,reversal=10.", MODEL_GROUP)
    sites: NameList | None = define_setting(
        None, "The modules to insert style layers after. Selected automatically by default.", MODEL_GROUP
    )
    objective: Name = define_setting("plain", "probe, plain, views, minimax, jigen, fact or module:Class.", MODEL_GROUP)
    objective_options: Options = define_setting({}, "Options of the objective, as name=value pairs.", MODEL_GROUP)
    backbone: Text = define_setting(
        "resnet18", "auto, dinov2-small, clip-vit-b32, resnet18, resnet50, or any timm model name.", MODEL_GROUP
    )
    weights: Text = define_setting(
        "pretrained", "pretrained, random, a weights file, or a directory with BACKBONE.safetensors.", MODEL_GROUP
    )
    seed: Integer = define_setting(0, "Seed of the new head, batches and noise.", MODEL_GROUP, ge=0, le=2**32 - 1)
    split_seed: Integer = define_setting(0, "Seed of the validation split, if the data has none.", MODEL_GROUP, ge=0)
    corruptions: Boolean = define_setting(
        False, "Test on corrupted held-out source images instead of target domains.", MODEL_GROUP
    )
    target_limit: Integer | None = define_setting(
        None, "Score a seeded sample of this many images of each target domain.", MODEL_GROUP, ge=1
    )

    epochs: Integer | None = define_setting(None, "Passes over the training images.", LENGTH_GROUP, ge=1, le=10**6)
    steps: Integer | None = define_setting(None, "Optimizer steps, instead of epochs.", LENGTH_GROUP, ge=1, le=10**9)
    batch_size: Integer = define_setting(64, "Images per step, over all processes.", LENGTH_GROUP, ge=1, le=2**16)
    image_size: ImageSize = define_setting(
        (224, 224), "224, or HEIGHTxWIDTH. Rounded up to whole patches for a transformer.", LENGTH_GROUP
    )

    augment: Name = define_setting("paper", "The image augmentation of every batch.", OPTIMIZATION_GROUP)
    sampler: Name = define_setting("shuffle", "shuffle, classes, domains or cameras.", OPTIMIZATION_GROUP)
    optimizer: Annotated[Literal["sgd", "nesterov", "adamw"], lowercase] = define_setting(
        "sgd", "The optimizer.", OPTIMIZATION_GROUP
    )
    lr: Float = define_setting(0.001, "Peak learning rate.", OPTIMIZATION_GROUP, ge=0)
    head_lr_factor: Float = define_setting(1.0, "The new head's learning rate divided by lr.", OPTIMIZATION_GROUP, ge=0)
    zero_head: Boolean = define_setting(False, "Initialize the new head's output layer to zero.", OPTIMIZATION_GROUP)
    momentum: Float = define_setting(0.9, "Momentum of SGD, or β₁ of AdamW.", OPTIMIZATION_GROUP, ge=0, le=0.9999)
    weight_decay: Float = define_setting(5e-4, "Weight decay.", OPTIMIZATION_GROUP, ge=0)
    schedule: Annotated[Literal["cosine", "cosine-epoch", "constant", "drop", "thirds", "poly"], lowercase] = (
        define_setting("cosine", "The learning rate schedule.", OPTIMIZATION_GROUP)
    )
    warmup: Float = define_setting(
        0.0, "Fraction of the steps over which the backbone's learning rate warms up.", OPTIMIZATION_GROUP, ge=0, le=1
    )
    label_smoothing: Float = define_setting(0.0, "Label smoothing.", OPTIMIZATION_GROUP, ge=0, le=1)
    freeze_norm: Boolean = define_setting(False, "Keep batch norm's pretrained statistics.", OPTIMIZATION_GROUP)
    frozen_blocks: Integer = define_setting(0, "Freeze this many of a transformer's blocks.", OPTIMIZATION_GROUP, ge=0)

    device: Name = define_setting("auto", "auto, cpu, cuda, cuda:N or mps.", MACHINE_GROUP)
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], lowercase] = define_setting(
        "auto", "auto is 16-bit if the hardware accelerates it.", MACHINE_GROUP
    )
    graphs: Boolean = define_setting(True, "Replay the step as a CUDA graph, on one GPU.", MACHINE_GROUP)
    compile: Boolean = define_setting(False, "Use torch.compile, which speeds up long GPU runs.", MACHINE_GROUP)
    checkpoint_seconds: Float = define_setting(60.0, "Seconds between checkpoints.", MACHINE_GROUP, ge=0)

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        """Register the subclass under the default value of its `task` field."""
        SETTINGS_CLASSES[cls.model_fields["task"].default] = cls

    def validate_combination(self) -> None:
        """Check the constraints between settings.

        Raises:
            InputError: If two settings contradict each other.
        """
        if self.zero_head and not self.head_lr_factor:
            raise InputError(
                "With `zero_head=True` and `head_lr_factor=0`, the head stays zero and no gradient reaches the "
                "backbone. Increase `head_lr_factor`, or set `zero_head=False`."
            )

    def to_record(self) -> dict[str, Any]:
        """Return the settings as `run.json` stores them.

        The record has the same keys for every task, so the other tasks' settings appear with their defaults.
        `weights` is reduced to its file name, which keeps local paths out of results.
        """
        values = {name: field.default for name, field in get_all_fields().items()} | self.model_dump()
        record = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        record["weights"] = PurePath(self.weights).name or self.weights
        return record

    def get_identity(self) -> dict[str, Any]:
        """Return the part of `to_record` that must be equal for a run to resume."""
        return {name: value for name, value in self.to_record().items() if name not in RUNTIME_SETTINGS}


def get_all_fields() -> dict[str, Any]:
    """Return the pydantic fields of all tasks, by setting name."""
    fields = dict(Settings.model_fields)
    for settings_class in SETTINGS_CLASSES.values():
        for name, field in settings_class.model_fields.items():
            fields.setdefault(name, field)
    return fields


def get_default_backbone(weights: str) -> str:
    """Return DINOv2, or ResNet-18 for `weights="random"`, because a transformer trains poorly from scratch."""
    return "resnet18" if weights == "random" else DINO


def is_foundation_model(backbone: str) -> bool:
    """Return whether `backbone` is CLIP or a DINO model."""
    return backbone in (AUTO, CLIP) or "dino" in backbone


def round_up_to_patches(backbone: str, image_size: tuple[int, int]) -> tuple[int, int]:
    """Round `image_size` up to a multiple of the patch size, since a transformer ignores the remaining pixels."""
    timm_name = TIMM_NAMES.get(DINO if backbone == AUTO else backbone, backbone)
    match = re.search(r"_patch([1-9]\d*)", timm_name)
    patch_size = int(match[1]) if match else 1
    height, width = image_size
    return height + -height % patch_size, width + -width % patch_size
