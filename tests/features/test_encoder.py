import numpy as np
import pytest

from tfkge.backend import tf
from tfkge.data.entity_features import EntityFeatures, FeatureColumn
from tfkge.features.encoder import build_encoder_arrays
from tfkge.features.encoder_graph import EncoderGraph
from tfkge.features.encoder_training import fit_encoder, reindex_weights
from tfkge.features.preprocessing import preprocess
from tfkge.features.pretrained import load_word_vectors
from tfkge.features.raw_input import ParsedInput
from tfkge.features.tokenization import hash_string
from tfkge.serving.arrays import encode_weights
from tfkge.utils.errors import ParameterError

GROUP_COUNT, ENTITY_COUNT, COLD_COUNT, DIM = 10, 200, 40, 16
GROUPS = np.arange(ENTITY_COUNT) % GROUP_COUNT
COLD = np.arange(ENTITY_COUNT - COLD_COUNT, ENTITY_COUNT, dtype=np.int32)
# Each entity that is not cold links to the first entity of its group.
FACTS = np.array([(x, 0, GROUPS[x]) for x in range(GROUP_COUNT, COLD[0])], np.int32)


def build_table():
    """Only the last word of a description identifies its group. The first entities are empty."""
    random = np.random.default_rng(0)
    names = [f"thing {random.integers(20)}" for _ in GROUPS]
    texts = [f"one w{random.integers(9)} of the kind{x}" for x in GROUPS]
    names[:GROUP_COUNT] = texts[:GROUP_COUNT] = [""] * GROUP_COUNT
    sizes = np.where(np.arange(ENTITY_COUNT) < GROUP_COUNT, np.nan, random.random(ENTITY_COUNT))
    return EntityFeatures(
        (
            FeatureColumn("name", "name", np.array(names, object)),
            FeatureColumn("description", "text", np.array(texts, object)),
            FeatureColumn("size", "number", sizes),
        )
    )


def fit(features, **options):
    return fit_encoder(features, FACTS, 1, **{"dim": DIM, "epochs": 40, **options})


def build_graph(features, weights, quantize="none"):
    arrays = build_encoder_arrays(weights)
    floats = {name: x for name, x in arrays.items() if x.dtype == np.float32}
    tensors = tf.nest.map_structure(tf.constant, arrays | encode_weights(floats, quantize))
    return EncoderGraph(features.schema, tensors, 1)


def parse_rows(features, rows):
    fields = zip(features.schema.fields, features.bags, strict=True)
    bags = [tf.constant(bags.pad(field.width)[rows]) for field, bags in fields]
    return ParsedInput(bags, tf.constant(features.dense[rows]))


def normalize(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def compute_reference_scores(weights, entities, relation, answers):
    row = weights["relations"][relation]
    scale, shift, gain, bias, log_norm = np.split(row, np.cumsum([DIM, DIM, 2 * DIM, 2 * DIM]))
    inputs = weights["vectors"][entities] * DIM**0.5
    hidden = np.maximum(inputs @ weights["query_hidden"].T * (1 + gain) + bias, 0)
    queries = normalize(inputs * (1 + scale) + shift + hidden @ weights["query_output"].T)
    return 10 * np.exp(log_norm) * queries @ weights["vectors"][answers].T


@pytest.fixture(scope="module")
def features():
    return preprocess(build_table())


@pytest.fixture(scope="module")
def weights(features):
    return fit(features)


def test_cold_entities_are_linked_by_their_text(features, weights):
    scores = build_graph(features, weights).score_all(COLD, np.zeros_like(COLD)).numpy()
    has_residual = weights["residuals"].any(axis=1)  # the others have features and one fact or none
    assert list(np.flatnonzero(has_residual)) == list(range(GROUP_COUNT))
    assert np.mean(scores[:, :GROUP_COUNT].argmax(axis=1) == GROUPS[COLD]) > 0.9


def test_entity_vector_matches_numpy_reference(features, weights):
    entity = GROUP_COUNT + 3

    def sum_terms(field_index, offsets):
        ids = features.bags[field_index].pad(12)[entity]
        return sum(
            0.98**x * weights["terms"][weights["term_rows"][ids[x]]]
            for x in offsets
            if ids[x] >= 0 and weights["term_rows"][ids[x]] >= 0
        )

    name = sum_terms(1, range(6)) + 0.4 * sum_terms(2, range(8))
    pools = normalize(np.stack([name, sum_terms(3, range(4)), sum_terms(3, range(4, 12))]))
    dense = np.sin(weights["dense"] @ features.dense[entity] + weights["dense_bias"][0])
    inputs = np.append(pools * pools.shape[1] ** 0.5, dense)
    hidden = np.maximum(weights["hidden"] @ inputs + weights["hidden_bias"][0], 0)
    outputs = weights["skip"] @ inputs + weights["output"] @ hidden
    outputs = normalize(outputs) + weights["residuals"][entity]
    np.testing.assert_allclose(weights["vectors"][entity], normalize(outputs), atol=1e-5)


def test_columns_match_numpy_reference(features, weights):
    entities, candidates = np.int32([20, 170]), np.int32([[0, 5, 31], [0, 5, 31]])
    graph, ids = build_graph(features, weights), candidates[0]
    neighbors = np.int32([[[20, 7], [8, -1], [-1, -1], [5, 9]]] * 2)
    columns = graph.compute_columns(entities, np.int32([0, 0]), candidates, neighbors)
    vectors = weights["vectors"]
    own_means = normalize(np.stack([vectors[x].sum(0) for x in ([5, 9], [9], [5, 9])]))
    other_means = np.stack([vectors[7], vectors[8], 0 * vectors[0]])
    for name, products in {
        "candidate_neighbor": other_means * vectors[20],
        "entity_neighbor": vectors[ids] * own_means,
        "neighbor": other_means * own_means,
    }.items():
        np.testing.assert_allclose(columns[f"encoder_{name}_cosine"][0], products.sum(1), atol=1e-4)
    expected = {
        "encoder_score": compute_reference_scores(weights, entities, 0, ids),
        "encoder_reverse_score": compute_reference_scores(weights, ids, 1, entities).T,
        "encoder_cosine": weights["vectors"][entities] @ weights["vectors"][ids].T,
    }
    for name, values in expected.items():
        np.testing.assert_allclose(columns[name], values, atol=1e-4)


def test_new_entity_scores_like_a_cold_entity_with_the_same_features(features, weights):
    graph, relations = build_graph(features, weights), np.int32([0])
    vectors = graph.encode_entities(parse_rows(features, COLD))
    np.testing.assert_allclose(vectors, weights["vectors"][COLD], atol=1e-5)
    scores = graph.with_entity(vectors[:1]).score_all(np.int32([ENTITY_COUNT]), relations)
    differences = np.abs(scores - graph.score_all(COLD[:1], relations))[0]
    assert list(np.flatnonzero(differences > 1e-3)) == [COLD[0]]  # masked as the query entity


def test_int8_scores_are_close_to_float_scores(features, weights, monkeypatch):
    monkeypatch.setattr("tfkge.serving.arrays._MAX_UNQUANTIZED_SIZE", 0)
    exact, quantized = (build_graph(features, weights, x) for x in ("none", "int8"))
    scores = [x.score_all(COLD, np.zeros_like(COLD)).numpy() for x in (exact, quantized)]
    assert 0 < np.abs(scores[0] - scores[1]).max() < 0.5
    vectors = quantized.encode_entities(parse_rows(features, COLD))
    cosines = np.sum(vectors * weights["vectors"][COLD], axis=1)
    assert 0.99 < cosines.min() < 0.99999  # the term vectors have four bits


def test_seed_determines_the_weights(features, weights):
    progress = []
    repeated = fit(features, on_progress=lambda fraction, loss: progress.append((fraction, loss)))
    np.testing.assert_array_equal(repeated["vectors"], weights["vectors"])
    assert not np.allclose(fit(features, seed=1)["vectors"], weights["vectors"])
    assert progress[-1][0] == 1 and progress[-1][1] < progress[0][1]


def test_warm_start_matches_entities_by_id_and_terms_by_hash(weights):
    order = np.arange(ENTITY_COUNT)[::-1]
    table = build_table().take(order)
    table.columns[1].values[0] += " unseen"  # shifts the term ids
    initial_weights = reindex_weights(weights, np.where(order < COLD[0], order, -1), np.array([0]))
    result = fit(preprocess(table), epochs=0, initial_weights=initial_weights)
    np.testing.assert_allclose(result["vectors"], weights["vectors"][order], atol=1e-5)


def test_pretrained_vectors_initialize_words(features, tmp_path):
    from model2vec import StaticModel
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "kind1": 1, "kind2": 2, "kind3": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    StaticModel(np.float32([[0, 0], [1, 0], [1, 0], [0, 1]]), tokenizer).save_pretrained(tmp_path)
    result = fit(features, epochs=0, word_vectors=load_word_vectors(str(tmp_path), build_table()))
    rows = [list(result["term_hashes"]).index(hash_string(f"kind{x}")) for x in (1, 2, 3)]
    vectors = normalize(result["terms"][rows])
    np.testing.assert_allclose(vectors @ vectors[0], [1, 1, -1], atol=1e-5)

    (tmp_path / "empty").mkdir()
    with pytest.raises(ParameterError, match="not a readable Model2Vec model"):
        load_word_vectors(str(tmp_path / "empty"), build_table())
