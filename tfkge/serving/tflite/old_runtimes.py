"""Rewrites of a TFLite graph that keep it correct and fast on old mobile runtimes."""

import collections
import copy
import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

OPERATORS, TYPES = schema.BuiltinOperator, schema.TensorType

_VIEWS = {OPERATORS.RESHAPE, OPERATORS.EXPAND_DIMS, OPERATORS.SQUEEZE, OPERATORS.BITCAST}
_IN_PLACE = {OPERATORS.ADD, OPERATORS.SUB, OPERATORS.MUL, OPERATORS.DIV, OPERATORS.SOFTMAX}
_MIN_RUNTIME_VERSION = {False: "2.12.0", True: "2.14.0"}  # by whether the graph has a BITCAST
_MIN_LARGE_TENSOR_SIZE = 2048


def get_builtin_code(graph: schema.ModelT, operator: schema.OperatorT) -> int:
    return graph.operatorCodes[operator.opcodeIndex].builtinCode


def ensure_opcode(graph: schema.ModelT, builtin_code: int, version: int = 1) -> int:
    """Returns the operator code's index in the graph, after appending it if it is absent."""
    code = schema.OperatorCodeT()
    code.builtinCode, code.deprecatedBuiltinCode, code.version = builtin_code, builtin_code, version
    for index, other in enumerate(graph.operatorCodes):
        if vars(other) == vars(code):
            return index
    graph.operatorCodes.append(code)
    return len(graph.operatorCodes) - 1


def prevent_view_overwrites(graph: schema.ModelT, subgraph: schema.SubGraphT) -> None:
    """Adds a second reader to each view of a tensor that is still live.

    Arithmetic may overwrite an input that has no other reader. Runtimes such as 2.14 and 2.17 do
    so even if that input is a reshaped view of a tensor which has.
    """
    readers = collections.Counter(index for op in subgraph.operators for index in op.inputs)
    readers.update(subgraph.outputs)
    live_views, operators = set(), []
    for operator in subgraph.operators:
        builtin_code, first = get_builtin_code(graph, operator), operator.inputs[0]
        if builtin_code in _VIEWS and (readers[first] > 1 or first in live_views):
            live_views.add(operator.outputs[0])
        operators.append(operator)
        for index in operator.inputs if builtin_code in _IN_PLACE else ():
            if index in live_views and readers[index] == 1:
                shape = schema.TensorT()
                shape.type, shape.shape = TYPES.INT32, [len(subgraph.tensors[index].shape)]
                reader = _make_unary(graph, subgraph, OPERATORS.SHAPE, index, shape)
                operators.append(reader)
                reader.builtinOptionsType = schema.BuiltinOptions.ShapeOptions
                reader.builtinOptions = schema.ShapeOptionsT()
                reader.builtinOptions.outType = TYPES.INT32
    subgraph.operators = operators


def replace_broadcast_subtractions(graph: schema.ModelT, subgraph: schema.SubGraphT) -> None:
    """Rewrites large broadcast subtractions as NEG and ADD, which 2.14 runs much faster."""

    def get_shape(tensor: schema.TensorT) -> list[int]:
        return [*(tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature)]

    operators = []
    for operator in subgraph.operators:
        if get_builtin_code(graph, operator) == OPERATORS.SUB:
            left, right = operator.inputs
            subtrahend, result = subgraph.tensors[right], subgraph.tensors[operator.outputs[0]]
            shape = get_shape(result)
            is_large = shape[-1:] == [-1] or math.prod(result.shape) >= _MIN_LARGE_TENSOR_SIZE
            if result.type == TYPES.FLOAT32 and is_large and get_shape(subtrahend) != shape:
                negative = copy.copy(subtrahend)
                negative.buffer, negative.name = 0, None
                operators.append(_make_unary(graph, subgraph, OPERATORS.NEG, right, negative))
                operator.inputs = [left, operators[-1].outputs[0]]
                activation = operator.builtinOptions.fusedActivationFunction
                operator.opcodeIndex = ensure_opcode(graph, OPERATORS.ADD)
                operator.builtinOptionsType = schema.BuiltinOptions.AddOptions
                operator.builtinOptions = schema.AddOptionsT()
                operator.builtinOptions.fusedActivationFunction = activation
        operators.append(operator)
    subgraph.operators = operators


def set_min_runtime_version(graph: schema.ModelT) -> None:
    """Raises the converter's `min_runtime_version` to the oldest that runs the edited graph."""
    used = {get_builtin_code(graph, operator) for x in graph.subgraphs for operator in x.operators}
    entry = next(entry for entry in graph.metadata if entry.name == b"min_runtime_version")
    versions = [bytes(graph.buffers[entry.buffer].data).decode().rstrip("\0") or "0"]
    versions.append(_MIN_RUNTIME_VERSION[OPERATORS.BITCAST in used])
    newest = max(versions, key=lambda version: [*map(int, version.split("."))])
    graph.buffers[entry.buffer].data = np.frombuffer(newest.encode().ljust(16, b"\0"), np.uint8)


def _make_unary(
    graph: schema.ModelT, subgraph: schema.SubGraphT, code: int, index: int, result: schema.TensorT
) -> schema.OperatorT:
    subgraph.tensors.append(result)
    operator = schema.OperatorT()
    operator.opcodeIndex = ensure_opcode(graph, code)
    operator.inputs, operator.outputs = [index], [len(subgraph.tensors) - 1]
    return operator
