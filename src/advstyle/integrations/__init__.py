"""The public `attach` and `detach`: those of `advstyle.placement`, plus support for third-party training code.

No module here imports the library that it supports. It acts only if the user has imported that library.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

from advstyle import placement
from advstyle.integrations import averages, peft, ultralytics
from advstyle.placement.attachment import unwrap_model


def attach(
    model: nn.Module,
    method: str = "advstyle",
    *,
    at: str | Iterable[str] | None = None,
    example: Any = None,
    **options: Any,
) -> placement.Attachment:
    """Add style layers to `model`, in place. Build the optimizer afterwards; the training loop needs no change.

    Args:
        model: A convolutional network or vision transformer, a module that contains one, or an Ultralytics `YOLO`.
        method: A method's name, `none`, or the import path `module:Class` of a `StyleLayer`.
        at: Names or glob patterns of the modules whose outputs to perturb. By default they are selected from
            the model's structure, which is traced in a forward pass without side effects.
        example: An input batch, for a model whose input shape cannot be inferred: a tensor, a tuple of
            arguments, or a dict of keyword arguments.
        **options: Keyword arguments of each layer, such as `p`.

    Returns:
        The insertion points, which print as a table.

    Raises:
        InputError: An argument is invalid, the model has no valid insertion point, or the installed Ultralytics
            is too old. The model is unchanged.
    """
    if isinstance(at, Iterable) and not isinstance(at, str):
        at = list(at)  # Ultralytics attaches again for each training run, which would exhaust an iterator

    def attach_layers(network: nn.Module) -> placement.Attachment:
        return placement.attach(network, method, at=at, example=example, **options)

    if (network := ultralytics.get_network(model)) is not None:
        return ultralytics.attach_for_training(network, attach_layers)

    sites = attach_layers(model)
    if sites:
        averages.enable_weight_averaging(unwrap_model(model))
        peft.enable_layer_saving(model)
    return sites


def detach[Model: nn.Module](model: Model) -> Model:
    """Remove everything that `attach` added to `model`, in place.

    Args:
        model: A model, with or without attached layers.

    Returns:
        `model`, with its original architecture and state dict keys.

    Raises:
        InputError: `model` is not a module.
    """
    placement.detach(model)
    ultralytics.remove_training_setup(model)
    peft.disable_layer_saving(model)
    averages.restore_module_order(model)
    return model
