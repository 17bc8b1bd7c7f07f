"""Groups and looks up entity ids in the graph. TFLite has no hash table."""

from functools import cached_property

from tfkge.backend import tf
from tfkge.ops.rows import as_int, flatten_indices, scatter_add


class IdIndex:
    """Maps each distinct id in a row to one of its slots, which are numbered from 1.

    Its only pass over all entities is the one that clears its table.

    Args:
        ids: `[batch, m]`, with repeats, and with -1 for padding.
        num_entities: the bound of every id, also of those that are looked up.
    """

    def __init__(self, ids: tf.Tensor, num_entities: int | tf.Tensor) -> None:
        self._ids, self._width = ids, num_entities + 1
        slots = as_int(ids >= 0) * tf.range(1, ids.shape[1] + 1)
        # Any slot of a repeated id will do. TFLite's segment maximum clears its output slowly.
        self._table = tf.raw_ops.SparseToDense(
            sparse_indices=tf.reshape(flatten_indices(ids + 1, self._width), [-1]),
            output_shape=tf.shape(ids)[:1] * self._width,
            sparse_values=tf.reshape(slots, [-1]),
            default_value=0,
            validate_indices=False,
        )

    def locate(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the slots of `[batch, n]` `ids`, with 0 for -1 and for an absent id."""
        return tf.gather(self._table, flatten_indices(ids + 1, self._width))

    def sum_by_id(self, values: tf.Tensor) -> tf.Tensor:
        """Sums `[batch, m]` `values` into the slot of each id, as `[batch, 1 + m]`.

        Column 0 has the sum over the padding. The other slots of a repeated id have 0.
        """
        return scatter_add(self._slots, values, self._ids.shape[1] + 1)

    @property
    def is_repeat(self) -> tf.Tensor:
        """`[batch, m]`: true in each slot that no id maps to."""
        return tf.not_equal(self._slots, tf.range(1, self._ids.shape[1] + 1))

    @cached_property
    def _slots(self) -> tf.Tensor:
        return self.locate(self._ids)
