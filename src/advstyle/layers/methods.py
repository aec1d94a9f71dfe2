"""The registry of style methods, and the construction of a layer from a method's name."""

import inspect
from typing import Any

from advstyle.errors import InputError, make_unknown_name_error
from advstyle.layers.base import StyleLayer
from advstyle.registry import Registry

METHODS: Registry[type[StyleLayer]] = Registry("method", "advstyle.layers", importable=True)


def get_method_class(method: str) -> type[StyleLayer]:
    """Look up the layer class of a method.

    Args:
        method: A registered name, or an import path `module:Class`.

    Returns:
        A subclass of `StyleLayer`.

    Raises:
        InputError: `method` is not registered, cannot be imported, or is not a subclass of `StyleLayer`.
    """
    if ":" not in method and method not in METHODS.list_names():
        raise make_unknown_name_error("method", method, ["none", *METHODS.list_names()])
    layer_class = METHODS[method]
    if not (isinstance(layer_class, type) and issubclass(layer_class, StyleLayer)):
        raise InputError(f"The method {method!r} must be a subclass of advstyle.layers.StyleLayer.")
    return layer_class


def create_layer(method: str, channels: int, **options: Any) -> StyleLayer:
    """Construct a style layer.

    Args:
        method: A registered name, or an import path `module:Class`.
        channels: The channel count of the input. It is passed only to a constructor that accepts it.
        **options: Keyword arguments of the constructor.

    Returns:
        The layer, in training mode.

    Raises:
        InputError: `method` or an option is unknown, or an option is out of range.
    """
    layer_class = get_method_class(method)
    parameter_names = _list_constructor_parameters(layer_class)
    option_names = [name for name in parameter_names if name != "channels"]
    for name in options:
        if name not in option_names:
            raise make_unknown_name_error(f"option of {method}", name, option_names)
    if "channels" in parameter_names:
        options["channels"] = channels
    return layer_class(**options)


def _list_constructor_parameters(layer_class: type) -> list[str]:
    """List the parameter names of a constructor, including those that `**options` forwards to its base classes."""
    names: list[str] = []
    for base in layer_class.__mro__:
        if "__init__" not in vars(base):
            continue
        signature = inspect.signature(vars(base)["__init__"])
        parameters = list(signature.parameters.values())[1:]  # Skip `self`.
        named = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
        names += [name for name in named if name not in names]
        forwards_keywords = len(named) < len(parameters)
        if not forwards_keywords:
            break
    return names
