"""Baselines without training: answer frequency, and common neighbours."""

from typing import TYPE_CHECKING

import numpy as np

from tfkge.data.facts import FactIndex, add_reciprocals, expand_ranges, find_unique_rows
from tfkge.retrieval.backend import TileScorer
from tfkge.retrieval.top_k import Answers

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_DEGREE = 256  # a hub contributes a fixed random sample of its neighbours
MAX_SIMILAR_ENTITIES = 256
QUERY_BATCH_SIZE = 512


class Popularity:
    """Scores an answer by its count for the relation in `[n, 3]` facts, whatever the entity."""

    tile_width = 4096

    def __init__(self, facts: np.ndarray, num_entities: int, num_relations: int) -> None:
        self.num_entities, self.num_relations = num_entities, num_relations
        self._index = FactIndex(add_reciprocals(facts, num_relations)[:, [1, 2, 0]])
        self._relations, self._answers = self._index.entities, self._index.relations

    def counts(self, relations: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Counts how often each entity answers each relation. The arguments broadcast."""
        return self._index.counts(relations, answers)

    def encode(self, queries: np.ndarray) -> TileScorer:
        distinct, rows = np.unique(queries[:, 1], return_inverse=True)
        return lambda ids: self.counts(distinct[:, None], ids).astype(np.float32)[rows]

    def observed(self, relations: np.ndarray) -> np.ndarray:
        """Returns the sorted ids of the entities that answer any of `relations`."""
        return np.unique(self._answers[np.isin(self._relations, relations)])

    def count_range_sizes(self) -> np.ndarray:
        """Returns `[2R]`: how many entities answer each relation and reciprocal."""
        return np.bincount(self._relations, minlength=2 * self.num_relations)

    def compute_ranks(
        self,
        queries: np.ndarray,
        known: FactIndex,
        is_candidate: np.ndarray,
        max_count: float = np.inf,
    ) -> np.ndarray:
        """Computes the filtered ranks of `[n, 3]` queries.

        Args:
            known: the answers to filter out, which include those of `queries`.
            is_candidate: bool `[entities]`.
            max_count: counts are clipped to it, so 0 ties all entities and 1 ties the range.
        """
        targets = self.counts(queries[:, 1], queries[:, 2]).clip(max=max_count)
        is_kept = is_candidate[self._answers]
        relations, counts = self._relations[is_kept], np.diff(self._index.starts)[is_kept]
        scores = Answers(relations, self._answers[is_kept], counts.clip(max=max_count))
        higher = scores.count_higher(queries[:, 1], targets)
        zero_counts = is_candidate.sum() - np.bincount(relations, minlength=2 * self.num_relations)
        higher += (targets == 0) * zero_counts[queries[:, 1]] / 2
        distinct, indices = find_unique_rows(queries[:, :2])
        rows, ids = known.get_answers(*distinct.T)
        rows, ids = rows[is_candidate[ids]], ids[is_candidate[ids]]
        known_counts = self.counts(distinct[rows, 1], ids).clip(max=max_count)
        return 1 + higher - Answers(rows, ids, known_counts).count_higher(indices, targets)


class Neighborhood:
    """Scores an answer by resource allocation and nearest neighbours, on `[n, 3]` facts.

    The similarity of two entities is the sum of 1 / degree over their common neighbours, in any
    relation and direction. Each of the entities most similar to the query's entity passes its
    similarity to itself, if it is in the relation's range, and in equal parts to its own answers
    to the relation. The first term closes triangles, and the second serves bipartite graphs.
    The query's own entity scores 0.

    Args:
        observed: rank the relation's range above all other entities.
    """

    def __init__(
        self, facts: np.ndarray, num_entities: int, num_relations: int, observed: bool = False
    ) -> None:
        from scipy.sparse import csr_array  # answering queries does not need SciPy

        index = self._index = FactIndex.from_triples(facts, num_relations)
        self._popularity, self._observed = Popularity(facts, num_entities, num_relations), observed
        ones, shape = np.ones(len(index.answers), np.float32), (num_entities, num_entities)
        starts = index.starts[index.compute_entity_offsets(num_entities)]
        edges = csr_array((ones, index.answers, starts), shape, copy=True)
        edges.sum_duplicates()
        self._edges = _to_transitions(edges)
        shape = len(index.entities), num_entities
        self._answers = _to_transitions(csr_array((ones, index.answers, index.starts), shape))

    def compute_scores(self, queries: np.ndarray) -> "csr_array":
        """Computes sparse `[n, entities]` scores for `[n, 2]` queries."""
        from scipy.sparse import csr_array

        entities, indices = np.unique(queries[:, 0], return_inverse=True)
        similar = self._edges[entities] @ self._edges
        for start, end in zip(similar.indptr, similar.indptr[1:], strict=False):
            if end - start > MAX_SIMILAR_ENTITIES:
                row = similar.data[start:end]
                row[row.argpartition(-MAX_SIMILAR_ENTITIES)[:-MAX_SIMILAR_ENTITIES]] = 0
        similar.eliminate_zeros()
        similar = similar[indices]
        relations = np.repeat(queries[:, 1], np.diff(similar.indptr))
        groups, has_answers = self._index.find_groups(similar.indices, relations)
        shape = len(queries), self._answers.shape[0]
        voters = csr_array(
            (similar.data * has_answers, groups * has_answers, similar.indptr.copy()), shape
        )
        voters.eliminate_zeros()
        similar.data *= self._popularity.counts(relations, similar.indices) > 0
        scores = similar + voters @ self._answers
        scores.data *= scores.indices != np.repeat(queries[:, 0], np.diff(scores.indptr))
        return scores

    def compute_ranks(
        self, queries: np.ndarray, known: FactIndex, is_candidate: np.ndarray
    ) -> np.ndarray:
        """Computes the filtered ranks of `[n, 3]` queries, given a bool `[entities]` mask."""
        from scipy.sparse import csr_array

        distinct, indices = find_unique_rows(queries[:, :2])
        higher, positive_counts, targets = np.zeros((3, len(queries)))
        for start in range(0, len(distinct), QUERY_BATCH_SIZE):
            batch = distinct[start : start + QUERY_BATCH_SIZE]
            members = np.flatnonzero((indices >= start) & (indices < start + len(batch)))
            scores, rows = self.compute_scores(batch), indices[members] - start
            targets[members] = scores[rows, queries[members, 2]]
            entries = known.get_answers(*batch.T)
            is_known = csr_array((np.ones(len(entries[0]), bool), entries), scores.shape)
            scores.data *= is_candidate[scores.indices]
            matrix = (scores - scores * is_known).tocoo()
            others = Answers(matrix.row, matrix.col, matrix.data)
            higher[members] = others.count_higher(rows, targets[members])
            positive_counts[members] = np.bincount(others.query, minlength=len(batch))[rows]
        # An answer that scores 0 ties with every other candidate that does.
        mean_ranks = self._popularity.compute_ranks(
            queries, known, is_candidate, int(self._observed)
        )
        is_last = self._observed & (self._popularity.counts(queries[:, 1], queries[:, 2]) == 0)
        zero_ranks = mean_ranks + np.where(is_last, 0, positive_counts / 2)
        return np.where(targets > 0, 1 + higher, zero_ranks)


def _to_transitions(edges: "csr_array") -> "csr_array":
    """Gives each entry 1 / its row's degree, and samples `MAX_DEGREE` entries of longer rows."""
    edges, degrees = edges.copy(), np.diff(edges.indptr)
    edges.data = np.repeat(np.float32(1) / degrees.clip(1).astype(np.float32), degrees)
    hubs = np.flatnonzero(degrees > MAX_DEGREE)
    rows, entries = expand_ranges(edges.indptr[hubs], degrees[hubs])
    shuffled = entries[np.argsort(rows + np.random.default_rng(0).random(len(rows)))]
    edges.data[shuffled[entries - edges.indptr[hubs][rows] >= MAX_DEGREE]] = 0
    edges.eliminate_zeros()
    return edges
