"""Algebraic identities and numerical guards of the tensor operations."""

import numpy as np
import references
from hypothesis import given, settings
from hypothesis import strategies as st

from tfkge.backend import tf
from tfkge.ops import euclidean, hyperbolic, rows, spectral

seeded = settings(max_examples=12, derandomize=True, deadline=None, database=None)
dims, seeds = st.integers(1, 17), st.integers(0, 1000)


@seeded
@given(dims, seeds)
def test_packed_vector_is_spectrum_of_real_vector(dim, seed):
    packed = np.random.default_rng(seed).normal(size=(1, dim))
    spectrum = np.fft.fft(spectral.from_spectrum(packed)[0])
    np.testing.assert_allclose(spectrum, references.unpack_spectrum(packed[0]), atol=1e-9)


@seeded
@given(dims, seeds, st.booleans())
def test_circular_convolution_matches_direct_sum_with_and_without_fft(dim, seed, fft):
    x, y = np.random.default_rng(seed).normal(size=(2, dim)).astype("float32")
    actual = spectral.circular_convolution(tf.constant([x]), tf.constant([y]), fft)
    expected = sum(x[shift] * np.roll(y, shift) for shift in range(dim))
    np.testing.assert_allclose(actual[0], expected, atol=1e-4)


@seeded
@given(dims, seeds, st.floats(0.05, 0.9))
def test_theorem_1_flexible_and_mobius_addition_agree_on_equal_vectors(dim, seed, radius):
    x = np.random.default_rng(seed).normal(size=dim)
    x *= radius / np.linalg.norm(x)
    point = tf.constant(x, tf.float32)
    for add in (euclidean.flexible_add, hyperbolic.mobius_add):
        np.testing.assert_allclose(add(point, point, 1.0), 2 * x / (1 + radius**2), atol=1e-6)


def test_flexible_and_mobius_addition_differ_on_orthogonal_vectors():
    x, y = tf.constant([0.5, 0.0]), tf.constant([0.0, 0.5])
    np.testing.assert_allclose(euclidean.flexible_add(x, y, 1.0), [0.5, 0.5])
    np.testing.assert_allclose(hyperbolic.mobius_add(x, y, 1.0), [10 / 17, 6 / 17], rtol=1e-6)


def test_phi_is_linear_above_threshold():
    x = tf.constant([2.0, 3.0, 5.0])
    np.testing.assert_allclose(
        euclidean.compute_phi(x), [2 * np.e**2, 3 * np.e**3, 11 * np.e**3], rtol=1e-6
    )


def test_softplus_does_not_overflow():
    x = np.array([-200, -3, 0, 3, 200], "float32")
    np.testing.assert_allclose(euclidean.softplus(x), np.logaddexp(0, x), atol=1e-6)


def test_row_scatters_reduce_duplicate_indices():
    indices, values = tf.constant([[2, 0, 2], [1, 1, 1]]), tf.constant([[1.0, 2, 4], [3, 5, 1]])
    assert rows.scatter_add(indices, values, 3).numpy().tolist() == [[2, 0, 5], [0, 9, 0]]
    assert rows.scatter_max(indices, values, 3).numpy().tolist() == [[2, 0, 4], [0, 5, 0]]


def test_count_expansion_truncates_at_capacity():
    counts = tf.constant([[2, 0, 1], [1, 9, 1]])
    segment_ids, indices, mask = map(np.array, rows.expand_counts(counts, 4))
    assert mask.tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert (segment_ids * mask).tolist() == [[0, 0, 2, 0], [0, 1, 1, 1]]
    assert indices.tolist() == [[0, 1, 0, 0], [0, 0, 1, 2]]
