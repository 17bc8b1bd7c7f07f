"""The settings of a training run. A value of None is resolved from the model and the graph."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from tfkge.exporting.options import FORMATS
from tfkge.storage.run_directory import KERAS_OBJECTS, Run
from tfkge.utils import files
from tfkge.utils.errors import Parameter, ParameterError
from tfkge.utils.model_names import check_model
from tfkge.utils.settings import Settings, setting

if TYPE_CHECKING:
    from tfkge.backend import keras

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(Settings):
    """Training data:"""

    dataset: str = setting(
        None,
        "A catalogue name (geo is bundled), a directory or archive with train, valid and test "
        "files, one file of triples, which is then split, or a run directory, for its splits.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig(Settings):
    """Model and hyperparameters (those without a default depend on the model and the graph):"""

    model: str = setting(None, "The scoring model, such as rot2l or complex; case-insensitive.")
    dim: int = setting(32, "The embedding dimension, in real numbers.", minimum=1)
    model_options: tuple[str, ...] = setting(
        (), "Options of the scoring model, such as gamma=0.5,mid=false."
    )
    bias: bool = setting(None, "Give each entity a head bias and a tail bias.")
    init_scale: float = setting(None, "Standard deviation of the initial weights.", minimum=1e-9)
    epochs: int = setting(
        None, "Maximum number of epochs. An epoch has two queries for each fact.", minimum=0
    )
    batch_size: int = setting(None, "Queries per step, summed over all replicas.", minimum=1)
    optimizer: str = setting(
        None,
        "The row-sparse optimiser. adam is lazy Adam; dense_adam also applies the updates that a "
        "row skipped.",
        choices=("adagrad", "adam", "dense_adam", "sgd"),
    )
    learning_rate: float = setting(None, "The optimiser's step size.", minimum=1e-12)
    bias_rate: float = setting(None, "Multiplier of {learning_rate} for the biases.", minimum=0)
    damping: float = setting(
        None,
        "Adagrad's initial accumulator, in units of one query's squared gradient. It limits the "
        "first updates of a row.",
        minimum=0,
    )
    loss: str = setting(
        None, "The training loss.", choices=("bce", "self_adversarial", "softmax", "margin")
    )
    negatives: int = setting(None, "Negative samples per query.", minimum=1)
    negative_mode: str = setting(
        "shared",
        "Sample negatives once per batch, sample them per query, or use all entities.",
        choices=("shared", "independent", "all"),
    )
    corrupt_both: float = setting(
        0.0,
        "Fraction of queries whose negatives have a random head as well as a random tail.",
        minimum=0,
        maximum=1,
    )
    filter_negatives: bool = setting(None, "Mask negatives that are training facts.")
    negative_weight: float = setting(
        None,
        "Total weight of the negatives relative to the positive. 0 selects the standard form of "
        "the loss: {negatives} for bce and softmax, otherwise 1.",
        minimum=0,
    )
    temperature: float = setting(
        None, "Multiplier of the scores in the softmax of {loss=self_adversarial}.", minimum=0
    )
    margin: float = setting(1.0, "The margin of {loss=margin}.", minimum=0)
    self_negative: float = setting(
        None, "Weight of the query entity as an additional negative.", minimum=0
    )
    implied: int = setting(
        None,
        "Repeats per epoch of each missing fact that a high-confidence rule implies, such as the "
        "reverse of a symmetric fact.",
        minimum=0,
    )
    regularizer: str = setting(None, "The penalty on the rows of a batch.", choices=("n3", "l2"))
    regularization: float = setting(None, "The weight of {regularizer}.", minimum=0)
    noise: float = setting(
        None, "Standard deviation of Gaussian noise on the head embedding.", minimum=0
    )
    dropout: float = setting(None, "Dropout rate of the head embedding.", minimum=0, maximum=0.9)
    averaging: float = setting(
        None,
        "Decay of the exponential moving average (EMA) of the weights, applied once per epoch. "
        "0 disables it.",
        minimum=0,
        maximum=0.999,
    )
    teacher: tuple[str, ...] = setting(
        (), "Run directories to distil, or flagfiles to train first. Their scores are averaged."
    )
    teacher_weight: float = setting(
        0.8, "Weight of the distillation term in the loss.", minimum=0, maximum=1
    )
    warm_start: str = setting(
        None, "A run directory whose weights initialise this run, matched by label."
    )
    add_facts: bool = setting(
        None,
        "Add the dataset to the facts of {warm_start} instead of replacing them. By default, facts "
        "are added if at most a tenth of them are in that run, and replace its facts if the "
        "dataset has at least half of those; otherwise this setting is required.",
    )
    evidence: bool = setting(
        None,
        "Re-rank and explain answers with paths in the graph. It is on for the default model, "
        "affe.",
    )
    direct_links: bool = setting(True, "Count a fact that links the two entities as evidence.")
    feature_epochs: float = setting(
        8.0, "Epochs of the encoder that is trained on {entity_features}.", minimum=0.01
    )
    feature_dim: int = setting(64, "The dimension of that encoder's vectors.", minimum=2)
    text_encoder: str = setting(
        None,
        "Pretrained static token embeddings that initialise that encoder, as a Hugging Face name "
        "such as minishlab/potion-base-8M, or a directory. Nothing is downloaded without it.",
    )
    missing_fraction: float = setting(
        0.1,
        "The fraction of the true facts that you assume the graph lacks. Probabilities rise with "
        "it; the order of answers does not change.",
        minimum=1e-6,
        maximum=0.99,
    )
    self_training: bool = setting(
        None,
        "Train on pseudo-labels from a hold-out run, which also initialises the re-ranker. It is "
        "on for the default model, affe, with 20,000 to 200,000 facts.",
    )
    refit: bool = setting(
        None,
        "After evaluation, also train on the held-out facts. It is on if tfkge made the split.",
    )
    seed: int = setting(0, "Seed of initialisation and sampling.", minimum=0, maximum=2**31 - 1)
    eval_every: int = setting(None, "Epochs between validations; 0 disables them.", minimum=0)
    patience: int = setting(
        None,
        "Stop early after this many validations without a higher MRR; 0 disables early stopping.",
        minimum=0,
    )
    eval_candidates: int = setting(
        None,
        "Rank against this many sampled entities, or all if 0. Only very large graphs are sampled "
        "by default.",
        minimum=0,
    )

    def __post_init__(self) -> None:
        options: Any = self.model_options
        if isinstance(options, Mapping):
            pairs = [f"{name}={json.dumps(value)}" for name, value in options.items()]
            object.__setattr__(self, "model_options", pairs)
        super().__post_init__()
        self.options()
        if self.model is not None:
            object.__setattr__(self, "model", self.model.lower())
            check_model(self.model, self.dim)

    def options(self) -> dict[str, Any]:
        """Parses `model_options` into keyword arguments of the scoring layer."""
        options = {}
        for pair in self.model_options:
            name, _, value = pair.partition("=")
            try:
                options[name.strip()] = json.loads(value.lower())
            except json.JSONDecodeError:
                raise ParameterError(
                    "{model_options} takes name=value, with a number, true or false, not {!r}.",
                    pair,
                ) from None
        return options


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(Settings):
    """Output and devices:"""

    run_dir: str | None = setting(
        None, "The run directory. The command's default is a new one in runs/."
    )
    resume: bool = setting(False, "Resume the run in {run_dir}; no other setting is required.")
    export: tuple[str, ...] = setting(
        (), "Formats to export into the run directory after training.", choices=FORMATS
    )
    test: bool = setting(True, "Evaluate on the test split. Disable it during model selection.")
    strategy: str = setting(
        "mirrored",
        "mirrored uses every GPU, or the CPU if there is none; the others read TF_CONFIG.",
        choices=("mirrored", "multi_worker", "parameter_server"),
    )
    workers: int = setting(
        None,
        "CPU cores that train in parallel. By default, as many as the graph's size justifies.",
        minimum=1,
        maximum=32,
    )
    cpu_replicas: int = setting(
        None, "Split the CPU into this many logical devices.", minimum=1, maximum=64
    )
    checkpoint_seconds: float = setting(60.0, "Interval between checkpoints.", minimum=0)
    progress: bool = setting(True, "Show progress on standard error.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class KerasOverrides:
    """The Python objects given to `tfkge.fit`. They are code, which a run directory never stores.

    Attributes:
        callbacks: called by the training loop.
        on_epoch: called with each new entry of the history.
        learning_rate: replaces `TrainingConfig.learning_rate`.
        loss: replaces `TrainingConfig.loss`.
        entity_encoder: replaces the entity lookup table.
        initial_state: filled on first use, and shared with the hold-out run, so that both start
            from the objects as the caller passed them.
    """

    callbacks: "Sequence[keras.callbacks.Callback]" = ()
    on_epoch: Callable[[dict[str, Any]], None] | None = None
    learning_rate: "keras.optimizers.schedules.LearningRateSchedule | None" = None
    loss: "keras.losses.Loss | None" = None
    entity_encoder: "keras.layers.Layer | None" = None
    initial_state: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def for_holdout_run(self) -> Self:
        """Returns a copy without the callbacks, which observe only the main run."""
        return dataclasses.replace(self, callbacks=(), on_epoch=None)

    def record(self, run: Run) -> None:
        """Describes the objects in a new run, or checks them against those of an existing run.

        Call it before the run's manifest is written. Raises unless a resumed run gets the loss,
        schedule and encoder that it was started with.
        """
        current = {
            name: self.initial_state.setdefault(name, _describe_object(getattr(self, name)))
            for name in ("learning_rate", "loss", "entity_encoder")
        }
        callback_names = [type(callback).__name__ for callback in self.callbacks]
        if not run.exists():
            (run.path / KERAS_OBJECTS).unlink(missing_ok=True)
            if callback_names or any(current.values()):
                files.write_json(run.path / KERAS_OBJECTS, current | {"callbacks": callback_names})
            return
        stored = run.read_json(KERAS_OBJECTS) or {}
        for name, description in current.items():
            if description != stored.get(name):
                raise ParameterError(
                    "{} was started with {} as {}, but got {}. Resume it with tfkge.fit and the "
                    "same argument, or use {} in a new run.",
                    run.path,
                    stored.get(name) or "no Keras object",
                    name,
                    description or "no Keras object",
                    Parameter("warm_start", run.path),
                )
        if missing := [name for name in stored.get("callbacks", ()) if name not in callback_names]:
            _log.warning(
                "%s was started with the callbacks %s, and resumes without them, at its last "
                "learning rate. Pass them to tfkge.fit to keep them.",
                run.path,
                ", ".join(missing),
            )


def _describe_object(value: Any) -> str | None:
    """Formats the class and scalar parameters of a loss or schedule, or a layer's weight shapes."""
    if value is None:
        return None
    if hasattr(value, "trainable_variables"):
        return f"{type(value).__name__}(weights={[tuple(x.shape) for x in value.weights]})"
    try:
        config = value.get_config()
    except NotImplementedError:  # optional for a schedule
        config = {}
    parameters = [
        f"{name}={item!r}"
        for name, item in sorted((vars(value) | config).items())
        if isinstance(item, int | float | str)
        or (isinstance(item, list | tuple) and name in config)
        if name != "name" and not name.startswith("_")
    ]
    return f"{type(value).__name__}({', '.join(parameters)})"
