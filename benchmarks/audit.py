"""Measures an audit's precision on injected errors. Fills a table of docs/updates.md.

python benchmarks/audit.py codex_s
"""

import dataclasses
import sys
import time

import numpy as np
from common import GRAPH_TITLES, encode_triples, format_table, publish_table

import tfkge
from tfkge.data.facts import isin_rows

ERROR_FRACTION = 0.02


def sample_corruptions(graph: tfkge.Graph) -> np.ndarray:
    """Corrupts the head or tail of true triples with another entity from the relation's domain."""
    facts, rng = graph.all_triples(), np.random.default_rng(1)
    error_count = round(ERROR_FRACTION * len(facts))
    corruptions = facts[rng.choice(len(facts), 2 * error_count, replace=False)]
    columns = 2 * rng.integers(2, size=len(corruptions))
    for relation in np.unique(corruptions[:, 1]):
        for column in (0, 2):
            rows = np.flatnonzero((corruptions[:, 1] == relation) & (columns == column))
            domain = np.unique(facts[facts[:, 1] == relation, column])
            corruptions[rows, column] = rng.choice(domain, len(rows))
    return rng.permutation(np.unique(corruptions[~isin_rows(corruptions, facts)], axis=0))[
        :error_count
    ]


def measure_audit(dataset: str) -> list[object]:
    graph = tfkge.load_graph(dataset)
    corruptions = sample_corruptions(graph)
    graph = dataclasses.replace(graph, train=np.concatenate([graph.train, corruptions]))
    start = time.perf_counter()
    predictor = tfkge.fit(graph, test=False, progress=False)
    training_end = time.perf_counter()
    suspects = predictor.audit(top_k=len(corruptions), progress=False)
    audit_end = time.perf_counter()
    is_error = isin_rows(encode_triples(suspects, graph), corruptions)
    precisions = f"{is_error[:100].mean():.0%}", f"{is_error.mean():.0%}"
    return [
        GRAPH_TITLES.get(dataset, dataset),
        f"{len(corruptions):,}",
        *precisions,
        f"{(audit_end - training_end) / (training_end - start):.1f}",
    ]


if __name__ == "__main__":
    header = ["Graph", "Planted", "Of the first 100", "Of the most doubted 2%", "Time, in runs"]
    publish_table("updates.md", "audit", format_table(header, map(measure_audit, sys.argv[1:])))
