"""The evaluation protocol: a split's queries, their filter, and the limits of exact ranking."""

import dataclasses
from typing import Self

import numpy as np

from tfkge.data import Graph
from tfkge.data.facts import FactIndex, add_reciprocals
from tfkge.data.splitting import find_leaked_triples
from tfkge.evaluation.metrics import Metrics as Metrics
from tfkge.evaluation.metrics import compute_metrics
from tfkge.evaluation.metrics import summarize_ranks as summarize_ranks
from tfkge.retrieval.backend import ScoringBackend
from tfkge.retrieval.ranking import compute_filtered_ranks

# Above these numbers of scores, an embedding samples candidates and a re-ranker samples triples.
MAX_EXACT_SCORES, MAX_RERANKED_SCORES = 2e11, 5e9
MIN_SAMPLED_CANDIDATES, MIN_SAMPLED_TRIPLES, MIN_SAMPLED_VALID_TRIPLES = 10_000, 500, 2000


def compute_candidate_limit(graph: Graph, split: str, scores: float) -> int:
    """Computes how many candidates to sample so that `split` takes `scores`; 0 means all."""
    count = max(MIN_SAMPLED_CANDIDATES, int(scores / (2 * len(graph.split(split)))))
    return count if count < len(graph.entities) else 0


def compute_reranking_limit(graph: Graph, split: str) -> int:
    """Computes how many triples to re-rank. Valid has fewer, as the re-ranker is fitted on them."""
    count = max(MIN_SAMPLED_TRIPLES, int(MAX_RERANKED_SCORES / (2 * len(graph.entities))))
    return min(count, max(MIN_SAMPLED_VALID_TRIPLES, count // 5)) if split == "valid" else count


def sample_triples(triples: np.ndarray, max_count: int | None) -> np.ndarray:
    """Samples at most `max_count` rows, the same ones on every call."""
    if max_count is None or max_count >= len(triples):
        return triples
    return np.random.default_rng(0).permutation(triples)[:max_count]


@dataclasses.dataclass(frozen=True)
class RankingTask:
    """The queries of one split, prepared once for any number of models.

    Attributes:
        queries: `[2n, 3]`: each triple as a tail query, then each as a head query.
        known: the answers to filter out.
        sample: the sorted candidates, or None if every entity is one.
        leak_ids: `[2n]`, as `compute_metrics` takes them.
    """

    queries: np.ndarray
    known: FactIndex
    sample: np.ndarray | None
    leak_ids: np.ndarray | None = None

    @classmethod
    def from_split(
        cls,
        graph: Graph,
        split: str,
        sampled_candidates: int = 0,
        max_triples: int | None = None,
        also_known: np.ndarray | None = None,
    ) -> Self:
        """Builds the task. Any sample of candidates or triples is the same on every call."""
        rows = sample_triples(np.arange(len(graph.split(split))), max_triples)
        queries = add_reciprocals(graph.split(split)[rows], len(graph.relations))
        sample = leak_ids = None
        if 0 < sampled_candidates < len(graph.entities):
            ids = np.random.default_rng(0).choice(len(graph.entities), sampled_candidates, False)
            sample = np.sort(ids).astype(np.int32)
        if split != "train" and len(graph.train):
            leak_ids = np.tile(np.where(find_leaked_triples(graph, split)[rows], rows, -1), 2)
        facts = graph.all_triples()
        facts = facts if also_known is None else np.concatenate([facts, also_known])
        known = FactIndex.from_triples(facts, len(graph.relations), queries[:, 0])
        return cls(queries, known, sample, leak_ids)

    @property
    def entities(self) -> np.ndarray | None:
        """The sorted ids of the entities that are scored, or None if all are."""
        return None if self.sample is None else np.union1d(self.sample, self.queries[:, 2])

    def compute_ranks(self, backend: ScoringBackend) -> np.ndarray:
        """Computes the `[2n]` filtered ranks."""
        return compute_filtered_ranks(backend, self.queries, self.known, self.sample)

    def measure(self, backend: ScoringBackend) -> Metrics:
        """Computes the metrics, with `sampled_candidates` if the candidates are a sample."""
        sampling = {} if self.sample is None else {"sampled_candidates": len(self.sample)}
        return compute_metrics(self.queries, self.compute_ranks(backend), self.leak_ids) | sampling
