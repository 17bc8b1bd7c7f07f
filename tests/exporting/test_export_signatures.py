"""The outputs of each signature, in TFLite and in SavedModel."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from random_runs import MISSING, RELATIONS, SPECIAL_LABELS, compute_keras_scores

from tfkge.backend import tf
from tfkge.exporting import open_export
from tfkge.models.link_model import EntityRows
from tfkge.serving.protocol import MAX_NEW_FACTS, NO_SCORE

pytestmark = pytest.mark.slow

QUERY = {"entities": [3, 17], "relations": [0, 2], "directions": [0, 1]}
NO_EXCLUSIONS = [[-1], [-1]]
OUT_OF_RANGE = [-1, 60, 2**31 - 1, -(2**31)]


def pad_facts(facts):
    return facts + [[-1] * 3] * (MAX_NEW_FACTS - len(facts))


def call_suggest(export, **inputs):
    defaults = {"new_facts": pad_facts([]), "ranks": range(10), "include_known": [0]}
    return export.call("suggest", **defaults | inputs)


@pytest.fixture(scope="module", params=["model.tflite", "saved_model"])
def export(request, run):
    return open_export(run.path / request.param)


@pytest.fixture(scope="module")
def order(run):
    return np.argsort(-compute_keras_scores(run, **QUERY))


@pytest.mark.parametrize(("k", "returned"), [(1, 1), (7, 7), (0, 0), (-3, 0), (1000, 60)])
def test_k_is_chosen_at_run_time(export, order, k, returned):
    ids = export.call("top_k", **QUERY, k=k, exclude=NO_EXCLUSIONS)["ids"]
    np.testing.assert_array_equal(ids, order[:, :returned])


def test_each_query_has_its_own_exclusions_which_may_repeat(export, order):
    exclude = [[order[0, 0]] * 4, [order[1, 1], *OUT_OF_RANGE[:3]]]
    top = export.call("top_k", **QUERY, k=60, exclude=exclude)
    assert top["ids"].tolist() == [[*order[0, 1:], -1], [order[1, 0], *order[1, 2:], -1]]
    assert top["scores"][:, -1].tolist() == [NO_SCORE] * 2
    assert top["probabilities"][:, -1].tolist() == [0, 0]


def test_the_exclusions_may_be_empty(export, order):
    ids = export.call("top_k", **QUERY, k=3, exclude=np.zeros((2, 0)))["ids"]
    np.testing.assert_array_equal(ids, order[:, :3])


def test_candidates_restrict_the_answers(export, order):
    candidates = [9, 4, 30, 4, 51, *OUT_OF_RANGE]
    ids = export.call("top_k_among", **QUERY, k=5, exclude=[[30], [-1]], candidates=candidates)
    assert ids["ids"].tolist() == [
        [*(entity for entity in order[0] if entity in (9, 4, 51)), -1, -1],
        [*(entity for entity in order[1] if entity in (9, 4, 51, 30)), -1],
    ]


def test_no_candidates_give_no_answers(export):
    top = export.call("top_k_among", **QUERY, k=5, exclude=NO_EXCLUSIONS, candidates=[])
    assert top["ids"].tolist() == NO_EXCLUSIONS


@pytest.mark.parametrize(
    ("name", "invalid_id"),
    [
        *(("entities", invalid_id) for invalid_id in OUT_OF_RANGE),
        ("relations", RELATIONS),
        ("directions", 2),
    ],
)
def test_out_of_range_query_has_no_answers_and_affects_no_other(export, order, name, invalid_id):
    query = QUERY | {name: [invalid_id, QUERY[name][1]]}
    top = export.call("top_k", **query, k=2, exclude=NO_EXCLUSIONS)
    assert top["ids"].tolist() == [[-1, -1], order[1, :2].tolist()]
    for outputs in (
        top,
        export.call("top_k_among", **query, k=2, exclude=NO_EXCLUSIONS, candidates=[1, 2]),
        export.call("score_candidates", **query, candidates=[1, 2]),
        export.call("score_all", **{key: ids[:1] for key, ids in query.items()}),
    ):
        assert set(outputs["scores"][0].tolist()) == {NO_SCORE}
        assert "probabilities" not in outputs or not outputs["probabilities"][0].any()


def test_an_answer_out_of_range_has_no_score_or_vector(export):
    scores = export.call("score_candidates", **QUERY, candidates=[5, *OUT_OF_RANGE])["scores"]
    assert (scores == NO_SCORE).tolist() == [[False] + [True] * 4] * 2
    triples = [[1, 0, 2], [60, 0, 2], [1, RELATIONS, 2], [1, 0, -1]]
    scores = export.call("score_triples", triples=triples)["scores"]
    assert (scores == NO_SCORE).tolist() == [[False] * 2] + [[True] * 2] * 3
    vectors = export.call("vectors", entities=[5, *OUT_OF_RANGE])["vectors"]
    assert np.isfinite(vectors[0]).all() and np.isnan(vectors[1:]).all()


def test_a_triple_has_one_probability_from_either_end(export, run):
    assert [3, 1, 17] not in run.graph.train.tolist()
    outputs = export.call("score_triples", triples=[[3, 1, 17]])
    scores = compute_keras_scores(run, [3, 17], [1, 1], [0, 1])[[0, 1], [17, 3]]
    expected = 1 / (1 + np.exp(-scores @ MISSING["slopes"][1] - MISSING["intercepts"][1]))
    np.testing.assert_allclose(outputs["scores"], [scores], 1e-4)
    np.testing.assert_allclose(outputs["probabilities"], [[expected] * 2], 1e-4)
    query = {"entities": [17], "relations": [1], "directions": [1], "exclude": [[-1]]}
    top = export.call("top_k_among", **query, k=1, candidates=[3])
    np.testing.assert_allclose(top["probabilities"], [[expected]], 1e-4)


def test_recorded_fact_is_known_with_probability_1(export, run):
    head, relation, _ = run.graph.train[0]
    tails = {t for h, r, t in run.graph.train if (h, r) == (head, relation)}
    query = {"entities": [head], "relations": [relation], "directions": [0]}
    top = export.call("top_k", **query, k=60, exclude=[[-1]])
    assert {*top["ids"][top["known"] == 1]} == tails
    # Without a re-ranker, a recorded fact below a suggestion is capped at its probability.
    assert np.array_equal(top["probabilities"][0] == 1, np.cumprod(top["known"][0]))
    assert np.all(np.diff(top["probabilities"]) <= 0)
    scored = export.call("score_triples", triples=run.graph.train)
    assert scored["known"].all() and np.all(scored["probabilities"] == 1)
    others = [x for x in top["ids"][0] if x not in tails]
    assert call_suggest(export, **query, ranks=range(10, 20))["ids"].tolist() == [others[10:20]]


def test_a_new_entity_is_answered_from_its_folded_in_vector(export, run):
    facts = [[0, 0, 5], [0, 0, 9], [2, 1, 30], [RELATIONS, 0, 7], [0, 0, 60]]
    rows = export.call("fold_in", new_facts=pad_facts(facts))
    np.testing.assert_equal(rows, export.call("fold_in", new_facts=pad_facts(facts[:3])))
    model = run.build_model()
    new = EntityRows(np.int32([60]), rows["vectors"], rows["biases"])
    query = model.encode_query(new, *model.gather_query_rows(np.int32([0]), np.int32([0]))[1:])
    scores = model.score(query, model.gather_entity_rows(np.arange(60))).numpy()[0]
    actual = call_suggest(
        export, entities=[-1], relations=[0], directions=[0], new_facts=pad_facts(facts)
    )
    assert actual["ids"][0].tolist() == [x for x in np.argsort(-scores) if x not in (5, 9)][:10]


def test_a_new_entity_without_facts_or_a_rank_past_the_last_has_no_answer(export):
    query = {"relations": [0], "directions": [0]}
    assert (call_suggest(export, entities=[-1], **query)["ids"] == -1).all()
    actual = call_suggest(export, entities=[3], **query, ranks=[59, 60, 200, -1], include_known=[1])
    assert (actual["ids"] >= 0).tolist() == [[True, False, False, False]]


def test_concurrent_calls(export, run):
    def check(count):
        query = {name: ids[:count] for name, ids in queries.items()}
        scores = export.call("score_candidates", **query, candidates=range(60))["scores"]
        np.testing.assert_allclose(scores, expected[:count], 1e-4, 1e-4)
        np.testing.assert_array_equal(export.vectors(np.arange(count)), vectors[:count])

    queries = {"entities": np.arange(40), "relations": np.arange(40) % 3, "directions": [0, 1] * 20}
    expected, vectors = compute_keras_scores(run, **queries), run.build_model().entity_table.numpy()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(1, 40)))


def test_export_with_facts_has_the_runs_ids_and_metadata(export, run):
    assert export.entities.labels == run.graph.entities.labels
    assert export.entities.names == run.graph.entities.names
    assert export.relations == run.graph.relations
    assert export.description["architecture"] == run.build_model().architecture
    assert export.calibration == MISSING | {"known_is_certain": True}
    assert sorted(export.known_facts.tolist()) == sorted(run.graph.train.tolist())


def test_a_saved_model_takes_and_returns_names(run):
    model = tf.saved_model.load(str(run.path / "saved_model/1"))

    def call(signature, **inputs):
        outputs = model.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    query = {
        "entities": ["ten", SPECIAL_LABELS[4], "twin", "nobody"],
        "relations": ["owns"] * 4,
        "directions": ["tails", "heads", "tails", "tails"],
        "exclude": [["ten"], [""], [""], [""]],
    }
    scores = compute_keras_scores(run, [10, 4], [2, 2], [0, 1])
    scores[0, 10] = -np.inf
    best = np.take(run.graph.entities.labels, np.argsort(-scores)[:, :59]).tolist()
    top = call("serving_default", **query, k=59)
    assert [[x.decode() for x in row] for row in top["labels"]] == [*best, [""] * 59, [""] * 59]
    among = call("top_k_among_by_name", **query, k=1, candidates=["e11", "nobody"])
    assert among["names"].tolist() == [[b"twin"], [b"twin"], [b""], [b""]]
    triple = call("score_triples_by_name", triples=[["ten", "owns", "007"]])
    assert triple["scores"][0, 0] == pytest.approx(scores[0, 5], 1e-4)
    vectors = call("vectors_by_name", entities=["007"])["vectors"]
    np.testing.assert_array_equal(vectors, run.build_model().entity_table.numpy()[5:6])
