"""End-to-end checks of the default model on the bundled graph."""

import csv
import itertools

import numpy as np
import pytest
from synthetic import to_labels

import tfkge
from tfkge.data.facts import invert_triples, isin_rows
from tfkge.inference.pipeline import Pipeline
from tfkge.storage.run_model import RunModel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def predictor(geo_run):
    return tfkge.load(geo_run)


def test_reranking_beats_embedding(predictor):
    metrics = predictor.metrics
    for split in ("valid", "test"):
        assert metrics[split]["mrr"] > metrics["embedding"][split]["mrr"] + 0.02


def test_known_facts_have_probability_one(predictor):
    graph = predictor.run.graph
    scored = predictor.score(to_labels(graph, graph.all_triples()[::7]))
    assert min(scored["probability"]) == 1
    in_europe = predictor.predict(relation="in_continent", tail="Europe", include_known=True)
    assert all(in_europe["known"])


def test_refit_raises_scores_of_held_out_facts(predictor):
    run = predictor.run
    models = run.build_model(held_out=True), run.build_model()
    before, after = (model(run.graph.test).numpy() for model in models)
    median = np.median(models[1](run.graph.train))
    assert median - np.percentile(after, 10) < 0.7 * (median - np.percentile(before, 10))


def test_unanswerable_query_has_low_probabilities(predictor):
    for continent in ("Europe", "Asia", "Africa"):
        assert max(predictor.predict(continent, "in_continent")["probability"]) < 0.1


def test_functional_relation_has_no_second_answer(predictor):
    for country in ("Indonesia", "France", "Brazil"):
        assert max(predictor.predict(country, "has_capital")["probability"]) < 0.03


@pytest.mark.parametrize("source", ["geo_run", "geo_export", "geo_plain_export"])
def test_probabilities_never_rise_and_short_lists_are_prefixes(source, request):
    predictor = tfkge.load(request.getfixturevalue(source))
    queries = [(x, "borders", "?") for x in ("Spain", "Peru")] + [("?", "in_country", "Italy")]
    for query, evidence in itertools.product(queries, (True, False)):
        short, long = (
            predictor.predict_many([query], top_k=k, include_known=True, evidence=evidence)
            for k in (5, 400)
        )
        assert list(short) == list(long)[:5]
        assert np.all(np.diff(long["probability"]) <= 0)


def test_discover_lists_the_likeliest_answers_of_all_heads(predictor):
    heads = predictor.entities.labels[:600]
    best = predictor.discover("uses_currency", top_k=15, heads=heads)
    answers = predictor.predict_many([(x, "uses_currency", "?") for x in heads], exclude_self=True)
    np.testing.assert_allclose(best["probability"], -np.sort(-answers["probability"])[:15], 1e-4)


def test_triple_has_its_list_probability_and_nearly_that_of_the_other_direction(geo_run):
    predictor = tfkge.load(geo_run, held_out=True)
    graph, pipeline = predictor.run.graph, Pipeline(RunModel(predictor.run, held_out=True))
    queries = np.unique(graph.test[:, :2], axis=0)
    top = pipeline.select_top_k(queries, 3, pipeline.model.known_index)
    listed = pipeline.compute_list_probabilities(queries, top)
    triples = np.column_stack([queries[top.query], top.answer])[listed > 0.2]
    inverted = invert_triples(triples, len(graph.relations))
    forward, backward = map(pipeline.compute_probabilities, (triples, inverted))
    np.testing.assert_allclose(forward, listed[listed > 0.2], atol=1e-3)
    assert len(triples) > 200 and np.mean(np.abs(forward - backward) <= 0.1) > 0.85


def test_reliability_is_a_count_that_can_be_repeated(geo_run):
    predictor = tfkge.load(geo_run, held_out=True)
    graph, bins = predictor.run.graph, predictor.run.read_json("reliability.json")["bins"]
    with (geo_run / "reliability.tsv").open() as file:
        rows = [x for x in csv.DictReader(file, delimiter="\t") if float(x["probability"]) >= 0.8]
    rows = [(x["entity"], x["relation"], x["answer"], x["asked"]) for x in rows]
    facts = [(e, r, a) if asked == "tail" else (a, r, e) for e, r, a, asked in rows]
    held_out = set(to_labels(graph, np.concatenate([graph.valid, graph.test])))
    assert (bins[-1]["count"], bins[-1]["true_count"]) == (
        len(facts),
        sum(x in held_out for x in facts),
    )
    assert bins[-1]["true_count"] / bins[-1]["count"] == pytest.approx(bins[-1]["stated"], abs=0.05)


def test_explanations_are_paths_of_known_facts(predictor):
    graph = predictor.run.graph
    known = set(to_labels(graph, graph.all_triples()))
    rows = list(predictor.discover("borders", top_k=20, explain=True))
    assert sum(bool(row["because"]) for row in rows) > 10
    for row in rows:
        for path in row["because"]:
            node = row["head"]
            for head, relation, tail in path["facts"]:
                assert (head, relation, tail) in known
                node = {head: tail, tail: head}[node]
            assert node == row["tail"]


def test_reason_for_a_second_capital_names_the_first(predictor):
    (answer,) = predictor.predict("France", "has_capital", "Nantes", explain=True)
    assert answer["because"][0]["conflict"] == ["France", "has_capital", "Paris"]
    assert "But France has_capital Paris already" in str(answer["because"])


def test_explanation_includes_shortest_path(predictor):
    answer = predictor.predict("Lyon", "in_continent", top_k=1, include_known=True, explain=True)
    paths = [path["facts"] for path in answer["because"][0]]
    assert [["Lyon", "in_country", "France"], ["France", "in_continent", "Europe"]] in paths


@pytest.mark.extended
def test_probabilities_are_calibrated_on_test_facts(geo_run):
    run = tfkge.load(geo_run).run
    held_out, graph = tfkge.Predictor(RunModel(run, held_out=True)), run.graph
    predicted, observed = 0, 0
    for relation in graph.relations.labels:
        top = held_out.discover(relation, top_k=150)
        ids = [graph.entities.ids(top["head"]), graph.relations.ids(top["relation"])]
        facts = np.column_stack([*ids, graph.entities.ids(top["tail"])])
        predicted += np.sum(top["probability"])
        observed += 2 * isin_rows(facts, graph.test).sum()  # test holds half of the missing facts
    assert observed > 300
    assert predicted == pytest.approx(observed, rel=0.25)
