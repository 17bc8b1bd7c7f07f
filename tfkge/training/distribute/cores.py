"""Parallel steps on the cores of one machine, each on its own blocks of a `Partition`.

No two workers update the same entity, and the order of their steps is fixed, so training is
deterministic. Each worker has a copy of the relations, and the copies are merged after each round.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfkge.backend import compile_once, tf, traced
from tfkge.layers.embedding_table import ENTITY_TABLES, EmbeddingTable
from tfkge.models.link_model import LinkModel
from tfkge.models.objective import Batch, ByTable
from tfkge.storage import arrays
from tfkge.training.distribute.runner import (
    ReplicaState,
    StepRunner,
    StepSpec,
    run_steps,
    update_moving_average,
)
from tfkge.training.sampling.partition import SHIFT_COUNT, Partition, schedule_rounds
from tfkge.training.sampling.sampler import Chunk

_ROW_BATCH_SIZE = 2**15


class CoreRunner(StepRunner):
    """Runs the workers of a `Partition`. `model` is unsharded, and its rows are never permuted.

    Args:
        tables: the training weights, whose entity tables have a shard for each block.
    """

    is_serial = False  # run the buckets one after another, on one copy of the relations

    def __init__(
        self,
        model: LinkModel,
        spec: StepSpec,
        tables: Mapping[str, EmbeddingTable],
        partition: Partition,
    ) -> None:
        super().__init__(model, spec)
        self._partition, self.replicas = partition, [ReplicaState.create(tables, spec.optimizer)]
        shards = self.replicas[0].shards
        sharded = {name: x for name, x in shards.items() if name.startswith(ENTITY_TABLES)}
        self._merged = {name: x[0] for name, x in shards.items() if name not in sharded}
        self._blocks = [
            ReplicaState.from_variables({name: x[block] for name, x in sharded.items()})
            for block in range(partition.block_count)
        ]
        self._copies = [
            ReplicaState.from_variables({name: tf.Variable(x) for name, x in self._merged.items()})
            for _ in range(partition.workers)
        ]
        self._velocities = {
            f"{name}.velocity": tf.Variable(tf.zeros_like(x))
            for name, x in self._merged.items()
            if "." not in name
        }
        self._permuted = [x for x in sharded.values() if x[0].shape[1]]
        self._shifts = np.zeros(SHIFT_COUNT, np.int32)
        ids = tf.TensorSpec([None], tf.int32)
        self._rotate = traced(self._rotate_rows, input_signature=[ids, ids])
        self._average_block = traced(_average_block, reduce_retracing=True)

    def submit(self, chunk: Chunk, learning_rates: tf.Tensor) -> None:
        self._reassign_partitions(chunk.shifts.numpy())
        copies = self._copies[:1] if self.is_serial else self._copies
        state = copies, self._blocks, self._merged, self._velocities
        self._pending.append(_run_rounds(self.spec, chunk, learning_rates, *state))

    def update_average(self, decay: float) -> None:
        """Scatters each block into `model`, which is cheaper than restoring the row order."""
        partition, averages = self._partition, self.model.tables
        shifts = self._shifts[partition.shift_indices]
        for block, state in enumerate(self._blocks if decay < 1 else ()):
            ids = (block - shifts) % partition.block_count * len(shifts) + np.arange(len(shifts))
            rows = np.flatnonzero(ids < self.model.num_entities)
            pairs = [
                (averages[k].shards[0], x.shards[0]) for k, x in state.tables.items() if x.width
            ]
            self._average_block(pairs, *map(tf.constant, (rows, ids[rows], float(decay))))
        for name in averages.keys() & self._merged.keys():
            update_moving_average(averages[name].shards[0], self._merged[name], decay)

    def copy_from_model(self) -> None:
        self._reassign_partitions(0 * self._shifts)
        super().copy_from_model()

    def get_state(self) -> dict[str, Any]:
        self._reassign_partitions(0 * self._shifts)
        return super().get_state() | {k: EmbeddingTable([x]) for k, x in self._velocities.items()}

    def load_state(self, path: Path) -> None:
        super().load_state(path)
        # A checkpoint written with one worker has no velocities.
        for name, values in arrays.read(path, self._velocities).items():
            self._velocities[name].assign(values)

    def _reassign_partitions(self, shifts: np.ndarray) -> None:
        """Moves each row to its block under `shifts`. With zeros, row `i` holds entity `i`."""
        changes = (shifts - self._shifts)[self._partition.shift_indices]
        moved = np.flatnonzero(changes).astype(np.int32)
        for start in range(0, len(moved), _ROW_BATCH_SIZE):
            rows = moved[start : start + _ROW_BATCH_SIZE]
            self._rotate(rows, changes[rows])
        self._shifts = shifts

    def _rotate_rows(self, rows: tf.Tensor, changes: tf.Tensor) -> None:
        blocks, count = self._partition.block_count, tf.size(rows)
        sources = [(block - changes) % blocks * count + tf.range(count) for block in range(blocks)]
        for shards in self._permuted:
            values = tf.concat([tf.gather(shard, rows) for shard in shards], axis=0)
            for shard, indices in zip(shards, sources, strict=True):
                shard.scatter_update(tf.IndexedSlices(tf.gather(values, indices), rows))


# TensorFlow never frees the graphs that call a compiled function, so this one is cached too.
@functools.partial(compile_once, jit_compile=False)
def _run_rounds(
    spec: StepSpec,
    chunk: Chunk,
    rates: tf.Tensor,
    copies: list[ReplicaState],
    blocks: list[ReplicaState],
    merged: Mapping[str, tf.Variable],
    velocities: Mapping[str, tf.Variable],
) -> tf.Tensor:
    """TensorFlow runs the calls in parallel unless they share a variable, such as a single copy."""
    losses: list[tf.Tensor] = []
    _broadcast_to_copies(merged, copies)
    for tasks in schedule_rounds(len(blocks) // 2):
        for copy, buckets in zip(itertools.cycle(copies), tasks, strict=False):
            for head, tail in buckets:
                # XLA takes a variable only once, so a diagonal bucket gets an unused block.
                states = [copy, blocks[head ^ 1 if head == tail else head], blocks[tail]]
                bucket = tf.constant(len(losses)), tf.constant(head == tail)
                losses.append(_run_bucket(spec, chunk, rates, states, *bucket))
        _merge_copies(merged, copies, velocities)
    return tf.reduce_sum(losses)


def _average_block(pairs: list[tuple], rows: tf.Tensor, ids: tf.Tensor, decay: tf.Tensor) -> None:
    for average, shard in pairs:
        values = tf.gather(average, ids) * decay + tf.gather(shard, rows) * (1 - decay)
        average.scatter_update(tf.IndexedSlices(values, ids))


def _broadcast_to_copies(merged: Mapping[str, tf.Variable], copies: list[ReplicaState]) -> None:
    for copy in copies:
        for name, (variable,) in copy.shards.items():
            variable.assign(merged[name])


@compile_once
def _merge_copies(
    merged: Mapping[str, tf.Variable],
    copies: list[ReplicaState],
    velocities: Mapping[str, tf.Variable],
) -> None:
    """Applies block momentum (Chen and Huo 2016) over the copies that changed each element.

    The mean update would slow a weight that drifts, and the sum would overshoot a weight that
    every copy has already corrected. Optimiser slots are summed.
    """
    for name, variable in merged.items():
        updates = [copy.shards[name][0] - variable for copy in copies]
        update = tf.add_n(updates)
        if (velocity := velocities.get(f"{name}.velocity")) is not None:
            count = tf.maximum(tf.add_n([tf.cast(x != 0, tf.float32) for x in updates]), 1.0)
            momentum = (1 - 1 / count) * (velocity + update / count)
            velocity.assign(momentum)
            update = update / count + momentum
        variable.assign_add(update)
    _broadcast_to_copies(merged, copies)


@compile_once
def _run_bucket(
    spec: StepSpec,
    chunk: Chunk,
    rates: tf.Tensor,
    states: list[ReplicaState],
    bucket: tf.Tensor,
    is_diagonal: tf.Tensor,
) -> tf.Tensor:
    """`states` are the relations, the query entities' block and the answers' block.

    If `is_diagonal`, the last holds the query entities too. One program thus serves every bucket.
    """
    relations, heads, tails = states

    def apply_to_heads(function: Callable[[ReplicaState], Any]) -> Any:
        return tf.cond(is_diagonal, lambda: function(tails), lambda: function(heads))

    def split_by_state(values: ByTable, batch: Batch) -> list[ByTable]:
        sizes = [sum(ids.shape[0] for ids in batch.get_entity_ids()[:-2]), -1]
        parts = zip(*(tf.split(values[name], sizes) for name in ENTITY_TABLES), strict=True)
        return [values, *(dict(zip(ENTITY_TABLES, part, strict=True)) for part in parts)]

    def run_step(batch: Batch, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        ids = dict(batch.get_row_ids())
        ids |= dict.fromkeys(ENTITY_TABLES, ids["entities"] % tails.row_counts["entities"])
        _, head_ids, tail_ids = split_by_state(ids, batch)
        head_rows = apply_to_heads(lambda x: x.gather(head_ids))
        parts = relations.gather(ids), head_rows, tails.gather(tail_ids)
        rows = {name: tf.concat([x[name] for x in parts if name in x], axis=0) for name in ids}
        loss, gradients = spec.objective.compute_gradients(rows, batch)
        _, head_gradients, tail_gradients = split_by_state(gradients, batch)
        relations.apply_gradients(spec, ids, gradients, step, rate)
        tails.apply_gradients(spec, tail_ids, tail_gradients, step, rate)
        apply_to_heads(lambda x: x.apply_gradients(spec, head_ids, head_gradients, step, rate))
        return loss

    return run_steps(run_step, chunk, rates, bucket)
