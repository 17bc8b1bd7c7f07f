"""Training with an entity encoder, on one device, by the step of `LinkModel.fit`."""

import functools
from pathlib import Path
from typing import Any

from tfkge.backend import tf, traced
from tfkge.models.link_model import LinkModel
from tfkge.models.objective import Batch
from tfkge.optimizers import SGD
from tfkge.storage import arrays
from tfkge.training.distribute.runner import StepRunner, StepSpec, run_steps, update_moving_average
from tfkge.training.sampling.sampler import Chunk


class EncoderRunner(StepRunner):
    """Trains `model` in place, and swaps the moving average into it between epochs.

    An arbitrary layer can be neither cloned nor compiled by XLA.
    """

    def __init__(self, model: LinkModel, spec: StepSpec, optimizer: SGD) -> None:
        super().__init__(model, spec)
        self.replicas, self._optimizer = [], optimizer
        optimizer.build(model.trainable_weights)
        # Each trainable weight, with the variable that holds whichever version it does not.
        self._pairs = [(x.value, tf.Variable(x.value)) for x in model.trainable_weights]
        self._holds_average = True
        self._run_chunk = traced(functools.partial(run_steps, self._run_step))
        variables = [*model.variables, *optimizer.variables, *optimizer.dense_optimizer.variables]
        variables += [other for _, other in self._pairs]
        self._variables = {f"variable.{index}": x for index, x in enumerate(variables)}

    def submit(self, chunk: Chunk, learning_rates: tf.Tensor) -> None:
        self._swap_weights(to_average=False)
        self._pending.append(self._run_chunk(chunk, learning_rates))

    def update_average(self, decay: float) -> None:
        self._swap_weights(to_average=True)
        for average, current in self._pairs:
            update_moving_average(average, current, decay)
        self.model.materialize_entities()

    def copy_from_model(self) -> None:
        for weight, other in self._pairs:
            other.assign(weight)
        self.model.materialize_entities()

    def get_state(self) -> dict[str, Any]:
        self._swap_weights(to_average=True)
        return {name: x.numpy() for name, x in self._variables.items()}

    def load_state(self, path: Path) -> None:
        for name, values in arrays.read(path).items():
            self._variables[name].assign(values)

    def _swap_weights(self, to_average: bool) -> None:
        for weight, other in self._pairs if to_average != self._holds_average else ():
            values = weight.read_value()
            weight.assign(other)
            other.assign(values)
        self._holds_average = to_average

    def _run_step(self, batch: Batch, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        self._optimizer.learning_rate = rate
        return self.model.apply_batch(batch, self.spec.objective, self._optimizer)
