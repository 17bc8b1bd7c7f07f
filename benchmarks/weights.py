"""Measures the gain from --weight_column when low weights mark noise. Fills docs/data.md.

python benchmarks/weights.py
"""

import statistics

import numpy as np
import pandas as pd
from common import format_table, publish_table

import tfkge
from tfkge.data.facts import isin_rows

SEED_COUNT = 3
TRUE_WEIGHT_RANGE, FALSE_WEIGHT_RANGE = (0.3, 1.0), (0.01, 0.4)


def build_noisy_splits(graph: tfkge.Graph) -> dict[str, pd.DataFrame]:
    """Adds a corruption of each training triple, with another tail of the same relation."""
    rng, corruptions = np.random.default_rng(0), graph.train.copy()
    for relation in range(len(graph.relations)):
        rows = corruptions[:, 1] == relation
        corruptions[rows, 2] = rng.permutation(corruptions[rows, 2])
    corruptions = np.unique(corruptions[~isin_rows(corruptions, graph.all_triples())], axis=0)
    entities, relations = np.array(graph.entities.labels), np.array(graph.relations.labels)

    def build_frame(triples: np.ndarray, weight_range: tuple[float, float]) -> pd.DataFrame:
        h, r, t = triples.T
        columns = {"head": entities[h], "relation": relations[r], "tail": entities[t]}
        return pd.DataFrame(columns | {"confidence": rng.uniform(*weight_range, len(triples))})

    train = pd.concat(
        [build_frame(graph.train, TRUE_WEIGHT_RANGE), build_frame(corruptions, FALSE_WEIGHT_RANGE)]
    )
    return {
        "train": train,
        "valid": build_frame(graph.valid, (1, 1)),
        "test": build_frame(graph.test, (1, 1)),
    }


def format_mean_and_std(values: list[float]) -> str:
    return f"{statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f}"


def main() -> None:
    splits, rows = build_noisy_splits(tfkge.load_graph("geo")), []
    for title, column in [("Ignored", None), ("`--weight_column=confidence`", "confidence")]:
        graph = tfkge.load_graph(splits, weight_column=column)
        results = [
            tfkge.fit(graph, seed=seed, progress=False).metrics for seed in range(SEED_COUNT)
        ]
        embedding_mrr = [metrics["embedding"]["test"]["mrr"] for metrics in results]
        rows.append(
            [
                title,
                format_mean_and_std(embedding_mrr),
                format_mean_and_std([metrics["test"]["mrr"] for metrics in results]),
            ]
        )
    publish_table(
        "data.md",
        "weights",
        format_table(["Weights", "Embedding alone", "With evidence"], rows),
    )


if __name__ == "__main__":
    main()
