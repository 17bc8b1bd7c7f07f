"""Losses and regularisers against NumPy."""

import dataclasses

import numpy as np
import pytest
import references
from batches import FACTS, QUERIES, iterate_batches, make_config, stack_queries
from scipy.special import expit, logsumexp, softmax

from tfkge.backend import keras, tf
from tfkge.data.facts import add_reciprocals
from tfkge.losses import LOSSES, SelfAdversarialLoss, SoftmaxLoss, make_loss
from tfkge.models.link_model import LinkModel
from tfkge.models.objective import Objective
from tfkge.training.sampling.sampler import Sampler

REFERENCES = {
    "bce": lambda positive, negative, n: (
        -np.log(expit(positive)) - np.log(1 - expit(negative)).sum()
    ),
    "softmax": lambda positive, negative, n: logsumexp([positive, *negative]) - positive,
    "margin": lambda positive, negative, n: np.maximum(0, 1 - positive + negative).sum() / n,
    "self_adversarial": lambda positive, negative, n: (
        -np.log(expit(positive)) - softmax(0.5 * negative) @ np.log(1 - expit(negative))
    ),
}


def make_batches(config, batch_size, negatives, facts=FACTS, weights=None):
    config = dataclasses.replace(config, batch_size=batch_size, negatives=negatives)
    return list(iterate_batches(Sampler(facts, 5, 2, config, weights), chunks=1))


def gather_rows(model, batch):
    ids = batch.get_row_ids()
    return {name: table.gather(ids[name]) for name, table in model.tables.items()}


def make_objective(model, config, loss=None):
    return Objective.create(model, loss or make_loss(config.as_dict()), config.as_dict())


def compute_gradients(model, config, batch, loss=None):
    return make_objective(model, config, loss).compute_gradients(gather_rows(model, batch), batch)


@pytest.mark.parametrize("loss", REFERENCES)
@pytest.mark.parametrize(
    ("mode", "filtered", "regularizer"),
    [("shared", False, "n3"), ("independent", True, "l2"), ("all", True, "n3")],
)
def test_loss_matches_numpy(loss, mode, filtered, regularizer):
    config = make_config(
        loss=loss,
        negative_mode=mode,
        filter_negatives=filtered,
        regularizer=regularizer,
        regularization=0.1,
    )
    model = references.randomize_weights(LinkModel("complex", 5, 2, 4), scale=0.5)
    *_, batch = make_batches(config, 6, 9)
    actual, _ = compute_gradients(model, config, batch)

    negatives = np.broadcast_to(batch.negatives, (6, batch.negatives.shape[1]))
    expected = []
    for (e, r, answer), sampled in zip(stack_queries(batch)[:4], negatives, strict=False):
        unmasked = [n for n in sampled if n != answer and not (filtered and (e, r, n) in QUERIES)]
        positive, *negative = (references.score(model, e, r, n) for n in [answer, *unmasked])
        factors = np.vstack(
            [model.entity_table.numpy()[[e, answer]], model.scorer.relation_table[r]]
        )
        moduli = np.hypot(factors[:, :2], factors[:, 2:])
        penalty = np.sum(moduli ** {"l2": 2, "n3": 3}[regularizer])
        expected.append(
            REFERENCES[loss](positive, np.array(negative), len(sampled)) + 0.1 * penalty
        )
    assert float(actual) == pytest.approx(np.mean(expected) / 2, rel=1e-4)  # one step of two


@pytest.mark.parametrize("mode", ["shared", "independent"])
def test_equation_20_pairs_the_negatives_with_a_random_head(mode):
    config = make_config(
        loss="bce", negative_mode=mode, filter_negatives=True, corrupt_both=0.5, regularization=0
    )
    model = references.randomize_weights(LinkModel("complex", 5, 2, 4), scale=0.5)
    batch = make_batches(config, 10, 9)[0]
    actual, _ = compute_gradients(model, config, batch)

    queries, heads = stack_queries(batch), batch.negative_heads.numpy()
    changed = heads != queries[:, 0]
    assert changed[:5].sum() >= 3 and not changed[5:].any()
    expected = []
    for (e, r, answer), head, sampled in zip(
        queries, heads, np.broadcast_to(batch.negatives, (10, 9)), strict=True
    ):
        negative = [
            references.score(model, head, r, n) for n in sampled if (head, r, n) not in QUERIES
        ]
        expected.append(
            REFERENCES["bce"](references.score(model, e, r, answer), np.array(negative), 9)
        )
    assert float(actual) == pytest.approx(np.mean(expected), rel=1e-4)


def test_margin_is_added_to_positive_score():
    config = make_config(loss="bce", negative_mode="all", regularization=0, batch_size=10)
    model = references.randomize_weights(LinkModel("complex", 5, 2, 4), scale=0.5)
    margins = np.arange(len(FACTS))
    (batch,) = iterate_batches(Sampler(FACTS, 5, 2, config, margins=margins), chunks=1)
    expected = []
    for (e, r, answer), margin in zip(add_reciprocals(FACTS, 2), np.tile(margins, 2), strict=True):
        scores = np.array([references.score(model, e, r, n) for n in range(5)])
        expected.append(REFERENCES["bce"](scores[answer] + margin, np.delete(scores, answer), 5))
    actual, _ = compute_gradients(model, config, batch)
    assert float(actual) == pytest.approx(np.mean(expected), rel=1e-4)


def test_affe_training_scores_match_reference():
    """Shared negatives have a separate code path for its distance and its self penalty."""
    options = {"matrix": 0.5, "sharpness": 2.0}
    model = references.randomize_weights(LinkModel("affe", 5, 2, 6, options=options), scale=0.5)
    config = make_config(model="affe", loss="bce", negative_mode="all")
    batch = make_batches(config, 10, 5)[0]
    actual, _ = compute_gradients(model, config, batch)
    expected = []
    for e, r, answer in stack_queries(batch):
        scores = np.array([references.score(model, e, r, n) for n in range(5)])
        expected.append(REFERENCES["bce"](scores[answer], np.delete(scores, answer), 5))
    assert float(actual) == pytest.approx(np.mean(expected), rel=1e-4)


def test_reflexive_fact_lowers_self_penalty_despite_noise():
    model = references.randomize_weights(LinkModel("affe", 5, 2, 6))
    config = make_config(model="affe", noise=1.0, negative_mode="all")
    batch = make_batches(config, 2, 5, FACTS[3:4])[0]
    _, gradients = compute_gradients(model, config, batch)
    assert np.all(model.scorer.unpack(gradients["relations"], gradients["shared"]).own_penalty > 0)


@pytest.mark.parametrize("score", [-1e3, 1e3])
@pytest.mark.parametrize("loss", [SelfAdversarialLoss(), SoftmaxLoss()])
def test_gradient_saturates_for_extreme_negatives(loss, score):
    negatives = tf.fill([1, 4], score)
    with tf.GradientTape() as tape:
        tape.watch(negatives)
        value = loss(tf.one_hot([0], 5), tf.pad(negatives, [[0, 0], [1, 0]]))
    assert np.isfinite(value)
    np.testing.assert_allclose(tape.gradient(value, negatives), 0.25 * (score > 0), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "loss", "regularization"),
    [("rotl", "bce", 0), ("rotl", "softmax", 0), ("complex", "softmax", 5)],
)
def test_gradient_matches_finite_differences(name, loss, regularization):
    model = references.randomize_weights(LinkModel(name, 5, 2, 4), scale=0.2)
    config = make_config(model=name, loss=loss, regularization=regularization)
    objective, batch = make_objective(model, config), make_batches(config, 6, 3)[0]
    rows = gather_rows(model, batch)
    direction = {name: tf.random.stateless_normal(x.shape, [0, 1]) for name, x in rows.items()}
    _, gradients = objective.compute_gradients(rows, batch)
    above, below = (
        objective.compute_gradients({k: rows[k] + step * direction[k] for k in rows}, batch)[0]
        for step in (1e-3, -1e-3)
    )
    slope = sum(np.sum(gradients[name] * direction[name]) for name in rows)
    assert slope == pytest.approx(float((above - below) / batch.loss_weight) / 2e-3, rel=1e-2)


def test_sampled_loss_is_close_to_exact_loss_of_padded_batch():
    config = make_config(loss="bce", regularization=1)
    model = references.randomize_weights(LinkModel("complex", 5, 2, 4), scale=0.5)
    batch = make_batches(config, 600, 9, FACTS.repeat(110, axis=0))[-1]
    exact = make_objective(model, config).compute_loss(gather_rows(model, batch), batch)
    actual, _ = compute_gradients(model, config, batch)
    assert float(actual) == pytest.approx(float(exact) / 2, rel=0.1)  # one step of two


def test_fact_weight_scales_loss():
    config = make_config(loss="bce", negative_mode="all", regularization=0)
    model = references.randomize_weights(LinkModel("complex", 5, 2, 4), scale=0.5)
    weights = np.float32([1, 5, 0.5, 2, 0])
    actual, _ = compute_gradients(model, config, make_batches(config, 10, 5, weights=weights)[0])
    expected = []
    for e, r, answer in add_reciprocals(FACTS, 2):
        scores = np.array([references.score(model, e, r, n) for n in range(5)])
        expected.append(REFERENCES["bce"](scores[answer], np.delete(scores, answer), 5))
    assert float(actual) == pytest.approx(np.average(expected, weights=[*weights] * 2), rel=1e-4)


class ReducedSoftmax(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return tf.reduce_mean(tf.reduce_logsumexp(y_pred, 1) - tf.reduce_sum(y_true * y_pred, 1))


@pytest.mark.parametrize(
    "loss",
    [
        keras.losses.CategoricalCrossentropy(from_logits=True),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        ReducedSoftmax(),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_keras_cross_entropy_equals_softmax_loss_on_weighted_padded_batch(loss):
    model = references.randomize_weights(LinkModel("complex", 5, 2, 4), scale=0.5)
    config = make_config(loss="softmax")
    batch = make_batches(config, 6, 9, weights=np.float32([1, 3, 0.5, 2, 1]))[-1]
    actual, expected = (compute_gradients(model, config, batch, x) for x in (loss, None))
    for pair in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_class_matches_numpy_and_serializes(name):
    scores = np.random.default_rng(0).normal(size=(3, 5)).astype("float32")
    expected = np.mean([REFERENCES[name](row[0], row[1:], 4) for row in scores])
    assert float(LOSSES[name]()(np.eye(5)[[0] * 3], scores)) == pytest.approx(expected, rel=1e-5)
    loss = make_loss({"loss": name, "negative_weight": 3, "temperature": 2, "margin": 4})
    restored = keras.losses.deserialize(keras.losses.serialize(loss))
    assert float(restored(scores, scores)) == float(loss(scores, scores)) != pytest.approx(expected)
