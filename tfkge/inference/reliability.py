"""Checks probabilities by a direct count: how many of a sample of suggestions were held out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfkge.data import Graph
from tfkge.data.facts import FactIndex, add_reciprocals
from tfkge.data.splitting import find_censored_triples
from tfkge.evaluation.protocol import compute_reranking_limit
from tfkge.inference.pipeline import Pipeline
from tfkge.reranking.query_sampling import get_label_frequency, sample_queries
from tfkge.storage.run_model import RunModel
from tfkge.utils.tables import Table

_BIN_EDGES = [0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0]
_QUERY_COUNT, _TOP_K = 1500, 10


def count_reliability(
    model: RunModel, graph: Graph, splits: Sequence[str]
) -> tuple[list[dict[str, Any]], Table]:
    """Counts the suggestions that are in `splits`, by bin of probability.

    The queries are sampled without regard to their held-out answers, so no count is weighted.

    Args:
        model: a calibrated held-out model.
        graph: its graph.
        splits: "valid", and "test" if it may be read.

    Returns:
        For each bin its `low` and `high` edge, `count`, `true_count`, and the fraction of true
        ones that the probabilities predict, `stated`. Then the counted suggestions.
    """
    shape, known = (len(graph.entities), len(graph.relations)), model.known_index
    assert known
    relations = np.unique(add_reciprocals(graph.valid, shape[1])[:, 1])
    size = min(_QUERY_COUNT, compute_reranking_limit(graph, "valid") // 2)
    rules = model.evidence.rules if model.evidence else None
    queries = sample_queries(known, rules, relations, shape, size, seed=1)[0]
    pipeline = Pipeline(model)
    top = pipeline.select_top_k(queries, _TOP_K, known)
    probabilities = pipeline.compute_list_probabilities(queries, top)
    assert probabilities is not None
    triples = np.column_stack([queries[top.query], top.answer])
    censored = FactIndex.from_triples(find_censored_triples(graph), shape[1])
    is_counted = (probabilities >= _BIN_EDGES[0]) & ~censored.contains(triples)
    triples, probabilities = triples[is_counted], probabilities[is_counted]

    facts = np.concatenate([graph.split(split) for split in splits])
    is_true = FactIndex.from_triples(facts, shape[1]).contains(triples)
    counted_fraction = len(facts) / len(graph.valid) * get_label_frequency(graph)
    bins = np.digitize(probabilities, _BIN_EDGES[1:-1])
    rows = [
        {
            "low": _BIN_EDGES[index],
            "high": _BIN_EDGES[index + 1],
            "count": int(np.sum(bins == index)),
            "true_count": int(is_true[bins == index].sum()),
            "stated": min(1.0, float(probabilities[bins == index].mean() * counted_fraction)),
        }
        for index in np.unique(bins)
    ]
    columns = {
        "entity": [graph.entities.labels[x] for x in triples[:, 0]],
        "relation": [graph.relations.labels[x] for x in triples[:, 1] % shape[1]],
        "asked": ["head" if x >= shape[1] else "tail" for x in triples[:, 1]],
        "answer": [graph.entities.labels[x] for x in triples[:, 2]],
    }
    return rows, Table(columns | {"probability": probabilities, "held_out": is_true})
