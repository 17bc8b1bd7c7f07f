"""Re-ranking in the graph: the shortlist of candidate ids, its features, and the final score."""

from collections.abc import Sequence
from typing import NamedTuple

from tfkge.backend import tf
from tfkge.ops.rows import as_float, as_int, batch_gather, scatter_add
from tfkge.reranking.config import (
    CURVE_KNOTS,
    EMBEDDING_CANDIDATES,
    EVEN_ODDS_SCORE,
    KNOWN_SCORE,
    MASK_PENALTY,
    MASK_THRESHOLD,
    RULE_CANDIDATES,
    SHORTLIST_SIZE,
    SearchConfig,
)
from tfkge.reranking.entity_features import FeatureSearch
from tfkge.reranking.facts import FactTensors
from tfkge.reranking.features import CandidateBatch, Embedding, extract_features
from tfkge.reranking.id_index import IdIndex
from tfkge.reranking.path_search import BeamConfig, Paths, search_paths

_SPARSE_BEAMS = BeamConfig(32, 32, 128), BeamConfig(256, 128, 512), BeamConfig(768, 256, 768)
_DENSE_BEAMS = BeamConfig(128, 64, 512), BeamConfig(2048, 512, 2048), BeamConfig(512, 128, 512)


class Shortlist(NamedTuple):
    """The candidates of `[batch]` queries, in no order."""

    ids: tf.Tensor  # [batch, n]; -1 for padding
    max_scores: tf.Tensor  # [batch, 1]: of the embedding, over the entities that are not known
    features: tf.Tensor  # [batch, n, features]


def get_beams(search: SearchConfig) -> tuple[BeamConfig, ...]:
    """Returns the widths of each step of a query's path search."""
    return _DENSE_BEAMS if search.dense else _SPARSE_BEAMS


def build_shortlist(
    embedding: Embedding,
    facts: FactTensors,
    search: SearchConfig,
    entities: tf.Tensor,
    relations: tf.Tensor,
    scores: tf.Tensor,
    penalties: tf.Tensor,
    feature_search: FeatureSearch | None = None,
) -> Shortlist:
    """Retrieves the candidates of each query, and extracts their features.

    Args:
        embedding: the model that scores triples.
        facts: the graph and its rules.
        search: the settings of the path search.
        entities: `[batch]` query entities.
        relations: `[batch]` query relations.
        scores: the embedding's `[batch, num_entities]`, with `MASK_PENALTY` on known answers.
        penalties: added to `scores`, to exclude other entities.
        feature_search: for the same queries, if the model has entity features.
    """
    paths = search_paths(facts, entities, relations, get_beams(search))
    max_scores = tf.maximum(tf.reduce_max(scores, axis=1, keepdims=True), -1e6)
    sources = feature_search.sources if feature_search else []
    ids, scores = retrieve_candidates(scores + penalties, paths, embedding.num_entities, sources)
    gaps = scores - max_scores
    offsets = facts.arrays["edge_slots"] if search.direct_links else None
    batch = CandidateBatch(
        embedding, facts, entities, relations, ids, paths, offsets, gaps, max_scores
    )
    return Shortlist(ids, max_scores, extract_features(batch, feature_search))


def retrieve_candidates(
    scores: tf.Tensor,
    paths: list[Paths],
    num_entities: int | tf.Tensor,
    sources: Sequence[tuple[tf.Tensor, int]] = (),
) -> tuple[tf.Tensor, tf.Tensor]:
    """Selects the embedding's best entities, those that `paths` support most, and each source's.

    Args:
        scores: the embedding's `[batch, num_entities]`, with masked entities.
        paths: from each query entity.
        num_entities: the width of `scores`.
        sources: as `FeatureSearch` has them.

    Returns:
        `[batch, n]` distinct ids, with -1 for padding, and their values in `scores`.
    """
    # The padding takes the id -1, and fills the top-k of a small graph.
    scores = tf.pad(scores, [[0, 0], [SHORTLIST_SIZE, 0]], constant_values=MASK_THRESHOLD)
    top = tf.math.top_k(scores, SHORTLIST_SIZE)
    # Where few paths end, the embedding's next entities take the rules' slots.
    ends = tf.concat([top.indices, *(x.end + SHORTLIST_SIZE for x in paths)], axis=1)
    is_taken = as_float(tf.range(SHORTLIST_SIZE) < EMBEDDING_CANDIDATES)
    support = [tf.zeros_like(top.values) + is_taken * (2 * MASK_PENALTY)]
    support += [1e4 * x.confidence * tf.sqrt(x.probability) for x in paths]
    index = IdIndex(ends, num_entities + SHORTLIST_SIZE)
    priorities = batch_gather(scores, ends) + index.sum_by_id(tf.concat(support, 1))[:, 1:]
    priorities += as_float(index.is_repeat) * MASK_PENALTY
    priorities, slots = tf.math.top_k(priorities, RULE_CANDIDATES)
    columns = tf.concat([top.indices[:, :EMBEDDING_CANDIDATES], batch_gather(ends, slots)], 1)
    priorities = tf.concat([top.values[:, :EMBEDDING_CANDIDATES], priorities], axis=1)
    masks = tf.minimum(scores - MASK_THRESHOLD / 2, 0.0) * 4.0
    for source, count in sources:
        taken = scatter_add(columns, tf.ones_like(priorities) * MASK_PENALTY, tf.shape(scores)[1])
        top = tf.math.top_k(source + masks + taken, count)
        priorities = tf.concat([priorities, top.values], axis=1)
        columns = tf.concat([columns, top.indices], axis=1)
    ids = (columns - (SHORTLIST_SIZE - 1)) * as_int(priorities > MASK_THRESHOLD / 2) - 1
    return ids, batch_gather(scores, columns)


def compute_reranker_scores(logits: tf.Tensor) -> tf.Tensor:
    """Converts `logits` to final scores, between the unlisted candidates and the known facts."""
    return tf.clip_by_value(logits + EVEN_ODDS_SCORE, 1.0, KNOWN_SCORE - 1.0)


def split_at_knots(logits: tf.Tensor) -> tf.Tensor:
    """Splits `[...]` `logits` into `[..., segments]` increasing terms that sum to them."""
    low, high = CURVE_KNOTS
    lower, upper = tf.constant([-1e30, low, high]), tf.constant([low, high, 1e30])
    terms = tf.minimum(tf.maximum(tf.expand_dims(logits, -1), lower), upper)
    return terms - tf.constant([0.0, low, high])


def merge_scores(
    scores: tf.Tensor, known: tf.Tensor, shortlist: Shortlist, shortlist_scores: tf.Tensor
) -> tf.Tensor:
    """Computes the `[batch, num_entities]` final scores, as `RerankedBackend` does in NumPy.

    Args:
        scores: the embedding's `[batch, num_entities]`.
        known: `[batch, num_entities]`, 1 for a known answer, else 0.
        shortlist: the candidates that were re-ranked.
        shortlist_scores: their `[batch, n]` scores.
    """
    shortlist_scores *= as_float(shortlist.ids >= 0)
    overrides = scatter_add(tf.maximum(shortlist.ids, 0), shortlist_scores, tf.shape(scores)[1])
    overrides += known * KNOWN_SCORE
    gaps = scores - shortlist.max_scores
    return overrides + (gaps - tf.minimum(overrides, 1.0) * gaps)  # an override is 1 or more
