"""The contract of every registered model. Exports have a separate suite."""

import doctest
import inspect

import numpy as np
import pytest
import references

from tfkge import layers
from tfkge.backend import keras, tf
from tfkge.layers import AffE, RotL
from tfkge.layers.embedding_table import EntityRows
from tfkge.models.link_model import LinkModel
from tfkge.retrieval.compiled_backend import CompiledBackend
from tfkge.utils.errors import UserError
from tfkge.utils.model_names import BUILT_IN, REGISTERED

ENTITIES, RELATIONS, DIM = 7, 2, 8
VARIANTS = [(name, {}) for name in BUILT_IN] + [
    ("affe", {"matrix": 0.5, "stretch": 0.3, "sharpness": 2.0}),
    ("affe@1", {"matrix": 0.5, "vacancy": 3.0}),
    ("transe", {"norm": 1}),
    ("rotl", {"distance": False}),
    ("rotl", {"vector_alpha": True}),
    ("rot2l", {"mid": False, "vector_alpha": True}),
    ("rot2l", {"distance": False, "gamma": 0.1}),
]
TRIPLES = np.array([[h, r, t] for h, r in enumerate(range(4)) for t in range(ENTITIES)], np.int32)

every_variant = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)


def build_model(name, options=None):
    return references.randomize_weights(LinkModel(name, ENTITIES, RELATIONS, DIM, options=options))


def test_every_built_in_model_is_listed_and_has_a_reference():
    defined = {name for name, layer in REGISTERED.items() if layer.__module__.startswith("tfkge.")}
    assert defined == {*BUILT_IN, "affe@1"} == set(references.REFERENCES)


@pytest.mark.parametrize("name", BUILT_IN)
def test_docstring_has_score_options_and_working_example(name):
    layer = REGISTERED[name]
    text = inspect.getdoc(layer)
    assert layer.__name__ in layers.__all__ and text.startswith("Scores ")
    assert all(f"\n    {option}: " in text for option in layer.options)
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@every_variant
def test_every_scoring_path_matches_reference(name, options):
    model = build_model(name, options)
    expected = np.array([references.score(model, *triple) for triple in TRIPLES])
    ids, tails = np.arange(4, dtype=np.int32), np.arange(ENTITIES, dtype=np.int32)
    query = model.encode_query(*model.gather_query_rows(ids, ids))
    rows = model.gather_entity_rows(tails)
    per_query = EntityRows(*(tf.stack([x] * 4) for x in rows))
    paths = {
        "triples": model(TRIPLES),
        "shared": model.score(query, rows),
        "independent": model.score(query, per_query),
        "ranking": CompiledBackend(model)
        .select_fastest()
        .encode(np.column_stack([ids, ids]))(tails),
    }
    for path, scores in paths.items():
        np.testing.assert_allclose(np.ravel(scores), expected, rtol=1e-4, atol=1e-5, err_msg=path)


@every_variant
@pytest.mark.parametrize("scale", [0.0, 1.0, 1e3], ids=["origin", "poles", "large"])
def test_gradients_are_finite_at_singularities(name, options, scale):
    """Pairs of equal and of opposite unit vectors give zero distance, and <q, t> = ±1."""
    model = LinkModel(name, ENTITIES, RELATIONS, DIM, options=options, init_scale=0.0)
    signs = np.resize([1.0, -1.0], ENTITIES)[:, None]
    model.entity_table.assign(scale * signs * np.eye(DIM)[0])
    table = model.scorer.relation_table
    identity = {
        key: np.eye(1, weight.size)[0] if "rotation" in key else np.full(weight.size, weight.centre)
        for key, weight in model.scorer.declare_weights().items()
        if not weight.shared
    }
    table.assign(np.tile(np.concatenate(list(identity.values())), (2 * RELATIONS, 1)))
    with tf.GradientTape() as tape:
        scores = model(TRIPLES)
    gradients = tape.gradient(scores, model.trainable_weights)
    assert np.isfinite(scores).all()
    assert all(np.isfinite(tf.convert_to_tensor(gradient)).all() for gradient in gradients)


@every_variant
def test_gradient_matches_finite_differences(name, options):
    model = build_model(name, options)
    with tf.GradientTape() as tape:
        score = model(np.array([[0, 1, 2]], np.int32))
    weights = model.trainable_weights
    gradients = [tf.convert_to_tensor(g).numpy() for g in tape.gradient(score, weights)]
    initial_values = [weight.numpy() for weight in weights]
    directions = [np.random.default_rng(1).normal(size=initial.shape) for initial in initial_values]

    def score_after_step(step):
        for weight, initial, direction in zip(weights, initial_values, directions, strict=True):
            weight.assign(initial + step * direction)
        return references.score(model, 0, 1, 2)

    slope = sum(np.sum(g * d) for g, d in zip(gradients, directions, strict=True))
    assert slope == pytest.approx(
        (score_after_step(1e-4) - score_after_step(-1e-4)) / 2e-4, rel=5e-3, abs=2e-3
    )


@every_variant
def test_keras_round_trip(name, options, tmp_path):
    model = build_model(name, options)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.architecture == model.architecture
    np.testing.assert_array_equal(loaded(TRIPLES), model(TRIPLES))


@pytest.mark.parametrize(("name", "size"), [("rotl", 2 * DIM + 2), ("rot2l", 2 * DIM + 3)])
def test_flexible_addition_has_scalar_alpha(name, size):
    assert build_model(name).scorer.relation_table.shape == (2 * RELATIONS, size)


@pytest.mark.slow
def test_layer_trains_in_functional_model(tmp_path):
    keras.utils.set_random_seed(0)
    heads, relations = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
    tails, embed = keras.Input((2,), dtype="int32"), keras.layers.Embedding(4, 8)
    model = keras.Model(
        [heads, relations, tails], RotL(1, 8)((embed(heads), relations, embed(tails)))
    )
    model.compile(keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(True))
    inputs = [np.array([0, 1]), np.array([0, 0]), np.array([[2, 3], [2, 3]])]
    model.fit(inputs, np.array([0, 1]), epochs=15, verbose=0)
    model.save(tmp_path / "functional.keras")
    assert np.argmax(
        keras.saving.load_model(tmp_path / "functional.keras")(inputs), 1
    ).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "rotll"}, "Did you mean 'rotl'"),
        ({"model": "rote", "dim": 7}, "must be even, not 7"),
        ({"model": "rot2l", "options": {"gama": 1}}, "Did you mean 'gamma'"),
        ({"model": "rot2l", "options": {"mid": 0.5}}, "a value like True"),
        ({"model": "rote", "options": {"gamma": 1}}, "takes no model_options"),
        ({"model": "transe", "options": {"norm": 3}}, "1 or 2"),
    ],
)
def test_invalid_argument_is_reported(arguments, message):
    with pytest.raises(UserError, match=message):
        LinkModel(num_entities=3, num_relations=1, **arguments)


def test_self_penalty_follows_mask_and_not_equal_vectors():
    layer, vectors, relations = AffE(1, 4), np.full((2, 4), 0.5), np.array([0])
    unmasked = layer((vectors[:1], relations, vectors))
    masked = layer((vectors[:1], relations, vectors, np.array([[True, False]])))
    np.testing.assert_allclose(unmasked - masked, [[AffE.own_entity, 0]], atol=1e-5)


def test_config_keeps_base_class_arguments():
    for original in (RotL(1, 4, trainable=False), LinkModel("rotl", 3, 1, seed=5, trainable=False)):
        restored = type(original).from_config(original.get_config())
        assert not restored.trainable and restored.get_config() == original.get_config()


def test_sharded_model_has_all_weights():
    unsharded, sharded = (LinkModel("rote", 7, 2, 4, entity_shards=count) for count in (1, 3))
    np.testing.assert_array_equal(sharded(TRIPLES), unsharded(TRIPLES))
    shards = {id(shard) for table in sharded.tables.values() for shard in table.shards}
    assert {id(weight.value) for weight in sharded.weights} == shards
