"""Partitions the entities into blocks, so that workers train in parallel without sharing a row.

As in PyTorch-BigGraph (Lerer et al. 2019), a worker holds two blocks at a time and trains on the
queries between them. Here entities are periodically reassigned to blocks, so that any entity can
be a negative of any query. Hubs compete for the same queries, so they are reassigned every chunk.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from tfkge.backend import compile_once, tf

SHARED_SHIFT_COUNT = 4099  # rows whose indices are congruent modulo this share a shift
HUB_SHIFT_COUNT = 1024  # the rows of the highest-degree entities each have their own
SHIFT_COUNT = SHARED_SHIFT_COUNT + HUB_SHIFT_COUNT

Bucket = tuple[int, int]  # the block of a query's entity, and that of its answer and negatives


def schedule_rounds(workers: int) -> list[list[tuple[Bucket, Bucket]]]:
    """Returns each worker's two buckets in each round of a round-robin over the blocks."""
    last = 2 * workers - 1
    rounds = [[((a, a), (a + 1, a + 1)) for a in range(0, last, 2)]]
    for turn in range(last):
        pairs = [((turn + gap) % last, (turn - gap) % last) for gap in range(1, workers)]
        rounds.append([((a, b), (b, a)) for a, b in [(turn, last), *pairs]])
    return rounds


class Partition(NamedTuple):
    """Entity `i` is row `i % row_count` of its block.

    Without a shift, its block is `i // row_count`. An assignment is `[SHIFT_COUNT]` shifts, which
    rotate each row through the blocks.
    """

    workers: int
    shift_indices: tf.Tensor  # [row_count]: each row's index in an assignment

    @classmethod
    def create(cls, workers: int, degrees: np.ndarray) -> Self:
        """Partitions the entities with these `[entities]` degrees."""
        padded = np.pad(degrees, (0, -len(degrees) % (2 * workers))).reshape(2 * workers, -1)
        hubs = np.argsort(-padded.max(0), kind="stable")[:HUB_SHIFT_COUNT]
        indices = np.arange(padded.shape[1], dtype=np.int32) % SHARED_SHIFT_COUNT
        indices[hubs] = SHARED_SHIFT_COUNT + np.arange(len(hubs))
        return cls(workers, tf.constant(indices))

    @property
    def block_count(self) -> int:
        return 2 * self.workers

    @property
    def row_count(self) -> int:
        return self.shift_indices.shape[0]

    @property
    def buckets(self) -> list[Bucket]:
        """All buckets, in the order of `schedule_rounds`."""
        return [
            bucket for tasks in schedule_rounds(self.workers) for task in tasks for bucket in task
        ]

    def get_blocks(self, entities: tf.Tensor, shifts: tf.Tensor) -> tf.Tensor:
        unshifted = tf.truncatediv(entities, self.row_count)  # faster than floor division
        shifted = unshifted + self._get_shifts(entities - unshifted * self.row_count, shifts)
        return tf.where(shifted < self.block_count, shifted, shifted - self.block_count)

    def get_entities(self, blocks: tf.Tensor, rows: Any, shifts: tf.Tensor) -> tf.Tensor:
        """Inverts `get_blocks`. The padding rows give ids beyond the last entity."""
        return (blocks - self._get_shifts(rows, shifts)) % self.block_count * self.row_count + rows

    def group_by_bucket(
        self, order: tf.Tensor, endpoints: tf.Tensor, shifts: tf.Tensor, shape: tuple[int, int]
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Sorts `[n]` query indices, with -1 for padding, into steps of one bucket each.

        Args:
            order: the query indices.
            endpoints: the interleaved heads and tails of the facts, that is, each query's entity.
            shifts: the assignment.
            shape: `[steps, batch]`.

        Returns:
            The indices in that shape; the `[buckets + 1]` steps at which the buckets start; and
            each step's bucket, `[steps, 2]`.
        """
        count = len(self.buckets)
        # XLA gathers scalars several times faster, but has no `dynamic_partition` of static shape.
        buckets = _compute_bucket_indices(self, order, endpoints, shifts)
        parts = tf.dynamic_partition(order, buckets, count + 1)
        sizes = tf.stack(tf.shape_n(parts[:count]))[:, 0]
        by_bucket = tf.reshape(tf.concat(parts, axis=0), order.shape)
        return _split_into_steps(self, by_bucket, sizes, *shape)

    def _get_shifts(self, rows: Any, shifts: tf.Tensor) -> tf.Tensor:
        return tf.gather(shifts, tf.gather(self.shift_indices, rows))


@compile_once
def _compute_bucket_indices(
    partition: Partition, order: tf.Tensor, endpoints: tf.Tensor, shifts: tf.Tensor
) -> tf.Tensor:
    """Computes each query's index in `partition.buckets`. Padding sorts last."""
    count, queries = partition.block_count, tf.maximum(order, 0)
    indices = np.argsort(np.ravel_multi_index(np.transpose(partition.buckets), [count] * 2))
    heads, tails = (partition.get_blocks(tf.gather(endpoints, queries ^ x), shifts) for x in (0, 1))
    return tf.where(order < 0, len(indices), tf.gather(np.int32(indices), heads * count + tails))


@compile_once
def _split_into_steps(
    partition: Partition, by_bucket: tf.Tensor, sizes: tf.Tensor, steps: int, batch: int
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    bounds = tf.cumsum(tf.pad((sizes + batch - 1) // batch, [[1, 0]]))
    bucket = tf.reduce_sum(tf.cast(tf.range(steps)[:, None] >= bounds[1:-1], tf.int32), axis=1)
    offsets = (tf.range(steps) - tf.gather(bounds, bucket))[:, None] * batch + tf.range(batch)
    indices = offsets + tf.gather(tf.cumsum(sizes, exclusive=True), bucket)[:, None]
    is_query = offsets < tf.gather(sizes, bucket)[:, None]
    order = tf.where(is_query, tf.gather(by_bucket, tf.where(is_query, indices, 0)), -1)
    return order, bounds, tf.gather(np.array(partition.buckets, np.int32), bucket)
