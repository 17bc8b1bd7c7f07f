"""TFLite conversion without the redundant work of the public API. This uses private API."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfkge.backend.imports import tf

_TAGS = {tf.saved_model.SERVING}


def share_equal_constants() -> None:
    """Makes the function that is being traced create each distinct constant once.

    Every Python number otherwise becomes an operation of its own, which is a third of them all.
    """
    graph, constants = tf.compat.v1.get_default_graph(), dict[bytes, tf.Operation]()
    create_op = graph._create_op_internal

    def create_shared_op(op_type: str, *arguments: Any, **options: Any) -> tf.Operation:
        if op_type != "Const":
            return create_op(op_type, *arguments, **options)
        if (key := options["attrs"]["value"].SerializeToString()) not in constants:
            constants[key] = create_op(op_type, *arguments, **options)
        return constants[key]

    graph._create_op_internal = create_shared_op


def serialize_signatures(functions: Mapping[str, Any]) -> bytes:
    """Serializes functions of keyword-only tensors, with no variables, as a `saved_model.pb`.

    `tf.saved_model.save` would trace a wrapper for each, and copy every graph several times.
    """
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved = SavedModel(saved_model_schema_version=1)
    meta_graph = saved.meta_graphs.add()
    meta_graph.meta_info_def.tags.extend(_TAGS)
    with tf.Graph().as_default() as graph:
        for name, function in functions.items():
            inputs = {
                key: tf.raw_ops.Placeholder(dtype=x.dtype, shape=x.shape, name=f"{name}_{key}")
                for key, x in sorted(function.structured_input_signature[1].items())
            }
            function.add_to_graph(graph)
            results = tf.raw_ops.StatefulPartitionedCall(
                args=[*inputs.values(), *(x.numpy() for x in function.captured_inputs)],
                Tout=[x.dtype for x in function.outputs],
                f=function.name.decode(),
            )
            for result, traced in zip(results, function.outputs, strict=True):
                result.set_shape(traced.shape)
            outputs = dict(zip(sorted(function.structured_outputs), results, strict=True))
            signature = meta_graph.signature_def[name]
            for entries, tensors in [(signature.inputs, inputs), (signature.outputs, outputs)]:
                for key, tensor in tensors.items():
                    entry = entries[key]
                    entry.name, entry.dtype = tensor.name, tensor.dtype.as_datatype_enum
                    entry.tensor_shape.CopyFrom(tensor.shape.as_proto())
    meta_graph.graph_def.CopyFrom(graph.as_graph_def(add_shapes=True))
    return saved.SerializeToString()


def convert_saved_model(directory: Path, signatures: list[str]) -> bytes:
    """Converts the SavedModel in `directory` to a flatbuffer, with the default settings.

    `TFLiteConverter` would first load it twice in Python, and then deduplicate buffers slowly.
    """
    from tensorflow.lite.python.lite import TFLiteSavedModelConverterV2

    converter = TFLiteSavedModelConverterV2(str(directory), _TAGS, signatures)
    converter._optimize_tflite_model = lambda flatbuffer, *_, **__: flatbuffer
    return converter._convert_from_saved_model(tf.compat.v1.GraphDef())
