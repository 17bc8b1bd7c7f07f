import logging

import numpy as np
import pytest
from synthetic import to_labels

import tfkge
from tfkge import UserError
from tfkge.data.facts import isin_rows
from tfkge.training.plan import make_plan
from tfkge.training.trainer import EMBEDDING_STAGES, train

pytestmark = pytest.mark.slow

TOWNS = [(f"Town {i}", "in_country", x) for i, x in enumerate(["France", "Japan", "Peru"] * 4)]


def plan_warm_start(run, dataset, **settings):
    return make_plan(dataset, {"warm_start": run, "progress": False, "evidence": False} | settings)


def test_unchanged_data_keeps_weights(geo_run):
    run = train(plan_warm_start(geo_run, "geo"), stages=EMBEDDING_STAGES)
    source = tfkge.load(geo_run)
    assert not run.history
    assert run.metrics["test"]["mrr"] == pytest.approx(
        source.metrics["embedding"]["test"]["mrr"], abs=1e-3
    )


def test_warm_start_keeps_initial_weights_if_mrr_drops(geo_run):
    plan = plan_warm_start(geo_run, "geo", epochs=1, learning_rate=30.0, averaging=0.0)
    run, before = (
        train(plan, stages=EMBEDDING_STAGES),
        tfkge.load(geo_run).metrics["embedding"]["valid"],
    )
    assert run.history[0]["valid"]["mrr"] < before["mrr"] - 0.05
    assert run.metrics["valid"]["mrr"] == pytest.approx(before["mrr"], abs=1e-3)


def test_new_facts_are_added_and_new_entities_start_folded_in(geo_run, caplog):
    with caplog.at_level(logging.INFO):
        plan = plan_warm_start(geo_run, TOWNS, epochs=0)
    assert "add_facts=False" in caplog.text
    source = tfkge.load(geo_run).run.graph
    everything = {*to_labels(source, source.all_triples()), *TOWNS}
    assert set(to_labels(plan.graph, plan.graph.all_triples())) == everything

    run = train(plan, stages=EMBEDDING_STAGES)
    ids, continent = run.graph.entities.id, run.graph.relations.id("in_continent")
    for town, expected in {"Town 0": "Europe", "Town 1": "Asia", "Town 2": "South America"}.items():
        options = ["Africa", "Asia", "Europe", "South America"]
        scores = run.build_model()(np.int32([[ids(town), continent, ids(x)] for x in options]))
        assert options[np.argmax(scores)] == expected


def test_noadd_facts_trains_on_the_dataset_alone(geo_run):
    assert len(plan_warm_start(geo_run, TOWNS, add_facts=False).graph.all_triples()) == len(TOWNS)


def test_learnt_facts_are_never_held_out(geo_run):
    source = tfkge.load(geo_run).run.graph
    graph = plan_warm_start(geo_run, [*TOWNS, *to_labels(source, source.all_triples())]).graph
    learnt = source.reindexed(graph.entities, graph.relations).train
    assert len(graph.test) > 300
    assert not isin_rows(np.concatenate([graph.valid, graph.test]), learnt).any()


def test_deleted_facts_do_not_come_back(geo_run):
    source = tfkge.load(geo_run).run.graph
    facts = to_labels(source, source.all_triples())
    with pytest.raises(UserError, match=r"33% of the facts.*add_facts=True.*add_facts=False"):
        plan_warm_start(geo_run, facts[::3])
    kept = facts[::3] + facts[1::3]
    assert len(plan_warm_start(geo_run, kept).graph.all_triples()) == len(kept)


def test_mirror_of_learnt_fact_is_not_held_out(geo_run):
    source = tfkge.load(geo_run).run.graph
    inverses = [
        (t, "has_city", h) for h, r, t in to_labels(source, source.train) if r == "in_country"
    ]
    graph = plan_warm_start(geo_run, inverses).graph
    held_out = np.concatenate([graph.valid, graph.test])
    assert graph.relations.id("has_city") not in held_out[:, 1]


def test_architecture_cannot_change(geo_run):
    with pytest.raises(UserError, match="dim"):
        plan_warm_start(geo_run, "geo", dim=16)
