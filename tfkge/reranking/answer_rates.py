"""Good-Turing estimates of how many answers a query lacks.

If facts are missing at random, a query with k answers lacks one at a rate proportional to
(k + 1)·N(k + 1) / N(k), where N(k) queries of its relation have k answers (Good 1953).
"""

from collections.abc import Iterator

import numpy as np

from tfkge.data.facts import FactIndex
from tfkge.retrieval.tiles import parallel_map

MAX_ANSWER_COUNT = 7  # larger counts share the last column of `compute_answer_rates`

_PRIOR_QUERY_COUNT = 5  # smooths the estimate for an answer count that few queries have
_QUERY_BATCH_SIZE = 2**22
# These bound the work on a graph with thousands of relations.
_MAX_RELATION_PAIRS, _MAX_PRODUCT_TERMS, _MIN_RELATED_COUNT = 5e6, 5e7, 8


def compute_answer_rates(index: FactIndex, num_entities: int, num_relations: int) -> np.ndarray:
    """Computes the `[2R, MAX_ANSWER_COUNT + 1]` rates by relation and by known answers."""
    counts, shape = np.diff(index.starts), (2 * num_relations, MAX_ANSWER_COUNT + 1)
    same, larger = np.zeros(shape), np.zeros(shape)
    np.add.at(same, (index.relations, np.minimum(counts, MAX_ANSWER_COUNT)), 1)
    np.add.at(larger, (index.relations, np.minimum(counts - 1, MAX_ANSWER_COUNT)), counts)
    same[:, 0] = num_entities - same.sum(1)
    return ((larger + np.arange(shape[1]).clip(0.1)) / (same + 1)).astype(np.float32)


def find_incomplete_queries(
    index: FactIndex, num_entities: int, num_relations: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the queries that most probably lack an answer.

    Args:
        index: the facts, in both directions.

    Returns:
        Up to `[count, 2]` queries, and their `[count]` rates.
    """
    answer_counts = np.diff(index.starts)
    histogram = FactIndex(np.column_stack([index.relations, answer_counts, index.entities]))
    same, larger = (histogram.counts(index.relations, answer_counts + k) for k in (0, 1))
    rates = (answer_counts + 1) * larger + _PRIOR_QUERY_COUNT * answer_counts
    rates = rates / (same + _PRIOR_QUERY_COUNT)
    queries = np.column_stack([index.entities, index.relations])
    parts, size, threshold = [(queries, rates)], len(rates), 0.0

    def select_top() -> tuple[np.ndarray, np.ndarray]:
        queries, rates = map(np.concatenate, zip(*parts, strict=True))
        top = np.argsort(-rates, kind="stable")[:count]
        return queries[top], rates[top]

    for queries, rates in _estimate_unanswered(index, num_entities, 2 * num_relations):
        if size > 2 * count:  # sorting after every block would take most of the time
            parts, size = [select_top()], count
            threshold = parts[0][1].min(initial=np.inf)
        is_kept = rates > threshold
        parts.append((queries[is_kept], rates[is_kept]))
        size += len(parts[-1][1])
    queries, rates = select_top()
    return queries[rates > 0].astype(np.int32), rates[rates > 0]


def _estimate_unanswered(
    index: FactIndex, num_entities: int, width: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields queries with no answer and their rates, from entities that share a relation."""
    from scipy import sparse

    def to_matrix(values: np.ndarray) -> sparse.csr_array:
        parts = (
            values.astype(np.float32),
            index.relations,
            index.compute_entity_offsets(num_entities),
        )
        return sparse.csr_array(parts, (num_entities, width))

    answer_counts = np.diff(index.starts)
    has_any, has_one = to_matrix(answer_counts > 0), to_matrix(answer_counts == 1)
    # Co-occurrence is counted in the entities with the fewest relations, if not all fit.
    pair_counts = np.diff(has_any.indptr).astype(np.int64) ** 2
    by_count = np.argsort(pair_counts, kind="stable")
    # A graph with few relations has few distinct pairs, however many entities repeat them.
    max_pairs = _MAX_RELATION_PAIRS if width**2 > _MAX_RELATION_PAIRS else np.inf
    counted = np.sort(by_count[np.cumsum(pair_counts[by_count]) <= max_pairs])
    counted_any = has_any[counted]
    odds, both = (counted_any.T @ has_one[counted]).tocoo(), (counted_any.T @ counted_any).tocsr()
    both.sort_indices()
    odds.data /= counted_any.sum(0)[odds.row] - both[odds.row, odds.col] + 1
    # Each relation keeps its most related ones.
    order = np.lexsort((-odds.data, odds.row))
    ranks = np.arange(odds.nnz) - odds.row[order].searchsorted(odds.row[order])
    kept = order[ranks < max(_MIN_RELATED_COUNT, _MAX_PRODUCT_TERMS / has_any.nnz)]
    odds = sparse.csr_array((odds.data[kept], (odds.row[kept], odds.col[kept])), odds.shape)
    normalized = has_any.multiply(1 / np.maximum(has_any.sum(1), 1)[:, None]).tocsr()
    step = 1 + _QUERY_BATCH_SIZE // width

    def compute_block(start: int) -> sparse.coo_array:
        rates = normalized[start : start + step] @ odds
        return (rates - rates.multiply(has_any[start : start + step])).tocoo()

    # Each relation's rates must sum to its N(1). A second pass over the blocks bounds the memory.
    starts = range(0, num_entities, step)
    totals = sum(parallel_map(lambda start: compute_block(start).sum(0), starts))
    scale = has_one.sum(0) / np.maximum(totals, 1e-9)
    for start in starts:
        rates = compute_block(start)
        yield np.column_stack([start + rates.row, rates.col]), rates.data * scale[rates.col]
