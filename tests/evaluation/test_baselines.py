"""The baselines, compared with dense references."""

import tracemalloc

import numpy as np
import pytest
from synthetic import RELATIONS, list_answers, make_random_graph

from tfkge.data import load_graph
from tfkge.data.facts import FactIndex, add_reciprocals
from tfkge.evaluation.baselines import Neighborhood, Popularity

ENTITIES = 60
GRAPH = make_random_graph(ENTITIES, triples=120)


def compute_reference_scores(entity, relation):
    edges, answers = np.zeros((2, ENTITIES, ENTITIES))
    for e, r, a in add_reciprocals(GRAPH.train, RELATIONS):
        edges[e, a] = 1
        answers[e, a] += r == relation
    edges, answers = (x / x.sum(1, keepdims=True).clip(1) for x in (edges, answers))
    similarity = edges[entity] @ edges
    scores = similarity * answers.any(0) + similarity @ answers
    scores[entity] = 0
    return scores


@pytest.mark.parametrize("restriction", [None, "observed", "sampled"])
def test_neighborhood_matches_dense_reference(restriction):
    baseline = Neighborhood(GRAPH.train, ENTITIES, RELATIONS, restriction == "observed")
    queries, expected = add_reciprocals(GRAPH.test, RELATIONS), []
    is_candidate = np.arange(ENTITIES) % (3 if restriction == "sampled" else 1) == 0
    all_scores = baseline.compute_scores(queries[:, :2]).toarray()
    for (e, r, a), scores in zip(queries, all_scores, strict=True):
        np.testing.assert_allclose(scores, compute_reference_scores(e, r), rtol=1e-5)
        if restriction == "observed":
            scores[~np.isin(range(ENTITIES), list_answers(GRAPH.train, None, r))] = -1
        is_known = np.isin(range(ENTITIES), list_answers(GRAPH.all_triples(), e, r))
        others = scores[is_candidate & ~is_known]
        expected.append(1 + np.sum(others > scores[a]) + np.sum(others == scores[a]) / 2)
    known = FactIndex.from_triples(GRAPH.all_triples(), RELATIONS)
    assert baseline.compute_ranks(queries, known, is_candidate).tolist() == expected


def compute_mrr(baseline_class, triples, **options):
    graph = load_graph(triples, **options)
    baseline = baseline_class(graph.train, len(graph.entities), 1)
    known, is_candidate = (
        FactIndex.from_triples(graph.all_triples(), 1),
        np.ones(len(graph.entities), bool),
    )
    return np.mean(1 / baseline.compute_ranks(add_reciprocals(graph.test, 1), known, is_candidate))


def test_neighborhood_beats_popularity_on_a_bipartite_graph():
    random = np.random.default_rng(0)
    likes = [
        (f"user{user}", "likes", f"item{user % 10}-{item}")
        for user in range(200)
        for item in random.choice(20, 8, replace=False)
    ]
    assert compute_mrr(Neighborhood, likes) > 5 * compute_mrr(Popularity, likes)


def test_random_undirected_graph_stays_at_chance():
    pairs = np.random.default_rng(0).integers(1000, size=(3000, 2))
    triples = np.insert(np.concatenate([pairs, pairs[:, ::-1]]), 1, 0, axis=1)
    assert compute_mrr(Neighborhood, triples) < 0.015
    assert compute_mrr(Neighborhood, triples, split_by="triple") > 0.1


def rank_star_graph(baseline_class, items):
    """Returns the ranks where all items are in category 0, and the peak memory."""
    facts = np.int32([[item, 0, 0] for item in range(1, items + 1)])
    queries, known = add_reciprocals(facts[: items // 10], 1), FactIndex.from_triples(facts, 1)
    baseline_class(facts[:1], 2, 1)  # imports SciPy
    tracemalloc.start()
    try:
        baseline = baseline_class(facts[items // 20 :], items + 1, 1)
        ranks = baseline.compute_ranks(queries, known, np.ones(items + 1, bool))
        return ranks, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("baseline_class", [Popularity, Neighborhood])
def test_memory_is_linear_in_the_degree_of_a_hub(baseline_class):
    ranks, small = rank_star_graph(baseline_class, 5_000)
    assert ranks[250:500].tolist() == [1] * 250
    _, large = rank_star_graph(baseline_class, 40_000)
    assert large < min(12 * small, 40_000 * 500)
