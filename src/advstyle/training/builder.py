"""Validates a run's settings, and builds its model and objective."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advstyle.augment import AUGMENTS
from advstyle.data.samplers import count_steps_per_epoch, get_sampler
from advstyle.errors import InputError, make_unknown_name_error
from advstyle.layers import create_layer
from advstyle.objectives import OBJECTIVES, Objective
from advstyle.placement import attach
from advstyle.runtime import is_out_of_memory
from advstyle.settings import ClassificationSettings, Settings
from advstyle.tasks import TASKS
from advstyle.tasks.base import Task
from advstyle.training.linear_probe import ProbeObjective
from advstyle.training.warm_start import WarmStart


def list_objective_names() -> list[str]:
    """Return the built-in values of the setting `objective`."""
    return sorted(["probe", *OBJECTIVES.list_names()])


def get_objective_class(name: str) -> type[Objective]:
    """Look up an objective.

    Args:
        name: A built-in name, or `module:Class`.

    Returns:
        A subclass of `Objective`.

    Raises:
        InputError: If `name` is unknown, cannot be imported, or is not a subclass of `Objective`.
    """
    if name == "probe":
        return ProbeObjective
    if ":" not in name and name not in list_objective_names():
        raise make_unknown_name_error("objective", name, list_objective_names())
    objective_class = OBJECTIVES[name]
    if not (isinstance(objective_class, type) and issubclass(objective_class, Objective)):
        raise InputError(f"`objective={name!r}` must be a subclass of advstyle.objectives.Objective.")
    return objective_class


def validate_settings(settings: Settings) -> None:
    """Check the names and options in `settings`, so that a typo fails before any image is decoded.

    Raises:
        InputError: If a name or option is unknown, or two settings conflict.
    """
    task_class = TASKS[settings.task]
    AUGMENTS[settings.augment]  # a lookup raises for an unknown name
    get_sampler(settings.sampler)
    if settings.method != "none":
        create_layer(settings.method, 1, **settings.method_options)
    settings.validate_combination()

    objective_class = get_objective_class(settings.objective)
    if objective_class.needs_classifier and not task_class.is_classifier:
        raise InputError(f"`objective={settings.objective!r}` is for classification only.")
    parameters = inspect.signature(objective_class).parameters.values()
    option_names = [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    for name in settings.objective_options:
        if name not in option_names:
            raise make_unknown_name_error(f"option of {settings.objective}", name, option_names)


def count_steps(settings: Settings, image_count: int) -> tuple[int, int]:
    """Return the total steps and the steps per epoch. If both `epochs` and `steps` are set, the longer applies."""
    steps_per_epoch = count_steps_per_epoch(image_count, settings.batch_size)
    total_steps = max(settings.steps or 1, (settings.epochs or 0) * steps_per_epoch)
    return total_steps, steps_per_epoch


def build_objective(task: Task, weights: str, warm_start: WarmStart | None = None) -> Objective:
    """Build the task's model, attach its style layers, and wrap it in the objective of `task.settings`.

    Args:
        task: The task, with the run's settings.
        weights: "pretrained", "random", or the path of the initial weights.
        warm_start: An earlier run whose head is restored.

    Returns:
        The objective, on the CPU.

    Raises:
        InputError: If the backbone does not support the settings.
    """
    settings = task.settings
    model = task.build_model(weights)
    example = torch.zeros(1, 3, *settings.image_size)
    _require_supported_size(model, example, settings)
    if settings.frozen_blocks:
        _freeze_blocks(model, settings.frozen_blocks, task.get_head(model))
    method_options = settings.method_options if settings.method != "none" else {}
    attach(model, settings.method, at=settings.sites, example=example, **method_options)
    has_text_head = isinstance(settings, ClassificationSettings) and settings.text_head
    if settings.zero_head and not has_text_head:
        _zero_parameters(task.get_output_layers(model))
    if warm_start:
        warm_start.restore_head(model, task)
    return get_objective_class(settings.objective)(model, task, **settings.objective_options)


def _require_supported_size(model: nn.Module, example: Tensor, settings: Settings) -> None:
    model.eval()
    try:
        with torch.no_grad():
            model(example)
    except (RuntimeError, AssertionError, ValueError) as error:  # the exception type depends on the architecture
        if is_out_of_memory(error):
            raise
        height, width = settings.image_size
        raise InputError(
            f"`backbone={settings.backbone!r}` cannot take {height}x{width} images ({error}). Change `image_size`."
        ) from None
    model.train()


def _zero_parameters(layers: Sequence[nn.Module]) -> None:
    """Zero the head. The gradients of a random head would distort the pretrained features in the first steps."""
    for layer in layers:
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)


def _freeze_blocks(model: nn.Module, block_count: int, head: nn.Module) -> None:
    """Freeze all parameters except those of `head` and of the transformer blocks after the first `block_count`."""
    backbone = getattr(model, "backbone", model)
    blocks = getattr(backbone, "blocks", None)
    if not isinstance(blocks, nn.Sequential | nn.ModuleList) or block_count > len(blocks):
        raise InputError(f"`frozen_blocks={block_count}` needs a backbone with at least that many `blocks`.")
    model.requires_grad_(False)
    blocks[block_count:].requires_grad_(True)
    head.requires_grad_(True)
