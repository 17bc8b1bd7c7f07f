"""The entities that a batch of queries is scored against."""

from collections.abc import Callable
from functools import cached_property

from tfkge.backend import tf
from tfkge.ops.euclidean import squared_norm


class Candidates:
    """Provides the terms that a similarity is built from. Each broadcasts to `[batch, n]`.

    Args:
        vectors: `[n, dim]` when the batch shares them, or `[batch, n, dim]`, a set for each query.
        bias: `[n]` or `[batch, n]`, for a model with entity biases.
        compute_self_mask: computes `is_own`, if a similarity reads it.
    """

    training = False

    def __init__(
        self,
        vectors: tf.Tensor,
        bias: tf.Tensor | None = None,
        compute_self_mask: Callable[[], tf.Tensor] = lambda: False,
    ) -> None:
        self.vectors, self.bias, self._compute_self_mask = vectors, bias, compute_self_mask
        self._products: dict[object, tf.Tensor] = {}

    def dot(self, query: tf.Tensor) -> tf.Tensor:
        """Computes the inner product of each query with each of its candidates.

        The result is cached, so a second call costs nothing, in the backward pass too.

        Args:
            query: `[batch, dim]`.

        Returns:
            `[batch, n]`.
        """
        if query.ref() not in self._products:
            self._products[query.ref()] = self._compute_dot(query)
        return self._products[query.ref()]

    def quadratic(self, slope: tf.Tensor, bend: tf.Tensor, height: tf.Tensor) -> tf.Tensor:
        """Computes <slope, t> + bend·|t|² + height for each candidate `t`.

        Args:
            slope: `[batch, dim]`.
            bend: `[batch, 1]`.
            height: `[batch, 1]`.

        Returns:
            `[batch, n]`.
        """
        return self.dot(slope) + bend * self.squared_norm + height

    def offsets_from(self, query: tf.Tensor) -> tf.Tensor:
        """Subtracts each query from its candidates, for similarities that are not a matrix product.

        Args:
            query: `[batch, dim]`.

        Returns:
            `[batch, n, dim]`.
        """
        return self.vectors - tf.expand_dims(query, 1)

    @cached_property
    def squared_norm(self) -> tf.Tensor:
        """|t|² of each candidate."""
        return tf.reduce_sum(tf.square(self.vectors), axis=-1)

    @cached_property
    def is_own(self) -> tf.Tensor:
        """1 where a candidate is the query entity, otherwise 0."""
        return tf.cast(self._compute_self_mask(), tf.float32)

    def _compute_dot(self, query: tf.Tensor) -> tf.Tensor:
        if self.vectors.shape.rank == 2:
            return tf.matmul(query, self.vectors, transpose_b=True)
        return tf.reduce_sum(tf.expand_dims(query, 1) * self.vectors, axis=-1)


def squared_distance(query: tf.Tensor, tails: Candidates) -> tf.Tensor:
    """Computes `[batch, n]` values of |q - t|² with one matrix product."""
    return squared_norm(query) - 2.0 * tails.dot(query) + tails.squared_norm
