"""Reduce the perturbation of a style layer while the batch norm after it is frozen.

In training mode, a batch norm rescales the perturbed features to the range that later layers expect. A frozen one
does not, and the network then underfits at the default strength. Batch norms are often frozen after `attach`, so the
state is checked on every forward call.

Pickles refer to `NormFollower` and its positional arguments.
"""

import weakref
from collections.abc import Collection
from typing import Any

from torch import nn

from advstyle.layers import AdvStyle, StyleLayer
from advstyle.placement.calls import Call, Trace, is_batch_norm

#: The layer options under a frozen batch norm. DSU calls are disabled, because `strength` does not scale them.
FROZEN_NORM_OPTIONS = {"strength": 0.25, "dsu_share": 0.0}


class NormFollower:
    """Switches a layer's options between their defaults and `FROZEN_NORM_OPTIONS`.

    Args:
        parent: The parent module of the batch norm. The norm is looked up on every call, as it may be replaced.
            None in a copy of a submodule that excludes the parent.
        norm_name: The batch norm's attribute name in `parent`.
        default_options: The options to switch, with their values under a trainable batch norm.
    """

    def __init__(self, parent: nn.Module | None, norm_name: str, default_options: dict[str, float]) -> None:
        self._parent_reference = None if parent is None else weakref.ref(parent)  # weak, to avoid a cycle
        self._norm_name = norm_name
        self._default_options = default_options

    def update_options(self, layer: nn.Module) -> None:
        """Set the options of `layer` for the batch norm's current state, except those that the user changed."""
        parent = self._get_parent()
        norm = None if parent is None else parent._modules.get(self._norm_name)
        is_frozen = norm is not None and (not norm.training or "Frozen" in type(norm).__name__)
        old_options = self._default_options if is_frozen else FROZEN_NORM_OPTIONS
        new_options = FROZEN_NORM_OPTIONS if is_frozen else self._default_options
        for option in self._default_options:
            if getattr(layer, option) == old_options[option] != new_options[option]:
                setattr(layer, option, new_options[option])

    def _get_parent(self) -> nn.Module | None:
        return None if self._parent_reference is None else self._parent_reference()

    def __reduce__(self) -> tuple[Any, ...]:
        return NormFollower, (self._get_parent(), self._norm_name, self._default_options)


def create_norm_follower(
    host_call: Call, layer: StyleLayer, trace: Trace, user_options: Collection[str]
) -> NormFollower | None:
    """Create a follower of the first batch norm after `host_call`, or else of the model's last batch norm.

    Args:
        host_call: The call whose output `layer` perturbs.
        layer: The style layer.
        trace: The model's forward pass.
        user_options: The names of the options that were passed to `attach`. These are never switched.

    Returns:
        None if the model has no batch norm, `layer` is not a bounded `AdvStyle`, or the user set `strength`.
    """
    if not isinstance(layer, AdvStyle) or not layer.strength or "strength" in user_options:
        return None
    norm_calls = [call for call in trace.calls if is_batch_norm(call.module) and not call.children]
    if not norm_calls:
        return None
    norm_call = next((call for call in norm_calls if call.index > host_call.end_index), norm_calls[-1])
    parent_name, _, norm_name = norm_call.name.rpartition(".")
    default_options = {option: getattr(layer, option) for option in FROZEN_NORM_OPTIONS if option not in user_options}
    return NormFollower(trace.model.get_submodule(parent_name), norm_name, default_options)
