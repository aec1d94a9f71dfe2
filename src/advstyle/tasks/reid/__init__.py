"""Re-identification: train a classifier of identities, then retrieve other identities by embedding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from advstyle.data.catalog import Catalog
from advstyle.data.findings import Finding
from advstyle.data.scan import ScannedCatalog
from advstyle.data.split import Split, get_held_out_indices, select_held_out
from advstyle.data.walk import find_images
from advstyle.errors import InputError
from advstyle.metrics import find_nearest, retrieval_scores
from advstyle.runs.formats import SampleImage, Score
from advstyle.settings import ReidSettings
from advstyle.tasks.base import (
    TASKS,
    ClassCounts,
    FileOutputs,
    PredictionRow,
    Reader,
    ScoredSet,
    Task,
    select_evenly_spaced,
)
from advstyle.tasks.reid.protocol import Search, split_identities, validate_search

if TYPE_CHECKING:
    from torch import Tensor, nn

RANKS = (1, 5, 10)
DEFAULT_TOP = 10
SAMPLE_COUNT = 4
SAMPLE_MATCH_COUNT = 5
_QUERY_COLOR = (255, 255, 255)
_CORRECT_COLOR = (0, 114, 178)
_INCORRECT_COLOR = (213, 94, 0)


class RetrievalScore(Score):
    """`count` is the number of queries with a match, so that pooling gives the mean over all of them."""

    gallery: int
    cmc: dict[str, float]  # by rank


@TASKS.register("reid")
class Reid(Task):
    """The classes are the training identities. The model returns their logits in training mode, else embeddings."""

    settings: ReidSettings
    label_noun = "identity"
    metric = "mAP"
    predict_options = ("gallery", "top")
    output_name = "embedding"

    @classmethod
    def split_dataset(
        cls, catalog: ScannedCatalog, sources: Sequence[str], seed: int, stored: Mapping[str, Any] | None = None
    ) -> Split:
        return split_identities(catalog, sources, seed)

    @classmethod
    def get_classes(cls, catalog: Catalog, split: Split) -> list[str]:
        """Return the training identities."""
        return [catalog.classes[label] for label in np.unique(catalog.label[split.train])]

    @classmethod
    def count_classes(cls, catalog: Catalog) -> ClassCounts:
        domain_masks = [catalog.domain == index for index in range(len(catalog.domain_names))]
        columns = (catalog.label, catalog.camera)
        distinct = [
            [len(np.unique(column[in_domain & (column >= 0)])) for in_domain in domain_masks] for column in columns
        ]
        return ClassCounts("", ["identities", "cameras"], np.array(distinct))

    @classmethod
    def validate_labels(cls, catalog: ScannedCatalog) -> Iterator[Finding]:
        is_train = np.isin(catalog.split, ("", "train"))
        if len(np.unique(catalog.label[is_train])) == 1:
            yield Finding(
                "too-few-classes", f"Found 1 identity in {catalog.name}; training needs two or more.", fatal=True
            )
        for name, indices in get_held_out_indices(catalog).items():
            in_domain = catalog.domain == catalog.domain_names.index(name)
            index_sets = [indices]
            if len(val := np.flatnonzero(in_domain & (catalog.split == "val"))) and not np.array_equal(val, indices):
                index_sets.append(val)
            for search_indices in index_sets:
                yield from validate_search(catalog, name, search_indices)
            if len(
                overlap := np.intersect1d(catalog.label[in_domain & is_train], catalog.label[in_domain & ~is_train])
            ):
                summary = f"In {name}, these identities both train and are searched for, which inflates scores:"
                yield Finding("seen-identity", summary, [catalog.classes[label] for label in overlap])

    def build_model(self, weights: str) -> nn.Module:
        from advstyle.tasks.reid import models

        settings = self.settings
        if settings.batch_size < 2:
            raise InputError(
                f"`batch_size={settings.batch_size}` is too small: the embedding's batch norm needs at least 2."
            )
        if settings.backbone in models.OSNET_NAMES:
            if settings.stripes:
                raise InputError(
                    f"`stripes={settings.stripes}` needs a plain vision transformer, not OSNet. Use `stripes=0`."
                )
            return models.create_osnet(settings.backbone, weights, settings.image_size, len(self.classes))
        if settings.stripes:
            return models.StripeEmbedder(self.backbone, weights, len(self.classes), settings.stripes)
        return models.Embedder(self.backbone, weights, len(self.classes))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy, which classifies each stripe separately."""
        stripes = self.settings.stripes
        return super().loss(outputs, targets[:, None].expand(-1, stripes) if stripes else targets)

    def validate_training(self, catalog: Catalog, split: Split) -> None:
        if self.settings.target_limit:
            raise InputError("`target_limit` does not apply to reid: mAP depends on the whole gallery. Omit it.")

    def make_target_reader(self, catalog: Catalog) -> Reader:
        index_by_name = {name: index for index, name in enumerate(self.classes)}
        return np.array([index_by_name.get(name, -1) for name in catalog.classes])[catalog.label].take

    def compute_score(self, records: np.ndarray, catalog: ScannedCatalog, indices: np.ndarray) -> RetrievalScore:
        search = Search.from_catalog(catalog, indices)
        scores = retrieval_scores(
            records[search.query],
            records[search.gallery],
            search.identity[search.query],
            search.identity[search.gallery],
            search.view[search.query],
            search.view[search.gallery],
        )
        cmc = {str(rank): 100 * float(scores.cmc[rank - 1]) for rank in RANKS}
        return {"value": 100 * scores.mean_ap, "count": scores.queries, "gallery": len(search.gallery), "cmc": cmc}

    def render_sample_images(self, scored: ScoredSet) -> list[SampleImage]:
        """Render queries with their nearest gallery images, over a blue bar if correct and an orange bar if not."""
        search = Search.from_catalog(scored.catalog, scored.indices)
        embeddings = scored.records
        samples = []
        queries = search.get_matchable_queries()
        gallery = search.gallery
        sampled_queries = queries[select_evenly_spaced(len(queries), SAMPLE_COUNT)]
        for query, (order, _) in zip(
            sampled_queries, find_nearest(embeddings[sampled_queries], embeddings[gallery], len(gallery)), strict=True
        ):
            ranked = gallery[order]
            is_match = search.identity[ranked] == search.identity[query]
            is_valid = ~is_match | (search.view[ranked] != search.view[query])
            ranked = ranked[is_valid]
            is_match = is_match[is_valid]
            images = scored.pixels(scored.indices[[query, *ranked[:SAMPLE_MATCH_COUNT]]])
            colors = [
                _QUERY_COLOR,
                *(_CORRECT_COLOR if is_correct else _INCORRECT_COLOR for is_correct in is_match[:SAMPLE_MATCH_COUNT]),
            ]
            caption = f"A query and its nearest (blue: right). First match at rank {is_match.argmax() + 1}"
            samples.append(SampleImage(caption, np.concatenate(list(map(_add_color_bar, images, colors)), axis=1)))
        return samples

    def select_evaluation_images(self, catalog: Catalog) -> tuple[Catalog, list[str]]:
        """Select the queries and gallery of each domain, as in training."""
        return select_held_out(catalog), []

    def validate_evaluation(self, catalog: ScannedCatalog) -> Iterator[Finding]:
        for name, indices in get_held_out_indices(catalog).items():
            yield from validate_search(catalog, name, indices)

    def predict(self, paths: Sequence[Path], outputs: FileOutputs, **options: Any) -> Iterator[PredictionRow]:
        if "gallery" not in options:
            if "top" in options:
                raise InputError("`top` needs a `gallery` to search.")
            return _iter_embedding_rows(paths, outputs)
        if (top := options.get("top", DEFAULT_TOP)) < 1:
            raise InputError(f"`top={top}` is invalid: it must be at least 1.")
        return _iter_match_rows(paths, outputs, find_images([options["gallery"]]), top)

    def get_export_metadata(self) -> dict[str, Any]:
        """Return the metadata, which omits the training identities."""
        return {"backbone": self.settings.backbone, "distance": "cosine"}


def _add_color_bar(image: np.ndarray, color: tuple[int, int, int]) -> np.ndarray:
    margin = max(1, len(image) // 32)
    bar = np.full((3 * margin, *image.shape[1:]), color, np.uint8)
    return np.pad(np.concatenate([image, bar]), ((0, 0), (0, margin), (0, 0)), constant_values=255)


def _iter_embedding_rows(paths: Sequence[Path], outputs: FileOutputs) -> Iterator[PredictionRow]:
    for batch, embeddings in outputs(paths):
        columns = [f"e{index}" for index in range(embeddings.shape[1])]
        for path, values in zip(batch, embeddings.tolist(), strict=True):
            yield {"path": path, **dict(zip(columns, values, strict=True))}


def _iter_match_rows(
    paths: Sequence[Path], outputs: FileOutputs, gallery: list[Path], top: int
) -> Iterator[PredictionRow]:
    """Yield the `top` nearest `gallery` images of each path, excluding the query file itself."""
    gallery_paths = []
    gallery_batches = []
    for batch, embeddings in outputs(gallery, "Reading the gallery"):
        gallery_paths += batch
        gallery_batches.append(embeddings.cpu().numpy())
    if not gallery_paths:
        raise InputError("No image of the `gallery` can be read.")
    gallery_embeddings = np.concatenate(gallery_batches)
    resolved_paths = [item.resolve() for item in gallery_paths]
    for batch, embeddings in outputs(paths):
        for path, neighbors in zip(batch, find_nearest(embeddings, gallery_embeddings, top + 1), strict=True):
            query_path = path.resolve()
            matches = [
                (index, similarity)
                for index, similarity in zip(*neighbors, strict=True)
                if resolved_paths[index] != query_path
            ]
            for rank, (index, similarity) in enumerate(matches[:top], 1):
                yield {"path": path, "rank": rank, "match": gallery_paths[index], "similarity": float(similarity)}
