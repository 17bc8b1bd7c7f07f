"""The custom training loop: epochs, validation, callbacks, early stopping and checkpoints."""

import contextlib
import dataclasses
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfkge.backend import tf, traced
from tfkge.evaluation.protocol import Metrics, RankingTask
from tfkge.layers.affine_format_1 import preserve_counted_columns
from tfkge.models.link_model import LinkModel
from tfkge.retrieval.compiled_backend import CompiledBackend
from tfkge.storage import Run, arrays
from tfkge.storage.run_directory import CHECKPOINT, ENCODER, REFIT_WEIGHTS
from tfkge.training import callbacks as keras_callbacks
from tfkge.training.config import KerasOverrides, RunOptions, TrainingConfig
from tfkge.training.distribute.runner import StepRunner
from tfkge.training.progress import Progress
from tfkge.training.sampling.sampler import Chunk, Sampler

_HISTORY_SECONDS = 1.0  # an epoch of a small graph is shorter than a write to disk


@dataclasses.dataclass
class TrainingLoop:
    """Drives `runner`, and saves the best weights in `run`. Divergence is a FloatingPointError.

    Args:
        model: what is validated, saved and shown to callbacks: the moving average of the weights.
            Its `optimizer` holds the learning rate.
        has_average: whether `model` is state that a checkpoint stores besides the runner's.
    """

    run: Run
    config: TrainingConfig
    options: RunOptions
    overrides: KerasOverrides
    model: LinkModel
    has_average: bool
    validation: RankingTask | None
    runner: StepRunner = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.progress = Progress.load(self.run)
        self._backend = CompiledBackend(self.model)
        self._callbacks = list(self.overrides.callbacks)
        self._logs: dict[str, float] = {}
        self._evaluate_schedule = traced(self._map_schedule)
        if self.progress.learning_rate is not None and self.overrides.learning_rate is None:
            self.model.optimizer.learning_rate = self.progress.learning_rate
        if self.progress.epoch_limit != self.config.epochs:
            self.progress.epoch_limit, self.progress.stop_requested = self.config.epochs, False

    def load_checkpoint(self) -> None:
        self.runner.load_state(self.run.path / CHECKPOINT)
        if self.has_average:
            arrays.read_into(self.run.path / CHECKPOINT, self._get_average_tables())
        elif self.model.entity_encoder is None:
            self.runner.update_average(0.0)

    def save_warm_start(self, new_fact_count: int) -> None:
        """Validates and saves the initial weights, which training must then improve on."""
        self.progress.new_facts = new_fact_count
        if self.validation:
            self.progress.start = {"epoch": 0, "valid": self.evaluate(self.validation)}
        self._save_weights()
        self._save_checkpoint()

    @contextlib.contextmanager
    def enter_callbacks(self, steps_per_epoch: int) -> Iterator[None]:
        """Surrounds the calls of `train` with `on_train_begin` and `on_train_end`."""
        defaults = keras_callbacks.make_default_callbacks(self.run, self.options, self.progress)
        self._callbacks += defaults
        keras_callbacks.configure_callbacks(
            self._callbacks, self.model, epochs=self.config.epochs, steps=steps_per_epoch
        )
        self.model.stop_training = False
        self.model.optimizer.iterations.assign(self.progress.epochs * steps_per_epoch)
        self._call_hook(self._callbacks, "on_train_begin", {})
        try:
            yield
        finally:
            for callback in defaults:
                callback.on_train_end({})
        if self.overrides.callbacks:
            self.restore_best_weights()
            if self._call_hook(self.overrides.callbacks, "on_train_end", self._logs):
                self._save_weights()

    def train(self, sampler: Sampler, last_epoch: float = math.inf) -> None:
        """Trains until a stopping criterion holds, or `last_epoch` has ended."""
        progress, per_epoch = self.progress, sampler.chunks_per_epoch
        chunks = iter(sampler.make_chunks(progress.chunks))
        last_checkpoint = last_history = time.monotonic()
        is_finished, starts_epoch = progress.is_finished(self.config), True
        with _capture_stop_signals() as signalled:
            while not is_finished:
                if starts_epoch:
                    self._call_hook(self._callbacks, "on_epoch_begin", progress.epochs, {})
                started = time.monotonic()
                is_interrupted = signalled.is_set()
                is_due = started - last_checkpoint >= self.options.checkpoint_seconds
                self._train_chunk(next(chunks), sampler, wait=is_due or is_interrupted)
                if starts_epoch := progress.chunks % per_epoch == 0:
                    self._end_epoch()
                    is_finished = progress.is_finished(self.config) or progress.epochs == last_epoch
                if is_due or is_interrupted or is_finished or progress.chunks == per_epoch:
                    self._save_checkpoint()
                    last_checkpoint = time.monotonic()
                elif starts_epoch and started - last_history > _HISTORY_SECONDS:
                    self.run.save_history(progress.history)
                    last_history = started
                if starts_epoch and self.overrides.on_epoch:
                    self.overrides.on_epoch(progress.history[-1])
                if is_interrupted and not progress.is_finished(self.config):
                    raise KeyboardInterrupt

    def evaluate(self, task: RankingTask) -> Metrics:
        metrics = task.measure(self._backend.select_fastest(task.entities))
        return metrics | {"mrr": self.runner.broadcast_from_chief(metrics["mrr"])}

    def restore_best_weights(self) -> None:
        """Loads the saved weights into `model` and the runner. Optimiser slots are unchanged."""
        self.run.load_weights(self.model)
        if (encoder := self.model.entity_encoder) is not None:
            stored = arrays.read(self.run.path / ENCODER)
            for index, variable in enumerate(encoder.variables):
                variable.assign(stored[str(index)])
        self.runner.copy_from_model()

    def refit(self, sampler: Sampler, epochs: int) -> None:
        """Trains on from the best weights without validation, and saves the result separately."""
        self.restore_best_weights()
        # A schedule or a callback may have decayed the last rate to 0.
        rate = self.progress.mean_learning_rate or self.config.learning_rate
        chunks = iter(sampler.make_chunks(self.progress.epochs * sampler.chunks_per_epoch))
        for epoch in range(1, epochs + 1):
            for chunk in itertools.islice(chunks, sampler.chunks_per_epoch):
                self.runner.submit(chunk, tf.fill(chunk.batches.loss_weight.shape, rate))
                self.runner.collect_losses(wait=False)
            self.runner.collect_losses(wait=True)
            self._update_average(epoch)
        self.run.save_weights(self.model, REFIT_WEIGHTS)

    def _train_chunk(self, chunk: Chunk, sampler: Sampler, wait: bool) -> None:
        progress, per_epoch, started = self.progress, sampler.chunks_per_epoch, time.monotonic()
        first_step = progress.chunks % per_epoch * sampler.steps_per_chunk
        step_count = min(sampler.steps_per_chunk, sampler.steps_per_epoch - first_step)
        for callback in self._callbacks:
            callback.on_train_batch_begin(first_step, {})
        steps_before = progress.epochs * sampler.steps_per_epoch + first_step
        rates = self._compute_learning_rates(steps_before, chunk.batches.loss_weight.shape[0])
        self.runner.submit(chunk, tf.constant(rates))
        self.model.optimizer.iterations.assign(steps_before + step_count)
        progress.chunks += 1
        mean, latest = progress.mean_learning_rate, float(rates[:step_count].mean(dtype=float))
        progress.mean_learning_rate = mean + (latest - mean) / progress.chunks if mean else latest

        # Callbacks get the current loss, except where waiting would serialise a cluster's workers.
        wait |= bool(self.overrides.callbacks) and self.runner.max_pending == 1
        remaining = -progress.chunks % per_epoch
        progress.loss += sum(self.runner.collect_losses(wait or not remaining))
        progress.seconds += time.monotonic() - started
        if not math.isfinite(progress.loss):
            raise FloatingPointError("loss")
        running_loss = progress.loss * per_epoch / (per_epoch - remaining)
        for callback in self._callbacks:
            callback.on_train_batch_end(first_step + step_count - 1, {"loss": running_loss})
        if self._poll_stop_request():  # as in Keras, the epoch ends here
            self.runner.collect_losses(wait=True)
            progress.chunks, progress.loss = progress.chunks + remaining, running_loss

    def _compute_learning_rates(self, first_step: int, count: int) -> np.ndarray:
        if self.overrides.learning_rate is None:
            return np.full(count, self.model.optimizer.learning_rate.numpy(), np.float32)
        return self._evaluate_schedule(tf.range(first_step, first_step + count)).numpy()

    def _map_schedule(self, steps: tf.Tensor) -> tf.Tensor:
        schedule: Any = self.overrides.learning_rate  # it takes one step at a time
        return tf.map_fn(
            lambda step: tf.cast(schedule(step), tf.float32), steps, fn_output_signature=tf.float32
        )

    def _end_epoch(self) -> None:
        progress, config, epoch = self.progress, self.config, self.progress.epochs + 1
        entry: dict[str, Any] = {"epoch": epoch, "loss": progress.loss}
        entry["train_seconds"] = progress.seconds
        progress.history.append(entry)
        self._update_average(epoch)
        is_last = epoch == config.epochs or progress.stop_requested
        if self.validation and (epoch % config.eval_every == 0 or is_last):
            self._validate(entry)
        progress.loss = progress.seconds = 0.0

        self._logs = keras_callbacks.make_logs(entry, float(self.model.optimizer.learning_rate))
        callbacks = keras_callbacks.select_epoch_end_callbacks(
            self._callbacks, is_between_validations=bool(self.validation) and "valid" not in entry
        )
        self._call_hook(callbacks, "on_epoch_end", epoch - 1, self._logs)
        # The last weights are saved only if they are validated.
        if self._poll_stop_request() and self.validation and "valid" not in entry:
            self._validate(entry)
        for callback in self.overrides.callbacks if progress.is_finished(config) else ():
            if getattr(callback, "best_weights", None) is not None:  # `EarlyStopping` restores them
                progress.restored_epoch = callback.best_epoch + 1

    def _validate(self, entry: dict[str, Any]) -> None:
        assert self.validation
        entry["valid"] = self.evaluate(self.validation)
        if self.progress.best is entry:
            self.progress.restored_epoch = None
            self._save_weights()

    def _poll_stop_request(self) -> bool:
        if self.overrides.callbacks:
            is_requested = self.runner.broadcast_from_chief(float(self.model.stop_training))
            self.progress.stop_requested = bool(is_requested)
        return self.progress.stop_requested

    def _call_hook(self, callbacks: Sequence[Any], hook: str, *arguments: Any) -> bool:
        """Calls the callbacks. If they change `model`, returns True and trains on from there."""
        before = self._hash_weights()
        for callback in callbacks:
            getattr(callback, hook)(*arguments)
        if is_changed := self._hash_weights() != before:
            self.runner.copy_from_model()
        return is_changed

    def _hash_weights(self) -> list[bytes]:
        weights = self.model.trainable_weights if self.overrides.callbacks else ()
        return [tf.fingerprint(x.value[None]).numpy().tobytes() for x in weights]

    def _update_average(self, epoch: int) -> None:
        # Early weights are poor, so the decay warms up.
        with preserve_counted_columns(self.model):
            self.runner.update_average(min(self.config.averaging, (epoch - 1) / (epoch + 4)))

    def _get_average_tables(self) -> dict[str, Any]:
        tables = self.model.tables if self.has_average else {}
        return {f"{name}.average": table for name, table in tables.items()}

    def _save_weights(self) -> None:
        if (encoder := self.model.entity_encoder) is not None:
            variables = {str(index): x.numpy() for index, x in enumerate(encoder.variables)}
            arrays.write(self.run.path / ENCODER, variables, {})
        self.run.save_weights(self.model)

    def _save_checkpoint(self) -> None:
        progress, state = self.progress, self.runner.get_state()
        # The weights are written first. A resumed run repeats whatever the checkpoint then lacks.
        if progress.best is None:
            if not progress.epochs:
                self._update_average(1)
            self._save_weights()
        if self.overrides.learning_rate is None:
            progress.learning_rate = float(self.model.optimizer.learning_rate)
        state |= self._get_average_tables()
        arrays.write(self.run.path / CHECKPOINT, state, dataclasses.asdict(progress))
        self.run.save_history(progress.history)


@contextlib.contextmanager
def _capture_stop_signals() -> Iterator[threading.Event]:
    """Turns SIGINT and SIGTERM into an event, so that the loop can save a checkpoint first."""
    event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {number: signal.signal(number, lambda *_: event.set()) for number in signals}
    try:
        yield event
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
