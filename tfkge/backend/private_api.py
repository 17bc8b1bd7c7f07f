"""Every use of TensorFlow's private API. There are no fallbacks, and each use has a test."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from tfkge.backend.imports import tf


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Applies `tf.custom_gradient` for gradient tapes only, without its memory leak.

    TensorFlow keeps each traced call in a global registry, and with it the graph and its
    variables. A tape has its own record, so the entry is deleted.
    """
    from tensorflow.python.framework.ops import _gradient_registry

    decorated = tf.custom_gradient(function)

    @functools.wraps(function)
    def call(*tensors: tf.Tensor) -> tf.Tensor:
        result = decorated(*tensors)
        if not tf.executing_eagerly():
            del _gradient_registry._registry[result.op.get_attr("_gradient_op_type").decode()]
        return result

    return call


def forget_watched_variables() -> None:
    """Lets the function that is being traced outlive the variables that it was traced with.

    Its graph weakly references each variable argument that a loop uses, and another graph cannot
    call it once one of them is deleted.
    """
    tf.compat.v1.get_default_graph()._watched_variables.clear()


def optimization_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """Returns `tensor`, which XLA must materialise instead of fusing it into its consumers."""
    from tensorflow.compiler.tf2xla.python import xla

    return xla.optimization_barrier(tensor)[0]


@contextlib.contextmanager
def disable_xla_parallelism() -> Iterator[None]:
    """Disables XLA's intra-op parallelism, for workers that already use every core.

    A parallelised gather is not vectorised, which slows a step by up to a quarter. Results are
    the same. XLA parses `XLA_FLAGS` once, so this has an effect only before the first compilation.
    """
    user_flags = os.environ.get("XLA_FLAGS", "")
    if not user_flags or user_flags.lstrip().startswith("--"):  # otherwise it is a file's path
        os.environ["XLA_FLAGS"] = (
            f"--xla_disable_hlo_passes=cpu-parallel-task-assigner {user_flags}"
        )
    try:
        yield
    finally:
        os.environ["XLA_FLAGS"] = user_flags


def parse_saved_model(serialized: bytes) -> Any:
    """Parses the bytes of a `saved_model.pb` into its protocol buffer, without loading it."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    return SavedModel.FromString(serialized)
