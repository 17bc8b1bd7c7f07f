"""Runs signatures in TensorFlow, for a model that has no TFLite form."""

import copy
import functools
import threading
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfkge.backend import tf, traced
from tfkge.serving.inference_graph import Formulas, InferenceGraph
from tfkge.serving.program import convert_inputs
from tfkge.serving.signatures import Outputs, get_signature
from tfkge.serving.stages import get_shared_stages


def make_array_specs(arrays: Mapping[str, np.ndarray]) -> dict[str, tf.TensorSpec]:
    """Makes specs with a dynamic row count, so that a model can gain entities and facts."""
    return {
        name: tf.TensorSpec([None if _has_dynamic_rows(name) else len(x), *x.shape[1:]], x.dtype)
        for name, x in arrays.items()
    }


def save_module(root: tf.Module, directory: Path, signatures: Mapping[str, Any]) -> None:
    """Writes a SavedModel. A failed write is an `OSError`, where TensorFlow has its own types."""
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        tf.saved_model.save(root, str(directory), signatures, options)
    except tf.errors.OpError as error:
        raise OSError(error.message.rpartition("; ")[2].partition(" [Op:")[0]) from error


def _has_dynamic_rows(name: str) -> bool:
    return not (name.startswith(("ranker", "judge", "identity")) or name.endswith("_step"))


class Tracer:
    """Traces signatures, and the stages that they share, once each and when first needed."""

    def __init__(self, formulas: Formulas, arrays: Mapping[str, np.ndarray]) -> None:
        self._formulas, self.specs = formulas, make_array_specs(arrays)
        self._stages = get_shared_stages(arrays)
        self._functions: dict[str, Callable] = {}
        self._lock = threading.RLock()

    def trace_signature(self, name: str) -> Callable[..., Outputs]:
        """Returns the signature as a function of the arrays and of its inputs."""
        function, inputs = get_signature(name, self._formulas.schema)
        return self._trace_once(name, function, **inputs)

    def _call_stage(self, name: str, arrays: Mapping[str, tf.Tensor], *inputs: tf.Tensor) -> Any:
        function, specs = self._stages[name]
        return self._trace_once(name, function, *specs)(arrays, *inputs)

    def _trace_once(
        self, name: str, function: Callable, *specs: Any, **named_specs: Any
    ) -> Callable:
        def call(arrays: Mapping[str, tf.Tensor], *inputs: tf.Tensor, **named: tf.Tensor) -> Any:
            stages = {x: functools.partial(self._call_stage, x, arrays) for x in self._stages}
            return function(InferenceGraph(self._formulas, arrays, stages), *inputs, **named)

        with self._lock:
            if name not in self._functions:
                self._functions[name] = traced(call).get_concrete_function(
                    self.specs, *specs, **named_specs
                )
            return self._functions[name]


class TensorFlowProgram:
    """A `Program` of concrete functions, on the CPU."""

    def __init__(
        self, formulas: Formulas, arrays: Mapping[str, np.ndarray], signatures: Collection[str]
    ) -> None:
        self.arrays, self.signatures = arrays, signatures
        self._tracer, self._tensors = Tracer(formulas, arrays), _copy_to_cpu(arrays)

    def call(self, signature: str, **inputs: Any) -> dict[str, np.ndarray]:
        with tf.device("CPU:0"):
            outputs = self._tracer.trace_signature(signature)(
                self._tensors, **convert_inputs(inputs)
            )
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    def with_arrays(self, changed: Mapping[str, np.ndarray]) -> "TensorFlowProgram":
        program = copy.copy(self)
        program.arrays = {**self.arrays, **changed}
        program._tensors = self._tensors | _copy_to_cpu(changed)
        return program


def _copy_to_cpu(arrays: Mapping[str, np.ndarray]) -> dict[str, tf.Tensor]:
    with tf.device("CPU:0"):
        return {name: tf.constant(array) for name, array in arrays.items()}
