"""Shared code of the inference commands."""

from collections.abc import Mapping
from typing import Any

from tfkge.api.predictor import Predictor, load
from tfkge.inference.options import ModelOptions, NewFactsOptions
from tfkge.utils.errors import Parameter, ParameterError


def open_predictor(flags: Mapping[str, Any], reading: Mapping[str, Any]) -> Predictor:
    """Loads `model_path` and adds any `new_entities` and `new_facts`, read with `reading`."""
    options = NewFactsOptions.take(flags)
    new_facts = options.new_facts
    if "names" in flags:
        raise ParameterError(
            "Readable names are stored with the model. Give {names} when training."
        )
    if reading and not new_facts and not options.new_entities:
        raise ParameterError(
            "{} describes a file to read, and none was given.", Parameter(next(iter(reading)))
        )
    predictor = load(ModelOptions.take(flags).model_path, held_out=options.held_out)
    if options.new_entities:
        predictor = predictor.with_entities(options.new_entities, **reading)
    return predictor.with_facts(new_facts, **reading) if new_facts else predictor
