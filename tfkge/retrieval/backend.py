"""The protocols that ranking and retrieval require of a model."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import numpy as np

# Maps `[n]` sorted, distinct candidate ids to the `[batch, n]` finite scores of one batch of
# queries. The result may be read-only.
TileScorer = Callable[[np.ndarray], np.ndarray]

# Maps `[batch, 3]` queries, `[n]` sorted candidates and the (rows, columns) to exclude to the
# `[batch]` numbers of candidates that score above each answer. A tie counts 0.5.
RankCounter = Callable[[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]], np.ndarray]


class ScoringBackend(Protocol):
    """A trained model, an export or a baseline, addressed by int32 ids.

    Relation ids from `num_relations` up are reciprocals, which query heads. Callers pass valid ids
    only, and may call from several threads. Candidates with equal weights get equal scores, so
    every backend reports the same ties.
    """

    num_entities: int
    num_relations: int
    tile_width: int  # the preferred number of candidates in one `TileScorer` call

    def encode(self, queries: np.ndarray) -> TileScorer:
        """Encodes `[batch, 2]` (entity, relation) queries for scoring against any candidates."""


class InnerProductBackend(ScoringBackend, Protocol):
    """A `ScoringBackend` whose scores an inner-product index can approximate."""

    def gather_points(self, ids: np.ndarray) -> np.ndarray:
        """Gathers float32 `[n, width]` points. Points that are near each other score alike."""

    def augment_points(self, points: np.ndarray) -> np.ndarray:
        """Appends the columns that make the scores of `points` linear."""

    def encode_linear(self, queries: np.ndarray) -> tuple[np.ndarray, TileScorer]:
        """Returns a row of coefficients for each query, and the result of `encode`.

        Their inner products with augmented points order all entities but the query's own.
        """


@runtime_checkable
class CountingBackend(Protocol):
    """A `ScoringBackend` that counts higher scores without materialising the score matrix."""

    def make_counter(self, entities: np.ndarray) -> RankCounter:
        """Makes a counter for answers and candidates among the distinct ids `entities`."""
