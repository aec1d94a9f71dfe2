"""Creates timm backbones, and normalizes their input. Weights that fail to load raise an error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from timm.models import get_pretrained_cfg, load_model_config_from_hf, load_state_dict, parse_model_name
from timm.models._hub import load_model_config_from_path
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from advstyle.devices import get_memory_format
from advstyle.errors import InputError, format_exception_message, make_unknown_name_error
from advstyle.models import custom
from advstyle.models.preprocessing import Preprocessing
from advstyle.models.weights import PINNED, download_backbone, find_weights_file, forbid_unpickling, read_weights
from advstyle.settings.base import TIMM_NAMES

# Dropped from a stored architecture: with these arguments, an untrusted run could name files for timm to open.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir")


class _TimmSpec(NamedTuple):
    name: str  # in timm's registry
    arguments: dict[str, Any]  # of `timm.create_model`
    pretrained_config: dict[str, Any]  # empty for a model whose configuration timm has


class Backbone:
    """A factory of one timm architecture.

    Args:
        name: A timm model name, a key of `TIMM_NAMES`, `hf-hub:REPOSITORY` or `local-dir:DIRECTORY`.
        size: The height and width of the input.
        architecture: The `architecture` that a run stored, which replaces any lookup of `name`.
    """

    def __init__(self, name: str, size: tuple[int, int], architecture: dict[str, Any] | None = None) -> None:
        self.name = name
        self.size = size
        self._stored_architecture = architecture

    @property
    def architecture(self) -> dict[str, Any]:
        """The arguments of `timm.create_model`, except `num_classes`. Empty for a user's network."""
        if self.name.startswith(custom.PREFIX):
            return {}
        arguments = {"model_name": self._spec.name, **self._spec.arguments}
        config = get_pretrained_cfg(self._spec.name)
        if config is not None and config.fixed_input_size:
            arguments["img_size"] = self.size
        return arguments

    def get_weights_file(self, weights: str) -> Path | None:
        """Return the local file of the `weights` setting, or None if it is "random" or timm downloads it."""
        if self._is_pinned(weights):
            return download_backbone(self.name)
        return find_weights_file(self.name, weights)

    def create(self, weights: str, class_count: int, **timm_arguments: Any) -> Any:
        """Create the model.

        Args:
            weights: "pretrained", "random", a weights file, or a directory with `NAME.safetensors`.
            class_count: The outputs of the new head. With 0 the model has no head.
            **timm_arguments: Further arguments of `timm.create_model`.

        Returns:
            The timm model.

        Raises:
            InputError: If the weights cannot be loaded, or do not cover the backbone.
        """
        if self.name.startswith(custom.PREFIX):
            return custom.create_custom_model(self.name, class_count, self.size)
        arguments = {**self.architecture, "num_classes": class_count, **timm_arguments}
        config = self._spec.pretrained_config
        if weights == "random":
            return timm.create_model(**arguments, pretrained_cfg=config or None)

        path = self.get_weights_file(weights)
        try:
            state = None
            if self._is_pinned(weights):  # verified by its SHA-256, so it overwrites every initial value
                state = load_state_dict(str(path))
                arguments["weight_init"] = "skip"
            elif path is not None:
                state = read_weights(path)
            model = _create_pretrained_model(arguments, config, state)
        except Exception as error:  # the hub client, the file formats and timm each have their own exception types
            location = path or config.get("file") or "Hugging Face"
            size_text = " for {}x{} images".format(*self.size) if "img_size" in arguments else ""
            raise InputError(
                f"Cannot load the weights of {self.name} from {location}{size_text}: {format_exception_message(error)} "
                "Set `weights=FILE` to use a local file, or `weights='random'` to train from scratch."
            ) from error

        if state is not None:
            _require_all_weights(model, state, f"{path} does not hold {self._spec.name}")
        elif model.pretrained_cfg.get("num_classes") == class_count:  # timm kept the pretrained head
            for layer in get_classifier(model).modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    layer.reset_parameters()
        return model

    def _is_pinned(self, weights: str) -> bool:
        return weights == "pretrained" and self.name in PINNED

    @cached_property
    def _spec(self) -> _TimmSpec:
        if self._stored_architecture is not None:
            stored_items = self._stored_architecture.items()
            arguments = {key: value for key, value in stored_items if not key.startswith(_LOADING_ARGUMENTS)}
            return _TimmSpec(_resolve_timm_name(arguments.pop("model_name")), arguments, {})
        if ":" not in self.name:
            return _TimmSpec(_resolve_timm_name(self.name), {}, {})
        try:
            scheme, location = parse_model_name(self.name)
            if scheme == "local-dir":
                config, name, arguments = load_model_config_from_path(Path(location).expanduser())
            else:
                config, name, arguments = load_model_config_from_hf(location)
        except Exception as error:  # the hub client, JSON and timm each have their own exception types
            raise InputError(
                f"Cannot read the timm configuration of {self.name}: {format_exception_message(error)}"
            ) from error
        arguments = {key: value for key, value in arguments.items() if key != "num_classes"}
        return _TimmSpec(_resolve_timm_name(name), arguments, config)


class PreLogits(nn.Module):
    """`compute_pre_logits` of `model`, as a module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return compute_pre_logits(self.model, images)


class Normalize(nn.Module):
    """Normalizes `(B, 3, H, W)` images in [0, 1], and returns them in the device's memory format."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(preprocessing, name))[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self.std).contiguous(memory_format=get_memory_format(images.device))


def compute_pre_logits(model: Any, images: Tensor) -> Tensor:
    """Return the `(B, D)` input of a timm classifier's last layer."""
    return model.forward_head(model.forward_features(images), pre_logits=True)


def get_classifier(model: Any) -> nn.Module:
    """Return a timm model's head, or a `ModuleList` of the two heads of a distilled model."""
    heads = model.get_classifier()
    return nn.ModuleList(heads) if isinstance(heads, tuple) else heads


def get_attention_modules(model: nn.Module) -> list[Any]:
    """Return the timm attention modules of `model`."""
    return [module for module in model.modules() if hasattr(module, "fused_attn")]


@contextmanager
def disable_fused_attention(modules: Sequence[Any]) -> Iterator[None]:
    """Within the block, run the attention `modules` as plain matrix products.

    On a CPU in bfloat16 these train about three times as fast as the fused kernel. Their rounding error is twice as
    large, so prediction keeps the fused kernel.
    """
    fused_modules = [module for module in modules if module.fused_attn]
    for module in fused_modules:
        module.fused_attn = False
    try:
        yield
    finally:
        for module in fused_modules:
            module.fused_attn = True


def _resolve_timm_name(backbone: str) -> str:
    name = TIMM_NAMES.get(backbone, backbone)
    if ":" in name or not timm.is_model(name):
        raise make_unknown_name_error("backbone", backbone, [*TIMM_NAMES, *timm.list_models()])
    if "." in name and name not in timm.list_pretrained():
        raise make_unknown_name_error("backbone", backbone, timm.list_pretrained(name.split(".")[0] + ".*"))
    return name


def _create_pretrained_model(arguments: dict[str, Any], config: dict[str, Any], state: dict[str, Tensor] | None) -> Any:
    overlay: dict[str, Any] = {}
    if state is not None:
        # A differing `num_classes` makes timm drop the stored head. It then loads with strict=False.
        overlay = {"state_dict": dict(state), "num_classes": arguments["num_classes"] + 1}
    source: Any = {"pretrained_cfg": config | overlay} if config else {"pretrained_cfg_overlay": overlay}
    with forbid_unpickling():
        return timm.create_model(**arguments, **source, pretrained=True)


def _require_all_weights(model: Any, state: dict[str, Tensor], message_prefix: str) -> None:
    """Require `state` to have every parameter outside the head, and every running statistic of batch norm."""
    if "visual.class_embedding" in state:  # open_clip's keys, which timm converts on loading
        state = checkpoint_filter_fn(state, model)
    head_ids = {id(parameter) for parameter in get_classifier(model).parameters()}
    required_keys = [key for key, parameter in model.named_parameters() if id(parameter) not in head_ids]
    required_keys += [key for key in model.state_dict() if key.endswith(("running_mean", "running_var"))]
    if missing_keys := [key for key in required_keys if key not in state]:
        raise InputError(
            f"{message_prefix} under timm's names: {len(missing_keys)} weights are missing, such as {missing_keys[0]}. "
            "Save the whole `state_dict()`. If the file is of another network, set `backbone` to its name."
        )


def to_unit_range(pixels: Tensor) -> Tensor:
    """Convert uint8 `(B, H, W, 3)` to float `(B, 3, H, W)` in [0, 1]."""
    return pixels.permute(0, 3, 1, 2) / 255
