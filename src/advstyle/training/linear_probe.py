"""The linear probe, which `advstyle train` runs by default: the backbone is frozen, and only the head is fitted.

1. Extract the features of the clean training images, and fit the head to them.
2. In each step, augment a batch and store the features of these views. No weight of the network changes.
3. Fit the head again, by logistic regression on the features of the clean images and of all views.

`LinearProbeTrainer` runs these stages, and `ProbeObjective` is the step. `FrozenPredictor` caches features on disk,
so that runs on the same data extract them once.
"""

import functools
import hashlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from advstyle.augment.style import CAMERA_STYLES, apply_styles
from advstyle.data import cache
from advstyle.data.store import ImageStore
from advstyle.devices import DeviceContext
from advstyle.errors import InputError
from advstyle.inference.predictor import Predictor
from advstyle.layers import AdvStyle, StyleLayer
from advstyle.layers.base import validate_range
from advstyle.layers.distributed import is_distributed
from advstyle.models.backbones import PreLogits, compute_pre_logits, get_classifier
from advstyle.models.linear_head import compute_balanced_weights, fit_head
from advstyle.models.preprocessing import Preprocessing
from advstyle.objectives import Batch, Objective
from advstyle.runs.weights import get_tensor_bytes
from advstyle.tasks.base import Reader, Task
from advstyle.training.loader import BatchLoader
from advstyle.training.trainer import Progress, StepLoop, Trainer

# The fraction of a batch that style layers perturb. The rest gets an image style; applying both lowered accuracy.
STYLE_LAYER_FRACTION = 0.25
# "surround" replaces the image's border, which is safe because a classifier has no boxes or masks there.
IMAGE_STYLES = (*CAMERA_STYLES[:-1], "surround", CAMERA_STYLES[-1])
MAX_FEATURE_BYTES = 4e9
_CACHE_SAVE_INTERVAL_SECONDS = 60


class LinearProbeTrainer(Trainer):
    """Fits the linear head of a frozen backbone to clean and augmented training images."""

    objective: "ProbeObjective"

    @functools.cached_property
    def _predictor(self) -> "FrozenPredictor":
        return FrozenPredictor(self.model, self.task, self.preprocessing, self.context, self.dataset.store)

    def describe_model(self) -> str:
        return f"a head on {self.task.settings.backbone}"

    def optimize_model(self, loader: BatchLoader, checkpoint_path: Path) -> Progress:
        """Extract the clean features, collect the features of the views, and fit the head to both."""
        clean_features = self._predictor.gather_features(self.dataset.split.train)
        clean_labels = self.dataset.catalog.label[self.dataset.split.train]
        view_cache = self._predictor.open_view_cache()
        self.objective.view_cache = view_cache

        collect_views = self.create_step()
        self._fit_head(clean_features, clean_labels)  # with `reversal` above 0, style layers maximize its loss
        progress = StepLoop(collect_views, checkpoint_path).run(loader)
        self._fit_head(clean_features, clean_labels)
        if view_cache is not None:
            view_cache.save()
        return progress

    def create_predictor(self) -> Predictor:
        return self._predictor

    def get_cache_locator(self) -> Callable[[str], Path]:
        return self._predictor.get_cache_path

    @torch.no_grad()
    def _fit_head(self, features: np.ndarray, labels: np.ndarray) -> None:
        """Fit the head to the clean `features`, and to the views that the objective has collected so far."""
        objective = self.objective
        if not objective.should_fit:
            return
        weights = self._compute_sample_weights(labels)
        view_features, view_labels = objective.get_collected_views()
        if objective.view_share and len(view_labels):
            view_weights = self._compute_sample_weights(view_labels)
            weights = np.append((1 - objective.view_share) * weights, objective.view_share * view_weights)
            features = np.concatenate([features, view_features])
            labels = np.append(labels, view_labels)
        initial_head = objective.start.cpu().numpy()
        fitted_head = torch.from_numpy(fit_head(features, labels, weights, initial_head, objective.l2))
        head = cast(nn.Linear, get_classifier(self.model))
        head.weight.copy_(fitted_head[:, :-1])
        head.bias.copy_(fitted_head[:, -1])

    def _compute_sample_weights(self, labels: np.ndarray) -> np.ndarray:
        """Weight the classes as the sampler does, because calibration corrects for the sampler's class prior."""
        is_balanced = self.task.settings.sampler == "classes"
        return compute_balanced_weights(labels if is_balanced else np.zeros_like(labels))


class ProbeObjective(Objective):
    """The step of a linear probe: augments a batch, and stores its features for `LinearProbeTrainer`.

    The returned loss is backpropagated only if a style layer has trainable parameters.

    Args:
        view_share: The weight of the views in the head's loss. 0 gives a standard linear probe.
        l2: The L2 penalty on the distance from the initial head.
        fit: False keeps the initial head, which makes a text head a zero-shot classifier.

    Raises:
        InputError: If an option is out of range, or the model's head is not one linear layer with a bias.
    """

    needs_classifier = True
    # The names of these buffers are checkpoint keys.
    start: Tensor  # the initial head: (classes, feature size + 1), with the bias in the last column
    features: Tensor  # of the views: (steps, batch size, feature size)
    labels: Tensor  # of the views: (steps, batch size), -1 until the step has run

    def __init__(
        self, model: nn.Module, task: Task, *, view_share: float = 0.8, l2: float = 0.3, fit: bool = True
    ) -> None:
        super().__init__(model.requires_grad_(False), task)
        self.view_share = validate_range("view_share", view_share, 0, 1)
        self.l2 = validate_range("l2", l2, 1e-6)
        self.should_fit = fit
        self.view_cache: ViewCache | None = None
        head = get_classifier(model)
        if not isinstance(head, nn.Linear) or head.bias is None:
            raise InputError(
                f"`objective='probe'` needs one linear head, which `backbone={task.settings.backbone!r}` lacks."
            )
        self.register_buffer("start", torch.column_stack([head.weight, head.bias]))
        self._style_layers = [module for module in model.modules() if isinstance(module, StyleLayer)]
        for layer in self._style_layers:
            layer.requires_grad_(not isinstance(layer, AdvStyle) or layer.reversal > 0)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the style layers only. Dropout and batch norm stay in evaluation mode."""
        super().train(False)
        for layer in self._style_layers:
            layer.train(mode)
        return self

    def setup(self, steps: int) -> None:
        """Allocate the buffers of the views."""
        shape = (steps, self.task.settings.batch_size, self.start.shape[1] - 1)
        if math.prod(shape) * torch.float32.itemsize > MAX_FEATURE_BYTES:
            raise InputError(
                f"A probe stores at most {MAX_FEATURE_BYTES / 1e9:.0f} GB of features, and `steps={steps}` with "
                f"`batch_size={shape[1]}` exceeds that. Reduce `steps`."
            )
        self.register_buffer("features", torch.zeros(shape))
        self.register_buffer("labels", torch.full(shape[:2], -1))

    def expand(self, batch: Batch) -> Batch:
        """Reserve `STYLE_LAYER_FRACTION` of the images for the style layers, and apply `IMAGE_STYLES` to the rest."""
        batch_size = len(batch.images)
        device = batch.images.device
        order = torch.rand(batch_size, device=device).argsort()  # the sampler may have sorted the batch
        perturbable_count = min(max(1, round(STYLE_LAYER_FRACTION * batch_size)), batch_size - 1)
        perturbable_images = batch.images[order[:perturbable_count]]
        styled_images = apply_styles(batch.images[order[perturbable_count:]], IMAGE_STYLES)
        return batch._replace(
            images=torch.cat([perturbable_images, styled_images]),
            targets=batch.targets[order],
            domains=None if batch.domains is None else batch.domains[order],
            perturbable=torch.arange(batch_size, device=device) < perturbable_count,
        )

    def forward(self, batch: Batch) -> Tensor:
        features = self._get_view_features(batch)
        for buffer, local_values in ((self.features, features.detach().float()), (self.labels, batch.targets)):
            values = _gather_from_all_ranks(local_values)
            buffer[:, : len(values)].index_copy_(0, batch.step.long()[None], values[None])
        return self.task.loss(get_classifier(self.model)(features), batch.targets)

    def get_collected_views(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and labels of the views of all completed steps."""
        is_collected = self.labels >= 0
        return self.features[is_collected].cpu().numpy(), self.labels[is_collected].cpu().numpy()

    def _get_view_features(self, batch: Batch) -> Tensor:
        images = batch.images
        if self.view_cache is None or batch.perturbable is None:
            return self._compute_features(images)
        if self._style_layers:
            # Style layers use the statistics of the full batch, so cached views cannot be skipped.
            features = self._compute_features(images)
            self.view_cache.add_views(images[~batch.perturbable], features[~batch.perturbable])
            return features
        is_cached, cached_features = self.view_cache.lookup_views(images)
        features = cached_features.new_empty(len(images), cached_features.shape[1])
        features[is_cached] = cached_features
        if not is_cached.all():
            features[~is_cached] = self._compute_features(images[~is_cached]).float()
            self.view_cache.add_views(images[~is_cached], features[~is_cached])
        return features

    def _compute_features(self, images: Tensor) -> Tensor:
        return compute_pre_logits(self.model, self.normalise(images))


def _gather_from_all_ranks(local_tensor: Tensor) -> Tensor:
    if not is_distributed():
        return local_tensor
    tensors = [torch.empty_like(local_tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(tensors, local_tensor.contiguous())
    return torch.cat(tensors)


class FrozenPredictor(Predictor):
    """A `Predictor` for a timm classifier with a frozen backbone. It caches the features of `store`'s images."""

    def __init__(
        self, model: nn.Module, task: Task, preprocessing: Preprocessing, context: DeviceContext, store: ImageStore
    ) -> None:
        super().__init__(model, task, preprocessing, context)
        self._model = model
        self._store = store
        self._head = cast(nn.Linear, get_classifier(model))
        self._cache_key = self._compute_cache_key()

    def get_features(self, indices: np.ndarray, dtype: torch.dtype | None = None) -> np.ndarray:
        """Return the backbone's features, and extract those that are not cached.

        Args:
            indices: Indices of images in the store.
            dtype: The precision of the forward pass. By default, that of the context.

        Returns:
            A float32 array of shape `(len(indices), feature size)`.
        """
        context = replace(self.context, dtype=dtype or self.context.dtype)
        feature_cache = FeatureCache(self.get_cache_path("features", context), self._head.in_features)
        missing_indices = [index for index in np.unique(indices).tolist() if index not in feature_cache]
        if missing_indices:
            backbone = Predictor(PreLogits(self._model), self.task, self.preprocessing, context, recheck=False)
            batches = backbone.predict_indices(self._store.read, np.array(missing_indices), "Reading features")
            for batch_indices, features in batches:
                feature_cache.add_rows(batch_indices, features)
            feature_cache.save()
        return feature_cache.get_rows(indices.tolist())

    def gather_features(self, indices: np.ndarray) -> np.ndarray:
        """Return `get_features(indices)`, with the work divided among the processes."""
        local_indices = np.array_split(indices, self.context.world_size)[self.context.rank]
        return np.concatenate(self.context.all_gather(self.get_features(local_indices)))

    @torch.no_grad()
    def predict_indices(self, read: Reader, indices: np.ndarray, title: str) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the head's outputs on cached features. Samples with a low margin are recomputed in float32."""
        if not len(indices):
            return
        device = self.context.device
        with self.context.autocast():
            outputs = self._head(torch.from_numpy(self.get_features(indices)).to(device)).float()
        low_margin = self.find_low_margin_samples(outputs)
        if low_margin is not None:
            float32_features = self.get_features(indices[low_margin.cpu().numpy()], torch.float32)
            outputs[low_margin] = self._head(torch.from_numpy(float32_features).to(device))
        yield indices.tolist(), outputs

    def open_view_cache(self) -> "ViewCache | None":
        """Return the cache of this seed's views. None with `compile`, or on a GPU, where recomputing is faster."""
        if self.context.device.type != "cpu" or self.task.settings.compile:
            return None
        return ViewCache(self.get_cache_path(f"views{self.task.settings.seed}"), self._head.in_features)

    def get_cache_path(self, suffix: str, context: DeviceContext | None = None) -> Path:
        """Return the cache file of a value that depends only on the backbone, the images and the precision."""
        context = context or self.context
        precision = str(context.dtype).removeprefix("torch.")
        return cache.get_entry_path(f"{self._cache_key}-{context.device.type}-{precision}.{suffix}")

    def _compute_cache_key(self) -> str:
        """Hash the images, the normalization, and all weights except those of the head and the style layers."""
        inputs = (self._store.key, self.task.backbone.architecture, self.preprocessing.mean, self.preprocessing.std)
        digest = hashlib.sha256(ascii(inputs).encode())
        head_parameters = set(self._head.parameters())
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if ".style." not in name and tensor not in head_parameters:
                digest.update(get_tensor_bytes(tensor.detach().cpu().contiguous()))
        return digest.hexdigest()


class FeatureCache:
    """A file that maps integer keys to float32 vectors. It is saved periodically, to survive an interruption."""

    def __init__(self, path: Path, feature_size: int) -> None:
        self._path = path
        self._feature_size = feature_size
        self._record_dtype = np.dtype([("key", "<i8"), ("features", "<f4", (feature_size,))])
        self._rows = self._load_rows()
        self._save_time = time.monotonic()
        self._is_dirty = False

    def __contains__(self, key: int) -> bool:
        return key in self._rows

    def get_rows(self, keys: Iterable[int]) -> np.ndarray:
        """Return the vectors of `keys`, as a matrix."""
        return np.array([self._rows[key] for key in keys], np.float32).reshape(-1, self._feature_size)

    def add_rows(self, keys: Iterable[int], rows: Tensor) -> None:
        """Store one row of `rows` under each key."""
        self._rows.update(zip(keys, rows.detach().float().cpu().numpy(), strict=True))
        self._is_dirty |= len(rows) > 0
        if time.monotonic() - self._save_time > _CACHE_SAVE_INTERVAL_SECONDS:
            self.save()

    def save(self) -> None:
        """Write the new rows, merged with those that other processes have written."""
        if self._is_dirty:
            self._rows = self._load_rows() | self._rows
            cache.save_entry(self._path, np.array(list(self._rows.items()), self._record_dtype).tobytes())
        self._save_time = time.monotonic()
        self._is_dirty = False

    def _load_rows(self) -> dict[int, np.ndarray]:
        records = np.frombuffer(cache.load_entry(self._path) or b"", self._record_dtype)
        return dict(zip(records["key"].tolist(), records["features"], strict=True))


class ViewCache(FeatureCache):
    """Features by the hash of an augmented image. Runs with one seed have the same views, with any style method."""

    def lookup_views(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return a boolean mask of the cached `images`, and their features."""
        keys = _hash_images(images)
        is_cached = torch.tensor([key in self for key in keys])
        return is_cached, torch.from_numpy(self.get_rows(key for key in keys if key in self))

    def add_views(self, images: Tensor, features: Tensor) -> None:
        """Store the features of `images`."""
        self.add_rows(_hash_images(images), features)


def _hash_images(images: Tensor) -> list[int]:
    digests = (hashlib.sha256(image.data).digest() for image in images.contiguous().numpy())
    return [int.from_bytes(digest[:8], signed=True) for digest in digests]
