"""The linear autoencoder of a dense relation, against a dense NumPy reference."""

import numpy as np
import pytest

from tfkge.backend import tf
from tfkge.data.facts import FactIndex
from tfkge.reranking.facts import FactTensors
from tfkge.reranking.features import CandidateBatch, compute_svd_features
from tfkge.reranking.index_arrays import build_fact_arrays
from tfkge.reranking.svd import RANK, build_svd_arrays, select_dense_relation

USERS, ITEMS = 200, 150
ENTITIES = USERS + ITEMS


@pytest.fixture(scope="module")
def likes():
    """Returns a `[USERS, ITEMS]` matrix with `RANK` communities."""
    is_same_community = np.arange(USERS)[:, None] % RANK == np.arange(ITEMS) % RANK
    return is_same_community | (np.random.default_rng(0).random((USERS, ITEMS)) < 0.05)


def list_facts(likes):
    users, items = np.nonzero(likes)
    return np.int32([*zip(users, 0 * users + 1, USERS + items, strict=True), (0, 0, 1)])


def compute_scores(facts, arrays, entity, relation, candidates, entity_count=ENTITIES):
    arrays = arrays | build_fact_arrays(FactIndex.from_triples(facts, 2), entity_count)
    tensors = FactTensors({name: tf.constant(x) for name, x in arrays.items()}, 2)
    ids = (tf.constant([x], tf.int32) for x in (entity, relation, list(candidates)))
    return compute_svd_features(CandidateBatch(None, tensors, *ids, [], None))["svd_score"][0]


def test_scores_are_ridge_regression_in_both_directions(likes):
    facts = list_facts(likes)
    arrays = build_svd_arrays(facts, ENTITIES, select_dense_relation(facts, 2))
    scales = np.outer(likes.sum(1), likes.sum(0)) ** 0.25
    left, values, right = np.linalg.svd(likes / scales, full_matrices=False)
    truncated = left[:, :RANK] * values[:RANK] @ right[:RANK]
    gram, ridge = truncated.T @ truncated, 3 * np.median(values[:RANK] ** 2)
    expected = likes / scales @ np.linalg.solve(gram + ridge * np.eye(ITEMS), gram) * scales
    tails = compute_scores(facts, arrays, 7, 1, range(USERS, ENTITIES))
    heads = compute_scores(facts, arrays, USERS + 9, 3, range(USERS))
    np.testing.assert_allclose(tails, expected[7], atol=2e-3)
    np.testing.assert_allclose(heads, expected[:, 9], atol=2e-3)
    assert not np.any(compute_scores(facts, arrays, 0, 0, range(ENTITIES)))


def test_a_new_user_is_scored_by_its_facts_and_a_new_item_scores_zero(likes):
    facts = list_facts(likes)
    arrays = build_svd_arrays(facts, ENTITIES, select_dense_relation(facts, 2))
    user, item = ENTITIES, ENTITIES + 1
    added = [(user, 1, x) for x in (USERS + 3, USERS + 3 + RANK, item)]
    candidates = [USERS + 3 + 2 * RANK, USERS + 4, item]
    scores = compute_scores(np.int32([*facts, *added]), arrays, user, 1, candidates, ENTITIES + 2)
    assert scores[0] > 3 * abs(scores[1]) and scores[2] == 0


def test_only_a_dense_relation_with_most_facts_is_selected(likes):
    facts = list_facts(likes)
    assert select_dense_relation(facts, 2)[:, 0].tolist() == [0, 1, 0, 1]
    assert select_dense_relation(facts[::2], 2) is None
    facts[:, 1] = np.arange(len(facts)) % 3
    assert select_dense_relation(np.tile(facts, (3, 1)), 3) is None
