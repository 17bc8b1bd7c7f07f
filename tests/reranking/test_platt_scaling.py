import numpy as np
import pytest

from tfkge.reranking.platt_scaling import fit_platt_scaling, sigmoid


def test_platt_scaling_recovers_curves_and_pools_unseen_relation():
    random = np.random.default_rng(0)
    scores, relations = random.normal(-300, 40, 40_000), random.integers(2, size=40_000)
    slopes, midpoints = np.array([0.02, 0.08]), np.array([-280, -330])
    labels = random.random(40_000) < sigmoid(slopes[relations] * (scores - midpoints[relations]))
    slope, intercept = fit_platt_scaling(scores[:, None], labels, relations, 3)
    slope = slope[:, 0]
    np.testing.assert_allclose(slope[:2], slopes, rtol=0.05)
    np.testing.assert_allclose(-intercept[:2] / slope[:2], midpoints, atol=3)
    assert slope[0] < slope[2] < slope[1]


@pytest.mark.parametrize("scores", [[4, 3, 2, 1], [1, 2, 3, 4], [7, 7, 7, 7]])
def test_slope_is_positive_and_finite_on_degenerate_scores(scores):
    column = np.float32(scores)[:, None]
    ((slope,),), (intercept,) = fit_platt_scaling(column, np.arange(4) > 1, np.zeros(4, int), 1)
    assert 0 < slope < 100
    assert sigmoid(slope * np.mean(scores) + intercept) == pytest.approx(0.5, abs=0.01)


def test_platt_scaling_corrects_for_label_frequency():
    random = np.random.default_rng(0)
    scores = random.normal(0, 2, (40_000, 2))
    labels = random.random(40_000) < 0.5 * sigmoid(scores @ [1.5, 0.5] - 1)
    slopes, intercepts = fit_platt_scaling(
        scores, labels, np.zeros(40_000, int), 1, label_frequency=0.5
    )
    np.testing.assert_allclose([*slopes[0], *intercepts], [1.5, 0.5, -1], atol=0.1)
