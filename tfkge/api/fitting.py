"""`fit`: trains a link predictor from triples."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from tfkge.api.predictor import Predictor
from tfkge.storage.run_model import RunModel
from tfkge.training.config import KerasOverrides
from tfkge.training.plan import GROUPS, Plan, make_plan
from tfkge.utils.errors import Parameter, ParameterError
from tfkge.utils.settings import takes_settings


@takes_settings(*GROUPS)
def fit(
    dataset: Any = None,
    *,
    callbacks: Sequence[Any] | None = None,
    entity_encoder: Any = None,
    on_epoch: Callable[[dict[str, Any]], None] | None = None,
    **settings: Any,
) -> Predictor:
    """Trains a link predictor, evaluates and calibrates it, and writes a report.

    Settings without a default depend on the model and the graph. Without `run_dir`, the run is
    in a temporary directory until `Predictor.save` copies it. `learning_rate` also takes a Keras
    `LearningRateSchedule`, and `loss` a `keras.losses.Loss` over `[batch, 1 + negatives]` scores.

    Args:
        dataset: anything that `load_graph` reads: a catalogue name, a path, a DataFrame, triples,
            a dictionary of splits or a `Graph`.
        callbacks: Keras callbacks. Their logs hold `loss` and, after a validation, `val_mrr`.
        entity_encoder: a Keras layer from `[n]` entity ids to `[n, dim]`, which is trained in
            place of the lookup table.
        on_epoch: called with each new entry of the history.
        **settings: the flags of `python -m tfkge.train`, by name.

    Returns:
        The trained model.

    Example:
        >>> small = tfkge.fit("geo", model="rote", dim=8, epochs=2, progress=False)
        >>> len(small.history)
        2
    """
    plan, overrides = plan_fit(dataset, callbacks, entity_encoder, on_epoch, **settings)

    from tfkge.training.trainer import train  # imports TensorFlow

    train(plan, overrides)
    return Predictor(RunModel(plan.run, is_trained_here=True))


def plan_fit(
    dataset: Any,
    callbacks: Any = None,
    entity_encoder: Any = None,
    on_epoch: Any = None,
    **settings: Any,
) -> tuple[Plan, KerasOverrides]:
    """Validates the arguments of `fit`, and separates its Keras objects from the settings."""
    settings = {name: value for name, value in settings.items() if value is not None}
    objects = {"on_epoch": on_epoch, "entity_encoder": entity_encoder}
    if callbacks is not None:
        objects["callbacks"] = _take_callbacks(callbacks, settings)
    if not isinstance(settings.get("learning_rate", 0), numbers.Real | str):
        objects["learning_rate"] = _take_schedule(settings)
    if not isinstance(settings.get("loss", ""), str):
        objects["loss"] = _take_loss(settings)
    if entity_encoder is None:
        return make_plan(dataset, settings), KerasOverrides(**objects)

    from tfkge.models.link_model import validate_encoder

    settings.setdefault("dim", validate_encoder(entity_encoder, 1))
    supported = {"workers": 1, "cpu_replicas": 1, "strategy": "mirrored", "warm_start": None}
    for name, value in supported.items():
        if settings.get(name, value) != value:
            raise ParameterError(
                "{entity_encoder} trains from its own weights on one device, so it cannot be "
                "combined with {}.",
                Parameter(name, settings[name]),
            )
    plan = make_plan(dataset, settings)
    validate_encoder(entity_encoder, len(plan.graph.entities), plan.config.dim)
    return plan, KerasOverrides(**objects)


def _take_callbacks(callbacks: Any, settings: dict[str, Any]) -> list[Any]:
    from tfkge.backend import keras

    callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise ParameterError(
                "{callbacks} must be keras.callbacks.Callback instances, not {!r}. For a plain "
                "function, use {on_epoch}.",
                callback,
            )
        if isinstance(callback, keras.callbacks.EarlyStopping):
            settings.setdefault("patience", 0)  # or the built-in criterion would pre-empt it
        sets_rate = keras.callbacks.ReduceLROnPlateau | keras.callbacks.LearningRateScheduler
        if isinstance(callback, sets_rate) and callable(settings.get("learning_rate")):
            raise ParameterError(
                "{} cannot change a schedule. Pass a number as {learning_rate}.",
                type(callback).__name__,
            )
        needs_metric = getattr(callback, "save_best_only", True)
        if getattr(callback, "monitor", None) == "val_loss" and needs_metric:
            raise ParameterError(
                "{} monitors 'val_loss', but validation ranks the answers and computes no loss. "
                "Give it monitor='val_mrr' or monitor='loss'.",
                type(callback).__name__,
            )
    return callbacks


def _take_schedule(settings: dict[str, Any]) -> Any:
    from tfkge.backend import keras

    schedule = settings.pop("learning_rate")
    if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        raise ParameterError(
            "{learning_rate} must be a number or a Keras LearningRateSchedule, not {!r}.", schedule
        )
    return schedule


def _take_loss(settings: dict[str, Any]) -> Any:
    """Returns a custom loss. A built-in one becomes settings, which the run directory stores."""
    from tfkge.losses import LOSSES
    from tfkge.models.objective import validate_loss

    validate_loss(loss := settings.pop("loss"))
    for name in settings.keys() & {"negative_weight", "temperature", "margin"}:
        raise ParameterError("{} applies only if {loss} is a name.", Parameter(name))
    for name, loss_class in LOSSES.items():
        if type(loss) is loss_class:
            settings.update(loss.get_parameters(), loss=name)
            return None
    return loss
