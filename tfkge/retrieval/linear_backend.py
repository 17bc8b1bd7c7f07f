"""Scores by one BLAS product, for a similarity that is linear in the candidate's values.

Such a score is <a, (|t|², bias, t)> + b, plus c for the query's own entity. The coefficients a, b
and c are read from the model's formula, which is therefore not repeated here.

Its rank counter takes about 30% less CPU time than comparing whole tiles, for AffE on WN18RR.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tfkge.backend import tf
from tfkge.layers import Candidates
from tfkge.models.link_model import LinkModel
from tfkge.retrieval.backend import RankCounter, TileScorer
from tfkge.retrieval.tiles import SparseEntries, split_into_batches, validate_finite

_COPY_BATCH_SIZE = 2**16
_MAX_COUNTER_WIDTH = 2016  # below 8 × 256, so that a byte of a partial count cannot overflow
_EPSILON = np.finfo(np.float32).eps


class LinearBackend:
    """A `ScoringBackend` on a snapshot of the entity rows.

    BLAS rounds each column of a product differently, so both methods take care to preserve ties.

    Args:
        model: has a similarity that is marked `linear_in_candidates`.
        formula: `compute_linear_coefficients`, traced for `model`.
        entities: the sorted ids of all future candidates and answers, or None for every entity.
    """

    tile_width = 1024  # a tile then fits in the L2 cache

    def __init__(self, model: LinkModel, formula: Callable, entities: np.ndarray | None) -> None:
        self.num_entities, self.num_relations = model.num_entities, model.num_relations
        self._formula, self._entities = formula, entities
        ids = np.arange(model.num_entities) if entities is None else entities
        self._table = np.ones((len(ids), model.dim + 3), np.float32)
        for batch in split_into_batches(np.arange(len(ids)), _COPY_BATCH_SIZE):
            _, vectors, biases = map(
                np.asarray, model.gather_entity_rows(tf.constant(ids[batch], "int32"))
            )
            block = self._table[batch[0] : batch[-1] + 1]
            block[:, 0], block[:, 2:-1] = np.einsum("ij,ij->i", vectors, vectors), vectors
            block[:, 1] = biases[:, 1] if model.bias else 0
        self._max_magnitude = np.maximum(self._table.max(), -self._table.min())

    def encode(self, queries: np.ndarray) -> TileScorer:
        """Implements `ScoringBackend.encode`. Duplicate rows are scored in float64, to tie."""
        weights, self_terms = self._compute_coefficients(queries)
        self_entries = SparseEntries(np.arange(len(queries)), queries[:, 0])

        def score_tile(candidates: np.ndarray) -> np.ndarray:
            indices = self._get_indices(candidates)
            tile = weights @ (rows := self._table[indices]).T
            if (mask := self._may_be_duplicate[indices]).any():
                tile[:, mask] = weights @ rows[mask].astype(np.float64).T
            cells, _ = self_entries.locate(candidates)
            tile[cells] += self_terms[cells[0]]
            return tile

        return score_tile

    def make_counter(self, entities: np.ndarray) -> RankCounter:
        """Implements `CountingBackend.make_counter`."""
        return self._count_higher

    def _count_higher(self, queries: np.ndarray, candidates: np.ndarray, masked: tuple) -> Any:
        """Subtracts the target score inside the product, which leaves only signs to count.

        A score within the product's rounding error of the target is a tie.
        """
        weights, self_terms = self._compute_coefficients(queries)
        weights[:, -1] = self_terms * (queries[:, 2] == queries[:, 0])  # b changes no rank
        terms = weights * self._table[self._get_rows(queries[:, 2])].astype(np.float64)
        tolerance = np.abs(terms).sum(1) * _EPSILON * terms.shape[1] ** 0.5
        weights[:, -1] = tolerance - terms.sum(1)
        # As an unsigned integer, a negative float is larger than any positive one.
        max_tie = (2 * tolerance).astype(np.float32).view(np.uint32)
        used = slice(0 if weights[:, :2].any() else 2, None)
        table = self._table[self._get_indices(candidates)][:, used]
        width = -(-len(table) // (32 * -(-len(table) // _MAX_COUNTER_WIDTH))) * 32

        # The self terms and the mask, as additions to flat tile indices, in the order of the tiles.
        cells, _ = SparseEntries(np.arange(len(queries)), queries[:, 0]).locate(candidates)
        addends = np.append(self_terms[cells[0]], np.full(len(masked[0]), -np.inf, np.float32))
        rows, columns = np.hstack([cells, masked])
        order = np.argsort(columns, kind="stable")
        bounds = columns[order].searchsorted(range(0, len(table) + width, width))
        indices, addends = (rows * width + columns % width)[order], addends[order]

        tile = np.empty((len(queries), width), np.float32)
        mask, bits = np.empty(tile.shape, bool), tile.view(np.uint32)
        counts, ties = np.zeros((len(queries), 8), np.int32), np.zeros(len(queries))
        weights = weights[:, used]
        for index, (start, stop) in enumerate(itertools.pairwise(bounds)):
            block = table[index * width : (index + 1) * width]
            np.matmul(weights, block.T, out=tile[:, : len(block)])
            tile[:, len(block) :] = -1
            np.add.at(tile.ravel(), indices[start:stop], addends[start:stop])
            # Summing eight bytes at a time is faster, and gives eight partial counts.
            np.greater_equal(tile, 0, out=mask)
            counts += mask.view(np.uint64).sum(axis=1, keepdims=True).view(np.uint8)
            for row in (bits.min(axis=1) <= max_tie).nonzero()[0]:
                ties[row] += np.count_nonzero(bits[row] <= max_tie[row])
        return counts.sum(axis=1) - ties / 2

    def _compute_coefficients(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns `[batch, dim + 3]` a and b, and `[batch]` c."""
        coefficients = self._formula(*map(tf.constant, queries.T[:2].astype(np.int32))).numpy()
        validate_finite(np.abs(coefficients).sum(1) * self._max_magnitude)  # bounds every score
        return np.ascontiguousarray(coefficients[:, :-1]), coefficients[:, -1]

    def _get_indices(self, ids: np.ndarray) -> np.ndarray | slice:
        """Maps sorted, distinct `ids` to table rows, as a slice if that avoids a copy."""
        first, last = self._get_rows(ids[[0, -1]])
        return slice(first, last + 1) if last - first < len(ids) else self._get_rows(ids)

    def _get_rows(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._entities is None else self._entities.searchsorted(ids)

    @functools.cached_property
    def _may_be_duplicate(self) -> np.ndarray:
        """Whether another row has the same first two vector components."""
        keys = self._table[:, 2:4].copy().view(np.int64)[:, 0]
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return counts[inverse] > 1


def compute_linear_coefficients(
    model: LinkModel, entities: tf.Tensor, relations: tf.Tensor
) -> tf.Tensor:
    """Computes `[batch, dim + 4]` (a, b, c) from the scores of unit candidates."""
    units = np.eye(model.dim + 4, dtype=np.float32)
    probes = Candidates(tf.constant(units[:, 2:-2]), units[1], lambda: units[-1])
    probes.squared_norm = units[0]
    query = model.encode_query(*model.gather_query_rows(entities, relations))
    scores = model.score_candidates(query, probes)
    return scores - scores[:, -2:-1] * (1 - units[-2])
