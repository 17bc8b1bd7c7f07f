"""Converts signatures to a TFLite `Template`.

TensorFlow's converter never sees a weight. It would fold each cast into a float copy of the table,
store a table again for each use, and stop at 2 GB. So the arrays pass through it as inputs, and
become constants afterwards, in buffers that all signatures share.

Stages that several signatures share are converted once and spliced into each, which saves about
40% of the time to export with facts.
"""

import collections
import contextlib
import functools
import gc
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfkge.backend import tf, traced
from tfkge.backend.conversion import (
    convert_saved_model,
    serialize_signatures,
    share_equal_constants,
)
from tfkge.serving.arrays import list_signatures
from tfkge.serving.inference_graph import Formulas, InferenceGraph, Tensors
from tfkge.serving.signatures import Outputs, get_signature
from tfkge.serving.stages import get_shared_stages
from tfkge.serving.tensorflow_program import make_array_specs
from tfkge.serving.tflite.flatbuffer_edits import build_template
from tfkge.serving.tflite.runtime import Template
from tfkge.serving.tflite.splicing import splice_stages
from tfkge.utils.errors import ParameterError
from tfkge.utils.files import translate_write_errors
from tfkge.utils.quiet import suppress_native_output

_CACHE_SIZE = 64
_template_cache: collections.OrderedDict[tuple, Template] = collections.OrderedDict()


class UnsupportedOperationError(ParameterError):
    """A user's model has an operation that is not a TFLite builtin."""


def write_model(path: Path, formulas: Formulas, arrays: Mapping[str, np.ndarray]) -> Template:
    """Writes a TFLite model with every signature to `path`, and returns its template."""
    if arrays["vectors"].dtype == np.int8:  # lets the graph undo the runtime's rounding of queries
        arrays = {**arrays, "identity": np.eye(formulas.model.dim, dtype=np.int8)}
    template = convert_to_template(formulas, arrays, list_signatures(arrays, on_device=True))
    with path.open("wb") as file:
        file.writelines(template.serialize(arrays))
    return template


def convert_to_template(
    formulas: Formulas, arrays: Mapping[str, np.ndarray], signatures: Sequence[str]
) -> Template:
    """Converts `signatures` for arrays of these dtypes and widths. Recent results are cached."""
    model, specs = formulas.model, make_array_specs(arrays)
    architecture = model.architecture, vars(formulas) | {"model": None}
    key = type(model.scorer), repr([architecture, specs, signatures])
    if key not in _template_cache:
        # Numbered, because not every name of a weight is a valid name of an input.
        inputs = {f"stored_{index}": name for index, name in enumerate(arrays)}
        with _pause_garbage_collection():
            functions = _SplicingTracer(formulas, specs, inputs).trace_functions(signatures)
            flatbuffer = _run_converter(functions, model.scorer.model_name)
            graph = schema.ModelT.InitFromPackedBuf(flatbuffer)
            splice_stages(graph, [name for name in functions if name not in signatures])
            _template_cache[key] = build_template(graph, inputs, arrays)
        if len(_template_cache) > _CACHE_SIZE:
            _template_cache.popitem(last=False)
    return _template_cache[key]


class _SplicingTracer:
    """Traces each shared stage as a signature, and each signature with placeholders for stages.

    A placeholder adds the stage's inputs to the signature's outputs, and its outputs to the inputs.
    """

    def __init__(
        self, formulas: Formulas, specs: Mapping[str, tf.TensorSpec], inputs: Mapping[str, str]
    ) -> None:
        self._formulas, self._inputs = formulas, inputs
        # Old runtimes cannot gather float16, so those arrays pass as int16 and are bitcast.
        self._array_specs = {
            key: tf.TensorSpec(spec.shape, tf.int16 if spec.dtype == tf.float16 else spec.dtype)
            for key, spec in zip(inputs, specs.values(), strict=True)
        }
        self._stage_results: dict[str, Any] = {}  # nested as each stage returns them

    def trace_functions(self, signatures: Sequence[str]) -> dict[str, Any]:
        stages = get_shared_stages(self._inputs.values()) if "top_k" in signatures else {}
        functions = {name: self._trace_stage(name, *stage) for name, stage in stages.items()}
        result_specs = {
            key: tf.TensorSpec.from_tensor(tensor)
            for function in functions.values()
            for key, tensor in function.structured_outputs.items()
        }
        for name in signatures:
            function, specs = get_signature(name, self._formulas.schema)
            call = functools.partial(self._call_with_placeholders, function)
            functions[name] = self._trace(call, specs, result_specs)
        return functions

    def _trace_stage(self, name: str, stage: Callable, specs: tuple) -> Any:
        def call_stage(tensors: Tensors, inputs: Outputs, _: Outputs) -> Outputs:
            model = InferenceGraph(self._formulas, tensors)
            self._stage_results[name] = stage(model, *inputs.values())
            return _flatten_with_keys(f"{name}_result", self._stage_results[name])

        return self._trace(call_stage, _flatten_with_keys(f"{name}_input", specs), {})

    def _call_with_placeholders(
        self, function: Callable[..., Outputs], tensors: Tensors, inputs: Outputs, results: Outputs
    ) -> Outputs:
        stage_inputs: Outputs = {}

        def call_placeholder(name: str, *arguments: tf.Tensor) -> Any:
            assert f"{name}_input_0" not in stage_inputs, "a signature calls each stage once"
            stage_inputs.update(_flatten_with_keys(f"{name}_input", arguments))
            keys = _flatten_with_keys(f"{name}_result", structure := self._stage_results[name])
            return tf.nest.pack_sequence_as(structure, [results[key] for key in keys])

        stages = {name: functools.partial(call_placeholder, name) for name in self._stage_results}
        return function(InferenceGraph(self._formulas, tensors, stages), **inputs) | stage_inputs

    def _trace(self, function: Callable[..., Outputs], inputs: Mapping, results: Mapping) -> Any:
        def call_flat(**flat: tf.Tensor) -> Outputs:
            share_equal_constants()
            tensors = {array: flat[key] for key, array in self._inputs.items()}
            return function(tensors, *({key: flat[key] for key in x} for x in (inputs, results)))

        specs = {**self._array_specs, **inputs, **results}
        return traced(call_flat).get_concrete_function(
            **{key: tf.TensorSpec.from_spec(spec, key) for key, spec in specs.items()}
        )


def _flatten_with_keys(prefix: str, nested: Any) -> dict[str, Any]:
    return {f"{prefix}_{index}": leaf for index, leaf in enumerate(tf.nest.flatten(nested))}


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disables the cyclic collector: tracing allocates many objects that all stay reachable."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _run_converter(functions: Mapping[str, Any], model_name: str) -> bytes:
    with tempfile.TemporaryDirectory() as directory, suppress_native_output():
        with translate_write_errors(Path(directory)):
            Path(directory, "saved_model.pb").write_bytes(serialize_signatures(functions))
        try:
            return convert_saved_model(Path(directory), list(functions))
        except Exception as error:  # the converter's own class is not public
            missing = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
            if not missing:
                raise
            raise UnsupportedOperationError(
                "{} uses {}, which TFLite does not have built in. Write the model without, or use "
                "{format=saved_model}.",
                model_name,
                ", ".join(missing),
            ) from None
