"""The formulas of the ranking metrics and of triple classification."""

from collections.abc import Callable

import numpy as np

from tfkge.data import Graph
from tfkge.data.facts import find_unique_rows
from tfkge.reranking.platt_scaling import fit_platt_scaling

Metrics = dict[str, float]

CUTOFF = 10  # of nDCG and recall


def summarize_ranks(ranks: np.ndarray) -> Metrics:
    """Computes the metrics that are means over `[n]` filtered ranks."""
    return {
        "mrr": float(np.mean(1 / ranks)),
        "mr": float(np.mean(ranks)),
        **{f"hits@{k}": float(np.mean(ranks <= k)) for k in (1, 3, 10)},
        "queries": len(ranks),
    }


def compute_metrics(queries: np.ndarray, ranks: np.ndarray, leak_ids: np.ndarray | None) -> Metrics:
    """Computes every ranking metric.

    Args:
        queries: `[n, 3]` (entity, relation, answer) ids.
        ranks: `[n]` filtered ranks.
        leak_ids: `[n]`, the index of each query's triple if it has a mirror in training, else
            -1. None if the training triples are unknown.
    """
    metrics = summarize_ranks(ranks)
    count = metrics.pop("queries")
    metrics |= _compute_list_metrics(queries, ranks) | {"queries": count}
    if leak_ids is not None:
        metrics["leaked_triples"] = len(np.unique(leak_ids[leak_ids >= 0]))
        if metrics["leaked_triples"] and np.any(leak_ids < 0):
            metrics["unleaked_mrr"] = float(np.mean(1 / ranks[leak_ids < 0]))
    return metrics


def _compute_list_metrics(queries: np.ndarray, ranks: np.ndarray) -> Metrics:
    """Computes nDCG and recall as means over distinct queries, each with all of its answers.

    A filtered rank skips the query's other answers, so its i-th best answer has the position
    `rank + i - 1` in the list that keeps them.
    """
    groups = find_unique_rows(queries[:, :2])[1]
    order = np.lexsort([ranks, groups])
    groups = groups[order]
    ideal_positions = 1 + np.arange(len(groups)) - groups.searchsorted(groups)
    positions = ranks[order] + ideal_positions - 1
    gain, ideal_gain = (
        np.bincount(groups, (x <= CUTOFF) / np.log2(1 + x)) for x in (positions, ideal_positions)
    )
    recall = np.bincount(groups, positions <= CUTOFF) / np.bincount(groups)
    return {"ndcg@10": float(np.mean(gain / ideal_gain)), "recall@10": float(recall.mean())}


def can_classify(graph: Graph, split: str) -> bool:
    """Returns whether both valid and `split` have true and verified false triples."""
    parts = (f"{name}{suffix}" for name in ("valid", split) for suffix in ("", "_negatives"))
    return split != "train" and all(len(graph.split(part)) for part in parts)


def classify_triples(
    score_triples: Callable[[np.ndarray], np.ndarray], graph: Graph, split: str
) -> Metrics:
    """Computes accuracy and F1 on `split`, with per-relation thresholds fitted on valid.

    `score_triples` maps `[n, 3]` triples to `[n]` scores. A threshold is where the relation's
    Platt scaling gives 0.5, which overfits less than the threshold of best accuracy.
    """

    def make_examples(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        triples = np.concatenate([graph.split(name), graph.split(f"{name}_negatives")])
        labels = np.arange(len(triples)) < len(graph.split(name))
        return score_triples(triples)[:, None], labels, triples[:, 1]

    slopes, intercepts = fit_platt_scaling(*make_examples("valid"), len(graph.relations))
    scores, labels, relations = make_examples(split)
    predictions = (slopes[relations] * scores)[:, 0] + intercepts[relations] > 0
    return {
        "accuracy": float(np.mean(predictions == labels)),
        "f1": float(2 * np.sum(predictions & labels) / (predictions.sum() + labels.sum())),
        "triples": len(labels),
    }
