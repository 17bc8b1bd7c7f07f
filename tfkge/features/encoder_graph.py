"""The feature encoder in the inference graph, over the stored arrays `encoder_*`."""

import copy
from collections.abc import Iterable
from typing import Any

from tfkge.backend import tf
from tfkge.data.facts import reciprocal
from tfkge.features import encoder
from tfkge.features.raw_input import ParsedInput
from tfkge.features.schema import FeatureSchema
from tfkge.losses import MASKED_SCORE
from tfkge.ops.rows import as_float, scatter_add
from tfkge.ops.stored import Tensors, decode_column, decode_rows, gather_ids, unpack_codes


class EncoderGraph:
    """Scores by the arrays of `build_encoder_arrays`. Every id must be in range.

    Args:
        schema: the columns of the feature table.
        tensors: the arrays, by name. Floats may be quantized, and `encoder_terms` to 4 bits.
        num_relations: without reciprocals.
    """

    def __init__(self, schema: FeatureSchema, tensors: Tensors, num_relations: int) -> None:
        self._schema, self._tensors, self._num_relations = schema, tensors, num_relations
        self.num_entities = tf.shape(tensors["encoder_vectors"])[0]
        self._dim = tensors["encoder_vectors"].shape[1]
        self._new_vector: tf.Tensor | None = None

    def encode_entities(self, inputs: ParsedInput) -> tf.Tensor:
        """Encodes `[batch]` new entities as `[batch, dim]` unit vectors."""
        count = tf.shape(inputs.bags[0] if inputs.bags else inputs.dense)[0]
        terms: Any = None
        vectors = None
        slots = encoder.describe_slots(self._schema)
        if slots.pool_count:
            widths = map(encoder.count_slots, self._schema.fields)
            ids = tf.concat([x[:, :n] for x, n in zip(inputs.bags, widths, strict=True) if n], 1)
            rows = gather_ids(self._tensors, "encoder_term_rows", tf.maximum(ids, 0))
            scales = as_float(tf.minimum(ids, rows) >= 0) * slots.scales
            segments = tf.expand_dims(tf.range(count) * slots.pool_count, 1) + slots.pools
            terms = encoder.TermBatch(*(tf.reshape(x, [-1]) for x in (rows, scales, segments)))
            vectors = self._decode("terms", tf.maximum(terms.rows, 0))
        weights = self._decode_weights(encoder.ENTITY_WEIGHTS)
        residuals = tf.zeros([count, self._dim])
        outputs = encoder.encode_entities(
            self._schema, weights, terms, vectors, inputs.dense, residuals
        )
        return tf.reshape(outputs, [-1, self._dim])

    def with_entity(self, vector: tf.Tensor) -> "EncoderGraph":
        """Adds a `[1, dim]` entity with the id `num_entities`. It is no column of `score_all`."""
        extended = copy.copy(self)
        extended._new_vector = vector
        return extended

    def get_vectors(self, entities: tf.Tensor) -> tf.Tensor:
        """Maps `[...]` ids to `[..., dim]` unit vectors."""
        if self._new_vector is None:
            return self._decode("vectors", entities)
        stored = tf.minimum(entities, self.num_entities - 1)
        vectors, is_new = self._decode("vectors", stored), as_float(entities - stored)
        return vectors + tf.expand_dims(is_new, -1) * (self._new_vector[0] - vectors)

    def score_all(self, entities: tf.Tensor, relations: tf.Tensor) -> tf.Tensor:
        """Scores `[batch]` queries against every entity, as `[batch, num_entities]` logits.

        Training never scores the query entity as an answer, so its logit is lowered below the rest.
        """
        queries = self._encode_queries(self.get_vectors(entities), relations)
        codes = unpack_codes(self._tensors["encoder_vectors"], self._dim)
        scores = tf.matmul(queries, codes, transpose_b=True)
        if "encoder_vectors_scales" in self._tensors:
            scores *= decode_column(self._tensors, "encoder_vectors_scales")
        stored = tf.expand_dims(tf.minimum(entities, self.num_entities - 1), 1)
        penalties = MASKED_SCORE * as_float(1 + stored - tf.expand_dims(entities, 1))
        return scores + scatter_add(stored, penalties, self.num_entities)

    def compute_columns(
        self, entities: tf.Tensor, relations: tf.Tensor, candidates: tf.Tensor, neighbors: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """Computes the re-ranker's `[batch, n]` columns.

        A column with `neighbor` in its name replaces an end's vector by the mean direction of its
        neighbors. Those exclude the other end, so that no column tests for a direct link.

        Args:
            entities: `[batch]` query entities.
            relations: `[batch]` query relations.
            candidates: `[batch, n]` ids.
            neighbors: `[batch, n + 1, m]` ids or -1: of each candidate, then of the query entity.
        """
        own, others = self.get_vectors(entities), self.get_vectors(candidates)
        queries = tf.expand_dims(self._encode_queries(own, relations), 1)
        reverse = self._encode_queries(others, reciprocal(relations, self._num_relations))
        own = tf.expand_dims(own, 1)

        def mask_neighbors(ids: tf.Tensor, excluded: tf.Tensor) -> tf.Tensor:
            return as_float(ids >= 0) * as_float(tf.not_equal(ids, excluded))

        of_others, of_own = neighbors[:, :-1], neighbors[:, -1]
        mask = mask_neighbors(of_others, tf.reshape(entities, [-1, 1, 1]))
        vectors = self.get_vectors(tf.maximum(of_others, 0))
        other_means = encoder.normalize(tf.reduce_sum(vectors * tf.expand_dims(mask, -1), axis=2))
        mask = mask_neighbors(tf.expand_dims(of_own, 1), tf.expand_dims(candidates, -1))
        own_means = encoder.normalize(mask @ self.get_vectors(tf.maximum(of_own, 0)))
        factors = {
            "score": (others, queries),
            "reverse_score": (reverse, own),
            "cosine": (others, own),
            "neighbor_score": (other_means, queries),
            "neighbor_reverse_score": (reverse, own_means),
            "neighbor_cosine": (other_means, own_means),
            "candidate_neighbor_cosine": (other_means, own),
            "entity_neighbor_cosine": (others, own_means),
        }
        return {f"encoder_{name}": tf.reduce_sum(x * y, -1) for name, (x, y) in factors.items()}

    def _encode_queries(self, vectors: tf.Tensor, relations: tf.Tensor) -> tf.Tensor:
        rows = self._decode("relations", relations)
        rows = tf.expand_dims(rows, 1) if vectors.shape.rank == 3 else rows
        return encoder.encode_queries(self._decode_weights(encoder.QUERY_WEIGHTS), vectors, rows)

    def _decode_weights(self, names: Iterable[str]) -> dict[str, tf.Tensor]:
        return {name: self._decode(name) for name in names if f"encoder_{name}" in self._tensors}

    def _decode(self, name: str, ids: tf.Tensor | None = None) -> tf.Tensor:
        name = f"encoder_{name}"
        codes = self._tensors[name]
        width = codes.shape[1] * (2 if codes.dtype == tf.uint8 else 1)  # int4 codes come in pairs
        return decode_rows(self._tensors, name, width, ids)
