"""`make_dataset`, and `LinkModel` with Keras's `compile`, `fit`, `save` and `export`."""

import numpy as np
import pytest
from processes import embed

import tfkge
from tfkge.backend import keras, tf
from tfkge.data.facts import add_reciprocals
from tfkge.models.link_model import LinkModel
from tfkge.optimizers import Adagrad
from tfkge.training.dataset import make_dataset
from tfkge.training.embedding import derive_initialization_seed

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")


def build_model(graph, **arguments):
    return LinkModel("rote", len(graph.entities), len(graph.relations), **arguments)


def list_queries(dataset):
    names = ("entities", "relations", "answers")
    parts = [np.column_stack([batch[x] for x in names])[batch["weights"] > 0] for batch in dataset]
    return np.vstack(parts).tolist()


def compute_accuracy(model, graph):
    """Computes how often a validation fact outscores its head with another kind's tail."""
    corrupted = graph.valid.copy()
    labels = [graph.entities.labels[tail].split("-") for tail in corrupted[:, 2]]
    others = [f"{(int(kind) + 1) % 12}-{index}" for kind, index in labels]
    corrupted[:, 2] = [graph.entities.labels.index(label) for label in others]
    return np.mean(model(graph.valid) > model(corrupted))


def test_dataset_is_one_epoch_and_only_train_is_reshuffled(kinds):
    dataset = make_dataset(kinds, batch_size=100, negatives=7)
    first, second = list_queries(dataset), list_queries(dataset)
    assert sorted(first) == sorted(second) == sorted(add_reciprocals(kinds.train, 1).tolist())
    assert first != second and len(dataset) == -(-len(first) // 100)
    assert list_queries(make_dataset(kinds, batch_size=100, negatives=7)) == first
    validation = make_dataset(kinds, split="valid")
    assert list_queries(validation) == list_queries(validation)
    assert len(list_queries(validation)) == 2 * len(kinds.valid)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"batch_size": 0}, "at least 1"), ({"split": "vaild"}, "Did you mean 'valid'")],
)
def test_invalid_dataset_argument_is_reported(kinds, arguments, message):
    with pytest.raises(tfkge.UserError, match=message):
        make_dataset(kinds, **arguments)


@pytest.mark.slow
def test_keras_fit_and_custom_loop_take_the_same_steps(kinds):
    """With one batch an epoch and all negatives, the order of the queries does not matter."""
    sampling = {"batch_size": 2 * len(kinds.train), "negative_mode": "all"}
    settings = {"model": "rote", "epochs": 5, "eval_every": 0, "averaging": 0, "negative_weight": 1}
    run = embed(kinds, **settings, **sampling, test=False)
    model = build_model(kinds, seed=derive_initialization_seed(kinds, 0))
    model.compile()
    losses = model.fit(make_dataset(kinds, **sampling), epochs=5, verbose=0).history["loss"]
    assert losses == pytest.approx([entry["loss"] for entry in run.history], rel=0.01)  # sampled
    for actual, expected in zip(model.weights, run.build_model().weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("has_encoder", [False, True])
def test_fit_save_resume_and_export(kinds, tmp_path, has_encoder):
    keras.utils.set_random_seed(0)
    encoder = keras.layers.Embedding(len(kinds.entities), 32) if has_encoder else None
    model, validation = (
        build_model(kinds, entity_encoder=encoder),
        make_dataset(kinds, split="valid"),
    )
    model.compile(regularization=1e-3, jit_compile=not has_encoder)
    before = model.evaluate(validation, verbose=0)
    model.fit(make_dataset(kinds, 64), epochs=10, verbose=0)
    assert model.evaluate(validation, verbose=0) < 0.8 * before
    assert compute_accuracy(model, kinds) > 0.95

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for copy in (model, loaded):
        copy.fit(make_dataset(kinds, 64), verbose=0)
    np.testing.assert_allclose(loaded(kinds.valid), model(kinds.valid), atol=1e-4)

    model.export(tmp_path / "saved_model", verbose=False)
    exported = tf.saved_model.load(tmp_path / "saved_model")
    np.testing.assert_allclose(exported.serve(kinds.valid), model(kinds.valid), atol=1e-5)


@pytest.mark.slow
def test_fit_with_keras_optimizer_loss_and_metric(kinds):
    model, loss = build_model(kinds), keras.losses.CategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.03), loss, metrics=[keras.metrics.CategoricalAccuracy()])
    dataset = make_dataset(kinds, 64, 4, negative_mode="independent", filter_negatives=True)
    validation = make_dataset(kinds, 64, 4, negative_mode="independent", split="valid")
    history = model.fit(dataset, epochs=8, validation_data=validation, verbose=0).history
    assert history["val_categorical_accuracy"][-1] > 0.7
    assert compute_accuracy(model, kinds) > 0.95
    assert model.predict(validation, verbose=0).shape == (64 * len(validation), 5)


@pytest.mark.slow
def test_fit_on_labelled_triples_leaves_frozen_scorer_unchanged(kinds):
    model = build_model(kinds)
    model.scorer.trainable, relations = False, model.scorer.relation_table.numpy()
    model.compile(Adagrad(1.0), loss="mse")
    model.fit(kinds.train, np.full(len(kinds.train), 2.0), epochs=20, shuffle=False, verbose=0)
    np.testing.assert_allclose(model(kinds.train), 2, atol=0.2)
    np.testing.assert_array_equal(model.scorer.relation_table, relations)
