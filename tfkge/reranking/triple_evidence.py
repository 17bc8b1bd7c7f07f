"""The features of single triples, for the calibration network of format version 2.

The search starts from the end with the lower degree. So the result does not depend on the
direction of the query, and a hub at the other end costs nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tfkge.backend import tf
from tfkge.ops.rows import as_int
from tfkge.reranking.config import SearchConfig
from tfkge.reranking.facts import FactTensors
from tfkge.reranking.features import CandidateBatch, Embedding, extract_format_2_features
from tfkge.reranking.path_search import BeamConfig, search_paths

_SPARSE_BEAMS = BeamConfig(16, 16, 32), BeamConfig(64, 32, 96), BeamConfig(128, 48)
_DENSE_BEAMS = BeamConfig(32, 32, 96), BeamConfig(384, 96, 256), BeamConfig(192, 96)


class TripleEvidence(NamedTuple):
    """The features of `[n]` triples."""

    relations: tf.Tensor  # [n]: directed from the end at which the search started
    features: tf.Tensor  # [n, 1, features]


def extract_triple_evidence(
    embedding: Embedding,
    facts: FactTensors,
    search: SearchConfig,
    triples: Sequence[tf.Tensor],
) -> TripleEvidence:
    """Searches for the paths between the two ends of each triple, and extracts its features.

    Args:
        embedding: the model that scores triples.
        facts: the graph and its rules.
        search: the settings of the path search.
        triples: `[n]` query entities, relations or reciprocals, and answers. The query entity
            `embedding.num_entities` is a new one.
    """
    entities, relations, answers = triples
    is_reciprocal = as_int(relations >= facts.num_relations)
    entity_degrees, answer_degrees = (facts.get_edge_span(x)[1] for x in (entities, answers))
    swap = 2 * entity_degrees + is_reciprocal > 2 * answer_degrees  # the head wins a tie
    swap &= tf.not_equal(entities, embedding.num_entities)  # no stored fact leads to a new entity
    entities, answers = tf.where(swap, answers, entities), tf.where(swap, entities, answers)
    relations = tf.where(swap, facts.invert(relations), relations)
    targets = tf.expand_dims(answers, 1)
    beams = _DENSE_BEAMS if search.dense else _SPARSE_BEAMS
    paths = search_paths(facts, entities, relations, beams, targets)
    offsets = tf.range(2 * beams[0].paths) if search.direct_links else None
    batch = CandidateBatch(embedding, facts, entities, relations, targets, paths, offsets)
    return TripleEvidence(relations, extract_format_2_features(batch))
