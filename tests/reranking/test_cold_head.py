"""The logistic regression for entities that have features and no facts."""

import numpy as np
from scipy.special import expit

from tfkge.reranking.cold_head import ColdExamples, fit_cold_head
from tfkge.reranking.config import ENSEMBLE_SIZE, get_network_shapes


def fit_logits(queries, features, labels):
    """Returns the fitted logits of the examples, and which relations have a fit."""
    member = {name: np.zeros(x, np.float32) for name, x in get_network_shapes(3, 2, 1).items()}
    skip = np.float32([0, 0, 1])  # a network whose logit is noise
    arrays = fit_cold_head(
        ColdExamples(queries, features, labels), list("abc"), [member] * ENSEMBLE_SIZE, skip, 2
    )
    kernel, (biases, is_fitted) = arrays["ranker_cold"][0], arrays["ranker_cold_bias"].T
    return features @ (kernel[:-1] + kernel[-1] * skip) + biases[queries[:, 1:]], is_fitted


def test_it_recovers_the_probabilities_of_a_direction_that_has_answers():
    random, count = np.random.default_rng(0), 600
    queries = np.column_stack([np.arange(count), np.arange(count) % 2])
    features = random.normal(size=(count, 40, 3)).astype(np.float16)
    expected = expit(2.0 * features[..., 0] - features[..., 1] - 3 + queries[:, 1:])
    labels = (random.random(expected.shape) < expected).astype(np.int8)
    labels[:, -5:] = -1
    logits, is_fitted = fit_logits(queries, features, labels)
    assert np.abs(expit(logits) - expected).mean() < 0.01
    assert is_fitted.tolist() == [1, 1, 0, 0]


def test_order_within_a_list_ignores_a_trend_between_lists():
    """Lists with a high mean of the column have more answers, but its low values are those."""
    random, count = np.random.default_rng(0), 200
    queries = np.column_stack([np.arange(count), np.zeros(count, int)])
    levels, features = random.normal(size=(count, 1)), random.normal(size=(count, 40, 3))
    labels = random.random((count, 40)) < expit(1.5 * levels - features[..., 0] - 2)
    features[..., 0] += 3 * levels
    logits, _ = fit_logits(queries, features.astype(np.float16), labels.astype(np.int8))
    assert np.corrcoef(logits[0], features[0, :, 0])[0, 1] < -0.9
