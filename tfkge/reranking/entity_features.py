"""The candidates and the columns that entities' text and attributes give the re-ranker."""

import itertools
from typing import NamedTuple

from tfkge.backend import tf
from tfkge.features.comparison import compare_features, list_comparison_columns
from tfkge.features.encoder_graph import EncoderGraph
from tfkge.features.retrieval import retrieve_by_terms
from tfkge.features.schema import FeatureSchema
from tfkge.features.tensors import FeatureTensors
from tfkge.ops.rows import batch_gather, scatter_add
from tfkge.reranking.config import RANKER_COLUMNS, SHORTLIST_SIZE
from tfkge.reranking.features import CandidateBatch, compare_vectors

_ENCODER_CANDIDATES, _TERM_CANDIDATES = 40, 24
_MIN_GAP, _MAX_NEIGHBORS = -30.0, 8
_ENCODER_COLUMNS = (
    *("score", "reverse_score", "cosine", "gap", "max_score"),
    *("neighbor_score", "neighbor_reverse_score", "neighbor_cosine"),
    *("candidate_neighbor_cosine", "entity_neighbor_cosine"),
    *(f"{a}_cosine_{b}" for a, b in itertools.product(("answer", "entity"), ("max", "mean"))),
)


class FeatureModel(NamedTuple):
    """A model's entity features, as tensors."""

    index: FeatureTensors  # type: ignore[assignment]
    encoder: EncoderGraph


def list_ranker_columns(schema: FeatureSchema | None) -> tuple[str, ...]:
    """Names the re-ranker's columns, for a model with the entity features of `schema`, or none."""
    if schema is None:
        return RANKER_COLUMNS
    names = [f"encoder_{name}" for name in _ENCODER_COLUMNS] + ["term_priority"]
    return (*RANKER_COLUMNS, *names, *list_comparison_columns(schema))


class FeatureSearch:
    """Scores every entity by its features, for `[batch]` queries.

    Args:
        model: the features.
        entities: `[batch]` query entities.
        relations: `[batch]` query relations.
        known_penalties: `[batch, num_entities]`, which mask the known answers.

    Attributes:
        columns: the names of all the re-ranker's columns.
        sources: for each kind of candidate, its priorities after `SHORTLIST_SIZE` columns of
            padding, and how many to retrieve.
    """

    def __init__(
        self,
        model: FeatureModel,
        entities: tf.Tensor,
        relations: tf.Tensor,
        known_penalties: tf.Tensor,
    ) -> None:
        self._model, self.columns = model, list_ranker_columns(model.index.schema)
        scores = model.encoder.score_all(entities, relations)
        self._max_scores = tf.maximum(tf.reduce_max(scores + known_penalties, 1, True), _MIN_GAP)
        scores = tf.pad(scores, [[0, 0], [SHORTLIST_SIZE, 0]])
        self.sources, self._priorities = [(scores, _ENCODER_CANDIDATES)], None
        if model.index.schema.fields:
            ids, weights = retrieve_by_terms(model.index, entities)
            width = model.encoder.num_entities + SHORTLIST_SIZE
            self._priorities = scatter_add(ids + SHORTLIST_SIZE, weights, width)
            self.sources.append((scores + 10.0 * self._priorities, _TERM_CANDIDATES))

    def compute_features(self, batch: CandidateBatch) -> tf.Tensor:
        """Computes the `[batch, n, features]` columns that follow `RANKER_COLUMNS`."""
        index, encoder = self._model
        neighbors = batch.facts.gather_span(*batch.edge_span, tf.range(_MAX_NEIGHBORS))
        columns = encoder.compute_columns(batch.entities, batch.relations, batch.ids, neighbors)
        cosines = compare_vectors(batch, encoder.get_vectors)
        columns |= {f"encoder_{name}": values for name, values in cosines.items()}
        columns["encoder_gap"] = tf.maximum(columns["encoder_score"] - self._max_scores, _MIN_GAP)
        columns["encoder_max_score"] = tf.tile(self._max_scores, [1, batch.size])
        columns["term_priority"] = tf.zeros_like(columns["encoder_score"])
        if self._priorities is not None:
            priorities = batch_gather(self._priorities, batch.ids + SHORTLIST_SIZE)
            columns["term_priority"] = tf.math.log(1.0 + priorities)
        names = self.columns[len(RANKER_COLUMNS) :][: len(columns)]
        comparisons = compare_features(
            index, batch.entities, batch.candidates, batch.known_answers, batch.known_entities
        )
        return tf.concat([tf.stack([columns[x] for x in names], -1), comparisons], axis=-1)
