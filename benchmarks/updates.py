"""Compares a warm start after 5% growth with training from scratch.

python benchmarks/updates.py codex_s

It fills a table of docs/updates.md.
"""

import sys

import numpy as np
from common import GRAPH_TITLES, decode_triples, format_table, publish_table

import tfkge

GROWTH_FRACTION = 0.05


def subsample_graph(graph: tfkge.Graph) -> dict[str, list[list[str]]]:
    """Drops a random fraction of the training triples, and the entities that only they contain."""
    train = graph.train[np.random.default_rng(0).random(len(graph.train)) > GROWTH_FRACTION]
    valid = graph.valid[np.isin(graph.valid[:, ::2], train[:, ::2]).all(1)]
    return {"train": decode_triples(train, graph), "valid": decode_triples(valid, graph)}


def get_training_seconds(predictor: tfkge.Predictor) -> float:
    return sum(epoch["train_seconds"] for epoch in predictor.history)


def measure_warm_start(dataset: str) -> list[object]:
    graph, settings = tfkge.load_graph(dataset), {"progress": False}
    source = tfkge.fit(subsample_graph(graph), test_fraction=0, **settings)
    warm = tfkge.fit(graph, warm_start=source.run.path, **settings)
    initial = tfkge.fit(graph, warm_start=source.run.path, epochs=0, **settings)
    fresh = tfkge.fit(graph, **settings)
    scores = [f"{x.metrics['test']['mrr']:.3f}" for x in (initial, warm, fresh)]
    return [
        GRAPH_TITLES[dataset],
        *scores,
        f"{get_training_seconds(warm) / get_training_seconds(fresh):.0%}",
    ]


if __name__ == "__main__":
    header = ["Graph", "Before training", "Warm start", "Fresh run", "Its share of the time"]
    publish_table("updates.md", "warm", format_table(header, map(measure_warm_start, sys.argv[1:])))
