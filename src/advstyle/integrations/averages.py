"""Support weight averages (EMA, SWA) that were copied from the model before `attach`.

Their implementations pair the tensors of the copy and of the model by position. Two measures keep the pairs aligned:

- The model lists its style layers last, so `zip` stops before it reaches them. This suffices for timm.
- PyTorch and Lightning zip `chain(parameters(), buffers())`, where the layers would still displace the buffers. Their
  methods are wrapped to exclude the layers if only one of the two models has any.

Pickles refer to `_layers_last` and `_advstyle_layers`.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn
from torch.optim.swa_utils import AveragedModel

from advstyle.placement.host import exclude_layers, find_hosts, find_layer_prefixes
from advstyle.placement.subclass import Methods, extend_module, remove_extension, wrap_method

_PREFIXES_ATTRIBUTE = "_advstyle_layers"
_LIGHTNING_MODULES = ("lightning.pytorch.callbacks.weight_averaging", "pytorch_lightning.callbacks.weight_averaging")
_LIGHTNING_METHODS = ("_swap_models", "_copy_average_to_current")


def enable_weight_averaging(model: nn.Module) -> None:
    """Keep the original tensors of `model`, which has attached layers, aligned with those of an earlier copy."""
    if not isinstance(model, fx.GraphModule):  # its class is generated per instance, and cannot be pickled
        vars(model)[_PREFIXES_ATTRIBUTE] = find_layer_prefixes(model)
        extend_module(model, _layers_last)

    # A model has no reference to its averages, so the classes are wrapped instead of the instances.
    wrap_method(AveragedModel, "update_parameters", _update_average)
    for module_name in _LIGHTNING_MODULES:
        if module_name in sys.modules:
            for method_name in _LIGHTNING_METHODS:
                wrap_method(sys.modules[module_name].WeightAveraging, method_name, _copy_lightning_weights)


def restore_module_order(model: nn.Module) -> None:
    """Undo the changes of `enable_weight_averaging` to `model` and its submodules."""
    for module in model.modules():
        vars(module).pop(_PREFIXES_ATTRIBUTE, None)
        remove_extension(module, _layers_last)


def _update_average(method: Callable[..., None], average: AveragedModel, model: nn.Module) -> None:
    _call_with_aligned_tensors(lambda: method(average, model), average, model)


def _copy_lightning_weights(method: Callable[..., None], callback: Any, pl_module: nn.Module) -> None:
    _call_with_aligned_tensors(lambda: method(callback, pl_module), callback._average_model, pl_module)


def _call_with_aligned_tensors(function: Callable[[], None], average: nn.Module, model: nn.Module) -> None:
    if bool(find_hosts(average)) == bool(find_hosts(model)):
        function()
        return
    with exclude_layers(average), exclude_layers(model):
        function()


def _layers_last(base: Any) -> Methods:
    """Return overrides for the class `base` that list the style layers after all other modules."""

    def get_layer_prefixes(model: nn.Module, model_prefix: str) -> tuple[str, ...]:
        return tuple(model_prefix + prefix for prefix in getattr(model, _PREFIXES_ATTRIBUTE, ()))

    def named_modules(self: nn.Module, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator:
        """This also determines the order of `parameters()`, including that of an enclosing module."""
        layer_prefixes = get_layer_prefixes(self, f"{prefix}." if prefix else "")
        deferred_modules = []
        for name, module in base.named_modules(self, memo, prefix, remove_duplicate):
            if f"{name}.".startswith(layer_prefixes):
                deferred_modules.append((name, module))
            else:
                yield name, module
        yield from deferred_modules

    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Any]:
        layer_prefixes = get_layer_prefixes(self, kwargs.get("prefix", ""))
        state = base.state_dict(self, *args, **kwargs)
        layer_keys = [key for key in state if key.startswith(layer_prefixes)]
        for key in layer_keys:
            state[key] = state.pop(key)  # moves the key to the end
        return state

    return {"named_modules": named_modules, "state_dict": state_dict}
