"""What all strategies share: a replica's variables, the loop over a chunk and the weights' EMA."""

import collections
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from tfkge.backend import tf
from tfkge.layers.embedding_table import EmbeddingTable
from tfkge.models.link_model import LinkModel
from tfkge.models.objective import Batch, ByTable, Objective
from tfkge.optimizers import SGD
from tfkge.storage import arrays
from tfkge.training.sampling.sampler import Chunk


class StepSpec(NamedTuple):
    """Everything that defines a step except its variables, batch and learning rate."""

    objective: Objective
    optimizer: type[SGD]
    bias_rate: tf.Tensor
    damping: tf.Tensor  # in units of the squared gradient of the batch's mean loss


class ReplicaState(NamedTuple):
    """One copy of the weights and optimiser slots, in a form that a compiled function accepts.

    The keys are those of a checkpoint: tables such as "entities", and slots such as
    "entities.squares".
    """

    shards: dict[str, list[tf.Variable]]
    row_counts: dict[str, int]
    scratch: dict[str, tf.Variable]  # by table; see `SGD.update_rows`

    @classmethod
    def create(cls, tables: Mapping[str, EmbeddingTable], optimizer: type[SGD]) -> Self:
        """Adds zero slots to `tables`, on the current device."""
        state = dict(tables)
        for name, table in tables.items():
            for slot, width in (
                optimizer.get_slot_widths(table.width).items() if table.width else ()
            ):
                state[f"{name}.{slot}"] = table.zeros(table.count, width, len(table.shards))
        shards = {name: table.shards for name, table in state.items()}
        return cls(shards, {name: table.count for name, table in state.items()}, {})

    @classmethod
    def from_variables(cls, variables: Mapping[str, tf.Variable]) -> Self:
        """Wraps unsharded variables, and adds the scratch that XLA needs to update them."""
        counts = {name: x.shape[0] for name, x in variables.items()}
        # Not int32: TensorFlow places int32 variables on the host, where a GPU cannot update them.
        scratch = {x: tf.Variable(tf.zeros(counts[x], tf.int64)) for x in counts if "." not in x}
        return cls({name: [x] for name, x in variables.items()}, counts, scratch)

    @property
    def state(self) -> dict[str, EmbeddingTable]:
        return {name: EmbeddingTable(x, self.row_counts[name]) for name, x in self.shards.items()}

    @property
    def tables(self) -> dict[str, EmbeddingTable]:
        return {name: table for name, table in self.state.items() if "." not in name}

    def gather(self, ids: ByTable) -> ByTable:
        return {name: table.gather(ids[name]) for name, table in self.tables.items()}

    def apply_gradients(
        self, spec: StepSpec, ids: ByTable, gradients: ByTable, step: tf.Tensor, rate: tf.Tensor
    ) -> None:
        for name, table in self.tables.items():
            if table.width:
                spec.optimizer.update_rows(
                    table,
                    {slot: self.state[f"{name}.{slot}"] for slot in spec.optimizer.state_names},
                    self.scratch.get(name),
                    tf.IndexedSlices(gradients[name], ids[name]),
                    step,
                    rate * spec.bias_rate if name == "biases" else rate,
                    spec.damping,
                )


class StepRunner:
    """Submits chunks of steps asynchronously, and collects their losses.

    Args:
        model: receives the weights that are validated and saved. Unless it shares its variables
            with `replicas`, it changes only in `update_average`.
        spec: the step to run.
    """

    replicas: list[ReplicaState]  # those of this process
    max_pending = 1

    def __init__(self, model: LinkModel, spec: StepSpec) -> None:
        self.model, self.spec = model, spec
        self._pending: collections.deque[Any] = collections.deque()

    def submit(self, chunk: Chunk, learning_rates: tf.Tensor) -> None:
        """Starts the chunk's steps, each with its element of `learning_rates`."""
        raise NotImplementedError

    def collect_losses(self, wait: bool) -> list[float]:
        """Returns the loss of each chunk that finished since the last call; with `wait`, of all."""
        count = len(self._pending) - (0 if wait else self.max_pending)
        return [self._fetch_loss(self._pending.popleft()) for _ in range(count)]

    def update_average(self, decay: float) -> None:
        """Sets `model` to `decay` times itself plus `1 - decay` times the training weights."""
        for name, table in self.replicas[0].tables.items():
            for average, shard in zip(self.model.tables[name].shards, table.shards, strict=True):
                update_moving_average(average, shard, decay)

    def copy_from_model(self) -> None:
        """Makes training continue from the weights of `model`. The slots are unchanged."""
        for replica in self.replicas:
            for name, table in replica.tables.items():
                if table.shards[0] is not self.model.tables[name].shards[0]:
                    table.assign(self.model.tables[name])

    def get_state(self) -> dict[str, Any]:
        """Returns the arrays of a checkpoint."""
        return self.replicas[0].state

    def load_state(self, path: Path) -> None:
        for replica in self.replicas:
            arrays.read_into(path, replica.state)

    def broadcast_from_chief(self, value: float) -> float:
        """Returns the chief's `value` in every process, so that all make the same decision."""
        return value

    def _fetch_loss(self, loss: Any) -> float:
        return float(loss)


def update_moving_average(average: tf.Variable, current: tf.Variable, decay: float) -> None:
    if average is not current and decay < 1:
        with tf.device(average.device):
            if decay:
                average.assign_add((current - average) * (1 - decay))
            else:
                average.assign(current)


def run_steps(
    run_step: Callable[[Batch, tf.Tensor, tf.Tensor], tf.Tensor],
    chunk: Chunk,
    learning_rates: tf.Tensor,
    bucket: tf.Tensor | int | None = 0,
) -> tf.Tensor:
    """Calls `run_step(batch, step, learning_rate)` for a bucket's steps, and sums the losses.

    With `bucket=None` the trip count is static: the padding steps run too, and change nothing.
    """

    def body(index: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        batch = chunk.get_batch(index)
        step = chunk.first_step + tf.cast(index, tf.float32)
        return index + 1, total + run_step(batch, step, tf.gather(learning_rates, index))

    start, stop = 0, chunk.batches.entities.shape[0]
    if bucket is not None:
        start, stop = tf.gather(chunk.bounds, bucket), tf.gather(chunk.bounds, bucket + 1)
    _, loss = tf.while_loop(
        lambda index, _: index < stop, body, (start, 0.0), parallel_iterations=1
    )
    return loss
