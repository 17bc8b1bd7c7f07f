"""The graph's columns and candidates, against a reference that reads the rows themselves."""

import collections

import numpy as np
import pytest
from features.feature_tables import KINDS, make_random_rows, make_table

from tfkge.backend import tf
from tfkge.features.comparison import compare_features, list_comparison_columns
from tfkge.features.index import append_to_feature_index, build_feature_index
from tfkge.features.preprocessing import prepare_raw_input, preprocess
from tfkge.features.raw_input import parse_raw_input
from tfkge.features.retrieval import retrieve_by_terms
from tfkge.features.tensors import FeatureTensors

ROWS = make_random_rows(30)
_RNG = np.random.default_rng(1)
ENTITIES = np.arange(10, dtype=np.int32)
IDS = [_RNG.integers(-1, 30, shape, np.int32) for shape in [(10, 7), (10, 3), (10, 7, 2)]]
IDS[1][0] = IDS[2][:, 0] = -1


def load_tensors(schema, arrays):
    return FeatureTensors(schema, {name: tf.constant(x) for name, x in arrays.items()})


def build_tensors(rows, kinds=KINDS):
    table = preprocess(make_table(rows, kinds))
    return load_tensors(table.schema, build_feature_index(table))


def compute_columns(features, entities=ENTITIES, ids=IDS):
    values = compare_features(features, *map(tf.constant, (entities, *ids))).numpy()
    names = list_comparison_columns(features.schema)
    return dict(zip(names, np.moveaxis(values, -1, 0), strict=True))


class Reference:
    """Compares two rows by their strings and values. None is a comparison with a missing value."""

    def __init__(self, rows):
        self.names = {row["name"] for row in rows if "name" in row}
        groups = "name_words", "affixes", "text", "region", "tags"
        terms = [{term for x in groups for term in self.list_terms(row, x)} for row in rows]
        counts = collections.Counter(term for row in terms for term in row)
        self.idf = {x: round(12 * np.log1p(len(rows) / count)) for x, count in counts.items()}

    def list_terms(self, row, group):
        if group == "text":
            return self.list_terms(row, "summary") + self.list_terms(row, "notes")
        if group in ("region", "tags"):
            return [f"{group}={value}" for value in row.get(group, ())]
        words = row.get(group if group in KINDS else "name", "").split()
        if group == "affixes":
            return list({affix for word in words for affix in (word[:4], word[-4:])})
        terms = []
        for index, word in enumerate(words):
            bigram = " ".join(words[index : index + 2])
            terms += [word, bigram] if bigram in self.names else [word]
        return list(dict.fromkeys(terms))

    def compute_cosine(self, left, right, left_group, right_group):
        a, b = self.list_terms(left, left_group), self.list_terms(right, right_group)
        norms = [np.linalg.norm([self.idf[term] for term in x]) for x in (a, b)]
        return sum(self.idf[x] ** 2 for x in a for y in b if x == y) / max(np.prod(norms), 1e-9)

    def compute_mention(self, left, right):
        texts = (self.list_terms(left, column) for column in ("summary", "notes"))
        name = right.get("name")
        return sum((1 + terms.index(name)) ** -0.5 for terms in texts if name in terms)

    def compare(self, name, left, right):
        cosines = {
            "name_cosine": ("name_words", "name_words"),
            "affix_cosine": ("affixes", "affixes"),
            "text_cosine": ("text", "text"),
            "name_text_cosine": ("name_words", "text"),
            "text_name_cosine": ("text", "name_words"),
            "category0_cosine": ("region", "region"),
            "category1_cosine": ("tags", "tags"),
        }
        if name in cosines:
            return self.compute_cosine(left, right, *cosines[name])
        if name in ("mentions", "mentioned"):
            return self.compute_mention(*((left, right) if name == "mentions" else (right, left)))
        if name == "same_name":
            return left.get("name", 0) == right.get("name")
        if name == "name_contains":
            return right.get("name") in self.list_terms(left, "name_words")
        key = "location" if name == "location0" else "embedding"
        if key not in left or key not in right:
            return None
        a, b = left[key], right[key]
        if key == "embedding":
            return 1 + a @ b / np.linalg.norm(a) / np.linalg.norm(b)
        (a, b), cosine = np.radians([a, b]), np.cos(np.radians([a[0], b[0]])).prod()
        haversine = np.sin((a[0] - b[0]) / 2) ** 2 + cosine * np.sin((a[1] - b[1]) / 2) ** 2
        return -0.5 * np.log(haversine + (0.05 / 6371) ** 2)


@pytest.fixture(scope="module")
def features():
    return build_tensors(ROWS)


@pytest.fixture(scope="module")
def columns(features):
    return compute_columns(features)


def test_term_and_point_columns_match_the_reference(columns):
    reference, rows = Reference(ROWS), [*ROWS, {}]
    cosines = ["name_cosine", "affix_cosine", "text_cosine", "category0_cosine", "category1_cosine"]
    pooled = [*cosines, "mentions", "mentioned"]
    points = ["location0", "vector0"]
    others = ["same_name", "name_contains", "name_text_cosine", "text_name_cosine"]
    cases = [(x, x, "pair", np.mean) for x in pooled + points + others]
    cases += [(f"answers_{x}", x, "answers", np.mean) for x in pooled]
    cases += [("entities_name_match", "mentions", "entities", np.mean)]
    cases += [("entities_category1_match", "category1_cosine", "entities", np.mean)]
    for side in ("answers", "entities"):
        cases += [
            (f"{side}_{x}_{y.__name__}", x, side, y) for x in points for y in (np.max, np.mean)
        ]
    for column, name, side, pool in cases:
        expected = np.zeros(IDS[0].shape)
        for (query, index), candidate in np.ndenumerate(IDS[0]):
            pairs = {
                "pair": [(query, candidate)],
                "answers": [(x, candidate) for x in IDS[1][query] if x >= 0],
                "entities": [(query, x) for x in IDS[2][query, index] if x >= 0],
            }[side]
            values = [reference.compare(name, rows[x], rows[y]) for x, y in pairs]
            expected[query, index] = pool([x for x in values if x is not None] or [0])
        assert expected.any(), column
        np.testing.assert_allclose(columns[column], expected, atol=1e-3, err_msg=column)


def test_number_columns_match_the_dense_block(columns):
    dense = preprocess(make_table(ROWS, {"weight": "number"})).dense
    quantiles = np.ma.array(
        np.append((dense[:, 0] + 1) / 2, 0), mask=np.append(dense[:, 1], 0) == 0
    )
    entity, candidate = quantiles[ENTITIES, None], quantiles[IDS[0]]
    differences = {
        "number0_proximity": candidate - entity,
        "answers_number0": candidate - quantiles[IDS[1]].mean(axis=1)[:, None],
        "entities_number0": entity - quantiles[IDS[2]].mean(axis=2),
    }
    expected = {name: -np.ma.log(abs(x) + 0.002) for name, x in differences.items()}
    expected |= {"candidate_number0": candidate + 1, "entity_number0": entity + np.ones((1, 7))}
    for name, values in expected.items():
        np.testing.assert_allclose(columns[name], values.filled(0), atol=0.03, err_msg=name)


@pytest.mark.parametrize("column", list(KINDS))
def test_a_table_of_one_column_gives_finite_columns(column):
    columns = compute_columns(build_tensors(ROWS, {column: KINDS[column]}))
    assert all(np.isfinite(x).all() and x.any() for x in columns.values())


def test_a_wide_table_pools_its_columns():
    kinds = {f"{kind}{index}": kind for kind in ("number", "category") for index in range(40)}
    rows = [{"number39": index, "category39": (str(index % 2),)} for index in range(30)]
    columns = compute_columns(build_tensors(rows, kinds))
    assert len(columns) <= 64
    expected = (IDS[0] >= 0) & (IDS[0] % 2 == ENTITIES[:, None] % 2)
    np.testing.assert_allclose(columns["category4_cosine"], expected, atol=1e-4)
    assert sum(x.any() for name, x in columns.items() if name.endswith("proximity")) == 1


def test_raw_input_of_a_stored_row_gives_its_columns(features, columns):
    for entity in range(3):
        raw = prepare_raw_input(features.schema, make_table([ROWS[entity]]))
        parsed = parse_raw_input(features.schema, features.tensors, *map(tf.constant, raw))
        ids = [x[entity, None] for x in IDS]
        actual = compute_columns(features.with_entity(parsed), np.int32([len(ROWS)]), ids)
        for name, values in actual.items():
            np.testing.assert_allclose(values[0], columns[name][entity], atol=1e-3, err_msg=name)


def test_raw_input_with_unknown_words_gives_the_columns_of_an_appended_row(features):
    table = make_table([{"name": "wild dingo", "summary": "an untamed dog", "region": ("west",)}])
    arrays = {name: x.numpy() for name, x in features.tensors.items()}
    changed, vectors = append_to_feature_index(features.schema, arrays, table)
    changed |= {name: np.vstack([arrays[name], x]) for name, x in vectors.items()}
    raw = map(tf.constant, prepare_raw_input(features.schema, table))
    parsed = parse_raw_input(features.schema, features.tensors, *raw)
    models = features.with_entity(parsed), load_tensors(features.schema, arrays | changed)
    query = np.int32([len(ROWS)]), [x[1:2] for x in IDS]
    actual, expected = (compute_columns(x, *query) for x in models)
    for name in ("entity_name_norm", "entity_name_count", "entity_text_norm", "text_cosine"):
        assert expected[name].any()
        np.testing.assert_allclose(actual[name], expected[name], rtol=0.02, err_msg=name)


def test_appended_rows_are_compared_and_retrieved(features, columns):
    arrays = {name: x.numpy() for name, x in features.tensors.items()}
    rows = [*ROWS[:10], {"name": "dingo"}, {"summary": "a dingo"}]
    changed, vectors = append_to_feature_index(features.schema, arrays, make_table(rows))
    changed |= {name: np.vstack([arrays[name], x]) for name, x in vectors.items()}
    extended = load_tensors(features.schema, arrays | changed)
    for entities in (ENTITIES, ENTITIES + len(ROWS)):
        for name, values in compute_columns(extended, entities).items():
            if not name.endswith("name_count"):
                np.testing.assert_allclose(values, columns[name], atol=1e-5, err_msg=name)
    ids, _ = retrieve_by_terms(extended, tf.constant([40, 41]))
    assert [set(row) for row in ids.numpy()] == [{-1, 41}, {-1, 40}]


def test_retrieval_finds_every_entity_that_shares_a_term(features):
    reference, groups = Reference(ROWS), ("name_words", "affixes", "text", "region", "tags")
    terms = [{term for x in groups for term in reference.list_terms(row, x)} for row in ROWS]
    ids, weights = (x.numpy() for x in retrieve_by_terms(features, tf.constant(ENTITIES)))
    assert not weights[ids < 0].any()
    for entity in ENTITIES:
        expected = {other for other in range(30) if terms[entity] & terms[other]} - {entity}
        assert set(ids[entity][weights[entity] > 0]) == expected
