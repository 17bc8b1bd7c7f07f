"""The result of an evaluation, as numbers, tables and text."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfkge.data import Vocabulary
from tfkge.evaluation.metrics import Metrics, compute_metrics
from tfkge.utils.tables import Table

DIRECTIONS = ("tail", "head")

_REMARKS = {
    "sampled_candidates": "Sampled: the candidates are {:,} random entities, so the metrics are "
    "better than a ranking of all would give.",
    "sampled_triples": "Sampled: {:,} random triples were ranked, to bound the time.",
    "listed_candidates": "Restricted: the candidates are {:,} listed entities.",
    "skipped_queries": "Queries left out because their answer is not listed: {:,}.",
    "observed_candidates": "Restricted to each relation's range in training: {:,} entities for "
    "the median query.",
    "answers_out_of_range": "Answers outside that range, which rank after all of it: {:,}.",
    "unseen_triples": "Triples with an entity that is absent from training: {:,}. They count in "
    "the metrics.",
    "leaked_triples": "Triples with a reverse or duplicate in training, which inflate the "
    "metrics: {:,}.",
    "unleaked_mrr": "The other triples have an MRR of {:.4f}.",
}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evaluation:
    """A model's ranks on one split, beside those of two baselines.

    `Predictor.evaluate` returns it. It prints as a table with remarks.

    Args:
        split: its name.
        relations: their labels.
        queries: `[n, 3]` (entity, relation, answer) ids, reciprocals included.
        ranks: `[n]`, of the full model.
        embedding_ranks: `[n]`, of the embedding alone; None if the model has no re-ranker.
        rank_baseline: returns the `[n]` ranks of "popularity" or "neighborhood", on first use.
        leak_ids: `[n]`, the index of the query's triple if it has a mirror in training, else -1;
            None if the training triples are unknown, or are the ones ranked.
        seconds: the time of the model's ranking alone.
        unseen_triples: how many have an entity that is absent from training.
        protocol: how the task differs from ranking every triple among all entities.
        classification: `accuracy`, `f1` and `triples`, if the graph has verified false triples.
        without_features: the metrics of a re-ranker that was fitted without entity features.
        baselines: those that the tables and `as_dict` include.
    """

    split: str
    relations: Vocabulary
    queries: np.ndarray
    ranks: np.ndarray
    embedding_ranks: np.ndarray | None
    rank_baseline: Callable[[str], np.ndarray]
    leak_ids: np.ndarray | None
    seconds: float
    unseen_triples: int
    without_features: Metrics | None = None
    protocol: dict[str, int]
    classification: dict[str, float] | None
    baselines: tuple[str, ...] = ("popularity", "neighborhood")

    @property
    def metrics(self) -> Metrics:
        """`mrr`, `mr`, `hits@k`, `ndcg@10`, `recall@10`, `queries`, any leaks, then `protocol`."""
        return self._compute_metrics(self.ranks) | self.protocol

    @property
    def embedding(self) -> Metrics | None:
        """The same for the embedding alone, if the model has a re-ranker."""
        ranks = self.embedding_ranks
        return None if ranks is None else self._compute_metrics(ranks) | self.protocol

    @property
    def popularity(self) -> Metrics:
        """The same for the baseline of answer frequency."""
        return self._compute_metrics(self.popularity_ranks) | self.protocol

    @property
    def popularity_ranks(self) -> np.ndarray:
        """The `[n]` ranks of that baseline."""
        return self.rank_baseline("popularity")

    @property
    def neighborhood(self) -> Metrics:
        """The same for the baseline of common neighbours."""
        return self._compute_metrics(self.rank_baseline("neighborhood")) | self.protocol

    @property
    def summary(self) -> Table:
        """The model and the baselines, over both directions and over each."""
        all_rows = np.arange(len(self.ranks))
        return Table.from_rows(
            {"ranker": ranker, "asked_for": direction}
            | self._compute_metrics(ranks, rows)
            | self._sampling
            for direction, rows in ({"both": all_rows} | self._group_by_direction(all_rows)).items()
            for ranker, ranks in ({"model": self.ranks} | self._reference_ranks).items()
        )

    @property
    def per_relation(self) -> Table:
        """A row for each relation and direction that has queries."""
        labels, names = self.relations.labels, self.relations.names
        return Table.from_rows(
            {"relation": labels[relation]}
            | ({"name": names[relation]} if names else {})
            | {"asked_for": direction}
            | self._measure_rows(rows)
            for relation, relation_rows in self._group_by_relation().items()
            for direction, rows in self._group_by_direction(relation_rows).items()
        )

    @property
    def remarks(self) -> list[str]:
        """The caveats of the metrics, as sentences."""
        values = self.metrics | {"unseen_triples": self.unseen_triples}
        return [text.format(values[key]) for key, text in _REMARKS.items() if values.get(key)]

    def as_dict(self) -> dict[str, Any]:
        """Converts the whole result to JSON values.

        Returns:
            What `evaluate --json` prints.
        """

        def measure_directions(rows: np.ndarray) -> dict[str, Metrics]:
            return {x: self._measure_rows(y) for x, y in self._group_by_direction(rows).items()}

        return {
            "split": self.split,
            **self.metrics,
            "seconds": self.seconds,
            "unseen_triples": self.unseen_triples,
            **{name: getattr(self, name) for name in self._reference_ranks},
            **({"classification": self.classification} if self.classification else {}),
            "per_direction": measure_directions(np.arange(len(self.ranks))),
            "per_relation": {
                self.relations.labels[relation]: self._measure_rows(rows) | measure_directions(rows)
                for relation, rows in self._group_by_relation().items()
            },
        }

    def __repr__(self) -> str:
        parts = [
            f"Filtered ranks on {self.split}:\n{self.summary.rounded()}",
            "\n".join(self.remarks),
        ]
        if self.classification:
            parts.append(
                "Triple classification, with thresholds from valid: accuracy {accuracy:.3f} and "
                "F1 {f1:.3f} on {triples:,} true and false triples.".format(**self.classification)
            )
        return "\n\n".join(filter(None, parts))

    @property
    def _sampling(self) -> dict[str, int]:
        return {key: n for key, n in self.protocol.items() if key.startswith("sampled_")}

    @property
    def _reference_ranks(self) -> dict[str, np.ndarray]:
        ranks = {} if self.embedding_ranks is None else {"embedding": self.embedding_ranks}
        return ranks | {name: self.rank_baseline(name) for name in self.baselines}

    def _compute_metrics(self, ranks: np.ndarray, rows: Any = ...) -> Metrics:
        leak_ids = None if self.leak_ids is None else self.leak_ids[rows]
        return compute_metrics(self.queries[rows], ranks[rows], leak_ids)

    def _measure_rows(self, rows: np.ndarray) -> Metrics:
        others = {f"{x}_mrr": float(np.mean(1 / y[rows])) for x, y in self._reference_ranks.items()}
        return self._compute_metrics(self.ranks, rows) | others | self._sampling

    def _group_by_relation(self) -> dict[int, np.ndarray]:
        relations = self.queries[:, 1] % len(self.relations)
        order = np.argsort(relations, kind="stable")
        distinct, starts = np.unique(relations[order], return_index=True)
        return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=True))

    def _group_by_direction(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        is_reciprocal = self.queries[rows, 1] >= len(self.relations)
        parts = zip(DIRECTIONS, (rows[~is_reciprocal], rows[is_reciprocal]), strict=True)
        return {direction: part for direction, part in parts if len(part)}


def format_metrics_table(metrics: Mapping[str, Any]) -> Table:
    """Formats a run's `metrics.json`: a row for each split, and for each ablation."""
    parts = {"without_features": "without feature columns", "embedding": "embedding alone"}
    rows = {split: values for split, values in metrics.items() if split not in parts}
    for key, title in parts.items():
        rows |= {f"{split}, {title}": values for split, values in metrics.get(key, {}).items()}
    return Table.from_rows({"split": split} | values for split, values in rows.items())
