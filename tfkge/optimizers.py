"""Row-sparse Keras optimisers, whose cost per step does not depend on the size of a table.

Keras's own Adagrad and Adam square the gradients of a repeated row before summing them, which moves
it too far, and they pass over the whole table. These sum first, and skip rows without a gradient.

Each rule reads a slot back after updating it. That order lets XLA update the tables in place.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tfkge.backend import keras, tf
from tfkge.layers.embedding_table import EmbeddingTable

Slots = Mapping[str, EmbeddingTable]

_register = keras.saving.register_keras_serializable("tfkge")


@_register
class SGD(keras.optimizers.Optimizer):
    """Applies row-sparse stochastic gradient descent. It is the base class of the others.

    Variables that are not tables of a `LinkModel`, such as an entity encoder's, are trained by
    Keras's Adam, at `learning_rate` times `dense_rate`.

    Args:
        learning_rate: a number or a `LearningRateSchedule`.
        bias_rate: the multiplier of `learning_rate` for the entity biases.
        damping: Adagrad's initial accumulator, in units of one query's squared gradient.
        **kwargs: those of `keras.optimizers.Optimizer`.
    """

    state_names: ClassVar[tuple[str, ...]] = ()  # the slots, as a checkpoint names them
    default_learning_rate: ClassVar[float] = 5.0
    dense_rate: ClassVar[float] = 0.002

    def __init__(
        self, learning_rate: Any = None, bias_rate: float = 1.0, damping: float = 1.0, **kwargs: Any
    ) -> None:
        rate = self.default_learning_rate if learning_rate is None else learning_rate
        super().__init__(rate if callable(rate) else float(rate), **kwargs)
        self.bias_rate, self.damping = bias_rate, damping
        self.batch_size = 1  # the number of queries that the loss averages; set by `LinkModel`
        self.dense_optimizer = keras.optimizers.Adam()

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        tables = [x for x in variables if hasattr(x, "table_name")]
        self.dense_optimizer.build([x for x in variables if not hasattr(x, "table_name")])
        super().build(tables)
        self._rates = [self.bias_rate if x.table_name == "biases" else 1.0 for x in tables]
        self._scratch = [self.add_variable(x.shape[:1], dtype="int64") for x in tables]
        self._slots = [
            {
                name: self.add_variable((table.shape[0], width), name=name)
                for name, width in self.get_slot_widths(table.shape[1]).items()
            }
            for table in tables
        ]

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[keras.Variable]) -> None:
        self.build(trainable_variables)
        pairs = list(zip(grads, trainable_variables, strict=True))
        if dense := [(densify(g), x) for g, x in pairs if not hasattr(x, "table_name")]:
            self.dense_optimizer.learning_rate = self.learning_rate * self.dense_rate
            self.dense_optimizer.apply_gradients(dense)
        if sparse := [(g, x) for g, x in pairs if hasattr(x, "table_name")]:
            super().apply(*zip(*sparse, strict=True))

    def update_step(self, gradient: Any, variable: tf.Variable, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        if not isinstance(gradient, tf.IndexedSlices):
            gradient = tf.IndexedSlices(gradient, tf.range(variable.shape[0]))
        self.update_rows(
            EmbeddingTable([variable]),
            {name: EmbeddingTable([x.value]) for name, x in self._slots[index].items()},
            self._scratch[index].value if gradient.indices.shape[0] else None,
            gradient,
            tf.cast(self.iterations, tf.float32),
            tf.cast(learning_rate, tf.float32) * self._rates[index],
            self.damping / self.batch_size**2,
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"bias_rate": self.bias_rate, "damping": self.damping}

    @classmethod
    def get_slot_widths(cls, table_width: int) -> dict[str, int]:
        return {name: 1 if name == "steps" else table_width for name in cls.state_names}

    @classmethod
    def update_rows(
        cls,
        table: EmbeddingTable,
        slots: Slots,
        scratch: tf.Variable | None,
        gradient: tf.IndexedSlices,
        step: tf.Tensor,
        learning_rate: Any,
        damping: Any,
    ) -> None:
        """Applies step number `step`, from 0. It captures nothing, so it is compiled only once.

        With `scratch`, an int64 for each row, all shapes are static, as XLA requires.
        """
        ids, values = _sum_duplicates(gradient.indices, gradient.values, table.count, scratch)
        table.add(ids, -learning_rate * cls._compute_direction(slots, ids, values, step, damping))

    @classmethod
    def _compute_direction(
        cls, slots: Slots, ids: Any, gradients: tf.Tensor, step: tf.Tensor, damping: Any
    ) -> tf.Tensor:
        return gradients


@_register
class Adagrad(SGD):
    """Applies row-sparse Adagrad, the default optimiser. It takes the arguments of `SGD`."""

    state_names = ("squares",)
    default_learning_rate, dense_rate = 0.25, 0.03

    @classmethod
    def _compute_direction(
        cls, slots: Slots, ids: Any, gradients: tf.Tensor, step: tf.Tensor, damping: Any
    ) -> tf.Tensor:
        slots["squares"].add(ids, tf.square(gradients))
        return gradients * tf.math.rsqrt(slots["squares"].gather(ids) + (damping + 1e-20))


@_register
class LazyAdam(SGD):
    """Applies Adam to the rows that have a gradient. It takes the arguments of `SGD`."""

    state_names: ClassVar[tuple[str, ...]] = ("mean", "squares")
    default_learning_rate, dense_rate = 0.005, 1.0
    beta1, beta2, epsilon = 0.9, 0.999, 1e-8

    @classmethod
    def _compute_direction(
        cls, slots: Slots, ids: Any, gradients: tf.Tensor, step: tf.Tensor, damping: Any
    ) -> tf.Tensor:
        mask = _mask_nonzero_rows(gradients)
        updates = {"mean": (cls.beta1, gradients), "squares": (cls.beta2, tf.square(gradients))}
        for name, (beta, value) in updates.items():
            slots[name].add(ids, mask * (1 - beta) * (value - slots[name].gather(ids)))
        return mask * cls._divide_moments(slots, ids, step)

    @classmethod
    def _divide_moments(cls, slots: Slots, ids: Any, step: tf.Tensor) -> tf.Tensor:
        """Divides the first moment by the root of the second, both bias-corrected."""
        mean = slots["mean"].gather(ids) * (1 / (1 - cls.beta1 ** (step + 1)))
        squares = slots["squares"].gather(ids) * (1 / (1 - cls.beta2 ** (step + 1)))
        # Asynchronous workers can leave a second moment slightly below zero.
        return mean / (tf.sqrt(tf.abs(squares)) + cls.epsilon)


@_register
class DenseAdam(LazyAdam):
    """Approximates Adam on all rows at the cost of `LazyAdam`. It takes the arguments of `SGD`.

    Without a gradient, both moments decay and momentum moves the row. Both are geometric series,
    which are applied in closed form at the row's next gradient.
    """

    state_names = (*LazyAdam.state_names, "steps")
    default_learning_rate = 0.001

    @classmethod
    def _compute_direction(
        cls, slots: Slots, ids: Any, gradients: tf.Tensor, step: tf.Tensor, damping: Any
    ) -> tf.Tensor:
        mask = _mask_nonzero_rows(gradients)
        skipped = mask * (step - slots["steps"].gather(ids))
        slots["steps"].add(ids, skipped + mask)
        ratio = cls.beta1 / cls.beta2**0.5
        series = ratio * (1 - ratio**skipped) / (1 - ratio)
        momentum = cls._divide_moments(slots, ids, step - skipped) * series
        for name, beta in {"mean": cls.beta1, "squares": cls.beta2}.items():
            slots[name].add(ids, (beta**skipped - 1) * slots[name].gather(ids))
        return momentum + super()._compute_direction(slots, ids, gradients, step, damping)


OPTIMIZERS = {"sgd": SGD, "adagrad": Adagrad, "adam": LazyAdam, "dense_adam": DenseAdam}


def densify(gradient: Any) -> Any:
    """Sums an `IndexedSlices` gradient into a tensor, which Keras's optimisers apply correctly."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])


def _sum_duplicates(
    ids: tf.Tensor, gradients: tf.Tensor, row_count: int, scratch: tf.Variable | None
) -> tuple[tf.Tensor | None, tf.Tensor]:
    """Gives one occurrence of each id the sum of its gradients, and the others zero."""
    if scratch is None:
        unique_ids, segments = tf.unique(ids)
        return unique_ids, tf.math.unsorted_segment_sum(gradients, segments, tf.size(unique_ids))
    count = ids.shape[0]
    if row_count <= 2 * count:  # a dense update is then faster
        return None, tf.math.unsorted_segment_sum(gradients, ids, row_count)
    # `unique` has a dynamic shape. Instead each occurrence writes its index, and one write remains.
    scratch.scatter_update(tf.IndexedSlices(tf.range(count, dtype=tf.int64), ids))
    segments = tf.cast(tf.gather(scratch, ids), tf.int32)
    return ids, tf.math.unsorted_segment_sum(gradients, segments, count)


def _mask_nonzero_rows(gradients: tf.Tensor) -> tf.Tensor:
    return tf.sign(tf.reduce_sum(tf.abs(gradients), axis=1, keepdims=True))
