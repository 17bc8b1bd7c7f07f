"""The inference graph: a model's formulas applied to its stored, possibly quantized arrays."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from tfkge.backend import tf
from tfkge.data.facts import reciprocal
from tfkge.features.encoder_graph import EncoderGraph
from tfkge.features.schema import FeatureSchema
from tfkge.features.tensors import FeatureTensors
from tfkge.layers import Candidates
from tfkge.layers.embedding_table import EntityRows
from tfkge.models.link_model import LinkModel, Query
from tfkge.ops.rows import as_float
from tfkge.ops.stored import Tensors, decode_column, decode_rows, unpack_codes
from tfkge.reranking.config import RELATION_WEIGHTS, SearchConfig, get_network_shapes
from tfkge.reranking.entity_features import FeatureModel
from tfkge.reranking.facts import FactTensors
from tfkge.reranking.network import apply_network
from tfkge.serving.arrays import Capabilities


@dataclasses.dataclass(frozen=True)
class Formulas:
    """Everything that the signatures depend on, other than the arrays."""

    model: LinkModel  # its own weights are never read
    search: SearchConfig = dataclasses.field(default_factory=SearchConfig)
    schema: FeatureSchema | None = None  # of the entity features
    outputs_features: bool = False  # as extra outputs, on which training fits the network
    is_monotonic: bool = True  # False for format versions 1 and 2, whose probabilities may rise

    @classmethod
    def from_architecture(cls, architecture: Mapping[str, Any], **fields: Any) -> "Formulas":
        """Builds the formulas of `architecture`, with the other `fields`."""
        model = LinkModel(**{**architecture, "num_entities": 1})
        model.scorer.builtin_ops_only = True
        return cls(model, **fields)


class InferenceGraph:
    """Scores from the arrays that `serving.arrays` lists. Every id must be in range.

    Args:
        formulas: the scoring layer and the search settings.
        tensors: the arrays, by name.
        traced_stages: replacements for the shared stages, by name.
    """

    def __init__(
        self,
        formulas: Formulas,
        tensors: Tensors,
        traced_stages: Mapping[str, Callable] | None = None,
    ) -> None:
        self.traced_stages = traced_stages or {}
        self._model, self.search, self.tensors = formulas.model, formulas.search, tensors
        self.outputs_features, self.is_monotonic = formulas.outputs_features, formulas.is_monotonic
        self.num_entities = tf.shape(tensors["vectors"])[0]
        self.num_relations, self.dim = self._model.num_relations, self._model.dim
        self.quantizes_queries = "identity" in tensors
        self.capabilities = Capabilities.from_arrays(tensors)
        has_facts = self.capabilities.has_facts
        self.facts = FactTensors(tensors, self.num_relations) if has_facts else None
        self.features: FeatureModel | None = None
        if schema := formulas.schema:
            encoder = EncoderGraph(schema, tensors, self.num_relations)
            self.features = FeatureModel(FeatureTensors(schema, tensors), encoder)
        self._new_entity: EntityRows | None = None

    def with_entity(
        self, rows: EntityRows, facts: FactTensors | None, features: FeatureModel | None = None
    ) -> "InferenceGraph":
        """Adds an entity, which may be queried but is not a candidate of `score_all`."""
        extended = copy.copy(self)
        extended._new_entity, extended.facts, extended.traced_stages = rows, facts, {}
        extended.features = features
        return extended

    def score_all(
        self, entities: tf.Tensor, relations: tf.Tensor, approximate: bool = False
    ) -> tf.Tensor:
        """Scores `[batch]` queries against every entity, as `[batch, num_entities]`.

        With `approximate`, a model that `quantizes_queries` skips the correction for that.
        """
        query = self.encode(self.gather_entity_rows(entities), self.relation_rows(relations))
        return self._model.score_candidates(
            query, TableCandidates(self, query.entities, approximate)
        )

    def score(self, entities: tf.Tensor, relations: tf.Tensor, answers: tf.Tensor) -> tf.Tensor:
        """Scores `[batch]` queries against `[n]` or `[batch, n]` answers, as `[batch, n]`."""
        query = self.encode(self.gather_entity_rows(entities), self.relation_rows(relations))
        return self.score_rows(query, self.gather_entity_rows(answers))

    def score_reverse(
        self, entities: tf.Tensor, relations: tf.Tensor, answers: tf.Tensor
    ) -> tf.Tensor:
        """Scores the triples of `[batch, n]` answers as queries of the reciprocal relation."""
        count = tf.shape(answers)[1] if answers.shape[1] is None else answers.shape[1]
        indices = tf.tile(tf.expand_dims(tf.range(tf.shape(answers)[0]), 1), [1, count])
        indices = tf.reshape(indices, [-1])
        rows = self.relation_rows(reciprocal(relations, self.num_relations))
        query = self.encode(self.gather_entity_rows(tf.reshape(answers, [-1])), rows, indices)
        tails = tf.expand_dims(tf.gather(entities, indices), 1)
        scores = self.score_rows(query, self.gather_entity_rows(tails))
        return tf.reshape(scores, [tf.shape(answers)[0], count])

    def encode(
        self, heads: EntityRows, relation_rows: tf.Tensor, row_indices: tf.Tensor | None = None
    ) -> Query:
        """Encodes `[batch]` queries from their rows, as `LinkModel.encode_query` does."""
        shared_row = self._gather_weights(tf.constant([0]), shared=True)
        return self._model.encode_query(heads, relation_rows, shared_row, row_indices=row_indices)

    def score_rows(self, query: Query, tails: EntityRows) -> tf.Tensor:
        """Scores encoded queries against `[n]` or `[batch, n]` rows."""
        return self._model.score(query, tails)

    def get_vectors(self, entities: tf.Tensor) -> tf.Tensor:
        """Maps `[...]` ids to `[..., dim]`."""
        return self.gather_entity_rows(entities).vectors

    def gather_entity_rows(self, ids: tf.Tensor) -> EntityRows:
        """Gathers and dequantizes the rows of `ids`."""
        new = self._new_entity
        stored = ids if new is None else tf.minimum(ids, self.num_entities - 1)
        vectors = decode_rows(self.tensors, "vectors", self.dim, stored)
        biases = vectors[..., :0]
        if self._model.bias:
            columns = [decode_column(self.tensors, x, stored) for x in ("head_bias", "tail_bias")]
            biases = tf.stack(columns, axis=-1)
        if new is not None:
            is_new = tf.expand_dims(as_float(ids - stored), -1)
            vectors += is_new * (new.vectors[0] - vectors)
            biases = biases + is_new * (new.biases[0] - biases) if self._model.bias else biases
        return EntityRows(ids, vectors, biases)

    def relation_rows(self, relations: tf.Tensor) -> tf.Tensor:
        """Gathers and dequantizes the `[batch, width]` rows of `relations`."""
        return self._gather_weights(relations, shared=False)

    def compute_logits(self, name: str, features: tf.Tensor, relations: tf.Tensor) -> tf.Tensor:
        """Applies the network `name`, and returns `[batch, n, members]` logits."""
        # Since format version 3, both directions of a relation share one row.
        weights, relations = {}, relations % self.tensors[f"{name}_last"].shape[0]
        for key in get_network_shapes(0, 0):
            rows = relations if key in RELATION_WEIGHTS else None
            width = self.tensors[f"{name}_{key}"].shape[1]
            weights[key] = decode_rows(self.tensors, f"{name}_{key}", width, rows)
        return apply_network(features, weights)

    def _gather_weights(self, ids: tf.Tensor, shared: bool) -> tf.Tensor:
        declared = self._model.scorer.declare_weights()
        declared = {name: weight for name, weight in declared.items() if weight.shared == shared}
        if not declared:
            return tf.zeros([1, 0])
        if (table := "shared" if shared else "relations") in self.tensors:
            return tf.gather(self.tensors[table], ids)
        columns = [
            tf.reshape(decode_rows(self.tensors, f"weight_{name}", x.axes[-1], ids), (-1, x.size))
            for name, x in declared.items()
        ]
        return tf.concat(columns, axis=1)


def _matmul_int4(query: tf.Tensor, codes: tf.Tensor) -> tf.Tensor:
    """Multiplies `query` by the rows of `unpack_codes`, in fewer passes over an int4 table."""
    for_high, for_low = tf.split(tf.pad(query, [[0, 0], [0, query.shape[1] % 2]]), 2, axis=1)
    packed = as_float(codes)  # 16·high + low
    products = tf.matmul(for_high - 16.0 * for_low, tf.floor(packed * (1 / 16)), transpose_b=True)
    offset = -8.0 * tf.reduce_sum(query, axis=1, keepdims=True)
    return products + tf.matmul(for_low, packed, transpose_b=True) + offset


class TableCandidates(Candidates):
    """Every entity as a candidate, dequantized only as far as the similarity requires."""

    def __init__(
        self, model: InferenceGraph, entities: tf.Tensor, approximate: bool = False
    ) -> None:
        self._tensors, self._dim = model.tensors, model.dim
        self._corrects_rounding = model.quantizes_queries and not approximate
        # An unused tensor is pruned from the graph.
        bias = decode_column(self._tensors, "tail_bias") if "tail_bias" in self._tensors else None
        super().__init__(decode_rows(self._tensors, "vectors", model.dim), bias)
        self.squared_norm = decode_column(self._tensors, "squared_norms")
        stored = tf.minimum(entities, model.num_entities - 1)
        # Indices of two axes save the copy that reshaping a flat scatter takes.
        rows = tf.range(batch := tf.shape(entities)[0])
        cells, values = tf.concat([rows[:, None], stored], 1), as_float(1 + stored - entities)
        self.is_own = tf.scatter_nd(cells, values[:, 0], [batch, model.num_entities])

    def quadratic(self, slope: tf.Tensor, bend: tf.Tensor, height: tf.Tensor) -> tf.Tensor:
        norms, step = self._get_codes("squared_norms")
        return self.dot(slope) + (bend * step) * norms + height

    def _get_codes(self, name: str) -> tuple[tf.Tensor, tf.Tensor | float]:
        """Returns a column's codes and their step, which is cheaper to apply to the query."""
        return as_float(self._tensors[name]), self._tensors.get(f"{name}_step", 1.0)

    @cached_property
    def _codes(self) -> tf.Tensor:
        return unpack_codes(self._tensors["vectors"], self._dim)

    def _compute_dot(self, query: tf.Tensor) -> tf.Tensor:
        """Scales after the product, which saves a pass over the table."""
        if "vectors_scales" not in self._tensors:
            return tf.matmul(query, self._codes, transpose_b=True)
        scales, step = self._get_codes("vectors_scales")
        query *= step
        if self._tensors["vectors"].dtype == tf.uint8:
            return _matmul_int4(query, self._tensors["vectors"]) * scales
        products = tf.matmul(query, self._codes, transpose_b=True)
        if self._corrects_rounding:
            # TFLite multiplies by int8 weights in integers, and rounds the query to 8 bits. An
            # identity matrix recovers the rounded query, and a second product adds the residual.
            rounded = tf.matmul(query, as_float(self._tensors["identity"]), transpose_b=True)
            products += tf.matmul(query - rounded, self._codes, transpose_b=True)
        return products * scales
