"""Hold-out runs, pseudo-labels, and the defaults that turn them on."""

import dataclasses
import logging

import numpy as np
import pytest
from synthetic import make_random_graph

import tfkge
from tfkge.data import Graph, Vocabulary
from tfkge.data.facts import FactIndex, isin_rows
from tfkge.reranking.answer_rates import find_incomplete_queries
from tfkge.training import trainer
from tfkge.training.holdout_run import plan_short_run, plan_validation_run
from tfkge.training.plan import make_plan
from tfkge.training.pseudo_labels import SelfTrainingState, _find_cold_queries


@pytest.mark.parametrize("is_pruned", [False, True])
def test_people_without_birthplace_have_highest_missing_rate(is_pruned, monkeypatch):
    if is_pruned:
        monkeypatch.setattr("tfkge.reranking.answer_rates._MAX_PRODUCT_TERMS", 1)
        monkeypatch.setattr("tfkge.reranking.answer_rates._MIN_RELATED_COUNT", 2)
    people, towns, jobs = np.arange(100), 100 + np.arange(100) % 5, 105 + np.arange(100) % 4
    born, works = np.column_stack([people, 0 * people, towns]), [people, 0 * people + 1, jobs]
    index = FactIndex.from_triples(np.vstack([born[3:], np.column_stack(works)]), 2)
    queries, rates = find_incomplete_queries(index, 109, 2, count=1000)
    by_person = {e: x for (e, r), x in zip(queries.tolist(), rates, strict=True) if r == 0}
    assert set(by_person) <= set(people)
    assert [by_person[x] for x in range(3)] == pytest.approx([97 / 3] * 3)
    assert max(by_person[x] for x in people[3:]) < 0.1
    assert len(find_incomplete_queries(index, 109, 2, count=5)[0]) == 5


def test_incomplete_queries_do_not_depend_on_the_block_size(monkeypatch):
    index = FactIndex.from_triples(
        np.random.default_rng(0).integers([300, 20, 300], size=(900, 3)), 20
    )
    all_queries, all_rates = find_incomplete_queries(index, 300, 20, count=10**6)
    monkeypatch.setattr("tfkge.reranking.answer_rates._QUERY_BATCH_SIZE", 400)
    queries, rates = find_incomplete_queries(index, 300, 20, count=2000)
    assert len(all_rates) > 3 * len(rates)
    assert rates == pytest.approx(all_rates[:2000], rel=1e-4)
    assert len(set(map(tuple, queries)) - set(map(tuple, all_queries[:2010]))) == 0


def test_cold_entities_get_the_relations_of_their_own_type():
    """Person `i` lives in town `20 + i`. 40 is a person without facts, and 41 such a town."""
    people = np.arange(20)
    known = FactIndex.from_triples(np.column_stack([people, 0 * people, 20 + people]), 1)
    vectors = np.eye(2)[[0] * 20 + [1] * 20 + [0, 1]]
    queries, rates = _find_cold_queries(known, vectors, 1, count=10)
    assert (sorted(queries.tolist()), rates.tolist()) == ([[40, 0], [41, 1]], [10, 10])
    assert len(_find_cold_queries(known, vectors, 1, count=1)[0]) == 1
    assert len(_find_cold_queries(known, vectors[:40], 1, count=10)[0]) == 0


def test_pseudo_label_is_dropped_once_its_query_has_new_answer():
    state = SelfTrainingState(np.int32([[0, 0, 1], [2, 1, 3]]), np.array([0, 0]))
    assert state.select_labels(np.int32([[4, 0, 1]]), 1).tolist() == [[0, 0, 1], [3, 0, 2]]
    assert state.select_labels(np.int32([[0, 0, 4]]), 1).tolist() == [[3, 0, 2]]
    assert state.select_labels(np.int32([[4, 0, 2]]), 1).tolist() == [[0, 0, 1]]
    assert SelfTrainingState().select_labels(np.int32([[4, 0, 2]]), 1).shape == (0, 3)


def test_pseudo_labels_are_reindexed_by_label():
    def make_graph(entities, relation="r"):
        return Graph(Vocabulary(list(entities)), Vocabulary([relation]), np.int32([[0, 0, 1]]))

    state = SelfTrainingState(np.int32([[0, 0, 1], [2, 0, 1]]), np.array([4, 5]))
    moved = state.reindex(make_graph("abc"), make_graph("dcb"))
    assert (moved.pseudo_labels.tolist(), moved.answer_counts.tolist()) == ([[1, 0, 2]], [5])
    assert state.reindex(make_graph("abc"), make_graph("abc", "s")) is None


def test_holdout_run_uses_only_training_facts_and_logs_no_split(caplog):
    graph = make_random_graph(entities=300, triples=3000)
    with caplog.at_level(logging.INFO, "tfkge"):
        holdout = plan_short_run(make_plan(graph, {"self_training": True})).graph
    assert not caplog.messages
    assert len(holdout.valid) == len(graph.train) // 10
    assert sorted(holdout.all_triples().tolist()) == sorted(graph.train.tolist())
    assert plan_short_run(make_plan(make_random_graph(), {"self_training": True})) is None


@pytest.mark.parametrize("plan_holdout_run", [plan_short_run, plan_validation_run])
def test_holdout_run_leaks_mirrors_only_if_supplied_validation_does(plan_holdout_run):
    pairs = np.random.default_rng(0).integers(2000, size=(12_000, 2)).tolist()
    facts = [(a, "knows", b) for pair in pairs for a, b in (pair, pair[::-1]) if a != b]

    def measure_leak(graph):
        holdout = plan_holdout_run(make_plan(graph, {})).graph
        others = np.concatenate([holdout.train, holdout.test])
        return isin_rows(holdout.valid[:, ::-1], others).mean()

    assert measure_leak(tfkge.load_graph(facts)) == 0
    leaky = tfkge.load_graph(facts, split_by="triple")
    assert measure_leak(dataclasses.replace(leaky, drawn=False, split_options=None)) > 0.5


def test_self_training_is_default_for_default_model_on_midsize_graph():
    def resolve(graph, **overrides):
        return make_plan(graph, overrides).config

    graph = make_random_graph(entities=3000, triples=40_000)
    assert resolve(graph).self_training and not resolve(make_random_graph()).self_training
    assert resolve(graph, model="AffE") == resolve(graph)
    for overrides in ({"model": "rote"}, {"evidence": False}, {"strategy": "multi_worker"}):
        assert not resolve(graph, **overrides).self_training
    with pytest.raises(tfkge.UserError, match="runs on one machine"):
        resolve(graph, self_training=True, strategy="multi_worker")


@pytest.mark.slow
@pytest.mark.usefixtures("skip_report_and_conversion")
@pytest.mark.extended
def test_self_training_improves_embedding_and_keeps_training_mrr(geo_run):
    baseline = tfkge.load(geo_run)
    self_trained = tfkge.fit("geo", epochs=20, self_training=True, test=False, progress=False)
    before, after = (x.metrics["embedding"]["valid"]["mrr"] for x in (baseline, self_trained))
    assert after > before + 0.01

    graph = self_trained.run.graph
    state = SelfTrainingState.load(self_trained.run)
    labels = state.select_labels(graph.train, len(graph.relations))
    assert not isin_rows(labels, graph.train).any()
    assert isin_rows(graph.test, labels).mean() > 1 / 3
    before, after = (x.evaluate("train").metrics["mrr"] for x in (baseline, self_trained))
    assert after > before - 0.01


@pytest.mark.slow
def test_warm_start_does_not_inherit_labels_from_run_without_self_training(films_run, monkeypatch):
    plans = []
    monkeypatch.setattr("tfkge.training.holdout_run.plan_short_run", plans.append)
    settings = {"warm_start": films_run, "self_training": True, "progress": False}
    trainer.train(make_plan(films_run, settings), stages=[trainer._generate_pseudo_labels])
    assert len(plans) == 1
