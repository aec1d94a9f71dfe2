"""Warn once if a model is trained but its style layers are not.

A global optimizer hook checks which parameters the first steps update. It reads no tensor values, so it never
synchronizes with a device, and it is removed when no model needs it.

Pickles refer to `Watch`.
"""

import warnings
import weakref
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from advstyle.layers import StyleLayer

#: The number of model updates before the warning. It exceeds 1 because `sigma` can have a separate optimizer.
_MAX_STEPS_WITHOUT_UPDATE = 4
#: The number of steps that do not update the model, after which it counts as not trained (a teacher, for example).
_MAX_UNRELATED_STEPS = 100

_active_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_hook_handles: list[RemovableHandle] = []


class Watch:
    """The state of the check for one model. It references the model and its layers weakly."""

    def __init__(self) -> None:
        self._model_reference: weakref.ref[nn.Module] | None = None
        #: The layers that no step has trained yet, by insertion point.
        self._pending_layers: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        #: The ids of the layers that have run in training mode.
        self._training_layer_ids: set[int] = set()
        self._has_run_since_step = False
        self._step_count = 0
        self._unrelated_step_count = 0

    def start(self, model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
        """Begin the check at the next forward call of `layers`, the style layers of `model` by insertion point."""
        self._model_reference = weakref.ref(model)
        self._pending_layers.update(layers)

    def stop(self) -> None:
        """End the check. Do not call this during an optimizer step, which iterates over the hooks."""
        self._model_reference = None
        _active_watches.discard(self)
        if _hook_handles and not _active_watches:
            _hook_handles.pop().remove()

    def record_forward_call(self, layer: nn.Module) -> None:
        """Record an eager call of `layer`, and register the optimizer hook if necessary."""
        if self._model_reference is None:
            return
        is_wrapped = not isinstance(layer, StyleLayer)  # PEFT's `modules_to_save` wraps it and trains a copy
        if is_wrapped or not self._pending_layers:
            self.stop()
            return
        self._has_run_since_step = True
        if layer.training:
            self._training_layer_ids.add(id(layer))
        _active_watches.add(self)
        if not _hook_handles:
            _hook_handles.append(register_optimizer_step_post_hook(_on_optimizer_step))

    def record_optimizer_step(self, optimized_ids: set[int]) -> None:
        """Record a step of an optimizer whose parameters have the ids `optimized_ids`, and warn if necessary."""
        model = self._get_model()
        if model is None:
            return
        for name, layer in list(self._pending_layers.items()):
            if self._is_layer_trained(layer, optimized_ids):
                del self._pending_layers[name]
        if not _is_updated(model, optimized_ids):
            self._unrelated_step_count += 1
        elif self._has_run_since_step:
            self._step_count += 1
            self._has_run_since_step = False

        untrained_layers = dict(self._pending_layers)
        is_step_limit_reached = self._step_count >= _MAX_STEPS_WITHOUT_UPDATE
        if is_step_limit_reached or self._unrelated_step_count >= _MAX_UNRELATED_STEPS or not untrained_layers:
            self._pending_layers.clear()
            _active_watches.discard(self)
        if is_step_limit_reached and untrained_layers:
            site_names = ", ".join(untrained_layers)
            cause = self._describe_cause(next(iter(untrained_layers.values())), optimized_ids)
            message = f"advstyle: the network is training, but the style layers at {site_names} are not: {cause}"
            warnings.warn(message, stacklevel=4)

    def _get_model(self) -> nn.Module | None:
        return None if self._model_reference is None else self._model_reference()

    def _is_in_training_mode(self, layer: nn.Module) -> bool:
        return layer.training or id(layer) in self._training_layer_ids

    def _is_layer_trained(self, layer: nn.Module, optimized_ids: set[int]) -> bool:
        if list(layer.parameters()):
            return _is_updated(layer, optimized_ids)
        return self._is_in_training_mode(layer)

    def _describe_cause(self, layer: nn.Module, optimized_ids: set[int]) -> str:
        parameters = list(layer.parameters())
        if not self._is_in_training_mode(layer):
            return (
                "they are in eval mode, where they are the identity. Call model.train(), or .train() on each of "
                "advstyle.placement.attached_layers(model).values() if the backbone must stay in eval mode."
            )
        if not any(parameter.requires_grad for parameter in parameters):
            return "`sigma` has requires_grad=False. Freeze the backbone, or apply PEFT, before attach."
        if not any(id(parameter) in optimized_ids for parameter in parameters):
            return "`sigma` is not in the optimizer. Build the optimizer after attach, from model.parameters()."
        return "`sigma` receives no gradient. Do not run the backbone under torch.no_grad() or detach its output."

    def __deepcopy__(self, memo: dict[int, Any]) -> "Watch":
        """Start a separate check for a copy of the entire model. A copy of a submodule is not checked."""
        watch_copy = Watch()
        memo[id(self)] = watch_copy
        model = self._get_model()
        if model is not None and id(model) in memo:
            watch_copy.start(memo[id(model)], deepcopy(dict(self._pending_layers), memo))
        return watch_copy

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as an inactive check."""
        return Watch, ()


def _is_updated(module: nn.Module, optimized_ids: set[int]) -> bool:
    return any(id(parameter) in optimized_ids and parameter.grad is not None for parameter in module.parameters())


def _on_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not _active_watches:
        return
    optimized_ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for watch in list(_active_watches):
        watch.record_optimizer_step(optimized_ids)
