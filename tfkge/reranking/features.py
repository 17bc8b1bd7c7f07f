"""Feature extractors, which map queries and their candidate ids to named columns.

Training and the device run the same extractors, so they use TFLite builtin operations only. To add
a feature, append its extractor to a list below, and its columns to `RANKER_COLUMNS`.
"""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tfkge.backend import tf
from tfkge.features.tensors import project
from tfkge.ops.euclidean import safe_sqrt, squared_norm
from tfkge.ops.rows import as_float, as_int, batch_gather, expand_counts, scatter_add, scatter_max
from tfkge.ops.stored import decode_rows
from tfkge.reranking.answer_rates import MAX_ANSWER_COUNT
from tfkge.reranking.config import (
    FORMAT_2_JUDGE_COLUMNS,
    FORMAT_2_RANKER_COLUMNS,
    RANKER_COLUMNS,
    find_mirrored_columns,
)
from tfkge.reranking.facts import FactTensors
from tfkge.reranking.id_index import IdIndex
from tfkge.reranking.path_search import Paths
from tfkge.reranking.svd import DEGREE_EXPONENT, RANK, SVD_COLUMNS

if TYPE_CHECKING:
    from tfkge.reranking.entity_features import FeatureSearch

_MIN_SCORE = -30.0
_MAX_COMPARED_ANSWERS, _MAX_COMPARED_ENTITIES = 16, 8
_MAX_SHARED_FACTS, _KNN_SIZE, _VOTES_PER_NEIGHBOR = 128, 48, 8
_MAX_SVD_ANSWERS, _MIN_SVD_SCORE = 512, 0.01

Columns = dict[str, tf.Tensor]  # `[batch, n]` float32 values, by name


class Embedding(Protocol):
    """A model's scores and vectors, as tensors."""

    num_entities: int | tf.Tensor

    def score(self, entities: tf.Tensor, relations: tf.Tensor, answers: tf.Tensor) -> tf.Tensor:
        """Scores `[batch]` queries against `[batch, n]` answers."""

    def score_reverse(
        self, entities: tf.Tensor, relations: tf.Tensor, answers: tf.Tensor
    ) -> tf.Tensor:
        """Scores the same triples as queries of the reciprocal relation."""

    def get_vectors(self, entities: tf.Tensor) -> tf.Tensor:
        """Maps `[...]` ids to `[..., dim]`."""


@dataclasses.dataclass
class CandidateBatch:
    """The input of every feature extractor.

    Attributes:
        embedding: the model that scores triples.
        facts: the graph and its rules.
        entities: `[batch]` query entities.
        relations: `[batch]` query relations.
        candidates: `[batch, n]` entity ids, or -1 for padding.
        paths: from each query entity, by length.
        edge_offsets: `[m]` offsets of the query entity's facts that may be direct links to a
            candidate. With None, direct links are no feature.
        gaps: for a shortlist, the `[batch, n]` embedding scores minus `max_scores`.
        max_scores: for a shortlist, the `[batch, 1]` maxima over the entities that are not known.
    """

    embedding: Embedding
    facts: FactTensors
    entities: tf.Tensor
    relations: tf.Tensor
    candidates: tf.Tensor
    paths: list[Paths]
    edge_offsets: tf.Tensor | None
    gaps: tf.Tensor = None
    max_scores: tf.Tensor = None

    def __post_init__(self) -> None:
        self.size = self.candidates.shape[1]
        self.ids = tf.maximum(self.candidates, 0)  # safe to gather
        # The query entity is appended as a last column, so that each lookup runs once.
        self.all_ids = tf.concat([self.ids, tf.expand_dims(self.entities, 1)], axis=1)
        relation = tf.expand_dims(self.relations, 1)
        inverses = tf.tile(self.facts.invert(relation), [1, self.size])
        self.all_relations = tf.concat([inverses, relation], axis=1)
        self.answer_span = self.facts.find_answer_span(self.all_ids, self.all_relations)
        self.edge_span = self.facts.get_edge_span(self.all_ids)

    def locate(self, entities: tf.Tensor) -> tf.Tensor:
        """Maps `[batch, m]` ids or -1 to 1-based indices among the candidates, or 0 if absent."""
        if self.size == 1:
            return as_int(tf.equal(entities, self.candidates))
        return self._index.locate(entities)

    @cached_property
    def known_answers(self) -> tf.Tensor:
        """`[batch, a]` known answers of each query, with -1 for padding."""
        start, count = (x[:, -1] for x in self.answer_span)
        return self.facts.gather_span(start, count, tf.range(_MAX_COMPARED_ANSWERS))

    @cached_property
    def known_entities(self) -> tf.Tensor:
        """`[batch, n, m]` entities of which each candidate is a known answer, or -1."""
        start, count = (x[:, :-1] for x in self.answer_span)
        return self.facts.gather_span(start, count, tf.range(_MAX_COMPARED_ENTITIES))

    @cached_property
    def _index(self) -> IdIndex:
        return IdIndex(self.candidates, self.embedding.num_entities)


FeatureExtractor = Callable[[CandidateBatch], Columns]


def compute_embedding_features(batch: CandidateBatch) -> Columns:
    """Computes the embedding's score in both directions."""
    triples = batch.entities, batch.relations, batch.ids
    return {
        "score": tf.maximum(batch.embedding.score(*triples), _MIN_SCORE),
        "reverse_score": tf.maximum(batch.embedding.score_reverse(*triples), _MIN_SCORE),
        "is_self": as_float(tf.equal(batch.ids, tf.expand_dims(batch.entities, 1))),
    }


def compute_cosine_features(batch: CandidateBatch) -> Columns:
    """Compares each candidate with the query's known answers, and likewise in reverse."""

    def get_unit_vectors(ids: tf.Tensor) -> tf.Tensor:
        vectors = batch.embedding.get_vectors(ids)
        return vectors * (1.0 / safe_sqrt(squared_norm(vectors)))

    return compare_vectors(batch, get_unit_vectors)


def compare_vectors(batch: CandidateBatch, get_unit_vectors: Callable) -> Columns:
    """Computes the columns of `compute_cosine_features` from a map of ids to unit vectors."""

    def pool_cosines(name: str, cosines: tf.Tensor, ids: tf.Tensor) -> Columns:
        mask = tf.minimum(as_float(ids) + 1.0, 1.0)
        total, count = (tf.reduce_sum(x, axis=-1) for x in (cosines * mask, mask))
        return {
            f"{name}_cosine_max": tf.reduce_max((cosines + 1.0) * mask, axis=-1),
            f"{name}_cosine_mean": total / tf.maximum(count, 1.0),
        }

    units = get_unit_vectors(batch.all_ids)
    answers, entities = batch.known_answers, batch.known_entities
    cosines = tf.matmul(units[:, :-1], get_unit_vectors(tf.maximum(answers, 0)), transpose_b=True)
    columns = pool_cosines("answer", cosines, tf.expand_dims(answers, 1))
    flat = tf.reshape(tf.maximum(entities, 0), [-1, batch.size * _MAX_COMPARED_ENTITIES])
    flat_units = get_unit_vectors(flat)
    cosines = tf.matmul(units[:, -1:], flat_units, transpose_b=True)
    cosines = tf.reshape(cosines, [-1, batch.size, _MAX_COMPARED_ENTITIES])
    return columns | pool_cosines("entity", cosines, entities)


def compute_degree_features(batch: CandidateBatch) -> Columns:
    """Counts the facts of each end: in total, and with the query's relation."""
    degrees, counts = as_float(batch.edge_span[1]), as_float(batch.answer_span[1])
    columns = {}
    for name, values in {
        "log_degree": tf.math.log(1.0 + degrees),
        "log_answer_count": tf.math.log(1.0 + counts),
        "has_answers": tf.minimum(counts, 1.0),
    }.items():
        columns[f"candidate_{name}"], last = tf.split(values, [batch.size, 1], axis=1)
        columns[f"entity_{name}"] = tf.tile(last, [1, batch.size])
    return columns


def compute_path_features(batch: CandidateBatch) -> Columns:
    """Finds direct links, and aggregates the rule confidences of the paths of each length."""
    paths, links = batch.paths, tf.zeros_like(batch.ids, tf.float32)
    if batch.edge_offsets is None:
        paths = [paths[0]._replace(end=tf.minimum(paths[0].end, -1)), *paths[1:]]
    else:
        start, degree = (x[:, -1] for x in batch.edge_span)
        indices = batch.locate(batch.facts.gather_span(start, degree, batch.edge_offsets))
        links = scatter_add(indices, tf.ones_like(indices, tf.float32), batch.size + 1)[:, 1:]

    indices = tf.concat([batch.locate(x.end) * len(paths) + i for i, x in enumerate(paths)], 1)
    confidence = tf.concat([x.confidence for x in paths], axis=1)
    walk_confidence = confidence * tf.concat([x.probability for x in paths], axis=1)
    width = (batch.size + 1) * len(paths)
    terms = tf.stack([confidence, walk_confidence, tf.ones_like(confidence)], -1)
    logs = tf.math.log(scatter_add(indices, terms, width) + tf.constant([0.002, 0.0002, 1.0]))
    values = tf.concat([tf.expand_dims(scatter_max(indices, confidence, width), -1), logs], axis=-1)
    statistics = "max_confidence", "log_confidence", "log_walk_confidence", "log_count"
    names = [f"path{index + 1}_{x}" for index in range(len(paths)) for x in statistics]
    values = tf.unstack(tf.reshape(values, [-1, batch.size + 1, len(names)])[:, 1:], axis=-1)
    return dict(zip(names, values, strict=True)) | {"has_direct_link": tf.minimum(links, 1.0)}


def compute_knn_features(batch: CandidateBatch) -> Columns:
    """Computes the share of the query entity's nearest neighbors that have each answer.

    Neighbors are found by overlap of facts. A vote is weighted by the overlap, or by its cube.
    """
    facts, (others, terms) = batch.facts, _find_shared_facts(batch)
    index = IdIndex(others, batch.embedding.num_entities)
    overlaps = index.sum_by_id(terms)
    similarity, slots = tf.math.top_k(overlaps[:, 1:], _KNN_SIZE)
    neighbors = tf.maximum(batch_gather(others, slots), 0)
    start, count = facts.find_answer_span(neighbors, tf.expand_dims(batch.relations, 1))
    count *= as_int(similarity > 0)
    weights = similarity * as_float(count > 0)
    weights = tf.stack([weights, weights * weights * weights], axis=-1)
    weights /= tf.reduce_sum(weights, axis=1, keepdims=True) + tf.constant([0.02, 0.02**3])
    count = tf.minimum(count, 4 * _VOTES_PER_NEIGHBOR)
    source, offset, mask = expand_counts(count, _KNN_SIZE * _VOTES_PER_NEIGHBOR)
    indices = batch.locate(facts.gather_answers(batch_gather(start, source) + offset, mask))
    shares = scatter_add(indices, batch_gather(weights, source), batch.size + 1)[:, 1:]
    votes, cubed_votes = tf.unstack(tf.math.log(shares + 0.005), axis=-1)
    overlap = tf.sqrt(batch_gather(overlaps, index.locate(batch.candidates)))
    return {"neighbor_overlap": overlap, "knn_vote": votes, "knn_cubed_vote": cubed_votes}


def compute_gap_features(batch: CandidateBatch) -> Columns:
    """Compares each candidate's embedding score with the query's maximum."""
    gaps = tf.maximum(batch.gaps, _MIN_SCORE)
    return {
        "max_score": tf.tile(tf.maximum(batch.max_scores, _MIN_SCORE), [1, batch.size]),
        "log_gap": tf.math.log(1.0 - tf.minimum(gaps, 0.0)),
        "gap": gaps,
    }


def compute_rate_features(batch: CandidateBatch) -> Columns:
    """Looks up how likely each end is to lack an answer, given how many it has."""
    width, counts = MAX_ANSWER_COUNT + 1, tf.minimum(batch.answer_span[1], MAX_ANSWER_COUNT)
    table = tf.reshape(decode_rows(batch.facts.arrays, "answer_rates", width), [-1])
    rates = tf.math.log(tf.gather(table, batch.all_relations * width + counts))
    candidate_rates, entity_rate = tf.split(rates, [batch.size, 1], axis=1)
    asked = {
        "asked_log_answer_rate": entity_rate,
        "entity_log_answer_rate": entity_rate,
        "asked_log_degree": tf.math.log(1.0 + as_float(batch.edge_span[1][:, -1:])),
        "is_reciprocal": as_float(batch.all_relations[:, -1:] >= batch.facts.num_relations),
    }
    columns = {name: tf.tile(values, [1, batch.size]) for name, values in asked.items()}
    return columns | {"candidate_log_answer_rate": candidate_rates}


def compute_svd_features(batch: CandidateBatch) -> Columns:
    """Scores the candidates by the linear autoencoder of `svd`, from the query's known answers."""
    facts = batch.facts
    is_head = tf.expand_dims(as_int(batch.relations >= facts.num_relations), 1)

    def gather_vectors(ids: tf.Tensor) -> tf.Tensor:
        """Padding, and an entity that was added after training, get a row of zeros."""
        rows = 2 * ids + 2 + is_head
        rows *= as_int(rows < tf.shape(facts.arrays["svd_vectors"])[0])
        return decode_rows(facts.arrays, "svd_vectors", RANK, rows)

    start, counts = batch.answer_span
    answers = facts.gather_span(start[:, -1], counts[:, -1], tf.range(_MAX_SVD_ANSWERS))
    query = tf.reduce_sum(gather_vectors(answers), axis=1, keepdims=True)
    scores = tf.reduce_sum(gather_vectors(batch.candidates) * query, axis=-1)
    scores *= tf.pow(as_float(counts[:, :-1]), 2 * DEGREE_EXPONENT)
    scores *= decode_rows(facts.arrays, "svd_mask", 1, batch.relations)
    log_scores = tf.math.log(tf.maximum(scores, 0.0) + _MIN_SVD_SCORE)
    return dict(zip(SVD_COLUMNS, (scores, log_scores), strict=True))


_PAIR_EXTRACTORS: list[FeatureExtractor] = [
    compute_embedding_features,
    compute_cosine_features,
    compute_degree_features,
    compute_path_features,
]
_LIST_EXTRACTORS: list[FeatureExtractor] = [compute_knn_features, compute_gap_features]


def extract_features(batch: CandidateBatch, search: "FeatureSearch | None" = None) -> tf.Tensor:
    """Computes the `[batch, n, features]` of a shortlist, in the re-ranker's stored order.

    A head query's columns are mirrored, so that "entity" is the head and "candidate" the tail. The
    network then sees nearly the same input for a triple from either direction.
    """
    extractors = _PAIR_EXTRACTORS + _LIST_EXTRACTORS
    if "answer_rates" not in batch.facts.arrays:
        return _stack_columns(batch, extractors, FORMAT_2_RANKER_COLUMNS)
    features = _stack_columns(batch, [*extractors, compute_rate_features], RANKER_COLUMNS)
    if search:
        features = tf.concat([features, search.compute_features(batch)], axis=-1)
    names = search.columns if search else RANKER_COLUMNS
    if "svd_vectors" in batch.facts.arrays:
        columns = _stack_columns(batch, [compute_svd_features], SVD_COLUMNS)
        features, names = tf.concat([features, columns], axis=-1), names + SVD_COLUMNS
    # A matrix product permutes the columns faster than a gather does.
    permutation = np.eye(len(names))[find_mirrored_columns(names)]
    is_reciprocal = tf.reshape(as_float(batch.relations >= batch.facts.num_relations), [-1, 1, 1])
    return project(features, permutation) * is_reciprocal + features * (1.0 - is_reciprocal)


def extract_format_2_features(batch: CandidateBatch) -> tf.Tensor:
    """Computes the `[batch, 1, features]` that the calibration network of format 2 reads."""
    return _stack_columns(batch, _PAIR_EXTRACTORS, FORMAT_2_JUDGE_COLUMNS)


def _stack_columns(
    batch: CandidateBatch, extractors: list[FeatureExtractor], names: tuple[str, ...]
) -> tf.Tensor:
    columns = {name: x for extractor in extractors for name, x in extractor(batch).items()}
    return tf.stack([columns[name] for name in names], axis=-1)


def _find_shared_facts(batch: CandidateBatch) -> tuple[tf.Tensor, tf.Tensor]:
    """Finds the entities that share a fact with the query entity, rarest facts first.

    Returns:
        `[batch, m]` ids, with -1 for padding; and terms whose sum for an id is the IDF-weighted
        cosine of its facts with the query entity's.
    """
    facts, steps, num_entities = batch.facts, batch.paths[0], batch.embedding.num_entities
    ends, relations = steps.end[:, :_MAX_SHARED_FACTS], steps.relation[:, :_MAX_SHARED_FACTS]
    start, count = facts.find_answer_span(tf.maximum(ends, 0), facts.invert(relations))
    count *= as_int(ends >= 0)
    order = tf.math.top_k(-as_float(count), _MAX_SHARED_FACTS).indices
    start, count = batch_gather(start, order), batch_gather(count, order)
    squared_idf = tf.square(tf.math.log(as_float(num_entities) / as_float(tf.maximum(count, 1))))
    width = 2 * steps.end.shape[1]
    source, offset, mask = expand_counts(tf.minimum(count, width // 8), width)
    others = facts.gather_answers(batch_gather(start, source) + offset, mask)
    origin = steps.previous[:, :1]
    degrees = as_float(facts.get_edge_span(tf.maximum(tf.concat([origin, others], 1), 0))[1]) + 1.0
    norms = tf.math.rsqrt(degrees[:, :1] * degrees[:, 1:])
    weights = batch_gather(squared_idf, source) * norms / 40
    weights *= as_float(tf.not_equal(others, origin) & (mask > 0))
    return others, weights
