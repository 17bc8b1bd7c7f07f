"""Collects the training data of the cold-start head from a hold-out run."""

import dataclasses

import numpy as np

from tfkge.data import EntityFeatures, Vocabulary
from tfkge.data.entity_features import take_rows
from tfkge.data.facts import FactIndex, find_unique_rows
from tfkge.inference.new_facts import ExtendedModel
from tfkge.reranking.cold_head import ColdExamples
from tfkge.reranking.scores import Shortlists
from tfkge.serving.reranking import call_shortlist
from tfkge.storage.run_model import RunModel

_MAX_QUERIES = 300  # that have an answer
_UNANSWERED_RATIO = 1.0  # so that a relation which does not suit an entity gets a low probability
_COLUMN_DROPOUT = 0.4


def collect_cold_examples(model: RunModel) -> ColdExamples | None:
    """Queries the entities that have only held-out facts, as `with_entities` adds them.

    Each is added twice, once with some cells missing, as users' new rows often are.
    """
    graph, random = model.run.graph, np.random.default_rng(0)
    if not (graph.features and model.feature_schema):
        return None
    is_cold = graph.features.get_present_mask()
    is_cold[graph.train[:, ::2]] = False
    answers = FactIndex.from_triples(graph.all_triples()[len(graph.train) :], len(graph.relations))
    queries = np.column_stack([answers.entities, answers.relations])[is_cold[answers.entities]]
    if not len(queries := random.permutation(queries)[:_MAX_QUERIES]):
        return None
    count = int(_UNANSWERED_RATIO * len(queries))
    others = [random.choice(x, count) for x in (queries[:, 0], np.unique(answers.relations))]
    queries = np.tile(find_unique_rows(np.vstack([queries, np.column_stack(others)]))[0], (2, 1))

    is_partial = np.arange(len(queries)) >= len(queries) // 2
    features = _drop_cells(graph.features.take(queries[:, 0]), is_partial, random)
    is_kept = features.get_present_mask()
    queries, features = queries[is_kept], features.take(np.flatnonzero(is_kept))
    labels = Vocabulary([f"\0{index}" for index in range(len(queries))])
    extended = ExtendedModel(model, model, entities=labels, features=features).add_facts([]).model
    first_id = len(graph.entities)

    def exclude_originals(batch: np.ndarray) -> np.ndarray:
        ids = np.arange(len(extended.entities))
        return (ids < first_id) & (ids != queries[batch[:, 0] - first_id, :1])

    copies = np.column_stack([first_id + np.arange(len(queries)), queries[:, 1]])
    outputs = ["ids", "scores", "best", "features"]
    *columns, values = call_shortlist(extended, copies, outputs, exclude_originals)
    shortlists = Shortlists(queries, *columns)
    is_answer = answers.contains(shortlists.to_triples())
    return ColdExamples(
        queries,
        values.astype(np.float16),
        np.where(shortlists.ids < 0, -1, is_answer).astype(np.int8),
    )


def _drop_cells(
    features: EntityFeatures, is_partial: np.ndarray, random: np.random.Generator
) -> EntityFeatures:
    """Makes random cells missing, in the rows that the `[n]` mask `is_partial` selects."""
    columns = []
    for column in features.columns:
        is_dropped = is_partial & (random.random(len(features)) < _COLUMN_DROPOUT)
        rows = np.where(is_dropped, -1, np.arange(len(features)))
        columns.append(column._replace(values=take_rows(column.values, column.kind, rows)))
    return dataclasses.replace(features, columns=tuple(columns))
