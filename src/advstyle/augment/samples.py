"""Locate the images in a nested sample or batch, and leave its labels, boxes and masks unchanged."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advstyle.errors import InputError

_IMAGE_KEYS = ("image", "img", "pixel_values", "images")
#: An array with at most this many distinct values, among `_INSPECTED_VALUE_COUNT` of them, can be a label mask.
_MAX_MASK_VALUE_COUNT = 32
_INSPECTED_VALUE_COUNT = 4096


def map_images(transform: Callable[[Any], Any], inputs: Any, *, can_be_pair: bool = True) -> Any:
    """Apply `transform` to every image in `inputs`.

    Args:
        transform: A function of one image, or of one tensor or array that is a batch of images.
        inputs: An image, or any nesting of lists, tuples and mappings.
        can_be_pair: Whether `inputs` can be an `(input, target)` pair. False if its target is stored elsewhere.

    Returns:
        Containers of the same types, with the transformed images.

    Raises:
        InputError: A mapping has no image key.
    """
    if isinstance(inputs, Mapping):
        return _map_mapping(transform, inputs)
    if not isinstance(inputs, tuple | list):
        return transform(inputs)
    if not inputs:
        return inputs

    first_item, *other_items = inputs
    is_batch = all(_has_same_format(first_item, item) for item in other_items)
    if is_batch and not (can_be_pair and _is_input_target_pair(inputs)):
        items = [map_images(transform, first_item)]
        items += [item if _is_mask(item, first_item) else map_images(transform, item) for item in other_items]
    else:
        items = [map_images(transform, first_item, can_be_pair=False)]
        items += [transform(item) if is_torchvision_image(item) else item for item in other_items]
    is_named_tuple = hasattr(inputs, "_fields")
    return type(inputs)(*items) if is_named_tuple else type(inputs)(items)


def is_torchvision_image(value: Any) -> bool:
    """Return whether `value` is a `tv_tensors.Image` or `tv_tensors.Video`, without importing torchvision."""
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    return tv_tensors is not None and isinstance(value, tv_tensors.Image | tv_tensors.Video)


def _map_mapping(transform: Callable[[Any], Any], sample: Mapping[Any, Any]) -> Any:
    image_key = _find_image_key(sample)
    if image_key is None:
        raise InputError(f"Expected an image under one of the keys {list(_IMAGE_KEYS)}, but got {list(sample)}.")
    result: Any = copy.copy(sample) if hasattr(sample, "__setitem__") else dict(sample)
    for key, value in sample.items():
        if key == image_key or is_torchvision_image(value):
            result[key] = map_images(transform, value, can_be_pair=False)
    return result


def _find_image_key(sample: Mapping[Any, Any]) -> Any:
    keys = [key for key in _IMAGE_KEYS if key in sample]
    keys += [key for key, value in sample.items() if is_torchvision_image(value)]
    return keys[0] if keys else None


def _get_first_leaf(inputs: Any) -> Any:
    """Return the value at the position of the first image, or None if there is no such position."""
    if isinstance(inputs, Mapping):
        return _get_first_leaf(inputs.get(_find_image_key(inputs)))
    if isinstance(inputs, tuple | list):
        return _get_first_leaf(inputs[0]) if inputs else None
    return inputs


def _is_pillow_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def _get_shape(image: Any) -> tuple[int, ...]:
    return tuple(image.size if _is_pillow_image(image) else image.shape)


def _has_same_format(reference: Any, candidate: Any) -> bool:
    """Return whether both hold images of one type, dtype and channel count. Their sizes may differ."""
    if _is_pillow_image(reference) and _is_pillow_image(candidate):
        # A mask has the size of its image, so a different size indicates a separate image in any mode.
        return reference.mode == candidate.mode or reference.size != candidate.size
    if type(reference) is not type(candidate):
        return False
    if isinstance(reference, Mapping | tuple | list):
        return _has_same_format(_get_first_leaf(reference), _get_first_leaf(candidate))
    if not isinstance(reference, Tensor | np.ndarray):
        return False
    if reference.dtype != candidate.dtype or reference.ndim != candidate.ndim:
        return False
    channel_axis = -3 if isinstance(reference, Tensor) else -1
    return reference.ndim < 3 or reference.shape[channel_axis] == candidate.shape[channel_axis]


def _is_input_target_pair(items: Sequence[Any]) -> bool:
    """Return whether two images of one shape are a dataset's tuple, or a data loader's list of two batches."""
    if len(items) != 2 or isinstance(items[0], Mapping | tuple | list):
        return False
    shape = _get_shape(items[0])
    return shape == _get_shape(items[1]) and (isinstance(items, tuple) or len(shape) == 4)


def _is_mask(candidate: Any, reference: Any) -> bool:
    """Return whether `candidate`, which has the format of `reference`, holds label masks instead of images."""
    candidate_image = _get_first_leaf(candidate)
    reference_image = _get_first_leaf(reference)
    if isinstance(candidate, Mapping) or is_torchvision_image(candidate_image):
        return False
    if _get_shape(candidate_image) != _get_shape(reference_image):
        return False
    return _count_distinct_values(candidate_image) <= _MAX_MASK_VALUE_COUNT < _count_distinct_values(reference_image)


def _count_distinct_values(image: Any) -> int:
    values = image if isinstance(image, Tensor) else torch.from_numpy(np.array(image))
    values = values.flatten()
    stride = max(1, len(values) // _INSPECTED_VALUE_COUNT) | 1  # odd, so that it does not align with the rows
    return len(values[::stride].unique())
