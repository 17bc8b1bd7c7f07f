"""Reasons from features: which are selected, and their sentences."""

import numpy as np
import pytest
from features.feature_tables import make_table

from tfkge.backend import tf
from tfkge.features.index import build_feature_index
from tfkge.features.preprocessing import preprocess
from tfkge.features.reason_codes import format_reason
from tfkge.features.reasons import MAX_KNOWN_ANSWERS, fit_reason_scores, select_reasons
from tfkge.features.tensors import FeatureTensors

_KINDS = {"name": "name", "summary": "text", "genre": "category", "location": "location"}
_COUNT = 200
MENTIONS, SAME_GENRE, NEAR, LIKES, RANDOM, GENRE_HUB, REGION_HUB = range(7)


@pytest.fixture(scope="module")
def explain():
    """Entity `i` is 1 degree from `i + 1`, and has the genre of `i + 10`. 0 mentions 50."""
    ids, rng = np.arange(_COUNT), np.random.default_rng(0)
    mentioned = rng.permutation(_COUNT)
    mentioned[mentioned == 50], mentioned[0] = mentioned[0], 50
    rows = [
        {"name": f"e{i}", "summary": f"a kind of e{mentioned[i]}", "genre": (f"g{i % 10}",)}
        | {"location": [0, i - 100]}
        for i in ids
    ]
    answers = [
        (MENTIONS, mentioned),
        (SAME_GENRE, (ids + 10 * rng.integers(1, 20, _COUNT)) % _COUNT),
        (NEAR, (ids + 1) % _COUNT),
        *((LIKES, 10 * rng.integers(20, size=_COUNT) + mentioned % 10) for _ in range(4)),
        (RANDOM, rng.permutation(_COUNT)),
        (GENRE_HUB, (ids + 1) % 10),
        (REGION_HUB, (ids // 10 * 10 + 105) % _COUNT),
    ]
    triples = np.concatenate([np.stack([ids, 0 * ids + r, x], axis=1) for r, x in answers])
    features = make_table(rows, _KINDS)
    table = preprocess(features)
    arrays = build_feature_index(table)
    arrays |= fit_reason_scores(table.schema, arrays, triples, 7)
    tensors = FeatureTensors(table.schema, {name: tf.constant(x) for name, x in arrays.items()})
    context = table.schema, features, "e{}".format, "e{}".format

    def explain(entity, relation, answer, known=(), peers=()):
        groups = ([*x, *[-1] * (MAX_KNOWN_ANSWERS - len(x))] for x in (known, peers))
        inputs = (tf.constant([x]) for x in (entity, relation, answer, *groups))
        codes = select_reasons(tensors, *inputs).numpy()[0].tolist()
        return [format_reason(x, entity, answer, *context)["text"] for x in codes if x[0] >= 0]

    return explain


def test_only_the_informative_column_of_a_relation_is_a_reason(explain):
    assert explain(0, MENTIONS, 50) == ['The summary of e0 mentions "e50".']
    assert explain(50, MENTIONS + 7, 0) == ['Its summary mentions "e50".']
    assert explain(0, SAME_GENRE, 50) == ['Both have genre "g0".']
    assert explain(0, NEAR, 1) == ["They are 111 km apart."]
    assert explain(0, RANDOM, 50) == explain(0, RANDOM, 1) == []


def test_a_condition_that_does_not_hold_is_no_reason(explain):
    assert explain(0, MENTIONS, 51) == explain(0, SAME_GENRE, 51) == explain(0, NEAR, 90) == []
    assert explain(0, NEAR, -1) == []


def test_a_reason_may_cite_a_known_answer_other_than_the_answer(explain):
    assert explain(0, LIKES, 53, [53, 123]) == ['Like e123, it has genre "g3".']
    assert explain(0, LIKES, 53, [53, 97]) == []


def test_a_many_to_one_answer_cites_a_similar_entity_that_has_it(explain):
    expected = 'Like e23, which has this answer, e153 has genre "g3".'
    assert explain(153, GENRE_HUB, 4, peers=[23, 153]) == [expected]
    assert explain(153, GENRE_HUB, 4, peers=[24, 153]) == []
    expected = "e3 is 111 km from e4, which has this answer."
    assert explain(3, REGION_HUB, 105, peers=[3, 8, 4]) == [expected]
