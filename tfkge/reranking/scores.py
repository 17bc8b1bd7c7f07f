"""The final score in NumPy: known facts, then the shortlist, then the rest by the embedding."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfkge.data.facts import FactIndex
from tfkge.reranking.config import EVEN_ODDS_SCORE, KNOWN_SCORE
from tfkge.reranking.platt_scaling import sigmoid
from tfkge.retrieval.backend import ScoringBackend, TileScorer
from tfkge.retrieval.tiles import SparseEntries, validate_finite
from tfkge.retrieval.top_k import Answers


class Shortlists(NamedTuple):
    """The re-ranked candidates of `[n]` queries, in no order."""

    queries: np.ndarray  # [n, 2]
    ids: np.ndarray  # [n, size]; -1 for padding
    scores: np.ndarray  # [n, size]
    max_scores: np.ndarray  # [n, 1]: of the embedding, over the entities that are not known

    def locate(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row of each of `[m, 2]` `queries`, and whether it has a shortlist here."""
        keys, targets = _make_keys(self.queries), _make_keys(queries)
        order = np.argsort(keys, kind="stable")
        rows = order.take(keys.searchsorted(targets, sorter=order), mode="clip")
        return rows, keys[rows] == targets

    def select(self, queries: np.ndarray) -> "Shortlists":
        """Returns the shortlists of `[m, 2]` `queries`, which must all be here."""
        rows = self.locate(queries)[0]
        return Shortlists(*(column[rows] for column in self))

    def to_triples(self) -> np.ndarray:
        """Returns the `[n, size, 3]` queries, each completed by a candidate."""
        return np.stack(np.broadcast_arrays(*self.queries.T[..., None], self.ids), -1)

    def to_answers(self, known: FactIndex | None) -> Answers:
        """Lists all answers with a positive final score, by query and then by id.

        These are the shortlisted ones and the `known` ones. They decide most ranks and nearly
        every top 10, with no second pass over the entities.
        """
        parts = [Answers.from_padded(self.ids, self.scores)]
        if known:
            rows, ids = known.get_answers(*self.queries.T)
            parts.append(Answers(rows, ids, np.full(len(ids), KNOWN_SCORE, np.float32)))
        answers = Answers.concatenate(parts)
        validate_finite(answers.score)
        return answers.take(np.argsort(answers.query << 32 | answers.answer))


class RerankedBackend:
    """A `ScoringBackend` that gives final scores, as `merge_scores` does in the graph.

    Args:
        embedding: scores the candidates that are neither known nor shortlisted.
        known: the facts that the model carries.
        get_shortlists: maps `[batch, 2]` queries to their shortlists.
    """

    def __init__(
        self,
        embedding: ScoringBackend,
        known: FactIndex | None,
        get_shortlists: Callable[[np.ndarray], Shortlists],
    ) -> None:
        self._embedding, self._known, self._get_shortlists = embedding, known, get_shortlists
        self.num_entities, self.num_relations = embedding.num_entities, embedding.num_relations
        self.tile_width = embedding.tile_width

    def encode(self, queries: np.ndarray) -> TileScorer:
        """Implements `ScoringBackend.encode`."""
        shortlists, score_embedding = self._get_shortlists(queries), self._embedding.encode(queries)
        overrides = shortlists.to_answers(self._known)
        entries = SparseEntries(overrides.query, overrides.answer)

        def score_tile(candidates: np.ndarray) -> np.ndarray:
            tile = score_embedding(candidates) - shortlists.max_scores
            cells, indices = entries.locate(candidates)
            tile[cells] = overrides.score[indices]
            return tile

        return score_tile


def convert_to_probabilities(scores: np.ndarray) -> np.ndarray:
    """Maps a re-ranker's `scores`, which are `EVEN_ODDS_SCORE` plus log-odds, to probabilities."""
    return sigmoid(scores - EVEN_ODDS_SCORE)


def _make_keys(queries: np.ndarray) -> np.ndarray:
    return queries[:, 0].astype(np.int64) << 32 | queries[:, 1]
