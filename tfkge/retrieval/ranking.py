"""Filtered ranks: the evaluation protocol, for every scoring backend."""

import numpy as np

from tfkge.data.facts import FactIndex
from tfkge.retrieval import tiles
from tfkge.retrieval.backend import CountingBackend, ScoringBackend
from tfkge.retrieval.tiles import (
    SparseEntries,
    compare_rows,
    parallel_map,
    split_into_batches,
    validate_finite,
)
from tfkge.retrieval.top_k import Answers

_CANDIDATES_PER_COUNT = 2**18  # for a `CountingBackend` backend
_MIN_HUB_ANSWERS = 1000  # a query with more known answers is scored once for all of them


def compute_filtered_ranks(
    backend: ScoringBackend,
    queries: np.ndarray,
    known: FactIndex,
    candidates: np.ndarray | None = None,
) -> np.ndarray:
    """Computes the filtered rank of each answer. Ties take their mean rank.

    Args:
        backend: gives the scores.
        queries: `[n, 3]` (entity, relation, answer) ids.
        known: the answers to filter out, which must include those of `queries`.
        candidates: sorted, distinct entity ids; by default every entity.

    Returns:
        `[n]` ranks, from 1.
    """
    pool = np.arange(backend.num_entities, dtype=np.int32) if candidates is None else candidates
    count_higher = None
    if isinstance(backend, CountingBackend):
        entities = pool if candidates is None else np.union1d(pool, queries[:, 2])
        count_higher = backend.make_counter(entities)

    def rank_batch(rows: np.ndarray) -> None:
        batch, filtered = queries[rows], SparseEntries.from_answers(queries[rows], known)
        if count_higher is None:
            ranks[rows] += _count_higher_in_tiles(backend, batch, pool, filtered)
            return
        for ids in split_into_batches(pool, _CANDIDATES_PER_COUNT):
            ranks[rows] += validate_finite(count_higher(batch, ids, filtered.locate(ids)[0]))

    def rank_hub(rows: np.ndarray) -> None:
        query, targets = queries[rows[:1], :2], queries[rows, 2]
        score_tile, ids = backend.encode(query), np.union1d(pool, targets)
        scores = np.hstack(
            [score_tile(x)[0] for x in split_into_batches(ids, 16 * backend.tile_width)]
        )
        others = np.setdiff1d(pool, known.get_answers(*query.T)[1], assume_unique=True)
        competitors = Answers(np.zeros_like(others), others, scores[ids.searchsorted(others)])
        ranks[rows] += competitors.count_higher(0, scores[ids.searchsorted(targets)])

    # Queries of one relation share most of their known answers, which keeps the filter small.
    order, ranks = np.lexsort(queries[:, :2].T), np.ones(len(queries))
    is_hub = known.counts(*queries[order, :2].T) > _MIN_HUB_ANSWERS
    parallel_map(rank_batch, split_into_batches(order[~is_hub], tiles.QUERIES_PER_TILE))
    if len(hubs := order[is_hub]):
        boundaries = np.flatnonzero(np.diff(queries[hubs, :2], axis=0).any(1)) + 1
        parallel_map(rank_hub, np.split(hubs, boundaries))
    return ranks


def _count_higher_in_tiles(
    backend: ScoringBackend, batch: np.ndarray, pool: np.ndarray, filtered: SparseEntries
) -> np.ndarray:
    score_tile, counts = backend.encode(batch[:, :2]), np.zeros(len(batch))
    # The targets are scored in a wide tile, so that they are rounded as their competitors are.
    ids = np.union1d(batch[:, 2], pool[: backend.tile_width])
    target_scores = np.take_along_axis(score_tile(ids), ids.searchsorted(batch[:, 2:]), axis=1)
    for ids in split_into_batches(pool, backend.tile_width):
        tile, (masked, _) = score_tile(ids), filtered.locate(ids)
        for comparison, weight in (np.greater, 1.0), (np.equal, 0.5):
            mask = compare_rows(comparison, tile, target_scores)
            mask[masked] = False
            if mask.any():  # packed bits are several times faster to sum than bytes
                counts += weight * np.bitwise_count(np.packbits(mask, axis=1)).sum(1, np.int32)
    return counts
