"""The partition of a catalog into training, validation, source test and target images."""

import base64
import hashlib
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from advstyle.data.catalog import Catalog, Groups, normalize_name
from advstyle.data.findings import Finding, format_count, format_list
from advstyle.data.related import cluster_related_images, draw_clusters
from advstyle.data.scan import ScannedCatalog
from advstyle.errors import InputError

VALIDATION_FRACTION = 0.1
ALL = "all"

# Stratification loops in Python over groups and folds. With more groups, an unstratified sample is nearly as balanced.
_MAX_STRATIFIED_GROUPS = 2000


@dataclass(frozen=True, eq=False)
class Split:
    """Ascending indices into a catalog."""

    train: np.ndarray
    val: np.ndarray
    targets: dict[str, np.ndarray]  # every domain that is not a source
    source_test: np.ndarray
    sources: list[str]
    description: dict[str, Any]

    @classmethod
    def from_masks(
        cls,
        train: np.ndarray,
        val: np.ndarray,
        source_test: np.ndarray,
        targets: dict[str, np.ndarray],
        sources: list[str],
        drawn: list[str],
        seed: int,
        method: str = "stratified",
    ) -> "Split":
        """Create a split and its description.

        Args:
            train: A mask of the training images.
            val: A mask of the validation images.
            source_test: A mask of the sources' test images.
            targets: The indices of each target domain.
            sources: The source domains.
            drawn: The sources whose validation images were sampled.
            seed: The seed of that sample.
            method: The name of the sampling method.

        Returns:
            The split.
        """
        parts = [*map(np.flatnonzero, (train, val, source_test)), *targets.values()]
        digest = hashlib.sha256(b"".join(np.append(part, -1).astype("<i8").tobytes() for part in parts))
        if not drawn:
            overall_method = "given"
        elif drawn == sources:
            overall_method = method
        else:
            overall_method = "mixed"
        description = {
            "method": overall_method,
            "sources": {name: method if name in drawn else "given" for name in sources},
            "seed": int(seed) if drawn else None,
            "validation_share": VALIDATION_FRACTION if drawn else None,
            "counts": {
                "train": len(parts[0]),
                "val": len(parts[1]),
                "source_test": len(parts[2]),
                "targets": {name: len(indices) for name, indices in targets.items()},
            },
            "hash": digest.hexdigest()[:16],
        }
        return cls(parts[0], parts[1], targets, parts[2], sources, description)


def make_split(
    catalog: ScannedCatalog, sources: Sequence[str], seed: int = 0, stored: Mapping[str, Any] | None = None
) -> Split:
    """Split a data set, using its predefined splits where it has them.

    From a source without validation images, 10% of each class is sampled. Groups and related images stay together.

    Args:
        catalog: The data set.
        sources: The source domains.
        seed: Seeds the draw.
        stored: The description of a stored run's split, whose draw is repeated.

    Returns:
        The split.

    Raises:
        InputError: If a source is unknown or has no labelled training image.
    """
    names = resolve_source_names(catalog, sources)
    domain_masks = {
        name: catalog.labelled & (catalog.domain == index) for index, name in enumerate(catalog.domain_names)
    }
    in_source = np.any([domain_masks[name] for name in names], axis=0)
    train = in_source & np.isin(catalog.split, ("", "train"))
    val = in_source & (catalog.split == "val")
    source_test = in_source & ~train & ~val
    for name in names:
        if not (train & domain_masks[name]).any():
            raise InputError(f"The domain {name!r} has no labelled training images, so it cannot be a source.")

    sampled_sources = [name for name in names if not (val & domain_masks[name]).any()]
    groups = catalog.groups
    pools = {name: train & domain_masks[name] for name in sampled_sources}
    grouped = [name for name in sampled_sources if groups and (groups.index[pools[name]] >= 0).any()]
    related = None
    if sampled_sources:
        is_validation, related = _draw_validation(catalog, train, pools, grouped, seed, stored)
        train = train & ~is_validation
        val = val | is_validation

    if catalog.masks:
        scored_indices = get_held_out_indices(catalog)
    else:
        scored_indices = {name: np.flatnonzero(mask) for name, mask in domain_masks.items()}
    targets = {name: indices for name, indices in scored_indices.items() if name not in names and len(indices)}
    split = Split.from_masks(
        train, val, source_test, targets, names, sampled_sources, seed, "grouped" if grouped else "stratified"
    )
    if groups and grouped:
        counts = {side: len(set(groups.index[mask].tolist()) - {-1}) for side, mask in (("train", train), ("val", val))}
        split.description["groups"] = {"column": groups.column, **counts}
    if related:
        split.description["related"] = related
    return split


def _draw_validation(
    catalog: ScannedCatalog,
    train: np.ndarray,
    pools: dict[str, np.ndarray],
    grouped: list[str],
    seed: int,
    stored: Mapping[str, Any] | None,
) -> tuple[np.ndarray, dict[str, Any] | None]:
    """Return a mask of the validation images, and a record of the related images if there are any.

    The record holds the mask, because the search is in floating point and may differ on another machine.
    """
    pool = np.any(list(pools.values()), axis=0)
    if stored and "related" in stored:
        packed = np.frombuffer(zlib.decompress(base64.b64decode(stored["related"]["validation_mask"])), np.uint8)
        return pool & np.unpackbits(packed, count=len(catalog)).astype(bool), stored["related"]

    image_scan = catalog.scan
    digests = image_scan.digests
    clusters, separated_count = (digests, 0) if stored else cluster_related_images(catalog, image_scan, train)
    has_related = len(np.unique(clusters[train])) < len(np.unique(digests[train]))
    if not has_related:
        clusters = digests

    is_validation = np.zeros(len(catalog), dtype=bool)
    # Groups may span the sources, so all sources with groups are sampled together.
    grouped_pool = np.any([is_validation, *(pools[name] for name in grouped)], axis=0)
    if grouped:
        is_validation = sample_groups(catalog, grouped_pool, train, clusters, VALIDATION_FRACTION, seed)
        if has_related and not is_validation.any():  # the related images connect all groups
            is_validation = sample_groups(catalog, grouped_pool, train, digests, VALIDATION_FRACTION, seed)
            separated_count = int(np.isin(clusters[train & ~is_validation], clusters[is_validation]).sum())
    if has_related:
        is_validation |= draw_clusters(
            catalog, pool & ~grouped_pool, train, clusters, digests, VALIDATION_FRACTION, seed
        )
    else:
        for name in pools.keys() - grouped:
            is_validation[_sample_stratified(np.flatnonzero(pools[name]), catalog.label, digests, seed)] = True
    is_validation &= ~np.isin(
        digests, digests[train & ~is_validation]
    )  # an identical image of another class or source is a training image
    if not has_related and not separated_count:
        return is_validation, None

    sizes = np.unique(clusters[train], return_counts=True)[1]
    return is_validation, {
        "cluster_count": int((sizes > 1).sum()),
        "image_count": int(sizes[sizes > 1].sum()),
        "separated_count": separated_count,
        "validation_mask": base64.b64encode(zlib.compress(np.packbits(is_validation).tobytes())).decode(),
    }


def get_held_out_indices(catalog: Catalog) -> dict[str, np.ndarray]:
    """Return each domain's test images, or else its validation images, or else all of its images."""
    split_ranks = np.select([np.isin(catalog.split, ("", "train")), catalog.split == "val"], [0, 1], 2)
    members = {catalog.domain_names[domain]: catalog.domain == domain for domain in np.unique(catalog.domain)}
    return {name: np.flatnonzero(mask & (split_ranks == split_ranks[mask].max())) for name, mask in members.items()}


def select_held_out(catalog: Catalog) -> Catalog:
    """Return the part of `catalog` that `get_held_out_indices` selects."""
    return catalog.select(np.sort(np.concatenate(list(get_held_out_indices(catalog).values()))))


def shuffle_identities(identities: Iterable[str], seed: int) -> list[str]:
    """Sort `identities` by the SHA-256 of `seed:identity`, which is the same on every machine."""
    return sorted(set(identities), key=lambda name: hashlib.sha256(f"{seed}:{name}".encode()).digest())


def resolve_source_names(catalog: Catalog, sources: Sequence[str]) -> list[str]:
    """Resolve the requested source domains.

    Args:
        catalog: The data set.
        sources: Domain names, optionally joined by "+". "all" is every trainable domain, unless one has that name.

    Returns:
        The domain names, in the order of `catalog`.

    Raises:
        InputError: If a name is unknown, or `sources` is empty and the data has several domains.
    """
    requested = [sources] if isinstance(sources, str) else list(sources)
    requested = [part for name in requested for part in ([name] if name in catalog.domain_names else name.split("+"))]
    if not requested and len(catalog.domain_names) > 1:
        raise InputError(f"Choose the domain to train on with `source`: {', '.join(catalog.domain_names)}, or {ALL}.")
    selected: set[str] = set()
    for name in requested:
        selects_all = normalize_name(name) == ALL and ALL not in map(normalize_name, catalog.domain_names)
        selected.update(catalog.trainable_domains if selects_all else [catalog.resolve_domain_name(name)])
    return [name for name in catalog.domain_names if name in selected or not selected]


def _sample_stratified(indices: np.ndarray, labels: np.ndarray, digests: np.ndarray, seed: int) -> list[int]:
    """Sample 10% of each class: at least one distinct image, and never all of them.

    Images are ranked by a hash of their pixels and `seed`, so file names and file order have no effect.
    """
    classes: dict[int, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, label, digest in zip(
        *(array.tolist() for array in (indices, labels[indices], digests[indices])), strict=True
    ):
        classes[label][hashlib.sha256(b"%d:%s" % (seed, digest)).digest()].append(index)
    sampled_indices: list[int] = []
    for indices_by_rank in classes.values():
        if len(indices_by_rank) < 2:
            continue
        copies = [indices_by_rank[rank] for rank in sorted(indices_by_rank)]
        quota = max(1, round(VALIDATION_FRACTION * sum(map(len, copies))))
        class_sample: list[int] = []
        for group in copies:
            if len(class_sample) + len(group) <= quota:
                class_sample += group
        smallest = min(copies, key=len)
        sampled_indices += class_sample or smallest
    return sampled_indices


def sample_groups(
    catalog: Catalog, pool: np.ndarray, train: np.ndarray, clusters: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Sample whole groups for validation. Every class retains a group for training.

    Args:
        catalog: A data set with `groups`.
        pool: A mask of the images to sample from.
        train: A mask of all training images. A group that has one outside `pool` is not sampled.
        clusters: Each image's cluster. Groups that share a cluster are sampled as one unit.
        fraction: The approximate fraction of `pool` to sample.
        seed: Seeds the sample.

    Returns:
        A mask of the sampled images.
    """
    units = _merge_linked_groups(catalog, train, clusters)
    is_eligible = pool & ~np.isin(units, units[train & ~pool])
    for label in np.unique(catalog.label[is_eligible]):
        class_units = np.unique(units[train & (catalog.label == label)])
        if len(class_units) == 1:
            is_eligible &= units != class_units[0]
    indices = np.flatnonzero(is_eligible)
    is_sampled = np.zeros(len(catalog), dtype=bool)
    if not len(indices):
        return is_sampled

    labels = catalog.label + 1
    class_sizes = np.bincount(labels[train])
    strata = (catalog.domain * len(class_sizes) + labels)[indices]
    target_count = fraction * pool.sum()
    folds = []
    for fold in _make_folds(strata, units[indices], min(target_count / len(indices), 0.5), seed):
        class_counts = np.bincount(labels[indices[fold]], minlength=len(class_sizes))
        if len(fold) and (class_counts < np.maximum(class_sizes, 1)).all():
            folds.append(indices[fold])

    def rank_fold(fold: np.ndarray) -> tuple[bool, int, bool]:
        """Prefer at most half of the pool, then more classes, then at most twice `target_count`."""
        return 2 * len(fold) > pool.sum(), -len(np.unique(labels[fold])), len(fold) > 2 * target_count

    if folds:
        is_sampled[min(folds, key=rank_fold)] = True
    return is_sampled


def describe_groups(groups: Groups) -> str:
    """Return a one-line description of `groups`."""
    count = format_count(len(groups.names), "group")
    return f"{count} by {groups.column}, each kept on one side of a drawn validation split"


def validate_groups(catalog: Catalog, roles: np.ndarray) -> Iterator[Finding]:
    """Yield findings for groups that span several domains, or several splits. `roles` is each image's split."""
    if not (groups := catalog.groups):
        column = catalog.columns.get("group", "none")
        if column.casefold() != "none":
            summary = (
                f"The group column {column!r} has no effect on the validation split: its values are all equal, all "
                "distinct or all missing. Name a column that identifies the patient, part or video."
            )
            yield Finding("unused-group-column", summary)
        return
    splits_by_group: dict[int, dict[int, set[str]]] = {}  # group -> domain -> splits
    for group, domain, split in set(zip(groups.index.tolist(), catalog.domain.tolist(), roles.tolist(), strict=True)):
        if group >= 0:
            splits_by_group.setdefault(group, {}).setdefault(domain, set()).add(split)
    cases: dict[str, list[str]] = {"split": [], "domain": []}
    for group, splits_by_domain in sorted(splits_by_group.items()):
        split_names = max(map(sorted, splits_by_domain.values()), key=lambda splits: (len(splits), splits))
        domain_names = [catalog.domain_names[domain] for domain in sorted(splits_by_domain)]
        for scope, names in (("split", split_names), ("domain", domain_names)):
            if len(names) > 1:
                cases[scope].append(f"{groups.names[group]}: {format_list(names)}")
    for scope, scope_cases in cases.items():
        if scope_cases:
            count = format_count(len(scope_cases), "group")
            summary = f"{count} by {groups.column} in more than one {scope}, which can inflate scores:"
            yield Finding(f"group-across-{scope}s", summary, scope_cases)
    ungrouped = np.flatnonzero((groups.index < 0) & catalog.labelled)
    if len(ungrouped):
        summary = f"{format_count(len(ungrouped), 'image')} with no {groups.column}, each treated as a separate group:"
        yield Finding("no-group", summary, [catalog.names[index] for index in ungrouped])


def _merge_linked_groups(catalog: Catalog, train: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return a unit index per image, equal for training images that a group or a cluster connects."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    assert catalog.groups
    cluster_indices = np.unique(clusters, return_inverse=True)[1]
    group = catalog.groups.index
    edges = train & (group >= 0)
    size = len(catalog) + len(catalog.groups.names)
    graph = coo_array((np.ones(edges.sum()), (cluster_indices[edges], len(catalog) + group[edges])), shape=(size, size))
    return connected_components(graph, directed=False)[1][cluster_indices]


def _make_folds(strata: np.ndarray, units: np.ndarray, fraction: float, seed: int) -> list[np.ndarray]:
    """Return candidate folds of whole units, as indices into `units`, in a seeded order."""
    from sklearn.model_selection import GroupShuffleSplit, StratifiedGroupKFold

    rng = np.random.default_rng(seed)
    distinct, units = np.unique(units, return_inverse=True)
    if len(distinct) == 1:
        return [np.arange(len(units))]
    units = rng.permutation(len(distinct))[units]
    strata = np.unique(strata, return_inverse=True)[1]
    count = min(round(1 / fraction), len(distinct))
    if len(distinct) > _MAX_STRATIFIED_GROUPS or np.bincount(strata).max() < count:
        splitter = GroupShuffleSplit(10, test_size=max(1, round(fraction * len(distinct))), random_state=0)
    else:
        splitter = StratifiedGroupKFold(count)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a class may be too small to occur in every fold
        folds = [fold for _, fold in splitter.split(units, strata, units)]
    return [folds[index] for index in rng.permutation(len(folds))]
