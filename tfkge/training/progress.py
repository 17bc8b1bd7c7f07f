"""The position and history of a run, which a checkpoint stores with the weights."""

import dataclasses
from typing import Any, Self

from tfkge.storage import Run, arrays
from tfkge.storage.run_directory import CHECKPOINT
from tfkge.training.config import TrainingConfig


@dataclasses.dataclass
class Progress:
    """The state of the training loop. The field names are stored keys."""

    chunks: int = 0  # since the start of the run
    chunks_per_epoch: int | None = None
    loss: float = 0.0  # accumulated over the current epoch
    seconds: float = 0.0  # spent in the current epoch
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # For a warm start: the validation of epoch 0, and how many of the last training facts are new.
    start: dict[str, Any] | None = None
    new_facts: int = 0
    # The effects of Keras callbacks and schedules.
    learning_rate: float | None = None
    mean_learning_rate: float | None = None
    stop_requested: bool = False
    epoch_limit: int | None = None  # raising `epochs` above it cancels `stop_requested`
    restored_epoch: int | None = None  # whose weights `EarlyStopping` restored

    @classmethod
    def load(cls, run: Run) -> Self:
        """Reads the progress from the run's checkpoint, if it has one."""
        path = run.path / CHECKPOINT
        return cls(**arrays.read_metadata(path)) if path.exists() else cls()

    @property
    def epochs(self) -> int:
        return len(self.history)

    @property
    def validations(self) -> list[dict[str, Any]]:
        return [entry for entry in [self.start or {}, *self.history] if "valid" in entry]

    @property
    def best(self) -> dict[str, Any] | None:
        """The history entry of the first epoch with the highest validation MRR."""
        return max(self.validations, key=lambda entry: entry["valid"]["mrr"], default=None)

    @property
    def saved_epoch(self) -> int:
        """The epoch whose weights the run keeps."""
        return self.restored_epoch or (self.best["epoch"] if self.best else self.epochs)

    def is_early_stopped(self, config: TrainingConfig) -> bool:
        recent = self.validations[-config.patience :]
        return bool(config.patience and recent) and self.best not in recent

    def is_finished(self, config: TrainingConfig) -> bool:
        return self.epochs >= config.epochs or self.stop_requested or self.is_early_stopped(config)

    def align_chunks(self, chunks_per_epoch: int) -> None:
        """Restarts the current epoch if its chunk count changed, as it does with `workers`."""
        is_unchanged = self.chunks_per_epoch in (chunks_per_epoch, None)
        if not is_unchanged or self.chunks // chunks_per_epoch != self.epochs:
            self.chunks, self.loss, self.seconds = self.epochs * chunks_per_epoch, 0.0, 0.0
        self.chunks_per_epoch = chunks_per_epoch
