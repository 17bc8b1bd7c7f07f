"""The training objective, and its gradient with respect to the rows that a batch reads.

`LinkModel.fit` and every distribution strategy call the same `Objective`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from tfkge.backend import compile_once, custom_gradient, keras, optimization_barrier, tf
from tfkge.layers import Candidates
from tfkge.layers.embedding_table import ENTITY_TABLES, EntityRows, add_candidate_axis
from tfkge.losses import LOSSES, MASKED_SCORE, SoftmaxLoss, compute_distillation_losses, softplus
from tfkge.ops.euclidean import squared_norm
from tfkge.utils.errors import ParameterError

if TYPE_CHECKING:
    from tfkge.models.link_model import LinkModel, Query

ByTable = Mapping[str, tf.Tensor]

# Sampling noise costs more than the rest of a step, so a query uses one of this many fixed samples.
_NOISE_SAMPLE_COUNT = 4096
_LOSS_SAMPLE_SIZE = 60  # the minimum number of a step's queries that estimate its loss


class Batch(NamedTuple):
    """The input of one step. A field is None if its feature is off."""

    entities: tf.Tensor  # [batch]
    relations: tf.Tensor  # [batch], including reciprocals
    answers: tf.Tensor  # [batch]
    negatives: tf.Tensor  # [1, n] if the batch shares them, otherwise [batch, n]
    weights: tf.Tensor  # [batch]: each query's weight in the loss; 0 for padding
    loss_weight: Any = None  # []: the step's weight in the reported loss, which is then sampled
    margins: Any = None  # [batch]: added to the answer's score in the loss
    negative_heads: Any = None  # [batch]: the entities that the negatives are paired with
    is_known: Any = None  # [batch, n]: the negative is a training fact
    noise_seeds: Any = None  # [batch]: selects each query's noise and dropout mask
    teacher_scores: Any = None  # [batch, 1 + n]: of the answer, then the negatives

    def map(self, function: Callable[[tf.Tensor], Any]) -> "Batch":
        return Batch(*(None if field is None else function(field) for field in self))

    def get_entity_ids(self) -> list[tf.Tensor]:
        """Returns the query entities, any `negative_heads`, the answers and the negatives."""
        negative_heads = [] if self.negative_heads is None else [self.negative_heads]
        negatives = self.negatives[0] if self.negatives.shape[0] == 1 else self.negatives
        return [self.entities, *negative_heads, self.answers, negatives]

    def get_row_ids(self) -> ByTable:
        """Returns the ids of the rows that the batch reads from each table, with duplicates."""
        ids = tf.concat([tf.reshape(part, [-1]) for part in self.get_entity_ids()], axis=0)
        other_ids = {"relations": self.relations, "shared": tf.constant([0])}
        return dict.fromkeys(ENTITY_TABLES, ids) | other_ids


class Objective(NamedTuple):
    """A loss with its regularisers.

    It holds no weights, and its hyperparameters are tensors. As an argument of a `compile_once`
    function it therefore selects one executable for all models with the same formulas.
    """

    template: "LinkModel"
    loss: Callable[..., tf.Tensor]
    loss_parameters: dict[str, tf.Tensor]
    regularizer: str
    hyperparameters: dict[str, tf.Tensor]  # those that are not 0

    @classmethod
    def create(cls, model: "LinkModel", loss: Any, settings: Mapping[str, Any]) -> Self:
        """Builds the objective from a Keras loss, and `settings` by flag name."""
        names = ("regularization", "self_negative", "teacher_weight")
        values = {name: settings[name] for name in names if settings.get(name)}
        random = np.random.default_rng(settings.get("seed", 0))
        dropout, noise, shape = (
            settings["dropout"],
            settings["noise"],
            (_NOISE_SAMPLE_COUNT, model.dim),
        )
        masks = (random.random(shape) >= dropout) / (1 - dropout)
        values |= {"dropout": masks} if dropout else {}
        values |= {"noise": random.normal(0, noise, shape)} if noise else {}
        if type(loss) in LOSSES.values():
            function, parameters = type(loss).compute_losses, loss.get_parameters()
        else:
            validate_loss(loss)
            function, parameters = functools.partial(_call_keras_loss, loss), {}
        parameters, values = tf.nest.map_structure(
            lambda x: tf.constant(x, tf.float32), (parameters, values)
        )
        return cls(model.get_template(), function, parameters, settings["regularizer"], values)

    def compute_loss(self, rows: ByTable, batch: Batch) -> tf.Tensor:
        """Computes the weighted sum of the queries' losses from the rows of `get_row_ids`."""
        scores, factors = self._compute_scores(rows, batch)
        return self._sum_losses(batch, *scores) + self._sum_penalties(batch, *factors)

    def compute_gradients(self, rows: ByTable, batch: Batch) -> tuple[tf.Tensor, ByTable]:
        """Computes the loss, times any `loss_weight`, and its gradient with respect to `rows`."""
        is_softmax = self.loss is SoftmaxLoss.compute_losses  # its gradient computes its value
        with tf.GradientTape() as tape:
            tape.watch(rows)
            (positive, negatives, self_loss), factors = self._compute_scores(rows, batch)
            scores = positive, negatives if is_softmax else _materialize(negatives), self_loss
            loss = self._sum_losses(batch, *scores)
            total = loss + self._sum_penalties(batch, *factors)
        gradients = tape.gradient(total, rows, unconnected_gradients="zero")
        if batch.loss_weight is None:
            return total, gradients
        loss = loss if is_softmax else _estimate_sum(self._sum_losses, batch, scores)
        penalty = _estimate_sum(self._sum_penalties, batch, factors)
        return batch.loss_weight * (loss + penalty), gradients

    def _sum_losses(
        self, batch: Batch, positive: tf.Tensor, negatives: tf.Tensor, self_loss: tf.Tensor
    ) -> tf.Tensor:
        shifted = positive if batch.margins is None else positive + batch.margins[:, None]
        losses = self.loss(shifted, negatives, **self.loss_parameters)
        if batch.teacher_scores is not None and "teacher_weight" in self.hyperparameters:
            scores, weight = (
                tf.concat([positive, negatives], 1),
                self.hyperparameters["teacher_weight"],
            )
            distilled = compute_distillation_losses(scores, batch.teacher_scores)
            losses = (1 - weight) * losses + weight * distilled
        return tf.reduce_sum((losses + self_loss)[:, 0] * batch.weights)

    def _compute_scores(self, rows: ByTable, batch: Batch) -> tuple[tuple, tuple]:
        """Returns the tensor arguments of `_sum_losses`, and those of `_sum_penalties`."""
        model, values, ids = self.template, self.hyperparameters, batch.get_entity_ids()
        sizes = [part.shape.num_elements() for part in ids]
        heads, *negative_heads, answers, negatives = (
            EntityRows(part, *(tf.reshape(x, [*part.shape, x.shape[1]]) for x in tensors))
            for part, *tensors in zip(
                ids, *(tf.split(rows[x], sizes) for x in ENTITY_TABLES), strict=True
            )
        )
        # An unregularised row with one weight is faster when fused.
        has_sums = len(model.scorer.declare_weights()) > 1 or "regularization" in values
        barrier = [_add_gradient_barriers] if has_sums else []

        def encode(heads: EntityRows) -> "Query":
            if batch.noise_seeds is not None:
                heads = heads._replace(vectors=self._add_noise(heads.vectors, batch.noise_seeds))
            query = model.encode_query(heads, rows["relations"], rows["shared"], *barrier)
            return query._replace(vector=tf.nest.map_structure(_materialize, query.vector))

        query = negative_query = encode(heads)
        is_true = tf.equal(batch.negatives, answers.ids[:, None])
        if negative_heads:
            negative_query = encode(*negative_heads)
            is_true &= negative_query.entities == query.entities
        if batch.is_known is not None:
            is_true |= batch.is_known
        kind = _SharedCandidates if negatives.ids.shape.rank == 1 else _PerQueryCandidates
        # Added instead of selected, so that the backward pass needs no mask.
        negative_scores = model.score(negative_query, negatives, kind)
        negative_scores += tf.where(is_true, MASKED_SCORE, 0.0)

        self_loss = tf.zeros([sizes[0], 1])
        if "self_negative" in values:
            weights = tf.where(heads.ids == answers.ids, 0.0, values["self_negative"])[:, None]
            self_loss = weights * softplus(
                model.score(query, add_candidate_axis(heads), _PerQueryCandidates)
            )
        positive = model.score(query, add_candidate_axis(answers), _PerQueryCandidates)
        factors = heads.vectors, answers.vectors, rows["relations"]
        return (positive, negative_scores, self_loss), factors if "regularization" in values else ()

    def _add_noise(self, heads: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        indices = seeds % _NOISE_SAMPLE_COUNT
        if "dropout" in self.hyperparameters:
            heads *= tf.gather(self.hyperparameters["dropout"], indices)
        if "noise" in self.hyperparameters:
            heads += tf.gather(self.hyperparameters["noise"], indices)
        return heads

    def _sum_penalties(self, batch: Batch, *factors: tf.Tensor) -> tf.Tensor:
        """Sums the squared L2 norms, or N3, the cubed moduli (Lacroix et al. 2018)."""
        if not factors:
            return tf.zeros([])
        is_l2 = self.regularizer == "l2"
        penalize = squared_norm if is_l2 else self.template.scorer.sum_cubed_magnitudes
        weights = self.hyperparameters["regularization"] * batch.weights
        return tf.reduce_sum(tf.add_n(list(map(penalize, factors)))[:, 0] * weights)


def _estimate_sum(function: Callable[..., tf.Tensor], batch: Batch, tensors: tuple) -> tf.Tensor:
    """Estimates `function(batch, *tensors)` from a sample of the queries.

    No gradient reads the exact value, so XLA then removes its computation.
    """
    size = batch.entities.shape[0]
    stride = max(1, size // _LOSS_SAMPLE_SIZE)
    sample = batch.map(lambda x: x[::stride] if x.shape[:1] == [size] else x)
    scale = tf.math.divide_no_nan(tf.reduce_sum(batch.weights), tf.reduce_sum(sample.weights))
    return scale * function(sample, *(x[::stride] for x in tensors))


# For steps whose gathers and updates run outside XLA.
compute_gradients_with_xla = compile_once(Objective.compute_gradients)


def validate_loss(loss: Any) -> None:
    """Raises unless `loss` can be applied to raw scores."""
    if not isinstance(loss, keras.losses.Loss):
        raise ParameterError(
            "{loss} must be a keras.losses.Loss instance or one of {}, not {!r}.",
            ", ".join(LOSSES),
            loss,
        )
    if not getattr(loss, "from_logits", True):
        raise ParameterError(
            "{loss} receives scores, not probabilities. Use {}(from_logits=True).",
            type(loss).__name__,
        )


def make_labels(scores: tf.Tensor) -> tf.Tensor:
    """Returns the one-hot `y_true` of `[batch, 1 + n]` scores."""
    return tf.one_hot(tf.zeros(scores.shape[0], tf.int32), scores.shape[1])


def _call_keras_loss(loss: Any, positive: tf.Tensor, negatives: tf.Tensor) -> tf.Tensor:
    """Computes `[batch, 1]` losses. The loss's own reduction would ignore the queries' weights."""
    # An arbitrary loss may have a gradient at `MASKED_SCORE`.
    negatives = tf.where(negatives > MASKED_SCORE / 2, negatives, MASKED_SCORE)
    scores = tf.concat([positive, negatives], axis=1)
    is_sparse = isinstance(loss, keras.losses.SparseCategoricalCrossentropy)
    labels = tf.zeros(scores.shape[0]) if is_sparse else make_labels(scores)
    losses = loss.call(labels, scores)
    if losses.shape.rank == 0:  # it reduces over the batch, so apply it to each query
        losses = tf.vectorized_map(lambda row: loss.call(labels[:1], row[None]), scores)
    return tf.reduce_mean(tf.reshape(losses, [scores.shape[0], -1]), axis=1, keepdims=True)


class _PerQueryCandidates(Candidates):
    """`[batch, n, dim]` candidates, in a form whose backward pass is fast on a CPU."""

    training = True

    def _compute_dot(self, query: tf.Tensor) -> tf.Tensor:
        """Uses a batched product, which unlike a sum does not copy the query per candidate."""
        if self.vectors.shape[1] == 1:
            return super()._compute_dot(query)
        return tf.linalg.matvec(self.vectors, query)


class _SharedCandidates(_PerQueryCandidates):
    """`[n, dim]` candidates that the batch shares."""

    def quadratic(self, slope: tf.Tensor, bend: tf.Tensor, height: tf.Tensor) -> tf.Tensor:
        """Appends two columns to the product, which removes two sums from the backward pass."""
        norms = self.squared_norm[:, None]
        augmented = tf.concat([self.vectors, norms, tf.ones_like(norms)], axis=1)
        return matmul_transposed(tf.concat([slope, bend, height], axis=1), augmented)

    def _compute_dot(self, query: tf.Tensor) -> tf.Tensor:
        return matmul_transposed(query, self.vectors)


@custom_gradient
def matmul_transposed(left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Computes `left · rightᵀ`, with a backward pass that is faster for many negatives.

    Doubling and halving, which are exact, keep XLA from choosing `upstreamᵀ · left` instead.
    """

    def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return upstream @ right, tf.transpose((tf.transpose(left) * 2.0) @ upstream * 0.5)

    return tf.matmul(left, right, transpose_b=True), backward


@custom_gradient
def _materialize(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Returns `x`, which XLA then computes once instead of in each of its consumers."""
    return optimization_barrier(x), lambda upstream: upstream


def _add_gradient_barriers(tensors: Any) -> Any:
    """Returns `tensors`, whose gradients XLA must materialise.

    XLA would fuse them into the concatenation of a row's weights, which it does not vectorise.
    That doubles the step time of a model with matrices.
    """

    @custom_gradient
    def identity(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        return x, optimization_barrier

    return tf.nest.map_structure(identity, tensors)
