"""Batched image augmentation on the training device, with independent random parameters for each image.

Images are `(B, 3, H, W)` floats from 0 to 1. Nothing here branches on a value or copies from the host,
so a step can be recorded as a CUDA graph.
"""

from advstyle.augment.pipelines import AUGMENTS

__all__ = ["AUGMENTS"]
