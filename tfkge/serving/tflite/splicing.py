"""Copies a stage that was converted once into each TFLite signature that calls it."""

import copy
from collections.abc import Sequence

from ai_edge_litert import schema_py_generated as schema


def splice_stages(graph: schema.ModelT, stages: Sequence[str]) -> None:
    """Inlines the signatures named `stages` into the others, and removes them.

    A stage's inputs are the caller's inputs or outputs of the same names. Its outputs replace the
    caller's inputs of the same names.
    """
    signatures = {x.signatureKey.decode(): x for x in graph.signatureDefs}
    for name in stages:
        stage = signatures.pop(name)
        for signature in signatures.values():
            _inline_stage(graph, signature, stage)
    subgraphs = [graph.subgraphs[x.subgraphIndex] for x in signatures.values()]
    graph.signatureDefs, graph.subgraphs = [*signatures.values()], subgraphs
    for index, signature in enumerate(graph.signatureDefs):
        signature.subgraphIndex = index


def _inline_stage(
    graph: schema.ModelT, signature: schema.SignatureDefT, stage: schema.SignatureDefT
) -> None:
    caller, callee = (graph.subgraphs[x.subgraphIndex] for x in (signature, stage))
    # The stage's tensors go first, so that its operators are the same wherever they are copied.
    offset = len(callee.tensors)
    endpoints = {x.name: x.tensorIndex for x in (*signature.inputs, *signature.outputs)}
    stage_endpoints = {x.name for x in (*stage.inputs, *stage.outputs)}
    results = {x.name for x in stage.outputs}
    signature.inputs = [x for x in signature.inputs if x.name not in results]
    signature.outputs = [x for x in signature.outputs if x.name not in stage_endpoints]
    if stage_endpoints <= endpoints.keys():
        callee_indices = {x.tensorIndex: endpoints[x.name] + offset for x in stage.inputs}
        caller_indices = {index: index + offset for index in range(len(caller.tensors))}
        for x in stage.outputs:
            caller_indices[endpoints[x.name]] = callee_indices.get(x.tensorIndex, x.tensorIndex)
        caller.tensors = [*map(copy.copy, callee.tensors), *caller.tensors]
        operators = _remap_tensors(caller, caller_indices) + _remap_tensors(callee, callee_indices)
        caller.operators = _sort_topologically(operators)
        for entry in (*signature.inputs, *signature.outputs):
            entry.tensorIndex = caller_indices[entry.tensorIndex]
    caller.inputs = [x.tensorIndex for x in signature.inputs]
    caller.outputs = [x.tensorIndex for x in signature.outputs]


def _remap_tensors(subgraph: schema.SubGraphT, indices: dict[int, int]) -> list[schema.OperatorT]:
    copies = [copy.copy(operator) for operator in subgraph.operators]
    for operator in copies:
        operator.inputs = [indices.get(index, index) for index in map(int, operator.inputs)]
        operator.outputs = [indices.get(index, index) for index in map(int, operator.outputs)]
    return copies


def _sort_topologically(operators: list[schema.OperatorT]) -> list[schema.OperatorT]:
    """Sorts operators stably, so that each follows the producers of its inputs."""
    ordered, missing = [], {index for operator in operators for index in operator.outputs}
    while operators:
        deferred = []
        for operator in operators:
            if missing.isdisjoint(operator.inputs):
                ordered.append(operator)
                missing.difference_update(operator.outputs)
            else:
                deferred.append(operator)
        operators = deferred
    return ordered
