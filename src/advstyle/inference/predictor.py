"""The forward loop: runs a trained model on batches of pixels, whole or in tiles."""

import copy
import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from advstyle import console
from advstyle.data.image import Size
from advstyle.devices import DeviceContext, allow_cudnn_tf32, get_memory_format
from advstyle.errors import AdvStyleError, format_exception_message
from advstyle.models.backbones import Normalize, get_attention_modules, to_unit_range
from advstyle.models.preprocessing import Preprocessing
from advstyle.runtime import is_out_of_memory, map_ordered
from advstyle.tasks.base import Reader, Task

logger = logging.getLogger(__name__)

# Bounds on the 16-bit error of the margin between two outputs, as a fraction of the largest output. The typical error
# is 0.01. In DINOv2 it exceeds 0.04 for one image in a hundred.
_ROUNDING_ERROR = 0.04
_ROUNDING_ERROR_WITH_ATTENTION = 0.12
_CPU_BATCH_PIXELS = 2**20  # a CPU is fastest when the feature maps fit in its cache
_ACCELERATOR_BATCH_PIXELS = 2**23
_MAX_BATCH_SIZE = 512
_MIN_TILE_OVERLAP = 1 / 8
_MAX_TILES_PER_ROW = 64


class Predictor:
    """Runs a model in the context's precision, and again in float32 for samples with a low margin.

    The labels therefore match those of an exported float32 model, at nearly 16-bit speed.

    Args:
        model: The network, which takes normalized images.
        task: Decides which outputs have a low margin.
        preprocessing: The normalization and the input size.
        context: The device and the precision.
        recheck: False skips the float32 pass, for a `model` whose outputs are not the task's.
    """

    folds = True
    """Whether batch norm may be folded into the convolutions, in a copy of the model."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        preprocessing: Preprocessing,
        context: DeviceContext,
        *,
        recheck: bool = True,
    ) -> None:
        self.task = task
        self.preprocessing = preprocessing
        self.context = context
        self.network = nn.Sequential(Normalize(preprocessing), model).eval()
        self.network.to(context.device, memory_format=get_memory_format(context.device))  # type: ignore[call-overload]
        is_cpu = context.device.type == "cpu"
        self._fast_network = _fold_batch_norms(self.network, context.dtype) if self.folds and is_cpu else self.network
        self._recheck = recheck and context.dtype != torch.float32
        self._rounding_error = _ROUNDING_ERROR_WITH_ATTENTION if get_attention_modules(model) else _ROUNDING_ERROR
        batch_pixels = _CPU_BATCH_PIXELS if is_cpu else _ACCELERATOR_BATCH_PIXELS
        self.batch_size = min(_MAX_BATCH_SIZE, max(1, batch_pixels // math.prod(preprocessing.size)))

    def __call__(self, pixels: np.ndarray) -> Tensor:
        """Return the float32 outputs for uint8 `(B, H, W, 3)` pixels, on the context's device."""
        return self._forward_within_memory(pixels)

    def to_float32(self) -> "Predictor":
        """Return a predictor that shares the model and computes everything in float32."""
        predictor = copy.copy(self)
        predictor.context = replace(self.context, dtype=torch.float32)
        predictor._fast_network = self.network
        predictor._recheck = False
        return predictor

    def predict_batches[Key](self, images: Iterable[tuple[Key, np.ndarray]]) -> Iterator[tuple[list[Key], Tensor]]:
        """Yield the keys and the outputs of `(key, pixels)` pairs, holding one batch in memory at a time."""
        remaining_images = iter(images)
        while batch := list(islice(remaining_images, self.batch_size)):
            yield [key for key, _ in batch], self(np.stack([pixels for _, pixels in batch]))

    def predict_indices(self, read: Reader, indices: np.ndarray, title: str) -> Iterator[tuple[list[int], Tensor]]:
        """Yield `predict_batches` of the stored images at `indices`, with a progress bar named `title`."""
        chunk_size = 1 if self.preprocessing.scale else 16
        images = (pixels[0] for pixels in map_ordered(read, indices[:, None], chunk_size, threads=1))
        with console.track_progress(title, len(indices)) as advance:
            for batch_indices, outputs in self.predict_batches(zip(indices.tolist(), images, strict=True)):
                yield batch_indices, outputs
                advance(len(batch_indices))

    def find_low_margin_samples(self, outputs: Tensor) -> Tensor | None:
        """Return a mask of the `outputs` to recompute in float32, or None if there are none."""
        mask = self.task.find_low_margin_samples(outputs, self._rounding_error) if self._recheck else None
        return mask if mask is not None and mask.any() else None

    def _forward_within_memory(self, pixels: np.ndarray) -> Tensor:
        """Call `_forward`, and halve the batch each time that the device runs out of memory."""
        try:
            return self._forward(pixels)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        if len(pixels) == 1:
            raise AdvStyleError(
                f"Out of memory on device {self.context.device.type!r} with one image of size {pixels.shape[1:3]}."
            )
        self.batch_size = len(pixels) // 2
        return torch.cat([self._forward_within_memory(half) for half in np.array_split(pixels, 2)])

    @torch.no_grad()
    def _forward(self, pixels: np.ndarray) -> Tensor:
        images = to_unit_range(torch.from_numpy(pixels).to(self.context.device))
        with self.context.autocast():
            outputs = self._fast_network(images).float()
        mask = self.find_low_margin_samples(outputs)
        if mask is not None:
            outputs[mask] = self._run_in_float32(images[mask])
        return outputs

    def _run_in_float32(self, images: Tensor) -> Tensor:
        count = len(images)
        if images.is_cuda:  # cuDNN selects an algorithm for each new batch size, so pad to a multiple of 32
            images = images[torch.arange(count + -count % 32, device=images.device) % count]
        with allow_cudnn_tf32(False) if images.is_cuda else nullcontext():
            return self.network(images)[:count]


class TiledPredictor(Predictor):
    """Segments images of any size in overlapping tiles. Its outputs are `(B, H, W)` class indices."""

    def __call__(self, pixels: np.ndarray) -> Tensor:
        return torch.stack([self._predict_labels(image) for image in pixels])

    def predict_batches[Key](self, images: Iterable[tuple[Key, np.ndarray]]) -> Iterator[tuple[list[Key], Tensor]]:
        """Yield batches of one image, because the sizes differ."""
        return (([key], self(pixels[None])) for key, pixels in images)

    def _predict_labels(self, image: np.ndarray) -> Tensor:
        """Accumulate logits for one row of tiles at a time, weighted by the distance from each tile's border."""
        tile_height, tile_width = self.preprocessing.size
        # A very wide image is traversed by columns, which keeps the accumulator small.
        is_transposed = image.shape[1] > max(image.shape[0], _MAX_TILES_PER_ROW * tile_width)
        if is_transposed:
            image = image.swapaxes(0, 1)
            tile_height, tile_width = tile_width, tile_height

        def predict_tiles(tiles: np.ndarray) -> Tensor:
            if is_transposed:
                return self._forward_within_memory(np.ascontiguousarray(tiles.swapaxes(1, 2))).mT
            return self._forward_within_memory(tiles)

        device = self.context.device
        tops, lefts = compute_tile_starts(image.shape[:2], (tile_height, tile_width))
        y = torch.arange(1, tile_height + 1, device=device)
        x = torch.arange(1, tile_width + 1, device=device)
        weight = y.minimum(y.flip(0))[:, None] * x.minimum(x.flip(0))
        labels = torch.empty(image.shape[:2], dtype=torch.uint8)
        accumulator = torch.zeros(len(self.task.classes), tile_height, image.shape[1], device=device)
        for top, next_top in zip(tops, [*tops[1:], len(image)], strict=True):
            for batch_lefts in np.array_split(lefts, math.ceil(len(lefts) / self.batch_size)):
                tiles = np.stack([image[top : top + tile_height, left : left + tile_width] for left in batch_lefts])
                for left, logits in zip(batch_lefts, predict_tiles(tiles), strict=True):
                    accumulator[..., left : left + tile_width].addcmul_(logits, weight)
            finished_rows = next_top - top
            labels[top:next_top] = accumulator[:, :finished_rows].max(0).indices.byte()
            accumulator[:, :finished_rows] = 0
            accumulator = accumulator.roll(-finished_rows, 1)
        return labels.mT if is_transposed else labels


def create_predictor(model: nn.Module, task: Task, preprocessing: Preprocessing, context: DeviceContext) -> Predictor:
    """Return a `TiledPredictor` if `preprocessing` has a scale, and otherwise a `Predictor`."""
    predictor_class = TiledPredictor if preprocessing.scale else Predictor
    return predictor_class(model, task, preprocessing, context)


def compute_tile_starts(size: Size, tile_size: Size) -> list[list[int]]:
    """Return the top rows and the left columns of the fewest evenly spaced tiles that cover `size`."""
    starts = []
    for length, tile_length in zip(size, tile_size, strict=True):
        count = math.ceil((length - tile_length) / (tile_length * (1 - _MIN_TILE_OVERLAP))) + 1
        starts.append(np.linspace(0, length - tile_length, count).round().astype(int).tolist())
    return starts


def _fold_batch_norms(network: nn.Sequential, dtype: torch.dtype) -> nn.Module:
    """Return a copy with each batch norm folded into the preceding convolution, and those weights cast to `dtype`."""
    from torch.fx.experimental.optimization import fuse

    normalize, model = network
    if not any(type(module) is nn.BatchNorm2d for module in model.modules()):
        return network
    try:
        folded = fuse(model)
    except Exception as error:  # symbolic tracing raises many types on a model that branches on its input
        logger.debug(f"Batch norm is not folded, because tracing failed: {format_exception_message(error)}")
        return network
    for module in folded.modules():
        if type(module) is nn.Conv2d:
            module.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return nn.Sequential(normalize, folded).eval()
