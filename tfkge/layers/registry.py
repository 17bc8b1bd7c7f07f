"""The registry of scoring layers."""

from collections.abc import Callable
from typing import Any, TypeVar

from tfkge.backend import keras
from tfkge.utils.errors import UserError, make_unknown_error
from tfkge.utils.model_names import BUILT_IN, REGISTERED, get_model_names

_Class = TypeVar("_Class", bound=type)


def register(name: str) -> Callable[[_Class], _Class]:
    """Makes a `Scorer` available as `model=name`.

    Args:
        name: any name but that of a built-in model.

    Returns:
        A class decorator.
    """

    def register_class(scorer: Any) -> Any:
        if name.lower() in BUILT_IN and not scorer.__module__.startswith("tfkge."):
            raise UserError(f"{name!r} is a built-in model. Register the class under another name.")
        scorer.model_name = name.lower()
        REGISTERED[name.lower()] = scorer
        return keras.saving.register_keras_serializable("tfkge", name.lower())(scorer)

    return register_class


def get_scorer_class(name: str) -> Any:
    if name.lower() not in REGISTERED:
        error = make_unknown_error("model", name, get_model_names())
        raise UserError(f"{error} For a custom model, import the module that registers it first.")
    return REGISTERED[name.lower()]
