"""TensorFlow, Keras and the compilation helpers. The rest of the library imports them from here."""

from tfkge.backend.compilation import compile_once, compiled, traced
from tfkge.backend.imports import keras, tf
from tfkge.backend.private_api import (
    custom_gradient,
    disable_xla_parallelism,
    optimization_barrier,
    parse_saved_model,
)

__all__ = [
    "compile_once",
    "compiled",
    "custom_gradient",
    "disable_xla_parallelism",
    "keras",
    "optimization_barrier",
    "parse_saved_model",
    "tf",
    "traced",
]
