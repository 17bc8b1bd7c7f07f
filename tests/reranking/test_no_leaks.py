"""Test facts leak into nothing, and the re-ranker is used only if its gain is significant."""

import dataclasses
import logging

import numpy as np
import pytest
from synthetic import make_random_graph

import tfkge
from tfkge.reranking.fit import is_significant_improvement
from tfkge.storage import arrays

SETTINGS = {"model": "rote", "dim": 8, "epochs": 3, "evidence": True, "progress": False}

pytestmark = pytest.mark.usefixtures("skip_report_and_conversion")


@pytest.mark.slow
@pytest.mark.extended
def test_random_graph_stays_at_chance_and_test_split_does_not_leak(caplog):
    graph = make_random_graph(entities=300, triples=3000)
    with caplog.at_level(logging.INFO):
        predictor = tfkge.fit(graph, **SETTINGS)
    assert "no significant gain" in caplog.text
    with_evidence, without = (predictor.predict("e1", "r0", evidence=x) for x in (True, False))
    assert with_evidence["tail"] == without["tail"]
    # 400 of each relation's 45,000 possible facts are held out, and the graph lacks a tenth.
    assert np.mean(predictor.discover("r0")["probability"]) < 0.012
    assert predictor.metrics["test"]["mrr"] < 0.05  # chance among the 150 tails is 0.037

    other = tfkge.fit(dataclasses.replace(graph, test=graph.test[:1]), test=False, **SETTINGS)
    assert other.run.calibration == predictor.run.calibration
    for name in ("weights.npz", "evidence.npz"):
        first, second = (arrays.read(x.run.path / name) for x in (predictor, other))
        np.testing.assert_equal(first, second)


@pytest.mark.slow
@pytest.mark.extended
def test_large_graph_without_gain_is_not_reranked(monkeypatch):
    monkeypatch.setattr("tfkge.training.post_training._LARGE_FACT_COUNT", 1000)
    predictor = tfkge.fit(make_random_graph(entities=300, triples=3000), **SETTINGS)
    answers, expected = (predictor.predict("e1", "r0", evidence=x) for x in (True, False))
    np.testing.assert_array_equal(answers["score"], expected["score"])
    assert 0 < np.mean(predictor.discover("r0")["probability"]) < 0.05
    assert "because" in predictor.predict("e1", "r0", explain=True).columns


@pytest.mark.slow
def test_small_validation_split_disables_reranking(caplog):
    with caplog.at_level(logging.INFO):
        predictor = tfkge.fit(make_random_graph(), **SETTINGS)
    assert "needs at least 50 validation facts" in caplog.text
    with_evidence, without = (predictor.predict("e1", "r0", evidence=x) for x in (True, False))
    assert with_evidence["tail"] == without["tail"]
    assert "because" in predictor.predict("e1", "r0", explain=True).columns


@pytest.mark.slow
def test_empty_validation_split_gives_no_probabilities():
    settings = SETTINGS | {"evidence": False, "eval_every": 0, "valid_fraction": 0}
    graph = make_random_graph()
    predictor = tfkge.fit(dataclasses.replace(graph, valid=graph.valid[:0]), **settings)
    assert predictor.assumption is None
    assert "probability" not in predictor.predict("e1", "r0").columns


def test_single_outlier_is_not_significant():
    ranks = np.full(200, 10.0)
    outlier, better = ranks.copy(), ranks - 1
    outlier[0], better[::5] = 1, 11
    assert not is_significant_improvement(outlier, ranks)
    assert is_significant_improvement(better, ranks)


@pytest.mark.slow
@pytest.mark.extended
def test_split_by_pair_does_not_penalize_missing_mirrors():
    """Friendship is symmetric within groups of 8, but some pairs are recorded one way only."""
    random = np.random.default_rng(0)
    pairs = [(a, b) for a in range(400) for b in range(a // 8 * 8, a) if random.random() < 0.7]
    facts = [(f"e{a}", "friend", f"e{b}") for a, b in pairs]
    mirrors = [fact[::-1] for fact in facts]
    missing, recorded = mirrors[::10], [x for index, x in enumerate(mirrors) if index % 10]
    predictor = tfkge.fit(facts + recorded, test=False, **SETTINGS)
    assert predictor.metrics["valid"]["mrr"] > predictor.metrics["embedding"]["valid"]["mrr"]
    results = predictor.predict_many(missing)
    assert np.mean(1 / results["rank"]) > 0.4
    assert np.median(results["probability"]) > 0.05
