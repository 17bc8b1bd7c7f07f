"""Writes tfkge/api/fitting.pyi, from which an editor completes the settings of `fit`.

python docs/make_stub.py
"""

import dataclasses
import json
from pathlib import Path

from tfkge.training.plan import GROUPS
from tfkge.utils.settings import get_field_type

PATH = Path(__file__).parents[1] / "tfkge/api/fitting.pyi"

_STUB = """\
# Written by docs/make_stub.py from the settings' dataclasses.
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

import keras

from tfkge.api.predictor import Predictor

def fit(
    dataset: Any = None,
    *,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    entity_encoder: keras.layers.Layer | None = None,
    on_epoch: Callable[[dict[str, Any]], None] | None = None,
{settings}) -> Predictor: ...
"""
_OTHER_FORMS = {
    "model_options": "Mapping[str, Any]",
    "learning_rate": "keras.optimizers.schedules.LearningRateSchedule",
    "loss": "keras.losses.Loss",
    **dict.fromkeys(["run_dir", "warm_start", "names", "teacher"], "PathLike"),
}


def stub() -> str:
    fields = [field for group in GROUPS for field in dataclasses.fields(group)]
    return _STUB.format(settings="".join(map(_format_parameter, fields)))


def _format_parameter(field: dataclasses.Field) -> str:
    kind, choices = get_field_type(field), list(field.metadata["choices"])
    one = f"Literal{json.dumps(choices)}" if choices else (str if kind is tuple else kind).__name__
    forms = ["str", f"Sequence[{one}]"] if kind is tuple else [one]
    forms += filter(None, [_OTHER_FORMS.get(field.name), field.default is None and "None"])
    default = json.dumps(field.default) if isinstance(field.default, str) else field.default
    return f"    {field.name}: {' | '.join(forms)} = {default},\n"


if __name__ == "__main__":
    PATH.write_text(stub(), encoding="utf-8")
