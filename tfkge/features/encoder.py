"""The feature encoder: a bi-encoder from an entity's text and attributes to a unit vector.

An entity's term vectors are summed into a few pools, which a residual MLP maps to its vector. A
second MLP maps that vector and a relation to a query, and a score is their inner product. The
formulas use TFLite builtin operations, and serve both training and inference.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfkge.backend import keras, tf
from tfkge.data.facts import expand_ranges
from tfkge.features.preprocessing import Preprocessed
from tfkge.features.schema import FeatureSchema, Field

Weights = dict[str, np.ndarray]

# The weights of `encode_entities` and of `encode_queries`. Kernels are `[outputs, inputs]`.
ENTITY_WEIGHTS = ("dense", "dense_bias", "hidden", "hidden_bias", "output", "skip")
QUERY_WEIGHTS = ("query_hidden", "query_output")

_MAX_TERMS = {"name": 0, "name_words": 6, "affixes": 8, "text": 32, "category": 32}
_LEAD_TERMS = 4  # the first terms of a text have their own pool: they often give the entity's type
_SCORE_SCALE = 10.0
_TERM_RATIO, _HIDDEN_RATIO, _QUERY_RATIO = 2, 4, 2


class TermBatch(NamedTuple):
    """`[m]` occurrences of terms in a batch of entities."""

    rows: np.ndarray  # in the weight `terms`
    scales: np.ndarray  # 0 for padding
    segments: np.ndarray  # the entity's index in the batch times the pool count, plus the pool


class Slots(NamedTuple):
    """The `[slots]` terms that the encoder reads of an entity, by field and then by offset."""

    pools: np.ndarray
    scales: np.ndarray
    pool_count: int


def count_slots(field: Field) -> int:
    """Returns how many leading terms of `field` the encoder reads."""
    return min(field.width, _MAX_TERMS[field.role])


def describe_slots(schema: FeatureSchema) -> Slots:
    """Assigns a pool and a scale to each field and offset that the encoder reads."""
    slots = [(x.role, offset) for x in schema.fields for offset in range(count_slots(x))]
    keys = [{"text": 1 + (i >= _LEAD_TERMS), "category": 3}.get(role, 0) for role, i in slots]
    used, pools = np.unique(np.array(keys, int), return_inverse=True)
    scales = [(0.4 if role == "affixes" else 1) * 0.98**offset for role, offset in slots]
    return Slots(pools.astype(np.int32), np.array(scales, np.float32), len(used))


def get_weight_shapes(
    schema: FeatureSchema, dim: int, term_count: int, entity_count: int, relation_count: int
) -> dict[str, tuple[int, int]]:
    """Returns the shape of each weight. `relation_count` includes the reciprocals."""
    pool_count = describe_slots(schema).pool_count
    width, hidden = _TERM_RATIO * dim, _HIDDEN_RATIO * dim
    inputs = width * (pool_count + bool(schema.dense_width))
    shapes = {"terms": (term_count, width)} if pool_count else {}
    if schema.dense_width:
        shapes |= {"dense": (width, schema.dense_width), "dense_bias": (1, width)}
    return shapes | {
        "hidden": (hidden, inputs),
        "hidden_bias": (1, hidden),
        "output": (dim, hidden),
        "skip": (dim, inputs),
        "residuals": (entity_count, dim),
        "relations": (relation_count, 2 * (1 + _QUERY_RATIO) * dim + 1),
        "query_hidden": (_QUERY_RATIO * dim, dim),
        "query_output": (dim, _QUERY_RATIO * dim),
    }


def build_encoder_arrays(weights: Weights) -> Weights:
    """Selects the arrays that `EncoderGraph` reads from a result of `fit_encoder`.

    All are float32 `[rows, width]`, but for `encoder_term_rows`, which has int32 ids from -1.
    """
    names = {"vectors", "relations", *ENTITY_WEIGHTS, *QUERY_WEIGHTS}
    names |= {"terms", "term_rows"} if "terms" in weights else set()
    return {f"encoder_{name}": values for name, values in weights.items() if name in names}


def encode_entities(
    schema: FeatureSchema,
    weights: Mapping[str, tf.Tensor],
    terms: TermBatch,
    term_vectors: tf.Tensor,
    dense: tf.Tensor,
    residuals: tf.Tensor,
) -> tf.Tensor:
    """Encodes `[n]` entities as `[n, dim]` unit vectors.

    Args:
        schema: the columns.
        weights: those of `ENTITY_WEIGHTS`.
        terms: the entities' `[m]` terms.
        term_vectors: `[m, width]`, the rows `terms.rows` of the weight `terms`.
        dense: `[n, schema.dense_width]`. An input that `schema` has no column for is not read.
        residuals: `[n, dim]` what each entity's facts add to its features; zero for a new entity.
    """
    blocks = []
    if pool_count := describe_slots(schema).pool_count:
        width = term_vectors.shape[1]
        weighted = term_vectors * tf.expand_dims(terms.scales, 1)
        shape = [tf.shape(residuals)[0] * pool_count, width]
        pools = normalize(tf.scatter_nd(tf.expand_dims(terms.segments, 1), weighted, shape))
        blocks.append(tf.reshape(pools * width**0.5, [-1, pool_count * width]))
    if schema.dense_width:
        blocks.append(tf.sin(_apply_kernel(dense, weights["dense"]) + weights["dense_bias"]))
    inputs = tf.concat(blocks, axis=1)
    hidden = tf.nn.relu(_apply_kernel(inputs, weights["hidden"]) + weights["hidden_bias"])
    outputs = _apply_kernel(inputs, weights["skip"]) + _apply_kernel(hidden, weights["output"])
    return normalize(normalize(outputs) + residuals)


def encode_queries(
    weights: Mapping[str, tf.Tensor], vectors: tf.Tensor, relation_rows: tf.Tensor
) -> tf.Tensor:
    """Encodes queries, whose inner product with an answer's vector is its logit.

    Args:
        weights: those of `QUERY_WEIGHTS`.
        vectors: `[batch, dim]` or `[batch, n, dim]` query entities.
        relation_rows: `[batch, width]` or `[batch, 1, width]` rows of the weight `relations`.

    Returns:
        The shape of `vectors`.
    """
    dim = vectors.shape[-1]
    sizes = [dim, dim, _QUERY_RATIO * dim, _QUERY_RATIO * dim, 1]
    scale, shift, gain, bias, log_norm = tf.split(relation_rows, sizes, axis=-1)

    def apply_flat(x: tf.Tensor, name: str, width: int) -> tf.Tensor:
        """Applies a kernel as one matrix product, which is faster than a batch of them."""
        product = _apply_kernel(tf.reshape(x, [-1, x.shape[-1]]), weights[name])
        return tf.reshape(product, [-1, *x.shape[1:-1], width])

    inputs = vectors * dim**0.5
    hidden = tf.nn.relu(apply_flat(inputs, "query_hidden", sizes[2]) * (1 + gain) + bias)
    outputs = inputs * (1 + scale) + shift + apply_flat(hidden, "query_output", dim)
    return normalize(outputs) * (_SCORE_SCALE * tf.exp(log_norm))


class FeatureEncoder(keras.layers.Layer):
    """Encodes the entities of a feature table. Its weights start at zero.

    Args:
        features: the table.
        term_ids: `[terms]`, the term id of each row of the weight `terms`. Others are ignored.
        num_relations: without reciprocals.
        dim: the width of an entity's vector.

    Call arguments:
        entities: `[n]` ids.

    Returns:
        `[n, dim]` unit vectors.
    """

    def __init__(
        self, features: Preprocessed, term_ids: np.ndarray, num_relations: int, dim: int
    ) -> None:
        super().__init__(dtype="float32")
        self.schema, self.dense = features.schema, features.dense
        self.term_rows = np.full(len(features.hashes), -1, np.int32)
        self.term_rows[term_ids] = np.arange(len(term_ids))
        self._layout = describe_slots(self.schema)
        entities, rows, slots = _list_terms(features)
        rows = self.term_rows[rows]
        order = np.flatnonzero(rows >= 0)
        order = order[np.argsort(entities[order], kind="stable")]
        self.term_counts = np.bincount(entities[order], minlength=len(self.dense))
        self._starts = np.cumsum(self.term_counts) - self.term_counts
        self._rows, self._slots = rows[order], slots[order]
        counts = len(term_ids), len(self.dense), 2 * num_relations
        self.tables = {
            name: self.add_weight(shape, "zeros", name=name)
            for name, shape in get_weight_shapes(self.schema, dim, *counts).items()
        }
        self.built = True

    def gather_terms(self, entities: np.ndarray) -> TermBatch:
        """Lists the terms of `[n]` entities."""
        owners, indices = expand_ranges(self._starts[entities], self.term_counts[entities])
        slots, (pools, scales, pool_count) = self._slots[indices], self._layout
        segments = owners.astype(np.int32) * pool_count + pools[slots]
        return TermBatch(self._rows[indices], scales[slots], segments)

    def call(self, entities: tf.Tensor) -> tf.Tensor:
        def gather_inputs(ids: np.ndarray) -> tuple:
            return *self.gather_terms(ids), self.dense[ids]

        # The features stay on the host, so that a traced graph holds no copy of them.
        *terms, dense = tf.numpy_function(gather_inputs, [entities], [tf.int32, tf.float32] * 2)
        terms = TermBatch(*(tf.reshape(x, [-1]) for x in terms))
        weights = {name: table.value for name, table in self.tables.items()}
        vectors = tf.gather(weights["terms"], terms.rows) if "terms" in weights else None
        dense = tf.ensure_shape(dense, [None, self.schema.dense_width])
        residuals = tf.gather(weights["residuals"], entities)
        return encode_entities(self.schema, weights, terms, vectors, dense, residuals)


def count_term_entities(features: Preprocessed) -> np.ndarray:
    """Counts, for each term id, the entities in which the encoder reads it."""
    entities, terms, _ = _list_terms(features)
    pairs = np.sort(terms.astype(np.int64) << 32 | entities)
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    return np.bincount(pairs >> 32, minlength=len(features.hashes))


def _list_terms(features: Preprocessed) -> np.ndarray:
    """Returns `[3, m]`: the entity, the term id and the slot of each term that is read."""
    parts, first_slot = [np.zeros((3, 0), np.int32)], 0
    for field, bags in zip(features.schema.fields, features.bags, strict=True):
        kept = bags.filter(bags.offsets < count_slots(field))
        parts.append(np.stack([kept.rows, kept.terms, first_slot + kept.offsets], dtype=np.int32))
        first_slot += count_slots(field)
    return np.hstack(parts)


def _apply_kernel(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.matmul(inputs, kernel, transpose_b=True)


def normalize(x: tf.Tensor) -> tf.Tensor:
    """Scales the last axis to unit length. A zero vector stays zero."""
    return x * tf.math.rsqrt(tf.reduce_sum(x * x, axis=-1, keepdims=True) + 1e-6)
