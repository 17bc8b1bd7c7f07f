"""Tracing and XLA compilation."""

import functools
from collections.abc import Callable
from typing import Any

from tfkge.backend.imports import tf
from tfkge.backend.private_api import forget_watched_variables


def traced(function: Callable[..., Any], **options: Any) -> Any:
    """Wraps `function` in a `tf.function` without AutoGraph.

    The partial gives each wrapper its own identity, or TensorFlow would warn of retracing.
    """
    return tf.function(functools.partial(function), autograph=False, **options)


def compiled(function: Callable[..., Any]) -> Any:
    """Wraps `function` in a `tf.function` that XLA compiles.

    TensorFlow never frees an XLA executable, so code that runs for each model should use
    `compile_once`, and take weights and hyperparameters as arguments.
    """
    return traced(function, jit_compile=True)


def compile_once(function: Callable[..., Any], jit_compile: bool = True) -> Callable[..., Any]:
    """Decorates a module-level function, so that a process compiles it once per signature.

    The signature is the shapes of the tensors and variables among the (nested) arguments, and the
    values of all other arguments, which must be hashable and should own no large weights.
    Without `jit_compile`, the function is only traced once.
    """

    def trace(*arguments: Any) -> Any:
        result = function(*arguments)
        forget_watched_variables()
        return result

    # TensorFlow would warn of retracing if one `tf.function` served every signature.
    get_compiled = functools.lru_cache(64)(lambda _: traced(trace, jit_compile=jit_compile))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        leaves = tf.nest.flatten(arguments)
        signature = tuple(str(x.shape) if tf.is_tensor(x) else x for x in leaves)
        return get_compiled(signature)(*arguments)

    return call
