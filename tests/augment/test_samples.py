"""Which items of a container `StyleAugment` changes."""

from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_structure
from torchvision import tv_tensors

from advstyle import InputError, StyleAugment

Sample = namedtuple("Sample", "image label")


def make_image(height=16, channels=3):
    return torch.rand(channels, height, 16)


def make_array(height=16):
    return torch.randint(256, (height, 16, 3), dtype=torch.uint8).numpy()


def make_mask(channels=1):
    return make_image(channels=channels).round()


def make_target():
    return {"boxes": torch.rand(3, 4)}


CONTAINERS = {
    "list_of_different_sizes": (lambda: [make_image(16), make_image(20), make_image(24)], [1, 1, 1]),
    "list_of_two": (lambda: [make_image(), make_image()], [1, 1]),
    "tuple_of_three": (lambda: (make_image(), make_image(), make_image()), [1, 1, 1]),
    "grayscale_list": (lambda: [make_image(channels=1), make_image(channels=1)], [1, 1]),
    "array_list": (lambda: [make_array(), make_array(20)], [1, 1]),
    "pillow_list": (lambda: [Image.fromarray(make_array()), Image.fromarray(make_array(20)).convert("L")], [1, 1]),
    "detection_batch": (lambda: ((make_image(), make_image()), (make_target(), make_target())), [1, 1, 0, 0]),
    "list_of_tuples": (lambda: [(make_image(), make_mask()), (make_image(), make_mask())], [1, 0, 1, 0]),
    "list_of_dicts": (lambda: [{"image": make_image(), "mask": make_mask(3)} for _ in range(2)], [1, 0, 1, 0]),
    "dict_of_list": (lambda: {"images": [make_image(), make_image()], "label": 1}, [1, 1, 0]),
    "named_tuple": (lambda: Sample(make_image(), 1), [1, 0]),
    "image_and_mask": (lambda: [make_image(), make_mask()], [1, 0]),
    "grayscale_image_and_mask": (lambda: [make_image(channels=1), make_mask()], [1, 0]),
    "image_and_color_mask": (lambda: [make_image(), make_mask(3)], [1, 0]),
    "images_and_masks": (lambda: ([make_image(), make_image()], [make_mask(3), make_mask(3)]), [1, 1, 0, 0]),
    "input_and_target": (lambda: (make_image(), make_image()), [1, 0]),
    "collated_input_and_target": (lambda: [make_image()[None], make_image()[None]], [1, 0]),
    "torchvision_types": (
        lambda: (tv_tensors.Image(make_image()), tv_tensors.Mask(make_mask()), tv_tensors.Image(make_image())),
        [1, 0, 1],
    ),
    "empty": (list, []),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_images_change_and_targets_do_not(name):
    make_inputs, expected = CONTAINERS[name]
    inputs = make_inputs()
    outputs = StyleAugment(1, "tone")(inputs)
    assert tree_structure(outputs) == tree_structure(inputs)
    pairs = list(zip(tree_leaves(inputs), tree_leaves(outputs), strict=True))
    assert [not np.array_equal(before, after) for before, after in pairs] == expected
    assert all(type(before) is type(after) for before, after in pairs)


def test_first_argument_can_be_a_tuple_of_two_images():
    images = (make_image(), make_image())
    targets = (make_target(), make_target())
    augmented, returned_targets = StyleAugment(1, "tone")(images, targets)
    assert not any(map(torch.equal, images, augmented))
    assert returned_targets is targets


def test_mapping_keeps_its_type_and_is_not_modified():
    image = make_image()
    sample = UserDict(pixel_values=image)
    augmented = StyleAugment(1, "tone")(sample)
    assert isinstance(augmented, UserDict)
    assert sample["pixel_values"] is image
    assert not torch.equal(augmented["pixel_values"], image)


def test_mapping_without_image_key_raises():
    with pytest.raises(InputError, match=r"but got \['photo'\]"):
        StyleAugment()({"photo": make_image()})


def test_indices_are_copied_synchronously_to_devices_other_than_cuda():
    non_blocking_flags = []

    class CopyRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if function is torch.Tensor.to:
                non_blocking_flags.append(kwargs.get("non_blocking", False))
            return function(*args, **kwargs)

    with CopyRecorder():
        StyleAugment(1, "tone")(make_image())
    assert non_blocking_flags == [False]
