"""The re-identification protocol: the split by identity, and the queries and gallery of a set of images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from advstyle.data.findings import Finding, format_count
from advstyle.data.scan import ScannedCatalog
from advstyle.data.split import (
    VALIDATION_FRACTION,
    Split,
    get_held_out_indices,
    resolve_source_names,
    shuffle_identities,
)
from advstyle.errors import InputError


@dataclass(frozen=True, eq=False)
class Search:
    """A retrieval problem. `query` and `gallery` index the images; the other arrays have one entry per image."""

    query: np.ndarray
    gallery: np.ndarray
    identity: np.ndarray
    view: np.ndarray  # gallery images with the query's identity and view are excluded

    @classmethod
    def from_catalog(cls, catalog: ScannedCatalog, indices: np.ndarray) -> "Search":
        """Build the search over the images at `indices`.

        An image in neither the query nor the gallery split is used as both.
        The view is the camera. In a domain with at most one camera it is the image's digest, so that no image matches
        itself.
        """
        split = catalog.split[indices]
        domain = catalog.domain[indices]
        view = catalog.camera[indices]
        for in_domain in (domain == domain_index for domain_index in np.unique(domain)):
            if np.ptp(view[in_domain]) == 0:
                view[in_domain] = np.unique(catalog.scan.digests[indices[in_domain]], return_inverse=True)[1]
        return cls(np.flatnonzero(split != "gallery"), np.flatnonzero(split != "query"), catalog.label[indices], view)

    def get_matchable_queries(self) -> np.ndarray:
        """Return the queries that have a match in the gallery."""
        pairs = np.unique(np.stack([self.identity, self.view], 1), axis=0, return_inverse=True)[1].ravel()
        same_identity, same_view = (
            np.bincount(codes[self.gallery], minlength=codes.max(initial=0) + 1)[codes[self.query]]
            for codes in (self.identity, pairs)
        )
        return self.query[same_identity > same_view]


def split_identities(catalog: ScannedCatalog, sources: Sequence[str], seed: int = 0) -> Split:
    """Split a data set by its declared splits. A source without any holds out a tenth of its identities.

    Args:
        catalog: The data set.
        sources: The names of the source domains.
        seed: Seeds the selection of validation identities.

    Raises:
        InputError: If a source has no training images.
    """
    names = resolve_source_names(catalog, sources)
    in_source = np.isin(catalog.domain, [catalog.domain_names.index(name) for name in names])
    train = in_source & np.isin(catalog.split, ("", "train"))
    val = in_source & (catalog.split == "val")
    source_test = in_source & ~train & ~val
    sampled_domains = []
    for name in names:
        in_domain = catalog.domain == catalog.domain_names.index(name)
        if not (train & in_domain).any():
            raise InputError(f"The domain {name!r} has no training images, so it cannot be a source.")
        if train[in_domain].all():
            sampled_domains.append(name)
            val |= np.isin(catalog.label, _sample_validation_identities(catalog, np.flatnonzero(in_domain), seed))
    targets = {name: indices for name, indices in get_held_out_indices(catalog).items() if name not in names}
    return Split.from_masks(train & ~val, val, source_test, targets, names, sampled_domains, seed, method="identities")


def _sample_validation_identities(catalog: ScannedCatalog, indices: np.ndarray, seed: int) -> list[int]:
    """Sample a tenth of the matchable identities, and at least two. Return none if fewer than two would remain."""
    search = Search.from_catalog(catalog, indices)
    # Strip the domain prefix, so that renaming a directory does not change the sample.
    labels = {
        catalog.classes[label].rpartition("/")[2]: label
        for label in np.unique(search.identity[search.get_matchable_queries()])
    }
    count = max(2, round(VALIDATION_FRACTION * len(labels)))
    return [labels[name] for name in shuffle_identities(labels, seed)[:count]] if len(labels) >= count + 2 else []


def validate_search(catalog: ScannedCatalog, name: str, indices: np.ndarray) -> Iterator[Finding]:
    """Report missing cameras and unmatched queries among the images at `indices` of the domain `name`."""
    search = Search.from_catalog(catalog, indices)
    has_multiple_cameras = np.ptp(catalog.camera[indices]) > 0
    if not has_multiple_cameras:
        cameras = "no cameras" if catalog.camera[indices[0]] < 0 else "one camera"
        yield Finding("one-camera", f"{name} has {cameras}, so any other picture of an identity counts as a match.")
    unmatched = np.setdiff1d(search.query, search.get_matchable_queries())
    match = (
        "an image of its identity from another camera" if has_multiple_cameras else "another picture of its identity"
    )
    if len(unmatched) == len(search.query):
        advice = "Add some, or remove the camera column." if has_multiple_cameras else "Add some."
        yield Finding("no-match", f"No query in {name} has a match in the gallery: {match}. {advice}", fatal=True)
    elif len(unmatched):
        summary = f"In {name}, {format_count(len(unmatched), 'image')} will not count as queries, lacking {match}:"
        yield Finding("unmatched-query", summary, [catalog.names[index] for index in indices[unmatched]])
