"""`attach`, `detach`, and the insertion points that `attach` returns.

Pickles refer to `Site`, its fields, and `Attachment`, if the model stores the result of `attach`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from advstyle import layers
from advstyle.errors import InputError
from advstyle.layers import StyleLayer
from advstyle.placement.calls import Call, Trace
from advstyle.placement.frozen_norm import create_norm_follower
from advstyle.placement.host import find_host_call, find_hosts, get_layer, get_mount, mount_layer, unmount_layer
from advstyle.placement.sites import match_modules, select_named_sites, select_sites
from advstyle.placement.structure import FeatureMaps
from advstyle.placement.tracing import ModelTracer, trace_model
from advstyle.placement.watch import Watch


@dataclass(frozen=True)
class Site:
    """An insertion point.

    Attributes:
        name: The name of the module whose output the layer perturbs.
        channels: The number of channels of that output.
        layout: Its tensor layout, `channels_first` or `channels_last`.
        prefix_tokens: Its number of leading tokens that are not patches, such as the class token.
        layer: The style layer.
    """

    name: str
    channels: int
    layout: str
    prefix_tokens: int
    layer: StyleLayer


class Attachment(tuple[Site, ...]):
    """The insertion points of a model, in execution order. It prints as a table."""

    def __repr__(self) -> str:
        from advstyle.table import Table  # imports rich, which `attach` does not need

        rows = []
        for site in self:
            layout = f"{site.layout}, from token {site.prefix_tokens}" if site.prefix_tokens else site.layout
            rows.append([site.name, type(site.layer).__name__, str(site.channels), layout])
        return Table("", ["site", "layer", "channels", "layout"], rows, names=4).to_text()


def attach(
    model: nn.Module,
    method: str = "advstyle",
    *,
    at: str | Iterable[str] | None = None,
    example: Any = None,
    **options: Any,
) -> Attachment:
    """Add style layers to `model`, in place, without the library integrations of `advstyle.attach`.

    Args:
        model: The model, optionally compiled or wrapped in `DataParallel`.
        method: A method's name, `none`, or the import path `module:Class` of a `StyleLayer`.
        at: Names or patterns of the modules whose outputs to perturb. None selects them automatically.
        example: An input batch. None infers the input shape from the model.
        **options: Keyword arguments of each layer.

    Returns:
        The insertion points.

    Raises:
        InputError: An argument is invalid, or the model has no valid insertion point. The model is unchanged.
    """
    network = unwrap_model(model)
    _check_attachable(model)
    if method == "none":
        return Attachment()
    if "channels" in options:
        raise InputError(f"Remove channels={options['channels']!r}: attach infers it for each insertion point.")
    placement = layers.get_method_class(str(method)).placement
    requested_modules = {} if at is None else match_modules(network, at)

    needs_full_model = any(not name.startswith("backbone.") for name in requested_modules)
    tracer, trace = trace_model(network, example, needs_full_model=needs_full_model)
    feature_maps = FeatureMaps(trace)
    if at is None:
        site_calls = select_sites(trace, feature_maps, placement)
    else:
        site_calls = select_named_sites(requested_modules, trace, feature_maps)
    if not site_calls:
        raise InputError(
            f"{type(network).__name__} has no insertion point: a submodule that runs once, receives a gradient, and "
            "returns feature maps (B, C, *spatial) or tokens (B, N, C). "
            "Name one with `at`, or add advstyle.AdvStyle(channels) to the model manually."
        )

    host_calls = _find_host_calls(site_calls, trace)
    sites = Attachment(
        _create_site(site_call, host_call, feature_maps, method, options)
        for site_call, host_call in zip(site_calls, host_calls, strict=True)
    )
    _insert_layers(sites, host_calls, tracer, trace, options)
    return sites


def detach[Model: nn.Module](model: Model) -> Model:
    """Remove the attached style layers from `model`, in place.

    Args:
        model: A model, with or without attached layers.

    Returns:
        `model`, with its original architecture and state dict keys.

    Raises:
        InputError: `model` is not a module.
    """
    for host in find_hosts(unwrap_model(model)).values():
        unmount_layer(host)
    return model


def attached_layers(model: nn.Module) -> dict[str, StyleLayer]:
    """Return the attached style layers.

    Args:
        model: A model that was passed to `attach`, or a module that contains such models.

    Returns:
        The layers by insertion point, in execution order within each attached model.

    Raises:
        InputError: `model` is not a module.
    """
    entries_by_prefix: dict[str, list[tuple[int, str, StyleLayer]]] = {}
    for host_name, host in find_hosts(unwrap_model(model)).items():
        mount = get_mount(host)
        if f".{host_name}".endswith(f".{mount.host}"):
            prefix = host_name.removesuffix(mount.host)  # the path from `model` to the attached model
            site_name = prefix + mount.site
        else:
            prefix = ""
            site_name = host_name
        entries_by_prefix.setdefault(prefix, []).append((mount.order, site_name, get_layer(host)))
    return {name: layer for entries in entries_by_prefix.values() for _, name, layer in sorted(entries)}


def unwrap_model(model: nn.Module) -> nn.Module:
    """Remove the wrappers of `DataParallel`, `DistributedDataParallel` and `torch.compile`.

    Args:
        model: A module, wrapped or not.

    Returns:
        The innermost module.

    Raises:
        InputError: `model` is not a module.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"`model` must be a torch.nn.Module, but got {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    uncompiled_model = model._modules.get("_orig_mod")
    return model if uncompiled_model is None else unwrap_model(uncompiled_model)


def _check_attachable(model: nn.Module) -> None:
    if existing_layers := attached_layers(model):
        raise InputError(
            f"`model` already has style layers at {', '.join(existing_layers)}. Call advstyle.detach(model) first."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("`model` is a TorchScript module, which cannot be modified. Attach to the eager model.")
    for module in model.modules():
        is_sharded = hasattr(module, "_get_fsdp_state") or "_fsdp_wrapped_module" in module._modules
        if is_sharded or isinstance(module, nn.parallel.DistributedDataParallel):
            raise InputError(
                f"`model` is already wrapped in {type(module).__name__}, which would not synchronize "
                "the new layers. Call attach first, then wrap the model."
            )
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise InputError("`model` has uninitialized lazy modules. Run one batch through it, then call attach.")


def _find_host_calls(site_calls: list[Call], trace: Trace) -> list[Call]:
    site_by_host: dict[Call, Call] = {}
    for site_call in site_calls:
        host_call = find_host_call(site_call, trace)
        if host_call in site_by_host:
            other_name = site_by_host[host_call].name
            raise InputError(f"{other_name!r} and {site_call.name!r} have the same output. Name only one in `at`.")
        site_by_host[host_call] = site_call
    return list(site_by_host)


def _create_site(
    site_call: Call, host_call: Call, feature_maps: FeatureMaps, method: str, options: dict[str, Any]
) -> Site:
    feature_map = feature_maps[site_call]
    assert feature_map is not None and site_call.output is not None
    options = {"layout": feature_map.layout, "prefix_tokens": feature_map.prefix_tokens, **options}
    channel_axis = -1 if options["layout"] == "channels_last" else 1
    channels = site_call.output.shape[channel_axis]

    enclosing_calls = (host_call, *host_call.iter_ancestors())
    nearest_parameter = next((parameter for call in enclosing_calls for parameter in call.module.parameters()), None)
    with torch.inference_mode(False):
        layer = layers.create_layer(method, channels, **options)
        layer.train(host_call.module.training)
        if nearest_parameter is not None:
            # Never use half precision for `sigma`: its small updates would be rounded to zero.
            dtype = torch.float64 if nearest_parameter.dtype == torch.float64 else None
            layer.to(nearest_parameter.device, dtype)
    return Site(site_call.name, channels, options["layout"], options["prefix_tokens"], layer)


def _insert_layers(
    sites: Attachment, host_calls: list[Call], tracer: ModelTracer, trace: Trace, options: dict[str, Any]
) -> None:
    """Mount the layers, and verify in a second forward pass that each runs exactly as often as its host.

    A host that iterates over its children calls its layer a second time, or with the wrong input. The second
    attempt therefore registers each layer on a leaf module of its host.
    """
    site_hosts = list(zip(sites, host_calls, strict=True))
    last_error = None
    for register_on_leaf in (False, True):
        watch = Watch()
        is_verified = False
        try:
            for order, (site, host_call) in enumerate(site_hosts):
                follower = create_norm_follower(host_call, site.layer, trace, options)
                mount_layer(host_call, site.layer, site.name, order, watch, follower, register_on_leaf=register_on_leaf)
            new_trace = tracer.run()
            is_verified = all(
                len(new_trace.get_calls(site.layer)) == len(trace.get_calls(host_call.module))
                for site, host_call in site_hosts
            )
        except Exception as error:  # the model can raise any type; it is reported below if no attempt succeeds
            last_error = error
        finally:
            if not is_verified:
                detach(tracer.model)
        if is_verified:
            watch.start(tracer.model, {site.name: site.layer for site in sites})
            return

    site_names = ", ".join(site.name for site in sites)
    detail = f" ({last_error})" if last_error else ""
    raise InputError(
        f"The style layers after {site_names} do not run once per call of their modules{detail}. If another library "
        "replaced the forward methods of those modules, call attach before it does, or name other modules with `at`."
    ) from last_error
