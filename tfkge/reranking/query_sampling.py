"""Importance sampling of queries, for fitting and for checking probabilities.

The queries of held-out facts alone would imply that every query has an answer. A uniform sample of
the others would have almost none with a likely answer, and those decide the high probabilities.
"""

from typing import NamedTuple

import numpy as np

from tfkge.data import Graph
from tfkge.data.facts import FactIndex, expand_ranges, find_unique_rows
from tfkge.reranking.answer_rates import find_incomplete_queries
from tfkge.reranking.mining import Rules

_BACKGROUND_FRACTION = 0.25  # of a sample, drawn without regard to the entity's relations
_POOL_SIZE_RATIO = 50
_MIN_RULE_CONFIDENCE = 0.3
_IMPLIED_RATE = 20.0  # of a query with an answer that a certain rule implies


class QuerySample(NamedTuple):
    """`[n]` distinct queries that stand for all queries of their relations."""

    queries: np.ndarray  # [n, 2]
    weights: np.ndarray  # [n]: the number of queries that each stands for
    answers: FactIndex  # the labelled ones
    label_frequency: float  # the fraction of the held-out facts that are labelled


def get_label_frequency(graph: Graph) -> float:
    """Returns the fraction of the held-out facts that are in validation.

    A dataset's own test split counts as equal in size, so that nothing is fitted to its content.
    """
    test_count = len(graph.test) if graph.drawn else len(graph.valid) * bool(len(graph.test))
    return len(graph.valid) / (len(graph.valid) + test_count)


def sample_queries(
    known: FactIndex,
    rules: Rules | None,
    relations: np.ndarray,
    shape: tuple[int, int],
    size: int,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Samples queries, mostly those that probably lack an answer. It reads no held-out fact.

    Args:
        known: the training facts, in both directions.
        rules: those of one step mark the queries that have an implied answer.
        relations: the distinct, directed relations to sample.
        shape: the numbers of entities and of relations, without reciprocals.
        size: the approximate number of queries.
        seed: of the sample.

    Returns:
        `[n, 2]` distinct queries, and their `[n]` importance weights.
    """
    random, num_entities = np.random.default_rng(seed), shape[0]
    parts = [find_incomplete_queries(known, *shape, _POOL_SIZE_RATIO * size)]
    parts += [_find_implied_queries(known, rules)] if rules else []
    pool, rates = map(np.concatenate, zip(*parts, strict=True))
    is_kept = np.isin(pool[:, 1], relations)
    pool, inverse = find_unique_rows(pool[is_kept])
    rates = np.bincount(inverse, rates[is_kept], len(pool)).clip(max=_IMPLIED_RATE)
    scale = 0.0
    for _ in range(8):  # passes the share of the certain queries on to the others
        inclusion = np.minimum(1, scale * rates)
        scale += max(0, size - inclusion.sum()) / max(rates[inclusion < 1].sum(), 1e-9)
    inclusion = np.minimum(1, (1 - _BACKGROUND_FRACTION) * scale * rates)

    # Hubs are few, but users query them most, and their embedding scores are the highest.
    degrees = np.bincount(known.answers, minlength=num_entities)
    prior = (1 / num_entities + degrees / degrees.sum()) / 2
    count = int(_BACKGROUND_FRACTION * size) + 1
    entities = random.choice(num_entities, count, p=prior)
    background = np.column_stack([entities, random.choice(relations, count)])
    drawn = pool[random.random(len(pool)) < inclusion]
    queries = find_unique_rows(np.vstack([drawn, background]))[0].astype(np.int32)

    miss_probabilities = (1 - prior[queries[:, 0]] / len(relations)) ** count
    pool_index = FactIndex(np.column_stack([pool, np.arange(len(pool))]))
    rows, indices = pool_index.get_answers(*queries.T)
    miss_probabilities[rows] *= 1 - inclusion[indices]
    return queries, 1 / (1 - miss_probabilities)


def _find_implied_queries(known: FactIndex, rules: Rules) -> tuple[np.ndarray, np.ndarray]:
    """Returns a query and a rate for each unknown answer that a confident one-step rule gives."""
    rules = rules.take((rules.lengths == 1) & (rules.confidences >= _MIN_RULE_CONFIDENCE))
    relations = known.relations[known.group_of_row]
    order = np.argsort(relations, kind="stable")
    first, stop = (
        relations[order].searchsorted(rules.relations[:, 1], side) for side in ("left", "right")
    )
    indices, rows = expand_ranges(first, stop - first)
    entities = known.entities[known.group_of_row[order[rows]]]
    triples = np.column_stack([entities, rules.relations[indices, 0], known.answers[order[rows]]])
    is_new = ~known.contains(triples)
    return triples[is_new, :2], _IMPLIED_RATE * rules.confidences[indices[is_new]]
