"""Initialisation options of RotL and Rot2L."""

import numpy as np
import pytest

from tfkge.layers import Rot2L, RotL


def unpack_weights(layer):
    return layer.unpack(layer.relation_table.value, layer.shared_table.value)


@pytest.mark.parametrize("layer_class", [RotL, Rot2L])
def test_initial_alpha_sets_only_distance_alpha(layer_class):
    default = vars(unpack_weights(layer_class(3, 8)))
    actual = vars(unpack_weights(layer_class(3, 8, initial_alpha=3.0)))
    np.testing.assert_array_equal(default.pop("distance_alpha"), 1)
    np.testing.assert_array_equal(actual.pop("distance_alpha"), 3)
    for name, expected in default.items():
        np.testing.assert_array_equal(actual[name], expected)


@pytest.mark.parametrize("identity_init", [False, True])
def test_identity_init_makes_query_approximate_head(identity_init):
    layer = Rot2L(3, 32, mid=False, identity_init=identity_init)
    heads = np.random.default_rng(0).normal(0, 0.1, (3, 32)).astype("float32")
    errors = np.linalg.norm(layer.query(heads, unpack_weights(layer)) - heads, axis=1)
    # Each of the two layers rotates by at most 0.1 radians.
    assert list(errors < 0.2 * np.linalg.norm(heads, axis=1)) == [identity_init] * 3
