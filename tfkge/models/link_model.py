"""The Keras model: entity embeddings, entity biases and a scoring layer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from tfkge.backend import keras, tf
from tfkge.layers import Candidates, GraphShape, Weights
from tfkge.layers.base import DEFAULT_HYPERPARAMETERS
from tfkge.layers.embedding_table import (
    ENTITY_TABLES,
    EmbeddingTable,
    EntityRows,
    add_candidate_axis,
    sample_normal_rows,
)
from tfkge.layers.registry import get_scorer_class
from tfkge.losses import LOSSES, make_loss
from tfkge.models.objective import (
    Batch,
    ByTable,
    Objective,
    compute_gradients_with_xla,
    make_labels,
)
from tfkge.optimizers import SGD, Adagrad, densify
from tfkge.utils.errors import Message, Parameter, ParameterError, UserError

_REGULARIZERS = ("regularizer", "regularization", "self_negative", "noise", "dropout")
_ENCODER_BATCH_SIZE = 4096


class Query(NamedTuple):
    """A batch of encoded (entity, relation, ?) queries."""

    entities: tf.Tensor  # [batch, 1]
    vector: Any  # the result of `Scorer.query`, usually [batch, dim]
    weights: Weights
    bias: tf.Tensor | None  # [batch, 1]


@keras.saving.register_keras_serializable("tfkge")
class LinkModel(keras.Model):
    """Scores triples with entity embeddings, entity biases and a scoring layer.

    Relation `r + num_relations` is the reciprocal of `r`: its tail queries are `r`'s head queries.

    Args:
        model: a registered name, such as "rot2l".
        num_entities: the number of entity ids.
        num_relations: the number of relations, without their reciprocals.
        dim: the embedding dimension.
        bias: whether each entity has a head bias and a tail bias.
        options: keyword arguments of the scoring layer.
        init_scale: the standard deviation of the initial weights.
        seed: the seed of the initial weights.
        entity_shards: the number of variables that hold each entity table.
        entity_encoder: a layer from `[n]` int32 ids to `[n, dim]`, which replaces the lookup.
        is_refit: whether the weights were also trained on the validation and test splits.

    Call arguments:
        inputs: `[batch, 3]` (head, relation, tail) ids, or a batch of `tfkge.make_dataset`.

    Returns:
        `[batch]` scores of the triples, or `[batch, 1 + negatives]`. Higher is more plausible.

    Example:
        >>> import numpy as np
        >>> LinkModel("rote", num_entities=5, num_relations=2)(np.int32([[0, 1, 4]])).shape
        TensorShape([1])
    """

    def __init__(
        self,
        model: str,
        num_entities: int,
        num_relations: int,
        dim: int = 32,
        bias: bool = True,
        options: Mapping[str, Any] | None = None,
        init_scale: float = 1e-3,
        seed: int = 0,
        entity_shards: int = 1,
        entity_encoder: keras.layers.Layer | None = None,
        is_refit: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_entities, self.num_relations = num_entities, num_relations
        self.dim, self.bias, self.is_refit = dim, bias, is_refit
        layer = get_scorer_class(model)
        layer.check_options(options or {})
        self.scorer = layer(2 * num_relations, dim, init_scale, seed, **(options or {}))
        self.entity_encoder = entity_encoder
        if entity_encoder is not None:
            validate_encoder(entity_encoder, num_entities, dim)

        # Two tables, because rows of 34 numbers scatter three times slower than rows of 32.
        row_count, is_lookup = -(-num_entities // entity_shards), entity_encoder is None
        vectors, biases = [], []
        for index in range(entity_shards):
            start, suffix = index * row_count, f"_{index}" if entity_shards > 1 else ""

            def sample(shape: tuple, dtype: Any = None, start: int = start) -> tf.Tensor:
                return sample_normal_rows(start, start + row_count, dim, init_scale, seed)

            shape, name = (row_count, dim), f"entities{suffix}"
            vectors.append(self.add_weight(shape, sample, trainable=is_lookup, name=name))
            shape, name = (row_count, 2 * bias), f"biases{suffix}"
            biases.append(self.add_weight(shape, "zeros", trainable=bias, name=name))
            vectors[-1].table_name, biases[-1].table_name = ENTITY_TABLES
        self.entities = EmbeddingTable([x.value for x in vectors], num_entities)
        self.biases = EmbeddingTable([x.value for x in biases], num_entities)
        if entity_shards == 1:
            self.entity_table, self.bias_table = vectors[0], biases[0]
        self.built = True

    @property
    def tables(self) -> dict[str, EmbeddingTable]:
        """The weights that a run stores. With an encoder, call `materialize_entities` first."""
        return {
            "entities": self.entities,
            "biases": self.biases,
            "relations": EmbeddingTable([self.scorer.relation_table.value]),
            "shared": EmbeddingTable([self.scorer.shared_table.value]),
        }

    @property
    def architecture(self) -> dict[str, Any]:
        """The constructor arguments that determine `tables` and the formulas, as JSON values."""
        return {
            "model": self.scorer.model_name,
            "num_entities": self.num_entities,
            "num_relations": self.num_relations,
            "dim": self.dim,
            "bias": self.bias,
            "options": {name: getattr(self.scorer, name) for name in self.scorer.options},
        }

    def materialize_entities(self) -> None:
        """Writes the entity encoder's output for every id into `entity_table`, if there is one."""
        for shard, start, ids in (
            self.entities.iterate_blocks() if self.entity_encoder is not None else ()
        ):
            for first in range(0, len(ids), _ENCODER_BATCH_SIZE):
                rows = tf.constant(ids[first : first + _ENCODER_BATCH_SIZE])
                shard.scatter_update(tf.IndexedSlices(self._encode_entities(start + rows), rows))

    def get_template(self) -> "LinkModel":
        """Returns the one-entity model that all models with these formulas share."""
        scorer: Any = type(self.scorer)
        options = tuple(self.architecture["options"].items())
        return _build_template(scorer, self.num_relations, self.dim, self.bias, options)

    # The next three methods read no variable, so rows may come from anywhere: a gradient tape,
    # another machine, a quantised constant, or an entity that is not in the table.

    def encode_query(
        self,
        heads: EntityRows,
        relation_rows: tf.Tensor,
        shared_row: tf.Tensor,
        fusion_barrier: Callable[[Any], Any] = lambda tensors: tensors,
        row_indices: tf.Tensor | None = None,
    ) -> Query:
        """Encodes `[batch]` entities and `[batch, width]` rows of the relation table as queries.

        The inputs and outputs of `Scorer.query` pass through `fusion_barrier`. With `[batch]`
        `row_indices`, equally many consecutive entities share each of fewer `relation_rows`.
        """
        tensors = vars(self.scorer.unpack(relation_rows, shared_row))
        for name, weight in self.scorer.declare_weights().items():
            if not (row_indices is None or weight.shared or name in self.scorer.matrix_weights):
                tensors[name] = tf.gather(tensors[name], row_indices)
        weights = Weights(**fusion_barrier(tensors))
        vector = fusion_barrier(self.scorer.query(fusion_barrier(heads.vectors), weights))
        bias = heads.biases[:, :1] if self.bias else None
        return Query(tf.expand_dims(heads.ids, 1), vector, weights, bias)

    def score(
        self, query: Query, tails: EntityRows, kind: Callable[..., Candidates] = Candidates
    ) -> tf.Tensor:
        """Computes `[batch, n]` scores of `[n]` entities that the batch shares, or `[batch, n]`."""
        bias = tf.unstack(tails.biases, 2, axis=-1)[1] if self.bias else None
        candidates = kind(tails.vectors, bias, lambda: tf.equal(tails.ids, query.entities))
        return self.score_candidates(query, candidates)

    def score_candidates(self, query: Query, candidates: Candidates) -> tf.Tensor:
        """Computes `[batch, n]` scores, including the biases."""
        scores = self.scorer.similarity(query.vector, query.weights, candidates)
        return scores + query.bias + candidates.bias if self.bias else scores

    def gather_entity_rows(self, ids: tf.Tensor) -> EntityRows:
        """Gathers the rows `ids` from `tables`."""
        return EntityRows(ids, self.entities.gather(ids), self.biases.gather(ids))

    def gather_query_rows(self, entities: tf.Tensor, relations: tf.Tensor) -> tuple[Any, ...]:
        """Gathers the arguments of `encode_query` for `[batch]` ids from `tables`."""
        return (
            self.gather_entity_rows(entities),
            self.tables["relations"].gather(relations),
            tf.convert_to_tensor(self.scorer.shared_table.value),
        )

    def call(self, inputs: Any, training: bool = False) -> tf.Tensor:
        def embed(ids: tf.Tensor) -> EntityRows:
            return EntityRows(ids, self._encode_entities(ids, training), self.biases.gather(ids))

        is_batch = isinstance(inputs, Mapping)
        if is_batch:
            heads, relations, tails = inputs["entities"], inputs["relations"], inputs["answers"]
        else:
            heads, relations, tails = tf.unstack(tf.cast(inputs, tf.int32), 3, axis=1)
        query = self.encode_query(embed(heads), *self.gather_query_rows(heads, relations)[1:])
        scores = self.score(query, add_candidate_axis(embed(tails)))
        if not is_batch:
            return scores[:, 0]
        negatives = embed(_parse_batch(inputs).get_entity_ids()[-1])
        return tf.concat([scores, self.score(query, negatives)], axis=1)

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """Configures `fit` and `evaluate`, by default as `tfkge.fit` does for a sparse graph.

        Args:
            optimizer: any Keras optimiser. The default is `tfkge.optimizers.Adagrad`.
            loss: a `keras.losses.Loss` over `[batch, 1 + negatives]` scores, or the name of one
                of `tfkge.losses`. The default depends on the scoring layer.
            *args: those of `keras.Model.compile`.
            **kwargs: those of `keras.Model.compile`, and the settings `regularizer`,
                `regularization`, `self_negative`, `noise` and `dropout`.
        """
        graph = GraphShape(self.num_entities, self.num_relations, facts=self.num_entities)
        settings = DEFAULT_HYPERPARAMETERS | self.scorer.defaults_for(graph, self.dim)
        self.regularizers = {name: kwargs.pop(name, settings[name]) for name in _REGULARIZERS}
        if self.regularizers["regularizer"] not in ("l2", "n3"):
            raise ParameterError("{regularizer} must be 'l2' or 'n3'.")
        if optimizer is None:
            optimizer = Adagrad(*(settings[x] for x in ("learning_rate", "bias_rate", "damping")))
        if loss is None or (isinstance(loss, str) and loss in LOSSES):
            loss = make_loss(settings | {"loss": loss or settings["loss"]})
        super().compile(optimizer, loss, *args, **kwargs)

    def train_step(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, Mapping):  # triples with labels
            return super().train_step(data)
        objective = Objective.create(self, self.loss, self.regularizers)
        return self._update_metrics(data, self.apply_batch(_parse_batch(data), objective))

    def test_step(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, Mapping):
            return super().test_step(data)
        objective = Objective.create(self, self.loss, self.regularizers)
        batch = _parse_batch(data)._replace(noise_seeds=None)
        return self._update_metrics(data, objective.compute_loss(self._gather_rows(batch), batch))

    def apply_batch(self, batch: Batch, objective: Objective, optimizer: Any = None) -> tf.Tensor:
        """Takes one step of `optimizer`, by default the compiled one, and returns the loss."""
        optimizer, variables = optimizer or self.optimizer, self.trainable_weights
        with tf.GradientTape() as tape:
            rows = self._gather_rows(batch, training=True)
            penalty = tf.add_n([0.0, *map(tf.reduce_sum, self.losses)])  # the encoder's
        loss, row_gradients = compute_gradients_with_xla(objective, rows, batch)
        gradients = tape.gradient([rows, penalty], variables, [row_gradients, tf.constant(1.0)])
        if isinstance(optimizer, SGD):
            optimizer.batch_size = batch.entities.shape[0]
        else:
            gradients = list(map(densify, gradients))
        optimizer.apply(gradients, variables)
        return loss + penalty * (1.0 if batch.loss_weight is None else batch.loss_weight)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Calls `keras.Model.export`, by default with one `[batch, 3]` int32 input."""
        signature = [tf.TensorSpec([None, 3], tf.int32, name="triples")]
        super().export(filepath, *args, **{"input_signature": signature} | kwargs)

    def get_config(self) -> dict[str, Any]:
        config = {"init_scale": self.scorer.init_scale, "seed": self.scorer.seed}
        config |= {"entity_shards": len(self.entities.shards), "is_refit": self.is_refit}
        config["entity_encoder"] = keras.saving.serialize_keras_object(self.entity_encoder)
        return super().get_config() | self.architecture | config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        encoder = keras.saving.deserialize_keras_object(config.get("entity_encoder"))
        return cls(**{**config, "entity_encoder": encoder})

    def get_compile_config(self) -> dict[str, Any]:
        return super().get_compile_config() | dict(self.regularizers) if self.compiled else {}

    def compile_from_config(self, config: Mapping[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(dict(config)))
        self.optimizer.build(self.trainable_weights)

    def _encode_entities(self, ids: tf.Tensor, training: bool = False) -> tf.Tensor:
        if self.entity_encoder is None:
            return self.entities.gather(ids)
        vectors = self.entity_encoder(tf.reshape(ids, [-1]), training=training)
        return tf.reshape(tf.cast(vectors, tf.float32), tf.concat([tf.shape(ids), [self.dim]], 0))

    def _gather_rows(self, batch: Batch, training: bool = False) -> ByTable:
        ids = batch.get_row_ids()
        rows = {name: x.gather(ids[name]) for name, x in self.tables.items() if name != "entities"}
        return rows | {"entities": self._encode_entities(ids["entities"], training)}

    def _update_metrics(self, data: Mapping[str, tf.Tensor], loss: tf.Tensor) -> dict[str, Any]:
        is_query = tf.cast(data["weights"] > 0, tf.float32)
        loss_tracker, *metrics = self.metrics
        loss_tracker.update_state(loss, sample_weight=tf.reduce_sum(is_query))
        if not metrics:
            return self.get_metrics_result()
        scores = self(data)
        return self.compute_metrics(data, make_labels(scores), scores, is_query)


def validate_encoder(encoder: Any, num_entities: int, dim: int | None = None) -> int:
    """Builds an entity encoder by calling it, checks its output and returns its dimension."""
    if not isinstance(encoder, keras.layers.Layer):
        raise ParameterError("{entity_encoder} must be a Keras layer, not {!r}.", encoder)
    try:
        shape = tuple(encoder(tf.constant([0, 0, num_entities - 1])).shape)
    except (tf.errors.InvalidArgumentError, ValueError) as error:
        raise ParameterError(
            "{entity_encoder} must accept [n] int32 ids from 0 to {}, but raised: {}",
            num_entities - 1,
            error,
        ) from error
    if shape != (3, dim or shape[-1]):
        raise ParameterError(
            "{entity_encoder} must map [n] ids to [n, dim]{}, but mapped 3 ids to {}.",
            Message(" with {}", Parameter("dim", dim)) if dim else "",
            list(shape),
        )
    return shape[-1]


def _parse_batch(data: Mapping[str, tf.Tensor]) -> Batch:
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise UserError("LinkModel.fit trains on one device. Use tfkge.fit for several.")
    if not all(x.shape.is_fully_defined() for x in data.values()):
        raise UserError("Batches must have static shapes, as those of tfkge.make_dataset have.")
    return Batch(**data)


@functools.lru_cache(64)
def _build_template(scorer: Any, relations: int, dim: int, bias: bool, options: tuple) -> LinkModel:
    with tf.init_scope(), tf.device("CPU:0"):
        return LinkModel(scorer.model_name, 1, relations, dim, bias, dict(options))
