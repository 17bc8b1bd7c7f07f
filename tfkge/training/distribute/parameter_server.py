"""Asynchronous training under `ParameterServerStrategy`."""

from collections.abc import Mapping
from typing import Any

from tfkge.backend import tf, traced
from tfkge.layers.embedding_table import EmbeddingTable
from tfkge.models.link_model import LinkModel
from tfkge.models.objective import Batch, compute_gradients_with_xla
from tfkge.training.distribute.cluster import Cluster
from tfkge.training.distribute.runner import ReplicaState, StepRunner, StepSpec, run_steps
from tfkge.training.sampling.sampler import Chunk


class ParameterServerRunner(StepRunner):
    """Each worker runs whole chunks, and fetches the rows of each step from the servers."""

    def __init__(
        self,
        model: LinkModel,
        spec: StepSpec,
        tables: Mapping[str, EmbeddingTable],
        cluster: Cluster,
    ) -> None:
        super().__init__(model, spec)
        with cluster.strategy.scope():
            self.replicas = [ReplicaState.create(tables, spec.optimizer)]
        self.max_pending = 2 * cluster.workers
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(cluster.strategy)
        self._run_chunk = traced(lambda chunk, rates: run_steps(self._run_step, chunk, rates))

    def submit(self, chunk: Chunk, learning_rates: tf.Tensor) -> None:
        self._pending.append(self._coordinator.schedule(self._run_chunk, [chunk, learning_rates]))

    def _run_step(self, batch: Batch, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        ids, state = batch.get_row_ids(), self.replicas[0]
        loss, gradients = compute_gradients_with_xla(self.spec.objective, state.gather(ids), batch)
        state.apply_gradients(self.spec, ids, gradients, step, rate)
        return loss

    def _fetch_loss(self, loss: Any) -> float:
        return float(loss.fetch())
