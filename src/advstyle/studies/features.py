"""`features.json`: the distances between domains in the feature space of a trained model (the paper's Figure 4)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from sklearn.manifold import TSNE

from advstyle.data.catalog import Catalog
from advstyle.data_pipeline import prepare_dataset
from advstyle.inference.loading import load_run
from advstyle.inference.predictor import Predictor
from advstyle.metrics.distribution_shift import MIN_SAMPLES, compute_a_distance
from advstyle.models.backbones import PreLogits
from advstyle.runs import formats
from advstyle.runs.sweep import FEATURES
from advstyle.settings import Settings

_MAX_DISTANCE_IMAGE_COUNT = 1000  # per domain
_MAX_TSNE_IMAGE_COUNT = 300  # per domain


def analyze_features(catalog: Catalog, sources: Sequence[str], run_directory: Path, settings: Settings) -> None:
    """Write the A-distance from the source to each target domain, and a t-SNE embedding of all domains.

    The features are computed in eval mode, without augmentation or style layers. The sample does not depend on the
    run's seed, so all rows of a study are measured on the same images.

    Args:
        catalog: The data set.
        sources: The run's source domains.
        run_directory: A finished run, which receives `features.json`.
        settings: The run's settings.
    """
    run = load_run(run_directory, settings.device, "float32")
    rng = np.random.default_rng(0)
    with prepare_dataset(catalog, sources, settings, run.metadata) as dataset:
        split = dataset.split
        source_indices = np.concatenate([split.train, split.val, split.source_test])
        pairs = {
            name: _sample_class_matched_pairs(catalog.label, source_indices, target_indices, rng)
            for name, target_indices in split.targets.items()
        }
        domain_indices = {"+".join(sources): source_indices, **split.targets}
        tsne_indices = {
            name: rng.permutation(indices)[:_MAX_TSNE_IMAGE_COUNT] for name, indices in domain_indices.items()
        }
        all_indices = np.unique(np.concatenate([*tsne_indices.values(), *(pair.ravel() for pair in pairs.values())]))
        predictor = Predictor(PreLogits(run.model), run.task, run.preprocessing, run.context)
        batches = predictor.predict_indices(dataset.store.read, all_indices, "Features")
        all_features = torch.cat([features.cpu() for _, features in batches]).numpy()

    def get_features(indices: np.ndarray) -> np.ndarray:
        return all_features[np.searchsorted(all_indices, indices)]

    distances = {
        name: round(compute_a_distance(get_features(source_sample), get_features(target_sample)), 4)
        for name, (source_sample, target_sample) in pairs.items()
        if len(source_sample) >= MIN_SAMPLES
    }
    tsne_features = get_features(np.concatenate(list(tsne_indices.values())))
    tsne = TSNE(perplexity=min(50, (len(tsne_features) - 1) / 3), learning_rate=200, init="random", random_state=0)
    embedding = tsne.fit_transform(tsne_features).astype(float).round(1)
    domain_ends = np.cumsum([len(indices) for indices in tsne_indices.values()])
    domain_points = np.split(embedding, domain_ends[:-1])
    record = {
        "a_distance": distances,
        "images": {name: pair.shape[1] for name, pair in pairs.items()},
        "tsne": {name: points.tolist() for name, points in zip(tsne_indices, domain_points, strict=True)},
    }
    formats.write_record(run_directory / FEATURES, record)


def _sample_class_matched_pairs(
    labels: np.ndarray, source_indices: np.ndarray, target_indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return `(2, n)` source and target indices with equal labels, so class frequencies do not reveal the domain."""
    pairs: list[tuple[int, int]] = []
    for label in np.unique(labels[source_indices]):
        source_sample = rng.permutation(source_indices[labels[source_indices] == label])
        target_sample = rng.permutation(target_indices[labels[target_indices] == label])
        pairs += zip(source_sample, target_sample, strict=False)
    return rng.permutation(np.array(pairs, dtype=np.int64).reshape(-1, 2))[:_MAX_DISTANCE_IMAGE_COUNT].T
