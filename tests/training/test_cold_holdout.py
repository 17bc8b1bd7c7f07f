"""The entities that a hold-out run keeps out of training, for the re-ranker to learn cold start."""

import dataclasses

import numpy as np

from tfkge.data import load_graph
from tfkge.training.holdout_run import _select_cold_facts


def test_a_few_entities_with_features_lose_all_their_facts():
    graph = load_graph("geo", entity_features="catalogue")
    graph = dataclasses.replace(graph, valid=graph.train[::20])
    is_cold = _select_cold_facts(graph)
    assert 0.04 < is_cold.mean() <= 0.05
    has_facts = np.isin(np.arange(len(graph.entities)), graph.train[~is_cold, ::2])
    assert not has_facts[graph.train[is_cold, ::2]].all(axis=1).any()
    assert not _select_cold_facts(dataclasses.replace(graph, features=None)).any()
