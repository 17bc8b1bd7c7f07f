"""Calls Keras callbacks from the custom training loop, and defines the built-in ones."""

import contextlib
import importlib.util
import io
import re
import sys
from collections.abc import Sequence
from typing import Any

from tfkge.backend import keras
from tfkge.storage import Run
from tfkge.training.config import RunOptions
from tfkge.training.progress import Progress

_MONITORS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)


class ProgressBar(keras.callbacks.Callback):
    """Shows one Keras progress bar on standard error, where Keras's own shows one per epoch."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress, self._first_epoch = progress, progress.epochs
        self._is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules

    def on_train_begin(self, logs: Any = None) -> None:
        self._bar = keras.utils.Progbar(
            self.params["epochs"] - self._first_epoch,
            width=12,  # the line must fit 80 columns
            interval=0.2 if self._is_interactive else 5.0,
            stateful_metrics=["loss", "best val_mrr", "best sampled val_mrr"],
            unit_name="epoch",
        )

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._update_bar(finalize=False)

    def on_train_end(self, logs: Any = None) -> None:
        self._update_bar(finalize=True)

    def _update_bar(self, finalize: bool) -> None:
        progress = self._progress
        values = [("loss", entry["loss"]) for entry in progress.history[-1:]]
        if best := progress.best:
            prefix = "best sampled" if "sampled_candidates" in best["valid"] else "best"
            values.append((f"{prefix} val_mrr", best["valid"]["mrr"]))
        position = progress.chunks / (progress.chunks_per_epoch or 1) - self._first_epoch
        with contextlib.redirect_stdout(io.StringIO()) as output:
            self._bar.update(position, values, finalize)
        if (text := output.getvalue()) and not self._is_interactive:  # plain lines for a log file
            text = re.sub(r"\x1b\[\d+m|[\b━]", "", text).strip() + "\n"
        print(text, end="", file=sys.stderr, flush=True)


def make_default_callbacks(run: Run, options: RunOptions, progress: Progress) -> list[Any]:
    callbacks: list[Any] = [ProgressBar(progress)] if options.progress else []
    if options.run_dir and importlib.util.find_spec("tensorboard"):
        callbacks.append(keras.callbacks.TensorBoard(run.path / "tensorboard", write_graph=False))
    return callbacks


def make_logs(entry: dict[str, Any], learning_rate: float) -> dict[str, float]:
    """Converts an entry of the history to the `logs` of `on_epoch_end`."""
    metrics = {f"val_{name}": value for name, value in entry.get("valid", {}).items()}
    metrics.pop("val_queries", None)
    return {"loss": entry["loss"], "learning_rate": learning_rate} | metrics


def configure_callbacks(callbacks: Sequence[Any], model: keras.Model, **params: int) -> None:
    for callback in callbacks:
        # Keras infers the direction only of losses and compiled metrics.
        if _monitors_validation(callback) and callback.mode == "auto":
            callback.mode = "min" if callback.monitor == "val_mr" else "max"
        callback.set_model(model)
        callback.set_params({"verbose": 0, **params})


def select_epoch_end_callbacks(callbacks: Sequence[Any], is_between_validations: bool) -> list[Any]:
    """Omits callbacks that would warn of a missing metric, or save a worse model as the best."""
    return [x for x in callbacks if not (is_between_validations and _monitors_validation(x))]


def _monitors_validation(callback: Any) -> bool:
    return isinstance(callback, _MONITORS) and callback.monitor.startswith(("val_mr", "val_hits"))
