"""Adds a new entity to the inference graph.

With entity features it needs two vectors. Facts give it an embedding, by fold-in, and features
give it an encoder vector. Each is mapped to the other as an average over the nearest entities.
"""

from typing import NamedTuple

from tfkge.backend import tf
from tfkge.features.raw_input import ParsedInput
from tfkge.layers.embedding_table import EntityRows
from tfkge.ops.euclidean import safe_sqrt, squared_norm
from tfkge.ops.rows import as_float
from tfkge.ops.stored import decode_column, unpack_codes
from tfkge.reranking.entity_features import FeatureModel
from tfkge.serving import stages
from tfkge.serving.inference_graph import InferenceGraph, TableCandidates

_NEIGHBOR_COUNT = 16


class Encoding(NamedTuple):
    """What the features of `[batch]` new entities give."""

    rows: EntityRows
    vectors: tf.Tensor  # [batch, encoder dim], of unit length
    is_present: tf.Tensor  # [batch, 1]: 1 if the model knows any of their features, else 0


def add_entity(
    model: InferenceGraph, relations: tf.Tensor, neighbors: tf.Tensor, inputs: ParsedInput | None
) -> tuple[InferenceGraph, tf.Tensor]:
    """Adds an entity that has `[n]` `neighbors`, or -1, under `relations`, and any features.

    Returns:
        The extended model, and whether a fact or a known feature describes the entity.
    """
    rows = stages.embed_new_entity(model, relations, neighbors)
    facts = model.facts and model.facts.with_entity(relations[None], neighbors[None])
    is_described = tf.reduce_max(neighbors) >= 0
    if not model.features:
        return model.with_entity(rows, facts), is_described
    has_facts = tf.reshape(as_float(is_described), [1, 1])
    encoding = inputs and encode_features(model, inputs)
    vector = estimate_encoder_vectors(model, rows.vectors, has_facts, encoding)
    if encoding:
        parts = zip(rows[1:], encoding.rows[1:], strict=True)
        rows = EntityRows(
            rows.ids, *(tf.where(is_described, *x) if x[0].shape[1] else x[0] for x in parts)
        )
        is_described |= encoding.is_present[0, 0] > 0.0
    index, encoder = model.features
    features = FeatureModel(index.with_entity(inputs), encoder.with_entity(vector))
    return model.with_entity(rows, facts, features), is_described


def encode_features(model: InferenceGraph, inputs: ParsedInput) -> Encoding:
    """Encodes new entities, and estimates their embedding rows."""
    assert model.features
    vectors = model.features.encoder.encode_entities(inputs)
    codes = unpack_codes(model.tensors["encoder_vectors"], vectors.shape[1])
    cosines = tf.matmul(vectors, codes, transpose_b=True)
    if "encoder_vectors_scales" in model.tensors:
        cosines *= decode_column(model.tensors, "encoder_vectors_scales")
    ids, weights = _select_neighbors(model, cosines)
    mean = tf.reduce_sum(model.get_vectors(ids) * weights, axis=1)
    rows = EntityRows(ids[:, 0], mean, _estimate_biases(model, mean))
    evidence = [as_float(bag[:, :1] + 1) for bag in inputs.bags]
    evidence += [] if inputs.dense is None else [inputs.dense]
    is_present = as_float(tf.reduce_max(tf.concat(evidence, 1), axis=1, keepdims=True) > 0.0)
    return Encoding(rows, vectors, is_present)


def estimate_encoder_vectors(
    model: InferenceGraph, embeddings: tf.Tensor, has_facts: tf.Tensor, encoding: Encoding | None
) -> tf.Tensor:
    """Combines the encoder vectors that facts and features give new entities.

    Args:
        model: has entity features.
        embeddings: `[batch, dim]`, from fold-in.
        has_facts: `[batch, 1]`: 1 where `embeddings` are valid, else 0.
        encoding: of their features, if they may have any.
    """
    assert model.features
    table = TableCandidates(model, tf.zeros([1, 1], tf.int32), approximate=True)
    ids, weights = _select_neighbors(model, 2.0 * table.dot(embeddings) - table.squared_norm)
    vectors = _normalize(tf.reduce_sum(model.features.encoder.get_vectors(ids) * weights, axis=1))
    if encoding is None:
        return vectors
    weights = tf.maximum(encoding.is_present, 1.0 - has_facts)
    return _normalize(vectors * has_facts + encoding.vectors * weights)


def _estimate_biases(model: InferenceGraph, vectors: tf.Tensor) -> tf.Tensor:
    """Gives `[batch, dim]` `vectors` the mean biases of the entities with the fewest relations.

    Those of its neighbors would make a new entity as popular as they are, in every list.
    """
    if "tail_bias" not in model.tensors:
        return vectors[:, :0]
    counts = as_float(model.tensors["first_groups"][1:] - model.tensors["first_groups"][:-1])
    mask = as_float(tf.equal(counts, tf.reduce_min(counts)))
    sums = [
        tf.reduce_sum(decode_column(model.tensors, x) * mask) for x in ("head_bias", "tail_bias")
    ]
    return tf.tile(tf.stack(sums)[None] / tf.reduce_sum(mask), [tf.shape(vectors)[0], 1])


def _select_neighbors(model: InferenceGraph, scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `[batch, n]` best ids, and `[batch, n, 1]` weights that fall with their rank.

    An entity without facts has an untrained embedding, so it has almost no weight.
    """
    assert model.facts
    scores = tf.pad(scores, [[0, 0], [_NEIGHBOR_COUNT, 0]], constant_values=-1e30)
    ids = tf.math.top_k(scores, _NEIGHBOR_COUNT).indices - _NEIGHBOR_COUNT
    is_entity, ids = as_float(ids >= 0), tf.maximum(ids, 0)
    weights = (as_float(model.facts.get_edge_span(ids)[1] > 0) + 1e-4) * is_entity
    weights /= tf.range(1.0, _NEIGHBOR_COUNT + 1.0)
    return ids, tf.expand_dims(weights / tf.reduce_sum(weights, axis=1, keepdims=True), -1)


def _normalize(vectors: tf.Tensor) -> tf.Tensor:
    return vectors * (1.0 / safe_sqrt(squared_norm(vectors)))
