"""The adaptation algorithm: check that the images suffice, align the batch norms, and correct the head."""

import hashlib
import heapq
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advstyle.adaptation.activations import (
    Activations,
    Layer,
    compute_channel_moments,
    concatenate_activations,
    get_batch_norms,
    get_leaf_layers,
    record_activations,
)
from advstyle.adaptation.drift import compare_activations
from advstyle.adaptation.head import UNLABELED, Mixture, fit_head, fit_mixture, predict_out_of_fold, update_heads
from advstyle.adaptation.statistics import (
    MIN_SOURCE_COUNT,
    Statistics,
    compute_class_cosines,
    compute_class_statistics,
    compute_separation,
    fit_statistics,
    get_head_parameters,
    make_uniform_weights,
)
from advstyle.errors import InputError, RefusedError

_MIN_IMAGE_COUNT = 16
_MIN_IMAGES_PER_CLASS = 3
_DUPLICATE_GAP_RATIO = 0.3  # of the median nearest-neighbor distance in the source
# Fractions of the source's class separation. Under a real shift, a single class can reach about 0.5.
_MIN_SEPARATION = 0.55
_SEPARATION_MARGIN = 0.02
# Unless the images form clusters, their separation must be this multiple of that of one class. It is higher for two
# classes, where any variation along the single class direction counts as separation.
_SEPARATION_RATIO = 1.3
_BINARY_SEPARATION_RATIO = 1.5
_CHUNK_SIZE = 256  # rows of the pairwise distances in memory at a time
_REFUSAL_ADVICE = (
    "Pass a few images of each class as `labelled`, or set `balanced=True` if the classes are about equally frequent."
)

logger = logging.getLogger(__name__)

_BATCH_SIZE = 32


class AdaptationResult(NamedTuple):
    """The result of `adapt_model`."""

    indices: Tensor  # of the images that the model was fitted on; empty if it is unchanged
    activations: Activations  # of those images, in the adapted model
    logit_moments: tuple[Tensor, Tensor] | None = None
    out_of_fold_logits: Tensor | None = None  # of the labeled images, in their order


class _BatchNormAligner:
    """A forward pre-hook that updates one batch norm, so later layers receive aligned inputs in the same pass."""

    def __init__(self, norm: Any, source_mean: Tensor, source_mean_square: Tensor) -> None:
        self._source_moments = torch.stack([source_mean, source_mean_square]).to(norm.running_mean.device)
        self._moment_sums = torch.zeros_like(self._source_moments)
        self._image_count = 0
        self._original_mean = norm.running_mean.clone()
        self._original_variance = norm.running_var.clone()

    def __call__(self, norm: Any, inputs: tuple[Tensor, ...]) -> None:
        batch = inputs[0]
        self._moment_sums = self._moment_sums + torch.stack(compute_channel_moments(batch, False, len(batch))).sum(1)
        self._image_count += len(batch)
        source_mean, source_mean_square = self._source_moments
        target_mean, target_mean_square = self._moment_sums / self._image_count
        source_variance = (source_mean_square - source_mean.square()).clamp(min=0) + norm.eps
        target_variance = (target_mean_square - target_mean.square()).clamp(min=0) + norm.eps
        std_ratio = (target_variance / source_variance).sqrt()
        variance = (self._original_variance + norm.eps) * target_variance / source_variance - norm.eps
        norm.running_mean.copy_(target_mean + (self._original_mean - source_mean) * std_ratio)
        norm.running_var.copy_(variance.clamp(min=0))


def get_max_image_count(class_count: int) -> int:
    """Return the number of images beyond which adaptation gains no accuracy."""
    return max(512, 8 * class_count)


def sample_by_hash[Item](hashed_items: Iterable[tuple[bytes, Item]], max_count: int) -> list[Item]:
    """Return the items with the `max_count` lowest distinct hashes, in hash order, whatever the input order."""
    heap: list[int] = []  # of negated hashes, so that the highest hash is popped
    items: dict[int, Item] = {}
    for digest, item in hashed_items:
        key = -int.from_bytes(digest)
        if key not in items:
            items[key] = item
            heapq.heappush(heap, key)
            if len(heap) > max_count:
                del items[heapq.heappop(heap)]
    return [items[key] for key in sorted(items, reverse=True)]


def adapt_model(
    model: nn.Module,
    heads: Sequence[Layer],
    statistics: Statistics,
    compute_activations: Callable[[Tensor], Activations],
    labels: Tensor,
    balanced: bool = False,
) -> AdaptationResult:
    """Adapt `model` in place to target images. It is unchanged if they show no distribution shift.

    Args:
        model: A classifier in eval mode.
        heads: Its classification layers.
        statistics: Its source statistics.
        compute_activations: Passes the images at the specified indices through `model`.
        labels: A class or `UNLABELED` for each image.
        balanced: Assume that the classes are equally frequent.

    Returns:
        The images that were used, and the adapted model's outputs on them.

    Raises:
        RefusedError: If the images are too few, or may be nearly all of one class. `model` is unchanged.
    """
    indices = torch.arange(len(labels))
    weight, bias = get_head_parameters(heads)
    is_labeled = labels >= 0
    has_labels = bool(is_labeled.any())
    if not has_labels:
        _require_enough_images(len(labels), len(bias))
    activations = compute_activations(indices)
    if not compare_activations(statistics, [activations]).shifted:
        return AdaptationResult(indices[:0], {})

    # Aligning only the first batch norm removes much of the style shift before the class mix is checked.
    evidence_features = activations["content"]
    if get_batch_norms(model):
        with preserve_running_statistics(model), align_batch_norms(model, statistics, max_count=1):
            evidence_features = compute_activations(indices)["content"]
    if not (has_labels or balanced):
        return _fit_unknown_mix(
            model, heads, statistics, lambda: compute_activations(indices), activations, evidence_features
        )

    unlabeled_features = evidence_features[~is_labeled]
    try:
        _require_enough_images(count_distinct_images(unlabeled_features, statistics), len(bias))
        if not balanced:
            _require_several_classes(unlabeled_features, weight, bias, statistics)
    except RefusedError:
        if not has_labels:
            raise
        # Use only the labeled images. The caller sees this in the result's `indices`.
        indices = indices[is_labeled]
        activations = {name: rows[is_labeled] for name, rows in activations.items()}
        balanced = False

    if get_batch_norms(model):
        with align_batch_norms(model, statistics):
            activations = compute_activations(indices)
    features = activations["content"]
    labels = labels[indices]
    out_of_fold_logits = predict_out_of_fold(weight, bias, features, labels, balanced) if has_labels else None
    logit_moments = fit_head(heads, features, labels, balanced)
    return AdaptationResult(indices, activations, logit_moments, out_of_fold_logits)


def _fit_unknown_mix(
    model: nn.Module,
    heads: Sequence[Layer],
    statistics: Statistics,
    compute_activations: Callable[[], Activations],
    activations: Activations,
    evidence_features: Tensor,
) -> AdaptationResult:
    """Adapt without labels and without an assumption on the class mix, or raise `RefusedError`.

    `activations` are those of the unadapted model. Aligning batch norm treats a missing class as a style shift, so
    it is used only if all classes are then present and the images match the source's classes better.
    """
    weight, bias = get_head_parameters(heads)
    _require_enough_images(count_distinct_images(evidence_features, statistics), len(bias))
    _require_several_classes(evidence_features, weight, bias, statistics)
    logits = activations["content"] @ weight + bias
    unadapted_features = activations["content"]
    predictions_before = logits.argmax(1)
    mixture = fit_mixture(logits, statistics)
    aligned_buffers: list[tuple[Tensor, Tensor]] = []
    if get_batch_norms(model):
        with preserve_running_statistics(model), align_batch_norms(model, statistics):
            aligned_activations = compute_activations()
            buffers = _save_norm_buffers(model)
        aligned_logits = aligned_activations["content"] @ weight + bias
        aligned_mixture = fit_mixture(aligned_logits, statistics)
        correlation = mixture.compute_correlation(mixture.posteriors.argmax(1))
        aligned_correlation = aligned_mixture.compute_correlation(aligned_mixture.posteriors.argmax(1))
        if aligned_mixture.has_all_classes and aligned_correlation > correlation:
            activations = aligned_activations
            logits = aligned_logits
            mixture = aligned_mixture
            aligned_buffers = buffers
    if not mixture.is_clustered:
        _require_several_classes(evidence_features, weight, bias, statistics, strict=True)
        # Alignment can stretch the noise of one class along the class directions, so test without it as well.
        _require_several_classes(unadapted_features, weight, bias, statistics)
    _require_gain(mixture, predictions_before, (logits + mixture.correction).argmax(1))
    _load_norm_buffers(aligned_buffers)
    update_heads(heads, activations["content"], torch.zeros_like(weight), mixture.correction)
    moments = mixture.scale * statistics["logits.mean"], mixture.scale * statistics["logits.spread"]
    return AdaptationResult(torch.arange(len(logits)), activations, moments)


def count_distinct_images(features: Tensor, statistics: Statistics) -> float:
    """Count the rows of `features`, with each group of near-duplicates counted once."""
    features = features - features.mean(0)  # `cdist` loses precision far from the origin
    count = 0.0
    for start in range(0, len(features), _CHUNK_SIZE):
        pair_distances = torch.cdist(features[start : start + _CHUNK_SIZE], features)
        pair_distances.diagonal(start).zero_()
        duplicate_counts = (pair_distances <= _DUPLICATE_GAP_RATIO * statistics["gap"]).sum(1)
        count += (1 / duplicate_counts).sum().item()
    return count


def _require_enough_images(image_count: float, class_count: int) -> None:
    min_count = max(_MIN_IMAGE_COUNT, _MIN_IMAGES_PER_CLASS * class_count)
    if round(image_count) < min_count:
        raise RefusedError(
            f"Too few images to adapt to: {image_count:.0f} are distinct, and {class_count} classes need at least "
            f"{min_count}. Add more images of the target domain."
        )


def _require_several_classes(
    features: Tensor, weight: Tensor, bias: Tensor, statistics: Statistics, strict: bool = False
) -> None:
    """Raise `RefusedError` if one class could explain `features`. `strict` requires a wider margin.

    The mean of `features` cannot distinguish a single class from a style shift towards that class. The test
    therefore uses their variation along the class directions.
    """
    source_separation = statistics["separation"].clamp(min=1e-6)
    class_separations = statistics["separation.alone"]
    dominant_class = (features.mean(0) @ weight + bias).argmax()
    candidates = torch.stack([class_separations.nanmean(), class_separations[dominant_class]])
    single_class_level = float(candidates.nan_to_num().max() / source_separation)

    cosines = compute_class_cosines(features, weight, make_uniform_weights(len(features)))
    standard_error = cosines.amax(1).std() / count_distinct_images(features, statistics) ** 0.5
    observed = (compute_separation(features, weight) - standard_error) / source_separation
    required = max(_MIN_SEPARATION, single_class_level + _SEPARATION_MARGIN)
    if strict:
        ratio = _BINARY_SEPARATION_RATIO if len(bias) == 2 else _SEPARATION_RATIO
        required = max(required, single_class_level * ratio)
    if not observed >= required:  # NaN also fails
        raise RefusedError(
            f"These images may be nearly all of one class: they show {observed.clamp(min=0):.0%} of the source's "
            f"separation between classes, and {required:.0%} is required to rule that out. Adapting to one class "
            f"would lower its recall. Add images of the other classes. {_REFUSAL_ADVICE}"
        )


def _require_gain(mixture: Mixture, before: Tensor, after: Tensor) -> None:
    """Raise `RefusedError` unless the predictions `after` fit `mixture` better than the predictions `before`."""
    has_higher_accuracy = mixture.estimate_accuracy(after) > mixture.estimate_accuracy(before)
    has_higher_correlation = mixture.compute_correlation(after) > mixture.compute_correlation(before)
    if not (has_higher_accuracy and has_higher_correlation):
        raise RefusedError(
            "Adapting to these images is not expected to raise the accuracy: the current predictions fit their "
            f"estimated class mix at least as well. Keep the current model. {_REFUSAL_ADVICE}"
        )


@contextmanager
def align_batch_norms(model: nn.Module, statistics: Statistics, max_count: int | None = None) -> Iterator[None]:
    """Within the block, each forward pass aligns the running statistics to all images passed so far.

    This follows AdaBN (Li et al., "Revisiting Batch Normalization for Practical Domain Adaptation", 2016), but applies
    the change from source to target instead of replacing the statistics. The running statistics were accumulated
    under augmentation, which the weights depend on, and source images then leave them unchanged.

    Args:
        model: A network in eval mode, with at least one batch norm.
        statistics: Its source statistics.
        max_count: Align only this many batch norms, from the first. By default, all.
    """
    norms = get_batch_norms(model)
    widths = [norm.num_features for norm in norms]
    means = statistics["norm.mean"].split(widths)
    mean_squares = statistics["norm.square"].split(widths)
    with ExitStack() as hooks:
        for norm, mean, mean_square in zip(norms[:max_count], means, mean_squares, strict=False):
            hooks.enter_context(norm.register_forward_pre_hook(_BatchNormAligner(norm, mean, mean_square)))
        yield


@contextmanager
def preserve_running_statistics(model: nn.Module) -> Iterator[None]:
    """Restore the buffers of the batch norms of `model` when the block exits."""
    saved_buffers = _save_norm_buffers(model)
    try:
        yield
    finally:
        _load_norm_buffers(saved_buffers)


def _save_norm_buffers(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    return [(buffer, buffer.clone()) for norm in get_batch_norms(model) for buffer in norm.buffers(recurse=False)]


def _load_norm_buffers(saved_buffers: list[tuple[Tensor, Tensor]]) -> None:
    for buffer, saved_value in saved_buffers:
        buffer.copy_(saved_value)


def align[Model: nn.Module](
    model: Model, source: Iterable[Any], target: Iterable[Any], *, balanced: bool = False
) -> Model:
    """Adapt a classifier, in place, to unlabelled images of a target domain.

    Only the running statistics of the batch norms and the parameters of the last layer change.

    Args:
        model: A classifier whose last layer is a `Linear` or a 1×1 `Conv2d`.
        source: Batches of training data without augmentation: tensors, `(images, labels)` pairs, or dictionaries
            with `pixel_values` and `labels`. Missing labels are replaced by the model's predictions.
        target: Batches of the target domain, with the same preprocessing. Their labels are never read.
        balanced: Assume that the classes are about equally frequent in `target`, instead of testing the images.

    Returns:
        `model`. It is unchanged if `target` shows no distribution shift.

    Raises:
        InputError: If `model` is not such a classifier, or a batch is malformed.
        RefusedError: If the target images are too few, or may be nearly all of one class. `model` is unchanged.
    """
    if not (isinstance(model, nn.Module) and get_leaf_layers(model)):
        raise InputError("`model` must be a torch.nn.Module that ends in a Linear or Conv2d layer.")
    with ExitStack() as training_modes, torch.no_grad():
        for module in model.modules():
            training_modes.callback(setattr, module, "training", module.training)
        model.eval()

        source_images, source_labels = _sample_images(source, get_max_image_count(0), "source")
        if len(source_images) < MIN_SOURCE_COUNT:
            raise InputError(
                f"`source` must have at least {MIN_SOURCE_COUNT} distinct images, but has {len(source_images)}."
            )
        heads = _find_heads(model, source_images[:2])
        statistics = _measure_source_batches(model, heads, source_images, source_labels)
        del source_images

        class_count = len(statistics["logits.mean"])
        images, labels = _sample_images(target, get_max_image_count(class_count), "target")
        result = adapt_model(
            model, heads, statistics, lambda indices: _record_batches(model, heads, images[indices]), labels, balanced
        )
    if not len(result.indices):
        logger.info("`target` shows no distribution shift from `source`, so the model is unchanged.")
    return model


def _call_model(model: nn.Module, images: Tensor) -> Any:
    """Call `model` on `images`, converted to its device and dtype."""
    return model(images.to(get_leaf_layers(model)[0].weight))


def _record_batches(model: nn.Module, heads: list[Layer], images: Tensor, moments: bool = False) -> Activations:
    batches = images.tensor_split(math.ceil(len(images) / _BATCH_SIZE))
    return concatenate_activations(
        record_activations(model, heads, len(batch), partial(_call_model, model, batch), moments) for batch in batches
    )


def _measure_source_batches(model: nn.Module, heads: list[Layer], images: Tensor, labels: Tensor) -> Statistics:
    activations = _record_batches(model, heads, images, moments=True)
    weight, bias = get_head_parameters(heads)
    if labels.max() >= len(bias):
        raise InputError(f"`source` has the label {labels.max()}, but `model` has {len(bias)} classes.")
    predictions = (activations["content"] @ weight + bias).argmax(1)
    labels = labels.where(labels >= 0, predictions)
    statistics = fit_statistics(activations, labels=labels)
    if not statistics:
        raise InputError("The activations of `model` are not finite on `source`.")
    return statistics | compute_class_statistics(activations, labels, heads)


def _find_heads(model: nn.Module, images: Tensor) -> list[Layer]:
    """Return the last layer to be called, or both classifiers of a distilled timm model."""
    called_layers: list[Any] = []
    with ExitStack() as hooks:
        for layer in get_leaf_layers(model):
            hooks.enter_context(layer.register_forward_hook(lambda module, *_: called_layers.append(module)))
        outputs = _call_model(model, images)
    logits = getattr(outputs, "logits", outputs[0] if isinstance(outputs, tuple | list) else outputs)
    if not (called_layers and _is_classification_layer(called_layers[-1], logits, len(images))):
        raise InputError(
            "align adapts classifiers: `model` must return one logit for each of two or more classes, "
            "from a last layer that is a Linear or a 1×1 Conv2d."
        )
    classifiers = getattr(model, "get_classifier", lambda: None)()
    return get_leaf_layers(nn.ModuleList(classifiers)) if isinstance(classifiers, tuple) else called_layers[-1:]


def _is_classification_layer(layer: Layer, logits: object, image_count: int) -> bool:
    is_linear = isinstance(layer, nn.Linear) or (layer.kernel_size == (1, 1) and layer.groups == 1)
    class_count = len(layer.weight)
    return is_linear and class_count >= 2 and getattr(logits, "shape", None) == (image_count, class_count)


def _sample_images(batches: Iterable[Any], max_count: int, parameter: str) -> tuple[Tensor, Tensor]:
    """Return up to `max_count` distinct images and their labels. `parameter` is "source" or "target"."""

    def iter_hashed_samples() -> Iterator[tuple[bytes, tuple[Tensor, int]]]:
        for batch in [batches] if isinstance(batches, Tensor) else batches:
            images, labels = _unpack_batch(batch, parameter)
            for image, label in zip(images.detach().cpu(), labels, strict=True):
                yield hashlib.sha256(image.float().numpy().tobytes()).digest(), (image.clone(), label)

    samples = sample_by_hash(iter_hashed_samples(), max_count)
    if len({image.shape for image, _ in samples}) != 1:
        raise InputError(f"`{parameter}` must contain images, all of one size.")
    return torch.stack([image for image, _ in samples]), torch.tensor([label for _, label in samples])


def _unpack_batch(batch: Any, parameter: str) -> tuple[Tensor, list[int]]:
    """Return the images and labels of `batch`. Target images are always `UNLABELED`."""
    if isinstance(batch, Mapping):
        batch = (batch.get("pixel_values"), batch.get("labels"))
    elif not isinstance(batch, tuple | list):
        batch = (batch,)
    images = batch[0] if batch else None
    labels = batch[1] if len(batch) > 1 else None
    if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()):
        raise InputError(
            f"Each `{parameter}` batch must be a float tensor of shape (B, C, H, W), a tuple that starts with one, "
            "or a dictionary with one under 'pixel_values'."
        )
    if parameter == "source" and isinstance(labels, Tensor) and labels.shape == images.shape[:1]:
        return images, labels.long().tolist()
    return images, [UNLABELED] * len(images)
