"""Facts that rules imply, which are added to the training data."""

import collections

import numpy as np
import pytest
from processes import embed

from tfkge.data import Graph, Vocabulary
from tfkge.training.sampling.implied import find_implied_facts


def make_graph(train, valid=()):
    train, valid = (np.array(part, np.int32).reshape(-1, 3) for part in (train, valid))
    triples = np.vstack([train, valid])
    sizes = triples[:, ::2].max() + 1, triples[:, 1].max() + 1
    return Graph(*(Vocabulary([str(i) for i in range(n)]) for n in sizes), train, valid)


def test_only_high_confidence_rules_imply_facts():
    pairs = [(2 * i, 2 * i + 1) for i in range(200)]
    spouses = [(a, 0, b) for a, b in pairs] + [(b, 0, a) for a, b in pairs[2:]]
    parents = [(a, 1, b + 400) for a, b in pairs] + [(b + 400, 2, a) for a, b in pairs[1:]]
    admirers = [(a + 800, 3, b) for a, b in pairs] + [(b, 3, a + 800) for a, b in pairs[100:]]
    graph = make_graph(spouses + parents + admirers, valid=[(3, 3, 802)])
    counts = collections.Counter(map(tuple, find_implied_facts(graph, 4).tolist()))
    assert counts == {(1, 0, 0): 4, (3, 0, 2): 4, (401, 2, 0): 4}
    assert len(graph.train) - 3 < len(find_implied_facts(graph, 10**6)) <= len(graph.train)
    assert find_implied_facts(make_graph([(0, 0, 0)]), 4).shape == (0, 3)


@pytest.mark.slow
@pytest.mark.extended
def test_implied_facts_are_learnt():
    pairs = np.unique(np.sort(np.random.default_rng(0).integers(60, size=(500, 2))), axis=0)
    forward = [(a, 0, b) for a, b in pairs if a != b]
    reverse = [(b, 0, a) for a, _, b in forward]
    graph = make_graph(forward + reverse[25:], reverse[:25])
    settings = {"dim": 8, "epochs": 30, "eval_every": 0}
    mrr = [embed(graph, **settings, implied=n).metrics["valid"]["mrr"] for n in (0, 20)]
    assert mrr[1] > mrr[0] + 0.15
