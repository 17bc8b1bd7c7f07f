"""Turns the TFLite converter's output into a `Template`."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfkge.serving.tflite import old_runtimes
from tfkge.serving.tflite.old_runtimes import OPERATORS, TYPES, ensure_opcode, get_builtin_code
from tfkge.serving.tflite.runtime import Template

_FIXED_RANK_COUNT = 10  # the length of `ranks` in a runtime that cannot resize an input


def build_template(
    graph: schema.ModelT, inputs: Mapping[str, str], arrays: Mapping[str, np.ndarray]
) -> Template:
    """Turns the graph's `inputs`, which map to names of `arrays`, into bindable constants."""
    buffers: dict[str, int] = {}
    length_fields: dict[str, list[tuple[int, int, int]]] = {}  # (subgraph, tensor, axis)
    for signature in graph.signatureDefs:
        subgraph = graph.subgraphs[signature.subgraphIndex]
        stored = {}
        for entry in [e for e in signature.inputs if e.name.decode() in inputs]:
            signature.inputs.remove(entry)
            stored[entry.tensorIndex] = inputs[entry.name.decode()]
        subgraph.inputs = [index for index in subgraph.inputs if index not in stored]
        _remove_table_casts(graph, subgraph, stored)
        renumbered = _prune_subgraph(subgraph, signature)
        if signature.signatureKey.startswith((b"suggest", b"top_k")):
            old_runtimes.replace_broadcast_subtractions(graph, subgraph)
        old_runtimes.prevent_view_overwrites(graph, subgraph)
        for index, name in ((renumbered[i], name) for i, name in stored.items() if i in renumbered):
            if name not in buffers:
                buffers[name] = len(graph.buffers)
                graph.buffers.append(schema.BufferT())
            tensor = subgraph.tensors[index]
            tensor.buffer, tensor.shapeSignature = buffers[name], None
            for i in (index, *_find_dequantized_tensors(subgraph, index, name)):
                length_fields.setdefault(name, []).append((signature.subgraphIndex, i, 0))
        if signature.signatureKey == b"score_all":
            subgraph.tensors[subgraph.outputs[0]].shapeSignature = None
            length_fields["vectors"].append((signature.subgraphIndex, subgraph.outputs[0], 1))
        if signature.signatureKey.startswith(b"suggest"):
            _fix_dynamic_axes(subgraph)
    for buffer_index in buffers.values():  # non-default values, so that each field is packed
        buffer = graph.buffers[buffer_index]
        buffer.data, buffer.offset, buffer.size = np.zeros(1, np.uint8), 1, 1
    old_runtimes.set_min_runtime_version(graph)
    buffer_indices = _deduplicate_buffers(graph)
    _deduplicate_tables(graph)
    builder = _DeduplicatingBuilder(graph)
    builder.Finish(graph.Pack(builder), file_identifier=b"TFL3")
    packed = bytes(builder.Output())
    model = schema.Model.GetRootAs(packed)
    slots = {
        name: _locate_fields(model, buffer_indices[buffer_index], length_fields[name])
        | {"dtype": arrays[name].dtype.name, "row_shape": [*arrays[name].shape[1:]]}
        for name, buffer_index in buffers.items()
    }
    return Template(packed, slots)


def _remove_table_casts(
    graph: schema.ModelT, subgraph: schema.SubGraphT, stored: dict[int, str]
) -> None:
    """Makes operators read an int8 or float16 table directly, where the converter casts it."""
    producers = {index: op for op in subgraph.operators for index in op.outputs}

    def has_code(operator: schema.OperatorT | None, builtin_code: int) -> bool:
        return operator is not None and get_builtin_code(graph, operator) == builtin_code

    def get_type(index: int) -> int:
        return subgraph.tensors[index].type

    def clone_tensor(index: int, **changes: Any) -> int:
        subgraph.tensors.append(copy.copy(subgraph.tensors[index]))
        vars(subgraph.tensors[-1]).update(changes)
        stored[len(subgraph.tensors) - 1] = stored[index]
        return len(subgraph.tensors) - 1

    for operator in subgraph.operators:
        if has_code(operator, OPERATORS.FULLY_CONNECTED):
            cast = producers.get(operator.inputs[1])
            source = cast.inputs[0] if cast and has_code(cast, OPERATORS.CAST) else None
            if source in stored and get_type(source) == TYPES.INT8:
                unit = schema.QuantizationParametersT()
                unit.scale, unit.zeroPoint = [1.0], [0]
                operator.inputs = [operator.inputs[0], clone_tensor(source, quantization=unit), -1]
                operator.opcodeIndex = ensure_opcode(graph, OPERATORS.FULLY_CONNECTED, 9)
        elif has_code(operator, OPERATORS.CAST) and get_type(operator.inputs[0]) == TYPES.FLOAT16:
            # LiteRT dequantizes a constant once, where it would cast it for every query.
            operator.opcodeIndex = ensure_opcode(graph, OPERATORS.DEQUANTIZE, 3)
            operator.builtinOptionsType, operator.builtinOptions = 0, None
            if (source := producers[operator.inputs[0]].inputs[0]) in stored:
                operator.inputs = [clone_tensor(source, type=TYPES.FLOAT16)]


def _find_dequantized_tensors(subgraph: schema.SubGraphT, index: int, name: str) -> list[int]:
    """Lists a float16 array's float32 tensors, which XNNPACK treats as fixed-size constants."""
    if subgraph.tensors[index].type != TYPES.FLOAT16:
        return []
    outputs = [operator.outputs[0] for operator in subgraph.operators if index in operator.inputs]
    for tensor in (subgraph.tensors[i] for i in outputs):
        tensor.name, tensor.shapeSignature = name, None  # a name, so that no other shares its shape
    return outputs


def _prune_subgraph(subgraph: schema.SubGraphT, signature: schema.SignatureDefT) -> dict:
    """Drops the operators and tensors that no output needs. Returns each tensor's new index."""
    needed, operators = {*subgraph.outputs}, []
    for operator in reversed(subgraph.operators):
        if needed & {*operator.outputs}:
            needed |= {*operator.inputs, *operator.outputs}
            operators.append(operator)
    kept = sorted(needed - {-1} | {*subgraph.inputs})
    new = {old: index for index, old in enumerate(kept)} | {-1: -1}
    subgraph.tensors, subgraph.operators = [subgraph.tensors[i] for i in kept], operators[::-1]
    for part in (subgraph, *operators):
        part.inputs, part.outputs = [new[i] for i in part.inputs], [new[i] for i in part.outputs]
    for entry in (*signature.inputs, *signature.outputs):
        entry.tensorIndex = new[entry.tensorIndex]
    endpoints = {*subgraph.inputs, *subgraph.outputs}
    for index, tensor in enumerate(subgraph.tensors):
        if index not in endpoints:  # the converter's names are long, and nothing reads them
            tensor.name = None
        if tensor.quantization and tensor.quantization.scale is None:
            tensor.quantization = None
    return new


def _fix_dynamic_axes(subgraph: schema.SubGraphT) -> None:
    """Gives `ranks`, and the outputs that follow it, the fixed length that a browser needs."""
    for tensor in (subgraph.tensors[i] for i in (*subgraph.inputs, *subgraph.outputs)):
        if tensor.shapeSignature is not None:
            tensor.shape = [_FIXED_RANK_COUNT if x < 0 else x for x in tensor.shapeSignature]
            tensor.shapeSignature = None


def _deduplicate_buffers(graph: schema.ModelT) -> dict[int, int]:
    """Deduplicates equal buffers, and drops unused ones. Returns each new index."""
    kept, by_content, new = [graph.buffers[0]], {b"": 0}, {}
    for owner in (*(t for subgraph in graph.subgraphs for t in subgraph.tensors), *graph.metadata):
        buffer = graph.buffers[owner.buffer]
        content = b"" if buffer.data is None else bytes(buffer.data)
        key: Any = owner.buffer if buffer.size else content
        if key not in by_content:
            by_content[key] = len(kept)
            kept.append(buffer)
        new[owner.buffer] = by_content[key]
        owner.buffer = by_content[key]
    graph.buffers = kept
    return new


class _DeduplicatingBuilder(flatbuffers.Builder):
    """Packs operators' equal lists of inputs or outputs once."""

    def __init__(self, graph: schema.ModelT) -> None:
        super().__init__()
        as_array = functools.cache(lambda *indices: np.array(indices, "<i4"))
        self._offsets: dict[int, int] = {}
        for x in (operator for subgraph in graph.subgraphs for operator in subgraph.operators):
            x.inputs, x.outputs = as_array(*x.inputs), as_array(*x.outputs)
            self._offsets |= {id(x.inputs): 0, id(x.outputs): 0}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if id(x) not in self._offsets:  # such as a shape, which `Template` may change
            return super().CreateNumpyVector(x)
        self._offsets[id(x)] = self._offsets[id(x)] or super().CreateNumpyVector(x)
        return self._offsets[id(x)]


def _deduplicate_tables(graph: schema.ModelT) -> None:
    """Packs equal tensors, options and operators once, which more than halves the graph."""
    offsets: dict[tuple, int] = {}

    def make_key(value: Any) -> Any:
        if isinstance(value, np.ndarray | list):
            return tuple(value)
        if not hasattr(value, "Pack"):
            return value
        return type(value), *(make_key(x) for name, x in vars(value).items() if name != "Pack")

    def pack_once(table: Any, key: tuple, builder: flatbuffers.Builder) -> int:
        if key not in offsets:
            offsets[key] = type(table).Pack(table, builder)
        return offsets[key]

    for subgraph in graph.subgraphs:
        options = (x.builtinOptions for x in subgraph.operators if x.builtinOptions)
        for table in (*subgraph.tensors, *subgraph.operators, *options):
            table.Pack = functools.partial(pack_once, table, make_key(table))


def _locate_fields(
    model: schema.Model, buffer: int, length_fields: list[tuple[int, int, int]]
) -> dict:
    """Returns the byte offsets in `model` of the fields that `Template.serialize` writes."""
    table = model.Buffers(buffer)._tab
    tensors = [
        (model.Subgraphs(graph).Tensors(index)._tab, axis) for graph, index, axis in length_fields
    ]
    fields = {"data": 4, "offset": 6, "size": 8}  # their offsets in the vtable
    return {name: table.Pos + table.Offset(field) for name, field in fields.items()} | {
        "data_field": table.Pos - table.Get(flatbuffers.number_types.SOffsetTFlags, table.Pos) + 4,
        "lengths": [tensor.Vector(tensor.Offset(4)) + 4 * axis for tensor, axis in tensors],
    }
