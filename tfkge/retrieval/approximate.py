"""Approximate top-k retrieval with a FAISS inverted-file index.

k-means partitions the entities. A query scans the clusters whose centroids it scores highest, and
the backend rescores the best of their members. So answers may be missing, but no score changes.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from tfkge.data.facts import FactIndex
from tfkge.retrieval.backend import InnerProductBackend
from tfkge.retrieval.tiles import SparseEntries, parallel_map, split_into_batches
from tfkge.retrieval.top_k import Answers
from tfkge.utils.errors import import_extra

MAX_SCANNED_ENTITIES = 200_000  # for each query, so a smaller graph is searched exhaustively

_SAMPLES_PER_CLUSTER, _KMEANS_ITERATIONS = 64, 10
_ENTITY_BATCH_SIZE, _QUERY_BATCH_SIZE = 256, 32


class Clusters(NamedTuple):
    """The costly part of an index, which is stored."""

    centroids: np.ndarray  # [clusters, width]
    assignments: np.ndarray  # [entities]


def import_faiss() -> Any:
    return import_extra("faiss", "Approximate search", "faiss-cpu")


def cluster_entities(backend: InnerProductBackend) -> Clusters:
    """Runs k-means on a sample of the entities, and assigns each entity to its nearest centroid."""
    count = backend.num_entities
    cluster_count = math.ceil(count**0.5 / 2)
    sample_size = min(count, cluster_count * _SAMPLES_PER_CLUSTER)
    points = backend.gather_points(np.random.default_rng(0).choice(count, sample_size, False))
    kmeans = import_faiss().Kmeans(
        points.shape[1], cluster_count, niter=_KMEANS_ITERATIONS, min_points_per_centroid=1
    )
    kmeans.train(points)
    centroids, offsets = kmeans.centroids, np.vecdot(kmeans.centroids, kmeans.centroids) / 2

    def assign_batch(ids: np.ndarray) -> np.ndarray:
        """Is four times faster than `kmeans.assign` above 32 dimensions."""
        products = backend.gather_points(ids) @ centroids.T
        return np.subtract(products, offsets, out=products).argmax(1).astype(np.int32)

    batches = split_into_batches(np.arange(count), _ENTITY_BATCH_SIZE)
    return Clusters(centroids, np.concatenate(parallel_map(assign_batch, batches)))


def build_index(backend: InnerProductBackend, clusters: Clusters) -> Any:
    """Builds a `faiss.IndexIVFFlat` of the augmented points, in memory."""
    faiss, centroids = import_faiss(), backend.augment_points(clusters.centroids)
    cluster_count, width = centroids.shape
    quantizer = faiss.IndexFlatIP(width)
    quantizer.add(centroids)
    index = faiss.IndexIVFFlat(quantizer, width, cluster_count, faiss.METRIC_INNER_PRODUCT)
    # In this order each list is filled at once, which spares the memory of growing it.
    order = np.argsort(clusters.assignments.astype(np.uint16), kind="stable")
    bounds = np.cumsum(np.bincount(clusters.assignments, minlength=cluster_count))
    for cluster, ids in enumerate(np.split(order, bounds[:-1])):
        codes = backend.augment_points(backend.gather_points(ids)).view(np.uint8)
        index.invlists.add_entries(cluster, len(ids), faiss.swig_ptr(ids), faiss.swig_ptr(codes))
    index.ntotal = len(order)
    return index


@dataclasses.dataclass(frozen=True)
class ApproximateRetriever:
    """A `Retriever` over all entities, whose cost hardly grows with their number.

    Attributes:
        backend: gives the scores.
        index: the result of `build_index` for `backend`.
        excluded: the answers that each query must not return.
    """

    backend: InnerProductBackend
    index: Any
    excluded: FactIndex | None = None

    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Implements `Retriever.search`. A query's answers do not depend on the other queries."""

        def search_batch(rows: np.ndarray) -> Answers:
            answers = self._search_batch(queries[rows], k)
            return answers._replace(query=rows[answers.query])

        batches = split_into_batches(np.arange(len(queries)), _QUERY_BATCH_SIZE)
        return Answers.concatenate(parallel_map(search_batch, batches)).to_padded(len(queries), k)

    def _search_batch(self, queries: np.ndarray, k: int) -> Answers:
        coefficients, score_tile = self.backend.encode_linear(queries)
        counts = self.excluded.counts(*queries.T) if self.excluded else np.zeros(len(queries), int)
        # The index does not have the own entity's score, so that entity is always rescored.
        retrieved = [
            np.union1d(self._search_index(row, k + int(count) + 1), entity)
            for row, count, entity in zip(coefficients, counts, queries[:, 0], strict=True)
        ]
        candidates = np.unique(np.concatenate(retrieved)).astype(np.int32)
        is_kept = np.stack([np.isin(candidates, ids) for ids in retrieved])
        is_kept[SparseEntries.from_answers(queries, self.excluded).locate(candidates)[0]] = False
        rows, columns = np.nonzero(is_kept)
        scores = score_tile(candidates)[rows, columns]
        return Answers(rows, candidates[columns], scores).select_top_k(k)

    def _search_index(self, coefficients: np.ndarray, count: int) -> np.ndarray:
        limits = import_faiss().SearchParametersIVF(
            nprobe=self.index.nlist, max_codes=max(MAX_SCANNED_ENTITIES, 4 * count)
        )
        _, ids = self.index.search(coefficients[None].astype(np.float32), count, params=limits)
        return ids[ids >= 0]
