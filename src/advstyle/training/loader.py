"""Loads training batches onto the device. The training set stays in GPU memory if it fits, and is streamed if not."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advstyle.data.samplers import count_steps_per_epoch, get_domain_labels, get_sampler
from advstyle.data.store import open_resized
from advstyle.data_pipeline import PreparedDataset
from advstyle.devices import DeviceContext
from advstyle.runtime import map_ordered
from advstyle.tasks.base import Cropper, Reader, Task

MAX_GPU_MEMORY_FRACTION = 0.2  # of the free memory, for the training set
_UPLOAD_CHUNK_SIZE = 256  # images


class LoadedBatch(NamedTuple):
    """A batch before augmentation. `pixels` is uint8, of shape `(B, H, W, 3)`."""

    pixels: Tensor
    targets: Tensor
    domains: Tensor


type BatchStream = Generator[LoadedBatch, None, None]


class BatchLoader:
    """Produces this process's training batches. A batch depends only on the seed and the step, so a run can resume.

    Attributes:
        read_images: Reads any image of the data set by index, at the resolution of training.
    """

    read_images: Reader

    def __init__(self, dataset: PreparedDataset, task: Task, context: DeviceContext) -> None:
        self._catalog = dataset.catalog
        self._train_indices = dataset.split.train
        self._settings = task.settings
        self._context = context
        self._task = task
        self._resized = open_resized(dataset.catalog, dataset.store, task.resize) if task.resize.scale else None
        self.read_images = dataset.store.read if self._resized is None else self._resized.read

    def iter_batches(self, first_step: int) -> BatchStream:
        """Return an infinite stream of batches that starts at `first_step`."""
        if self._resized is None:
            return self._iter_images(self._task.make_target_reader(self._catalog), first_step)
        return self._iter_crops(self._task.make_cropper(self._catalog, self._resized), first_step)

    def _iter_crops(self, crop_images: Cropper, first_step: int) -> BatchStream:
        """Yield batches of random crops, from images of different sizes."""
        domains = get_domain_labels(self._catalog, self._settings.sampler)

        def read_batch(item: tuple[int, np.ndarray]) -> list[np.ndarray]:
            step, positions = item
            indices = self._train_indices[positions]
            rng = np.random.default_rng([self._settings.seed, step, self._context.rank, 1])
            return [*crop_images(indices, rng), domains[indices]]

        batch_positions = itertools.chain.from_iterable(self._iter_epochs(first_step))
        yield from _prefetch_batches(read_batch, enumerate(batch_positions, first_step), self._context.device)

    def _iter_images(self, read_targets: Reader, first_step: int) -> BatchStream:
        """Yield batches of uncropped images."""
        device = self._context.device
        image_count = len(self._train_indices)
        epochs = self._iter_epochs(first_step)
        domains = get_domain_labels(self._catalog, self._settings.sampler)

        def read_batch(positions: np.ndarray) -> list[np.ndarray]:
            indices = self._train_indices[positions]
            return [self.read_images(indices), read_targets(indices), domains[indices]]

        total_bytes = image_count * sum(array.nbytes for array in read_batch(np.arange(1)))
        if device.type != "cuda" or total_bytes > MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
            yield from _prefetch_batches(read_batch, itertools.chain.from_iterable(epochs), device)
            return

        chunks = np.split(np.arange(image_count), range(_UPLOAD_CHUNK_SIZE, image_count, _UPLOAD_CHUNK_SIZE))
        uploaded_chunks = _prefetch_batches(read_batch, chunks, device)
        device_tensors = [torch.cat(tensors) for tensors in zip(*uploaded_chunks, strict=True)]
        for epoch in epochs:
            for positions in _to_device(epoch, device):
                yield LoadedBatch(*(tensor[positions] for tensor in device_tensors))

    def _iter_epochs(self, first_step: int) -> Iterator[np.ndarray]:
        """Yield, per epoch, this process's positions in the training set, of shape `(steps, local batch size)`."""
        settings = self._settings
        sample_epoch = get_sampler(settings.sampler)
        steps_per_epoch = count_steps_per_epoch(len(self._train_indices), settings.batch_size)
        first_epoch, skipped_steps = divmod(first_step, steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            rng = np.random.default_rng([settings.seed, epoch])
            positions = sample_epoch(self._catalog, self._train_indices, settings.batch_size, rng)
            yield np.ascontiguousarray(positions[skipped_steps:, self._context.rank :: self._context.world_size])
            skipped_steps = 0


def _prefetch_batches[T](
    read_batch: Callable[[T], Sequence[np.ndarray]], items: Iterable[T], device: torch.device
) -> Iterator[LoadedBatch]:
    for arrays in map_ordered(read_batch, items, chunk=1, threads=2):
        yield LoadedBatch(*(_to_device(array, device) for array in arrays))


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
