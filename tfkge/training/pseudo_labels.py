"""Self-training: a hold-out run's re-ranked answers become pseudo-labels for the embedding."""

import dataclasses
import math
from typing import Self

import numpy as np
from scipy.special import softmax

from tfkge.data import Graph
from tfkge.data.facts import (
    FactIndex,
    find_unique_rows,
    invert_triples,
    to_forward_triples,
)
from tfkge.data.graph import make_empty_triples
from tfkge.inference.pipeline import Pipeline
from tfkge.reranking.answer_rates import find_incomplete_queries
from tfkge.reranking.cold_head import ColdExamples
from tfkge.retrieval.tiles import QUERIES_PER_TILE, split_into_batches
from tfkge.storage import Run, arrays
from tfkge.storage.run_directory import SELF_TRAINING_STATE
from tfkge.storage.run_model import RunModel
from tfkge.training import post_training
from tfkge.training.cold_examples import collect_cold_examples
from tfkge.training.config import TrainingConfig

_QUERIES_PER_FACT, _MAX_QUERIES = 0.15, 100_000
_MAX_SCORES = 2e10  # each shortlist is retrieved from all entities
_MAX_RATE = 10  # keeps a few hubs from taking all pseudo-labels
_NEIGHBOR_COUNT, _MAX_COMPARED_ENTITIES, _MIN_NEIGHBOR_SHARE = 16, 2**14, 0.15
_LABELS_PER_FACT, _MAX_REPEATS = 0.5, 4


@dataclasses.dataclass(frozen=True)
class SelfTrainingState:
    """What a hold-out run passes to the main run. It depends on training facts alone.

    Attributes:
        pseudo_labels: `[n, 3]` triples, each in the direction whose query has fewer answers, and
            repeated once for each time that an epoch trains on it.
        answer_counts: `[n]` known answers of each one's query.
        ranker_weights: the initial weights of each member of the re-ranker's ensemble. Empty if
            re-ranking gave no significant improvement.
        cold_examples: the training data of the cold-start head, if the graph has entity features.
    """

    pseudo_labels: np.ndarray = dataclasses.field(default_factory=make_empty_triples)
    answer_counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    ranker_weights: list[dict[str, np.ndarray]] = dataclasses.field(default_factory=list)
    cold_examples: ColdExamples | None = None

    @classmethod
    def load(cls, run: Run) -> Self | None:
        if not run.has_file(SELF_TRAINING_STATE):
            return None
        path = run.get_file(SELF_TRAINING_STATE)
        stored, metadata = arrays.read(path), arrays.read_metadata(path)
        weights = [
            {name: stored[f"{member}.{name}"] for name in names}
            for member, names in enumerate(metadata["ranker"])
        ]
        cold = [stored[key] for x in ColdExamples._fields if (key := f"cold.{x}") in stored]
        examples = ColdExamples(*cold) if cold else None
        return cls(stored["guesses"], stored["answers"], weights, examples)

    def save(self, run: Run) -> None:
        stored = {"guesses": self.pseudo_labels, "answers": self.answer_counts}
        for member, weights in enumerate(self.ranker_weights):
            stored |= {f"{member}.{name}": values for name, values in weights.items()}
        if self.cold_examples:
            stored |= {f"cold.{name}": x for name, x in self.cold_examples._asdict().items()}
        metadata = {"ranker": list(map(list, self.ranker_weights))}
        arrays.write(run.path / SELF_TRAINING_STATE, stored, metadata)

    def select_labels(self, known: np.ndarray, num_relations: int) -> np.ndarray:
        """Returns the `[m, 3]` pseudo-labels whose query has no new answer among `known` facts."""
        index = FactIndex.from_triples(known, num_relations, self.pseudo_labels[:, 0])
        is_unchanged = index.counts(*self.pseudo_labels[:, :2].T) == self.answer_counts
        return to_forward_triples(self.pseudo_labels[is_unchanged], num_relations)

    def reindex(self, source: Graph, target: Graph) -> Self | None:
        """Translates to the ids of `target`. Returns None if its relations differ."""
        if target.relations != source.relations:
            return None
        labels = self.pseudo_labels.copy()
        labels[:, ::2] = target.entities.exact_ids(source.entities)[labels[:, ::2]]
        kept = (labels >= 0).all(1)
        return dataclasses.replace(
            self, pseudo_labels=labels[kept], answer_counts=self.answer_counts[kept]
        )


def generate_pseudo_labels(run: Run, config: TrainingConfig) -> SelfTrainingState:
    """Fits a re-ranker on the held-out facts of a refitted hold-out run, and applies it."""
    graph, num_relations = run.graph, len(run.graph.relations)
    held_out_model = post_training.build_model_with_rules(run, config)
    held_out = graph.all_triples()[len(graph.train) :]
    sample = post_training.sample_fitting_queries(
        held_out_model, held_out, len(held_out), 1.0, calibrates=False
    )
    ranker, validation = post_training.fit_reranker(
        held_out_model, config, sample, is_reported=False
    )
    cold_examples = collect_cold_examples(held_out_model)
    if not (ranker and validation):
        return SelfTrainingState(cold_examples=cold_examples)
    model = RunModel(run)
    model.set_evidence(held_out_model.evidence)
    known = model.known_index
    assert known
    labels = _predict_missing_facts(Pipeline(model), known)
    inverted = invert_triples(labels, num_relations)
    counts = np.column_stack([known.counts(*x[:, :2].T) for x in (labels, inverted)])
    labels = np.where(counts[:, :1] <= counts[:, 1:], labels, inverted)
    return SelfTrainingState(labels, counts.min(1), ranker.members, cold_examples)


def _predict_missing_facts(pipeline: Pipeline, known: FactIndex) -> np.ndarray:
    """Returns `[n, 3]` unknown triples, each repeated by its probability of being true."""
    sizes, fact_count = (pipeline.num_entities, pipeline.num_relations), len(known.answers) // 2
    max_queries = min(_QUERIES_PER_FACT * fact_count, _MAX_QUERIES, _MAX_SCORES / sizes[0])
    queries, rates = find_incomplete_queries(known, *sizes, math.ceil(max_queries))
    if pipeline.model.feature_schema:
        vectors, count = pipeline.model.program.arrays["encoder_vectors"], max_queries / 4
        cold_queries, cold_rates = _find_cold_queries(known, vectors, sizes[1], math.ceil(count))
        queries, rates = np.concatenate([queries, cold_queries]), np.append(rates, cold_rates)
    _, ids, scores, _ = pipeline.get_shortlists(queries)
    weights = np.minimum(rates, _MAX_RATE)[:, None] * softmax(
        np.where(ids >= 0, scores, -1e4), axis=1
    )
    rows, columns = np.nonzero((weights > 1e-3) & (ids >= 0))
    triples = np.column_stack([queries[rows], ids[rows, columns]])
    labels, indices = find_unique_rows(to_forward_triples(triples, pipeline.num_relations))
    # The D'Hondt method: repeat k of a pseudo-label has the priority weight / k.
    weights = np.bincount(indices, weights[rows, columns])
    priorities = weights[:, None] / np.arange(1, _MAX_REPEATS + 1)
    repeats = np.argsort(-priorities, None, kind="stable")[: int(_LABELS_PER_FACT * fact_count)]
    return labels[np.sort(repeats // _MAX_REPEATS)]


def _find_cold_queries(
    known: FactIndex, vectors: np.ndarray, num_relations: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns up to `count` queries of entities without facts, and their rates.

    Such an entity is expected to have the relations of its nearest neighbors by the encoder's
    `[entities, dim]` `vectors`, which are mostly of its type.
    """
    from scipy import sparse

    random, shape = np.random.default_rng(0), (len(vectors), 2 * num_relations)
    has_facts = np.isin(np.arange(len(vectors)), known.entities)
    entities = random.permutation(np.flatnonzero(~has_facts))[:count]
    pool = random.permutation(np.flatnonzero(has_facts))[:_MAX_COMPARED_ENTITIES]
    size, ones = min(_NEIGHBOR_COUNT, len(pool)), np.ones(len(known.entities))
    has_relation = sparse.csr_array((ones, (known.entities, known.relations)), shape)[pool]
    queries, shares = [np.zeros((0, 2), int)], [np.zeros(0)]
    for batch in split_into_batches(entities, QUERIES_PER_TILE):
        nearest = np.argpartition(vectors[batch] @ vectors[pool].T, -size)[:, -size:]
        totals = sparse.coo_array(sum(has_relation[x] for x in nearest.T))
        queries.append(np.column_stack([batch[totals.row], totals.col]))
        shares.append(totals.data / size)
    all_shares = np.concatenate(shares)
    top = np.argsort(-all_shares, kind="stable")[:count]
    top = top[all_shares[top] >= _MIN_NEIGHBOR_SHARE]
    return np.concatenate(queries, dtype=np.int32)[top], _MAX_RATE * all_shares[top]
