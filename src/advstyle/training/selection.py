"""Settings that depend on the training images: the backbone, the initial head, and the horizontal flip.

With `backbone="auto"`, CLIP classifies a sample of training images from the class names alone (zero-shot). If it is
accurate enough, the run uses CLIP with a head initialized from those names. Otherwise it uses DINOv2 with a zero
head. No target image is read.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
from torch import nn

from advstyle import __version__
from advstyle.augment.pipelines import AUGMENTS, NO_FLIP_SUFFIX
from advstyle.data import cache
from advstyle.data.catalog import Catalog
from advstyle.data.samplers import shuffle_within_classes
from advstyle.data_pipeline import PreparedDataset
from advstyle.devices import DeviceContext
from advstyle.errors import InputError
from advstyle.models.backbones import get_classifier
from advstyle.models.linear_head import compute_balanced_weights, fit_head
from advstyle.models.preprocessing import Preprocessing
from advstyle.models.weights import PINNED, compute_weights_digest
from advstyle.runs import formats
from advstyle.settings import ClassificationSettings, Settings
from advstyle.settings.base import AUTO, CLIP, DINO
from advstyle.settings.resolve import resolve_with_overrides
from advstyle.tasks import TASKS
from advstyle.tasks.base import Reader, create_task
from advstyle.tasks.classification.text_head import are_words, get_class_prompts
from advstyle.training.linear_probe import FrozenPredictor

# A score is a balanced accuracy, rescaled so that random guessing gives 0 and a perfect classifier gives 1.
MIN_ZERO_SHOT_SCORE = 0.3  # below this, the text head is rejected
SUFFICIENT_ZERO_SHOT_SCORE = 0.85  # from this on, it is accepted
MIN_RATIO_TO_PROBE = 0.8  # in between, it must reach this fraction of a cross-validated probe's score

_SAMPLES_PER_CLASS = 10
_SAMPLE_SIZE_RANGE = (120, 1000)
_FOLD_COUNT = 4
_OPPOSITE_WORDS = {"left": "right", "cw": "ccw", "clockwise": "counterclockwise"}


def select_backbone(
    dataset: PreparedDataset, settings: ClassificationSettings, context: DeviceContext
) -> tuple[Settings, str]:
    """Resolve `backbone="auto"` and `text_head=None`.

    Args:
        dataset: The run's data. Only training images are read.
        settings: The run's settings.
        context: The device that extracts features.

    Returns:
        The resolved settings, and a sentence with the reason. It is empty if the settings left nothing to select.

    Raises:
        InputError: If `text_head` or `descriptions` conflicts with the backbone or the image size.
    """
    prompts = get_class_prompts(dataset.catalog.classes, settings.descriptions)
    if settings.backbone not in (AUTO, CLIP):
        if settings.text_head or settings.descriptions:
            raise InputError(
                f"`text_head` and `descriptions` need the backbone {CLIP} or {AUTO}, "
                f"not `backbone={settings.backbone!r}`."
            )
        return settings, ""
    if settings.backbone == CLIP and settings.text_head is not None:
        return settings, ""

    fallback_backbone = DINO if settings.backbone == AUTO else CLIP
    text_settings = resolve_with_overrides(settings, backbone=CLIP, text_head=True)
    fallback_settings = resolve_with_overrides(settings, backbone=fallback_backbone, text_head=False)
    if text_settings.image_size != settings.image_size:
        if settings.text_head:
            raise InputError(f"For a text head at `image_size={settings.image_size}`, set `backbone={CLIP!r}`.")
        return fallback_settings, f"Chose {DINO}: {CLIP} is considered only at its own image size, 224."
    if settings.text_head is not None:
        return (text_settings if settings.text_head else fallback_settings), ""
    clip_filename = f"{CLIP}.safetensors"
    if settings.weights != "pretrained" and not (Path(settings.weights).expanduser() / clip_filename).exists():
        return fallback_settings, f"Chose {fallback_backbone}: `weights` is not a directory with {clip_filename}."
    if not are_words(prompts):
        reason = "the classes are codes. If they have names, set `descriptions`"
        return fallback_settings, f"Chose {fallback_backbone}: {reason}."

    use_text_head, evidence = _get_text_head_decision(dataset, prompts, text_settings, fallback_settings, context)
    if use_text_head:
        return text_settings, f"Chose {CLIP}, with a head from the class names: {evidence}."
    return fallback_settings, f"Chose {fallback_backbone}, with a head from the images alone: {evidence}."


def _get_text_head_decision(
    dataset: PreparedDataset,
    prompts: Sequence[str],
    text_settings: Settings,
    fallback_settings: Settings,
    context: DeviceContext,
) -> tuple[bool, str]:
    """Return the result of `_evaluate_text_head`, from the disk cache if possible."""
    labels = dataset.catalog.label
    indices = _sample_balanced_indices(labels, dataset.split.train, text_settings.split_seed)
    weights = text_settings.weights
    inputs = (
        dataset.store.key,
        indices.tolist(),
        labels[indices].tolist(),
        prompts,
        PINNED if weights == "pretrained" else compute_weights_digest(AUTO, weights),
        fallback_settings.backbone,
        context.dtype,
    )
    cache_key = hashlib.sha256(ascii((inputs, __version__)).encode()).hexdigest()
    cache_path = cache.get_entry_path(f"{cache_key}.choice")
    if cached_decision := context.on_rank_zero(lambda: cache.load_entry(cache_path)):
        use_text_head, evidence = json.loads(cached_decision)
    else:
        use_text_head, evidence = _evaluate_text_head(dataset, indices, text_settings, fallback_settings, context)
        cache.save_entry(cache_path, json.dumps([use_text_head, evidence]).encode())
    return use_text_head, evidence


def _evaluate_text_head(
    dataset: PreparedDataset,
    indices: np.ndarray,
    text_settings: Settings,
    fallback_settings: Settings,
    context: DeviceContext,
) -> tuple[bool, str]:
    """Return whether to use the text head, and a description of the accuracies on the images at `indices`."""
    labels = dataset.catalog.label[indices]
    clip_features, text_weights = _extract_features(dataset, indices, text_settings, context)
    accuracy, score = _score_predictions((clip_features @ text_weights.T).argmax(1), labels)
    evidence = f"the class names alone get {accuracy:.0%} of {len(indices)} training images right"
    if not MIN_ZERO_SHOT_SCORE <= score < SUFFICIENT_ZERO_SHOT_SCORE:
        return score >= SUFFICIENT_ZERO_SHOT_SCORE, evidence

    fallback_features, _ = _extract_features(dataset, indices, fallback_settings, context)
    probe_predictions = _predict_cross_validated(fallback_features, labels, len(text_weights))
    probe_accuracy, probe_score = _score_predictions(probe_predictions, labels)
    evidence += f", and a probe on {fallback_settings.backbone} {probe_accuracy:.0%}"
    return score >= MIN_RATIO_TO_PROBE * probe_score, evidence


def _extract_features(
    dataset: PreparedDataset, indices: np.ndarray, settings: Settings, context: DeviceContext
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features of the images at `indices`, and the weight matrix of the model's initial head."""
    task = create_task(settings, dataset.catalog.classes)
    model = task.build_model(settings.weights)
    head_weights = cast(nn.Linear, get_classifier(model)).weight.detach().numpy().copy()
    preprocessing = Preprocessing.from_model(model, settings.image_size)
    predictor = FrozenPredictor(model, task, preprocessing, context, dataset.store)
    return predictor.gather_features(indices), head_weights


def _score_predictions(predictions: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the balanced accuracy, and its rescaled score."""
    accuracy = float(compute_balanced_weights(labels) @ (predictions == labels))
    random_accuracy = 1 / len(np.unique(labels))
    return accuracy, (accuracy - random_accuracy) / max(1 - random_accuracy, 1e-9)


def _sample_balanced_indices(labels: np.ndarray, train_indices: np.ndarray, seed: int) -> np.ndarray:
    """Sample equally many training images per class, sorted by class."""
    train_labels = labels[train_indices]
    class_count = len(np.unique(train_labels))
    sample_size = int(np.clip(_SAMPLES_PER_CLASS * class_count, *_SAMPLE_SIZE_RANGE))
    count_per_class = max(2, sample_size // class_count)
    order, ranks = shuffle_within_classes(train_labels, np.random.default_rng(seed))
    return train_indices[order[ranks < count_per_class]]


def _predict_cross_validated(features: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Predict each label with a linear head that was fitted on the other folds."""
    predictions = np.full_like(labels, -1)
    initial_head = np.zeros((class_count, features.shape[1] + 1), np.float32)
    for fold in range(min(_FOLD_COUNT, len(labels))):
        is_test = np.arange(len(labels)) % _FOLD_COUNT == fold
        train_labels = labels[~is_test]
        head = fit_head(features[~is_test], train_labels, compute_balanced_weights(train_labels), initial_head, l2=0.3)
        predictions[is_test] = (features[is_test] @ head[:, :-1].T + head[:, -1]).argmax(1)
    return predictions


def select_flip(
    settings: Settings,
    catalog: Catalog,
    train_indices: np.ndarray,
    read_images: Reader,
    stored_metadata: formats.RunMetadata | None,
) -> tuple[Settings, list[str]]:
    """Replace `settings.augment` with its variant without the flip, if the flip exchanges two classes.

    The `paper` recipe, and an augmentation that has no such variant, stay unchanged.

    Args:
        settings: The run's settings.
        catalog: The data set.
        train_indices: The indices of the training images.
        read_images: Reads images by index.
        stored_metadata: The `run.json` of the run that is resumed, whose decision is repeated.

    Returns:
        The settings to train with, and a warning if they changed.
    """
    augment = settings.augment + NO_FLIP_SUFFIX
    if settings.recipe == "paper" or augment not in AUGMENTS.list_names():
        return settings, []
    if stored_metadata and stored_metadata["settings"]["augment"] != augment:
        return settings, []
    find_mirrored_labels = TASKS[settings.task].find_mirrored_labels
    pair = _find_opposite_names(catalog.classes) or find_mirrored_labels(catalog, train_indices, read_images)
    if not pair and not stored_metadata:
        return settings, []
    classes = " and ".join(repr(catalog.classes[label]) for label in sorted(pair)) if pair else "two classes"
    warning = f"A horizontal flip exchanges {classes}, so it is disabled: `augment={augment!r}`."
    return settings.model_copy(update={"augment": augment}), [warning]


def _find_opposite_names(classes: Sequence[str]) -> tuple[int, int] | None:
    """Find two names that differ only in direction, such as `turn_left` and `turn_right`."""
    word_pattern = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_A-Za-z]+")
    labels = {tuple(map(str.casefold, word_pattern.findall(name))): label for label, name in enumerate(classes)}
    for words, label in labels.items():
        opposite = tuple(_OPPOSITE_WORDS.get(word, word) for word in words)
        if opposite != words and opposite in labels:
            return label, labels[opposite]
    return None
