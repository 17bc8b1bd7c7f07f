"""The claims of Hayashi and Shimbo 2017, as properties of converted models."""

import numpy as np
import pytest
import references
from hypothesis import given, settings
from hypothesis import strategies as st

from tfkge.backend import tf
from tfkge.models.equivalence import convert
from tfkge.models.link_model import LinkModel
from tfkge.utils.errors import UserError

seeded = settings(max_examples=8, derandomize=True, deadline=None, database=None)
dims, seeds = st.integers(1, 17), st.integers(0, 1000)
TRIPLES = np.array([[0, 0, 1], [1, 1, 2], [2, 2, 2], [3, 3, 0], [0, 1, 3]], np.int32)


def build_model(name, dim, seed):
    return references.randomize_weights(LinkModel(name, 4, 2, dim), seed, scale=0.4)


def apply_gradient_step(model):
    with tf.GradientTape() as tape:
        loss = tf.nn.softplus(model(TRIPLES))
    for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights), strict=True):
        if gradient is not None:
            weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))
    return model


@seeded
@given(dims, seeds)
def test_hole_keeps_its_scores_in_every_form(dim, seed):
    hole = build_model("hole", dim, seed)
    spectral_hole = convert(hole, "spectral_hole")
    as_complex = convert(spectral_hole, "complex")
    assert as_complex.dim == 2 * (dim // 2 + 1)
    for model in (spectral_hole, as_complex, convert(hole, "complex")):
        np.testing.assert_allclose(model(TRIPLES), hole(TRIPLES), atol=1e-5)
    np.testing.assert_allclose(
        convert(spectral_hole, "hole").entity_table, hole.entity_table, atol=1e-6
    )


@seeded
@given(dims, seeds, st.sampled_from(["hole", "spectral_hole"]))
def test_complex_is_a_hole_of_dimension_2n_plus_1(n, seed, form):
    model = build_model("complex", 2 * n, seed)
    hole = convert(model, form)
    assert hole.dim == 2 * n + 1
    np.testing.assert_allclose(hole(TRIPLES), model(TRIPLES), atol=1e-5)


@seeded
@given(dims, seeds)
def test_gradient_step_commutes_with_conversion(dim, seed):
    hole = build_model("hole", dim, seed)
    before = hole.entity_table.numpy()
    via_spectrum = convert(apply_gradient_step(convert(hole, "spectral_hole")), "hole")
    apply_gradient_step(hole)
    assert np.abs(hole.entity_table - before).max() > 1e-3  # a hundred times the tolerance below
    for actual, expected in zip(hole.weights, via_spectrum.weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_other_models_do_not_convert():
    with pytest.raises(UserError, match="Cannot convert rote to hole"):
        convert(LinkModel("rote", 2, 1, 2), "hole")
