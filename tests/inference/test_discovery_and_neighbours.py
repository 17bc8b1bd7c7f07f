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
    use_small_tiles,
)

from tfkge.inference.discovery import discover
from tfkge.inference.pipeline import Pipeline

GRAPH = make_random_graph()
FACTS = GRAPH.all_triples()
LISTED = [17, 3, 4, 29, 8, 9, 3, 21, 0, 12]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    use_small_tiles(monkeypatch)


@pytest.mark.parametrize("levels", [1, 4, 1000])
@pytest.mark.parametrize("top_k", [1, 25, 10**12])
@pytest.mark.parametrize("restricted", [False, True])
def test_discovery_matches_a_full_sort(levels, top_k, restricted):
    table, all_ids = make_random_table(levels), range(ENTITIES)
    heads, tails = (LISTED, list_answers(FACTS, None, 1)) if restricted else (all_ids, all_ids)
    filters = {"heads": [f"e{i}" for i in LISTED], "tails": "observed"} if restricted else {}
    result = make_fake_predictor(table, GRAPH).discover("r1", top_k=top_k, **filters)
    missing = {(h, t) for h in heads for t in set(tails) - {h, *list_answers(FACTS, h, 1)}}
    ranking = sorted((-(table[h, 1, t] + table[t, 1 + RELATIONS, h]) / 2, h, t) for h, t in missing)
    assert [(row["score"], row["head"], row["tail"]) for row in result] == [
        (-score, f"e{h}", f"e{t}") for score, h, t in ranking[:top_k]
    ]


def test_format_1_probability_is_the_mean_logit_of_both_directions():
    table = make_random_table()
    calibration = {"slopes": [[0.002, 0]] * 3 + [[0.006, 0]] * 3, "intercepts": [-1] * 3 + [-5] * 3}
    result = make_fake_predictor(table, GRAPH, calibration=calibration).discover("r0")
    h, t = GRAPH.entities.ids(result["head"]), GRAPH.entities.ids(result["tail"])
    logits = (0.002 * table[h, 0, t] - 1 + 0.006 * table[t, RELATIONS, h] - 5) / 2
    np.testing.assert_allclose(result["probability"], 1 / (1 + np.exp(-logits)), rtol=1e-5)
    assert np.all(np.diff(result["probability"]) <= 0)


@pytest.mark.parametrize("top_k", [1, 40, 10**12])
def test_reranked_discoveries_are_unknown_distinct_and_sorted(top_k):
    curves = {"slopes": [[0.004, 0]] * 6, "intercepts": [-4] * 6}
    predictor = make_fake_predictor(make_random_table(), GRAPH, reranks=True, calibration=curves)
    result = predictor.discover("r1", top_k=top_k)
    triples = [(row["head"], row["relation"], row["tail"]) for row in result]
    missing = ENTITIES * (ENTITIES - 1) - np.sum(FACTS[:, 1] == 1)
    assert len(set(triples)) == len(triples) == min(top_k, missing)
    assert not predictor.predict_many(triples)["known"].any()
    assert np.all(np.diff(result["probability"]) <= 0)
    assert result["probability"].tolist() == predictor.score(triples)["probability"].tolist()


def test_discovery_pairs_an_entity_with_itself_if_the_relation_does():
    table = make_random_table() + 5000 * np.eye(ENTITIES)[:, None]
    result = make_fake_predictor(table, GRAPH, known_facts=np.int32([[0, 0, 0]])).discover("r0")
    assert result["head"] == result["tail"]
    assert "e0" not in result["head"]


def discover_pairs(facts, relation, include_mirrors=False, **changes):
    model = make_fake_model(make_random_table(), GRAPH, known_facts=facts, **changes)
    result = discover(Pipeline(model), relation, 10**6, None, None, False, include_mirrors)
    heads, tails = (GRAPH.entities.ids(result[end]).tolist() for end in ("head", "tail"))
    return list(zip(heads, tails, strict=True)), result


@pytest.mark.parametrize("reranks", [False, True])
def test_undirected_pairs_are_listed_once_and_reverses_on_request(reranks):
    edges = FACTS[(FACTS[:, 1] == 0) & (FACTS[:, 0] > FACTS[:, 2])]
    facts = np.concatenate([edges, edges[5:, ::-1]])
    pairs, result = discover_pairs(facts, "r0", reranks=reranks)
    missing = {(h, t) for h in range(ENTITIES) for t in range(h)} - set(map(tuple, edges[:, ::2]))
    assert sorted((max(pair), min(pair)) for pair in pairs) == sorted(missing)
    assert "mirror" not in result.columns
    assert make_fake_predictor(
        make_random_table(), GRAPH, known_facts=facts, reranks=reranks
    ).discover("r0", top_k=7)["rank"].tolist() == [*range(1, 8)]

    pairs, result = discover_pairs(facts, "r0", include_mirrors=True, reranks=reranks)
    assert sorted(pairs[:5]) == sorted((t, h) for h, _, t in edges[:5])
    assert result["mirror"].tolist() == [True] * 5 + [False] * len(missing)
    assert not discover_pairs(edges, "r0", True, reranks=reranks)[1]["mirror"].any()


def test_inverse_facts_are_excluded_unless_their_relation_is_broader():
    in_country = np.int32([[city, 0, city % 5] for city in range(5, ENTITIES)])
    has_capital = np.int32([[country, 1, country + 5] for country in range(5)])
    facts = np.concatenate([in_country[1:], has_capital])
    assert (5, 0) not in discover_pairs(facts, "r0")[0]
    assert (0, 10) in discover_pairs(facts, "r1")[0]


def test_neighbours_are_the_other_entities_by_cosine():
    predictor = make_fake_predictor(make_random_table(), GRAPH)
    vectors = predictor.vectors(GRAPH.entities.labels)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    result = predictor.neighbours(["e9", "e2"], top_k=4)
    expected = [f"e{i}" for e in (9, 2) for i in np.argsort(-unit @ unit[e])[1:5]]
    assert result["neighbour"] == expected
    assert predictor.neighbours("e9", candidates=["e9", "e1"])["neighbour"] == ["e1"]
