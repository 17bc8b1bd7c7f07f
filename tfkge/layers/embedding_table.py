"""A table whose rows are read and updated by id, in one variable or in shards."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from tfkge.backend import tf

ENTITY_TABLES = ("entities", "biases")  # those of `LinkModel.tables` with a row for each entity

_ROWS_PER_SEED = 2**16
_BLOCK_SIZE = 2**22  # in numbers


class EntityRows(NamedTuple):
    """The rows of `ENTITY_TABLES` for ids of any shape."""

    ids: tf.Tensor  # [...]
    vectors: tf.Tensor  # [..., dim]
    biases: tf.Tensor  # [..., 2], as head and as tail; [..., 0] in a model without biases


def add_candidate_axis(rows: EntityRows) -> EntityRows:
    """Reshapes `[batch]` entities to `[batch, 1]`: one candidate for each query."""
    return EntityRows(*(tf.expand_dims(x, 1) for x in rows))


class EmbeddingTable:
    """A `[count, width]` table in consecutive shards of one shape. Further rows are padding."""

    def __init__(self, shards: Sequence[tf.Variable], count: int | None = None) -> None:
        self.shards = list(shards)
        self.rows_per_shard, self.width = self.shards[0].shape
        self.count = count or self.rows_per_shard * len(shards)

    @classmethod
    def zeros(cls, count: int, width: int, shard_count: int = 1) -> Self:
        """Initialises each shard on its own device, so that no machine holds the whole table."""
        shape = -(-count // shard_count), width
        return cls([tf.Variable(lambda: tf.zeros(shape)) for _ in range(shard_count)], count)

    def gather(self, ids: tf.Tensor | None) -> tf.Tensor:
        """Maps `[n]` ids to `[n, width]` rows. None selects all rows of an unsharded table."""
        if ids is None:
            return self.shards[0].read_value()
        if self.width == 0:
            return tf.zeros(tf.concat([tf.shape(ids), [0]], axis=0))
        if len(self.shards) == 1:
            return tf.gather(self.shards[0], ids)
        partitions = self._partition_ids(ids)
        return tf.dynamic_stitch(
            [indices for _, indices, _ in partitions],
            [tf.gather(shard, local_ids) for shard, _, local_ids in partitions],
        )

    def add(self, ids: tf.Tensor | None, updates: tf.Tensor) -> None:
        """Adds `[n, width]` updates to the rows `ids`."""
        if ids is None:
            self.shards[0].assign_add(updates)
        elif len(self.shards) == 1:
            self.shards[0].scatter_add(tf.IndexedSlices(updates, ids))
        else:
            for shard, indices, local_ids in self._partition_ids(ids):
                shard.scatter_add(tf.IndexedSlices(tf.gather(updates, indices), local_ids))

    def assign(self, values: "np.ndarray | EmbeddingTable") -> None:
        """Replaces all `[count, width]` rows."""
        for shard, start, ids in self.iterate_blocks():
            if isinstance(values, EmbeddingTable):
                rows = values.gather(tf.constant(start + ids))
            else:
                rows = tf.constant(values[start + ids], tf.float32)
            shard.scatter_update(tf.IndexedSlices(rows, tf.constant(ids)))

    def iterate_blocks(self) -> Iterator[tuple[tf.Variable, int, np.ndarray]]:
        """Yields a shard, its first id and a range of its rows, to avoid copying a whole table."""
        for index, shard in enumerate(self.shards if self.width else ()):
            start, step = index * self.rows_per_shard, 1 + _BLOCK_SIZE // self.width
            row_count = min(self.rows_per_shard, self.count - start)
            for first in range(0, row_count, step):
                yield shard, start, np.arange(first, min(first + step, row_count), dtype=np.int32)

    def _partition_ids(self, ids: tf.Tensor) -> list[tuple[tf.Variable, tf.Tensor, tf.Tensor]]:
        """Returns each shard, the indices of its ids in `ids`, and their rows in the shard."""
        shard_indices = ids // self.rows_per_shard
        partitions = tf.dynamic_partition(tf.range(tf.size(ids)), shard_indices, len(self.shards))
        return [
            (shard, indices, tf.gather(ids, indices) % self.rows_per_shard)
            for shard, indices in zip(self.shards, partitions, strict=True)
        ]


def sample_normal_rows(start: int, stop: int, width: int, stddev: float, seed: int) -> tf.Tensor:
    """Samples rows `start` to `stop` of a table. They do not depend on how it is sharded."""
    parts = []
    for first in range(start - start % _ROWS_PER_SEED, stop, _ROWS_PER_SEED):
        shape = [min(_ROWS_PER_SEED, stop - first), width]
        rows = tf.random.stateless_normal(shape, [seed, first], stddev=stddev)
        parts.append(rows[max(start - first, 0) :])
    return tf.concat(parts, axis=0)
