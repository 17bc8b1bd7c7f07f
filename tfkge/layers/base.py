"""The base class of every scoring layer."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from tfkge.backend import keras, tf
from tfkge.layers.candidates import Candidates
from tfkge.layers.graph_shape import GraphShape
from tfkge.utils.errors import ParameterError, UserError, make_unknown_error
from tfkge.utils.model_names import check_model

Weights = SimpleNamespace  # a batch's weights by name: `[batch, *shape]`, or `shape` if shared

# The settings of the loss and the optimiser, unless `Scorer.defaults_for` overrides them.
DEFAULT_HYPERPARAMETERS: dict[str, Any] = {
    "learning_rate": 0.25,
    "bias_rate": 1.0,
    "damping": 1.0,
    "loss": "self_adversarial",
    "temperature": 0.5,
    "self_negative": 0.05,
    "regularizer": "l2",
    "regularization": 0.0,
    "noise": 0.0,
    "dropout": 0.0,
}


@dataclasses.dataclass(frozen=True)
class Weight:
    """Declares one weight of a scoring layer.

    Args:
        shape: the shape of one relation's weight.
        centre: the mean of its uniformly distributed initial values.
        spread: their maximum distance from `centre`. By default their standard deviation is the
            layer's `init_scale`.
        shared: whether all relations share one weight.
    """

    shape: int | tuple[int, ...]
    centre: float = 0.0
    spread: float | np.ndarray | None = None
    shared: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        """The shape as a tuple."""
        return (self.shape,) if isinstance(self.shape, int) else self.shape

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.axes)


def linear_in_candidates(similarity: Callable) -> Callable:
    """Marks a similarity as a weighted sum of `dot`, `squared_norm` and `is_own`.

    Ranking with such a similarity is a single matrix product.
    """
    similarity.is_linear = True  # type: ignore[attr-defined]
    return similarity


# The part of the docstring that all layers share. A layer's own `Args` are its options.
_USAGE = """
Args:
    num_relations: the number of relation ids.
    dim: the embedding dimension, in real numbers.
    init_scale: the standard deviation of the initial weights.
    seed: the seed of the initial weights.{options}

Call arguments:
    inputs: `[batch, dim]` head vectors, `[batch]` relation ids, and tail vectors, either
        `[n, dim]` for the whole batch or `[batch, n, dim]`. An optional fourth item, a boolean
        `[batch, n]` mask, marks the tails that are the head entity itself, which AffE penalises.

Returns:
    `[batch, n]` scores; higher is more plausible. A `LinkModel` adds the biases of head and tail.

Example:
    >>> import numpy as np
    >>> from tfkge.layers import {name}
    >>> heads, tails = np.full((2, 8), 0.1), np.full((5, 8), 0.2)
    >>> {name}(num_relations=3, dim=8)((heads, np.array([0, 2]), tails)).shape
    TensorShape([2, 5])
"""


class Scorer(keras.layers.Layer):
    """Scores facts as the similarity of a query, made from head and relation, to the tail.

    A model overrides `declare_weights`, `query` and, unless it is the inner product, `similarity`.
    Those three serve training, ranking and export alike. Its options are the class attributes that
    `options` names, and `defaults` holds its default training settings.
    """

    __doc__ = inspect.cleandoc(__doc__ or "") + "\n" + _USAGE.format(options="", name="RotE")

    model_name: ClassVar[str] = ""
    options: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[Mapping[str, Any]] = {}
    broadcasts = False  # whether the similarity materialises a `[batch, n, dim]` tensor
    matrix_weights: ClassVar[tuple[str, ...]] = ()  # those that only `multiply_by_matrices` reads
    builtin_ops_only = False  # set while the formulas are traced for TFLite

    def __init_subclass__(cls) -> None:
        if cls.__doc__ and cls.__module__.startswith("tfkge."):
            text, _, options = inspect.cleandoc(cls.__doc__).partition("\n\nArgs:")
            name = "RotE" if cls.__name__.endswith("Scorer") else cls.__name__
            cls.__doc__ = f"{text}\n{_USAGE.format(options=options, name=name)}"

    def __init__(
        self, num_relations: int, dim: int, init_scale: float = 1e-3, seed: int = 0, **kwargs: Any
    ) -> None:
        overrides = {name: kwargs.pop(name) for name in self.options if name in kwargs}
        super().__init__(**kwargs)
        if self.model_name:
            check_model(self.model_name.partition("@")[0], dim)
        self.num_relations, self.dim = num_relations, dim
        self.init_scale, self.seed = init_scale, seed
        for name, value in overrides.items():
            setattr(self, name, value)
        # All weights share a row, so a step needs one gather and one scatter.
        random = np.random.default_rng(seed)
        self.relation_table = self._add_table("relations", num_relations, False, random)
        self.shared_table = self._add_table("shared", 1, True, random)
        self.built = True

    def declare_weights(self) -> dict[str, Weight]:
        """Declares the weights of a relation, and those that all relations share.

        Returns:
            Each weight, by its attribute name in `r`.
        """
        raise NotImplementedError

    def query(self, head: tf.Tensor, r: Weights) -> Any:
        """Transforms heads by their relations.

        Args:
            head: `[batch, dim]`.
            r: the declared weights, `[batch, *shape]`, or `shape` if shared.

        Returns:
            The first argument of `similarity`, usually `[batch, dim]`.
        """
        raise NotImplementedError

    @linear_in_candidates
    def similarity(self, query: Any, r: Weights, tails: Candidates) -> tf.Tensor:
        """Compares queries with their candidates.

        Args:
            query: the result of `query`.
            r: the same weights.
            tails: `n` candidates.

        Returns:
            `[batch, n]` scores; higher is more plausible.
        """
        return tails.dot(query)

    def magnitudes(self, rows: tf.Tensor) -> tf.Tensor:
        """Computes the moduli of a vector's components, which the N3 regulariser penalises.

        Args:
            rows: `[batch, width]`.

        Returns:
            `[batch, factors]`.
        """
        return tf.abs(rows)

    def sum_cubed_magnitudes(self, rows: tf.Tensor) -> tf.Tensor:
        """Computes the `[batch, 1]` N3 penalties of `[batch, width]` rows."""
        moduli = self.magnitudes(rows)
        return tf.reduce_sum(moduli * moduli * moduli, axis=1, keepdims=True)

    @classmethod
    def defaults_for(cls, graph: GraphShape, dim: int) -> dict[str, Any]:
        """Chooses the default training settings for a graph.

        Args:
            graph: the graph's sizes.
            dim: the embedding dimension.

        Returns:
            Settings by name, with any options as a dictionary under `model_options`.
        """
        return dict(cls.defaults)

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        heads, relations, tails, *self_mask = map(tf.convert_to_tensor, inputs)
        r = self.unpack(tf.gather(self.relation_table.value, relations), self.shared_table.value)
        candidates = Candidates(tails, None, lambda: self_mask[0] if self_mask else False)
        return self.similarity(self.query(heads, r), r, candidates)

    def unpack(self, relation_rows: tf.Tensor, shared_row: tf.Tensor) -> Weights:
        """Splits rows of the layer's two tables into the declared weights.

        Args:
            relation_rows: `[batch, width]`.
            shared_row: `[1, width]`.

        Returns:
            The `r` that the formulas take.
        """
        weights = {}
        for shared, rows in [(False, relation_rows), (True, shared_row)]:
            if declared := self._filter_weights(shared):
                parts = tf.split(rows, [weight.size for weight in declared.values()], axis=1)
                for (name, weight), part in zip(declared.items(), parts, strict=True):
                    weights[name] = tf.reshape(part, weight.axes if shared else (-1, *weight.axes))
        return Weights(**weights)

    def get_config(self) -> dict[str, Any]:
        names = ("num_relations", "dim", "init_scale", "seed", *self.options)
        return super().get_config() | {name: getattr(self, name) for name in names}

    @classmethod
    def check_options(cls, values: Mapping[str, Any]) -> None:
        """Raises on an option that the model does not have, or a value of the wrong type.

        Args:
            values: the options by name.
        """
        for name, value in values.items():
            if not cls.options:
                raise ParameterError(
                    "{} takes no {model_options}, but got {!r}.", cls.model_name, name
                )
            if name not in cls.options:
                raise make_unknown_error(f"{cls.model_name} option", name, cls.options)
            default = getattr(cls, name)
            if type(value) is not type(default) and (type(value), type(default)) != (int, float):
                raise UserError(f"Option {name} takes a value like {default}, not {value!r}.")

    def _filter_weights(self, shared: bool) -> dict[str, Weight]:
        return {name: w for name, w in self.declare_weights().items() if w.shared == shared}

    def _add_table(
        self, name: str, row_count: int, shared: bool, random: np.random.Generator
    ) -> keras.Variable:
        columns = [np.zeros((row_count, 0))]
        for weight in self._filter_weights(shared).values():
            spread = self.init_scale * 3**0.5 if weight.spread is None else weight.spread
            columns.append(
                weight.centre + random.uniform(-spread, spread, (row_count, weight.size))
            )
        values = np.hstack(columns).astype("float32")
        table = self.add_weight(
            shape=values.shape,
            initializer=lambda shape, dtype: tf.constant(values),
            name=name,
            trainable=values.size > 0,
        )
        table.table_name = name  # selects the row-sparse update of `tfkge.optimizers`
        return table


def givens(dim: int) -> Weight:
    """Declares Givens rotations at random angles.

    From the identity, symmetric relations would rank the head itself first.
    """
    return Weight(dim, spread=1.0)


def ones(size: int) -> Weight:
    return Weight(size, centre=1.0, spread=0.0)
