"""Infer a network's structure from its trace: the layout of each feature map, and the backbone.

The backbone is the sequence of stem, stages and pooling layers that reduces the input's resolution. It ends where a
decoder, a feature pyramid or a head begins.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from torch.nn.modules import pooling

from advstyle.errors import InputError
from advstyle.placement.calls import WEIGHT_LAYER_TYPES, Call, Convolution, Trace

POOLING_TYPES = (pooling._MaxPoolNd, pooling._AvgPoolNd, pooling._LPPoolNd)
_GLOBAL_POOLING_TYPES = (pooling._AdaptiveAvgPoolNd, pooling._AdaptiveMaxPoolNd)
_UPSAMPLING_TYPES = (nn.Upsample, nn.modules.conv._ConvTransposeNd)
#: A smaller ratio between the sides of two feature maps comes from padding or cropping, not from resampling.
MIN_RESAMPLING_STRIDE = 1.5
#: A larger ratio comes from more than one downsampling step.
_MAX_SINGLE_STEP_STRIDE = 3.0
_MAX_PREFIX_TOKENS = 32


@dataclass(frozen=True)
class FeatureMap:
    """The interpretation of an output tensor as a batch of feature maps or token sequences.

    Attributes:
        channels: The number of channels.
        position_count: The number of spatial positions or patch tokens; per frame, if the first layer takes frames.
        layout: `channels_first` or `channels_last`.
        prefix_tokens: The number of leading tokens that are not patches, such as the class token.
    """

    channels: int
    position_count: int
    layout: str
    prefix_tokens: int = 0


class FeatureMaps:
    """Maps each call of a trace to the `FeatureMap` of its output, or to None if the output is not a feature map.

    A shape does not identify the channel dimension, so it is inferred from the adjacent layers.

    Args:
        trace: The model's forward pass.

    Raises:
        InputError: The traced input has no batch dimension.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._cache: dict[Call, FeatureMap | None] = {}
        first_call = trace.first_weight_call or trace.calls[0]
        self._first_output_shape = first_call.output.shape if first_call.output else ()
        self._spatial_ndim = 2
        if isinstance(first_call.module, Convolution):
            self._spatial_ndim = len(first_call.module.kernel_size)
            if len(self._first_output_shape) == self._spatial_ndim + 1:
                raise InputError("`example` has no batch axis. Pass `example[None]`.")

    def __getitem__(self, call: Call) -> FeatureMap | None:
        if call not in self._cache:
            self._cache[call] = self._infer_feature_map(call)
        return self._cache[call]

    def compute_stride(self, earlier_map: FeatureMap, later_map: FeatureMap) -> float:
        """Return the factor by which the side length decreases from `earlier_map` to `later_map`."""
        return self._compute_side_ratio(earlier_map.position_count, later_map.position_count)

    def has_multiple_downsamplings(self, call: Call) -> bool:
        """Return whether `call` downsamples more than once. This is also true if the stride cannot be determined."""
        input_position_count = self._count_input_positions(call)
        output_map = self[call]
        if input_position_count is None or output_map is None:
            return True
        return self._compute_side_ratio(input_position_count, output_map.position_count) > _MAX_SINGLE_STEP_STRIDE

    def _compute_side_ratio(self, earlier_position_count: int, later_position_count: int) -> float:
        return (earlier_position_count / later_position_count) ** (1 / self._spatial_ndim)

    def _count_input_positions(self, call: Call) -> int | None:
        shape = call.input.shape if call.input else ()
        if len(shape) < 3:
            return None
        # Reuse the interpretation of the latest completed output that has the same shape.
        for earlier_call in reversed(self._trace.calls[: call.index]):
            has_same_shape = earlier_call.output and earlier_call.output.shape == shape
            if has_same_shape and not call.is_within(earlier_call) and (earlier_map := self[earlier_call]):
                return earlier_map.position_count
        output_map = self[call]
        if output_map and output_map.layout == "channels_last" and len(shape) != self._spatial_ndim + 2:
            return max(1, math.prod(shape[1:-1]))
        return max(1, math.prod(shape[2:]))

    def _infer_feature_map(self, call: Call) -> FeatureMap | None:
        shape = call.output.shape if call.output else ()
        if not 3 <= len(shape) <= 5 or 0 in shape:
            return None
        frame_count = self._count_frames(batch_size=shape[0])
        if frame_count is None:
            return None

        preceding_calls = self._trace.calls[call.end_index :: -1]  # latest first
        feeds_convolution = any(map(_is_convolution, self._trace.find_consumers(call)))
        if feeds_convolution or not _is_channels_last(call, shape, preceding_calls):
            position_count = math.prod(shape[2:]) // frame_count
            return FeatureMap(shape[1], max(1, position_count), "channels_first")
        prefix_tokens = self._count_prefix_tokens(shape[1], frame_count, preceding_calls) if len(shape) == 3 else 0
        position_count = (math.prod(shape[1:-1]) - prefix_tokens) // frame_count
        return FeatureMap(shape[-1], max(1, position_count), "channels_last", prefix_tokens)

    def _count_frames(self, batch_size: int) -> int | None:
        """Return the number of first-layer samples per sample of a tensor: 1, or the number of video frames.

        Return None if dimension 0 is not the batch, as with attention windows or sequence-first tensors.
        """
        if not self._first_output_shape or batch_size == self._first_output_shape[0]:
            return 1
        model_input = self._trace.calls[0].input
        if model_input and model_input.shape[:1] == (batch_size,) and self._first_output_shape[0] % batch_size == 0:
            return self._first_output_shape[0] // batch_size
        return None

    def _count_prefix_tokens(self, token_count: int, frame_count: int, preceding_calls: list[Call]) -> int:
        """Return the number of tokens in excess of the largest patch grid that fits."""
        grids = {call.output.shape[2:] for call in preceding_calls if call.output and _is_convolution(call)}
        grids = grids or {self._first_output_shape[1:-1]}
        patch_counts = set()
        for grid in grids:
            for stride in (1, 2, 4, 8, 16):  # patch merging may have downsampled the grid
                patch_counts.add(frame_count * math.prod(math.ceil(side / stride) for side in grid))
                patch_counts.add(frame_count * (math.prod(grid) // stride**2))
        patch_count = max((count for count in patch_counts if 1 < count <= token_count), default=token_count)
        excess_count = token_count - patch_count
        return excess_count if excess_count <= _MAX_PREFIX_TOKENS else 0


def _is_convolution(call: Call) -> bool:
    return isinstance(call.module, Convolution)


def _is_channels_last(call: Call, shape: tuple[int, ...], preceding_calls: list[Call]) -> bool:
    """Return whether the last dimension of `shape` has the width of the latest layer that determines a width."""
    if shape[1] == shape[-1]:
        # The height is never the innermost dimension in memory, so a dimension 1 with stride 1 is the channels.
        has_unit_stride = len(shape) > 3 and shape[1] > 1 and call.output is not None and call.output.strides[1] == 1
        if has_unit_stride or _is_convolutional_block_output(call):
            return False
    for preceding_call in preceding_calls:
        if preceding_call.output is None:
            continue
        module = preceding_call.module
        preceding_shape = preceding_call.output.shape
        if isinstance(module, Convolution):
            if preceding_shape[2:] == shape[2:] or module.out_channels == shape[1] != shape[-1]:
                return False
            if module.out_channels == shape[-1] != shape[1]:
                return True
        elif isinstance(module, nn.Linear | nn.LayerNorm) and preceding_shape:
            width = module.out_features if isinstance(module, nn.Linear) else module.normalized_shape[0]
            if width in (shape[1], shape[-1]):
                return width == shape[-1] == preceding_shape[-1]
        elif preceding_shape[2:] == shape[2:] and preceding_shape[1] != shape[1] and len(shape) > 3:
            return False  # `preceding_call` is one input of a concatenation along dimension 1
    return False


def _is_convolutional_block_output(call: Call) -> bool:
    """Return whether the output comes from a shape-preserving block that applies a convolution to its input."""
    for block in call.iter_subtree():
        if not (block.input and call.output and block.output == call.output):
            continue
        convolves_input = any(_is_convolution(inner) and inner.input == block.input for inner in block.iter_subtree())
        if convolves_input and block.input.shape == call.output.shape:
            return True
    return False


@dataclass(frozen=True)
class BackboneSegment:
    """A call in the backbone that downsamples at most once, with the feature map that it returns."""

    call: Call
    feature_map: FeatureMap

    @property
    def is_stage(self) -> bool:
        """Whether it has several weight layers, as opposed to one layer with its norm and activation."""
        return self.call.weight_layer_count > 1 and not isinstance(self.call.module, WEIGHT_LAYER_TYPES)


def find_backbone(trace: Trace, feature_maps: FeatureMaps) -> list[BackboneSegment]:
    """Find the backbone of a traced model.

    Args:
        trace: The model's forward pass.
        feature_maps: The feature maps of `trace`.

    Returns:
        The segments in execution order. The list is empty if the model has no weight layer.
    """
    if trace.first_weight_call is None:
        return []
    backbone: list[BackboneSegment] = []
    is_in_decoder = False  # UNet++ runs a part of its decoder after each encoder stage
    for segment in _iter_segments(trace.calls[0], trace, feature_maps):
        if backbone:
            stride = feature_maps.compute_stride(backbone[-1].feature_map, segment.feature_map)
            is_past_end = _is_upsampling_or_global_pooling(segment, stride)
            if segment.call.follows_upsampling and (is_past_end or is_in_decoder):
                is_in_decoder = True
                continue
            if is_past_end or (is_in_decoder and stride < MIN_RESAMPLING_STRIDE):
                break
        if backbone or segment.call.weight_layer_count:
            backbone.append(segment)
            is_in_decoder = False
    return _remove_head(backbone, feature_maps)


def _iter_segments(
    call: Call, trace: Trace, feature_maps: FeatureMaps, is_recursive_unet: bool = False
) -> Iterator[BackboneSegment]:
    """Split `call` into its children, recursively, until each part downsamples at most once.

    In a recursive U-Net, each level contains the next. A level downsamples and upsamples, so its stride is 1 although
    it must be split.
    """
    should_split = bool(call.children) and not isinstance(call.module, WEIGHT_LAYER_TYPES)
    if should_split and call.parent is not None:
        assert trace.first_weight_call is not None
        has_majority_of_layers = call.weight_layer_count > max(2, trace.calls[0].weight_layer_count / 2)
        returns_feature_pyramid = call.output_count > 2
        is_network = trace.first_weight_call.is_within(call) and (has_majority_of_layers or returns_feature_pyramid)
        should_split = is_network or feature_maps.has_multiple_downsamplings(call)
        if not should_split and has_majority_of_layers and call.follows_upsampling:
            is_recursive_unet = True
        is_skip_connection = len(call.children) == 1 and call.children[0].output != call.output
        if is_recursive_unet and (call.follows_upsampling or is_skip_connection):
            should_split = True

    if should_split:
        for child in call.children:
            yield from _iter_segments(child, trace, feature_maps, is_recursive_unet)
    elif call.receives_gradient and (feature_map := feature_maps[call]):
        yield BackboneSegment(call, feature_map)


def _is_upsampling_or_global_pooling(segment: BackboneSegment, stride: float) -> bool:
    if segment.feature_map.position_count == 1:
        # With a very small input, an ordinary stage can also return a 1×1 feature map.
        is_pooling_layer = not segment.is_stage and segment.call.contains_type(_GLOBAL_POOLING_TYPES)
        return is_pooling_layer or stride > _MAX_SINGLE_STEP_STRIDE
    return stride < 1 / MIN_RESAMPLING_STRIDE or isinstance(segment.call.module, _UPSAMPLING_TYPES)


def _remove_head(segments: list[BackboneSegment], feature_maps: FeatureMaps) -> list[BackboneSegment]:
    """Remove a head that keeps the backbone's resolution, such as a segmentation head or a detector's transformer."""
    if not segments:
        return segments
    # The backbone is the innermost enclosing module that has three or more stages and reaches the final resolution.
    for ancestor in segments[0].call.iter_ancestors():
        inner_segments = [segment for segment in segments if segment.call.is_within(ancestor)]
        stage_maps = {segment.feature_map for segment in inner_segments if segment.is_stage}
        remaining_stride = feature_maps.compute_stride(inner_segments[-1].feature_map, segments[-1].feature_map)
        if len(stage_maps) > 2 and remaining_stride < MIN_RESAMPLING_STRIDE:
            segments = inner_segments
            break
    # A final weight layer that more than halves the channel count computes class scores.
    while len(segments) > 1 and segments[-1].call.weight_layer_count:
        if 2 * segments[-1].feature_map.channels >= segments[-2].feature_map.channels:
            break
        segments = segments[:-1]
    return segments
