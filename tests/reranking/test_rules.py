"""Rule mining, path search and features, against exhaustive enumeration of the paths."""

import collections

import numpy as np
import pytest
from synthetic import (
    ENTITIES,
    RELATIONS,
    list_answers,
    make_fake_model,
    make_random_graph,
    make_random_table,
)

from tfkge.backend import tf
from tfkge.data.facts import FactIndex, add_reciprocals
from tfkge.reranking import mining
from tfkge.reranking.config import FORMAT_2_RANKER_COLUMNS, MASK_PENALTY, SearchConfig
from tfkge.reranking.facts import FactTensors
from tfkge.reranking.index_arrays import build_fact_arrays, build_rule_trie
from tfkge.reranking.path_search import BeamConfig, search_paths
from tfkge.reranking.scores import RerankedBackend, Shortlists
from tfkge.reranking.shortlist import build_shortlist, merge_scores

FACTS = make_random_graph().train
EDGES = add_reciprocals(FACTS, RELATIONS).tolist()


def list_simple_paths(start, length):
    """Lists the (entities, relations) of every path that visits no entity twice."""
    paths = [((start,), ())]
    for _ in range(length):
        paths = [
            ((*entities, end), (*relations, relation))
            for entities, relations in paths
            for head, relation, end in EDGES
            if head == entities[-1] and end not in entities
        ]
    return paths


def count_exhaustively(length):
    hits, cases = collections.Counter(), collections.Counter()
    for entity, query_relation in {(entity, relation) for entity, relation, _ in EDGES}:
        for entities, relations in list_simple_paths(entity, length):
            if relations != (query_relation,):
                cases[query_relation, *relations] += 1
                hits[query_relation, *relations] += [entity, query_relation, entities[-1]] in EDGES
    return {rule: (count, cases[rule]) for rule, count in hits.items() if count >= 2}


def index_rules(rules):
    keys = [tuple(x for x in row if x != mining.NO_STEP) for row in rules.relations.tolist()]
    return dict(
        zip(keys, zip(rules.hits, rules.cases, rules.confidences, strict=True), strict=True)
    )


def mine_and_index():
    rules = mining.count_rules(FACTS, ENTITIES, RELATIONS, (1, 2, 3))
    arrays = build_fact_arrays(FactIndex.from_triples(FACTS, RELATIONS), ENTITIES)
    arrays |= build_rule_trie(rules, RELATIONS)
    return rules, FactTensors({name: tf.constant(x) for name, x in arrays.items()}, RELATIONS)


@pytest.mark.parametrize("length", [1, 2, 3])
def test_hits_are_exact_on_small_graph(length):
    actual = index_rules(mining.count_rules(FACTS, ENTITIES, RELATIONS, (length,)))
    expected = count_exhaustively(length)
    assert expected
    assert {rule: x[0] for rule, x in actual.items()} == {r: x[0] for r, x in expected.items()}
    # The last step is counted, not enumerated, so it includes a few cycles.
    excess = np.array([actual[rule][1] / cases for rule, (_, cases) in expected.items()])
    assert excess.min() >= 1
    assert np.median(excess) < 1.1


def test_batches_add_up_to_the_counts_of_one(monkeypatch):
    expected = mining.count_rules(FACTS, ENTITIES, RELATIONS, (1, 2, 3))
    monkeypatch.setattr(mining, "_START_BATCH_SIZE", 25)
    actual = mining.count_rules(FACTS, ENTITIES, RELATIONS, (1, 2, 3))
    assert index_rules(actual) == index_rules(expected)


def test_sampled_confidences_approximate_exact_ones(monkeypatch):
    facts = make_random_graph(entities=100, triples=3000).train
    exact = index_rules(mining.count_rules(facts, 100, RELATIONS, (3,)))
    monkeypatch.setattr(mining, "_MAX_SAMPLED_PATHS", 200_000)
    sampled = index_rules(mining.count_rules(facts, 100, RELATIONS, (3,)))
    errors = [abs(sampled[rule][2] / exact[rule][2] - 1) for rule in sampled]
    assert len(sampled) > 0.9 * len(exact)
    assert 0 < np.median(errors) < 0.1


def test_wide_beam_finds_every_rule_path():
    rules, facts = mine_and_index()
    confidences = {rule: x[2] for rule, x in index_rules(rules).items()}
    queries = np.int32(EDGES)[::20, :2]
    results = search_paths(facts, *queries.T, [BeamConfig(4096, 2048, 4096)] * 3)
    compared = 0
    for length, paths in enumerate(results, 1):
        for (entity, query_relation), ends, actual in zip(
            queries.tolist(), paths.end.numpy(), paths.confidence.numpy(), strict=True
        ):
            expected = np.zeros(ENTITIES)
            for entities, relations in list_simple_paths(entity, length):
                expected[entities[-1]] += confidences.get((query_relation, *relations), 0)
            sums = np.bincount(ends[ends >= 0], actual[ends >= 0], ENTITIES)
            np.testing.assert_allclose(sums, expected, rtol=0.01)
            compared += np.count_nonzero(expected)
    assert compared > 100


class TableEmbedding:
    num_entities, table = ENTITIES, np.float32(make_random_table() / -100)
    vectors = np.random.default_rng(0).normal(size=(ENTITIES, 4)).astype(np.float32)

    def score(self, entities, relations, answers):
        return self.table[entities[:, None], relations[:, None], answers]

    def score_reverse(self, entities, relations, answers):
        reciprocals = (relations + RELATIONS) % (2 * RELATIONS)
        return self.table[answers, reciprocals[:, None], entities[:, None]]

    def get_vectors(self, entities):
        return tf.gather(self.vectors, entities)


@pytest.fixture(scope="module")
def shortlisted():
    """Returns queries, their dense scores and known answers, and their shortlist."""
    queries, embedding = np.int32(EDGES)[::40, :2], TableEmbedding()
    scores = embedding.table[*queries.T]
    known = np.float32([np.isin(range(ENTITIES), list_answers(FACTS, *x)) for x in queries])
    inputs = *queries.T, scores + known * MASK_PENALTY, 0.0
    return (
        queries,
        scores,
        known,
        build_shortlist(embedding, mine_and_index()[1], SearchConfig(), *inputs),
    )


def test_feature_columns_match_their_names(shortlisted):
    queries, scores, known, shortlist = shortlisted
    units = TableEmbedding.vectors / np.linalg.norm(TableEmbedding.vectors, axis=1, keepdims=True)
    degrees = np.bincount(FACTS[:, ::2].ravel(), minlength=ENTITIES)
    rules = index_rules(mine_and_index()[0])
    for row, (entity, relation) in enumerate(queries.tolist()):
        mask = shortlist.ids[row].numpy() >= 0
        ids, features = shortlist.ids[row].numpy()[mask], shortlist.features[row].numpy()[mask]
        assert sorted(ids) == np.flatnonzero(known[row] == 0).tolist()
        reciprocal, answers = (relation + RELATIONS) % (2 * RELATIONS), np.flatnonzero(known[row])
        max_confidences = np.zeros(ENTITIES)
        for nodes, relations in list_simple_paths(entity, 2):
            confidence = rules.get((relation, *relations), [0])[-1]
            max_confidences[nodes[-1]] = max(max_confidences[nodes[-1]], confidence)
        expected = {
            "score": scores[row, ids],
            "reverse_score": TableEmbedding.table[ids, reciprocal, entity],
            "is_self": ids == entity,
            "has_direct_link": np.isin(ids, [tail for head, _, tail in EDGES if head == entity]),
            "answer_cosine_mean": (units[ids] @ units[answers].T).mean(1),
            "candidate_log_degree": np.log1p(degrees[ids]),
            "candidate_has_answers": [bool(list_answers(FACTS, x, reciprocal)) for x in ids],
            "entity_log_answer_count": np.log1p(len(answers)),
            "path2_max_confidence": max_confidences[ids],
            "gap": scores[row, ids] - scores[row, ids].max(),
        }
        columns = dict(zip(FORMAT_2_RANKER_COLUMNS, features.T, strict=True))
        for name, values in expected.items():
            np.testing.assert_allclose(columns[name], values, atol=1e-4, err_msg=name)


def test_final_score_is_equal_in_numpy_and_graph(shortlisted):
    queries, scores, known, shortlist = shortlisted
    shortlist = shortlist._replace(ids=np.where(np.arange(128) < 6, shortlist.ids, -1))
    reranked = np.random.default_rng(0).uniform(1, 99, shortlist.ids.shape).astype(np.float32)
    shortlists = Shortlists(queries, shortlist.ids, reranked, shortlist.max_scores.numpy())
    embedding = make_fake_model(TableEmbedding.table, make_random_graph()).backend()
    backend = RerankedBackend(
        embedding, FactIndex.from_triples(FACTS, RELATIONS), shortlists.select
    )
    actual = backend.encode(queries)(np.arange(ENTITIES))
    np.testing.assert_array_equal(actual, merge_scores(scores, known, shortlist, reranked))
    assert (actual == 100).any() and (actual < 0).any()
