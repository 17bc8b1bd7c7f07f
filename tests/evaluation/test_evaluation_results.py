import dataclasses
import json
import types

import numpy as np
import pytest
from synthetic import (
    ENTITIES,
    RELATIONS,
    list_answers,
    make_fake_model,
    make_fake_predictor,
    make_random_graph,
    make_random_table,
    to_labels,
    use_small_tiles,
)

from tfkge import Predictor, UserError
from tfkge.api.comparison import Comparison
from tfkge.data import load_graph
from tfkge.data.facts import add_reciprocals, isin_rows
from tfkge.data.graph import SPLITS

GRAPH, TABLE = make_random_graph(), make_random_table(levels=8)
LISTED = list(range(5, 22))


def run_evaluation(graph=GRAPH, **arguments):
    return make_fake_predictor(TABLE, graph).evaluate(dataset=graph, **arguments)


def compute_reference_rank(scores, query, restriction):
    entity, relation, answer = query
    if restriction == "observed":
        scores = np.where(
            np.isin(range(ENTITIES), list_answers(GRAPH.train, None, relation)), scores, -99
        )
    pool = LISTED if restriction == "listed" else range(ENTITIES)
    others = scores[list(set(pool) - set(list_answers(GRAPH.all_triples(), entity, relation)))]
    return 1 + np.sum(others > scores[answer]) + np.sum(others == scores[answer]) / 2


@pytest.mark.parametrize("reranks", [False, True])
@pytest.mark.parametrize("restriction", [None, "observed", "listed"])
def test_metrics_match_reference_ranking(restriction, reranks, monkeypatch):
    use_small_tiles(monkeypatch)
    held_out = make_fake_model(TABLE, GRAPH, reranks, known_facts=GRAPH.train)
    candidates = [f"e{i}" for i in LISTED] if restriction == "listed" else restriction
    result = Predictor(held_out).evaluate(dataset=GRAPH, candidates=candidates)
    values = json.loads(json.dumps(result.as_dict()))

    queries = add_reciprocals(GRAPH.test, RELATIONS)
    if restriction == "listed":
        queries = queries[np.isin(queries[:, 2], LISTED)]
        assert values["skipped_queries"] == 2 * len(GRAPH.test) - len(queries) > 0
    counts = [np.bincount(list_answers(GRAPH.train, None, r), minlength=ENTITIES) for r in range(6)]
    model = np.zeros(len(queries))
    for row, (e, r, a) in enumerate(queries):
        pools = {None: range(ENTITIES), "observed": list_answers(GRAPH.train, None, r)}
        scores = held_out.program.compute_final_scores((e, r), pools.get(restriction, LISTED))
        model[row] = 1 / compute_reference_rank(scores, (e, r, a), restriction)
    embedding_mrr = np.mean(
        [1 / compute_reference_rank(TABLE[q[0], q[1]], q, restriction) for q in queries]
    )
    assert values.get("embedding", values)["mrr"] == pytest.approx(embedding_mrr)
    assert ("embedding" in values) == reranks
    baseline = np.array([1 / compute_reference_rank(counts[q[1]], q, restriction) for q in queries])
    assert values["mrr"] == pytest.approx(model.mean())
    assert values["popularity"]["mrr"] == pytest.approx(baseline.mean())
    assert values["per_direction"]["head"]["mrr"] == pytest.approx(model[queries[:, 1] >= 3].mean())
    assert len(result.per_relation) == 2 * RELATIONS
    for row in result.per_relation:
        is_selected = queries[:, 1] == int(row["relation"][1]) + RELATIONS * (
            row["asked_for"] == "head"
        )
        assert row["mrr"] == pytest.approx(model[is_selected].mean())
        assert row["popularity_mrr"] == pytest.approx(baseline[is_selected].mean())
        assert values["per_relation"][row["relation"]][row["asked_for"]]["mrr"] == row["mrr"]
    assert (
        ("Restricted" in str(result))
        == (f"{restriction}_candidates" in values)
        == bool(restriction)
    )


def compute_reference_list_metrics(table, graph, relation=None):
    """Sorts each distinct query's whole list, without its train and valid answers."""
    gains, recalls = [], []
    for e, r in {
        (e, r) for e, r, _ in add_reciprocals(graph.test, RELATIONS) if relation in (None, r)
    }:
        relevant = set(list_answers(graph.test, e, r))
        filtered = list_answers(np.concatenate([graph.train, graph.valid]), e, r)
        top = [a for a in np.argsort(-table[e, r]) if a not in filtered][:10]
        gain = sum(1 / np.log2(i + 2) for i, a in enumerate(top) if a in relevant)
        gains.append(gain / sum(1 / np.log2(i + 2) for i in range(min(10, len(relevant)))))
        recalls.append(len(relevant.intersection(top)) / len(relevant))
    return pytest.approx([np.mean(gains), np.mean(recalls)])


def test_ndcg_and_recall_match_reference_lists():
    graph = make_random_graph(triples=1000)
    graph = dataclasses.replace(graph, train=graph.test, test=graph.train)  # over 10 answers
    table = np.random.default_rng(0).permutation(ENTITIES**2 * 6).reshape(ENTITIES, 6, ENTITIES)
    values = make_fake_predictor(table, graph).evaluate(dataset=graph).as_dict()
    assert max(len(list_answers(graph.test, e, 4)) for e in range(ENTITIES)) > 10
    for metrics, relation in [(values, None), (values["per_relation"]["r1"]["head"], 4)]:
        expected = compute_reference_list_metrics(table, graph, relation)
        assert [metrics["ndcg@10"], metrics["recall@10"]] == expected


@pytest.mark.parametrize("as_list", [False, True])
def test_leaked_triples_are_counted_with_the_mrr_of_the_others(as_list):
    graph = make_random_graph(entities=100, triples=300)
    table, reverses = make_random_table(entities=100), graph.all_triples()[:, ::-1]
    reverses = reverses[~isin_rows(reverses, graph.all_triples())][:-20]
    graph = dataclasses.replace(graph, train=np.concatenate([graph.train, reverses]))
    predictor = make_fake_predictor(table, graph, known_facts=graph.train)
    result = predictor.evaluate(dataset=to_labels(graph, graph.test) if as_list else graph)
    is_leaked = isin_rows(graph.test[:, ::-1], graph.train)
    values, expected = result.as_dict(), np.mean(1 / result.ranks[np.tile(~is_leaked, 2)])
    assert values["leaked_triples"] == values["per_direction"]["head"]["leaked_triples"]
    assert 0 < values["leaked_triples"] == is_leaked.sum() < len(graph.test)
    assert values["unleaked_mrr"] == pytest.approx(expected)
    assert f"MRR of {expected:.4f}" in str(result)
    assert run_evaluation().metrics["leaked_triples"] == 0


def test_sampling_is_labelled_everywhere():
    result = run_evaluation(eval_candidates=9)
    values = result.as_dict()
    parts = [values, values["popularity"], values["neighborhood"], *values["per_relation"].values()]
    parts += [*values["per_direction"].values(), *result.summary, *result.per_relation]
    assert {part["sampled_candidates"] for part in parts} == {9}
    assert "Sampled" in str(result)
    assert values["mr"] < run_evaluation().metrics["mr"]


def test_triples_with_unseen_entities_are_counted_and_kept():
    unseen_entity = GRAPH.test[0, 0]
    train = GRAPH.train[(GRAPH.train[:, ::2] != unseen_entity).all(1)]
    result = run_evaluation(dataclasses.replace(GRAPH, train=train))
    seen = set(train[:, ::2].ravel())
    assert result.unseen_triples == sum(not {h, t} <= seen for h, _, t in GRAPH.test) > 0
    assert result.metrics["queries"] == 2 * len(GRAPH.test)
    assert "absent from training" in str(result)


def test_export_warns_on_other_splits(caplog):
    predictor = make_fake_predictor(TABLE, GRAPH, known_facts=None)
    predictor.evaluate(dataset=GRAPH)
    assert "not the splits" not in caplog.text
    swapped = dataclasses.replace(GRAPH, valid=GRAPH.test, test=GRAPH.valid)
    predictor.evaluate(dataset=swapped)
    assert "not the splits" in caplog.text


@pytest.mark.parametrize(
    ("changes", "is_own_graph"),
    [
        ({"reranks": True}, True),
        ({"reranks": True}, False),
        ({}, False),
        ({"learnt": SPLITS}, True),
        ({"learnt": SPLITS}, False),
        ({"learnt": SPLITS, "known_facts": None}, True),
        ({"learnt": SPLITS, "known_facts": None}, False),
    ],
)
def test_export_refuses_triples_that_it_has_seen(changes, is_own_graph):
    dataset = GRAPH if is_own_graph else to_labels(GRAPH, GRAPH.test)
    with pytest.raises(UserError, match="exported with held_out=True"):
        make_fake_predictor(TABLE, GRAPH, **changes).evaluate(dataset=dataset)


def test_refitted_export_with_facts_evaluates_unseen_triples():
    known = np.concatenate([GRAPH.train, GRAPH.valid])
    predictor = make_fake_predictor(TABLE, GRAPH, learnt=SPLITS, known_facts=known)
    assert (
        predictor.evaluate(dataset=to_labels(GRAPH, GRAPH.test)).metrics == run_evaluation().metrics
    )


@pytest.mark.parametrize("split_by", ["pair", "triple"])
def test_export_recovers_its_split_from_the_source_list(split_by, caplog):
    facts = to_labels(GRAPH, np.concatenate([GRAPH.train, GRAPH.train[:, ::-1]]))
    graph = load_graph(facts, split_by=split_by)
    predictor = make_fake_predictor(TABLE, graph, known_facts=None)
    assert predictor.evaluate(dataset=facts).metrics == run_evaluation(graph).metrics
    assert "not the splits" not in caplog.text


def test_invalid_arguments_raise():
    with pytest.raises(UserError, match="Give dataset"):
        make_fake_predictor(TABLE, GRAPH).evaluate()
    with pytest.raises(UserError, match="test split is empty"):
        run_evaluation(dataclasses.replace(GRAPH, test=GRAPH.test[:0]))
    with pytest.raises(UserError, match="not both"):
        run_evaluation(candidates=["e1"], eval_candidates=5)


def test_classification_takes_each_relations_threshold_from_validation():
    graph = make_random_graph(entities=100, triples=1500)
    table = np.zeros((100, 2 * RELATIONS, 100)) + np.tile([0, 1, 2], 2)[:, None]
    table[tuple(add_reciprocals(graph.all_triples(), RELATIONS).T)] += 1.5
    false = {
        f"{name}_negatives": graph.split(name) + np.int32([0, 0, 50]) for name in ("valid", "test")
    }
    graph = dataclasses.replace(graph, **false)
    assert make_fake_predictor(table, graph).evaluate(dataset=graph).classification == {
        "accuracy": 1,
        "f1": 1,
        "triples": 2 * len(graph.test),
    }
    # A threshold that saw the test split would follow this shift.
    table[tuple(add_reciprocals(np.vstack([graph.test, graph.test_negatives]), RELATIONS).T)] += 10
    shifted = make_fake_predictor(table, graph).evaluate(dataset=graph).as_dict()["classification"]
    assert (shifted["accuracy"], shifted["f1"]) == pytest.approx((0.5, 2 / 3))


def test_comparison_marks_sampled_and_leaked_rows(monkeypatch):
    model = types.SimpleNamespace(count_params=lambda: 1)
    monkeypatch.setattr("tfkge.api.comparison.get_cpu_seconds", lambda _: 1.0)
    metrics = run_evaluation().metrics | {"leaked_triples": 7, "unleaked_mrr": 0.25}
    runs = {
        name: [
            types.SimpleNamespace(
                metrics={"test": metrics | extra}, history=[], build_model=lambda **_: model
            )
        ]
        for name, extra in {"exact": {}, "sampled": {"sampled_candidates": 9}}.items()
    }
    table = Comparison(runs, "test")
    assert (table["sampled_candidates"], table["leaked_triples"]) == ([None, 9], [7, 7])
    header, exact, sampled = (x for x in table.to_latex().splitlines() if "&" in x)
    assert "Unleaked MRR & Leaked triples" in header and "0.250 & 7" in exact
    assert "Sampled candidates" in header and "Sampled candidates" in str(table)
    assert exact.endswith(r"& all \\") and sampled.endswith(r"& 9 \\")
