"""Batch samplers. The batches of an epoch depend only on its random generator."""

from collections.abc import Callable

import numpy as np

from advstyle.data.catalog import Catalog
from advstyle.errors import make_unknown_name_error

Sampler = Callable[[Catalog, np.ndarray, int, np.random.Generator], np.ndarray]
"""(catalog, training indices, batch size, generator) → `(steps, batch size)` positions in those indices."""


def count_steps_per_epoch(images: int, batch_size: int) -> int:
    """Return the number of batches. A partial batch is dropped, or padded with repeats if it is the only one."""
    return max(1, images // batch_size)


def _sample_without_replacement(pool: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` elements of `pool`. An element repeats only after all have been sampled."""
    return np.concatenate([rng.permutation(pool) for _ in range(count // len(pool) + 1)])[:count]


def _sample_from_groups(groups: np.ndarray, requested_groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return, for each entry of `requested_groups`, the position of a sample in that group."""
    order = np.argsort(groups, kind="stable")
    slots = np.argsort(requested_groups, axis=None, kind="stable")
    pools = np.split(order, np.cumsum(np.bincount(groups))[:-1])
    counts = np.bincount(requested_groups.ravel(), minlength=len(pools))
    positions = np.empty(requested_groups.size, np.int64)
    positions[slots] = np.concatenate(
        [_sample_without_replacement(pool, int(count), rng) for pool, count in zip(pools, counts, strict=True)]
    )
    return positions.reshape(requested_groups.shape)


def _sample_uniformly(catalog: Catalog, train: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    sample_count = count_steps_per_epoch(len(train), batch_size) * batch_size
    return _sample_without_replacement(np.arange(len(train)), sample_count, rng).reshape(-1, batch_size)


def _sample_balanced_classes(
    catalog: Catalog, train: np.ndarray, batch_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample every class with equal frequency."""
    names, groups = np.unique(catalog.label[train], return_inverse=True)
    sample_count = count_steps_per_epoch(len(train), batch_size) * batch_size
    requested_groups = rng.permutation(_sample_without_replacement(np.arange(len(names)), sample_count, rng))
    return _sample_from_groups(groups, requested_groups.reshape(-1, batch_size), rng)


def _sample_group_pairs(labels: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """Sample the two halves of each batch from two random groups."""
    names, groups = np.unique(labels, return_inverse=True)
    pairs = rng.random((count_steps_per_epoch(len(labels), batch_size), len(names))).argsort(1)[:, [0, -1]]
    return _sample_from_groups(groups, np.repeat(pairs, [batch_size // 2, batch_size - batch_size // 2], axis=1), rng)


def get_domain_labels(catalog: Catalog, name: str) -> np.ndarray:
    """Return each image's domain. For the `cameras` sampler, each camera of each domain is a separate one."""
    return catalog.camera * len(catalog.domain_names) + catalog.domain if name == "cameras" else catalog.domain


def compute_sampling_weights(name: str, catalog: Catalog, train: np.ndarray) -> np.ndarray:
    """Return each training image's expected fraction of the samples that the sampler `name` draws."""
    if name == "shuffle":
        labels = np.zeros(len(catalog), np.int64)
    elif name == "classes":
        labels = catalog.label
    else:
        labels = get_domain_labels(catalog, name)
    _, groups, sizes = np.unique(labels[train], return_inverse=True, return_counts=True)
    return 1 / (len(sizes) * sizes[groups])


def _make_pair_sampler(name: str) -> Sampler:
    return lambda catalog, train, batch_size, rng: _sample_group_pairs(
        get_domain_labels(catalog, name)[train], batch_size, rng
    )


_SAMPLERS: dict[str, Sampler] = {
    "shuffle": _sample_uniformly,
    "classes": _sample_balanced_classes,
    "domains": _make_pair_sampler("domains"),
    "cameras": _make_pair_sampler("cameras"),
}


def get_sampler(name: str) -> Sampler:
    """Return the sampler `name`, or raise `InputError` if it is unknown."""
    if name not in _SAMPLERS:
        raise make_unknown_name_error("sampler", name, _SAMPLERS)
    return _SAMPLERS[name]


def shuffle_within_classes(labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Order samples by class, and randomly within each class.

    `order[ranks < n]` is a random sample of up to `n` per class.

    Args:
        labels: The class index of each sample.
        rng: Draws one permutation of the samples.

    Returns:
        `order`, the positions in `labels`, and `ranks`, the rank of each of them within its class.
    """
    order = rng.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    sorted_labels = labels[order]
    return order, np.arange(len(order)) - np.searchsorted(sorted_labels, sorted_labels)
