"""Per-image activations of a network's inner layers, recorded by hooks during a forward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advstyle.devices import DeviceContext
from advstyle.inference.loading import LoadedRun
from advstyle.inference.predictor import Predictor
from advstyle.models.backbones import to_unit_range
from advstyle.models.preprocessing import Preprocessing
from advstyle.tasks.base import Task
from advstyle.tasks.classification import Classification

Layer = nn.Linear | nn.Conv2d
Activations = dict[str, Tensor]
"""Tensors with one row per image.

- `style`: the channel means and standard deviations of a few early layers.
- `content`: the input of the head.
- `mean`, `square` (optional): the first two moments of every batch norm's input, concatenated.
"""

_STYLE_DEPTHS = (0, 0.1, 0.25, 0.5)  # as fractions of the layer count


def get_leaf_layers(module: nn.Module) -> list[Layer]:
    """Return the `Linear` and `Conv2d` layers of `module`, in registration order."""
    return [layer for layer in module.modules() if isinstance(layer, Layer)]


def get_batch_norms(model: nn.Module) -> list[Any]:
    """Return the batch norm layers that track running statistics."""
    norms = (module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
    return [norm for norm in norms if norm.running_mean is not None]


def compute_channel_moments(values: Tensor, channels_last: bool, image_count: int) -> tuple[Tensor, Tensor]:
    """Return the mean and the mean square of `values`, each of shape `(image_count, channels)`."""
    values = values if channels_last else values.movedim(1, -1)
    values = values.reshape(image_count, -1, values.shape[-1]).float()
    return values.mean(1), values.square().mean(1)


def record_activations(
    model: nn.Module, heads: Sequence[Layer], image_count: int, forward: Callable[[], object], moments: bool = False
) -> Activations:
    """Record the activations of one batch.

    Args:
        model: The network to hook.
        heads: The layers whose input is `content`. If empty, the last layer to be called is used.
        image_count: The batch size.
        forward: Passes the batch through `model`.
        moments: Whether to record the moments of the batch norms' inputs.

    Returns:
        The activations, on the CPU.
    """
    layers = get_leaf_layers(model)
    norms = get_batch_norms(model) if moments else []
    style_layers = {layers[int(depth * len(layers))] for depth in _STYLE_DEPTHS}
    head_keys: Sequence[nn.Module] = heads if heads else (model,)
    styles: dict[nn.Module, Tensor] = {}
    head_inputs: dict[nn.Module, tuple[Tensor, bool]] = {}
    norm_moments: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def record_layer(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if len(output) % image_count:  # no batch dimension, as in a table of position biases
            return
        channels_last = isinstance(layer, nn.Linear)
        if layer in style_layers:
            mean, mean_square = compute_channel_moments(output, channels_last, image_count)
            std = (mean_square - mean.square()).clamp(min=0).sqrt()
            styles[layer] = torch.cat([mean, std], 1)
        if layer in heads or not heads:
            head_inputs[layer if heads else model] = (inputs[0], channels_last)

    def record_norm(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        norm_moments[norm] = compute_channel_moments(inputs[0], False, image_count)

    with ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record_layer))
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(record_norm))
        forward()
        content = torch.cat([compute_channel_moments(*head_inputs[key], image_count)[0] for key in head_keys], 1)

    activations = {"content": content, "style": torch.cat(list(styles.values()) or [content], 1)}
    if norms:
        for norm in set(norms) - norm_moments.keys():  # not called, as in an auxiliary branch
            zeros = content.new_zeros(image_count, norm.num_features)
            norm_moments[norm] = (zeros, zeros)
        activations["mean"] = torch.cat([norm_moments[norm][0] for norm in norms], 1)
        activations["square"] = torch.cat([norm_moments[norm][1] for norm in norms], 1)
    return {name: rows.cpu() for name, rows in activations.items()}


def concatenate_activations(batches: Iterable[Activations]) -> Activations:
    """Concatenate one or more `batches` along the image dimension."""
    batch_list = list(batches)
    return {name: torch.cat([batch[name] for batch in batch_list]) for name in batch_list[0]}


class ActivationExtractor(Predictor):
    """A predictor that returns `Activations` instead of the model's outputs, for one view of each whole image.

    Attributes:
        model: The network.
        heads: Its classification layers. Empty unless the task is classification.
    """

    folds = False

    def __init__(
        self, model: nn.Module, task: Task, preprocessing: Preprocessing, context: DeviceContext, moments: bool = False
    ) -> None:
        super().__init__(model, task, replace(preprocessing, scale=None), context)
        self.model = model
        self.heads = get_leaf_layers(task.get_head(model)) if isinstance(task, Classification) else []
        self._records_moments = moments and bool(self.heads)
        self._column_counts: dict[str, int] = {}

    def extract_activations[Key](
        self, images: Iterable[tuple[Key, np.ndarray]]
    ) -> Iterator[tuple[list[Key], Activations]]:
        """Batch the `(key, pixels)` pairs of `images`, and yield the keys and the activations of each batch."""
        for keys, rows in self.predict_batches(images):
            tensors = rows.split(list(self._column_counts.values()), 1)
            yield keys, dict(zip(self._column_counts, tensors, strict=True))

    def _forward(self, pixels: np.ndarray) -> Tensor:
        images = to_unit_range(torch.from_numpy(pixels).to(self.context.device))
        with self.context.autocast():
            activations = record_activations(
                self.model, self.heads, len(pixels), lambda: self.network(images), self._records_moments
            )
        self._column_counts = {name: rows.shape[1] for name, rows in activations.items()}
        return torch.cat(list(activations.values()), 1)


def create_extractor(run: LoadedRun, moments: bool = False) -> ActivationExtractor:
    """Create an extractor for the model of `run`. `moments` is as for `record_activations`."""
    return ActivationExtractor(run.model, run.task, run.preprocessing, run.context, moments)
