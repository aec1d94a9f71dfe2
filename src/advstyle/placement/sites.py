"""Select the insertion points (sites): automatically, or by the module names in `at`.

The automatic rules reproduce the paper's insertion points on ResNet, VGG and OSNet, and generalize them.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from fnmatch import fnmatchcase
from itertools import groupby, pairwise

from torch import nn
from torch.nn.modules.instancenorm import _InstanceNorm

from advstyle.errors import InputError, make_unknown_name_error
from advstyle.placement.calls import WEIGHT_LAYER_TYPES, Call, Convolution, Trace, is_batch_norm
from advstyle.placement.structure import (
    MIN_RESAMPLING_STRIDE,
    POOLING_TYPES,
    BackboneSegment,
    FeatureMaps,
    find_backbone,
)

_MAX_STAGE_SITES = 5
_MAX_BLOCK_SITES = 4
_MAX_EARLY_SITES = 3


def select_sites(trace: Trace, feature_maps: FeatureMaps, placement: str) -> list[Call]:
    """Select the insertion points from the model's structure.

    Args:
        trace: The model's forward pass.
        feature_maps: The feature maps of `trace`.
        placement: The method's `StyleLayer.placement`: `all`, `early` or `convolutions`.

    Returns:
        The calls whose outputs to perturb, in execution order. The list is empty if no call is valid.
    """
    sites = _select_backbone_sites(trace, feature_maps, placement)
    return _exclude_frozen_sites(sites, trace, feature_maps)


def match_modules(model: nn.Module, at: str | Iterable[str]) -> dict[str, nn.Module]:
    """Find the modules that `at` names.

    Args:
        model: The unwrapped model.
        at: Module names or glob patterns. A wildcard does not match across a dot.

    Returns:
        The matching modules by name; at least one.

    Raises:
        InputError: `at` is empty, contains a value that is not a string, or has a pattern without a match.
    """
    patterns = list(at) if isinstance(at, Iterable) and not isinstance(at, str) else [at]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(
            f'`at` takes module names or patterns, such as ["layer1", "blocks.*"], but got {at!r}. '
            "Omit it to select the insertion points automatically."
        )
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    matches = {}
    for pattern in patterns:
        names = [name for name in modules if name == pattern or _is_pattern_match(name, pattern)]
        if not names:
            raise make_unknown_name_error("module", pattern, sorted(modules, key=lambda name: name.count(".")))
        matches.update({name: modules[name] for name in names})
    return matches


def select_named_sites(modules: dict[str, nn.Module], trace: Trace, feature_maps: FeatureMaps) -> list[Call]:
    """Validate the modules that the user named as insertion points.

    Args:
        modules: The result of `match_modules`.
        trace: The model's forward pass.
        feature_maps: The feature maps of `trace`.

    Returns:
        The calls of `modules`, in the order in which they return.

    Raises:
        InputError: A module is not a valid insertion point.
    """
    sites = set()
    for name, module in modules.items():
        calls = trace.get_calls(module)
        reason = _get_rejection_reason(calls[0], trace, feature_maps) if calls else "the forward pass never calls it"
        if reason:
            raise InputError(
                f"Module {name!r} in `at` is not a valid insertion point: {reason}. "
                "Name another module, or omit `at` to select the insertion points automatically."
            )
        sites.add(calls[0])
    return sorted(sites, key=lambda call: (call.end_index, -call.index))


def _is_pattern_match(name: str, pattern: str) -> bool:
    name_parts = name.split(".")
    pattern_parts = pattern.split(".")
    return len(name_parts) == len(pattern_parts) and all(map(fnmatchcase, name_parts, pattern_parts))


# Validation


def _get_rejection_reason(call: Call, trace: Trace, feature_maps: FeatureMaps) -> str | None:
    """Return why `call` is not a valid insertion point, or None if it is valid."""
    if call.parent is None:
        return "it is the entire network"
    if feature_maps[call] is None:
        description = f"has shape {call.output.shape}" if call.output else "does not start with a tensor"
        return f"its output {description}, which is not a batch of feature maps or tokens"
    if trace.is_reused(call.module):
        return f"it runs {len(trace.get_calls(call.module))} times in one forward pass"
    if not call.receives_gradient:
        return "its output receives no gradient from the model's result"
    consumers = [consumer.module for consumer in trace.find_consumers(call) if not consumer.children]
    if consumers and all(map(_is_instance_norm, consumers)):
        return "an instance norm follows it, which would cancel the perturbation"
    return None


def _is_valid_site(call: Call, trace: Trace, feature_maps: FeatureMaps) -> bool:
    return _get_rejection_reason(call, trace, feature_maps) is None


def _is_instance_norm(module: nn.Module) -> bool:
    is_per_channel_group_norm = isinstance(module, nn.GroupNorm) and module.num_groups == module.num_channels
    return is_per_channel_group_norm or isinstance(module, _InstanceNorm)


# Selection on the backbone


def _select_backbone_sites(trace: Trace, feature_maps: FeatureMaps, placement: str) -> list[Call]:
    def filter_valid(calls: list[Call]) -> list[Call]:
        return [call for call in calls if _is_valid_site(call, trace, feature_maps)]

    backbone = find_backbone(trace, feature_maps)
    if placement == "convolutions" and (sites := filter_valid(_find_normalized_convolutions(backbone, trace))):
        return sites

    stem_sites, body_sites = _select_stem_and_body_sites(backbone, trace, feature_maps)
    stem_sites = filter_valid(stem_sites)
    body_sites = filter_valid(body_sites)
    if placement == "early" and body_sites:
        if stem_sites and len(body_sites) > 1:
            body_sites = body_sites[:-1]  # the last stage encodes the class, not the style
        sites = body_sites[:_MAX_EARLY_SITES]
    else:
        sites = stem_sites + body_sites
    if not sites:
        sites = filter_valid([segment.call for segment in backbone])[:1]
    return [_find_outermost_equivalent(site, sites, trace, feature_maps) for site in sites]


def _select_stem_and_body_sites(
    backbone: list[BackboneSegment], trace: Trace, feature_maps: FeatureMaps
) -> tuple[list[Call], list[Call]]:
    """Return the candidates before the first stage, and those from the first stage on."""
    stages = [segment for segment in backbone if segment.is_stage]
    if len(stages) > 1 and stages[0] is backbone[0] and _is_convolution_output(backbone[0].call):
        stages = stages[1:]  # the first is a stem of several convolutions, whose last batch norm follows separately
    stem = backbone[: backbone.index(stages[0])] if stages else backbone

    # A plain stack of layers, such as VGG.
    stem_pool_count = sum(segment.call.contains_type(POOLING_TYPES) for segment in stem)
    if not stages or stem_pool_count >= _MAX_EARLY_SITES:
        return [], _select_plain_sites(stem, trace, feature_maps)

    # A network with one resolution, such as a ViT.
    first_map = stages[0].feature_map
    if all(feature_maps.compute_stride(first_map, stage.feature_map) < MIN_RESAMPLING_STRIDE for stage in stages):
        stem_sites = [] if first_map.layout == "channels_last" else _select_stem_sites(stem, stages[0])
        return stem_sites, _select_block_sites(stages, feature_maps)

    # A hierarchical network, such as ResNet or Swin.
    stage_ends = _select_last_per_group(stages, lambda stage: stage.feature_map)
    if len(stage_ends) > _MAX_STAGE_SITES:
        stage_ends = _select_last_per_group(stage_ends, lambda stage: stage.feature_map.position_count)
    if stage_ends[-1].feature_map.prefix_tokens:
        stage_ends = stage_ends[:-1]  # the head may read only the class token, which a style layer does not change
    body_sites = [stage.call for stage in _select_evenly_spaced(stage_ends, _MAX_STAGE_SITES)]
    return _select_stem_sites(stem, stages[0]), body_sites


def _select_stem_sites(stem: list[BackboneSegment], first_stage: BackboneSegment) -> list[Call]:
    """Select the first conv-norm-activation unit (OSNet), or the first convolution and the last pool (ResNet)."""
    if not stem:
        return []
    first_call = stem[0].call
    if first_call.children and not _is_convolution_output(first_call):
        if first_call.parent is first_stage.call.parent:
            return [first_call]
        first_call = next(call for call in first_call.iter_subtree() if isinstance(call.module, WEIGHT_LAYER_TYPES))
    pool_calls = [segment.call for segment in stem[1:] if segment.call.contains_type(POOLING_TYPES)]
    return [first_call, *pool_calls[-1:]]


def _select_plain_sites(segments: list[BackboneSegment], trace: Trace, feature_maps: FeatureMaps) -> list[Call]:
    """Select the first pooling layers. Without any, select the last layer at each resolution or channel count."""
    candidates = [segment for segment in segments if _is_valid_site(segment.call, trace, feature_maps)]
    selected = [segment for segment in candidates if segment.call.contains_type(POOLING_TYPES)]
    if not selected:
        selected = _select_last_per_group(candidates, lambda segment: segment.feature_map.position_count)
        if len(selected) < _MAX_EARLY_SITES:
            selected = _select_last_per_group(candidates, lambda segment: segment.feature_map)
    return [segment.call for segment in selected[:_MAX_EARLY_SITES]]


def _select_block_sites(stages: list[BackboneSegment], feature_maps: FeatureMaps) -> list[Call]:
    """Select evenly spaced blocks of the most common type."""
    blocks = [block for stage in stages for block in _split_into_blocks(stage.call)]
    [(block_type, _)] = Counter(type(block.module) for block in blocks).most_common(1)
    blocks = [block for block in blocks if type(block.module) is block_type]
    selected = _select_evenly_spaced(blocks, _MAX_BLOCK_SITES)
    if _has_prefix_tokens(blocks[-1], feature_maps):
        # After the last block, the patch tokens no longer affect the class token.
        return [block for block in selected if block is not blocks[-1]]
    return selected


def _split_into_blocks(stage: Call) -> list[Call]:
    """Return the chain of blocks of one type that `stage` consists of, or else `[stage]`."""
    children = [child for child in stage.children if child.weight_layer_count]
    if not children or any(child.weight_layer_count < 2 for child in children):
        return [stage]
    if len(children) == 1:
        nested_blocks = _split_into_blocks(children[0])
        return nested_blocks if len(nested_blocks) > 1 else [stage]
    is_chain = all(
        previous.output == current.input and type(previous.module) is type(current.module)
        for previous, current in pairwise(children)
    )
    return children if is_chain else [stage]


def _find_normalized_convolutions(backbone: list[BackboneSegment], trace: Trace) -> list[Call]:
    """Return each convolution that feeds a batch norm, except in the shortcut of a residual block."""
    calls = [call for segment in backbone for call in segment.call.iter_subtree()]
    convolutions = []
    for call in calls:
        if not isinstance(call.module, Convolution):
            continue
        norm_call = next((consumer for consumer in trace.find_consumers(call) if is_batch_norm(consumer.module)), None)
        if norm_call is None:
            continue
        is_shortcut = norm_call.feeds_addition and _has_block_input(call)
        if not is_shortcut:
            convolutions.append(call)
    return convolutions


def _has_block_input(convolution: Call) -> bool:
    """Return whether the convolution's unit receives the input of a block with three or more weight layers."""
    unit = convolution
    while unit.parent and unit.parent.weight_layer_count == 1:
        unit = unit.parent
    block = unit.parent
    return block is not None and block.weight_layer_count > 2 and unit.input == block.input


def _is_convolution_output(call: Call) -> bool:
    return any(isinstance(inner.module, Convolution) and inner.output == call.output for inner in call.iter_subtree())


def _has_prefix_tokens(call: Call, feature_maps: FeatureMaps) -> bool:
    feature_map = feature_maps[call]
    return feature_map is not None and feature_map.prefix_tokens > 0


def _find_outermost_equivalent(site: Call, all_sites: list[Call], trace: Trace, feature_maps: FeatureMaps) -> Call:
    """Return the outermost stage with the output of `site`, so that a site is named `layer1`, not `layer1.1`."""
    for ancestor in site.iter_ancestors():
        if (
            site.weight_layer_count < 2
            or ancestor.output != site.output
            or sum(other_site.is_within(ancestor) for other_site in all_sites) > 1
            or feature_maps.has_multiple_downsamplings(ancestor)
            or not _is_valid_site(ancestor, trace, feature_maps)
        ):
            break
        site = ancestor
    return site


def _select_last_per_group(
    segments: list[BackboneSegment], key: Callable[[BackboneSegment], Hashable]
) -> list[BackboneSegment]:
    """Return the last of each group of consecutive segments with an equal `key`."""
    return [list(group)[-1] for _, group in groupby(segments, key)]


def _select_evenly_spaced[T](items: list[T], max_count: int) -> list[T]:
    if len(items) <= max_count:
        return items
    return [items[index * len(items) // max_count] for index in range(max_count)]


# Partly frozen networks


def _exclude_frozen_sites(sites: list[Call], trace: Trace, feature_maps: FeatureMaps) -> list[Call]:
    """Exclude the sites that are followed by a frozen weight layer before the first trainable layer.

    `sigma` needs a gradient, so autograd saves the activations of every layer after a style layer, even a frozen one.
    If all sites are excluded, return the block that is nearest to the first trainable layer.
    """
    if not sites or not any(parameter.requires_grad for parameter in trace.model.parameters()):
        return sites
    first_trainable_index = next((call.index for call in trace.calls if _is_trainable(call)), len(trace.calls))

    def count_frozen_layers_after(site: Call) -> int:
        frozen_calls = trace.calls[site.end_index + 1 : first_trainable_index]
        return sum(isinstance(call.module, WEIGHT_LAYER_TYPES) for call in frozen_calls)

    if remaining_sites := [site for site in sites if count_frozen_layers_after(site) == 0]:
        return remaining_sites
    last_site = sites[-1]
    sibling_blocks = [
        call
        for call in trace.calls[last_site.index :]
        if call.parent is last_site.parent
        and call.weight_layer_count
        and type(call.module) is type(last_site.module)
        and _is_valid_site(call, trace, feature_maps)
    ]
    if _has_prefix_tokens(last_site, feature_maps):
        sibling_blocks = sibling_blocks[:-1]  # after the last block, the patch tokens no longer affect the class token
    return [min([last_site, *sibling_blocks], key=count_frozen_layers_after)]


def _is_trainable(call: Call) -> bool:
    """Ignore scalar parameters: a temperature, for example, can belong to a module that encloses the network."""
    parameters = call.module.parameters(recurse=False)
    return any(parameter.requires_grad and parameter.numel() > 1 for parameter in parameters)
