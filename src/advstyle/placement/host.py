"""Make a module, the host, pass its output through a style layer, without renaming any module or parameter.

The host's class is replaced by a subclass that overrides `forward`. A forward hook is not sufficient: `torch.compile`
does not guard on hooks, so it would reuse a graph that was compiled without the layer.

Pickles refer to `Mount`, its fields, `_advstyle_mount`, `_styled`, `_new_styled` and `_keep_if_absent`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from advstyle.layers import StyleLayer
from advstyle.placement.calls import WEIGHT_LAYER_TYPES, Call, Trace, is_batch_norm
from advstyle.placement.frozen_norm import NormFollower
from advstyle.placement.subclass import Methods, extend_module, new_instance, remove_extension
from advstyle.placement.watch import Watch

_CONTAINER_TYPES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MOUNT_ATTRIBUTE = "_advstyle_mount"


@dataclass(frozen=True)
class Mount:
    """The link from a host to its style layer, stored on the host.

    Attributes:
        site: The name of the insertion point.
        host: The host's name in the model that was passed to `attach`.
        order: The index of the insertion point, in execution order.
        path: The attribute names from the host to the layer. Unlike a reference, it stays valid in any copy.
        watch: The model's check that the layers are optimized.
        follower: Adapts the layer to a frozen batch norm.
    """

    site: str
    host: str
    order: int
    path: tuple[str, ...]
    watch: Watch
    follower: NormFollower | None = None


def find_host_call(site_call: Call, trace: Trace) -> Call:
    """Return the call whose module hosts the layer for `site_call`.

    For an `nn.Sequential` this is its last child, recursively, because slicing and activation checkpointing call the
    children directly. A batch norm is not used as the host, because it may be frozen or replaced later.
    """
    call = site_call
    while isinstance(call.module, nn.Sequential) and call.children:
        last_child = call.children[-1]
        if last_child.output != call.output or trace.is_reused(last_child.module) or is_batch_norm(last_child.module):
            break
        call = last_child
    return call


def mount_layer(
    host_call: Call,
    layer: StyleLayer,
    site_name: str,
    order: int,
    watch: Watch,
    follower: NormFollower | None,
    *,
    register_on_leaf: bool,
) -> None:
    """Register `layer` under the module of `host_call`, and apply it to that module's output.

    Args:
        host_call: The call of the host.
        layer: The style layer.
        site_name: The name of the insertion point.
        order: The index of the insertion point, in execution order.
        watch: The model's check that the layers are optimized.
        follower: Adapts the layer to a frozen batch norm.
        register_on_leaf: Register the layer on a leaf module of the host, for a host that calls all its children.
            This is always done for a container.
    """
    host = host_call.module
    needs_leaf = register_on_leaf or isinstance(host, _CONTAINER_TYPES)
    parent_name = _find_leaf_name(host) if needs_leaf else ""
    parent = host.get_submodule(parent_name)
    layer_name = "style"
    while hasattr(parent, layer_name):
        layer_name += "_"

    extend_module(host, _styled)
    parent.add_module(layer_name, layer)
    layer._register_load_state_dict_pre_hook(_keep_if_absent, with_module=True)
    path = (*parent_name.split("."), layer_name) if parent_name else (layer_name,)
    vars(host)[_MOUNT_ATTRIBUTE] = Mount(site_name, host_call.name, order, path, watch, follower)


def unmount_layer(host: nn.Module) -> None:
    """Remove the style layer from `host`, and restore the class of `host`."""
    get_mount(host).watch.stop()
    parent, layer_name = _locate_layer(host)
    delattr(parent, layer_name)
    del vars(host)[_MOUNT_ATTRIBUTE]
    remove_extension(host, _styled)


@contextmanager
def exclude_layers(model: nn.Module) -> Iterator[None]:
    """Temporarily exclude the attached layers from the parameters and buffers of `model`, which then cannot run."""
    with ExitStack() as stack:
        for host in find_hosts(model).values():
            parent, layer_name = _locate_layer(host)
            stack.callback(parent._modules.__setitem__, layer_name, parent._modules[layer_name])
            parent._modules[layer_name] = None
        yield


def find_hosts(model: nn.Module) -> dict[str, nn.Module]:
    """Return the hosts in `model`, by name."""
    return {name: module for name, module in model.named_modules() if _MOUNT_ATTRIBUTE in vars(module)}


def find_layer_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Return the state dict key prefixes of the attached layers, such as `conv1.style.`, including aliases."""
    layers = {get_layer(host) for host in find_hosts(model).values()}
    return tuple(f"{name}." for name, module in model.named_modules(remove_duplicate=False) if module in layers)


def get_mount(host: Any) -> Mount:
    """Return the `Mount` of `host`."""
    return host._advstyle_mount


def get_layer(host: nn.Module) -> Any:
    """Return the style layer of `host`, or the wrapper that another library replaced it with."""
    module = host
    for name in get_mount(host).path:
        module = getattr(module, name)
    return module


def _locate_layer(host: nn.Module) -> tuple[nn.Module, str]:
    """Return the parent module of the host's layer, and the layer's attribute name."""
    *parent_path, layer_name = get_mount(host).path
    return host.get_submodule(".".join(parent_path)), layer_name


def _find_leaf_name(host: nn.Module) -> str:
    """Return the name of the first weight layer in `host`, or else of its first leaf, or else an empty string."""
    modules = dict(host.named_modules())
    names = [name for name, module in modules.items() if isinstance(module, WEIGHT_LAYER_TYPES)]
    names += [name for name, module in modules.items() if not (module._modules or isinstance(module, _CONTAINER_TYPES))]
    return names[0] if names else ""


def _keep_if_absent(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Fill in the layer's current state, so that a checkpoint without style layers loads with `strict=True`."""
    if not any(key.startswith(prefix) for key in state_dict):
        state_dict.update(layer.state_dict(prefix=prefix))


def _styled(base: Any) -> Methods:
    """Return the `forward` override of a host whose class is `base`."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = base.forward(self, *args, **kwargs)
        if not hasattr(self, _MOUNT_ATTRIBUTE):  # a slice of a Sequential is a new instance of the same class
            return output
        mount = get_mount(self)
        layer = get_layer(self)
        if not torch.compiler.is_compiling():
            mount.watch.record_forward_call(layer)
        if layer.training and mount.follower is not None:
            mount.follower.update_options(layer)
        if isinstance(output, (tuple, list)):
            return type(output)([layer(output[0]), *output[1:]])
        return layer(output)

    return {"forward": forward}


def _new_styled(base: Any) -> nn.Module:
    """Create a host while loading a pickle that version 0.1 wrote."""
    return new_instance(base, _styled)
