"""Tabulates the runs' reliability counts, and measures relation prediction on the test split.

python benchmarks/answers.py RUNS codex_s wn18rr fb15k237

It reads the runs GRAPH-default-0 of benchmarks/evidence.py, and fills a table of docs/evidence.md
and one of docs/updates.md.
"""

import sys
from pathlib import Path

import numpy as np
from common import GRAPH_TITLES, decode_triples, encode_triples, format_table, publish_table

import tfkge
from tfkge.data.facts import isin_rows
from tfkge.storage import Run
from tfkge.storage.run_directory import RELIABILITY
from tfkge.storage.run_model import RunModel

BIN_EDGES = [0.05, 0.1, 0.2, 0.4, 0.6, 0.8]
PAIR_COUNT = 500


def format_reliability(run: Run) -> list[str]:
    """Formats the stated and the counted share of true suggestions in the run's highest bins."""
    bins = {row["low"]: row for row in run.read_json(RELIABILITY)["bins"]}
    return [
        f"{x['stated']:.2f} / {x['true_count'] / x['count']:.2f} ({x['count']:,})" if x else "none"
        for x in map(bins.get, BIN_EDGES)
    ]


def measure_relation_accuracy(predictor: tfkge.Predictor, graph: tfkge.Graph) -> list[str]:
    """Formats Hits@1 of relation prediction, and of the most frequent relation as a baseline."""
    facts = np.random.default_rng(0).permutation(graph.test)[:PAIR_COUNT]
    held_out = np.concatenate([graph.valid, graph.test])
    predictions = predictor.predict_many(
        [(h, "?", t) for h, _, t in decode_triples(facts, graph)], top_k=1
    )
    facts[:, 1] = np.bincount(graph.train[:, 1]).argmax()
    return [
        f"{isin_rows(x, held_out).mean():.1%}" for x in (encode_triples(predictions, graph), facts)
    ]


if __name__ == "__main__":
    calibration_rows, relation_rows = [], []
    for name in sys.argv[2:]:
        run = Run.open(Path(sys.argv[1]) / f"{name}-default-0")
        arguments = tfkge.Predictor(RunModel(run, held_out=True)), run.graph
        calibration_rows.append([GRAPH_TITLES[name], *format_reliability(run)])
        relation_rows.append([GRAPH_TITLES[name], *measure_relation_accuracy(*arguments)])
    bin_titles = [
        f"{low} to {high}" for low, high in zip(BIN_EDGES, [*BIN_EDGES[1:], 1], strict=True)
    ]
    publish_table(
        "evidence.md",
        "probabilities",
        format_table(["Graph", *bin_titles], calibration_rows),
    )
    header = ["Graph", "First answer is right", "The commonest relation"]
    publish_table("updates.md", "relations", format_table(header, relation_rows))
