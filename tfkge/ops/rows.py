"""Gathers and scatters along the rows of a batch, in TFLite builtin operations."""

from tfkge.backend import tf


def batch_gather(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gathers `[batch, m]` `indices` from the matching rows of `[batch, n, ...]`."""
    return tf.gather(rows, indices, batch_dims=1)


def scatter_add(indices: tf.Tensor, values: tf.Tensor, width: int | tf.Tensor) -> tf.Tensor:
    """Adds `[batch, n, ...]` `values` into `[batch, width, ...]` zeros at `[batch, n]` `indices`.

    It sums, because TFLite's scatter-update is wrong when an index is repeated.
    """
    batch, inner = tf.shape(indices)[0], values.shape[2:].as_list()
    flat = tf.reshape(flatten_indices(indices, width), [-1, 1]), tf.reshape(values, [-1, *inner])
    return tf.reshape(tf.scatter_nd(*flat, [batch * width, *inner]), [batch, width, *inner])


def scatter_max(indices: tf.Tensor, values: tf.Tensor, width: int) -> tf.Tensor:
    """Scatters non-negative `[batch, n]` `values` into `[batch, width]`, keeping the maximum."""
    segments, size = tf.reshape(flatten_indices(indices, width), [-1]), tf.shape(indices)[0] * width
    maxima = tf.math.unsorted_segment_max(tf.reshape(values, [-1]), segments, size)
    return tf.reshape(tf.maximum(maxima, 0), [-1, width])


def expand_counts(counts: tf.Tensor, width: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Concatenates ranges of `[batch, n]` lengths, truncated or padded to `width` slots.

    Returns:
        Three `[batch, width]` tensors: each slot's range, its offset in that range, and a mask
        that is 0 for padding, else 1.
    """
    ends = tf.cumsum(counts, axis=1)
    boundaries = scatter_add(tf.minimum(ends, width), tf.ones_like(counts), width + 1)
    completed = tf.cumsum(boundaries[:, :width], axis=1)
    ranges = tf.minimum(completed, counts.shape[1] - 1)
    mask = 1 + ranges - completed
    return ranges, (tf.range(width) - batch_gather(ends - counts, ranges)) * mask, mask


def compute_cumulative_minima(rows: tf.Tensor) -> tf.Tensor:
    """Computes the running minima along `[batch, n]` `rows`, for `n` up to 2**24."""
    indices = tf.expand_dims(tf.range(tf.shape(rows)[1]), 1)
    for stride in (64**power for power in range(4)):
        if stride < (rows.shape[1] or 2**24):
            window = tf.maximum(indices - stride * tf.range(64), 0)
            rows = tf.reduce_min(tf.gather(rows, window, axis=1), axis=-1)
    return rows


def as_float(x: tf.Tensor) -> tf.Tensor:
    """Casts to float32."""
    return tf.cast(x, tf.float32)


def as_int(x: tf.Tensor) -> tf.Tensor:
    """Casts to int32."""
    return tf.cast(x, tf.int32)


def flatten_indices(indices: tf.Tensor, width: int | tf.Tensor) -> tf.Tensor:
    """Converts `[batch, n]` column `indices` to those of a flattened `[batch, width]` tensor."""
    return indices + tf.expand_dims(tf.range(tf.shape(indices)[0]) * width, 1)
