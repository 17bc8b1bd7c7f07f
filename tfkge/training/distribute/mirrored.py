"""Synchronous data parallelism under the mirrored strategies, on one machine or several."""

import functools
from collections.abc import Mapping
from typing import Any

from tfkge.backend import compile_once, tf, traced
from tfkge.layers.embedding_table import EmbeddingTable
from tfkge.models.link_model import LinkModel
from tfkge.models.objective import Batch, ByTable
from tfkge.training.distribute.runner import ReplicaState, StepRunner, StepSpec, run_steps
from tfkge.training.sampling.sampler import Chunk


class MirroredRunner(StepRunner):
    """Every replica holds all weights, and applies the row gradients of all replicas.

    Args:
        tables: the training weights of the first local replica.
    """

    def __init__(
        self,
        model: LinkModel,
        spec: StepSpec,
        tables: Mapping[str, EmbeddingTable],
        strategy: tf.distribute.Strategy,
    ) -> None:
        super().__init__(model, spec)
        self._strategy, self.replicas = strategy, []
        # A mirrored variable's scatter would all-reduce, so each replica has plain variables.
        for device in strategy.extended.worker_devices:
            with tf.device(device):
                if self.replicas:
                    tables = {
                        k: EmbeddingTable([tf.Variable(x.shards[0])]) for k, x in tables.items()
                    }
                shards = ReplicaState.create(tables, spec.optimizer).shards
                self.replicas.append(
                    ReplicaState.from_variables({k: x[0] for k, x in shards.items()})
                )
        self._run_replicated = traced(functools.partial(run_steps, self._run_step))
        self._gather_first = traced(lambda x: strategy.gather(strategy.run(tf.identity, [x]), 0)[0])

    def submit(self, chunk: Chunk, learning_rates: tf.Tensor) -> None:
        if self._strategy.num_replicas_in_sync > 1:
            self._pending.append(self._run_replicated(chunk, learning_rates))
            return
        with tf.device(device := self._strategy.extended.worker_devices[0]):
            arguments = self.spec, self.replicas[0], chunk, learning_rates
            self._pending.append(run_chunk(*arguments, "GPU" in device))

    def broadcast_from_chief(self, value: float) -> float:
        if self._strategy.num_replicas_in_sync == len(self.replicas):
            return value
        return float(self._gather_first(tf.constant([value], tf.float64)))

    def _run_step(self, *arguments: Any) -> tf.Tensor:
        replica_ids = self._strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        losses = self._strategy.run(self._run_replica_step, (replica_ids, *arguments))
        return self._strategy.experimental_local_results(losses)[0]

    def _run_replica_step(
        self, replica_id: int, batch: Batch, step: tf.Tensor, rate: tf.Tensor
    ) -> tf.Tensor:
        """XLA cannot compile the all-gather, so it compiles the parts before and after."""
        state, count = (
            self.replicas[replica_id % len(self.replicas)],
            self._strategy.num_replicas_in_sync,
        )
        loss, ids, gradients = _differentiate_shard(self.spec, state, batch, replica_id, count)
        names = [name for name, table in state.tables.items() if table.width]
        ids, gradients = ({name: part[name] for name in names} for part in (ids, gradients))
        losses, ids, gradients = _all_gather((loss[None], ids, gradients), count)
        _apply_gradients(state, self.spec, ids, gradients, step, rate)
        return tf.reduce_sum(losses)


_apply_gradients = compile_once(ReplicaState.apply_gradients)


@compile_once
def run_chunk(
    spec: StepSpec, state: ReplicaState, chunk: Chunk, rates: tf.Tensor, is_static: bool
) -> tf.Tensor:
    """Runs a chunk on one device. Unless `is_static`, a GPU waits for the host after each step."""

    def run_step(batch: Batch, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        ids = batch.get_row_ids()
        loss, gradients = spec.objective.compute_gradients(state.gather(ids), batch)
        state.apply_gradients(spec, ids, gradients, step, rate)
        return loss

    return run_steps(run_step, chunk, rates, None if is_static else 0)


@compile_once
def _differentiate_shard(
    spec: StepSpec, state: ReplicaState, batch: Batch, replica_id: int, replica_count: int
) -> tuple[tf.Tensor, ByTable, ByTable]:
    """Differentiates one replica's queries. Padding has weight 0, so any batch size works."""
    total = batch.entities.shape[0]
    size = -(-total // replica_count)

    def slice_field(field: tf.Tensor) -> tf.Tensor:
        if field.shape[:1] != [total]:  # shared by the whole batch
            return field
        padding = [[0, size * replica_count - total]] + [[0, 0]] * (field.shape.rank - 1)
        return tf.pad(field, padding)[replica_id * size : (replica_id + 1) * size]

    batch = batch.map(slice_field)
    ids = batch.get_row_ids()
    loss, gradients = spec.objective.compute_gradients(state.gather(ids), batch)
    return loss, ids, gradients


def _all_gather(tensors: Any, replica_count: int) -> Any:
    """Concatenates each 32-bit tensor of a nested structure across replicas, in one collective."""
    parts = tf.nest.flatten(tensors)
    message = tf.concat([tf.reshape(tf.bitcast(part, tf.float32), [1, -1]) for part in parts], 1)
    gathered = tf.distribute.get_replica_context().all_gather(message, axis=0)
    columns = tf.split(gathered, [part.shape.num_elements() for part in parts], axis=1)
    results = [
        tf.reshape(tf.bitcast(column, x.dtype), [replica_count * x.shape[0], *x.shape[1:]])
        for column, x in zip(columns, parts, strict=True)
    ]
    return tf.nest.pack_sequence_as(tensors, results)
