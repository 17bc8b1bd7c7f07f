"""The re-ranker's MLP: its compiled training loop, and its stored form."""

import numpy as np
import pytest

from tfkge.backend import tf
from tfkge.reranking import network
from tfkge.reranking.config import RELATION_WEIGHTS
from tfkge.reranking.network import (
    Schedule,
    Subset,
    apply_network,
    compute_member_logits,
    fit_members,
    merge_ensemble_weights,
)

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(5, 3, (64, 2, 3)).astype(np.float32)
RELATIONS = RANDOM.integers(2, size=64, dtype=np.int32)
TARGETS = np.float32((FEATURES[..., 0] - 5) / 3 * (2 * RELATIONS[:, None] - 1))
SUBSET = Subset(np.arange(64), TARGETS)
SCHEDULE = Schedule(1, (300, 300), 16, learning_rate=0.02, decay=0.01, relation_decay=0.05)


def compute_squared_error(logits, targets):
    return tf.reduce_mean(tf.square(logits - targets))


def compute_zero_loss(logits, targets):
    return 0 * tf.reduce_sum(logits)


def fit(loss=compute_squared_error, **options):
    return fit_members(FEATURES, RELATIONS, [SUBSET] * 2, loss, 2, SCHEDULE, **options)


@pytest.fixture(scope="module")
def members():
    return fit()


def test_stored_weights_fit_relation_dependent_target(members):
    for weights in members:
        assert np.abs(compute_member_logits(weights, FEATURES, RELATIONS) - TARGETS).mean() < 0.05


def test_merged_ensemble_matches_numpy_members(members):
    merged = {k.removeprefix("ranker_"): v for k, v in merge_ensemble_weights(members).items()}
    logits = apply_network(FEATURES, merged | {k: merged[k][RELATIONS] for k in RELATION_WEIGHTS})
    for index, x in enumerate(members):
        hidden = np.maximum(FEATURES @ x["first"].T + x["first_bias"][RELATIONS, None], 0)
        hidden = np.maximum(hidden @ x["second"].T + x["second_bias"], 0)
        expected = (hidden * x["last"][RELATIONS, None]).sum(-1) + x["last_bias"]
        np.testing.assert_allclose(logits[..., index], expected, atol=1e-4)


def test_second_fit_reuses_compiled_loop_and_is_deterministic(members, monkeypatch):
    monkeypatch.setattr(network, "FeatureNetwork", lambda *_: pytest.fail("Retraced."))
    np.testing.assert_equal(fit(), members)


def test_zero_gradient_only_decays_initial_weights(members):
    progress = np.arange(1, 301) / 300
    rates = SCHEDULE.learning_rate * np.minimum(progress / 0.1, (1 - progress) / 0.9)
    shared, offset = (np.prod(1 - rates * x) for x in (SCHEDULE.decay, SCHEDULE.relation_decay))
    before, after = members[0], fit(compute_zero_loss, initial_weights=members)[0]
    mean = before["last"].mean(0)
    expected = {name: shared * before[name] for name in ("first", "second", "second_bias")}
    expected["last"] = shared * mean + offset * (before["last"] - mean)
    for name, values in (expected | {"last_bias": before["last_bias"]}).items():
        np.testing.assert_allclose(after[name], values, atol=1e-4, err_msg=name)


def test_constant_feature_gets_zero_weight():
    features = FEATURES * np.float32([1, 1, 0]) + np.float32([0, 0, 7])
    (weights,) = fit_members(features, RELATIONS, [SUBSET], compute_squared_error, 2, SCHEDULE)
    assert weights["first"].any(0).tolist() == [True, True, False]
