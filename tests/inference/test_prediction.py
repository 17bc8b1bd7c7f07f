import logging

import numpy as np
import pandas as pd
import pytest
from synthetic import (
    ENTITIES,
    RELATIONS,
    list_answers,
    make_fake_model,
    make_fake_predictor,
    make_random_graph,
    make_random_table,
    use_small_tiles,
)

from tfkge import Predictor, UserError
from tfkge.data import Vocabulary

GRAPH = make_random_graph()
FACTS = GRAPH.all_triples()
LISTED = [17, 3, 4, 29, 8, 9, 3, 21, 0, 12]


@pytest.fixture(autouse=True)
def patch_tile_sizes(monkeypatch):
    use_small_tiles(monkeypatch)


@pytest.fixture
def predictor():
    return make_fake_predictor(make_random_table(), GRAPH)


@pytest.mark.parametrize(("levels", "reranks"), [(1, False), (4, False), (1000, False), (4, True)])
@pytest.mark.parametrize("top_k", [1, 5, 12, 10**12])
@pytest.mark.parametrize("restriction", [None, "observed", "listed"])
@pytest.mark.parametrize("include_known", [False, True])
def test_top_k_matches_full_sort(levels, reranks, top_k, restriction, include_known):
    model = make_fake_model(make_random_table(levels), GRAPH, reranks)
    queries = [(e, r) for e in (20, 0, 4, 28, 0, 12) for r in range(2 * RELATIONS)]
    rows = [
        (f"e{e}", f"r{r}", "?") if r < RELATIONS else (None, f"r{r - RELATIONS}", f"e{e}")
        for e, r in queries
    ]
    candidates = [f"e{i}" for i in LISTED] if restriction == "listed" else restriction
    results = Predictor(model).predict_many(
        rows, top_k=top_k, candidates=candidates, include_known=include_known
    )

    expected = []
    for number, (e, r) in enumerate(queries, 1):
        pools = {None: range(ENTITIES), "observed": list_answers(FACTS, None, r), "listed": LISTED}
        known = list_answers(FACTS, e, r)
        allowed = set(pools[restriction]) - set([] if include_known else known)
        scores = model.program.compute_final_scores((e, r), pools[restriction])
        for rank, (score, a) in enumerate(sorted((-scores[a], a) for a in allowed)[:top_k], 1):
            head, tail = (e, a) if r < RELATIONS else (a, e)
            row = {"query": number, "rank": rank, "head": f"e{head}"}
            row |= {"relation": f"r{r % RELATIONS}", "tail": f"e{tail}", "score": -score}
            row |= {"known": a in known} if include_known else {}
            expected.append(row | ({"candidates": restriction} if restriction else {}))
    assert list(results) == expected


def test_complete_triple_has_rank_and_score_of_its_tail(predictor):
    for row in predictor.predict("e20", "r1", top_k=4):
        assert list(predictor.predict("e20", "r1", row["tail"])) == [row | {"known": False}]
        assert predictor.score([("e20", "r1", row["tail"])])["score"] == [row["score"]]


def test_complete_triple_is_ranked_inside_and_outside_shortlist():
    model = make_fake_model(make_random_table(), GRAPH, reranks=True)
    scores, known = (
        model.program.compute_final_scores((20, 1), range(ENTITIES)),
        list_answers(FACTS, 20, 1),
    )
    others = np.delete(scores, known)
    results = Predictor(model).predict_many([("e20", "r1", f"e{t}") for t in range(ENTITIES)])
    ranks = [int(1 + np.sum(others > x) + np.sum(others == x) / 2) for x in scores]
    assert results["rank"].tolist() == ranks
    assert results["score"].tolist() == scores.tolist()
    assert np.flatnonzero(results["known"]).tolist() == sorted(known) != []


def test_evidence_false_skips_reranking(predictor):
    reranking = make_fake_predictor(make_random_table(), GRAPH, reranks=True)
    assert list(reranking.predict("e2", "r1", evidence=False)) == list(
        predictor.predict("e2", "r1")
    )
    assert reranking.predict("e2", "r1")["tail"] != predictor.predict("e2", "r1")["tail"]


@pytest.mark.parametrize("include_known", [False, True])
def test_relation_query_ranks_both_directions(include_known, monkeypatch):
    monkeypatch.setattr("tfkge.inference.prediction._TRIPLE_BATCH_SIZE", 2 * RELATIONS)
    table, (head, _, tail) = make_random_table(), FACTS[0].tolist()
    pairs = [(head, tail), (7, 7), (tail, head)]
    rows = [(f"e{a}", "?", f"e{b}") for a, b in pairs]
    results = make_fake_predictor(table, GRAPH).predict_many(
        rows, top_k=4, include_known=include_known
    )

    expected = []
    for number, (a, b) in enumerate(pairs, 1):
        links = {(h, r, t) for r in range(RELATIONS) for h, t in [(a, b), (b, a)]}
        links -= set() if include_known else set(map(tuple, FACTS.tolist()))
        best = sorted(links, key=lambda x: -table[x] - table[x[2], x[1] + RELATIONS, x[0]])[:4]
        expected += [(number, f"e{h}", f"r{r}", f"e{t}", table[h, r, t]) for h, r, t in best]
    names = "query", "head", "relation", "tail", "score"
    assert [tuple(map(row.get, names)) for row in results] == expected


def test_relation_query_logs_excluded_known_facts(predictor, caplog):
    head, relation, tail = FACTS[0]
    with caplog.at_level(logging.INFO, "tfkge"):
        predictor.predict(head=f"e{tail}", tail=f"e{head}")
    assert f"e{head} r{relation} e{tail}" in caplog.text.partition("known facts: ")[2]


def test_query_file_mixes_all_query_types(predictor, tmp_path):
    rows = [("e1", "?", "e2"), ("e3", "r1", "e4"), ("?", "r2", "e5"), ("e1", "?", "e2")]
    (tmp_path / "q.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    results = predictor.predict_many(tmp_path / "q.tsv", top_k=2, include_known=True)
    assert list(results) == [
        answer | {"query": number}
        for number, row in enumerate(rows, 1)
        for answer in predictor.predict(*row, top_k=2, include_known=True)
    ]


def test_exclude_self_in_both_directions():
    predictor = make_fake_predictor(make_random_table() + 5000 * np.eye(ENTITIES)[:, None], GRAPH)
    for source, target in [("head", "tail"), ("tail", "head")]:
        query = {source: "e2", "relation": "r1"}
        first, *others = predictor.predict(**query, top_k=4)[target]
        assert first == "e2"
        assert predictor.predict(**query, top_k=3, exclude_self=True)[target] == others


def test_invalid_lines_are_reported_and_keep_query_numbers(predictor, tmp_path):
    lines = ["head,relation,tail", "e1,r0,?", "", "ee2,r0,?", "?,r0,?", "e3,r1,e4", "?,r2,e5"]
    (tmp_path / "q.csv").write_text("\n".join([*lines, *["e1,nothing,?"] * 8]))
    results = predictor.predict_many(tmp_path / "q.csv", top_k=2)
    assert results["query"].tolist() == [1, 1, 4, 5, 5]
    assert results["head"][3:] == predictor.predict(None, "r2", "e5", top_k=2)["head"]
    assert "line 4: Unknown entity 'ee2'. Did you mean 'e2'" in results.problems[0]
    assert "line 5: A query needs two of" in results.problems[1]
    assert len(results.problems) == 10
    assert "line 15" in results.problems[-1] and "'nothing'" in results.problems[-1]


def test_dataframe_is_read_by_column_name(predictor):
    frame = pd.DataFrame({"tail": [np.nan, "e5"], "head": ["e1", "?"], "relation": ["r0", "r2"]})
    expected = predictor.predict_many([("e1", "r0", "?"), ("?", "r2", "e5")])
    assert len(expected) == 20
    assert predictor.predict_many(frame).to_pandas().equals(expected.to_pandas())


@pytest.mark.parametrize("rows", [[], [("nobody", "r0", "?")]])
@pytest.mark.parametrize("candidates", [None, "observed"])
def test_no_valid_queries_gives_empty_table(predictor, rows, candidates):
    results = predictor.predict_many(rows, candidates=candidates)
    assert len(results) == 0
    assert results.columns[:6] == ["query", "rank", "head", "relation", "tail", "score"]


def test_display_names_in_queries_and_results():
    labels = ["?", *GRAPH.entities.labels[1:]]
    entities = Vocabulary(labels, names=[f"name of {label}" for label in labels])
    predictor = make_fake_predictor(make_random_table(), GRAPH, entities=entities)
    results = predictor.predict("name of e7", "r0")
    assert set(results["head"]) == {"e7"}
    assert results["tail_name"] == [f"name of {label}" for label in results["tail"]]
    assert set(predictor.predict(head="?", relation="r0")["head"]) == {"?"}


def test_iri_local_name_resolves_unless_ambiguous():
    labels = [f"http://example.org/{'ab'[i % 2]}/Band_{max(i, 1)}" for i in range(ENTITIES)]
    relations = Vocabulary([f"http://example.org/terms#r{i}" for i in range(RELATIONS)], "relation")
    predictor = make_fake_predictor(
        make_random_table(), GRAPH, entities=Vocabulary(labels), relations=relations
    )
    row = next(iter(predictor.predict("Band_7", "r0")))
    assert (row["head"], row["head_name"], row["relation_name"]) == (labels[7], "Band_7", "r0")
    assert row["tail"].endswith("/" + row["tail_name"])
    with pytest.raises(UserError, match=f"{labels[0]}.*{labels[1]}"):
        predictor.predict("Band_1", "r0")


def test_integer_labels_in_dataframe_with_missing_values():
    entities = Vocabulary(list(map(str, range(ENTITIES))))
    predictor = make_fake_predictor(make_random_table(), GRAPH, entities=entities)
    frame = pd.DataFrame({"head": [3, None], "relation": "r0", "tail": [None, 5]})
    expected = predictor.predict_many([("3", "r0", "?"), ("?", "r0", "5")])
    assert list(predictor.predict_many(frame)) == list(expected) != []
    with pytest.raises(UserError, match="delimiter='tab' does not apply"):
        predictor.predict_many(frame, delimiter="tab")


def test_known_fact_has_probability_one():
    curves = {"slopes": [[0.001, 0.001]] * 6, "intercepts": [-9] * 6, "known_is_certain": True}
    predictor = make_fake_predictor(make_random_table(), GRAPH, calibration=curves)
    results = predictor.predict("e20", "r1", top_k=ENTITIES, include_known=True)
    assert results["known"].any()
    assert (results["probability"] == 1).tolist() == results["known"].tolist()


def test_format_1_platt_scaling_depends_on_direction():
    calibration = {"slopes": [[0.01, 0]] * 6, "intercepts": [-9, -9, -9, -9, -12, -9]}
    predictor = make_fake_predictor(make_random_table(), GRAPH, calibration=calibration)
    for query, intercept in [(("e1", "r1", None), -9), ((None, "r1", "e1"), -12)]:
        results = predictor.predict(*query)
        expected = 1 / (1 + np.exp(-0.01 * results["score"] - intercept))
        np.testing.assert_allclose(results["probability"], expected, rtol=1e-5)


def test_unknown_candidates_are_counted(predictor, caplog, tmp_path):
    (tmp_path / "list.txt").write_text("e20\nwho\ne21\n")
    results = predictor.predict("e1", "r0", candidates=tmp_path / "list.txt")
    assert sorted(results["tail"]) == ["e20", "e21"]
    assert "Skipped 1 of 3 candidates. Unknown entity 'who'" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        ({}, {"top_k": 0}, "at least 1"),
        ({}, {"head": None}, "needs two of"),
        ({}, {"relation": ""}, "needs two of"),
        ({}, {"candidates": "e3"}, "does not exist"),
        ({}, {"candidates": []}, "empty"),
        ({}, {"candidates": ["who"]}, "None of the candidates"),
        ({"known_facts": None}, {"candidates": "observed"}, "include_facts"),
        ({}, {"relation": None, "tail": "e2", "candidates": ["e1"]}, "a query for a relation"),
        ({}, {"explain": True}, "needs a model with evidence"),
        ({}, {"explain": True, "evidence": False}, "omit evidence=False"),
    ],
)
def test_invalid_arguments_raise_user_error(overrides, arguments, message):
    predictor = make_fake_predictor(make_random_table(), GRAPH, **overrides)
    with pytest.raises(UserError, match=message):
        predictor.predict(**{"head": "e1", "relation": "r0"} | arguments)


def test_score_raises_on_invalid_row(predictor):
    with pytest.raises(UserError, match="Query 2: Unknown entity"):
        predictor.score([("e1", "r0", "e2"), ("e1", "r0", "who")])
    with pytest.raises(UserError, match="Triple 1 has an unknown part"):
        predictor.score([("e1", "r0", "?")])


def test_result_exceeding_memory_raises(monkeypatch):
    monkeypatch.setattr("tfkge.utils.limits.get_memory_limit", lambda: 10**8)
    predictor = make_fake_predictor(make_random_table(), GRAPH, known_facts=None)
    with pytest.raises(UserError, match=r"1,500,000 rows needs about 0.3 GB.*top_k"):
        predictor.predict_many([("e1", "r0", "?")] * 50_000, top_k=10**9)


def test_non_finite_score_raises():
    predictor = make_fake_predictor(make_random_table() * np.nan, GRAPH)
    with pytest.raises(UserError, match="not a finite number"):
        predictor.predict("e1", "r0")
    with pytest.raises(UserError, match="not a finite number"):
        predictor.discover("r0")
