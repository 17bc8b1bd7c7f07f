"""Scores a memory-mapped entity table with NumPy, for a similarity that is linear in it.

Such a score is <a, (t, |t|², bias)> + b, plus c for the query's own entity, as in `LinearBackend`.
Here the coefficients come from the stored program's scores of probe rows, without TensorFlow.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from tfkge.retrieval.backend import TileScorer
from tfkge.retrieval.tiles import SparseEntries, validate_finite

# Maps `[m, dim]` vectors, their `[m, 2 or 0]` biases and `[batch]` relations to the `[batch, m]`
# scores of those rows. The query entities are the first `batch` rows.
RowScorer = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass
class MappedLinearBackend:
    """An `InnerProductBackend` that reads each row in place, and keeps no copy of the table.

    Attributes:
        vectors: `[entities, dim]`.
        biases: `[entities, 2 or 0]`, as a head and as a tail.
        num_relations: without the reciprocals.
        score_rows: the model's formula.
    """

    vectors: np.ndarray
    biases: np.ndarray
    num_relations: int
    score_rows: RowScorer
    tile_width = 2048  # its float64 rows then fit in the L2 cache

    def __post_init__(self) -> None:
        self.num_entities = len(self.vectors)

    def encode(self, queries: np.ndarray) -> TileScorer:
        """Implements `ScoringBackend.encode`."""
        return self.encode_linear(queries)[1]

    def encode_linear(self, queries: np.ndarray) -> tuple[np.ndarray, TileScorer]:
        """Implements `InnerProductBackend.encode_linear`."""
        slopes, bends, heights, self_terms = self._compute_coefficients(queries)
        self_entries = SparseEntries(np.arange(len(queries)), queries[:, 0])

        def score_tile(candidates: np.ndarray) -> np.ndarray:
            first, last = candidates[0], candidates[-1]
            rows = slice(first, last + 1) if last - first < len(candidates) else candidates
            # BLAS rounds each column differently. In float64, equal rows still tie.
            vectors = self.vectors[rows].astype(np.float64)
            tile = slopes @ vectors.T + bends * np.vecdot(vectors, vectors) + heights
            if self.biases.size:
                tile += self.biases[rows, 1]
            cells, _ = self_entries.locate(candidates)
            tile[cells] += self_terms[cells[0]]
            return validate_finite(tile.astype(np.float32))

        return np.hstack([slopes, np.ones_like(bends), bends]), score_tile

    def gather_points(self, ids: np.ndarray) -> np.ndarray:
        """Implements `InnerProductBackend.gather_points`: (t, bias)."""
        biases = self.biases[ids, 1] if self.biases.size else np.zeros(len(ids), np.float32)
        return np.column_stack([self.vectors[ids], biases])

    def augment_points(self, points: np.ndarray) -> np.ndarray:
        """Implements `InnerProductBackend.augment_points`: (t, bias, |t|²)."""
        return np.column_stack([points, np.vecdot(points[:, :-1], points[:, :-1])])

    def _compute_coefficients(self, queries: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the `[batch, dim]` slopes in t, `[batch, 1]` in |t|², b, and `[batch]` c."""
        entities, count, dim = queries[:, 0], len(queries), self.vectors.shape[1]
        own, units = self.vectors[entities], np.eye(dim, dtype=np.float32)
        vectors = np.vstack([own, own, units, -units, np.zeros_like(units[:1])])
        biases = np.zeros((len(vectors), self.biases.shape[1]), np.float32)
        biases[: 2 * count] = np.tile(self.biases[entities], (2, 1))
        scores = validate_finite(self.score_rows(vectors, biases, queries[:, 1])).astype(np.float64)
        bounds = np.cumsum([count, count, dim, dim])
        selves, copies, positive, negative, heights = np.split(scores, bounds, axis=1)
        bends = (positive + negative).mean(1, keepdims=True) / 2 - heights
        return (positive - negative) / 2, bends, heights, np.diag(selves - copies)
